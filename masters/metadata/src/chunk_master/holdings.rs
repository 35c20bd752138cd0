//! Running totals of each volume's space, so that listing volumes visits no chunk.

use std::collections::BTreeMap;

use cairn_protocol::{DiskId, SegmentId, VolumeId, code::Redundancy};

use super::table::Disk;
use crate::stored;

/// The space of the chunks that a volume's segments list, shared chunks included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    /// The size of one copy of the chunks.
    pub stored_bytes: u64,
    /// The space that the chunks take on all disks.
    pub raw_bytes: u64,
    /// The size of one copy of the sealed chunks, by redundancy.
    pub stored_as: BTreeMap<Redundancy, u64>,
}

/// The [`VolumeSpace`] of every volume.
#[derive(Debug, Default)]
pub struct Holdings(BTreeMap<VolumeId, Holding>);

/// Adds a chunk's bytes to a total, or subtracts them.
pub type Sign = fn(u64, u64) -> u64;
pub const ADD: Sign = |sum, bytes| sum + bytes;
pub const SUBTRACT: Sign = |sum, bytes| sum - bytes;

impl Holdings {
    pub fn of(&self, volume: VolumeId) -> Holding {
        self.0.get(&volume).cloned().unwrap_or_default()
    }

    pub fn count(
        &mut self,
        sign: Sign,
        chunk: &stored::Chunk,
        holders: &[SegmentId],
        disks: &BTreeMap<DiskId, Disk>,
    ) {
        // Segments list exactly the chunks that are in use.
        if !chunk.in_use || holders.is_empty() {
            return;
        }
        let footprint = |id| disks[&id].record.footprint_bytes(chunk.reserved_bytes());
        let raw_bytes = chunk.disk_ids().map(footprint).sum();
        for holder in holders {
            let holding = self.0.entry(holder.volume).or_default();
            holding.raw_bytes = sign(holding.raw_bytes, raw_bytes);
            if !chunk.is_parity() {
                holding.stored_bytes = sign(holding.stored_bytes, chunk.reserved_bytes().into());
                let sealed = holding.stored_as.entry(chunk.kept()).or_default();
                *sealed = sign(*sealed, chunk.sealed_bytes().into());
                holding.stored_as.retain(|_, bytes| *bytes > 0);
            }
            if holding.raw_bytes == 0 && holding.stored_bytes == 0 {
                self.0.remove(&holder.volume);
            }
        }
    }
}
