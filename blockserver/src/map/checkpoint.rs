//! Stores the index in chunks, which bounds replay and lets chunks without live blocks be freed.

use std::{collections::BTreeSet, rc::Rc};

use cairn_protocol::{
    BLOCK_BYTES, ChunkId, crc32c,
    pb::{self, ChunkPurpose},
    unit::{Kind, Trailer, UNIT_BYTES, UnknownUnit},
};

use super::SegmentMap;
use crate::{
    FormatError,
    chunks::{BackgroundError, ChunkClient, ChunkSpec, ChunkWriter, UnitRange},
    index::{Index, codec, count_live},
    meta::{Chunk, Closed},
    metrics,
};

/// The most units in one read of a checkpoint.
const READ_UNITS: u32 = 512;

/// Why a segment's index could not be loaded.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(transparent)]
    Closed(#[from] Closed),
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error(transparent)]
    Unit(#[from] UnknownUnit),
}

/// Stores the index, which must be exactly the log up to `covers_position`, and releases the chunks
/// that are then dead. `least_copies` is told whether there are any.
pub async fn take_checkpoint(
    map: &SegmentMap,
    covers_position: u64,
    least_copies: impl FnOnce(bool) -> usize,
) -> Result<(), BackgroundError> {
    let (meta, mut image) = (map.chunks.meta(), map.index().clone());
    // Chunks that are finished later hold blocks that the image does not have.
    let finished = meta.borrow().finished_chunks();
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
    let from_reserve = !dead.is_empty() || meta.borrow().history_lost;
    let least_copies = least_copies(!dead.is_empty());
    let spec =
        ChunkSpec { purpose: ChunkPurpose::Checkpoint, scheme: None, from_reserve, least_copies };
    let mut writers = Vec::new();
    let mut blocks = (0..).zip(bytes.chunks(BLOCK_BYTES));
    let mut left = (bytes.len() / BLOCK_BYTES) as u64;
    while left > 0 {
        let mut writer = ChunkWriter::new(&map.chunks, spec, left).await?;
        while !writer.is_full()
            && let Some((number, data)) = blocks.next()
        {
            let trailer = Trailer::new(Kind::Checkpoint, number, sequence, crc32c(data));
            writer.push(data, trailer).await?;
            left -= 1;
        }
        writer.flush().await?;
        writers.push(writer);
    }
    // Only a checkpoint releases a sealed chunk, so one that fails must have sealed none.
    let chunks = writers.into_iter().map(|writer| writer.finish().0.id.0).collect();
    let release = dead.iter().map(|chunk| chunk.0).collect();
    let checkpoint = Some(pb::CommitCheckpoint { chunks, covers_position, release });
    meta.update(pb::UpdateSegment { checkpoint, ..Default::default() }).await?;
    dead.iter().for_each(|&chunk| map.index_mut().release(chunk));
    metrics::CHECKPOINTS.inc();
    Ok(())
}

/// The index at the checkpoint: empty if there has been none, `None` if part of it is lost.
pub async fn read_checkpoint(chunks: &ChunkClient) -> Result<Option<Index>, LoadError> {
    let ids = chunks.meta().borrow().checkpoint.clone();
    if ids.is_empty() {
        return Ok(Some(Index::default()));
    }
    let (mut bytes, mut first_block) = (Vec::new(), 0);
    for id in ids {
        let Some(chunk) = chunks.meta().borrow().chunks.get(&id).cloned() else {
            return Ok(None);
        };
        // The first unit of an append says how many follow.
        let mut offset_bytes = 0;
        while offset_bytes < chunk.length_bytes.get() {
            let first = UnitRange { offset_bytes, units: 1, first_block };
            let Some(unit) = chunks.read(id, first).await? else {
                return Ok(None);
            };
            Trailer::of(&unit).kind()?;
            let units = (u32::from(Trailer::of(&unit).following) + 1).min(READ_UNITS);
            let Some(read) = chunks.read(id, UnitRange { units, ..first }).await? else {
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
