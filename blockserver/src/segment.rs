//! One segment under one epoch: its parts, the requests that it serves and the tasks that it runs.
//! When the epoch ends the segment closes, and all of this is dropped.
//!
//! Requests are served as they arrive, and four tasks do the rest. The writer appends to the log.
//! The allocator keeps chunks ready for it. The refresher follows the masters' changes. The
//! background task recovers the segment, then loads its index and runs GC.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::{Rc, Weak},
};

use cairn_fabric::Incoming;
use cairn_protocol::{
    BLOCK_BYTES, ChunkId, Epoch, SegmentId, pb,
    wire::{self, Code, IO_MAX_BLOCKS, Op, PresentBlocks, Refusal},
};
use cairn_reactor::{BufList, Instant, Task, now, spawn, sync::Notify, timeout};
use tracing::debug;

use crate::{
    chunks::ChunkClient,
    cluster::Cluster,
    gc::{Gc, ScatterScores, TICK},
    limits::WorkerLimits,
    log::{Change, SegmentLog},
    map::{SegmentMap, list_runs},
    meta::{Closed, Listener, MetaClient, SegmentMeta, Unsupported},
    metrics,
    requests::{HOLD_MAX, ParkedRequests, answer, head, read_timeout, respond, target_of},
    stream,
};

/// The worker that keeps a segment, as the segment sees it.
pub trait SegmentRegistry {
    fn closed(self: Rc<Self>, id: SegmentId);
    /// Drops idle indexes, least recently used first, until the rest fit in the cache.
    fn trim_index_cache(&self);
}

/// A segment that this thread owns, for one epoch.
pub struct Segment {
    meta: Rc<MetaClient>,
    map: Rc<SegmentMap>,
    log: Rc<SegmentLog>,
    registry: Weak<dyn SegmentRegistry>,
    /// Requests that wait for the index.
    parked: RefCell<ParkedRequests>,
    last_used: Cell<Instant>,
    background: Rc<Notify>,
    /// Tells GC that the masters' changes call for a liveness scan.
    scan_outdated: Cell<bool>,
    scatter: RefCell<ScatterScores>,
    tasks: RefCell<Vec<Task<Result<(), Closed>>>>,
}

impl Segment {
    pub fn open(
        cluster: Rc<Cluster>,
        limits: Rc<WorkerLimits>,
        registry: Weak<dyn SegmentRegistry>,
        id: SegmentId,
        info: &pb::SegmentInfo,
    ) -> Result<Rc<Self>, Unsupported> {
        let epoch = Epoch(info.epoch);
        debug!(segment = %id, %epoch, "opening");
        cluster.learn_disks(&info.disks);
        let meta = SegmentMeta::new(info)?;
        let blocks = (info.size_bytes / BLOCK_BYTES as u64).try_into().expect("at most 256 GiB");
        let scatter = RefCell::new(ScatterScores::new(&cluster.config));
        let segment = Rc::new_cyclic(|listener: &Weak<Self>| {
            let meta = MetaClient::new(cluster.clone(), (id, epoch), meta, listener.clone());
            let map = SegmentMap::new(ChunkClient { cluster, meta: meta.clone() }, limits, blocks);
            let (share, background) = (map.limits.shares.of(id.volume), Rc::new(Notify::new()));
            Self {
                log: SegmentLog::new(map.clone(), share, background.clone()),
                meta,
                map,
                registry,
                parked: RefCell::default(),
                last_used: Cell::new(now()),
                background,
                scan_outdated: Cell::new(true),
                scatter,
                tasks: RefCell::default(),
            }
        });
        segment.log.admission.raise_attachment(Epoch(info.attachment));
        segment.start(Self::run_background);
        segment.start(async |it| stream::run_writer(&it.log.stream, &*it.log).await);
        segment.start(async |it| stream::run_allocator(&it.log.stream, &*it.log).await);
        segment.start(async |it| it.meta.run_refresher().await);
        Ok(segment)
    }

    /// Runs a task until the segment closes.
    fn start(self: &Rc<Self>, task: impl AsyncFnOnce(Rc<Self>) -> Result<(), Closed> + 'static) {
        self.tasks.borrow_mut().push(spawn(task(self.clone())).abort_on_drop());
    }

    pub fn serve(self: &Rc<Self>, mut request: Incoming) {
        let target = target_of(&request).expect("the request was routed by its target");
        if self.meta.check_open().is_err() {
            return answer(request, Err(Code::NotOwner));
        }
        if target.epoch < self.meta.epoch {
            return request.refuse(Refusal::stale(self.meta.epoch));
        }
        if target.epoch > self.meta.epoch {
            // If the client is right, asking the masters closes the segment.
            let segment = self.clone();
            spawn(async move {
                let stale = Refusal::stale(segment.meta.epoch);
                request.refuse(match timeout(HOLD_MAX, segment.meta.refresh()).await {
                    Ok(Ok(())) => stale,
                    Ok(Err(Closed)) => Code::NotOwner.into(),
                    Err(_) => Code::Busy.into(),
                });
            });
            return;
        }
        self.last_used.set(now());
        self.map.limits.last_request.set(now());
        if !self.map.is_loaded() {
            self.parked.borrow_mut().push(request);
            return self.wake_background();
        }
        match request.op() {
            Op::Write => self.change(Change::parse_write(&mut request, self.map.blocks), request),
            Op::Zero => self.change(Change::parse_zero(head(&request), self.map.blocks), request),
            Op::Read => self.read(request),
            Op::Map => self.serve_later(request, Self::list_runs, respond),
            Op::Announce => self.serve_later(request, SegmentLog::announce, answer),
            Op::Prepare => self.serve_later(request, SegmentLog::prepare, respond),
            Op::Freeze => self.serve_later(request, SegmentLog::freeze, answer),
            Op::Unfreeze => self.serve_later(request, SegmentLog::unfreeze, answer),
            _ => unreachable!("no other request has a target"),
        }
    }

    fn serve_later<R: wire::Request, T: 'static>(
        &self,
        request: Incoming,
        work: impl AsyncFnOnce(&Rc<SegmentLog>, R) -> Result<T, Code> + 'static,
        reply: fn(Incoming, Result<T, Code>),
    ) {
        let (log, pin) = (self.log.clone(), self.map.pin());
        spawn(async move {
            let outcome = work(&log, head(&request)).await;
            drop(pin);
            reply(request, outcome);
        });
    }

    async fn list_runs(
        log: &Rc<SegmentLog>,
        asked: wire::Map,
    ) -> Result<(wire::Mapped, BufList), Code> {
        let runs = timeout(read_timeout(asked.target), list_runs(&log.map, asked));
        runs.await.unwrap_or(Err(Code::Busy))
    }

    fn change(&self, change: Result<Change, Code>, request: Incoming) {
        match change {
            Ok(change) => {
                self.scatter.borrow_mut().note_change(change.whole.clone());
                self.log.change(change, request);
            }
            Err(code) => answer(request, Err(code)),
        }
    }

    fn read(self: &Rc<Self>, request: Incoming) {
        let (segment, pin) = (self.clone(), self.map.pin());
        spawn(async move {
            let read: wire::Read = head(&request);
            let result = timeout(read_timeout(read.target), segment.read_blocks(read)).await;
            drop(pin);
            respond(request, result.unwrap_or(Err(Code::Busy)));
        });
    }

    async fn read_blocks(&self, read: wire::Read) -> Result<(PresentBlocks, BufList), Code> {
        if read.blocks > IO_MAX_BLOCKS {
            return Err(Code::Invalid);
        }
        let _permit = self.log.share.read(read.blocks as usize * BLOCK_BYTES).await;
        self.meta.check_open()?;
        let check_holder = || {
            let is_stale =
                read.attachment != Epoch::NONE && read.attachment < self.log.admission.attachment();
            if is_stale { Err(Code::Detached) } else { Ok(()) }
        };
        check_holder()?;
        let (present, body) = self.map.read(&read).await?;
        // While the read waited for a page of the index, the next holder may have written.
        check_holder()?;
        if self.scatter.borrow_mut().note_read(&read, body.iter().len()) {
            self.wake_background();
        }
        Ok((present, body))
    }

    /// An idle segment with nothing to do has no timer running here.
    async fn run_background(self: Rc<Self>) -> Result<(), Closed> {
        let Self { meta, map, log, .. } = &*self;
        let (began, config) = (now(), &meta.cluster.config);
        let mut gc = Gc::new(log, &self.scan_outdated, &self.scatter);
        stream::recover(&log.chunks).await?;
        self.load().await?;
        metrics::RECOVERY_SECONDS.observe(began.elapsed().as_secs_f64());
        debug!(segment = %meta.id, epoch = %meta.epoch, took = ?began.elapsed(), "serving");
        loop {
            let pin = map.pin();
            let worked = self.background_step(&mut gc).await?;
            drop(pin);
            self.registry.upgrade().inspect(|registry| registry.trim_index_cache());
            if worked {
                continue;
            }
            if log.is_idle() {
                log.stream.note_idle();
            }
            let may_shrink = log.stream.state().has_large_chunks()
                || map.is_loaded() && map.limits.index_cache.is_over();
            match gc.next_wakeup().or(may_shrink.then(|| config.idle_after / 2)) {
                Some(pause) => drop(timeout(pause, self.background.notified()).await),
                None => self.background.notified().await,
            }
        }
    }

    /// Does the most urgent piece of work, and returns whether there may be another.
    async fn background_step(self: &Rc<Self>, gc: &mut Gc<'_>) -> Result<bool, Closed> {
        if !self.parked.borrow().is_empty() {
            self.load().await?;
        }
        if gc.scan_is_due() {
            self.load().await?;
            gc.scan().await;
        }
        if self.log.stream.should_shrink() {
            // While the masters are away, the large chunks are all that the log has.
            self.reach_masters().await?;
            self.log.stream.shrink();
            return Ok(true);
        }
        if let Some(round) = gc.next_round() {
            self.load().await?;
            return gc.run(round).await;
        }
        let Some(spec) = gc.next_defragmentation() else { return Ok(false) };
        self.load().await?;
        gc.defragment(spec).await.map(|()| true)
    }

    /// Loads the index unless it is in memory, and serves the requests that waited for it.
    async fn load(self: &Rc<Self>) -> Result<(), Closed> {
        if !self.map.is_loaded() {
            self.map.load().await?;
            self.parked.take().into_requests().for_each(|request| self.serve(request));
        }
        Ok(())
    }

    /// Waits for the masters to answer, while still loading the index for any request.
    async fn reach_masters(self: &Rc<Self>) -> Result<(), Closed> {
        let segment = self.clone();
        let mut answered = spawn(async move { segment.meta.refresh().await });
        loop {
            match timeout(TICK, &mut answered).await {
                Ok(result) => return result,
                Err(_) if self.parked.borrow().is_empty() => {}
                Err(_) => self.load().await?,
            }
        }
    }

    pub fn drop_idle_index(&self) {
        let is_idle = self.last_used().elapsed() >= self.meta.cluster.config.idle_after;
        if is_idle && self.log.stream.state().queue.is_empty() {
            self.map.unload();
        }
    }

    /// Asks the masters what has changed, unless `listed` has this segment at its known revision.
    pub fn follow(&self, listed: &BTreeMap<SegmentId, u64>) {
        if listed.get(&self.meta.id) != Some(&self.meta.borrow().revision) {
            self.meta.refresh_soon();
        }
    }

    pub fn last_used(&self) -> Instant {
        self.last_used.get()
    }

    pub fn wake_background(&self) {
        self.background.notify_one();
    }
}

impl Listener for Segment {
    fn closed(&self) {
        self.tasks.take();
        self.log.close();
        self.parked.take().refuse_all();
        self.map.close();
        if let Some(registry) = self.registry.upgrade() {
            registry.closed(self.meta.id);
        }
    }

    fn refreshed(&self, info: &pb::SegmentInfo, bears_on_gc: bool) {
        self.log.admission.raise_attachment(Epoch(info.attachment));
        if self.map.drop_deleted_snapshots() || bears_on_gc {
            self.scan_outdated.set(true);
        }
        self.log.stream.request_seals(info.chunks_to_seal.iter().copied().map(ChunkId).collect());
        self.wake_background();
    }
}
