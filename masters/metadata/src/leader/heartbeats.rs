//! Nodes' heartbeats, and the directives in the replies. An idle heartbeat commits nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use cairn_protocol::{DiskId, Level, pb};

use super::{EXAMINE_MAX, Leader, View, slicing::SLICE_CHUNKS};
use crate::{
    Consensus, State,
    chunk_master::domains::Machine,
    failure::{ApiResult, Code, check_name, refuse, sanitize},
    history::{generation_of, mix},
    nodes::was_removed,
    stored::{self, Process, Role, command::Action, disk::Condition},
};

const THREADS_MAX: u32 = 1024;
const DISKS_MAX: usize = 1024;
const DISK_MAX_BYTES: u64 = 1 << 50;
const ALIGNMENT_MAX_BYTES: u32 = 1 << 20;
const NOTICES_MAX: usize = 64;
/// The bounds on a node's share of [`crate::Settings::reports_per_round`].
const REPORTS_MIN: usize = 256;
const REPORTS_MAX: usize = 8192;

/// The last heartbeat that this leader accepted from a ChunkServer.
#[derive(Default)]
pub struct ChunkSession {
    instance: u64,
    serial: u64,
    /// The disks whose reports are accepted.
    disks: Vec<DiskId>,
}

/// What this leader has exchanged with a BlockServer.
#[derive(Default)]
pub struct BlockSession {
    /// The stamp of the node's assignments, and their digest at that stamp.
    pub digest: Option<(u64, u64)>,
    /// The digest in the last reply. When the node echoes it, the reply has arrived.
    sent_digest: u64,
    pub usage_known: bool,
}

/// Validates the identity that a node reports, and converts it to a stored record.
fn identify(node: Option<pb::NodeIdentity>, role: Role) -> ApiResult<(String, Process)> {
    let node = node.unwrap_or_default();
    check_name("node", &node.name)?;
    if role == Role::Chunkserver {
        check_name("failure domain", &node.failure_domain)?;
    }
    if role != Role::Gateway
        && (node.address.parse::<SocketAddr>().is_err()
            || !(1..=THREADS_MAX).contains(&node.threads))
    {
        let message = format!(
            "node {} must have an address of the form IP:PORT and 1 to {THREADS_MAX} threads, not \
             {:?} and {}",
            node.name,
            sanitize(&node.address),
            node.threads
        );
        return refuse(Code::Invalid, message);
    }
    let process = Process {
        role: role.into(),
        address: sanitize(&node.address),
        failure_domain: sanitize(&node.failure_domain),
        threads: node.threads,
        instance: node.instance,
        version: sanitize(&node.version),
        rdma: sanitize(&node.rdma),
        metrics: node.metrics.parse().map(|at: SocketAddr| at.to_string()).unwrap_or_default(),
        portable_driver: node.portable_driver,
        departing: node.departing,
        down: false,
        machine: 0,
        default_domain: false,
    };
    Ok((node.name, process))
}

fn disk_records(node: &str, reports: &[pb::DiskReport]) -> ApiResult<Vec<stored::Disk>> {
    let ids: BTreeSet<_> = reports.iter().map(|disk| disk.id).collect();
    if ids.len() < reports.len() || ids.len() > DISKS_MAX {
        let message = format!("node {node} reports one disk twice, or more than {DISKS_MAX} disks");
        return refuse(Code::Invalid, message);
    }
    let record = |disk: &pb::DiskReport| {
        let works = disk.failure.is_empty();
        let sound = disk.alignment_bytes.is_power_of_two()
            && disk.alignment_bytes <= ALIGNMENT_MAX_BYTES
            && disk.extent_bytes > 0;
        if disk.capacity_bytes > DISK_MAX_BYTES
            || disk.incarnation >= u16::MAX.into()
            || works && !sound
        {
            let message =
                format!("node {node} reports an impossible shape for disk {}", DiskId(disk.id));
            return refuse(Code::Invalid, message);
        }
        Ok(stored::Disk {
            id: disk.id,
            node: node.to_owned(),
            path: sanitize(&disk.path),
            thread: disk.thread,
            capacity_bytes: disk.capacity_bytes,
            alignment_bytes: disk.alignment_bytes,
            extent_bytes: disk.extent_bytes,
            condition: if works { Condition::Present } else { Condition::Retired }.into(),
            failure: sanitize(&disk.failure),
            draining: false,
            revision: 0,
            replaced: false,
        })
    };
    reports.iter().filter(|disk| disk.id != 0).map(record).collect()
}

/// How every notice about a node's unused disks begins.
fn unused_disk_prefix(node: &str) -> String {
    format!("Node {node} does not use")
}

fn describe_removed(node: &str, id: DiskId, path: &str) -> String {
    format!(
        "{} disk {id} ({path}), which was removed; take it out of `chunkserver.disks`, and reload \
         the node.",
        unused_disk_prefix(node)
    )
}

impl View<'_> {
    pub(super) fn notice(&mut self, problem: String) {
        if self.soft.notices.len() < NOTICES_MAX || self.soft.notices.contains_key(&problem) {
            self.soft.notices.insert(problem, self.now);
        }
    }

    /// Refuses a process that may not use its node name.
    fn check_name_claim(&mut self, name: &str, process: &Process) -> ApiResult<()> {
        let role = process.role();
        if self.state.cluster.removed_instances.contains(&process.instance) {
            self.notice(format!("Node {name} was removed but still runs; stop it."));
            return Err(was_removed(name));
        }
        let known = self.state.nodes.get(name).map_or(&[][..], |node| &node.processes);
        let rival = known.iter().find(|other| {
            role != Role::Gateway
                && other.role() != Role::Gateway
                && other.address != process.address
                && self.soft.liveness.heard(name, other.role()).is_some()
                && !self.is_stale_clone(name, &other.address)
        });
        if let Some(rival @ Process { address, .. }) = rival {
            // A node that has moved counts as up at its old address until that address is silent.
            let key = (name.to_owned(), process.address.clone());
            let first_seen = *self.soft.name_claims.entry(key).or_insert(self.now);
            if self.soft.liveness.heard(name, rival.role()).is_none_or(|at| at <= first_seen) {
                let message = format!(
                    "node {name} was at {address} a moment ago; it joins from its new address once \
                     the old one has stayed silent"
                );
                return refuse(Code::InUse, message);
            }
            let problem = format!(
                "The node name {name} is used both at {address} and at {}; stop one of them or give \
                 it another name.",
                process.address
            );
            self.notice(problem.clone());
            return refuse(Code::InUse, problem);
        }
        Ok(())
    }

    /// Records a heartbeat, if the process may use its name. Returns whether its record is current.
    fn admit(&mut self, name: &str, process: &Process) -> ApiResult<bool> {
        self.check_name_claim(name, process)?;
        self.soft.liveness.hear(name, process.role(), self.now);
        let known = self.state.nodes.get(name).map_or(&[][..], |node| &node.processes);
        Ok(known.iter().any(|known| *known == Process { down: known.down, ..process.clone() }))
    }

    /// Adds notices for the paths at which a ChunkServer has no disk. Returns whether the server
    /// still counts as down: it started with no disk, and nothing shows that its disks are lost.
    /// Reads then wait for the server, whereas they would fail if its disks counted as missing.
    fn hear_unmounted(
        &mut self,
        name: &str,
        instance: u64,
        heartbeat: &pb::ChunkHeartbeat,
    ) -> bool {
        let start = unused_disk_prefix(name);
        self.soft.notices.retain(|notice, _| !notice.starts_with(&start));
        for disk in heartbeat.unmounted.iter().take(DISKS_MAX) {
            self.notice(match disk.removed {
                0 => format!("{start} one of its `chunkserver.disks`: {}.", sanitize(&disk.cause)),
                id => describe_removed(name, DiskId(id), &sanitize(&disk.path)),
            });
        }
        let is_lost =
            |path| heartbeat.unmounted.iter().any(|it| it.is_lost && sanitize(&it.path) == path);
        let mut known = self.state.chunks.disks_of(name).map(|(_, disk)| &disk.record);
        heartbeat.disks.is_empty()
            && !heartbeat.unmounted.is_empty()
            && self.state.process(name, Role::Chunkserver).is_some_and(|it| it.instance != instance)
            && known.any(|disk| disk.is_present() && !is_lost(disk.path.as_str()))
    }

    /// Leaves out disks that were removed.
    fn skip_removed_disks(&mut self, name: &str, disks: &mut Vec<stored::Disk>) -> ApiResult<()> {
        let mut removed = 0;
        disks.retain(|disk| {
            let (id, path) = (DiskId(disk.id), &disk.path);
            let Some(known) = self.state.chunks.disk(id).map(|disk| &disk.record) else {
                return true;
            };
            if known.is_removed() {
                removed += 1;
                self.notice(describe_removed(name, id, path));
            }
            !known.is_removed()
        });
        if removed > 0 && disks.is_empty() && !self.state.nodes.contains_key(name) {
            return Err(was_removed(name));
        }
        Ok(())
    }

    fn is_outdated(&self, name: &str, instance: u64, serial: u64) -> bool {
        self.soft
            .chunk_sessions
            .get(name)
            .is_some_and(|s| s.instance == instance && serial <= s.serial)
    }

    /// Whether this leader has received all that the process reported before this heartbeat.
    fn is_in_sync(&self, name: &str, instance: u64, heartbeat: &pb::ChunkHeartbeat) -> bool {
        let session = self.soft.chunk_sessions.get(name);
        session.is_some_and(|s| s.instance == instance && s.serial >= heartbeat.reported_serial)
    }

    /// The most replica reports per heartbeat. After a change of leader every node sends its
    /// inventory, and other calls wait behind one piece from each node.
    fn reports_max(&self) -> u32 {
        let round = self.settings.reports_per_round;
        let share = (round / self.state.nodes.len().max(1)).max(REPORTS_MIN.min(round));
        share.min(REPORTS_MAX).try_into().expect("a small number")
    }

    fn apply_heartbeat(
        &mut self,
        name: &str,
        instance: u64,
        disks: Vec<DiskId>,
        heartbeat: &mut pb::ChunkHeartbeat,
    ) {
        let in_sync = self.is_in_sync(name, instance, heartbeat);
        let session = ChunkSession { instance, serial: heartbeat.serial, disks: disks.clone() };
        let previous = self.soft.chunk_sessions.insert(name.to_owned(), session);
        let restarted = previous.as_ref().is_some_and(|previous| previous.instance != instance);
        // This could be a late heartbeat of a process that has died. So an inventory counts only if
        // it follows a reply to the same process.
        heartbeat.begins_inventory &= !restarted;
        let known = previous.filter(|_| in_sync).map(|p| p.disks).unwrap_or_default();
        for &disk in disks.iter().filter(|disk| !known.contains(disk)) {
            self.soft.monitor.forget_inventory(self.state, disk);
        }
        self.soft.scrubs.apply_report(name, instance, heartbeat.scrub.unwrap_or_default());
        self.soft.monitor.apply_reports(self.state, &disks, heartbeat);
    }

    fn assignments(&self, name: &str) -> impl Iterator<Item = pb::Assignment> {
        let served = self.state.blocks.owned_by(name).filter(|s| !self.state.is_held(s.id()));
        served.map(|segment| pb::Assignment {
            segment: Some(segment.id().into()),
            thread: segment.thread,
            revision: self.revision(segment),
        })
    }

    fn assignments_digest(&self, name: &str) -> (u64, u64) {
        let stamp = self.state.blocks.owners().get(name).map_or(0, |owned| owned.stamp);
        let cached = self.soft.block_sessions.get(name).and_then(|session| session.digest);
        cached.filter(|&(cached, _)| cached == stamp).unwrap_or_else(|| {
            let fields = self.assignments(name).flat_map(|assignment| {
                let key = assignment.segment.unwrap_or_default();
                [key.volume, key.index.into(), assignment.thread.into(), assignment.revision]
            });
            (stamp, fields.fold(self.soft.salt, mix).max(1))
        })
    }

    fn free_permille(&mut self) -> u32 {
        let cached = self.soft.free_permille.filter(|&(at, _)| self.now < at + self.settings.tick);
        let known = cached
            .unwrap_or_else(|| (self.now, self.soft.monitor.capacity(self.state).free_permille()));
        self.soft.free_permille.insert(known).1
    }

    fn block_directives(
        &mut self,
        name: &str,
        heartbeat: pb::BlockHeartbeat,
    ) -> pb::BlockDirectives {
        self.soft.usage.apply_reports(self.state, name, heartbeat.usage);
        let (stamp, digest) = self.assignments_digest(name);
        let session = self.soft.block_sessions.entry(name.to_owned()).or_default();
        // Unless the node got the last reply, some of its reports may have gone to another leader.
        session.usage_known =
            session.sent_digest != 0 && heartbeat.assignments_digest == session.sent_digest;
        (session.digest, session.sent_digest) = (Some((stamp, digest)), digest);
        let mut directives = pb::BlockDirectives {
            assignments_digest: digest,
            send_usage: !session.usage_known,
            free_permille: self.free_permille(),
            may_stop: self.blockserver_may_stop(name),
            ..Default::default()
        };
        if digest != heartbeat.assignments_digest {
            directives.assignments = self.assignments(name).collect();
        }
        if !self.soft.disk_routes.is_current {
            let (state, monitor) = (self.state, &self.soft.monitor);
            let table = state.chunks.disks().filter_map(|(id, _)| monitor.route(state, id));
            self.soft.disk_routes.update(table.collect());
        }
        self.soft.disk_routes.add_missing(heartbeat.disks_digest, &mut directives);
        directives
    }
}

impl<C: Consensus> Leader<C> {
    async fn register(
        &self,
        name: &str,
        process: &Process,
        disks: Vec<stored::Disk>,
        incarnations: BTreeMap<u64, u32>,
    ) -> ApiResult<()> {
        let (node, record) = (name.to_owned(), Some(process.clone()));
        let command = stored::Register { node, process: record, disks, incarnations };
        self.commit(Action::Register(command)).await?;
        self.view(|view| view.soft.liveness.hear(name, process.role(), view.now));
        Ok(())
    }

    /// Keeps a leader that may have been deposed from holding on to the nodes.
    async fn confirm_if_no_quorum(&self) -> ApiResult<()> {
        let lacks_quorum = self.soft.borrow().lacks_quorum;
        if lacks_quorum { self.confirm().await } else { Ok(()) }
    }

    pub(super) async fn chunk_heartbeat(
        &self,
        mut heartbeat: pb::ChunkHeartbeat,
    ) -> ApiResult<pb::ChunkDirectives> {
        let machine = heartbeat
            .node
            .as_ref()
            .map(|it| Machine { id: it.machine, default_domain: it.default_domain });
        let machine = machine.unwrap_or_default();
        let (name, mut process) = identify(heartbeat.node.take(), Role::Chunkserver)?;
        if self.consensus.read(State::level) > Level::FIRST {
            (process.machine, process.default_domain) = (machine.id, machine.default_domain);
        }
        let mut disks = disk_records(&name, &heartbeat.disks)?;
        if let Some(known) = self.view(|view| view.position_ahead(&heartbeat)) {
            self.check_generation(generation_of(known))?;
            self.check_not_behind(known, 0, None).await?;
        }
        let (instance, serial) = (process.instance, heartbeat.serial);
        if self.view(|view| view.hear_unmounted(&name, instance, &heartbeat)) {
            self.confirm_if_no_quorum().await?;
            return Ok(pb::ChunkDirectives {
                send_inventory: true,
                may_stop: true,
                ..<_>::default()
            });
        }
        let marked = heartbeat.disks.iter().filter(|disk| disk.incarnation != 0);
        let incarnations: BTreeMap<_, _> = marked.map(|disk| (disk.id, disk.incarnation)).collect();
        let admission = self.view(|view| -> ApiResult<_> {
            let checked = view.state.check_incarnations(&name, &incarnations);
            checked.inspect_err(|refusal| view.notice(refusal.message.clone()))?;
            let admission = view.admit_disks(&name, &process, &heartbeat);
            // A disk clone that is serving must be told to stop, even if its node's name is taken.
            let serves = |disk: &pb::DiskReport| !disk.awaits_admission && disk.revision > 0;
            if !heartbeat
                .disks
                .iter()
                .any(|disk| serves(disk) && admission.left_out.contains(&disk.id))
            {
                view.check_name_claim(&name, &process)?;
            }
            Ok(admission)
        })?;
        if admission.is_deferred {
            self.confirm().await?;
            let awaiting =
                heartbeat.disks.iter().filter(|disk| disk.awaits_admission).map(|disk| disk.id);
            return Ok(pb::ChunkDirectives {
                send_inventory: true,
                reports_max: self.view(|view| view.reports_max()),
                revisions: admission.revisions,
                unused_disks: awaiting.chain(admission.left_out).collect(),
                ..Default::default()
            });
        }
        if admission.must_commit {
            self.commit_revisions().await?;
        }
        disks.retain(|disk| !admission.left_out.contains(&disk.id));
        let current = self.view(|view| -> ApiResult<bool> {
            let known = view.admit(&name, &process)?;
            view.skip_removed_disks(&name, &mut disks)?;
            let unchanged = known && view.state.disk_changes(&name, &disks).is_empty();
            Ok(unchanged || view.is_outdated(&name, instance, serial))
        })?;
        let ids: Vec<_> = disks.iter().filter(|d| d.is_present()).map(|d| DiskId(d.id)).collect();
        let reported = heartbeat.disks.iter().map(|disk| disk.id);
        let unused_disks: Vec<_> =
            reported.filter(|&id| disks.iter().all(|disk| disk.id != id)).collect();
        if !current {
            self.register(&name, &process, disks, incarnations).await?;
        }
        let discarded = self.view(|view| {
            let keeps = !heartbeat.begins_inventory && view.is_in_sync(&name, instance, &heartbeat);
            if keeps { 0 } else { view.soft.monitor.count_reported(&ids) }
        });
        if discarded >= SLICE_CHUNKS {
            self.take_turn(discarded).await;
        }
        // A ChunkServer does not repeat an answered report, so only the real leader may answer it.
        let has_reports = heartbeat.begins_inventory
            || !heartbeat.replicas.is_empty()
            || heartbeat.disks.iter().any(|disk| disk.awaits_admission);
        let (fresh, send_inventory, has_drops) = self.view(|view| {
            let fresh = !view.is_outdated(&name, instance, serial);
            if fresh {
                view.soft.monitor.note_machine(&name, machine);
                view.apply_heartbeat(&name, instance, ids.clone(), &mut heartbeat);
            }
            view.catch_up(EXAMINE_MAX);
            (fresh, view.soft.monitor.lacks_inventory(&ids), view.soft.monitor.has_drops(&ids))
        });
        let confirmed = has_reports || has_drops;
        if confirmed {
            self.confirm().await?
        } else {
            self.confirm_if_no_quorum().await?
        }
        Ok(self.view(|view| {
            let session = view.soft.chunk_sessions.get(&name);
            let latest = session.is_some_and(|s| (s.instance, s.serial) == (instance, serial));
            let mut tasks = match fresh && latest && !view.state.lacks_incarnation() {
                true => view.soft.monitor.tasks(view.state, &ids, confirmed),
                false => Vec::new(),
            };
            view.withhold_drops(&name, &mut tasks);
            let mut revisions = admission.revisions;
            if fresh && latest {
                revisions.extend(view.due_revisions(&heartbeat.disks, &ids));
            }
            let is_removed = |id: &u64| {
                view.state.chunks.disk(DiskId(*id)).is_some_and(|disk| disk.record.is_removed())
            };
            pb::ChunkDirectives {
                revisions,
                removed_disks: unused_disks.iter().copied().filter(is_removed).collect(),
                unused_disks,
                send_inventory,
                reports_max: view.reports_max(),
                tasks,
                scrub_generation: view.scrub_under_way().unwrap_or(0),
                may_stop: view.chunkserver_may_stop(&name),
                archive_disks: view
                    .archive_disks()
                    .filter(|&id| ids.contains(&DiskId(id)))
                    .collect(),
            }
        }))
    }

    pub(super) async fn block_heartbeat(
        &self,
        mut heartbeat: pb::BlockHeartbeat,
    ) -> ApiResult<pb::BlockDirectives> {
        let (name, process) = identify(heartbeat.node.take(), Role::Blockserver)?;
        if !self.view(|view| view.admit(&name, &process))? {
            self.register(&name, &process, Vec::new(), BTreeMap::new()).await?;
        }
        self.confirm_if_no_quorum().await?;
        Ok(self.view(|view| view.block_directives(&name, heartbeat)))
    }

    pub(super) async fn client_heartbeat(
        &self,
        caller: &cairn_security::Principal,
        heartbeat: pb::ClientHeartbeat,
    ) -> ApiResult<pb::ClientDirectives> {
        let (name, instance) =
            heartbeat.node.as_ref().map_or(("", 0), |it| (&it.name, it.instance));
        let holder = super::attachments::holder_name(name)?;
        let is_duplicate = self.view(|view| view.hear_holder(&holder, instance))?;
        if let Some(io_stats) = &heartbeat.io_stats {
            self.view(|view| view.apply_io_stats(caller, &holder, io_stats));
        }
        if heartbeat.gateway && is_duplicate {
            let problem = format!("Two gateways are called {holder}; stop one or rename it.");
            self.view(|view| view.notice(problem));
        } else if heartbeat.gateway {
            let (name, process) = identify(heartbeat.node, Role::Gateway)?;
            if !self.view(|view| view.admit(&name, &process))? {
                self.register(&name, &process, Vec::new(), BTreeMap::new()).await?;
            }
        }
        self.confirm_if_no_quorum().await?;
        Ok(self.client_directives(&heartbeat.volumes))
    }
}
