//! `cairn disk format`, `inspect` and `check`: one of this machine's disks, without a cluster.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cairn_config::{kinds::parse_disk, parse_size};
use cairn_ops_cli::{Console, bar, confirm, count, size, table};
use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId};
use cairn_reactor::{disk::Geometry, try_block_on};
use cairn_ussfs::{
    ChunkInfo, ChunkState, DiskContents, DiskIdentity, IDENTITY_BYTES, MountError, MountFailure,
    OfflineDisk,
};
use serde_json::{Value, json};

/// What a device or file holds, by its first bytes. It may be in use.
pub fn read_identity(path: &Path) -> io::Result<DiskIdentity> {
    let mut start = Box::new([0; IDENTITY_BYTES]);
    File::open(path)?.read_exact(&mut *start)?;
    Ok(DiskIdentity::of(&start))
}

#[derive(clap::Args)]
pub struct Target {
    /// A block device, a file, or an NVMe namespace such as spdk://0000:5e:00.0/1
    #[arg(value_parser = parse_disk)]
    disk: PathBuf,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make an empty USSFS on a disk of this machine, for any cluster to take
    Format {
        #[command(flatten)]
        target: Target,
        /// The unit of allocation, a power of two
        #[arg(long, default_value = "256K", value_parser = parse_extent)]
        extent_size: u32,
        /// Destroy whatever the disk holds
        #[arg(long)]
        force: bool,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Show what an unused disk of this machine holds, and change nothing
    Inspect {
        #[command(flatten)]
        target: Target,
        /// List every chunk
        #[arg(long)]
        chunks: bool,
    },
    /// Verify every block on an unused disk of this machine, and change nothing
    Check {
        #[command(flatten)]
        target: Target,
    },
}

fn parse_extent(text: &str) -> Result<u32> {
    let bytes = u32::try_from(parse_size(text).map_err(|error| anyhow!("{error}"))?).ok();
    let fits =
        |bytes: &u32| bytes.is_power_of_two() && (64 << 10..=CHUNK_MAX_BYTES).contains(bytes);
    bytes.filter(fits).context("give a power of two from 64K to 64M")
}

/// `start_driver` makes the disk usable, which for an NVMe namespace takes SPDK.
pub fn run(
    command: Command,
    start_driver: fn(&Path) -> Result<()>,
    console: Console,
) -> Result<()> {
    let (Command::Format { target, .. }
    | Command::Inspect { target, .. }
    | Command::Check { target }) = &command;
    let path = &target.disk;
    cairn_process::log_to_stderr("error", false)?;
    start_driver(path)?;
    try_block_on(async {
        let disk = OfflineDisk::open(path)?;
        if let Command::Format { extent_size, force, yes, .. } = command {
            let found = match disk.read().await {
                // A disk with other data may be the system's, so the error omits --force.
                Err(error @ MountError::Failed { failure: MountFailure::Occupied(_), .. })
                    if !force =>
                {
                    return Err(error.into());
                }
                found => found,
            };
            if let Some(existing_data) = existing_data(found) {
                ensure!(
                    force,
                    "the disk {path:?} holds {existing_data}, and was left untouched; add --force to \
                     destroy that"
                );
                confirm(&format!("destroy {existing_data} on {path:?}"), yes)?;
            }
            disk.format(extent_size).await?;
        }
        let Some(contents) = disk.read().await? else {
            bail!(
                "the disk {path:?} holds no USSFS, being blank or too small; see `cairn disk format`"
            );
        };
        let mut report = describe(&contents, disk.geometry());
        match command {
            Command::Check { .. } => return check(&contents, report, console).await,
            Command::Inspect { chunks: true, .. } => list(&contents, &mut report),
            _ => {}
        }
        console.report(report.json, report.text)
    })?
}

/// What a format would destroy, if anything.
fn existing_data(found: Result<Option<DiskContents>, MountError>) -> Option<String> {
    Some(match found.transpose()? {
        Ok(contents) => match contents.cluster {
            Some(cluster) => {
                let chunks = count(contents.fs().chunk_count() as u64, "chunk");
                format!("{chunks} of cluster {cluster}")
            }
            None => "an empty USSFS".into(),
        },
        Err(MountError::Failed { failure: MountFailure::Occupied(what), .. }) => what.into(),
        Err(_) => "data that cannot be read (`cairn disk inspect` says why)".into(),
    })
}

/// A command's output in both forms.
struct Report {
    json: Value,
    text: String,
}

fn describe(contents: &DiskContents, geometry: Geometry) -> Report {
    let Geometry { size_bytes, logical_block_bytes, physical_block_bytes, .. } = geometry;
    let (fs, chunks) = (contents.fs(), contents.fs().list());
    let (id, revision, used_bytes) = (fs.id(), contents.revision(), fs.status().used_bytes());
    let count_where =
        |is: &dyn Fn(&ChunkInfo) -> bool| chunks.iter().filter(|(_, info)| is(info)).count();
    let [open, partial, sealed] = [ChunkState::Open, ChunkState::Partial, ChunkState::Sealed]
        .map(|state| count_where(&|info| info.state == state));
    let damaged = count_where(&|info| info.damaged || info.lost_blocks > 0);
    let cluster = contents.cluster.map(|cluster| cluster.to_string());
    let json = json!({
        "id": id.to_string(),
        "cluster": cluster,
        "revision": revision,
        "size_bytes": size_bytes,
        "logical_block_bytes": logical_block_bytes,
        "physical_block_bytes": physical_block_bytes,
        "extent_bytes": fs.extent_bytes(),
        "capacity_bytes": fs.capacity_bytes(),
        "used_bytes": used_bytes,
        "write_ahead_bytes": fs.status().write_ahead_bytes(),
        "replicas": chunks.len(),
        "replicas_open": open,
        "replicas_partial": partial,
        "replicas_sealed": sealed,
        "replicas_marked_damaged": damaged,
        "metadata_bad_copies": contents.bad_copies,
    });
    let cluster = cluster.as_deref().unwrap_or("none yet; the first to mount it takes it");
    let [device, used, capacity, extent] =
        [size_bytes, used_bytes, fs.capacity_bytes(), fs.extent_bytes().into()].map(size);
    let metadata = match contents.bad_copies.into() {
        0 => "both copies are intact".to_owned(),
        pages => format!("one copy of {} is bad; the next mount repairs it", count(pages, "page")),
    };
    let (logical, physical) = (logical_block_bytes, physical_block_bytes);
    let text = format!(
        "Disk      {id}, revision {revision}\n\
         Cluster   {cluster}\n\
         Device    {device}, in blocks of {logical} B logical and {physical} B physical\n\
         Space     {used} of {capacity} used, in extents of {extent}\n\
         Replicas  {sealed} sealed, {open} open, {partial} partial; {damaged} marked as damaged\n\
         Metadata  {metadata}\n"
    );
    Report { json, text }
}

fn state(info: &ChunkInfo) -> &'static str {
    match info.state {
        ChunkState::Open => "open",
        ChunkState::Partial => "partial",
        ChunkState::Sealed => "sealed",
    }
}

fn list(contents: &DiskContents, report: &mut Report) {
    let chunks = contents.fs().list();
    let item = |(id, info): &(ChunkId, ChunkInfo)| {
        json!({
            "id": id.to_string(),
            "state": state(info),
            "epoch": info.epoch.to_string(),
            "length_bytes": info.length_bytes,
            "length_is_exact": info.exact,
            "allocated_bytes": info.allocated_bytes,
            "damaged": info.damaged,
            "lost_blocks": info.lost_blocks,
        })
    };
    let row = |(id, info): &(ChunkId, ChunkInfo)| {
        [
            id.to_string(),
            state(info).into(),
            info.epoch.to_string(),
            format!("{}{}", if info.exact { "" } else { "at least " }, info.length_bytes),
            size(info.allocated_bytes.into()),
            if info.damaged { "yes".into() } else { String::new() },
            info.lost_blocks.to_string(),
        ]
    };
    report.json["chunks"] = chunks.iter().map(item).collect();
    let titles = ["CHUNK", "STATE", "EPOCH", ">BYTES", ">SPACE", "DAMAGED", ">LOST"];
    report.text += &format!("\n{}", table(titles, chunks.iter().map(row)));
}

async fn check(contents: &DiskContents, mut report: Report, console: Console) -> Result<()> {
    let mut chunks = contents.fs().list();
    // A partial replica has holes until its repair ends.
    chunks.retain(|(_, info)| info.state != ChunkState::Partial);
    let checked_bytes = chunks.iter().map(|(_, info)| u64::from(info.length_bytes)).sum();
    let (progress, mut bad) = (bar("Checking", checked_bytes), Vec::new());
    for (id, info) in &chunks {
        let blocks = cairn_chunkserver::count_bad_blocks(contents, *id, info).await;
        let blocks = blocks
            .ok()
            .with_context(|| format!("reads keep failing at chunk {id}; replace the disk"))?;
        // No replica had the lost blocks, so a scrub does not count them either.
        let blocks = blocks.saturating_sub(info.lost_blocks);
        bad.extend((blocks > 0).then_some((id.to_string(), blocks)));
        progress.inc(info.length_bytes.into());
    }
    drop(progress);
    let bad_blocks: u64 = bad.iter().map(|(_, blocks)| u64::from(*blocks)).sum();
    let unbounded = chunks.iter().filter(|(_, info)| !info.exact).count() as u64;
    report.json["checked_bytes"] = checked_bytes.into();
    report.json["replicas_of_unknown_length"] = unbounded.into();
    report.json["bad_blocks"] = bad_blocks.into();
    let lost_blocks: u64 = chunks.iter().map(|(_, info)| u64::from(info.lost_blocks)).sum();
    report.json["lost_blocks"] = lost_blocks.into();
    report.json["bad_chunks"] =
        bad.iter().map(|(id, blocks)| json!({ "id": id, "bad_blocks": blocks })).collect();
    let bad_count = count(bad_blocks, "bad block");
    report.text += &format!("Checked   {}, with {bad_count}\n", size(checked_bytes));
    if lost_blocks > 0 {
        report.text += &format!("Lost      {}, which no copy had\n", count(lost_blocks, "block"));
    }
    if unbounded > 0 {
        let replicas = count(unbounded, "replica");
        report.text += &format!(
            "Unchecked the last appends to {replicas}, whose ends segment recovery finds\n"
        );
    }
    if !bad.is_empty() {
        let rows = bad.iter().map(|(id, blocks)| [id.clone(), blocks.to_string()]);
        report.text += &format!("\n{}", table(["CHUNK", ">BAD BLOCKS"], rows));
    }
    console.report(report.json, report.text)?;
    ensure!(
        bad.is_empty(),
        "the disk has {bad_count}; put it back in service, and `cairn scrub --wait` repairs them \
         from other copies"
    );
    Ok(())
}
