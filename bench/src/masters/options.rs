//! The options of `cairn bench masters`.

use std::{path::PathBuf, time::Duration};

use clap::value_parser;

use crate::measuring::parse_time;

#[derive(clap::Args)]
pub struct Options {
    /// Storage nodes, each with 12 disks
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u16).range(4..=2000))]
    pub nodes: u16,
    /// Chunks of 64 MiB in three copies; a million take about 1 GiB of memory for each master
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(1..=100_000_000))]
    pub chunks: u64,
    /// With 3 or more, a change of leader is measured too
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=9))]
    pub masters: u8,
    /// Where the masters keep their stores until the run ends [default: the temporary directory]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// How long the idle cluster, and then its repair, is watched
    #[arg(long, default_value = "5s", value_parser = parse_time)]
    pub time: Duration,
    /// The silence after which the masters take a node for dead
    #[arg(long, default_value = "2s", value_parser = parse_time)]
    pub dead_after: Duration,
}
