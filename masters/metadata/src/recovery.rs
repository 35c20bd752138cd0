//! How the state compares with the archive, and the commands of a metadata recovery: install a
//! state from the disks, and begin a generation.

use cairn_protocol::{ChunkId, ClusterId, INCARNATION_SHIFT, Level, archive::GENERATION_SHIFT, pb};

use crate::{
    State,
    failure::{ApiResult, Code, failure, refuse},
    history::{GENERATION_END, generation_of},
    level::ARCHIVE_LEVEL,
    stored::{self, ChunkRange, Lineage},
};

/// Each generation skips this many epochs and trust serials, which may have been issued and never
/// archived. The leader reveals nothing else unarchived, and these only while the disks are down.
const UNARCHIVED_MAX: u64 = 1 << 20;
const SUPERSEDED_MAX: usize = 64;
const GENERATION_LEAD_MAX: u64 = 1 << 16;

impl State {
    /// Whether this state has never had a volume, so that another cluster's state may replace it.
    pub fn is_blank(&self) -> bool {
        self.cluster.volumes_issued == 0 && self.cluster.lineage == 0 && !self.is_restored()
    }

    /// Whether this state is from a backup, and has yet to be checked against the archive.
    pub fn is_restored(&self) -> bool {
        self.cluster.restored_unix_s != 0
    }

    pub(crate) fn has_archive(&self) -> bool {
        !self.cluster.archive_disks.is_empty()
    }

    /// The disks that are sent commands. While the set changes, this includes the previous set.
    pub(crate) fn archive_disks(&self) -> impl Iterator<Item = u64> {
        self.cluster.archive_disks.iter().chain(&self.cluster.previous_archive_disks).copied()
    }

    /// The furthest position that a heartbeat's disks know of, if it is ahead of the masters' own.
    pub(crate) fn position_ahead(&self, heartbeat: &pb::ChunkHeartbeat) -> Option<u64> {
        // Only level 2 gives out revisions. Restored masters know that they are behind.
        let has_no_revisions = self.level() == Level::FIRST && !self.is_restoring();
        let known = |disk: &pb::DiskReport| {
            disk.archive_known.max((has_no_revisions && disk.revision > 0).into())
        };
        heartbeat.disks.iter().map(known).max().filter(|&known| known > self.position())
    }

    /// Refuses a report that would use up the generations.
    pub(crate) fn check_generation(&self, generation: u64) -> ApiResult<()> {
        let own = generation_of(self.position());
        match generation <= (GENERATION_END / 2).max(own + GENERATION_LEAD_MAX) {
            true => Ok(()),
            false => refuse(Code::Invalid, "a disk reports an impossible archive; wipe it"),
        }
    }

    /// Whether the masters' last commands may be ones that a later leader discarded. An old
    /// directory or a survivor's Raft log can have such commands, and be as long as the archive.
    pub(crate) fn may_be_forked_from(&self, head: pb::HistoryMark) -> bool {
        generation_of(head.position) == generation_of(self.position())
            && (self.is_forked_from(head) || self.is_restored() && head != self.mark())
    }

    /// The empty clusters that blank masters created before they recovered this cluster.
    pub(crate) fn superseded_clusters(&self) -> Vec<u64> {
        let clusters = self.cluster.superseded.iter().map(|it| it.cluster);
        clusters.filter(|&cluster| cluster != self.cluster.id).collect()
    }

    /// Whether a metadata recovery replaced this cluster and lineage. Its processes must restart.
    pub(crate) fn supersedes(&self, ClusterId(cluster): ClusterId, lineage: u64) -> bool {
        self.cluster.superseded.contains(&Lineage { cluster, lineage })
    }

    /// Whether the chunk's identifier is in a range that a metadata recovery skipped.
    pub(crate) fn is_in_skipped_range(&self, ChunkId(chunk): ChunkId) -> bool {
        self.cluster.unknown_chunks.iter().any(|range| (range.first..range.end).contains(&chunk))
    }

    /// Whether some chunks that this state does not list are protected from deletion.
    pub(crate) fn keeps_unlisted(&self) -> bool {
        self.is_restoring() || !self.cluster.unknown_chunks.is_empty()
    }

    pub(crate) fn set_archive_disks(&mut self, command: stored::SetArchiveDisks) {
        self.cluster.archive_disks = command.disks;
        self.cluster.previous_archive_disks = command.previous;
    }

    pub(crate) fn stage(&mut self, piece: &stored::Stage) -> ApiResult<()> {
        if piece.offset_bytes == 0 {
            self.staged.clear();
        }
        if piece.offset_bytes != self.staged.len() as u64 {
            return refuse(Code::Stale, "a piece of the recovered state is missing");
        }
        self.staged.extend(&piece.data);
        Ok(())
    }

    /// Replaces this state with the one that has been staged.
    pub(crate) fn install(&mut self) -> ApiResult<()> {
        let found = Self::from_snapshot(&std::mem::take(&mut self.staged));
        let found = found.map_err(|error| failure(Code::Stale, error))?;
        if found.cluster() != self.cluster() && !self.is_blank() {
            return refuse(Code::Stale, "the masters have gone on since the recovery began");
        }
        *self = found;
        Ok(())
    }

    pub(crate) fn begin_generation(&mut self, command: stored::BeginGeneration) -> ApiResult<()> {
        let steps = command.generation.saturating_sub(generation_of(self.position()));
        if steps == 0 {
            return refuse(Code::Stale, "the masters have gone on since the recovery began");
        }
        // The last incarnation's identifiers are reserved.
        let incarnation = self.cluster.incarnation.saturating_add(command.incarnations);
        if command.generation >= GENERATION_END || incarnation >= u16::MAX.into() {
            return refuse(
                Code::Invalid,
                "the masters have used up their generations or incarnations",
            );
        }
        for disks in [&mut self.cluster.archive_disks, &mut self.cluster.previous_archive_disks] {
            disks.retain(|disk| !command.without_disks.contains(disk));
        }
        let own = Lineage { cluster: self.cluster.id, lineage: self.cluster.lineage };
        let restored_unix_s = std::mem::take(&mut self.cluster.restored_unix_s);
        self.cluster.level = self.cluster.level.max(ARCHIVE_LEVEL.into());
        self.cluster.position = command.generation << GENERATION_SHIFT;
        self.cluster.epochs_issued += steps * UNARCHIVED_MAX;
        self.cluster.trust_changes += steps * UNARCHIVED_MAX;
        if let Some(lineage) = command.lineage {
            self.cluster.lineage = lineage;
        }
        if command.hold {
            let unix_s = Some(restored_unix_s).filter(|&it| it != 0);
            self.begin_restore(unix_s.unwrap_or(command.unix_ms / 1000), self.cluster.lineage);
        } else if command.incarnations > 0 && !self.lacks_incarnation() {
            self.skip_incarnations(command.incarnations);
        }
        if command.hold {
            self.free_all_names(command.unix_ms);
        }
        let now = Lineage { lineage: self.cluster.lineage, ..own };
        let superseded = &mut self.cluster.superseded;
        superseded.extend(command.replaced.into_iter().chain([own]));
        superseded.retain(|&it| it != now);
        superseded.dedup();
        superseded.drain(..superseded.len().saturating_sub(SUPERSEDED_MAX));
        if !command.revoke.is_empty() {
            let revoke = command.revoke;
            self.change_trust(stored::ChangeTrust { revoke, ..<_>::default() }).ok();
        }
        match command.event.is_empty() {
            true => Ok(()),
            false => self.record_event(command.unix_ms, "recovered", command.event),
        }
    }

    fn skip_incarnations(&mut self, count: u32) {
        let first = self.identifier(self.cluster.chunks_issued + 1);
        self.cluster.incarnation += count;
        let end = u64::from(self.cluster.incarnation) << INCARNATION_SHIFT;
        self.cluster.unknown_chunks.push(ChunkRange { first, end });
    }
}
