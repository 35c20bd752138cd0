//! A segment's calls to the masters.

use std::rc::Rc;

use cairn_protocol::{
    ChunkId, Epoch,
    control::Call,
    pb::{self, disk_route::State},
};
use cairn_reactor::sleep;

use super::{Closed, Segment, layout::Chunk};
use crate::shard::MASTERS_RETRY;

impl Segment {
    /// Asks until the masters answer. A refusal means that this epoch is over.
    async fn ask<C: Call + Clone>(&self, call: &C) -> Result<C::Reply, Closed> {
        loop {
            let turn = self.shard.calls.acquire(1).await;
            self.check_open()?;
            let reply = self.shard.masters.call(call.clone()).await;
            drop(turn);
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
        let mut serial = self.conversation.lock().await;
        update.seal.clone_from(&self.layout.borrow().seals);
        update.discard.clone_from(&self.layout.borrow().discards);
        if update == pb::UpdateSegment::default() {
            return Ok(pb::SegmentUpdated::default());
        }
        *serial += 1;
        (update.segment, update.epoch, update.serial) =
            (Some(self.id.into()), self.epoch.0, *serial);
        let reply = self.ask(&update).await?;
        self.shard.learn_disks(&reply.disks);
        self.layout.borrow_mut().committed(&update);
        Ok(reply)
    }

    pub(super) async fn commit_seals(&self) -> Result<(), Closed> {
        self.update(pb::UpdateSegment::default()).await.map(drop)
    }

    /// Learns what others have changed: replicas, snapshots, the attachment.
    pub(super) async fn refresh(&self) -> Result<(), Closed> {
        let _turn = self.conversation.lock().await;
        let call = pb::GetSegment { segment: Some(self.id.into()), epoch: self.epoch.0 };
        let info = self.ask(&call).await?;
        if info.revision != self.revision() && self.usage.borrow().has_gap {
            return Err(self.close("the chunks of a gap may be back"));
        }
        self.shard.learn_disks(&info.disks);
        self.raise_attachment(Epoch(info.attachment));

        let refreshed = self.layout.borrow_mut().refresh(&info);
        refreshed.map_err(|unsupported| self.close(&format!("it needs {unsupported}")))?;
        let mut layout = self.layout.borrow_mut();
        let disks = self.shard.disks.borrow();
        let is_lost = |chunk: &Rc<Chunk>| {
            chunk.length_bytes.get() > 0
                && chunk.disks().iter().all(|&disk| disks.state(disk) == State::Gone)
        };
        let history_lost = layout.history().any(is_lost)
            || layout.checkpoint.iter().any(|id| layout.holed.contains(id));
        layout.history_lost = history_lost;
        layout.census_outdated |= match self.index.borrow_mut().as_mut() {
            Some(index) => index.retain_snapshots(|snapshot| layout.keeps(snapshot)),
            None => true,
        };
        self.log.borrow_mut().unwanted = info.please_seal.into_iter().map(ChunkId).collect();
        self.writer.notify_one();
        self.wake_upkeep();
        Ok(())
    }

    pub(super) async fn run_refresher(self: Rc<Self>) -> Result<(), Closed> {
        loop {
            self.refresher.notified().await;
            let _turn = self.shard.refreshes.acquire(1).await;
            self.refresh().await?;
        }
    }
}
