//! `cairn bench disk`: compares USSFS with a file for each chunk.

mod jobs;
mod stores;

use std::{
    cell::Cell,
    fs::File,
    io::Write,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use cairn_admin::{CancellationToken, unless_cancelled};
use cairn_config::{kinds::parse_disk, parse_size};
use cairn_ops_cli::{Console, cancel_on_signal, table};
use cairn_protocol::{CHUNK_MAX_BYTES, ClusterId};
use cairn_reactor::try_block_on;
use cairn_ussfs::{OfflineDisk, Ussfs};
use serde_json::json;

use self::{
    jobs::{DEPTH_MAX, DiskBench, FILL_BYTES, Job, Measurement},
    stores::{DirectFiles, UssfsChunks},
};
use crate::measuring::{parse_time, random_data, rounded};

/// A reserved ID, so that no cluster mounts the disk of an interrupted run, and no run mounts a
/// cluster's disk.
const CLUSTER: ClusterId = ClusterId(u64::MAX);
const EXT4_MAGIC: rustix::fs::FsWord = 0xef53;
const STORES: [&str; 3] = ["ussfs", "direct_files", "plain_files"];
const JOBS: [Job; 8] = [
    Job { appends: true, bytes: 4 << 10, depth: 1 },
    Job { appends: true, bytes: 4 << 10, depth: DEPTH_MAX },
    Job { appends: true, bytes: 128 << 10, depth: 1 },
    Job { appends: true, bytes: 128 << 10, depth: 8 },
    Job { appends: false, bytes: 4 << 10, depth: 1 },
    Job { appends: false, bytes: 4 << 10, depth: DEPTH_MAX },
    Job { appends: false, bytes: 128 << 10, depth: 1 },
    Job { appends: false, bytes: 128 << 10, depth: 8 },
];

/// Makes a disk usable, which for an NVMe namespace takes SPDK.
pub type StartDriver = fn(&Path) -> Result<()>;

#[derive(clap::Args)]
pub struct Options {
    /// A directory on the file system to compare with. What is made there is removed
    directory: PathBuf,
    /// A blank disk for USSFS, which is left formatted [default: a file in the directory]
    #[arg(long, value_parser = parse_disk)]
    disk: Option<PathBuf>,
    /// How much of its disk USSFS uses. The files take up to as much again
    #[arg(long, default_value = "1G", value_parser = parse_space)]
    size: u64,
    /// How long each measurement takes
    #[arg(long, default_value = "1s", value_parser = parse_time)]
    time: Duration,
    /// How many measurements each median is of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

fn parse_space(text: &str) -> Result<u64> {
    let bytes = parse_size(text)?;
    ensure!((64 << 20..=4 << 30).contains(&bytes), "give from 64M to 4G");
    Ok(bytes)
}

/// An unlinked file to use as a disk, written in full so that its file system has nothing left to
/// allocate.
fn make_disk_file(directory: &Path, size_bytes: u64) -> Result<File> {
    let (mut file, pattern) = (tempfile::tempfile_in(directory)?, random_data(FILL_BYTES as usize));
    let (zeros, pieces) = (vec![0; pattern.len()], size_bytes / u64::from(FILL_BYTES));
    for nth in 0..pieces {
        // A blank disk has zeros at both ends. Elsewhere use data, since a thin device may not
        // store zeros.
        file.write_all(if nth == 0 || nth == pieces - 1 { &zeros } else { &pattern })?;
    }
    file.sync_all()?;
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed)?;
    Ok(file)
}

fn median(samples: &[Measurement]) -> Measurement {
    let of = |field: fn(&Measurement) -> f64| {
        let mut values: Vec<_> = samples.iter().map(field).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    Measurement { iops: of(|it| it.iops), cpu_us: of(|it| it.cpu_us) }
}

/// For each job, the median measurement of each of the [`STORES`] that takes part.
async fn measure(
    options: &Options,
    disk: &Path,
    directory: &Path,
) -> Result<Vec<Vec<Measurement>>> {
    let fs = Ussfs::mount(disk, CLUSTER, cairn_ussfs::Options::default()).await?;
    ensure!(fs.alignment_bytes() <= 4096, "the blocks of {disk:?} are too large for 4 KiB appends");
    ensure!(fs.capacity_bytes() >= options.size / 8 * 7, "{disk:?} is too small; lower --size");
    fs.list().into_iter().try_for_each(|(id, _)| fs.delete(id))?;
    // Half of the space is appended to, and a quarter is read.
    let chunk_bytes = u32::try_from(options.size / 64)?.min(CHUNK_MAX_BYTES);
    let bench =
        DiskBench { time: options.time, chunk_bytes: chunk_bytes - chunk_bytes % FILL_BYTES };
    let ussfs = UssfsChunks { fs, created: Cell::new(0) };
    let files = DirectFiles { directory, created: Cell::new(0) };
    let filled = (bench.fill(&ussfs).await?, bench.fill(&files).await?);
    // One store's deferred work must not be charged to the next.
    let sync_all = async || {
        ussfs.fs.sync().await?;
        anyhow::Ok(File::open(directory)?.sync_all()?)
    };
    let mut results = Vec::new();
    for job in JOBS {
        let mut samples = vec![Vec::new(); if job.appends { 3 } else { 2 }];
        for store in (0..options.rounds).flat_map(|_| 0..3) {
            sync_all().await?;
            let measured = match (job.appends, store) {
                (true, 0) => bench.append(&ussfs, job).await,
                (true, 1) => bench.append(&files, job).await,
                (true, _) => bench.append_buffered(directory, job),
                (false, 0) => bench.read(&ussfs, &filled.0, job).await,
                (false, 1) => bench.read(&files, &filled.1, job).await,
                // Reads through the page cache would not reach the disk.
                (false, _) => continue,
            };
            samples[store].push(measured?);
        }
        results.push(samples.iter().map(|samples| median(samples)).collect());
    }
    Ok(results)
}

/// Reformats the disk so that any cluster can use it, unless it was not the benchmark's.
async fn release(disk: &Path) -> Result<()> {
    let disk = OfflineDisk::open(disk)?;
    if disk.read().await?.is_some_and(|contents| contents.cluster == Some(CLUSTER)) {
        disk.format(cairn_ussfs::Options::default().extent_bytes).await?;
    }
    Ok(())
}

pub fn run(options: &Options, start_driver: StartDriver, console: Console) -> Result<()> {
    cairn_process::log_to_stderr("warn", false)?;
    let cancel = CancellationToken::new();
    cancel_on_signal(&cancel)?;
    let scratch = tempfile::Builder::new().prefix("cairn-bench-").tempdir_in(&options.directory);
    let scratch = scratch.with_context(|| format!("cannot write in {:?}", options.directory))?;
    let (disk, _file) = match &options.disk {
        Some(disk) => (disk.clone(), None),
        None => {
            let file =
                make_disk_file(scratch.path(), options.size).context("cannot make USSFS's file")?;
            (format!("/proc/self/fd/{}", file.as_raw_fd()).into(), Some(file))
        }
    };
    start_driver(&disk)?;
    let results = try_block_on(unless_cancelled(&cancel, measure(options, &disk, scratch.path())));
    let released = if options.disk.is_some() { try_block_on(release(&disk))? } else { Ok(()) };
    let results = results??;
    released?;

    let (mut items, mut rows) = (Vec::new(), Vec::new());
    for (Job { appends, bytes, depth }, measured) in JOBS.into_iter().zip(results) {
        let name = format!("{}-{}k-q{depth}", if appends { "append" } else { "read" }, bytes >> 10);
        let best = measured[1..].iter().map(|it| it.iops).fold(0.0, f64::max);
        let ratio = format!("{:.2}", measured[0].iops / best);
        let (mut item, mut cells) = (json!({ "job": name }), STORES.map(|_| String::new()));
        for (nth, Measurement { iops, cpu_us }) in measured.into_iter().enumerate() {
            item[STORES[nth]] = json!({ "iops": rounded(iops), "cpu_us": rounded(cpu_us) });
            cells[nth] = format!("{iops:.0}/s, {cpu_us:.0} us");
        }
        let [ussfs, direct, plain] = cells;
        items.push(item);
        rows.push([name, ussfs, direct, plain, ratio]);
    }
    let is_ext4 = rustix::fs::statfs(scratch.path())?.f_type == EXT4_MAGIC;
    let text = format!(
        "{}\nEach cell has IOPS, and the machine's CPU time for one I/O. The ratio is USSFS's IOPS to \
         the\nbetter of the others. The files are {}on ext4.\n",
        table(["JOB", ">USSFS", ">DIRECT FILES", ">PLAIN FILES", ">RATIO"], rows),
        if is_ext4 { "" } else { "not " }
    );
    console.report(json!({ "ext4": is_ext4, "jobs": items }), text)
}
