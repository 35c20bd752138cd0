//! One segment under one epoch. When the epoch ends the segment closes, and all of this is dropped.
//!
//! Requests are served as they arrive, and four tasks do the rest. The writer appends to the log.
//! The allocator keeps chunks ready for it. The refresher follows the masters' changes. The
//! background task recovers the segment, then runs GC and takes checkpoints.

mod allocator;
mod background;
mod changes;
mod checkpoint;
mod chunk_writer;
mod copies;
mod fan_out;
mod fetch;
mod gc;
mod gc_rounds;
mod in_flight_reads;
mod log;
mod log_writer;
mod masters;
mod meta;
mod parked;
mod partition;
mod read_plan;
mod reads;
mod recovery;
mod recovery_wait;
mod replay;
mod scan;
mod snapshots;
mod spans;
mod tail_agreement;

use std::{
    cell::{Cell, Ref, RefCell, RefMut},
    rc::Rc,
};

use cairn_fabric::Incoming;
use cairn_protocol::{
    BLOCK_BYTES, ChunkId, Epoch, SegmentId, pb,
    unit::Stamp,
    wire::{self, Code, Op, Refusal, Target},
};
use cairn_reactor::{
    BufList, Instant, Task, now, spawn,
    sync::{Mutex, Notify},
    timeout,
};
use tracing::debug;
use zerocopy::{Immutable, IntoBytes};

pub use self::parked::ParkedRequests;
use self::{
    log::Log,
    meta::{SegmentMeta, Unsupported},
    parked::HOLD_MAX,
};
use crate::{Config, index::Index, lanes::Lanes, metrics, shares::VolumeShare, worker::Worker};

/// The segment's epoch has ended.
#[derive(Clone, Copy, Debug)]
struct Closed;

impl From<Closed> for Code {
    fn from(Closed: Closed) -> Self {
        Self::NotOwner
    }
}

/// A segment that this worker owns, for one epoch.
pub struct Segment {
    pub id: SegmentId,
    worker: Rc<Worker>,
    share: Rc<VolumeShare>,
    epoch: Epoch,
    blocks: u32,
    closed: Cell<bool>,
    attachment: Cell<Epoch>,
    lanes: RefCell<Lanes<Incoming>>,
    meta: RefCell<SegmentMeta>,
    log: RefCell<Log>,
    /// Absent until the segment has been recovered, and after an idle index has been dropped.
    index: RefCell<Option<Index>>,
    /// A task holds a clone to keep the index loaded across an await.
    index_users: Rc<()>,
    index_bytes: Cell<usize>,
    /// Requests that wait for the index.
    parked: RefCell<ParkedRequests>,
    last_used: Cell<Instant>,
    usage: RefCell<pb::SegmentUsage>,
    /// The serial of the last update. The lock allows one call to the masters at a time, so that
    /// replies are in order.
    update_serial: Mutex<u64>,
    /// When the masters were last asked to find another owner.
    failover_asked: Cell<Option<Instant>>,
    /// Tells all who wait that the log has advanced or the segment has closed.
    progress: Notify,
    writer: Notify,
    allocator: Notify,
    refresher: Notify,
    background: Notify,
    tasks: RefCell<Vec<Task<Result<(), Closed>>>>,
}

/// The segment and epoch that a request is for.
pub fn target_of(request: &Incoming) -> Result<Target, Refusal> {
    Ok(match request.op() {
        Op::Write => request.parse::<wire::Write>()?.target,
        Op::Zero => request.parse::<wire::Zero>()?.target,
        Op::Read => request.parse::<wire::Read>()?.target,
        Op::Map => request.parse::<wire::Map>()?.target,
        Op::Announce => request.parse::<wire::Announce>()?.target,
        Op::Prepare => request.parse::<wire::Prepare>()?.target,
        Op::Freeze => request.parse::<wire::Freeze>()?.target,
        Op::Unfreeze => request.parse::<wire::Unfreeze>()?.target,
        _ => return Err(Code::Unsupported.into()),
    })
}

fn head<R: wire::Request>(request: &Incoming) -> R {
    request.parse().expect("the request was routed by this head")
}

fn answer(request: Incoming, outcome: Result<(), Code>) {
    respond(request, outcome.map(|()| ((), BufList::new())));
}

fn respond(request: Incoming, result: Result<(impl IntoBytes + Immutable, BufList), Code>) {
    match result {
        Ok((reply, body)) => request.reply(&reply, body),
        Err(code) => request.refuse(code.into()),
    }
}

impl Segment {
    pub fn open(
        worker: Rc<Worker>,
        id: SegmentId,
        info: &pb::SegmentInfo,
    ) -> Result<Rc<Self>, Unsupported> {
        debug!(segment = %id, epoch = %Epoch(info.epoch), "opening");
        worker.learn_disks(&info.disks);
        let meta = SegmentMeta::new(info)?;
        let segment = Rc::new(Self {
            id,
            share: worker.shares.of(id.volume),
            worker,
            epoch: Epoch(info.epoch),
            blocks: (info.size_bytes / BLOCK_BYTES as u64).try_into().expect("at most 256 GiB"),
            closed: Cell::new(false),
            attachment: Cell::new(Epoch(info.attachment)),
            lanes: RefCell::default(),
            log: RefCell::new(Log::new(meta.last_position())),
            meta: RefCell::new(meta),
            index: RefCell::new(None),
            index_users: Rc::default(),
            index_bytes: Cell::new(0),
            parked: RefCell::default(),
            last_used: Cell::new(now()),
            usage: RefCell::new(pb::SegmentUsage {
                segment: Some(id.into()),
                epoch: info.epoch,
                ..Default::default()
            }),
            update_serial: Mutex::new(0),
            failover_asked: Cell::new(None),
            progress: Notify::new(),
            writer: Notify::new(),
            allocator: Notify::new(),
            refresher: Notify::new(),
            background: Notify::new(),
            tasks: RefCell::default(),
        });
        segment.tasks.replace(vec![
            spawn(segment.clone().run_background()).abort_on_drop(),
            spawn(segment.clone().run_writer()).abort_on_drop(),
            spawn(segment.clone().run_allocator()).abort_on_drop(),
            spawn(segment.clone().run_refresher()).abort_on_drop(),
        ]);
        Ok(segment)
    }

    pub fn serve(self: &Rc<Self>, request: Incoming) {
        let target = target_of(&request).expect("the request was routed by its target");
        if self.closed.get() {
            return answer(request, Err(Code::NotOwner));
        }
        if target.epoch < self.epoch {
            return request.refuse(Refusal::stale(self.epoch));
        }
        if target.epoch > self.epoch {
            // If the client is right, asking the masters closes the segment.
            let segment = self.clone();
            spawn(async move {
                let stale = Refusal::stale(segment.epoch);
                request.refuse(match timeout(HOLD_MAX, segment.refresh()).await {
                    Ok(Ok(())) => stale,
                    Ok(Err(Closed)) => Code::NotOwner.into(),
                    Err(_) => Code::Busy.into(),
                });
            });
            return;
        }
        self.last_used.set(now());
        self.worker.last_request.set(now());
        if self.index.borrow().is_none() {
            self.parked.borrow_mut().push(request);
            return self.wake_background();
        }
        match request.op() {
            Op::Write => self.write(request),
            Op::Zero => self.zero(request),
            Op::Read => self.read(request),
            Op::Map => {
                let result = self.map(head(&request));
                respond(request, result);
            }
            Op::Announce => self.serve_later(request, Self::announce, answer),
            Op::Prepare => self.serve_later(request, Self::prepare, respond),
            Op::Freeze => self.serve_later(request, Self::freeze, answer),
            Op::Unfreeze => self.serve_later(request, Self::unfreeze, answer),
            _ => unreachable!("no other request has a target"),
        }
    }

    fn serve_later<R: wire::Request, T: 'static>(
        self: &Rc<Self>,
        request: Incoming,
        work: impl AsyncFnOnce(&Rc<Self>, R) -> Result<T, Code> + 'static,
        reply: fn(Incoming, Result<T, Code>),
    ) {
        let (segment, index_use) = (self.clone(), self.index_users.clone());
        spawn(async move {
            let outcome = work(&segment, head(&request)).await;
            drop(index_use);
            reply(request, outcome);
        });
    }

    /// Ends this epoch's service. Changes that are not yet acknowledged may still take effect, if
    /// the next owner finds them.
    fn close(&self, why: &str) -> Closed {
        if !self.closed.replace(true) {
            debug!(segment = %self.id, epoch = %self.epoch, why, "closed");
            self.tasks.take();
            let entries = self.log.borrow_mut().take_all();
            entries.into_iter().for_each(|entry| self.finish(entry, Err(Code::NotOwner)));
            self.parked
                .take()
                .into_requests()
                .for_each(|request| answer(request, Err(Code::NotOwner)));
            self.progress.notify_all();
            self.account_index(0);
            self.worker.heartbeat_state.remove_usage(self.id, self.epoch.0);
            self.worker.closed(self.id);
        }
        Closed
    }

    fn check_open(&self) -> Result<(), Closed> {
        if self.closed.get() { Err(Closed) } else { Ok(()) }
    }

    /// Waits for the log to advance until `reached` holds.
    async fn wait_until(&self, reached: impl Fn(&Log) -> bool) -> Result<(), Closed> {
        loop {
            self.check_open()?;
            if reached(&self.log.borrow()) {
                return Ok(());
            }
            self.progress.notified().await;
        }
    }

    fn config(&self) -> &Config {
        &self.worker.config
    }

    fn stamp(&self, chunk: ChunkId) -> Stamp {
        Stamp { cluster: self.worker.fabric.cluster(), chunk }
    }

    fn index(&self) -> Ref<'_, Index> {
        Ref::map(self.index.borrow(), |index| index.as_ref().expect("the index is in use"))
    }

    fn index_mut(&self) -> RefMut<'_, Index> {
        RefMut::map(self.index.borrow_mut(), |index| index.as_mut().expect("the index is in use"))
    }

    fn account_index(&self, bytes: usize) {
        let before = self.index_bytes.replace(bytes);
        self.worker.index_bytes.update(|total| total - before + bytes);
        let signed = |bytes| i64::try_from(bytes).expect("it fits in memory");
        metrics::INDEX_BYTES.add(signed(bytes) - signed(before));
    }

    /// Changes what the masters are told about this segment.
    fn report(&self, change: impl FnOnce(&mut pb::SegmentUsage)) {
        change(&mut self.usage.borrow_mut());
        if !self.closed.get() {
            self.worker.heartbeat_state.report_usage(self.id, self.usage.borrow().clone());
        }
    }

    pub fn drop_idle_index(&self) {
        let idle = self.last_used.get().elapsed() >= self.config().idle_after
            && Rc::strong_count(&self.index_users) == 1
            && self.log.borrow().is_empty();
        if idle && self.index.take().is_some() {
            self.account_index(0);
            metrics::INDEX_DROPS.inc();
        }
    }

    pub fn last_used(&self) -> Instant {
        self.last_used.get()
    }

    pub fn revision(&self) -> u64 {
        self.meta.borrow().revision
    }

    pub fn wake_refresh(&self) {
        self.refresher.notify_one();
    }

    pub fn wake_background(&self) {
        self.background.notify_one();
    }
}
