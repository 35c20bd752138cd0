//! What the disks have reported of their replicas to one leader.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{
    ChunkId, DiskId,
    pb::{self, replica_report},
};

/// What a disk last reported of one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaState {
    pub state: replica_report::State,
    pub length_bytes: u32,
    pub lost_blocks: u32,
    pub damaged: bool,
    pub repairing: bool,
}

impl ReplicaState {
    /// Sealed, with nothing known to be wrong.
    pub fn is_clean(&self) -> bool {
        self.state == replica_report::State::Sealed && !self.damaged && self.lost_blocks == 0
    }
}

/// The replicas that one disk has reported.
#[derive(Default)]
pub struct Inventory {
    /// Part of the inventory has arrived.
    pub is_begun: bool,
    /// All of it has, so `reported` is all that the disk holds.
    pub is_complete: bool,
    pub reported: BTreeSet<ChunkId>,
    /// Replicas with a drop task that the reports may not show yet. They do not count as sources.
    pub dropping: BTreeSet<ChunkId>,
    /// For how many more heartbeats the disk's used space may still count dropped replicas.
    pub freeing_heartbeats: u8,
}

/// The latest report on every replica, by chunk and by disk.
#[derive(Default)]
pub struct ReplicaTracker {
    /// Every disk has an entry from the moment that the leader sees it.
    pub(super) inventories: BTreeMap<DiskId, Inventory>,
    reports: BTreeMap<(ChunkId, DiskId), ReplicaState>,
    /// Chunks whose replicas may not have been reported yet, and until when.
    pub(super) settling: BTreeMap<ChunkId, Duration>,
}

impl ReplicaTracker {
    pub(super) fn inventory(&mut self, disk: DiskId) -> &mut Inventory {
        self.inventories.entry(disk).or_default()
    }

    pub fn is_inventoried(&self, disk: DiskId) -> bool {
        self.inventories.get(&disk).is_some_and(|it| it.is_complete)
    }

    pub(super) fn accepts_reports(&self, disk: DiskId) -> bool {
        self.inventories.get(&disk).is_some_and(|it| it.is_begun || it.is_complete)
    }

    /// Whether the server of these disks has to begin its inventory anew.
    pub fn lacks_inventory(&self, disks: &[DiskId]) -> bool {
        !disks.iter().all(|&disk| self.accepts_reports(disk))
    }

    pub fn count_reported(&self, disks: &[DiskId]) -> usize {
        disks.iter().filter_map(|disk| self.inventories.get(disk)).map(|it| it.reported.len()).sum()
    }

    pub(super) fn forget(&mut self, disk: DiskId) {
        let inventory = self.inventory(disk);
        (inventory.is_begun, inventory.is_complete) = (false, false);
        for chunk in std::mem::take(&mut inventory.reported) {
            self.reports.remove(&(chunk, disk));
        }
    }

    /// Returns whether the chunk must be examined now. The end of an inventory marks the whole
    /// disk, which is soon enough for a clean replica.
    pub(super) fn apply_report(&mut self, replica: &pb::ReplicaReport) -> bool {
        let (chunk, disk) = (ChunkId(replica.chunk), DiskId(replica.disk));
        let pb::ReplicaReport { length_bytes, lost_blocks, damaged, repairing, .. } = *replica;
        let report =
            ReplicaState { state: replica.state(), length_bytes, lost_blocks, damaged, repairing };
        let inventory = self.inventories.entry(disk).or_default();
        // A queued repair has created no replica yet, but its report keeps the target alive.
        if report.state == replica_report::State::Absent && !repairing {
            inventory.reported.remove(&chunk);
            self.reports.remove(&(chunk, disk));
        } else {
            inventory.reported.insert(chunk);
            self.reports.insert((chunk, disk), report);
        }
        inventory.is_complete || !report.is_clean()
    }

    pub(super) fn report(&self, chunk: ChunkId, disk: DiskId) -> Option<&ReplicaState> {
        self.reports.get(&(chunk, disk))
    }

    pub fn reports_of(&self, chunk: ChunkId) -> impl Iterator<Item = (DiskId, &ReplicaState)> {
        let reports = self.reports.range((chunk, DiskId(0))..=(chunk, DiskId(u64::MAX)));
        reports.map(|(&(_, disk), report)| (disk, report))
    }

    /// Every report on the chunks from `first` to `last`, in the order of the chunks.
    pub fn reports(
        &self,
        first: ChunkId,
        last: ChunkId,
    ) -> impl Iterator<Item = (ChunkId, &ReplicaState)> {
        let reports = self.reports.range((first, DiskId(0))..=(last, DiskId(u64::MAX)));
        reports.map(|(&(chunk, _), report)| (chunk, report))
    }
}
