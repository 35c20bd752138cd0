//! Page-aligned memory, from the pinned region, the heap or a mapping of its own, and the list by which
//! it returns to the thread that allocated it.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use parking_lot::Mutex;

use super::arena::{ALIGNMENT_BYTES, Arena, Pinning, map_anonymous};

/// Blocks of this size are mapped: they cost nothing until touched, and go back to the kernel when
/// freed instead of fragmenting the heap.
const MAPPED_BYTES: usize = 128 << 10;

/// An allocation whose every byte is initialised.
pub(super) struct MemBlock {
    start: NonNull<u8>,
    layout: Layout,
    /// The list of the thread that allocated it. `None` if that thread was exiting.
    pub(super) home: Option<&'static ReturnList>,
    /// The next block, while this one is in that list.
    next: AtomicPtr<Self>,
}

// SAFETY: a block is plain bytes, written only through the `BufMut` that is its sole owner.
unsafe impl Send for MemBlock {}
// SAFETY: as above; a shared block is only read.
unsafe impl Sync for MemBlock {}

impl MemBlock {
    pub(super) fn new(bytes: usize, home: Option<&'static ReturnList>) -> Self {
        assert!(bytes > 0);
        let layout = Layout::from_size_align(bytes, ALIGNMENT_BYTES).expect("a size that fits");
        let start = if bytes >= MAPPED_BYTES {
            map_anonymous(bytes).unwrap_or(ptr::null_mut()).cast()
        } else {
            // SAFETY: the size is not zero.
            unsafe { alloc::alloc_zeroed(layout) }
        };
        let start = NonNull::new(start).unwrap_or_else(|| alloc::handle_alloc_error(layout));
        Self { start, layout, home, next: AtomicPtr::default() }
    }

    /// A block of the pinned region, if the region has room.
    pub(super) fn pinned(
        arena: &Arena,
        bytes: usize,
        pinning: Pinning,
        home: Option<&'static ReturnList>,
    ) -> Option<Self> {
        let layout = Layout::from_size_align(bytes, ALIGNMENT_BYTES).expect("a size that fits");
        Some(Self { start: arena.take(bytes, pinning)?, layout, home, next: AtomicPtr::default() })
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

/// The free blocks of one thread that other threads have released. Adding and taking need no lock.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct ReturnList {
    /// Null, [`CLOSED`], or from `Arc::into_raw`.
    first: AtomicPtr<MemBlock>,
    bytes: AtomicUsize,
}

/// Marks a list whose thread has exited. No block has this address, which is misaligned.
const CLOSED: *mut MemBlock = ptr::without_provenance_mut(1);

/// A block may outlive its thread, so a list is never freed. A later thread reuses it.
static LISTS: Mutex<Vec<&'static ReturnList>> = Mutex::new(Vec::new());

impl ReturnList {
    /// A list for the calling thread, which must close it when it exits.
    pub(super) fn open() -> &'static Self {
        let mut lists = LISTS.lock();
        let reopens = |list: &&Self| {
            list.first.compare_exchange(CLOSED, ptr::null_mut(), Relaxed, Relaxed).is_ok()
        };
        lists.iter().copied().find(reopens).unwrap_or_else(|| {
            let list = &*Box::leak(Box::default());
            lists.push(list);
            list
        })
    }

    /// Frees the blocks of every thread's list.
    pub(super) fn free_all() {
        LISTS.lock().iter().for_each(|list| list.take_each(drop));
    }

    /// Frees the list's blocks, and all that are added later.
    pub(super) fn close(&self) {
        self.replace(CLOSED, drop);
    }

    /// Adds a block that nothing else refers to. Frees it instead if the list would then hold more
    /// than `bytes_max`.
    pub(super) fn push(&self, block: Arc<MemBlock>, bytes_max: usize) {
        let bytes = block.bytes();
        if self.bytes.fetch_add(bytes, Relaxed) + bytes > bytes_max {
            self.bytes.fetch_sub(bytes, Relaxed);
            return;
        }
        let raw = Arc::into_raw(block).cast_mut();
        let link = |first| {
            // SAFETY: the block is this thread's alone until the exchange succeeds.
            unsafe { (*raw).next.store(first, Relaxed) };
            (first != CLOSED).then_some(raw)
        };
        if self.first.fetch_update(Release, Relaxed, link).is_err() {
            self.bytes.fetch_sub(bytes, Relaxed);
            // SAFETY: it came from `into_raw` above, and no other thread has seen it.
            drop(unsafe { Arc::from_raw(raw) });
        }
    }

    /// Empties the list into `each`.
    pub(super) fn take_each(&self, each: impl FnMut(Arc<MemBlock>)) {
        if !self.first.load(Relaxed).is_null() {
            self.replace(ptr::null_mut(), each);
        }
    }

    /// Takes the whole chain at once, so it does not matter if a block has left and come back.
    fn replace(&self, with: *mut MemBlock, mut each: impl FnMut(Arc<MemBlock>)) {
        let unless_closed = |first| (first != CLOSED).then_some(with);
        let Ok(mut raw) = self.first.fetch_update(Acquire, Relaxed, unless_closed) else { return };
        let mut bytes = 0;
        while !raw.is_null() {
            // SAFETY: `push` made it with `into_raw`, and the exchange gave the chain to this call.
            let block = unsafe { Arc::from_raw(raw) };
            (raw, bytes) = (block.next.load(Relaxed), bytes + block.bytes());
            each(block);
        }
        self.bytes.fetch_sub(bytes, Relaxed);
    }
}
