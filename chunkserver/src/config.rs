//! A ChunkServer's settings.

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cairn_protocol::wire::BODY_MAX_BYTES;
use cairn_ussfs::Options;

/// The settings of one node's ChunkServer.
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
    /// Block devices, existing files or NVMe namespaces, spread evenly over the workers.
    pub disks: Vec<PathBuf>,
    /// Each thread's NUMA node, if the threads are bound to nodes, and a way to find a disk's.
    pub thread_nodes: Vec<u32>,
    pub node_of_disk: fn(&Path) -> Option<u32>,
    /// The process has no other role, so a mistake in a new node's `disks` may stop it.
    pub is_only_role: bool,
    /// The most that the node fetches for repair while it, or a source, serves foreground I/O.
    /// `None` adapts the rate to each disk's latency.
    pub repair_busy_bytes_per_second: Option<u64>,
    /// The most that the node fetches for repair at any other time.
    pub repair_idle_bytes_per_second: u64,
    /// How long a background scrub of a disk takes. Zero turns it off.
    pub scrub_interval: Duration,
    /// The unit of allocation on a disk that is formatted from now on: a power of two.
    pub extent_bytes: u32,
    /// Whether disks are sparse files, in which holes are punched for freed space. `None` asks the
    /// host's file system about each. A simulation has no file system, and so sets this.
    pub sparse: Option<bool>,
    /// Whether free space on devices is discarded.
    pub discard: bool,
    /// The most bytes of appends in flight on one disk, and likewise of reads. More is refused.
    pub queue_bytes: usize,
    /// How much of large and background requests a device gets at once, in each direction, while
    /// there are small ones too. 0 turns scheduling off.
    pub device_queue_bytes: u64,
}

impl Config {
    /// The most disks that the masters accept from one node.
    pub const DISKS_MAX: usize = 1024;

    pub fn new(name: String, address: SocketAddr, failure_domain: String) -> Self {
        Self {
            name,
            address,
            failure_domain,
            default_domain: false,
            machine: 0,
            disks: Vec::new(),
            thread_nodes: Vec::new(),
            node_of_disk: |_| None,
            is_only_role: true,
            repair_busy_bytes_per_second: None,
            repair_idle_bytes_per_second: 400 << 20,
            scrub_interval: Duration::from_secs(7 * 24 * 3600),
            extent_bytes: Options::default().extent_bytes,
            sparse: None,
            discard: true,
            queue_bytes: 64 << 20,
            device_queue_bytes: 1 << 20,
        }
    }

    /// `queue_bytes`, but enough for the largest request.
    pub(crate) fn budget_bytes(&self) -> usize {
        self.queue_bytes.max(BODY_MAX_BYTES)
    }

    pub(crate) fn numa_node(&self, disk: &Path) -> Option<u32> {
        if self.thread_nodes.is_empty() { None } else { (self.node_of_disk)(disk) }
    }

    pub(crate) fn mount_options(&self, path: &Path) -> Options {
        let (sparse, is_device) = match self.sparse {
            Some(sparse) => (sparse, !sparse),
            None => match path.metadata() {
                Ok(file) if file.is_file() => (file.blocks() * 512 < file.len(), false),
                _ => (false, true),
            },
        };
        let discard = is_device && self.discard;
        Options { extent_bytes: self.extent_bytes, sparse, discard, format_blank: true }
    }
}
