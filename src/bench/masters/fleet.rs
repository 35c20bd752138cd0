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

use cairn_masters::GrpcTransport;
use cairn_protocol::{
    CHUNK_MAX_BYTES, SegmentId, VERSION,
    archive::Index,
    control::{Call, Code, HEARTBEAT_INTERVAL, MasterError, Masters, Pending, Transport},
    pb::{self, replica_order::Action, replica_report::State},
};
use prost::Message;
use tokio::{
    task::{JoinHandle, spawn_local},
    time::{Instant, sleep, sleep_until},
};

use super::{Options, group::Group};

pub const DISKS_PER_NODE: u64 = 12;
pub const COPIES: u32 = 3;
const DISK_MIN_BYTES: u64 = 16 << 30;
const THREADS: u32 = 4;

/// The messages between nodes and masters, without gRPC's and TLS's framing.
#[derive(Default)]
pub struct Traffic {
    pub calls: AtomicU64,
    pub bytes: AtomicU64,
}

/// Counts calls and their bytes.
struct Metered(GrpcTransport, Arc<Traffic>);

impl Transport for Metered {
    fn send(&self, request: pb::Request) -> Pending {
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
type Key = (u64, u64);

/// A node's replicas, which are all full and sealed.
#[derive(Default)]
struct Shelf {
    replicas: BTreeSet<Key>,
    changed: BTreeSet<Key>,
    counts: BTreeMap<u64, u64>,
    inventory_next: Option<Key>,
}

impl Shelf {
    fn set(&mut self, key: Key, present: bool) {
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
        let report = |(disk, chunk): Key, present: bool| {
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
    shelf: RefCell<Shelf>,
    /// The disks that keep the masters' archive log.
    archives: RefCell<BTreeSet<u64>>,
    tasks: RefCell<Vec<JoinHandle<()>>>,
}

/// A segment that has been filled, as its owner has it open.
#[derive(Clone, Copy)]
pub struct Open {
    pub epoch: u64,
    pub revision: u64,
}

/// All the simulated nodes, and what the benchmark observes through them.
pub struct Fleet {
    /// Set while the masters are blank. A real node then offers its archive, and starts no role.
    pub is_locked_out: Cell<bool>,
    nodes: Vec<Rc<Node>>,
    /// A segment is removed from here while its owner refreshes it.
    pub segments: RefCell<BTreeMap<SegmentId, Open>>,
    pub traffic: Arc<Traffic>,
    /// When the masters first sent a repair task for a chunk that lacks a replica.
    pub first_repair: Cell<Option<Instant>>,
    /// A start time, and the longest heartbeat that began after it.
    longest: Cell<(Instant, Duration)>,
}

impl Fleet {
    /// The disks are large enough to end up a third full.
    pub fn start(options: &Options, group: &Group) -> Rc<Self> {
        let raw_bytes = options.chunks * u64::from(COPIES * CHUNK_MAX_BYTES);
        let disk_bytes = 3 * raw_bytes / (u64::from(options.nodes) * DISKS_PER_NODE);
        let traffic = Arc::<Traffic>::default();
        let node = |number: u16| {
            let name = format!("node-{number}");
            let disk = |slot: u64| pb::DiskReport {
                id: u64::from(number) * DISKS_PER_NODE + slot + 1,
                path: format!("/dev/nvme{slot}n1"),
                capacity_bytes: disk_bytes.max(DISK_MIN_BYTES),
                granule_bytes: 4096,
                extent_bytes: 1 << 20,
                ..Default::default()
            };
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
                masters: Masters::new(Metered(group.connect(&group.node), traffic.clone())),
                disks: (0..DISKS_PER_NODE).map(disk).collect(),
                shelf: RefCell::default(),
                archives: RefCell::default(),
                tasks: RefCell::default(),
            })
        };
        let fleet = Rc::new(Self {
            is_locked_out: Cell::new(false),
            nodes: (0..options.nodes).map(node).collect(),
            segments: RefCell::default(),
            traffic,
            first_repair: Cell::new(None),
            longest: Cell::new((Instant::now(), Duration::ZERO)),
        });
        for node in &fleet.nodes {
            node.tasks.replace(vec![
                spawn_local(fleet.clone().chunkserver(node.clone())),
                spawn_local(fleet.clone().blockserver(node.clone())),
                spawn_local(report_each_second(node.clone())),
            ]);
        }
        fleet
    }

    /// Puts a sealed chunk on its disks.
    pub fn store(&self, chunk: &pb::ChunkInfo) {
        for &disk in &chunk.disks {
            let node =
                usize::try_from((disk - 1) / DISKS_PER_NODE).expect("one of the fleet's disks");
            self.nodes[node].shelf.borrow_mut().set((disk, chunk.id), true);
        }
    }

    /// Stops the node with the most replicas, and returns its name and their number.
    pub fn lose_fullest(&self) -> (String, usize) {
        let count = |node: &&Rc<Node>| node.shelf.borrow().replicas.len();
        let node = self.nodes.iter().max_by_key(count).expect("there are nodes");
        node.tasks.take().iter().for_each(JoinHandle::abort);
        (node.identity.name.clone(), count(&node))
    }

    /// The longest heartbeat since the last call of this method.
    pub fn take_longest(&self) -> Duration {
        self.longest.replace((Instant::now(), Duration::ZERO)).1
    }

    async fn beat<C: Call>(&self, node: &Node, call: C) -> Result<C::Reply, MasterError> {
        while self.is_locked_out.get() {
            sleep(HEARTBEAT_INTERVAL).await;
        }
        let began = Instant::now();
        let reply = node.masters.call(call).await;
        let (since, longest) = self.longest.get();
        if began >= since {
            self.longest.set((since, longest.max(began.elapsed())));
        }
        reply
    }

    async fn chunkserver(self: Rc<Self>, node: Rc<Node>) {
        sleep(HEARTBEAT_INTERVAL.mul_f64(fastrand::f64())).await;
        let (mut begins_inventory, mut limit, mut reported_serial) = (true, 0, 0);
        for serial in 1.. {
            let next = Instant::now() + HEARTBEAT_INTERVAL;
            let (replicas, more) = node.shelf.borrow_mut().take(begins_inventory, limit);
            let keys: Vec<_> =
                replicas.iter().map(|replica| (replica.disk, replica.chunk)).collect();
            let disk = |disk: &pb::DiskReport| {
                let count = node.shelf.borrow().counts.get(&disk.id).copied().unwrap_or(0);
                pb::DiskReport { used_bytes: count * u64::from(CHUNK_MAX_BYTES), ..disk.clone() }
            };
            let heartbeat = pb::ChunkHeartbeat {
                duplicates: Vec::new(),
                unmounted: Vec::new(),
                node: Some(node.identity.clone()),
                serial,
                disks: node.disks.iter().map(disk).collect(),
                begins_inventory,
                replicas,
                scrub: Some(pb::ScrubReport::default()),
                more,
                reported_serial,
            };
            match self.beat(&node, heartbeat).await {
                Ok(reply) => {
                    if begins_inventory || !keys.is_empty() {
                        reported_serial = serial;
                    }
                    let goes_on = if reply.send_inventory { !begins_inventory } else { more };
                    (begins_inventory, limit) = (reply.send_inventory, reply.reports_max as usize);
                    reply.orders.iter().for_each(|order| self.obey(&node, order));
                    for &disk in &reply.archive_disks {
                        if node.archives.borrow_mut().insert(disk) {
                            let task = spawn_local(keep_archive(node.clone(), disk));
                            node.tasks.borrow_mut().push(task);
                        }
                    }
                    if goes_on {
                        continue;
                    }
                }
                Err(_) => node.shelf.borrow_mut().changed.extend(keys),
            }
            sleep_until(next).await;
        }
    }

    fn obey(&self, node: &Node, order: &pb::ReplicaOrder) {
        if order.action() == Action::Mend && order.good_copies < COPIES {
            self.first_repair.set(self.first_repair.get().or(Some(Instant::now())));
        }
        node.shelf.borrow_mut().set((order.disk, order.chunk), order.action() != Action::Drop);
    }

    async fn blockserver(self: Rc<Self>, node: Rc<Node>) {
        sleep(HEARTBEAT_INTERVAL.mul_f64(fastrand::f64())).await;
        let (mut last, mut assignments) = (pb::BlockOrders::default(), Vec::new());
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
            if let Ok(mut reply) = self.beat(&node, heartbeat).await {
                if reply.assignments_digest != last.assignments_digest {
                    assignments = std::mem::take(&mut reply.assignments);
                }
                last = pb::BlockOrders { disks: Vec::new(), ..reply };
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
    async fn refresh(self: Rc<Self>, node: Rc<Node>, assignment: pb::Assignment, mut open: Open) {
        let pb::Assignment { segment, thread, revision } = assignment;
        let mut info = node.masters.call(pb::GetSegment { segment, epoch: open.epoch }).await;
        if info.as_ref().is_err_and(|error| error.code() == Some(Code::Stale)) {
            let name = node.identity.name.clone();
            info = node.masters.call(pb::OpenSegment { segment, node: name, thread }).await;
        }
        if let Ok(info) = info {
            open = Open { epoch: info.epoch, revision };
        }
        self.segments.borrow_mut().insert(segment.unwrap_or_default().into(), open);
    }
}

/// Keeps the archive in memory, so the time of a metadata recovery leaves out reading it from a
/// disk.
async fn keep_archive(node: Rc<Node>, disk: u64) {
    let Ok(welcome) = super::load::insist(&node.masters, pb::Hello {}).await else { return };
    let (name, cluster) = (node.identity.name.clone(), welcome.cluster);
    let mut report = pb::SyncArchive { node: name, disk, cluster, ..<_>::default() };
    let mut index = Index::default();
    loop {
        match node.masters.call(report.clone()).await {
            Ok(orders) if !orders.idle => index.obey(orders, &mut report),
            _ => sleep(HEARTBEAT_INTERVAL).await,
        }
    }
}

/// The calls that every daemon makes each second, even if its links are idle.
async fn report_each_second(node: Rc<Node>) {
    let (mut pause, mut known_serial) = (Duration::from_secs_f64(fastrand::f64()), 0);
    loop {
        sleep(std::mem::replace(&mut pause, Duration::from_secs(1))).await;
        let report = pb::Report { node: node.identity.name.clone(), token: 1, ..<_>::default() };
        node.masters.call(report).await.ok();
        if let Ok(trust) = node.masters.call(pb::GetTrust { known_serial }).await {
            known_serial = trust.serial;
        }
    }
}
