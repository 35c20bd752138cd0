//! Ending a wait on a socket without losing a byte or a connection, as dropping its future may.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Poll, Waker};

use crate::driver::Outcome;
use crate::executor::Op;

/// A cancellation signal for socket waits, used by one task at a time. Clones share the signal.
#[derive(Clone, Default)]
pub struct Interrupt(Rc<State>);

#[derive(Default)]
struct State {
    raised: Cell<bool>,
    waiter: RefCell<Option<Waker>>,
}

impl Interrupt {
    /// Ends the current wait and all later ones.
    pub fn raise(&self) {
        self.0.raised.set(true);
        self.0.waiter.take().into_iter().for_each(Waker::wake);
    }

    /// Whether it has been raised.
    pub fn is_raised(&self) -> bool {
        self.0.raised.get()
    }

    /// Waits for `future`, or drops it if it is still pending once the interrupt is raised.
    pub async fn unless_raised<F: Future>(&self, future: F) -> Option<F::Output> {
        let mut future = pin!(future);
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending if self.is_raised() => Poll::Ready(None),
            Poll::Pending => {
                crate::sync::channel::store_waker(&mut self.0.waiter.borrow_mut(), cx);
                Poll::Pending
            }
        })
        .await
    }

    /// Waits for a request to complete, or to be cancelled. A cancellation can come too late, so
    /// only the driver knows whether the request took effect.
    pub(super) async fn complete(&self, op: &mut Op) -> io::Result<Outcome> {
        if let Some(result) = self.unless_raised(Pin::new(&mut *op)).await {
            return result;
        }
        op.cancel();
        op.await
    }
}
