//! Checks transparent huge pages, and the reserved huge pages that SPDK needs.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use cairn_ops_cli::size;

use crate::daemon::{Daemon, read_value, spdk_address};
use crate::findings::Findings;

const CHECK: &str = "huge pages";
/// What SPDK takes besides the buffer pool.
const SPDK_OWN_BYTES: u64 = 32 << 20;
const SMALL_PAGE_BYTES: u64 = 2 << 20;

/// The huge pages of one size on one NUMA node. SPDK's buffer pool must fit in one such pool.
#[derive(Default)]
struct HugePagePool {
    node: u32,
    bytes: u64,
    free_bytes: u64,
}

/// The bytes of huge pages that the node needs, if any of its disks is on SPDK.
pub fn spdk_bytes(daemon: &Daemon) -> Option<u64> {
    daemon.disks.iter().find_map(|disk| spdk_address(disk))?;
    Some(daemon.spdk_memory_bytes as u64 + SPDK_OWN_BYTES)
}

pub fn check(daemon: Option<&Daemon>, findings: &mut Findings) {
    let watchdog = daemon.and_then(|daemon| daemon.watchdog.clone()).unwrap_or_default();
    let sysfs = &watchdog.sysfs;
    if let Some((daemon, needed_bytes)) = daemon.and_then(|it| Some((it, spdk_bytes(it)?))) {
        let node_of = |disk: &PathBuf| {
            read_value(sysfs.join("bus/pci/devices").join(spdk_address(disk)?).join("numa_node"))
        };
        let near = daemon.disks.iter().filter_map(node_of).collect();
        return check_reserved(sysfs, needed_bytes, &near, findings);
    }
    let mode = read_value(sysfs.join("kernel/mm/transparent_hugepage/enabled"));
    if mode.is_some_and(|mode: String| !mode.contains("[never]")) {
        return findings.ok(CHECK, "buffers get transparent ones; only SPDK needs reserved ones");
    }
    let remedy = "echo madvise >/sys/kernel/mm/transparent_hugepage/enabled";
    findings.warn(CHECK, "transparent ones are off, which costs CPU in large transfers", remedy);
}

/// The entries of a directory that are named by a number between `prefix` and `suffix`.
fn numbered_entries(directory: &Path, prefix: &str, suffix: &str) -> Vec<(u32, PathBuf)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten().filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        Some((name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()?, entry.path()))
    });
    BTreeSet::from_iter(entries).into_iter().collect()
}

fn pools_of((node, path): &(u32, PathBuf)) -> impl Iterator<Item = HugePagePool> {
    numbered_entries(&path.join("hugepages"), "hugepages-", "kB").into_iter().map(|(kib, path)| {
        let bytes_in = |file| {
            read_value(path.join(file)).unwrap_or(0_u64).saturating_mul(u64::from(kib) << 10)
        };
        let (bytes, free_bytes) = (bytes_in("nr_hugepages"), bytes_in("free_hugepages"));
        HugePagePool { node: *node, bytes, free_bytes }
    })
}

/// `near` are the NUMA nodes of the controllers. The daemon may be running, so pages in use count.
fn check_reserved(sysfs: &Path, needed_bytes: u64, near: &BTreeSet<u32>, findings: &mut Findings) {
    let mut nodes = numbered_entries(&sysfs.join("devices/system/node"), "node", "");
    if nodes.is_empty() {
        // A kernel without NUMA.
        nodes.push((0, sysfs.join("kernel/mm")));
    }
    let is_near = |it: &HugePagePool| near.is_empty() || near.contains(&it.node);
    let fits = |it: &HugePagePool| it.bytes >= needed_bytes;
    let pools = nodes.iter().flat_map(pools_of);
    let best = pools.max_by_key(|it| (fits(it), fits(it) && is_near(it), it.bytes));
    let best = best.unwrap_or_default();
    let [needed, has, free] = [needed_bytes, best.bytes, best.free_bytes].map(size);
    let (pages, node) = (needed_bytes.div_ceil(SMALL_PAGE_BYTES), best.node);
    let (detail, remedy) = match nodes.len() {
        1 => (
            format!("SPDK needs {needed}, and {has} are reserved, {free} free"),
            format!("sysctl vm.nr_hugepages={pages}"),
        ),
        _ => (
            format!("SPDK needs {needed} on one NUMA node, and node {node} has {has}, {free} free"),
            format!(
                "echo {pages} >/sys/devices/system/node/node{}/hugepages/hugepages-2048kB/nr_hugepages",
                near.first().unwrap_or(&node)
            ),
        ),
    };
    if !fits(&best) {
        findings.fail(CHECK, &detail, &remedy);
    } else if !is_near(&best) {
        let detail = detail + ", but no controller is on that node, which slows each transfer";
        findings.warn(CHECK, &detail, &remedy);
    } else {
        findings.ok(CHECK, &detail);
    }
}
