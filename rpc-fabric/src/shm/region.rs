//! Two byte rings in memory that two processes have mapped.
//!
//! The peer is a process of the same user. Its bytes are copied out before they are parsed, and no
//! counter that it writes can cause an access outside the mapping.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

pub(super) const RING_BYTES: usize = 2 << 20;
const HEADER_BYTES: usize = 4096;
const REGION_BYTES: usize = HEADER_BYTES + 2 * RING_BYTES;
const SEALS: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW).union(SealFlags::SEAL);

/// A number on cache lines of its own.
#[repr(C, align(128))]
pub(super) struct Counter(pub(super) AtomicU64);

/// The counters that one process writes, and its peer reads.
#[repr(C)]
pub(super) struct SideCounters {
    /// Bytes that the process has written to its ring, and read from its peer's.
    pub(super) written: Counter,
    pub(super) read: Counter,
    /// While the process sleeps, the events that should wake it: `DATA`, `ROOM` or both.
    pub(super) waits_for: Counter,
}

const _: () = assert!(size_of::<[SideCounters; 2]>() <= HEADER_BYTES);

/// One process's mapping of the shared memory: both sides' counters, and a ring for each.
pub(super) struct Region {
    start: NonNull<u8>,
    /// 0 or 1.
    side: usize,
}

impl Region {
    /// A file for [`Self::map`], which has no name and cannot change its size.
    pub(super) fn create() -> io::Result<OwnedFd> {
        let file = fs::memfd_create("cairn-link", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, REGION_BYTES as u64)?;
        fs::fcntl_add_seals(&file, SEALS)?;
        Ok(file)
    }

    pub(super) fn map(file: &OwnedFd, is_creator: bool) -> io::Result<Self> {
        let bytes = usize::try_from(fs::fstat(file)?.st_size);
        if bytes != Ok(REGION_BYTES) || !fs::fcntl_get_seals(file)?.contains(SEALS) {
            return Err(io::Error::other("the shared memory is not of this release's size"));
        }
        let (access, shared) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED);
        // SAFETY: a new mapping aliases nothing in this process.
        let start = unsafe { mm::mmap(ptr::null_mut(), REGION_BYTES, access, shared, file, 0) }?;
        Ok(Self { start: NonNull::new(start.cast()).expect("a mapping"), side: is_creator.into() })
    }

    fn counters(&self) -> &[SideCounters; 2] {
        // SAFETY: the mapping is aligned to a page and long enough, and any bits are atomics.
        unsafe { self.start.cast().as_ref() }
    }

    pub(super) fn ours(&self) -> &SideCounters {
        &self.counters()[self.side]
    }

    pub(super) fn theirs(&self) -> &SideCounters {
        &self.counters()[1 - self.side]
    }

    /// The one or two contiguous spans of a ring that hold `bytes` from `position` on.
    fn spans(&self, ring: usize, position: u64, bytes: usize) -> [(*mut u8, usize); 2] {
        assert!(bytes <= RING_BYTES);
        let at = usize::try_from(position % RING_BYTES as u64).expect("within a ring");
        let ring = self.start.as_ptr().wrapping_add(HEADER_BYTES + ring * RING_BYTES);
        let first = bytes.min(RING_BYTES - at);
        [(ring.wrapping_add(at), first), (ring, bytes - first)]
    }

    pub(super) fn write(&self, position: u64, mut bytes: &[u8]) {
        for (to, count) in self.spans(self.side, position, bytes.len()) {
            // SAFETY: the span lies in a ring, to which no reference is ever made.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, count) };
            bytes = &bytes[count..];
        }
    }

    pub(super) fn read(&self, position: u64, mut into: &mut [u8]) {
        for (from, count) in self.spans(1 - self.side, position, into.len()) {
            // SAFETY: as in `write`.
            unsafe { ptr::copy_nonoverlapping(from, into.as_mut_ptr(), count) };
            into = &mut into[count..];
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: `map` mapped exactly this range, and nothing borrows from it any more.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), REGION_BYTES) };
    }
}
