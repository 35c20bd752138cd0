//! Sources of work that the driver does not know, such as rings in shared memory.

use std::rc::{Rc, Weak};

use super::{Core, Poller};

/// Removes its poller when dropped.
#[must_use = "the poller is removed when its guard is dropped"]
pub struct PollerGuard {
    core: Weak<Core>,
    key: usize,
}

/// Adds a poller to this thread's loop.
pub fn register_poller(poller: Rc<dyn Poller>) -> PollerGuard {
    let core = Core::current();
    let key = core.pollers.borrow_mut().insert(poller);
    PollerGuard { core: Rc::downgrade(&core), key }
}

impl Drop for PollerGuard {
    fn drop(&mut self) {
        if let Some(core) = self.core.upgrade() {
            // The poller's destructor may use the table, so it runs after the borrow has ended.
            let poller = core.pollers.borrow_mut().try_remove(self.key);
            drop(poller);
        }
    }
}
