//! A leader on a Raft log of one member, in virtual time, with nodes that run tasks at once.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use cairn_protocol::{
    archive::ArchiveIndex,
    control::{Call, Code},
    pb::{self, replica_report::State as Replica, replica_task::Action},
};

use crate::{Consensus, Leader, Member, NotLeader, Outcome, Settings, State};

pub const DISK_BYTES: u64 = 64 << 20;
pub const EXTENT_BYTES: u32 = 32 << 10;
const STEP: Duration = Duration::from_millis(10);

/// A [`Consensus`] of one member that commits at once.
#[derive(Default)]
pub struct RaftLog {
    pub state: RefCell<State>,
    pub commands: RefCell<Vec<Vec<u8>>>,
    pub now: Cell<Duration>,
    pub barriers: Cell<usize>,
    pub deposed: Cell<bool>,
    /// The snapshot that `commands` follow, if they do not begin with an empty state.
    pub origin: RefCell<Option<Vec<u8>>>,
    /// What the master runs.
    pub release: RefCell<pb::Release>,
    pub is_fresh: Cell<bool>,
    /// The ports that refuse connections.
    pub closed_ports: RefCell<BTreeSet<u16>>,
    draws: Cell<u64>,
}

impl Consensus for Rc<RaftLog> {
    fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.state.borrow())
    }

    async fn propose(&self, command: Vec<u8>) -> Result<Outcome, NotLeader> {
        self.confirm_leadership().await?;
        self.commands.borrow_mut().push(command.clone());
        Ok(self.state.borrow_mut().apply(&command).unwrap())
    }

    async fn confirm_leadership(&self) -> Result<(), NotLeader> {
        self.barriers.set(self.barriers.get() + 1);
        if self.deposed.get() { Err(NotLeader::default()) } else { Ok(()) }
    }

    fn now(&self) -> Duration {
        self.now.get()
    }

    fn unix_time(&self) -> Duration {
        self.now() + Duration::from_secs(1 << 30)
    }

    async fn sleep(&self, duration: Duration) {
        let until = self.now() + duration;
        poll_fn(|_| if self.now() >= until { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    fn random(&self) -> u64 {
        fastrand::Rng::with_seed(self.draws.replace(self.draws.get() + 1)).u64(..)
    }

    fn secret(&self) -> [u8; 32] {
        cairn_security::random_secret()
    }

    fn members(&self) -> Vec<Member> {
        let (silence, release) = (Duration::ZERO, Some(self.release.borrow().clone()));
        vec![Member {
            name: "m".into(),
            address: "m:1".into(),
            up: true,
            silence,
            leads: true,
            problems: Vec::new(),
            leaderless_ms: 0,
            release,
        }]
    }

    fn is_fresh(&self) -> bool {
        self.is_fresh.get()
    }

    fn set_fresh(&self, is_latest: bool) {
        self.is_fresh.set(is_latest);
    }

    async fn is_refused_at(&self, address: std::net::SocketAddr) -> bool {
        self.closed_ports.borrow().contains(&address.port())
    }

    async fn offload<T>(&self, work: impl FnOnce() -> T) -> T {
        work()
    }
}

/// A ChunkServer with one disk, whose identifier is the server's number.
#[derive(Default)]
pub struct ChunkServer {
    pub node: pb::NodeIdentity,
    pub silent: bool,
    pub disks: Vec<pb::DiskReport>,
    pub replicas: BTreeMap<u64, pb::ReplicaReport>,
    pub tasks: Vec<pb::ReplicaTask>,
    /// How many blocks each repair fails to find.
    pub loses_blocks: u32,
    /// The server offers its archive and sends no heartbeat, as to another cluster's masters.
    pub is_locked_out: bool,
    pub archive: ArchiveIndex<pb::ArchiveRecord>,
    sync: pb::SyncArchive,
    /// The server's long-poll call about the archive.
    syncing: Option<Pin<Box<dyn Future<Output = pb::Reply>>>>,
    changed: BTreeSet<u64>,
    has_reported: bool,
    serial: u64,
    scrub: pb::ScrubReport,
}

impl ChunkServer {
    pub fn set(&mut self, chunk: u64, change: impl FnOnce(&mut pb::ReplicaReport)) {
        change(self.replicas.entry(chunk).or_default());
        self.replicas.retain(|_, replica| replica.state() != Replica::Absent);
        self.changed.insert(chunk);
    }

    pub fn heartbeat(&mut self) -> pb::ChunkHeartbeat {
        self.serial += 1;
        let chunks = match self.has_reported {
            true => self.changed.clone(),
            false => self.replicas.keys().copied().collect(),
        };
        let disk = self.disks.first().map_or(0, |disk| disk.id);
        let report = |chunk| {
            let replica = self.replicas.get(&chunk).copied().unwrap_or_default();
            pb::ReplicaReport { disk, chunk, ..replica }
        };
        pb::ChunkHeartbeat {
            node: Some(self.node.clone()),
            serial: self.serial,
            disks: self.disks.clone(),
            begins_inventory: !self.has_reported,
            replicas: chunks.into_iter().map(report).collect(),
            scrub: Some(self.scrub),
            ..Default::default()
        }
    }

    pub fn replace_archive(&mut self, archive: ArchiveIndex<pb::ArchiveRecord>) {
        (self.sync.summary, self.archive) = (Some(archive.summary()), archive);
    }

    /// Stores all that the leader has for the archive. Returns whether there was anything.
    fn sync_archive(&mut self, leader: &Rc<Leader<Rc<RaftLog>>>) -> bool {
        let Some(disk) = self.disks.first().filter(|it| !self.silent && it.failure.is_empty())
        else {
            self.syncing = None;
            return false;
        };
        if self.sync.cluster == 0 {
            self.sync.cluster = leader.consensus().read(State::cluster).0;
        }
        let (node, path) = (self.node.name.clone(), disk.path.clone());
        let call = pb::SyncArchive {
            node,
            path,
            disk: disk.id,
            revision: disk.revision,
            ..self.sync.clone()
        };
        let leader = leader.clone();
        let call = || Box::pin(async move { handle(&leader, call, false).await }) as _;
        let Poll::Ready(reply) = poll(self.syncing.get_or_insert_with(call).as_mut()) else {
            return false;
        };
        self.syncing = None;
        let Ok(directives) = answer::<pb::SyncArchive>(reply) else { return false };
        let is_busy = !directives.idle;
        self.archive.apply_directives(directives, &mut self.sync);
        is_busy
    }

    fn apply_directives(&mut self, reply: pb::ChunkDirectives) {
        self.changed.clear();
        self.has_reported = !reply.send_inventory;
        self.scrub.finished_generation = self.scrub.finished_generation.max(reply.scrub_generation);
        for task in &reply.tasks {
            let mut after = pb::ReplicaReport::default();
            if task.action() != Action::Drop {
                after.set_state(Replica::Sealed);
                after.length_bytes = task.length_bytes;
            }
            if task.action() == Action::Repair {
                after.lost_blocks = self.loses_blocks;
                self.scrub.repaired_blocks += 1;
            }
            self.set(task.chunk, |replica| *replica = after);
        }
        self.tasks.extend(reply.tasks);
    }
}

/// A fake BlockServer, which only sends heartbeats.
#[derive(Default)]
pub struct BlockServer {
    pub node: pb::NodeIdentity,
    pub silent: bool,
    pub assignments: Vec<pb::Assignment>,
    /// Sent only when the leader asks for all of it, or `usage_changed` is set.
    pub usage: Vec<pb::SegmentUsage>,
    pub usage_changed: bool,
    pub last: pb::BlockDirectives,
}

/// A segment as its owner has it open.
pub struct OpenSegment {
    pub segment: Option<pb::SegmentKey>,
    pub epoch: u64,
    pub serial: u64,
}

/// A leader with its fake nodes.
pub struct Cluster {
    pub log: Rc<RaftLog>,
    pub settings: Settings,
    pub chunkservers: BTreeMap<u64, ChunkServer>,
    pub blockservers: BTreeMap<String, BlockServer>,
    /// The nodes that run the first release.
    pub old: BTreeSet<String>,
    leader: Rc<Leader<Rc<RaftLog>>>,
    background: Pin<Box<dyn Future<Output = ()>>>,
}

pub fn poll<T>(future: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Makes the call with a role that is permitted to.
async fn handle(leader: &Leader<Rc<RaftLog>>, call: impl Call, is_old: bool) -> pb::Reply {
    use cairn_security::{Principal, Role};
    let body = call.into_body();
    let role = if crate::Permission::of(&body) == crate::Permission::Admin {
        Role::Admin
    } else {
        Role::Node
    };
    let release = (!is_old).then(pb::Release::current);
    leader
        .handle(
            &Principal::new(role, "test"),
            pb::Request { body: Some(body), release, ..<_>::default() },
        )
        .await
}

fn answer<C: Call>(reply: pb::Reply) -> Result<C::Reply, pb::Failure> {
    match reply.body.unwrap() {
        pb::reply::Body::Failure(failure) => Err(failure),
        body => Ok(C::reply_from(body).unwrap()),
    }
}

pub fn identity(name: &str, instance: u64) -> pb::NodeIdentity {
    let (name, address) = (name.to_owned(), format!("127.0.0.1:{instance}"));
    let failure_domain = name.clone();
    pb::NodeIdentity {
        name,
        address,
        failure_domain,
        threads: 2,
        instance,
        version: "1".into(),
        ..Default::default()
    }
}

impl Cluster {
    pub fn new(chunkservers: u64, blockservers: u64) -> Self {
        Self::bootstrapped_by(pb::Release::current(), chunkservers, blockservers)
    }

    pub fn bootstrapped_by(release: pb::Release, chunkservers: u64, blockservers: u64) -> Self {
        let log = Rc::new(RaftLog { release: release.into(), ..RaftLog::default() });
        let settings = Settings::default();
        let mut cluster = Self {
            leader: Rc::new(Leader::new(log.clone(), settings.clone())),
            background: Box::pin(async {}),
            chunkservers: BTreeMap::new(),
            blockservers: BTreeMap::new(),
            old: BTreeSet::new(),
            log,
            settings,
        };
        cluster.elect();
        (1..=chunkservers).for_each(|number| cluster.add_chunkserver(number));
        (1..=blockservers).for_each(|number| cluster.add_blockserver(number));
        cluster.run_ms(600);
        cluster
    }

    /// Begins a new term, on a state that is restored from a snapshot.
    pub fn elect(&mut self) {
        let snapshot = self.log.state.borrow().snapshot();
        *self.log.state.borrow_mut() = State::from_snapshot(&snapshot).unwrap();
        let leader = Rc::new(Leader::new(self.log.clone(), self.settings.clone()));
        self.chunkservers.values_mut().for_each(|server| server.syncing = None);
        self.leader = leader.clone();
        self.background = Box::pin(async move { leader.run().await });
    }

    pub fn add_chunkserver(&mut self, id: u64) {
        let disk = pb::DiskReport {
            id,
            path: "/dev/a".into(),
            capacity_bytes: DISK_BYTES,
            alignment_bytes: 4096,
            extent_bytes: EXTENT_BYTES,
            ..Default::default()
        };
        let node = identity(&format!("c{id}"), id);
        self.chunkservers.insert(id, ChunkServer { node, disks: vec![disk], ..Default::default() });
    }

    pub fn add_blockserver(&mut self, number: u64) {
        let node = identity(&format!("b{number}"), 100 + number);
        self.blockservers.insert(node.name.clone(), BlockServer { node, ..Default::default() });
    }

    pub fn disk(&mut self, id: u64) -> &mut ChunkServer {
        self.chunkservers.get_mut(&id).unwrap()
    }

    pub fn owner(&mut self, name: &str) -> &mut BlockServer {
        self.blockservers.get_mut(name).unwrap()
    }

    /// Lets the leader and the archive's disks do all that takes no time.
    fn settle(&mut self) {
        for round in 0.. {
            if poll(self.background.as_mut()).is_ready() {
                self.elect();
            }
            let new = self.chunkservers.values_mut().filter(|it| !self.old.contains(&it.node.name));
            if new.filter_map(|it| it.sync_archive(&self.leader).then_some(())).count() == 0
                && round > 0
            {
                return;
            }
        }
    }

    /// `None` if the reply would take time, and is lost.
    fn at_once<C: Call>(&mut self, call: C, is_old: bool) -> Option<Result<C::Reply, pb::Failure>> {
        let leader = self.leader.clone();
        let mut reply = pin!(handle(&leader, call, is_old));
        let mut polled = poll(reply.as_mut());
        if polled.is_pending() {
            self.settle();
            polled = poll(reply);
        }
        if let Poll::Ready(reply) = polled { Some(answer::<C>(reply)) } else { None }
    }

    fn step(&mut self) {
        self.log.now.set(self.log.now.get() + STEP);
        self.settle();
        if !self.log.now.get().as_millis().is_multiple_of(250) {
            return;
        }
        let stores = self.chunkservers.iter().filter(|(_, it)| !it.silent && !it.is_locked_out);
        for id in stores.map(|(&id, _)| id).collect::<Vec<_>>() {
            let is_old = self.old.contains(&self.chunkservers[&id].node.name);
            let heartbeat = self.disk(id).heartbeat();
            if let Some(Ok(directives)) = self.at_once(heartbeat, is_old) {
                self.disk(id).apply_directives(directives);
            }
        }
        let owners = self.blockservers.iter().filter(|(_, server)| !server.silent);
        for name in owners.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            let server = self.owner(&name);
            let reports = std::mem::take(&mut server.usage_changed) || server.last.send_usage;
            let heartbeat = pb::BlockHeartbeat {
                node: Some(server.node.clone()),
                assignments_digest: server.last.assignments_digest,
                disks_digest: server.last.disks_digest,
                usage: if reports { server.usage.clone() } else { Vec::new() },
            };
            let is_old = self.old.contains(&self.blockservers[&name].node.name);
            if let Some(Ok(directives)) = self.at_once(heartbeat, is_old) {
                let server = self.owner(&name);
                if directives.assignments_digest != server.last.assignments_digest {
                    server.assignments = directives.assignments.clone();
                }
                server.last = directives;
            }
        }
    }

    pub fn run_ms(&mut self, milliseconds: u64) {
        (0..milliseconds / 10).for_each(|_| self.step());
    }

    pub fn call_as_first_release<C: Call>(&mut self, call: C) -> C::Reply {
        self.at_once(call, true).expect("no wait").unwrap()
    }

    pub fn try_call<C: Call>(&mut self, call: C) -> Result<C::Reply, pb::Failure> {
        let leader = self.leader.clone();
        let mut reply = pin!(handle(&leader, call, false));
        for is_due in [false, true].into_iter().cycle() {
            match poll(reply.as_mut()) {
                Poll::Ready(reply) => return answer::<C>(reply),
                Poll::Pending if is_due => self.step(),
                Poll::Pending => self.settle(),
            }
        }
        unreachable!("a cycle has no end")
    }

    pub fn call<C: Call>(&mut self, call: C) -> C::Reply {
        self.try_call(call).unwrap()
    }

    /// Returns the message.
    pub fn refuses<C: Call>(&mut self, call: C, code: Code) -> String {
        let failure = self.try_call(call).err().expect("a refusal");
        assert_eq!(failure.code(), code, "{}", failure.message);
        failure.message
    }

    pub fn status(&mut self) -> pb::Status {
        self.call(pb::GetStatus {})
    }

    pub fn has_problem(&mut self, words: &str) -> bool {
        self.status().problems.iter().any(|problem| problem.contains(words))
    }

    /// The events of these kinds, oldest first.
    pub fn events(&mut self, kinds: &[&str]) -> Vec<pb::Event> {
        let mut events = self.call(pb::GetEvents {}).events;
        events.retain(|event| kinds.contains(&&*event.kind));
        events
    }

    pub fn set_mode(&mut self, node: &str, mode: pb::Mode, duration_s: u32) {
        self.call(pb::SetNodeMode {
            node: node.into(),
            mode: mode.into(),
            duration_s,
            force: true,
        });
    }

    pub fn create(&mut self, name: &str) -> u64 {
        self.call(pb::CreateVolume {
            name: name.into(),
            size_bytes: 16 << 40,
            ..Default::default()
        })
        .id
    }

    pub fn locate(&mut self, volume: u64, index: u32, unreachable: &str) -> pb::SegmentRoute {
        let segment = Some(pb::SegmentKey { volume, index });
        let unreachable = unreachable.into();
        self.call(pb::Locate { segment, activate: true, unreachable, ..Default::default() })
    }

    pub fn open(&mut self, volume: u64) -> OpenSegment {
        let pb::SegmentRoute { node, thread, .. } = self.locate(volume, 0, "");
        let segment = Some(pb::SegmentKey { volume, index: 0 });
        OpenSegment {
            segment,
            epoch: self.call(pb::OpenSegment { segment, node, thread }).epoch,
            serial: 0,
        }
    }

    /// Opens the first segment of a new volume.
    pub fn open_new(&mut self, name: &str) -> OpenSegment {
        let volume = self.create(name);
        self.open(volume)
    }

    pub fn info(&mut self, open: &OpenSegment) -> pb::SegmentInfo {
        self.call(pb::GetSegment { segment: open.segment, epoch: open.epoch })
    }

    pub fn allocate(&mut self, open: &mut OpenSegment, wanted: pb::Allocate) -> pb::SegmentUpdated {
        self.call(pb::UpdateSegment { allocate: Some(wanted), ..open.next() })
    }

    /// Allocates a log chunk, creates it and activates it.
    pub fn begin_chunk(&mut self, open: &mut OpenSegment) -> pb::ChunkInfo {
        let chunk = self.allocate(open, allocation(256 << 10)).allocated.unwrap();
        for &disk in &chunk.disks {
            self.disk(disk).set(chunk.id, |replica| replica.set_state(Replica::Open));
        }
        self.call(pb::UpdateSegment { activate: vec![chunk.id], ..open.next() });
        chunk
    }

    pub fn seal(&mut self, open: &mut OpenSegment, chunk: &pb::ChunkInfo, complete_on: &[u64]) {
        let seal =
            pb::Seal { chunk: chunk.id, length_bytes: 128 << 10, complete_on: complete_on.into() };
        self.call(pb::UpdateSegment { seal: vec![seal], ..open.next() });
    }

    /// Writes sealed chunks, and lets their replicas catch up.
    pub fn write(&mut self, open: &mut OpenSegment, count: usize) -> Vec<pb::ChunkInfo> {
        let mut chunks = Vec::new();
        for _ in 0..count {
            let chunk = self.begin_chunk(open);
            self.seal(open, &chunk, &chunk.disks);
            chunks.push(chunk);
        }
        self.run_ms(1000);
        chunks
    }

    /// The disks that hold something of a chunk.
    pub fn copies(&self, chunk: u64) -> Vec<u64> {
        let with_replica =
            self.chunkservers.iter().filter(|(_, s)| s.replicas.contains_key(&chunk));
        with_replica.map(|(&disk, _)| disk).collect()
    }

    pub fn count_tasks(&self, action: Action) -> usize {
        self.chunkservers.values().flat_map(|s| &s.tasks).filter(|o| o.action() == action).count()
    }
}

/// Every scenario ends by checking that the log alone gives the state that snapshots led to.
impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let origin = self.log.origin.take();
        let mut replayed =
            origin.map_or_else(State::default, |it| State::from_snapshot(&it).unwrap());
        self.log
            .commands
            .borrow()
            .iter()
            .for_each(|command| drop(replayed.apply(command).unwrap()));
        let restored = State::from_snapshot(&self.log.state.borrow().snapshot()).unwrap();
        assert_eq!(replayed.snapshot(), restored.snapshot());
        let accounts = |state: &State| -> Vec<_> {
            state
                .chunks
                .disks()
                .map(|(_, d)| (d.reserved_bytes, d.sealed_bytes, d.chunks.len()))
                .collect()
        };
        assert_eq!(accounts(&replayed), accounts(&restored));
        check_volume_space(&replayed);
        // Stale and repeated commands, in any order, leave a consistent state.
        let mut commands = self.log.commands.take();
        fastrand::Rng::with_seed(1).shuffle(&mut commands);
        commands.iter().for_each(|command| drop(replayed.apply(command).unwrap()));
        assert_eq!(
            accounts(&State::from_snapshot(&replayed.snapshot()).unwrap()),
            accounts(&replayed)
        );
        check_volume_space(&replayed);
    }
}

/// The running sums are what the segments' lists add up to.
fn check_volume_space(state: &State) {
    for volume in state.blocks.volumes().map(|volume| cairn_protocol::VolumeId(volume.id)) {
        let (mut stored_bytes, mut raw_bytes, mut stored_as) = (0, 0, BTreeMap::new());
        for id in state.blocks.segments_of(volume).flat_map(|segment| segment.listed()) {
            let chunk = state.chunks.get(id).unwrap();
            for disk in chunk.disk_ids().map(|disk| state.chunks.disk(disk).unwrap()) {
                raw_bytes += disk.record.footprint_bytes(chunk.reserved_bytes());
            }
            if !chunk.is_parity() {
                stored_bytes += u64::from(chunk.reserved_bytes());
                *stored_as.entry(chunk.redundancy_type()).or_default() +=
                    u64::from(chunk.sealed_bytes());
            }
        }
        stored_as.retain(|_, bytes| *bytes > 0);
        let kept = state.chunks.space_of(volume);
        assert_eq!(
            (kept.stored_bytes, kept.raw_bytes, kept.stored_as),
            (stored_bytes, raw_bytes, stored_as)
        );
    }
}

impl OpenSegment {
    pub fn next(&mut self) -> pb::UpdateSegment {
        self.serial += 1;
        let Self { segment, epoch, serial } = *self;
        pb::UpdateSegment { segment, epoch, serial, ..Default::default() }
    }

    pub fn volume(&self) -> u64 {
        self.segment.unwrap().volume
    }
}

pub fn allocation(wanted_bytes: u32) -> pb::Allocate {
    pb::Allocate { wanted_bytes, minimum_bytes: EXTENT_BYTES, ..Default::default() }
}
