//! How a shard's siblings, the other shards of its coded group, affect its placement and health.
//!
//! A shard is a chunk with one replica. Its siblings limit where that replica may be placed, and
//! can rebuild it, as further replicas would.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{ChunkId, DiskId, code::Group};

use super::{
    ChunkMonitor, WorkItem,
    diagnosis::{ChunkHealth, Content, Membership, Presence, Replica},
    placement::Domain,
};
use crate::State;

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

    /// The shard's health, given that of its own replicas and what the siblings can rebuild.
    pub fn adjust_health(&self, health: ChunkHealth) -> ChunkHealth {
        match health {
            ChunkHealth::Lost | ChunkHealth::Unreachable if self.can_rebuild() => {
                ChunkHealth::Degraded
            }
            ChunkHealth::LostBlocks(_) if self.are_whole() => ChunkHealth::Degraded,
            ChunkHealth::Lost if self.could_rebuild() => ChunkHealth::Unreachable,
            health => health,
        }
    }

    /// The siblings' contents that a search for lost blocks could use.
    pub fn contents(&self) -> impl Iterator<Item = (DiskId, Content)> {
        let up = self.replicas.iter().filter(|(_, replica)| replica.is_up());
        up.map(|(_, replica)| (replica.disk, replica.content))
    }
}

/// The chunk and, if it is a shard, its siblings.
pub fn with_siblings(state: &State, id: ChunkId) -> impl Iterator<Item = ChunkId> + use<> {
    let group = state.chunks.get(id).and_then(|chunk| chunk.group());
    let others = group.into_iter().flat_map(Group::shards).filter(move |&shard| shard != id);
    std::iter::once(id).chain(others)
}

impl ChunkMonitor {
    pub(super) fn siblings(&self, state: &State, id: ChunkId) -> SiblingShards {
        let group = state.chunks.get(id).and_then(|chunk| chunk.group());
        let mut siblings =
            SiblingShards { needed: group.map_or(0, |g| g.scheme.data()), replicas: Vec::new() };
        for chunk in with_siblings(state, id).skip(1).filter_map(|shard| state.chunks.get(shard)) {
            let shard = ChunkId(chunk.id);
            let targets =
                self.work_items.get(&shard).map_or(&[][..], |item| &item.progress.targets);
            let replicas = self.replicas(state, chunk, targets);
            siblings.replicas.extend(replicas.into_iter().map(|replica| (shard, replica)));
        }
        siblings
    }

    /// Whether a chunk that lacks a replica could survive no further loss once `disks` are down.
    pub fn would_endanger(
        &self,
        state: &State,
        (id, item): (ChunkId, &WorkItem),
        disks: &BTreeSet<DiskId>,
    ) -> bool {
        let mut listed =
            with_siblings(state, id).flat_map(|id| state.chunks.get(id)).flat_map(|c| c.disk_ids());
        if item.diagnosis.missing_copies == 0 || !listed.any(|disk| disks.contains(&disk)) {
            return false;
        }
        let mut siblings = self.siblings(state, id);
        siblings.replicas.retain(|(_, replica)| !disks.contains(&replica.disk));
        let own = state.chunks.get(id).map(|chunk| self.replicas(state, chunk, &[]));
        let own = own.into_iter().flatten();
        let own = own.filter(|r| item.diagnosis.good.contains(&r.disk) && !disks.contains(&r.disk));
        if siblings.needed == 0 {
            return own.map(|replica| replica.domain).collect::<BTreeSet<_>>().len() < 2;
        }
        siblings.replicas.extend(own.map(|replica| (id, replica)));
        siblings.good_copies() < 2
    }
}
