//! Which CPUs and NUMA node a thread runs on.

use std::collections::BTreeSet;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// Where a thread may run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Locality {
    pub cpus: BTreeSet<usize>,
    /// The NUMA node that has all of `cpus`, if the machine has several and one does.
    pub node: Option<usize>,
    /// The CPUs of `node`.
    pub node_cpus: BTreeSet<usize>,
}

impl Locality {
    /// The calling thread's. It reads a few files of sysfs.
    pub fn current() -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpus: BTreeSet<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        let read = |file: &str| {
            let list = fs::read_to_string(format!("/sys/devices/system/node/{file}"));
            parse_cpu_list(&list.unwrap_or_default())
        };
        let nodes = read("online");
        let own = nodes.iter().filter(|_| nodes.len() > 1).find_map(|&node| {
            let node_cpus = read(&format!("node{node}/cpulist"));
            cpus.is_subset(&node_cpus).then_some((Some(node), node_cpus))
        });
        let (node, node_cpus) = own.unwrap_or_default();
        Self { cpus, node, node_cpus }
    }
}

/// Parses one of the kernel's lists, such as `0-3,8`. It skips items that are malformed.
pub fn parse_cpu_list(list: &str) -> BTreeSet<usize> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
    };
    list.trim().split(',').filter_map(range).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_have_numbers_and_ranges() {
        assert_eq!(parse_cpu_list("0-2,8,x,10-11\n"), [0, 1, 2, 8, 10, 11].into());
        assert!(parse_cpu_list("\n").is_empty());
    }
}
