//! Moving a segment whose owner reaches the masters, but not its holder or its replicas.

use std::{collections::BTreeMap, time::Duration};

use cairn_protocol::{DiskId, SegmentId, VolumeId};

use super::{Leader, View};
use crate::{
    Consensus,
    failure::ApiResult,
    stored::{self, Role, assign::Move, command::Action},
};

/// A volume's segments skip nodes that the volume left this recently, and stop moving once it has
/// left `AVOIDED_MAX` nodes. So segments seldom move if every node is cut off.
const AVOIDED_FOR: Duration = Duration::from_secs(30);
const AVOIDED_MAX: usize = 3;
/// Balancing leaves the volume alone for this long, since each move back is another stall.
const UNBALANCED_FOR: Duration = Duration::from_secs(10 * 60);

/// The nodes that each volume has left because of a partition, and when.
#[derive(Default)]
pub struct PartitionMoves(BTreeMap<VolumeId, BTreeMap<String, Duration>>);

impl PartitionMoves {
    pub fn pins(&self, volume: VolumeId) -> bool {
        self.0.contains_key(&volume)
    }

    fn avoided_nodes(&self, volume: VolumeId, now: Duration) -> Vec<&str> {
        let left = self.0.get(&volume).into_iter().flatten();
        left.filter(|&(_, &at)| now < at + AVOIDED_FOR).map(|(node, _)| node.as_str()).collect()
    }

    pub fn expire(&mut self, now: Duration) {
        self.0.retain(|_, nodes| {
            nodes.retain(|_, at| now < *at + UNBALANCED_FOR);
            !nodes.is_empty()
        });
    }
}

impl View<'_> {
    /// Also returns whether this is the first of the volume's segments to leave that node recently.
    fn plan_partition_move(
        &mut self,
        id: SegmentId,
        node: &str,
        unreached: &[u64],
    ) -> Option<(Move, bool)> {
        let from = self.state.blocks.segment(id).filter(|segment| segment.node == node)?.owner();
        let is_heard = |node: &str| self.soft.liveness.heard(node, Role::Blockserver).is_some();
        let avoided = self.soft.partition_moves.avoided_nodes(id.volume, self.now);
        let is_first = !avoided.contains(&node);
        if !is_heard(node) || is_first && avoided.len() >= AVOIDED_MAX {
            return None;
        }
        let disks = unreached.iter().filter_map(|&disk| self.state.chunks.disk(DiskId(disk)));
        let mut far_side: Vec<_> = disks.map(|disk| &disk.record.node).collect();
        // No other owner would reach a ChunkServer that the leader does not hear either.
        let is_reachable = |node: &&String| {
            self.soft.liveness.silence(node, Role::Chunkserver, self.now)
                < self.settings.blockserver_unreachable_after
        };
        if far_side.is_empty() {
            far_side.push(&self.state.blocks.volume(id.volume).ok()?.holder);
        } else if !far_side.iter().any(is_reachable) {
            return None;
        }
        let is_candidate = |other: &stored::Node| {
            other.name != node
                && self.state.takes_segments(other)
                && is_heard(&other.name)
                && !avoided.contains(&other.name.as_str())
        };
        // A node on the far side of the partition could not reach the old owner's disks.
        let mut third_parties =
            self.owner_planner(|other| is_candidate(other) && !far_side.contains(&&other.name));
        let to = (third_parties.choose(id.volume))
            .or_else(|| self.owner_planner(is_candidate).choose(id.volume))?;
        self.soft.partition_moves.0.entry(id.volume).or_default().insert(node.to_owned(), self.now);
        Some((
            Move { volume: id.volume.0, index: id.index, from: Some(from), to: Some(to) },
            is_first,
        ))
    }
}

impl<C: Consensus> Leader<C> {
    /// Gives a segment to another BlockServer, if `node` owns it and another is worth trying. If
    /// the owner itself asks, `unreached` are the disks that it cannot connect to.
    pub(super) async fn move_from_partition(
        &self,
        id: SegmentId,
        node: &str,
        unreached: &[u64],
    ) -> ApiResult<()> {
        let Some((planned, is_first)) =
            self.view(|view| view.plan_partition_move(id, node, unreached))
        else {
            return Ok(());
        };
        tracing::warn!(node, segment = %id, "moving a segment away from a partition");
        self.commit(Action::Assign(stored::Assign { moves: vec![planned], failover: true }))
            .await?;
        let volume = self.view(|view| view.volume_name(id.volume)).filter(|_| is_first);
        let event = |volume| stored::Event {
            unix_ms: self.unix_ms(),
            kind: "cut-off".to_owned(),
            node: node.to_owned(),
            reason: format!("it is cut off from the holder or the replicas of volume {volume}"),
            ..Default::default()
        };
        self.record(volume.map(event).into_iter().collect()).await
    }
}
