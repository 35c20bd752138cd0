//! Thread domains, which give one thread's queue pairs a doorbell of their own, and no locks.

use std::ptr;
use std::sync::Arc;

use super::Device;
use super::sys::{self, Opaque};

/// The protection domain for one thread's queue pairs. No two threads may post to them at once.
///
/// Completion queues stay outside it, and keep their locks. Destroying a queue pair removes its
/// entries from the queue, on a control thread and while the reactor polls.
pub(crate) struct ThreadDomain {
    device: Arc<Device>,
    /// A thread domain, and the parent domain that joins it to the device's protection domain.
    own: Option<(Opaque, Opaque)>,
}

// SAFETY: any thread may make a queue pair in a domain, or free the domain.
unsafe impl Send for ThreadDomain {}
// SAFETY: as above.
unsafe impl Sync for ThreadDomain {}

/// The verbs that precede `device`'s context, unless libibverbs lacks some of them.
fn extended_verbs(device: &Device) -> Option<sys::ExtendedVerbs> {
    if device.ops.abi_compat.addr() != usize::MAX {
        return None;
    }
    // SAFETY: that mark says that the context ends a larger structure, whose size precedes it.
    unsafe {
        let bytes = device.context.cast::<usize>().sub(1).read();
        let is_whole = bytes >= size_of::<sys::ExtendedVerbs>() + size_of::<sys::Context>();
        is_whole.then(|| device.context.cast::<sys::ExtendedVerbs>().sub(1).read())
    }
}

fn allocate(device: &Device) -> Option<(Opaque, Opaque)> {
    let verbs = extended_verbs(device)?;
    let (allocate, free, join) = (verbs.alloc_td?, verbs.dealloc_td?, verbs.alloc_parent_domain?);
    // SAFETY: the context and its protection domain exist, and the structures are C's.
    unsafe {
        let td = allocate(device.context, &mut sys::TdInitAttr::default());
        if td.is_null() {
            return None;
        }
        let mut attr = sys::ParentDomainInitAttr { pd: device.domain, td, ..Default::default() };
        let parent = join(device.context, ptr::from_mut(&mut attr));
        if parent.is_null() {
            free(td);
            return None;
        }
        Some((td, parent))
    }
}

impl ThreadDomain {
    /// Falls back to the device's own domain if the provider has no thread domains, or no more.
    pub(crate) fn new(device: &Arc<Device>) -> Arc<Self> {
        Arc::new(Self { own: allocate(device), device: device.clone() })
    }

    /// Whether the provider has given it a thread domain.
    pub(crate) fn is_exclusive(&self) -> bool {
        self.own.is_some()
    }

    pub(super) fn raw(&self) -> Opaque {
        self.own.map_or(self.device.domain, |(_, parent)| parent)
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        let Some((td, parent)) = self.own else { return };
        let free = extended_verbs(&self.device).and_then(|verbs| verbs.dealloc_td);
        // SAFETY: its queue pairs hold it, and so are gone.
        unsafe {
            (self.device.verbs.ibv_dealloc_pd)(parent);
            free.expect("it was found before")(td);
        }
    }
}
