//! `cairn bench`: runs a workload on a volume through the native client, and again through NBD.

mod job;
mod latencies;
mod nbd;

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cairn_admin::{Admin, DataPath, Observer, token, unless_cancelled, volume::Layout};
use cairn_protocol::pb;
use cairn_reactor::{now, sleep, spawn};
use serde_json::{Value, json};

use self::job::{Job, JobResult, Pattern};
use self::latencies::{duration, log2_buckets, mean_us, plot};
pub use self::nbd::NbdClient;
use crate::console::{Console, confirm, note};
use crate::render::{escape_error, size, table};
use crate::{cancel_on_signal, parse, progress::ProgressLine};

const SECTOR_BYTES: u64 = 512;
const BLOCK_BYTES_MAX: u64 = 4 << 20;
const IN_FLIGHT_BYTES_MAX: u64 = 256 << 20;
const TIME_MAX: Duration = Duration::from_secs(24 * 3600);
const SCRATCH_BYTES: u64 = 256 << 20;
/// A gateway detaches a volume shortly after its last connection closes.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// A workload to run on a volume.
#[derive(Debug, clap::Args)]
pub struct Workload {
    /// The volume, or NAME@SNAPSHOT [default: a temporary one, which is filled first]
    #[arg(long, value_name = "NAME", value_parser = parse::volume_or_snapshot)]
    volume: Option<String>,
    /// What each request does, and where
    #[arg(long, value_enum, default_value = "randread", ignore_case = true)]
    pattern: Pattern,
    /// The length of a request, up to 4M
    #[arg(long, value_name = "SIZE", default_value = "4K", value_parser = cairn_config::parse_size)]
    block: u64,
    /// Requests in flight
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=1024))]
    depth: u16,
    /// How long each client, native and NBD, is measured
    #[arg(long, default_value = "5s", value_parser = cairn_config::parse_duration)]
    time: Duration,
    /// How much of the volume to use, from its start [default: all, or 256M of a temporary one]
    #[arg(long, value_parser = cairn_config::parse_size)]
    size: Option<u64>,
    /// The socket of a gateway of this cluster, which attaches the volume [default: nbd.sock beside
    /// the configuration, but not for reading a named volume]
    #[arg(long, value_name = "PATH")]
    nbd: Option<PathBuf>,
    /// Measure the native client alone
    #[arg(long, conflicts_with = "nbd")]
    no_nbd: bool,
    /// Overwrite the named volume without asking
    #[arg(long)]
    yes: bool,
}

impl Workload {
    /// `directory` holds the configuration file, and perhaps a gateway's `nbd.sock`.
    pub fn run(self, admin: &Admin, directory: &Path, console: Console) -> Result<()> {
        self.check()?;
        self.measure_and_report(admin, directory, console).map_err(escape_error)
    }

    fn measure_and_report(self, admin: &Admin, directory: &Path, console: Console) -> Result<()> {
        // A gateway attaches the volumes that it serves, which a read test must not do to a user's.
        let reads_user_volume =
            !self.pattern.writes() && self.volume.as_ref().is_some_and(|name| !name.contains('@'));
        let default_socket = Some(directory.join("nbd.sock"))
            .filter(|path| !self.no_nbd && !reads_user_volume && UnixStream::connect(path).is_ok());
        let socket = self.nbd.clone().or(default_socket);
        let name = self.volume.clone().unwrap_or_else(|| format!("bench-{:08x}", token() >> 32));
        if self.volume.is_some() && self.pattern.writes() {
            ensure!(!name.contains('@'), "a snapshot cannot be written; choose a read pattern");
            admin.volume(&name)?;
            confirm(&format!("overwrite {name} with random data"), self.yes)?;
        }
        if reads_user_volume {
            let volume = admin.volume(&name)?;
            if volume.used_bytes < self.size.unwrap_or(volume.size_bytes) / 2 {
                note("Most of this volume is unwritten, and reads of that part reach no disk.");
            }
        }
        let progress = ProgressLine::default();
        cancel_on_signal(progress.cancellation())?;
        if self.volume.is_none() {
            let size_bytes = self.size.unwrap_or(SCRATCH_BYTES);
            let free_bytes = admin.call(pb::GetStatus {})?.usable_free_bytes;
            let [wanted, free] = [size_bytes, free_bytes].map(size);
            let fits = size_bytes <= free_bytes / 2;
            ensure!(fits, "{wanted} is over half of the cluster's free {free}; lower --size");
            admin.call(Layout::default().request(&name, size_bytes)?)?;
        }
        let outcomes = admin.on_data_path(async |path| {
            let queue = path.open(&name).await?;
            let _heartbeat = spawn(path.client.heartbeat()).abort_on_drop();
            let measuring = self.measure(&path, &queue, &name, socket.as_deref());
            let outcomes = unless_cancelled(progress.cancellation(), measuring).await;
            // If this fails, the next command on the volume says what to do.
            let _ = queue.volume().detach().await;
            if self.volume.is_none() {
                await_release(&path, &name).await;
            }
            outcomes
        });
        if self.volume.is_none() {
            admin.clean_up(&name, &progress);
        }
        let (native, nbd) = outcomes?;
        console.report(self.json(&native, nbd.as_ref()), self.text(&native, nbd.as_ref()))
    }

    fn check(&self) -> Result<()> {
        ensure!(
            (1..=BLOCK_BYTES_MAX).contains(&self.block) && self.block.is_multiple_of(SECTOR_BYTES),
            "--block must be a multiple of 512 bytes, up to 4M"
        );
        ensure!(
            self.block * u64::from(self.depth) <= IN_FLIGHT_BYTES_MAX,
            "more than 256M would be in flight; lower --depth or --block"
        );
        ensure!(!self.time.is_zero() && self.time <= TIME_MAX, "--time must be above 0, up to 24h");
        ensure!(self.size.is_none_or(|size| size >= self.block), "--size is less than --block");
        Ok(())
    }

    async fn measure(
        &self,
        path: &DataPath,
        queue: &cairn_client::Queue,
        name: &str,
        socket: Option<&Path>,
    ) -> Result<(JobResult, Option<JobResult>)> {
        let volume = queue.volume();
        let span_bytes = self.size.unwrap_or(volume.size_bytes());
        ensure!(
            (self.block..=volume.size_bytes()).contains(&span_bytes),
            "{name} has only {}; lower --size or --block",
            size(volume.size_bytes())
        );
        let job =
            Job { pattern: self.pattern, block_bytes: self.block, depth: self.depth, span_bytes };
        if self.volume.is_none() || self.pattern.writes() {
            volume.attach(&path.fabric).await?;
        }
        // Fill first: unwritten blocks are read without a request, and a first write opens its
        // segment.
        if self.volume.is_none() {
            job::fill(queue, span_bytes).await?;
        }
        let native = job.run("native", queue, self.time).await?;
        let Some(socket) = socket else { return Ok((native, None)) };
        // Write a marker to check the export by: another cluster may have a volume of the same
        // name.
        let mark = self.pattern.writes().then(|| job::random_data(SECTOR_BYTES));
        if let Some(mark) = &mark {
            queue.write(0, mark.clone()).await?;
        }
        volume.detach().await?;
        let advice = "name a gateway with --nbd, or add --no-nbd";
        let nbd = NbdClient::connect(socket, name, volume.size_bytes(), mark).await;
        let nbd = nbd.with_context(|| format!("cannot use {name} through {socket:?}; {advice}"))?;
        let outcome = job.run("NBD", &nbd, self.time).await?;
        nbd.disconnect().await;
        Ok((native, Some(outcome)))
    }

    fn json(&self, native: &JobResult, nbd: Option<&JobResult>) -> Value {
        let to_json = |JobResult { latencies, iops }: &JobResult| {
            let rows = log2_buckets(latencies)
                .map(|(end_us, requests)| json!({ "below_us": end_us, "requests": requests }));
            json!({
                "requests": latencies.len(),
                "iops": iops.round(),
                "bytes_per_s": (iops * self.block as f64).round(),
                "mean_us": mean_us(latencies),
                "p50_us": latencies.value_at_quantile(0.5),
                "p99_us": latencies.value_at_quantile(0.99),
                "p999_us": latencies.value_at_quantile(0.999),
                "max_us": latencies.max(),
                "histogram": rows.collect::<Vec<_>>(),
            })
        };
        json!({
            "pattern": self.pattern.name(),
            "block_bytes": self.block,
            "depth": self.depth,
            "native": to_json(native),
            "nbd": nbd.map(to_json),
        })
    }

    fn text(&self, native: &JobResult, nbd: Option<&JobResult>) -> String {
        let runs = [Some(("native", native)), nbd.map(|nbd| ("NBD", nbd))];
        let rows = runs.iter().flatten().map(|&(label, outcome)| {
            let at = |quantile| duration(outcome.latencies.value_at_quantile(quantile));
            [
                label.to_owned(),
                format!("{:.0}", outcome.iops),
                format!("{:.1}", outcome.iops * self.block as f64 / f64::from(1 << 20)),
                duration(mean_us(&outcome.latencies)),
                at(0.5),
                at(0.99),
                at(0.999),
                at(1.0),
            ]
        });
        let titles = ["CLIENT", ">IOPS", ">MiB/s", ">MEAN", ">P50", ">P99", ">P99.9", ">MAX"];
        let (pattern, block) = (self.pattern.name(), size(self.block));
        let mut text = format!("{pattern} of {block}, {} deep\n\n", self.depth);
        text += &table(titles, rows);
        for (label, outcome) in runs.iter().flatten() {
            text += &format!("\nLatency, {label}\n{}", plot(&outcome.latencies));
        }
        let Some(nbd) = nbd else {
            return text + "\nTo see what NBD costs, name a gateway's socket with --nbd.";
        };
        let [direct, served] = [native, nbd].map(|it| mean_us(&it.latencies));
        format!(
            "{text}\nNBD has {:.0}% of the native IOPS, and takes {} {} for a request.",
            nbd.iops * 100.0 / native.iops,
            duration(served.abs_diff(direct)),
            if served >= direct { "more" } else { "less" },
        )
    }
}

async fn await_release(path: &DataPath, name: &str) {
    let began = now();
    while began.elapsed() < RELEASE_TIMEOUT
        && let Ok(volume) = path.call(pb::GetVolume { name: name.to_owned() }).await
        && !volume.holder.is_empty()
    {
        sleep(Duration::from_millis(20)).await;
    }
}
