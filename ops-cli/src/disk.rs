//! `cairn disk`: lists, drains and removes the cluster's disks.

use anyhow::Result;
use cairn_admin::{Admin, cluster};
use cairn_protocol::DiskId;
use cairn_protocol::pb::{self, Mode, check_removal::Target};
use serde_json::{Value, json};

use crate::console::{Console, confirm};
use crate::removal::RemovalOptions;
use crate::render::{non_empty, size, table};
use crate::{parse, progress::ProgressLine};

/// The subcommands of `cairn disk` that act on a running cluster.
#[derive(Debug, clap::Subcommand)]
pub enum DiskCommand {
    /// List the disks of all nodes
    List,
    /// Move a disk's data to other disks
    Drain {
        #[arg(value_parser = parse::disk_id)]
        id: u64,
        /// Wait until the disk is empty
        #[arg(long)]
        wait: bool,
        /// Begin even if the other disks cannot take its data
        #[arg(long)]
        force: bool,
    },
    /// Put a disk back in service
    Resume {
        #[arg(value_parser = parse::disk_id)]
        id: u64,
    },
    /// Replace a lost disk with the stale copy of it that `cairn status` names
    AcceptStale {
        #[arg(value_parser = parse::disk_id)]
        id: u64,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Forget a drained disk
    Remove {
        #[arg(value_parser = parse::disk_id)]
        id: u64,
        #[command(flatten)]
        removal: RemovalOptions,
    },
}

pub(crate) fn run(command: DiskCommand, admin: &Admin, console: Console) -> Result<()> {
    let report_state = |id: u64, state: &str, advice: &str| {
        let id = DiskId(id).to_string();
        let text = format!("Disk {id} is {state}. {advice}");
        console.report(json!({ "id": id, "state": state }), text)
    };
    match command {
        DiskCommand::List => {
            let status = admin.call(pb::GetStatus {})?;
            let json = cluster::disks(&status).map(|(node, disk)| to_json(node, disk)).collect();
            console.report(json, to_table(&status))
        }
        DiskCommand::Drain { id, wait, force } => {
            admin.call(pb::SetDiskMode { disk: id, mode: Mode::Draining.into(), force })?;
            if wait {
                cluster::await_disk_drained(admin, id, &ProgressLine::default())?;
            }
            report_state(id, if wait { "drained" } else { "draining" }, "")
        }
        DiskCommand::Resume { id } => {
            admin.call(pb::SetDiskMode { disk: id, mode: Mode::InService.into(), force: false })?;
            report_state(id, state(cluster::disk(&admin.call(pb::GetStatus {})?, id)?), "")
        }
        DiskCommand::AcceptStale { id, yes } => {
            let action = format!(
                "use a stale copy of disk {}, and give up what only the disk itself has, even if it comes back",
                DiskId(id)
            );
            confirm(&action, yes)?;
            admin.call(pb::AcceptStaleDisk { disk: id })?;
            report_state(id, "up", "")
        }
        DiskCommand::Remove { id, removal } => {
            removal.confirm(Target::Disk(id), admin)?;
            let RemovalOptions { force, accept_loss, .. } = removal;
            let before = admin.call(pb::GetStatus {})?;
            admin.call(pb::RemoveDisk { disk: id, force, accept_loss })?;
            report_state(id, "removed", &after_removal(&before, id).unwrap_or_default())
        }
    }
}

/// What is left to do on the disk's node. That is nothing if a replacement has the same path.
fn after_removal(before: &pb::Status, id: u64) -> Option<String> {
    let (node, pb::DiskStatus { path, .. }) = cluster::disks(before).find(|(_, it)| it.id == id)?;
    let is_replaced = node.disks.iter().any(|other| other.id != id && other.path == *path);
    let condition = format!("If {} still lists {path} in `chunkserver.disks`", node.name);
    (!is_replaced).then(|| format!("{condition}, take it out there and reload the node."))
}

fn state(disk: &pb::DiskStatus) -> &str {
    match disk.mode() {
        Mode::Draining if disk.replicas == 0 => "drained",
        Mode::Draining if disk.state == "up" => "draining",
        _ => &disk.state,
    }
}

pub(crate) fn to_json(node: &pb::NodeStatus, disk: &pb::DiskStatus) -> Value {
    json!({
        "id": DiskId(disk.id).to_string(),
        "node": node.name,
        "path": disk.path,
        "state": state(disk),
        "capacity_bytes": disk.capacity_bytes,
        "used_bytes": disk.used_bytes,
        "replicas": disk.replicas,
        "failure": non_empty(&disk.failure),
    })
}

fn to_table(status: &pb::Status) -> String {
    let rows = cluster::disks(status).map(|(node, disk)| {
        [
            DiskId(disk.id).to_string(),
            node.name.clone(),
            state(disk).to_owned(),
            size(disk.used_bytes),
            size(disk.capacity_bytes),
            disk.replicas.to_string(),
            disk.path.clone(),
            disk.failure.clone(),
        ]
    });
    table(["ID", "NODE", "STATE", ">USED", ">SIZE", ">REPLICAS", "PATH", "FAILURE"], rows)
}
