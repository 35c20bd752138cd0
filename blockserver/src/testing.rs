//! A simulated cluster for the tests of a segment's parts: masters and disks that keep one
//! segment in memory, and fail as a test tells them to.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use cairn_fabric::{CallError, FabricNode, Incoming};
use cairn_protocol::{
    BLOCK_BYTES, ChunkId, ClusterId, DiskId, Endpoint, Epoch, SegmentId, SnapshotId, VolumeId,
    control::{self, MasterError, Masters, PendingReply, Transport},
    crc32c,
    pb::{self, log_entry::Step, reply, request, segment_updated::Shortage},
    unit::Stamp,
    wire::{self, Code, Op, Service, WriteId},
};
use cairn_reactor::{Buf, BufList, Handle, Task, net::Listener, sim::Sim, spawn};
use zerocopy::IntoBytes;

use crate::{
    Config,
    chunks::ChunkClient,
    cluster::Cluster,
    heartbeat_state::HeartbeatState,
    limits::WorkerLimits,
    log::{Change, SegmentLog},
    map::SegmentMap,
    meta::{self, Closed, MetaClient, SegmentMeta},
    requests::head,
    shares::FairShares,
    stream,
};

const CLUSTER: ClusterId = ClusterId(1);
const SEGMENT: SegmentId = SegmentId { volume: VolumeId(1), index: 0 };
const BLOCKS: u32 = 32 << 10;
/// Each is a failure domain. A chunk goes on the first disks that its owner does not avoid.
const DISKS: u64 = 6;

/// What the masters hold, and how they fail.
#[derive(Default)]
pub struct MastersState {
    pub info: pb::SegmentInfo,
    pub is_down: bool,
    /// How long a reply takes.
    pub latency: Option<Duration>,
    /// Only the reserve has space.
    pub is_full: bool,
    /// The most that a chunk is granted, and its write alignment if that is not 4 KiB.
    pub chunk_max_bytes: Option<u32>,
    pub alignment_bytes: Option<u32>,
    /// All that GC can still get, if that is limited.
    pub cold_bytes_left: Option<u32>,
    /// The last chunk or position in the log that was given out.
    last_id: u64,
}

impl MastersState {
    pub fn chunk(&mut self, id: ChunkId) -> Option<&mut pb::ChunkInfo> {
        self.info.chunks.iter_mut().find(|chunk| chunk.id == id.0)
    }

    fn allocate(&mut self, wanted: &pb::Allocate) -> Vec<pb::ChunkInfo> {
        let mut disks = (1..=DISKS).filter(|disk| !wanted.avoid.contains(disk));
        let group = wanted.code.map(|_| pb::Group { first: self.last_id + 1, code: wanted.code });
        let (count, copies) = wanted.code.map_or((1, 3), |code| (code.data + code.parity, 1));
        let ids = self.last_id + 1..=self.last_id + u64::from(count);
        self.last_id = *ids.end();
        let alignment_bytes = self.alignment_bytes.unwrap_or(4096);
        let granted_bytes = wanted.wanted_bytes.min(self.chunk_max_bytes.unwrap_or(u32::MAX));
        let chunk = |id| pb::ChunkInfo {
            id,
            purpose: wanted.purpose,
            alignment_bytes: if wanted.packed { 512 } else { alignment_bytes },
            capacity_bytes: granted_bytes.next_multiple_of(alignment_bytes),
            disks: disks.by_ref().take(copies as usize).collect(),
            references: 1,
            group,
            copies,
            ..Default::default()
        };
        ids.map(chunk).collect()
    }

    fn update(&mut self, update: pb::UpdateSegment) -> pb::SegmentUpdated {
        let (mut reply, mut deleted) = (pb::SegmentUpdated::default(), update.discard);
        for seal in update.seal {
            self.chunk(ChunkId(seal.chunk)).unwrap().sealed_bytes = Some(seal.length_bytes);
            deleted.extend((seal.length_bytes == 0).then_some(seal.chunk));
        }
        for chunk in update.activate {
            self.last_id += 1;
            let step = Some(Step::Chunk(chunk));
            self.info.log.push(pb::LogEntry { position: self.last_id, step });
            reply.positions.push(self.last_id);
        }
        if let Some(checkpoint) = update.checkpoint {
            let previous = std::mem::replace(&mut self.info.checkpoint, checkpoint.chunks);
            deleted.extend(previous.into_iter().filter(|id| !self.info.checkpoint.contains(id)));
            deleted.extend(checkpoint.release);
            self.info.log.retain(|entry| entry.position > checkpoint.covers_position);
        }
        self.info.chunks.retain(|chunk| !deleted.contains(&chunk.id));
        self.info
            .log
            .retain(|it| !matches!(it.step, Some(Step::Chunk(id)) if deleted.contains(&id)));
        let is_cold = |wanted: &&mut pb::Allocate| wanted.purpose() == pb::ChunkPurpose::Cold;
        let mut allocate = update.allocate;
        if let Some((wanted, left)) =
            allocate.as_mut().filter(is_cold).zip(self.cold_bytes_left.as_mut())
        {
            wanted.wanted_bytes = wanted.wanted_bytes.min(*left);
            *left -= wanted.wanted_bytes;
        }
        match allocate {
            Some(wanted) if self.is_full && !wanted.from_reserve || wanted.wanted_bytes == 0 => {
                reply.set_shortage(Shortage::Space);
            }
            Some(wanted) => {
                reply.other_shards = self.allocate(&wanted);
                self.info.chunks.extend(reply.other_shards.clone());
                reply.allocated = Some(reply.other_shards.remove(0));
            }
            None => {}
        }
        reply
    }
}

#[derive(Clone, Default)]
struct FakeMasters(Arc<Mutex<MastersState>>);

impl Transport for FakeMasters {
    fn send(&self, request: pb::Request) -> PendingReply {
        let mut state = self.0.lock().unwrap();
        let body = match request.body.unwrap() {
            _ if state.is_down => Err(MasterError::Unreachable("away".into())),
            request::Body::GetSegment(call) if call.epoch == state.info.epoch => {
                Ok(reply::Body::SegmentInfo(state.info.clone()))
            }
            request::Body::UpdateSegment(call) if call.epoch == state.info.epoch => {
                Ok(reply::Body::SegmentUpdated(state.update(call)))
            }
            _ => {
                Err(MasterError::Refused { code: control::Code::Unknown, message: "stale".into() })
            }
        };
        let latency = state.latency;
        Box::pin(async move {
            if let Some(latency) = latency {
                cairn_reactor::sleep(latency).await;
            }
            body.map(Into::into)
        })
    }
}

/// Every disk's replicas, and how the disks fail.
#[derive(Default)]
pub struct Disks {
    /// With the epoch that last created or fenced it.
    replicas: BTreeMap<(DiskId, ChunkId), (Epoch, Vec<u8>)>,
    /// These hold their requests until [`Self::resume`].
    pub stalled: BTreeSet<DiskId>,
    held: Vec<Incoming>,
    /// The disks that were asked to check a replica.
    pub checked: BTreeSet<DiskId>,
}

impl Disks {
    pub fn bytes(&mut self, disk: u64, chunk: ChunkId) -> &mut Vec<u8> {
        &mut self.replicas.get_mut(&(DiskId(disk), chunk)).unwrap().1
    }

    pub fn lose(&mut self, chunk: ChunkId) {
        self.replicas.retain(|&(_, id), _| id != chunk);
    }

    pub fn resume(&mut self) {
        self.stalled.clear();
        std::mem::take(&mut self.held).into_iter().for_each(|request| self.serve(request));
    }

    fn serve(&mut self, mut request: Incoming) {
        let (replica, epoch) = match request.op() {
            Op::Create => request.parse().map(|it: wire::Create| (it.replica, Some(it.epoch))),
            Op::Append => request.parse().map(|it: wire::Append| (it.replica, Some(it.epoch))),
            Op::Fence => request.parse().map(|it: wire::Fence| (it.replica, Some(it.epoch))),
            Op::Fetch => request.parse().map(|it: wire::Fetch| (it.replica, None)),
            Op::Scan => request.parse().map(|it: wire::Scan| (it.replica, None)),
            _ => request.parse().map(|it: wire::Check| (it.replica, None)),
        }
        .unwrap();
        let key @ (disk, chunk) = (replica.disk, replica.chunk);
        if self.stalled.contains(&disk) {
            return self.held.push(request);
        }
        if request.op() == Op::Create {
            self.replicas.entry(key).or_default();
        }
        let Some((newest, bytes)) = self.replicas.get_mut(&key) else {
            return request.refuse(Code::NoSuchChunk.into());
        };
        match epoch {
            Some(epoch) if epoch < *newest => return request.refuse(Code::StaleEpoch.into()),
            Some(epoch) => *newest = epoch,
            None => {}
        }
        let end_bytes = bytes.len().try_into().unwrap();
        match request.op() {
            Op::Append => {
                assert_eq!(head::<wire::Append>(&request).offset_bytes, end_bytes);
                bytes.extend_from_slice(&request.take_body());
            }
            Op::Fence => {
                let fenced = wire::Fenced {
                    durable_bytes: end_bytes,
                    end_bytes,
                    exact: 1,
                    from_memory: 1,
                    may_lack_appends: 0,
                };
                return request.reply(&fenced, BufList::new());
            }
            Op::Fetch => {
                let fetch: wire::Fetch = head(&request);
                let range = &bytes[fetch.offset_bytes as usize..][..fetch.length_bytes as usize];
                return request.reply(&wire::Fetched::default(), Buf::copy_from(range).into());
            }
            Op::Scan => {
                let scan: wire::Scan = head(&request);
                let range = scan.offset_bytes..scan.offset_bytes + scan.length_bytes;
                let found: Vec<_> = Stamp { cluster: CLUSTER, chunk }
                    .find(bytes, 0)
                    .filter(|it| range.contains(&it.trailer.offset_bytes))
                    .map(|it| wire::Scanned { trailer: it.trailer, intact: it.is_intact().into() })
                    .collect();
                return request.reply(&(), Buf::copy_from(found.as_bytes()).into());
            }
            Op::Check => drop(self.checked.insert(disk)),
            _ => {}
        }
        request.reply(&(), BufList::new());
    }
}

/// What the metadata clients have told their listener.
#[derive(Default)]
pub struct Events(pub RefCell<Vec<&'static str>>);

impl meta::Listener for Events {
    fn closed(&self) {
        self.0.borrow_mut().push("closed");
    }

    fn refreshed(&self, _: &pb::SegmentInfo, bears_on_gc: bool) {
        self.0.borrow_mut().push(if bears_on_gc { "changed" } else { "refreshed" });
    }
}

/// One worker's cluster, in which one segment can be opened again and again.
pub struct TestCluster {
    pub cluster: Rc<Cluster>,
    pub disks: Rc<RefCell<Disks>>,
    pub events: Rc<Events>,
    masters: FakeMasters,
    address: SocketAddr,
}

pub fn run(test: impl AsyncFnOnce(TestCluster)) {
    let sim = Sim::new(1);
    sim.set_time_limit(Duration::from_secs(600));
    sim.block_on(async { test(TestCluster::start()).await });
}

impl TestCluster {
    fn start() -> Self {
        let listener = Listener::bind_tcp(([127, 0, 0, 1], 0).into()).unwrap();
        let address = listener.local_addr().unwrap();
        let node =
            FabricNode::new(CLUSTER, &[Handle::current()], cairn_fabric::Config::unchecked());
        let (fabric, disks) = (node.fabric(0), Rc::new(RefCell::new(Disks::default())));
        node.listen(listener, address);
        let served = Rc::downgrade(&disks);
        fabric.serve(Service::Chunk, move |request| {
            // A report of damage can arrive after the test has ended.
            if let Some(disks) = served.upgrade() {
                disks.borrow_mut().serve(request);
            }
        });

        let route = |id| pb::DiskRoute {
            id,
            address: address.to_string(),
            failure_domain: format!("rack-{id}"),
            ..Default::default()
        };
        let masters = FakeMasters::default();
        masters.0.lock().unwrap().info.copies = 3;
        let config = Config::new("node".into(), address, "rack".into());
        let config = Arc::new(Config { chunk_min_bytes: 128 << 10, ..config });
        let heartbeat_state = Arc::new(HeartbeatState::new(1));
        let cluster = Cluster::new(config, fabric, Masters::new(masters.clone()), heartbeat_state);
        cluster.learn_disks(&(1..=DISKS).map(route).collect::<Vec<_>>());
        Self { cluster, disks, events: Rc::default(), masters, address }
    }

    pub fn masters(&self) -> MutexGuard<'_, MastersState> {
        self.masters.0.lock().unwrap()
    }

    /// Opens the segment under a new epoch.
    pub fn open(&self) -> ChunkClient {
        let info = &mut self.masters().info;
        info.epoch += 1;
        let (meta, events) = (SegmentMeta::new(info).unwrap(), Rc::downgrade(&self.events));
        let meta =
            MetaClient::new(self.cluster.clone(), (SEGMENT, Epoch(info.epoch)), meta, events);
        ChunkClient { cluster: self.cluster.clone(), meta }
    }

    /// Opens and recovers the segment, and has its log take the writes and trims from now on.
    pub async fn open_log(&self) -> TestLog {
        self.open_log_with_cache(0).await
    }

    pub async fn open_log_with_cache(&self, index_cache_bytes: u64) -> TestLog {
        let chunks = self.open();
        let config = Config { index_cache_bytes, ..Config::clone(&self.cluster.config) };
        let limits = WorkerLimits::new(&config, 1);
        let map = SegmentMap::new(chunks.clone(), limits, BLOCKS);
        let share = FairShares::new(0).of(SEGMENT.volume);
        let log = SegmentLog::new(map.clone(), share, Rc::default());
        stream::recover(&chunks).await.unwrap();
        map.load().await.unwrap();
        let (writer, allocator, served) = (log.clone(), log.clone(), Rc::downgrade(&log));
        let _tasks = [
            spawn(async move { stream::run_writer(&writer.stream, &*writer).await }),
            spawn(async move { stream::run_allocator(&allocator.stream, &*allocator).await }),
        ]
        .map(|task| task.abort_on_drop());
        self.cluster.fabric.serve(Service::Block, move |mut request| {
            let change = match request.op() {
                Op::Write => Change::parse_write(&mut request, BLOCKS),
                _ => Change::parse_zero(head(&request), BLOCKS),
            };
            served.upgrade().unwrap().change(change.unwrap(), request);
        });
        let next_id = Cell::new(WriteId { attachment: Epoch(1), ..Default::default() });
        let to = Endpoint { address: self.address, thread: 0 };
        TestLog { chunks, map, log, next_id, to, _tasks }
    }
}

/// A running log and its map, with a client that sends it changes.
pub struct TestLog {
    pub chunks: ChunkClient,
    pub map: Rc<SegmentMap>,
    pub log: Rc<SegmentLog>,
    pub next_id: Cell<WriteId>,
    to: Endpoint,
    _tasks: [Task<Result<(), Closed>>; 2],
}

impl TestLog {
    fn send<R: wire::Request>(
        &self,
        head: impl FnOnce(WriteId) -> R,
        body: &[u8],
    ) -> Task<Result<(), Code>> {
        let head = head(self.next_id.get());
        self.next_id.update(|id| WriteId { serial: id.serial + 1, ..id });
        let (body, timeout) = (Buf::copy_from(body).into(), Duration::from_secs(60));
        let call = self.chunks.cluster.fabric.call(self.to, &head, body, timeout);
        let outcome = async {
            call.await.map(drop).map_err(|error| match error {
                CallError::Refused(refusal) => refusal.code,
                error => panic!("{error}"),
            })
        };
        spawn(outcome).abort_on_drop()
    }

    pub fn write_bytes(&self, offset_bytes: u64, data: &[u8]) -> Task<Result<(), Code>> {
        let crcs: Vec<_> = wire::block_parts(offset_bytes, data).map(crc32c).collect();
        let length_bytes = data.len() as u64;
        let head =
            |write_id| wire::Write { write_id, offset_bytes, length_bytes, ..<_>::default() };
        self.send(head, &[data, crcs.as_bytes()].concat())
    }

    pub fn write(&self, block: u32, fill: u8) -> Task<Result<(), Code>> {
        self.write_bytes(u64::from(block) * BLOCK_BYTES as u64, &[fill; BLOCK_BYTES])
    }

    pub fn trim(&self, block: u32) -> Task<Result<(), Code>> {
        let length_bytes = BLOCK_BYTES as u64;
        let offset_bytes = u64::from(block) * length_bytes;
        self.send(
            |write_id| wire::Zero { write_id, offset_bytes, length_bytes, ..<_>::default() },
            &[],
        )
    }

    /// The first four bytes of a block, unless it is a hole.
    pub async fn read_from(
        &self,
        snapshot: SnapshotId,
        first_block: u32,
    ) -> Result<Option<[u8; 4]>, Code> {
        let read = wire::Read { snapshot, first_block, blocks: 1, ..Default::default() };
        let (_, units) = self.map.read(&read).await?;
        Ok(units.into_contiguous().first_chunk().copied())
    }

    /// The byte that a block of the volume is filled with.
    pub async fn read(&self, block: u32) -> Result<Option<u8>, Code> {
        Ok(self.read_from(SnapshotId::NONE, block).await?.map(|bytes| bytes[0]))
    }

    pub fn chunk_of(&self, block: u32) -> ChunkId {
        self.map.stored_at(block).unwrap().unwrap().chunk
    }
}
