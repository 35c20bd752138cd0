//! Disks that an owner has had trouble with. The owner's report alone never costs a chunk a
//! replica: the disk's node must be silent, or the disk must have failed every write for seconds.

use std::time::Duration;

use cairn_protocol::{DiskId, SegmentId, control::HEARTBEAT_INTERVAL};

use super::{Leader, View, segments::POLL_INTERVAL};
use crate::{Consensus, failure::ApiResult, stored::Role};

/// A ChunkServer that has been silent for longer has missed a heartbeat.
const OVERDUE: Duration = HEARTBEAT_INTERVAL.saturating_add(Duration::from_millis(50));

impl View<'_> {
    /// The nodes of these disks that count as up, each with how long it has been silent.
    fn silences(&self, disks: &[u64]) -> Vec<(String, Duration)> {
        let (liveness, role) = (&self.soft.liveness, Role::Chunkserver);
        let disks = disks.iter().filter_map(|&id| self.state.chunks.disk(DiskId(id)));
        let up = disks.map(|disk| &disk.record.node).filter(|node| liveness.is_up(node, role));
        up.map(|node| (node.clone(), liveness.silence(node, role, self.now))).collect()
    }

    pub(super) fn note_failing(&mut self, segment: SegmentId, disks: &[u64]) {
        let state = self.state;
        let Some(owner) = state.blocks.segment(segment).map(|segment| &segment.node) else {
            return;
        };
        for disk in disks.iter().filter_map(|&id| state.chunks.disk(DiskId(id))) {
            let (id, path, node) = (DiskId(disk.record.id), &disk.record.path, &disk.record.node);
            if disk.record.is_present() && self.soft.liveness.is_up(node, Role::Chunkserver) {
                self.soft.monitor.failing_seen = Some(self.now);
                self.notice(format!(
                    "Every write from {owner} to disk {id} ({path} on {node}) fails, so its new \
                     data gets no copy there; check the disk, and the network between the two."
                ));
            }
        }
    }
}

impl<C: Consensus> Leader<C> {
    /// If a new chunk may need one of the `avoided` disks, and its node has missed a heartbeat,
    /// waits until the node is heard or declared down. The owner's report shortens that timeout.
    pub(super) async fn check_avoided(&self, segment: SegmentId, avoided: &[u64]) -> ApiResult<()> {
        let is_needed = |view: &mut View| {
            view.soft.monitor.domains_in_service() < view.copies_of(segment) + avoided.len()
        };
        if avoided.is_empty() || !self.view(is_needed) {
            return Ok(());
        }
        let limit = self.settings.blockserver_unreachable_after;
        let deadline = self.consensus.now() + limit;
        let longest = || self.view(|view| view.silences(avoided)).into_iter().map(|it| it.1).max();
        while longest().is_some_and(|silence| (OVERDUE..limit).contains(&silence))
            && self.consensus.now() < deadline
        {
            self.consensus.sleep(POLL_INTERVAL).await;
        }
        if longest().is_none_or(|silence| silence < limit) {
            return Ok(());
        }
        // A ChunkServer is also silent while its last heartbeat waits for a slow quorum.
        self.confirm().await?;
        self.consensus.sleep(POLL_INTERVAL).await;
        self.view(|view| {
            for (node, _) in view.silences(avoided).iter().filter(|it| it.1 >= limit) {
                view.soft.liveness.declare_down(node, Role::Chunkserver, view.now);
            }
        });
        Ok(())
    }
}
