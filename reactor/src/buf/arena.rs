//! The process's one region of pinned memory, which is registered with devices once.
//!
//! Without the region, buffers come from the heap. With it they come from here while there is room,
//! so a buffer can go from a socket to a NIC, or from a NIC to a disk, without a copy.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, ops::Range};

use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

/// Every [`crate::BufMut`] starts at a multiple of this.
pub const ALIGNMENT_BYTES: usize = 4096;

static ARENA: OnceLock<Arena> = OnceLock::new();
static INIT_LOCK: Mutex<()> = Mutex::new(());

/// Buffers that may fall back to the heap leave this share of the region to those that must be
/// pinned.
const RESERVE_DIVISOR: usize = 4;

/// The allocator of the pinned region.
pub(super) struct Arena {
    addresses: Range<usize>,
    /// The most that a thread may keep in its pool, where no other thread can use it.
    pub(super) pool_bytes_max: usize,
    /// Set when a buffer has had to go to the heap, until half of the region is free again.
    low_on_space: AtomicBool,
    /// A thread takes this lock only when its own pool has no block of the size.
    free: Mutex<FreeRanges>,
}

/// Whether an allocation may fall back to the heap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pinning {
    Preferred,
    Required,
}

/// Maps `bytes` of zeros, which cost nothing until they are touched.
pub(super) fn map_anonymous(bytes: usize) -> io::Result<*mut libc::c_void> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new anonymous mapping aliases nothing.
    Ok(unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::PRIVATE) }?)
}

/// Calls `register` with the addresses of the pinned region, which is never unmapped once a call
/// has succeeded. The first successful call creates the region, of `bytes`, for `threads` to share.
pub fn pin_buffers<T>(
    bytes: usize,
    threads: usize,
    register: impl FnOnce(Range<usize>) -> io::Result<T>,
) -> io::Result<T> {
    let _guard = INIT_LOCK.lock();
    if let Some(arena) = Arena::get() {
        return register(arena.addresses.clone());
    }
    let bytes = bytes.next_multiple_of(ALIGNMENT_BYTES);
    let start = map_anonymous(bytes)?;
    // SAFETY: the advice changes no contents. Huge pages spare a NIC's translation cache.
    unsafe { libc::madvise(start, bytes, libc::MADV_HUGEPAGE) };
    let addresses = start.expose_provenance()..start.addr() + bytes;
    let registered = register(addresses.clone()).inspect_err(|_| {
        // SAFETY: it was mapped above, and no block has been cut from it.
        unsafe { libc::munmap(start, bytes) };
    })?;
    ARENA.get_or_init(|| Arena::new(addresses, threads));
    Ok(registered)
}

/// Makes `region`, which a disk's driver has mapped for DMA, the region of [`pin_buffers`]. Returns
/// false if there is a pinned region already.
#[must_use]
pub fn provide_buffers(region: &'static mut [u8], threads: usize) -> bool {
    let _guard = INIT_LOCK.lock();
    let (start, bytes) = (region.as_mut_ptr().expose_provenance(), region.len());
    assert!(start.is_multiple_of(ALIGNMENT_BYTES) && bytes.is_multiple_of(ALIGNMENT_BYTES));
    ARENA.set(Arena::new(start..start + bytes, threads)).is_ok()
}

/// How much of the pinned region is in use, or in a thread's pool.
pub fn pinned_bytes_in_use() -> usize {
    Arena::get().map_or(0, |arena| arena.addresses.len() - arena.free.lock().bytes)
}

impl Arena {
    fn new(addresses: Range<usize>, threads: usize) -> Self {
        let mut free = FreeRanges::default();
        free.release(addresses.start, addresses.len());
        let pool_bytes_max = addresses.len() / threads.max(1) / RESERVE_DIVISOR;
        Self { addresses, pool_bytes_max, low_on_space: false.into(), free: Mutex::new(free) }
    }

    #[inline]
    pub(super) fn get() -> Option<&'static Self> {
        ARENA.get()
    }

    #[inline]
    pub(super) fn holds(&self, start: NonNull<u8>) -> bool {
        self.addresses.contains(&start.addr().get())
    }

    /// Allocates `bytes` of initialised memory for the caller alone.
    pub(super) fn take(&self, bytes: usize, pinning: Pinning) -> Option<NonNull<u8>> {
        let mut free = self.free.lock();
        if pinning == Pinning::Preferred
            && free.bytes < bytes + self.addresses.len() / RESERVE_DIVISOR
        {
            self.low_on_space.store(true, Relaxed);
            return None;
        }
        NonNull::new(ptr::with_exposed_provenance_mut(free.take(bytes)?))
    }

    pub(super) fn release(&self, start: NonNull<u8>, bytes: usize) {
        let mut free = self.free.lock();
        free.release(start.addr().get(), bytes);
        if free.bytes > self.addresses.len() / 2 {
            self.low_on_space.store(false, Relaxed);
        }
    }

    pub(super) fn is_low_on_space(&self) -> bool {
        self.low_on_space.load(Relaxed)
    }
}

/// A best-fit free list that merges adjacent ranges.
#[derive(Default)]
struct FreeRanges {
    by_start: BTreeMap<usize, usize>,
    by_length: BTreeSet<(usize, usize)>,
    bytes: usize,
}

impl FreeRanges {
    fn take(&mut self, bytes: usize) -> Option<usize> {
        let &(length, start) = self.by_length.range((bytes, 0)..).next()?;
        self.remove(start, length);
        if length > bytes {
            self.insert(start + bytes, length - bytes);
        }
        Some(start)
    }

    fn release(&mut self, mut start: usize, mut bytes: usize) {
        if let Some(&length) = self.by_start.get(&(start + bytes)) {
            self.remove(start + bytes, length);
            bytes += length;
        }
        if let Some((&before, &length)) = self.by_start.range(..start).next_back()
            && before + length == start
        {
            self.remove(before, length);
            (start, bytes) = (before, bytes + length);
        }
        self.insert(start, bytes);
    }

    fn insert(&mut self, start: usize, length: usize) {
        self.by_start.insert(start, length);
        self.by_length.insert((length, start));
        self.bytes += length;
    }

    fn remove(&mut self, start: usize, length: usize) {
        self.by_start.remove(&start);
        self.by_length.remove(&(length, start));
        self.bytes -= length;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_merge_back_into_one() {
        let (mut rng, mut free) = (fastrand::Rng::with_seed(1), FreeRanges::default());
        let (mut owned, mut taken) = ([false; 1000], Vec::new());
        free.release(0, owned.len());
        for _ in 0..20_000 {
            let bytes = rng.usize(1..60);
            if let Some(start) = rng.bool().then(|| free.take(bytes)).flatten() {
                assert!(!owned[start..start + bytes].contains(&true));
                owned[start..start + bytes].fill(true);
                taken.push((start, bytes));
            } else if !taken.is_empty() {
                let (start, bytes) = taken.swap_remove(rng.usize(..taken.len()));
                owned[start..start + bytes].fill(false);
                free.release(start, bytes);
            }
            assert_eq!(free.bytes, owned.iter().filter(|&&owned| !owned).count());
        }
        taken.into_iter().for_each(|(start, bytes)| free.release(start, bytes));
        assert_eq!(free.take(owned.len()), Some(0));
    }
}
