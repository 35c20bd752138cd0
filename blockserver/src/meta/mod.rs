//! The metadata client: a segment's calls to the masters under one epoch, and its copy of what
//! they hold. Whatever finds that the epoch is over closes this, and the other parts follow.

mod state;
#[cfg(test)]
mod tests;

use std::{
    cell::{Cell, Ref, RefCell},
    rc::{Rc, Weak},
    time::Duration,
};

use cairn_protocol::{
    ChunkId, DiskId, Epoch, SegmentId,
    control::Call,
    pb::{self, disk_route::State, log_entry::Step},
    wire::Code,
};
use cairn_reactor::{
    Instant, now, sleep, spawn,
    sync::{Mutex, Notified, Notify},
};
use tracing::debug;

pub use self::state::{Chunk, ChunkState, SegmentMeta, Unsupported};
use crate::{cluster::Cluster, disks::DiskList};

/// The pause before the masters are asked again, after they did not answer.
pub const MASTERS_RETRY: Duration = Duration::from_millis(100);
/// Longer than a link takes to find that a ChunkServer which was down is back.
const UP_MIN: Duration = Duration::from_secs(1);
const FAILOVER_INTERVAL: Duration = Duration::from_secs(1);

/// The segment's epoch has ended.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the segment has closed")]
pub struct Closed;

impl From<Closed> for Code {
    fn from(Closed: Closed) -> Self {
        Self::NotOwner
    }
}

/// Hears of changes at once, so that no task runs on what the masters have superseded.
pub trait Listener {
    fn closed(&self);
    fn refreshed(&self, info: &pb::SegmentInfo, bears_on_gc: bool);
}

/// Keeps one segment's metadata in step with the masters, and reports the segment's usage.
pub struct MetaClient {
    pub id: SegmentId,
    pub epoch: Epoch,
    pub cluster: Rc<Cluster>,
    listener: Weak<dyn Listener>,
    closed: Cell<bool>,
    meta: RefCell<SegmentMeta>,
    usage: RefCell<pb::SegmentUsage>,
    /// The serial of the last update. The lock allows one call to the masters at a time, so that
    /// replies are in order.
    update_serial: Mutex<u64>,
    /// When the masters were last asked to find another owner.
    failover_asked: Cell<Option<Instant>>,
    refresher: Notify,
    discarded: Notify,
}

impl MetaClient {
    pub fn new(
        cluster: Rc<Cluster>,
        (id, epoch): (SegmentId, Epoch),
        meta: SegmentMeta,
        listener: Weak<dyn Listener>,
    ) -> Rc<Self> {
        let usage = pb::SegmentUsage { segment: Some(id.into()), epoch: epoch.0, ..<_>::default() };
        Rc::new(Self {
            id,
            epoch,
            cluster,
            listener,
            closed: Cell::new(false),
            meta: RefCell::new(meta),
            usage: RefCell::new(usage),
            update_serial: Mutex::new(0),
            failover_asked: Cell::new(None),
            refresher: Notify::new(),
            discarded: Notify::new(),
        })
    }

    pub fn borrow(&self) -> Ref<'_, SegmentMeta> {
        self.meta.borrow()
    }

    pub fn chunk(&self, id: ChunkId) -> Option<Rc<Chunk>> {
        self.borrow().chunks.get(&id).cloned()
    }

    pub fn usage(&self) -> Ref<'_, pb::SegmentUsage> {
        self.usage.borrow()
    }

    /// Changes what the masters are told about this segment.
    pub fn report(&self, change: impl FnOnce(&mut pb::SegmentUsage)) {
        change(&mut self.usage.borrow_mut());
        if !self.closed.get() {
            self.cluster.heartbeat_state.report_usage(self.id, self.usage().clone());
        }
    }

    /// Ends this epoch's service. Changes that are not yet acknowledged may still take effect, if
    /// the next owner finds them.
    pub fn close(&self, why: &str) -> Closed {
        if !self.closed.replace(true) {
            debug!(segment = %self.id, epoch = %self.epoch, why, "closed");
            self.cluster.heartbeat_state.remove_usage(self.id, self.epoch.0);
            self.listener.upgrade().inspect(|listener| listener.closed());
        }
        Closed
    }

    pub fn check_open(&self) -> Result<(), Closed> {
        if self.closed.get() { Err(Closed) } else { Ok(()) }
    }

    /// Queues a chunk's seal at its acknowledged length, all of which the disks `complete_on` hold.
    pub fn seal(&self, chunk: &Rc<Chunk>, complete_on: &[DiskId]) {
        assert_eq!(chunk.state.replace(ChunkState::Sealing), ChunkState::Open);
        chunk.finished_at.set(now());
        let mut meta = self.meta.borrow_mut();
        meta.chunks.insert(chunk.id, chunk.clone());
        meta.seals.push(pb::Seal {
            chunk: chunk.id.0,
            length_bytes: chunk.length_bytes.get(),
            complete_on: complete_on.iter().map(|disk| disk.0).collect(),
        });
    }

    /// Queues the deletion of chunks that were allocated, and never sealed or listed in the log.
    pub fn discard(&self, chunks: &[Rc<Chunk>]) {
        self.meta.borrow_mut().discards.extend(chunks.iter().map(|chunk| chunk.id.0));
    }

    /// The same for a caller that cannot wait. It leaves the commit to [`Self::discarded`]'s task.
    pub fn discard_soon(&self, chunks: &[Rc<Chunk>]) {
        self.discard(chunks);
        self.discarded.notify_one();
    }

    pub fn discarded(&self) -> Notified<'_> {
        self.discarded.notified()
    }

    /// Asks until the masters answer. A refusal means that this epoch is over.
    async fn call_masters<C: Call + Clone>(&self, call: &C) -> Result<C::Reply, Closed> {
        loop {
            let permit = self.cluster.calls.acquire(1).await;
            self.check_open()?;
            let reply = self.cluster.masters.call(call.clone()).await;
            drop(permit);
            match reply {
                Ok(reply) => return self.check_open().map(|()| reply),
                Err(error) if error.is_transient() => sleep(MASTERS_RETRY).await,
                Err(error) => return Err(self.close(&error.to_string())),
            }
        }
    }

    /// Commits `update`, and with it every seal and discard that waits.
    pub async fn update(
        &self,
        mut update: pb::UpdateSegment,
    ) -> Result<pb::SegmentUpdated, Closed> {
        let mut serial = self.update_serial.lock().await;
        update.seal.clone_from(&self.meta.borrow().seals);
        update.discard.clone_from(&self.meta.borrow().discards);
        if update == pb::UpdateSegment::default() {
            return Ok(pb::SegmentUpdated::default());
        }
        *serial += 1;
        (update.segment, update.epoch, update.serial) =
            (Some(self.id.into()), self.epoch.0, *serial);
        let reply = self.call_masters(&update).await?;
        self.cluster.learn_disks(&reply.disks);
        self.meta.borrow_mut().apply_committed(&update);
        Ok(reply)
    }

    pub async fn commit_seals(&self) -> Result<(), Closed> {
        self.update(pb::UpdateSegment::default()).await.map(drop)
    }

    /// Lists a chunk at the end of the log, and returns its position.
    pub async fn activate(&self, chunk: &Rc<Chunk>) -> Result<u64, Closed> {
        let activate = pb::UpdateSegment { activate: vec![chunk.id.0], ..Default::default() };
        let position = self.update(activate).await?.positions[0];
        let mut meta = self.meta.borrow_mut();
        meta.log.insert(position, Step::Chunk(chunk.id.0));
        meta.chunks.insert(chunk.id, chunk.clone());
        Ok(position)
    }

    /// Learns what others have changed: replicas, snapshots, the attachment.
    pub async fn refresh(&self) -> Result<(), Closed> {
        let _permit = self.update_serial.lock().await;
        let call = pb::GetSegment { segment: Some(self.id.into()), epoch: self.epoch.0 };
        let info = self.call_masters(&call).await?;
        if info.revision != self.borrow().revision && self.usage().has_gap {
            return Err(self.close("the chunks of a gap may be back"));
        }
        self.cluster.learn_disks(&info.disks);
        let refreshed = self.meta.borrow_mut().refresh(&info);
        let bears_on_gc = refreshed.map_err(|it| self.close(&format!("it needs {it}")))?;
        let mut meta = self.meta.borrow_mut();
        meta.history_lost = meta.history().any(|chunk| self.is_gone(chunk))
            || meta.checkpoint.iter().any(|id| meta.to_evacuate.contains(id));
        drop(meta);
        self.listener.upgrade().inspect(|listener| listener.refreshed(&info, bears_on_gc));
        Ok(())
    }

    fn is_gone(&self, chunk: &Chunk) -> bool {
        let is_gone = |&disk: &DiskId| self.cluster.disks.borrow().state(disk) == State::Gone;
        chunk.length_bytes.get() > 0 && chunk.disks().iter().all(is_gone)
    }

    /// Whether some or all of the chunk is known to be on no disk.
    pub fn is_damaged(&self, chunk: &Chunk) -> bool {
        self.is_gone(chunk)
            || chunk.loss_accepted.get()
            || self.borrow().to_evacuate.contains(&chunk.id)
    }

    /// Notes that history is lost if a chunk of the checkpoint is damaged. Neither loading nor
    /// replacing a checkpoint need have touched that chunk.
    pub fn check_checkpoint(&self) {
        let ids = self.borrow().checkpoint.clone();
        let is_damaged = ids.iter().filter_map(|&id| self.chunk(id)).any(|it| self.is_damaged(&it));
        self.meta.borrow_mut().history_lost |= is_damaged;
    }

    pub fn refresh_soon(&self) {
        self.refresher.notify_one();
    }

    pub async fn run_refresher(&self) -> Result<(), Closed> {
        loop {
            self.refresher.notified().await;
            let _permit = self.cluster.refreshes.acquire(1).await;
            self.refresh().await?;
        }
    }

    /// Asks the masters for a fail-over if they can reach replicas that this node cannot. Call it
    /// after each failed attempt of work that waits for the replicas of `chunk`. The work goes on
    /// meanwhile, since the masters may be away or have no better owner.
    pub fn fail_over_if_partitioned(&self, chunk: &Chunk) {
        let (cluster, disks) = (self.cluster.clone(), self.cluster.disks.borrow());
        let is_partitioned = |&disk: &DiskId| {
            disks.has_been_up_for(disk, UP_MIN)
                && disks.endpoint(disk).is_some_and(|endpoint| cluster.fabric.is_cut_off(endpoint))
        };
        let unreached: DiskList = chunk.disks().into_iter().filter(is_partitioned).collect();
        if unreached.is_empty()
            || self.failover_asked.get().is_some_and(|asked| asked.elapsed() < FAILOVER_INTERVAL)
        {
            return;
        }
        self.failover_asked.set(Some(now()));
        let call = pb::Locate {
            segment: Some(self.id.into()),
            partitioned: cluster.config.name.clone(),
            unreached_disks: unreached.iter().map(|disk| disk.0).collect(),
            ..Default::default()
        };
        spawn(async move {
            let route = cluster.masters.call(call).await;
            if route.is_ok_and(|route| route.node == cluster.config.name) {
                let mut disks = cluster.disks.borrow_mut();
                for disk in unreached {
                    if disks.endpoint(disk).is_some_and(|to| cluster.fabric.is_cut_off(to)) {
                        disks.note_partition(disk);
                    }
                }
            }
        });
    }
}
