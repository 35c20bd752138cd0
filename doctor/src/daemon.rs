//! The daemon whose host is checked, and the values that the checks read from sysfs.

use std::{
    fs,
    path::{Path, PathBuf},
    str::FromStr,
};

use cairn_fabric::RdmaConfig;
use cairn_reactor::RuntimeConfig;

/// What a daemon needs of its host.
pub struct Daemon {
    pub runtime: RuntimeConfig,
    /// How many threads the daemon would have and where, if it has a role that needs them.
    pub thread_plan: Option<String>,
    pub disks: Vec<PathBuf>,
    /// The size of the buffer pool, if any of `disks` needs SPDK.
    pub spdk_memory_bytes: usize,
    pub master_directory: Option<PathBuf>,
    pub rdma: Option<RdmaConfig>,
    pub watchdog: Option<cairn_watchdog::Config>,
}

/// The PCI address in a name such as `spdk://0000:5e:00.0/1`.
pub fn spdk_address(disk: &Path) -> Option<&str> {
    disk.to_str()?.strip_prefix("spdk://")?.split('/').next()
}

pub fn read_value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}
