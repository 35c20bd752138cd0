//! Appends, which need no task of their own unless they have to wait for the disk.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque, btree_map::Entry};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cairn_fabric::Incoming;
use cairn_protocol::wire::{Append, Refusal};
use cairn_protocol::{ChunkId, Level};
use cairn_reactor::sync::{Permit, Semaphore, mpsc};
use cairn_reactor::{Buf, BufList, Task, sleep, spawn};
use cairn_ussfs::{AppendHandle, Error, Ussfs};

use crate::node::Node;
use crate::refusals::{REQUEST_MIN_BYTES, admit, refusal};
use crate::schedule::{Direction, IoPermit};
use crate::store::ChunkStore;
use crate::verify::check_append;
use crate::{Config, metrics};

/// The write-ahead area takes this fraction of a disk, up to the size of a chunk.
const WRITE_AHEAD_DIVISOR: u64 = 64;
const WRITE_AHEAD_RETRY: Duration = Duration::from_secs(1);

/// Gives a disk its write-ahead area, once the cluster's level and the disk's free space allow.
pub(crate) async fn add_write_ahead_area(node: Arc<Node>, fs: Rc<Ussfs>) {
    let wanted_bytes = fs.capacity_bytes() / WRITE_AHEAD_DIVISOR;
    while node.masters.level().get() < Level(2)
        || fs.add_write_ahead_area(wanted_bytes).await == Err(Error::NoSpace)
    {
        sleep(WRITE_AHEAD_RETRY).await;
    }
}

/// An append that has been checked.
struct CheckedAppend {
    head: Append,
    body: Buf,
    incoming: Incoming,
    permit: Permit,
}

impl CheckedAppend {
    fn length_bytes(&self) -> u32 {
        self.body.len().try_into().expect("it fits in a chunk")
    }
}

/// An append that was issued to the disk, and awaits its reply.
type InFlightAppend = (AppendHandle, Incoming, Permit, IoPermit);

/// Checks one disk's appends, writes them, and answers each once it is durable.
pub(crate) struct Appender {
    store: Rc<ChunkStore>,
    budget: Semaphore,
    /// Appends that wait behind another of their chunk. A chunk's appends must reach the disk in
    /// order, so only the first waits in the scheduler.
    backlog: RefCell<BTreeMap<ChunkId, VecDeque<CheckedAppend>>>,
    in_flight: mpsc::Sender<InFlightAppend>,
}

impl Appender {
    pub fn start(store: &Rc<ChunkStore>, config: &Config, tasks: &mut Vec<Task<()>>) -> Rc<Self> {
        let (in_flight, issued) = mpsc::channel(config.budget_bytes() / REQUEST_MIN_BYTES);
        let (store, budget) = (store.clone(), Semaphore::new(config.budget_bytes()));
        let appender = Rc::new(Self { store, budget, backlog: RefCell::default(), in_flight });
        tasks.push(spawn(appender.clone().reply_when_durable(issued)).abort_on_drop());
        appender
    }

    pub fn append(self: &Rc<Self>, head: Append, mut incoming: Incoming) {
        self.store.limits.note_foreground();
        let body = incoming.take_body();
        let append = match self.check(&head, &body, &incoming) {
            Ok(permit) => CheckedAppend { head, body, incoming, permit },
            Err(refusal) => return incoming.refuse(refusal),
        };
        let (scheduler, length_bytes) = (&self.store.scheduler, append.length_bytes());
        match self.backlog.borrow_mut().entry(head.replica.chunk) {
            Entry::Occupied(waiting) => waiting.into_mut().push_back(append),
            Entry::Vacant(place) => {
                match scheduler.try_acquire(Direction::Write, head.priority, length_bytes) {
                    Some(io_permit) => self.issue(append, io_permit),
                    None => {
                        place.insert(VecDeque::new());
                        spawn(self.clone().drain_backlog(append));
                    }
                }
            }
        }
    }

    fn check(&self, head: &Append, body: &Buf, incoming: &Incoming) -> Result<Permit, Refusal> {
        let chunk = head.replica.chunk;
        let alignment_bytes = self.store.fs.info(chunk).map_err(refusal)?.alignment_bytes;
        let permit = admit(&self.budget, body.len().max(REQUEST_MIN_BYTES))?;
        let computed = incoming.block_checksums();
        check_append(self.store.stamp(chunk), body, computed, head.offset_bytes, alignment_bytes)
            .inspect_err(|_| metrics::CORRUPT_APPENDS.inc())?;
        Ok(permit)
    }

    async fn drain_backlog(self: Rc<Self>, mut append: CheckedAppend) {
        let (chunk, scheduler) = (append.head.replica.chunk, &self.store.scheduler);
        loop {
            let (priority, length_bytes) = (append.head.priority, append.length_bytes());
            let io_permit = scheduler.acquire(Direction::Write, priority, length_bytes).await;
            self.issue(append, io_permit);
            let mut backlog = self.backlog.borrow_mut();
            match backlog.get_mut(&chunk).and_then(VecDeque::pop_front) {
                Some(next) => append = next,
                None => return drop(backlog.remove(&chunk)),
            }
        }
    }

    /// If the chunk was fenced while the append waited, USSFS refuses the append here.
    fn issue(&self, append: CheckedAppend, io_permit: IoPermit) {
        let CheckedAppend { head, body, incoming, permit } = append;
        match self.store.fs.append(head.replica.chunk, head.epoch, head.offset_bytes, &body) {
            Ok(handle) => {
                metrics::APPENDS.inc();
                metrics::APPENDED_BYTES.inc_by(body.len() as u64);
                // If the append cannot be queued, dropping `incoming` refuses it.
                drop(self.in_flight.try_send((handle, incoming, permit, io_permit)));
            }
            Err(error) => incoming.refuse(refusal(error)),
        }
    }

    async fn reply_when_durable(self: Rc<Self>, mut issued: mpsc::Receiver<InFlightAppend>) {
        while let Some((handle, incoming, _permit, _io_permit)) = issued.recv().await {
            match self.store.fs.durable(handle).await {
                Ok(()) => incoming.reply(&(), BufList::new()),
                Err(error) => incoming.refuse(refusal(error)),
            }
        }
    }
}
