//! Stores the index in chunks, which bounds replay and lets chunks without live blocks be freed.

use std::{collections::BTreeSet, rc::Rc};

use cairn_protocol::{
    BLOCK_BYTES, ChunkId, crc32c,
    pb::{self, ChunkPurpose},
    unit::{Kind, Trailer},
};

use super::SegmentMap;
use crate::{
    chunks::{BackgroundError, ChunkSpec, ChunkWriter},
    index::{codec, count_live},
    meta::Chunk,
    metrics,
};

/// Stores the index, which must be exactly the log up to `covers_position`, and releases the chunks
/// that are then dead. `least_copies` is told whether there are any.
pub async fn take_checkpoint(
    map: &SegmentMap,
    covers_position: u64,
    least_copies: impl FnOnce(bool) -> usize,
) -> Result<(), BackgroundError> {
    let (meta, mut image) = (&map.chunks.meta, map.index().clone());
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
    let spec = ChunkSpec {
        purpose: ChunkPurpose::Checkpoint,
        scheme: None,
        from_reserve,
        least_copies,
        packed: false,
    };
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
