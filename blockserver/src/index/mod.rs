//! A segment's index: where each block of the volume, and of each snapshot, is stored.
//!
//! The live log and replay change it through the same methods, so they cannot disagree.

pub mod codec;
mod liveness;
mod map;
mod page;
mod suspect;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, ops::Range, rc::Rc};

use cairn_protocol::{
    ChunkId, SnapshotId,
    unit::{Sequence, UNIT_STRIDE},
    wire,
};
pub use liveness::{count_live, visit_live};
pub use page::Extent;

use self::{
    map::BlockMap,
    page::{PAGE_BLOCKS, Place, Slot},
    suspect::SuspectRanges,
};
use crate::records::Record;

/// The most chunks that one segment can have data in.
pub const CHUNKS_MAX: usize = Slot::MAX as usize;

/// The contents of the volume, or of one snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version {
    pub map: BlockMap,
    pub suspect: SuspectRanges,
}

/// The block maps of a segment's volume and snapshots, and the chunks that they point into.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Index {
    /// The last unit of the log that has been applied.
    pub sequence: Sequence,
    head: Version,
    snapshots: BTreeMap<SnapshotId, Version>,
    /// By slot; a free slot holds [`ChunkId::NONE`].
    chunks: Vec<ChunkId>,
    slots: BTreeMap<ChunkId, Slot>,
}

impl Index {
    /// The volume itself if `snapshot` is none.
    pub fn version(&self, snapshot: SnapshotId) -> Option<&Version> {
        if snapshot == SnapshotId::NONE { Some(&self.head) } else { self.snapshots.get(&snapshot) }
    }

    pub fn head(&self) -> &Version {
        &self.head
    }

    fn versions(&self) -> impl Iterator<Item = &Version> {
        std::iter::once(&self.head).chain(self.snapshots.values())
    }

    pub fn chunk(&self, slot: Slot) -> ChunkId {
        self.chunks[usize::from(slot)]
    }

    fn slot(&mut self, chunk: ChunkId) -> Slot {
        *self.slots.entry(chunk).or_insert_with(|| {
            let free = self.chunks.iter().position(|&held| held == ChunkId::NONE);
            let at = free.unwrap_or_else(|| {
                self.chunks.push(ChunkId::NONE);
                self.chunks.len() - 1
            });
            self.chunks[at] = chunk;
            at.try_into().expect("allocation stops before the slots run out")
        })
    }

    /// Frees the slot of a chunk in which no version has a block.
    pub fn release(&mut self, chunk: ChunkId) {
        if let Some(slot) = self.slots.remove(&chunk) {
            self.chunks[usize::from(slot)] = ChunkId::NONE;
        }
    }

    pub fn batch(&mut self, chunk: ChunkId) -> Batch<'_> {
        Batch { index: self, chunk, blocks: 0..0, offset_bytes: 0 }
    }

    /// Neighbouring `blocks` were written to neighbouring units, from `offset_bytes` on.
    fn write(&mut self, blocks: Range<u32>, chunk: ChunkId, offset_bytes: u32) {
        let place = Place { slot: self.slot(chunk), offset_bytes };
        let extent = Extent { block: blocks.start, blocks: blocks.end - blocks.start, place };
        self.head.map.insert(extent);
        self.head.suspect.clear(blocks);
    }

    fn apply(&mut self, record: &Record) {
        match *record {
            Record::Trim { block, blocks } => {
                self.head.map.remove(block..block + blocks);
                self.head.suspect.clear(block..block + blocks);
            }
            Record::Move { block, blocks, from, to } => {
                let Some(&slot) = self.slots.get(&from.chunk) else { return };
                let place = Place { slot, offset_bytes: from.offset_bytes };
                let new = Place { slot: self.slot(to.chunk), offset_bytes: to.offset_bytes };
                for version in self.versions() {
                    version.map.relocate(Extent { block, blocks, place }, new);
                }
            }
            Record::Cut { snapshot } => {
                self.snapshots.insert(snapshot, self.head.clone());
            }
        }
    }

    /// Makes the volume's contents those of `snapshot`, or empty if it is none.
    pub fn revert(&mut self, snapshot: SnapshotId, segment_blocks: u32) {
        self.head = match self.snapshots.get(&snapshot) {
            Some(version) => version.clone(),
            None if snapshot == SnapshotId::NONE => Version::default(),
            None => Version::all_suspect(BlockMap::default(), segment_blocks),
        };
    }

    /// A gap begins here, and may hold the cuts of these snapshots. Until its cut is met, each has
    /// the contents from before the gap, marked suspect: those contents may be too old, but are
    /// never too new.
    pub fn mark_cuts_suspect(&mut self, snapshots: &[SnapshotId], segment_blocks: u32) {
        for &snapshot in snapshots {
            let before = || Version::all_suspect(self.head.map.clone(), segment_blocks);
            self.snapshots.entry(snapshot).or_insert_with(before);
        }
    }

    /// Part of the log is missing, and might have changed any block.
    pub fn mark_all_suspect(&mut self, segment_blocks: u32) {
        self.head.suspect = SuspectRanges::all(segment_blocks);
    }

    pub fn has_suspect_blocks(&self) -> bool {
        self.versions().any(|version| !version.suspect.is_empty())
    }

    /// Suspect blocks keep their last known contents, and those in `lost` chunks become zeros.
    pub fn accept_loss(&mut self, lost: &[ChunkId]) {
        let slots: Vec<Slot> = lost.iter().filter_map(|id| self.slots.get(id).copied()).collect();
        for version in std::iter::once(&mut self.head).chain(self.snapshots.values_mut()) {
            version.suspect = SuspectRanges::default();
            let mut gone = Vec::new();
            version.map.visit(0..u32::MAX, |extent| {
                if slots.contains(&extent.place.slot) {
                    gone.push(extent.block..extent.end());
                }
            });
            gone.into_iter().for_each(|blocks| version.map.remove(blocks));
        }
        lost.iter().for_each(|&chunk| self.release(chunk));
    }

    /// Returns whether any snapshot was dropped.
    pub fn retain_snapshots(&mut self, keep: impl Fn(SnapshotId) -> bool) -> bool {
        let before = self.snapshots.len();
        self.snapshots.retain(|&snapshot, _| keep(snapshot));
        self.snapshots.len() < before
    }

    /// The memory that the index takes, with each shared page counted once.
    pub fn memory_bytes(&self) -> usize {
        // A page's shared header, and the allocator's overhead for it and for the extents.
        const PAGE_BYTES: usize = 48 + 2 * 8;
        // A directory's nodes are about two thirds full.
        const ENTRY_BYTES: usize = 18;
        let pages = self.versions().flat_map(|version| version.map.pages().values());
        let share = |page: &map::SharedPage| {
            ENTRY_BYTES + (PAGE_BYTES + page.borrow().heap_bytes()) / Rc::strong_count(page)
        };
        pages.map(share).sum::<usize>() + self.chunks.len() * 32
    }
}

/// Applies the units of one chunk to an index, in order. It joins neighbouring writes, so that a
/// long run costs the index a single change. The index is up to date once this is dropped.
pub struct Batch<'a> {
    index: &'a mut Index,
    chunk: ChunkId,
    blocks: Range<u32>,
    offset_bytes: u32,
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

impl Version {
    fn all_suspect(map: BlockMap, segment_blocks: u32) -> Self {
        Self { map, suspect: SuspectRanges::all(segment_blocks) }
    }

    /// The runs of `blocks` that differ from `base`, and how many blocks that answer covers. It
    /// stops early so that neither the answer nor the time taken is unbounded.
    pub fn runs(&self, base: &Self, blocks: Range<u32>) -> (Vec<wire::Run>, u32) {
        const PAGES_MAX: usize = 256;
        let mut runs: Vec<wire::Run> = Vec::new();
        let mut at = blocks.start;
        for _ in 0..PAGES_MAX {
            let next = |version: &Self| {
                version.map.pages().range(at / PAGE_BLOCKS..).next().map(|(&number, _)| number)
            };
            let number = next(self).into_iter().chain(next(base)).min();
            let Some(number) = number.filter(|number| number * PAGE_BLOCKS < blocks.end) else {
                at = blocks.end;
                break;
            };
            self.map.differences(&base.map, number, |block, mapped| {
                let data = u32::from(mapped);
                match runs.last_mut() {
                    _ if !blocks.contains(&block) => {}
                    Some(run) if run.first_block + run.blocks == block && run.data == data => {
                        run.blocks += 1;
                    }
                    _ => runs.push(wire::Run { first_block: block, blocks: 1, data }),
                }
            });
            at = blocks.end.min((number + 1) * PAGE_BLOCKS);
            if at == blocks.end || runs.len() + PAGE_BLOCKS as usize > wire::MAP_MAX_RUNS {
                break;
            }
        }
        (runs, at - blocks.start)
    }
}
