//! One worker's connections to the cluster, and what it knows of the disks and their free space.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
};

use cairn_fabric::Fabric;
use cairn_protocol::{control::Masters, pb};
use cairn_reactor::sync::Semaphore;

use crate::{Config, disks::DiskTable, heartbeat_state::HeartbeatState, latency::Hedging};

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

    /// Records the disk routes from a reply other than a heartbeat's.
    pub fn learn_disks(&self, routes: &[pb::DiskRoute]) {
        if self.disks.borrow_mut().learn(routes) {
            self.heartbeat_state.invalidate_disks();
        }
    }
}
