//! A segment's calls to the masters.

use std::rc::Rc;

use cairn_protocol::{
    ChunkId, Epoch,
    control::Call,
    pb::{self, disk_route::State},
};
use cairn_reactor::sleep;

use super::{Closed, Segment, meta::Chunk};
use crate::worker::MASTERS_RETRY;

impl Segment {
    /// Asks until the masters answer. A refusal means that this epoch is over.
    async fn call_masters<C: Call + Clone>(&self, call: &C) -> Result<C::Reply, Closed> {
        loop {
            let permit = self.worker.calls.acquire(1).await;
            self.check_open()?;
            let reply = self.worker.masters.call(call.clone()).await;
            drop(permit);
            match reply {
                Ok(reply) => return self.check_open().map(|()| reply),
                Err(error) if error.is_transient() => sleep(MASTERS_RETRY).await,
                Err(error) => return Err(self.close(&error.to_string())),
            }
        }
    }

    /// Commits `update`, and with it every seal and discard that waits.
    pub(super) async fn update(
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
        self.worker.learn_disks(&reply.disks);
        self.meta.borrow_mut().apply_committed(&update);
        Ok(reply)
    }

    pub(super) async fn commit_seals(&self) -> Result<(), Closed> {
        self.update(pb::UpdateSegment::default()).await.map(drop)
    }

    /// Learns what others have changed: replicas, snapshots, the attachment.
    pub(super) async fn refresh(&self) -> Result<(), Closed> {
        let _permit = self.update_serial.lock().await;
        let call = pb::GetSegment { segment: Some(self.id.into()), epoch: self.epoch.0 };
        let info = self.call_masters(&call).await?;
        if info.revision != self.revision() && self.usage.borrow().has_gap {
            return Err(self.close("the chunks of a gap may be back"));
        }
        self.worker.learn_disks(&info.disks);
        self.raise_attachment(Epoch(info.attachment));

        let refreshed = self.meta.borrow_mut().refresh(&info);
        refreshed.map_err(|unsupported| self.close(&format!("it needs {unsupported}")))?;
        let mut meta = self.meta.borrow_mut();
        let disks = self.worker.disks.borrow();
        let is_lost = |chunk: &Rc<Chunk>| {
            chunk.length_bytes.get() > 0
                && chunk.disks().iter().all(|&disk| disks.state(disk) == State::Gone)
        };
        let history_lost = meta.history().any(is_lost)
            || meta.checkpoint.iter().any(|id| meta.to_evacuate.contains(id));
        meta.history_lost = history_lost;
        meta.liveness_outdated |= match self.index.borrow_mut().as_mut() {
            Some(index) => index.retain_snapshots(|snapshot| meta.keeps_snapshot(snapshot)),
            None => true,
        };
        self.log.borrow_mut().to_seal = info.chunks_to_seal.into_iter().map(ChunkId).collect();
        self.writer.notify_one();
        self.wake_background();
        Ok(())
    }

    pub(super) async fn run_refresher(self: Rc<Self>) -> Result<(), Closed> {
        loop {
            self.refresher.notified().await;
            let _permit = self.worker.refreshes.acquire(1).await;
            self.refresh().await?;
        }
    }
}
