//! Metadata recovery: checks the masters' state against the archive, and catches up from it.
//!
//! A leader does this before it serves, unless its group has been serving all along. It finds the
//! newest state, waits until the disks rule out a later one, has them promise a new generation, and
//! commits that generation. Any command that was partly archived and never acknowledged is then of
//! an older generation, and can never appear newer than the commands that follow.

mod check;
mod evidence;
mod reader;

use std::{cell::RefCell, collections::BTreeSet, rc::Rc, time::Duration};

use cairn_protocol::{
    ClusterId, DiskId,
    pb::{self, metadata_recovery::Phase as Stage, request::Body as Request},
};

use self::{
    check::{Check, RecoveryDecision},
    evidence::{StateSummary, count_contents},
    reader::{ArchiveReader, FetchedState},
};
use crate::{
    ClusterTracker, Committer, Consensus, NotLeader, State,
    committer::Phase,
    failure::{ApiResult, Code, list_names, refuse, sanitize},
    state::{history::generation_of, level::ARCHIVE_LEVEL},
    stored::{self, BeginGeneration, COMMAND, command::Action},
};

/// Several disks have the archive. The first to report may not have the newest.
const FETCH_DELAY: Duration = Duration::from_millis(200);
/// The check pauses this long per report in each round, since requests share its thread.
const PAUSE_PER_REPORT: Duration = Duration::from_micros(20);
const STAGE_BYTES: usize = 256 << 10;
/// Masters that go on without enough disks skip the incarnations that those disks may have seen.
const DOUBTFUL_INCARNATIONS: u32 = 16;
/// How long a request waits for the check to end. A refused heartbeat makes its disks report.
const REQUEST_WAIT: Duration = Duration::from_secs(3);
const HEARTBEAT_WAIT: Duration = Duration::from_millis(300);
const WITHOUT_MAX: usize = 64;
const CHECKING: &str = "the masters are checking their state against the disks; wait";
const LOADING: &str = "the masters are catching up from the disks; wait";

/// The requests that a node needs to start and report its disks, and an operator to see progress.
fn is_answered_while_checking(request: &Request) -> bool {
    use Request as R;
    matches!(
        request,
        R::Hello(_) | R::GetTrust(_) | R::SyncArchive(_) | R::GetRecovery(_) | R::Recover(_)
    )
}

/// Decides whether the leader serves, and makes requests wait while it checks its state.
pub struct MetadataRecovery<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    pub reader: ArchiveReader<C>,
    check: RefCell<Check>,
}

impl<C: Consensus> MetadataRecovery<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>) -> Self {
        let reader = ArchiveReader::new(cluster.committer.clone());
        Self { committer: cluster.committer.clone(), cluster, reader, check: RefCell::default() }
    }

    /// For a new leader: serves at once if the state cannot be behind the disks.
    pub fn start(&self) {
        self.reader.restart_quiet();
        let may_be_upgraded = self.committer.read(|state| {
            let has_disks = state.chunks.disks().any(|(_, disk)| disk.record.is_present());
            state.level() < ARCHIVE_LEVEL && !state.is_restoring() && has_disks
        });
        let may_be_behind = may_be_upgraded || self.committer.read(|it| it.cluster.has_archive());
        if self.committer.consensus().is_fresh() || !may_be_behind {
            self.committer.enter(Phase::Serving);
        } else if may_be_upgraded {
            let obstacle = "the masters cannot tell whether their state is the latest until they \
                            hear a storage node; start one, or if all are gone run `cairn metadata \
                            recover --force`";
            self.check.borrow_mut().awaits_heartbeat = true;
            self.check.borrow_mut().set_stage(Stage::Waiting, obstacle);
        }
    }

    /// Stops serving if a disk has been further than the masters are, has promised other masters a
    /// later generation, or has commands that they lack.
    pub async fn check_not_behind(
        &self,
        known: u64,
        promised: u64,
        head: Option<pb::HistoryMark>,
    ) -> ApiResult<()> {
        let is_behind = |state: &State| {
            state.position() < known
                || generation_of(state.position()) < promised
                || head.is_some_and(|head| state.may_be_forked_from(head))
        };
        if self.committer.read(is_behind) {
            // A deposed leader is behind too, and must not start a check.
            self.committer.confirm().await?;
        }
        if !self.committer.read(is_behind) {
            return Ok(());
        }
        self.begin_check(|check| check.position_ahead = check.position_ahead.max(known));
        refuse(Code::Unavailable, "the masters are behind the disks, and are catching up")
    }

    /// Stops serving, if this leader serves, so that [`Self::check_archive`] runs.
    fn begin_check(&self, prepare: impl FnOnce(&mut Check)) {
        prepare(&mut self.check.borrow_mut());
        if self.committer.phase() == Phase::Serving {
            self.committer.consensus().set_fresh(false);
            self.reader.restart_quiet();
            self.committer.enter(Phase::Checking);
        }
    }

    /// What a disk is to do during the check. `None` while there is nothing to do but wait.
    pub fn directives(&self, sync: &pb::SyncArchive) -> Option<pb::ArchiveDirectives> {
        match self.reader.next_record(DiskId(sync.disk)) {
            None => self.check.borrow().directives(sync),
            read_from => Some(pb::ArchiveDirectives { read_from, ..<_>::default() }),
        }
    }

    /// Returns once the masters may serve, or their state has been replaced and the phase has ended.
    pub async fn check_archive(&self) -> ApiResult<()> {
        while self.check.borrow().awaits_heartbeat {
            self.committer.phase_changed().await;
        }
        if self.committer.phase() == Phase::Serving {
            return Ok(());
        }
        let (found, decision) = self.find_latest_state().await;
        self.check.borrow_mut().set_stage(Stage::Loading, LOADING);
        self.commit_generation(found, decision).await?;
        self.committer.consensus().set_fresh(true);
        self.check.take();
        Ok(())
    }

    /// Returns no state if the masters are to go on from their own.
    async fn find_latest_state(&self) -> (Option<FetchedState>, RecoveryDecision) {
        let Self { committer, reader, check, .. } = self;
        let mut own = committer.read(StateSummary::of);
        let (mut found, mut prefers_own) = (None::<FetchedState>, false);
        // The heads that could not be replayed.
        let mut unusable = BTreeSet::new();
        loop {
            let (woken, now, quiet) = (reader.next_report(), committer.now(), reader.quiet());
            if let Some(cluster) = check.borrow().cluster.filter(|&it| it != own.cluster) {
                (own, found) = (StateSummary { cluster, ..StateSummary::default() }, None);
            }
            let summary = found.as_ref().map_or(&own, |it| &it.summary);
            let is_better = |&(_, head): &(DiskId, pb::HistoryMark)| {
                let is_forked = || committer.read(|state| state.may_be_forked_from(head));
                head.position > summary.position || found.is_none() && !prefers_own && is_forked()
            };
            if let Some((disk, head)) = reader.newest_head(own.cluster, &unusable).filter(is_better)
            {
                check.borrow_mut().set_stage(Stage::Loading, LOADING);
                if quiet >= FETCH_DELAY {
                    tracing::warn!(%disk, "a disk has a later state than the masters; reading it");
                    match reader.fetch(disk, head).await {
                        Some(Ok(fetched)) => found = Some(fetched),
                        Some(Err(error)) => {
                            tracing::error!(%disk, %error, "cannot replay a disk's archive");
                            unusable.insert((disk, head.position));
                            check.borrow_mut().replay_error = format!(" (on disk {disk}, {error})");
                        }
                        None => {}
                    }
                    continue;
                }
            } else {
                let (mut check, reports) = (check.borrow_mut(), reader.reports());
                match check.decide(committer, &reports, summary, found.is_some(), quiet) {
                    Some(it) if it.is_doubtful && summary.position < own.position => {
                        (found, prefers_own) = (None, true);
                    }
                    Some(decision) => return (found, decision),
                    None => {}
                }
            }
            committer.wait(woken, now + committer.settings.tick).await;
            let reports = u32::try_from(reader.reports().len());
            committer.sleep(PAUSE_PER_REPORT * reports.unwrap_or(u32::MAX)).await;
        }
    }

    async fn commit_generation(
        &self,
        found: Option<FetchedState>,
        decision: RecoveryDecision,
    ) -> ApiResult<()> {
        let RecoveryDecision { generation, is_doubtful, holds, without_disks } = decision;
        let absent = BTreeSet::from_iter(self.check.borrow().report.awaited_nodes.clone());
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
            lineage: is_doubtful.then(|| self.committer.consensus().random().max(1)),
            hold: holds,
            unix_ms: self.committer.unix_ms(),
            event,
            without_disks,
            ..BeginGeneration::default()
        };
        let Some(FetchedState { snapshot, .. }) = found else {
            return self.committer.propose(0, Action::BeginGeneration(command)).await.map(drop);
        };
        for (offset_bytes, data) in (0..).step_by(STAGE_BYTES).zip(snapshot.chunks(STAGE_BYTES)) {
            let piece = stored::Stage { offset_bytes, data: data.into() };
            self.committer.propose(0, Action::Stage(piece)).await?;
        }
        // No archive can undo a revocation, whichever node it came from.
        self.committer.read(|State { cluster, .. }| {
            command.replaced =
                Some(stored::Lineage { cluster: cluster.id, lineage: cluster.lineage });
            command.revoke.clone_from(&cluster.revoked);
        });
        let action = Some(Action::BeginGeneration(command));
        let then = COMMAND.encode(ARCHIVE_LEVEL, [stored::Command { token: 0, action }]);
        // The soft state is invalid once the committed state is replaced.
        self.committer.enter(Phase::Ended);
        self.committer.propose(0, Action::Install(stored::Install { then })).await.map(drop)
    }

    /// Returns `true` once the masters serve, or `false` if the request need not wait for that.
    pub async fn await_check(&self, request: &Request) -> ApiResult<bool> {
        if self.committer.phase() != Phase::Ended && is_answered_while_checking(request) {
            return Ok(false);
        }
        let mut wait = REQUEST_WAIT;
        if let Request::ChunkHeartbeat(heartbeat) = request {
            wait = HEARTBEAT_WAIT;
            self.hear_at_first_level(heartbeat);
        }
        let deadline = self.committer.now() + wait;
        while self.committer.phase() == Phase::Checking
            && self.committer.wait(self.committer.phase_changed(), deadline).await
        {}
        match self.committer.phase() {
            Phase::Serving => self.check_not_blank(request).map(|()| true),
            Phase::Ended => Err(NotLeader::default().into()),
            Phase::Checking if matches!(request, Request::GetStatus(_)) => Ok(false),
            Phase::Checking => refuse(Code::Unavailable, self.obstacle()),
        }
    }

    /// A first volume would rule out a metadata recovery, and an empty list would invite one.
    fn check_not_blank(&self, request: &Request) -> ApiResult<()> {
        let is_of_volumes = matches!(request, Request::CreateVolume(_) | Request::ListVolumes(_));
        if !is_of_volumes || self.reader.foreign_archives().0.is_empty() {
            return Ok(());
        }
        let obstacle = self.report().obstacle;
        refuse(Code::InUse, format!("{obstacle}, or give those disks up with `cairn disk format`"))
    }

    fn hear_at_first_level(&self, heartbeat: &pb::ChunkHeartbeat) {
        let is_known =
            |state: &State| heartbeat.disks.iter().any(|it| state.disk(DiskId(it.id)).is_some());
        let is_possible = |at| self.committer.read(|it| it.cluster.check_generation(at).is_ok());
        if !self.check.borrow().awaits_heartbeat {
            return;
        }
        match self.cluster.view(|view| view.state.cluster.position_ahead(heartbeat)) {
            Some(known) if is_possible(generation_of(known)) => {
                self.check.take();
                self.check.borrow_mut().position_ahead = known;
                self.reader.restart_quiet();
                self.committer.enter(Phase::Checking);
            }
            None if self.committer.read(is_known) => self.serve_unchecked(),
            _ => {}
        }
    }

    fn serve_unchecked(&self) {
        self.check.take();
        self.committer.enter(Phase::Serving);
    }

    fn obstacle(&self) -> String {
        let obstacle = &self.check.borrow().report.obstacle;
        if obstacle.is_empty() { CHECKING } else { obstacle }.to_owned()
    }

    pub fn report(&self) -> pb::MetadataRecovery {
        let (clusters, nodes) = self.reader.foreign_archives();
        let check = self.check.borrow();
        match clusters.first() {
            Some(cluster) if self.may_adopt() => pb::MetadataRecovery {
                phase: Stage::Blank.into(),
                cluster: cluster.0,
                heard_nodes: nodes.into_iter().collect(),
                obstacle: format!(
                    "the masters are blank, and storage nodes have disks of cluster {cluster}; run \
                     `cairn metadata recover`"
                ),
                ..<_>::default()
            },
            _ if self.committer.phase() == Phase::Serving => {
                self.committer.read(|state| pb::MetadataRecovery {
                    cluster: state.cluster().0,
                    blank: state.is_blank(),
                    ..count_contents(state)
                })
            }
            _ => {
                let is_waiting = check.report.phase() == Stage::Waiting;
                let phase = if is_waiting { Stage::Waiting } else { Stage::Loading }.into();
                pb::MetadataRecovery { phase, obstacle: self.obstacle(), ..check.report.clone() }
            }
        }
    }

    /// Whether blank masters may adopt a cluster now. After a restart they may be waiting for new
    /// disks of their own, and a cluster that they were told to adopt may have lost its last disk.
    fn may_adopt(&self) -> bool {
        let check = self.check.borrow();
        let is_gone =
            |it| !check.report.from_disks && !self.reader.foreign_archives().0.contains(&it);
        self.committer.phase() == Phase::Serving
            || check.report.phase() == Stage::Waiting && check.cluster.is_none_or(is_gone)
    }

    pub fn recover(&self, request: &pb::Recover) -> ApiResult<pb::MetadataRecovery> {
        let (clusters, _) = self.reader.foreign_archives();
        let clusters = Vec::from_iter(clusters.into_iter().filter(|_| self.may_adopt()));
        match clusters[..] {
            [] if !request.force || self.committer.phase() != Phase::Checking => {}
            [] if self.check.borrow().awaits_heartbeat => self.serve_unchecked(),
            [] => {
                let check = &mut *self.check.borrow_mut();
                let without = request.without.iter().take(WITHOUT_MAX).map(|node| sanitize(node));
                (check.is_forced, check.without) = (true, without.collect());
            }
            [cluster] => self.begin_check(|check| check.cluster = Some(cluster)),
            _ => {
                let clusters = clusters.iter().map(ClusterId::to_string).collect::<Vec<_>>();
                let message = format!(
                    "the storage nodes have disks of several clusters ({}); stop the nodes of all \
                     but one, which `cairn disk inspect` tells apart",
                    clusters.join(", ")
                );
                return refuse(Code::InUse, message);
            }
        }
        Ok(self.report())
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use super::*;
    use crate::tests::{cluster::poll, fixture::Fixture};

    #[test]
    fn masters_go_on_once_enough_disks_have_promised_a_generation() {
        let fixture = Fixture::new(3, 0);
        let mut reports = fixture.keep_archive_on(&[1, 2, 3]);
        fixture.committer.enter(Phase::Checking);
        let recovery = MetadataRecovery::new(fixture.cluster.clone());
        recovery.start();
        let mut check = pin!(recovery.check_archive());
        let mut is_done_after = |reports: &[pb::SyncArchive]| {
            reports.iter().for_each(|report| assert!(recovery.reader.note_report(report, None)));
            (0..30).any(|_| {
                fixture.run_ms(10);
                poll(check.as_mut()).is_ready()
            })
        };
        assert!(!is_done_after(&reports[..1]));
        assert_eq!(recovery.report().awaited_nodes, ["c2", "c3"]);
        assert!(!is_done_after(&reports));

        let promised = recovery.directives(&reports[0]).unwrap().store[0].promised;
        reports.iter_mut().for_each(|it| it.summary.as_mut().unwrap().promised = promised);
        assert!(!is_done_after(&reports[..1]));
        assert!(is_done_after(&reports[..2]));
        assert_eq!(generation_of(fixture.committer.read(State::position)), promised);
    }
}
