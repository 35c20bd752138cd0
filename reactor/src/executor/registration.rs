//! A disk or a socket that one thread's driver keeps ready for many requests.

use std::rc::{Rc, Weak};

use super::Core;
use crate::driver::Descriptor;

/// Keeps a descriptor registered with the driver of the thread that made it, until it is dropped.
pub(crate) struct Registration {
    core: Weak<Core>,
    descriptor: Descriptor,
}

impl Registration {
    pub(crate) fn new(descriptor: Descriptor) -> Self {
        let core = Core::current();
        core.driver.register(&descriptor);
        Self { core: Rc::downgrade(&core), descriptor }
    }

    pub(crate) fn descriptor(&self) -> &Descriptor {
        &self.descriptor
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(core) = self.core.upgrade() {
            core.driver.unregister(&self.descriptor);
        }
    }
}
