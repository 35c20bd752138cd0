//! `cairn node`: lists nodes, and takes them out of service and back.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use cairn_admin::Admin;
use cairn_admin::cluster::{self, has_role, is_drained, is_only_master};
use cairn_protocol::pb::{self, Mode, check_removal::Target};
use serde_json::{Value, json};

use crate::console::Console;
use crate::removal::RemovalOptions;
use crate::render::{bullets, non_empty, size, table};
use crate::{disk, parse, progress::ProgressLine};

/// The subcommands of `cairn node`.
#[derive(Debug, clap::Subcommand)]
pub enum NodeCommand {
    /// List the nodes
    List,
    /// Move a node's chunks and segments to other nodes
    Drain {
        #[arg(value_parser = parse::node_name)]
        name: String,
        /// Wait until the node is empty
        #[arg(long)]
        wait: bool,
        /// Begin even if the other nodes cannot take what it holds
        #[arg(long)]
        force: bool,
    },
    /// Forget a drained node and its disks
    Remove {
        #[arg(value_parser = parse::node_name)]
        name: String,
        #[command(flatten)]
        removal: RemovalOptions,
    },
    /// Prepare a node for a reboot: move its segments away, and delay the repair of its chunks
    Maintenance {
        #[arg(value_parser = parse::node_name)]
        name: String,
        /// How long, such as 30m
        #[arg(long = "for", value_name = "DURATION", value_parser = cairn_config::parse_duration)]
        duration: Option<Duration>,
        /// Go ahead even if I/O would stop while the node is down
        #[arg(long)]
        force: bool,
    },
    /// End a node's drain or maintenance
    Resume {
        #[arg(value_parser = parse::node_name)]
        name: String,
    },
    /// Say whether all volumes stay in service if a node stops now; exit with 1 if not
    SafeToStop {
        #[arg(value_parser = parse::node_name)]
        name: String,
    },
}

pub(crate) fn run(command: NodeCommand, admin: &Admin, console: Console) -> Result<ExitCode> {
    let set_mode = |name: &str, mode: Mode, duration_s: u32, force: bool| {
        admin.call(pb::SetNodeMode { node: name.to_owned(), mode: mode.into(), duration_s, force })
    };
    let show = |name: &str, advice: &dyn Fn(&pb::NodeStatus) -> String| {
        let status = admin.call(pb::GetStatus {})?;
        let node = cluster::node(&status, name)?;
        let state = state(node).replace("maintenance", "in maintenance");
        console.report(to_json(node), format!("Node {name} is {state}. {}", advice(node)))
    };
    match command {
        NodeCommand::List => {
            let nodes = admin.call(pb::GetStatus {})?.nodes;
            console.report(nodes.iter().map(to_json).collect(), to_table(&nodes))?;
        }
        NodeCommand::Drain { name, wait, force } => {
            set_mode(&name, Mode::Draining, 0, force)?;
            if wait {
                cluster::await_node_drained(admin, &name, &ProgressLine::default())?;
            }
            show(&name, &after_drain)?;
        }
        NodeCommand::Remove { name, removal } => {
            removal.confirm(Target::Node(name.clone()), admin)?;
            let RemovalOptions { force, accept_loss, .. } = removal;
            admin.call(pb::RemoveNode { node: name.clone(), force, accept_loss })?;
            let mut text = format!("Removed node {name}.");
            if cluster::node(&admin.call(pb::GetStatus {})?, &name).is_ok_and(is_only_master) {
                text += &format!(" It is still a master; `cairn master remove {name}` ends that.");
            }
            console.report(json!({ "removed": name }), text)?;
        }
        NodeCommand::Maintenance { name, duration, force } => {
            set_mode(&name, Mode::Maintenance, parse::period_s(duration)?, force)?;
            show(&name, &|node| match is_only_master(node) {
                true => "It is only a master, and needs no maintenance to be stopped.".to_owned(),
                false => format!("End that with `cairn node resume {name}`."),
            })?;
        }
        NodeCommand::Resume { name } => {
            set_mode(&name, Mode::InService, 0, false)?;
            show(&name, &|node| match node.up {
                true => String::new(),
                false => "It is in service as soon as it is up.".to_owned(),
            })?;
        }
        NodeCommand::SafeToStop { name } => {
            let pb::StopSafety { safe, reasons } =
                admin.call(pb::CheckStop { node: name.clone() })?;
            let safety = if safe { "safe" } else { "NOT safe" };
            let text = format!("It is {safety} to stop {name}.\n{}", bullets(&reasons));
            console.report(json!({ "name": name, "safe": safe, "reasons": reasons }), text)?;
            return Ok(if safe { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The steps that take a node out of the cluster. Its master goes first, while it can still vote.
fn after_drain(node: &pb::NodeStatus) -> String {
    let name = &node.name;
    let master = format!("run `cairn master remove {name}`");
    if is_only_master(node) {
        return format!("It is only a master, and has nothing to drain; to take it out, {master}.");
    }
    let when = if is_drained(node) { "Now" } else { "Once it is drained," };
    let master = if has_role(node, "master") { master + ", " } else { "".into() };
    format!("{when} {master}stop it, and run `cairn node remove {name}`.")
}

fn total(node: &pb::NodeStatus, of: impl Fn(&pb::DiskStatus) -> u64) -> u64 {
    let present = node.disks.iter().filter(|disk| !matches!(&*disk.state, "missing" | "retired"));
    present.map(of).fold(0, u64::saturating_add)
}

fn state(node: &pb::NodeStatus) -> &'static str {
    match node.mode() {
        Mode::Maintenance => "maintenance",
        _ if is_drained(node) => "drained",
        _ if !node.up => "down",
        Mode::Draining => "draining",
        Mode::InService => "up",
    }
}

pub(crate) fn to_json(node: &pb::NodeStatus) -> Value {
    json!({
        "name": node.name,
        "roles": node.roles,
        "state": state(node),
        "up": node.up,
        "address": node.address,
        "failure_domain": node.failure_domain,
        "version": node.version,
        "metrics": non_empty(&node.metrics),
        "portable_driver": node.portable_driver,
        "rdma": non_empty(&node.rdma),
        "segments": node.segments,
        "disks": node.disks.iter().map(|disk| disk::to_json(node, disk)).collect::<Value>(),
    })
}

/// The release that all nodes run, or else each release with its nodes.
pub(crate) fn releases(nodes: &[pb::NodeStatus]) -> String {
    let mut by_release = BTreeMap::<_, Vec<_>>::new();
    for node in nodes.iter().filter(|node| !node.version.is_empty()) {
        by_release.entry(node.version.as_str()).or_default().push(node.name.as_str());
    }
    let describe = |(release, names): (&&str, &Vec<&str>)| match by_release.len() {
        1 => (*release).to_owned(),
        _ => format!("{release} on {}", names.join(", ")),
    };
    by_release.iter().map(describe).collect::<Vec<_>>().join("; ")
}

pub(crate) fn to_table(nodes: &[pb::NodeStatus]) -> String {
    let rows = nodes.iter().map(|node| {
        let if_role = |role, cell| if has_role(node, role) { cell } else { String::new() };
        let masked = !node.up && state(node) != "down";
        [
            node.name.clone(),
            node.roles.join(","),
            format!("{}{}", state(node), if masked { " (down)" } else { "" }),
            node.address.clone(),
            node.failure_domain.clone(),
            if_role("blockserver", node.segments.to_string()),
            if_role("chunkserver", size(total(node, |disk| disk.used_bytes))),
            if_role("chunkserver", size(total(node, |disk| disk.capacity_bytes))),
        ]
    });
    table(["NAME", "ROLES", "STATE", "ADDRESS", "DOMAIN", ">SEGMENTS", ">USED", ">SIZE"], rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn states() {
        for (mode, up, segments, replicas, expected) in [
            (Mode::InService, true, 0, 0, "up"),
            (Mode::InService, false, 0, 0, "down"),
            (Mode::Draining, true, 1, 0, "draining"),
            (Mode::Draining, true, 0, 1, "draining"),
            (Mode::Draining, false, 0, 1, "down"),
            (Mode::Draining, true, 0, 0, "drained"),
            (Mode::Draining, false, 0, 0, "drained"),
            (Mode::Maintenance, false, 0, 1, "maintenance"),
        ] {
            for disk in ["up", "retired"] {
                let disks = vec![pb::DiskStatus { replicas, state: disk.into(), ..<_>::default() }];
                let node =
                    pb::NodeStatus { mode: mode.into(), up, segments, disks, ..<_>::default() };
                assert_eq!(state(&node), expected, "{node:?}");
            }
        }
    }
}
