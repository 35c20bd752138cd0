//! `cairn snapshot`: takes, lists, rolls back to and deletes snapshots.

use anyhow::Result;
use cairn_admin::volume::{create_snapshot, snapshot};
use cairn_admin::{Admin, token};
use cairn_protocol::pb;
use serde_json::{Value, json};

use crate::console::{Console, confirm};
use crate::parse::{self, SnapshotPath};
use crate::render::{size, table, time};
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

pub(crate) fn run(command: SnapshotCommand, admin: &Admin, console: Console) -> Result<()> {
    match command {
        SnapshotCommand::Create { path } => {
            let json =
                to_json(&path.volume, &create_snapshot(admin, &path.volume, &path.snapshot)?);
            console.report(json, format!("Created snapshot {path}."))
        }
        SnapshotCommand::List { name } => {
            let volume = admin.volume(&name)?;
            let json = volume.snapshots.iter().map(|snapshot| to_json(&name, snapshot)).collect();
            console.report(json, to_table(&volume))
        }
        SnapshotCommand::Rollback { path, yes } => {
            snapshot(admin, &path.volume, &path.snapshot)?;
            let action = format!("discard all that was written to the volume since {path}");
            confirm(&action, yes)?;
            let text = format!("Rolled volume {} back to {path}.", path.volume);
            let rollback =
                pb::Rollback { volume: path.volume, name: path.snapshot, token: token() };
            console.report(volume::to_json(&admin.call(rollback)?), text)
        }
        SnapshotCommand::Delete { path, yes } => {
            snapshot(admin, &path.volume, &path.snapshot)?;
            confirm(&format!("delete snapshot {path} for good"), yes)?;
            let SnapshotPath { volume, snapshot: name } = path.clone();
            admin.call(pb::DeleteSnapshot { volume, name, token: token() })?;
            let text = format!("Deleted snapshot {path}.");
            console.report(json!({ "deleted": path.to_string() }), text)
        }
    }
}

pub(crate) fn to_json(volume: &str, snapshot: &pb::SnapshotInfo) -> Value {
    json!({
        "name": snapshot.name,
        "volume": volume,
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
