//! openraft's types, and their translation to and from `raft.proto`.
//!
//! The stored and transmitted forms are Cairn's own, so that they outlive any release of openraft.

use std::{collections::BTreeMap, io::Cursor};

use cairn_masters_client::proto as discovery;
use cairn_metadata::Outcome;
use openraft::{CommittedLeaderId, EntryPayload};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::proto;

/// Identifies a master's store, and is its Raft node ID. It is drawn at random when the store is
/// created. It is a bare integer because openraft's storage test suite needs one.
pub type StoreId = u64;

openraft::declare_raft_types!(
    pub Types: D = Batch, R = BatchOutcomes, NodeId = StoreId, Node = Peer
);

pub type Raft = openraft::Raft<Types>;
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

/// Commands that share one Raft log entry. See `Batch` in `raft.proto`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Batch {
    pub term: u64,
    pub commands: Vec<Vec<u8>>,
}

/// The outcome of each command of a batch; empty if the batch was skipped.
#[derive(Debug, Default)]
pub struct BatchOutcomes(pub Vec<Outcome>);

// openraft asks for these bounds, but outcomes never leave the leader's process.
impl Serialize for BatchOutcomes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_unit()
    }
}

impl<'de> Deserialize<'de> for BatchOutcomes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <()>::deserialize(deserializer).map(|()| Self::default())
    }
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

impl From<&Membership> for proto::Membership {
    fn from(membership: &Membership) -> Self {
        let voters = membership.get_joint_config().iter();
        let member = |(&id, peer): (&StoreId, &Peer)| proto::Member {
            id,
            name: peer.name.clone(),
            address: peer.address.clone(),
        };
        Self {
            voters: voters
                .map(|ids| proto::Voters { ids: ids.iter().copied().collect() })
                .collect(),
            members: membership.nodes().map(member).collect(),
        }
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
        use proto::entry::Payload;
        let payload = match entry.payload {
            EntryPayload::Blank => Payload::Blank(proto::Blank {}),
            EntryPayload::Normal(Batch { term, commands }) => {
                Payload::Batch(proto::Batch { term, commands })
            }
            EntryPayload::Membership(membership) => Payload::Membership((&membership).into()),
        };
        Self { id: Some(entry.log_id.into()), payload: Some(payload) }
    }
}

impl TryFrom<proto::Entry> for Entry {
    type Error = Malformed;

    fn try_from(entry: proto::Entry) -> Result<Self, Malformed> {
        use proto::entry::Payload;
        let payload = match entry.payload.ok_or(Malformed("payload"))? {
            Payload::Blank(_) => EntryPayload::Blank,
            Payload::Batch(proto::Batch { term, commands }) => {
                EntryPayload::Normal(Batch { term, commands })
            }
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
