//! Applies the units of one chunk to an index, in order.

use std::ops::Range;

use cairn_protocol::{ChunkId, unit::UNIT_STRIDE};

use super::Index;
use crate::records::Record;

/// Joins neighbouring writes, so that a long run costs the index a single change. The index is up
/// to date once this is dropped.
pub struct Batch<'a> {
    index: &'a mut Index,
    chunk: ChunkId,
    blocks: Range<u32>,
    offset_bytes: u32,
}

impl Index {
    pub fn batch(&mut self, chunk: ChunkId) -> Batch<'_> {
        Batch { index: self, chunk, blocks: 0..0, offset_bytes: 0 }
    }
}

impl Batch<'_> {
    pub fn write(&mut self, block: u32, offset_bytes: u32) {
        let next_bytes = self.offset_bytes + (self.blocks.end - self.blocks.start) * UNIT_STRIDE;
        if (block, offset_bytes) != (self.blocks.end, next_bytes) {
            self.index();
            (self.blocks.start, self.offset_bytes) = (block, offset_bytes);
        }
        self.blocks.end = block + 1;
    }

    /// Returns how many blocks of the volume the records trimmed.
    pub fn apply(&mut self, records: &[Record]) -> u32 {
        let index = self.index();
        let before = index.head.map.mapped_blocks();
        records.iter().for_each(|record| index.apply(record));
        before - index.head.map.mapped_blocks()
    }

    /// The index, with everything so far applied.
    pub fn index(&mut self) -> &mut Index {
        let blocks = std::mem::take(&mut self.blocks);
        if !blocks.is_empty() {
            self.index.write(blocks, self.chunk, self.offset_bytes);
        }
        self.index
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.index();
    }
}
