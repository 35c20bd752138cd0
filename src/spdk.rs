//! The one place that knows whether this build has SPDK.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use cairn_reactor::disk::{NvmeName, OpenError};

/// The section `[spdk]`.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub memory_bytes: usize,
    pub timeout: Duration,
}

impl Default for Settings {
    /// For a command that works on one disk.
    fn default() -> Self {
        Self { memory_bytes: 32 << 20, timeout: Duration::from_secs(30) }
    }
}

/// Those of `disks` that need SPDK. Fails if there are any and this build lacks SPDK.
pub fn namespaces(disks: &[PathBuf]) -> Result<Vec<NvmeName>> {
    let names = disks.iter().filter_map(|path| NvmeName::of(path).transpose());
    let names = names.collect::<Result<Vec<_>, _>>()?;
    match names.first() {
        Some(name) if !cfg!(feature = "spdk") => Err(OpenError::NoSpdk(name.to_path()).into()),
        _ => Ok(names),
    }
}

/// Lets `threads` reactors open `disks`. It must come before RDMA, which then shares SPDK's pool.
pub fn start(settings: Settings, threads: usize, disks: &[PathBuf]) -> Result<()> {
    let (names, Settings { memory_bytes, timeout }) = (namespaces(disks)?, settings);
    if !names.is_empty() {
        tracing::info!(memory_bytes, threads, ?timeout, "starting SPDK");
        #[cfg(feature = "spdk")]
        cairn_spdk::start(&cairn_spdk::Config { memory_bytes, threads, timeout }, &names)?;
    }
    Ok(())
}

/// [`start`] for a command that works on one disk.
pub fn start_for_disk(disk: &Path) -> Result<()> {
    start(Settings::default(), 1, &[disk.into()])
}

/// Removes the SIGBUS handler that SPDK installs when it is loaded, for a process that maps guest
/// memory and does not use SPDK.
pub fn restore_sigbus() {
    #[cfg(feature = "spdk")]
    cairn_spdk::restore_sigbus();
}
