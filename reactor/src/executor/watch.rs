//! Waking a reactor for a file descriptor that it does not read, such as a peer's eventfd.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::rc::{Rc, Weak};

use super::Core;

/// While this lives, each signal on its descriptor wakes the thread, so that the pollers run. A
/// simulation has no descriptors, and never signals.
pub struct FdWatch {
    core: Weak<Core>,
    key: Option<usize>,
    signalled: Rc<Cell<bool>>,
}

impl FdWatch {
    /// Watches `descriptor` edge-triggered, so it need not be read between signals.
    pub fn new(descriptor: OwnedFd) -> Self {
        let (core, signalled) = (Core::current(), Rc::new(Cell::new(false)));
        let key = core.driver.watch(descriptor, signalled.clone());
        Self { core: Rc::downgrade(&core), key, signalled }
    }

    /// Whether the descriptor has signalled since the last call.
    pub fn take_signal(&self) -> bool {
        self.signalled.take()
    }
}

impl Drop for FdWatch {
    fn drop(&mut self) {
        if let (Some(core), Some(key)) = (self.core.upgrade(), self.key) {
            core.driver.unwatch(key);
        }
    }
}
