//! Waking the one task that waits for a condition, and locking what threads share.

use std::cell::Cell;
use std::future::poll_fn;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

/// Holds the waker of one task. A wake is lost if no task waits.
#[derive(Default)]
pub(crate) struct Signal(Cell<Option<Waker>>);

impl Signal {
    /// Waits until `condition` holds, checking it after each wake.
    pub(crate) async fn until(&self, mut condition: impl FnMut() -> bool) {
        poll_fn(|cx| {
            if condition() {
                self.0.take();
                return Poll::Ready(());
            }
            self.register(cx);
            Poll::Pending
        })
        .await;
    }

    pub(crate) fn register(&self, cx: &Context<'_>) {
        let known = self.0.take().filter(|waker| waker.will_wake(cx.waker()));
        self.0.set(known.or_else(|| Some(cx.waker().clone())));
    }

    pub(crate) fn wake(&self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }

    /// Wakes once the ready tasks have run, so that all they queue is sent together.
    pub(crate) fn wake_after_turn(&self) {
        if let Some(waker) = self.0.take() {
            cairn_reactor::defer(|| waker.wake());
        }
    }
}

/// Wakes one task, such as a fast path's driver. A wake is remembered until the task next waits.
#[derive(Default)]
pub(crate) struct Wakeup {
    is_woken: Cell<bool>,
    signal: Signal,
}

impl Wakeup {
    pub(crate) fn wake(&self) {
        self.is_woken.set(true);
        self.signal.wake();
    }

    pub(crate) async fn wait(&self) {
        self.signal.until(|| self.is_woken.take()).await;
    }
}

/// Takes the lock even if a thread has panicked while holding it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
