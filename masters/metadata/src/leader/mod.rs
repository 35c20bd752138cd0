//! One term of leadership: builds the types that keep its soft state, dispatches requests to them,
//! and runs their background work.
//!
//! [`Committer`] is the lowest layer, and [`ClusterTracker`] the next. Every other owner is given
//! the owners that it needs when it is built, so [`Leader::new`] lists them from the bottom up.

mod admin;
mod allocator;
mod archive;
mod archive_sync;
mod assigner;
mod attachments;
mod blacklist;
mod capabilities;
mod events;
mod failure_detector;
mod forecast;
mod heartbeats;
mod recovery;
mod registry;
mod repair;
mod reports;
mod restore;
mod scrub;
mod status;
mod upgrade;
mod volumes;

use std::{cell::Cell, rc::Rc, time::Duration};

use cairn_protocol::{
    ClusterId, Level,
    pb::{self, reply::Body as Reply, request::Body as Request},
};
use cairn_security::{Principal, Role};
use futures_util::future::join5;

use self::{
    admin::NodeAdmin,
    allocator::ChunkAllocator,
    archive::{Archive, durability::Durability},
    archive_sync::sync_archive,
    assigner::SegmentAssigner,
    attachments::Attachments,
    blacklist::Blacklist,
    capabilities::Capabilities,
    events::EventRecorder,
    failure_detector::FailureDetector,
    heartbeats::Heartbeats,
    recovery::MetadataRecovery,
    registry::NodeRegistry,
    repair::move_replicas,
    reports::Reports,
    scrub::Scrubs,
    status::StatusReporter,
    upgrade::{Upgrades, complete_v1_request, heartbeat_sender},
    volumes::{Volumes, upkeep::volume_loop},
};
use crate::{
    ClusterTracker, Committer, Consensus, NotLeader, Permission, Settings, State, View,
    committer::Phase,
    failure::{ApiResult, Code, failure, log_failure, refuse},
};

fn superseded() -> pb::Failure {
    let message = "the masters have been recovered since this process joined them, so what it knows \
                   is void; start it again";
    failure(Code::Superseded, message)
}

/// Answers requests and makes decisions for one term. Make a new one for each.
pub struct Leader<C> {
    /// The state includes all earlier terms, and the cluster has its identifier.
    started: Cell<bool>,
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    detector: Rc<FailureDetector<C>>,
    registry: Rc<NodeRegistry<C>>,
    archive: Rc<Archive<C>>,
    recovery: Rc<MetadataRecovery<C>>,
    scrubs: Rc<Scrubs<C>>,
    upgrades: Rc<Upgrades<C>>,
    blacklist: Rc<Blacklist<C>>,
    reports: Rc<Reports<C>>,
    assigner: Rc<SegmentAssigner<C>>,
    status: Rc<StatusReporter<C>>,
    events: Rc<EventRecorder<C>>,
    heartbeats: Heartbeats<C>,
    allocator: ChunkAllocator<C>,
    volumes: Volumes<C>,
    attachments: Attachments<C>,
    capabilities: Capabilities<C>,
    admin: NodeAdmin<C>,
}

impl<C: Consensus> Leader<C> {
    pub fn new(consensus: C, settings: Settings) -> Self {
        let term = consensus.random().max(1);
        let committer = Rc::new(Committer::new(consensus, settings));
        let cluster = Rc::new(ClusterTracker::new(committer.clone()));
        let detector = Rc::new(FailureDetector::new(cluster.clone()));
        let registry = Rc::new(NodeRegistry::new(cluster.clone()));
        let archive = Rc::new(Archive::new(cluster.clone(), term));
        let recovery = Rc::new(MetadataRecovery::new(cluster.clone()));
        let scrubs = Rc::new(Scrubs::new(cluster.clone()));
        let upgrades = Rc::new(Upgrades::new(cluster.clone()));
        let blacklist = Rc::new(Blacklist::new(cluster.clone()));
        let reports = Rc::new(Reports::new(cluster.clone(), blacklist.clone()));
        let assigner = Rc::new(SegmentAssigner::new(cluster.clone(), detector.clone()));
        let status = Rc::new(StatusReporter {
            cluster: cluster.clone(),
            registry: registry.clone(),
            archive: archive.clone(),
            recovery: recovery.clone(),
            blacklist: blacklist.clone(),
            upgrades: upgrades.clone(),
        });
        let events = Rc::new(EventRecorder::new(cluster.clone(), status.clone()));
        Self {
            heartbeats: Heartbeats::new(
                cluster.clone(),
                detector.clone(),
                registry.clone(),
                archive.clone(),
                recovery.clone(),
                scrubs.clone(),
                reports.clone(),
            ),
            allocator: ChunkAllocator::new(cluster.clone(), detector.clone()),
            volumes: Volumes::new(cluster.clone(), assigner.clone()),
            attachments: Attachments::new(cluster.clone(), assigner.clone()),
            capabilities: Capabilities::new(committer.clone()),
            admin: NodeAdmin::new(cluster.clone(), events.clone()),
            started: Cell::new(false),
            committer,
            cluster,
            detector,
            registry,
            archive,
            recovery,
            scrubs,
            upgrades,
            blacklist,
            reports,
            assigner,
            status,
            events,
        }
    }

    pub fn consensus(&self) -> &C {
        self.committer.consensus()
    }

    async fn start(&self) -> ApiResult<()> {
        if !self.started.get() {
            self.committer.bootstrap().await?;
        }
        if !self.started.replace(true) {
            self.committer.restart_clocks();
            self.recovery.start();
        }
        Ok(())
    }

    /// Answers a request. Many may run at once, and any may be dropped. Lost leadership is a
    /// `NOT_LEADER` failure.
    pub async fn handle(&self, caller: &Principal, request: pb::Request) -> pb::Reply {
        let body = Some(self.dispatch(caller, request).await.unwrap_or_else(Reply::Failure));
        // A caller from another cluster must not mistake this cluster's level for its own.
        let is_foreign = matches!(&body, Some(Reply::Failure(it))
            if matches!(it.code(), Code::WrongCluster | Code::Superseded));
        let level = if is_foreign { 0 } else { self.committer.read(State::level).into() };
        pb::Reply { level, blank: self.committer.read(State::is_blank), body }
    }

    async fn dispatch(&self, caller: &Principal, request: pb::Request) -> ApiResult<Reply> {
        self.start().await?;
        let (ours, theirs) = (self.committer.read(State::cluster), ClusterId(request.cluster));
        self.check_lineage(theirs, request.lineage)?;
        if theirs != ClusterId::NONE && theirs != ours {
            // The caller joined masters that had lost their state, and has no data of its own.
            if request.blank && !self.committer.read(State::is_blank) {
                return Err(superseded());
            }
            let message = format!(
                "these masters keep cluster {ours}, but the caller belongs to cluster {theirs}; \
                 check the masters' addresses in its configuration"
            );
            return refuse(Code::WrongCluster, message);
        }
        let release = request.release.unwrap_or_else(pb::Release::first);
        if let Err(refusal) = self.committer.read(|state| state.admit_release(&release)) {
            if caller.role == Role::Node {
                let problem = format!("A daemon with {caller} is refused: {}.", refusal.message);
                self.cluster.update(|view| view.notice(problem));
            }
            return Err(refusal);
        }
        let Some(mut body) = request.body else {
            return refuse(Code::Invalid, "the masters do not know this request; upgrade them");
        };
        if release.levels().max == Level::FIRST {
            complete_v1_request(&mut body);
        }
        let (sender, arrived) = (heartbeat_sender(&body), self.committer.now());
        let acts_for_node = self.registry.check_acting_node(caller, &body)?;
        self.committer.read(|state| state.check_permission(caller, &body))?;
        if !self.recovery.await_check(&body).await? {
            return self.serve(caller, body).await;
        }
        self.check_lineage(theirs, request.lineage)?;
        let served = self.committer.while_serving(self.serve_durably(caller, body)).await;
        let reply = served.ok_or_else(NotLeader::default)??;
        if let Some(sender) = sender {
            if acts_for_node {
                self.registry.bind(caller, &sender.0, sender.1).await?;
            }
            self.upgrades.hear(sender, release, arrived);
        }
        Ok(reply)
    }

    /// Refuses a process whose state was made invalid by a metadata recovery or a restore.
    fn check_lineage(&self, cluster: ClusterId, lineage: u64) -> ApiResult<()> {
        if self.committer.read(|state| state.cluster.supersedes(cluster, lineage)) {
            return Err(superseded());
        }
        // Masters that have yet to check their state may be the ones that are out of date.
        let differs = |state: &State| cluster == state.cluster() && lineage != state.lineage();
        if self.committer.phase() == Phase::Serving && self.committer.read(differs) {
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
            self.archive.check_archivable()?;
        }
        let reply = self.serve(caller, body).await;
        if !reply.as_ref().is_err_and(|failure| failure.code() == Code::NotLeader) {
            self.archive.wait_for(durability.for_reply(&reply)).await?;
        }
        reply
    }

    async fn serve(&self, caller: &Principal, body: Request) -> ApiResult<Reply> {
        self.capabilities.serve(caller, body, async |body| self.execute(caller, body).await).await
    }

    async fn execute(&self, caller: &Principal, body: Request) -> ApiResult<Reply> {
        use Request as R;
        let Self { cluster, heartbeats, allocator, volumes, attachments, .. } = self;
        let Self { capabilities, reports, blacklist, admin, recovery, upgrades, .. } = self;
        let done = |()| Reply::Done(pb::Done {});
        match body {
            R::Hello(_) => Ok(Reply::HelloReply(self.committer.read(|state| pb::HelloReply {
                cluster: state.cluster().0,
                lineage: state.lineage(),
                unix_ms: self.committer.unix_ms() + 1,
                blank: state.is_blank(),
                superseded: state.cluster.superseded_clusters(),
            }))),
            R::GetTrust(r) => Ok(Reply::Trust(self.committer.read(|state| state.trust(r)))),
            R::Revoke(r) => capabilities.revoke(caller, r).await.map(done),
            R::RotateKey(r) => capabilities.rotate_key(r).await.map(done),
            R::Authorize(r) => capabilities.authorize(caller, r).await.map(Reply::Authorization),
            R::ChunkHeartbeat(r) => heartbeats.chunkserver(r).await.map(Reply::ChunkDirectives),
            R::BlockHeartbeat(r) => heartbeats.blockserver(r).await.map(Reply::BlockDirectives),
            R::ClientHeartbeat(r) => {
                heartbeats.client(caller, r).await.map(Reply::ClientDirectives)
            }
            R::Report(r) => reports.report(caller, r).await.map(Reply::LinkRules),
            R::SetLinks(r) => reports.set_links(r).await.map(Reply::LinkRules),
            R::AddToBlacklist(r) => blacklist.add(r).await.map(Reply::Blacklist),
            R::RemoveFromBlacklist(r) => blacklist.remove(r).await.map(Reply::Blacklist),
            R::GetBlacklist(_) => blacklist.list().await.map(Reply::Blacklist),
            R::GetEvents(_) => self.events.list().await.map(Reply::Events),
            R::GetSla(_) => reports.sla().await.map(Reply::Sla),
            R::OpenSegment(r) => allocator.open_segment(r).await.map(Reply::SegmentInfo),
            R::GetSegment(r) => allocator.get_segment(r).await.map(Reply::SegmentInfo),
            R::UpdateSegment(r) => allocator.update_segment(r).await.map(Reply::SegmentUpdated),
            R::PlaceCopy(r) => allocator.place_copy(r).await.map(Reply::DiskRoute),
            R::Locate(r) => self.assigner.locate(r).await.map(Reply::SegmentRoute),
            R::CreateVolume(r) => volumes.create(r).await.map(Reply::VolumeInfo),
            R::DeleteVolume(r) => volumes.delete(r).await.map(done),
            R::SetVolume(r) => volumes.set(r).await.map(Reply::VolumeInfo),
            R::HandOver(r) => attachments.hand_over(caller, r).await.map(Reply::VolumeInfo),
            R::ResizeVolume(r) => volumes.resize(r).await.map(Reply::VolumeInfo),
            R::GetVolume(r) => volumes.get(r).await.map(Reply::VolumeInfo),
            R::ListVolumes(_) => volumes.list().await.map(Reply::VolumeList),
            R::Attach(r) => attachments.attach(caller, r).await.map(Reply::VolumeInfo),
            R::Detach(r) => attachments.detach(caller, r).await.map(Reply::VolumeInfo),
            R::UpdateUsers(r) => attachments.update_users(caller, r).await.map(done),
            R::AcceptLoss(r) => volumes.accept_loss(r).await.map(Reply::VolumeInfo),
            R::BeginSnapshot(r) => volumes.begin_snapshot(r).await.map(Reply::PendingSnapshot),
            R::FinishSnapshot(r) => volumes.finish_snapshot(r).await.map(done),
            R::DeleteSnapshot(r) => volumes.delete_snapshot(r).await.map(done),
            R::Rollback(r) => volumes.rollback(r).await.map(Reply::VolumeInfo),
            R::CloneVolume(r) => volumes.clone_volume(r).await.map(Reply::VolumeInfo),
            R::GetStatus(_) => self.status.get().await.map(Reply::Status),
            R::SetNodeMode(r) => admin.set_node_mode(r).await.map(done),
            R::RemoveNode(r) => admin.remove_node(r).await.map(done),
            R::SetDiskMode(r) => admin.set_disk_mode(r).await.map(done),
            R::RemoveDisk(r) => admin.remove_disk(r).await.map(done),
            R::AcceptStaleDisk(r) => self.registry.accept_stale_disk(r).await.map(done),
            R::CheckRemoval(r) => admin.check_removal(r).await.map(Reply::RemovalImpact),
            R::CheckStop(r) => admin.check_stop(r).await.map(Reply::StopSafety),
            R::Scrub(r) => self.scrubs.scrub(r).await.map(Reply::ScrubProgress),
            R::GetTotals(_) => reports.totals().await.map(Reply::Sla),
            R::GetRestoration(_) => restore::status(cluster).await.map(Reply::RestoreStatus),
            R::AcceptRestored(r) => restore::accept(cluster, r).await.map(done),
            R::FinishRestoration(_) => restore::finish(cluster).await.map(done),
            R::SyncArchive(r) => {
                let directives = sync_archive(&self.committer, &self.archive, recovery, r).await;
                directives.map(Reply::ArchiveDirectives)
            }
            R::GetRecovery(_) => Ok(Reply::MetadataRecovery(recovery.report())),
            R::Recover(r) => recovery.recover(&r).map(Reply::MetadataRecovery),
            R::GetUpgrade(_) => upgrades.poll().await.map(|(it, _)| Reply::Upgrade(it)),
            R::FinishUpgrade(_) => upgrades.finish().await.map(Reply::Upgrade),
            R::GetBackup(_) => refuse(Code::Invalid, "these masters keep no store to back up"),
            R::AddMaster(_) | R::RemoveMaster(_) => {
                refuse(Code::Invalid, "this group of masters cannot change its members")
            }
        }
    }

    /// Runs the background loops. Drop the future when the term ends. It returns only around a
    /// metadata recovery, and a new [`Leader`] must then replace this one.
    pub async fn run(&self) {
        while self.start().await.is_err() {
            self.committer.sleep(self.committer.settings.tick).await;
        }
        let mut checked = self.recovery.check_archive().await;
        if checked.is_ok() && self.committer.phase() != Phase::Ended {
            self.committer.enter(Phase::Serving);
            self.committer.while_serving(self.run_loops()).await;
            checked = self.recovery.check_archive().await;
        }
        if let Err(failure) = checked {
            tracing::warn!(cause = failure.message, "the check against the disks begins again");
        }
        self.committer.enter(Phase::Ended);
    }

    /// The loops are separate, so that a slow commit neither looks like a stall nor delays a
    /// fail-over. An idle round's cost grows with the nodes, not with the chunks.
    async fn run_loops(&self) {
        self.committer.restart_clocks();
        self.assigner.start();
        let archive = async || {
            self.recovery.reader.forget_silent();
            log_failure(self.archive.maintain().await, "could not move the archive");
        };
        join5(
            self.every_tick(async || self.detector.check_timeouts()),
            self.every_tick(async || self.cluster.clear_backlog().await),
            self.segment_loop(),
            self.chunk_loop(),
            join5(
                volume_loop(&self.cluster),
                self.capabilities.key_loop(),
                self.events.event_loop(),
                self.every_tick(archive),
                self.archive.snapshot_loop(),
            ),
        )
        .await;
    }

    async fn every_tick(&self, round: impl AsyncFn()) {
        loop {
            round().await;
            self.committer.next_tick().await;
        }
    }

    /// Whether the next round of balancing is due. If so, it counts as begun.
    fn begin_balancing(&self, last: &mut Duration) -> bool {
        let now = self.committer.now();
        let is_due = now >= *last + self.committer.settings.balance_interval;
        if is_due {
            *last = now;
        }
        is_due
    }

    async fn segment_loop(&self) {
        let mut balanced_at = self.committer.now();
        loop {
            self.committer.next_tick().await;
            let round = async {
                let begin_balancing = |view: &mut View| {
                    self.begin_balancing(&mut balanced_at).then(|| self.forget_old(view)).is_some()
                };
                self.assigner.move_segments(begin_balancing).await?;
                self.detector.commit_node_changes().await?;
                self.reports.expire();
                self.blacklist.update().await
            };
            log_failure(round.await, "could not update the segments");
        }
    }

    /// Drops the soft state that has expired, or whose subject has been removed.
    fn forget_old(&self, view: &mut View) {
        view.forget_removed();
        self.heartbeats.forget_removed(view.state);
        self.scrubs.forget_removed(view.state);
        self.reports.forget_removed(view.state);
        self.upgrades.forget_silent(view.now);
        self.registry.forget_old_claims(view.now);
    }

    async fn chunk_loop(&self) {
        let mut balanced_at = self.committer.now();
        loop {
            self.committer.next_tick().await;
            move_replicas(&self.cluster, self.begin_balancing(&mut balanced_at)).await;
            let committed = self.registry.commit_revisions().await;
            log_failure(committed, "could not record the disks' revisions");
            log_failure(self.scrubs.finish().await, "could not record the scrub");
        }
    }
}
