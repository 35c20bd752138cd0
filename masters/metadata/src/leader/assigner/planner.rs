//! Chooses which segments move to which BlockServers, without I/O.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use cairn_protocol::{DiskId, SegmentId, VolumeId};

use crate::{
    View,
    block_master::owners::{OwnerPlanner, PreferredNodes},
    stored::{Node, Owner, Role, Volume, assign::Move},
};

/// The most segments that leave a live node in one tick, and in one round of balancing. Each move
/// is a short pause for its volume, and a replay for its new owner.
const DRAIN_MOVES_MAX: usize = 8;
const BALANCE_MOVES_MAX: usize = 8;
/// A volume's segments skip nodes that the volume left this recently, and stop moving once it has
/// left `AVOIDED_MAX` nodes. So segments seldom move if every node is cut off.
const AVOIDED_FOR: Duration = Duration::from_secs(30);
const AVOIDED_MAX: usize = 3;
/// Balancing leaves the volume alone for this long, since each move back is another stall.
const UNBALANCED_FOR: Duration = Duration::from_secs(10 * 60);

fn moves_from(view: &View, node: &str, mut planner: OwnerPlanner, limit: usize) -> Vec<Move> {
    let segments = view.state.blocks.owned_by(node).take(limit);
    let moves = segments.map_while(|segment| {
        let (from, to) = (Some(segment.owner()), Some(planner.choose(segment.id().volume)?));
        Some(Move { volume: segment.volume, index: segment.index, from, to })
    });
    moves.collect()
}

/// What the choice of owners depends on, besides the committed state and liveness.
#[derive(Default)]
pub struct MovePlanner {
    /// New segments whose first owner is being committed.
    pub activating: Vec<(SegmentId, Owner)>,
    preferred_nodes: PreferredNodes,
    /// The nodes that each volume has left because of a partition, and when.
    left_nodes: BTreeMap<VolumeId, BTreeMap<String, Duration>>,
}

impl MovePlanner {
    /// A planner over the BlockServers that are up and pass `admit`.
    fn owner_planner<'a>(
        &self,
        view: &View<'a>,
        admit: impl Fn(&Node) -> bool,
    ) -> OwnerPlanner<'a> {
        let nodes = view.state.nodes.values();
        let up = nodes.filter(|n| view.liveness.is_up(&n.name, Role::Blockserver) && admit(n));
        let threads =
            up.filter_map(|n| Some((n.name.clone(), n.process(Role::Blockserver)?.threads)));
        let (preferred, slack) = (self.preferred_nodes.clone(), view.settings.near_segments);
        let mut planner = OwnerPlanner::new(&view.state.blocks, threads, preferred, slack);
        for (id, owner) in &self.activating {
            if view.state.blocks.segment(*id).is_none() {
                planner.add(id.volume, owner);
            }
        }
        planner
    }

    /// A planner for segments without a live owner: over the BlockServers in service, or else all.
    pub fn failover_planner<'a>(&self, view: &View<'a>) -> OwnerPlanner<'a> {
        let serves = |node: &Node| view.state.service.takes_segments(node);
        let is_up = |node: &Node| view.liveness.is_up(&node.name, Role::Blockserver);
        let any_serves = view.state.nodes.values().any(|node| serves(node) && is_up(node));
        self.owner_planner(view, |node| serves(node) || !any_serves)
    }

    /// Up to `limit` moves away from a node, if it is down.
    pub fn failover_moves(&self, view: &View, node: &str, limit: usize) -> Vec<Move> {
        match view.liveness.is_up(node, Role::Blockserver) {
            true => Vec::new(),
            false => moves_from(view, node, self.failover_planner(view), limit),
        }
    }

    /// The next moves away from a live node that takes no segments.
    pub fn drain_moves(&self, view: &View) -> Vec<Move> {
        let serves = |node: &Node| view.state.service.takes_segments(node);
        let mut leaving = view.state.nodes.values().filter(|node| {
            !serves(node)
                && view.state.blocks.owners().contains_key(&node.name)
                && view.liveness.is_up(&node.name, Role::Blockserver)
        });
        let heard = |node: &Node| view.liveness.heard(&node.name, Role::Blockserver).is_some();
        let moves = leaving.find_map(|leaving| {
            // A node that is about to stop may have only blacklisted nodes to move its segments to.
            let needs_fallback = !leaving.can_be_fallback()
                && !view.state.nodes.values().any(|node| serves(node) && heard(node));
            let planner = self.owner_planner(view, |node| {
                heard(node) && (serves(node) || needs_fallback && node.can_be_fallback())
            });
            Some(moves_from(view, &leaving.name, planner, DRAIN_MOVES_MAX))
                .filter(|m| !m.is_empty())
        });
        moves.unwrap_or_default()
    }

    pub fn balance_moves(&self, view: &View) -> Vec<Move> {
        let mut planner = self.owner_planner(view, |node| {
            view.state.service.takes_segments(node)
                && view.liveness.is_steady(&node.name, Role::Blockserver)
        });
        let mut moves: Vec<Move> = Vec::new();
        // A new epoch would abort a snapshot that is being cut.
        let pending = view.state.blocks.pending_snapshots();
        while moves.len() < BALANCE_MOVES_MAX {
            let movable = |id: SegmentId| {
                pending.values().all(|&volume| volume != id.volume)
                    && !self.left_nodes.contains_key(&id.volume)
                    && moves.iter().all(|other| other.volume != id.volume.0)
            };
            let Some(next) = planner.next_balance_move(movable) else { break };
            moves.push(next);
        }
        moves
    }

    /// A move away from an owner that reaches the masters, but not its holder or its replicas.
    /// Also returns whether this is the first of the volume's segments to leave that node recently.
    pub fn partition_move(
        &mut self,
        view: &View,
        id: SegmentId,
        node: &str,
        unreached: &[u64],
    ) -> Option<(Move, bool)> {
        let from = view.state.blocks.segment(id).filter(|segment| segment.node == node)?.owner();
        let is_heard = |node: &str| view.liveness.heard(node, Role::Blockserver).is_some();
        let left = self.left_nodes.get(&id.volume).into_iter().flatten();
        let avoided = left.filter(|&(_, &at)| view.now < at + AVOIDED_FOR);
        let avoided: Vec<_> = avoided.map(|(node, _)| node.as_str()).collect();
        let is_first = !avoided.contains(&node);
        if !is_heard(node) || is_first && avoided.len() >= AVOIDED_MAX {
            return None;
        }
        let disks = unreached.iter().filter_map(|&disk| view.state.disk(DiskId(disk)));
        let mut far_side: Vec<_> = disks.map(|disk| &disk.node).collect();
        // No other owner would reach a ChunkServer that the leader does not hear either.
        let is_reachable = |node: &&String| {
            view.liveness.silence(node, Role::Chunkserver)
                < view.settings.blockserver_unreachable_after
        };
        if far_side.is_empty() {
            far_side.push(&view.state.blocks.volume(id.volume).ok()?.holder);
        } else if !far_side.iter().any(is_reachable) {
            return None;
        }
        let is_candidate = |other: &Node| {
            other.name != node
                && view.state.service.takes_segments(other)
                && is_heard(&other.name)
                && !avoided.contains(&other.name.as_str())
        };
        // A node on the far side of the partition could not reach the old owner's disks.
        let mut third_parties = self
            .owner_planner(view, |other| is_candidate(other) && !far_side.contains(&&other.name));
        let to = (third_parties.choose(id.volume))
            .or_else(|| self.owner_planner(view, is_candidate).choose(id.volume))?;
        self.left_nodes.entry(id.volume).or_default().insert(node.to_owned(), view.now);
        let (from, to) = (Some(from), Some(to));
        Some((Move { volume: id.volume.0, index: id.index, from, to }, is_first))
    }

    /// A volume keeps its preferred node while it is detached, since clients come and go.
    pub fn note_preferred_node(&mut self, view: &View, id: VolumeId) {
        let Ok(Volume { holder, .. }) = view.state.blocks.volume(id) else { return };
        let serves = view.state.nodes.process(holder, Role::Blockserver).is_some();
        let preferred = Some(holder).filter(|_| serves && view.settings.near_segments > 0);
        if !holder.is_empty() && self.preferred_nodes.get(&id) != preferred {
            let preferred_nodes = Rc::make_mut(&mut self.preferred_nodes);
            match preferred {
                Some(preferred) => preferred_nodes.insert(id, preferred.clone()),
                None => preferred_nodes.remove(&id),
            };
        }
    }

    pub fn forget_removed(&mut self, view: &View) {
        Rc::make_mut(&mut self.preferred_nodes)
            .retain(|&id, _| view.state.blocks.volume(id).is_ok());
        self.left_nodes.retain(|_, nodes| {
            nodes.retain(|_, at| view.now < *at + UNBALANCED_FOR);
            !nodes.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        stored::{self, command::Action},
        tests::fixture::Fixture,
    };

    #[test]
    fn a_volume_leaves_only_a_few_nodes_for_partitions_at_a_time() {
        let (fixture, mut planner) = (Fixture::new(0, 5), MovePlanner::default());
        let (id, _) = fixture.create_on("v", "b1");
        let mut leave = |node| {
            let (planned, _) =
                fixture.cluster.view(|it| planner.partition_move(it, id, node, &[]))?;
            let to = planned.to.clone()?.node;
            fixture.commit(Action::Assign(stored::Assign { moves: vec![planned], failover: true }));
            Some(to)
        };
        assert_eq!(["b1", "b2", "b3"].map(|node| leave(node).unwrap()), ["b2", "b3", "b4"]);
        assert_eq!(leave("b4"), None);
        fixture.run_ms(30_000);
        assert_eq!(leave("b4").unwrap(), "b1");
    }
}
