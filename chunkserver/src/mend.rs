//! Repair: making a replica whole from its own good units and those of other replicas or of sibling
//! shards.

use std::ops::Range;
use std::time::Duration;

use cairn_fabric::CallError;
use cairn_protocol::code::Group;
use cairn_protocol::unit::{Stamp, UNIT_BYTES, UNIT_STRIDE};
use cairn_protocol::wire::{Class, Code, Fetch, Pull, Replica};
use cairn_protocol::{ChunkId, DiskId, Endpoint};
use cairn_reactor::{Buf, BufMut};
use cairn_ussfs::Error;

use crate::metrics;
use crate::rebuild::Rows;
use crate::schedule::Direction;
use crate::store::Store;
use crate::survey::{Walk, coalesce};

/// Gaps this close are fetched in one call.
const FETCH_SLACK_BYTES: u32 = 16 << 10;
/// Segment recovery waits for its repairs, so they soon give up on a source that does not answer.
const URGENT_TIMEOUT: Duration = Duration::from_secs(1);
const PACED_TIMEOUT: Duration = Duration::from_secs(5);

/// A replica that a repair can fetch from.
pub(crate) struct Source {
    pub disk: DiskId,
    /// `None` if the source is not expected to answer now, though it may hold what others lack.
    pub endpoint: Option<Endpoint>,
    lacks_chunk: bool,
}

impl Source {
    pub fn new(disk: DiskId, endpoint: Option<Endpoint>) -> Self {
        Self { disk, endpoint, lacks_chunk: false }
    }
}

/// What to repair, and from which sources.
pub(crate) struct Plan {
    pub chunk: ChunkId,
    /// The range to repair, which starts at the start of an append.
    pub range: Range<u32>,
    pub sources: Vec<Source>,
    /// For a shard: its group, and the replicas of its siblings.
    pub group: Option<Group>,
    pub kin: Vec<(ChunkId, Source)>,
    /// The replica was just created, so it is not worth reading.
    pub fresh: bool,
    /// In the foreground class a caller is waiting, and no rate limit applies.
    pub class: Class,
}

impl Plan {
    fn all_sources(&self) -> impl Iterator<Item = &Source> {
        self.sources.iter().chain(self.kin.iter().map(|(_, source)| source))
    }
}

/// What a repair copied, and what it could not find.
#[derive(Default)]
pub(crate) struct Outcome {
    pub copied_blocks: u32,
    pub lacking_blocks: u32,
    /// A source that might hold some of the missing blocks did not answer.
    pub inconclusive: bool,
    /// Too many sources said that they have no such chunk, which is the first sign of a deletion.
    pub sources_lack_chunk: bool,
}

/// Repairs a fenced replica, which the caller has locked. On return, all writes are durable.
pub(crate) async fn mend(store: &Store, mut plan: Plan) -> Result<Outcome, Error> {
    let (fs, chunk) = (&store.fs, plan.chunk);
    let info = fs.info(chunk)?;
    fs.reserve(chunk, plan.range.end)?;
    let (stamp, block_bytes) = (store.stamp(chunk), fs.granule_bytes());
    let mut walk = Walk::new(stamp, info.granule_bytes, plan.range.clone());
    let (mut outcome, class) = (Outcome::default(), plan.class);
    let mut previous = (0, Buf::default());
    while let Some(range) = walk.window(block_bytes) {
        let mut bytes = BufMut::zeroed(range.len());
        if !plan.fresh {
            let length_bytes = range.end - range.start;
            if class != Class::Foreground {
                store.node.pace.check(length_bytes).await;
            }
            bytes.copy_from_slice(&store.salvage(class, chunk, range.start, length_bytes).await?);
        }
        // The first block ends a unit from the previous window, which a failed read must not undo.
        let overlap = previous.1.get((range.start - previous.0) as usize..).unwrap_or_default();
        bytes[..overlap.len()].copy_from_slice(overlap);
        let mut window = Window { stamp, start_bytes: range.start, bytes, changed: Vec::new() };
        let before = walk;
        let mut gaps = walk.step(&window.bytes, range.start);
        for source in &mut plan.sources {
            if gaps.is_empty() {
                break;
            }
            for gap in coalesce(gaps, FETCH_SLACK_BYTES) {
                let Some(bytes) = pull(store, source, chunk, &gap, class).await else {
                    break;
                };
                outcome.copied_blocks += window.merge(&bytes, gap.start, info.granule_bytes);
            }
            walk = before;
            gaps = walk.step(&window.bytes, range.start);
        }
        let mut stretches: Vec<_> =
            coalesce(gaps.clone(), FETCH_SLACK_BYTES).into_iter().map(Rows::new).collect();
        for (shard, source) in &mut plan.kin {
            let Some(group) = plan.group.filter(|_| !gaps.is_empty()) else { break };
            stretches.retain(|rows| {
                gaps.iter().any(|gap| gap.start < rows.range.end && rows.range.start < gap.end)
            });
            for rows in &mut stretches {
                let Some(bytes) = pull(store, source, *shard, &rows.range, class).await else {
                    break;
                };
                if let Some(rebuilt) = rows.add((*shard, bytes), stamp.cluster, group, chunk) {
                    let blocks = window.merge(&rebuilt, rows.range.start, info.granule_bytes);
                    metrics::REBUILT_BLOCKS.inc_by(blocks.into());
                    outcome.copied_blocks += blocks;
                    walk = before;
                    gaps = walk.step(&window.bytes, range.start);
                }
            }
        }
        outcome.inconclusive |=
            !gaps.is_empty() && plan.all_sources().any(|source| source.endpoint.is_none());
        let patches = window.changed_blocks(block_bytes);
        let bytes = window.bytes.freeze();
        for patch in patches {
            let length_bytes = patch.end - patch.start;
            let _turn = store.scheduler.turn(Direction::Write, class.into(), length_bytes).await;
            require_same(store, chunk, info.incarnation)?;
            let blocks = bytes.slice((patch.start - range.start) as usize..).slice(..patch.len());
            fs.patch(chunk, patch.start, &blocks).await?;
        }
        previous = (range.start, bytes);
    }
    require_same(store, chunk, info.incarnation)?;
    outcome.lacking_blocks = walk.bad_blocks;
    outcome.inconclusive &= walk.bad_blocks > 0;
    let having = |source: &&Source| !source.lacks_chunk;
    let kin_having = plan.kin.iter().map(|(_, source)| source).filter(having).count();
    outcome.sources_lack_chunk = plan.all_sources().next().is_some()
        && plan.sources.iter().all(|source| source.lacks_chunk)
        && plan.group.is_none_or(|group| kin_having < group.scheme.data());
    Ok(outcome)
}

fn require_same(store: &Store, chunk: ChunkId, incarnation: u64) -> Result<(), Error> {
    if store.fs.info(chunk)?.incarnation == incarnation { Ok(()) } else { Err(Error::NoSuchChunk) }
}

/// Fetches a range from a source that has the chunk. A source that fails is not asked again.
async fn pull(
    store: &Store,
    source: &mut Source,
    chunk: ChunkId,
    range: &Range<u32>,
    class: Class,
) -> Option<Buf> {
    let endpoint = source.endpoint.filter(|_| !source.lacks_chunk)?;
    let length_bytes = range.end - range.start;
    let urgent = class == Class::Foreground;
    if !urgent {
        store.node.pace.fetch(source.disk, &store.scheduler.allowance, class, length_bytes).await;
    }
    let replica = Replica { disk: source.disk, chunk };
    let priority = class.into();
    let pull = Pull {
        fetch: Fetch {
            replica,
            offset_bytes: range.start,
            length_bytes,
            priority,
            ..Fetch::default()
        },
    };
    let timeout = if urgent { URGENT_TIMEOUT } else { PACED_TIMEOUT };
    match store.fabric.call(endpoint, &pull, Default::default(), timeout).await {
        Ok((pulled, bytes)) if bytes.len() == range.len() => {
            if !urgent {
                store.node.pace.note_pulled(source.disk, class, pulled);
            }
            metrics::FETCHED_BYTES.inc_by(length_bytes.into());
            return Some(bytes);
        }
        Err(CallError::Refused(refusal)) if refusal.code == Code::NoSuchChunk => {
            source.lacks_chunk = true
        }
        failed => {
            let error = failed.err();
            tracing::debug!(%chunk, source = %source.disk, ?error, "a source did not answer");
            source.endpoint = None;
        }
    }
    None
}

/// A range of the replica, being repaired in memory.
struct Window {
    stamp: Stamp,
    start_bytes: u32,
    bytes: BufMut,
    changed: Vec<Range<u32>>,
}

impl Window {
    /// Takes each unit of `source` that is better than the window's own, and counts the intact
    /// ones. Even a trailer without its data is worth having, since it tells replay which block is
    /// lost.
    fn merge(&mut self, source: &[u8], offset_bytes: u32, granule_bytes: u32) -> u32 {
        let mut copied = 0;
        for found in self.stamp.find(source, offset_bytes) {
            let at = found.trailer.offset_bytes;
            let own = &mut self.bytes[(at - self.start_bytes) as usize..];
            let whole = found.is_whole();
            if self.stamp.trailer(own, at).is_none() || whole && self.stamp.verify(own, at).is_err()
            {
                own[..UNIT_BYTES].copy_from_slice(found.unit);
                let padding_bytes =
                    found.trailer.next_offset_bytes(granule_bytes) - at - UNIT_STRIDE;
                own[UNIT_BYTES..]
                    .iter_mut()
                    .take(padding_bytes as usize)
                    .for_each(|byte| *byte = 0);
                self.changed.push(at..at + UNIT_STRIDE);
                copied += u32::from(whole);
            }
        }
        copied
    }

    fn changed_blocks(&mut self, block_bytes: u32) -> Vec<Range<u32>> {
        self.changed.sort_by_key(|range| range.start);
        let blocks = self.changed.iter().map(|range| {
            range.start - range.start % block_bytes..range.end.next_multiple_of(block_bytes)
        });
        // What lies between two changes less than a unit apart is padding.
        coalesce(blocks, UNIT_STRIDE - 1)
    }
}
