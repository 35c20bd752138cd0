//! Channels, written once for use within a thread and between threads.
//!
//! Wakers are called and values dropped only outside the shared state, because either may come back
//! to the same channel.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;

/// How the halves of a channel share their state.
pub trait Sharing {
    type Cell<S>: Clone + Unpin;
    fn share<S>(state: S) -> Self::Cell<S>;
    fn with<S, R>(cell: &Self::Cell<S>, f: impl FnOnce(&mut S) -> R) -> R;
}

/// Within one thread.
pub enum Local {}

impl Sharing for Local {
    type Cell<S> = Rc<RefCell<S>>;

    fn share<S>(state: S) -> Self::Cell<S> {
        Rc::new(RefCell::new(state))
    }

    fn with<S, R>(cell: &Self::Cell<S>, f: impl FnOnce(&mut S) -> R) -> R {
        f(&mut cell.borrow_mut())
    }
}

/// Between threads.
pub enum Remote {}

impl Sharing for Remote {
    type Cell<S> = Arc<Mutex<S>>;

    fn share<S>(state: S) -> Self::Cell<S> {
        Arc::new(Mutex::new(state))
    }

    fn with<S, R>(cell: &Self::Cell<S>, f: impl FnOnce(&mut S) -> R) -> R {
        f(&mut cell.lock())
    }
}

pub(crate) fn store_waker(slot: &mut Option<Waker>, cx: &Context<'_>) {
    match slot {
        Some(waker) => waker.clone_from(cx.waker()),
        None => *slot = Some(cx.waker().clone()),
    }
}

fn wake(wakers: impl IntoIterator<Item = Waker>) {
    wakers.into_iter().for_each(Waker::wake);
}

/// The sender was dropped without sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the other end of the channel is gone")]
pub struct Closed;

/// The receiver is gone. The error holds the unsent value.
#[derive(PartialEq, Eq, derive_more::Debug, thiserror::Error)]
#[error("the other end of the channel is gone")]
#[debug("{self}")]
pub struct SendError<T>(pub T);

/// Why a value could not be queued at once.
#[derive(PartialEq, Eq, derive_more::Debug, thiserror::Error)]
pub enum TrySendError<T> {
    /// The queue is at its capacity.
    #[error("the channel is full")]
    #[debug("{self}")]
    Full(T),
    /// The receiver is gone.
    #[error("the other end of the channel is gone")]
    #[debug("{self}")]
    Closed(T),
}

struct Once<T> {
    value: Option<T>,
    waker: Option<Waker>,
    closed: bool,
}

/// Sends one value.
pub struct OnceSender<T, S: Sharing>(S::Cell<Once<T>>);

/// Receives one value.
pub struct OnceReceiver<T, S: Sharing>(S::Cell<Once<T>>);

pub(crate) fn once<T, S: Sharing>() -> (OnceSender<T, S>, OnceReceiver<T, S>) {
    let cell = S::share(Once { value: None, waker: None, closed: false });
    (OnceSender(cell.clone()), OnceReceiver(cell))
}

impl<T, S: Sharing> OnceSender<T, S> {
    /// Gives the value back if the receiver is gone.
    pub fn send(self, value: T) -> Result<(), T> {
        S::with(&self.0, |once| {
            if once.closed {
                return Err(value);
            }
            once.value = Some(value);
            Ok(())
        })
    }
}

impl<T, S: Sharing> Drop for OnceSender<T, S> {
    fn drop(&mut self) {
        wake(S::with(&self.0, |once| {
            once.closed = true;
            once.waker.take()
        }));
    }
}

impl<T, S: Sharing> OnceReceiver<T, S> {
    pub(crate) fn is_closed(&self) -> bool {
        S::with(&self.0, |once| once.closed)
    }
}

impl<T, S: Sharing> Future for OnceReceiver<T, S> {
    type Output = Result<T, Closed>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        S::with(&self.0, |once| {
            if once.closed || once.value.is_some() {
                return Poll::Ready(once.value.take().ok_or(Closed));
            }
            store_waker(&mut once.waker, cx);
            Poll::Pending
        })
    }
}

impl<T, S: Sharing> Drop for OnceReceiver<T, S> {
    fn drop(&mut self) {
        drop(S::with(&self.0, |once| {
            once.closed = true;
            (once.value.take(), once.waker.take())
        }));
    }
}

struct Queue<T> {
    values: VecDeque<T>,
    capacity: usize,
    senders: usize,
    closed: bool,
    receiver: Option<Waker>,
    blocked: Vec<Waker>,
}

/// Adds to a queue.
pub struct Sender<T, S: Sharing>(S::Cell<Queue<T>>);

/// Takes from a queue.
pub struct Receiver<T, S: Sharing>(S::Cell<Queue<T>>);

pub(crate) fn queue<T, S: Sharing>(capacity: usize) -> (Sender<T, S>, Receiver<T, S>) {
    assert!(capacity > 0, "a channel needs room for one value");
    let cell = S::share(Queue {
        values: VecDeque::new(),
        capacity,
        senders: 1,
        closed: false,
        receiver: None,
        blocked: Vec::new(),
    });
    (Sender(cell.clone()), Receiver(cell))
}

impl<T, S: Sharing> Sender<T, S> {
    /// Queues the value if there is room.
    pub fn try_send(&self, value: T) -> Result<(), TrySendError<T>> {
        self.offer(value, None)
    }

    /// Waits for room, and queues the value.
    pub async fn send(&self, value: T) -> Result<(), SendError<T>> {
        let mut unsent = Some(value);
        poll_fn(|cx| match self.offer(unsent.take().expect("an unsent value"), Some(cx.waker())) {
            Ok(()) => Poll::Ready(Ok(())),
            Err(TrySendError::Closed(value)) => Poll::Ready(Err(SendError(value))),
            Err(TrySendError::Full(value)) => {
                unsent = Some(value);
                Poll::Pending
            }
        })
        .await
    }

    /// Whether the receiver is gone.
    pub fn is_closed(&self) -> bool {
        S::with(&self.0, |queue| queue.closed)
    }

    fn offer(&self, value: T, waker: Option<&Waker>) -> Result<(), TrySendError<T>> {
        S::with(&self.0, |queue| {
            if queue.closed {
                return Err(TrySendError::Closed(value));
            }
            if queue.values.len() >= queue.capacity {
                let known = |waker: &Waker| queue.blocked.iter().any(|w| w.will_wake(waker));
                let new = waker.filter(|waker| !known(waker)).cloned();
                queue.blocked.extend(new);
                return Err(TrySendError::Full(value));
            }
            queue.values.push_back(value);
            Ok(queue.receiver.take())
        })
        .map(wake)
    }
}

impl<T, S: Sharing> Clone for Sender<T, S> {
    fn clone(&self) -> Self {
        S::with(&self.0, |queue| queue.senders += 1);
        Self(self.0.clone())
    }
}

impl<T, S: Sharing> Drop for Sender<T, S> {
    fn drop(&mut self) {
        wake(S::with(&self.0, |queue| {
            queue.senders -= 1;
            queue.receiver.take_if(|_| queue.senders == 0)
        }));
    }
}

impl<T, S: Sharing> Receiver<T, S> {
    /// The next value, or `None` once the queue is empty and every sender is gone.
    pub async fn recv(&mut self) -> Option<T> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// [`Self::recv`] for hand-written futures.
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Option<T>> {
        let (next, blocked) = S::with(&self.0, |queue| {
            if queue.values.is_empty() && queue.senders > 0 {
                store_waker(&mut queue.receiver, cx);
                return (Poll::Pending, Vec::new());
            }
            (Poll::Ready(queue.values.pop_front()), mem::take(&mut queue.blocked))
        });
        wake(blocked);
        next
    }

    /// The next value, if one is queued.
    pub fn try_recv(&mut self) -> Option<T> {
        let (next, blocked) =
            S::with(&self.0, |queue| (queue.values.pop_front(), mem::take(&mut queue.blocked)));
        wake(blocked);
        next
    }
}

impl<T, S: Sharing> Drop for Receiver<T, S> {
    fn drop(&mut self) {
        let (_unread, blocked) = S::with(&self.0, |queue| {
            queue.closed = true;
            (mem::take(&mut queue.values), mem::take(&mut queue.blocked))
        });
        wake(blocked);
    }
}
