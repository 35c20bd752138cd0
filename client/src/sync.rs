//! Locks for the state that a client's threads share.

use std::{
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

/// How often a task that waits for a [`FlagGuard`] tries to take it.
pub(crate) const FLAG_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Locks state that is valid after every single assignment, so that a panic cannot spoil it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Clears a flag that serves as a lock, when it is dropped.
pub(crate) struct FlagGuard<'a>(pub &'a AtomicBool);

impl Drop for FlagGuard<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}
