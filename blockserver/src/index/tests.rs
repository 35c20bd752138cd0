//! Tests of a resident index against a simple model. The map's tests page it.

use cairn_protocol::unit::UNIT_STRIDE;
use fastrand::Rng;

use super::{
    model::{Contents, Model},
    *,
};
use crate::format_error::FormatError;

const BLOCKS: u32 = 3000;

fn contents(index: &Index, snapshot: SnapshotId) -> Contents {
    let mut found = vec![None; BLOCKS as usize];
    assert!(index.pages.visit(index.version(snapshot).unwrap().generation, 0..BLOCKS, |extent| {
        for nth in 0..extent.blocks {
            let place = (index.chunk(extent.place.slot), extent.place.plus(nth).offset_bytes);
            assert_eq!(found[(extent.block + nth) as usize].replace(place), None);
        }
    }));
    found
}

fn mapped(index: &Index) -> Vec<u32> {
    let blocks = (0..).zip(contents(index, SnapshotId::NONE));
    blocks.filter_map(|(block, place)| place.map(|_| block)).collect()
}

fn exercise(seed: u64) -> (Index, Model) {
    let (mut index, mut model) = (Index::default(), Model::new(seed, BLOCKS));
    (0..300).for_each(|_| model.step(&mut index, BLOCKS));
    (index, model)
}

/// Also makes every page let go of deleted snapshots.
fn count(index: &mut Index) -> BTreeMap<ChunkId, u32> {
    index.pages.begin_count();
    for number in index.pages.entries(0..u32::MAX).map(|it| it.0).collect::<Vec<_>>() {
        index.pages.count_page(number);
    }
    let by_slot = index.pages.end_count();
    index.by_chunk(&by_slot)
}

fn assert_follows(index: &Index, model: &Model) {
    for (&snapshot, expected) in &model.versions {
        assert!(contents(index, snapshot) == *expected, "{snapshot:?}");
    }
    assert_eq!(index.pages.totals().mapped_blocks, mapped(index).len());
}

#[test]
fn every_version_follows_its_model_and_each_needed_unit_counts_once() {
    for seed in 0..20 {
        let (mut index, model) = exercise(seed);
        assert_follows(&index, &model);
        assert_eq!(count(&mut index), model.live_by_chunk(), "seed {seed}");
        assert_follows(&index, &model);
    }
}

#[test]
fn single_blocks_follow_their_model_in_a_page_that_fills_up() {
    let (mut index, mut model) = (Index::default(), Model::new(1, BLOCKS));
    for step in 0..6000 {
        let block = model.rng.u32(..1100);
        model.write(&mut index, block, 1);
        if step % 500 == 0 {
            assert_follows(&index, &model);
        }
    }
    assert_follows(&index, &model);
}

#[test]
fn a_checkpoint_of_version_1_restores_an_index_that_goes_on_as_before() {
    for seed in 0..10 {
        let (mut index, mut model) = exercise(seed);
        count(&mut index);
        let mut loaded = codec::v1::decode(&codec::v1::encode(&index)).unwrap();
        assert_follows(&loaded, &model);
        (0..100).for_each(|_| model.step(&mut loaded, BLOCKS));
        assert_follows(&loaded, &model);
        assert_eq!(count(&mut loaded), model.live_by_chunk(), "seed {seed}");
    }
}

#[test]
fn a_checkpoint_of_a_later_version_or_cut_short_is_refused() {
    let mut bytes = codec::v1::encode(&exercise(5).0);
    let mut rng = Rng::with_seed(5);
    for _ in 0..100 {
        assert!(codec::v1::decode(&bytes[..rng.usize(..bytes.len())]).is_err());
    }
    bytes[8] = 3;
    assert_eq!(codec::opening(&bytes), Err(FormatError::Version("checkpoint", 3)));
}

/// Writes one block to a unit of its own.
fn write_nth(index: &mut Index, block: u32, nth: u32) {
    index.write(block..block + 1, ChunkId(1 + u64::from(nth / 8192)), nth % 8192 * 8192);
}

#[test]
fn memory_is_nine_bytes_a_random_block_and_far_less_for_a_run() {
    let (mut random, mut sequential) = (Index::default(), Index::default());
    assert_eq!(random.memory_bytes(), 0);
    let mut rng = Rng::with_seed(6);
    // A quarter of the space is written, as with 8 GiB in a segment of 32.
    for nth in 0..1 << 17 {
        write_nth(&mut random, rng.u32(..1 << 19), nth);
        let chunk = ChunkId(1 + u64::from(nth / 8192));
        sequential.write(nth..nth + 1, chunk, nth % 8192 * UNIT_STRIDE);
    }
    assert!(random.memory_bytes() <= 9 * random.pages.totals().mapped_blocks);
    assert!(sequential.memory_bytes() <= (1 << 17) * 3 / 10);
    random.apply(&Record::Trim { block: 0, blocks: 1 << 19 });
    assert_eq!(random.pages.totals().memory_bytes, 0);
}

#[test]
fn snapshots_cost_what_changed_between_them_and_deleting_them_gives_it_back() {
    const SCATTERED: u32 = 1 << 17;
    let (mut index, mut rng) = (Index::default(), Rng::with_seed(7));
    (0..SCATTERED).for_each(|nth| write_nth(&mut index, nth * 7919 % SCATTERED, nth));
    let stored_bytes = |index: &mut Index| -> u32 {
        (0..128).map(|number| codec::page_bytes(&index.pages.current(number, None))).sum()
    };
    let before = (index.pages.totals().memory_bytes, stored_bytes(&mut index));
    for nth in 0..300 * 64 {
        if nth % 64 == 0 {
            index.apply(&Record::Cut { snapshot: SnapshotId(1 + u64::from(nth)) });
        }
        write_nth(&mut index, rng.u32(..SCATTERED), SCATTERED + nth);
    }
    assert!(index.pages.totals().memory_bytes - before.0 <= 300 * 64 * 110);
    assert!(stored_bytes(&mut index) - before.1 <= 300 * 64 * 15);
    index.retain_snapshots(|_| false);
    assert_eq!(count(&mut index).values().sum::<u32>(), SCATTERED);
    assert_eq!((index.pages.totals().memory_bytes, stored_bytes(&mut index)), before);
}

#[test]
fn a_snapshot_whose_cut_is_lost_never_gets_later_writes() {
    let (lost, found) = (SnapshotId(1), SnapshotId(2));
    let mut index = Index::default();
    index.write(0..1, ChunkId(1), 0);
    index.mark_cuts_suspect(&[lost, found], BLOCKS);
    index.mark_all_suspect(BLOCKS);
    index.write(1..2, ChunkId(3), 0);
    index.apply(&Record::Cut { snapshot: found });
    assert!(index.version(lost).unwrap().suspect.touches(1..2));
    assert!(!index.version(found).unwrap().suspect.touches(1..2));
    index.accept_loss(&[]);
    index.revert(lost, BLOCKS);
    assert!(!index.has_suspect_blocks());
    assert_eq!(mapped(&index), [0]);
}

#[test]
fn a_gap_makes_blocks_suspect_until_they_are_rewritten_or_the_loss_is_accepted() {
    let mut index = Index::default();
    index.write(0..4, ChunkId(1), 0);
    index.write(4..6, ChunkId(2), 0);
    index.apply(&Record::Cut { snapshot: SnapshotId(1) });
    index.mark_all_suspect(BLOCKS);
    index.write(2..3, ChunkId(3), 0);
    index.apply(&Record::Trim { block: 7, blocks: 2 });
    let certain: Vec<_> = (0..BLOCKS).filter(|&b| !index.head.suspect.touches(b..b + 1)).collect();
    assert_eq!(certain, [2, 7, 8]);
    assert!(index.version(SnapshotId(1)).unwrap().suspect.is_empty());

    index.accept_loss(&[ChunkId(2)]);
    assert!(!index.has_suspect_blocks());
    assert_eq!(mapped(&index), [0, 1, 2, 3]);
    index.revert(SnapshotId(2), BLOCKS);
    assert!(index.has_suspect_blocks());
}
