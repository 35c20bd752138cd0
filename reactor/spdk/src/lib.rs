//! The reactor's disks on SPDK's NVMe driver, without the kernel.
//!
//! This crate owns SPDK's environment, the controllers and their queue pairs. It must not know
//! what a disk holds. After [`start`], `Disk::open` takes names such as `spdk://0000:5e:00.0/1`.
//!
//! An open namespace has a queue pair that only its thread touches, without locks. A controller
//! that hangs, is reset or is removed stays failed: its write cache may have been lost, and the
//! layer above must learn of that.

mod caps;
mod controller;
mod env;
mod host;
mod metrics;
mod namespace;
mod queue;
mod registry;
mod sys;

use std::time::Duration;

use cairn_reactor::disk::{NvmeName, OpenError, device};
pub use env::restore_sigbus;

/// Settings for all of a process's SPDK disks.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// The size of the buffer pool, which comes out of huge pages.
    pub memory_bytes: usize,
    /// How many reactors share the pool.
    pub threads: usize,
    /// How long a command may take before its controller is marked as failed.
    pub timeout: Duration,
}

impl Default for Config {
    /// Enough for a tool that works on one disk.
    fn default() -> Self {
        Self { memory_bytes: 32 << 20, threads: 1, timeout: Duration::from_secs(30) }
    }
}

/// Checks that the host lets this process drive `disks`, and starts SPDK unless there are none.
/// This blocks, and must come before anything pins buffers. Only the first call's `config` counts.
pub fn start(config: &Config, disks: &[NvmeName]) -> Result<(), OpenError> {
    let Some(first) = disks.first() else { return Ok(()) };
    if cfg!(feature = "link") {
        disks.iter().try_for_each(registry::check)?;
        env::start(config).map_err(|cause| setup_error(first, cause))?;
        device::set_opener(namespace::open);
        Ok(())
    } else {
        Err(OpenError::NoSpdk(first.to_path()))
    }
}

fn setup_error(name: &NvmeName, cause: String) -> OpenError {
    OpenError::Nvme { path: name.to_path(), cause, broken: false }
}
