//! The record of cluster-wide values: the counters that identifiers come from, the level, the
//! position in the history, and what a restore or a metadata recovery has left.

use cairn_protocol::{
    ChunkId, ClusterId, Epoch, INCARNATION_SHIFT, Level, SnapshotId, VolumeId, pb,
};

use super::history::{GENERATION_END, generation_of};
use crate::{
    failure::{ApiResult, Code, failure, refuse},
    stored::{Cluster, Lineage},
};

const GENERATION_LEAD_MAX: u64 = 1 << 16;

impl Cluster {
    pub fn identifier(&self, count: u64) -> u64 {
        u64::from(self.incarnation) << INCARNATION_SHIFT | count
    }

    pub fn issue_chunk(&mut self) -> ChunkId {
        self.chunks_issued += 1;
        ChunkId(self.identifier(self.chunks_issued))
    }

    pub fn issue_volume(&mut self) -> VolumeId {
        self.volumes_issued += 1;
        VolumeId(self.identifier(self.volumes_issued))
    }

    pub fn issue_snapshot(&mut self) -> SnapshotId {
        self.snapshots_issued += 1;
        SnapshotId(self.identifier(self.snapshots_issued))
    }

    pub fn issue_epoch(&mut self) -> Epoch {
        self.epochs_issued += 1;
        Epoch(self.identifier(self.epochs_issued))
    }

    /// The identifier that the next snapshot gets.
    pub fn snapshot_horizon(&self) -> SnapshotId {
        SnapshotId(self.identifier(self.snapshots_issued + 1))
    }

    pub fn scrubs_finished(&self) -> u64 {
        self.last_scrub.as_ref().map_or(0, |scrub| scrub.generation)
    }

    pub fn scrub_under_way(&self) -> Option<u64> {
        Some(self.scrubs_begun).filter(|&begun| begun > self.scrubs_finished())
    }

    pub fn level(&self) -> Level {
        Level::from_field(self.level)
    }

    /// Refuses `feature`, with the command to run, unless the cluster's level allows it.
    pub fn require(&self, needed: Level, feature: &str) -> ApiResult<()> {
        self.level().require(needed, feature).map_err(|error| failure(Code::LevelTooLow, error))
    }

    /// Whether the masters were restored from a backup, and the restore is not finished.
    pub fn is_restoring(&self) -> bool {
        self.restore.is_some()
    }

    /// Whether restored masters have yet to learn which incarnations have been used.
    pub fn lacks_incarnation(&self) -> bool {
        self.restore.as_ref().is_some_and(|it| !it.has_incarnation)
    }

    pub fn has_archive(&self) -> bool {
        !self.archive_disks.is_empty()
    }

    /// The disks that are sent commands. While the set changes, this includes the previous set.
    pub fn all_archive_disks(&self) -> impl Iterator<Item = u64> {
        self.archive_disks.iter().chain(&self.previous_archive_disks).copied()
    }

    /// The furthest position that a heartbeat's disks know of, if it is ahead of the masters' own.
    pub fn position_ahead(&self, heartbeat: &pb::ChunkHeartbeat) -> Option<u64> {
        // Only level 2 gives out revisions. Restored masters know that they are behind.
        let has_no_revisions = self.level() == Level::FIRST && !self.is_restoring();
        let known = |disk: &pb::DiskReport| {
            disk.archive_known.max((has_no_revisions && disk.revision > 0).into())
        };
        heartbeat.disks.iter().map(known).max().filter(|&known| known > self.position)
    }

    /// Refuses a report that would use up the generations.
    pub fn check_generation(&self, generation: u64) -> ApiResult<()> {
        let own = generation_of(self.position);
        match generation <= (GENERATION_END / 2).max(own + GENERATION_LEAD_MAX) {
            true => Ok(()),
            false => refuse(Code::Invalid, "a disk reports an impossible archive; wipe it"),
        }
    }

    /// The empty clusters that blank masters created before they recovered this cluster.
    pub fn superseded_clusters(&self) -> Vec<u64> {
        let clusters = self.superseded.iter().map(|it| it.cluster);
        clusters.filter(|&cluster| cluster != self.id).collect()
    }

    /// Whether a metadata recovery replaced this cluster and lineage. Its processes must restart.
    pub fn supersedes(&self, ClusterId(cluster): ClusterId, lineage: u64) -> bool {
        self.superseded.contains(&Lineage { cluster, lineage })
    }

    /// Whether the chunk's identifier is in a range that a metadata recovery skipped.
    pub fn is_in_skipped_range(&self, ChunkId(chunk): ChunkId) -> bool {
        self.unknown_chunks.iter().any(|range| (range.first..range.end).contains(&chunk))
    }

    /// Whether some chunks that this state does not list are protected from deletion.
    pub fn keeps_unlisted(&self) -> bool {
        self.is_restoring() || !self.unknown_chunks.is_empty()
    }
}
