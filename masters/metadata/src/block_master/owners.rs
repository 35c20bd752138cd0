//! Which BlockServer thread owns a segment.

use std::{cmp::Reverse, collections::BTreeMap, rc::Rc};

use cairn_protocol::{SegmentId, VolumeId};

use super::BlockTable;
use crate::stored::{Owner, Segment, assign::Move};

/// How many of a node's segments are considered for one move.
const CANDIDATES_MAX: usize = 64;

/// Segments on each thread of each candidate node.
type Counts = BTreeMap<String, Vec<usize>>;

/// By volume: the node whose gateway attached it last, if that node is also a BlockServer. Serving
/// the volume's segments there saves a network hop.
pub type PreferredNodes = Rc<BTreeMap<VolumeId, String>>;

/// Chooses owners. It tracks the candidate nodes' load as it would be after the choices so far.
pub struct OwnerPlanner<'a> {
    table: &'a BlockTable,
    all: Counts,
    by_volume: BTreeMap<VolumeId, Counts>,
    preferred_nodes: PreferredNodes,
    /// How many more segments than the least loaded node a preferred node may have.
    preferred_slack: usize,
}

fn total(threads: &[usize]) -> usize {
    threads.iter().sum()
}

fn slot<'c>(counts: &'c mut Counts, owner: &Owner) -> Option<&'c mut usize> {
    counts.get_mut(&owner.node)?.get_mut(owner.thread as usize)
}

impl<'a> OwnerPlanner<'a> {
    /// `nodes` are the candidates, with their thread counts.
    pub fn new(
        table: &'a BlockTable,
        nodes: impl IntoIterator<Item = (String, u32)>,
        preferred_nodes: PreferredNodes,
        preferred_slack: usize,
    ) -> Self {
        let count = |(node, threads): (String, u32)| {
            let owned = table.owners().get(&node);
            let on = |thread| owned.and_then(|o| o.per_thread.get(&thread)).copied().unwrap_or(0);
            (node, (0..threads).map(on).collect())
        };
        let all = nodes.into_iter().map(count).collect();
        Self { table, all, by_volume: BTreeMap::new(), preferred_nodes, preferred_slack }
    }

    fn least(&self) -> usize {
        self.all.values().map(|threads| total(threads)).min().unwrap_or(0)
    }

    /// The volume's preferred node, if that is a candidate with fewer segments than `limit`.
    fn preferred_below(&self, volume: VolumeId, limit: usize) -> Option<&String> {
        let has_room =
            |preferred: &&String| self.all.get(*preferred).is_some_and(|on| total(on) < limit);
        self.preferred_nodes.get(&volume).filter(has_room)
    }

    fn of_volume(&mut self, volume: VolumeId) -> &mut Counts {
        self.by_volume.entry(volume).or_insert_with(|| {
            let mut counts = self.all.clone();
            counts.values_mut().for_each(|threads| threads.fill(0));
            for segment in self.table.segments_of(volume) {
                slot(&mut counts, &segment.owner()).into_iter().for_each(|count| *count += 1);
            }
            counts
        })
    }

    /// Counts a segment that is on its way to this owner.
    pub fn add(&mut self, volume: VolumeId, owner: &Owner) {
        slot(self.of_volume(volume), owner).into_iter().for_each(|count| *count += 1);
        slot(&mut self.all, owner).into_iter().for_each(|count| *count += 1);
    }

    /// Picks the volume's preferred node if that has room, or else the node with the fewest of the
    /// volume's segments, and among those the fewest of all. The thread is picked by the same
    /// counts.
    pub fn choose(&mut self, volume: VolumeId) -> Option<Owner> {
        self.of_volume(volume);
        let preferred = self.preferred_below(volume, self.least() + self.preferred_slack);
        let nodes = self.by_volume[&volume].iter().zip(self.all.values());
        let nodes =
            nodes.filter(|((node, _), _)| preferred.is_none_or(|preferred| preferred == *node));
        let ((node, own), all) = nodes.min_by_key(|((_, own), all)| (total(own), total(all)))?;
        let (thread, _) = (0..).zip(own.iter().zip(all)).min_by_key(|&(_, counts)| counts)?;
        let owner = Owner { node: node.clone(), thread };
        self.add(volume, &owner);
        Some(owner)
    }

    /// A move of a segment to its preferred node, or else a move that evens out the counts: between
    /// nodes or, failing that, within a node. Counts must differ by two, so no move is ever undone.
    pub fn next_balance_move(&mut self, movable: impl Fn(SegmentId) -> bool) -> Option<Move> {
        if let Some(to_preferred) = self.move_to_preferred(&movable) {
            return Some(to_preferred);
        }
        let mut nodes: Vec<_> = self.all.iter().map(|(n, on)| (total(on), n.clone())).collect();
        nodes.sort_by_key(|&(count, _)| Reverse(count));
        let (least, emptiest) = nodes.iter().min_by_key(|&(count, _)| count)?;
        let preferred_nodes = self.preferred_nodes.clone();
        for (count, node) in nodes.iter().take_while(|(count, _)| *count >= least + 2) {
            let is_crowded = *count >= least + self.preferred_slack + 2;
            let is_free =
                |id: SegmentId| is_crowded || preferred_nodes.get(&id.volume) != Some(node);
            if let Some(found) = self.move_between(node, emptiest, |id| movable(id) && is_free(id))
            {
                return Some(found);
            }
        }
        let uneven =
            |threads: &[usize]| threads.iter().any(|a| threads.iter().any(|b| a + 2 <= *b));
        let node = self.all.iter().find(|(_, threads)| uneven(threads))?.0.clone();
        self.move_between(&node, &node, movable)
    }

    fn move_to_preferred(&mut self, movable: impl Fn(SegmentId) -> bool) -> Option<Move> {
        let (table, limit) = (self.table, self.least() + self.preferred_slack);
        let volumes = self.preferred_nodes.keys();
        let preferred_nodes =
            volumes.filter_map(|&id| Some((id, self.preferred_below(id, limit)?)));
        let mut misplaced = preferred_nodes.flat_map(|(volume, preferred)| {
            table.segments_of(volume).filter(move |segment| segment.node != *preferred)
        });
        let elsewhere = misplaced.find(|s| self.all.contains_key(&s.node) && movable(s.id()))?;
        let (id, from) = (elsewhere.id(), elsewhere.owner());
        let to = self.choose(id.volume);
        self.remove(id.volume, &from);
        Some(Move { volume: id.volume.0, index: id.index, from: Some(from), to })
    }

    /// Moves a segment to the idlest thread of `to`, from the busiest thread of `from` that has a
    /// movable segment. Within a node, only the busiest thread of all gives up a segment.
    fn move_between(
        &mut self,
        from: &str,
        to: &str,
        movable: impl Fn(SegmentId) -> bool,
    ) -> Option<Move> {
        let counts = self.all[from].clone();
        let count_on = |segment: &Segment| counts.get(segment.thread as usize).copied();
        let table = self.table;
        let candidates = || table.owned_by(from).filter(|segment| movable(segment.id()));
        let most = match from == to {
            true => counts.iter().copied().max()?,
            false => candidates().filter_map(count_on).max()?,
        };
        let candidates: Vec<_> =
            candidates().filter(|s| count_on(s) == Some(most)).take(CANDIDATES_MAX).collect();
        let segment = candidates.into_iter().min_by_key(|segment| {
            let counts = self.of_volume(segment.id().volume);
            (total(&counts[to]), Reverse(total(&counts[from])))
        })?;
        let (idlest, _) = (0..).zip(&self.all[to]).min_by_key(|&(_, count)| count)?;
        let (id, from) = (segment.id(), segment.owner());
        let to = Owner { node: to.to_owned(), thread: idlest };
        self.remove(id.volume, &from);
        self.add(id.volume, &to);
        Some(Move { volume: id.volume.0, index: id.index, from: Some(from), to: Some(to) })
    }

    /// Counts a segment that is leaving this owner.
    fn remove(&mut self, volume: VolumeId, owner: &Owner) {
        slot(self.of_volume(volume), owner).into_iter().for_each(|count| *count -= 1);
        slot(&mut self.all, owner).into_iter().for_each(|count| *count -= 1);
    }
}
