//! The operator's view: health, and each problem as a sentence with its remedy.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
};

use cairn_protocol::{
    ChunkId, DiskId, VolumeId,
    pb::{self, status::Health},
};

use super::{Leader, Phase, View, forecast::width_and_tolerance};
use crate::{
    Consensus, Member,
    chunk_master::{diagnosis::ChunkHealth, domains::Domains},
    failure::{ApiResult, sanitize},
    stored::{self, Mode, Role, disk::Condition},
};

const WARN_FULL_PERMILLE: u32 = 800;
/// The cluster counts as full from here on: the rest is in pieces too small to count on.
pub(super) const FULL_PERMILLE: u32 = 980;
/// How many names a sentence lists, and how many segments get a sentence of their own.
const NAMES_MAX: usize = 8;

/// "volume a", or "volumes a, b and 3 more".
pub fn list_names(kind: &str, names: &BTreeSet<String>) -> String {
    let shown = names.iter().take(NAMES_MAX).map(String::as_str).collect::<Vec<_>>().join(", ");
    match names.len() {
        1 => format!("{kind} {shown}"),
        count if count <= NAMES_MAX => format!("{kind}s {shown}"),
        count => format!("{kind}s {shown} and {} more", count - NAMES_MAX),
    }
}

/// "1 chunk", or "2 chunks".
pub fn count<N: Display + PartialEq + From<u8>>(number: N, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1.into() { "" } else { "s" })
}

/// The problems found so far for a status, and the volumes that they affect.
#[derive(Default)]
struct Findings {
    problems: Vec<(Health, String)>,
    affected: BTreeSet<String>,
}

impl Findings {
    fn add(&mut self, health: Health, problem: String) {
        self.problems.push((health, problem));
    }

    /// `problem` gets the volumes' names in words.
    fn add_for_volumes(
        &mut self,
        health: Health,
        volumes: BTreeSet<String>,
        problem: impl Fn(&str) -> String,
    ) {
        if !volumes.is_empty() {
            self.add(health, problem(&list_names("volume", &volumes)));
            self.affected.extend(volumes);
        }
    }
}

impl View<'_> {
    /// The ChunkServers that count as up, but whose inventory this leader lacks.
    pub(super) fn without_inventory(&self) -> impl Iterator<Item = &str> {
        self.state.nodes.keys().map(String::as_str).filter(|node| {
            let mut present =
                self.state.chunks.disks_of(node).filter(|(_, d)| d.record.is_present());
            self.soft.liveness.is_up(node, Role::Chunkserver)
                && present.any(|(id, _)| !self.soft.monitor.is_inventoried(id))
        })
    }

    pub(super) fn volume_name(&self, id: VolumeId) -> Option<String> {
        self.state.blocks.volume(id).ok().map(|volume| volume.name.clone())
    }

    /// The volumes that need any of these chunks.
    pub(super) fn volumes_of(&self, chunks: impl Iterator<Item = ChunkId>) -> BTreeSet<String> {
        let ids: BTreeSet<_> = chunks
            .flat_map(|chunk| {
                let referrers = self.state.chunks.referrers(chunk).iter();
                // The restore's status reports what a held volume lacks, with another remedy.
                let counts =
                    move |&&id: &&_| self.state.needs(id, chunk) && !self.state.is_held(id);
                referrers.filter(counts).map(|id| id.volume)
            })
            .collect();
        ids.into_iter().filter_map(|id| self.volume_name(id)).collect()
    }

    /// What keeps a drain from ending, as a clause that follows the count of what is left.
    fn drain_obstacle(&self, replicas: u64, segments: usize) -> &'static str {
        let can_own = |node: &stored::Node| {
            node.can_be_fallback() && self.soft.liveness.is_up(&node.name, Role::Blockserver)
        };
        if segments > 0 && !self.state.nodes.values().any(can_own) {
            ", and waits for another blockserver"
        } else if replicas > 0 && self.soft.monitor.unplaceable() > 0 {
            ", and waits for room in a failure domain that has no copy yet"
        } else {
            ""
        }
    }

    fn disk_status(&self, id: DiskId, findings: &mut Findings) -> Option<pb::DiskStatus> {
        let disk = self.state.chunks.disk(id)?;
        let stored::Disk { node, path, failure, draining, .. } = &disk.record;
        let (name, replicas) = (format!("Disk {id} ({path} on {node})"), disk.chunks.len());
        let remove = match replicas {
            0 => format!("`cairn disk remove {id}`"),
            _ => format!("`cairn disk remove {id}` after repair, or now with --force"),
        };
        let mut say = |problem| findings.add(Health::Ok, problem);
        let state = match disk.record.condition() {
            Condition::Missing => {
                say(format!("{name} is missing; bring it back, or run {remove}."));
                "missing"
            }
            Condition::Retired | Condition::Removed => {
                say(format!("{name} was retired ({failure}); replace it, and run {remove}."));
                "retired"
            }
            Condition::Present if self.soft.liveness.is_up(node, Role::Chunkserver) => "up",
            Condition::Present => "down",
        };
        if *draining && replicas == 0 {
            say(format!(
                "{name} is drained; run `cairn disk remove {id}` or `cairn disk resume {id}`."
            ));
        } else if *draining {
            let obstacle = self.drain_obstacle(replicas as u64, 0);
            say(format!(
                "{name} is draining, with {replicas} replicas left{obstacle}; `cairn disk resume \
                 {id}` stops that."
            ));
        }
        if state == "up" && self.soft.monitor.is_out_of_space(id) {
            say(format!(
                "{name} refuses writes for lack of space; make room on the file system under it."
            ));
        }
        Some(pb::DiskStatus {
            id: id.0,
            path: path.clone(),
            state: state.to_owned(),
            mode: if *draining { pb::Mode::Draining } else { pb::Mode::InService }.into(),
            capacity_bytes: disk.record.capacity_bytes,
            used_bytes: self.soft.monitor.used_bytes(id).unwrap_or(disk.sealed_bytes),
            replicas: replicas as u64,
            failure: failure.clone(),
            revision: self.revision_of(&disk.record),
            newest_chunk: Some(self.newest_chunk_of(id)),
        })
    }

    fn node_status(
        &self,
        node: &stored::Node,
        is_master: bool,
        unix_s: u64,
        findings: &mut Findings,
    ) -> pb::NodeStatus {
        let name = &node.name;
        let disks =
            self.state.chunks.disks_of(name).filter_map(|(id, _)| self.disk_status(id, findings));
        let disks: Vec<_> = disks.collect();
        let replicas: u64 = disks.iter().map(|disk| disk.replicas).sum();
        let segments = self.state.blocks.owners().get(name).map_or(0, |owned| owned.segments.len());
        let roles = || node.processes.iter().map(stored::Process::role);
        let down: Vec<_> =
            roles().filter(|&r| !self.soft.liveness.is_up(name, r)).map(Role::name).collect();
        if !down.is_empty() {
            let force = if replicas > 0 || segments > 0 { " --force" } else { "" };
            let remedy = match node.mode() {
                Mode::Maintenance => "start it when its maintenance is done".to_owned(),
                _ => format!(
                    "start it, or if it is gone for good run `cairn node remove {name}{force}`"
                ),
            };
            findings.add(
                Health::Degraded,
                format!("Node {name} ({}) is down; {remedy}.", down.join(", ")),
            );
        }
        let resume = format!("`cairn node resume {name}`");
        let (mode, problem) = match node.mode() {
            Mode::InService => (pb::Mode::InService, None),
            Mode::Draining if replicas == 0 && segments == 0 => {
                let master = format!("run `cairn master remove {name}`, ");
                let problem = format!(
                    "Node {name} is drained; {}stop it and run `cairn node remove {name}`, or else \
                     {resume}.",
                    if is_master { &master } else { "" }
                );
                (pb::Mode::Draining, Some(problem))
            }
            Mode::Draining => {
                let obstacle = self.drain_obstacle(replicas, segments);
                let left = format!("{replicas} replicas and {segments} segments left{obstacle}");
                (
                    pb::Mode::Draining,
                    Some(format!("Node {name} is draining, with {left}; {resume} stops that.")),
                )
            }
            Mode::Maintenance => {
                let minutes = node.maintenance_until_unix_s.saturating_sub(unix_s).div_ceil(60);
                let problem = format!(
                    "Node {name} is in maintenance for another {minutes} min; {resume} ends that."
                );
                (pb::Mode::Maintenance, Some(problem))
            }
        };
        findings.problems.extend(problem.map(|problem| (Health::Ok, problem)));
        let main = node.processes.first().cloned().unwrap_or_default();
        pb::NodeStatus {
            name: name.clone(),
            roles: roles().rev().map(|role| role.name().to_owned()).collect(),
            up: down.is_empty(),
            mode: mode.into(),
            address: main.address,
            failure_domain: self
                .soft
                .monitor
                .domains
                .actual(name)
                .map_or(main.failure_domain, str::to_owned),
            version: main.version,
            rdma: main.rdma,
            metrics: main.metrics,
            portable_driver: main.portable_driver,
            segments: segments.try_into().unwrap_or(u32::MAX),
            disks,
        }
    }

    fn nodes(
        &self,
        members: &[Member],
        unix_s: u64,
        findings: &mut Findings,
    ) -> Vec<pb::NodeStatus> {
        let known = self.state.nodes.values();
        let is_master = |name| members.iter().any(|member| member.name == name);
        let mut nodes: BTreeMap<_, _> = known
            .map(|n| (&n.name, self.node_status(n, is_master(n.name.as_str()), unix_s, findings)))
            .collect();
        for Member { name, address, up, release, problems, .. } in members {
            let node = nodes.entry(name).or_insert_with(|| pb::NodeStatus {
                name: name.clone(),
                up: true,
                address: address.clone(),
                version: release.iter().map(|release| sanitize(&release.version)).collect(),
                ..Default::default()
            });
            node.roles.insert(0, "master".to_owned());
            node.up &= up;
            for problem in problems {
                findings.add(Health::Degraded, format!("Master {name} {}.", sanitize(problem)));
            }
            if !up && problems.is_empty() {
                let remedy = match node.mode() {
                    pb::Mode::Maintenance => "start it when its maintenance is done".to_owned(),
                    _ => format!(
                        "start it, or if it is gone for good run `cairn master remove {name}`"
                    ),
                };
                findings.add(Health::Degraded, format!("Master {name} is down; {remedy}."));
            }
        }
        for node in self.without_inventory() {
            findings.add(
                Health::Degraded,
                format!("Node {node} has not yet said what its disks hold; wait."),
            );
        }
        nodes.into_values().collect()
    }

    /// Reports machines with several ChunkServers, if that affects the placement of replicas.
    fn check_machines(&self, findings: &mut Findings) {
        let Domains { shared, count, needed, places_by_node, .. } = &self.soft.monitor.domains;
        let (effect, remedy) = match (places_by_node, count < needed) {
            (false, false) => return,
            (false, true) => (
                "are one failure domain",
                "add machines, or for a test give each its own `failure_domain`".to_owned(),
            ),
            (true, is_short) => (
                "still get copies as if they were apart, so losing that machine can lose data",
                match is_short {
                    true => format!(
                        "the copies are spread once there are {needed} machines, and the upgrade is finished"
                    ),
                    false => "the copies are spread once the upgrade is finished".to_owned(),
                },
            ),
        };
        for nodes in shared.iter().take(NAMES_MAX) {
            let nodes = list_names("Node", nodes);
            findings.add(Health::Ok, format!("{nodes} run on one machine and {effect}; {remedy}."));
        }
    }

    fn check_service(&self, findings: &mut Findings) {
        let (domains, needed) = (self.soft.monitor.domains_writable(), self.settings.min_copies);
        let remedy = "start or add chunkservers";
        if domains < needed {
            let problem = format!(
                "Writes wait: they need {needed} failure domains in service and have {domains}; {remedy}."
            );
            findings.add(Health::Unavailable, problem);
        } else if domains < 3 {
            let problem = format!(
                "Only two failure domains are in service, so new data gets two copies, and garbage \
                 among older data keeps its space; {remedy}."
            );
            findings.add(Health::Ok, problem);
        }
        if !self.state.nodes.keys().any(|node| self.soft.liveness.is_up(node, Role::Blockserver)) {
            findings.add(Health::Unavailable, "No blockserver is up; start one.".to_owned());
            findings.affected.extend(self.state.blocks.volumes().map(|volume| volume.name.clone()));
        }
        let domains = self.soft.monitor.domains_in_service();
        let lacks_domains = |volume: &&stored::Volume| {
            volume.redundancy_type().scheme().is_some_and(|scheme| scheme.shards() > domains)
        };
        let uncoded = self.state.blocks.volumes().filter(lacks_domains);
        let uncoded: BTreeSet<_> = uncoded.map(|volume| volume.name.clone()).collect();
        if !uncoded.is_empty() {
            let problem = format!(
                "New data of {} stays replicated, since {domains} failure domains are too few for \
                 its code; start, resume or add chunkservers.",
                list_names("volume", &uncoded)
            );
            findings.add(Health::Ok, problem);
        }
        let (mut gaps, mut waiting) = (BTreeSet::new(), 0);
        for segment in self.state.blocks.segments() {
            let Some(usage) = self.soft.usage.current(segment) else { continue };
            let name = || self.volume_name(segment.id().volume).unwrap_or_default();
            gaps.extend(usage.has_gap.then(name));
            if !usage.waiting_for.is_empty() {
                waiting += 1;
                findings.affected.insert(name());
                if waiting <= NAMES_MAX {
                    let (index, cause) = (segment.index, usage.waiting_for.trim_end_matches('.'));
                    let problem = format!(
                        "Segment {index} of volume {} cannot be served yet: {cause}.",
                        name()
                    );
                    findings.add(Health::Unavailable, problem);
                }
            }
        }
        findings.add_for_volumes(Health::Unavailable, gaps, |volumes| {
            format!(
                "Part of the log of {volumes} is missing, so reads of what was written before it \
                 fail; bring back the disks that held it, or run `cairn volume accept-loss NAME`."
            )
        });
    }

    /// Why no disk can take the copies that chunks need, with the remedy.
    pub(super) fn repair_obstacle(&self) -> &'static str {
        let widths = self.redundancies_in_use().into_iter().map(|it| width_and_tolerance(it).0);
        match widths.max() > Some(self.soft.monitor.domains_in_service()) {
            true => {
                "too few failure domains are in service; start, resume or add a node, or replace a dead disk"
            }
            false => {
                "no disk in another failure domain has room beyond what overwrites need; start or add a node, or free space"
            }
        }
    }

    /// Returns how many chunks are unhealthy, and how many of those cannot be read in full.
    fn check_chunks(&self, findings: &mut Findings) -> (u64, u64) {
        let chunks_with = |picks: fn(ChunkHealth) -> bool| {
            self.soft
                .monitor
                .unreadable()
                .filter(move |&(_, health)| picks(health))
                .map(|(id, _)| id)
        };
        findings.add_for_volumes(Health::Unavailable, self.volumes_of(chunks_with(|h| h == ChunkHealth::Lost)), |volumes| {
            format!(
                "Some data of {volumes} has no copy left, so reads of it fail; bring back a disk \
                 that held it, or run `cairn volume accept-loss NAME`."
            )
        });
        findings.add_for_volumes(
            Health::Unavailable,
            self.volumes_of(chunks_with(|h| h == ChunkHealth::Unreachable)),
            |volumes| {
                format!("Some data of {volumes} is only on nodes that are down; start one of them.")
            },
        );
        let with_lost_blocks = chunks_with(|health| matches!(health, ChunkHealth::LostBlocks(_)));
        findings.add_for_volumes(Health::Degraded, self.volumes_of(with_lost_blocks), |volumes| {
            format!(
                "Some blocks of {volumes} are damaged on every copy, so reads of them fail; \
                 overwrite them, or restore from a backup."
            )
        });
        let degraded = self.soft.monitor.unhealthy();
        let repairable =
            degraded - chunks_with(|health| health != ChunkHealth::Unreachable).count();
        let lack = format!("Good copies are lacking for {}", count(repairable, "chunk"));
        match (repairable, self.soft.monitor.unplaceable()) {
            (0, 0) => {}
            (_, 0) => findings.add(Health::Degraded, format!("{lack}; repair needs no command.")),
            (0, stuck) => {
                let (stuck, obstacle) = (count(stuck, "chunk"), self.repair_obstacle());
                findings.add(Health::Ok, format!("{stuck} cannot move, since {obstacle}."));
            }
            _ => {
                let problem =
                    format!("{lack}, and repair waits, since {}.", self.repair_obstacle());
                findings.add(Health::Degraded, problem);
            }
        }
        (degraded as u64, self.soft.monitor.unreadable().len() as u64)
    }

    pub(super) fn status(&self, members: &[Member], unix_s: u64) -> pb::Status {
        let (mut findings, monitor) = (Findings::default(), &self.soft.monitor);
        if let Some((health, problem, held)) = self.restore_problem() {
            findings.add(health, problem);
            findings.affected.extend(held);
        }
        let nodes = self.nodes(members, unix_s, &mut findings);
        self.check_service(&mut findings);
        self.check_machines(&mut findings);
        self.archive_problems().into_iter().for_each(|it| findings.add(Health::Ok, it));
        self.unused_clones().into_iter().for_each(|it| findings.add(Health::Ok, it));
        let (chunks_degraded, chunks_unavailable) = self.check_chunks(&mut findings);
        let full_permille = 1000 - monitor.capacity(self.state).free_permille().min(1000);
        if full_permille >= WARN_FULL_PERMILLE {
            let problem = format!(
                "The cluster is {}% full, and writes fail when it is full; add disks, trim, or \
                 delete volumes or snapshots.",
                full_permille / 10
            );
            let health = if full_permille >= FULL_PERMILLE { Health::Degraded } else { Health::Ok };
            findings.add(health, problem);
        }
        let capacity = monitor.nominal_capacity(self.state);
        let (forecast, warning) = self.forecast(capacity.usable_bytes, unix_s);
        findings.problems.extend(warning.map(|it| (Health::Ok, it)));
        let portable = nodes.iter().filter(|node| node.portable_driver && node.up);
        let portable: BTreeSet<_> = portable.map(|node| node.name.clone()).collect();
        if !portable.is_empty() {
            let problem = format!(
                "The slower portable driver stands in for io_uring on {}; `cairn doctor` there says why.",
                list_names("node", &portable)
            );
            findings.add(Health::Ok, problem);
        }
        findings.problems.extend(self.unfinished_upgrade(members).map(|it| (Health::Ok, it)));
        self.service_problems().into_iter().for_each(|sentence| findings.add(Health::Ok, sentence));
        self.soft.notices.keys().for_each(|notice| findings.add(Health::Ok, notice.clone()));
        findings.problems.sort_by_key(|&(health, _)| std::cmp::Reverse(health));

        let disks =
            || nodes.iter().flat_map(|n| &n.disks).filter(|d| matches!(&*d.state, "up" | "down"));
        pb::Status {
            health: findings.problems.first().map_or(Health::Ok, |&(health, _)| health).into(),
            problems: findings.problems.into_iter().map(|(_, problem)| problem).collect(),
            cluster: self.state.cluster.id,
            master_leader: members
                .iter()
                .find(|m| m.leads)
                .map(|m| m.name.clone())
                .unwrap_or_default(),
            raw_bytes: disks().map(|disk| disk.capacity_bytes).sum(),
            raw_used_bytes: disks().map(|disk| disk.used_bytes.min(disk.capacity_bytes)).sum(),
            usable_bytes: capacity.usable_bytes,
            usable_free_bytes: capacity.free_bytes,
            chunks: self.state.chunks.iter().len() as u64,
            chunks_degraded,
            chunks_unavailable,
            volumes_affected: findings.affected.into_iter().collect(),
            repair_done_bytes: monitor.repair_done_bytes,
            repair_left_bytes: monitor.repair_left_bytes,
            volumes: self.state.blocks.volumes().len() as u64,
            failovers: self.state.cluster.failovers,
            restoring: self.state.is_restoring(),
            level: self.state.level().into(),
            forecast: Some(forecast),
            nodes,
            masters: Vec::new(),
        }
    }
}

impl<C: Consensus> Leader<C> {
    /// Gives a new leader a moment to hear from the nodes, and brings every diagnosis up to date.
    pub(super) async fn await_reports(&self) -> ApiResult<()> {
        self.confirm().await?;
        let deadline = self.consensus.now() + self.settings.chunkserver_down_after / 2;
        let waits = |view: &mut View| {
            let mut owners = view.state.blocks.owners().keys();
            let usage_lacking = owners.any(|node| view.lacks_usage(node));
            view.now < deadline && (usage_lacking || view.without_inventory().next().is_some())
        };
        while self.view(waits) {
            self.consensus.sleep(self.settings.tick / 2).await;
        }
        self.clear_backlog().await;
        Ok(())
    }

    pub(super) async fn status(&self) -> ApiResult<pb::Status> {
        let is_serving = self.phase.get() == Phase::Serving;
        if is_serving {
            self.await_reports().await?;
        }
        let (members, unix_s) = (self.consensus.members(), self.unix_s());
        let mut status = self.view(|view| view.status(&members, unix_s));
        let obstacle = self.recovery_report().obstacle;
        if let Some((first, rest)) = obstacle.split_at_checked(1) {
            status.set_health(Health::Unavailable);
            // Nothing is known of the nodes and chunks yet.
            status.problems.retain(|_| is_serving);
            status.problems.insert(0, format!("{}{rest}.", first.to_uppercase()));
        }
        Ok(status)
    }
}
