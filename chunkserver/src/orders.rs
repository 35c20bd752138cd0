//! Running the masters' replica tasks on one disk: drop, seal and repair.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::code::Group;
use cairn_protocol::pb::{DiskRoute, ReplicaOrder, disk_route, replica_order::Action};
use cairn_protocol::wire::Class;
use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, DiskId, Endpoint};
use cairn_reactor::sync::Notify;
use cairn_reactor::{Instant, Task, now, remote, spawn};
use cairn_ussfs::{ChunkState, Error};

use crate::board::Orders;
use crate::mend::{Plan, Source, mend};
use crate::metrics;
use crate::store::{Claim, Store};

/// Each repair has one piece in flight, so this bounds repair on a disk whose flushes are slow.
const MENDS_AT_ONCE: usize = 4;
/// The masters repeat the tasks that do not fit.
const QUEUE_MAX: usize = 4096;
const RETRY_MIN: Duration = Duration::from_millis(500);
const RETRY_MAX: Duration = Duration::from_secs(16);

/// A disk's waiting, running and recently failed repairs.
#[derive(Default)]
pub(crate) struct Repairs {
    book: RefCell<Book>,
    queued: Notify,
}

#[derive(Default)]
struct Book {
    waiting: BTreeMap<ChunkId, ReplicaOrder>,
    /// The waiting chunks, those with the fewest good replicas first.
    by_danger: BTreeSet<(u32, ChunkId)>,
    running: BTreeSet<ChunkId>,
    failed: BTreeMap<ChunkId, Failure>,
}

/// Keeps a failed repair from being retried at once with the same sources.
struct Failure {
    order: ReplicaOrder,
    at: Instant,
    pause: Duration,
}

impl Book {
    fn withdraw(&mut self, chunk: ChunkId) -> Option<ReplicaOrder> {
        let order = self.waiting.remove(&chunk)?;
        self.by_danger.remove(&(order.good_copies, chunk));
        Some(order)
    }
}

impl Repairs {
    pub fn is_mending(&self, chunk: ChunkId) -> bool {
        let book = self.book.borrow();
        book.waiting.contains_key(&chunk) || book.running.contains(&chunk)
    }

    fn enqueue(&self, chunk: ChunkId, order: ReplicaOrder) {
        let mut book = self.book.borrow_mut();
        book.withdraw(chunk);
        let too_soon = book.failed.get(&chunk).is_some_and(|failure| {
            (&failure.order.sources, &failure.order.kin) == (&order.sources, &order.kin)
                && failure.at.elapsed() < failure.pause
        });
        if !too_soon && !book.running.contains(&chunk) && book.waiting.len() < QUEUE_MAX {
            book.by_danger.insert((order.good_copies, chunk));
            book.waiting.insert(chunk, order);
            self.queued.notify_one();
        }
    }

    fn begin_next(&self) -> Option<(ChunkId, ReplicaOrder)> {
        let mut book = self.book.borrow_mut();
        let &(_, chunk) = book.by_danger.first()?;
        book.running.insert(chunk);
        book.withdraw(chunk).map(|order| (chunk, order))
    }

    fn end(&self, chunk: ChunkId, order: ReplicaOrder, finished: bool) {
        let mut book = self.book.borrow_mut();
        book.running.remove(&chunk);
        let earlier = book.failed.remove(&chunk);
        if !finished {
            let pause = earlier.map_or(RETRY_MIN, |failure| RETRY_MAX.min(failure.pause * 2));
            book.failed.retain(|_, failure| failure.at.elapsed() < 4 * RETRY_MAX);
            if book.failed.len() < QUEUE_MAX {
                book.failed.insert(chunk, Failure { order, at: now(), pause });
            }
        }
    }
}

pub(crate) fn start(store: &Rc<Store>, mut batches: remote::Receiver<Orders>) -> Vec<Task<()>> {
    let mends = (0..MENDS_AT_ONCE).map(|_| spawn(run_mends(store.clone())).abort_on_drop());
    let (mut tasks, store): (Vec<_>, _) = (mends.collect(), store.clone());
    let taking = spawn(async move {
        while let Some(orders) = batches.recv().await {
            store.scrubs.request(orders.scrub_generation);
            orders.replicas.into_iter().for_each(|order| take(&store, order));
        }
    });
    tasks.push(taking.abort_on_drop());
    tasks
}

fn take(store: &Rc<Store>, order: ReplicaOrder) {
    let chunk = ChunkId(order.chunk);
    match order.action() {
        Action::Drop => {
            store.repairs.book.borrow_mut().withdraw(chunk);
            if let Err(error) = store.fs.delete(chunk) {
                tracing::debug!(%chunk, %error, "cannot drop a replica");
            }
            store.node.board.dropped((store.fs.id(), chunk));
        }
        Action::Unknown => tracing::debug!(%chunk, "ignoring a task of a later release"),
        _ if order.group.is_some() && group_of(&order).is_none() => {
            tracing::warn!(%chunk, "ignoring a task of an unknown erasure code; upgrade this node");
        }
        _ if order.length_bytes > CHUNK_MAX_BYTES => {
            tracing::warn!(%chunk, order.length_bytes, "ignoring a task of impossible length");
        }
        Action::Seal if holds(store, chunk, order.length_bytes) => {
            if let Some(claim) = store.claim(chunk) {
                spawn(seal(store.clone(), chunk, order.length_bytes, claim));
            }
        }
        Action::Seal | Action::Mend => {
            store.repairs.enqueue(chunk, order);
            store.post(chunk);
        }
    }
}

fn group_of(order: &ReplicaOrder) -> Option<Group> {
    Group::of(order.group?).filter(|group| group.position(ChunkId(order.chunk)).is_some())
}

fn holds(store: &Store, chunk: ChunkId, length_bytes: u32) -> bool {
    store.fs.info(chunk).is_ok_and(|info| info.length_bytes >= length_bytes)
}

async fn seal(store: Rc<Store>, chunk: ChunkId, length_bytes: u32, _claim: Claim) {
    // A later task may have dropped the replica before this one began.
    if holds(&store, chunk, length_bytes)
        && let Err(error) = store.fs.seal(chunk, length_bytes).await
    {
        tracing::debug!(%chunk, %error, "cannot seal a replica");
    }
    store.post(chunk);
}

/// A repair that fails is reported as not running, and the masters issue it again with the sources
/// that they know by then.
async fn run_mends(store: Rc<Store>) {
    loop {
        let Some((chunk, order)) = store.repairs.begin_next() else {
            store.repairs.queued.notified().await;
            continue;
        };
        let finished = mend_and_seal(&store, chunk, &order).await.unwrap_or_else(|error| {
            if !matches!(error, Error::NoSuchChunk | Error::Retired) {
                tracing::warn!(disk = %store.fs.id(), %chunk, %error, "a repair failed");
            }
            false
        });
        store.repairs.end(chunk, order, finished);
        store.post(chunk);
    }
}

async fn mend_and_seal(
    store: &Rc<Store>,
    chunk: ChunkId,
    order: &ReplicaOrder,
) -> Result<bool, Error> {
    let Some(_claim) = store.claim(chunk) else { return Ok(false) };
    let fs = &store.fs;
    let fresh = fs.info(chunk).is_err();
    if fresh {
        fs.create_partial(chunk, order.granule_bytes)?;
    }
    store.post(chunk);
    let info = fs.fence(chunk, fs.info(chunk)?.epoch).await?;
    let trusted = order.action() == Action::Seal && !info.damaged && info.lost_blocks == 0;
    let start_bytes = if trusted { info.length_bytes.min(order.length_bytes) } else { 0 };
    let source = |route: &DiskRoute| {
        let endpoint = Endpoint::parse(&route.address, route.thread);
        let is_up = route.state() == disk_route::State::Up;
        (route.state() != disk_route::State::Gone)
            .then(|| Source::new(DiskId(route.id), endpoint.filter(|_| is_up)))
    };
    let sources = order.sources.iter().filter(|route| route.id != fs.id().0).filter_map(source);
    let kin = order.kin.iter().filter_map(|s| Some((ChunkId(s.chunk), source(s.disk.as_ref()?)?)));
    let (sources, kin, range) = (sources.collect(), kin.collect(), start_bytes..order.length_bytes);
    let class = if order.good_copies <= 1 { Class::LastCopy } else { Class::Repair };
    let plan = Plan { chunk, range, sources, group: group_of(order), kin, fresh, class };
    let outcome = mend(store, plan).await?;
    if info.damaged || info.state == ChunkState::Sealed {
        store.node.board.add_repaired(outcome.copied_blocks);
    }
    if outcome.inconclusive {
        tracing::info!(disk = %fs.id(), %chunk, "a repair waits for an unreachable source");
        return Ok(false);
    }
    if fresh && outcome.sources_lack_chunk {
        return Ok(false);
    }
    let lost_blocks = outcome.lacking_blocks;
    if lost_blocks > info.lost_blocks {
        tracing::error!(disk = %fs.id(), %chunk, lost_blocks, "no replica has some blocks");
        metrics::LOST_BLOCKS.inc_by((lost_blocks - info.lost_blocks).into());
    }
    // Damage that was found meanwhile may lie in the part that this repair trusted.
    let damaged = !info.damaged && fs.info(chunk)?.damaged && start_bytes > 0;
    fs.set_health(chunk, damaged, lost_blocks)?;
    fs.seal(chunk, order.length_bytes).await.map(|()| true)
}
