//! Decides which of several clones of a disk to use, as after a server or disk image was copied.
//!
//! The leader makes a disk record a higher revision before it serves after a mount, and again soon
//! after each write. Only the clone in use gets new revisions, so no other clone can catch up.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{DiskId, Level, pb};

use crate::{
    View,
    failure::{ApiResult, Code, refuse, sanitize},
    stored::{self, Process, Role},
};

/// A busy disk gets a revision at most this often. In a large cluster the interval grows per node.
const REVISION_INTERVAL: Duration = Duration::from_secs(1);
const REVISION_INTERVAL_PER_NODE: Duration = Duration::from_millis(20);
/// How long a ChunkServer's report counts after its last heartbeat.
const REPORT_TTL: Duration = Duration::from_secs(3);
const DUPLICATES_MAX: usize = 64;
const SENTENCES_MAX: usize = 64;

/// A ChunkServer by its name and address, since a clone has the name of its original.
pub type Reporter = (String, String);

/// Why a clone of a disk is not used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum UnusedReason {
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
struct UnusedClone {
    disk: DiskId,
    path: String,
    why: UnusedReason,
    /// The clone's ChunkServer has it mounted, and would serve it.
    is_offered: bool,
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

/// Restored masters know only old revisions, and cannot tell yet which clones are the newest.
fn issues_revisions(view: &View) -> bool {
    view.state.level() > Level::FIRST && !view.state.is_restoring()
}

fn is_registered(view: &View, (name, address): &Reporter) -> bool {
    view.state.nodes.process(name, Role::Chunkserver).is_some_and(|it| it.address == *address)
}

/// The newest chunk that a disk must have, or 0. Chunks from before a restore do not count,
/// since they may have been deleted after the backup.
pub fn newest_chunk_of(view: &View, disk: DiskId) -> u64 {
    let newest = view.state.chunks.newest_stored(disk).map_or(0, |chunk| chunk.0);
    let first = view.state.cluster.identifier(1);
    if newest >= first && !view.state.is_restoring() { newest } else { 0 }
}

fn describe_clone(
    view: &View,
    from @ (node, address): &Reporter,
    clone: &UnusedClone,
) -> Option<String> {
    let (id, disk) = (clone.disk, view.state.disk(clone.disk)?);
    // A late heartbeat shows the disk itself as it was before its admission.
    if clone.is_offered && view.is_in_use(disk) && disk.node == *node && is_registered(view, from) {
        return None;
    }
    let this = format!("{} on {node} ({address})", clone.path);
    let other = format!("{} on {}", disk.path, disk.node);
    let stale = format!("Disk {id} has a stale copy, {this}, which is not used");
    Some(match clone.why {
        // While a chunk lacks a replica, even a stale disk may have data that no other has.
        UnusedReason::Stale if view.is_in_use(disk) && view.monitor.work.unhealthy == 0 => {
            format!("{stale}; take that copy out of the node's configuration, or wipe it.")
        }
        UnusedReason::Stale if view.is_in_use(disk) => {
            format!("{stale}; keep that copy until repair has ended.")
        }
        UnusedReason::Stale => format!(
            "{stale}; bring back the current disk, last seen as {other}, or if that is lost run \
             `cairn disk accept-stale {id}`."
        ),
        UnusedReason::Duplicate => format!(
            "Disk {id} is in use as {other}, and {this} is a copy of it that is not used; keep \
             both until this names one as stale."
        ),
        UnusedReason::OnClone => format!(
            "Disk {id}, {this}, is not used, since a stale disk beside it shows that server to \
             be a clone; deal with the stale one."
        ),
    })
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
    fn unused(&self, now: Duration) -> impl Iterator<Item = (&Reporter, &UnusedClone)> {
        let recent = self.unused.iter().filter(move |(_, (seen, _))| now < *seen + REPORT_TTL);
        recent.flat_map(|(reporter, (_, clones))| clones.iter().map(move |clone| (reporter, clone)))
    }

    pub fn revision_of(&self, disk: &stored::Disk) -> u64 {
        disk.revision.max(self.heard.get(&disk.id).copied().unwrap_or(0))
    }

    /// A missing newest chunk also shows a stale disk, and is the only sign at level 1. It counts
    /// only before admission, since a disk in use keeps getting new chunks.
    fn is_stale(&self, view: &View, report: &pb::DiskReport, known: &stored::Disk) -> bool {
        report.revision < self.revision_of(known)
            || report.awaits_admission
                && report.newest_chunk < newest_chunk_of(view, DiskId(known.id))
    }

    fn decide_disk(
        &self,
        view: &View,
        from: &Reporter,
        report: &pb::DiskReport,
        known: &stored::Disk,
    ) -> DiskDecision {
        let revision = self.revision_of(known);
        let is_newer = report.revision > revision && view.state.level() > Level::FIRST;
        let is_holder = known.node == from.0 && is_registered(view, from);
        let is_accepted = || self.accepted.contains(&(DiskId(known.id), from.clone()));
        if self.is_stale(view, report, known) && !is_accepted() {
            DiskDecision::Refuse(UnusedReason::Stale)
        } else if !is_holder && !is_newer && view.is_in_use(known) {
            DiskDecision::Refuse(UnusedReason::Duplicate)
        } else if report.revision < revision
            || report.awaits_admission
                && !is_newer
                && report.failure.is_empty()
                && issues_revisions(view)
        {
            DiskDecision::Revise(revision.saturating_add(1))
        } else {
            DiskDecision::Use
        }
    }

    pub fn admit_disks(
        &mut self,
        view: &View,
        name: &str,
        process: &Process,
        heartbeat: &pb::ChunkHeartbeat,
    ) -> Admission {
        let (state, from) = (view.state, (name.to_owned(), process.address.clone()));
        let known = |it: &pb::DiskReport| state.disk(DiskId(it.id)).filter(|it| !it.is_removed());
        let listed = heartbeat.disks.iter().filter_map(|report| Some((report, known(report)?)));
        let decided: Vec<_> =
            listed.map(|(r, known)| (r, known, self.decide_disk(view, &from, r, known))).collect();
        let is_registered = is_registered(view, &from);
        let is_holder = |known: &stored::Disk| known.node == name && is_registered;
        let is_stale = |decision| decision == DiskDecision::Refuse(UnusedReason::Stale);
        let stale = decided.iter().filter(|it| is_stale(it.2) && !is_holder(it.1));
        let cloned: BTreeSet<_> = stale.map(|it| &it.1.node).collect();
        let registered = state.nodes.process(name, Role::Chunkserver);
        let is_starting = registered.is_none_or(|it| it.instance != process.instance);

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
                && !self.accepted.contains(&(DiskId(known.id), from.clone()))
            {
                decision = DiskDecision::Refuse(UnusedReason::OnClone);
            }
            match decision {
                DiskDecision::Use
                    if report.revision > known.revision && state.level() > Level::FIRST =>
                {
                    let heard = self.heard.entry(report.id).or_default();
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
            let is_stale = known(report).is_some_and(|known| self.is_stale(view, report, known));
            let why = if is_stale { UnusedReason::Stale } else { UnusedReason::Duplicate };
            unused.push(describe(report, why, false));
        }
        match unused.is_empty() {
            true => self.unused.remove(&from),
            false => self.unused.insert(from, (view.now, unused)),
        };
        admission
    }

    /// Whether the process with this name and address has only stale disks, and so is a clone.
    pub fn is_stale_clone(&self, view: &View, name: &str, address: &str) -> bool {
        let reporter = (name.to_owned(), address.to_owned());
        let mut clones = self.unused(view.now);
        let mut disks = view.state.chunks.disks_of(name);
        clones.any(|(from, clone)| *from == reporter && clone.why == UnusedReason::Stale)
            && !(is_registered(view, &reporter) && disks.any(|(_, disk)| disk.record.is_present()))
    }

    /// New revisions for the disks `in_use` that have been written, or that have an equal clone.
    pub fn due_revisions(
        &mut self,
        view: &View,
        reports: &[pb::DiskReport],
        in_use: &[DiskId],
    ) -> BTreeMap<u64, u64> {
        let nodes = view.state.nodes.len().try_into().unwrap_or(u32::MAX);
        let (interval, now) = (REVISION_INTERVAL.max(REVISION_INTERVAL_PER_NODE * nodes), view.now);
        let mut due = BTreeMap::new();
        let is_revised =
            |it: &&pb::DiskReport| issues_revisions(view) && in_use.contains(&DiskId(it.id));
        for report in reports.iter().filter(is_revised) {
            let id = DiskId(report.id);
            let has_equal =
                || self.unused(now).any(|it| it.1.disk == id && it.1.why != UnusedReason::Stale);
            if (report.changed || has_equal())
                && self.revised_at.get(&id).is_none_or(|&at| now >= at + interval)
            {
                self.revised_at.insert(id, now);
                due.insert(report.id, report.revision.saturating_add(1));
            }
        }
        due
    }

    /// The revisions that have yet to be committed. Also forgets ChunkServers that are silent.
    pub fn uncommitted_revisions(&mut self, view: &View) -> BTreeMap<u64, u64> {
        self.unused.retain(|_, (seen, _)| view.now < *seen + REPORT_TTL);
        let known = |id| view.state.disk(DiskId(id));
        self.heard.retain(|&id, heard| known(id).is_some_and(|disk| disk.revision < *heard));
        self.heard.clone()
    }

    /// A status sentence for each clone that is not used.
    pub fn problems(&self, view: &View) -> Vec<String> {
        let clones = self.unused(view.now).take(SENTENCES_MAX);
        clones.filter_map(|(reporter, clone)| describe_clone(view, reporter, clone)).collect()
    }

    /// The ChunkServer that offers the only stale clone that could replace a disk.
    pub fn stale_clone_of(&self, view: &View, id: DiskId) -> ApiResult<Reporter> {
        let mut clones = self.unused(view.now).filter(|(_, clone)| {
            clone.disk == id && clone.is_offered && clone.why == UnusedReason::Stale
        });
        let in_use = view.state.disk(id).filter(|disk| view.is_in_use(disk));
        if let Some(stored::Disk { path, node, .. }) = in_use {
            let message =
                format!("disk {id} is up, as {path} on {node}, so no stale copy is needed");
            return refuse(Code::InUse, message);
        }
        let Some((reporter, _)) = clones.next() else {
            let message = format!(
                "no running node has a stale copy of disk {id}; `cairn status` names those that do"
            );
            return refuse(Code::NotFound, message);
        };
        let message =
            format!("several nodes have a stale copy of disk {id}; stop all but the one to use");
        if clones.next().is_some() { refuse(Code::InUse, message) } else { Ok(reporter.clone()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{stored::command::Action, tests::fixture::Fixture};

    #[test]
    fn only_the_newest_clone_of_a_disk_is_used() {
        use DiskDecision::{Refuse, Revise, Use};
        let fixture = Fixture::new(1, 0);
        fixture
            .commit(Action::RaiseRevisions(stored::RaiseRevisions { revisions: [(1, 5)].into() }));
        for (port, revision, awaits_admission, is_accepted, expected) in [
            (1, 5, false, false, Use),
            (1, 5, true, false, Revise(6)),
            (1, 6, true, false, Use),
            (1, 4, true, false, Refuse(UnusedReason::Stale)),
            (1, 4, true, true, Revise(6)),
            (2, 5, true, false, Refuse(UnusedReason::Duplicate)),
            (2, 6, true, false, Use),
        ] {
            let from = ("c1".to_owned(), format!("127.0.0.1:{port}"));
            let mut clones = DiskClones::default();
            clones.accepted.extend(is_accepted.then(|| (DiskId(1), from.clone())));
            let report = pb::DiskReport { id: 1, revision, awaits_admission, ..<_>::default() };
            let decide = |it: &View| {
                clones.decide_disk(it, &from, &report, it.state.disk(DiskId(1)).unwrap())
            };
            assert_eq!(fixture.cluster.view(decide), expected, "{from:?} {report:?}");
        }
    }
}
