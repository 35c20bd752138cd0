//! Running the masters' replica tasks on one disk: drop, seal and repair.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::code::Group;
use cairn_protocol::pb::{DiskRoute, ReplicaTask, disk_route, replica_task::Action};
use cairn_protocol::wire::Class;
use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, DiskId, Endpoint};
use cairn_reactor::sync::Notify;
use cairn_reactor::{Instant, Task, now, remote, spawn};
use cairn_ussfs::{ChunkState, Error};

use crate::heartbeat_state::DiskDirectives;
use crate::metrics;
use crate::repair::{RepairPlan, RepairSource, repair};
use crate::store::{ChunkLock, ChunkStore};

/// Each repair has one piece in flight, so this bounds repair on a disk whose flushes are slow.
const CONCURRENT_REPAIRS: usize = 4;
/// The masters repeat the tasks that do not fit.
const QUEUE_MAX: usize = 4096;
const BACKOFF_MIN: Duration = Duration::from_millis(500);
const BACKOFF_MAX: Duration = Duration::from_secs(16);

/// A disk's waiting, running and recently failed repairs.
#[derive(Default)]
pub(crate) struct RepairQueue {
    state: RefCell<State>,
    queued: Notify,
}

#[derive(Default)]
struct State {
    waiting: BTreeMap<ChunkId, ReplicaTask>,
    /// The waiting chunks, those with the fewest good replicas first.
    by_urgency: BTreeSet<(u32, ChunkId)>,
    running: BTreeSet<ChunkId>,
    failed: BTreeMap<ChunkId, FailedRepair>,
}

/// Keeps a failed repair from being retried at once with the same sources.
struct FailedRepair {
    task: ReplicaTask,
    at: Instant,
    backoff: Duration,
}

impl State {
    fn remove(&mut self, chunk: ChunkId) -> Option<ReplicaTask> {
        let task = self.waiting.remove(&chunk)?;
        self.by_urgency.remove(&(task.good_copies, chunk));
        Some(task)
    }
}

impl RepairQueue {
    pub fn is_repairing(&self, chunk: ChunkId) -> bool {
        let state = self.state.borrow();
        state.waiting.contains_key(&chunk) || state.running.contains(&chunk)
    }

    fn enqueue(&self, chunk: ChunkId, task: ReplicaTask) {
        let mut state = self.state.borrow_mut();
        state.remove(chunk);
        let too_soon = state.failed.get(&chunk).is_some_and(|failure| {
            (&failure.task.sources, &failure.task.siblings) == (&task.sources, &task.siblings)
                && failure.at.elapsed() < failure.backoff
        });
        if !too_soon && !state.running.contains(&chunk) && state.waiting.len() < QUEUE_MAX {
            state.by_urgency.insert((task.good_copies, chunk));
            state.waiting.insert(chunk, task);
            self.queued.notify_one();
        }
    }

    fn begin_next(&self) -> Option<(ChunkId, ReplicaTask)> {
        let mut state = self.state.borrow_mut();
        let &(_, chunk) = state.by_urgency.first()?;
        state.running.insert(chunk);
        state.remove(chunk).map(|task| (chunk, task))
    }

    fn end(&self, chunk: ChunkId, task: ReplicaTask, finished: bool) {
        let mut state = self.state.borrow_mut();
        state.running.remove(&chunk);
        let earlier = state.failed.remove(&chunk);
        if !finished {
            let backoff =
                earlier.map_or(BACKOFF_MIN, |failure| BACKOFF_MAX.min(failure.backoff * 2));
            state.failed.retain(|_, failure| failure.at.elapsed() < 4 * BACKOFF_MAX);
            if state.failed.len() < QUEUE_MAX {
                state.failed.insert(chunk, FailedRepair { task, at: now(), backoff });
            }
        }
    }
}

pub(crate) fn start(
    store: &Rc<ChunkStore>,
    mut batches: remote::Receiver<DiskDirectives>,
) -> Vec<Task<()>> {
    let repairs =
        (0..CONCURRENT_REPAIRS).map(|_| spawn(run_repairs(store.clone())).abort_on_drop());
    let (mut handles, store): (Vec<_>, _) = (repairs.collect(), store.clone());
    let receiver = spawn(async move {
        while let Some(directives) = batches.recv().await {
            store.scrubs.request(directives.scrub_generation);
            directives.tasks.into_iter().for_each(|task| start_task(&store, task));
        }
    });
    handles.push(receiver.abort_on_drop());
    handles
}

fn start_task(store: &Rc<ChunkStore>, task: ReplicaTask) {
    let chunk = ChunkId(task.chunk);
    match task.action() {
        Action::Drop => {
            store.repairs.state.borrow_mut().remove(chunk);
            if let Err(error) = store.fs.delete(chunk) {
                tracing::debug!(%chunk, %error, "cannot drop a replica");
            }
            store.node.heartbeat.finish_drop((store.fs.id(), chunk));
        }
        Action::Unknown => tracing::debug!(%chunk, "ignoring a task of a later release"),
        _ if task.group.is_some() && group_of(&task).is_none() => {
            tracing::warn!(%chunk, "ignoring a task of an unknown erasure code; upgrade this node");
        }
        _ if task.length_bytes > CHUNK_MAX_BYTES => {
            tracing::warn!(%chunk, task.length_bytes, "ignoring a task of impossible length");
        }
        Action::Seal if holds(store, chunk, task.length_bytes) => {
            if let Some(lock) = store.try_lock(chunk) {
                spawn(seal(store.clone(), chunk, task.length_bytes, lock));
            }
        }
        Action::Seal | Action::Repair => {
            store.repairs.enqueue(chunk, task);
            store.report_replica(chunk);
        }
    }
}

fn group_of(task: &ReplicaTask) -> Option<Group> {
    Group::of(task.group?).filter(|group| group.position(ChunkId(task.chunk)).is_some())
}

fn holds(store: &ChunkStore, chunk: ChunkId, length_bytes: u32) -> bool {
    store.fs.info(chunk).is_ok_and(|info| info.length_bytes >= length_bytes)
}

async fn seal(store: Rc<ChunkStore>, chunk: ChunkId, length_bytes: u32, _lock: ChunkLock) {
    // A later task may have dropped the replica before this one began.
    if holds(&store, chunk, length_bytes)
        && let Err(error) = store.fs.seal(chunk, length_bytes).await
    {
        tracing::debug!(%chunk, %error, "cannot seal a replica");
    }
    store.report_replica(chunk);
}

/// A repair that fails is reported as not running, and the masters issue it again with the sources
/// that they know by then.
async fn run_repairs(store: Rc<ChunkStore>) {
    loop {
        let Some((chunk, task)) = store.repairs.begin_next() else {
            store.repairs.queued.notified().await;
            continue;
        };
        let finished = repair_and_seal(&store, chunk, &task).await.unwrap_or_else(|error| {
            if !matches!(error, Error::NoSuchChunk | Error::Retired) {
                tracing::warn!(disk = %store.fs.id(), %chunk, %error, "a repair failed");
            }
            false
        });
        store.repairs.end(chunk, task, finished);
        store.report_replica(chunk);
    }
}

async fn repair_and_seal(
    store: &Rc<ChunkStore>,
    chunk: ChunkId,
    task: &ReplicaTask,
) -> Result<bool, Error> {
    let Some(_lock) = store.try_lock(chunk) else { return Ok(false) };
    let fs = &store.fs;
    let is_new = fs.info(chunk).is_err();
    if is_new {
        fs.create_partial(chunk, task.alignment_bytes)?;
    }
    store.report_replica(chunk);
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
    let siblings =
        task.siblings.iter().filter_map(|s| Some((ChunkId(s.chunk), source(s.disk.as_ref()?)?)));
    let (sources, siblings, range) =
        (sources.collect(), siblings.collect(), start_bytes..task.length_bytes);
    let class = if task.good_copies <= 1 { Class::LastCopy } else { Class::Repair };
    let plan = RepairPlan { chunk, range, sources, group: group_of(task), siblings, is_new, class };
    let result = repair(store, plan).await?;
    if info.damaged || info.state == ChunkState::Sealed {
        store.node.heartbeat.add_repaired(result.copied_blocks);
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
