//! A BlockServer's worker: opens the segments assigned to its thread, and routes requests to them.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use cairn_fabric::{Fabric, Incoming};
use cairn_protocol::{
    SegmentId,
    control::Masters,
    pb,
    wire::{Code, Refusal, Service},
};
use cairn_reactor::{Instant, now, sleep, spawn, sync::Semaphore};
use tracing::{debug, error};

use crate::{
    BlockServer, Config,
    disks::DiskTable,
    heartbeat_state::{Directives, HeartbeatState},
    latency::Hedging,
    metrics, policy,
    segment::{self, ParkedRequests, Segment},
    shares::FairShares,
};

/// The pause before the masters are asked again, after they did not answer.
pub const MASTERS_RETRY: Duration = Duration::from_millis(100);

/// How often a segment that this release cannot serve is asked for again, in case it has moved.
const UNSUPPORTED_RETRY: Duration = Duration::from_secs(5);

enum SegmentSlot {
    /// With the requests that wait to learn the epoch.
    Opening(ParkedRequests),
    Open(Rc<Segment>),
}

/// One reactor thread's part of a BlockServer: its segments and the state that they share.
pub struct Worker {
    pub fabric: Fabric,
    pub masters: Masters,
    pub config: Arc<Config>,
    pub heartbeat_state: Arc<HeartbeatState>,
    pub disks: RefCell<DiskTable>,
    pub shares: Rc<FairShares>,
    /// Has a further reference for each append in flight.
    pub appends: Rc<()>,
    pub hedging: Hedging,
    pub free_permille: Cell<u32>,
    pub last_request: Cell<Instant>,
    /// The memory of this worker's indexes, as last measured.
    pub index_bytes: Cell<usize>,
    next_trim: Cell<Instant>,
    /// Keeps the refreshes that a repair causes from crowding out other calls to the masters.
    pub refreshes: Semaphore,
    /// Keeps a snapshot of thousands of segments from flooding the masters with their seals.
    pub calls: Semaphore,
    /// Bound the replays and the rounds of GC that run at once, and so their memory.
    pub replays: Semaphore,
    pub gc_rounds: Semaphore,
    opens: Semaphore,
    segments: RefCell<BTreeMap<SegmentId, SegmentSlot>>,
    /// The revision of each segment that the masters last listed for this worker.
    assigned: RefCell<BTreeMap<SegmentId, u64>>,
}

/// Segments and their worker refer to each other. This breaks the cycle when the thread ends.
struct WorkerGuard(Rc<Worker>);

impl Drop for WorkerGuard {
    fn drop(&mut self) {
        self.0.segments.take();
    }
}

pub fn start(BlockServer { config, masters, heartbeat_state }: BlockServer, fabric: Fabric) {
    let mut wakeup = heartbeat_state.subscribe();
    let guard = WorkerGuard(Rc::new(Worker {
        appends: Rc::default(),
        shares: FairShares::new(config.share_window_bytes as usize),
        hedging: Hedging::new(config.hedge_percent),
        fabric,
        masters,
        config,
        heartbeat_state,
        disks: RefCell::default(),
        free_permille: Cell::new(1000),
        last_request: Cell::new(now()),
        index_bytes: Cell::new(0),
        next_trim: Cell::new(now()),
        replays: Semaphore::new(8),
        refreshes: Semaphore::new(8),
        calls: Semaphore::new(32),
        gc_rounds: Semaphore::new(2),
        opens: Semaphore::new(16),
        segments: RefCell::default(),
        assigned: RefCell::default(),
    }));
    let weak = Rc::downgrade(&guard.0);
    guard.0.fabric.serve(Service::Block, move |request| {
        if let Some(worker) = weak.upgrade() {
            worker.route(request);
        }
    });
    spawn(async move {
        let (guard, mut known) = (guard, Directives::default());
        loop {
            let directives = guard.0.heartbeat_state.directives();
            guard.0.apply_directives(&directives, &known);
            known = directives;
            wakeup.recv().await;
        }
    });
}

/// `new`, unless it is the same allocation as `known`.
fn replaced<'a, T>(new: &'a Option<Arc<[T]>>, known: &Option<Arc<[T]>>) -> Option<&'a [T]> {
    let new = new.as_ref()?;
    known.as_ref().is_none_or(|known| !Arc::ptr_eq(new, known)).then_some(&**new)
}

impl Worker {
    fn open_segments(&self) -> Vec<Rc<Segment>> {
        let open = |slot: &SegmentSlot| match slot {
            SegmentSlot::Open(segment) => Some(segment.clone()),
            SegmentSlot::Opening(_) => None,
        };
        self.segments.borrow().values().filter_map(open).collect()
    }

    fn apply_directives(self: &Rc<Self>, directives: &Directives, known: &Directives) {
        if let Some(disks) = replaced(&directives.disks, &known.disks) {
            self.disks.borrow_mut().learn(disks);
        }
        let Some(assignments) = &directives.assignments else { return };
        let before = self.free_permille.replace(directives.free_permille);
        if directives.free_permille < policy::AMPLE_SPACE_PERMILLE
            && directives.free_permille / 10 < before / 10
        {
            self.open_segments().iter().for_each(|segment| segment.wake_background());
        }
        if replaced(&directives.assignments, &known.assignments).is_none() {
            return;
        }
        let ours = assignments.iter().filter(|a| a.thread == u32::from(self.fabric.thread()));
        let assigned: BTreeMap<SegmentId, u64> =
            ours.filter_map(|a| Some((a.segment?.into(), a.revision))).collect();
        // The list may be older than a segment that a request opened, so the segment itself asks.
        for segment in self.open_segments() {
            if assigned.get(&segment.id) != Some(&segment.revision()) {
                segment.wake_refresh();
            }
        }
        assigned.keys().for_each(|&id| self.open(id));
        self.assigned.replace(assigned);
    }

    fn route(self: &Rc<Self>, request: Incoming) {
        let id = match segment::target_of(&request) {
            Ok(target) => target.segment(),
            Err(refusal) => return request.refuse(refusal),
        };
        self.open(id);
        let segment = match self.segments.borrow_mut().get_mut(&id).expect("open or opening") {
            SegmentSlot::Opening(parked) => return parked.push(request),
            SegmentSlot::Open(segment) => segment.clone(),
        };
        segment.serve(request);
    }

    /// Asks the masters for a new epoch of the segment, unless it is open or that is under way.
    fn open(self: &Rc<Self>, id: SegmentId) {
        if self.segments.borrow().contains_key(&id) {
            return;
        }
        self.segments.borrow_mut().insert(id, SegmentSlot::Opening(ParkedRequests::default()));
        let worker = self.clone();
        spawn(async move {
            let revision = || worker.assigned.borrow().get(&id).copied();
            let opened = loop {
                let permit = worker.opens.acquire(1).await;
                let asked_at = revision();
                let call = pb::OpenSegment {
                    segment: Some(id.into()),
                    node: worker.config.name.clone(),
                    thread: worker.fabric.thread().into(),
                };
                match worker.masters.call(call).await {
                    Ok(info) => match Segment::open(worker.clone(), id, &info) {
                        Ok(segment) => break Some(segment),
                        Err(unsupported) => {
                            drop(permit);
                            worker.wait_unserved(id, info.epoch, unsupported.to_string()).await;
                        }
                    },
                    // An assignment that arrived meanwhile may be newer than this refusal.
                    Err(error) if error.is_transient() || revision() != asked_at => {
                        sleep(MASTERS_RETRY).await;
                    }
                    Err(error) => {
                        debug!(segment = %id, %error, "not opened");
                        break None;
                    }
                }
            };
            let Some(SegmentSlot::Opening(parked)) = worker.segments.borrow_mut().remove(&id)
            else {
                unreachable!("only this task ends the opening");
            };
            let Some(segment) = opened else {
                let refusal = Refusal::from(Code::NotOwner);
                return parked.into_requests().for_each(|request| request.refuse(refusal));
            };
            if revision() != Some(segment.revision()) {
                segment.wake_refresh();
            }
            worker.segments.borrow_mut().insert(id, SegmentSlot::Open(segment.clone()));
            metrics::SEGMENTS.inc();
            parked.into_requests().for_each(|request| segment.serve(request));
        });
    }

    /// Tells the operator what a segment that cannot be opened waits for, and pauses.
    async fn wait_unserved(&self, id: SegmentId, epoch: u64, waiting_for: String) {
        error!(segment = %id, "cannot serve a segment, which needs {waiting_for}");
        let segment = Some(id.into());
        self.heartbeat_state
            .report_usage(id, pb::SegmentUsage { segment, epoch, waiting_for, ..<_>::default() });
        sleep(UNSUPPORTED_RETRY).await;
        self.heartbeat_state.remove_usage(id, epoch);
    }

    /// Forgets a segment whose epoch has ended, and opens it afresh if it is still assigned here.
    pub fn closed(self: &Rc<Self>, id: SegmentId) {
        self.segments.borrow_mut().remove(&id);
        metrics::SEGMENTS.dec();
        if self.assigned.borrow().contains_key(&id) {
            self.open(id);
        }
    }

    /// Records the disk routes from a reply other than a heartbeat's.
    pub fn learn_disks(&self, routes: &[pb::DiskRoute]) {
        if self.disks.borrow_mut().learn(routes) {
            self.heartbeat_state.invalidate_disks();
        }
    }

    pub fn index_cache_is_over(&self) -> bool {
        let share_bytes =
            self.config.index_cache_bytes / u64::from(self.heartbeat_state.thread_count);
        self.index_bytes.get() as u64 > share_bytes
    }

    /// Drops idle indexes, least recently used first, until the rest fit.
    pub fn trim_index_cache(&self) {
        // Rate-limited, since every busy segment calls this and busy indexes can keep the cache
        // over its limit for good.
        if self.index_cache_is_over() && now() >= self.next_trim.get() {
            self.next_trim.set(now() + Duration::from_millis(50));
            let mut segments = self.open_segments();
            segments.sort_by_key(|segment| segment.last_used());
            for segment in segments.iter().take_while(|_| self.index_cache_is_over()) {
                segment.drop_idle_index();
            }
        }
    }
}
