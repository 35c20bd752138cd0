//! How a shard's siblings, the other shards of its coded group, affect its placement and health.
//!
//! A shard is a chunk with one replica. Its siblings limit where that replica may be placed, and
//! can rebuild it, as further replicas would.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{ChunkId, DiskId};

use super::{
    placement::Domain,
    replica::{Content, Membership, Presence, Replica},
};

/// The replicas of a shard's siblings. A replicated chunk has none.
#[derive(Debug, Default)]
pub struct SiblingShards {
    /// How many shards it takes to rebuild another.
    pub needed: usize,
    pub replicas: Vec<(ChunkId, Replica)>,
}

impl SiblingShards {
    fn count(&self, counts: impl Fn(&Replica) -> bool) -> usize {
        let shards = self.replicas.iter().filter(|(_, replica)| counts(replica));
        shards.map(|(shard, _)| shard).collect::<BTreeSet<_>>().len()
    }

    fn are_enough(&self, counts: impl Fn(&Replica) -> bool) -> bool {
        self.needed > 0 && self.count(counts) >= self.needed
    }

    pub fn can_rebuild(&self) -> bool {
        self.are_enough(|replica| replica.is_up() && replica.has_data())
    }

    /// Whether the siblings can rebuild the shard once the nodes that are down are back.
    pub fn could_rebuild(&self) -> bool {
        self.are_enough(Replica::has_data)
    }

    pub fn are_whole(&self) -> bool {
        self.are_enough(Replica::is_good)
    }

    /// How many replicas would survive the loss of as many failure domains as the siblings do.
    pub fn good_copies(&self) -> usize {
        let mut by_domain = BTreeMap::<Domain, usize>::new();
        let mut seen = BTreeSet::new();
        for (_, replica) in self.replicas.iter().filter(|(id, r)| r.is_good() && seen.insert(*id)) {
            *by_domain.entry(replica.domain).or_default() += 1;
        }
        let mut shards: Vec<_> = by_domain.into_values().collect();
        shards.sort_unstable();
        let left = shards.iter().scan(0, |sum, count| {
            *sum += count;
            Some(*sum)
        });
        left.filter(|&left| left >= self.needed.max(1)).count()
    }

    pub fn sources(&self) -> Vec<(ChunkId, DiskId)> {
        let mut sources: Vec<_> =
            self.replicas.iter().filter(|(_, r)| r.is_up() && r.has_data()).collect();
        sources.sort_by_key(|(_, source)| !source.is_good());
        sources.into_iter().map(|(shard, source)| (*shard, source.disk)).collect()
    }

    /// The domains in which a new replica of the shard must not go.
    pub fn used_domains(&self) -> BTreeSet<Domain> {
        let holds = |r: &&Replica| {
            r.membership != Membership::Stray && matches!(r.presence, Presence::Up | Presence::Down)
        };
        self.replicas.iter().map(|(_, replica)| replica).filter(holds).map(|r| r.domain).collect()
    }

    /// The domains of lost shards that a good shard and these siblings can rebuild. A shard that
    /// merely moves must keep out of these domains, which may be the only ones left for the lost.
    pub fn vacated_domains(&self) -> BTreeSet<Domain> {
        let holds = |r: &Replica| r.membership != Membership::Stray && r.presence != Presence::Gone;
        let is_lost =
            |shard: &ChunkId| !self.replicas.iter().any(|(id, r)| id == shard && holds(r));
        let can_rebuild = self.count(Replica::is_good) + 1 >= self.needed;
        let lost =
            self.replicas.iter().filter(|(id, r)| can_rebuild && r.is_listed() && is_lost(id));
        lost.map(|(_, replica)| replica.domain).collect()
    }

    /// Whether an earlier shard stays in `domain`, as after a disk has moved to another node.
    pub fn occupy_domain(&self, shard: ChunkId, domain: Domain) -> bool {
        let stays = |r: &Replica| r.is_good() && !r.leaving && r.domain == domain;
        self.replicas.iter().any(|(other, replica)| *other < shard && stays(replica))
    }

    /// Whether an earlier shard has no good replica outside `domain`, even if it is about to move.
    pub fn share_domain(&self, shard: ChunkId, domain: Domain) -> bool {
        let good = || self.replicas.iter().filter(|(other, r)| *other < shard && r.is_good());
        good().any(|(other, _)| good().all(|(id, r)| id != other || r.domain == domain))
    }

    /// The siblings' contents that a search for lost blocks could use.
    pub fn contents(&self) -> impl Iterator<Item = (DiskId, Content)> {
        let up = self.replicas.iter().filter(|(_, replica)| replica.is_up());
        up.map(|(_, replica)| (replica.disk, replica.content))
    }
}
