//! Rejoining members whose directory has been lost, or reverted to an earlier copy.
//!
//! Such a master may have lost a vote or entries that it acknowledged, so it must not count as the
//! member that it was. The leader tells each follower what that follower has acknowledged, which is
//! how a reverted master finds out. A reverted master sets its store aside, and from then on is
//! like one that lost its directory. The leader then replaces the member with the empty store,
//! which needs a quorum of the other members.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use cairn_protocol::pb;
use openraft::ServerState;
use tonic::Status;

use crate::{
    codec::{self, LogId, Membership, Peer, StoreId, Vote},
    master::MasterNode,
    membership,
    peers::{PeerFault, lock},
    proto::{Ballot, ExpectedState},
    service::unavailable,
    store::Reset,
};

const INTERVAL: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

impl MasterNode {
    /// Refuses a leader's message if this master lacks what it has acknowledged to that leader.
    pub async fn check_acknowledged(
        &self,
        vote: Vote,
        expected: Option<ExpectedState>,
    ) -> Result<(), Status> {
        let Some(entry) = expected.and_then(|it| it.acknowledged).map(LogId::from) else {
            return Ok(());
        };
        let (own_vote, last_index) = {
            let raft = self.metrics.borrow();
            (raft.vote, raft.last_log_index)
        };
        // A later leader may have overwritten the entry. Raft's metrics may lag; the store does
        // not.
        if vote < own_vote
            || vote == own_vote && last_index >= Some(entry.index)
            || self.last_entry().map_err(unavailable)? >= Some(entry)
        {
            return Ok(());
        }
        if *lock(&self.lost_entry) < Some(entry) {
            *lock(&self.lost_entry) = Some(entry);
            tracing::warn!(
                "this master lacks entries that it has acknowledged, so its directory is an \
                 earlier copy; it waits until the leader has heard from enough other masters"
            );
        }
        if self.store.lost_entry().map_err(unavailable)? < Some(entry) {
            // The write completes even if the leader cancels its call.
            self.store.set_lost_entry(Some(entry)).await.map_err(unavailable)?;
        }
        Err(Status::data_loss(format!("the directory of {} has been reverted", self.name)))
    }

    /// Once this master has its lost entries again, it votes like any other.
    async fn check_caught_up(&self) {
        let lost_entry = *lock(&self.lost_entry);
        if lost_entry.is_some() && self.last_entry().is_ok_and(|last| last >= lost_entry) {
            *lock(&self.lost_entry) = None;
            self.store.set_lost_entry(None).await.ok();
        }
    }

    /// Sets the store aside if a leader of this master's own group asks for that.
    pub fn discard_if_requested(
        &self,
        vote: Option<Ballot>,
        expected: Option<ExpectedState>,
    ) -> Result<(), Status> {
        if expected.is_none_or(|it| it.discard != self.id) || self.is_resetting.load(Relaxed) {
            return Ok(());
        }
        let vote = codec::vote(vote)?;
        let is_former_member = {
            let raft = self.metrics.borrow();
            // A master that was restored from a backup has a group of its own, and keeps its store.
            vote >= raft.vote
                && raft.membership_config.nodes().any(|(&id, _)| id == vote.leader_id.node_id)
        };
        if is_former_member || lock(&self.lost_entry).is_some() {
            tracing::warn!("this master's directory is an earlier copy, so it rejoins blank");
            self.restart_with(Reset::Blank).map_err(unavailable)?;
        }
        Ok(())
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
    let is_quorum = |voters: &BTreeSet<_>| 2 * (voters & following).len() > voters.len();
    if group.get_joint_config().iter().all(is_quorum) {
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
        node.check_caught_up().await;
        let (state, group) = {
            let raft = node.metrics.borrow();
            (raft.state, raft.membership_config.clone())
        };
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
        _ => None::<Instant>,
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
    let found = node.peers.channels.probe(&address, PROBE_TIMEOUT).await?;
    if found.name != peer.name {
        return Err(format!("the master at {address} is named {:?}", found.name));
    }
    if found.id == id {
        return Ok(());
    }
    // The new store is in the group already if an earlier attempt was interrupted.
    if found.blank || group.get_node(&found.id).is_some() {
        let request = pb::AddMaster { name: found.name, address };
        return membership::replace(node, id, request).await.map_err(|failure| failure.message);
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
