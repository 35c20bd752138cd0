//! Asks the masters for a fail-over when the owner cannot reach replicas that the masters can.

use std::time::Duration;

use cairn_protocol::{DiskId, pb};
use cairn_reactor::{now, spawn};

use super::{Segment, meta::Chunk};
use crate::disks::DiskList;

/// Longer than a link takes to find that a ChunkServer which was down is back.
const UP_MIN: Duration = Duration::from_secs(1);
const REQUEST_INTERVAL: Duration = Duration::from_secs(1);

impl Segment {
    /// To be called after each failed attempt of work that waits for the replicas of `chunk`.
    /// The work goes on meanwhile, since the masters may be away or have no better owner.
    pub(super) fn fail_over_if_partitioned(&self, chunk: &Chunk) {
        let (worker, disks) = (self.worker.clone(), self.worker.disks.borrow());
        let is_partitioned = |&disk: &DiskId| {
            disks.has_been_up_for(disk, UP_MIN)
                && disks.endpoint(disk).is_some_and(|endpoint| worker.fabric.is_cut_off(endpoint))
        };
        let unreached: DiskList = chunk.disks().into_iter().filter(is_partitioned).collect();
        if unreached.is_empty()
            || self.failover_asked.get().is_some_and(|asked| asked.elapsed() < REQUEST_INTERVAL)
        {
            return;
        }
        self.failover_asked.set(Some(now()));
        let call = pb::Locate {
            segment: Some(self.id.into()),
            partitioned: self.config().name.clone(),
            unreached_disks: unreached.iter().map(|disk| disk.0).collect(),
            ..Default::default()
        };
        spawn(async move {
            if worker.masters.call(call).await.is_ok_and(|route| route.node == worker.config.name) {
                let mut disks = worker.disks.borrow_mut();
                for disk in unreached {
                    if disks.endpoint(disk).is_some_and(|to| worker.fabric.is_cut_off(to)) {
                        disks.note_partition(disk);
                    }
                }
            }
        });
    }
}
