//! Gives each segment an owner, moves segments between BlockServers, and tells clients where.

mod planner;

use std::{cell::RefCell, collections::BTreeSet, rc::Rc};

use cairn_protocol::{SegmentId, VolumeId, pb};

use self::planner::MovePlanner;
use super::failure_detector::{Complaint, FailureDetector};
use crate::{
    ClusterTracker, Committer, Consensus, View,
    block_master::{describe, owners::OwnerPlanner},
    committer::{POLL_INTERVAL, Undo},
    failure::{ApiResult, Code, check_segment, failure, refuse},
    stored::{self, Event, Role, assign::Move, command::Action},
};

/// Commits the owners of segments: the first, and the next after a failure, drain or imbalance.
pub struct SegmentAssigner<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    detector: Rc<FailureDetector<C>>,
    planner: RefCell<MovePlanner>,
    /// Nodes whose segments are being moved.
    evacuating: RefCell<BTreeSet<String>>,
}

impl<C: Consensus> SegmentAssigner<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>, detector: Rc<FailureDetector<C>>) -> Self {
        let (planner, evacuating) = <_>::default();
        Self { committer: cluster.committer.clone(), cluster, detector, planner, evacuating }
    }

    /// A planner for segments that have no owner yet.
    pub fn first_owners<'a>(&self, view: &View<'a>) -> OwnerPlanner<'a> {
        self.planner.borrow().failover_planner(view)
    }

    /// Learns from the volumes' holders where their segments are best served.
    pub fn start(&self) {
        self.cluster.view(|view| {
            let volumes = view.state.blocks.volumes().map(|volume| VolumeId(volume.id));
            volumes.for_each(|id| self.planner.borrow_mut().note_preferred_node(view, id));
        });
    }

    pub fn note_holder(&self, volume: VolumeId) {
        self.cluster.view(|view| self.planner.borrow_mut().note_preferred_node(view, volume));
    }

    async fn assign(&self, moves: Vec<Move>, failover: bool) -> ApiResult<()> {
        self.committer.commit(Action::Assign(stored::Assign { moves, failover })).await.map(drop)
    }

    pub async fn locate(&self, request: pb::Locate) -> ApiResult<pb::SegmentRoute> {
        let id = check_segment(request.segment)?;
        self.committer.confirm().await?;
        let owner = self.cluster.view(|view| {
            let volume = view.state.blocks.volume(id.volume)?;
            volume.check_not_held()?;
            if id.index >= volume.geometry()?.segment_count() {
                let message = format!("volume {} has no segment {}", volume.name, id.index);
                return refuse(Code::Invalid, message);
            }
            Ok(view.state.blocks.segment(id).map(|segment| segment.node.clone()))
        })?;
        match owner {
            None if request.activate => self.activate(id).await?,
            None => {}
            Some(node) => {
                if let Some(complaint) = Complaint::against(&node, &request) {
                    self.detector.check_complaint(&node, complaint).await;
                }
                self.fail_over(&node).await?;
                if node == request.partitioned {
                    self.leave_partition(id, &node, &request.unreached_disks).await?;
                }
            }
        }
        self.cluster.view(|view| {
            view.state.blocks.volume(id.volume)?;
            Ok(describe::segment_route(view.state, id))
        })
    }

    async fn activate(&self, id: SegmentId) -> ApiResult<()> {
        let nobody = || failure(Code::Unavailable, "no blockserver is up; start one");
        let owner = self.cluster.view(|view| self.first_owners(view).choose(id.volume));
        let entry = (id, owner.ok_or_else(nobody)?);
        self.planner.borrow_mut().activating.push(entry.clone());
        let _counted = Undo(|| self.planner.borrow_mut().activating.retain(|it| *it != entry));
        let (volume, to) = (id.volume.0, Some(entry.1.clone()));
        self.assign(vec![Move { volume, index: id.index, from: None, to }], false).await?;
        self.cluster.view(|view| {
            view.state.blocks.volume(id.volume)?;
            view.state.blocks.segment(id).map(|_| ()).ok_or_else(nobody)
        })
    }

    /// Moves all of a node's segments to other nodes, if the node is down and another is up.
    async fn fail_over(&self, node: &str) -> ApiResult<()> {
        let is_dead = |view: &View| !view.liveness.is_up(node, Role::Blockserver);
        let deadline = self.committer.now() + self.committer.settings.blockserver_dead_after;
        while self.cluster.view(is_dead) && self.evacuating.borrow().contains(node) {
            if self.committer.now() > deadline {
                let message = format!("the segments of {node} are still being moved");
                return refuse(Code::Unavailable, message);
            }
            self.committer.sleep(POLL_INTERVAL).await;
        }
        let moves =
            self.cluster.view(|it| self.planner.borrow().failover_moves(it, node, usize::MAX));
        if moves.is_empty() {
            return Ok(());
        }
        tracing::warn!(node, segments = moves.len(), "moving the segments of a silent blockserver");
        self.evacuating.borrow_mut().insert(node.to_owned());
        let _marked = Undo(|| drop(self.evacuating.borrow_mut().take(node)));
        self.assign(moves, true).await
    }

    /// Gives a segment to another BlockServer, if `node` owns it and another is worth trying. If
    /// the owner itself asks, `unreached` are the disks that it cannot connect to.
    async fn leave_partition(&self, id: SegmentId, node: &str, unreached: &[u64]) -> ApiResult<()> {
        let plan = |it: &View| self.planner.borrow_mut().partition_move(it, id, node, unreached);
        let Some((planned, is_first)) = self.cluster.view(plan) else { return Ok(()) };
        tracing::warn!(node, segment = %id, "moving a segment away from a partition");
        self.assign(vec![planned], true).await?;
        let volume = self.cluster.view(|view| view.state.blocks.volume_name(id.volume));
        let Some(volume) = volume.filter(|_| is_first) else { return Ok(()) };
        let reason = format!("it is cut off from the holder or the replicas of volume {volume}");
        let event = Event::new(self.committer.unix_ms(), "cut-off", node, reason);
        self.committer.record(vec![event]).await
    }

    /// Runs every tick: moves the segments of dead nodes, and then some of a draining node. With
    /// none of the latter, it balances the nodes if `begin_balancing` returns `true`.
    pub async fn move_segments(
        &self,
        begin_balancing: impl FnOnce(&mut View) -> bool,
    ) -> ApiResult<()> {
        let dead: Vec<String> = self.cluster.view(|view| {
            let can_move =
                |it: &&String| !self.planner.borrow().failover_moves(view, it, 1).is_empty();
            view.state.blocks.owners().keys().filter(can_move).cloned().collect()
        });
        if !dead.is_empty() {
            // Without a quorum the move would wait in the Raft log, and apply once all is well.
            let (began, settings) = (self.committer.now(), &self.committer.settings);
            self.committer.confirm().await?;
            if self.committer.now() > began + settings.blockserver_dead_after / 2 {
                self.committer.sleep(settings.blockserver_dead_after).await;
            }
        }
        for node in dead {
            self.fail_over(&node).await?;
        }
        let moves = self.cluster.update(|view| {
            let mut planner = self.planner.borrow_mut();
            let moves = planner.drain_moves(view);
            if !moves.is_empty() || !begin_balancing(view) {
                return moves;
            }
            planner.forget_removed(view);
            planner.balance_moves(view)
        });
        if moves.is_empty() { Ok(()) } else { self.assign(moves, false).await }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::{Fixture, at_once};

    #[test]
    fn a_segment_gets_an_owner_on_demand_and_another_when_that_is_down() {
        let fixture = Fixture::new(0, 2);
        let detector = Rc::new(FailureDetector::new(fixture.cluster.clone()));
        let assigner = SegmentAssigner::new(fixture.cluster.clone(), detector);
        let segment = Some(fixture.create("v").into());
        let locate = |activate| {
            at_once(assigner.locate(pb::Locate { segment, activate, ..<_>::default() })).unwrap()
        };
        assert_eq!(locate(false).node, "");
        let first = locate(true);
        assert_eq!(first.node, "b1");

        fixture.declare_down("b1", Role::Blockserver);
        at_once(assigner.move_segments(|_| false)).unwrap();
        assert_eq!(fixture.committer.read(|state| state.cluster.failovers), 1);
        fixture.declare_down("b2", Role::Blockserver);
        let second = locate(false);
        assert!(second.node == "b2" && second.epoch > first.epoch);
    }
}
