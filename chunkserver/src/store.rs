//! One serving disk, as its worker holds it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use cairn_fabric::Fabric;
use cairn_protocol::ChunkId;
use cairn_protocol::unit::Stamp;
use cairn_protocol::wire::{BODY_MAX_BYTES, Class, Code, Refusal};
use cairn_reactor::sync::{Semaphore, mpsc};
use cairn_reactor::{Buf, Task, remote, spawn};
use cairn_ussfs::{Error, Ussfs};

use crate::appends::{AppendBacklog, InFlightAppend};
use crate::heartbeat_state::DiskDirectives;
use crate::replica_tasks::RepairQueue;
use crate::schedule::{Direction, Scheduler};
use crate::scrub::ScrubQueue;
use crate::server::Node;
use crate::{appends, replica_tasks, scrub};

/// The least that a request is charged, which bounds the number of requests as well as their bytes.
pub(crate) const REQUEST_MIN_BYTES: usize = 4096;
const CONTROL_REQUESTS_MAX: usize = 4096;
const SCANS_MAX: usize = 4;

/// A serving disk: its USSFS, with its scheduler, budgets and queues of background work.
pub(crate) struct ChunkStore {
    pub node: Arc<Node>,
    pub fabric: Fabric,
    pub fs: Rc<Ussfs>,
    /// Separate budgets, so that a flood of one kind cannot keep out a fence or a read.
    pub append_budget: Semaphore,
    pub read_budget: Semaphore,
    pub control_budget: Semaphore,
    /// Bounds the fences and repairs that scan a replica while their caller waits.
    pub scan_permits: Semaphore,
    pub scheduler: Rc<Scheduler>,
    pub backlog: AppendBacklog,
    pub appends: mpsc::Sender<InFlightAppend>,
    pub repairs: RepairQueue,
    pub scrubs: ScrubQueue,
    locked: RefCell<BTreeSet<ChunkId>>,
}

/// The exclusive right to patch or seal a chunk.
pub(crate) struct ChunkLock {
    store: Rc<ChunkStore>,
    chunk: ChunkId,
}

impl Drop for ChunkLock {
    fn drop(&mut self) {
        self.store.locked.borrow_mut().remove(&self.chunk);
    }
}

impl ChunkStore {
    /// The tasks hold the store until they are dropped.
    pub fn start(
        node: Arc<Node>,
        fabric: Fabric,
        fs: Rc<Ussfs>,
        directives: remote::Receiver<DiskDirectives>,
    ) -> (Rc<Self>, Vec<Task<()>>) {
        let queue_bytes = node.config.queue_bytes.max(BODY_MAX_BYTES);
        let (appends, in_flight) = mpsc::channel(queue_bytes / REQUEST_MIN_BYTES);
        let store = Rc::new(Self {
            scheduler: Scheduler::new(
                node.config.device_queue_bytes,
                node.config.repair_idle_bytes_per_second,
            ),
            backlog: AppendBacklog::default(),
            node,
            fabric,
            fs,
            append_budget: Semaphore::new(queue_bytes),
            read_budget: Semaphore::new(queue_bytes),
            control_budget: Semaphore::new(CONTROL_REQUESTS_MAX),
            scan_permits: Semaphore::new(SCANS_MAX),
            appends,
            repairs: RepairQueue::default(),
            scrubs: ScrubQueue::default(),
            locked: RefCell::default(),
        });
        let mut tasks =
            vec![spawn(appends::reply_when_durable(store.clone(), in_flight)).abort_on_drop()];
        tasks.extend(replica_tasks::start(&store, directives));
        tasks.extend(scrub::start(&store));
        (store, tasks)
    }

    pub fn stamp(&self, chunk: ChunkId) -> Stamp {
        Stamp { cluster: self.fabric.cluster(), chunk }
    }

    /// Reads whatever the device can read of a range, scheduled as `class`.
    pub async fn salvage(
        &self,
        class: Class,
        chunk: ChunkId,
        offset_bytes: u32,
        length_bytes: u32,
    ) -> Result<Buf, Error> {
        let _io_permit = self.scheduler.acquire(Direction::Read, class.into(), length_bytes).await;
        self.fs.salvage(chunk, offset_bytes, length_bytes).await
    }

    pub fn try_lock(self: &Rc<Self>, chunk: ChunkId) -> Option<ChunkLock> {
        let free = self.locked.borrow_mut().insert(chunk);
        free.then(|| ChunkLock { store: self.clone(), chunk })
    }

    /// Has the next heartbeat report the replica's current state.
    pub fn report_replica(&self, chunk: ChunkId) {
        let (key, repairing) = ((self.fs.id(), chunk), self.repairs.is_repairing(chunk));
        match self.fs.info(chunk) {
            Ok(info) => self.node.heartbeat.update_replica(key, Some(&info), repairing),
            Err(Error::NoSuchChunk) => self.node.heartbeat.update_replica(key, None, repairing),
            Err(_) => {}
        }
    }
}

pub(crate) fn refusal(error: Error) -> Refusal {
    match error {
        Error::StaleEpoch(epoch) => Refusal::stale(epoch),
        Error::Invalid => Code::Invalid.into(),
        Error::NoSuchChunk => Code::NoSuchChunk.into(),
        Error::Closed => Code::Closed.into(),
        Error::OutOfOrder => Code::OutOfOrder.into(),
        Error::NoSpace => Code::NoSpace.into(),
        Error::Unreadable | Error::Retired => Code::DiskError.into(),
    }
}
