//! The reactor's disks on SPDK's NVMe driver, without the kernel.
//!
//! This crate owns SPDK's environment, the controllers and their queue pairs. It must not know
//! what a disk holds. After [`start`], `Disk::open` takes names such as `spdk://0000:5e:00.0/1`.
//!
//! An open namespace has a queue pair for each thread that uses it, without locks. A controller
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

use std::sync::{LazyLock, OnceLock, mpsc};
use std::thread;

use cairn_reactor::disk::{NvmeName, OpenError, device};
pub use env::{Config, restore_sigbus};
use host::Host;

static LAUNCHED: OnceLock<Result<(), String>> = OnceLock::new();

/// Checks that the host lets this process drive `disks`, and starts SPDK unless there are none.
/// This blocks, and must come before anything pins buffers. Only the first call's `config` counts.
pub fn start(config: &Config, disks: &[NvmeName]) -> Result<(), OpenError> {
    let Some(first) = disks.first() else { return Ok(()) };
    if cfg!(feature = "link") {
        disks.iter().try_for_each(registry::check)?;
        let launched = LAUNCHED.get_or_init(|| launch(*config)).clone();
        launched.map_err(|cause| registry::setup_error(first, cause))?;
        device::set_opener(namespace::open);
        Ok(())
    } else {
        Err(OpenError::NoSpdk(first.to_path()))
    }
}

/// Starts SPDK's thread, which goes on to watch the controllers.
fn launch(config: Config) -> Result<(), String> {
    Host::real().require_huge_pages(config.memory_bytes + env::OWN_BYTES)?;
    LazyLock::force(&metrics::METRICS);
    let (report, reported) = mpsc::channel();
    // DPDK takes control of the thread that starts it, so it gets a thread of its own.
    let run = move || {
        let started = env::start(config);
        report.send(started.clone()).ok();
        if started.is_ok() {
            registry::watch();
        }
    };
    let spawned = thread::Builder::new().name("spdk".into()).spawn(run);
    spawned.map_err(|why| format!("a thread cannot be started ({why}); check ulimit -u"))?;
    reported.recv().expect("SPDK's thread panicked")
}
