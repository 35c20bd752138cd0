//! Pooled, aligned buffers.

mod arena;
mod block;
mod free_ranges;
mod pool;
mod view;

pub use arena::{ALIGNMENT_BYTES, pin_buffers, pinned_bytes_in_use, provide_buffers};
pub(crate) use arena::{claim_part, pinned_region};
pub use pool::limit_pools;
#[cfg(feature = "simulation")]
pub(crate) use pool::set_poison;
use smallvec::SmallVec;
pub use view::{Buf, BufMut};

/// A sequence of bytes in several buffers, for vectored I/O.
#[derive(Clone, Debug, Default, derive_more::IntoIterator)]
pub struct BufList {
    #[into_iterator(owned, ref)]
    parts: SmallVec<[Buf; 2]>,
    len: usize,
}

impl BufList {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a buffer at the end, unless it is empty.
    pub fn push(&mut self, buf: Buf) {
        if !buf.is_empty() {
            self.len += buf.len();
            self.parts.push(buf);
        }
    }

    /// As [`Self::push`], but merges `buf` into the last buffer if the two are adjacent in memory.
    pub fn join(&mut self, buf: &Buf) {
        if self.parts.last_mut().is_some_and(|last| last.try_merge(buf)) {
            self.len += buf.len();
        } else {
            self.push(buf.clone());
        }
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The buffers in order. None is empty.
    pub fn iter(&self) -> std::slice::Iter<'_, Buf> {
        self.parts.iter()
    }

    /// Drops the first `bytes`. Panics if there are fewer.
    pub fn advance(&mut self, mut bytes: usize) {
        self.len = self.len.checked_sub(bytes).expect("advanced past the end of a buffer list");
        let mut whole = 0;
        while bytes > 0 && bytes >= self.parts[whole].len() {
            bytes -= self.parts[whole].len();
            whole += 1;
        }
        self.parts.drain(..whole);
        if bytes > 0 {
            self.parts[0] = self.parts[0].slice(bytes..);
        }
    }

    /// The bytes as one buffer, copied only if they lie in several.
    pub fn into_contiguous(mut self) -> Buf {
        if self.parts.len() <= 1 {
            return self.parts.pop().unwrap_or_default();
        }
        let mut whole = BufMut::for_overwrite(self.len);
        let mut at = 0;
        for part in &self {
            whole[at..at + part.len()].copy_from_slice(part);
            at += part.len();
        }
        whole.freeze()
    }
}

impl From<Buf> for BufList {
    fn from(buf: Buf) -> Self {
        let mut list = Self::new();
        list.push(buf);
        list
    }
}

impl From<BufMut> for BufList {
    fn from(buf: BufMut) -> Self {
        buf.freeze().into()
    }
}

impl Extend<Buf> for BufList {
    fn extend<I: IntoIterator<Item = Buf>>(&mut self, bufs: I) {
        bufs.into_iter().for_each(|buf| self.push(buf));
    }
}

impl FromIterator<Buf> for BufList {
    fn from_iter<I: IntoIterator<Item = Buf>>(bufs: I) -> Self {
        let mut list = Self::new();
        list.extend(bufs);
        list
    }
}
