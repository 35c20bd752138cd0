//! `cairn bench fabric`: compares the transports, and their modes of protection.

mod calls;

use std::{hint::black_box, net::IpAddr, time::Duration};

use anyhow::Result;
use cairn_config::kinds::parse_rdma;
use cairn_fabric::Transport;
use cairn_ops_cli::{Console, table};
use cairn_protocol::{BLOCK_BYTES, crc32c};
use cairn_security::Protection;
use serde_json::json;

use self::calls::{FabricBench, LARGE_BYTES, Measurement};
use crate::measuring::{parse_time, random_data, rate, rounded};

const TITLES: [&str; 7] =
    ["TRANSPORT", ">4K MEDIAN", ">4K P99", ">4K, 32 DEEP", ">CPU EACH", ">1M, 8 DEEP", ">CPU EACH"];

#[derive(clap::Args)]
pub struct Options {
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
}

/// In bytes a second, over blocks that stay in the cache as those of a request do.
fn crc_rate(time: Duration) -> f64 {
    const BLOCKS_PER_RUN: usize = 1024;
    let blocks = random_data(16 * BLOCK_BYTES);
    let runs = rate(time, || {
        for block in blocks.chunks(BLOCK_BYTES).cycle().take(BLOCKS_PER_RUN) {
            black_box(crc32c(black_box(block)));
        }
    });
    runs * (BLOCKS_PER_RUN * BLOCK_BYTES) as f64
}

pub fn run(Options { rdma, time, sleep, protection }: Options, console: Console) -> Result<()> {
    cairn_process::log_to_stderr("error", false)?;
    let bench = FabricBench { time, polls: !sleep, protection: Protection::Connection };
    let (mut items, mut rows) = (Vec::new(), Vec::new());
    let mut measure = |transport: Transport, protection, nics| {
        let Measurement { median_us, p99_us, small, large } =
            FabricBench { protection, ..bench }.measure(transport, nics)?;
        let bytes_per_second = large.calls_per_second * LARGE_BYTES as f64;
        items.push(json!({
            "transport": transport.name(),
            "protection": protection.name(),
            "latency_p50_us": rounded(median_us),
            "latency_p99_us": rounded(p99_us),
            "calls_per_s": small.calls_per_second.round(),
            "bytes_per_s": bytes_per_second.round(),
            "cpu_us_per_4k": rounded(small.cpu_us),
            "cpu_us_per_1m": rounded(large.cpu_us),
        }));
        rows.push([
            match protection {
                Protection::Connection => transport.to_string(),
                protected => format!("{transport}, {protected}"),
            },
            format!("{median_us:.1} us"),
            format!("{p99_us:.1} us"),
            format!("{:.0}/s", small.calls_per_second),
            format!("{:.1} us", small.cpu_us),
            format!("{:.2} GB/s", bytes_per_second / 1e9),
            format!("{:.0} us", large.cpu_us),
        ]);
        anyhow::Ok(())
    };
    measure(Transport::Memory, bench.protection, None)?;
    measure(Transport::SharedMemory, bench.protection, None)?;
    let hand_off_us = rounded(bench.hand_off_us()?);
    protection.iter().try_for_each(|&mode| measure(Transport::Tcp, mode, None))?;
    if rdma.is_some() {
        protection.iter().try_for_each(|&mode| measure(Transport::Rdma, mode, rdma))?;
    }
    let crc_gb = rounded(crc_rate(time) / 1e9);

    let mut text = table(TITLES, rows);
    if rdma.is_none() {
        text += "RDMA is measured with --rdma IP,IP.\n";
    }
    text += &format!("\nShared-link hand-off: {hand_off_us} us each way\n");
    text += &format!("CRC32C of 4 KiB: {crc_gb} GB/s\n");
    let report = json!({
        "polling": !sleep,
        "transports": items,
        "hand_off_us": hand_off_us,
        "crc32c_gb_per_s": crc_gb,
    });
    console.report(report, text)
}
