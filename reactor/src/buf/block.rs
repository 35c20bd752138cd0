//! Page-aligned memory, from the pinned region, the heap or a mapping of its own.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};

use super::arena::{ALIGNMENT_BYTES, Arena, Pinning, map_anonymous};

/// Blocks of this size are mapped: they cost nothing until touched, and go back to the kernel when
/// freed instead of fragmenting the heap.
const MAPPED_BYTES: usize = 128 << 10;

/// An allocation whose every byte is initialised.
pub(super) struct MemBlock {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: a block is plain bytes, written only through the `BufMut` that is its sole owner.
unsafe impl Send for MemBlock {}
// SAFETY: as above; a shared block is only read.
unsafe impl Sync for MemBlock {}

impl MemBlock {
    pub(super) fn new(bytes: usize) -> Self {
        assert!(bytes > 0);
        let layout = Layout::from_size_align(bytes, ALIGNMENT_BYTES).expect("a size that fits");
        let start = if bytes >= MAPPED_BYTES {
            map_anonymous(bytes).unwrap_or(ptr::null_mut()).cast()
        } else {
            // SAFETY: the size is not zero.
            unsafe { alloc::alloc_zeroed(layout) }
        };
        let start = NonNull::new(start).unwrap_or_else(|| alloc::handle_alloc_error(layout));
        Self { start, layout }
    }

    /// A block of the pinned region, if the region has room.
    pub(super) fn pinned(arena: &Arena, bytes: usize, pinning: Pinning) -> Option<Self> {
        let layout = Layout::from_size_align(bytes, ALIGNMENT_BYTES).expect("a size that fits");
        Some(Self { start: arena.take(bytes, pinning)?, layout })
    }

    #[inline]
    pub(super) fn is_in(&self, arena: &Arena) -> bool {
        arena.holds(self.start)
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(super) fn bytes(&self) -> usize {
        self.layout.size()
    }
}

impl Drop for MemBlock {
    fn drop(&mut self) {
        if let Some(arena) = Arena::get().filter(|arena| self.is_in(arena)) {
            arena.release(self.start, self.bytes());
        } else if self.bytes() >= MAPPED_BYTES {
            // SAFETY: `new` mapped exactly this range, and no view of it is left.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.bytes()) };
        } else {
            // SAFETY: `new` allocated it with this layout, and no view of it is left.
            unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
        }
    }
}
