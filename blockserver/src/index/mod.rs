//! A segment's index: where each block of the volume, and of each snapshot, is stored.
//!
//! The live log and replay change it through the same methods, so they cannot disagree. No change
//! needs its page to be in memory. There is no I/O here: the map reads pages, and hands them in.

pub mod codec;
mod entry;
mod extents;
#[cfg(test)]
pub mod model;
mod page;
mod suspect;
mod table;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, ops::Range, rc::Rc};

use cairn_protocol::{
    ChunkId, SnapshotId,
    unit::{Sequence, UNIT_STRIDE},
};

pub use self::{
    entry::{Entry, PageAddress},
    extents::{Extent, PAGE_BLOCKS},
    page::{Generation, Page},
    table::{PageTable, page_numbers},
};
use self::{
    extents::{Place, Slot},
    page::{Change, HEAD},
    suspect::SuspectRanges,
};
use crate::records::Record;

/// The most chunks that one segment can have data in.
pub const CHUNKS_MAX: usize = Slot::MAX as usize;

/// The volume, or one snapshot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    pub generation: Generation,
    pub suspect: SuspectRanges,
}

impl Default for Version {
    fn default() -> Self {
        Self { generation: HEAD, suspect: SuspectRanges::default() }
    }
}

/// The versions of a segment, the pages that map their blocks, and the chunks that those point into.
#[derive(Clone, Debug, Default)]
pub struct Index {
    /// The last unit of the log that has been applied.
    pub sequence: Sequence,
    pub pages: PageTable,
    head: Version,
    snapshots: BTreeMap<SnapshotId, Version>,
    /// That of the last cut, even if its snapshot has been deleted.
    last_generation: Generation,
    /// By slot; a free slot holds [`ChunkId::NONE`].
    chunks: Vec<ChunkId>,
    slots: BTreeMap<ChunkId, Slot>,
}

impl Index {
    /// The volume itself if `snapshot` is none.
    pub fn version(&self, snapshot: SnapshotId) -> Option<&Version> {
        if snapshot == SnapshotId::NONE { Some(&self.head) } else { self.snapshots.get(&snapshot) }
    }

    pub fn slot_count(&self) -> usize {
        self.chunks.len()
    }

    /// Turns counts by slot into counts by chunk, and leaves out the zeros.
    pub fn by_chunk(&self, units: &[u32]) -> BTreeMap<ChunkId, u32> {
        let counts = self.chunks.iter().copied().zip(units.iter().copied());
        counts.filter(|&(_, units)| units > 0).collect()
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
        self.pages.write(Extent { block: blocks.start, blocks: blocks.end - blocks.start, place });
        self.head.suspect.clear(blocks);
    }

    /// Returns how many blocks of the volume the record may have trimmed.
    fn apply(&mut self, record: &Record) -> u32 {
        match *record {
            Record::Trim { block, blocks } => {
                self.head.suspect.clear(block..block + blocks);
                return self.pages.trim(block..block + blocks);
            }
            Record::Move { block, blocks, from, to } => {
                let Some(&slot) = self.slots.get(&from.chunk) else { return 0 };
                let place = Place { slot, offset_bytes: from.offset_bytes };
                let new = Place { slot: self.slot(to.chunk), offset_bytes: to.offset_bytes };
                self.pages.relocate(Extent { block, blocks, place }, new);
            }
            Record::Cut { snapshot } => self.cut(snapshot, self.head.suspect.clone()),
        }
        0
    }

    fn cut(&mut self, snapshot: SnapshotId, suspect: SuspectRanges) {
        self.last_generation += 1;
        let generation = self.last_generation;
        self.pages.keep(generation);
        if let Some(guess) = self.snapshots.insert(snapshot, Version { generation, suspect }) {
            self.pages.forget(&[guess.generation]);
        }
    }

    /// Makes the volume's contents those of `snapshot`, or empty if it is none.
    pub fn revert(&mut self, snapshot: SnapshotId, segment_blocks: u32) {
        if let Some(version) = self.snapshots.get(&snapshot) {
            self.head.suspect = version.suspect.clone();
            return self.pages.revert(version.generation);
        }
        self.pages.trim(0..u32::MAX);
        self.head = Version::default();
        if snapshot != SnapshotId::NONE {
            self.mark_all_suspect(segment_blocks);
        }
    }

    /// A gap begins here, and may hold the cuts of these snapshots. Until its cut is met, each has
    /// the contents from before the gap, marked suspect: those contents may be too old, but are
    /// never too new.
    pub fn mark_cuts_suspect(&mut self, snapshots: &[SnapshotId], segment_blocks: u32) {
        for &snapshot in snapshots {
            if !self.snapshots.contains_key(&snapshot) {
                self.cut(snapshot, SuspectRanges::all(segment_blocks));
            }
        }
    }

    /// Part of the log is missing, and might have changed any block.
    pub fn mark_all_suspect(&mut self, segment_blocks: u32) {
        self.head.suspect = SuspectRanges::all(segment_blocks);
    }

    /// Whether a gap or a lost page leaves the place of some block unknown.
    pub fn has_suspect_blocks(&self) -> bool {
        let mut versions = std::iter::once(&self.head).chain(self.snapshots.values());
        self.pages.totals().lost_pages > 0 || versions.any(|version| !version.suspect.is_empty())
    }

    /// Suspect blocks keep their last known contents, and those in `lost` chunks become zeros.
    pub fn accept_loss(&mut self, lost: &[ChunkId]) {
        for version in std::iter::once(&mut self.head).chain(self.snapshots.values_mut()) {
            version.suspect = SuspectRanges::default();
        }
        let mut slots: Vec<_> = lost.iter().filter_map(|id| self.slots.get(id).copied()).collect();
        slots.sort_unstable();
        if !slots.is_empty() {
            self.pages.change_all(&Change::Erase(Rc::new(slots)), |_| true);
        }
        lost.iter().for_each(|&chunk| self.release(chunk));
    }

    /// Returns whether any snapshot was dropped.
    pub fn retain_snapshots(&mut self, keep: impl Fn(SnapshotId) -> bool) -> bool {
        let mut dropped = Vec::new();
        self.snapshots.retain(|&snapshot, version| {
            let is_kept = keep(snapshot);
            dropped.extend((!is_kept).then_some(version.generation));
            is_kept
        });
        dropped.sort_unstable();
        if !dropped.is_empty() {
            self.pages.forget(&dropped);
        }
        !dropped.is_empty()
    }

    /// A copy of the index as it is now, for a checkpoint to store. It shares the resident pages.
    /// While it exists, every page keeps a change list of its later changes.
    pub fn image(&mut self) -> Self {
        self.pages.clear_needless_change_lists();
        self.clone()
    }

    pub fn memory_bytes(&self) -> usize {
        self.pages.totals().memory_bytes + self.chunks.len() * 36 + self.snapshots.len() * 64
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

    /// Returns how many blocks of the volume the records may have trimmed.
    pub fn apply(&mut self, records: &[Record]) -> u32 {
        let index = self.index();
        records.iter().fold(0, |sum, record| index.apply(record).saturating_add(sum))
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
