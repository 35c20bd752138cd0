//! The bytes of a packed chunk that are durable in the write-ahead area, kept in memory until the
//! chunk's own extents have them too.

use std::ops::Range;

use cairn_reactor::{Buf, BufMut};

/// Consecutive bytes of a chunk, from the start of a page.
pub(crate) struct Span {
    pub start_bytes: u32,
    pub bytes: Vec<u8>,
}

impl Span {
    pub fn end_bytes(&self) -> u32 {
        self.start_bytes + u32::try_from(self.bytes.len()).expect("it lies in a chunk")
    }

    /// The whole pages that the span touches.
    pub fn pages(&self, page_bytes: u32) -> Range<u32> {
        self.start_bytes..self.end_bytes().next_multiple_of(page_bytes)
    }

    /// Copies a range of those pages, with zeros beyond the span's end.
    pub fn copy(&self, range: Range<u32>) -> Buf {
        let rest = self.bytes.get((range.start - self.start_bytes) as usize..).unwrap_or_default();
        let (mut copy, held) = (BufMut::new(range.len()), rest.len().min(range.len()));
        copy[..held].copy_from_slice(&rest[..held]);
        copy[held..].fill(0);
        copy.freeze()
    }
}

/// What a chunk has in the write-ahead area. A partial last page stays here after its write-back,
/// since the next append needs it.
#[derive(Default)]
pub(crate) struct Pending {
    /// In order. Between two spans lie the pages that a large append wrote in place.
    pub spans: Vec<Span>,
    /// How many bytes were added since the last write-back.
    pub unwritten_bytes: usize,
    /// The position of the first record that has an entry which no write-back has covered.
    pub first_position: Option<u64>,
    /// The position of the last record that has an entry of the chunk.
    pub last_position: Option<u64>,
    /// Write-backs that the device refused for lack of space.
    pub refused_write_backs: u64,
}

impl Pending {
    pub fn push(&mut self, offset_bytes: u32, data: &[u8], page_bytes: u32) {
        self.unwritten_bytes += data.len();
        match self.spans.last_mut().filter(|last| last.end_bytes() == offset_bytes) {
            Some(last) => last.bytes.extend_from_slice(data),
            None => {
                assert!(offset_bytes.is_multiple_of(page_bytes), "a span begins a page");
                self.spans.push(Span { start_bytes: offset_bytes, bytes: data.to_vec() });
            }
        }
    }

    /// What the last page holds, unless it is full.
    pub fn partial_page(&self, page_bytes: u32) -> Option<Span> {
        let last = self.spans.last()?;
        let held_bytes = last.end_bytes() % page_bytes;
        (held_bytes > 0).then(|| Span {
            start_bytes: last.end_bytes() - held_bytes,
            bytes: last.bytes[last.bytes.len() - held_bytes as usize..].to_vec(),
        })
    }

    /// Notes that every span is durable in the chunk's extents.
    pub fn mark_written(&mut self, page_bytes: u32) {
        self.spans = self.partial_page(page_bytes).into_iter().collect();
        self.unwritten_bytes = 0;
    }

    /// Cuts a range into parts, in order, each with the span that holds it. The device has the
    /// others.
    pub fn split(
        &self,
        range: Range<u32>,
        page_bytes: u32,
    ) -> impl Iterator<Item = (Range<u32>, Option<&Span>)> {
        let (mut at, mut spans) = (range.start, self.spans.iter().peekable());
        std::iter::from_fn(move || {
            while spans.next_if(|span| span.pages(page_bytes).end <= at).is_some() {}
            let (end, span) = match spans.peek() {
                Some(&span) if span.start_bytes <= at => (span.pages(page_bytes).end, Some(span)),
                next => (next.map_or(range.end, |span| span.start_bytes), None),
            };
            let part = at..end.min(range.end);
            at = part.end;
            (!part.is_empty()).then_some((part, span))
        })
    }
}
