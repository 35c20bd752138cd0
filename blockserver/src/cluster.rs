//! One worker's connections to the cluster, and what it knows of the disks and their free space.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use cairn_fabric::{CallError, Fabric};
use cairn_protocol::{
    ChunkId, DiskId, Endpoint,
    control::Masters,
    crc32c, pb,
    unit::Stamp,
    wire::{Fetch, Request},
};
use cairn_reactor::{Buf, BufList, sync::Semaphore};
use futures_util::future::{Either, ready};

use crate::{
    Config,
    disks::{DiskList, DiskTable},
    heartbeat_state::HeartbeatState,
    latency::Hedging,
};

/// The cluster as one worker sees it. It refers to no segment.
pub struct Cluster {
    pub config: Arc<Config>,
    pub fabric: Fabric,
    pub masters: Masters,
    pub heartbeat_state: Arc<HeartbeatState>,
    pub disks: RefCell<DiskTable>,
    pub hedging: Hedging,
    pub free_permille: Cell<u32>,
    /// Has a further reference for each append in flight.
    pub appends: Rc<()>,
    /// Keeps the refreshes that a repair causes from crowding out other calls to the masters.
    pub refreshes: Semaphore,
    /// Keeps a snapshot of thousands of segments from flooding the masters with their seals.
    pub calls: Semaphore,
    /// Spreads the workers of all nodes over a disk's threads, also where each node has one.
    caller_number: usize,
}

impl Cluster {
    pub fn new(
        config: Arc<Config>,
        fabric: Fabric,
        masters: Masters,
        heartbeat_state: Arc<HeartbeatState>,
    ) -> Rc<Self> {
        Rc::new(Self {
            hedging: Hedging::new(config.hedge_percent),
            caller_number: (crc32c(config.name.as_bytes()) >> 8) as usize
                + usize::from(fabric.thread()),
            config,
            fabric,
            masters,
            heartbeat_state,
            disks: RefCell::default(),
            free_permille: Cell::new(1000),
            appends: Rc::default(),
            refreshes: Semaphore::new(8),
            calls: Semaphore::new(32),
        })
    }

    pub fn stamp(&self, chunk: ChunkId) -> Stamp {
        Stamp { cluster: self.fabric.cluster(), chunk }
    }

    /// One call to one disk's ChunkServer.
    pub fn call<R: Request>(
        &self,
        disk: DiskId,
        request: &R,
        body: BufList,
        timeout: Duration,
    ) -> impl Future<Output = Result<(R::Reply, Buf), CallError>> + Unpin + use<R> {
        match self.disks.borrow().endpoint(disk) {
            Some(to) => Either::Left(self.fabric.call(to, request, body, timeout)),
            None => Either::Right(ready(Err(CallError::Unreachable))),
        }
    }

    /// Where to send a read. A disk's reader forwards all but small reads, so the others go to it
    /// only if it would also take the work of sending them off the disk's own thread.
    pub fn read_endpoint(&self, fetch: &Fetch) -> Option<Endpoint> {
        let (disks, disk) = (self.disks.borrow(), fetch.replica.disk);
        let chosen = disks.read_endpoint(disk, self.caller_number)?;
        let is_worthwhile = fetch.is_small() || self.fabric.has_own_connection(chosen);
        if is_worthwhile { Some(chosen) } else { disks.endpoint(disk) }
    }

    /// `disks` in the order in which to read from them.
    pub fn read_order(&self, disks: &[DiskId]) -> DiskList {
        self.disks.borrow().by_preference(disks, |endpoint| self.fabric.is_local(endpoint))
    }

    /// Records the disk routes from a reply other than a heartbeat's.
    pub fn learn_disks(&self, routes: &[pb::DiskRoute]) {
        if self.disks.borrow_mut().learn(routes) {
            self.heartbeat_state.invalidate_disks();
        }
    }
}
