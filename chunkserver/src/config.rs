//! A ChunkServer's settings.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    /// Where others reach the node's fabric.
    pub address: SocketAddr,
    pub failure_domain: String,
    /// Whether `failure_domain` only stands in for a setting that is absent. The masters then put
    /// the node in one domain with the others of its `machine`.
    pub default_domain: bool,
    /// The same for all ChunkServers on one machine, or 0 if it is not known.
    pub machine: u64,
    /// Block devices, existing files or NVMe namespaces, dealt to the threads in turn.
    pub disks: Vec<PathBuf>,
    /// The most that the node fetches for repair while it, or a source, serves foreground I/O.
    pub repair_busy_bytes_per_second: u64,
    /// The same, otherwise.
    pub repair_idle_bytes_per_second: u64,
    /// How long a background pass over a disk takes. Zero turns it off.
    pub scrub_interval: Duration,
    /// The unit of allocation on a disk that is formatted from now on: a power of two.
    pub extent_bytes: u32,
    /// Whether disks are sparse files, to which freed space is given back. `None` asks the host's
    /// file system about each; a simulation has none, and so says which.
    pub sparse: Option<bool>,
    /// The most that one disk holds of appends in flight, and again of reads. More is refused.
    pub queue_bytes: usize,
    /// How much of large and background requests a device gets at once, each way, while there are
    /// small ones too. 0 turns scheduling off.
    pub device_queue_bytes: u64,
}

impl Config {
    pub fn new(name: String, address: SocketAddr, failure_domain: String) -> Self {
        Self {
            name,
            address,
            failure_domain,
            default_domain: false,
            machine: 0,
            disks: Vec::new(),
            repair_busy_bytes_per_second: 24 << 20,
            repair_idle_bytes_per_second: 400 << 20,
            scrub_interval: Duration::from_secs(7 * 24 * 3600),
            extent_bytes: cairn_ussfs::Options::default().extent_bytes,
            sparse: None,
            queue_bytes: 64 << 20,
            device_queue_bytes: 1 << 20,
        }
    }
}
