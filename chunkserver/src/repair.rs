//! Repair: making a replica whole from its own good units and those of other replicas or of sibling
//! shards.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use cairn_fabric::{CallError, Fabric};
use cairn_protocol::code::{Coder, Group};
use cairn_protocol::unit::{UNIT_BYTES, UNIT_STRIDE};
use cairn_protocol::wire::{Class, Code, Fetch, RepairFetch, Replica};
use cairn_protocol::{ChunkId, DiskId, Endpoint};
use cairn_reactor::{Buf, BufMut, sleep_until};
use cairn_ussfs::Error;

use crate::metrics;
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

/// Repairs the replicas of one disk, fetching from other disks within the node's rate limits.
#[derive(Clone)]
pub(crate) struct Repairer {
    pub store: Rc<ChunkStore>,
    pub fabric: Fabric,
}

impl Repairer {
    /// Repairs a fenced replica, which the caller has locked. On return, all writes are durable.
    pub async fn repair(&self, mut plan: RepairPlan) -> Result<RepairResult, Error> {
        let (store, fs, chunk) = (&self.store, &self.store.fs, plan.chunk);
        let info = fs.info(chunk)?;
        let require_same =
            || (fs.info(chunk)?.instance == info.instance).then_some(()).ok_or(Error::NoSuchChunk);
        fs.reserve(chunk, plan.range.end)?;
        let (stamp, block_bytes) = (store.stamp(chunk), fs.alignment_bytes());
        let mut scan = UnitScan::new(stamp, info.alignment_bytes, plan.range.clone());
        let (mut result, class) = (RepairResult::default(), plan.class);
        let mut previous = (0, Buf::default());
        while let Some(range) = scan.next_window(block_bytes) {
            let mut bytes = BufMut::zeroed(range.len());
            if !plan.is_new {
                bytes.copy_from_slice(&store.salvage(class, chunk, &range).await?);
            }
            // The first block ends a unit of the last window, which a failed read must not undo.
            let overlap = previous.1.get((range.start - previous.0) as usize..).unwrap_or_default();
            bytes[..overlap.len()].copy_from_slice(overlap);
            let (start_bytes, before, changed) = (range.start, scan, Vec::new());
            let gaps = scan.step(&bytes, start_bytes);
            let mut window = RepairWindow { start_bytes, bytes, changed, before, scan, gaps };
            result.copied_blocks += self.copy(&mut window, &mut plan).await;
            result.copied_blocks += self.rebuild(&mut window, &mut plan).await;
            result.inconclusive |= !window.gaps.is_empty()
                && plan.all_sources().any(|source| source.endpoint.is_none());
            scan = window.scan;
            let patches = window.changed_blocks(block_bytes);
            let bytes = window.bytes.freeze();
            for patch in patches {
                let length_bytes = patch.end - patch.start;
                let _io_permit =
                    store.scheduler.acquire(Direction::Write, class.into(), length_bytes).await;
                require_same()?;
                let blocks =
                    bytes.slice((patch.start - range.start) as usize..).slice(..patch.len());
                fs.patch(chunk, patch.start, &blocks).await?;
            }
            previous = (range.start, bytes);
        }
        require_same()?;
        result.missing_blocks = scan.bad_blocks;
        result.inconclusive &= scan.bad_blocks > 0;
        let has_chunk = |source: &&RepairSource| !source.lacks_chunk;
        let siblings_left =
            plan.siblings.iter().map(|(_, source)| source).filter(has_chunk).count();
        result.sources_lack_chunk = plan.all_sources().next().is_some()
            && plan.sources.iter().all(|source| source.lacks_chunk)
            && plan.group.is_none_or(|group| siblings_left < group.scheme.data());
        Ok(result)
    }

    /// Fills the window's gaps from other replicas, and counts the intact blocks that it took.
    async fn copy(&self, window: &mut RepairWindow, plan: &mut RepairPlan) -> u32 {
        let mut copied = 0;
        for source in &mut plan.sources {
            if window.gaps.is_empty() {
                break;
            }
            for gap in coalesce(window.gaps.clone(), FETCH_SLACK_BYTES) {
                let fetched = self.fetch(source, plan.chunk, &gap, plan.class).await;
                let Some(bytes) = fetched else { break };
                copied += window.merge(&bytes, gap.start);
            }
            window.rescan();
        }
        copied
    }

    /// Likewise from sibling shards. It collects each range until there is enough to decode it.
    async fn rebuild(&self, window: &mut RepairWindow, plan: &mut RepairPlan) -> u32 {
        let Some(group) = plan.group else { return 0 };
        let ranges = coalesce(window.gaps.clone(), FETCH_SLACK_BYTES);
        let mut wanted: Vec<_> = ranges.into_iter().map(|range| (range, Vec::new())).collect();
        let mut rebuilt = 0;
        for (shard, source) in &mut plan.siblings {
            wanted.retain(|(range, _)| {
                window.gaps.iter().any(|gap| gap.start < range.end && range.start < gap.end)
            });
            for (range, siblings) in &mut wanted {
                let Some(bytes) = self.fetch(source, *shard, range, plan.class).await else {
                    break;
                };
                siblings.push((*shard, bytes));
                if siblings.len() >= group.scheme.data() {
                    // Units that cannot be rebuilt stay zero.
                    let mut bytes = BufMut::zeroed(range.len());
                    let sources = siblings.iter().map(|(shard, bytes)| (*shard, &bytes[..]));
                    let mut coder = Coder::new(window.scan.stamp.cluster, group, plan.chunk);
                    coder.rebuild(sources, range.start, &mut bytes);
                    let blocks = window.merge(&bytes, range.start);
                    metrics::REBUILT_BLOCKS.inc_by(blocks.into());
                    rebuilt += blocks;
                    window.rescan();
                }
            }
        }
        rebuilt
    }

    /// Fetches a range from a source that has the chunk. A source that fails is not asked again.
    async fn fetch(
        &self,
        source: &mut RepairSource,
        chunk: ChunkId,
        range: &Range<u32>,
        class: Class,
    ) -> Option<Buf> {
        let endpoint = source.endpoint.filter(|_| !source.lacks_chunk)?;
        let length_bytes = range.end - range.start;
        let urgent = class == Class::Foreground;
        if !urgent {
            let (limits, throttle) = (&self.store.limits, &self.store.scheduler.throttle);
            sleep_until(limits.reserve_fetch(source.disk, throttle, class, length_bytes)).await;
        }
        let replica = Replica { disk: source.disk, chunk };
        let (offset_bytes, priority) = (range.start, class.into());
        let fetch = Fetch { replica, offset_bytes, length_bytes, priority, ..Fetch::default() };
        let timeout = if urgent { URGENT_TIMEOUT } else { BACKGROUND_TIMEOUT };
        match self.fabric.call(endpoint, &RepairFetch { fetch }, Default::default(), timeout).await
        {
            Ok((reply, bytes)) if bytes.len() == range.len() => {
                if !urgent {
                    self.store.limits.note_source_rate(source.disk, class, reply);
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
}

/// A range of the replica, being repaired in memory.
struct RepairWindow {
    start_bytes: u32,
    bytes: BufMut,
    changed: Vec<Range<u32>>,
    /// The replica's scan before and after this window, and the gaps that it found here.
    before: UnitScan,
    scan: UnitScan,
    gaps: Vec<Range<u32>>,
}

impl RepairWindow {
    fn rescan(&mut self) {
        self.scan = self.before;
        self.gaps = self.scan.step(&self.bytes, self.start_bytes);
    }

    /// Takes each unit of `source` that is better than the window's own, and counts the intact
    /// ones. Even a trailer without its data is worth having, since it tells replay which block is
    /// lost.
    fn merge(&mut self, source: &[u8], offset_bytes: u32) -> u32 {
        let UnitScan { stamp, alignment_bytes, .. } = self.scan;
        let mut copied = 0;
        for found in stamp.find(source, offset_bytes) {
            let at = found.trailer.offset_bytes;
            let own = &mut self.bytes[(at - self.start_bytes) as usize..];
            let intact = found.is_intact();
            if stamp.trailer(own, at).is_none() || intact && stamp.verify(own, at).is_none() {
                own[..UNIT_BYTES].copy_from_slice(found.unit);
                let padding_bytes =
                    found.trailer.next_offset_bytes(alignment_bytes) - at - UNIT_STRIDE;
                let end = own.len().min(UNIT_BYTES + padding_bytes as usize);
                own[UNIT_BYTES..end].fill(0);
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
