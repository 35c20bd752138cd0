//! Decides which of several clones of a disk to use, as after a server or disk image was copied.
//!
//! The leader makes a disk record a higher revision before it serves after a mount, and again soon
//! after each write. Only the clone in use gets new revisions, so no other clone can catch up.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{DiskId, Level, pb};

use super::{Leader, View};
use crate::{
    Consensus,
    failure::{ApiResult, sanitize},
    stored::{self, Process, Role, command::Action},
};

/// A busy disk gets a revision at most this often. In a large cluster the interval grows per node.
const REVISION_INTERVAL: Duration = Duration::from_secs(1);
const REVISION_INTERVAL_PER_NODE: Duration = Duration::from_millis(20);
/// How long a ChunkServer's report counts after its last heartbeat.
const REPORT_TTL: Duration = Duration::from_secs(3);
const DUPLICATES_MAX: usize = 64;

/// A ChunkServer by its name and address, since a clone has the name of its original.
pub type Reporter = (String, String);

/// Why a clone of a disk is not used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnusedReason {
    /// The disk has been written since the clone was made.
    Stale,
    /// Another clone is in use, and this clone is not known to be older.
    Duplicate,
    /// The disk is on a cloned server, as a stale disk beside it shows.
    OnClone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum DiskDecision {
    Use,
    /// The disk is used once it has recorded this revision.
    Revise(u64),
    Refuse(UnusedReason),
}

/// A clone of a disk that a ChunkServer has reported, and that is not used.
pub struct UnusedClone {
    pub disk: DiskId,
    pub path: String,
    pub why: UnusedReason,
    /// The clone's ChunkServer has it mounted, and would serve it.
    pub is_offered: bool,
}

/// The leader's soft state about disks' revisions and clones.
#[derive(Default)]
pub struct DiskClones {
    /// Revisions that have been reported, and not yet committed.
    heard: BTreeMap<u64, u64>,
    revised_at: BTreeMap<DiskId, Duration>,
    unused: BTreeMap<Reporter, (Duration, Vec<UnusedClone>)>,
    /// Stale disks that an operator has accepted, while they are being put to use.
    pub accepted: BTreeSet<(DiskId, Reporter)>,
}

impl DiskClones {
    pub fn unused(&self, now: Duration) -> impl Iterator<Item = (&Reporter, &UnusedClone)> {
        let recent = self.unused.iter().filter(move |(_, (seen, _))| now < *seen + REPORT_TTL);
        recent.flat_map(|(reporter, (_, clones))| clones.iter().map(move |clone| (reporter, clone)))
    }
}

/// The decisions on the disks of one heartbeat.
#[derive(Default)]
pub struct Admission {
    pub left_out: BTreeSet<u64>,
    pub revisions: BTreeMap<u64, u64>,
    /// The heartbeat must be ignored. Otherwise the node's disks would count as missing until the
    /// next heartbeat, or a cloned server would take the node's name.
    pub is_deferred: bool,
    /// A disk is about to serve, under a revision that is not yet committed.
    pub must_commit: bool,
}

impl View<'_> {
    pub(super) fn revision_of(&self, disk: &stored::Disk) -> u64 {
        disk.revision.max(self.soft.disk_clones.heard.get(&disk.id).copied().unwrap_or(0))
    }

    /// Restored masters know only old revisions, and cannot tell yet which clones are the newest.
    fn issues_revisions(&self) -> bool {
        self.state.level() > Level::FIRST && !self.state.is_restoring()
    }

    pub(super) fn is_in_use(&self, disk: &stored::Disk) -> bool {
        disk.is_present() && self.soft.liveness.is_up(&disk.node, Role::Chunkserver)
    }

    pub(super) fn is_registered(&self, (name, address): &Reporter) -> bool {
        self.state.process(name, Role::Chunkserver).is_some_and(|it| it.address == *address)
    }

    /// The newest chunk that a disk must have, or 0. Chunks from before a restore do not count,
    /// since they may have been deleted after the backup.
    pub(super) fn newest_chunk_of(&self, disk: DiskId) -> u64 {
        let newest = self.state.chunks.newest_stored(disk).map_or(0, |chunk| chunk.0);
        if newest >= self.state.identifier(1) && !self.state.is_restoring() { newest } else { 0 }
    }

    /// A missing newest chunk also shows a stale disk, and is the only sign at level 1. It counts
    /// only before admission, since a disk in use keeps getting new chunks.
    fn is_stale(&self, report: &pb::DiskReport, known: &stored::Disk) -> bool {
        report.revision < self.revision_of(known)
            || report.awaits_admission
                && report.newest_chunk < self.newest_chunk_of(DiskId(known.id))
    }

    fn decide_disk(
        &self,
        from: &Reporter,
        report: &pb::DiskReport,
        known: &stored::Disk,
    ) -> DiskDecision {
        let revision = self.revision_of(known);
        let is_newer = report.revision > revision && self.state.level() > Level::FIRST;
        let is_holder = known.node == from.0 && self.is_registered(from);
        let accepted = &self.soft.disk_clones.accepted;
        let is_accepted =
            !accepted.is_empty() && accepted.contains(&(DiskId(known.id), from.clone()));
        if self.is_stale(report, known) && !is_accepted {
            DiskDecision::Refuse(UnusedReason::Stale)
        } else if !is_holder && !is_newer && self.is_in_use(known) {
            DiskDecision::Refuse(UnusedReason::Duplicate)
        } else if report.revision < revision
            || report.awaits_admission
                && !is_newer
                && report.failure.is_empty()
                && self.issues_revisions()
        {
            DiskDecision::Revise(revision.saturating_add(1))
        } else {
            DiskDecision::Use
        }
    }

    pub(super) fn admit_disks(
        &mut self,
        name: &str,
        process: &Process,
        heartbeat: &pb::ChunkHeartbeat,
    ) -> Admission {
        let (state, from) = (self.state, (name.to_owned(), process.address.clone()));
        let known = |report: &pb::DiskReport| {
            state.chunks.disk(DiskId(report.id)).map(|it| &it.record).filter(|it| !it.is_removed())
        };
        let listed = heartbeat.disks.iter().filter_map(|report| Some((report, known(report)?)));
        let decided: Vec<_> =
            listed.map(|(r, known)| (r, known, self.decide_disk(&from, r, known))).collect();
        let is_registered = self.is_registered(&from);
        let is_holder = |known: &stored::Disk| known.node == name && is_registered;
        let stale = decided
            .iter()
            .filter(|it| it.2 == DiskDecision::Refuse(UnusedReason::Stale) && !is_holder(it.1));
        let cloned: BTreeSet<_> = stale.map(|it| &it.1.node).collect();
        let is_starting =
            state.process(name, Role::Chunkserver).is_none_or(|it| it.instance != process.instance);

        let (mut admission, mut unused) = (Admission::default(), Vec::new());
        let describe = |report: &pb::DiskReport, why, is_offered| UnusedClone {
            disk: DiskId(report.id),
            path: sanitize(&report.path),
            why,
            is_offered,
        };
        for &(report, known, mut decision) in &decided {
            if cloned.contains(&known.node)
                && report.awaits_admission
                && !matches!(decision, DiskDecision::Refuse(_))
                && !self.soft.disk_clones.accepted.contains(&(DiskId(known.id), from.clone()))
            {
                decision = DiskDecision::Refuse(UnusedReason::OnClone);
            }
            match decision {
                DiskDecision::Use
                    if report.revision > known.revision && state.level() > Level::FIRST =>
                {
                    let heard = self.soft.disk_clones.heard.entry(report.id).or_default();
                    *heard = report.revision.max(*heard);
                    admission.must_commit |= report.awaits_admission;
                }
                DiskDecision::Use => {}
                DiskDecision::Revise(revision) => {
                    admission.left_out.insert(report.id);
                    admission.revisions.insert(report.id, revision);
                    admission.is_deferred |=
                        is_starting || known.node == name && known.is_present();
                }
                DiskDecision::Refuse(why) => {
                    admission.left_out.insert(report.id);
                    // A stale report of a serving disk is most likely from a late heartbeat. If
                    // not, its server withdraws the disk, and says so in the next heartbeat.
                    let is_late = why == UnusedReason::Stale && !report.awaits_admission;
                    admission.is_deferred |= is_late || known.node == name && !is_registered;
                    unused.extend((!is_late).then(|| describe(report, why, true)));
                }
            }
        }
        for report in heartbeat.duplicates.iter().take(DUPLICATES_MAX) {
            let is_stale = known(report).is_some_and(|known| self.is_stale(report, known));
            unused.push(describe(
                report,
                if is_stale { UnusedReason::Stale } else { UnusedReason::Duplicate },
                false,
            ));
        }
        match unused.is_empty() {
            true => self.soft.disk_clones.unused.remove(&from),
            false => self.soft.disk_clones.unused.insert(from, (self.now, unused)),
        };
        admission
    }

    /// Whether the process with this name and address has only stale disks, and so is a clone.
    pub(super) fn is_stale_clone(&self, name: &str, address: &str) -> bool {
        let reporter = (name.to_owned(), address.to_owned());
        let mut clones = self.soft.disk_clones.unused(self.now);
        let mut disks = self.state.chunks.disks_of(name);
        clones.any(|(from, clone)| *from == reporter && clone.why == UnusedReason::Stale)
            && !(self.is_registered(&reporter) && disks.any(|(_, disk)| disk.record.is_present()))
    }

    /// New revisions for the disks `in_use` that have been written, or that have an equal clone.
    pub(super) fn due_revisions(
        &mut self,
        reports: &[pb::DiskReport],
        in_use: &[DiskId],
    ) -> BTreeMap<u64, u64> {
        let nodes = self.state.nodes.len().try_into().unwrap_or(u32::MAX);
        let (interval, now) = (REVISION_INTERVAL.max(REVISION_INTERVAL_PER_NODE * nodes), self.now);
        let mut due = BTreeMap::new();
        if !self.issues_revisions() {
            return due;
        }
        let clones = &mut self.soft.disk_clones;
        for report in reports.iter().filter(|report| in_use.contains(&DiskId(report.id))) {
            let id = DiskId(report.id);
            let has_equal =
                || clones.unused(now).any(|it| it.1.disk == id && it.1.why != UnusedReason::Stale);
            if (report.changed || has_equal())
                && clones.revised_at.get(&id).is_none_or(|&at| now >= at + interval)
            {
                clones.revised_at.insert(id, now);
                due.insert(report.id, report.revision.saturating_add(1));
            }
        }
        due
    }
}

impl<C: Consensus> Leader<C> {
    /// Commits the revisions that have been heard, and forgets ChunkServers that are silent.
    pub(super) async fn commit_revisions(&self) -> ApiResult<()> {
        let revisions = self.view(|View { state, soft, now, .. }| {
            let DiskClones { heard, unused, .. } = &mut soft.disk_clones;
            unused.retain(|_, (seen, _)| *now < *seen + REPORT_TTL);
            heard.retain(|&id, heard| {
                state.chunks.disk(DiskId(id)).is_some_and(|it| it.record.revision < *heard)
            });
            heard.clone()
        });
        if !revisions.is_empty() {
            self.commit(Action::RaiseRevisions(stored::RaiseRevisions { revisions })).await?;
        }
        Ok(())
    }
}
