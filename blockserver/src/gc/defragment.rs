//! Rewrites the regions that [`ScatterScores`] finds in address order, within the worker's budget.

use std::{cell::RefCell, ops::Range, rc::Rc, time::Duration};

use cairn_protocol::{BLOCK_BYTES, code::Scheme, unit::UNIT_STRIDE};
use cairn_reactor::{Instant, now, timeout};
use futures_util::{StreamExt, TryStreamExt, stream};
use tracing::debug;

use super::{
    mover::{BlockMover, read_runs},
    scatter::{LONG_EXTENT_BLOCKS, ScatterScores},
};
use crate::{
    chunks::{
        BackgroundError, ChunkSpec, UnitRange,
        spans::{SKIP_MAX_BYTES, spans},
    },
    disks::ReadFailure,
    log::SegmentLog,
    meta::{Chunk, Closed},
    metrics,
};

/// The most regions in a round, for each data shard.
const ROUND_REGIONS: usize = 16;
const READS_AT_ONCE: usize = 16;
/// A round must not keep GC's permit for as long as the disks of an index page are down.
const PAGE_TIMEOUT: Duration = Duration::from_secs(1);
/// Rewriting a coded volume leaves garbage in its groups, for which GC may write all of them again.
/// So it begins only once this fraction of the segment's data is due.
const CODED_DUE_DIVISOR: u64 = 4;
/// Regions that are too few to begin with are forgotten after this long.
const GATHER_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
enum Phase {
    /// Regions have been due since then, and more may follow.
    Gathering(Instant),
    /// The budget allows a round of this many regions from then on.
    Booked(Instant, usize),
    /// A round has ended, and regions are left.
    Continuing,
}

/// The extents of a region that are to move, by chunk, and in stored order within each.
type RegionExtents = Vec<(Rc<Chunk>, Vec<UnitRange>)>;

/// One segment's defragmentation.
pub struct Defragmenter<'a> {
    log: &'a SegmentLog,
    scores: &'a RefCell<ScatterScores>,
    phase: Option<Phase>,
    /// The last round rewrote something.
    has_rewritten: bool,
}

impl<'a> Defragmenter<'a> {
    pub fn new(log: &'a SegmentLog, scores: &'a RefCell<ScatterScores>) -> Self {
        Self { log, scores, phase: None, has_rewritten: false }
    }

    /// Whether [`Self::schedule`] should be called, now and again.
    pub fn has_work(&self) -> bool {
        self.phase.is_some() || self.scores.borrow().due_regions() > 0
    }

    /// Whether it has made garbage, and is about to make more.
    pub fn is_under_way(&self) -> bool {
        self.has_rewritten && self.scores.borrow().due_regions() > 0
    }

    /// Forgets the regions that are due. Further reads make them due again.
    fn stop(&mut self) {
        while self.scores.borrow_mut().take_due().is_some() {}
        (self.phase, self.has_rewritten) = (None, false);
    }

    /// Returns `spec` if a round should run now. Without one, no round may.
    pub fn schedule(&mut self, spec: Option<ChunkSpec>) -> Option<ChunkSpec> {
        let due = self.scores.borrow().due_regions();
        let Some(spec) = spec.filter(|_| due > 0) else {
            self.stop();
            return None;
        };
        let (config, limits) = (&self.log.chunks.cluster.config, &self.log.map.limits);
        let region_bytes = u64::from(self.scores.borrow().region_blocks()) * BLOCK_BYTES as u64;
        match *self.phase.get_or_insert(Phase::Gathering(now())) {
            Phase::Booked(start, _) => return (now() >= start).then_some(spec),
            Phase::Gathering(since) if since.elapsed() < config.idle_after / 2 => return None,
            Phase::Gathering(since) if spec.scheme.is_some() => {
                let data_bytes = self.log.chunks.meta.usage().mapped_bytes;
                if due as u64 * region_bytes < data_bytes / CODED_DUE_DIVISOR {
                    if since.elapsed() >= GATHER_MAX {
                        self.stop();
                    }
                    return None;
                }
            }
            Phase::Gathering(_) | Phase::Continuing => {}
        }
        // Segments book their rounds one after the other, so a large one cannot starve the rest.
        let regions = due.min(ROUND_REGIONS * spec.scheme.map_or(1, Scheme::data));
        let start = limits.defragment_booked_until.get().max(now());
        let micros = regions as u64 * region_bytes * 1_000_000 / config.defragment_bytes_per_s;
        limits.defragment_booked_until.set(start + Duration::from_micros(micros));
        self.phase = Some(Phase::Booked(start, regions));
        (now() >= start).then_some(spec)
    }

    /// Runs the round that was booked. Returns how many bytes it may have turned into garbage.
    pub async fn run(&mut self, spec: ChunkSpec) -> Result<u64, Closed> {
        let Some(Phase::Booked(_, count)) = self.phase else { return Ok(0) };
        let log = self.log;
        let _permit = log.map.limits.gc_rounds.acquire(1).await;
        let Some(regions) = self.plan_round(count, spec).await? else {
            self.stop();
            return Ok(0);
        };
        let extents = regions.iter().flatten().flat_map(|(_, extents)| extents);
        let units = extents.map(|wanted| u64::from(wanted.units)).sum();
        let outcome = self.rewrite(&regions, spec, units).await;
        debug!(segment = %log.chunks.meta.id, regions = regions.len(), ?outcome, "defragmented");
        (self.phase, self.has_rewritten) = (Some(Phase::Continuing), units > 0);
        match outcome {
            Err(BackgroundError::Closed) => return Err(Closed),
            Err(BackgroundError::Failed) => self.stop(),
            Ok(()) => {}
        }
        Ok(units * u64::from(UNIT_STRIDE))
    }

    /// What to move of the first `count` due regions, unless the index cannot be read in full.
    async fn plan_round(
        &self,
        count: usize,
        spec: ChunkSpec,
    ) -> Result<Option<Vec<RegionExtents>>, Closed> {
        let (map, mut regions) = (&self.log.map, Vec::new());
        for _ in 0..count {
            let Some(blocks) = self.scores.borrow_mut().take_due() else { break };
            let blocks = blocks.start..blocks.end.min(map.blocks);
            // The reads that made the region due may be long past, and its page paged out.
            let Ok(pages) = timeout(PAGE_TIMEOUT, map.hold_pages(blocks.clone())).await else {
                return Ok(None);
            };
            let _pages = pages?;
            regions.extend(self.plan(blocks, spec));
        }
        Ok((!map.has_gap()).then_some(regions))
    }

    /// What to move of a region, unless that would gain little. Blocks in a chunk that clones share
    /// stay, since a copy would take space and free none.
    fn plan(&self, blocks: Range<u32>, spec: ChunkSpec) -> Option<RegionExtents> {
        let (map, meta) = (&self.log.map, &self.log.chunks.meta);
        let mut units = Vec::new();
        for first_block in blocks.clone() {
            let Some(at) = map.stored_at(first_block).ok()? else { continue };
            let chunk = meta.chunk(at.chunk)?;
            if chunk.references.get() <= 1 {
                let offset_bytes = at.offset_bytes;
                units.push((chunk, UnitRange { offset_bytes, units: 1, first_block }));
            }
        }
        let is_break = |pair: &&[(Rc<Chunk>, UnitRange)]| {
            (pair[0].0.id, pair[0].1.end_bytes()) != (pair[1].0.id, pair[1].1.offset_bytes)
        };
        // A rewritten region can still be split over shards, or over two chunks.
        let tolerated =
            blocks.len() / LONG_EXTENT_BLOCKS as usize + spec.scheme.map_or(1, Scheme::data);
        if units.windows(2).filter(is_break).count() <= tolerated {
            return None;
        }
        units.sort_unstable_by_key(|(chunk, unit)| (chunk.id, unit.offset_bytes));
        let by_chunk = units.chunk_by(|a, b| a.0.id == b.0.id);
        Some(by_chunk.map(|of| (of[0].0.clone(), of.iter().map(|it| it.1).collect())).collect())
    }

    async fn rewrite(
        &self,
        regions: &[RegionExtents],
        spec: ChunkSpec,
        units: u64,
    ) -> Result<(), BackgroundError> {
        let meta = &self.log.chunks.meta;
        let mut mover = BlockMover::new(self.log, spec, units, &metrics::DEFRAGMENTED_BYTES);
        for region in regions {
            let reads = region.iter().flat_map(|(chunk, extents)| {
                spans(extents, SKIP_MAX_BYTES).map(move |span| read_runs(meta, chunk, span))
            });
            match stream::iter(reads).buffered(READS_AT_ONCE).try_concat().await {
                Ok(runs) => mover.write_sorted(runs).await?,
                Err(ReadFailure::Absent) => {}
                // Waiting for each further region's replicas would hold up GC.
                Err(ReadFailure::Unanswered) => {
                    return mover.commit().await.and(Err(BackgroundError::Failed));
                }
            }
        }
        mover.commit().await
    }
}
