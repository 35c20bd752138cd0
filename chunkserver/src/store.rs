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

use crate::appends::{Backlog, Pending};
use crate::board::Orders;
use crate::orders::Repairs;
use crate::schedule::{Direction, Scheduler};
use crate::scrub::Scrubs;
use crate::server::Node;
use crate::{appends, orders, scrub};

/// The least that a request is charged, which bounds the number of requests as well as their bytes.
pub(crate) const REQUEST_MIN_BYTES: usize = 4096;
const CONTROL_REQUESTS_MAX: usize = 4096;
const SCANS_MAX: usize = 4;

/// A serving disk: its USSFS, with its scheduler, budgets and queues of background work.
pub(crate) struct Store {
    pub node: Arc<Node>,
    pub fabric: Fabric,
    pub fs: Rc<Ussfs>,
    /// Separate budgets, so that a flood of one kind cannot keep out a fence or a read.
    pub append_budget: Semaphore,
    pub read_budget: Semaphore,
    pub control_budget: Semaphore,
    /// Bounds the fences and repairs that scan a replica while their caller waits.
    pub scan_turns: Semaphore,
    pub scheduler: Rc<Scheduler>,
    pub backlog: Backlog,
    pub appends: mpsc::Sender<Pending>,
    pub repairs: Repairs,
    pub scrubs: Scrubs,
    claimed: RefCell<BTreeSet<ChunkId>>,
}

/// The exclusive right to patch or seal a chunk.
pub(crate) struct Claim {
    store: Rc<Store>,
    chunk: ChunkId,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.store.claimed.borrow_mut().remove(&self.chunk);
    }
}

impl Store {
    /// The tasks hold the store until they are dropped.
    pub fn start(
        node: Arc<Node>,
        fabric: Fabric,
        fs: Rc<Ussfs>,
        orders: remote::Receiver<Orders>,
    ) -> (Rc<Self>, Vec<Task<()>>) {
        let queue_bytes = node.config.queue_bytes.max(BODY_MAX_BYTES);
        let (appends, pending) = mpsc::channel(queue_bytes / REQUEST_MIN_BYTES);
        let store = Rc::new(Self {
            scheduler: Scheduler::new(
                node.config.device_queue_bytes,
                node.config.repair_idle_bytes_per_second,
            ),
            backlog: Backlog::default(),
            node,
            fabric,
            fs,
            append_budget: Semaphore::new(queue_bytes),
            read_budget: Semaphore::new(queue_bytes),
            control_budget: Semaphore::new(CONTROL_REQUESTS_MAX),
            scan_turns: Semaphore::new(SCANS_MAX),
            appends,
            repairs: Repairs::default(),
            scrubs: Scrubs::default(),
            claimed: RefCell::default(),
        });
        let mut tasks = vec![spawn(appends::answer(store.clone(), pending)).abort_on_drop()];
        tasks.extend(orders::start(&store, orders));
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
        let _turn = self.scheduler.turn(Direction::Read, class.into(), length_bytes).await;
        self.fs.salvage(chunk, offset_bytes, length_bytes).await
    }

    pub fn claim(self: &Rc<Self>, chunk: ChunkId) -> Option<Claim> {
        let free = self.claimed.borrow_mut().insert(chunk);
        free.then(|| Claim { store: self.clone(), chunk })
    }

    /// Has the next heartbeat report the replica's current state.
    pub fn post(&self, chunk: ChunkId) {
        let (key, mending) = ((self.fs.id(), chunk), self.repairs.is_mending(chunk));
        match self.fs.info(chunk) {
            Ok(info) => self.node.board.post(key, Some(&info), mending),
            Err(Error::NoSuchChunk) => self.node.board.post(key, None, mending),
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
