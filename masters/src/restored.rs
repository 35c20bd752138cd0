//! Forming a group around the one master whose directory was restored from a backup.

use std::time::{Duration, Instant};

use cairn_masters_client::proto::ProbeReply;
use cairn_metadata::State;
use cairn_protocol::pb;

use crate::{membership, node::MasterNode, store::offline};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// Delays the warning, so that masters which are started together cause none.
const WARNING_DELAY: Duration = Duration::from_secs(3);

/// Delays a restored master's first election until every other listed master is blank. Otherwise
/// the old masters, or a second restored master, could form another group for the same cluster.
pub async fn await_blank_peers(node: &MasterNode) {
    let (began, mut reported) = (Instant::now(), String::new());
    while offline::is_newly_restored(&node.store) {
        let mut obstacle = None;
        for address in &node.config.masters {
            let answer = node.peers.probe(address).await;
            obstacle = obstacle.or(match answer {
                Ok(other) if other.id == node.id || other.blank => None,
                Ok(ProbeReply { name, .. }) => Some(format!(
                    "{name} at {address} has a directory of its own; restore on one master only, \
                     and start the others with empty directories"
                )),
                Err(why) => {
                    Some(format!("it needs all listed masters; {address} is unreachable ({why})"))
                }
            });
        }
        let Some(obstacle) = obstacle else { return };
        if obstacle != reported && began.elapsed() > WARNING_DELAY {
            tracing::warn!("this restored master waits: {obstacle}");
            reported = obstacle;
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// On the leader, after a restore: adds the listed masters that are blank to the group.
pub async fn add_blank_peers(node: &MasterNode) {
    let mut left = node.config.masters.clone();
    let is_due = node.store.is_adding_peers() || node.state.inspect(State::is_restored).await;
    while is_due || node.state.inspect(State::is_restoring).await {
        for address in std::mem::take(&mut left) {
            if !add_if_needed(node, &address).await {
                left.push(address);
            }
        }
        if left.is_empty() {
            // A store that fails stops Raft.
            node.store.finish_adding_peers().await.ok();
            return;
        }
        tokio::time::sleep(RETRY_INTERVAL * 5).await;
    }
}

/// Adds the master at `address` if it should join. Returns `false` if that must be retried.
async fn add_if_needed(node: &MasterNode, address: &str) -> bool {
    let Ok(other) = node.peers.probe(address).await else { return false };
    let group = node.group();
    let wanted = match group.membership().get_node(&other.id) {
        // The restored master did not know its own address.
        Some(peer) => peer.address != address || group.voter_ids().all(|id| id != other.id),
        None => other.blank,
    };
    if !wanted {
        return true;
    }
    let request = pb::AddMaster { name: other.name, address: address.into() };
    let added = membership::add(node, request, None).await;
    added.inspect_err(|why| tracing::warn!("cannot add {address}: {}", why.message)).is_ok()
}
