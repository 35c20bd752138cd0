//! A semaphore for the tasks of one thread, to bound how much is in flight.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

/// A weighted semaphore, served strictly in order of arrival. Clones share their permits.
#[derive(Clone, Debug)]
pub struct Semaphore(Rc<RefCell<State>>);

#[derive(Debug)]
struct State {
    available: usize,
    waiting: BTreeMap<u64, (usize, Waker)>,
    issued: u64,
}

impl Semaphore {
    /// With `permits` available.
    pub fn new(permits: usize) -> Self {
        let state = State { available: permits, waiting: BTreeMap::new(), issued: 0 };
        Self(Rc::new(RefCell::new(state)))
    }

    /// Waits for `count` permits, joining the queue when first polled. Asking for more than will
    /// ever exist blocks the queue.
    pub fn acquire(&self, count: usize) -> Acquire {
        Acquire { semaphore: self.clone(), count, ticket: None }
    }

    /// Takes `count` permits if they are available and nobody is waiting.
    pub fn try_acquire(&self, count: usize) -> Option<Permit> {
        let mut state = self.0.borrow_mut();
        (state.waiting.is_empty() && state.available >= count).then(|| {
            state.available -= count;
            Permit { semaphore: self.clone(), count }
        })
    }

    /// The permits that nobody holds.
    pub fn available(&self) -> usize {
        self.0.borrow().available
    }

    /// Takes `count` permits back, and grants them to the oldest waiters.
    fn release(&self, count: usize) {
        let state = &mut *self.0.borrow_mut();
        state.available += count;
        while let Some(first) = state.waiting.first_entry()
            && first.get().0 <= state.available
        {
            let (count, waker) = first.remove();
            state.available -= count;
            waker.wake();
        }
    }
}

/// The future of [`Semaphore::acquire`].
#[must_use = "a wait does nothing unless it is awaited"]
pub struct Acquire {
    semaphore: Semaphore,
    count: usize,
    /// A ticket that has left the queue has been granted its permits.
    ticket: Option<u64>,
}

impl Future for Acquire {
    type Output = Permit;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Permit> {
        let Self { semaphore, count, ticket } = &mut *self;
        if let Some(held) = *ticket {
            if let Some((_, waker)) = semaphore.0.borrow_mut().waiting.get_mut(&held) {
                waker.clone_from(cx.waker());
                return Poll::Pending;
            }
            *ticket = None;
            return Poll::Ready(Permit { semaphore: semaphore.clone(), count: *count });
        }
        if let Some(permit) = semaphore.try_acquire(*count) {
            return Poll::Ready(permit);
        }
        let state = &mut *semaphore.0.borrow_mut();
        state.issued += 1;
        state.waiting.insert(state.issued, (*count, cx.waker().clone()));
        *ticket = Some(state.issued);
        Poll::Pending
    }
}

impl Drop for Acquire {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let granted = self.semaphore.0.borrow_mut().waiting.remove(&ticket).is_none();
            // Even with no permits to return, the waiters behind this one may now fit.
            self.semaphore.release(if granted { self.count } else { 0 });
        }
    }
}

/// Permits, returned when this is dropped.
#[derive(Debug)]
#[must_use = "the permits are returned when this is dropped"]
pub struct Permit {
    semaphore: Semaphore,
    count: usize,
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.semaphore.release(self.count);
    }
}
