//! Random changes to an index, and a simple model of what each version should then hold.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{ChunkId, SnapshotId, unit::UNIT_STRIDE};
use fastrand::Rng;

use super::Index;
use crate::records::{Address, Record};

/// The chunk and offset of each block.
pub type Contents = Vec<Option<(ChunkId, u32)>>;

/// A segment's versions, block by block.
pub struct Model {
    pub versions: BTreeMap<SnapshotId, Contents>,
    pub rng: Rng,
    blocks: u32,
    steps: u64,
    /// Where the next unit goes. No place is used twice.
    next: Address,
    /// Runs that were written or moved, which may since have died.
    runs: Vec<(u32, u32, Address)>,
}

impl Model {
    pub fn new(seed: u64, blocks: u32) -> Self {
        let versions = BTreeMap::from([(SnapshotId::NONE, vec![None; blocks as usize])]);
        let next = Address { chunk: ChunkId(1 << 20), offset_bytes: 0 };
        Self { versions, rng: Rng::with_seed(seed), blocks, steps: 0, next, runs: Vec::new() }
    }

    fn head(&mut self) -> &mut Contents {
        self.versions.get_mut(&SnapshotId::NONE).unwrap()
    }

    fn allocate(&mut self, block: u32, blocks: u32) -> Address {
        if self.rng.u8(..8) == 0 || self.next.offset_bytes > 32 << 20 {
            self.next = Address { chunk: ChunkId(self.next.chunk.0 + 1), offset_bytes: 0 };
        }
        let at = self.next;
        self.next.offset_bytes += blocks * UNIT_STRIDE + self.rng.u32(..2) * 16;
        self.runs.push((block, blocks, at));
        at
    }

    pub fn write(&mut self, index: &mut Index, block: u32, blocks: u32) {
        let at = self.allocate(block, blocks);
        for nth in 0..blocks {
            let place = (at.chunk, at.offset_bytes + nth * UNIT_STRIDE);
            self.head()[(block + nth) as usize] = Some(place);
        }
        index.write(block..block + blocks, at.chunk, at.offset_bytes);
    }

    fn relocate(&mut self, index: &mut Index) {
        let Some(&(block, blocks, from)) = self.rng.choice(&self.runs) else { return };
        let to = self.allocate(block, blocks);
        for contents in self.versions.values_mut() {
            for (nth, place) in (0..blocks).zip(&mut contents[block as usize..]) {
                if *place == Some((from.chunk, from.offset_bytes + nth * UNIT_STRIDE)) {
                    *place = Some((to.chunk, to.offset_bytes + nth * UNIT_STRIDE));
                }
            }
        }
        index.apply(&Record::Move { block, blocks, from, to });
    }

    pub fn any_version(&mut self) -> SnapshotId {
        *self.rng.choice(self.versions.keys()).unwrap()
    }

    /// Makes one change to both. Writes and trims go to the first `hot_blocks`.
    pub fn step(&mut self, index: &mut Index, hot_blocks: u32) {
        self.steps += 1;
        let (block, snapshot) = (self.rng.u32(..hot_blocks), self.any_version());
        let longest = *self.rng.choice(&[1, 1, 4, 500, 2000]).unwrap();
        let blocks = self.rng.u32(1..=longest).min(hot_blocks - block);
        match self.rng.u32(..80) {
            0..5 => {
                let (snapshot, copy) = (SnapshotId(self.steps), self.head().clone());
                self.versions.insert(snapshot, copy);
                index.apply(&Record::Cut { snapshot });
            }
            5..8 if snapshot != SnapshotId::NONE => {
                self.versions.remove(&snapshot);
                assert!(index.retain_snapshots(|it| it != snapshot));
            }
            8..10 if snapshot != SnapshotId::NONE => {
                *self.head() = self.versions[&snapshot].clone();
                index.revert(snapshot, self.blocks);
            }
            10 if !self.runs.is_empty() => {
                let lost = self.runs[self.rng.usize(..self.runs.len())].2.chunk;
                for place in self.versions.values_mut().flatten() {
                    place.take_if(|place| place.0 == lost);
                }
                index.accept_loss(&[lost]);
            }
            11..22 => {
                self.head()[block as usize..][..blocks as usize].fill(None);
                index.apply(&Record::Trim { block, blocks });
            }
            22..40 => self.relocate(index),
            _ => self.write(index, block, blocks),
        }
    }

    /// The units that some version needs, each with its block.
    pub fn live(&self) -> BTreeSet<(u32, (ChunkId, u32))> {
        let blocks = self.versions.values().flat_map(|contents| (0..).zip(contents));
        blocks.filter_map(|(block, &place)| Some((block, place?))).collect()
    }

    pub fn live_by_chunk(&self) -> BTreeMap<ChunkId, u32> {
        let mut counts = BTreeMap::new();
        self.live().into_iter().for_each(|(_, (chunk, _))| *counts.entry(chunk).or_default() += 1);
        counts
    }
}
