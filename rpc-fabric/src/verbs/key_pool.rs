//! A queue pair's memory windows and keys. They are slow to make, so they are reused, and more are
//! made in batches, away from the thread that posts.

use std::sync::Arc;

use super::keys::Key;
use super::{Device, VerbsError, check_freed, check_ptr, sys};

/// The least that a refill adds. Beyond that, each refill doubles the pool.
pub(super) const BATCH_MIN: usize = 4;

/// A memory window of type 2.
pub(super) struct MemoryWindow {
    device: Arc<Device>,
    pub(super) raw: *mut sys::Mw,
}

// SAFETY: any thread may bind or free a window.
unsafe impl Send for MemoryWindow {}

impl MemoryWindow {
    fn new(device: &Arc<Device>) -> Result<Self, VerbsError> {
        let allocate = device.ops.alloc_mw.expect("the device has windows");
        // SAFETY: the protection domain exists.
        let raw = unsafe { allocate(device.domain, sys::IBV_MW_TYPE_2) };
        Ok(Self { raw: check_ptr("make a memory window", raw)?, device: device.clone() })
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        let free = self.device.ops.dealloc_mw.expect("the device has windows");
        // SAFETY: the window exists, and its queue pair has stopped.
        check_freed("a memory window", unsafe { free(self.raw) });
    }
}

/// Objects of one kind, which are used by their index and never leave the pool.
pub(super) struct KeyPool<T> {
    pub(super) all: Vec<T>,
    pub(super) idle: Vec<usize>,
    count_max: usize,
    /// How many to add.
    pub(super) wanted: usize,
}

impl<T> KeyPool<T> {
    pub(super) fn new(count_max: usize) -> Self {
        Self { all: Vec::new(), idle: Vec::new(), count_max, wanted: 0 }
    }

    /// Whether `count` are idle. If not, more are wanted, up to the pool's limit.
    pub(super) fn has_idle(&mut self, count: usize) -> bool {
        let lacking = count.saturating_sub(self.idle.len());
        if lacking > 0 {
            let more = lacking.max(self.all.len()).max(BATCH_MIN);
            self.wanted = more.min(self.count_max - self.all.len());
        }
        lacking == 0
    }

    pub(super) fn add(&mut self, batch: Vec<T>) {
        self.idle.extend(self.all.len()..self.all.len() + batch.len());
        self.all.extend(batch);
        self.wanted = 0;
    }
}

/// How many windows, plain keys and signed keys a queue pair wants.
pub(crate) struct Refill {
    pub(super) device: Arc<Device>,
    pub(super) windows: usize,
    pub(super) keys: [usize; 2],
}

/// What was made for a [`Refill`].
pub(crate) struct RefillBatch {
    pub(super) windows: Vec<MemoryWindow>,
    pub(super) keys: [Vec<Key>; 2],
}

impl Refill {
    /// Blocks while the NIC makes them.
    pub(crate) fn fill(self) -> Result<RefillBatch, VerbsError> {
        let Self { device, windows, keys: [plain, signed] } = self;
        let keys = |count, signed| -> Result<_, VerbsError> {
            (0..count).map(|_| Key::new(&device, signed)).collect()
        };
        Ok(RefillBatch {
            windows: (0..windows).map(|_| MemoryWindow::new(&device)).collect::<Result<_, _>>()?,
            keys: [keys(plain, false)?, keys(signed, true)?],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_doubles_up_to_its_limit() {
        let mut pool = KeyPool::new(40);
        let refills = [1, 9, 1, 1, 1].map(|needed| {
            assert!(!pool.has_idle(needed));
            let wanted = pool.wanted;
            pool.add(vec![(); wanted]);
            assert_eq!(pool.has_idle(needed), wanted > 0);
            pool.idle.clear();
            wanted
        });
        assert_eq!(refills, [4, 9, 13, 14, 0]);
    }
}
