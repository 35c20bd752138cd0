//! Machines and devices in fake sysfs trees, laid out as Linux lays them out.

mod devices;
mod plans;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use tempfile::TempDir;

use crate::Machine;

const GIB: u64 = 1 << 30;

/// A directory that stands in for `/`.
struct Root(TempDir);

impl Root {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A server with two CPUs for each core. The second CPUs are numbered after all the first.
    fn server(nodes: usize, cores_per_node: usize) -> Self {
        let (root, cores) = (Self::new(), nodes * cores_per_node);
        for node in 0..nodes {
            let (first, last) = (node * cores_per_node, (node + 1) * cores_per_node - 1);
            let cpus = format!("{first}-{last},{}-{}", first + cores, last + cores);
            root.put(&format!("sys/devices/system/node/node{node}/cpulist"), cpus);
        }
        // Memory without CPUs, as on CXL.
        root.put(&format!("sys/devices/system/node/node{nodes}/cpulist"), "");
        for cpu in 0..2 * cores {
            let path = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            root.put(&path, format!("{},{}", cpu % cores, cpu % cores + cores));
        }
        root.put("proc/meminfo", "MemTotal:       268435456 kB\nMemFree:         1024 kB");
        root
    }

    fn path(&self, path: &str) -> PathBuf {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn put(&self, path: &str, value: impl ToString) {
        fs::write(self.path(path), value.to_string() + "\n").unwrap();
    }

    /// Links to a directory, which is made if need be.
    fn link(&self, path: &str, target: &str) {
        fs::create_dir_all(self.path(target)).unwrap();
        fs::remove_file(self.path(path)).ok();
        symlink(self.path(target), self.path(path)).unwrap();
    }

    fn machine(&self, allowed: impl IntoIterator<Item = usize>) -> Machine {
        Machine::read(self.0.path(), &Vec::from_iter(allowed))
    }
}

#[test]
fn the_tightest_limit_of_a_control_group_and_its_parents_counts() {
    let unified = "0::/system.slice/cairn.service";
    let legacy = "5:cpuset:/\n4:cpu,cpuacct:/docker/1f\n3:memory:/docker/1f\n0::/";
    for (groups, files, quota, gib) in [
        (unified, &[("system.slice/cairn.service/cpu.max", "max 100000")][..], None, 256),
        (
            unified,
            &[
                ("system.slice/cairn.service/cpu.max", "900000 100000"),
                ("system.slice/cairn.service/memory.max", "max"),
                ("system.slice/cpu.max", "325000 50000"),
                ("system.slice/memory.high", "4294967296"),
                ("user.slice/cpu.max", "100000 100000"),
            ],
            Some(6),
            4,
        ),
        ("0::/", &[("cpu.max", "50000 100000"), ("memory.max", "2147483648")], Some(0), 2),
        (
            legacy,
            &[
                ("cpu/cpu.cfs_quota_us", "400000"),
                ("cpu/cpu.cfs_period_us", "100000"),
                ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ],
            Some(4),
            256,
        ),
        (legacy, &[("cpu/cpu.cfs_quota_us", "-1"), ("cpu/cpu.cfs_period_us", "100000")], None, 256),
    ] {
        let root = Root::server(1, 1);
        root.put("proc/self/cgroup", groups);
        files.iter().for_each(|(name, text)| root.put(&format!("sys/fs/cgroup/{name}"), text));
        let machine = root.machine(0..2);
        assert_eq!(
            (machine.cpu_quota, machine.memory_bytes),
            (quota, Some(gib * GIB)),
            "{files:?}"
        );
    }
}

#[test]
fn this_machine_has_a_core_and_memory() {
    let machine = Machine::current();
    assert!(machine.nodes.iter().any(|node| node.cores > 0) && machine.memory_bytes > Some(0));
}
