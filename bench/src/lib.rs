//! The subcommands of `cairn bench`: measurements of this machine, which need no cluster. The
//! scripts beside this crate measure whole clusters.

mod coding;
mod disk;
mod fabric;
mod masters;

use std::{
    hint::black_box,
    net::IpAddr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use cairn_config::kinds::parse_rdma;
use cairn_fabric::Transport;
use cairn_ops_cli::{Console, table};
use cairn_protocol::{BLOCK_BYTES, crc32c};
use cairn_security::Protection;
use serde_json::json;

use self::fabric::{FabricBench, LARGE_BYTES, Measurement};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure latency, bandwidth and CPU time on each transport, the shared-link hand-off, and CRC32C
    Fabric {
        /// Also measure RDMA, from the NIC of the first local address to that of the second
        #[arg(long, value_name = "IP,IP", value_parser = parse_rdma)]
        rdma: Option<[IpAddr; 2]>,
        /// How long each measurement takes
        #[arg(long, default_value = "500ms", value_parser = parse_time)]
        time: Duration,
        /// Let idle threads sleep, as a storage node's do unless `spin` is set
        #[arg(long)]
        sleep: bool,
        /// Measure TCP and RDMA under each of these: connection, authenticated or encrypted
        #[arg(long, value_name = "MODE,...", value_delimiter = ',', default_value = "encrypted")]
        protection: Vec<Protection>,
    },
    /// Measure USSFS beside a file for each chunk
    Disk(disk::Options),
    /// Measure erasure coding on one core
    Coding {
        /// How long each measurement takes
        #[arg(long, default_value = "500ms", value_parser = parse_time)]
        time: Duration,
    },
    /// Measure masters of its own under a large cluster of simulated nodes
    Masters(masters::Options),
}

fn parse_time(text: &str) -> Result<Duration> {
    let time = cairn_config::parse_duration(text).map_err(|error| anyhow!("{error}"))?;
    let range = Duration::from_millis(10)..=Duration::from_secs(60);
    ensure!(range.contains(&time), "give from 10ms to 60s");
    Ok(time)
}

/// In bytes a second, over blocks that stay in the cache as those of a request do.
fn crc_rate(time: Duration) -> f64 {
    let mut blocks = vec![0; 16 * BLOCK_BYTES];
    fastrand::fill(&mut blocks);
    let (began, mut bytes) = (Instant::now(), 0);
    while began.elapsed() < time {
        for block in blocks.chunks(BLOCK_BYTES).cycle().take(1024) {
            black_box(crc32c(black_box(block)));
            bytes += block.len();
        }
    }
    bytes as f64 / began.elapsed().as_secs_f64()
}

fn rounded(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

/// `start_driver` makes a disk usable, which for an NVMe namespace takes SPDK.
pub fn run(command: Command, start_driver: fn(&Path) -> Result<()>, json: bool) -> Result<()> {
    let (rdma, time, sleep, protection) = match command {
        Command::Fabric { rdma, time, sleep, protection } => (rdma, time, sleep, protection),
        Command::Disk(options) => return disk::run(&options, start_driver, json),
        Command::Coding { time } => return coding::run(time, json),
        Command::Masters(options) => return masters::run(&options, json),
    };
    cairn_process::log_to_stderr("error", false)?;
    let bench = FabricBench { time, polls: !sleep, protection: Protection::Connection };
    let mut results = Vec::new();
    for transport in [Transport::Memory, Transport::SharedMemory] {
        results.push((transport, bench.protection, bench.measure(transport, None)?));
    }
    let hand_off_us = rounded(bench.hand_off_us()?);
    for (transport, nics) in
        [(Transport::Tcp, None)].into_iter().chain(rdma.map(|_| (Transport::Rdma, rdma)))
    {
        for &protection in &protection {
            results.push((
                transport,
                protection,
                FabricBench { protection, ..bench }.measure(transport, nics)?,
            ));
        }
    }
    let crc_gb = rounded(crc_rate(time) / 1e9);

    let bytes_per_second =
        |measured: &Measurement| measured.large.calls_per_second * LARGE_BYTES as f64;
    let items = results.iter().map(|(transport, protection, measured)| {
        json!({
            "transport": transport.name(),
            "protection": protection.name(),
            "latency_p50_us": rounded(measured.median_us),
            "latency_p99_us": rounded(measured.p99_us),
            "calls_per_s": measured.small.calls_per_second.round(),
            "bytes_per_s": bytes_per_second(measured).round(),
            "cpu_us_per_4k": rounded(measured.small.cpu_us),
            "cpu_us_per_1m": rounded(measured.large.cpu_us),
        })
    });
    let row = |(transport, protection, measured): &(Transport, Protection, Measurement)| {
        [
            match protection {
                Protection::Connection => transport.to_string(),
                protected => format!("{transport}, {protected}"),
            },
            format!("{:.1} us", measured.median_us),
            format!("{:.1} us", measured.p99_us),
            format!("{:.0}/s", measured.small.calls_per_second),
            format!("{:.1} us", measured.small.cpu_us),
            format!("{:.2} GB/s", bytes_per_second(measured) / 1e9),
            format!("{:.0} us", measured.large.cpu_us),
        ]
    };
    let titles = [
        "TRANSPORT",
        ">4K MEDIAN",
        ">4K P99",
        ">4K, 32 DEEP",
        ">CPU EACH",
        ">1M, 8 DEEP",
        ">CPU EACH",
    ];
    let mut text = table(titles, results.iter().map(row));
    if rdma.is_none() {
        text += "RDMA is measured with --rdma IP,IP.\n";
    }
    text += &format!(
        "\nShared-link hand-off: {hand_off_us} us each way\nCRC32C of 4 KiB: {crc_gb} GB/s\n"
    );
    let report = json!({
        "polling": !sleep,
        "transports": items.collect::<Vec<_>>(),
        "hand_off_us": hand_off_us,
        "crc32c_gb_per_s": crc_gb,
    });
    Console::new(json).report(report, text)
}
