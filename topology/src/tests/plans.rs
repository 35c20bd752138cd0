//! The number of threads, and their nodes.

use super::{GIB, Root};
use crate::{Demand, Machine, ThreadPlan};

/// A BlockServer and a ChunkServer with its NIC on node 0, and these many disks on each node.
fn storage(disks: &[usize]) -> Demand {
    let disks = (0..).zip(disks).flat_map(|(node, &count)| vec![Some(node); count]);
    Demand {
        has_blockserver: true,
        disks: Some(disks.collect()),
        nic_nodes: [0].into(),
        uses_numa: true,
        rdma_ports: 1,
        ..Demand::default()
    }
}

fn chunkserver(disks: &[usize]) -> Demand {
    Demand { has_blockserver: false, ..storage(disks) }
}

#[test]
fn threads_follow_the_cores_and_the_roles() {
    let gateway = Demand { has_gateway: true, ..Demand::default() };
    let demands = [
        storage(&[12]),
        Demand { has_master: true, ..storage(&[12]) },
        Demand { has_gateway: true, ..storage(&[12]) },
        storage(&[1]),
        chunkserver(&[1]),
        Demand { disks: None, ..storage(&[]) },
        gateway,
    ];
    let root = Root::server(2, 64);
    let both_cpus = |cores| (0..cores).chain(128..128 + cores);
    for (machine, expected) in [
        (Root::new().machine([]), [1, 1, 1, 1, 1, 1, 1]),
        (Root::new().machine(0..2), [1, 1, 1, 1, 1, 1, 1]),
        (root.machine(both_cpus(2)), [1, 1, 1, 1, 1, 1, 1]),
        (root.machine(0..8), [6, 5, 2, 6, 4, 6, 1]),
        (root.machine(both_cpus(8)), [6, 5, 2, 6, 4, 6, 1]),
        (root.machine(both_cpus(64)), [48, 47, 16, 8, 4, 48, 4]),
        (root.machine(0..256), [64, 64, 32, 8, 4, 64, 4]),
        (Machine { cpu_quota: Some(8), ..root.machine(0..256) }, [6, 5, 2, 6, 4, 6, 1]),
        (Machine { cpu_quota: Some(0), ..root.machine(0..256) }, [1, 1, 1, 1, 1, 1, 1]),
    ] {
        let threads = demands.each_ref().map(|demand| ThreadPlan::new(&machine, demand).threads);
        assert_eq!(threads, expected);
    }
}

#[test]
fn threads_fit_the_limits_of_the_process_unless_the_file_sets_them() {
    let root = Root::server(2, 32);
    let tcp = root.machine(0..128);
    root.link("sys/class/infiniband/mlx5_0", "sys/devices/mlx5_0");
    let (rdma, node) = (root.machine(0..128), storage(&[6, 6]));
    let locks = |bytes, on: &Machine| Machine { locked_bytes: Some(bytes), ..on.clone() };
    let files = |count| Machine { open_files: Some(count), ..tcp.clone() };
    let small_pool = Demand { rdma_memory_bytes: Some(512 << 20), ..node.clone() };
    let spdk = Demand { spdk_memory_bytes: Some(1 << 30), ..small_pool.clone() };
    for (machine, demand, threads, reason, connections) in [
        (&rdma, &node, 48, "for 64 cores in all", 48 * 4096),
        (&Machine { memory_bytes: Some(6 * GIB), ..tcp.clone() }, &node, 6, "memory", 6 * 4096),
        (&files(65_536), &node, 8, "ulimit -n", 32_768),
        (&files(1024), &node, 1, "ulimit -n", 4096),
        (&files(65_536), &Demand { threads: Some(100), ..node.clone() }, 100, "`threads`", 32_768),
        (&locks(64 << 10, &tcp), &node, 1, "ulimit -l", 4096),
        (&locks(GIB, &tcp), &node, 48, "cores", 48 * 4096),
        (&locks(GIB, &rdma), &node, 7, "ulimit -l", 7 * 4096),
        (&locks(GIB, &rdma), &Demand { rdma_ports: 2, ..node.clone() }, 3, "ulimit -l", 3 * 4096),
        (&locks(GIB, &rdma), &Demand { rdma_ports: 0, ..node.clone() }, 48, "cores", 48 * 4096),
        (&locks(8 << 20, &rdma), &node, 32, "ulimit -l", 32 * 4096),
        (&rdma, &small_pool, 4, "rdma.memory", 4 * 4096),
        (&tcp, &small_pool, 48, "cores", 48 * 4096),
        (&rdma, &spdk, 8, "spdk.memory", 8 * 4096),
        (&rdma, &Demand { cpus: vec![3, 40], ..node.clone() }, 2, "`cpus`", 2 * 4096),
    ] {
        let plan = ThreadPlan::new(machine, demand);
        assert_eq!((plan.threads, plan.connections_max), (threads, connections), "{plan}");
        assert!(plan.reason.contains(reason), "{plan}");
    }
}

#[test]
fn threads_go_to_the_nodes_of_their_devices() {
    let root = Root::server(4, 16);
    let (all, half) = (root.machine(0..128), root.machine(16..48));
    let with = |threads, demand| Demand { threads: Some(threads), ..demand };
    let unknown = Demand { disks: Some(vec![None; 2]), ..chunkserver(&[]) };
    for (machine, demand, expected) in [
        (&all, storage(&[3, 3, 3, 3]), [12, 12, 12, 12]),
        (&all, with(8, storage(&[0, 0, 4])), [4, 0, 4, 0]),
        (&all, with(1, storage(&[0, 0, 4])), [1, 0, 0, 0]),
        (&all, chunkserver(&[0, 1, 0, 2]), [0, 4, 0, 8]),
        // A full node passes threads on to the NIC's node first.
        (&all, chunkserver(&[0, 0, 5]), [8, 0, 12, 0]),
        (&all, chunkserver(&[0, 0, 7]), [12, 2, 12, 2]),
        (&all, with(64, chunkserver(&[1])), [16, 16, 16, 16]),
        (
            &all,
            with(4, Demand { disks: None, nic_nodes: [1, 3].into(), ..storage(&[]) }),
            [0, 2, 0, 2],
        ),
        (&all, unknown.clone(), [8, 0, 0, 0]),
        (&half, with(4, storage(&[2, 0, 2])), [0, 0, 4, 0]),
        (&half, Demand { cpus: vec![0, 64, 63], ..storage(&[1]) }, [2, 0, 0, 1]),
        // These are not bound.
        (&half, storage(&[2]), [0; 4]),
        (&all, Demand { nic_nodes: [].into(), ..unknown }, [0; 4]),
        (&all, Demand { uses_numa: false, ..storage(&[3, 3]) }, [0; 4]),
        (&Root::server(1, 16).machine(0..32), storage(&[2]), [0; 4]),
    ] {
        let plan = ThreadPlan::new(machine, &demand);
        let on = |id| plan.nodes.iter().filter(|node| node.id == id).count();
        assert_eq!([0, 1, 2, 3].map(on), expected, "{demand:?}");
    }
}

#[test]
fn a_thread_may_use_the_allowed_cpus_of_its_node() {
    let machine = Root::server(2, 4).machine([0, 1, 8, 6, 7, 15]);
    let plan = ThreadPlan::new(&machine, &Demand { threads: Some(2), ..storage(&[0, 2]) });
    assert!(plan.nodes.iter().map(|node| &node.cpus).eq([&[0, 1, 8], &[6, 7, 15]]));
    assert_eq!(
        plan.to_string(),
        "2 threads, as `threads` says; NUMA node 0 has a NIC, 0 disks and 1 thread; NUMA node 1 has \
         2 disks and 1 thread"
    );
}
