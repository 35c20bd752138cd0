//! `cairn volume`: creates, inspects, changes and deletes volumes.

mod holders;
mod report;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cairn_protocol::pb;
use cairn_reactor::timeout;
pub(crate) use report::to_json;
use serde_json::json;

use crate::cluster::{Cluster, escape_error, token};
use crate::console::{Console, confirm};
use crate::parse::{self, SnapshotPath};
use crate::render::{count, escape, size};
use crate::transfer::{export, import};

/// Long enough for a dead BlockServer's segments to be served by another.
const DETACH_TIMEOUT: Duration = Duration::from_secs(60);

/// The subcommands of `cairn volume`.
#[derive(Debug, clap::Subcommand)]
pub enum VolumeCommand {
    /// Create a volume, which takes no space until it is written
    Create {
        #[arg(value_parser = parse::volume_name)]
        name: String,
        /// Such as 512M, 10G or 1.5T
        #[arg(long, value_parser = parse::parse_size, allow_hyphen_values = true)]
        size: u64,
        #[command(flatten)]
        layout: VolumeLayout,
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
        #[arg(long, value_parser = parse::parse_size, allow_hyphen_values = true)]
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
        #[arg(value_parser = parse::parse_rate)]
        bandwidth: Option<u64>,
        /// The token bucket's size, as time at the limit's rate, such as 30s [at first: 100ms]
        #[arg(long, group = "settings", value_name = "TIME", value_parser = parse::parse_duration)]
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
    Import(import::Import),
    /// Write a volume or a snapshot to a raw image, or a snapshot to a backup stream
    Export(export::Export),
    /// Give up on a volume's lost data, so that reads of it no longer fail or wait
    AcceptLoss {
        #[arg(value_parser = parse::volume_name)]
        name: String,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

/// How a new volume is stored.
#[derive(Debug, clap::Args)]
pub struct VolumeLayout {
    /// How much of the volume one thread serves, from 16M to 256G [default: 32G]
    #[arg(long, value_name = "SIZE", value_parser = parse::parse_size)]
    segment_size: Option<u64>,
    /// How many segments share each range of addresses; 1 is cheapest for small writes [default: 4]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=16))]
    stripe_width: Option<u32>,
    /// 2x or 3x for copies, or rsK+M such as rs4+2 for erasure coding [default: 3x]
    #[arg(long, value_name = "SCHEME")]
    redundancy: Option<String>,
}

impl VolumeLayout {
    pub(crate) fn is_default(&self) -> bool {
        self.segment_size.is_none() && self.stripe_width.is_none() && self.redundancy.is_none()
    }

    pub(crate) fn request(&self, name: &str, size_bytes: u64) -> Result<pb::CreateVolume> {
        // The masters would read these values as a request for the default.
        ensure!(self.segment_size != Some(0), "the segment size cannot be 0; try 32G");
        ensure!(self.redundancy.as_deref() != Some(""), "the redundancy cannot be empty; try 3x");
        Ok(pb::CreateVolume {
            name: name.to_owned(),
            size_bytes,
            segment_bytes: self.segment_size.unwrap_or(0),
            stripe_bytes: 0,
            stripe_width: self.stripe_width.unwrap_or(0),
            redundancy: self.redundancy.clone().unwrap_or_default(),
            token: token(),
            ..Default::default()
        })
    }
}

pub(crate) fn run(command: VolumeCommand, cluster: &Cluster, console: Console) -> Result<()> {
    let (volume, text) = match command {
        VolumeCommand::List => {
            let volumes = cluster.call(pb::ListVolumes {})?.volumes;
            return console
                .report_list(volumes.iter().map(report::to_list_item), report::to_table(&volumes));
        }
        VolumeCommand::Delete { name, yes } => return delete(name, yes, cluster, console),
        VolumeCommand::Import(import) => return import::run(import, cluster, console),
        VolumeCommand::Export(export) => return export::run(export, cluster, console),
        VolumeCommand::Detach { name, force: _ } => {
            detach(&name, cluster)?;
            (cluster.volume(&name)?, format!("Detached volume {name}."))
        }
        VolumeCommand::Create { name, size: size_bytes, layout } => (
            cluster.call(layout.request(&name, size_bytes)?)?,
            format!("Created volume {name} of {}.", size(size_bytes)),
        ),
        VolumeCommand::Info { name } => {
            let volume = cluster.volume(&name)?;
            let text = report::to_text(&volume);
            (volume, text)
        }
        VolumeCommand::Resize { name, size: size_bytes } => {
            let text = format!("Volume {name} is now {}.", size(size_bytes));
            (cluster.call(pb::ResizeVolume { name, size_bytes })?, text)
        }
        VolumeCommand::Set { name, iops, bandwidth: bytes_per_second, burst, redundancy } => {
            let burst_ms = burst.map(|burst| burst.as_millis().try_into().unwrap_or(u32::MAX));
            let limits = iops.or(bytes_per_second).is_some() || burst.is_some();
            let (converts, token) = (redundancy.is_some(), token());
            let set = pb::SetVolume { name, iops, bytes_per_second, burst_ms, redundancy, token };
            let volume = cluster.call(set)?;
            let pb::VolumeInfo { name, redundancy, .. } = &volume;
            let lines = [
                limits.then(|| format!("Limits of volume {name}: {}.", report::limits(&volume))),
                converts.then(|| {
                    format!(
                        "Volume {name} is now {redundancy}. Its data is converted in the \
                         background; `cairn volume info {name}` shows how far."
                    )
                }),
            ];
            let text = lines.into_iter().flatten().collect::<Vec<_>>().join("\n");
            (volume, text)
        }
        VolumeCommand::Handover { name, to, client, cancel: _ } => {
            holders::hand_over(&name, to, client, cluster)?
        }
        VolumeCommand::Readmit { name, host } => holders::readmit(&name, &host, cluster)?,
        VolumeCommand::Clone { source, new } => {
            let text = format!("Created volume {new} from {source}.");
            let SnapshotPath { volume, snapshot } = source;
            (cluster.call(pb::CloneVolume { volume, snapshot, name: new, token: token() })?, text)
        }
        VolumeCommand::AcceptLoss { name, yes } => {
            cluster.volume(&name)?;
            let action = format!(
                "make the lost blocks of volume {name} read as zeros or as older data for good, \
                 even if their disks come back, and give up any of its last writes that are intact \
                 only on absent disks"
            );
            confirm(&action, yes)?;
            let text = format!("Accepted the loss in volume {name}. Check its file system.");
            (cluster.call(pb::AcceptLoss { name })?, text)
        }
    };
    console.report(to_json(&volume), text)
}

/// Fails while the volume is attached.
pub(crate) fn ensure_detached(volume: &pb::VolumeInfo) -> Result<()> {
    let (name, holder) = (escape(&volume.name), escape(&volume.holder));
    ensure!(
        holder.is_empty(),
        "volume {name} is attached to {holder}; stop its user, or run \
         `cairn volume detach {name} --force`"
    );
    Ok(())
}

fn detach(name: &str, cluster: &Cluster) -> Result<()> {
    cluster.on_data_path(async |path| {
        let detached = timeout(DETACH_TIMEOUT, path.client.force_detach(&path.fabric, name)).await;
        let silent = "a segment does not answer, so the old holder may still be able to write to \
                      it; check `cairn status` and try again";
        detached.context(silent)?.map_err(escape_error)
    })
}

fn delete(name: String, yes: bool, cluster: &Cluster, console: Console) -> Result<()> {
    if !yes {
        let volume = cluster.volume(&name)?;
        ensure_detached(&volume)?;
        let action = format!(
            "delete volume {name}, with {} of data and {}, for good",
            size(volume.used_bytes),
            count(volume.snapshots.len() as u64, "snapshot")
        );
        confirm(&action, false)?;
    }
    cluster.call(pb::DeleteVolume { name: name.clone(), token: token() })?;
    console.report(json!({ "deleted": name }), format!("Deleted volume {name}."))
}
