//! Chooses each thread's completion vector, which decides the CPU that takes its interrupts.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use cairn_reactor::{Locality, parse_cpu_list};

/// What precedes a vector's number in its interrupt's name, for mlx5 and for irdma.
const NAME_MARKERS: [&str; 2] = ["mlx5_comp", "CEQ-"];

/// The CPUs that take the interrupts of `device`'s vectors, from the sysfs and procfs under `root`.
/// It lacks the vectors of other drivers, and those that the driver has yet to set up.
pub(super) fn interrupt_cpus(root: &Path, device: &str) -> BTreeMap<usize, BTreeSet<usize>> {
    let read = |path: String| fs::read_to_string(root.join(path)).ok();
    let locate = |irq: &str| {
        let name = read(format!("sys/kernel/irq/{irq}/actions"))?;
        let (_, rest) = NAME_MARKERS.iter().find_map(|marker| name.split_once(marker))?;
        let vector = rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()?;
        let lists = ["effective_affinity_list", "smp_affinity_list"].into_iter();
        let lists = lists.filter_map(|list| read(format!("proc/irq/{irq}/{list}")));
        Some((vector, lists.map(|list| parse_cpu_list(&list)).find(|cpus| !cpus.is_empty())?))
    };
    let irqs = fs::read_dir(root.join(format!("sys/class/infiniband/{device}/device/msi_irqs")));
    irqs.into_iter().flatten().filter_map(|irq| locate(irq.ok()?.file_name().to_str()?)).collect()
}

/// How far a vector's interrupt is from a thread.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    OwnCpu,
    OwnNode,
    Unknown,
    OtherNode,
}

/// The nearest of the least used vectors. One on another NUMA node is the last resort. `users` has
/// a count for each vector.
pub(super) fn choose(
    users: &[usize],
    interrupts: &BTreeMap<usize, BTreeSet<usize>>,
    thread: &Locality,
) -> usize {
    let cost = |vector: &usize| {
        let distance = match interrupts.get(vector) {
            None => Distance::Unknown,
            Some(cpus) if !cpus.is_disjoint(&thread.cpus) => Distance::OwnCpu,
            Some(cpus) if thread.node.is_some() && cpus.is_disjoint(&thread.node_cpus) => {
                Distance::OtherNode
            }
            Some(_) => Distance::OwnNode,
        };
        (distance == Distance::OtherNode, users[*vector], distance)
    };
    (0..users.len()).min_by_key(cost).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_spread_over_the_vectors_nearest_first() {
        let on = |cpu: usize| {
            let node = cpu / 4;
            let node_cpus = (node * 4..node * 4 + 4).collect();
            Locality { cpus: [cpu].into(), node: Some(node), node_cpus }
        };
        let known =
            BTreeMap::from_iter([0, 1, 4, 5].map(|cpu| [cpu].into()).into_iter().enumerate());
        for (interrupts, count, cpus, vectors) in [
            (&known, 4, [5, 1, 0, 4], [3, 1, 0, 2]),
            (&known, 4, [6, 7, 5, 4], [2, 3, 3, 2]),
            (&known, 5, [0, 2, 3, 1], [0, 1, 4, 1]),
            (&known, 2, [4, 5, 6, 7], [0, 1, 0, 1]),
            (&BTreeMap::new(), 3, [0, 0, 0, 0], [0, 1, 2, 0]),
        ] {
            let mut users = vec![0; count];
            let chosen = cpus.map(|cpu| {
                let vector = choose(&users, interrupts, &on(cpu));
                users[vector] += 1;
                vector
            });
            assert_eq!(chosen, vectors, "{cpus:?}");
        }
    }

    #[test]
    fn interrupts_are_found_by_their_names() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        for (irq, name, effective) in [
            (70, "mlx5_async0@pci:0000:3b:00.0", "1"),
            (71, "mlx5_comp12@pci:0000:3b:00.0", "5"),
            (72, "irdma-0000:3b:00.0-CEQ-3", ""),
        ] {
            write(format!("sys/class/infiniband/nic0/device/msi_irqs/{irq}"), "msix");
            write(format!("sys/kernel/irq/{irq}/actions"), name);
            write(format!("proc/irq/{irq}/effective_affinity_list"), effective);
            write(format!("proc/irq/{irq}/smp_affinity_list"), "4-5");
        }
        let expected = [(12, [5].into()), (3, [4, 5].into())];
        assert_eq!(interrupt_cpus(root.path(), "nic0"), expected.into());
        assert!(interrupt_cpus(root.path(), "rxe0").is_empty());
    }
}
