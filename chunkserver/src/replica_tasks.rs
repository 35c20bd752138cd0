//! Running the masters' replica tasks on one disk: drop, seal and repair.

use std::rc::Rc;

use cairn_protocol::code::Group;
use cairn_protocol::pb::{DiskRoute, ReplicaTask, ShardRoute, disk_route, replica_task::Action};
use cairn_protocol::wire::Class;
use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, DiskId, Endpoint};
use cairn_reactor::{Task, spawn};
use cairn_ussfs::{ChunkState, Error};

use crate::metrics;
use crate::repair::{RepairPlan, RepairSource, Repairer};
use crate::store::{ChunkLock, ChunkStore};

/// Each repair has one piece in flight, so this bounds repair on a disk whose flushes are slow.
const CONCURRENT_REPAIRS: usize = 4;

/// Drops and seals one disk's replicas at once, and repairs them in the order of its queue.
pub(crate) struct TaskRunner {
    store: Rc<ChunkStore>,
    repairer: Repairer,
}

impl TaskRunner {
    pub fn start(repairer: Repairer, tasks: &mut Vec<Task<()>>) -> Rc<Self> {
        let runner = Rc::new(Self { store: repairer.store.clone(), repairer });
        for _ in 0..CONCURRENT_REPAIRS {
            tasks.push(spawn(runner.clone().run_repairs()).abort_on_drop());
        }
        runner
    }

    pub fn run(self: &Rc<Self>, task: ReplicaTask) {
        let (store, chunk) = (&self.store, ChunkId(task.chunk));
        match task.action() {
            Action::Drop => {
                store.repairs.cancel(chunk);
                if let Err(error) = store.fs.delete(chunk) {
                    tracing::debug!(%chunk, %error, "cannot drop a replica");
                }
                store.heartbeat.finish_drop((store.fs.id(), chunk));
            }
            Action::Unknown => tracing::debug!(%chunk, "ignoring a task of a later release"),
            _ if task.group.is_some() && group_of(&task).is_none() => {
                tracing::warn!(%chunk, "ignoring a task of an unknown erasure code; upgrade this node");
            }
            _ if task.length_bytes > CHUNK_MAX_BYTES => {
                tracing::warn!(%chunk, task.length_bytes, "ignoring a task of impossible length");
            }
            Action::Seal if self.holds(chunk, task.length_bytes) => {
                if let Some(lock) = store.try_lock(chunk) {
                    spawn(self.clone().seal(chunk, task.length_bytes, lock));
                }
            }
            Action::Seal | Action::Repair => {
                store.repairs.enqueue(chunk, task);
                store.report_replica(chunk);
            }
        }
    }

    fn holds(&self, chunk: ChunkId, length_bytes: u32) -> bool {
        self.store.fs.info(chunk).is_ok_and(|info| info.length_bytes >= length_bytes)
    }

    async fn seal(self: Rc<Self>, chunk: ChunkId, length_bytes: u32, _lock: ChunkLock) {
        // A later task may have dropped the replica before this one began.
        if self.holds(chunk, length_bytes)
            && let Err(error) = self.store.fs.seal(chunk, length_bytes).await
        {
            tracing::debug!(%chunk, %error, "cannot seal a replica");
        }
        self.store.report_replica(chunk);
    }

    /// A repair that fails is reported as not running, and the masters issue it again with the
    /// sources that they know by then.
    async fn run_repairs(self: Rc<Self>) {
        loop {
            let (chunk, task) = self.store.repairs.begin_next().await;
            let finished = self.repair_and_seal(chunk, &task).await.unwrap_or_else(|error| {
                if !matches!(error, Error::NoSuchChunk | Error::Retired) {
                    tracing::warn!(disk = %self.store.fs.id(), %chunk, %error, "a repair failed");
                }
                false
            });
            self.store.repairs.end(chunk, task, finished);
            self.store.report_replica(chunk);
        }
    }

    async fn repair_and_seal(&self, chunk: ChunkId, task: &ReplicaTask) -> Result<bool, Error> {
        let Some(_lock) = self.store.try_lock(chunk) else { return Ok(false) };
        let fs = &self.store.fs;
        // The reply that brought the task also told the level of the chunk's formats.
        self.store.raise_version().await?;
        let is_new = fs.info(chunk).is_err();
        if is_new {
            fs.create_partial(chunk, task.alignment_bytes)?;
        }
        self.store.report_replica(chunk);
        let info = fs.fence(chunk, fs.info(chunk)?.epoch).await?;
        let trusted = task.action() == Action::Seal && !info.damaged && info.lost_blocks == 0;
        let start_bytes = if trusted { info.length_bytes.min(task.length_bytes) } else { 0 };
        let source = |route: &DiskRoute| {
            let endpoint = Endpoint::parse(&route.address, route.thread);
            let is_up = route.state() == disk_route::State::Up;
            (route.state() != disk_route::State::Gone)
                .then(|| RepairSource::new(DiskId(route.id), endpoint.filter(|_| is_up)))
        };
        let sources = task.sources.iter().filter(|route| route.id != fs.id().0).filter_map(source);
        let sibling = |it: &ShardRoute| Some((ChunkId(it.chunk), source(it.disk.as_ref()?)?));
        let siblings = task.siblings.iter().filter_map(sibling).collect();
        let (sources, range) = (sources.collect(), start_bytes..task.length_bytes);
        let class = if task.good_copies <= 1 { Class::LastCopy } else { Class::Repair };
        let plan =
            RepairPlan { chunk, range, sources, group: group_of(task), siblings, is_new, class };
        let result = self.repairer.repair(plan).await?;
        if info.damaged || info.state == ChunkState::Sealed {
            self.store.heartbeat.add_repaired(result.copied_blocks);
        }
        if result.inconclusive {
            tracing::info!(disk = %fs.id(), %chunk, "a repair waits for an unreachable source");
            return Ok(false);
        }
        if is_new && result.sources_lack_chunk {
            return Ok(false);
        }
        let lost_blocks = result.missing_blocks;
        if lost_blocks > info.lost_blocks {
            tracing::error!(disk = %fs.id(), %chunk, lost_blocks, "no replica has some blocks");
            metrics::LOST_BLOCKS.inc_by((lost_blocks - info.lost_blocks).into());
        }
        // Damage that was found meanwhile may lie in the part that this repair trusted.
        let damaged = !info.damaged && fs.info(chunk)?.damaged && start_bytes > 0;
        fs.set_health(chunk, damaged, lost_blocks)?;
        fs.seal(chunk, task.length_bytes).await.map(|()| true)
    }
}

fn group_of(task: &ReplicaTask) -> Option<Group> {
    Group::of(task.group?).filter(|group| group.position(ChunkId(task.chunk)).is_some())
}
