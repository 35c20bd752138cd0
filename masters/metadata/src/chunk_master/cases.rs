//! Chunks that need work: turns reports into a diagnosis, and a diagnosis into queued work.

use std::{collections::BTreeSet, time::Duration};

use cairn_protocol::{
    ChunkId, DiskId,
    pb::{replica_order::Action, replica_report::State as Reported},
};

use super::{
    Monitor,
    kin::Kin,
    monitor::Report,
    verdict::{self, Content, Harm, Part, Presence, Replica, Verdict},
};
use crate::{State, stored};

/// The work that this leader has under way for a chunk. It is kept from one diagnosis to the next.
#[derive(Default)]
pub struct Effort {
    /// Disks that are getting a new replica, each with a deadline that moves while it works.
    pub targets: Vec<(DiskId, Duration)>,
    /// The replica that balancing is moving.
    pub moving: Option<DiskId>,
    /// The last target that was given up.
    pub shunned: Option<DiskId>,
    /// One of the chunk's disks was missing, and not every replica has been seen sealed since.
    missed_disk: bool,
    /// The sources of the last search for lost blocks, and when that search began.
    retry: Option<(Vec<(DiskId, Content)>, Duration)>,
}

/// A chunk that needs work: its diagnosis, and the work under way for it.
#[derive(Default)]
pub struct Case {
    pub verdict: Verdict,
    /// The space that each replica may take.
    pub length_bytes: u32,
    pub(super) effort: Effort,
    /// The number of the latest full scan when the chunk was diagnosed.
    pub(super) lap: u64,
    /// The space that its targets and strays take, by disk.
    unlisted: Vec<(DiskId, u64)>,
}

impl Case {
    fn left_bytes(&self) -> u64 {
        let copies = if self.verdict.harm == Harm::Lost { 0 } else { self.verdict.missing_copies };
        copies as u64 * u64::from(self.length_bytes)
    }

    /// Whether the chunk's owner is asked to seal it, and to empty it.
    fn requests(&self) -> [bool; 2] {
        [self.verdict.please_seal, self.verdict.please_empty]
    }

    fn is_closed(&self) -> bool {
        let verdict = &self.verdict;
        verdict.harm == Harm::None
            && verdict.missing_copies == 0
            && !verdict.please_seal
            && verdict.wants_target.is_none()
            && verdict.orders.is_empty()
            && verdict.targets.is_empty()
            && verdict.retire.is_empty()
            && self.unlisted.is_empty()
    }
}

/// What a disk has of a chunk. `was_complete`: the disk is known to have had all of the chunk.
/// `trusted`: a missing report means a missing replica.
fn content(
    chunk: &stored::Chunk,
    report: Option<&Report>,
    vouched: bool,
    trusted: bool,
) -> Content {
    match report.map(|report| (report.state, report)) {
        None if vouched && !trusted => Content::Presumed,
        None | Some((Reported::Absent, _)) => Content::Absent,
        Some((_, report)) if report.damaged => Content::Damaged,
        Some((Reported::Open, _)) if vouched => Content::Open,
        Some((Reported::Sealed, report)) if chunk.sealed_bytes == Some(report.length_bytes) => {
            Content::Sealed { lost_blocks: report.lost_blocks }
        }
        Some(_) => Content::Partial,
    }
}

impl Monitor {
    /// How many chunks have too few good copies.
    pub fn harmed(&self) -> usize {
        self.harmed
    }

    /// The unhealthy chunks that cannot be read in full.
    pub fn endangered(&self) -> impl ExactSizeIterator<Item = (ChunkId, Harm)> {
        self.endangered.iter().map(|id| (*id, self.cases[id].verdict.harm))
    }

    pub fn cases(&self) -> impl Iterator<Item = (ChunkId, &Case)> {
        self.cases.iter().map(|(&chunk, case)| (chunk, case))
    }

    pub fn verdict(&self, chunk: ChunkId) -> Option<&Verdict> {
        self.cases.get(&chunk).map(|case| &case.verdict)
    }

    /// The chunks whose owners must newly be asked to seal or empty them.
    pub fn take_owner_requests(&mut self) -> Vec<ChunkId> {
        std::mem::take(&mut self.owner_requests)
    }

    pub fn reports_of(&self, chunk: ChunkId) -> impl Iterator<Item = (DiskId, &Report)> {
        let reports = self.reports.range((chunk, DiskId(0))..=(chunk, DiskId(u64::MAX)));
        reports.map(|(&(_, disk), report)| (disk, report))
    }

    /// Diagnoses a chunk again, after `adjust` has changed the work under way for it.
    pub(super) fn examine(
        &mut self,
        state: &State,
        id: ChunkId,
        now: Duration,
        adjust: impl FnOnce(&mut Effort),
    ) {
        let mut case = self.unfile(id);
        let (asked, left_bytes) = (case.requests(), case.left_bytes());
        let was_repairable = case.verdict.harm != Harm::Lost
            && !(case.verdict.sources.is_empty() && case.verdict.kin.is_empty());
        adjust(&mut case.effort);
        case.lap = self.lap.number;
        case.length_bytes = self.deleted_bytes.remove(&id).unwrap_or(case.length_bytes);
        let chunk = state.chunks.get(id);
        match chunk {
            Some(chunk) => {
                case.length_bytes = chunk.reserved_bytes();
                case.verdict = self.judge(state, chunk, &mut case.effort, now);
            }
            None if state.is_deleted(id) => {
                let orders = self.reports_of(id).map(|(disk, _)| (disk, Action::Drop)).collect();
                case.verdict = Verdict { orders, ..Verdict::default() };
            }
            // During a restore an unknown chunk is kept, and takes space.
            None if state.is_restoring() => case.verdict = Verdict::default(),
            None => return,
        }
        case.effort.targets.retain(|(disk, _)| case.verdict.targets.contains(disk));
        if case.effort.targets.is_empty() && case.effort.moving.take().is_some() {
            self.dirty.insert(id);
        }
        if case.effort.moving.is_some() {
            // A move for balancing does not count as a missing copy.
            case.verdict.missing_copies = case.verdict.missing_copies.saturating_sub(1);
        }

        let reported =
            self.reports_of(id).map(|(disk, r)| (disk, r.length_bytes.max(case.length_bytes)));
        let strays = reported.filter(|(disk, _)| !case.verdict.targets.contains(disk));
        let targets = case.verdict.targets.iter().map(|&disk| (disk, case.length_bytes));
        case.unlisted = strays
            .chain(targets)
            .filter(|&(disk, _)| chunk.is_none_or(|chunk| chunk.charged_disks().all(|d| d != disk)))
            .filter_map(|(id, bytes)| {
                Some((id, state.chunks.disk(id)?.record.footprint_bytes(bytes)))
            })
            .collect();

        if case.requests() != asked && case.requests().contains(&true) {
            self.owner_requests.push(id);
        }
        if chunk.is_some() && was_repairable && case.verdict.harm != Harm::Lost {
            self.repair_done_bytes += left_bytes.saturating_sub(case.left_bytes());
        }
        if !case.is_closed() {
            self.file(id, case);
        }
        if self.repair_left_bytes == 0 {
            self.repair_done_bytes = 0;
        }
    }

    fn replica(&self, state: &State, chunk: &stored::Chunk, disk: DiskId, part: Part) -> Replica {
        let (id, watch) = (ChunkId(chunk.id), &self.disks[&disk]);
        let vouched = part == Part::Listed && !chunk.behind.contains(&disk.0);
        // An inventory may be older than the replica, and a disk that is down cannot catch up.
        let trusted = watch.inventoried
            && watch.standing.presence == Presence::Up
            && chunk.in_use
            && !self.young.contains_key(&id);
        let mut content = content(chunk, self.reports.get(&(id, disk)), vouched, trusted);
        if state.chunks.disk(disk).is_some_and(|disk| disk.record.is_removed())
            || watch.dropping.contains(&id) && part != Part::Listed
        {
            content = Content::Absent;
        } else if content == Content::Absent && part == Part::Listed && !watch.inventoried {
            // The replica was behind at the seal, and may have been repaired since.
            content = Content::Partial;
        }
        let cannot_grow =
            watch.out_of_space && matches!(content, Content::Absent | Content::Partial);
        Replica {
            disk,
            domain: watch.standing.domain,
            part,
            presence: watch.standing.presence,
            content,
            leaving: watch.standing.draining || cannot_grow,
            in_service: watch.standing.in_service && !cannot_grow,
        }
    }

    pub(super) fn replicas(
        &self,
        state: &State,
        chunk: &stored::Chunk,
        targets: &[(DiskId, Duration)],
    ) -> Vec<Replica> {
        let targets = targets.iter().map(|&(disk, _)| (disk, Part::Target));
        let strays = self.reports_of(ChunkId(chunk.id)).map(|(disk, _)| (disk, Part::Stray));
        let mut seen = BTreeSet::new();
        (chunk.disk_ids().map(|disk| (disk, Part::Listed)))
            .chain(targets)
            .chain(strays)
            .filter(|&(disk, _)| seen.insert(disk))
            .map(|(disk, part)| self.replica(state, chunk, disk, part))
            .collect()
    }

    fn judge(
        &mut self,
        state: &State,
        chunk: &stored::Chunk,
        effort: &mut Effort,
        now: Duration,
    ) -> Verdict {
        let (id, copies) = (ChunkId(chunk.id), chunk.copies());
        effort.targets.retain(|(disk, _)| !chunk.disks.contains(&disk.0));
        self.time_targets(id, effort, now);
        let (mut replicas, kin) =
            (self.replicas(state, chunk, &effort.targets), self.kin(state, id));
        replicas.iter_mut().for_each(|r| r.leaving |= kin.crowd_out(id, r.domain));
        if !effort.targets.is_empty() {
            replicas.iter_mut().for_each(|r| r.leaving |= effort.moving == Some(r.disk));
        }

        let mut verdict = if chunk.sealed_bytes.is_some() {
            let retry_lost = self.retries_lost(id, &replicas, &kin, effort, now);
            verdict::sealed(&replicas, copies, &kin, retry_lost)
        } else {
            // The wait keeps an owner that cannot write to a disk from sealing chunk after chunk.
            let waits = self.young.contains_key(&id)
                && self.failing_seen.is_some_and(|seen| now < seen + self.settings.replica_grace);
            if waits || self.domains_in_service < copies {
                // The next chunk would need the same fallback disks.
                replicas
                    .iter_mut()
                    .for_each(|r| r.in_service |= self.disks[&r.disk].standing.writable);
            }
            verdict::unsealed(&replicas, copies, self.domains_writable >= copies && !waits)
        };
        // A disk that returns may be a stale clone, and only a seal shows what it lacks.
        let (is_open, listed) =
            (chunk.sealed_bytes.is_none(), replicas.iter().filter(|r| r.is_listed()));
        let is_unproven = |r: &Replica| matches!(r.content, Content::Open | Content::Presumed);
        effort.missed_disk &= is_open || listed.clone().any(is_unproven);
        effort.missed_disk |= chunk.in_use
            && !state.is_restoring()
            && listed.clone().any(|r| r.presence == Presence::Gone);
        verdict.please_seal |= is_open && effort.missed_disk;
        if effort.missed_disk
            && verdict.harm == Harm::None
            && (is_open || listed.clone().any(is_unproven))
        {
            verdict.harm = Harm::Degraded;
        }
        let is_crowded = |r: &Replica| !r.is_good() || kin.share_domain(id, r.domain);
        if verdict.harm == Harm::None
            && chunk.sealed_bytes.is_some()
            && replicas.iter().all(is_crowded)
        {
            // The shard's group can now survive the loss of one failure domain fewer.
            verdict.harm = Harm::Degraded;
        }
        let needed = state.chunks.holders(id).iter().any(|&holder| state.needs(holder, id));
        if !chunk.in_use || !needed && verdict.harm == Harm::Lost {
            (verdict.harm, verdict.missing_copies) = (Harm::None, 0);
        }
        verdict.orders.retain(|(disk, _)| self.disks[disk].inventoried);
        verdict
    }

    /// Gives up targets whose ChunkServer is not working on them.
    fn time_targets(&mut self, id: ChunkId, effort: &mut Effort, now: Duration) {
        effort.targets.retain_mut(|(disk, deadline)| {
            let report = self.reports.get(&(id, *disk));
            let done = |report: &Report| report.state == Reported::Sealed && !report.damaged;
            if now >= *deadline && report.is_some_and(|report| report.mending || done(report)) {
                *deadline = now + self.settings.mend_timeout;
            }
            if now < *deadline {
                self.timers.insert((*deadline, id));
            } else {
                effort.shunned = Some(*disk);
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
        kin: &Kin,
        effort: &mut Effort,
        now: Duration,
    ) -> bool {
        let up = || replicas.iter().filter(|replica| replica.presence == Presence::Up);
        if !up().any(|replica| matches!(replica.content, Content::Sealed { lost_blocks: 1.. })) {
            effort.retry = None;
            return false;
        }
        let sources: Vec<_> =
            up().map(|replica| (replica.disk, replica.content)).chain(kin.contents()).collect();
        let hopeful = kin.are_whole()
            || up().any(|replica| replica.content == Content::Sealed { lost_blocks: 0 });
        let Self { settings, timers, .. } = self;
        let began = match &effort.retry {
            Some((tried, began))
                if *tried == sources && !(hopeful && now >= *began + settings.mend_timeout) =>
            {
                *began
            }
            _ => now,
        };
        let reminders = [began + settings.replica_grace, began + settings.mend_timeout];
        timers.extend(reminders.into_iter().filter(|&due| due > now).map(|due| (due, id)));
        effort.retry = Some((sources, began));
        now < began + settings.replica_grace
    }

    fn file(&mut self, id: ChunkId, case: Case) {
        let key = (case.verdict.good_copies, id);
        for &(disk, action) in &case.verdict.orders {
            self.watch(disk).orders.entry(action).or_default().insert(key);
        }
        for &disk in &case.verdict.targets {
            self.watch(disk).incoming += 1;
            self.watch(disk).incoming_bytes += u64::from(case.length_bytes);
        }
        case.unlisted.iter().for_each(|&(disk, bytes)| self.watch(disk).unlisted_bytes += bytes);
        if !(case.verdict.join.is_empty() && case.verdict.retire.is_empty()) {
            self.ready.insert(id);
        } else if case.verdict.wants_target.is_some() {
            self.needy.insert(key);
        }
        self.harmed += usize::from(case.verdict.harm != Harm::None);
        if !matches!(case.verdict.harm, Harm::None | Harm::Degraded) {
            self.endangered.insert(id);
        }
        self.repair_left_bytes += case.left_bytes();
        self.cases.insert(id, case);
    }

    /// Undoes [`Self::enqueue`].
    fn unfile(&mut self, id: ChunkId) -> Case {
        let Some(case) = self.cases.remove(&id) else { return Case::default() };
        let key = (case.verdict.good_copies, id);
        for &(disk, action) in &case.verdict.orders {
            self.watch(disk).orders.entry(action).or_default().remove(&key);
        }
        for &disk in &case.verdict.targets {
            self.watch(disk).incoming -= 1;
            self.watch(disk).incoming_bytes -= u64::from(case.length_bytes);
        }
        case.unlisted.iter().for_each(|&(disk, bytes)| self.watch(disk).unlisted_bytes -= bytes);
        self.needy.remove(&key);
        self.parked.remove(&key);
        self.ready.remove(&id);
        self.harmed -= usize::from(case.verdict.harm != Harm::None);
        self.endangered.remove(&id);
        self.repair_left_bytes -= case.left_bytes();
        case
    }
}
