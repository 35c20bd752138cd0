//! A disk's parts one at a time, over a store and without a ChunkServer.

use std::rc::Rc;

use cairn_protocol::wire::{Class, Service};
use cairn_reactor::{Handle, sleep};
use cairn_ussfs::{Options, Ussfs};

use super::*;
use crate::appends::Appender;
use crate::heartbeat_state::HeartbeatState;
use crate::node::Node;
use crate::repair::{RepairPlan, RepairSource, Repairer};
use crate::replica_tasks::TaskRunner;
use crate::scrub::Scrubber;
use crate::store::ChunkStore;

const SECOND: Duration = Duration::from_secs(1);
/// The length of an append of one unit.
const APPEND_BYTES: u32 = 8192;

/// A store with one open, empty chunk, and what its parts need besides.
struct Disk {
    config: Config,
    store: Rc<ChunkStore>,
    heartbeat: Arc<HeartbeatState>,
    repairer: Repairer,
    fabric: Fabric,
}

fn with_disk(test: impl AsyncFnOnce(Disk)) {
    let sim = Sim::new(1);
    let host = sim.host("a");
    host.add_disk(PATHS[0], DiskConfig::new(16 << 20));
    let config = Config::new(host.name(), host.address(PORT), host.name());
    host.block_on(async {
        let options = Options { extent_bytes: 64 << 10, ..Options::default() };
        let fs = Ussfs::mount(PATHS[0].as_ref(), CLUSTER, options).await.unwrap();
        fs.create(CHUNK, EPOCH, 1 << 20, 4096).await.unwrap();
        let shared = Node::new(config.clone(), Masters::new(FakeMasters::default()), 1);
        let heartbeat = shared.heartbeat.clone();
        let _inbox = heartbeat.add_disk(<_>::default(), &fs, PATHS[0].as_ref(), 0);
        let node =
            FabricNode::new(CLUSTER, &[Handle::current()], cairn_fabric::Config::unchecked());
        let fabric = node.fabric(0);
        node.listen(Listener::bind_tcp(config.address).unwrap(), config.address);
        let store = ChunkStore::new(&shared, fs.into(), CLUSTER);
        let repairer = Repairer { store: store.clone(), fabric: fabric.clone() };
        test(Disk { config, store, heartbeat, repairer, fabric }).await;
    });
}

impl Disk {
    /// Appends without the appender's checks.
    async fn write(&self, offset_bytes: u32, body: Buf) {
        let fs = &self.store.fs;
        fs.durable(fs.append(CHUNK, EPOCH, offset_bytes, &body).unwrap()).await.unwrap();
    }

    /// Writes a good unit, and then one that is stamped for another place.
    async fn write_damaged(&self) {
        self.write(0, units(0, 1)).await;
        self.write(APPEND_BYTES, units(0, 1)).await;
    }

    fn report(&self) -> Option<pb::ReplicaReport> {
        self.heartbeat.report(true, 1).replicas.pop()
    }
}

#[test]
fn a_chunk_has_one_lock_at_a_time() {
    with_disk(async |Disk { store, .. }| {
        let lock = store.try_lock(CHUNK).unwrap();
        assert!(store.try_lock(CHUNK).is_none() && store.try_lock(ChunkId(2)).is_some());
        drop(lock);
        assert!(store.try_lock(CHUNK).is_some());
    });
}

#[test]
fn the_appender_stores_only_what_passes_its_checks() {
    with_disk(async |disk| {
        let mut tasks = Vec::new();
        let appender = Appender::start(&disk.store, &disk.config, &mut tasks);
        disk.fabric
            .serve(Service::Chunk, move |it| appender.append(it.parse::<Append>().unwrap(), it));
        let to = Endpoint { address: disk.config.address, thread: 0 };
        let replica = Replica { disk: disk.store.fs.id(), chunk: CHUNK };
        let head = Append { replica, epoch: EPOCH, ..Append::default() };
        for (stamped_bytes, expected, length_bytes) in [
            (APPEND_BYTES, Err(CallError::Refused(Code::Corrupt.into())), 0),
            (0, Ok(()), APPEND_BYTES),
        ] {
            let call = disk.fabric.call(to, &head, units(stamped_bytes, 1).into(), SECOND);
            assert_eq!(call.await.map(drop), expected);
            assert_eq!(disk.store.fs.info(CHUNK).unwrap().length_bytes, length_bytes);
        }
    });
}

#[test]
fn the_scrubber_reports_damage_and_then_the_end_of_its_scrub() {
    with_disk(async |disk| {
        let (scrubber, mut tasks) = (Scrubber::new(disk.store.clone()), Vec::new());
        scrubber.start(Duration::ZERO, &mut tasks);
        scrubber.request_check(CHUNK);
        sleep(SECOND).await;
        disk.write_damaged().await;
        sleep(SECOND).await;
        assert!(!disk.report().unwrap().damaged);

        scrubber.request_scrub(3);
        sleep(SECOND).await;
        assert!(disk.report().unwrap().damaged);
        let scrub = disk.heartbeat.report(false, 1).scrub.unwrap();
        assert_eq!(
            (scrub.finished_generation, scrub.checked_bytes),
            (3, 2 * u64::from(APPEND_BYTES))
        );
    });
}

#[test]
fn the_repairer_is_sure_of_a_loss_only_if_no_source_is_silent() {
    with_disk(async |disk| {
        disk.write_damaged().await;
        for is_silent in [false, true] {
            let plan = RepairPlan {
                chunk: CHUNK,
                range: 0..2 * APPEND_BYTES,
                sources: is_silent
                    .then(|| RepairSource::new(DiskId(9), None))
                    .into_iter()
                    .collect(),
                group: None,
                siblings: Vec::new(),
                is_new: false,
                class: Class::Repair,
            };
            let result = disk.repairer.repair(plan).await.unwrap();
            assert_eq!((result.missing_blocks, result.inconclusive), (1, is_silent));
        }
    });
}

#[test]
fn the_task_runner_seals_and_a_drop_cancels_a_queued_repair() {
    with_disk(async |disk| {
        disk.write(0, units(0, 1)).await;
        let (store, mut tasks) = (&disk.store, Vec::new());
        let runner = TaskRunner::start(disk.repairer.clone(), &mut tasks);
        let task = |action: Action| pb::ReplicaTask {
            action: action.into(),
            chunk: CHUNK.0,
            length_bytes: APPEND_BYTES,
            alignment_bytes: 4096,
            ..Default::default()
        };
        runner.run(task(Action::Seal));
        sleep(SECOND).await;
        let sealed = disk.report().unwrap();
        assert_eq!((sealed.state(), sealed.length_bytes), (State::Sealed, APPEND_BYTES));

        runner.run(task(Action::Repair));
        assert!(disk.report().unwrap().repairing);
        runner.run(task(Action::Drop));
        sleep(SECOND).await;
        assert!(!store.repairs.is_repairing(CHUNK) && store.fs.info(CHUNK).is_err());
    });
}
