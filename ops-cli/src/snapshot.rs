//! `cairn snapshot`: takes, lists, rolls back to and deletes snapshots.

use anyhow::Result;
use cairn_admin::volume::{create_snapshot, snapshot};
use cairn_admin::{Admin, token};
use cairn_protocol::pb;
use serde_json::json;

use crate::console::{Console, confirm};
use crate::parse::{self, SnapshotPath};
use crate::volume::report::{self, snapshot_json, snapshot_table};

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
            let created = create_snapshot(admin, &path.volume, &path.snapshot)?;
            let text = format!("Created snapshot {path}.");
            console.report(snapshot_json(&path.volume, &created), text)
        }
        SnapshotCommand::List { name } => {
            let volume = admin.volume(&name)?;
            let json = volume.snapshots.iter().map(|it| snapshot_json(&name, it)).collect();
            console.report(json, snapshot_table(&volume))
        }
        SnapshotCommand::Rollback { path, yes } => {
            snapshot(admin, &path.volume, &path.snapshot)?;
            confirm(&format!("discard all that was written to the volume since {path}"), yes)?;
            let text = format!("Rolled volume {} back to {path}.", path.volume);
            let SnapshotPath { volume, snapshot: name } = path;
            let rollback = pb::Rollback { volume, name, token: token() };
            console.report(report::to_json(&admin.call(rollback)?), text)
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
