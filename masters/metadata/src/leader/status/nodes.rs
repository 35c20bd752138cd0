//! The rows of a status for nodes and their disks, and the problems that they show.

use std::collections::BTreeMap;

use cairn_protocol::{
    DiskId,
    pb::{self, status::Health},
};

use super::findings::Findings;
use crate::{
    Member, View,
    failure::sanitize,
    leader::registry::disk_clones::{DiskClones, newest_chunk_of},
    stored::{self, Mode, Role, disk::Condition},
};

/// What keeps a drain from ending, as a clause that follows the count of what is left.
fn drain_obstacle(view: &View, replicas: usize, segments: usize) -> &'static str {
    if segments > 0 && !view.has_blockserver() {
        ", and waits for another blockserver"
    } else if replicas > 0 && view.monitor.work.unplaceable() > 0 {
        ", and waits for room in a failure domain that has no copy yet"
    } else {
        ""
    }
}

/// What to do about a process that is down.
fn remedy(is_in_maintenance: bool, removal: &str) -> String {
    match is_in_maintenance {
        true => "start it when its maintenance is done".to_owned(),
        false => format!("start it, or if it is gone for good run `cairn {removal}`"),
    }
}

fn disk_status(
    view: &View,
    clones: &DiskClones,
    id: DiskId,
    findings: &mut Findings,
) -> Option<pb::DiskStatus> {
    let disk = view.state.chunks.disk(id)?;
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
        Condition::Present if view.liveness.is_up(node, Role::Chunkserver) => "up",
        Condition::Present => "down",
    };
    if *draining && replicas == 0 {
        say(format!(
            "{name} is drained; run `cairn disk remove {id}` or `cairn disk resume {id}`."
        ));
    } else if *draining {
        let obstacle = drain_obstacle(view, replicas, 0);
        say(format!(
            "{name} is draining, with {replicas} replicas left{obstacle}; `cairn disk resume \
             {id}` stops that."
        ));
    }
    if state == "up" && view.monitor.disks.is_out_of_space(id) {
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
        used_bytes: view.monitor.used_bytes(id).unwrap_or(disk.sealed_bytes),
        replicas: replicas as u64,
        failure: failure.clone(),
        revision: clones.revision_of(&disk.record),
        newest_chunk: Some(newest_chunk_of(view, id)),
    })
}

fn node_status(
    view: &View,
    clones: &DiskClones,
    node: &stored::Node,
    is_master: bool,
    unix_s: u64,
    findings: &mut Findings,
) -> pb::NodeStatus {
    let name = &node.name;
    let ids = view.state.chunks.disk_ids_of(name);
    let disks: Vec<_> = ids.filter_map(|id| disk_status(view, clones, id, findings)).collect();
    let (replicas, segments) = view.state.load_of(name);
    let roles = || node.processes.iter().map(stored::Process::role);
    let down: Vec<_> = roles().filter(|&r| !view.liveness.is_up(name, r)).map(Role::name).collect();
    if !down.is_empty() {
        let force = if replicas > 0 || segments > 0 { " --force" } else { "" };
        let (down, removal) = (down.join(", "), format!("node remove {name}{force}"));
        let remedy = remedy(node.mode() == Mode::Maintenance, &removal);
        findings.add(Health::Degraded, format!("Node {name} ({down}) is down; {remedy}."));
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
            let obstacle = drain_obstacle(view, replicas, segments);
            let left = format!("{replicas} replicas and {segments} segments left{obstacle}");
            let problem = format!("Node {name} is draining, with {left}; {resume} stops that.");
            (pb::Mode::Draining, Some(problem))
        }
        Mode::Maintenance => {
            let minutes = node.maintenance_until_unix_s.saturating_sub(unix_s).div_ceil(60);
            let problem = format!(
                "Node {name} is in maintenance for another {minutes} min; {resume} ends that."
            );
            (pb::Mode::Maintenance, Some(problem))
        }
    };
    findings.note(problem);
    let domain = view.monitor.disks.domains.actual(name);
    let main = node.processes.first().cloned().unwrap_or_default();
    pb::NodeStatus {
        name: name.clone(),
        roles: roles().rev().map(|role| role.name().to_owned()).collect(),
        up: down.is_empty(),
        mode: mode.into(),
        address: main.address,
        failure_domain: domain.map_or(main.failure_domain, str::to_owned),
        version: main.version,
        rdma: main.rdma,
        metrics: main.metrics,
        portable_driver: main.portable_driver,
        segments: segments.try_into().unwrap_or(u32::MAX),
        disks,
    }
}

pub fn node_statuses(
    view: &View,
    clones: &DiskClones,
    members: &[Member],
    unix_s: u64,
    findings: &mut Findings,
) -> Vec<pb::NodeStatus> {
    let mut nodes = BTreeMap::new();
    for (name, node) in view.state.nodes.iter() {
        let is_master = members.iter().any(|member| member.name == *name);
        nodes.insert(name, node_status(view, clones, node, is_master, unix_s, findings));
    }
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
            let removal = format!("master remove {name}");
            let remedy = remedy(node.mode() == pb::Mode::Maintenance, &removal);
            findings.add(Health::Degraded, format!("Master {name} is down; {remedy}."));
        }
    }
    for node in view.without_inventory() {
        let problem = format!("Node {node} has not yet said what its disks hold; wait.");
        findings.add(Health::Degraded, problem);
    }
    nodes.into_values().collect()
}
