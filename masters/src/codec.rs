//! openraft's types, and their translation to and from `raft.proto`.
//!
//! The stored and transmitted forms are Cairn's own, so that they outlive any release of openraft.

use std::{collections::BTreeMap, io::Cursor};

use cairn_masters_client::proto as discovery;
use cairn_metadata::Outcome;
use openraft::{CommittedLeaderId, EntryPayload};
use serde::{Deserialize, Serialize};

use crate::proto::{self, entry::Payload};

/// Identifies a master's store, and is its Raft node ID. It is drawn at random when the store is
/// created. It is a bare integer because openraft's storage test suite needs one.
pub type StoreId = u64;

openraft::declare_raft_types!(
    pub Types: D = proto::Batch, R = Applied, NodeId = StoreId, Node = Peer
);

// openraft's types, with Cairn's parameters.
pub type Raft = openraft::Raft<Types>;
pub type RaftMetrics = openraft::RaftMetrics<StoreId, Peer>;
pub type Entry = openraft::Entry<Types>;
pub type LogId = openraft::LogId<StoreId>;
pub type Vote = openraft::Vote<StoreId>;
pub type Membership = openraft::Membership<StoreId, Peer>;
pub type StoredMembership = openraft::StoredMembership<StoreId, Peer>;
pub type SnapshotMeta = openraft::SnapshotMeta<StoreId, Peer>;

/// A member of the Raft group, as the membership records it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    pub name: String,
    pub address: String,
}

/// The result of applying a batch.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Applied {
    /// One for each command; none if the batch was skipped. openraft asks for serde's bounds, but
    /// outcomes never leave the leader's process.
    #[serde(skip)]
    pub outcomes: Vec<Outcome>,
}

/// A Raft message lacks the named field, which is required.
#[derive(Debug, thiserror::Error)]
#[error("a Raft message lacks its {0}; it is damaged, or from a newer release")]
pub struct Malformed(pub &'static str);

impl From<Malformed> for tonic::Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

impl From<Vote> for proto::Ballot {
    fn from(vote: Vote) -> Self {
        Self { term: vote.leader_id.term, node: vote.leader_id.node_id, committed: vote.committed }
    }
}

impl From<proto::Ballot> for Vote {
    fn from(ballot: proto::Ballot) -> Self {
        Self { committed: ballot.committed, ..Self::new(ballot.term, ballot.node) }
    }
}

pub fn vote(ballot: Option<proto::Ballot>) -> Result<Vote, Malformed> {
    ballot.map(Vote::from).ok_or(Malformed("vote"))
}

impl From<LogId> for proto::LogId {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, node: id.leader_id.node_id, index: id.index }
    }
}

impl From<proto::LogId> for LogId {
    fn from(id: proto::LogId) -> Self {
        Self::new(CommittedLeaderId::new(id.term, id.node), id.index)
    }
}

/// The last entry in the log of the master that was probed.
pub fn last_log(probed: &discovery::ProbeReply) -> Option<LogId> {
    probed.last_log.map(|id| LogId::new(CommittedLeaderId::new(id.term, id.node), id.index))
}

pub fn log_id_for_probe(id: LogId) -> discovery::LogId {
    discovery::LogId { term: id.leader_id.term, node: id.leader_id.node_id, index: id.index }
}

/// On a leader: the index of the last entry that the member `id` is known to have.
pub fn matched_index(raft: &RaftMetrics, id: StoreId) -> Option<u64> {
    raft.replication.as_ref()?.get(&id)?.map(|entry| entry.index)
}

/// Whether the voters that `counts` accepts are a majority: during a change, of both sets of voters.
pub fn is_quorum(group: &Membership, counts: impl Fn(StoreId) -> bool) -> bool {
    let mut sets = group.get_joint_config().iter();
    sets.all(|voters| 2 * voters.iter().filter(|&&id| counts(id)).count() > voters.len())
}

/// An entry's commands, or none if they were decided in another term than the entry's.
pub fn commands_of(entry: Entry) -> Vec<Vec<u8>> {
    match entry.payload {
        EntryPayload::Normal(batch) if batch.term == entry.log_id.leader_id.term => batch.commands,
        _ => Vec::new(),
    }
}

impl From<&Membership> for proto::Membership {
    fn from(membership: &Membership) -> Self {
        let voters = (membership.get_joint_config().iter())
            .map(|ids| proto::Voters { ids: ids.iter().copied().collect() });
        let members = membership.nodes().map(|(&id, peer)| proto::Member {
            id,
            name: peer.name.clone(),
            address: peer.address.clone(),
        });
        Self { voters: voters.collect(), members: members.collect() }
    }
}

impl From<proto::Membership> for Membership {
    fn from(membership: proto::Membership) -> Self {
        let voters = membership.voters.into_iter().map(|set| set.ids.into_iter().collect());
        let members: BTreeMap<_, _> = (membership.members.into_iter())
            .map(|member| (member.id, Peer { name: member.name, address: member.address }))
            .collect();
        Self::new(voters.collect(), members)
    }
}

impl From<Entry> for proto::Entry {
    fn from(entry: Entry) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => Payload::Blank(proto::Blank {}),
            EntryPayload::Normal(batch) => Payload::Batch(batch),
            EntryPayload::Membership(membership) => Payload::Membership((&membership).into()),
        };
        Self { id: Some(entry.log_id.into()), payload: Some(payload) }
    }
}

impl TryFrom<proto::Entry> for Entry {
    type Error = Malformed;

    fn try_from(entry: proto::Entry) -> Result<Self, Malformed> {
        let payload = match entry.payload.ok_or(Malformed("payload"))? {
            Payload::Blank(_) => EntryPayload::Blank,
            Payload::Batch(batch) => EntryPayload::Normal(batch),
            Payload::Membership(membership) => EntryPayload::Membership(membership.into()),
        };
        Ok(Self { log_id: entry.id.ok_or(Malformed("position"))?.into(), payload })
    }
}

impl From<&SnapshotMeta> for proto::SnapshotMeta {
    fn from(meta: &SnapshotMeta) -> Self {
        Self {
            last: meta.last_log_id.map(Into::into),
            membership_id: meta.last_membership.log_id().map(Into::into),
            membership: Some(meta.last_membership.membership().into()),
            id: meta.snapshot_id.clone(),
        }
    }
}

impl TryFrom<proto::SnapshotMeta> for SnapshotMeta {
    type Error = Malformed;

    fn try_from(meta: proto::SnapshotMeta) -> Result<Self, Malformed> {
        let membership = meta.membership.ok_or(Malformed("membership"))?.into();
        Ok(Self {
            last_log_id: meta.last.map(Into::into),
            last_membership: StoredMembership::new(meta.membership_id.map(Into::into), membership),
            snapshot_id: meta.id,
        })
    }
}
