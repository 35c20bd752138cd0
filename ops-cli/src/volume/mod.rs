//! `cairn volume`: creates, inspects, changes and deletes volumes.

mod layout;
pub(crate) mod report;
mod transfer;
mod uri;

use std::time::Duration;

use anyhow::Result;
use cairn_admin::{Admin, token, volume};
use cairn_protocol::pb;
use serde_json::json;

use self::layout::LayoutOptions;
use crate::console::{Console, confirm};
use crate::parse::{self, SnapshotPath};
use crate::render::{count, escape, size};

/// The subcommands of `cairn volume`.
#[derive(Debug, clap::Subcommand)]
pub enum VolumeCommand {
    /// Create a volume, which takes no space until it is written
    Create {
        #[arg(value_parser = parse::volume_name)]
        name: String,
        /// Such as 512M, 10G or 1.5T
        #[arg(long, value_parser = cairn_config::parse_size, allow_hyphen_values = true)]
        size: u64,
        #[command(flatten)]
        layout: LayoutOptions,
    },
    /// List the volumes
    List,
    /// Show a volume's space, holder, snapshots and segments
    Info {
        #[arg(value_parser = parse::volume_name)]
        name: String,
    },
    /// Delete a detached volume and its snapshots; its clones are not affected
    Delete {
        #[arg(value_parser = parse::volume_name)]
        name: String,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Grow a volume, attached or not
    Resize {
        #[arg(value_parser = parse::volume_name)]
        name: String,
        /// The new size
        #[arg(long, value_parser = cairn_config::parse_size, allow_hyphen_values = true)]
        size: u64,
    },
    /// Limit a volume's I/O or change its redundancy, attached or not
    #[command(group = clap::ArgGroup::new("settings").required(true).multiple(true))]
    Set {
        #[arg(value_parser = parse::volume_name)]
        name: String,
        /// Requests a second; 0 is no limit
        #[arg(long, group = "settings", value_name = "N", allow_hyphen_values = true)]
        iops: Option<u64>,
        /// Bytes a second, such as 200M; 0 is no limit
        #[arg(long, group = "settings", value_name = "SIZE", allow_hyphen_values = true)]
        #[arg(value_parser = cairn_config::parse_rate)]
        bandwidth: Option<u64>,
        /// The token bucket's size, as time at the limit's rate, such as 30s [at first: 100ms]
        #[arg(long, group = "settings", value_name = "TIME", value_parser = cairn_config::parse_duration)]
        burst: Option<Duration>,
        /// 2x, 3x, or rsK+M such as rs4+2; stored data is converted in the background
        #[arg(long, group = "settings", value_name = "SCHEME")]
        redundancy: Option<String>,
    },
    /// Let another gateway or host open an attached volume, and take it at its first write
    Handover {
        #[arg(value_parser = parse::volume_name)]
        name: String,
        /// The gateway that a VM is about to migrate to
        #[arg(long, value_name = "GATEWAY", required_unless_present_any = ["cancel", "client"])]
        to: Option<String>,
        /// The host that it migrates to: its credential's name, or without TLS its IP address
        #[arg(long, value_name = "HOST", value_parser = clap::builder::NonEmptyStringValueParser::new())]
        client: Option<String>,
        /// Cancel the hand-over
        #[arg(long, conflicts_with_all = ["to", "client"])]
        cancel: bool,
    },
    /// Let a host use a volume again, once its NBD client with an outdated cache has ended
    Readmit {
        #[arg(value_parser = parse::volume_name)]
        name: String,
        /// As `volume info` shows it
        host: String,
    },
    /// Make a writable volume from a snapshot, without copying it
    Clone {
        #[arg(value_name = "NAME@SNAPSHOT")]
        source: SnapshotPath,
        #[arg(value_parser = parse::volume_name)]
        new: String,
    },
    /// Take a volume from its holder, which can then write no more
    Detach {
        #[arg(value_parser = parse::volume_name)]
        name: String,
        /// Acknowledge that the holder's I/O will fail
        #[arg(long, required = true)]
        force: bool,
    },
    /// Make a volume from a raw image or a backup stream, or apply an incremental stream
    Import(transfer::ImportOptions),
    /// Write a volume or a snapshot to a raw image, or a snapshot to a backup stream
    Export(transfer::ExportOptions),
    /// Give up on a volume's lost data, so that reads of it no longer fail or wait
    AcceptLoss {
        #[arg(value_parser = parse::volume_name)]
        name: String,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

pub(crate) fn run(command: VolumeCommand, admin: &Admin, console: Console) -> Result<()> {
    let (volume, text) = match command {
        VolumeCommand::List => {
            let volumes = admin.call(pb::ListVolumes {})?.volumes;
            let items = volumes.iter().map(report::to_list_item);
            return console.report_list(items, &report::to_table(&volumes));
        }
        VolumeCommand::Delete { name, yes } => return delete(name, yes, admin, console),
        VolumeCommand::Import(options) => return transfer::import(options, admin, console),
        VolumeCommand::Export(options) => return transfer::export(options, admin, console),
        VolumeCommand::Detach { name, force: _ } => {
            (volume::force_detach(admin, &name)?, format!("Detached volume {name}."))
        }
        VolumeCommand::Create { name, size: size_bytes, layout } => (
            admin.call(volume::Layout::from(layout).request(&name, size_bytes)?)?,
            format!("Created volume {name} of {}.", size(size_bytes)),
        ),
        VolumeCommand::Info { name } => {
            let volume = admin.volume(&name)?;
            let text = report::to_text(&volume);
            (volume, text)
        }
        VolumeCommand::Resize { name, size: size_bytes } => {
            let text = format!("Volume {name} is now {}.", size(size_bytes));
            (admin.call(pb::ResizeVolume { name, size_bytes })?, text)
        }
        VolumeCommand::Set { name, iops, bandwidth: bytes_per_second, burst, redundancy } => {
            let burst_ms = burst.map(|burst| burst.as_millis().try_into().unwrap_or(u32::MAX));
            let limits = iops.or(bytes_per_second).is_some() || burst.is_some();
            let (converts, token) = (redundancy.is_some(), token());
            let set = pb::SetVolume { name, iops, bytes_per_second, burst_ms, redundancy, token };
            let volume = admin.call(set)?;
            let pb::VolumeInfo { name, redundancy, .. } = &volume;
            let mut text = String::new();
            if limits {
                text += &format!("Limits of volume {name}: {}.\n", report::limits(&volume));
            }
            if converts {
                text += &format!(
                    "Volume {name} is now {redundancy}. Its data is converted in the background; \
                     `cairn volume info {name}` shows how far."
                );
            }
            (volume, text)
        }
        VolumeCommand::Handover { name, to, client, cancel: _ } => {
            let volume = volume::hand_over(admin, &name, to.clone(), client.clone())?;
            let gateway = to.as_ref().unwrap_or(&volume.successor);
            let who = client.map(|host| escape(&format!("{host} on {gateway}"))).or(to);
            let text = who.map_or(format!("Volume {name} stays with its holder."), |who| {
                format!("{who} may now open volume {name}, and takes it at its first write.")
            });
            (volume, text)
        }
        VolumeCommand::Readmit { name, host } => (
            volume::readmit(admin, &name, &host)?,
            format!("Clients on {} may use volume {name} again.", escape(&host)),
        ),
        VolumeCommand::Clone { source, new } => {
            let text = format!("Created volume {new} from {source}.");
            let SnapshotPath { volume, snapshot } = source;
            (admin.call(pb::CloneVolume { volume, snapshot, name: new, token: token() })?, text)
        }
        VolumeCommand::AcceptLoss { name, yes } => {
            admin.volume(&name)?;
            let action = format!(
                "make the lost blocks of volume {name} read as zeros or as older data for good, \
                 even if their disks come back, and give up any of its last writes that are intact \
                 only on absent disks"
            );
            confirm(&action, yes)?;
            let text = format!("Accepted the loss in volume {name}. Check its file system.");
            (admin.call(pb::AcceptLoss { name })?, text)
        }
    };
    console.report(report::to_json(&volume), text)
}

fn delete(name: String, yes: bool, admin: &Admin, console: Console) -> Result<()> {
    if !yes {
        let volume = admin.volume(&name)?;
        volume::ensure_detached(&volume)?;
        let action = format!(
            "delete volume {name}, with {} of data and {}, for good",
            size(volume.used_bytes),
            count(volume.snapshots.len() as u64, "snapshot")
        );
        confirm(&action, false)?;
    }
    admin.call(pb::DeleteVolume { name: name.clone(), token: token() })?;
    console.report(json!({ "deleted": name }), format!("Deleted volume {name}."))
}
