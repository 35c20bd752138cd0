//! The two kinds of view into a block of memory: shared, and writable.
#![allow(unsafe_code)]

use std::ops::{Bound, Deref, DerefMut, RangeBounds};
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::arena::{ALIGNMENT_BYTES, Arena};
use super::block::MemBlock;
use super::pool;

/// A shared, read-only view of a pooled buffer. Cloning and slicing copy nothing.
// Contents are users' data, and stay out of logs.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("Buf({len} B)")]
pub struct Buf {
    block: Option<Arc<MemBlock>>,
    // `offset + len` never exceeds the block's size, and both are zero without a block.
    offset: usize,
    len: usize,
}

impl Buf {
    /// An aligned copy of `bytes`.
    pub fn copy_from(bytes: &[u8]) -> Self {
        BufMut::copy_from(bytes).freeze()
    }

    /// A view of part of this one. Panics if `range` is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        let len = self[bounds].len();
        if len == 0 {
            return Self::default();
        }
        let skipped = match bounds.0 {
            Bound::Included(start) => start,
            Bound::Excluded(start) => start + 1,
            Bound::Unbounded => 0,
        };
        Self { block: self.block.clone(), offset: self.offset + skipped, len }
    }

    /// Makes the view writable without a copy, if it is the only one and starts on a page.
    pub fn try_into_mut(mut self) -> Result<BufMut, Self> {
        let unique = self.block.as_mut().is_none_or(|block| Arc::get_mut(block).is_some());
        if unique && self.offset.is_multiple_of(ALIGNMENT_BYTES) {
            Ok(BufMut(self))
        } else {
            Err(self)
        }
    }

    /// Whether it lies in the region of [`crate::pin_buffers`].
    pub fn is_pinned(&self) -> bool {
        self.block.as_ref().zip(Arena::get()).is_some_and(|(block, arena)| block.is_in(arena))
    }

    /// Extends this view over `next`, if `next` follows it directly in the same block.
    pub(super) fn try_merge(&mut self, next: &Self) -> bool {
        let shared = self.block.as_ref().zip(next.block.as_ref());
        let adjacent =
            shared.is_some_and(|(a, b)| Arc::ptr_eq(a, b)) && self.offset + self.len == next.offset;
        if adjacent {
            self.len += next.len;
        }
        adjacent
    }

    fn start(&self) -> *mut u8 {
        let base = self.block.as_ref().map_or(NonNull::dangling(), |block| block.start());
        base.as_ptr().wrapping_add(self.offset)
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range lies in a live, initialised block, which nobody writes while shared.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl Drop for Buf {
    #[inline]
    fn drop(&mut self) {
        // If two threads drop the last views at once, the block is freed instead of pooled.
        if let Some(block) = self.block.take()
            && Arc::strong_count(&block) == 1
        {
            // Other threads' reads must be over before the next owner writes.
            fence(Ordering::Acquire);
            pool::release(block);
        }
    }
}

/// A writable pooled buffer, aligned to [`ALIGNMENT_BYTES`].
#[derive(Default, derive_more::Debug, derive_more::Deref, derive_more::Into)]
#[debug("BufMut({} B)", _0.len)]
#[deref(forward)]
pub struct BufMut(Buf);

impl BufMut {
    /// A buffer of `len` bytes with unspecified contents, possibly another request's data.
    pub fn new(len: usize) -> Self {
        let mut buf = Self::for_overwrite(len);
        if let Some(byte) = pool::poison() {
            buf.fill(byte);
        }
        buf
    }

    /// As [`Self::new`], in the region of [`crate::pin_buffers`]. `None` if there is no room there.
    pub fn pinned(len: usize) -> Option<Self> {
        let block = pool::take_pinned(len.max(1))?;
        assert!(block.bytes() >= len);
        Some(Self(Buf { block: Some(block), offset: 0, len }))
    }

    /// A buffer of `len` zeros.
    pub fn zeroed(len: usize) -> Self {
        let mut buf = Self::for_overwrite(len);
        buf.fill(0);
        buf
    }

    /// A copy of `bytes`.
    pub fn copy_from(bytes: &[u8]) -> Self {
        let mut buf = Self::for_overwrite(bytes.len());
        buf.copy_from_slice(bytes);
        buf
    }

    /// For callers that never expose a byte that they have not written.
    pub(crate) fn for_overwrite(len: usize) -> Self {
        let block = (len > 0).then(|| pool::take(len));
        assert!(block.as_ref().is_none_or(|block| block.bytes() >= len));
        Self(Buf { block, offset: 0, len })
    }

    /// Whether it lies in the region of [`crate::pin_buffers`].
    pub fn is_pinned(&self) -> bool {
        self.0.is_pinned()
    }

    /// Shortens the buffer to at most `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        self.0.len = self.0.len.min(len);
    }

    /// Gives up writing, in exchange for sharing.
    pub fn freeze(self) -> Buf {
        self.0
    }
}

impl DerefMut for BufMut {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range lies in a live, initialised block, of which this is the only view.
        unsafe { slice::from_raw_parts_mut(self.0.start(), self.0.len) }
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl PartialEq for Buf {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Buf {}
