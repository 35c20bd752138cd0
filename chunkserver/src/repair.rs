//! Repair: making a replica whole from its own good units and those of other replicas or of sibling
//! shards.

use std::ops::Range;
use std::time::Duration;

use cairn_fabric::CallError;
use cairn_protocol::code::Group;
use cairn_protocol::unit::{Stamp, UNIT_BYTES, UNIT_STRIDE};
use cairn_protocol::wire::{Class, Code, Fetch, RepairFetch, Replica};
use cairn_protocol::{ChunkId, DiskId, Endpoint};
use cairn_reactor::{Buf, BufMut};
use cairn_ussfs::Error;

use crate::metrics;
use crate::rebuild::RangeRebuilder;
use crate::schedule::Direction;
use crate::store::ChunkStore;
use crate::verify::{UnitScan, coalesce};

/// Gaps this close are fetched in one call.
const FETCH_SLACK_BYTES: u32 = 16 << 10;
/// Segment recovery waits for its repairs, so they soon give up on a source that does not answer.
const URGENT_TIMEOUT: Duration = Duration::from_secs(1);
const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(5);

/// A replica that a repair can fetch from.
pub(crate) struct RepairSource {
    pub disk: DiskId,
    /// `None` if the source is not expected to answer now, though it may hold what others lack.
    pub endpoint: Option<Endpoint>,
    lacks_chunk: bool,
}

impl RepairSource {
    pub fn new(disk: DiskId, endpoint: Option<Endpoint>) -> Self {
        Self { disk, endpoint, lacks_chunk: false }
    }
}

/// What to repair, and from which sources.
pub(crate) struct RepairPlan {
    pub chunk: ChunkId,
    /// The range to repair, which starts at the start of an append.
    pub range: Range<u32>,
    pub sources: Vec<RepairSource>,
    /// For a shard: its group, and the replicas of its siblings.
    pub group: Option<Group>,
    pub siblings: Vec<(ChunkId, RepairSource)>,
    /// The replica was just created, so it is not worth reading.
    pub is_new: bool,
    /// In the foreground class a caller is waiting, and no rate limit applies.
    pub class: Class,
}

impl RepairPlan {
    fn all_sources(&self) -> impl Iterator<Item = &RepairSource> {
        self.sources.iter().chain(self.siblings.iter().map(|(_, source)| source))
    }
}

/// What a repair copied, and what it could not find.
#[derive(Default)]
pub(crate) struct RepairResult {
    pub copied_blocks: u32,
    pub missing_blocks: u32,
    /// A source that might hold some of the missing blocks did not answer.
    pub inconclusive: bool,
    /// Too many sources said that they have no such chunk, which is the first sign of a deletion.
    pub sources_lack_chunk: bool,
}

/// Repairs a fenced replica, which the caller has locked. On return, all writes are durable.
pub(crate) async fn repair(
    store: &ChunkStore,
    mut plan: RepairPlan,
) -> Result<RepairResult, Error> {
    let (fs, chunk) = (&store.fs, plan.chunk);
    let info = fs.info(chunk)?;
    fs.reserve(chunk, plan.range.end)?;
    let (stamp, block_bytes) = (store.stamp(chunk), fs.alignment_bytes());
    let mut scan = UnitScan::new(stamp, info.alignment_bytes, plan.range.clone());
    let (mut result, class) = (RepairResult::default(), plan.class);
    let mut previous = (0, Buf::default());
    while let Some(range) = scan.next_window(block_bytes) {
        let mut bytes = BufMut::zeroed(range.len());
        if !plan.is_new {
            let length_bytes = range.end - range.start;
            if class != Class::Foreground {
                store.node.limits.wait_to_check(length_bytes).await;
            }
            bytes.copy_from_slice(&store.salvage(class, chunk, range.start, length_bytes).await?);
        }
        // The first block ends a unit from the previous window, which a failed read must not undo.
        let overlap = previous.1.get((range.start - previous.0) as usize..).unwrap_or_default();
        bytes[..overlap.len()].copy_from_slice(overlap);
        let mut window =
            RepairWindow { stamp, start_bytes: range.start, bytes, changed: Vec::new() };
        let before = scan;
        let mut gaps = scan.step(&window.bytes, range.start);
        for source in &mut plan.sources {
            if gaps.is_empty() {
                break;
            }
            for gap in coalesce(gaps, FETCH_SLACK_BYTES) {
                let Some(bytes) = fetch_from(store, source, chunk, &gap, class).await else {
                    break;
                };
                result.copied_blocks += window.merge(&bytes, gap.start, info.alignment_bytes);
            }
            scan = before;
            gaps = scan.step(&window.bytes, range.start);
        }
        let mut rebuilders: Vec<_> = coalesce(gaps.clone(), FETCH_SLACK_BYTES)
            .into_iter()
            .map(RangeRebuilder::new)
            .collect();
        for (shard, source) in &mut plan.siblings {
            let Some(group) = plan.group.filter(|_| !gaps.is_empty()) else { break };
            rebuilders.retain(|rebuilder| {
                gaps.iter()
                    .any(|gap| gap.start < rebuilder.range.end && rebuilder.range.start < gap.end)
            });
            for rebuilder in &mut rebuilders {
                let Some(bytes) = fetch_from(store, source, *shard, &rebuilder.range, class).await
                else {
                    break;
                };
                if let Some(rebuilt) = rebuilder.add((*shard, bytes), stamp.cluster, group, chunk) {
                    let blocks =
                        window.merge(&rebuilt, rebuilder.range.start, info.alignment_bytes);
                    metrics::REBUILT_BLOCKS.inc_by(blocks.into());
                    result.copied_blocks += blocks;
                    scan = before;
                    gaps = scan.step(&window.bytes, range.start);
                }
            }
        }
        result.inconclusive |=
            !gaps.is_empty() && plan.all_sources().any(|source| source.endpoint.is_none());
        let patches = window.changed_blocks(block_bytes);
        let bytes = window.bytes.freeze();
        for patch in patches {
            let length_bytes = patch.end - patch.start;
            let _io_permit =
                store.scheduler.acquire(Direction::Write, class.into(), length_bytes).await;
            require_same(store, chunk, info.instance)?;
            let blocks = bytes.slice((patch.start - range.start) as usize..).slice(..patch.len());
            fs.patch(chunk, patch.start, &blocks).await?;
        }
        previous = (range.start, bytes);
    }
    require_same(store, chunk, info.instance)?;
    result.missing_blocks = scan.bad_blocks;
    result.inconclusive &= scan.bad_blocks > 0;
    let has_chunk = |source: &&RepairSource| !source.lacks_chunk;
    let siblings_left = plan.siblings.iter().map(|(_, source)| source).filter(has_chunk).count();
    result.sources_lack_chunk = plan.all_sources().next().is_some()
        && plan.sources.iter().all(|source| source.lacks_chunk)
        && plan.group.is_none_or(|group| siblings_left < group.scheme.data());
    Ok(result)
}

fn require_same(store: &ChunkStore, chunk: ChunkId, instance: u64) -> Result<(), Error> {
    if store.fs.info(chunk)?.instance == instance { Ok(()) } else { Err(Error::NoSuchChunk) }
}

/// Fetches a range from a source that has the chunk. A source that fails is not asked again.
async fn fetch_from(
    store: &ChunkStore,
    source: &mut RepairSource,
    chunk: ChunkId,
    range: &Range<u32>,
    class: Class,
) -> Option<Buf> {
    let endpoint = source.endpoint.filter(|_| !source.lacks_chunk)?;
    let length_bytes = range.end - range.start;
    let urgent = class == Class::Foreground;
    if !urgent {
        store
            .node
            .limits
            .wait_to_fetch(source.disk, &store.scheduler.throttle, class, length_bytes)
            .await;
    }
    let replica = Replica { disk: source.disk, chunk };
    let priority = class.into();
    let request = RepairFetch {
        fetch: Fetch {
            replica,
            offset_bytes: range.start,
            length_bytes,
            priority,
            ..Fetch::default()
        },
    };
    let timeout = if urgent { URGENT_TIMEOUT } else { BACKGROUND_TIMEOUT };
    match store.fabric.call(endpoint, &request, Default::default(), timeout).await {
        Ok((reply, bytes)) if bytes.len() == range.len() => {
            if !urgent {
                store.node.limits.note_source_rate(source.disk, class, reply);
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
struct RepairWindow {
    stamp: Stamp,
    start_bytes: u32,
    bytes: BufMut,
    changed: Vec<Range<u32>>,
}

impl RepairWindow {
    /// Takes each unit of `source` that is better than the window's own, and counts the intact
    /// ones. Even a trailer without its data is worth having, since it tells replay which block is
    /// lost.
    fn merge(&mut self, source: &[u8], offset_bytes: u32, alignment_bytes: u32) -> u32 {
        let mut copied = 0;
        for found in self.stamp.find(source, offset_bytes) {
            let at = found.trailer.offset_bytes;
            let own = &mut self.bytes[(at - self.start_bytes) as usize..];
            let intact = found.is_intact();
            if self.stamp.trailer(own, at).is_none()
                || intact && self.stamp.verify(own, at).is_err()
            {
                own[..UNIT_BYTES].copy_from_slice(found.unit);
                let padding_bytes =
                    found.trailer.next_offset_bytes(alignment_bytes) - at - UNIT_STRIDE;
                own[UNIT_BYTES..]
                    .iter_mut()
                    .take(padding_bytes as usize)
                    .for_each(|byte| *byte = 0);
                self.changed.push(at..at + UNIT_STRIDE);
                copied += u32::from(intact);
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
