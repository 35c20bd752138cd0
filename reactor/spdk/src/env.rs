//! SPDK's environment, which a process starts once, and the buffer pool in its huge pages.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, io, mem, ptr, slice};

use cairn_reactor::{ALIGNMENT_BYTES, provide_buffers};
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::sys;

/// The huge pages that SPDK needs besides the pool: enough for a dozen controllers' queues.
pub(crate) const OWN_BYTES: usize = 32 << 20;

static CONFIG: OnceLock<Config> = OnceLock::new();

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

/// Call it once, on a thread that DPDK may keep.
pub(crate) fn start(config: Config) -> Result<(), String> {
    initialise()?;
    make_pool(&config)?;
    CONFIG.get_or_init(|| config);
    Ok(())
}

/// Panics unless [`start`] has succeeded, as every call of SPDK requires.
pub(crate) fn config() -> &'static Config {
    CONFIG.get().expect("SPDK has been started")
}

/// Restores the default action for SIGBUS, in a process that will not use SPDK but maps memory that
/// others control. At load time SPDK installs a handler that would retry a fault outside its own
/// devices for ever.
pub fn restore_sigbus() {
    // SAFETY: the default action needs nothing.
    unsafe { libc::signal(libc::SIGBUS, libc::SIG_DFL) };
}

fn initialise() -> Result<(), String> {
    sys::spdk_log_set_level(sys::LOG_DISABLED);
    sys::spdk_log_set_print_level(sys::LOG_WARN);
    // The default is CPU 0, which a container may not have.
    let cores = CString::new(format!("0@{}", sched_getcpu())).expect("it has no zero");
    let allowed = sched_getaffinity(None);
    // SAFETY: zeros are valid options, the strings outlive the calls, and this runs once.
    let status = unsafe {
        let mut options: sys::EnvOpts = mem::zeroed();
        options.opts_size = size_of::<sys::EnvOpts>();
        sys::spdk_env_opts_init(&raw mut options);
        options.name = c"cairn".as_ptr();
        (options.core_mask, options.lcore_map) = (ptr::null(), cores.as_ptr());
        // Anonymous huge pages need no mount, and a killed process leaves none behind. Without
        // single segments SPDK would add an option that contradicts this one.
        options.env_context = c"--in-memory".as_ptr();
        options.hugepage_single_segments = true;
        sys::spdk_env_init(&raw const options)
    };
    allowed.and_then(|allowed| sched_setaffinity(None, &allowed)).ok();
    // SAFETY: DPDK returns its own static string.
    let runtime_dir = unsafe { CStr::from_ptr(sys::rte_eal_get_runtime_dir()) };
    // The directory is empty, and every start would leave another.
    fs::remove_dir(OsStr::from_bytes(runtime_dir.to_bytes())).ok();
    match status {
        0 => Ok(()),
        _ => Err(format!(
            "SPDK does not start ({}); its own messages on standard error say why",
            io::Error::from_raw_os_error(status.abs())
        )),
    }
}

fn make_pool(config: &Config) -> Result<(), String> {
    let bytes = config.memory_bytes.next_multiple_of(ALIGNMENT_BYTES);
    // SAFETY: the environment is up.
    let start = unsafe { sys::spdk_dma_zmalloc(bytes, ALIGNMENT_BYTES, ptr::null_mut()) };
    if start.is_null() {
        return Err(format!(
            "{} MiB of huge pages cannot be had in one piece; reserve more on one NUMA node, raise \
             a container's limit on them, or lower `spdk.memory`",
            bytes >> 20
        ));
    }
    // SAFETY: these bytes are zeroed, nobody else has them, and they are never freed.
    let region = unsafe { slice::from_raw_parts_mut(start.cast(), bytes) };
    assert!(provide_buffers(region, config.threads), "buffers were pinned before SPDK started");
    Ok(())
}
