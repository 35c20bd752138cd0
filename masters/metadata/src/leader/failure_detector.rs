//! Declares processes down: after a timeout, or sooner on a complaint that the leader confirms.
//!
//! A client's complaint about a BlockServer counts only if the server's port refuses connections,
//! or the server is silent. An owner's report on a disk counts only if the disk's node is silent.

use std::{cell::Cell, net::SocketAddr, rc::Rc, time::Duration};

use cairn_protocol::{DiskId, SegmentId, control::HEARTBEAT_INTERVAL, pb};

use crate::{
    ClusterTracker, Committer, Consensus, View,
    committer::POLL_INTERVAL,
    failure::ApiResult,
    stored::{self, Role, command::Action},
};

/// A connection that takes longer is not being refused.
const PORT_CHECK_TIMEOUT: Duration = Duration::from_millis(100);
/// A server that is silent to a client too is down after this fraction of `blockserver_dead_after`.
const HUNG_DIVISOR: u32 = 3;
/// A ChunkServer that has been silent for longer has missed a heartbeat.
const OVERDUE: Duration = HEARTBEAT_INTERVAL.saturating_add(Duration::from_millis(50));

/// What a client has seen of a segment's owner.
#[derive(Clone, Copy)]
pub enum Complaint {
    /// A connection broke, or could not be made.
    Unreachable,
    /// A probe has gone unanswered for this long.
    Silent(Duration),
}

impl Complaint {
    pub fn against(node: &str, request: &pb::Locate) -> Option<Self> {
        let silence = Duration::from_millis(request.silent_ms.into());
        (node == request.unreachable)
            .then_some(Self::Unreachable)
            .or_else(|| (node == request.silent).then_some(Self::Silent(silence)))
    }
}

/// Also declares a ChunkServer in the same process down, so that no recovery waits for it.
fn declare_process_down(view: &mut View, node: &str, silence_min: Duration) {
    let address = |role| view.state.nodes.process(node, role).map(|process| &process.address);
    view.liveness.declare_down(node, Role::Blockserver);
    if address(Role::Chunkserver) == address(Role::Blockserver)
        && view.liveness.silence(node, Role::Chunkserver) >= silence_min
    {
        view.liveness.declare_down(node, Role::Chunkserver);
    }
}

fn is_unheard_since(view: &View, node: &str, since: Duration) -> bool {
    view.liveness.is_up(node, Role::Blockserver)
        && view.liveness.heard(node, Role::Blockserver).is_none_or(|heard| heard <= since)
}

/// The nodes of these disks that count as up, each with how long it has been silent.
fn silences(view: &View, disks: &[u64]) -> Vec<(String, Duration)> {
    let (liveness, role) = (&view.liveness, Role::Chunkserver);
    let disks = disks.iter().filter_map(|&id| view.state.disk(DiskId(id)));
    let up = disks.map(|disk| &disk.node).filter(|node| liveness.is_up(node, role));
    up.map(|node| (node.clone(), liveness.silence(node, role))).collect()
}

/// Applies the timeouts of [`crate::liveness::Liveness`], and commits which processes are down.
pub struct FailureDetector<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    /// Too few masters answer, so another master may be the leader.
    lacks_quorum: Cell<bool>,
}

impl<C: Consensus> FailureDetector<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>) -> Self {
        Self { committer: cluster.committer.clone(), cluster, lacks_quorum: Cell::new(false) }
    }

    /// Runs every tick.
    pub fn check_timeouts(&self) {
        let members = self.committer.members();
        let has_quorum = members.iter().filter(|member| member.up).count() > members.len() / 2;
        self.lacks_quorum.set(!has_quorum && !members.is_empty());
        if has_quorum {
            self.committer.consensus().set_fresh(true);
        } else if self.lacks_quorum.get() {
            self.committer.restart_clocks();
        }
        self.cluster.update(|view| view.liveness.check_timeouts());
    }

    /// Keeps a leader that may have been deposed from holding on to the nodes.
    pub async fn confirm_if_no_quorum(&self) -> ApiResult<()> {
        if self.lacks_quorum.get() { self.committer.confirm().await } else { Ok(()) }
    }

    /// Ends expired maintenance, and commits which processes are down.
    pub async fn commit_node_changes(&self) -> ApiResult<()> {
        let unix_s = self.committer.unix_s();
        let (is_over, changes) = self.cluster.view(|View { state, liveness, .. }| {
            let is_over = state.nodes.values().any(|node| node.maintenance_is_over(unix_s));
            (is_over, liveness.down_changes(state))
        });
        if is_over {
            let command = stored::EndMaintenance { unix_s };
            self.committer.commit(Action::EndMaintenance(command)).await?;
        }
        if !changes.is_empty() {
            self.committer.commit(Action::SetDown(stored::SetDown { changes })).await?;
        }
        Ok(())
    }

    /// Waits until the BlockServer is heard, or is declared down.
    pub async fn check_complaint(&self, node: &str, complaint: Complaint) {
        let (began, settings) = (self.committer.now(), &self.committer.settings);
        // A process that is only short of CPU time is as silent as a hung one, so both the client
        // and the leader must have missed it for the whole time.
        let (limit, not_before) = match complaint {
            Complaint::Unreachable => (settings.blockserver_unreachable_after, began),
            Complaint::Silent(silence) => {
                let limit = (settings.blockserver_dead_after / HUNG_DIVISOR)
                    .max(settings.blockserver_unreachable_after);
                (limit, began + limit.saturating_sub(silence))
            }
        };
        let undecided = |view: &mut View| {
            let silence = view.liveness.silence(node, Role::Blockserver);
            if silence >= limit && view.now >= not_before {
                declare_process_down(view, node, limit);
            }
            is_unheard_since(view, node, began)
                && view.now < began + settings.blockserver_dead_after
        };
        while self.cluster.update(undecided) {
            if matches!(complaint, Complaint::Unreachable) && self.check_port(node).await {
                return;
            }
            self.committer.sleep(POLL_INTERVAL).await;
        }
    }

    /// Declares the node's process down if nothing listens at its address, and returns whether it
    /// did. This may take several calls, since a killed process closes its sockets one by one.
    async fn check_port(&self, node: &str) -> bool {
        let began = self.committer.now();
        let target = self.cluster.update(|view| {
            let process = view.state.nodes.process(node, Role::Blockserver)?;
            let address: SocketAddr = process.address.parse().ok()?;
            let is_due = view.liveness.begin_port_check(node, process.instance);
            is_due.then_some((address, process.instance))
        });
        let Some((address, instance)) = target else { return false };
        let is_refused = Cell::new(false);
        let check =
            async { is_refused.set(self.committer.consensus().is_refused_at(address).await) };
        self.committer.wait(check, began + PORT_CHECK_TIMEOUT).await;
        self.cluster.update(|view| {
            let is_dead = is_refused.get() && is_unheard_since(view, node, began);
            if is_dead {
                view.liveness.note_refusal(node, instance);
                declare_process_down(view, node, Duration::ZERO);
            }
            is_dead
        })
    }

    /// If a new chunk may need one of the `avoided` disks, and its node has missed a heartbeat,
    /// waits until the node is heard or declared down. The owner's report shortens that timeout.
    pub async fn check_avoided(&self, segment: SegmentId, avoided: &[u64]) -> ApiResult<()> {
        let is_needed = |View { state, monitor, .. }: &View| {
            monitor.disks.domains_in_service < state.blocks.copies_of(segment) + avoided.len()
        };
        if avoided.is_empty() || !self.cluster.view(is_needed) {
            return Ok(());
        }
        let limit = self.committer.settings.blockserver_unreachable_after;
        let deadline = self.committer.now() + limit;
        let longest = || self.cluster.view(|it| silences(it, avoided).iter().map(|it| it.1).max());
        while longest().is_some_and(|silence| (OVERDUE..limit).contains(&silence))
            && self.committer.now() < deadline
        {
            self.committer.sleep(POLL_INTERVAL).await;
        }
        if longest().is_none_or(|silence| silence < limit) {
            return Ok(());
        }
        // A ChunkServer is also silent while its last heartbeat waits for a slow quorum.
        self.committer.confirm().await?;
        self.committer.sleep(POLL_INTERVAL).await;
        self.cluster.update(|view| {
            for (node, _) in silences(view, avoided).iter().filter(|it| it.1 >= limit) {
                view.liveness.declare_down(node, Role::Chunkserver);
            }
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::fixture::{Fixture, at_once};

    #[test]
    fn a_silent_process_is_declared_down_and_that_is_committed_once() {
        let fixture = Fixture::new(0, 2);
        let detector = FailureDetector::new(fixture.cluster.clone());
        fixture.run_ms(2000);
        fixture.hear("b2", Role::Blockserver);
        detector.check_timeouts();
        let commits = fixture.commits();
        (0..2).for_each(|_| at_once(detector.commit_node_changes()).unwrap());
        assert_eq!(fixture.commits(), commits + 1);
        let is_down = |node| {
            fixture.committer.read(|it| it.nodes.process(node, Role::Blockserver).unwrap().down)
        };
        assert_eq!(["b1", "b2"].map(is_down), [true, false]);
    }

    #[test]
    fn a_complaint_counts_once_the_leader_confirms_it() {
        for (complaint, is_refused, down_at_ms) in [
            (Complaint::Unreachable, true, 0),
            (Complaint::Unreachable, false, 550),
            (Complaint::Silent(Duration::from_secs(9)), true, 670),
        ] {
            let fixture = Fixture::new(0, 1);
            fixture.log.closed_ports.borrow_mut().extend(is_refused.then_some(101));
            fixture.run(
                FailureDetector::new(fixture.cluster.clone()).check_complaint("b1", complaint),
            );
            assert!(!fixture.is_up("b1", Role::Blockserver));
            assert_eq!(fixture.committer.now().as_millis(), down_at_ms);
        }
    }
}
