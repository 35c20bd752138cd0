//! `cairn snapshot`: takes, lists, rolls back to and deletes snapshots.

use anyhow::{Context, Result};
use cairn_protocol::pb;
use serde_json::{Value, json};

use crate::cluster::{Cluster, token};
use crate::console::{Console, confirm};
use crate::parse::{self, SnapshotPath};
use crate::render::{escape, size, table, time};
use crate::volume;

/// The subcommands of `cairn snapshot`.
#[derive(Debug, clap::Subcommand)]
pub enum SnapshotCommand {
    /// Take a crash-consistent snapshot of a volume, attached or not
    Create {
        #[arg(value_name = "NAME@SNAPSHOT")]
        path: SnapshotPath,
    },
    /// List a volume's snapshots, oldest first
    List {
        #[arg(value_parser = parse::volume_name)]
        name: String,
    },
    /// Give a detached volume the contents of one of its snapshots
    Rollback {
        #[arg(value_name = "NAME@SNAPSHOT")]
        path: SnapshotPath,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Delete a snapshot; its clones are not affected
    Delete {
        #[arg(value_name = "NAME@SNAPSHOT")]
        path: SnapshotPath,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

pub(crate) fn run(command: SnapshotCommand, cluster: &Cluster, console: Console) -> Result<()> {
    match command {
        SnapshotCommand::Create { path } => {
            cluster.on_data_path(async |data| {
                data.snapshot(&path.volume, &path.snapshot, pb::BeginSnapshot::default()).await
            })?;
            let volume = cluster.volume(&path.volume)?;
            let json = to_json(&volume, find(&volume, &path.snapshot)?);
            console.report(json, format!("Created snapshot {path}."))
        }
        SnapshotCommand::List { name } => {
            let volume = cluster.volume(&name)?;
            let json = volume.snapshots.iter().map(|snapshot| to_json(&volume, snapshot)).collect();
            console.report(json, to_table(&volume))
        }
        SnapshotCommand::Rollback { path, yes } => {
            find(&cluster.volume(&path.volume)?, &path.snapshot)?;
            let action = format!("discard all that was written to the volume since {path}");
            confirm(&action, yes)?;
            let text = format!("Rolled volume {} back to {path}.", path.volume);
            let rollback =
                pb::Rollback { volume: path.volume, name: path.snapshot, token: token() };
            console.report(volume::to_json(&cluster.call(rollback)?), text)
        }
        SnapshotCommand::Delete { path, yes } => {
            find(&cluster.volume(&path.volume)?, &path.snapshot)?;
            confirm(&format!("delete snapshot {path} for good"), yes)?;
            let SnapshotPath { volume, snapshot: name } = path.clone();
            cluster.call(pb::DeleteSnapshot { volume, name, token: token() })?;
            let text = format!("Deleted snapshot {path}.");
            console.report(json!({ "deleted": path.to_string() }), text)
        }
    }
}

fn find<'a>(volume: &'a pb::VolumeInfo, name: &str) -> Result<&'a pb::SnapshotInfo> {
    volume.snapshots.iter().find(|snapshot| snapshot.name == name).with_context(|| {
        let volume = escape(&volume.name);
        format!("volume {volume} has no snapshot {name}; `cairn snapshot list {volume}` shows them")
    })
}

pub(crate) fn to_json(volume: &pb::VolumeInfo, snapshot: &pb::SnapshotInfo) -> Value {
    json!({
        "name": snapshot.name,
        "volume": volume.name,
        "size_bytes": snapshot.size_bytes,
        "created_unix_s": snapshot.created_unix_s,
        "fingerprint": format!("{:016x}", snapshot.fingerprint),
    })
}

pub(crate) fn to_table(volume: &pb::VolumeInfo) -> String {
    let rows = volume.snapshots.iter().map(|snapshot| {
        [
            format!("{}@{}", volume.name, snapshot.name),
            size(snapshot.size_bytes),
            time(snapshot.created_unix_s),
            format!("{:016x}", snapshot.fingerprint),
        ]
    });
    table(["SNAPSHOT", ">SIZE", "CREATED", "FINGERPRINT"], rows)
}
