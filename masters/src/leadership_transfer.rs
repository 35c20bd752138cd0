//! Transferring leadership: before the process stops, and when the leader runs out of space.
//!
//! openraft 0.9 cannot transfer leadership. But a leader, unlike its followers, has no lease to
//! wait for, so it votes at once for a follower that campaigns. In a group of three that makes a
//! quorum. In a larger group the vote only deposes the leader, and an ordinary election follows.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use openraft::ServerState;
use tokio::time::{sleep, timeout};

use crate::{
    codec::{StoreId, matched_index},
    node::MasterNode,
    proto,
    store::SnapshotStore,
};

/// Bounds each step of a transfer: the last commit, the follower's catching up, and its answer.
const STEP_TIMEOUT: Duration = Duration::from_millis(500);
const ELECTION_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A leadership transfer delays calls, so a failed one is retried only after this long.
const TRANSFER_INTERVAL: Duration = Duration::from_secs(5);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(1);

/// Checks the directory's free space periodically. A leader that is full transfers leadership.
pub async fn watch_space(node: &MasterNode, snapshots: &SnapshotStore) -> Infallible {
    let (directory, mut transferred_at) = (&node.config.directory, None::<Instant>);
    loop {
        node.space.check(directory, snapshots.newest_bytes()).await;
        if node.space.is_full()
            && node.call_queue().is_some()
            && !successors(node).is_empty()
            && transferred_at.is_none_or(|at| at.elapsed() > TRANSFER_INTERVAL)
        {
            tracing::warn!("transferring leadership: no space in {directory:?}");
            transfer_leadership(node).await;
            transferred_at = Some(Instant::now());
        }
        node.space.until_check_is_due().await;
    }
}

/// For a leader that could not write its audit log: triggers a check of free space, and waits
/// briefly for a leadership transfer to begin, if another master can lead.
pub async fn after_failed_write(node: &MasterNode) {
    node.space.note_failed_write();
    if !successors(node).is_empty() {
        poll_until(TRANSFER_TIMEOUT, || node.call_queue().is_none()).await;
    }
}

/// Transfers leadership, if this master leads and another can.
pub async fn transfer_leadership(node: &MasterNode) {
    if node.metrics.borrow().state != ServerState::Leader {
        return;
    }
    let successors = successors(node);
    // A successor needs the whole log, so stop accepting calls and appending entries.
    let call_queue = node.call_queue.lock().take();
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
        node.call_queue.lock().get_or_insert(call_queue);
    }
}

/// The other voters that are up and have enough free space to lead.
fn successors(node: &MasterNode) -> Vec<StoreId> {
    let has_room = |id| node.peers.report(id).is_none_or(|report| !report.health.is_full);
    node.group().voter_ids().filter(|&id| id != node.id && node.is_up(id) && has_room(id)).collect()
}

pub fn follows_another(node: &MasterNode) -> bool {
    node.metrics.borrow().current_leader.is_some_and(|leader| leader != node.id)
}

async fn poll_until(max_wait: Duration, is_done: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !is_done() && began.elapsed() < max_wait {
        sleep(POLL_INTERVAL).await;
    }
    is_done()
}

async fn request_transfer(node: &MasterNode, id: StoreId) -> Option<()> {
    let is_caught_up = || {
        let raft = node.metrics.borrow();
        matched_index(&raft, id) >= raft.last_log_index
    };
    poll_until(STEP_TIMEOUT, is_caught_up).await.then_some(())?;
    let raft = node.metrics.borrow().clone();
    let peer = raft.membership_config.membership().get_node(&id)?;
    let mut client = node.peers.client(id, peer).ok()?;
    let request = proto::SucceedRequest { target: id, vote: Some(raft.vote.into()) };
    timeout(STEP_TIMEOUT, client.succeed(request)).await.ok()?.ok().map(drop)
}
