//! How a group forms around the one master into whose directory a backup was restored.

use std::time::{Duration, Instant};

use cairn_metadata::State;
use cairn_protocol::pb;

use crate::{master::Node, membership, proto::Standing};

const PROBE_LIMIT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(100);
/// Masters that are started together are not complained of.
const PATIENCE: Duration = Duration::from_secs(3);

/// Holds back the first election of a restored master until every other listed one is blank. Two
/// groups must never have the same cluster: not the old masters, nor a second restored one.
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
                    Some(format!("it needs every listed master, and {address} is away ({why})"))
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

/// For a leader during a restoration: makes members of the listed masters that are blank.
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

/// Whether nothing more is to be done about the master at `address`.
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
