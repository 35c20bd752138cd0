//! Deciding the number of threads and their NUMA nodes, without I/O.

use std::collections::BTreeSet;
use std::fmt;

use cairn_reactor::NumaNode;

use crate::machine::{Machine, Node};

/// A thread's share of the buffers that are registered with a NIC or with SPDK.
pub const POOL_BYTES_PER_THREAD: usize = 128 << 20;
/// Beyond these, more threads mostly add links between nodes.
const THREADS_MAX: usize = 64;
const GATEWAY_THREADS_MAX: usize = 4;
/// A thread's buffers and indexes, and its queues under overload.
const MEMORY_BYTES_PER_THREAD: u64 = 1 << 30;
/// Several times a ring, since the limit on locked memory is for all of a user's processes.
const RING_BYTES_PER_THREAD: u64 = 256 << 10;
/// The connections that a thread may accept. It may open as many again.
const CONNECTIONS_PER_THREAD: u64 = 4096;
/// What one disk weighs when threads are shared out among nodes.
const DISK_WEIGHT: u64 = 1024;

/// A daemon's roles and devices, and what its configuration has decided already.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    pub has_master: bool,
    pub has_blockserver: bool,
    pub has_gateway: bool,
    /// The node of each of a ChunkServer's disks, where it is known.
    pub disks: Option<Vec<Option<u32>>>,
    pub nic_nodes: BTreeSet<u32>,
    pub threads: Option<usize>,
    /// One for each thread, or none.
    pub cpus: Vec<usize>,
    pub uses_numa: bool,
    /// How many ports would register the buffers, if the machine has RDMA.
    pub rdma_ports: usize,
    pub rdma_memory_bytes: Option<usize>,
    /// The size of the pool, if a disk is on SPDK.
    pub spdk_memory_bytes: Option<usize>,
}

/// A daemon's reactor threads. It prints as a sentence for the operator.
#[derive(Clone, Debug)]
pub struct ThreadPlan {
    pub threads: usize,
    /// What decided that number.
    pub(crate) reason: String,
    /// Each thread's node, or nothing if the threads run anywhere.
    pub nodes: Vec<NumaNode>,
    /// The default limit on the fabric's accepted connections.
    pub connections_max: usize,
    nic_nodes: BTreeSet<u32>,
    disks: Vec<Option<u32>>,
}

impl ThreadPlan {
    pub fn new(machine: &Machine, demand: &Demand) -> Self {
        let (threads, reason) = match (demand.threads, demand.cpus.len()) {
            (Some(threads), _) => (threads, "as `threads` says".into()),
            (None, 0) => {
                let least = limits(machine, demand).into_iter().min_by_key(|it| it.0.max(1));
                let (threads, reason) = least.expect("the cores are a limit");
                (threads.max(1), reason)
            }
            (None, cpus) => (cpus, "as `cpus` says".into()),
        };
        let files = machine.open_files.map_or(u64::MAX, |it| (it / 2).max(CONNECTIONS_PER_THREAD));
        Self {
            threads,
            reason,
            nodes: place(machine, demand, threads).unwrap_or_default(),
            connections_max: count(files.min(CONNECTIONS_PER_THREAD * threads as u64)),
            nic_nodes: demand.nic_nodes.clone(),
            disks: demand.disks.clone().unwrap_or_default(),
        }
    }
}

fn count(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}

/// Each limit on the number of threads, with its cause.
fn limits(machine: &Machine, demand: &Demand) -> Vec<(usize, String)> {
    let mut limits = vec![core_limit(machine, demand)];
    let mut add = |limit: Option<usize>, cause: &str| {
        limits.extend(limit.map(|limit| (limit, format!("limited by {cause}"))));
    };
    let per_disk = if demand.has_blockserver { 8 } else { 4 };
    add(demand.disks.as_ref().map(|disks| disks.len() * per_disk), "the number of disks");
    add(machine.memory_bytes.map(|it| count(it / MEMORY_BYTES_PER_THREAD)), "memory");
    add(machine.open_files.map(|it| count(it / (2 * CONNECTIONS_PER_THREAD))), "`ulimit -n`");
    add(machine.locked_bytes.map(|it| count(it / RING_BYTES_PER_THREAD)), "`ulimit -l`");
    if let Some(bytes) = demand.spdk_memory_bytes {
        add(Some(bytes / POOL_BYTES_PER_THREAD), "`spdk.memory`");
    } else if machine.has_rdma && demand.rdma_ports > 0 {
        let locked_per_thread = (POOL_BYTES_PER_THREAD * demand.rdma_ports) as u64;
        let per_thread = locked_per_thread + RING_BYTES_PER_THREAD;
        // If one thread's share does not fit, the node runs on TCP anyway.
        let lockable = machine.locked_bytes.filter(|&bytes| bytes >= locked_per_thread);
        match demand.rdma_memory_bytes {
            Some(bytes) => add(Some(bytes / POOL_BYTES_PER_THREAD), "`rdma.memory`"),
            None => add(lockable.map(|bytes| count(bytes / per_thread)), "`ulimit -l`"),
        }
    }
    limits
}

/// The kernel's network and disk work needs cores too, and a gateway's host has guests to run.
fn core_limit(machine: &Machine, demand: &Demand) -> (usize, String) {
    let allowed = machine.nodes.iter().map(|node| node.cores).sum();
    let (cores, kind) = match machine.cpu_quota.filter(|&quota| quota < allowed) {
        Some(quota) => (quota, "of CPU quota"),
        None => (allowed, "in all"),
    };
    let threads = match (demand.has_blockserver || demand.disks.is_some(), demand.has_gateway) {
        (true, false) => (cores * 3 / 4).saturating_sub(demand.has_master.into()),
        (true, true) => cores / 4,
        (false, true) => (cores / 16).min(GATEWAY_THREADS_MAX),
        (false, false) => 0,
    };
    (threads.min(THREADS_MAX), format!("for {} {kind}", plural(cores, "core")))
}

/// Shares the threads out among the nodes in proportion to their devices. Once a node has threads
/// for three quarters of its cores, the others get the rest.
fn place(machine: &Machine, demand: &Demand, threads: usize) -> Option<Vec<NumaNode>> {
    if !demand.uses_numa || !machine.has_several_nodes() {
        return None;
    }
    if !demand.cpus.is_empty() {
        let node_of = |cpu: &usize| machine.nodes.iter().find(|node| node.cpus.contains(cpu));
        let pinned = |&cpu| Some(NumaNode { id: node_of(&cpu)?.id, cpus: vec![cpu] });
        return demand.cpus.iter().map(pinned).collect();
    }
    let usable = machine.nodes.iter().filter(|node| node.cores > 0);
    let mut shares: Vec<_> = usable.map(|node| (node, weight(node, demand), 0)).collect();
    if shares.iter().all(|&(_, weight, _)| weight == 0) {
        return None;
    }
    for _ in 0..threads {
        let rank = |&(node, weight, taken): &(&Node, u64, usize)| {
            let quotient = |weight| ((2 * taken as u64 + 1) << 32) / weight;
            match (taken < (node.cores * 3 / 4).max(1), weight) {
                (true, 1..) => (0, quotient(weight)),
                (true, 0) => (1, quotient(node.cores as u64)),
                (false, _) => (2, quotient(node.cores as u64)),
            }
        };
        shares.iter_mut().min_by_key(|share| rank(share))?.2 += 1;
    }
    let bound = |(node, _, taken): (&Node, u64, usize)| {
        vec![NumaNode { id: node.id, cpus: node.allowed.clone() }; taken]
    };
    Some(shares.into_iter().flat_map(bound).collect())
}

/// A BlockServer weighs as much as all the disks. It belongs by the NICs, as do the disks whose node
/// is unknown.
fn weight(node: &Node, demand: &Demand) -> u64 {
    let disks = demand.disks.as_deref().unwrap_or_default();
    let weigh = |wanted| disks.iter().filter(|&&it| it == wanted).count() as u64 * DISK_WEIGHT;
    let mut weight = weigh(Some(node.id));
    if demand.nic_nodes.contains(&node.id) {
        let blockserver = u64::from(demand.has_blockserver) * disks.len().max(1) as u64;
        weight += 1 + (blockserver * DISK_WEIGHT + weigh(None)) / demand.nic_nodes.len() as u64;
    }
    weight
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for ThreadPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", plural(self.threads, "thread"), self.reason)?;
        if self.nodes.is_empty() {
            return Ok(());
        }
        let devices = self.disks.iter().flatten().chain(&self.nic_nodes).copied();
        for id in self.nodes.iter().map(|node| node.id).chain(devices).collect::<BTreeSet<_>>() {
            let threads = plural(self.nodes.iter().filter(|it| it.id == id).count(), "thread");
            let disks = plural(self.disks.iter().filter(|&&it| it == Some(id)).count(), "disk");
            let nic = if self.nic_nodes.contains(&id) { "a NIC, " } else { "" };
            write!(f, "; NUMA node {id} has {nic}{disks} and {threads}")?;
        }
        Ok(())
    }
}
