//! The process's one region of pinned memory, which is registered with devices once.
//!
//! Without the region, buffers come from the heap. With it they come from here while there is room,
//! so a buffer can go from a socket to a NIC, or from a NIC to a disk, without a copy.
//!
//! The region has a part for each reactor thread, on that thread's NUMA node. A thread turns to the
//! other parts only when its own is full.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::{io, ops::Range};

use parking_lot::Mutex;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::free_ranges::FreeRanges;

/// Every [`crate::BufMut`] starts at a multiple of this.
pub const ALIGNMENT_BYTES: usize = 4096;

static ARENA: OnceLock<Arena> = OnceLock::new();
static INIT_LOCK: Mutex<()> = Mutex::new(());
/// The NUMA node of each reactor thread that is bound to one, by the thread's index.
static NODES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

thread_local! {
    static THREAD_INDEX: Cell<usize> = const { Cell::new(0) };
}

/// Buffers that may fall back to the heap leave this share of each part to those that must be
/// pinned.
const RESERVE_DIVISOR: usize = 4;
/// No buffer spans two parts. So threads share parts rather than have smaller ones than this.
const PART_BYTES_MIN: usize = 16 << 20;
const HUGE_PAGE_BYTES: usize = 2 << 20;

/// The allocator of the pinned region.
pub(super) struct Arena {
    addresses: Range<usize>,
    threads: usize,
    /// The most that a thread may keep in its pool, where no other thread can use it.
    pub(super) pool_bytes_max: usize,
    /// Set when a buffer has had to go to the heap, until half of the region is free again.
    low_on_space: AtomicBool,
    /// The length of each part but the last, which has the rest.
    part_bytes: usize,
    parts: Vec<Part>,
}

/// One thread's part of the region. The alignment keeps it out of other parts' cache lines.
#[repr(align(128))]
struct Part {
    addresses: Range<usize>,
    /// A thread takes this lock only when its pool has no block of the size, or is full.
    free: Mutex<FreeRanges>,
    /// The total of `free`, which can be read without the lock.
    free_bytes: AtomicUsize,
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
    let arena = Arena::new(addresses.clone(), threads);
    // Registering touches every page, after which no page can move.
    arena.place_parts();
    let registered = register(addresses).inspect_err(|_| {
        // SAFETY: it was mapped above, and no block has been cut from it.
        unsafe { libc::munmap(start, bytes) };
    })?;
    ARENA.get_or_init(|| arena);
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

/// The addresses of the pinned region, once there is one. They keep their pages until the process
/// ends: rings rely on that, so nothing may unmap the region or give its pages back to the kernel.
#[inline]
pub(crate) fn pinned_region() -> Option<Range<usize>> {
    Arena::get().map(|arena| arena.addresses.clone())
}

/// How much of the pinned region is in use, or in a thread's pool.
pub fn pinned_bytes_in_use() -> usize {
    Arena::get().map_or(0, |arena| arena.addresses.len() - arena.free_bytes())
}

/// Gives the calling thread the part of reactor thread `index`. If the region is yet to be made, the
/// part will lie on `node`. Threads that do not call this use the first part.
pub(crate) fn claim_part(index: usize, node: Option<usize>) {
    THREAD_INDEX.set(index);
    NODES.lock().extend(node.map(|node| (index, node)));
}

/// Makes the pages of `addresses` come from `node` while it has free memory, whoever touches them.
fn prefer_node(addresses: &Range<usize>, node: usize) -> io::Result<()> {
    const WORD_BITS: usize = libc::c_ulong::BITS as usize;
    let mut mask: Vec<libc::c_ulong> = vec![0; node / WORD_BITS + 1];
    mask[node / WORD_BITS] = 1 << (node % WORD_BITS);
    // The kernel reads one bit fewer than it is told.
    let (start, bytes, bits) = (addresses.start, addresses.len(), mask.len() * WORD_BITS + 1);
    // SAFETY: a policy changes no contents, and the mask has as many bits as the kernel reads.
    let status = unsafe {
        libc::syscall(libc::SYS_mbind, start, bytes, libc::MPOL_PREFERRED, mask.as_ptr(), bits, 0)
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

impl Part {
    fn new(addresses: Range<usize>) -> Self {
        let mut free = FreeRanges::default();
        free.release(addresses.start, addresses.len());
        Self { free_bytes: addresses.len().into(), free: Mutex::new(free), addresses }
    }

    fn take(&self, bytes: usize, pinning: Pinning) -> Option<usize> {
        let reserve_bytes = match pinning {
            Pinning::Preferred => self.addresses.len() / RESERVE_DIVISOR,
            Pinning::Required => 0,
        };
        let has_room = |free_bytes| free_bytes >= bytes + reserve_bytes;
        let mut free = has_room(self.free_bytes.load(Relaxed)).then(|| self.free.lock())?;
        let start = has_room(free.bytes).then(|| free.take(bytes))??;
        self.free_bytes.store(free.bytes, Relaxed);
        Some(start)
    }

    fn release(&self, start: usize, bytes: usize) {
        let mut free = self.free.lock();
        free.release(start, bytes);
        self.free_bytes.store(free.bytes, Relaxed);
    }
}

impl Arena {
    fn new(addresses: Range<usize>, threads: usize) -> Self {
        let (bytes, threads) = (addresses.len(), threads.max(1));
        let count = threads.min(bytes / PART_BYTES_MIN).max(1);
        let part_bytes = (bytes / count / HUGE_PAGE_BYTES).max(1) * HUGE_PAGE_BYTES;
        let part = |nth: usize| {
            let start = addresses.start + nth * part_bytes;
            Part::new(start..if nth + 1 == count { addresses.end } else { start + part_bytes })
        };
        Self {
            parts: (0..count).map(part).collect(),
            pool_bytes_max: bytes / threads / RESERVE_DIVISOR,
            low_on_space: false.into(),
            addresses,
            threads,
            part_bytes,
        }
    }

    /// Threads that must share a part are neighbours, which are likelier to share a node too.
    fn part_of_thread(&self, index: usize) -> usize {
        index % self.threads * self.parts.len() / self.threads
    }

    fn place_parts(&self) {
        for (&index, &node) in NODES.lock().range(..self.threads) {
            let part = &self.parts[self.part_of_thread(index)];
            if let Err(error) = prefer_node(&part.addresses, node) {
                return tracing::warn!("cannot put buffers on NUMA node {node}: {error}");
            }
        }
    }

    #[inline]
    pub(super) fn get() -> Option<&'static Self> {
        ARENA.get()
    }

    #[inline]
    pub(super) fn holds(&self, start: NonNull<u8>) -> bool {
        self.addresses.contains(&start.addr().get())
    }

    fn free_bytes(&self) -> usize {
        self.parts.iter().map(|part| part.free_bytes.load(Relaxed)).sum()
    }

    /// Allocates `bytes` of initialised memory for the caller alone.
    pub(super) fn take(&self, bytes: usize, pinning: Pinning) -> Option<NonNull<u8>> {
        let (before, from_own) = self.parts.split_at(self.part_of_thread(THREAD_INDEX.get()));
        let start = from_own.iter().chain(before).find_map(|part| part.take(bytes, pinning));
        if start.is_none() && pinning == Pinning::Preferred && !self.is_low_on_space() {
            self.low_on_space.store(true, Relaxed);
        }
        NonNull::new(ptr::with_exposed_provenance_mut(start?))
    }

    pub(super) fn release(&self, start: NonNull<u8>, bytes: usize) {
        let nth = (start.addr().get() - self.addresses.start) / self.part_bytes;
        self.parts[nth.min(self.parts.len() - 1)].release(start.addr().get(), bytes);
        if self.is_low_on_space() && self.free_bytes() > self.addresses.len() / 2 {
            self.low_on_space.store(false, Relaxed);
        }
    }

    pub(super) fn is_low_on_space(&self) -> bool {
        self.low_on_space.load(Relaxed)
    }

    /// Holds the lock of every part.
    #[cfg(test)]
    pub(super) fn lock_all(&self) -> impl Sized {
        self.parts.iter().map(|part| part.free.lock()).collect::<Vec<_>>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const START: usize = 1 << 30;

    #[test]
    fn a_thread_fills_its_own_part_and_then_the_others_and_leaves_the_reserves() {
        let arena = Arena::new(START..START + 66 * MIB, 4);
        claim_part(2, None);
        let take_all = |pinning| Vec::from_iter(std::iter::from_fn(|| arena.take(MIB, pinning)));
        let mut taken = take_all(Pinning::Preferred);
        let mut parts: Vec<_> = taken.iter().map(|at| (at.addr().get() - START) >> 24).collect();
        parts.dedup();
        assert_eq!((parts, taken.len()), (vec![2, 3, 0, 1], 12 + 13 + 12 + 12));
        assert!(arena.is_low_on_space());
        taken.extend(take_all(Pinning::Required));
        assert_eq!((taken.len(), arena.free_bytes()), (66, 0));
        taken.into_iter().for_each(|start| arena.release(start, MIB));
        assert!(!arena.is_low_on_space());
        assert!(arena.parts.iter().all(|it| it.free.lock().take(it.addresses.len()).is_some()));
    }

    #[test]
    fn threads_share_the_parts_of_a_small_region() {
        let arena = Arena::new(START..START + 40 * MIB, 6);
        assert!((0..6).map(|index| arena.part_of_thread(index)).eq([0, 0, 0, 1, 1, 1]));
        assert_eq!(Arena::new(START..START + MIB, 6).parts[0].addresses.len(), MIB);
    }
}
