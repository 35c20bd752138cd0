//! Parses a write or a trim, and turns it into records and whole blocks.

use std::ops::Range;

use cairn_fabric::Incoming;
use cairn_protocol::{
    BLOCK_BYTES, crc32c,
    wire::{self, Code, IO_MAX_BLOCKS, WriteId},
};
use cairn_reactor::{Buf, BufMut, Safeguard, sabotaged};
use smallvec::SmallVec;

use crate::{
    metrics,
    records::{Address, Record},
    requests::head,
    stream::Block,
};

const BLOCK: u64 = BLOCK_BYTES as u64;

/// A change to part of a block, which has to be merged with the rest of it.
pub struct Patch {
    pub block: u32,
    within: Range<usize>,
    /// `None` for zeros.
    data: Option<Buf>,
    /// The stored version that has been read for the merge.
    pub base: Option<(Address, Block)>,
}

/// A parsed write or trim: its whole blocks, and its partial blocks.
pub struct Change {
    pub write_id: WriteId,
    pub whole: Range<u32>,
    /// The whole blocks' bytes, and the array of their checksums. `None` for a trim.
    data: Option<(Buf, Buf)>,
    pub patches: SmallVec<[Patch; 2]>,
}

/// The block that each patch has made; `None` is a block that stays a hole.
pub type Merged = SmallVec<[Option<Block>; 2]>;

/// A range of bytes as its whole blocks, and the parts of blocks before and after them.
struct Split {
    whole: Range<u32>,
    before: Option<(u32, Range<usize>)>,
    after: Option<(u32, Range<usize>)>,
}

fn split(offset_bytes: u64, length_bytes: u64, segment_blocks: u32) -> Result<Split, Code> {
    let end_bytes = offset_bytes.checked_add(length_bytes).ok_or(Code::Invalid)?;
    if length_bytes == 0 || end_bytes > u64::from(segment_blocks) * BLOCK {
        return Err(Code::Invalid);
    }
    let at = |bytes: u64| {
        let block = u32::try_from(bytes / BLOCK).expect("within the segment");
        (block, usize::try_from(bytes % BLOCK).expect("within a block"))
    };
    let ((first, from), (last, to)) = (at(offset_bytes), at(end_bytes));
    if first == last {
        return Ok(Split { whole: first..first, before: Some((first, from..to)), after: None });
    }
    Ok(Split {
        whole: first + u32::from(from > 0)..last,
        before: (from > 0).then_some((first, from..BLOCK_BYTES)),
        after: (to > 0).then_some((last, 0..to)),
    })
}

fn checksums(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&crc| u32::from_le_bytes(crc))
}

impl Change {
    pub fn parse_write(request: &mut Incoming, segment_blocks: u32) -> Result<Self, Code> {
        let write: wire::Write = head(request);
        let Split { whole, before, after } =
            split(write.offset_bytes, write.length_bytes, segment_blocks)?;
        let parts = whole.len() + usize::from(before.is_some()) + usize::from(after.is_some());
        let length_bytes = usize::try_from(write.length_bytes).map_err(|_| Code::Invalid)?;
        let (data, crcs) = request.take_body_split(length_bytes).ok_or(Code::Invalid)?;
        if parts > IO_MAX_BLOCKS as usize || crcs.len() != parts * 4 {
            return Err(Code::Invalid);
        }
        // ChunkServers check whole blocks too, but their refusal would hold up the whole log.
        if !wire::block_parts(write.offset_bytes, &data).map(crc32c).eq(checksums(&crcs)) {
            return Err(Code::Corrupt);
        }
        let start = before.as_ref().map_or(0, |(_, within)| within.len());
        let end = start + whole.len() * BLOCK_BYTES;
        let first_crc = 4 * usize::from(before.is_some());
        let patch = |part, bytes: Range<usize>| Patch::new(part, Some(data.slice(bytes)));
        let patches = before.map(|part| patch(part, 0..start)).into_iter();
        let patches = patches.chain(after.map(|part| patch(part, end..length_bytes))).collect();
        metrics::WRITTEN_BYTES.inc_by(write.length_bytes);
        let data = Some((data.slice(start..end), crcs.slice(first_crc..)));
        Ok(Self { write_id: write.write_id, whole, data, patches })
    }

    pub fn parse_zero(zero: wire::Zero, segment_blocks: u32) -> Result<Self, Code> {
        let Split { whole, before, after } =
            split(zero.offset_bytes, zero.length_bytes, segment_blocks)?;
        let patches = before.into_iter().chain(after).map(|part| Patch::new(part, None)).collect();
        Ok(Self { write_id: zero.write_id, whole, data: None, patches })
    }

    pub fn trims(&self, merged: &Merged) -> impl Iterator<Item = Record> {
        let holes = self.patches.iter().zip(merged).filter(|(_, block)| block.is_none());
        let holes = holes.map(|(patch, _)| patch.block..patch.block + 1);
        let whole = (self.data.is_none() && !self.whole.is_empty()).then(|| self.whole.clone());
        holes.chain(whole).map(|it| Record::Trim { block: it.start, blocks: it.end - it.start })
    }

    pub fn blocks(&self, merged: &Merged) -> impl Iterator<Item = (u32, Block)> {
        let whole = self.data.iter().flat_map(|(data, crcs)| {
            let block = |(crc, at)| Block { data: data.slice(at..at + BLOCK_BYTES), crc };
            self.whole.clone().zip(checksums(crcs).zip((0..).step_by(BLOCK_BYTES)).map(block))
        });
        let patched = self.patches.iter().zip(merged);
        whole.chain(patched.filter_map(|(patch, block)| Some((patch.block, block.clone()?))))
    }
}

impl Patch {
    fn new((block, within): (u32, Range<usize>), data: Option<Buf>) -> Self {
        Self { block, within, data, base: None }
    }

    pub fn apply(&self, base: Option<Block>) -> Option<Block> {
        let mut data = match (base, &self.data) {
            (None, None) => return None,
            (None, Some(_)) => BufMut::zeroed(BLOCK_BYTES),
            (Some(base), _) => {
                // The new checksum must not cover up bytes that were corrupted in memory.
                let intact = crc32c(&base.data) == base.crc || sabotaged(Safeguard::CrcCheck);
                assert!(intact, "a verified block changed in memory");
                BufMut::copy_from(&base.data)
            }
        };
        match &self.data {
            Some(bytes) => data[self.within.clone()].copy_from_slice(bytes),
            None => data[self.within.clone()].fill(0),
        }
        Some(Block { crc: crc32c(&data), data: data.freeze() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_split_into_whole_blocks_and_edges() {
        for (offset, length, whole, before, after) in [
            (0, 8192, 0..2, None, None),
            (4096, 10, 1..1, Some((1, 0..10)), None),
            (4100, 4092, 2..2, Some((1, 4..4096)), None),
            (4095, 2, 1..1, Some((0, 4095..4096)), Some((1, 0..1))),
            (1, 12_288, 1..3, Some((0, 1..4096)), Some((3, 0..1))),
        ] {
            let split = split(offset, length, 4).unwrap();
            assert_eq!((split.whole, split.before, split.after), (whole, before, after));
        }
        for (offset, length) in [(0, 0), (16_384, 1), (1, 16_384), (u64::MAX, 2)] {
            assert_eq!(split(offset, length, 4).err(), Some(Code::Invalid));
        }
    }
}
