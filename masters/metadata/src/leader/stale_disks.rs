//! Status sentences on unused disk clones, and the command that accepts a stale disk.

use std::time::Duration;

use cairn_protocol::{DiskId, pb};

use super::{
    Leader, Undo, View,
    disk_copies::{Reporter, Unused, UnusedCopy},
    segments::POLL,
};
use crate::{
    Consensus,
    failure::{Answer, Code, refuse},
};

/// Several heartbeats, and less than a caller's timeout.
const ADMISSION_LIMIT: Duration = Duration::from_secs(2);
const SENTENCES_MAX: usize = 64;

impl View<'_> {
    fn describe_copy(
        &self,
        from @ (node, address): &Reporter,
        copy: &UnusedCopy,
    ) -> Option<String> {
        let (id, disk) = (copy.disk, &self.state.chunks.disk(copy.disk)?.record);
        // A late heartbeat shows the disk itself as it was before its admission.
        if copy.is_offered && self.is_in_use(disk) && disk.node == *node && self.is_registered(from)
        {
            return None;
        }
        let (this, other) = (
            format!("{} on {node} ({address})", copy.path),
            format!("{} on {}", disk.path, disk.node),
        );
        let stale = format!("Disk {id} has a stale copy, {this}, which is not used");
        Some(match copy.why {
            // While a chunk lacks a replica, even a stale disk may have data that no other has.
            Unused::Stale if self.is_in_use(disk) && self.soft.monitor.harmed() == 0 => {
                format!("{stale}; take that copy out of the node's configuration, or wipe it.")
            }
            Unused::Stale if self.is_in_use(disk) => {
                format!("{stale}; keep that copy until repair has ended.")
            }
            Unused::Stale => format!(
                "{stale}; bring back the current disk, last seen as {other}, or if that is lost run \
                 `cairn disk accept-stale {id}`."
            ),
            Unused::Duplicate => format!(
                "Disk {id} is in use as {other}, and {this} is a copy of it that is not used; keep \
                 both until this names one as stale."
            ),
            Unused::OnClone => format!(
                "Disk {id}, {this}, is not used, since a stale disk beside it shows that server to \
                 be a clone; deal with the stale one."
            ),
        })
    }

    pub(super) fn unused_copies(&self) -> Vec<String> {
        let copies = self.soft.disk_copies.unused(self.now).take(SENTENCES_MAX);
        copies.filter_map(|(reporter, copy)| self.describe_copy(reporter, copy)).collect()
    }

    /// The ChunkServer that offers the only stale clone that could replace a disk.
    fn stand_in_for(&self, id: DiskId) -> Answer<Reporter> {
        let copies = self.soft.disk_copies.unused(self.now);
        let mut copies = copies
            .filter(|(_, copy)| copy.disk == id && copy.is_offered && copy.why == Unused::Stale);
        let disk = self.state.chunks.disk(id).map(|disk| &disk.record);
        if let Some(disk) = disk.filter(|disk| self.is_in_use(disk)) {
            let message = format!(
                "disk {id} is up, as {} on {}, so no stale copy is needed",
                disk.path, disk.node
            );
            return refuse(Code::InUse, message);
        }
        match (copies.next(), copies.next()) {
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
    pub(super) async fn accept_stale_disk(&self, request: pb::AcceptStaleDisk) -> Answer<()> {
        self.settle().await?;
        let id = DiskId(request.disk);
        let entry = (id, self.view(|view| view.stand_in_for(id))?);
        self.soft.borrow_mut().disk_copies.accepted.insert(entry.clone());
        let _accepted = Undo(|| drop(self.soft.borrow_mut().disk_copies.accepted.take(&entry)));
        let serves = |view: &mut View| {
            view.state.chunks.disk(id).is_some_and(|disk| view.is_in_use(&disk.record))
                && view.soft.monitor.is_inventoried(id)
        };
        let deadline = self.consensus.now() + ADMISSION_LIMIT;
        while !self.view(serves) {
            if self.consensus.now() >= deadline {
                let message = format!(
                    "node {} has not put disk {id} to use; see `cairn status`, and try again",
                    entry.1.0
                );
                return refuse(Code::Unavailable, message);
            }
            self.consensus.sleep(POLL).await;
        }
        Ok(())
    }
}
