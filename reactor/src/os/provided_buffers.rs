//! The buffers from which the kernel picks one for each completion of a multishot receive.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering::Release};
use std::{io, ptr, slice};

use io_uring::Submitter;
use io_uring::types::BufRingEntry;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

pub(super) const GROUP: u16 = 0;
pub(super) const BUFFER_BYTES: usize = 16 << 10;
/// A power of two, as the kernel requires.
pub(super) const BUFFERS: u16 = 64;
const QUEUE_BYTES: usize = 4096;
const MAPPED_BYTES: usize = QUEUE_BYTES + BUFFERS as usize * BUFFER_BYTES;

/// One mapping: the queue of free buffers that the kernel reads, and then the buffers. It must not
/// be dropped while a receive may pick from it.
pub(super) struct ProvidedBuffers {
    start: *mut u8,
    tail: u16,
}

/// The unread bytes of a buffer that the kernel has filled, and will not touch until it is recycled.
pub(super) struct Filled {
    id: u16,
    unread: Range<usize>,
}

impl Filled {
    /// # Safety
    ///
    /// A completion must have named this buffer, and this must be the only `Filled` made for it.
    pub(super) unsafe fn new(id: u16, bytes: usize) -> Self {
        assert!(id < BUFFERS && bytes <= BUFFER_BYTES);
        Self { id, unread: 0..bytes }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unread.is_empty()
    }
}

impl ProvidedBuffers {
    pub(super) fn register(ring: &Submitter) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new anonymous mapping aliases nothing.
        let start =
            unsafe { mmap_anonymous(ptr::null_mut(), MAPPED_BYTES, access, MapFlags::PRIVATE) }?;
        let mut buffers = Self { start: start.cast(), tail: 0 };
        (0..BUFFERS).for_each(|id| buffers.recycle(Filled { id, unread: 0..0 }));
        // SAFETY: the queue starts on a page, and only receives use it, which it outlives.
        unsafe {
            ring.register_buf_ring_with_flags(start.expose_provenance() as u64, BUFFERS, GROUP, 0)
        }?;
        Ok(buffers)
    }

    /// Moves as many bytes as fit, and returns how many.
    pub(super) fn read(&self, filled: &mut Filled, into: &mut [u8]) -> usize {
        let bytes = filled.unread.len().min(into.len());
        let from = self.address_of(filled.id).wrapping_add(filled.unread.start);
        // SAFETY: the range lies in a buffer that the kernel has handed over.
        into[..bytes].copy_from_slice(unsafe { slice::from_raw_parts(from, bytes) });
        filled.unread.start += bytes;
        bytes
    }

    /// Gives a buffer back to the kernel.
    pub(super) fn recycle(&mut self, Filled { id, .. }: Filled) {
        let queue = self.start.cast::<BufRingEntry>();
        // SAFETY: the queue has an entry for each buffer, so the kernel is done with this one.
        let entry = unsafe { &mut *queue.add(usize::from(self.tail % BUFFERS)) };
        entry.set_addr(self.address_of(id).expose_provenance() as u64);
        entry.set_len(u32::try_from(BUFFER_BYTES).expect("a small buffer"));
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        // SAFETY: the tail is an aligned field of the first entry, and the kernel only reads it.
        unsafe { AtomicU16::from_ptr(BufRingEntry::tail(queue).cast_mut()) }
            .store(self.tail, Release);
    }

    fn address_of(&self, id: u16) -> *mut u8 {
        self.start.wrapping_add(QUEUE_BYTES + usize::from(id) * BUFFER_BYTES)
    }
}

impl Drop for ProvidedBuffers {
    fn drop(&mut self) {
        // SAFETY: `register` mapped exactly this range, and no receive is left to use it.
        let _ = unsafe { munmap(self.start.cast(), MAPPED_BYTES) };
    }
}
