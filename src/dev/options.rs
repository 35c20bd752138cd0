//! The options of `cairn dev`.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use cairn_config::kinds::{parse_address, parse_rdma};
use cairn_config::{parse_size, show_size};
use cairn_security::Protection;
use clap::value_parser;

const DISK_MIN_BYTES: u64 = 128 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// Where the cluster lives [default: ~/.local/share/cairn/dev]
    #[arg(long)]
    pub dir: Option<PathBuf>,
    /// 1, 3 or 5 [default: 3]
    #[arg(long, value_name = "N", value_parser = parse_masters)]
    pub masters: Option<u8>,
    /// [default: 2]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=32))]
    pub blockservers: Option<u8>,
    /// Each is a failure domain, and three copies need three [default: 4]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(2..=32))]
    pub chunkservers: Option<u8>,
    /// The size of each ChunkServer's disk file [default: 8G]
    #[arg(long, value_name = "SIZE", value_parser = parse_disk_size)]
    pub disk_size: Option<u64>,
    /// Put a BlockServer in each ChunkServer's process, and the gateway in the first
    #[arg(long, conflicts_with = "blockservers")]
    pub converged: bool,
    /// Write the disk files out in full, for benchmarks
    #[arg(long)]
    pub preallocate: bool,
    /// Also serve NBD to your user over TCP at this loopback address, such as 127.0.0.1:10809
    #[arg(long, value_name = "ADDR", value_parser = parse_nbd)]
    pub nbd: Option<SocketAddr>,
    /// Put BlockServers and ChunkServers on these local addresses and their RDMA devices
    #[arg(long, value_name = "BLOCKSERVER_IP,CHUNKSERVER_IP", value_parser = parse_rdma)]
    pub rdma: Option<[IpAddr; 2]>,
    /// What protects the fabric's frames: connection, authenticated or encrypted
    #[arg(long, value_name = "MODE")]
    pub protection: Option<Protection>,
    /// Keep links on TCP, as between servers. The directory keeps this setting
    #[arg(long)]
    pub no_shared_memory: bool,
}

fn parse_masters(text: &str) -> Result<u8> {
    text.parse().ok().filter(|count| [1, 3, 5].contains(count)).context("use 1, 3 or 5 masters")
}

fn parse_disk_size(text: &str) -> Result<u64> {
    let bytes = parse_size(text)?;
    ensure!(bytes >= DISK_MIN_BYTES, "a disk needs at least {}", show_size(DISK_MIN_BYTES));
    Ok(bytes)
}

fn parse_nbd(text: &str) -> Result<SocketAddr> {
    let address = parse_address(text.trim())?;
    ensure!(
        address.ip().is_loopback(),
        "`cairn dev` listens on loopback only; use 127.0.0.1:{}, or run a gateway with `cairn node`",
        address.port()
    );
    Ok(address)
}
