//! The replicas of one serving disk, as requests, repairs and scrubs share them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use cairn_protocol::unit::Stamp;
use cairn_protocol::wire::Class;
use cairn_protocol::{ChunkId, ClusterId, KnownLevel, Level};
use cairn_reactor::{Buf, sleep_until};
use cairn_ussfs::{Error, Ussfs};

use crate::Config;
use crate::heartbeat_state::HeartbeatState;
use crate::node::Node;
use crate::rate_limit::RateLimits;
use crate::repair_queue::RepairQueue;
use crate::schedule::{Direction, IoPermit, Scheduler};

/// A disk's USSFS, with its scheduler, the locks on its chunks and the node's state that the disk's
/// parts use. It runs no task.
pub(crate) struct ChunkStore {
    pub fs: Rc<Ussfs>,
    cluster: ClusterId,
    pub level: KnownLevel,
    pub scheduler: Rc<Scheduler>,
    pub limits: Arc<RateLimits>,
    pub heartbeat: Arc<HeartbeatState>,
    /// A replica's report says whether it is in this queue.
    pub repairs: RepairQueue,
    locked: RefCell<BTreeSet<ChunkId>>,
}

/// The exclusive right to patch or seal a chunk.
pub(crate) struct ChunkLock(Rc<ChunkStore>, ChunkId);

impl Drop for ChunkLock {
    fn drop(&mut self) {
        self.0.locked.borrow_mut().remove(&self.1);
    }
}

impl ChunkStore {
    pub fn new(node: &Node, fs: Rc<Ussfs>, cluster: ClusterId) -> Rc<Self> {
        let Config { device_queue_bytes, repair_idle_bytes_per_second, .. } = node.config;
        let scheduler = Scheduler::new(device_queue_bytes, repair_idle_bytes_per_second);
        let (limits, heartbeat) = (node.limits.clone(), node.heartbeat.clone());
        let (repairs, locked) = Default::default();
        let level = node.masters.level().clone();
        Rc::new(Self { fs, cluster, scheduler, limits, heartbeat, level, repairs, locked })
    }

    pub fn stamp(&self, chunk: ChunkId) -> Stamp {
        Stamp { cluster: self.cluster, chunk }
    }

    /// Keeps earlier releases off the disk, before a repair brings it a chunk in the formats of the
    /// cluster's level.
    pub async fn raise_version(&self) -> Result<(), Error> {
        if self.level.get() > Level::FIRST { self.fs.raise_version().await } else { Ok(()) }
    }

    /// Waits until a scrub or repair may read. The node's rate limit applies in the background.
    pub async fn wait_to_check(&self, class: Class, length_bytes: u32) -> IoPermit {
        if class != Class::Foreground {
            sleep_until(self.limits.reserve_check(length_bytes)).await;
        }
        self.scheduler.acquire(Direction::Read, class.into(), length_bytes).await
    }

    /// Reads whatever the device can read of a range, for a scrub or repair.
    pub async fn salvage(
        &self,
        class: Class,
        chunk: ChunkId,
        at: &Range<u32>,
    ) -> Result<Buf, Error> {
        let _io_permit = self.wait_to_check(class, at.end - at.start).await;
        self.fs.salvage(chunk, at.start, at.end - at.start).await
    }

    pub fn try_lock(self: &Rc<Self>, chunk: ChunkId) -> Option<ChunkLock> {
        let free = self.locked.borrow_mut().insert(chunk);
        free.then(|| ChunkLock(self.clone(), chunk))
    }

    /// Has the next heartbeat report the replica's current state.
    pub fn report_replica(&self, chunk: ChunkId) {
        let (key, repairing) = ((self.fs.id(), chunk), self.repairs.is_repairing(chunk));
        match self.fs.info(chunk) {
            Ok(info) => self.heartbeat.update_replica(key, Some(&info), repairing),
            Err(Error::NoSuchChunk) => self.heartbeat.update_replica(key, None, repairing),
            Err(_) => {}
        }
    }
}
