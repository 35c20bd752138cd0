//! Tells the operator what segment recovery waits for, and how to end the wait.

use std::rc::Rc;

use cairn_protocol::{DiskId, pb::disk_route::State};
use tracing::warn;

use crate::{chunks::ChunkClient, cluster::Cluster, meta::Chunk};

/// Why a chunk's length cannot be committed yet. Of several reasons, the last in this list is
/// reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitReason {
    /// The replicas that answered suffice, but `late_replica_wait` has not run out.
    Late,
    /// A replica that answers has failed a read or a repair.
    Retry,
    NoSecondCopy,
    OneRestarted,
    Damage,
    NoAnswer,
}

/// A chunk that holds up segment recovery, and why.
pub struct RecoveryWait {
    pub reason: WaitReason,
    pub chunk: Rc<Chunk>,
    /// The disks whose replicas would end the wait.
    pub disks: Vec<DiskId>,
}

impl RecoveryWait {
    pub fn report(&self, chunks: &ChunkClient) {
        let (meta, text) = (&chunks.meta, self.describe(&chunks.cluster));
        if meta.usage().waiting_for != text && self.reason != WaitReason::Retry {
            warn!(segment = %meta.id, "the segment cannot be served yet: {text}");
        }
        meta.report(|usage| {
            usage.waiting_for = text;
            // Until one replica is fenced, the previous owner could go on writing.
            usage.awaits_replicas =
                !matches!(self.reason, WaitReason::Retry | WaitReason::NoAnswer);
        });
    }

    fn describe(&self, cluster: &Cluster) -> String {
        const ACCEPT: &str = "Bring one back, or run `cairn volume accept-loss NAME`, which gives \
                              up any acknowledged writes that only they have intact";
        let (chunk, late_s) = (self.chunk.id, cluster.config.late_replica_wait.as_secs_f32());
        let why = match self.reason {
            WaitReason::Retry => {
                return format!("a replica of chunk {chunk} is being read or repaired");
            }
            WaitReason::Late => &format!("It goes on without them after {late_s} s"),
            WaitReason::NoSecondCopy => {
                "Its last writes have one copy, and no disk can take another. Bring one back, add \
                 a node, or go on with one copy by `cairn volume accept-loss NAME`"
            }
            WaitReason::OneRestarted => {
                &format!("The only one that answers has restarted, and may lack writes. {ACCEPT}")
            }
            WaitReason::Damage => {
                &format!("Its last writes are damaged or torn on the others. {ACCEPT}")
            }
            WaitReason::NoAnswer => {
                "None answers. Bring one back, or give up all that they hold with \
                 `cairn node remove NAME --force`"
            }
        };
        let known = cluster.disks.borrow();
        let describe = |&disk: &DiskId| {
            let state = match known.state(disk) {
                State::Up => "not answering",
                State::Down => "down",
                State::Gone => "missing or retired",
            };
            format!("disk {disk} of {} ({state})", known.node(disk))
        };
        let disks = self.disks.iter().map(describe).collect::<Vec<_>>().join(", ");
        format!("it waits for more replicas of chunk {chunk}, on {disks}. {why}")
    }
}
