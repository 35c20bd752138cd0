//! One term of leadership: its soft state, and the dispatch of requests.

mod admin;
mod archive;
mod attachments;
mod avoided_disks;
mod background;
mod blacklist;
mod capabilities;
mod complaints;
mod departure;
mod disk_clones;
mod events;
mod forecast;
mod heartbeats;
mod identity;
mod partitions;
mod recovery;
mod removal;
mod reports;
mod restore;
mod routes;
mod scrub;
mod segments;
mod slicing;
mod stale_disks;
mod status;
mod stopping;
mod totals;
mod upgrade;
mod volumes;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    rc::Rc,
    time::Duration,
};

use cairn_protocol::{
    ClusterId, DiskId, Level, SegmentId,
    pb::{self, reply::Body as Reply, request::Body as Request},
};
use cairn_security::{CapabilitySigner, Principal, Role};
use futures_util::future::{Either, select};
use tokio::sync::Notify;

use self::archive::durability::Durability;
use crate::{
    Consensus, NotLeader, Permission, Settings, State,
    block_master::{Usage, owners::PreferredNodes},
    chunk_master::ChunkMonitor,
    failure::{ApiResult, Code, failure, refuse},
    history::mix,
    level::stored_level,
    liveness::Liveness,
    state::Issued,
    stored::{self, COMMAND, Owner, command::Action},
};

/// How many dirty chunks each access to the state examines. The rest wait: see [`slicing`].
const EXAMINE_MAX: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The state may be behind the archive: see [`recovery`].
    Checking,
    Serving,
    /// The state is being replaced, and another [`Leader`] will serve it.
    Ended,
}

/// Answers requests and makes decisions for one term. Make a new one for each.
pub struct Leader<C> {
    consensus: C,
    settings: Settings,
    /// The state includes all earlier terms, and the cluster has its identifier.
    started: Cell<bool>,
    phase: Cell<Phase>,
    phase_changed: Notify,
    soft: RefCell<SoftState>,
    recovery: RefCell<recovery::MetadataRecovery>,
    /// In turn: there may be something to send to the archive's disks; a disk has reported; a disk
    /// waits for a snapshot.
    archive_work: Notify,
    archive_progress: Notify,
    snapshot_wanted: Notify,
    /// How many chunks large requests have visited since one of them paused. This lock is first
    /// come, first served, and needs no runtime.
    turns: tokio::sync::Mutex<usize>,
    /// Serializes forced removals, drains and maintenance, or two could rely on each other's node.
    removals: tokio::sync::Mutex<()>,
    recorded: tokio::sync::Mutex<events::RecordedConditions>,
}

/// What the leader keeps in memory only. The next leader learns it again from the nodes.
struct SoftState {
    liveness: Liveness,
    archive: archive::Archive,
    releases: upgrade::Releases,
    signer: Option<Rc<CapabilitySigner>>,
    monitor: ChunkMonitor,
    usage: Usage,
    io_stats: reports::ReportedStats,
    scrubs: scrub::Scrubs,
    disk_clones: disk_clones::DiskClones,
    chunk_sessions: BTreeMap<String, heartbeats::ChunkSession>,
    block_sessions: BTreeMap<String, heartbeats::BlockSession>,
    /// Added to a segment's revision. It changes when the owner has another chunk to seal or empty.
    revision_offsets: BTreeMap<SegmentId, u64>,
    /// Makes digests differ from other leaders'.
    salt: u64,
    disk_routes: routes::DiskRoutes,
    /// The cached share of free space, and when it was computed.
    free_permille: Option<(Duration, u32)>,
    /// New segments whose first owner is being committed.
    activating: Vec<(SegmentId, Owner)>,
    preferred_nodes: PreferredNodes,
    partition_moves: partitions::PartitionMoves,
    /// Nodes whose segments are being moved.
    evacuating: BTreeSet<String>,
    /// Too few masters answer, so another master may be the leader.
    lacks_quorum: bool,
    /// Problems that only heartbeats show, and when each was last seen.
    notices: BTreeMap<String, Duration>,
    /// By name and address: when a process first claimed the name of a node that counts as up.
    name_claims: BTreeMap<(String, String), Duration>,
}

/// The committed state and the soft state at one moment, consistent with each other.
struct View<'a> {
    state: &'a State,
    soft: &'a mut SoftState,
    settings: &'a Settings,
    now: Duration,
}

/// Undoes a change to soft state, even if the request that made it is dropped.
struct Undo<F: FnMut()>(F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

fn superseded() -> pb::Failure {
    let message = "the masters have been recovered since this process joined them, so what it knows \
                   is void; start it again";
    failure(Code::Superseded, message)
}

impl View<'_> {
    fn catch_up(&mut self, examine_max: usize) {
        let Self { state, soft, settings, now } = self;
        soft.liveness.observe(state, settings, *now);
        if soft.monitor.catch_up(state, &soft.liveness, *now) {
            (soft.disk_routes.is_current, soft.free_permille) = (false, None);
        }
        soft.monitor.examine_dirty(state, *now, examine_max);
        for chunk in soft.monitor.take_owner_requests() {
            for segment in
                state.chunks.referrers(chunk).iter().filter_map(|&id| state.blocks.segment(id))
            {
                let offset = soft.revision_offsets.entry(segment.id()).or_insert(soft.salt);
                *offset = mix(*offset, chunk.0);
                if let Some(session) = soft.block_sessions.get_mut(&segment.node) {
                    session.digest = None;
                }
            }
        }
    }

    fn revision(&self, segment: &stored::Segment) -> u64 {
        segment
            .revision
            .wrapping_add(self.soft.revision_offsets.get(&segment.id()).copied().unwrap_or(0))
    }

    fn routes<'c>(
        &self,
        chunks: impl IntoIterator<Item = &'c pb::ChunkInfo>,
    ) -> Vec<pb::DiskRoute> {
        let disks: BTreeSet<_> = chunks.into_iter().flat_map(|chunk| &chunk.disks).collect();
        disks
            .into_iter()
            .filter_map(|&id| self.soft.monitor.route(self.state, DiskId(id)))
            .collect()
    }
}

impl<C: Consensus> Leader<C> {
    pub fn new(consensus: C, mut settings: Settings) -> Self {
        settings.min_copies = settings.min_copies.clamp(2, 3);
        let soft = SoftState {
            liveness: Liveness::new(consensus.now()),
            archive: archive::Archive::new(consensus.random()),
            releases: upgrade::Releases::default(),
            signer: None,
            monitor: ChunkMonitor::new(settings.clone(), consensus.random()),
            usage: Usage::default(),
            io_stats: reports::ReportedStats::new(consensus.now()),
            scrubs: scrub::Scrubs::default(),
            disk_clones: disk_clones::DiskClones::default(),
            chunk_sessions: BTreeMap::new(),
            block_sessions: BTreeMap::new(),
            revision_offsets: BTreeMap::new(),
            salt: consensus.random(),
            disk_routes: routes::DiskRoutes::default(),
            free_permille: None,
            activating: Vec::new(),
            preferred_nodes: PreferredNodes::default(),
            partition_moves: partitions::PartitionMoves::default(),
            evacuating: BTreeSet::new(),
            lacks_quorum: false,
            notices: BTreeMap::new(),
            name_claims: BTreeMap::new(),
        };
        Self {
            consensus,
            settings,
            started: Cell::new(false),
            phase: Cell::new(Phase::Checking),
            phase_changed: Notify::new(),
            soft: RefCell::new(soft),
            recovery: RefCell::default(),
            archive_work: Notify::new(),
            archive_progress: Notify::new(),
            snapshot_wanted: Notify::new(),
            turns: 0.into(),
            removals: ().into(),
            recorded: <_>::default(),
        }
    }

    pub fn consensus(&self) -> &C {
        &self.consensus
    }

    /// Answers a request. Many may run at once, and any may be dropped. Lost leadership is a
    /// `NOT_LEADER` failure.
    pub async fn handle(&self, caller: &Principal, request: pb::Request) -> pb::Reply {
        let body = Some(self.dispatch(caller, request).await.unwrap_or_else(Reply::Failure));
        // A caller from another cluster must not mistake this cluster's level for its own.
        let is_foreign = matches!(&body, Some(Reply::Failure(it))
            if matches!(it.code(), Code::WrongCluster | Code::Superseded));
        let level = if is_foreign { 0 } else { self.consensus.read(State::level).into() };
        pb::Reply { level, blank: self.consensus.read(State::is_blank), body }
    }

    async fn dispatch(&self, caller: &Principal, request: pb::Request) -> ApiResult<Reply> {
        self.start().await?;
        let (ours, theirs) = (self.consensus.read(State::cluster), ClusterId(request.cluster));
        self.check_lineage(theirs, request.lineage)?;
        if theirs != ClusterId::NONE && theirs != ours {
            // The caller joined masters that had lost their state, and has no data of its own.
            if request.blank && !self.consensus.read(State::is_blank) {
                return Err(superseded());
            }
            let message = format!(
                "these masters keep cluster {ours}, but the caller belongs to cluster {theirs}; \
                 check the masters' addresses in its configuration"
            );
            return refuse(Code::WrongCluster, message);
        }
        let release = request.release.unwrap_or_else(pb::Release::first);
        if let Err(refusal) = self.consensus.read(|state| state.admit_release(&release)) {
            if caller.role == Role::Node {
                let problem = format!("A daemon with {caller} is refused: {}.", refusal.message);
                self.view(|view| view.notice(problem));
            }
            return Err(refusal);
        }
        let Some(mut body) = request.body else {
            return refuse(Code::Invalid, "the masters do not know this request; upgrade them");
        };
        if release.levels().max == Level::FIRST {
            upgrade::complete_v1_request(&mut body);
        }
        let (sender, arrived) = (upgrade::Releases::sender(&body), self.consensus.now());
        let acts_for_node = self.check_acting_node(caller, &body)?;
        self.consensus.read(|state| state.check_permission(caller, &body))?;
        if !self.await_check(&body).await? {
            return self.serve(caller, body).await;
        }
        self.check_lineage(theirs, request.lineage)?;
        let served = self.while_serving(self.serve_durably(caller, body)).await;
        let reply = served.ok_or_else(NotLeader::default)??;
        if let Some(sender) = sender {
            if acts_for_node {
                self.bind(caller, &sender.0, sender.1).await?;
            }
            self.soft.borrow_mut().releases.hear(sender, release, arrived);
        }
        Ok(reply)
    }

    /// Refuses a process whose state was made invalid by a metadata recovery or a restore.
    fn check_lineage(&self, cluster: ClusterId, lineage: u64) -> ApiResult<()> {
        if self.consensus.read(|state| state.supersedes(cluster, lineage)) {
            return Err(superseded());
        }
        // Masters that have yet to check their state may be the ones that are out of date.
        let differs = |state: &State| cluster == state.cluster() && lineage != state.lineage();
        if self.phase.get() == Phase::Serving && self.consensus.read(differs) {
            let message = "the masters have been restored from a backup since this process started, \
                           so what it knows is void; start it again";
            return refuse(Code::Obsolete, message);
        }
        Ok(())
    }

    /// Holds the reply back until the archive has the state that the reply reveals.
    async fn serve_durably(&self, caller: &Principal, body: Request) -> ApiResult<Reply> {
        let durability = Durability::of(&body);
        if durability == Durability::Full && Permission::of(&body) == Permission::Admin {
            self.check_archivable()?;
        }
        let reply = self.serve(caller, body).await;
        if !reply.as_ref().is_err_and(|failure| failure.code() == Code::NotLeader) {
            self.await_archive(durability.for_reply(&reply)).await?;
        }
        reply
    }

    fn enter(&self, phase: Phase) {
        self.phase.set(phase);
        self.phase_changed.notify_waiters();
        self.archive_work.notify_waiters();
    }

    /// Runs `work`, or cancels it and returns `None` if the masters stop serving first.
    async fn while_serving<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let halted = async {
            while self.phase.get() == Phase::Serving {
                self.phase_changed.notified().await;
            }
        };
        match select(pin!(halted), pin!(work)).await {
            Either::Left(_) => None,
            Either::Right((result, _)) => Some(result),
        }
    }

    async fn execute(&self, caller: &Principal, body: Request) -> ApiResult<Reply> {
        let done = |()| Reply::Done(pb::Done {});
        match body {
            Request::Hello(_) => {
                Ok(Reply::HelloReply(self.consensus.read(|state| pb::HelloReply {
                    cluster: state.cluster().0,
                    lineage: state.lineage(),
                    unix_ms: self.unix_ms() + 1,
                    blank: state.is_blank(),
                    superseded: state.superseded_clusters(),
                })))
            }
            Request::GetTrust(r) => Ok(Reply::Trust(self.consensus.read(|state| state.trust(r)))),
            Request::Revoke(r) => self.revoke(caller, r).await.map(done),
            Request::RotateKey(r) => self.rotate_key(r).await.map(done),
            Request::Authorize(r) => self.authorize(caller, r).await.map(Reply::Authorization),
            Request::ChunkHeartbeat(r) => self.chunk_heartbeat(r).await.map(Reply::ChunkDirectives),
            Request::BlockHeartbeat(r) => self.block_heartbeat(r).await.map(Reply::BlockDirectives),
            Request::ClientHeartbeat(r) => {
                self.client_heartbeat(caller, r).await.map(Reply::ClientDirectives)
            }
            Request::Report(r) => self.report(caller, r).await.map(Reply::LinkRules),
            Request::SetLinks(r) => self.set_links(r).await.map(Reply::LinkRules),
            Request::AddToBlacklist(r) => self.add_to_blacklist(r).await.map(Reply::Blacklist),
            Request::RemoveFromBlacklist(r) => {
                self.remove_from_blacklist(r).await.map(Reply::Blacklist)
            }
            Request::GetBlacklist(_) => self.get_blacklist().await.map(Reply::Blacklist),
            Request::GetEvents(_) => self.events().await.map(Reply::Events),
            Request::GetSla(_) => self.sla().await.map(Reply::Sla),
            Request::OpenSegment(r) => self.open_segment(r).await.map(Reply::SegmentInfo),
            Request::GetSegment(r) => self.get_segment(r).await.map(Reply::SegmentInfo),
            Request::UpdateSegment(r) => self.update_segment(r).await.map(Reply::SegmentUpdated),
            Request::PlaceCopy(r) => self.place_copy(r).await.map(Reply::DiskRoute),
            Request::Locate(r) => self.locate(r).await.map(Reply::SegmentRoute),
            Request::CreateVolume(r) => self.create_volume(r).await.map(Reply::VolumeInfo),
            Request::DeleteVolume(r) => self.delete_volume(r).await.map(done),
            Request::SetVolume(r) => self.set_volume(r).await.map(Reply::VolumeInfo),
            Request::HandOver(r) => self.hand_over(caller, r).await.map(Reply::VolumeInfo),
            Request::ResizeVolume(r) => self.resize_volume(r).await.map(Reply::VolumeInfo),
            Request::GetVolume(r) => self.get_volume(r).await.map(Reply::VolumeInfo),
            Request::ListVolumes(_) => self.list_volumes().await.map(Reply::VolumeList),
            Request::Attach(r) => self.attach(caller, r).await.map(Reply::VolumeInfo),
            Request::Detach(r) => self.detach(caller, r).await.map(Reply::VolumeInfo),
            Request::UpdateUsers(r) => self.update_users(caller, r).await.map(done),
            Request::AcceptLoss(r) => self.accept_loss(r).await.map(Reply::VolumeInfo),
            Request::BeginSnapshot(r) => self.begin_snapshot(r).await.map(Reply::PendingSnapshot),
            Request::FinishSnapshot(r) => self.finish_snapshot(r).await.map(done),
            Request::DeleteSnapshot(r) => self.delete_snapshot(r).await.map(done),
            Request::Rollback(r) => self.rollback(r).await.map(Reply::VolumeInfo),
            Request::CloneVolume(r) => self.clone_volume(r).await.map(Reply::VolumeInfo),
            Request::GetStatus(_) => self.status().await.map(Reply::Status),
            Request::SetNodeMode(r) => self.set_node_mode(r).await.map(done),
            Request::RemoveNode(r) => self.remove_node(r).await.map(done),
            Request::SetDiskMode(r) => self.set_disk_mode(r).await.map(done),
            Request::RemoveDisk(r) => self.remove_disk(r).await.map(done),
            Request::AcceptStaleDisk(r) => self.accept_stale_disk(r).await.map(done),
            Request::CheckRemoval(r) => self.check_removal(r).await.map(Reply::RemovalImpact),
            Request::CheckStop(r) => self.check_stop(r).await.map(Reply::StopSafety),
            Request::Scrub(r) => self.scrub(r).await.map(Reply::ScrubProgress),
            Request::GetTotals(_) => self.totals().await.map(Reply::Sla),
            Request::GetRestoration(_) => self.restore_status().await.map(Reply::RestoreStatus),
            Request::AcceptRestored(r) => self.accept_restored(r).await.map(done),
            Request::FinishRestoration(_) => self.finish_restore().await.map(done),
            Request::SyncArchive(r) => self.sync_archive(r).await.map(Reply::ArchiveDirectives),
            Request::GetRecovery(_) => Ok(Reply::MetadataRecovery(self.recovery_report())),
            Request::Recover(r) => self.recover(&r).map(Reply::MetadataRecovery),
            Request::GetUpgrade(_) => self.get_upgrade().await.map(Reply::Upgrade),
            Request::FinishUpgrade(_) => self.finish_upgrade().await.map(Reply::Upgrade),
            Request::GetBackup(_) => {
                refuse(Code::Invalid, "these masters keep no store to back up")
            }
            Request::AddMaster(_) | Request::RemoveMaster(_) => {
                refuse(Code::Invalid, "this group of masters cannot change its members")
            }
        }
    }

    async fn start(&self) -> ApiResult<()> {
        if self.started.get() {
            return Ok(());
        }
        self.confirm().await?;
        if self.consensus.read(State::cluster) == ClusterId::NONE {
            let cluster = self.consensus.random().max(1);
            let own = self.consensus.members().into_iter().find(|member| member.leads);
            let newest = own.and_then(|own| own.release).map_or(Level::FIRST, |it| it.levels().max);
            let command = stored::Bootstrap { cluster, level: stored_level(newest) };
            self.propose(0, Action::Bootstrap(command)).await?;
        }
        if !self.started.replace(true) {
            self.soft.borrow_mut().liveness.restart_clocks(self.consensus.now());
            self.soft.borrow_mut().archive.new_disk_at = self.consensus.now();
            self.skip_needless_check();
        }
        Ok(())
    }

    fn view<T>(&self, look: impl FnOnce(&mut View) -> T) -> T {
        let now = self.consensus.now();
        self.consensus.read(|state| {
            let soft = &mut *self.soft.borrow_mut();
            let mut view = View { state, soft, settings: &self.settings, now };
            view.catch_up(EXAMINE_MAX);
            look(&mut view)
        })
    }

    /// Awaits a call that needs a quorum. Nodes leave a leader without a quorum to look for
    /// another, so their silence during a failed or slow call does not count.
    async fn with_quorum<T>(
        &self,
        wait: impl Future<Output = Result<T, NotLeader>>,
    ) -> ApiResult<T> {
        let began = self.consensus.now();
        let result = wait.await;
        let now = self.consensus.now();
        if result.is_err() || now.saturating_sub(began) > self.settings.blockserver_dead_after / 2 {
            self.soft.borrow_mut().liveness.restart_clocks(now);
        }
        Ok(result?)
    }

    async fn confirm(&self) -> ApiResult<()> {
        self.with_quorum(self.consensus.confirm_leadership()).await
    }

    async fn commit(&self, action: Action) -> ApiResult<Issued> {
        self.commit_once(0, action).await
    }

    async fn commit_once(&self, token: u64, action: Action) -> ApiResult<Issued> {
        if self.phase.get() != Phase::Serving {
            return Err(NotLeader::default().into());
        }
        self.propose(token, action).await
    }

    async fn propose(&self, token: u64, action: Action) -> ApiResult<Issued> {
        tracing::trace!(?action, "proposing");
        let level = action.new_level().unwrap_or_else(|| self.consensus.read(State::level));
        let command = COMMAND.encode(level, [stored::Command { token, action: Some(action) }]);
        let outcome = self.with_quorum(self.consensus.propose(command)).await?;
        self.archive_work.notify_waiters();
        outcome.0
    }

    fn unix_s(&self) -> u64 {
        self.consensus.unix_time().as_secs()
    }
}
