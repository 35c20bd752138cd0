//! Nodes' heartbeats, and the directives in the replies. An idle heartbeat commits nothing.

mod departure;
mod disks;
mod routes;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use cairn_protocol::{DiskId, Level, VolumeId, control::EARLY_HEARTBEAT_INTERVAL, pb};
use cairn_security::Principal;

use self::{
    departure::{blockserver_may_stop, chunkserver_may_stop},
    disks::{ChunkSessions, disk_records, hear_unmounted, reports_max, skip_removed_disks},
    routes::DiskRoutes,
};
use super::{
    archive::Archive,
    attachments::holder_name,
    failure_detector::FailureDetector,
    recovery::MetadataRecovery,
    registry::{NodeRegistry, identify},
    reports::Reports,
    scrub::Scrubs,
};
use crate::{
    ClusterTracker, Committer, Consensus, State, View,
    block_master::restore::check_incarnations,
    chunk_master::domains::Machine,
    failure::ApiResult,
    state::{history::generation_of, membership::disk_changes},
    stored::{Role, Volume},
    tracker::{EXAMINE_MAX, SLICE_CHUNKS},
};

/// Passes each part of a heartbeat to its owner, and collects the directives for the reply.
pub struct Heartbeats<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    detector: Rc<FailureDetector<C>>,
    registry: Rc<NodeRegistry<C>>,
    archive: Rc<Archive<C>>,
    recovery: Rc<MetadataRecovery<C>>,
    scrubs: Rc<Scrubs<C>>,
    reports: Rc<Reports<C>>,
    sessions: RefCell<ChunkSessions>,
    routes: RefCell<DiskRoutes>,
    /// The cached share of free space, with the monitor's stamp and the time when it was computed.
    free_permille: Cell<Option<(u32, u64, Duration)>>,
}

impl<C: Consensus> Heartbeats<C> {
    pub fn new(
        cluster: Rc<ClusterTracker<C>>,
        detector: Rc<FailureDetector<C>>,
        registry: Rc<NodeRegistry<C>>,
        archive: Rc<Archive<C>>,
        recovery: Rc<MetadataRecovery<C>>,
        scrubs: Rc<Scrubs<C>>,
        reports: Rc<Reports<C>>,
    ) -> Self {
        Self {
            committer: cluster.committer.clone(),
            cluster,
            detector,
            registry,
            archive,
            recovery,
            scrubs,
            reports,
            sessions: RefCell::default(),
            routes: RefCell::default(),
            free_permille: Cell::default(),
        }
    }

    pub fn forget_removed(&self, state: &State) {
        self.sessions.borrow_mut().forget_removed(state);
    }

    pub async fn chunkserver(
        &self,
        mut heartbeat: pb::ChunkHeartbeat,
    ) -> ApiResult<pb::ChunkDirectives> {
        let machine =
            |it: &pb::NodeIdentity| Machine { id: it.machine, default_domain: it.default_domain };
        let machine = heartbeat.node.as_ref().map(machine).unwrap_or_default();
        let (name, mut process) = identify(heartbeat.node.take(), Role::Chunkserver)?;
        if self.committer.read(State::level) > Level::FIRST {
            (process.machine, process.default_domain) = (machine.id, machine.default_domain);
        }
        let mut disks = disk_records(&name, &heartbeat.disks)?;
        let ahead = self.cluster.view(|view| view.state.cluster.position_ahead(&heartbeat));
        if let Some(known) = ahead {
            self.committer.read(|state| state.cluster.check_generation(generation_of(known)))?;
            self.recovery.check_not_behind(known, 0, None).await?;
        }
        let (instance, serial) = (process.instance, heartbeat.serial);
        let last_serial = || self.sessions.borrow().last_serial(&name, instance);
        let ignored = pb::ChunkDirectives { send_inventory: true, ..<_>::default() };
        if self.cluster.update(|view| hear_unmounted(view, &name, instance, &heartbeat)) {
            self.detector.confirm_if_no_quorum().await?;
            return Ok(pb::ChunkDirectives { may_stop: true, ..ignored });
        }
        let marked = heartbeat.disks.iter().filter(|disk| disk.incarnation != 0);
        let incarnations: BTreeMap<_, _> = marked.map(|disk| (disk.id, disk.incarnation)).collect();
        let admission = self.cluster.update(|view| -> ApiResult<_> {
            let State { cluster, chunks, .. } = view.state;
            let checked = check_incarnations(cluster, chunks, &name, &incarnations);
            checked.inspect_err(|refusal| view.notice(refusal.message.clone()))?;
            let admission =
                self.registry.disk_clones().admit_disks(view, &name, &process, &heartbeat);
            // A disk clone that is serving must be told to stop, even if its node's name is taken.
            let mut serving =
                heartbeat.disks.iter().filter(|it| !it.awaits_admission && it.revision > 0);
            if !serving.any(|disk| admission.left_out.contains(&disk.id)) {
                self.registry.check_name_claim(view, &name, &process)?;
            }
            Ok(admission)
        })?;
        if admission.is_deferred {
            self.committer.confirm().await?;
            let awaiting =
                heartbeat.disks.iter().filter(|disk| disk.awaits_admission).map(|disk| disk.id);
            return Ok(pb::ChunkDirectives {
                reports_max: self.cluster.view(reports_max),
                revisions: admission.revisions,
                unused_disks: awaiting.chain(admission.left_out).collect(),
                ..ignored
            });
        }
        if admission.must_commit {
            self.registry.commit_revisions().await?;
        }
        disks.retain(|disk| !admission.left_out.contains(&disk.id));
        let current = self.cluster.update(|view| -> ApiResult<bool> {
            let known = self.registry.admit(view, &name, &process)?;
            skip_removed_disks(view, &name, &mut disks)?;
            let State { cluster, chunks, .. } = view.state;
            let unchanged = known && disk_changes(cluster, chunks, &name, &disks).is_empty();
            Ok(unchanged || last_serial() >= Some(serial))
        })?;
        let ids: Vec<_> = disks.iter().filter(|d| d.is_present()).map(|d| DiskId(d.id)).collect();
        let reported = heartbeat.disks.iter().map(|disk| disk.id);
        let unused_disks: Vec<_> =
            reported.filter(|&id| disks.iter().all(|disk| disk.id != id)).collect();
        if !current {
            self.registry.register(&name, &process, disks, incarnations).await?;
        }
        let keeps = !heartbeat.begins_inventory
            && self.sessions.borrow().is_in_sync(&name, instance, &heartbeat);
        let count = |view: &View| view.monitor.replicas.count_reported(&ids);
        let discarded = self.cluster.view(|view| if keeps { 0 } else { count(view) });
        if discarded >= SLICE_CHUNKS {
            self.cluster.take_turn(discarded).await;
        }
        // A ChunkServer does not repeat an answered report, so only the real leader may answer it.
        let has_reports = heartbeat.begins_inventory
            || !heartbeat.replicas.is_empty()
            || heartbeat.disks.iter().any(|disk| disk.awaits_admission);
        let (fresh, send_inventory, has_drops) = self.cluster.update(|view| {
            let fresh = last_serial() < Some(serial);
            if fresh {
                view.monitor.disks.note_machine(&name, machine);
                self.scrubs.apply_report(&name, instance, heartbeat.scrub.unwrap_or_default());
                self.sessions.borrow_mut().apply(view, &name, instance, &ids, &mut heartbeat);
            }
            view.catch_up(EXAMINE_MAX);
            (fresh, view.monitor.replicas.lacks_inventory(&ids), view.monitor.work.has_drops(&ids))
        });
        let confirmed = has_reports || has_drops;
        if confirmed {
            self.committer.confirm().await?
        } else {
            self.detector.confirm_if_no_quorum().await?
        }
        Ok(self.cluster.update(|view| {
            let is_latest = fresh && last_serial() == Some(serial);
            let mut tasks = match is_latest && !view.state.cluster.lacks_incarnation() {
                true => view.monitor.tasks(view.state, &ids, confirmed),
                false => Vec::new(),
            };
            self.archive.withhold_drops(view, &name, &mut tasks);
            let mut revisions = admission.revisions;
            if is_latest {
                let mut clones = self.registry.disk_clones();
                revisions.extend(clones.due_revisions(view, &heartbeat.disks, &ids));
            }
            let is_removed =
                |id: &u64| view.state.disk(DiskId(*id)).is_some_and(|it| it.is_removed());
            let archive_disks =
                view.state.cluster.all_archive_disks().filter(|&id| ids.contains(&DiskId(id)));
            pb::ChunkDirectives {
                revisions,
                removed_disks: unused_disks.iter().copied().filter(is_removed).collect(),
                unused_disks,
                send_inventory,
                reports_max: reports_max(view),
                tasks,
                scrub_generation: view.state.cluster.scrub_under_way().unwrap_or(0),
                may_stop: chunkserver_may_stop(view, &name),
                archive_disks: archive_disks.collect(),
            }
        }))
    }

    fn free_permille(&self, view: &View) -> u32 {
        let stamp = view.monitor.disks.stamp;
        let max_age = EARLY_HEARTBEAT_INTERVAL / 2;
        let is_valid = |&(_, of, at): &_| of == stamp && view.now < at + max_age;
        let compute = || (view.space().capacity().free_permille(), stamp, view.now);
        let known = self.free_permille.get().filter(is_valid).unwrap_or_else(compute);
        self.free_permille.set(Some(known));
        known.0
    }

    pub async fn blockserver(
        &self,
        heartbeat: pb::BlockHeartbeat,
    ) -> ApiResult<pb::BlockDirectives> {
        let name = self.registry.join(heartbeat.node, Role::Blockserver).await?;
        self.detector.confirm_if_no_quorum().await?;
        Ok(self.cluster.update(|view| {
            view.usage.apply_reports(view.state, &name, heartbeat.usage);
            let echoed = heartbeat.assignments_digest;
            let mut directives = pb::BlockDirectives {
                assignments_digest: view.assignments.exchange_digests(view.state, &name, echoed),
                send_usage: !view.assignments.is_echoed(&name),
                free_permille: self.free_permille(view),
                may_stop: blockserver_may_stop(view, &name),
                ..Default::default()
            };
            if directives.assignments_digest != echoed {
                directives.assignments = view.assignments.list(view.state, &name).collect();
            }
            self.routes.borrow_mut().refresh(view);
            self.routes.borrow().add_missing(heartbeat.disks_digest, &mut directives);
            directives
        }))
    }

    /// The reply has the sizes and limits that holders track. A deleted volume is left out.
    pub async fn client(
        &self,
        caller: &Principal,
        heartbeat: pb::ClientHeartbeat,
    ) -> ApiResult<pb::ClientDirectives> {
        let (name, instance) =
            heartbeat.node.as_ref().map_or(("", 0), |it| (&it.name, it.instance));
        let holder = holder_name(name)?;
        let is_duplicate = self.cluster.update(|View { liveness, now, .. }| {
            let holders = &mut liveness.holders;
            holders.hear(&holder, instance, *now)?;
            ApiResult::Ok(holders.is_duplicate(&holder, instance) && holders.has_several(&holder))
        })?;
        if let Some(io_stats) = &heartbeat.io_stats {
            self.cluster.view(|view| self.reports.apply_io_stats(view, caller, &holder, io_stats));
        }
        if heartbeat.gateway && is_duplicate {
            let problem = format!("Two gateways are called {holder}; stop one or rename it.");
            self.cluster.update(|view| view.notice(problem));
        } else if heartbeat.gateway {
            self.registry.join(heartbeat.node, Role::Gateway).await?;
        }
        self.detector.confirm_if_no_quorum().await?;
        let directive = |volume: &Volume| pb::client_directives::Volume {
            id: volume.id,
            size_bytes: volume.size_bytes,
            limits: Some(volume.effective_limits()),
        };
        let volumes = self.cluster.view(|View { state, .. }| {
            let known = heartbeat.volumes.iter().flat_map(|&id| state.blocks.volume(VolumeId(id)));
            known.map(directive).collect()
        });
        let slow_io_us =
            self.committer.settings.slow_io_after.as_micros().try_into().unwrap_or(u64::MAX);
        Ok(pb::ClientDirectives { volumes, slow_io_us, ..<_>::default() })
    }
}
