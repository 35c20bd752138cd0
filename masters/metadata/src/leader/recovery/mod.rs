//! Metadata recovery: checks the masters' state against the archive, and catches up from it.
//!
//! A leader does this before it serves, unless its group has been serving all along. It finds the
//! newest state, waits until the disks rule out a later one, has them promise a new generation, and
//! commits that generation. Any command that was partly archived and never acknowledged is then of
//! an older generation, and can never appear newer than the commands that follow.

mod evidence;
mod fetch;
mod requests;

use std::{collections::BTreeSet, time::Duration};

use cairn_protocol::{
    ClusterId, DiskId,
    pb::{self, metadata_recovery::Phase as Stage},
};

use self::{
    evidence::{ArchiveDisk, Evidence, StateSummary, weigh_reports},
    fetch::{Fetch, FetchedState},
};
use super::{Leader, Phase, archive::idle, status::list_names};
use crate::{
    Consensus, State,
    failure::ApiResult,
    history::generation_of,
    level::ARCHIVE_LEVEL,
    stored::{self, BeginGeneration, COMMAND, command::Action},
};

/// How long the leader waits for disks that it does not need, after the last new disk reported.
const GRACE: Duration = Duration::from_secs(1);
/// Several disks have the archive. The first to report may not have the newest.
const FETCH_DELAY: Duration = Duration::from_millis(200);
/// A disk that has not stored a promise after this long probably cannot.
const PROMISE_TIMEOUT: Duration = Duration::from_secs(5);
/// The check pauses this long per report in each round, since requests share its thread.
const PAUSE_PER_REPORT: Duration = Duration::from_micros(20);
const STAGE_BYTES: usize = 256 << 10;
/// Masters that go on without enough disks skip the numbers that those disks may have seen.
const DOUBTFUL_GENERATIONS: u64 = 1024;
const DOUBTFUL_INCARNATIONS: u32 = 16;

/// The progress of a check against the archive, and the operator's choices for it.
#[derive(Default)]
pub struct MetadataRecovery {
    /// Another cluster, which blank masters have been told to adopt.
    cluster: Option<ClusterId>,
    /// A position that a disk has reported, ahead of the masters' own.
    pub position_ahead: u64,
    /// At level 1, a heartbeat from any known disk shows whether the level has since been raised.
    awaits_heartbeat: bool,
    /// The operator has said to go on, without these nodes.
    is_forced: bool,
    without: BTreeSet<String>,
    fetch: Option<Fetch>,
    /// Heads that could not be replayed, and why the last one could not.
    unusable: (BTreeSet<(DiskId, u64)>, String),
    /// The disks whose reports count, and the generation that they are to promise.
    members: BTreeSet<DiskId>,
    promise: Option<(u64, Evidence)>,
    /// When the disks were first asked for that generation.
    promise_asked: Duration,
    /// The disks did not promise in time, and the operator has said to go on.
    skips_promise: bool,
    report: pb::MetadataRecovery,
}

/// The generation with which the masters go on, and how safe that is.
struct RecoveryDecision {
    generation: u64,
    is_doubtful: bool,
    /// The state is known or likely to be out of date, so its volumes are held.
    holds: bool,
    without_disks: Vec<u64>,
}

impl<C: Consensus> Leader<C> {
    /// For a new leader: serves at once if the state cannot be behind the disks.
    pub(super) fn skip_needless_check(&self) {
        let (has_archive, may_be_upgraded) = self.consensus.read(|state| {
            let has_disks = state.chunks.disks().any(|(_, disk)| disk.record.is_present());
            (
                state.has_archive(),
                state.level() < ARCHIVE_LEVEL && !state.is_restoring() && has_disks,
            )
        });
        if self.consensus.is_fresh() || !(has_archive || may_be_upgraded) {
            self.enter(Phase::Serving);
        } else if may_be_upgraded {
            let recovery = &mut *self.recovery.borrow_mut();
            recovery.awaits_heartbeat = true;
            recovery.report.set_phase(Stage::Waiting);
            recovery.report.obstacle = "the masters cannot tell whether their state is the latest \
                                        until they hear a storage node; start one, or if all are \
                                        gone run `cairn metadata recover --force`"
                .to_owned();
        }
    }

    /// Stops serving, if this leader serves, so that [`Self::check_archive`] runs.
    pub(super) fn begin_check(&self, prepare: impl FnOnce(&mut MetadataRecovery)) {
        prepare(&mut self.recovery.borrow_mut());
        if self.phase.get() == Phase::Serving {
            self.consensus.set_fresh(false);
            self.soft.borrow_mut().archive.new_disk_at = self.consensus.now();
            self.enter(Phase::Checking);
        }
    }

    pub(super) fn recovery_directives(
        &self,
        sync: &pb::SyncArchive,
    ) -> Option<pb::ArchiveDirectives> {
        let (recovery, disk) = (self.recovery.borrow(), DiskId(sync.disk));
        let summary = sync.summary.unwrap_or_default();
        if let Some(fetch) =
            recovery.fetch.as_ref().filter(|it| it.disk == disk && it.is_under_way())
        {
            let read_from = Some(fetch.records.len() as u64);
            return Some(pb::ArchiveDirectives { read_from, ..<_>::default() });
        }
        match &recovery.promise {
            Some((promised, evidence))
                if evidence.is_confirming(disk) && summary.promised < *promised =>
            {
                let store = vec![pb::ArchiveRecord { promised: *promised, ..<_>::default() }];
                Some(pb::ArchiveDirectives { store, ..<_>::default() })
            }
            _ => (summary.head.is_none() && !recovery.members.contains(&disk)).then(idle),
        }
    }

    /// Returns once the masters may serve, or their state has been replaced and the phase has ended.
    pub(super) async fn check_archive(&self) -> ApiResult<()> {
        while self.recovery.borrow().awaits_heartbeat {
            self.phase_changed.notified().await;
        }
        if self.phase.get() == Phase::Serving {
            return Ok(());
        }
        let mut own = self.consensus.read(StateSummary::of);
        let (mut found, mut prefers_own) = (None::<FetchedState>, false);
        let decision = loop {
            let (woken, now) = (self.archive_progress.notified(), self.consensus.now());
            if let Some(cluster) = self.recovery.borrow().cluster.filter(|&it| it != own.cluster) {
                (own, found) = (StateSummary { cluster, ..StateSummary::default() }, None);
            }
            let summary = found.as_ref().map_or(&own, |it| &it.summary);
            let quiet = now.saturating_sub(self.soft.borrow().archive.new_disk_at);
            let is_better = |&(_, head): &(DiskId, pb::HistoryMark)| {
                head.position > summary.position
                    || found.is_none() && !prefers_own && self.may_be_forked_from(head)
            };
            match self.newest_head(own.cluster).filter(is_better) {
                Some((disk, head)) if quiet >= FETCH_DELAY => {
                    self.report_loading();
                    found = self.load(disk, head).await.or(found);
                    continue;
                }
                Some(_) => self.report_loading(),
                None => match self.decide(summary, found.is_some(), quiet) {
                    Some(it) if it.is_doubtful && summary.position < own.position => {
                        (found, prefers_own) = (None, true);
                    }
                    Some(decision) => break decision,
                    None => {}
                },
            }
            self.wait(woken, now + self.settings.tick).await;
            let reports = u32::try_from(self.soft.borrow().archive.reports.len());
            self.consensus.sleep(PAUSE_PER_REPORT * reports.unwrap_or(u32::MAX)).await;
        };
        self.report_loading();
        self.commit_generation(found, decision).await?;
        self.consensus.set_fresh(true);
        self.recovery.take();
        Ok(())
    }

    /// Whether the masters' last commands may be ones that a later leader discarded. An old
    /// directory or a survivor's Raft log can have such commands, and be as long as the archive.
    pub(super) fn may_be_forked_from(&self, head: pb::HistoryMark) -> bool {
        self.consensus.read(|state| {
            generation_of(head.position) == generation_of(state.position())
                && (state.is_forked_from(head) || state.is_restored() && head != state.mark())
        })
    }

    fn newest_head(&self, cluster: ClusterId) -> Option<(DiskId, pb::HistoryMark)> {
        let (archive, recovery) = (&mut self.soft.borrow_mut().archive, self.recovery.borrow());
        archive.forget_silent(self.consensus.now());
        let ours = archive.reports.iter().filter(|(_, it)| it.sync.cluster == cluster.0);
        let heads = ours.filter_map(|(&disk, report)| Some((disk, report.summary.head?)));
        let usable =
            heads.filter(|(disk, it)| !recovery.unusable.0.contains(&(*disk, it.position)));
        usable.max_by_key(|(_, head)| head.position)
    }

    async fn load(&self, disk: DiskId, head: pb::HistoryMark) -> Option<FetchedState> {
        tracing::warn!(%disk, "a disk has a later state than the masters; reading it");
        match self.fetch(disk, head).await {
            Some(Ok(found)) => return Some(found),
            Some(Err(error)) => {
                tracing::error!(%disk, %error, "cannot replay a disk's archive");
                let unusable = &mut self.recovery.borrow_mut().unusable;
                unusable.0.insert((disk, head.position));
                unusable.1 = format!(" (on disk {disk}, {error})");
            }
            None => drop(self.soft.borrow_mut().archive.reports.remove(&disk)),
        }
        None
    }

    fn report_loading(&self) {
        let report = &mut self.recovery.borrow_mut().report;
        report.set_phase(Stage::Loading);
        report.obstacle = "the masters are catching up from the disks; wait".to_owned();
    }

    /// `None` while the masters have to wait, or the disks have yet to promise.
    fn decide(
        &self,
        state: &StateSummary,
        from_disks: bool,
        quiet: Duration,
    ) -> Option<RecoveryDecision> {
        let (soft, recovery) = (self.soft.borrow(), &mut *self.recovery.borrow_mut());
        let reports = &soft.archive.reports;
        let mut evidence = weigh_reports(state, reports, &recovery.without);
        evidence.is_outdated |=
            state.sets[0].is_empty() && recovery.position_ahead > state.position;
        recovery.members = state.sets.iter().flatten().map(|it| it.disk).collect();
        let obstacle = if recovery.cluster.is_some() && !from_disks {
            format!(
                "no disk has shown a usable archive{}; start the storage nodes",
                recovery.unusable.1
            )
        } else if evidence.must_wait {
            format!(
                "the masters cannot tell whether their state is the latest until they hear more of \
                 {}; start them, or if they are gone for good run `cairn metadata recover --force`",
                list_names("node", &evidence.absent)
            )
        } else if evidence.is_outdated && !recovery.is_forced {
            format!(
                "the masters are behind the disks, and no disk has shown the later state{}; start \
                 the storage nodes, or if that state is lost run `cairn metadata recover --force`",
                recovery.unusable.1
            )
        } else {
            String::new()
        };
        let is_blocked = !obstacle.is_empty();
        recovery.report = pb::MetadataRecovery {
            phase: if is_blocked { Stage::Waiting } else { Stage::Loading }.into(),
            cluster: state.cluster.0,
            volumes: state.volumes,
            snapshots: state.snapshots,
            chunks: state.chunks,
            from_disks,
            heard_nodes: evidence.heard.iter().cloned().collect(),
            awaited_nodes: evidence.absent.iter().cloned().collect(),
            obstacle,
            blank: false,
        };
        let is_unanimous = evidence.absent.is_empty() && recovery.position_ahead <= state.position;
        if is_blocked || !is_unanimous && quiet < GRACE {
            recovery.promise = None;
            return None;
        }
        let ours = || reports.values().filter(|it| it.sync.cluster == state.cluster.0);
        let is_unconfirmed = !from_disks
            && self.consensus.read(State::is_restored)
            && ours().all(|it| it.summary.head.is_none());
        let holds = evidence.is_outdated || is_unconfirmed;
        // For masters that kept their directories, disks that are gone for good raise no doubt.
        let is_doubtful = holds
            || recovery.skips_promise
            || evidence.is_doubtful && (from_disks || !evidence.absent.is_empty());
        let positions =
            ours().map(|it| it.summary.known).chain([state.position, recovery.position_ahead]);
        let used = positions.map(generation_of).max().unwrap_or(0);
        let promised = ours().map(|it| it.summary.promised).max().unwrap_or(0);
        let step = if is_doubtful { DOUBTFUL_GENERATIONS } else { 1 };
        let begun = recovery.promise.as_ref().map(|it| it.0);
        let kept = begun.filter(|&it| it >= (used + step).max(promised));
        let generation = kept.unwrap_or(used.max(promised) + step);
        if kept.is_none() {
            recovery.promise_asked = self.consensus.now();
        }
        let mut is_promised = recovery.skips_promise || evidence.is_promised(reports, generation);
        if !is_promised && self.consensus.now() >= recovery.promise_asked + PROMISE_TIMEOUT {
            // Full disks must not keep masters from freeing space, if all confirm the state.
            is_promised = is_unanimous && !from_disks && !is_doubtful;
            recovery.skips_promise = recovery.is_forced;
            recovery.report.set_phase(Stage::Waiting);
            recovery.report.obstacle = "the masters cannot write to the archive's disks; check \
                                        those and the space under them, or run `cairn metadata \
                                        recover --force`"
                .to_owned();
        }
        let is_given_up = |it: &&ArchiveDisk| is_doubtful && evidence.absent.contains(&it.node);
        let without_disks = state.sets.iter().flatten().filter(is_given_up);
        let without_disks = without_disks.map(|member| member.disk.0).collect();
        let next = (generation, evidence);
        if recovery.promise.as_ref() != Some(&next) {
            recovery.promise = Some(next);
            self.archive_work.notify_waiters();
        }
        is_promised.then_some(RecoveryDecision { generation, is_doubtful, holds, without_disks })
    }

    async fn commit_generation(
        &self,
        found: Option<FetchedState>,
        decision: RecoveryDecision,
    ) -> ApiResult<()> {
        let RecoveryDecision { generation, is_doubtful, holds, without_disks } = decision;
        let absent = BTreeSet::from_iter(self.recovery.borrow().report.awaited_nodes.clone());
        let source = if found.is_some() { "the disks' archive" } else { "their own state" };
        let event = match (is_doubtful, found.is_some()) {
            (false, false) => String::new(),
            _ if absent.is_empty() => format!("the masters went on from {source}"),
            _ => format!(
                "the masters went on from {source}, without {}",
                list_names("node", &absent)
            ),
        };
        if !event.is_empty() {
            tracing::warn!("{event}");
        }
        let mut command = BeginGeneration {
            generation,
            incarnations: if is_doubtful { DOUBTFUL_INCARNATIONS } else { found.is_some().into() },
            lineage: is_doubtful.then(|| self.consensus.random().max(1)),
            hold: holds,
            unix_ms: self.unix_ms(),
            event,
            without_disks,
            ..BeginGeneration::default()
        };
        let Some(FetchedState { snapshot, .. }) = found else {
            return self.propose(0, Action::BeginGeneration(command)).await.map(drop);
        };
        for (offset_bytes, data) in (0..).step_by(STAGE_BYTES).zip(snapshot.chunks(STAGE_BYTES)) {
            self.propose(0, Action::Stage(stored::Stage { offset_bytes, data: data.into() }))
                .await?;
        }
        // No archive can undo a revocation, whichever node it came from.
        self.consensus.read(|State { cluster, .. }| {
            command.replaced =
                Some(stored::Lineage { cluster: cluster.id, lineage: cluster.lineage });
            command.revoke.clone_from(&cluster.revoked);
        });
        let action = Some(Action::BeginGeneration(command));
        let then = COMMAND.encode(ARCHIVE_LEVEL, [stored::Command { token: 0, action }]);
        // The soft state is invalid once the committed state is replaced.
        self.enter(Phase::Ended);
        self.propose(0, Action::Install(stored::Install { then })).await.map(drop)
    }
}
