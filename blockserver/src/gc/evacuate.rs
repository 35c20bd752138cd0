//! Empties a round's victims: reads their live blocks in stored order, and has them written in
//! address order, a batch at a time.

use std::collections::BTreeMap;

use cairn_protocol::{ChunkId, unit::UNIT_BYTES};
use futures_util::{StreamExt, stream};

use super::{
    mover::{BlockMover, Run, read_runs},
    planner::GcRound,
};
use crate::{
    chunks::{BackgroundError, UnitRange, spans::spans},
    disks::ReadFailure,
    index::{Extent, Index},
    log::SegmentLog,
    map::visit_live,
    meta::{Chunk, MetaClient},
    metrics, policy,
};

/// Live units are read together with the dead ones between them, up to this many bytes.
const SKIP_MAX_BYTES: u32 = 64 << 10;
const READS_AT_ONCE: usize = 3;
/// A batch ends once the reads that it keeps in memory are this long, dead units included.
const BATCH_MAX_BYTES: u32 = 16 << 20;
/// This many of a chunk's damaged spans are read unit by unit. Further ones are not moved.
const DAMAGED_SPANS_MAX: u32 = 4;

/// Empties `victims` in their order, so that a round which is cut short still frees the first.
/// Victims that cannot be read are added to `unreadable`, with the reason.
pub async fn move_live_blocks(
    log: &SegmentLog,
    GcRound { victims, spec, .. }: &GcRound,
    unreadable: &mut BTreeMap<ChunkId, ReadFailure>,
) -> Result<(), BackgroundError> {
    let meta = &log.chunks.meta;
    let parts = |id| meta.borrow().chunks[&id].group_members().map(move |part| (id, part));
    let occupied = victims.iter().filter(|victim| victim.live_units > 0);
    let occupied: Vec<(ChunkId, ChunkId)> = occupied.flat_map(|it| parts(it.chunk)).collect();
    let mut live: BTreeMap<_, Vec<UnitRange>> =
        occupied.iter().map(|&(_, part)| (part, Vec::new())).collect();
    if live.is_empty() {
        return Ok(());
    }
    let _permit = log.map.limits.gc_rounds.acquire(1).await;
    let note = |index: &Index, extent: Extent| {
        if let Some(extents) = live.get_mut(&index.chunk(extent.place.slot)) {
            extents.push(extent.into());
        }
    };
    visit_live(&log.map, note).await?;
    let units = live.values().flatten().map(|wanted| u64::from(wanted.units)).sum();
    let mut mover = BlockMover::new(log, *spec, units, &metrics::GC_MOVED_BYTES);
    // A round takes whole chunks, so a large chunk would make some later round as large.
    if spec.scheme.is_none() {
        let least_bytes = 4 * u64::from(meta.cluster.config.chunk_min_bytes);
        mover.chunk_limit_bytes =
            least_bytes.max(meta.usage().mapped_bytes / policy::ROUND_DIVISOR);
    }
    let mut batch = SortBatch { meta, mover, runs: Vec::new(), units: 0, read_bytes: 0 };
    for (victim, part) in occupied {
        let Some(mut extents) = live.remove(&part) else { continue };
        extents.sort_unstable_by_key(|wanted| wanted.offset_bytes);
        let chunk = meta.borrow().chunks[&part].clone();
        if let Some(failure) = batch.evacuate(&chunk, &extents).await? {
            unreadable.insert(victim, failure);
        }
    }
    batch.write().await?;
    batch.mover.commit().await
}

/// The runs that have been read, and wait to be sorted and written.
struct SortBatch<'a> {
    meta: &'a MetaClient,
    mover: BlockMover<'a>,
    runs: Vec<Run>,
    units: usize,
    read_bytes: u32,
}

impl SortBatch<'_> {
    /// Takes the live units of `chunk`. Returns the failure if a unit could not be read.
    async fn evacuate(
        &mut self,
        chunk: &Chunk,
        extents: &[UnitRange],
    ) -> Result<Option<ReadFailure>, BackgroundError> {
        let meta = self.meta;
        let read = async |span| (span, read_runs(meta, chunk, span).await);
        let reads = stream::iter(spans(extents, SKIP_MAX_BYTES)).map(read).buffered(READS_AT_ONCE);
        let (mut reads, mut damaged_spans) = (std::pin::pin!(reads), 0);
        while let Some((span, runs)) = reads.next().await {
            match runs {
                Ok(runs) => self.add(runs).await?,
                // One lost block must not keep its neighbours where they are.
                Err(ReadFailure::Absent) if damaged_spans < DAMAGED_SPANS_MAX => {
                    damaged_spans += 1;
                    for (offset_bytes, first_block) in span.iter().flat_map(UnitRange::each) {
                        let one = [UnitRange { offset_bytes, units: 1, first_block }];
                        match read_runs(meta, chunk, &one).await {
                            Ok(runs) => self.add(runs).await?,
                            Err(ReadFailure::Absent) => {}
                            Err(failure @ ReadFailure::Unanswered) => return Ok(Some(failure)),
                        }
                    }
                }
                Err(ReadFailure::Absent) => {}
                Err(ReadFailure::Unanswered) => return Ok(Some(ReadFailure::Unanswered)),
            }
            self.read_bytes += span[span.len() - 1].end_bytes() - span[0].offset_bytes;
            if self.read_bytes >= BATCH_MAX_BYTES {
                self.write().await?;
            }
            self.mover.pause().await;
        }
        Ok((damaged_spans > 0).then_some(ReadFailure::Absent))
    }

    /// A batch also ends with its cold chunk. Otherwise a round that runs out of space could have
    /// moved a part of every victim, and would free none.
    async fn add(&mut self, runs: Vec<Run>) -> Result<(), BackgroundError> {
        for Run { mut first_block, units } in runs {
            let mut start = 0;
            while start < units.len() {
                let room = self.mover.writer().await?.room_units() as usize - self.units;
                let count = room.min((units.len() - start) / UNIT_BYTES);
                let end = start + count * UNIT_BYTES;
                self.runs.push(Run { first_block, units: units.slice(start..end) });
                first_block += u32::try_from(count).expect("a read has few units");
                (start, self.units) = (end, self.units + count);
                if count == room {
                    self.write().await?;
                }
            }
        }
        Ok(())
    }

    async fn write(&mut self) -> Result<(), BackgroundError> {
        (self.units, self.read_bytes) = (0, 0);
        self.mover.write_sorted(std::mem::take(&mut self.runs)).await
    }
}
