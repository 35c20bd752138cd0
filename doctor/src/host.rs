//! Checks the kernel, and the resource limits of this process.

use std::path::Path;

use cairn_ops_cli::size;
use cairn_reactor::IoDriver;
use rustix::{
    process::{Resource, getrlimit},
    thread::{CapabilitySet, capabilities},
};

use super::{Daemon, Findings, Severity, huge_pages};

/// For a few hundred peers with a few threads each.
const OPEN_FILES_MIN: u64 = 16_384;

pub fn check(daemon: Option<&Daemon>, findings: &mut Findings) {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    match (IoDriver::try_io_uring(), daemon.map(|daemon| daemon.runtime.driver)) {
        (Ok(()), Some(IoDriver::Portable)) => {
            let detail = "it works, but the configuration asks for the slower portable driver";
            findings.problem(Severity::Warning, "io_uring", detail, "remove `io_driver`");
        }
        (Ok(()), _) => findings.ok("io_uring", format!("it works on Linux {release}")),
        (Err(error), wanted) => {
            let has_fallback = wanted.unwrap_or_default().resolve() == IoDriver::Portable;
            let severity = if has_fallback { Severity::Warning } else { Severity::Failed };
            let prefix =
                if has_fallback { "the slower portable driver stands in, since " } else { "" };
            findings.problem_from_message(severity, "io_uring", &format!("{prefix}{error}"), "");
        }
    }
    match getrlimit(Resource::Nofile).maximum {
        Some(limit @ ..OPEN_FILES_MIN) => findings.problem(
            Severity::Warning,
            "open files",
            format!("the hard limit is {limit}, and each thread of each peer takes one"),
            "raise it with `ulimit -Hn`, or LimitNOFILE under systemd",
        ),
        limit => {
            findings.ok("open files", limit.map_or("no limit".into(), |it| format!("up to {it}")))
        }
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    if let Some(threads) = daemon.map(|daemon| daemon.runtime.threads).filter(|&it| it > cores) {
        let detail = format!("{threads} threads share {cores} cores");
        findings.problem(Severity::Warning, "threads", detail, "lower `threads`");
    }
    huge_pages::check(daemon, findings);
    let drivers = [("ublk", "/dev/ublk-control"), ("nbd", "/sys/module/nbd")];
    match drivers.map(|(name, path)| Path::new(path).exists().then_some(name)) {
        [None, None] => findings.skip(
            "block devices",
            "`cairn export` needs `modprobe ublk_drv` or `modprobe nbd` to make one",
        ),
        found => findings
            .ok("block devices", found.into_iter().flatten().collect::<Vec<_>>().join(" and ")),
    }
}

/// `needed_bytes` is 0 where nothing is registered with a device.
pub fn check_locked_memory(needed_bytes: u64, findings: &mut Findings) {
    let is_exempt =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current.filter(|_| !is_exempt) {
        None => findings.ok("locked memory", "no limit"),
        Some(limit) if limit >= needed_bytes => {
            findings.ok("locked memory", format!("up to {}", size(limit)))
        }
        Some(limit) => findings.problem(
            Severity::Warning,
            "locked memory",
            format!("the limit here is {}, and devices need {}", size(limit), size(needed_bytes)),
            "give the daemon `ulimit -l unlimited`, or LimitMEMLOCK=infinity as Cairn's units do",
        ),
    }
}
