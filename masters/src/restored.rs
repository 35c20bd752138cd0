//! Forming a group around the one master whose directory was restored from a backup.

use std::time::{Duration, Instant};

use cairn_metadata::State;
use cairn_protocol::pb;

use crate::{master::Node, membership, proto::Standing};

const PROBE_LIMIT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(100);
/// Delays the warning, so that masters which are started together cause none.
const PATIENCE: Duration = Duration::from_secs(3);

/// Delays a restored master's first election until every other listed master is blank. Otherwise
/// the old masters, or a second restored master, could form another group for the same cluster.
pub async fn await_blank_peers(node: &Node) {
    let (began, mut reported) = (Instant::now(), String::new());
    while node.store.is_newly_restored() {
        let mut objection = None;
        for address in &node.listed {
            let answer = node.peers.channels.probe(address, PROBE_LIMIT).await;
            objection = objection.or(match answer {
                Ok(other) if other.id == node.id || other.blank => None,
                Ok(Standing { name, .. }) => Some(format!(
                    "{name} at {address} has a directory of its own; restore on one master only, \
                     and start the others with empty directories"
                )),
                Err(why) => {
                    Some(format!("it needs all listed masters; {address} is unreachable ({why})"))
                }
            });
        }
        let Some(objection) = objection else { return };
        if objection != reported && began.elapsed() > PATIENCE {
            tracing::warn!("this restored master waits: {objection}");
            reported = objection;
        }
        tokio::time::sleep(PAUSE).await;
    }
}

/// On the leader, after a restore: adds the listed masters that are blank to the group.
pub async fn gather(node: &Node) {
    let mut left = node.listed.clone();
    let is_due = node.store.is_gathering() || node.state.inspect(State::is_restored).await;
    while is_due || node.state.inspect(State::is_restoring).await {
        for address in std::mem::take(&mut left) {
            if !settle(node, &address).await {
                left.push(address);
            }
        }
        if left.is_empty() {
            // A store that fails stops Raft.
            node.store.finish_gathering().await.ok();
            return;
        }
        tokio::time::sleep(PAUSE * 5).await;
    }
}

/// Adds the master at `address` if it should join. Returns `false` if that must be retried.
async fn settle(node: &Node, address: &str) -> bool {
    let Ok(other) = node.peers.channels.probe(address, PROBE_LIMIT).await else { return false };
    let group = node.metrics.borrow().membership_config.clone();
    let wanted = match group.membership().get_node(&other.id) {
        // The restored master did not know its own address.
        Some(peer) => peer.address != address || group.voter_ids().all(|id| id != other.id),
        None => other.blank,
    };
    if !wanted {
        return true;
    }
    let added = membership::add(node, pb::AddMaster { name: other.name, address: address.into() });
    added.await.inspect_err(|why| tracing::warn!("cannot add {address}: {}", why.message)).is_ok()
}
