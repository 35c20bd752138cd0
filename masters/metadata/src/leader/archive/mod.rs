//! Keeping the archive: a copy of the state's snapshot and commands on a few storage disks.
//!
//! Only committed commands are sent, so every disk holds a part of one history. No reply reveals a
//! command's effect until enough disks have the command: see [`durability`].

mod directives;
mod disks;
pub mod durability;

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use cairn_protocol::{DiskId, Level, pb};

use super::{Leader, Phase, View};
use crate::{
    Consensus, State,
    failure::{ApiResult, Code, refuse, sanitize},
    history::{GENERATION_END, generation_of},
    stored::command::Action,
};

/// How long a disk's long-poll call waits for work.
const LONG_POLL: Duration = Duration::from_secs(1);
/// A report counts for this long, and an unused snapshot is kept as long.
const REPORT_TTL: Duration = Duration::from_secs(5);
const GENERATION_LEAD_MAX: u64 = 1 << 16;
const REPORTS_MAX: usize = 1 << 16;
/// How often the leader recomputes the most copies that any volume keeps.
const COPIES_INTERVAL: Duration = Duration::from_secs(1);

/// What a disk last reported of its archive.
pub struct ArchiveReport {
    pub sync: pb::SyncArchive,
    pub summary: pb::ArchiveSummary,
    heard: Duration,
}

/// How much of this leader's history an archive disk has stored.
#[derive(Clone, Copy)]
struct DiskProgress {
    /// `None` until the disk has reported, and 0 while it lacks a snapshot of this history.
    stored: Option<u64>,
    partial_bytes: u64,
    /// When the disk last made progress, or was up to date.
    at: Duration,
    /// The position at which the disk began to wait for a snapshot, or to discard its archive.
    waits_from: Option<u64>,
    /// When the disk was sent a piece of the current snapshot, unless that was the final piece.
    receives_at: Option<Duration>,
}

impl DiskProgress {
    fn new(at: Duration) -> Self {
        Self { stored: None, partial_bytes: 0, at, waits_from: None, receives_at: None }
    }
}

struct Snapshot {
    mark: pb::HistoryMark,
    bytes: Vec<u8>,
}

/// The leader's soft state about the archive's disks.
pub struct Archive {
    term: u64,
    pub reports: BTreeMap<DiskId, ArchiveReport>,
    /// When a disk last reported for the first time.
    pub new_disk_at: Duration,
    progress: BTreeMap<DiskId, DiskProgress>,
    /// The cached snapshot, and when it was last used.
    snapshot: Option<(Rc<Snapshot>, Duration)>,
    is_snapshot_wanted: bool,
    /// The most copies that any volume keeps, and at least 3.
    copies_wanted: usize,
    archived: durability::Archived,
    /// By node: drop tasks that became due at this position, before it was archived.
    withheld: BTreeMap<String, (u64, BTreeSet<(u64, u64)>)>,
    /// The inputs for which the current disks were chosen; and the position that must be archived
    /// to complete a change of disks.
    chosen_for: Option<(u64, u64, usize)>,
    changed_at: Option<u64>,
}

impl Archive {
    pub fn new(term: u64) -> Self {
        Self {
            term: term.max(1),
            reports: BTreeMap::new(),
            new_disk_at: Duration::ZERO,
            progress: BTreeMap::new(),
            snapshot: None,
            is_snapshot_wanted: false,
            copies_wanted: 3,
            archived: durability::Archived::default(),
            withheld: BTreeMap::new(),
            chosen_for: None,
            changed_at: None,
        }
    }

    /// Records a report, unless a newer clone of the disk has reported. Returns whether it did.
    fn note_report(&mut self, sync: &pb::SyncArchive, now: Duration) -> bool {
        let (id, summary) = (DiskId(sync.disk), sync.summary.unwrap_or_default());
        match self.reports.get(&id) {
            Some(known) if known.sync.revision > sync.revision => return false,
            None if self.reports.len() >= REPORTS_MAX => return false,
            Some(_) => {}
            None => self.new_disk_at = now,
        }
        let (node, path) = (sanitize(&sync.node), sanitize(&sync.path));
        let sync = pb::SyncArchive { node, path, ..sync.clone() };
        self.reports.insert(id, ArchiveReport { sync, summary, heard: now });
        true
    }

    pub fn forget_silent(&mut self, now: Duration) {
        self.reports.retain(|_, report| now < report.heard + REPORT_TTL);
        self.snapshot.take_if(|(_, used)| now >= *used + REPORT_TTL);
    }
}

impl View<'_> {
    /// The disks that are sent commands. While the set changes, this includes the previous set.
    pub(super) fn archive_disks(&self) -> impl Iterator<Item = u64> {
        let cluster = &self.state.cluster;
        cluster.archive_disks.iter().chain(&cluster.previous_archive_disks).copied()
    }

    /// The furthest position that a heartbeat's disks know of, if it is ahead of the masters' own.
    pub(super) fn position_ahead(&self, heartbeat: &pb::ChunkHeartbeat) -> Option<u64> {
        // Only level 2 gives out revisions. Restored masters know that they are behind.
        let has_no_revisions = self.state.level() == Level::FIRST && !self.state.is_restoring();
        let known = heartbeat
            .disks
            .iter()
            .map(|disk| disk.archive_known.max((has_no_revisions && disk.revision > 0).into()));
        known.max().filter(|&known| known > self.state.position())
    }
}

impl<C: Consensus> Leader<C> {
    pub(super) async fn sync_archive(
        &self,
        mut sync: pb::SyncArchive,
    ) -> ApiResult<pb::ArchiveDirectives> {
        let (term, deadline) = (self.soft.borrow().archive.term, self.consensus.now() + LONG_POLL);
        if sync.term != term {
            return Ok(pb::ArchiveDirectives { term, ..<_>::default() });
        }
        let (extract, summary) = (sync.extract.take(), sync.summary.unwrap_or_default());
        let is_ours = self.consensus.read(|state| state.cluster().0 == sync.cluster);
        let head = summary.head.unwrap_or_default().position;
        self.check_generation(summary.promised.max(generation_of(summary.known.max(head))))?;
        if !self.soft.borrow_mut().archive.note_report(&sync, self.consensus.now()) {
            self.consensus.sleep(LONG_POLL).await;
            return Ok(pb::ArchiveDirectives { term, ..idle() });
        }
        self.take_extract(&sync, extract);
        if self.phase.get() == Phase::Serving && is_ours {
            self.check_not_behind(summary.known, summary.promised, summary.head).await?;
            self.view(|view| view.note_progress(&sync));
        }
        self.archive_progress.notify_waiters();
        loop {
            let woken = self.archive_work.notified();
            let directives = match self.phase.get() {
                Phase::Serving if is_ours => self.view(|view| view.archive_directives(&sync)),
                Phase::Serving => summary.head.is_none().then(idle),
                Phase::Checking => self.recovery_directives(&sync),
                Phase::Ended => return Err(crate::NotLeader::default().into()),
            };
            if let Some(directives) = directives {
                return Ok(pb::ArchiveDirectives { term, ..directives });
            }
            if self.soft.borrow().archive.is_snapshot_wanted {
                self.snapshot_wanted.notify_one();
            }
            if !self.wait(woken, deadline).await {
                let idle = !is_ours && !self.consensus.read(State::is_blank);
                return Ok(pb::ArchiveDirectives { term, idle, ..<_>::default() });
            }
        }
    }

    /// Refuses a report that would use up the generations.
    pub(super) fn check_generation(&self, generation: u64) -> ApiResult<()> {
        let own = generation_of(self.consensus.read(State::position));
        match generation <= (GENERATION_END / 2).max(own + GENERATION_LEAD_MAX) {
            true => Ok(()),
            false => refuse(Code::Invalid, "a disk reports an impossible archive; wipe it"),
        }
    }

    /// Stops serving if a disk has been further than the masters are, has promised other masters a
    /// later generation, or has commands that they lack.
    pub(super) async fn check_not_behind(
        &self,
        known: u64,
        promised: u64,
        head: Option<pb::HistoryMark>,
    ) -> ApiResult<()> {
        let is_behind = || {
            let position = self.consensus.read(State::position);
            position < known
                || generation_of(position) < promised
                || head.is_some_and(|head| self.may_be_forked_from(head))
        };
        if is_behind() {
            // A deposed leader is behind too, and must not start a check.
            self.confirm().await?;
        }
        if !is_behind() {
            return Ok(());
        }
        self.begin_check(|recovery| recovery.position_ahead = recovery.position_ahead.max(known));
        refuse(Code::Unavailable, "the masters are behind the disks, and are catching up")
    }

    /// Keeps the archive on the right disks.
    pub(super) async fn archive_loop(&self) {
        let mut counted = None;
        loop {
            let (change, has_advanced) = self.view(|view| {
                let is_due = |(position, at)| {
                    position != view.state.position() && view.now >= at + COPIES_INTERVAL
                };
                if counted.is_none_or(is_due) {
                    counted = Some((view.state.position(), view.now));
                    let copies = view
                        .state
                        .blocks
                        .volumes()
                        .map(|it| it.redundancy_type().copies() as usize);
                    view.soft.archive.copies_wanted = copies.fold(3, usize::max);
                }
                view.soft.archive.forget_silent(view.now);
                view.soft.archive.withheld.retain(|node, _| view.state.nodes.contains_key(node));
                let has_advanced = view.update_archived();
                (view.next_archive_disks(), has_advanced)
            });
            if has_advanced {
                self.archive_progress.notify_waiters();
            }
            if let Some(command) = change
                && let Err(failure) = self.commit(Action::SetArchiveDisks(command)).await
            {
                tracing::debug!(cause = failure.message, "could not move the archive");
            }
            self.next_tick().await;
        }
    }

    pub(super) async fn snapshot_loop(&self) {
        loop {
            self.snapshot_wanted.notified().await;
            if self.soft.borrow().archive.is_snapshot_wanted {
                let (mark, captured) = self.consensus.read(|state| (state.mark(), state.capture()));
                let bytes = self.consensus.offload(move || captured.encode()).await;
                let archive = &mut self.soft.borrow_mut().archive;
                archive.snapshot = Some((Rc::new(Snapshot { mark, bytes }), self.consensus.now()));
                archive.is_snapshot_wanted = false;
                self.archive_work.notify_waiters();
            }
        }
    }
}

pub(super) fn idle() -> pb::ArchiveDirectives {
    pb::ArchiveDirectives { idle: true, ..<_>::default() }
}
