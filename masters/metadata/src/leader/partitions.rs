//! Moving a segment whose owner reaches the masters, but not its holder or its replicas.

use std::{collections::BTreeMap, time::Duration};

use cairn_protocol::{DiskId, SegmentId, VolumeId};

use super::{Leader, View};
use crate::{
    Consensus,
    failure::Answer,
    stored::{self, Role, assign::Move, command::Action},
};

/// A volume's segments skip nodes that the volume left this recently, and stop moving once it has
/// left `AVOIDED_MAX` nodes. So segments seldom move if every node is cut off.
const SHUNNED_FOR: Duration = Duration::from_secs(30);
const SHUNNED_MAX: usize = 3;
/// Balancing leaves the volume alone for this long, since each move back is another stall.
const UNBALANCED_FOR: Duration = Duration::from_secs(10 * 60);

/// The nodes that each volume has left because of a partition, and when.
#[derive(Default)]
pub struct Escapes(BTreeMap<VolumeId, BTreeMap<String, Duration>>);

impl Escapes {
    pub fn pins(&self, volume: VolumeId) -> bool {
        self.0.contains_key(&volume)
    }

    fn shunned(&self, volume: VolumeId, now: Duration) -> Vec<&str> {
        let fled = self.0.get(&volume).into_iter().flatten();
        fled.filter(|&(_, &at)| now < at + SHUNNED_FOR).map(|(node, _)| node.as_str()).collect()
    }

    pub fn age(&mut self, now: Duration) {
        self.0.retain(|_, nodes| {
            nodes.retain(|_, at| now < *at + UNBALANCED_FOR);
            !nodes.is_empty()
        });
    }
}

impl View<'_> {
    /// Also returns whether this is the first of the volume's segments to leave that node recently.
    fn plan_escape(
        &mut self,
        id: SegmentId,
        node: &str,
        unreached: &[u64],
    ) -> Option<(Move, bool)> {
        let from = self.state.blocks.segment(id).filter(|segment| segment.node == node)?.owner();
        let is_heard = |node: &str| self.soft.liveness.heard(node, Role::Blockserver).is_some();
        let shunned = self.soft.escapes.shunned(id.volume, self.now);
        let is_news = !shunned.contains(&node);
        if !is_heard(node) || is_news && shunned.len() >= SHUNNED_MAX {
            return None;
        }
        let disks = unreached.iter().filter_map(|&disk| self.state.chunks.disk(DiskId(disk)));
        let mut far_side: Vec<_> = disks.map(|disk| &disk.record.node).collect();
        // No other owner would reach a ChunkServer that the leader does not hear either.
        let speaks = |node: &&String| {
            self.soft.liveness.silence(node, Role::Chunkserver, self.now)
                < self.settings.blockserver_unreachable_after
        };
        if far_side.is_empty() {
            far_side.push(&self.state.blocks.volume(id.volume).ok()?.holder);
        } else if !far_side.iter().any(speaks) {
            return None;
        }
        let is_candidate = |other: &stored::Node| {
            other.name != node
                && self.state.takes_segments(other)
                && is_heard(&other.name)
                && !shunned.contains(&other.name.as_str())
        };
        // A node on the far side of the partition could not reach the old owner's disks.
        let mut third_parties =
            self.spread(|other| is_candidate(other) && !far_side.contains(&&other.name));
        let to = (third_parties.choose(id.volume))
            .or_else(|| self.spread(is_candidate).choose(id.volume))?;
        self.soft.escapes.0.entry(id.volume).or_default().insert(node.to_owned(), self.now);
        Some((
            Move { volume: id.volume.0, index: id.index, from: Some(from), to: Some(to) },
            is_news,
        ))
    }
}

impl<C: Consensus> Leader<C> {
    /// Gives a segment to another BlockServer, if `node` owns it and another is worth trying. If
    /// the owner itself asks, `unreached` are the disks that it cannot connect to.
    pub(super) async fn escape(&self, id: SegmentId, node: &str, unreached: &[u64]) -> Answer<()> {
        let Some((planned, is_news)) = self.view(|view| view.plan_escape(id, node, unreached))
        else {
            return Ok(());
        };
        tracing::warn!(node, segment = %id, "moving a segment away from a partition");
        self.commit(Action::Assign(stored::Assign { moves: vec![planned], failover: true }))
            .await?;
        let volume = self.view(|view| view.volume_name(id.volume)).filter(|_| is_news);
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
