//! Stores the index in chunks, which bounds replay, lets pages be paged out, and lets chunks without
//! live blocks be freed.
//!
//! A checkpoint counts the units of every page, and then writes a root and the pages that have
//! changed. The others stay in the chunks of earlier checkpoints, while those are mostly in use.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use cairn_protocol::{
    ChunkId, Level,
    pb::{self, ChunkPurpose},
};

use super::{
    SegmentMap,
    stored::{CheckpointChunks, CheckpointWriter, data_bytes},
    walk::PageWalk,
};
use crate::{
    chunks::{BackgroundError, ChunkSpec},
    index::{
        Index, PageAddress,
        codec::{self, RootEntry},
    },
    meta::Chunk,
    metrics,
};

/// What the pages of an image amount to.
#[derive(Default)]
struct Contents {
    /// By slot.
    live_units: Vec<u32>,
    /// Those that are not empty, in order, and not yet with their addresses.
    pages: Vec<RootEntry>,
    /// The stored copies that are still right.
    unchanged: BTreeMap<u32, PageAddress>,
}

/// Stores the index, which must be exactly the log up to `covers_position`, and releases the chunks
/// that are then dead. `least_copies` is told whether there are any.
pub async fn take_checkpoint(
    map: &SegmentMap,
    covers_position: u64,
    least_copies: impl FnOnce(bool) -> usize,
) -> Result<(), BackgroundError> {
    let (meta, mut image) = (&map.chunks.meta, map.index_mut().image());
    // Chunks that are finished later hold blocks that the image does not have.
    let finished = meta.borrow().finished_chunks();
    let mut contents = measure(map, &mut image).await?;
    let live = image.by_chunk(&contents.live_units);
    let is_used = |c: &&Rc<Chunk>| live.contains_key(&c.id) || Rc::strong_count(&c.readers) > 1;
    let used: BTreeSet<_> = finished.iter().filter(is_used).map(|chunk| chunk.id).collect();
    let is_dead = |c: &&Rc<Chunk>| c.group_members().all(|id| !used.contains(&id));
    let dead: Vec<ChunkId> = finished.iter().filter(is_dead).map(|chunk| chunk.id).collect();
    dead.iter().for_each(|&chunk| image.release(chunk));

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
    let is_paged = map.chunks.cluster.masters.level().get() >= Level(2)
        || image.pages.entries(0..u32::MAX).any(|(_, entry)| entry.stored().is_some());
    let chunks = if is_paged {
        write_changes(map, &mut image, &mut contents, spec).await?
    } else {
        let bytes = codec::v1::encode(&image);
        let total_bytes = bytes.len() as u64;
        let mut writer =
            CheckpointWriter::new(&map.chunks, spec, image.sequence, total_bytes, true);
        writer.write(&bytes).await?;
        writer.finish().await?
    };
    let ids = |chunks: &[ChunkId]| chunks.iter().map(|chunk| chunk.0).collect();
    let (chunks, release) = (ids(&chunks), ids(&dead));
    let checkpoint = Some(pb::CommitCheckpoint { chunks, covers_position, release });
    meta.update(pb::UpdateSegment { checkpoint, ..Default::default() }).await?;

    // There is no await from the commit to here, so no reader takes a replaced page for a lost one.
    let (chunks, pages) = (CheckpointChunks::of(meta), contents.pages.iter().filter(|_| is_paged));
    let stored = pages.map(|page| (page.number, chunks.locate(page))).collect();
    map.index_mut().pages.rebase(image.pages, &stored);
    dead.iter().for_each(|&chunk| map.index_mut().release(chunk));
    map.checkpoint_replaced();
    metrics::CHECKPOINTS.inc();
    Ok(())
}

/// Goes through every page of the image, and fails if one cannot be read.
async fn measure(map: &SegmentMap, image: &mut Index) -> Result<Contents, BackgroundError> {
    let (mut contents, mut walk) = (Contents::default(), PageWalk::background(&map.chunks));
    while let Some((number, stored)) = walk.next(|| &*image, |_, _| true).await? {
        // The index's own count of the page may rest on the stored copy that is about to go.
        let is_stale = map.index().pages.entry(number).is_some_and(|entry| !entry.is_counted());
        if let Some(stored) = stored.as_ref().filter(|page| is_stale && !page.is_lost()) {
            map.index_mut().pages.recount(number, stored.clone());
        }
        let page = image.pages.current(number, stored);
        map.check_page(number, &page)?;
        if page.is_empty() {
            continue;
        }
        page.count_units(&mut contents.live_units);
        let entry = image.pages.entry(number).expect("the image does not change");
        let length_bytes = codec::page_bytes(&page);
        // A page that has lost a deleted snapshot's blocks is shorter.
        let stored =
            entry.stored().filter(|at| !entry.is_dirty() && at.length_bytes == length_bytes);
        contents.unchanged.extend(stored.map(|at| (number, at)));
        contents.pages.push(RootEntry {
            number,
            changed_after: entry.changed_after(),
            mapped_blocks: page.mapped_blocks(),
            length_bytes,
            chunk: ChunkId::NONE,
            offset_bytes: 0,
        });
    }
    Ok(contents)
}

/// Takes the pages out of `unchanged` whose chunks are not worth keeping. Returns the chunks of the
/// rest, in their order.
fn choose_kept(map: &SegmentMap, unchanged: &mut BTreeMap<u32, PageAddress>) -> Vec<ChunkId> {
    let (meta, config) = (&map.chunks.meta, &map.chunks.cluster.config);
    let chunks = CheckpointChunks::of(meta);
    let used_bytes = |pages: &BTreeMap<u32, PageAddress>| {
        let mut used = BTreeMap::<ChunkId, u32>::new();
        for (chunk, bytes) in pages.values().filter_map(|&at| chunks.parts(at)).flatten() {
            *used.entry(chunk.id).or_default() += bytes.end - bytes.start;
        }
        used
    };
    let used = used_bytes(unchanged);
    // Even a short chunk takes an extent, which by default is a quarter of the least chunk.
    let is_worth_keeping = |chunk: &Chunk| {
        let footprint_bytes = u64::from(data_bytes(chunk).max(config.chunk_min_bytes / 4));
        let least_bytes = footprint_bytes * u64::from(config.checkpoint_keep_permille) / 1000;
        u64::from(used[&chunk.id]) >= least_bytes && !meta.is_damaged(chunk)
    };
    unchanged.retain(|_, &mut at| {
        chunks.parts(at).is_some_and(|parts| parts.iter().all(|(chunk, _)| is_worth_keeping(chunk)))
    });
    let used = used_bytes(unchanged);
    meta.borrow().checkpoint.iter().copied().filter(|id| used.contains_key(id)).collect()
}

/// Writes the root and the pages that cannot stay where they are, and gives every page its address.
/// Returns all the chunks of the new checkpoint.
async fn write_changes(
    map: &SegmentMap,
    image: &mut Index,
    Contents { live_units, pages, unchanged }: &mut Contents,
    spec: ChunkSpec,
) -> Result<Vec<ChunkId>, BackgroundError> {
    let kept = choose_kept(map, unchanged);
    let (mut end_bytes, mut to_write) = (codec::root_bytes(image, pages.len()), BTreeMap::new());
    for page in pages.iter_mut() {
        if let Some(at) = unchanged.get(&page.number) {
            (page.chunk, page.offset_bytes) = (at.chunk, at.offset_bytes.into());
        } else {
            page.offset_bytes = end_bytes;
            end_bytes += u64::from(page.length_bytes);
            to_write.insert(page.number, page.length_bytes);
        }
    }
    let mut writer = CheckpointWriter::new(&map.chunks, spec, image.sequence, end_bytes, false);
    writer.write(&codec::encode_root(image, live_units, pages)).await?;
    let mut walk = PageWalk::background(&map.chunks);
    while let Some((number, stored)) =
        walk.next(|| &*image, |it, _| to_write.contains_key(&it)).await?
    {
        let Some(&length_bytes) = to_write.get(&number) else { continue };
        let page = image.pages.current(number, stored);
        map.check_page(number, &page)?;
        let bytes = codec::encode_page(number, &page);
        assert_eq!(bytes.len(), length_bytes as usize, "the image does not change");
        writer.write(&bytes).await?;
    }
    metrics::INDEX_PAGES_KEPT.inc_by(unchanged.len() as u64);
    Ok([writer.finish().await?, kept].concat())
}
