//! The keys that decide a daemon's threads, and the defaults that follow from their number.

use std::{net::IpAddr, num::NonZeroU16, path::PathBuf};

use anyhow::{Result, ensure};
use cairn_config::{Source, schema::Keys};
use cairn_fabric::Sharing;
use cairn_reactor::disk::NvmeName;
use cairn_topology::{
    Demand, Machine, POOL_BYTES_PER_THREAD, ThreadPlan, node_of_disk, nodes_of_address,
};

/// The keys whose defaults depend on the machine, and on the number of disks.
pub const SIZED_KEYS: [&str; 5] =
    ["threads", "rdma.memory", "spdk.memory", "fabric.connections_max", "blockserver.index_cache"];
/// The least share of the default `index_cache`. A thread cannot use another's share, and one
/// segment that was written at random has an index of about a quarter of this.
const INDEX_CACHE_BYTES_PER_THREAD: u64 = 256 << 20;
/// Otherwise the default is this fraction of the memory, which leaves most of it to other roles.
const INDEX_CACHE_DIVISOR: u64 = 8;
/// A full mesh between two nodes has the product of their threads as links.
const MESH_THREADS_MAX: usize = 8;

/// `advertised` is the address of a BlockServer or ChunkServer.
pub fn plan(keys: &mut Keys, source: &Source, advertised: Option<IpAddr>) -> Result<ThreadPlan> {
    let machine = Machine::current();
    let mut uses_numa = true;
    keys.numa.apply(&mut uses_numa);
    let locates = uses_numa && machine.has_several_nodes();
    let disks: Option<Vec<PathBuf>> = keys.chunkserver.as_ref().map(|section| {
        section.disks.get().into_iter().flatten().map(|disk| source.resolve(disk)).collect()
    });
    let has_spdk = disks.iter().flatten().any(|disk| matches!(NvmeName::of(disk), Ok(Some(_))));
    let rdma = keys.rdma.as_ref();
    let ports = rdma.and_then(|it| it.address.get()).unwrap_or(Vec::from_iter(advertised));
    let is_rdma_off = rdma.and_then(|it| it.enabled.get()) == Some(Some(false));
    let to_usize = |number: u64| number.try_into().unwrap_or(usize::MAX);
    let rdma_memory_bytes = rdma.and_then(|it| it.memory.get()).map(to_usize);
    // Huge pages are reserved by hand, so the pool sizes the threads and not the other way round.
    let spdk_memory_bytes = keys.spdk.as_ref().and_then(|it| it.memory.get()).map(to_usize);
    let spdk_memory_bytes =
        spdk_memory_bytes.or(rdma_memory_bytes).unwrap_or(POOL_BYTES_PER_THREAD);
    let addresses = ports.iter().copied().chain(advertised).filter(|_| locates);
    let locate = |disk: PathBuf| locates.then(|| node_of_disk(&disk)).flatten();
    let demand = Demand {
        has_master: keys.master.is_some(),
        has_blockserver: keys.blockserver.is_some(),
        has_gateway: keys.gateway.is_some(),
        disks: disks.map(|disks| disks.into_iter().map(locate).collect()),
        nic_nodes: addresses.flat_map(nodes_of_address).collect(),
        threads: keys.threads.get().map(to_usize),
        cpus: keys.cpus.get().unwrap_or_default(),
        uses_numa,
        rdma_ports: if is_rdma_off { 0 } else { ports.len() },
        rdma_memory_bytes,
        spdk_memory_bytes: has_spdk.then_some(spdk_memory_bytes),
    };
    let mut plan = ThreadPlan::new(&machine, &demand);
    plan.threads = plan.threads.min(256);
    keys.threads.apply(&mut plan.threads);
    ensure!(
        [0, plan.threads].contains(&demand.cpus.len()),
        "`cpus` must name one CPU for each of the {} `threads`",
        plan.threads
    );
    Ok(plan)
}

/// The default of `blockserver.index_cache`.
pub fn index_cache_bytes(memory_bytes: Option<u64>, threads: usize) -> u64 {
    let least_bytes = INDEX_CACHE_BYTES_PER_THREAD * threads as u64;
    least_bytes.max(memory_bytes.unwrap_or(0) / INDEX_CACHE_DIVISOR)
}

/// The default of `fabric.link_groups`.
pub fn sharing(threads: usize) -> Sharing {
    if threads > MESH_THREADS_MAX { Sharing::Groups(NonZeroU16::MIN) } else { Sharing::Automatic }
}
