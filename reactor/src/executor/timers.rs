//! The table of a reactor's timers.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::task::{Context, Poll, Waker};

use crate::Instant;

/// The pending timers, by deadline and then by age. A timer that has left the table has fired.
#[derive(Default)]
pub(crate) struct Timers {
    pending: RefCell<BTreeMap<(Instant, u64), Waker>>,
    issued: Cell<u64>,
}

impl Timers {
    /// Returns the number that, with `deadline`, names the new timer.
    pub(crate) fn add(&self, deadline: Instant, cx: &Context<'_>) -> u64 {
        self.issued.set(self.issued.get() + 1);
        self.pending.borrow_mut().insert((deadline, self.issued.get()), cx.waker().clone());
        self.issued.get()
    }

    pub(crate) fn poll(&self, deadline: Instant, id: u64, cx: &Context<'_>) -> Poll<()> {
        let mut pending = self.pending.borrow_mut();
        let Some(waker) = pending.get_mut(&(deadline, id)) else { return Poll::Ready(()) };
        waker.clone_from(cx.waker());
        Poll::Pending
    }

    pub(crate) fn remove(&self, deadline: Instant, id: u64) {
        self.pending.borrow_mut().remove(&(deadline, id));
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.pending.borrow().first_key_value().map(|(key, _)| key.0)
    }

    pub(super) fn pop_due(&self, now: Instant) -> Option<Waker> {
        let mut pending = self.pending.borrow_mut();
        pending.first_entry().filter(|first| first.key().0 <= now).map(|due| due.remove())
    }
}
