//! Which chunks have their last replica on certain disks.

use std::collections::BTreeSet;

use cairn_protocol::{ChunkId, DiskId};

use super::{
    ChunkMonitor,
    diagnosis::{Content, Membership, Replica},
    siblings::with_siblings,
};
use crate::State;

/// How many blocks a replica lacks, if that is known.
fn lost_blocks(replica: &Replica) -> Option<u32> {
    match replica.content {
        Content::Presumed | Content::Open => Some(0),
        Content::Sealed { lost_blocks } => Some(lost_blocks),
        Content::Partial | Content::Damaged | Content::Absent => None,
    }
}

impl ChunkMonitor {
    /// The chunks of which the `removed` disks, all of one node, may hold data that the other disks
    /// can neither serve nor rebuild. A disk that is down or `doubtful` may never answer again, so
    /// it does not count. Every diagnosis must be up to date.
    pub fn lost_without(
        &self,
        state: &State,
        removed: &BTreeSet<DiskId>,
        doubtful: &BTreeSet<DiskId>,
    ) -> BTreeSet<ChunkId> {
        // A chunk or group without a work item survives the loss of any one node.
        let with_work = self.work_items.keys().flat_map(|&id| with_siblings(state, id));
        let unsure = doubtful.iter().filter_map(|&id| state.chunks.disk(id));
        let unsure = unsure.flat_map(|disk| &disk.chunks).flat_map(|&id| with_siblings(state, id));
        with_work.chain(unsure).filter(|&id| self.is_lost(state, id, removed, doubtful)).collect()
    }

    fn is_lost(
        &self,
        state: &State,
        id: ChunkId,
        removed: &BTreeSet<DiskId>,
        doubtful: &BTreeSet<DiskId>,
    ) -> bool {
        let Some(chunk) = state.chunks.get(id).filter(|chunk| chunk.in_use) else { return false };
        // A relocation may be committed before the removal is.
        let joining = self.diagnosis(id).map_or(&[][..], |diagnosis| &diagnosis.join);
        if !chunk.disk_ids().chain(joining.iter().copied()).any(|disk| removed.contains(&disk)) {
            return false;
        }
        let stays = |id: ChunkId, replica: &Replica| {
            replica.membership == Membership::Listed
                && replica.is_up()
                && !removed.contains(&replica.disk)
                && !doubtful.contains(&replica.disk)
                && self
                    .diagnosis(id)
                    .is_none_or(|diagnosis| !diagnosis.retire.contains(&replica.disk))
        };
        let replicas = self.replicas(state, chunk, &[]);
        let going = replicas.iter().filter(|r| removed.contains(&r.disk));
        let going = going.filter(|r| r.content != Content::Absent);
        let Some(best_going) = going.map(|r| lost_blocks(r).unwrap_or(0)).min() else {
            return false;
        };
        let staying = replicas.iter().filter(|replica| stays(id, replica));
        if staying.filter_map(lost_blocks).any(|lost| lost <= best_going) {
            return false;
        }
        let mut siblings = self.siblings(state, id);
        siblings.replicas.retain(|(shard, replica)| stays(*shard, replica));
        !siblings.are_whole()
    }
}
