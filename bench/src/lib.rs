//! The subcommands of `cairn bench`: measurements of this machine, which need no cluster. The
//! scripts beside this crate measure whole clusters.

mod coding;
mod disk;
mod fabric;
mod masters;
mod measuring;

use std::time::Duration;

use anyhow::Result;
use cairn_ops_cli::Console;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Measure latency, bandwidth and CPU time on each transport, the shared-link hand-off, and CRC32C
    Fabric(fabric::Options),
    /// Measure USSFS beside a file for each chunk
    Disk(disk::Options),
    /// Measure erasure coding on one core
    Coding {
        /// How long each measurement takes
        #[arg(long, default_value = "500ms", value_parser = measuring::parse_time)]
        time: Duration,
    },
    /// Measure masters of its own under a large cluster of simulated nodes
    Masters(masters::Options),
}

pub fn run(command: Command, start_driver: disk::StartDriver, console: Console) -> Result<()> {
    match command {
        Command::Fabric(options) => fabric::run(options, console),
        Command::Disk(options) => disk::run(&options, start_driver, console),
        Command::Coding { time } => coding::run(time, console),
        Command::Masters(options) => masters::run(&options, console),
    }
}
