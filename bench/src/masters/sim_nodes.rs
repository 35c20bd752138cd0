//! Simulated storage nodes. Each makes the calls of a real ChunkServer and BlockServer on its own
//! connection, stores no data, and completes every replica task at once.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use cairn_masters_client::GrpcTransport;
use cairn_protocol::{
    CHUNK_MAX_BYTES, SegmentId, VERSION,
    archive::ArchiveIndex,
    control::{Call, Code, HEARTBEAT_INTERVAL, MasterError, Masters, PendingReply, Transport},
    pb::{self, replica_report::State, replica_task::Action},
};
use prost::Message;
use tokio::{
    task::{JoinHandle, spawn_local},
    time::{Instant, sleep, sleep_until},
};

use super::group::{MasterGroup, call_with_retry};
use super::options::Options;

pub const DISKS_PER_NODE: u64 = 12;
const COPIES: u32 = 3;
const DISK_MIN_BYTES: u64 = 16 << 30;
const THREADS: u32 = 4;

/// The messages between nodes and masters, without gRPC's and TLS's framing.
#[derive(Default)]
pub struct Traffic {
    pub calls: AtomicU64,
    pub bytes: AtomicU64,
}

/// Counts calls and their bytes.
struct MeteredTransport(GrpcTransport, Arc<Traffic>);

impl Transport for MeteredTransport {
    fn send(&self, request: pb::Request) -> PendingReply {
        let (sent, traffic) = (request.encoded_len(), self.1.clone());
        let reply = self.0.send(request);
        Box::pin(async move {
            reply.await.inspect(|reply| {
                traffic.calls.fetch_add(1, Relaxed);
                traffic.bytes.fetch_add((sent + reply.encoded_len()) as u64, Relaxed);
            })
        })
    }
}

/// A disk and a chunk.
type ReplicaKey = (u64, u64);

/// A node's replicas, which are all full and sealed.
#[derive(Default)]
struct Inventory {
    replicas: BTreeSet<ReplicaKey>,
    changed: BTreeSet<ReplicaKey>,
    counts: BTreeMap<u64, u64>,
    inventory_next: Option<ReplicaKey>,
}

impl Inventory {
    fn set(&mut self, key: ReplicaKey, present: bool) {
        let count = self.counts.entry(key.0).or_default();
        match present {
            true => *count += u64::from(self.replicas.insert(key)),
            false => *count -= u64::from(self.replicas.remove(&key)),
        }
        self.changed.insert(key);
    }

    /// The replicas for the next heartbeat, and whether more are waiting.
    fn take(&mut self, begins_inventory: bool, limit: usize) -> (Vec<pb::ReplicaReport>, bool) {
        if begins_inventory {
            (self.changed, self.inventory_next) = (BTreeSet::new(), Some((0, 0)));
        }
        let report = |(disk, chunk): ReplicaKey, present: bool| {
            let (state, length_bytes) =
                if present { (State::Sealed, CHUNK_MAX_BYTES) } else { (State::Absent, 0) };
            pb::ReplicaReport { disk, chunk, state: state.into(), length_bytes, ..<_>::default() }
        };
        let changed = std::iter::from_fn(|| self.changed.pop_first()).take(limit);
        let mut reports: Vec<_> =
            changed.map(|key| report(key, self.replicas.contains(&key))).collect();
        if let Some(next) = self.inventory_next {
            let mut rest = self.replicas.range(next..).copied();
            reports.extend(rest.by_ref().take(limit).map(|key| report(key, true)));
            self.inventory_next = rest.next();
        }
        (reports, self.inventory_next.is_some() || !self.changed.is_empty())
    }
}

struct Node {
    identity: pb::NodeIdentity,
    masters: Masters,
    disks: Vec<pb::DiskReport>,
    inventory: RefCell<Inventory>,
    tasks: RefCell<Vec<JoinHandle<()>>>,
}

/// A segment that has been filled, as its owner has it open.
#[derive(Clone, Copy)]
pub struct OpenedSegment {
    pub epoch: u64,
    pub revision: u64,
}

/// All the simulated nodes, and what the benchmark observes through them.
pub struct SimNodes {
    /// Set while the masters are blank. A real node then offers its archive, and starts no role.
    pub heartbeats_paused: Cell<bool>,
    nodes: Vec<Rc<Node>>,
    /// A segment is removed from here while its owner refreshes it.
    pub segments: RefCell<BTreeMap<SegmentId, OpenedSegment>>,
    pub traffic: Arc<Traffic>,
    /// When the masters first sent a repair task for a chunk that lacks a replica.
    pub first_repair: Cell<Option<Instant>>,
    /// A start time, and the longest heartbeat that began after it.
    longest_heartbeat: Cell<(Instant, Duration)>,
}

impl SimNodes {
    /// The disks are large enough to end up a third full.
    pub fn start(options: &Options, group: &MasterGroup) -> Rc<Self> {
        let raw_bytes = options.chunks * u64::from(COPIES * CHUNK_MAX_BYTES);
        let disk_bytes = 3 * raw_bytes / (u64::from(options.nodes) * DISKS_PER_NODE);
        let traffic = Arc::<Traffic>::default();
        let node = |number: u16| {
            let name = format!("node-{number}");
            let disk = |slot: u64| pb::DiskReport {
                id: u64::from(number) * DISKS_PER_NODE + slot + 1,
                path: format!("/dev/nvme{slot}n1"),
                capacity_bytes: disk_bytes.max(DISK_MIN_BYTES),
                alignment_bytes: 4096,
                extent_bytes: 1 << 20,
                ..Default::default()
            };
            let transport = MeteredTransport(group.connect(&group.node), traffic.clone());
            Rc::new(Node {
                identity: pb::NodeIdentity {
                    failure_domain: name.clone(),
                    name,
                    // Masters never call a node.
                    address: format!("127.0.0.1:{}", number + 1),
                    threads: THREADS,
                    instance: fastrand::u64(1..),
                    version: VERSION.to_owned(),
                    ..Default::default()
                },
                masters: Masters::new(transport),
                disks: (0..DISKS_PER_NODE).map(disk).collect(),
                inventory: RefCell::default(),
                tasks: RefCell::default(),
            })
        };
        let sim = Rc::new(Self {
            heartbeats_paused: Cell::new(false),
            nodes: (0..options.nodes).map(node).collect(),
            segments: RefCell::default(),
            traffic,
            first_repair: Cell::new(None),
            longest_heartbeat: Cell::new((Instant::now(), Duration::ZERO)),
        });
        for node in &sim.nodes {
            node.tasks.replace(vec![
                spawn_local(sim.clone().run_chunkserver(node.clone())),
                spawn_local(sim.clone().run_blockserver(node.clone())),
                spawn_local(report_each_second(node.clone())),
            ]);
        }
        sim
    }

    /// Puts a sealed chunk on its disks.
    pub fn store(&self, chunk: &pb::ChunkInfo) {
        for &disk in &chunk.disks {
            let node = usize::try_from((disk - 1) / DISKS_PER_NODE).expect("a simulated disk");
            self.nodes[node].inventory.borrow_mut().set((disk, chunk.id), true);
        }
    }

    /// Stops the node with the most replicas, and returns its name and their number.
    pub fn stop_fullest(&self) -> (String, usize) {
        let count = |node: &&Rc<Node>| node.inventory.borrow().replicas.len();
        let node = self.nodes.iter().max_by_key(count).expect("there are nodes");
        node.tasks.take().iter().for_each(JoinHandle::abort);
        (node.identity.name.clone(), count(&node))
    }

    /// The longest heartbeat since the last call of this method.
    pub fn take_longest_heartbeat(&self) -> Duration {
        self.longest_heartbeat.replace((Instant::now(), Duration::ZERO)).1
    }

    async fn send_heartbeat<C: Call>(&self, node: &Node, call: C) -> Result<C::Reply, MasterError> {
        while self.heartbeats_paused.get() {
            sleep(HEARTBEAT_INTERVAL).await;
        }
        let began = Instant::now();
        let reply = node.masters.call(call).await;
        let (since, longest) = self.longest_heartbeat.get();
        if began >= since {
            self.longest_heartbeat.set((since, longest.max(began.elapsed())));
        }
        reply
    }

    async fn run_chunkserver(self: Rc<Self>, node: Rc<Node>) {
        sleep(HEARTBEAT_INTERVAL.mul_f64(fastrand::f64())).await;
        let (mut begins_inventory, mut limit, mut reported_serial) = (true, 0, 0);
        // The disks that keep the masters' archive log.
        let mut archives = BTreeSet::new();
        for serial in 1.. {
            let next = Instant::now() + HEARTBEAT_INTERVAL;
            let (replicas, more) = node.inventory.borrow_mut().take(begins_inventory, limit);
            let keys: Vec<_> =
                replicas.iter().map(|replica| (replica.disk, replica.chunk)).collect();
            let disk = |disk: &pb::DiskReport| {
                let count = node.inventory.borrow().counts.get(&disk.id).copied().unwrap_or(0);
                pb::DiskReport { used_bytes: count * u64::from(CHUNK_MAX_BYTES), ..disk.clone() }
            };
            let heartbeat = pb::ChunkHeartbeat {
                node: Some(node.identity.clone()),
                serial,
                disks: node.disks.iter().map(disk).collect(),
                begins_inventory,
                replicas,
                scrub: Some(pb::ScrubReport::default()),
                more,
                reported_serial,
                ..Default::default()
            };
            match self.send_heartbeat(&node, heartbeat).await {
                Ok(reply) => {
                    if begins_inventory || !keys.is_empty() {
                        reported_serial = serial;
                    }
                    let keep_going = if reply.send_inventory { !begins_inventory } else { more };
                    (begins_inventory, limit) = (reply.send_inventory, reply.reports_max as usize);
                    reply.tasks.iter().for_each(|task| self.run_task(&node, task));
                    let added = reply.archive_disks.iter().filter(|&&disk| archives.insert(disk));
                    let tasks = added.map(|&disk| spawn_local(keep_archive(node.clone(), disk)));
                    node.tasks.borrow_mut().extend(tasks);
                    if keep_going {
                        continue;
                    }
                }
                Err(_) => node.inventory.borrow_mut().changed.extend(keys),
            }
            sleep_until(next).await;
        }
    }

    fn run_task(&self, node: &Node, task: &pb::ReplicaTask) {
        if task.action() == Action::Repair && task.good_copies < COPIES {
            self.first_repair.set(self.first_repair.get().or(Some(Instant::now())));
        }
        node.inventory.borrow_mut().set((task.disk, task.chunk), task.action() != Action::Drop);
    }

    async fn run_blockserver(self: Rc<Self>, node: Rc<Node>) {
        sleep(HEARTBEAT_INTERVAL.mul_f64(fastrand::f64())).await;
        let (mut last, mut assignments) = (pb::BlockDirectives::default(), Vec::new());
        loop {
            let next = Instant::now() + HEARTBEAT_INTERVAL;
            let usage =
                |it: &pb::Assignment| pb::SegmentUsage { segment: it.segment, ..<_>::default() };
            let heartbeat = pb::BlockHeartbeat {
                node: Some(node.identity.clone()),
                assignments_digest: last.assignments_digest,
                disks_digest: last.disks_digest,
                usage: assignments.iter().filter(|_| last.send_usage).map(usage).collect(),
            };
            if let Ok(mut reply) = self.send_heartbeat(&node, heartbeat).await {
                if reply.assignments_digest != last.assignments_digest {
                    assignments = std::mem::take(&mut reply.assignments);
                }
                last = pb::BlockDirectives { disks: Vec::new(), ..reply };
            }
            for &assignment in &assignments {
                let id = assignment.segment.unwrap_or_default().into();
                let known = self.segments.borrow().get(&id).copied();
                if let Some(open) = known.filter(|open| open.revision != assignment.revision) {
                    self.segments.borrow_mut().remove(&id);
                    spawn_local(self.clone().refresh(node.clone(), assignment, open));
                }
            }
            sleep_until(next).await;
        }
    }

    /// Fetches a segment's changes, or opens the segment as its new owner.
    async fn refresh(
        self: Rc<Self>,
        node: Rc<Node>,
        assignment: pb::Assignment,
        mut open: OpenedSegment,
    ) {
        let pb::Assignment { segment, thread, revision } = assignment;
        let mut info = node.masters.call(pb::GetSegment { segment, epoch: open.epoch }).await;
        if info.as_ref().is_err_and(|error| error.code() == Some(Code::Stale)) {
            let name = node.identity.name.clone();
            info = node.masters.call(pb::OpenSegment { segment, node: name, thread }).await;
        }
        if let Ok(info) = info {
            open = OpenedSegment { epoch: info.epoch, revision };
        }
        self.segments.borrow_mut().insert(segment.unwrap_or_default().into(), open);
    }
}

/// Keeps the archive in memory, so the time of a metadata recovery leaves out reading it from a
/// disk.
async fn keep_archive(node: Rc<Node>, disk: u64) {
    let Ok(hello) = call_with_retry(&node.masters, pb::Hello {}).await else { return };
    let (name, cluster) = (node.identity.name.clone(), hello.cluster);
    let mut report = pb::SyncArchive { node: name, disk, cluster, ..<_>::default() };
    let mut index = ArchiveIndex::default();
    loop {
        match node.masters.call(report.clone()).await {
            Ok(directives) if !directives.idle => index.apply_directives(directives, &mut report),
            _ => sleep(HEARTBEAT_INTERVAL).await,
        }
    }
}

/// The calls that every daemon makes each second, even if its links are idle.
async fn report_each_second(node: Rc<Node>) {
    let (mut delay, mut known_serial) = (Duration::from_secs_f64(fastrand::f64()), 0);
    loop {
        sleep(std::mem::replace(&mut delay, Duration::from_secs(1))).await;
        let report = pb::Report { node: node.identity.name.clone(), token: 1, ..<_>::default() };
        node.masters.call(report).await.ok();
        if let Ok(trust) = node.masters.call(pb::GetTrust { known_serial }).await {
            known_serial = trust.serial;
        }
    }
}
