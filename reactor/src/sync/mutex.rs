//! A mutex for the tasks of one thread.

use std::cell::{RefCell, RefMut};

use super::{Permit, Semaphore};

/// A lock that a task may hold while it waits, granted in order of arrival.
#[derive(Debug)]
pub struct Mutex<T> {
    semaphore: Semaphore,
    value: RefCell<T>,
}

/// Holds a [`Mutex`] until dropped.
#[derive(derive_more::Deref, derive_more::DerefMut)]
pub struct MutexGuard<'a, T> {
    #[deref(forward)]
    #[deref_mut(forward)]
    value: RefMut<'a, T>,
    _permit: Permit,
}

impl<T> Mutex<T> {
    /// Unlocked.
    pub fn new(value: T) -> Self {
        Self { semaphore: Semaphore::new(1), value: RefCell::new(value) }
    }

    /// Waits for the lock.
    pub async fn lock(&self) -> MutexGuard<'_, T> {
        let permit = self.semaphore.acquire(1).await;
        MutexGuard { value: self.value.borrow_mut(), _permit: permit }
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}
