//! Checks the kernel, and the resource limits of this process.

use std::path::Path;

use cairn_ops_cli::size;
use cairn_reactor::IoDriver;
use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

use crate::findings::Findings;
use crate::findings::Severity::{Failed, Warning};
use crate::{daemon::Daemon, huge_pages};

/// For a few hundred peers with a few threads each.
const OPEN_FILES_MIN: u64 = 16_384;

pub fn check(daemon: Option<&Daemon>, findings: &mut Findings) {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    match (IoDriver::try_io_uring(), daemon.map(|daemon| daemon.runtime.driver)) {
        (Ok(()), Some(IoDriver::Portable)) => {
            let detail = "it works, but the configuration asks for the slower portable driver";
            findings.warn("io_uring", detail, "remove `io_driver`");
        }
        (Ok(()), _) => findings.ok("io_uring", &format!("it works on Linux {release}")),
        (Err(error), wanted) if wanted.unwrap_or_default().resolve() == IoDriver::Portable => {
            let message = format!("the slower portable driver stands in, since {error}");
            findings.add_error(Warning, "io_uring", message, "");
        }
        (Err(error), _) => findings.add_error(Failed, "io_uring", error, ""),
    }
    match getrlimit(Resource::Nofile).maximum {
        Some(limit @ ..OPEN_FILES_MIN) => findings.warn(
            "open files",
            &format!("the hard limit is {limit}, and each thread of each peer takes one"),
            "raise it with `ulimit -Hn`, or LimitNOFILE under systemd",
        ),
        Some(limit) => findings.ok("open files", &format!("up to {limit}")),
        None => findings.ok("open files", "no limit"),
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    if let Some(threads) = daemon.map(|daemon| daemon.runtime.threads).filter(|&it| it > cores) {
        let detail = format!("{threads} threads share {cores} cores");
        findings.warn("threads", &detail, "lower `threads`");
    } else if let Some(plan) = daemon.and_then(|daemon| daemon.thread_plan.as_ref()) {
        findings.ok("threads", plan);
    }
    huge_pages::check(daemon, findings);
    let drivers = [("ublk", "/dev/ublk-control"), ("nbd", "/sys/module/nbd")];
    let loaded = drivers.into_iter().filter(|(_, path)| Path::new(path).exists());
    let advice = "`cairn export` needs `modprobe ublk_drv` or `modprobe nbd` to make one";
    match loaded.map(|(name, _)| name).collect::<Vec<_>>().as_slice() {
        [] => findings.skip("block devices", advice),
        names => findings.ok("block devices", &names.join(" and ")),
    }
}

/// `needed_bytes` is 0 where nothing is registered with a device.
pub fn check_locked_memory(needed_bytes: u64, findings: &mut Findings) {
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current.filter(|_| !is_exempt) {
        None => findings.ok("locked memory", "no limit"),
        Some(limit) if limit >= needed_bytes => {
            findings.ok("locked memory", &format!("up to {}", size(limit)))
        }
        Some(limit) => findings.warn(
            "locked memory",
            &format!("the limit here is {}, and devices need {}", size(limit), size(needed_bytes)),
            "give the daemon `ulimit -l unlimited`, or LimitMEMLOCK=infinity as Cairn's units do",
        ),
    }
}
