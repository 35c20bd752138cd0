//! The leader's background loops. An idle round's cost grows with the nodes, not with the chunks.

use std::{rc::Rc, time::Duration};

use cairn_protocol::{SegmentId, VolumeId};
use futures_util::future::join5;

use super::{Leader, Phase, View, stopping::POLL_TIMEOUT};
use crate::{
    Consensus,
    block_master::owners::OwnerPlanner,
    failure::ApiResult,
    stored::{self, Mode, Role, assign::Move, command::Action},
};

/// The most segments that leave a live node in one tick, and in one round of balancing. Each move
/// is a short pause for its volume, and a replay for its new owner.
const DRAIN_MOVES_MAX: usize = 8;
const BALANCE_MOVES_MAX: usize = 8;
/// How long a problem that a heartbeat showed stays in the status.
const NOTICE_TTL: Duration = Duration::from_secs(10);

impl View<'_> {
    pub(super) fn moves_from(
        &self,
        node: &str,
        mut planner: OwnerPlanner,
        limit: usize,
    ) -> Vec<Move> {
        let segments = self.state.blocks.owned_by(node).take(limit);
        let moves = segments.map_while(|segment| {
            let (from, to) = (Some(segment.owner()), Some(planner.choose(segment.id().volume)?));
            Some(Move { volume: segment.volume, index: segment.index, from, to })
        });
        moves.collect()
    }

    fn drain_moves(&self) -> Vec<Move> {
        let serves = |node: &stored::Node| self.state.takes_segments(node);
        let mut leaving = self.state.nodes.values().filter(|node| {
            !serves(node)
                && self.state.blocks.owners().contains_key(&node.name)
                && self.soft.liveness.is_up(&node.name, Role::Blockserver)
        });
        let heard =
            |node: &stored::Node| self.soft.liveness.heard(&node.name, Role::Blockserver).is_some();
        let moves = leaving.find_map(|leaving| {
            // A node that is about to stop may have only blacklisted nodes to move its segments to.
            let needs_fallback = (leaving.mode() != Mode::InService
                || leaving.is_departing(Role::Blockserver))
                && !self.state.nodes.values().any(|node| serves(node) && heard(node));
            let planner = self.owner_planner(|node| {
                heard(node) && (serves(node) || needs_fallback && node.can_be_fallback())
            });
            Some(self.moves_from(&leaving.name, planner, DRAIN_MOVES_MAX)).filter(|m| !m.is_empty())
        });
        moves.unwrap_or_default()
    }

    fn balance_moves(&self) -> Vec<Move> {
        let mut planner = self.owner_planner(|node| {
            self.state.takes_segments(node)
                && self.soft.liveness.is_steady(
                    &node.name,
                    Role::Blockserver,
                    self.settings,
                    self.now,
                )
        });
        let mut moves: Vec<Move> = Vec::new();
        // A new epoch would abort a snapshot that is being cut.
        let pending = self.state.blocks.pending_snapshots();
        while moves.len() < BALANCE_MOVES_MAX {
            let movable = |id: SegmentId| {
                pending.values().all(|&volume| volume != id.volume)
                    && !self.soft.partition_moves.pins(id.volume)
                    && moves.iter().all(|other| other.volume != id.volume.0)
            };
            let Some(next) = planner.next_balance_move(movable) else { break };
            moves.push(next);
        }
        moves
    }

    /// A volume keeps its preferred node while it is detached, since clients come and go.
    pub(super) fn note_preferred_node(&mut self, id: VolumeId) {
        let Self { state, soft, settings, .. } = self;
        let Some(holder) = state.blocks.volume(id).ok().map(|volume| &volume.holder) else {
            return;
        };
        let serves = state.process(holder, Role::Blockserver).is_some();
        let preferred = Some(holder).filter(|_| serves && settings.near_segments > 0);
        if !holder.is_empty() && soft.preferred_nodes.get(&id) != preferred {
            let preferred_nodes = Rc::make_mut(&mut soft.preferred_nodes);
            match preferred {
                Some(preferred) => preferred_nodes.insert(id, preferred.clone()),
                None => preferred_nodes.remove(&id),
            };
        }
    }

    fn forget_removed(&mut self) {
        let Self { state, soft, now, .. } = self;
        soft.revision_offsets.retain(|&id, _| state.blocks.segment(id).is_some());
        soft.chunk_sessions.retain(|name, _| state.nodes.contains_key(name));
        soft.block_sessions.retain(|name, _| state.nodes.contains_key(name));
        soft.scrubs.retain(|name| state.nodes.contains_key(name));
        Rc::make_mut(&mut soft.preferred_nodes).retain(|&id, _| state.blocks.volume(id).is_ok());
        soft.io_stats.totals.forget_removed(state);
        soft.partition_moves.expire(*now);
        soft.releases.forget_before(now.saturating_sub(2 * POLL_TIMEOUT));
        soft.name_claims.retain(|_, first_seen| *now < *first_seen + NOTICE_TTL);
        soft.notices.retain(|_, seen| *now < *seen + NOTICE_TTL);
    }
}

impl<C: Consensus> Leader<C> {
    /// Runs the background loops. Drop the future when the term ends. It returns only around a
    /// metadata recovery, and a new [`Leader`] must then replace this one.
    pub async fn run(&self) {
        while self.start().await.is_err() {
            self.consensus.sleep(self.settings.tick).await;
        }
        let mut checked = self.check_archive().await;
        if checked.is_ok() && self.phase.get() != Phase::Ended {
            self.enter(Phase::Serving);
            self.while_serving(self.run_loops()).await;
            checked = self.check_archive().await;
        }
        if let Err(failure) = checked {
            tracing::warn!(cause = failure.message, "the check against the disks begins again");
        }
        self.enter(Phase::Ended);
    }

    async fn run_loops(&self) {
        self.soft.borrow_mut().liveness.restart_clocks(self.consensus.now());
        self.view(|view| {
            view.state.blocks.volumes().for_each(|v| view.note_preferred_node(VolumeId(v.id)))
        });
        // Separate loops, so that a slow commit neither looks like a stall nor delays a fail-over.
        join5(
            self.liveness_loop(),
            self.backlog_loop(),
            self.segment_loop(),
            self.chunk_loop(),
            join5(
                self.volume_loop(),
                self.key_loop(),
                self.event_loop(),
                self.archive_loop(),
                self.snapshot_loop(),
            ),
        )
        .await;
    }

    async fn liveness_loop(&self) {
        loop {
            let members = self.consensus.members();
            let lacks_quorum =
                members.iter().filter(|member| member.up).count() <= members.len() / 2;
            if !lacks_quorum {
                self.consensus.set_fresh(true);
            }
            self.view(|view| {
                view.soft.lacks_quorum = lacks_quorum && !members.is_empty();
                if view.soft.lacks_quorum {
                    view.soft.liveness.restart_clocks(view.now);
                }
                view.soft.liveness.check_timeouts(view.settings, view.now);
            });
            self.next_tick().await;
        }
    }

    async fn segment_loop(&self) {
        let mut balanced_at = self.consensus.now();
        loop {
            self.next_tick().await;
            let round = async {
                self.move_segments(&mut balanced_at).await?;
                self.commit_node_changes().await?;
                self.update_blacklist().await
            };
            if let Err(failure) = round.await {
                tracing::debug!(cause = failure.message, "could not update the segments");
            }
        }
    }

    async fn move_segments(&self, balanced_at: &mut Duration) -> ApiResult<()> {
        let dead: Vec<String> = self.view(|view| {
            let owners = view.state.blocks.owners().keys();
            let dead = owners.filter(|node| !view.soft.liveness.is_up(node, Role::Blockserver));
            dead.filter(|node| !view.moves_from(node, view.failover_planner(), 1).is_empty())
                .cloned()
                .collect()
        });
        if !dead.is_empty() {
            // Without a quorum the move would wait in the Raft log, and apply once all is well.
            let began = self.consensus.now();
            self.confirm().await?;
            if self.consensus.now() > began + self.settings.blockserver_dead_after / 2 {
                self.consensus.sleep(self.settings.blockserver_dead_after).await;
            }
        }
        for node in dead {
            self.fail_over(&node).await?;
        }
        let moves = self.view(|view| {
            let moves = view.drain_moves();
            if !moves.is_empty() || view.now < *balanced_at + view.settings.balance_interval {
                return moves;
            }
            *balanced_at = view.now;
            view.forget_removed();
            view.balance_moves()
        });
        if !moves.is_empty() {
            self.commit(Action::Assign(stored::Assign { moves, failover: false })).await?;
        }
        Ok(())
    }

    /// Ends expired maintenance, and commits which processes are down.
    async fn commit_node_changes(&self) -> ApiResult<()> {
        let unix_s = self.unix_s();
        let actions = self.view(|view| {
            let mut actions = Vec::new();
            if view.state.nodes.values().any(|node| node.maintenance_is_over(unix_s)) {
                actions.push(Action::EndMaintenance(stored::EndMaintenance { unix_s }));
            }
            let changes = view.soft.liveness.down_changes(view.state);
            if !changes.is_empty() {
                actions.push(Action::SetDown(stored::SetDown { changes }));
            }
            actions
        });
        for action in actions {
            self.commit(action).await?;
        }
        Ok(())
    }

    async fn chunk_loop(&self) {
        let mut balanced_at = self.consensus.now();
        loop {
            self.next_tick().await;
            let changes = self.view(|View { state, soft, settings, now }| {
                soft.monitor.choose_targets(state, &soft.usage, *now);
                if *now >= balanced_at + settings.balance_interval {
                    balanced_at = *now;
                    let steady = |node: &str| {
                        soft.liveness.is_steady(node, Role::Chunkserver, settings, *now)
                    };
                    soft.monitor.balance(state, steady, *now);
                }
                soft.monitor.take_relocations(state)
            });
            if !changes.is_empty() {
                // A failed proposal may still be committed, so the replicas that it would list must
                // not be dropped until a later proposal has succeeded.
                let mut action = Action::Relocate(stored::Relocate { changes });
                while self.commit(action).await.is_err() {
                    action = Action::Barrier(stored::Barrier {});
                    self.consensus.sleep(self.settings.tick).await;
                }
                self.soft.borrow_mut().monitor.end_relocations();
            }
            if let Err(failure) = self.commit_revisions().await {
                tracing::debug!(cause = failure.message, "could not record the disks' revisions");
            }
            if let Err(failure) = self.finish_scrub().await {
                tracing::debug!(cause = failure.message, "could not record the scrub");
            }
        }
    }
}
