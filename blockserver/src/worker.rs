//! A BlockServer's worker: opens the segments assigned to its thread, and routes requests to them.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use cairn_fabric::Incoming;
use cairn_protocol::{SegmentId, pb, wire::Service};
use cairn_reactor::{Instant, now, sleep, spawn, sync::Semaphore};
use tracing::{debug, error};

use crate::{
    cluster::Cluster,
    heartbeat_state::Directives,
    limits::WorkerLimits,
    meta::MASTERS_RETRY,
    metrics, policy,
    requests::{ParkedRequests, target_of},
    segment::{Segment, SegmentRegistry},
};

/// How often a segment that this release cannot serve is asked for again, in case it has moved.
const UNSUPPORTED_RETRY: Duration = Duration::from_secs(5);

enum SegmentSlot {
    /// With the requests that wait to learn the epoch.
    Opening(ParkedRequests),
    Open(Rc<Segment>),
}

/// One reactor thread's part of a BlockServer: its segments and the state that they share.
struct Worker {
    cluster: Rc<Cluster>,
    limits: Rc<WorkerLimits>,
    next_trim: Cell<Instant>,
    opens: Semaphore,
    segments: RefCell<BTreeMap<SegmentId, SegmentSlot>>,
    /// The revision of each segment that the masters last listed for this worker.
    assigned: RefCell<BTreeMap<SegmentId, u64>>,
}

pub fn start(cluster: Rc<Cluster>) {
    let mut wakeup = cluster.heartbeat_state.subscribe();
    let worker = Rc::new(Worker {
        limits: WorkerLimits::new(&cluster.config, cluster.heartbeat_state.thread_count),
        cluster,
        next_trim: Cell::new(now()),
        opens: Semaphore::new(16),
        segments: RefCell::default(),
        assigned: RefCell::default(),
    });
    let weak = Rc::downgrade(&worker);
    worker.cluster.fabric.serve(Service::Block, move |request| {
        if let Some(worker) = weak.upgrade() {
            worker.route(request);
        }
    });
    spawn(async move {
        let mut known = Directives::default();
        loop {
            let directives = worker.cluster.heartbeat_state.directives();
            worker.apply_directives(&directives, &known);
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
            self.cluster.disks.borrow_mut().learn(disks);
        }
        let Some(assignments) = &directives.assignments else { return };
        let before = self.cluster.free_permille.replace(directives.free_permille);
        if directives.free_permille < policy::AMPLE_SPACE_PERMILLE
            && directives.free_permille / 10 < before / 10
        {
            self.open_segments().iter().for_each(|segment| segment.wake_background());
        }
        if replaced(&directives.assignments, &known.assignments).is_none() {
            return;
        }
        let thread = u32::from(self.cluster.fabric.thread());
        let ours = assignments.iter().filter(|assignment| assignment.thread == thread);
        let assigned: BTreeMap<SegmentId, u64> =
            ours.filter_map(|a| Some((a.segment?.into(), a.revision))).collect();
        // The list may be older than a segment that a request opened, so the segment itself asks.
        self.open_segments().iter().for_each(|segment| segment.follow(&assigned));
        assigned.keys().for_each(|&id| self.open(id));
        self.assigned.replace(assigned);
    }

    fn route(self: &Rc<Self>, request: Incoming) {
        let id = match target_of(&request) {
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
        let (worker, cluster) = (self.clone(), self.cluster.clone());
        spawn(async move {
            let revision = || worker.assigned.borrow().get(&id).copied();
            let opened = loop {
                let permit = worker.opens.acquire(1).await;
                let asked_at = revision();
                let (node, thread) = (cluster.config.name.clone(), cluster.fabric.thread().into());
                let call = pb::OpenSegment { segment: Some(id.into()), node, thread };
                let (limits, registry) = (worker.limits.clone(), Rc::downgrade(&worker));
                match cluster.masters.call(call).await {
                    Ok(info) => match Segment::open(cluster.clone(), limits, registry, id, &info) {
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
            let Some(segment) = opened else { return parked.refuse_all() };
            segment.follow(&worker.assigned.borrow());
            worker.segments.borrow_mut().insert(id, SegmentSlot::Open(segment.clone()));
            metrics::SEGMENTS.inc();
            parked.into_requests().for_each(|request| segment.serve(request));
        });
    }

    /// Tells the operator what a segment that cannot be opened waits for, and pauses.
    async fn wait_unserved(&self, id: SegmentId, epoch: u64, waiting_for: String) {
        error!(segment = %id, "cannot serve a segment, which needs {waiting_for}");
        let segment = Some(id.into());
        let usage = pb::SegmentUsage { segment, epoch, waiting_for, ..Default::default() };
        self.cluster.heartbeat_state.report_usage(id, usage);
        sleep(UNSUPPORTED_RETRY).await;
        self.cluster.heartbeat_state.remove_usage(id, epoch);
    }
}

impl SegmentRegistry for Worker {
    /// Forgets a segment whose epoch has ended, and opens it afresh if it is still assigned here.
    fn closed(self: Rc<Self>, id: SegmentId) {
        self.segments.borrow_mut().remove(&id);
        metrics::SEGMENTS.dec();
        if self.assigned.borrow().contains_key(&id) {
            self.open(id);
        }
    }

    fn trim_index_cache(&self) {
        // Rate-limited, since every busy segment calls this and busy indexes can keep the cache
        // over its limit for good.
        if self.limits.index_cache.is_over() && now() >= self.next_trim.get() {
            self.next_trim.set(now() + Duration::from_millis(50));
            let mut segments = self.open_segments();
            segments.sort_by_key(|segment| segment.last_used());
            for segment in segments.iter().take_while(|_| self.limits.index_cache.is_over()) {
                segment.drop_idle_index();
            }
        }
    }
}
