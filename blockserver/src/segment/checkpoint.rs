//! Stores the index in chunks, which bounds replay and lets chunks without live blocks be freed.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use cairn_protocol::{
    BLOCK_BYTES, ChunkId, crc32c,
    pb::{self, ChunkPurpose, log_entry::Step},
    unit::{Kind, Trailer, UNIT_BYTES},
    wire::Priority,
};
use cairn_reactor::yield_now;

use super::{
    Segment,
    chunk_writer::{BackgroundError, ChunkSpec, ChunkWriter},
    fetch::UnitRange,
    meta::{Chunk, ChunkState},
    replay::LoadError,
};
use crate::{
    index::{Extent, Index, codec},
    metrics,
};

/// The most units in one read of a checkpoint.
const READ_UNITS: u32 = 512;

/// Calls `visit` with every live extent, letting other tasks run in between. The index is asked
/// for afresh each time, so it may change meanwhile.
pub async fn visit_live<I: std::ops::Deref<Target = Index>>(
    index: impl Fn() -> I,
    mut visit: impl FnMut(&Index, Extent),
) {
    const EXTENTS_PER_YIELD: u32 = 16_384;
    let mut page = Some(0);
    while page.is_some() {
        {
            let (index, mut extents) = (index(), 0);
            while let Some(number) = page.filter(|_| extents < EXTENTS_PER_YIELD) {
                page = index.visit_live(number, |extent| {
                    extents += 1;
                    visit(&index, extent);
                });
            }
        }
        yield_now().await;
    }
}

/// The live units of each chunk that has any.
pub async fn count_live<I: std::ops::Deref<Target = Index>>(
    index: impl Fn() -> I,
) -> BTreeMap<ChunkId, u32> {
    let mut by_slot: Vec<(ChunkId, u32)> = Vec::new();
    visit_live(index, |index, extent| {
        let slot = usize::from(extent.place.slot);
        by_slot.resize(by_slot.len().max(slot + 1), (ChunkId::NONE, 0));
        by_slot[slot] = (index.chunk(extent.place.slot), by_slot[slot].1 + extent.blocks);
    })
    .await;
    by_slot.into_iter().filter(|&(_, units)| units > 0).collect()
}

impl Segment {
    /// Whether a checkpoint should replace the log: it is long, has a rollback or an accepted loss,
    /// or has lost a chunk.
    pub(super) fn checkpoint_is_due(&self) -> bool {
        const STEPS_MAX: usize = 48;
        // Losing a log chunk makes all earlier blocks suspect, so an idle log is kept short.
        const IDLE_STEPS_MAX: usize = 6;
        let meta = self.meta.borrow();
        let finished = meta.log_chunks().filter(|chunk| chunk.is_finished());
        let log_bytes: u64 = finished.map(|chunk| u64::from(chunk.length_bytes.get())).sum();
        let is_due = log_bytes >= self.config().replay_bytes.max(8 * meta.checkpoint_bytes())
            || meta.log.len() >= STEPS_MAX
            || meta.log.len() >= IDLE_STEPS_MAX
                && log_bytes > meta.checkpoint_bytes()
                && self.is_idle()
            || meta.log.values().any(|step| !matches!(step, Step::Chunk(_)))
            || meta.history_lost;
        is_due && self.can_checkpoint(false)
    }

    /// A checkpoint would discard the log around a gap, which a returning disk might yet fill.
    pub(super) fn has_gap(&self) -> bool {
        self.index().has_suspect_blocks()
            || self.meta.borrow().log_chunks().any(|chunk| chunk.state.get() == ChunkState::Lost)
    }

    pub(super) async fn checkpoint(&self) -> Result<(), BackgroundError> {
        self.roll().await?;
        let mut image = self.index().clone();
        let covers_position = self.log.borrow().used_position;
        // Chunks that are finished later hold blocks that the image does not have.
        let finished: Vec<Rc<Chunk>> = {
            let meta = self.meta.borrow();
            let is_done = |c: &&Rc<Chunk>| c.is_finished() && !meta.checkpoint.contains(&c.id);
            meta.chunks.values().filter(is_done).cloned().collect()
        };
        let live = count_live(|| &image).await;
        let is_used = |c: &&Rc<Chunk>| live.contains_key(&c.id) || Rc::strong_count(&c.readers) > 1;
        let used: BTreeSet<_> = finished.iter().filter(is_used).map(|chunk| chunk.id).collect();
        let is_dead = |c: &&Rc<Chunk>| c.group_members().all(|id| !used.contains(&id));
        let dead: Vec<ChunkId> = finished.iter().filter(is_dead).map(|chunk| chunk.id).collect();
        dead.iter().for_each(|&chunk| image.release(chunk));
        let (sequence, mut bytes) = (image.sequence, codec::encode(&image));
        drop(image);
        bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES), 0);

        // Otherwise many segments' first checkpoints would use up the reserve, and free nothing.
        let from_reserve = !dead.is_empty() || self.meta.borrow().history_lost;
        let least_copies = self.copies_to_checkpoint(!dead.is_empty());
        let mut writers = Vec::new();
        let mut blocks = (0..).zip(bytes.chunks(BLOCK_BYTES));
        let mut left = (bytes.len() / BLOCK_BYTES) as u64;
        while left > 0 {
            let spec = ChunkSpec {
                purpose: ChunkPurpose::Checkpoint,
                scheme: None,
                from_reserve,
                least_copies,
            };
            let mut writer = ChunkWriter::new(self, spec, left).await?;
            while !writer.is_full()
                && let Some((number, data)) = blocks.next()
            {
                writer
                    .push(data, Trailer::new(Kind::Checkpoint, number, sequence, crc32c(data)))
                    .await?;
                left -= 1;
            }
            writer.flush().await?;
            writers.push(writer);
        }
        // Only a checkpoint releases a sealed chunk, so one that fails must have sealed none.
        let chunks = writers.into_iter().map(|writer| writer.finish().0.id.0).collect();
        let release = dead.iter().map(|chunk| chunk.0).collect();
        let checkpoint = Some(pb::CommitCheckpoint { chunks, covers_position, release });
        self.update(pb::UpdateSegment { checkpoint, ..Default::default() }).await?;
        dead.iter().for_each(|&chunk| self.index_mut().release(chunk));
        metrics::CHECKPOINTS.inc();
        Ok(())
    }

    /// The index at the checkpoint: empty if there has been none, `None` if part of it is lost.
    pub(super) async fn read_checkpoint(&self) -> Result<Option<Index>, LoadError> {
        let ids = self.meta.borrow().checkpoint.clone();
        if ids.is_empty() {
            return Ok(Some(Index::default()));
        }
        let (mut bytes, mut first_block) = (Vec::new(), 0);
        let priority = Priority::default();
        for id in ids {
            let Some(chunk) = self.meta.borrow().chunks.get(&id).cloned() else {
                return Ok(None);
            };
            // The first unit of an append says how many follow.
            let mut offset_bytes = 0;
            while offset_bytes < chunk.length_bytes.get() {
                let first = UnitRange { offset_bytes, units: 1, first_block };
                let Some(unit) = self.fetch_stored(&chunk, &[first], priority).await? else {
                    return Ok(None);
                };
                Trailer::of(&unit).kind()?;
                let units = (u32::from(Trailer::of(&unit).following) + 1).min(READ_UNITS);
                let all = [UnitRange { units, ..first }];
                let Some(read) = self.fetch_stored(&chunk, &all, priority).await? else {
                    return Ok(None);
                };
                for unit in read.chunks(UNIT_BYTES) {
                    bytes.extend_from_slice(&unit[..BLOCK_BYTES]);
                    offset_bytes = Trailer::of(unit).next_offset_bytes(chunk.alignment_bytes);
                }
                first_block += units;
            }
        }
        Ok(Some(codec::decode(&bytes)?))
    }
}
