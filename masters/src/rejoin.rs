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
    master::Node,
    membership,
    peers::{Absence, lock},
    proto::{Ballot, Expectation},
    service::unavailable,
    store::Reset,
};

const INTERVAL: Duration = Duration::from_millis(250);
const PROBE_LIMIT: Duration = Duration::from_secs(1);

impl Node {
    /// Refuses a leader's message if this master lacks what it has acknowledged to that leader.
    pub async fn check_acknowledged(
        &self,
        vote: Vote,
        told: Option<Expectation>,
    ) -> Result<(), Status> {
        let Some(entry) = told.and_then(|it| it.acknowledged).map(LogId::from) else {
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
        if *lock(&self.forgotten) < Some(entry) {
            *lock(&self.forgotten) = Some(entry);
            tracing::warn!(
                "this master lacks entries that it has acknowledged, so its directory is an \
                 earlier copy; it waits until the leader has heard from enough other masters"
            );
        }
        if self.store.forgotten().map_err(unavailable)? < Some(entry) {
            // The write completes even if the leader cancels its call.
            self.store.set_forgotten(Some(entry)).await.map_err(unavailable)?;
        }
        Err(Status::data_loss(format!("the directory of {} has been reverted", self.name)))
    }

    /// Once this master has its lost entries again, it votes like any other.
    async fn check_refilled(&self) {
        let forgotten = *lock(&self.forgotten);
        if forgotten.is_some() && self.last_entry().is_ok_and(|last| last >= forgotten) {
            *lock(&self.forgotten) = None;
            self.store.set_forgotten(None).await.ok();
        }
    }

    /// Sets the store aside if a leader of this master's own group asks for that.
    pub fn discard_if_told(
        &self,
        vote: Option<Ballot>,
        told: Option<Expectation>,
    ) -> Result<(), Status> {
        if told.is_none_or(|it| it.discard != self.id) || self.is_resetting.load(Relaxed) {
            return Ok(());
        }
        let vote = codec::vote(vote)?;
        let is_former_member = {
            let raft = self.metrics.borrow();
            // A master that was restored from a backup has a group of its own, and keeps its store.
            vote >= raft.vote
                && raft.membership_config.nodes().any(|(&id, _)| id == vote.leader_id.node_id)
        };
        if is_former_member || lock(&self.forgotten).is_some() {
            tracing::warn!("this master's directory is an earlier copy, so it rejoins blank");
            self.restart_with(Reset::Blank).map_err(unavailable)?;
        }
        Ok(())
    }
}

/// What a leader does about members whose directories were reverted.
#[derive(Debug, PartialEq, Eq)]
enum Remedy {
    /// The intact members are a quorum, and can replace the reverted members.
    Replace,
    /// The intact members are no quorum. But every member follows this leader, so no lost vote can
    /// have elected another, and this leader's log has every committed entry. Send the entries
    /// again.
    Refill,
    Wait,
}

/// `following` are the intact members that have accepted this leader since the last reverted member
/// was detected.
fn choose(
    group: &Membership,
    following: &BTreeSet<StoreId>,
    set_back: &BTreeSet<StoreId>,
) -> Remedy {
    let is_quorum = |voters: &BTreeSet<_>| 2 * (voters & following).len() > voters.len();
    if group.get_joint_config().iter().all(is_quorum) {
        Remedy::Replace
    } else if group.voter_ids().all(|id| following.contains(&id) || set_back.contains(&id)) {
        Remedy::Refill
    } else {
        Remedy::Wait
    }
}

pub async fn take_members_back(node: &Node) -> Infallible {
    let mut logged = String::new();
    loop {
        tokio::time::sleep(INTERVAL).await;
        node.check_refilled().await;
        let (state, group) = {
            let raft = node.metrics.borrow();
            (raft.state, raft.membership_config.clone())
        };
        if state != ServerState::Leader {
            continue;
        }
        let group = group.membership();
        treat_set_back(node, group);
        for (&id, peer) in group.nodes() {
            if matches!(node.peers.absence(id), Some((Absence::OtherStore, _)))
                && node.desk().is_some()
                && let Err(why) = replace(node, group, id, peer).await
                && why != logged
            {
                tracing::warn!("cannot add master {} again: {why}", peer.name);
                logged = why;
            }
        }
    }
}

fn treat_set_back(node: &Node, group: &Membership) {
    let members = || group.nodes().map(|(&id, _)| id);
    let found_out = |id| match node.peers.absence(id) {
        Some((Absence::SetBack, since)) => Some(since),
        _ => None::<Instant>,
    };
    let Some(since) = members().filter_map(found_out).max() else { return };
    let set_back: BTreeSet<_> = members().filter(|&id| found_out(id).is_some()).collect();
    let follows = |&id: &StoreId| id == node.id || node.peers.has_followed_since(id, since);
    let remedy = choose(group, &members().filter(follows).collect(), &set_back);
    for id in set_back {
        match remedy {
            Remedy::Replace => node.peers.order_discard(id, id),
            Remedy::Refill => node.peers.forget_acknowledged(id),
            Remedy::Wait => {}
        }
    }
}

/// Replaces the member `id` with the master of the same name that now runs at its address.
async fn replace(node: &Node, group: &Membership, id: StoreId, peer: &Peer) -> Result<(), String> {
    let address = node.peers.address(id, peer);
    let found = node.peers.channels.probe(&address, PROBE_LIMIT).await?;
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
    node.peers.order_discard(id, found.id);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_that_was_set_back_never_makes_up_a_quorum_while_another_is_unheard() {
        for (voters, following, set_back, expected) in [
            (3, &[1, 2][..], &[3][..], Remedy::Replace),
            (3, &[1], &[3], Remedy::Wait),
            (3, &[1], &[2, 3], Remedy::Refill),
            (2, &[1], &[2], Remedy::Refill),
            (5, &[1, 2, 3], &[5], Remedy::Replace),
            (5, &[1, 2], &[4, 5], Remedy::Wait),
        ] {
            let group = Membership::new(vec![(1..=voters).collect()], ());
            let [following, set_back] =
                [following, set_back].map(|it| it.iter().copied().collect());
            assert_eq!(choose(&group, &following, &set_back), expected, "{following:?}");
        }
    }
}
