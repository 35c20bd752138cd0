//! Verifying a chunk's bytes: whether an append is valid, and which units of a replica are bad.

use std::ops::Range;

use cairn_protocol::CHUNK_MAX_BYTES;
use cairn_protocol::unit::{self, APPEND_MAX_UNITS, Stamp, UNIT_ALIGN, UNIT_BYTES, UNIT_STRIDE};
use cairn_protocol::wire::Code;
use cairn_reactor::{Safeguard, sabotaged};

/// How much of a replica is read at once. It exceeds a unit plus twice the largest write alignment.
pub(crate) const WINDOW_BYTES: u32 = 512 << 10;

/// Checks that `body` is one whole append, intact, and stamped for `offset_bytes`. `computed` has
/// the checksums of its blocks, if a NIC made them as they arrived.
pub(crate) fn check_append(
    stamp: Stamp,
    body: &[u8],
    computed: Option<&[u32]>,
    offset_bytes: u32,
    alignment_bytes: u32,
) -> Result<(), Code> {
    if body.len() < UNIT_BYTES || offset_bytes as usize + body.len() > CHUNK_MAX_BYTES as usize {
        return Err(Code::Invalid);
    }
    let first = stamp.trailer(body, offset_bytes).ok_or(Code::Corrupt)?;
    let units = u32::from(first.following) + 1;
    if units > APPEND_MAX_UNITS || unit::append_bytes(units, alignment_bytes) as usize != body.len()
    {
        return Err(Code::Invalid);
    }
    let (body, padding) = body.split_at(units as usize * UNIT_BYTES);
    for (index, unit) in (0..).zip(body.chunks_exact(UNIT_BYTES)) {
        let at = offset_bytes + index * UNIT_STRIDE;
        let verified = match computed.and_then(|checksums| checksums.get(index as usize)) {
            Some(&crc) => stamp.trailer(unit, at).filter(|trailer| trailer.data_crc == crc),
            None => stamp.verify(unit, at),
        };
        let trailer = match verified {
            Some(trailer) => trailer,
            None if sabotaged(Safeguard::CrcCheck) => continue,
            None => return Err(Code::Corrupt),
        };
        if u32::from(trailer.following) != units - 1 - index {
            return Err(Code::Invalid);
        }
    }
    if padding.iter().fold(0, |bits, byte| bits | byte) == 0 { Ok(()) } else { Err(Code::Corrupt) }
}

/// A scan of a replica's units, a window at a time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnitScan {
    pub stamp: Stamp,
    pub alignment_bytes: u32,
    end_bytes: u32,
    /// Where the unit after the last intact trailer begins.
    expected_bytes: u32,
    /// Where the search resumes. This is past `expected_bytes` only within a damaged range.
    from_bytes: u32,
    /// Bad or missing units so far. Where trailers are gone, it is as many as would fit.
    pub bad_blocks: u32,
}

impl UnitScan {
    /// `range` must start at the start of an append.
    pub fn new(stamp: Stamp, alignment_bytes: u32, range: Range<u32>) -> Self {
        let (expected_bytes, from_bytes, end_bytes) = (range.start, range.start, range.end);
        Self { stamp, alignment_bytes, end_bytes, expected_bytes, from_bytes, bad_blocks: 0 }
    }

    /// The range to read next, in whole blocks.
    pub fn next_window(&self, block_bytes: u32) -> Option<Range<u32>> {
        let start = self.from_bytes - self.from_bytes % block_bytes;
        let end = (start + WINDOW_BYTES).min(self.end_bytes.next_multiple_of(block_bytes));
        (self.from_bytes + UNIT_STRIDE <= self.end_bytes).then_some(start..end)
    }

    /// Scans a window that begins at `start_bytes`, and returns its bad or missing ranges.
    pub fn step(&mut self, window: &[u8], start_bytes: u32) -> Vec<Range<u32>> {
        let length_bytes = u32::try_from(window.len()).expect("a window is short");
        let end_bytes = self.end_bytes.min(start_bytes + length_bytes);
        let from_bytes = self.from_bytes;
        let bytes =
            &window[(from_bytes - start_bytes) as usize..(end_bytes - start_bytes) as usize];
        let mut gaps = Vec::new();
        for found in self.stamp.find(bytes, from_bytes) {
            let at = found.trailer.offset_bytes;
            if at > self.expected_bytes {
                self.bad_blocks += ((at - self.expected_bytes) / UNIT_STRIDE).max(1);
                gaps.push(self.expected_bytes.max(from_bytes)..at);
            }
            if !found.is_intact() {
                self.bad_blocks += 1;
                gaps.push(at..at + UNIT_STRIDE);
            }
            self.expected_bytes = found.trailer.next_offset_bytes(self.alignment_bytes);
        }
        self.from_bytes = from_bytes.max(self.expected_bytes);
        if self.from_bytes + UNIT_STRIDE <= end_bytes {
            gaps.push(self.from_bytes..end_bytes);
            self.from_bytes = (end_bytes - UNIT_STRIDE + 1).next_multiple_of(UNIT_ALIGN);
        }
        if end_bytes == self.end_bytes {
            self.bad_blocks += end_bytes.saturating_sub(self.expected_bytes) / UNIT_STRIDE;
        }
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }
}

/// Joins ranges, given in order, that are at most `slack_bytes` apart.
pub(crate) fn coalesce(
    ranges: impl IntoIterator<Item = Range<u32>>,
    slack_bytes: u32,
) -> Vec<Range<u32>> {
    let mut joined: Vec<Range<u32>> = Vec::new();
    for range in ranges {
        match joined.last_mut() {
            Some(last) if range.start <= last.end + slack_bytes => {
                last.end = last.end.max(range.end)
            }
            _ => joined.push(range),
        }
    }
    joined
}
