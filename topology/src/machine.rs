//! What this process may use of its machine.

use std::collections::BTreeSet;
use std::path::Path;

use rustix::process::{Resource, getpid, getrlimit};
use rustix::thread::{CapabilitySet, CpuSet, capabilities, sched_getaffinity};

use crate::cgroup;
use crate::files::{cpu_list, entries, numbered_entries, value};

/// A NUMA node that has CPUs.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub id: u32,
    pub cpus: Vec<usize>,
    /// The CPUs on which the process may run, and on how many physical cores they are.
    pub allowed: Vec<usize>,
    pub cores: usize,
}

/// A machine's CPUs by NUMA node, and a process's limits on it. `None` is no limit.
#[derive(Clone, Debug)]
pub struct Machine {
    pub(crate) nodes: Vec<Node>,
    pub(crate) cpu_quota: Option<usize>,
    pub(crate) memory_bytes: Option<u64>,
    pub(crate) locked_bytes: Option<u64>,
    pub(crate) open_files: Option<u64>,
    pub(crate) has_rdma: bool,
}

impl Machine {
    pub fn current() -> Self {
        let allowed: Vec<_> = match sched_getaffinity(Some(getpid())) {
            Ok(set) => (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect(),
            Err(_) => Vec::new(),
        };
        let may_lock_all =
            capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
        Self {
            locked_bytes: getrlimit(Resource::Memlock).current.filter(|_| !may_lock_all),
            // A daemon raises its own limit to this.
            open_files: getrlimit(Resource::Nofile).maximum,
            ..Self::read(Path::new("/"), &allowed)
        }
    }

    /// Reads `sys` and `proc` under `root`.
    pub(crate) fn read(root: &Path, allowed: &[usize]) -> Self {
        let system = root.join("sys/devices/system");
        let core_of = |&cpu: &usize| {
            let siblings = system.join(format!("cpu/cpu{cpu}/topology/thread_siblings_list"));
            cpu_list(&siblings).first().copied().unwrap_or(cpu)
        };
        let node = |id, cpus: Vec<usize>| {
            let allowed: Vec<_> = cpus.iter().copied().filter(|it| allowed.contains(it)).collect();
            let cores = allowed.iter().map(core_of).collect::<BTreeSet<_>>().len();
            Node { id, cpus, allowed, cores }
        };
        let listed = numbered_entries(&system.join("node"), "node").into_iter();
        let listed = listed.map(|(id, path)| node(id, cpu_list(&path.join("cpulist"))));
        let mut nodes: Vec<_> = listed.filter(|node| !node.cpus.is_empty()).collect();
        if nodes.iter().all(|node| node.allowed.is_empty()) {
            // A kernel without NUMA, or a sandbox without sysfs.
            nodes = vec![node(0, allowed.to_vec())];
        }
        Self {
            nodes,
            cpu_quota: cgroup::cpu_quota(root),
            memory_bytes: installed_bytes(root).into_iter().chain(cgroup::memory_bytes(root)).min(),
            locked_bytes: None,
            open_files: None,
            has_rdma: !entries(&root.join("sys/class/infiniband"), "").is_empty(),
        }
    }

    /// What is installed, or the cgroup's limit if that is less.
    pub fn memory_bytes(&self) -> Option<u64> {
        self.memory_bytes
    }

    /// Whether devices' nodes are worth looking up.
    pub fn has_several_nodes(&self) -> bool {
        self.nodes.len() > 1
    }
}

fn installed_bytes(root: &Path) -> Option<u64> {
    let text: String = value(root.join("proc/meminfo"))?;
    let total = text.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"))?;
    total.trim().parse::<u64>().ok()?.checked_mul(1024)
}
