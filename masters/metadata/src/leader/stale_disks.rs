//! Status sentences on unused disk clones, and the command that accepts a stale disk.

use std::time::Duration;

use cairn_protocol::{DiskId, pb};

use super::{
    Leader, Undo, View,
    disk_clones::{Reporter, UnusedClone, UnusedReason},
    segments::POLL_INTERVAL,
};
use crate::{
    Consensus,
    failure::{ApiResult, Code, refuse},
};

/// Several heartbeats, and less than a caller's timeout.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(2);
const SENTENCES_MAX: usize = 64;

impl View<'_> {
    fn describe_clone(
        &self,
        from @ (node, address): &Reporter,
        clone: &UnusedClone,
    ) -> Option<String> {
        let (id, disk) = (clone.disk, &self.state.chunks.disk(clone.disk)?.record);
        // A late heartbeat shows the disk itself as it was before its admission.
        if clone.is_offered
            && self.is_in_use(disk)
            && disk.node == *node
            && self.is_registered(from)
        {
            return None;
        }
        let (this, other) = (
            format!("{} on {node} ({address})", clone.path),
            format!("{} on {}", disk.path, disk.node),
        );
        let stale = format!("Disk {id} has a stale copy, {this}, which is not used");
        Some(match clone.why {
            // While a chunk lacks a replica, even a stale disk may have data that no other has.
            UnusedReason::Stale if self.is_in_use(disk) && self.soft.monitor.unhealthy() == 0 => {
                format!("{stale}; take that copy out of the node's configuration, or wipe it.")
            }
            UnusedReason::Stale if self.is_in_use(disk) => {
                format!("{stale}; keep that copy until repair has ended.")
            }
            UnusedReason::Stale => format!(
                "{stale}; bring back the current disk, last seen as {other}, or if that is lost run \
                 `cairn disk accept-stale {id}`."
            ),
            UnusedReason::Duplicate => format!(
                "Disk {id} is in use as {other}, and {this} is a copy of it that is not used; keep \
                 both until this names one as stale."
            ),
            UnusedReason::OnClone => format!(
                "Disk {id}, {this}, is not used, since a stale disk beside it shows that server to \
                 be a clone; deal with the stale one."
            ),
        })
    }

    pub(super) fn unused_clones(&self) -> Vec<String> {
        let clones = self.soft.disk_clones.unused(self.now).take(SENTENCES_MAX);
        clones.filter_map(|(reporter, clone)| self.describe_clone(reporter, clone)).collect()
    }

    /// The ChunkServer that offers the only stale clone that could replace a disk.
    fn stale_clone_of(&self, id: DiskId) -> ApiResult<Reporter> {
        let clones = self.soft.disk_clones.unused(self.now);
        let mut clones = clones.filter(|(_, clone)| {
            clone.disk == id && clone.is_offered && clone.why == UnusedReason::Stale
        });
        let disk = self.state.chunks.disk(id).map(|disk| &disk.record);
        if let Some(disk) = disk.filter(|disk| self.is_in_use(disk)) {
            let message = format!(
                "disk {id} is up, as {} on {}, so no stale copy is needed",
                disk.path, disk.node
            );
            return refuse(Code::InUse, message);
        }
        match (clones.next(), clones.next()) {
            (Some((reporter, _)), None) => Ok(reporter.clone()),
            (Some(_), Some(_)) => refuse(
                Code::InUse,
                format!(
                    "several nodes have a stale copy of disk {id}; stop all but the one to use"
                ),
            ),
            (None, _) => refuse(
                Code::NotFound,
                format!(
                    "no running node has a stale copy of disk {id}; `cairn status` names those that do"
                ),
            ),
        }
    }
}

impl<C: Consensus> Leader<C> {
    pub(super) async fn accept_stale_disk(&self, request: pb::AcceptStaleDisk) -> ApiResult<()> {
        self.await_reports().await?;
        let id = DiskId(request.disk);
        let entry = (id, self.view(|view| view.stale_clone_of(id))?);
        self.soft.borrow_mut().disk_clones.accepted.insert(entry.clone());
        let _accepted = Undo(|| drop(self.soft.borrow_mut().disk_clones.accepted.take(&entry)));
        let serves = |view: &mut View| {
            view.state.chunks.disk(id).is_some_and(|disk| view.is_in_use(&disk.record))
                && view.soft.monitor.is_inventoried(id)
        };
        let deadline = self.consensus.now() + ADMISSION_TIMEOUT;
        while !self.view(serves) {
            if self.consensus.now() >= deadline {
                let message = format!(
                    "node {} has not put disk {id} to use; see `cairn status`, and try again",
                    entry.1.0
                );
                return refuse(Code::Unavailable, message);
            }
            self.consensus.sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}
