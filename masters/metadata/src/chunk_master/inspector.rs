//! Puts together what the chunk table, the disks and their reports say of a chunk's replicas.

use std::{collections::BTreeSet, time::Duration};

use cairn_protocol::{ChunkId, DiskId, pb::replica_report::State as Reported};

use super::{
    ChunkTable,
    disks::DiskTracker,
    replica::{Content, Membership, Presence, Replica},
    reports::{ReplicaState, ReplicaTracker},
    siblings::SiblingShards,
    work::{WorkItem, WorkQueues},
};
use crate::stored;

/// What a disk has of a chunk. `was_complete`: the disk is known to have had all of the chunk.
/// `trusted`: a missing report means a missing replica.
fn content(
    chunk: &stored::Chunk,
    report: Option<&ReplicaState>,
    was_complete: bool,
    trusted: bool,
) -> Content {
    match report.map(|report| (report.state, report)) {
        None if was_complete && !trusted => Content::Presumed,
        None | Some((Reported::Absent, _)) => Content::Absent,
        Some((_, report)) if report.damaged => Content::Damaged,
        Some((Reported::Open, _)) if was_complete => Content::Open,
        Some((Reported::Sealed, report)) if chunk.sealed_bytes == Some(report.length_bytes) => {
            Content::Sealed { lost_blocks: report.lost_blocks }
        }
        Some(_) => Content::Partial,
    }
}

/// Read access to all that is known of chunks' replicas.
#[derive(Clone, Copy)]
pub struct ChunkInspector<'a> {
    pub(super) chunks: &'a ChunkTable,
    pub(super) disks: &'a DiskTracker,
    pub(super) replicas: &'a ReplicaTracker,
    pub(super) work: &'a WorkQueues,
}

impl ChunkInspector<'_> {
    fn replica(&self, chunk: &stored::Chunk, disk: DiskId, membership: Membership) -> Replica {
        let (id, is_listed) = (ChunkId(chunk.id), membership == Membership::Listed);
        let (tracked, inventory) = (&self.disks.by_id[&disk], &self.replicas.inventories[&disk]);
        let was_complete = is_listed && !chunk.behind.contains(&disk.0);
        // An inventory may be older than the replica, and a disk that is down cannot catch up.
        let trusted = inventory.is_complete
            && tracked.status.presence == Presence::Up
            && chunk.in_use
            && !self.replicas.settling.contains_key(&id);
        let mut content = content(chunk, self.replicas.report(id, disk), was_complete, trusted);
        if self.chunks.disk_record(disk).is_some_and(stored::Disk::is_removed)
            || inventory.dropping.contains(&id) && !is_listed
        {
            content = Content::Absent;
        } else if content == Content::Absent && is_listed && !inventory.is_complete {
            // The replica was behind at the seal, and may have been repaired since.
            content = Content::Partial;
        }
        let cannot_grow =
            tracked.out_of_space && matches!(content, Content::Absent | Content::Partial);
        Replica {
            disk,
            domain: tracked.status.domain,
            membership,
            presence: tracked.status.presence,
            content,
            leaving: tracked.status.draining || cannot_grow,
            in_service: tracked.status.in_service && !cannot_grow,
        }
    }

    pub fn replicas_of(
        &self,
        chunk: &stored::Chunk,
        targets: &[(DiskId, Duration)],
    ) -> Vec<Replica> {
        let targets = targets.iter().map(|&(disk, _)| (disk, Membership::Target));
        let strays =
            self.replicas.reports_of(ChunkId(chunk.id)).map(|(disk, _)| (disk, Membership::Stray));
        let mut seen = BTreeSet::new();
        (chunk.disk_ids().map(|disk| (disk, Membership::Listed)))
            .chain(targets)
            .chain(strays)
            .filter(|&(disk, _)| seen.insert(disk))
            .map(|(disk, membership)| self.replica(chunk, disk, membership))
            .collect()
    }

    pub fn siblings(&self, id: ChunkId) -> SiblingShards {
        let group = self.chunks.get(id).and_then(|chunk| chunk.group());
        let mut replicas = Vec::new();
        for shard in self.chunks.with_siblings(id).skip(1) {
            let Some(chunk) = self.chunks.get(shard) else { continue };
            let targets = self.work.items.get(&shard).map_or(&[][..], |it| &it.progress.targets);
            replicas.extend(self.replicas_of(chunk, targets).into_iter().map(|it| (shard, it)));
        }
        SiblingShards { needed: group.map_or(0, |group| group.scheme.data()), replicas }
    }

    /// The fast path: whether a chunk and its siblings clearly need nothing, as is true of nearly
    /// all chunks. It costs a fraction of a diagnosis.
    pub fn needs_nothing(&self, id: ChunkId) -> bool {
        let mut domains = Vec::new();
        let mut is_whole = |id: ChunkId, chunk: &stored::Chunk| {
            let is_right = |disk: DiskId, report: &ReplicaState| {
                report.is_clean()
                    && chunk.sealed_bytes == Some(report.length_bytes)
                    && chunk.disks.contains(&disk.0)
            };
            let mut reports = self.replicas.reports_of(id);
            let Some(reported) = reports.try_fold(0, |n, (d, r)| is_right(d, r).then_some(n + 1))
            else {
                return false;
            };
            let presumed = || chunk.behind.is_empty() && self.replicas.settling.contains_key(&id);
            let is_in_place = |disk: DiskId| {
                let status = self.disks.status(disk);
                let is_apart = !domains.contains(&status.domain);
                domains.push(status.domain);
                let awaited =
                    || !self.replicas.is_inventoried(disk) && !chunk.behind.contains(&disk.0);
                is_apart
                    && status.in_service
                    && (reported == chunk.disks.len() || awaited() || presumed())
            };
            chunk.sealed_bytes.is_some()
                && chunk.disks.len() == chunk.copies()
                && !self.work.items.contains_key(&id)
                && chunk.disk_ids().all(is_in_place)
        };
        let mut group = self.chunks.with_siblings(id);
        group.all(|id| self.chunks.get(id).is_some_and(|chunk| is_whole(id, chunk)))
    }

    /// Whether a chunk that lacks a replica could survive no further loss once `disks` are down.
    pub fn would_endanger(&self, id: ChunkId, item: &WorkItem, disks: &BTreeSet<DiskId>) -> bool {
        let mut listed = self.chunks.disks_of_group(id);
        if item.diagnosis.missing_copies == 0 || !listed.any(|disk| disks.contains(&disk)) {
            return false;
        }
        let mut siblings = self.siblings(id);
        siblings.replicas.retain(|(_, replica)| !disks.contains(&replica.disk));
        let own = self.chunks.get(id).map(|chunk| self.replicas_of(chunk, &[]));
        let own = own.into_iter().flatten();
        let own = own.filter(|r| item.diagnosis.good.contains(&r.disk) && !disks.contains(&r.disk));
        if siblings.needed == 0 {
            return own.map(|replica| replica.domain).collect::<BTreeSet<_>>().len() < 2;
        }
        siblings.replicas.extend(own.map(|replica| (id, replica)));
        siblings.good_copies() < 2
    }

    /// The chunks of which the `removed` disks, all of one node, may hold data that the other disks
    /// can neither serve nor rebuild. A disk that is down or `doubtful` may never answer again, so
    /// it does not count. Every diagnosis must be up to date.
    pub fn lost_without(
        &self,
        removed: &BTreeSet<DiskId>,
        doubtful: &BTreeSet<DiskId>,
    ) -> BTreeSet<ChunkId> {
        // A chunk or group without a work item survives the loss of any one node.
        let unsure = doubtful.iter().filter_map(|&id| self.chunks.disk(id));
        let at_risk = self.work.items.keys().chain(unsure.flat_map(|disk| &disk.chunks));
        let at_risk = at_risk.flat_map(|&id| self.chunks.with_siblings(id));
        at_risk.filter(|&id| self.is_lost(id, removed, doubtful)).collect()
    }

    fn is_lost(
        &self,
        id: ChunkId,
        removed: &BTreeSet<DiskId>,
        doubtful: &BTreeSet<DiskId>,
    ) -> bool {
        let Some(chunk) = self.chunks.get(id).filter(|it| it.in_use) else { return false };
        // A relocation may be committed before the removal is.
        let joining = self.work.diagnosis(id).map_or(&[][..], |diagnosis| &diagnosis.join);
        if !chunk.disk_ids().chain(joining.iter().copied()).any(|disk| removed.contains(&disk)) {
            return false;
        }
        let stays = |id: ChunkId, replica: &Replica| {
            replica.is_listed()
                && replica.is_up()
                && !removed.contains(&replica.disk)
                && !doubtful.contains(&replica.disk)
                && self.work.diagnosis(id).is_none_or(|it| !it.retire.contains(&replica.disk))
        };
        let replicas = self.replicas_of(chunk, &[]);
        let going = replicas.iter().filter(|r| removed.contains(&r.disk));
        let going = going.filter(|r| r.content != Content::Absent);
        let Some(best_going) = going.map(Replica::lost_at_best).min() else { return false };
        let staying = replicas.iter().filter(|replica| stays(id, replica));
        if staying.filter_map(Replica::lost_blocks).any(|lost| lost <= best_going) {
            return false;
        }
        let mut siblings = self.siblings(id);
        siblings.replicas.retain(|(shard, replica)| stays(*shard, replica));
        !siblings.are_whole()
    }
}
