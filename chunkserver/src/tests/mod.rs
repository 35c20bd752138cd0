//! Whole ChunkServers in a simulation, with the test as their client and their masters.

mod disks;
mod parts;
mod readers;
mod repair;
mod serving;
mod throttle;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use cairn_fabric::{CallError, Fabric, FabricNode};
use cairn_protocol::control::{MasterError, Masters, PendingReply, Transport};
use cairn_protocol::pb::{self, replica_report::State, replica_task::Action};
use cairn_protocol::unit::{Kind, Sequence, Stamp, Trailer, UNIT_BYTES, UNIT_STRIDE, append_bytes};
use cairn_protocol::wire::{Append, Code, Create, Fence, Fenced, Fetch, Replica, Request};
use cairn_protocol::{BLOCK_BYTES, ChunkId, ClusterId, DiskId, Endpoint, Epoch, crc32c};
use cairn_reactor::net::Listener;
use cairn_reactor::sim::{DiskConfig, Host, Process, Sim, SimDisk};
use cairn_reactor::{Buf, BufMut};

use crate::{ChunkServer, Config, Error};

const CLUSTER: ClusterId = ClusterId(7);
const CHUNK: ChunkId = ChunkId(1);
const STAMP: Stamp = Stamp { cluster: CLUSTER, chunk: CHUNK };
const EPOCH: Epoch = Epoch(1);
const PORT: u16 = 9000;
const PATHS: [&str; 2] = ["/dev/a", "/dev/b"];

/// What the masters know of one node, and what they will tell it next.
#[derive(Default)]
struct MastersView {
    is_down: bool,
    level: u32,
    disks: Vec<pb::DiskReport>,
    unmounted: Vec<pb::UnmountedDisk>,
    replicas: BTreeMap<(u64, u64), pb::ReplicaReport>,
    scrub: pb::ScrubReport,
    directives: pb::ChunkDirectives,
}

#[derive(Clone, Default)]
struct FakeMasters(Arc<Mutex<MastersView>>);

impl Transport for FakeMasters {
    fn send(&self, request: pb::Request) -> PendingReply {
        let heartbeat = match request.body {
            Some(pb::request::Body::ChunkHeartbeat(heartbeat)) => heartbeat,
            Some(pb::request::Body::SyncArchive(_)) => {
                return Box::pin(async { Err(MasterError::Unreachable("no archive".into())) });
            }
            Some(pb::request::Body::GetStatus(_)) => {
                let node = pb::NodeStatus {
                    name: "node-0".into(),
                    roles: vec!["chunkserver".into()],
                    ..Default::default()
                };
                let is_known = !self.0.lock().unwrap().disks.is_empty();
                let nodes = is_known.then_some(node).into_iter().collect();
                let body = Some(pb::reply::Body::Status(pb::Status { nodes, ..<_>::default() }));
                return Box::pin(async { Ok(pb::Reply { body, ..Default::default() }) });
            }
            other => panic!("a ChunkServer does not send {other:?}"),
        };
        let mut view = self.0.lock().unwrap();
        if view.is_down {
            return Box::pin(async { Err(MasterError::Unreachable("away".into())) });
        }
        if heartbeat.begins_inventory {
            view.replicas.clear();
        }
        view.replicas.extend(heartbeat.replicas.iter().map(|r| ((r.disk, r.chunk), *r)));
        view.unmounted = heartbeat.unmounted;
        (view.disks, view.scrub) = (heartbeat.disks, heartbeat.scrub.unwrap());
        let body = Some(pb::reply::Body::ChunkDirectives(std::mem::take(&mut view.directives)));
        let level = view.level;
        Box::pin(async move { Ok(pb::Reply { body, level, ..Default::default() }) })
    }
}

/// Nodes of two threads and two disks. A node's replica is on its second disk.
struct Cluster {
    nodes: Vec<(Host, FakeMasters)>,
    client: Process,
    fabric: Fabric,
    sim: Sim,
}

impl Cluster {
    fn new(seed: u64, count: usize) -> Self {
        let sim = Sim::new(seed);
        let client = sim.host("client").start("client", 1);
        let fabric = client.block_on(async {
            FabricNode::new(CLUSTER, client.handles(), cairn_fabric::Config::unchecked()).fabric(0)
        });
        let nodes = (0..count).map(|i| (sim.host(&format!("node-{i}")), FakeMasters::default()));
        let cluster = Self { nodes: nodes.collect(), client, fabric, sim };
        for (node, (host, _)) in cluster.nodes.iter().enumerate() {
            PATHS.iter().for_each(|path| drop(host.add_disk(path, DiskConfig::new(16 << 20))));
            cluster.start(node).unwrap();
        }
        cluster
    }

    fn start(&self, node: usize) -> Result<ChunkServer, Error> {
        self.start_with_threads(node, 2)
    }

    fn start_with_threads(&self, node: usize, threads: u16) -> Result<ChunkServer, Error> {
        let (host, masters) = &self.nodes[node];
        let (process, address) = (host.start("chunkserver", threads.into()), host.address(PORT));
        let config = Config {
            disks: PATHS.map(Into::into).into(),
            extent_bytes: 64 << 10,
            sparse: Some(false),
            queue_bytes: 0,
            device_queue_bytes: 256 << 10,
            repair_idle_bytes_per_second: 8 << 20,
            repair_busy_bytes_per_second: Some(1 << 20),
            ..Config::new(host.name(), address, host.name())
        };
        let server = ChunkServer::new(config, Masters::new(masters.clone()), threads);
        let fabrics =
            FabricNode::new(CLUSTER, process.handles(), cairn_fabric::Config::unchecked());
        for thread in 0..threads {
            let (server, fabrics) = (server.clone(), fabrics.clone());
            self.sim.block_on(process.spawn_on(thread.into(), async move {
                let fabric = fabrics.fabric(thread);
                if thread == 0 {
                    fabrics.listen(Listener::bind_tcp(address).unwrap(), address);
                }
                server.start(fabric).await
            }))?;
        }
        self.wait_ms(100);
        Ok(server)
    }

    fn restart(&self, node: usize) {
        self.nodes[node].0.power_cut();
        self.start(node).unwrap();
        // The first call finds that the old connection is gone.
        let probe = Fetch { replica: self.replica(node), ..Fetch::default() };
        drop(self.try_call(node, probe, Buf::default()));
        self.wait_ms(500);
    }

    fn wait_ms(&self, milliseconds: u64) {
        self.sim.run_for(Duration::from_millis(milliseconds));
    }

    fn view(&self, node: usize) -> MutexGuard<'_, MastersView> {
        self.nodes[node].1.0.lock().unwrap()
    }

    fn disk(&self, node: usize) -> SimDisk {
        self.nodes[node].0.disk(PATHS[1])
    }

    fn replica(&self, node: usize) -> Replica {
        let disk = self.view(node).disks.iter().find(|disk| disk.path == PATHS[1]).unwrap().id;
        Replica { disk: DiskId(disk), chunk: CHUNK }
    }

    fn endpoint(&self, node: usize) -> Endpoint {
        Endpoint { address: self.nodes[node].0.address(PORT), thread: 1 }
    }

    fn report(&self, node: usize) -> pb::ReplicaReport {
        let key = (self.replica(node).disk.0, CHUNK.0);
        self.view(node).replicas.get(&key).copied().unwrap_or_default()
    }

    fn try_call<R: Request>(
        &self,
        node: usize,
        head: R,
        body: Buf,
    ) -> Result<(R::Reply, Buf), CallError> {
        let (to, limit) = (self.endpoint(node), Duration::from_secs(5));
        self.client.block_on(async { self.fabric.call(to, &head, body.into(), limit).await })
    }

    fn call<R: Request>(&self, node: usize, head: R, body: Buf) -> Result<(R::Reply, Buf), Code> {
        self.try_call(node, head, body).map_err(|error| match error {
            CallError::Refused(refusal) => refusal.code,
            error => panic!("{error}"),
        })
    }

    fn append(&self, node: usize, offset_bytes: u32, body: Buf) -> Result<(), Code> {
        let head =
            Append { replica: self.replica(node), epoch: EPOCH, offset_bytes, ..Append::default() };
        self.call(node, head, body).map(drop)
    }

    fn fence(&self, node: usize, epoch: u64) -> Result<Fenced, Code> {
        let head = Fence { replica: self.replica(node), epoch: Epoch(epoch) };
        self.call(node, head, Buf::default()).map(|(fenced, _)| fenced)
    }

    /// Creates the replica with appends of these many units, and returns its length.
    fn fill(&self, node: usize, appends: &[u32]) -> u32 {
        let replica = self.replica(node);
        self.call(node, create(replica, 0), Buf::default()).unwrap();
        appends.iter().fold(0, |offset_bytes, &count| {
            self.append(node, offset_bytes, units(offset_bytes, count)).unwrap();
            offset_bytes + append_bytes(count, 4096)
        })
    }

    fn intact_units(&self, node: usize, length_bytes: u32) -> usize {
        let fetch = Fetch { replica: self.replica(node), length_bytes, ..Fetch::default() };
        let (_, bytes) = self.call(node, fetch, Buf::default()).unwrap();
        STAMP.find(&bytes, 0).filter(|found| found.is_intact()).count()
    }

    /// The offset of a disk's only chunk, which lies in one run.
    fn start_of_chunk(&self, node: usize) -> u64 {
        let disk = self.disk(node);
        let first = &units(0, 1)[..8];
        (0..).step_by(64 << 10).find(|&at| disk.peek(at, 8) == first).unwrap()
    }

    fn corrupt(&self, node: usize, offset_bytes: u32, length: usize) {
        self.disk(node).corrupt(self.start_of_chunk(node) + u64::from(offset_bytes), length);
    }

    fn assign(&self, node: usize, action: Action, length_bytes: u32, sources: &[usize]) {
        let sources = sources.iter().map(|&source| pb::DiskRoute {
            id: self.replica(source).disk.0,
            address: self.endpoint(source).address.to_string(),
            thread: 1,
            ..Default::default()
        });
        let task = pb::ReplicaTask {
            action: action.into(),
            disk: self.replica(node).disk.0,
            chunk: CHUNK.0,
            length_bytes,
            alignment_bytes: 4096,
            sources: sources.collect(),
            good_copies: 1,
            ..Default::default()
        };
        self.view(node).directives.tasks.push(task);
    }
}

fn create(replica: Replica, level: u32) -> Create {
    let (capacity_bytes, alignment_bytes) = (12 << 20, 4096);
    Create { replica, epoch: EPOCH, capacity_bytes, alignment_bytes, level, packed: 0 }
}

/// The body of one append of `count` units.
fn units(offset_bytes: u32, count: u32) -> Buf {
    let mut bytes = BufMut::zeroed(append_bytes(count, 4096) as usize);
    for (index, unit) in (0..count).zip(bytes.chunks_exact_mut(UNIT_BYTES)) {
        let at = offset_bytes + index * UNIT_STRIDE;
        fastrand::Rng::with_seed(at.into()).fill(&mut unit[..BLOCK_BYTES]);
        let crc = crc32c(&unit[..BLOCK_BYTES]);
        let trailer = Trailer::new(Kind::Data, index, Sequence::default(), crc);
        STAMP.write(unit, trailer, at, (count - 1 - index).try_into().unwrap());
    }
    bytes.freeze()
}
