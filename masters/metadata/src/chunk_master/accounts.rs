//! Running totals of each disk's and each volume's space, so that a listing visits no chunk.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{ChunkId, DiskId, SegmentId, VolumeId, code::Redundancy};

use crate::stored;

/// A disk's record, with the chunks that have space reserved on it.
#[derive(Debug, Default)]
pub struct Disk {
    pub record: stored::Disk,
    pub chunks: BTreeSet<ChunkId>,
    pub reserved_bytes: u64,
    /// The part of `reserved_bytes` that is for sealed chunks.
    pub sealed_bytes: u64,
}

impl Disk {
    pub fn reserve(&mut self, chunk: &stored::Chunk) {
        if self.chunks.insert(ChunkId(chunk.id)) {
            self.reserved_bytes += self.record.footprint_bytes(chunk.reserved_bytes());
            self.sealed_bytes += self.record.footprint_bytes(chunk.sealed_bytes());
        }
    }

    pub fn unreserve(&mut self, chunk: &stored::Chunk) {
        if self.chunks.remove(&ChunkId(chunk.id)) {
            self.reserved_bytes -= self.record.footprint_bytes(chunk.reserved_bytes());
            self.sealed_bytes -= self.record.footprint_bytes(chunk.sealed_bytes());
        }
    }
}

/// The space of the chunks that a volume's segments list, shared chunks included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VolumeSpace {
    /// The size of one copy of the chunks.
    pub stored_bytes: u64,
    /// The space that the chunks take on all disks.
    pub raw_bytes: u64,
    /// The size of one copy of the sealed chunks, by redundancy.
    pub stored_as: BTreeMap<Redundancy, u64>,
}

/// The [`VolumeSpace`] of every volume.
#[derive(Debug, Default)]
pub struct SpaceByVolume(BTreeMap<VolumeId, VolumeSpace>);

/// Adds a chunk's bytes to a total, or subtracts them.
pub type Sign = fn(u64, u64) -> u64;
pub const ADD: Sign = |sum, bytes| sum + bytes;
pub const SUBTRACT: Sign = |sum, bytes| sum - bytes;

impl SpaceByVolume {
    pub fn of(&self, volume: VolumeId) -> VolumeSpace {
        self.0.get(&volume).cloned().unwrap_or_default()
    }

    pub fn count(
        &mut self,
        sign: Sign,
        chunk: &stored::Chunk,
        referrers: &[SegmentId],
        disks: &BTreeMap<DiskId, Disk>,
    ) {
        // Segments list exactly the chunks that are in use.
        if !chunk.in_use || referrers.is_empty() {
            return;
        }
        let footprint = |id| disks[&id].record.footprint_bytes(chunk.reserved_bytes());
        let raw_bytes = chunk.disk_ids().map(footprint).sum();
        for referrer in referrers {
            let space = self.0.entry(referrer.volume).or_default();
            space.raw_bytes = sign(space.raw_bytes, raw_bytes);
            if !chunk.is_parity() {
                space.stored_bytes = sign(space.stored_bytes, chunk.reserved_bytes().into());
                let sealed = space.stored_as.entry(chunk.redundancy_type()).or_default();
                *sealed = sign(*sealed, chunk.sealed_bytes().into());
                space.stored_as.retain(|_, bytes| *bytes > 0);
            }
            if space.raw_bytes == 0 && space.stored_bytes == 0 {
                self.0.remove(&referrer.volume);
            }
        }
    }
}
