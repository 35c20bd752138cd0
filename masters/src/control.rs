//! What a process asks of the master that it runs: liveness, readiness, and leadership transfer.
//!
//! openraft 0.9 cannot transfer leadership. But a leader, unlike its followers, has no lease to
//! wait for, so it votes at once for a follower that campaigns. In a group of three that makes a
//! quorum. In a larger group the vote only deposes the leader, and an ordinary election follows.

use std::{
    sync::{Arc, Mutex, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use openraft::ServerState;
use tokio::time::{sleep, timeout};

use crate::{
    codec::StoreId,
    master::MasterNode,
    peers::lock,
    proto::{self, raft_client::RaftClient},
};

const LEADER_SILENCE_MAX: Duration = Duration::from_secs(3);
/// Bounds each step of a transfer: the last commit, the follower's catching up, and its answer.
const STEP_TIMEOUT: Duration = Duration::from_millis(500);
const ELECTION_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A handle on a master that stays valid across the master's restarts. Its methods do nothing while
/// the master is not running.
#[derive(Clone, Default)]
pub struct MasterControl {
    node: Arc<Mutex<Weak<MasterNode>>>,
    problem: Arc<Mutex<Option<String>>>,
}

impl MasterControl {
    pub(crate) fn attach(&self, node: &Arc<MasterNode>) {
        *lock(&self.node) = Arc::downgrade(node);
    }

    fn node(&self) -> Option<Arc<MasterNode>> {
        lock(&self.node).upgrade()
    }

    /// Makes `cairn status` show a problem of the process. The text follows the master's name.
    pub fn report_problem(&self, problem: String) {
        *lock(&self.problem) = Some(problem);
    }

    pub(crate) fn problem(&self) -> Option<String> {
        lock(&self.problem).clone()
    }

    /// Completes once each of the master's three threads has responded.
    pub async fn ping(&self) {
        let Some(node) = self.node() else { return };
        let pinging = node.runtime.clone().spawn(async move {
            node.state.run(|| std::future::ready(())).await;
            node.connections.run(|| std::future::ready(())).await;
        });
        drop(pinging.await);
    }

    /// Whether this master leads and answers calls.
    pub fn is_serving(&self) -> bool {
        self.node().is_some_and(|node| node.call_queue().is_some())
    }

    /// Whether this master serves, or has recently heard from another master that leads.
    pub fn has_leader(&self) -> bool {
        let follows = |node: Arc<MasterNode>| {
            follows_another(&node) && node.leader_silence() < LEADER_SILENCE_MAX
        };
        self.is_serving() || self.node().is_some_and(follows)
    }

    /// Stops this master from campaigning, and transfers leadership if another master can lead.
    pub async fn prepare_to_stop(&self) {
        let Some(node) = self.node() else { return };
        node.stopping.store(true, Relaxed);
        transfer_leadership(&node).await;
    }
}

/// Transfers leadership, if this master leads and another can.
pub(crate) async fn transfer_leadership(node: &MasterNode) {
    if node.metrics.borrow().state != ServerState::Leader {
        return;
    }
    let successors = successors(node);
    // A successor needs the whole log, so stop accepting calls and appending entries.
    let call_queue = lock(&node.call_queue).take();
    let _exclusive = timeout(STEP_TIMEOUT, node.proposing.lock()).await;
    for id in successors {
        if request_transfer(node, id).await.is_some() {
            if poll_until(ELECTION_TIMEOUT, || follows_another(node)).await {
                tracing::info!("transferred leadership to another master");
                return;
            }
            break;
        }
    }
    // The transfer failed, so accept calls again.
    if let Some(call_queue) = call_queue {
        lock(&node.call_queue).get_or_insert(call_queue);
    }
}

/// The other voters that are up and have enough free space to lead.
pub(crate) fn successors(node: &MasterNode) -> Vec<StoreId> {
    let has_room = |id| node.peers.report(id).is_none_or(|report| !report.health.is_full);
    let group = node.metrics.borrow().membership_config.clone();
    group.voter_ids().filter(|&id| id != node.id && node.is_up(id) && has_room(id)).collect()
}

fn follows_another(node: &MasterNode) -> bool {
    node.metrics.borrow().current_leader.is_some_and(|leader| leader != node.id)
}

pub(crate) async fn poll_until(max_wait: Duration, is_done: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !is_done() && began.elapsed() < max_wait {
        sleep(POLL_INTERVAL).await;
    }
    is_done()
}

async fn request_transfer(node: &MasterNode, id: StoreId) -> Option<()> {
    let is_caught_up = || {
        let raft = node.metrics.borrow();
        let matched = raft.replication.as_ref().and_then(|all| *all.get(&id)?);
        matched.map(|log| log.index) >= raft.last_log_index
    };
    poll_until(STEP_TIMEOUT, is_caught_up).await.then_some(())?;
    let (vote, group) = {
        let raft = node.metrics.borrow();
        (raft.vote, raft.membership_config.clone())
    };
    let address = node.peers.address(id, group.membership().get_node(&id)?);
    let mut client = RaftClient::new(node.peers.channels.get(&address).ok()?);
    let request = proto::SucceedRequest { target: id, vote: Some(vote.into()) };
    timeout(STEP_TIMEOUT, client.succeed(request)).await.ok()?.ok().map(drop)
}
