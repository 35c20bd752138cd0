//! Chunks that need work: turns reports into a diagnosis, and a diagnosis into queued work.

use std::{collections::BTreeSet, time::Duration};

use cairn_protocol::{
    ChunkId, DiskId,
    pb::{replica_report::State as Reported, replica_task::Action},
};

use super::{
    ChunkMonitor,
    diagnosis::{self, ChunkDiagnosis, ChunkHealth, Content, Membership, Presence, Replica},
    monitor::ReplicaState,
    siblings::SiblingShards,
};
use crate::{State, stored};

/// The work that this leader has under way for a chunk. It is kept from one diagnosis to the next.
#[derive(Default)]
pub struct RepairProgress {
    /// Disks that are getting a new replica, each with a deadline that moves while it works.
    pub targets: Vec<(DiskId, Duration)>,
    /// The replica that balancing is moving.
    pub moving: Option<DiskId>,
    /// The last target that was given up.
    pub failed_target: Option<DiskId>,
    /// One of the chunk's disks was missing, and not every replica has been seen sealed since.
    missed_disk: bool,
    /// The sources of the last search for lost blocks, and when that search began.
    retry: Option<(Vec<(DiskId, Content)>, Duration)>,
}

/// A chunk that needs work: its diagnosis, and the work under way for it.
#[derive(Default)]
pub struct WorkItem {
    pub diagnosis: ChunkDiagnosis,
    /// The space that each replica may take.
    pub length_bytes: u32,
    pub(super) progress: RepairProgress,
    /// The number of the latest full scan when the chunk was diagnosed.
    pub(super) scan: u64,
    /// The space that its targets and strays take, by disk.
    unlisted: Vec<(DiskId, u64)>,
}

impl WorkItem {
    fn left_bytes(&self) -> u64 {
        let copies = if self.diagnosis.health == ChunkHealth::Lost {
            0
        } else {
            self.diagnosis.missing_copies
        };
        copies as u64 * u64::from(self.length_bytes)
    }

    /// Whether the chunk's owner is asked to seal it, and to empty it.
    fn owner_requests(&self) -> [bool; 2] {
        [self.diagnosis.needs_seal, self.diagnosis.needs_evacuation]
    }

    fn is_done(&self) -> bool {
        let diagnosis = &self.diagnosis;
        diagnosis.health == ChunkHealth::Healthy
            && diagnosis.missing_copies == 0
            && !diagnosis.needs_seal
            && diagnosis.wants_target.is_none()
            && diagnosis.tasks.is_empty()
            && diagnosis.targets.is_empty()
            && diagnosis.retire.is_empty()
            && self.unlisted.is_empty()
    }
}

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

impl ChunkMonitor {
    /// How many chunks have too few good copies.
    pub fn unhealthy(&self) -> usize {
        self.unhealthy
    }

    /// The unhealthy chunks that cannot be read in full.
    pub fn unreadable(&self) -> impl ExactSizeIterator<Item = (ChunkId, ChunkHealth)> {
        self.unreadable.iter().map(|id| (*id, self.work_items[id].diagnosis.health))
    }

    pub fn work_items(&self) -> impl Iterator<Item = (ChunkId, &WorkItem)> {
        self.work_items.iter().map(|(&chunk, item)| (chunk, item))
    }

    pub fn diagnosis(&self, chunk: ChunkId) -> Option<&ChunkDiagnosis> {
        self.work_items.get(&chunk).map(|item| &item.diagnosis)
    }

    /// The chunks whose owners must newly be asked to seal or empty them.
    pub fn take_owner_requests(&mut self) -> Vec<ChunkId> {
        std::mem::take(&mut self.owner_requests)
    }

    pub fn reports_of(&self, chunk: ChunkId) -> impl Iterator<Item = (DiskId, &ReplicaState)> {
        let reports = self.reports.range((chunk, DiskId(0))..=(chunk, DiskId(u64::MAX)));
        reports.map(|(&(_, disk), report)| (disk, report))
    }

    /// Diagnoses a chunk again, after `adjust` has changed the work under way for it.
    pub(super) fn examine(
        &mut self,
        state: &State,
        id: ChunkId,
        now: Duration,
        adjust: impl FnOnce(&mut RepairProgress),
    ) {
        let mut item = self.dequeue(id);
        let (asked, left_bytes) = (item.owner_requests(), item.left_bytes());
        let was_repairable = item.diagnosis.health != ChunkHealth::Lost
            && !(item.diagnosis.sources.is_empty() && item.diagnosis.siblings.is_empty());
        adjust(&mut item.progress);
        item.scan = self.scan.number;
        item.length_bytes = self.deleted_bytes.remove(&id).unwrap_or(item.length_bytes);
        let chunk = state.chunks.get(id);
        match chunk {
            Some(chunk) => {
                item.length_bytes = chunk.reserved_bytes();
                item.diagnosis = self.diagnose(state, chunk, &mut item.progress, now);
            }
            None if state.is_deleted(id) => {
                let tasks = self.reports_of(id).map(|(disk, _)| (disk, Action::Drop)).collect();
                item.diagnosis = ChunkDiagnosis { tasks, ..ChunkDiagnosis::default() };
            }
            // During a restore an unknown chunk is kept, and takes space.
            None if state.is_restoring() => item.diagnosis = ChunkDiagnosis::default(),
            None => return,
        }
        item.progress.targets.retain(|(disk, _)| item.diagnosis.targets.contains(disk));
        if item.progress.targets.is_empty() && item.progress.moving.take().is_some() {
            self.dirty.insert(id);
        }
        if item.progress.moving.is_some() {
            // A move for balancing does not count as a missing copy.
            item.diagnosis.missing_copies = item.diagnosis.missing_copies.saturating_sub(1);
        }

        let reported =
            self.reports_of(id).map(|(disk, r)| (disk, r.length_bytes.max(item.length_bytes)));
        let strays = reported.filter(|(disk, _)| !item.diagnosis.targets.contains(disk));
        let targets = item.diagnosis.targets.iter().map(|&disk| (disk, item.length_bytes));
        item.unlisted = strays
            .chain(targets)
            .filter(|&(disk, _)| {
                chunk.is_none_or(|chunk| chunk.reserved_disks().all(|d| d != disk))
            })
            .filter_map(|(id, bytes)| Some((id, state.disk(id)?.footprint_bytes(bytes))))
            .collect();

        if item.owner_requests() != asked && item.owner_requests().contains(&true) {
            self.owner_requests.push(id);
        }
        if chunk.is_some() && was_repairable && item.diagnosis.health != ChunkHealth::Lost {
            self.repair_done_bytes += left_bytes.saturating_sub(item.left_bytes());
        }
        if !item.is_done() {
            self.enqueue(id, item);
        }
        if self.repair_left_bytes == 0 {
            self.repair_done_bytes = 0;
        }
    }

    fn replica(
        &self,
        state: &State,
        chunk: &stored::Chunk,
        disk: DiskId,
        membership: Membership,
    ) -> Replica {
        let (id, tracked) = (ChunkId(chunk.id), &self.disks[&disk]);
        let was_complete = membership == Membership::Listed && !chunk.behind.contains(&disk.0);
        // An inventory may be older than the replica, and a disk that is down cannot catch up.
        let trusted = tracked.inventoried
            && tracked.status.presence == Presence::Up
            && chunk.in_use
            && !self.settling.contains_key(&id);
        let mut content = content(chunk, self.reports.get(&(id, disk)), was_complete, trusted);
        if state.disk(disk).is_some_and(stored::Disk::is_removed)
            || tracked.dropping.contains(&id) && membership != Membership::Listed
        {
            content = Content::Absent;
        } else if content == Content::Absent
            && membership == Membership::Listed
            && !tracked.inventoried
        {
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

    pub(super) fn replicas(
        &self,
        state: &State,
        chunk: &stored::Chunk,
        targets: &[(DiskId, Duration)],
    ) -> Vec<Replica> {
        let targets = targets.iter().map(|&(disk, _)| (disk, Membership::Target));
        let strays = self.reports_of(ChunkId(chunk.id)).map(|(disk, _)| (disk, Membership::Stray));
        let mut seen = BTreeSet::new();
        (chunk.disk_ids().map(|disk| (disk, Membership::Listed)))
            .chain(targets)
            .chain(strays)
            .filter(|&(disk, _)| seen.insert(disk))
            .map(|(disk, membership)| self.replica(state, chunk, disk, membership))
            .collect()
    }

    fn diagnose(
        &mut self,
        state: &State,
        chunk: &stored::Chunk,
        progress: &mut RepairProgress,
        now: Duration,
    ) -> ChunkDiagnosis {
        let (id, copies) = (ChunkId(chunk.id), chunk.copies());
        progress.targets.retain(|(disk, _)| !chunk.disks.contains(&disk.0));
        self.expire_targets(id, progress, now);
        let (mut replicas, siblings) =
            (self.replicas(state, chunk, &progress.targets), self.siblings(state, id));
        replicas.iter_mut().for_each(|r| r.leaving |= siblings.occupy_domain(id, r.domain));
        if !progress.targets.is_empty() {
            replicas.iter_mut().for_each(|r| r.leaving |= progress.moving == Some(r.disk));
        }

        let mut diagnosis = if chunk.sealed_bytes.is_some() {
            let retry_lost = self.retries_lost(id, &replicas, &siblings, progress, now);
            diagnosis::sealed(&replicas, copies, &siblings, retry_lost)
        } else {
            // The wait keeps an owner that cannot write to a disk from sealing chunk after chunk.
            let waits = self.settling.contains_key(&id)
                && self.failing_seen.is_some_and(|seen| now < seen + self.settings.replica_grace);
            if waits || self.domains_in_service < copies {
                // The next chunk would need the same fallback disks.
                replicas
                    .iter_mut()
                    .for_each(|r| r.in_service |= self.disks[&r.disk].status.writable);
            }
            diagnosis::unsealed(&replicas, copies, self.domains_writable >= copies && !waits)
        };
        // A disk that returns may be a stale clone, and only a seal shows what it lacks.
        let (is_open, listed) =
            (chunk.sealed_bytes.is_none(), replicas.iter().filter(|r| r.is_listed()));
        let is_unproven = |r: &Replica| matches!(r.content, Content::Open | Content::Presumed);
        progress.missed_disk &= is_open || listed.clone().any(is_unproven);
        progress.missed_disk |= chunk.in_use
            && !state.is_restoring()
            && listed.clone().any(|r| r.presence == Presence::Gone);
        diagnosis.needs_seal |= is_open && progress.missed_disk;
        if progress.missed_disk
            && diagnosis.health == ChunkHealth::Healthy
            && (is_open || listed.clone().any(is_unproven))
        {
            diagnosis.health = ChunkHealth::Degraded;
        }
        let is_crowded = |r: &Replica| !r.is_good() || siblings.share_domain(id, r.domain);
        if diagnosis.health == ChunkHealth::Healthy
            && chunk.sealed_bytes.is_some()
            && replicas.iter().all(is_crowded)
        {
            // The shard's group can now survive the loss of one failure domain fewer.
            diagnosis.health = ChunkHealth::Degraded;
        }
        let needed = state.chunks.referrers(id).iter().any(|&referrer| state.needs(referrer, id));
        if !chunk.in_use || !needed && diagnosis.health == ChunkHealth::Lost {
            (diagnosis.health, diagnosis.missing_copies) = (ChunkHealth::Healthy, 0);
        }
        diagnosis.tasks.retain(|(disk, _)| self.disks[disk].inventoried);
        diagnosis
    }

    /// Gives up targets whose ChunkServer is not working on them.
    fn expire_targets(&mut self, id: ChunkId, progress: &mut RepairProgress, now: Duration) {
        progress.targets.retain_mut(|(disk, deadline)| {
            let report = self.reports.get(&(id, *disk));
            let done = |report: &ReplicaState| report.state == Reported::Sealed && !report.damaged;
            if now >= *deadline && report.is_some_and(|report| report.repairing || done(report)) {
                *deadline = now + self.settings.repair_timeout;
            }
            if now < *deadline {
                self.timers.insert((*deadline, id));
            } else {
                progress.failed_target = Some(*disk);
            }
            now < *deadline
        });
    }

    /// Whether to search for lost blocks again. A repair that finds nothing changes no report, so
    /// the task cannot simply be repeated until a report shows it done. It is sent for a short
    /// while when the sources change, and periodically if a source is complete.
    fn retries_lost(
        &mut self,
        id: ChunkId,
        replicas: &[Replica],
        siblings: &SiblingShards,
        progress: &mut RepairProgress,
        now: Duration,
    ) -> bool {
        let up = || replicas.iter().filter(|replica| replica.presence == Presence::Up);
        if !up().any(|replica| matches!(replica.content, Content::Sealed { lost_blocks: 1.. })) {
            progress.retry = None;
            return false;
        }
        let sources: Vec<_> = up()
            .map(|replica| (replica.disk, replica.content))
            .chain(siblings.contents())
            .collect();
        let has_whole_source = siblings.are_whole()
            || up().any(|replica| replica.content == Content::Sealed { lost_blocks: 0 });
        let Self { settings, timers, .. } = self;
        let began = match &progress.retry {
            Some((tried, began))
                if *tried == sources
                    && !(has_whole_source && now >= *began + settings.repair_timeout) =>
            {
                *began
            }
            _ => now,
        };
        let wakeups = [began + settings.replica_grace, began + settings.repair_timeout];
        timers.extend(wakeups.into_iter().filter(|&due| due > now).map(|due| (due, id)));
        progress.retry = Some((sources, began));
        now < began + settings.replica_grace
    }

    fn enqueue(&mut self, id: ChunkId, item: WorkItem) {
        let key = (item.diagnosis.good_copies, id);
        for &(disk, action) in &item.diagnosis.tasks {
            self.tracked_disk(disk).tasks.entry(action).or_default().insert(key);
        }
        for &disk in &item.diagnosis.targets {
            self.tracked_disk(disk).incoming += 1;
            self.tracked_disk(disk).incoming_bytes += u64::from(item.length_bytes);
        }
        item.unlisted
            .iter()
            .for_each(|&(disk, bytes)| self.tracked_disk(disk).unlisted_bytes += bytes);
        if !(item.diagnosis.join.is_empty() && item.diagnosis.retire.is_empty()) {
            self.to_relocate.insert(id);
        } else if item.diagnosis.wants_target.is_some() {
            self.needs_target.insert(key);
        }
        self.unhealthy += usize::from(item.diagnosis.health != ChunkHealth::Healthy);
        if !matches!(item.diagnosis.health, ChunkHealth::Healthy | ChunkHealth::Degraded) {
            self.unreadable.insert(id);
        }
        self.repair_left_bytes += item.left_bytes();
        self.work_items.insert(id, item);
    }

    /// Undoes [`Self::enqueue`].
    fn dequeue(&mut self, id: ChunkId) -> WorkItem {
        let Some(item) = self.work_items.remove(&id) else { return WorkItem::default() };
        let key = (item.diagnosis.good_copies, id);
        for &(disk, action) in &item.diagnosis.tasks {
            self.tracked_disk(disk).tasks.entry(action).or_default().remove(&key);
        }
        for &disk in &item.diagnosis.targets {
            self.tracked_disk(disk).incoming -= 1;
            self.tracked_disk(disk).incoming_bytes -= u64::from(item.length_bytes);
        }
        item.unlisted
            .iter()
            .for_each(|&(disk, bytes)| self.tracked_disk(disk).unlisted_bytes -= bytes);
        self.needs_target.remove(&key);
        self.parked.remove(&key);
        self.to_relocate.remove(&id);
        self.unhealthy -= usize::from(item.diagnosis.health != ChunkHealth::Healthy);
        self.unreadable.remove(&id);
        self.repair_left_bytes -= item.left_bytes();
        item
    }
}
