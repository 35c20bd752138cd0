//! Moves the live blocks of a round's victims to cold chunks, and logs the moves (safety rule 10).

use std::{collections::BTreeMap, time::Duration};

use cairn_fabric::Units;
use cairn_protocol::{
    BLOCK_BYTES, ChunkId,
    unit::{Trailer, UNIT_BYTES, UNIT_STRIDE},
    wire::Class,
};
use cairn_reactor::{now, sleep};
use futures_util::{StreamExt, stream};

use super::planner::GcRound;
use crate::{
    chunks::{
        BackgroundError, ChunkClient, ChunkSpec, ChunkWriter, UnitRange, fetch, spans::spans,
    },
    disks::ReadFailure,
    index::{Extent, Index},
    log::SegmentLog,
    map::visit_live,
    meta::Chunk,
    metrics, policy,
    records::{Address, Record},
};

/// Live units are read together with the dead ones between them, up to this many bytes.
const SKIP_MAX_BYTES: u32 = 64 << 10;
const READS_AT_ONCE: usize = 3;
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// This many of a chunk's damaged spans are read unit by unit. Further ones are not moved.
const DAMAGED_SPANS_MAX: u32 = 4;
const PAUSE_MAX: Duration = Duration::from_millis(50);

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
    let left_units = live.values().flatten().map(|wanted| u64::from(wanted.units)).sum();
    let mut mover = BlockMover { log, spec: *spec, writer: None, moves: Vec::new(), left_units };
    for (victim, part) in occupied {
        let Some(mut extents) = live.remove(&part) else { continue };
        extents.sort_unstable_by_key(|wanted| wanted.offset_bytes);
        let chunk = meta.borrow().chunks[&part].clone();
        if let Some(failure) = mover.evacuate(&chunk, &extents).await? {
            unreadable.insert(victim, failure);
        }
    }
    mover.commit().await
}

/// The cold chunk that is being filled, and the moves into it.
struct BlockMover<'a> {
    log: &'a SegmentLog,
    spec: ChunkSpec,
    writer: Option<ChunkWriter<'a>>,
    moves: Vec<Record>,
    left_units: u64,
}

impl BlockMover<'_> {
    /// Moves the live units out of `chunk`. Returns the failure if a unit could not be read.
    async fn evacuate(
        &mut self,
        chunk: &Chunk,
        extents: &[UnitRange],
    ) -> Result<Option<ReadFailure>, BackgroundError> {
        let ChunkClient { cluster, meta } = &self.log.chunks;
        let fetch = async |span: &[UnitRange]| {
            let units = fetch(meta, chunk, span, Class::Gc.into(), false, READ_TIMEOUT).await;
            units.map(Units::into_stored)
        };
        let read = async |span| (span, fetch(span).await);
        let reads = stream::iter(spans(extents, SKIP_MAX_BYTES)).map(read).buffered(READS_AT_ONCE);
        let mut reads = std::pin::pin!(reads);
        let (mut began, mut damaged_spans) = (now(), 0);
        while let Some((span, bytes)) = reads.next().await {
            let units = span.iter().flat_map(UnitRange::each);
            match bytes {
                Ok(bytes) => {
                    for (offset_bytes, _) in units {
                        let start = (offset_bytes - span[0].offset_bytes) as usize;
                        self.move_unit(&bytes[start..start + UNIT_BYTES]).await?;
                    }
                }
                // One lost block must not keep its neighbours where they are.
                Err(ReadFailure::Absent) if damaged_spans < DAMAGED_SPANS_MAX => {
                    damaged_spans += 1;
                    for (offset_bytes, first_block) in units {
                        let one = [UnitRange { offset_bytes, units: 1, first_block }];
                        match fetch(&one).await {
                            Ok(unit) => self.move_unit(&unit).await?,
                            Err(ReadFailure::Absent) => {}
                            Err(failure @ ReadFailure::Unanswered) => return Ok(Some(failure)),
                        }
                    }
                }
                Err(ReadFailure::Absent) => {}
                Err(ReadFailure::Unanswered) => return Ok(Some(ReadFailure::Unanswered)),
            }
            let pause_factor = policy::gc_pause_factor(cluster.free_permille.get());
            if pause_factor > 0 && self.log.map.limits.last_request.get() > began {
                sleep((began.elapsed() * pause_factor).min(PAUSE_MAX)).await;
            }
            began = now();
        }
        Ok((damaged_spans > 0).then_some(ReadFailure::Absent))
    }

    async fn move_unit(&mut self, unit: &[u8]) -> Result<(), BackgroundError> {
        if self.writer.as_ref().is_some_and(ChunkWriter::is_full) {
            self.commit().await?;
        }
        let mut writer = match self.writer.take() {
            Some(writer) => writer,
            None => ChunkWriter::new(&self.log.chunks, self.spec, self.left_units).await?,
        };
        // The acknowledged length belongs to the old chunk, and no parity would cover it.
        let trailer = Trailer::of(unit).with_acknowledged(0);
        let new = writer.push(&unit[..BLOCK_BYTES], trailer).await?;
        self.writer = Some(writer);
        self.left_units -= 1;

        let number = trailer.block;
        let old = Address { chunk: trailer.chunk, offset_bytes: trailer.offset_bytes };
        let after = |at: Address, units: u32| Address {
            offset_bytes: at.offset_bytes + units * UNIT_STRIDE,
            ..at
        };
        match self.moves.last_mut() {
            Some(Record::Move { block, blocks, from, to })
                if (*block + *blocks, after(*from, *blocks), after(*to, *blocks))
                    == (number, old, new) =>
            {
                *blocks += 1;
            }
            _ => self.moves.push(Record::Move { block: number, blocks: 1, from: old, to: new }),
        }
        Ok(())
    }

    /// Seals the cold chunk, and only then logs the moves, so that no log names an unsealed one.
    async fn commit(&mut self) -> Result<(), BackgroundError> {
        let Some(mut writer) = self.writer.take() else { return Ok(()) };
        writer.flush().await?;
        let (_, bytes) = writer.finish();
        self.log.chunks.meta.commit_seals().await?;
        self.log.append_records(std::mem::take(&mut self.moves)).await?;
        metrics::GC_MOVED_BYTES.inc_by(bytes);
        Ok(())
    }
}
