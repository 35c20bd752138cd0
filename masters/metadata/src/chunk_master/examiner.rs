//! Diagnoses one chunk, taking the work under way for it and that work's deadlines into account.

use std::time::Duration;

use cairn_protocol::{ChunkId, pb::replica_report::State as Reported};

use super::{
    backlog::Backlog,
    diagnosis::{self, ChunkDiagnosis, ChunkHealth},
    inspector::ChunkInspector,
    replica::{Content, Presence, Replica},
    reports::ReplicaState,
    siblings::SiblingShards,
    work::RepairProgress,
};
use crate::{Settings, State, stored};

/// What one diagnosis reads, and the backlog in which it sets timers for the next.
pub struct Examiner<'a> {
    pub state: &'a State,
    pub chunks: ChunkInspector<'a>,
    pub backlog: &'a mut Backlog,
    pub settings: &'a Settings,
    pub now: Duration,
}

impl Examiner<'_> {
    pub fn diagnose(
        &mut self,
        chunk: &stored::Chunk,
        progress: &mut RepairProgress,
    ) -> ChunkDiagnosis {
        let Self { state, now, .. } = *self;
        let ChunkInspector { disks, replicas: reports, .. } = self.chunks;
        let (id, copies) = (ChunkId(chunk.id), chunk.copies());
        progress.targets.retain(|(disk, _)| !chunk.disks.contains(&disk.0));
        self.expire_targets(id, progress);
        let (mut replicas, siblings) =
            (self.chunks.replicas_of(chunk, &progress.targets), self.chunks.siblings(id));
        replicas.iter_mut().for_each(|r| r.leaving |= siblings.occupy_domain(id, r.domain));
        if !progress.targets.is_empty() {
            replicas.iter_mut().for_each(|r| r.leaving |= progress.moving == Some(r.disk));
        }

        let is_open = chunk.sealed_bytes.is_none();
        let mut diagnosis = if is_open {
            // The wait keeps an owner that cannot write to a disk from sealing chunk after chunk.
            let waits = reports.settling.contains_key(&id)
                && disks.failing_seen.is_some_and(|seen| now < seen + self.settings.replica_grace);
            if waits || disks.domains_in_service < copies {
                // The next chunk would need the same fallback disks.
                replicas.iter_mut().for_each(|r| r.in_service |= disks.status(r.disk).writable);
            }
            diagnosis::unsealed(&replicas, copies, disks.domains_writable >= copies && !waits)
        } else {
            let retry_lost = self.retries_lost(id, &replicas, &siblings, progress);
            diagnosis::sealed(&replicas, copies, &siblings, retry_lost)
        };
        // A disk that returns may be a stale clone, and only a seal shows what it lacks.
        let listed = || replicas.iter().filter(|r| r.is_listed());
        let is_unproven = |r: &Replica| matches!(r.content, Content::Open | Content::Presumed);
        let lacks_proof = is_open || listed().any(is_unproven);
        progress.missed_disk &= lacks_proof;
        progress.missed_disk |=
            chunk.in_use && !state.is_restoring() && listed().any(|r| r.presence == Presence::Gone);
        diagnosis.needs_seal |= is_open && progress.missed_disk;
        // A shard's group survives the loss of one failure domain fewer if two shards share one.
        let is_crowded = |r: &Replica| !r.is_good() || siblings.share_domain(id, r.domain);
        if diagnosis.health == ChunkHealth::Healthy
            && (progress.missed_disk && lacks_proof || !is_open && replicas.iter().all(is_crowded))
        {
            diagnosis.health = ChunkHealth::Degraded;
        }
        let needed = state.chunks.referrers(id).iter().any(|&it| state.blocks.needs(it, id));
        if !chunk.in_use || !needed && diagnosis.health == ChunkHealth::Lost {
            (diagnosis.health, diagnosis.missing_copies) = (ChunkHealth::Healthy, 0);
        }
        diagnosis.tasks.retain(|&(disk, _)| reports.is_inventoried(disk));
        diagnosis
    }

    /// Gives up targets whose ChunkServer is not working on them.
    fn expire_targets(&mut self, id: ChunkId, progress: &mut RepairProgress) {
        let now = self.now;
        progress.targets.retain_mut(|(disk, deadline)| {
            let report = self.chunks.replicas.report(id, *disk);
            let done = |report: &ReplicaState| report.state == Reported::Sealed && !report.damaged;
            if now >= *deadline && report.is_some_and(|report| report.repairing || done(report)) {
                *deadline = now + self.settings.repair_timeout;
            }
            if now < *deadline {
                self.backlog.timers.insert((*deadline, id));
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
    ) -> bool {
        let up = || replicas.iter().filter(|replica| replica.is_up());
        if !up().any(|replica| matches!(replica.content, Content::Sealed { lost_blocks: 1.. })) {
            progress.retry = None;
            return false;
        }
        let own = up().map(|replica| (replica.disk, replica.content));
        let sources: Vec<_> = own.chain(siblings.contents()).collect();
        let has_whole_source = siblings.are_whole()
            || up().any(|replica| replica.content == Content::Sealed { lost_blocks: 0 });
        let (settings, now) = (self.settings, self.now);
        let is_due = |began| has_whole_source && now >= began + settings.repair_timeout;
        let began = match progress.retry {
            Some((ref tried, began)) if *tried == sources && !is_due(began) => began,
            _ => now,
        };
        let wakeups = [began + settings.replica_grace, began + settings.repair_timeout];
        let timers = wakeups.into_iter().filter(|&due| due > now).map(|due| (due, id));
        self.backlog.timers.extend(timers);
        progress.retry = Some((sources, began));
        now < began + settings.replica_grace
    }
}
