//! Rebuilding a shard's units from its siblings.

use std::ops::Range;

use cairn_protocol::code::{Coder, Group};
use cairn_protocol::{ChunkId, ClusterId};
use cairn_reactor::{Buf, BufMut};

/// Collects one range from sibling shards, until there are enough to decode it.
pub(crate) struct RangeRebuilder {
    pub range: Range<u32>,
    siblings: Vec<(ChunkId, Buf)>,
}

impl RangeRebuilder {
    pub fn new(range: Range<u32>) -> Self {
        Self { range, siblings: Vec::new() }
    }

    /// Adds a sibling's bytes. Once there may be enough, returns the range of `target`, with zeros
    /// for the units that cannot be rebuilt.
    pub fn add(
        &mut self,
        (shard, bytes): (ChunkId, Buf),
        cluster: ClusterId,
        group: Group,
        target: ChunkId,
    ) -> Option<BufMut> {
        self.siblings.push((shard, bytes));
        (self.siblings.len() >= group.scheme.data()).then(|| {
            let mut rebuilt = BufMut::zeroed(self.range.len());
            let sources = self.siblings.iter().map(|(shard, bytes)| (*shard, &bytes[..]));
            Coder::new(cluster, group, target).rebuild(sources, self.range.start, &mut rebuilt);
            rebuilt
        })
    }
}
