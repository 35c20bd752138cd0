//! Gives a segment up when a partition lies between its owner and replicas that the masters hear.

use std::time::Duration;

use cairn_protocol::{
    DiskId,
    pb::{self, disk_route::State},
};
use cairn_reactor::{Instant, now, spawn};

use super::{Segment, layout::Chunk};

/// Longer than a link takes to find that a ChunkServer which was down is back.
const DOUBT: Duration = Duration::from_secs(1);
const ASKING_INTERVAL: Duration = Duration::from_secs(1);

/// Since when the attempts of one piece of work have failed for a partition.
#[derive(Default)]
pub struct Isolation(Option<Instant>);

impl Segment {
    /// To be called after each failed attempt of work that waits for the replicas of `chunk`.
    /// The work goes on meanwhile, since the masters may be away or have no better owner.
    pub(super) fn resign_if_cut_off(&self, chunk: &Chunk, Isolation(since): &mut Isolation) {
        let (disks, fabric) = (self.shard.disks.borrow(), &self.shard.fabric);
        let is_cut_off = |&disk: &DiskId| {
            disks.state(disk) == State::Up
                && disks.endpoint(disk).is_some_and(|endpoint| fabric.is_cut_off(endpoint))
        };
        *since = chunk.disks().iter().any(is_cut_off).then(|| since.unwrap_or_else(now));
        if since.is_none_or(|since| since.elapsed() < DOUBT)
            || self.resigned.get().is_some_and(|asked| asked.elapsed() < ASKING_INTERVAL)
        {
            return;
        }
        self.resigned.set(Some(now()));
        let (segment, cut_off) = (Some(self.id.into()), self.config().name.clone());
        let masters = self.shard.masters.clone();
        spawn(async move { masters.call(pb::Locate { segment, cut_off, ..<_>::default() }).await });
    }
}
