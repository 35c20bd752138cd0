//! Chooses where a read goes next: to a chunk's replicas, best first, or to a shard's siblings.

use cairn_protocol::{ChunkId, DiskId, code::Coder, wire::Replica};
use cairn_reactor::{Buf, BufMut};

use super::in_flight_reads::InFlightReads;
use crate::meta::{Chunk, MetaClient};

/// The sources that a read has yet to try, and the siblings' bytes that it has so far.
pub struct ReadPlan<'a> {
    meta: &'a MetaClient,
    chunk: &'a Chunk,
    own: smallvec::IntoIter<[DiskId; 4]>,
    /// The siblings' replicas that have not been asked, best last. Listed when first needed.
    siblings: Option<Vec<Replica>>,
    /// The range as each sibling that answered has it.
    gathered: Vec<(ChunkId, Buf)>,
    rebuilding: bool,
    /// The shard's own disk is down, or so slow that rebuilding is faster.
    siblings_first: bool,
}

impl<'a> ReadPlan<'a> {
    pub fn new(meta: &'a MetaClient, chunk: &'a Chunk) -> Self {
        let own = meta.cluster.read_order(&chunk.disks.borrow());
        let (mut siblings, mut siblings_first) = (None, false);
        if let Some(group) = chunk.group {
            let disks = meta.cluster.disks.borrow();
            if let Some(&disk) = own.first().filter(|&&disk| disks.is_slow_or_down(disk)) {
                let needed = group.scheme.data();
                let last_needed =
                    siblings.insert(siblings_of(meta, chunk)).iter().nth_back(needed - 1);
                siblings_first =
                    last_needed.is_some_and(|r| disks.is_far_worse(disk, r.disk, needed));
            }
        }
        let (own, gathered) = (own.into_iter(), Vec::new());
        Self { meta, chunk, own, siblings, gathered, rebuilding: false, siblings_first }
    }

    fn needed(&self) -> usize {
        self.chunk.group.map_or(0, |group| group.scheme.data())
    }

    /// How many siblings the next step reads.
    fn siblings_wanted(&mut self) -> usize {
        if self.chunk.group.is_none() || self.own.len() > 0 && !self.siblings_first {
            return 0;
        }
        let wanted = if self.rebuilding { 1 } else { self.needed() };
        let left = self.siblings.get_or_insert_with(|| siblings_of(self.meta, self.chunk)).len();
        if left >= wanted { wanted } else { 0 }
    }

    /// How many reads the next step takes; 0 if no source is left.
    pub fn next_reads(&mut self) -> u32 {
        self.siblings_wanted().max(self.own.len().min(1)).try_into().expect("there are few shards")
    }

    pub fn start_next(&mut self, in_flight: &mut InFlightReads) {
        match (self.siblings_wanted(), &mut self.siblings) {
            (wanted @ 1.., Some(siblings)) => {
                self.rebuilding = true;
                let best = siblings.drain(siblings.len() - wanted..).rev();
                best.for_each(|replica| in_flight.start(replica));
            }
            _ => {
                if let Some(disk) = self.own.next() {
                    in_flight.start(self.chunk.replica_on(disk));
                }
            }
        }
    }

    /// Adds a sibling's bytes. Once enough siblings have answered, returns the chunk's own bytes,
    /// with zeros for the units that cannot be rebuilt.
    pub fn rebuild(&mut self, shard: ChunkId, bytes: Buf, offset_bytes: u32) -> Option<Buf> {
        let (group, length) = (self.chunk.group?, bytes.len());
        self.gathered.push((shard, bytes));
        (self.gathered.len() >= self.needed()).then(|| {
            let mut rebuilt = BufMut::zeroed(length);
            let sources = self.gathered.iter().map(|(shard, bytes)| (*shard, &bytes[..]));
            let mut coder = Coder::new(self.meta.cluster.fabric.cluster(), group, self.chunk.id);
            coder.rebuild(sources, offset_bytes, &mut rebuilt);
            rebuilt.freeze()
        })
    }

    /// Whether one of the replicas that did not answer could make a difference.
    pub fn may_help(&self, unanswered: &[Replica]) -> bool {
        unanswered.iter().any(|replica| replica.chunk == self.chunk.id)
            || !unanswered.is_empty() && self.gathered.len() + unanswered.len() >= self.needed()
    }
}

/// The replicas of the chunk's siblings, best last.
fn siblings_of(meta: &MetaClient, chunk: &Chunk) -> Vec<Replica> {
    let mut siblings = meta.borrow().group_replicas(chunk);
    siblings.retain(|replica| replica.chunk != chunk.id);
    let disks: Vec<_> = siblings.iter().map(|replica| replica.disk).collect();
    let order = meta.cluster.disks.borrow().by_preference(&disks, |_| false);
    siblings.sort_by_key(|r| std::cmp::Reverse(order.iter().position(|&disk| disk == r.disk)));
    siblings
}
