//! Rejoining members whose directory has been lost, or reverted to an earlier copy.
//!
//! Such a master may have lost a vote or entries that it acknowledged, so it must not count as the
//! member that it was. The leader tells each follower what that follower has acknowledged, which is
//! how a reverted master finds out. A reverted master sets its store aside, and from then on is
//! like one that lost its directory. The leader then replaces the member with the empty store,
//! which needs a quorum of the other members. The follower's checks are in `raft_service.rs`.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use cairn_protocol::pb;
use openraft::ServerState;

use crate::{
    codec::{Membership, Peer, RaftMetrics, StoreId, is_quorum},
    membership,
    node::MasterNode,
    peers::PeerFault,
};

const INTERVAL: Duration = Duration::from_millis(250);

/// Once this master has its lost entries again, it votes like any other.
async fn check_caught_up(node: &MasterNode) {
    let lost_entry = *node.lost_entry.lock();
    if lost_entry.is_some() && node.last_entry().is_ok_and(|last| last >= lost_entry) {
        *node.lost_entry.lock() = None;
        node.store.set_lost_entry(None).await.ok();
    }
}

/// What a leader does about members whose directories were reverted.
#[derive(Debug, PartialEq, Eq)]
enum RejoinAction {
    /// The intact members are a quorum, and can replace the reverted members.
    Replace,
    /// The intact members are no quorum. But every member follows this leader, so no lost vote can
    /// have elected another, and this leader's log has every committed entry. Send the entries
    /// again.
    Resend,
    Wait,
}

/// `following` are the intact members that have accepted this leader since the last reverted member
/// was detected.
fn choose(
    group: &Membership,
    following: &BTreeSet<StoreId>,
    reverted: &BTreeSet<StoreId>,
) -> RejoinAction {
    if is_quorum(group, |id| following.contains(&id)) {
        RejoinAction::Replace
    } else if group.voter_ids().all(|id| following.contains(&id) || reverted.contains(&id)) {
        RejoinAction::Resend
    } else {
        RejoinAction::Wait
    }
}

pub async fn rejoin_members(node: &MasterNode) -> Infallible {
    let mut logged = String::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        check_caught_up(node).await;
        let RaftMetrics { state, membership_config: group, .. } = node.metrics.borrow().clone();
        if state != ServerState::Leader {
            continue;
        }
        let group = group.membership();
        handle_reverted(node, group);
        for (&id, peer) in group.nodes() {
            if matches!(node.peers.fault(id), Some((PeerFault::OtherStore, _)))
                && node.call_queue().is_some()
                && let Err(why) = replace(node, group, id, peer).await
                && why != logged
            {
                tracing::warn!("cannot add master {} again: {why}", peer.name);
                logged = why;
            }
        }
    }
}

fn handle_reverted(node: &MasterNode, group: &Membership) {
    let members = || group.nodes().map(|(&id, _)| id);
    let detected_at = |id| match node.peers.fault(id) {
        Some((PeerFault::Reverted, since)) => Some(since),
        _ => None,
    };
    let Some(since) = members().filter_map(detected_at).max() else { return };
    let reverted: BTreeSet<_> = members().filter(|&id| detected_at(id).is_some()).collect();
    let follows = |&id: &StoreId| id == node.id || node.peers.has_followed_since(id, since);
    let action = choose(group, &members().filter(follows).collect(), &reverted);
    for id in reverted {
        match action {
            RejoinAction::Replace => node.peers.request_discard(id, id),
            RejoinAction::Resend => node.peers.forget_acknowledged(id),
            RejoinAction::Wait => {}
        }
    }
}

/// Replaces the member `id` with the master of the same name that now runs at its address.
async fn replace(
    node: &MasterNode,
    group: &Membership,
    id: StoreId,
    peer: &Peer,
) -> Result<(), String> {
    let address = node.peers.address(id, peer);
    let found = node.peers.probe(&address).await?;
    if found.name != peer.name {
        return Err(format!("the master at {address} is named {:?}", found.name));
    }
    if found.id == id {
        return Ok(());
    }
    // The new store is in the group already if an earlier attempt was interrupted.
    if found.blank || group.get_node(&found.id).is_some() {
        let request = pb::AddMaster { name: found.name, address };
        return membership::add(node, request, Some(id)).await.map_err(|failure| failure.message);
    }
    // The directory is a copy from before the member was last replaced.
    node.peers.request_discard(id, found.id);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reverted_member_never_makes_up_a_quorum_while_another_is_silent() {
        for (voters, following, reverted, expected) in [
            (3, &[1, 2][..], &[3][..], RejoinAction::Replace),
            (3, &[1], &[3], RejoinAction::Wait),
            (3, &[1], &[2, 3], RejoinAction::Resend),
            (2, &[1], &[2], RejoinAction::Resend),
            (5, &[1, 2, 3], &[5], RejoinAction::Replace),
            (5, &[1, 2], &[4, 5], RejoinAction::Wait),
        ] {
            let group = Membership::new(vec![(1..=voters).collect()], ());
            let [following, reverted] =
                [following, reverted].map(|it| it.iter().copied().collect());
            assert_eq!(choose(&group, &following, &reverted), expected, "{following:?}");
        }
    }
}
