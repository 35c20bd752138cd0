//! Tests of the index and its checkpoints against a simple model.

use std::collections::BTreeSet;

use cairn_protocol::unit::UNIT_STRIDE;
use fastrand::Rng;

use super::*;
use crate::{format_error::FormatError, records::Address};

const BLOCKS: u32 = 3000;

type Model = BTreeMap<u32, (ChunkId, u32)>;

fn contents(index: &Index, snapshot: SnapshotId) -> Model {
    let mut found = Model::new();
    index.version(snapshot).unwrap().map.visit(0..BLOCKS, |extent| {
        for nth in 0..extent.blocks {
            let place = (index.chunk(extent.place.slot), extent.place.plus(nth).offset_bytes);
            assert_eq!(found.insert(extent.block + nth, place), None);
        }
    });
    found
}

/// An index after random changes, and what each version should hold.
fn exercise(rng: &mut Rng) -> (Index, BTreeMap<SnapshotId, Model>) {
    let mut index = Index::default();
    let mut models = BTreeMap::from([(SnapshotId::NONE, Model::new())]);
    let mut written = Vec::new();
    for step in 1..300 {
        let block = rng.u32(..BLOCKS);
        let longest = if rng.bool() { 4 } else { 500 };
        let blocks = rng.u32(1..=longest).min(BLOCKS - block);
        let to = Address { chunk: ChunkId(step), offset_bytes: rng.u32(..3 << 20) * 16 };
        let head = models.get_mut(&SnapshotId::NONE).unwrap();
        match rng.u32(..20) {
            0 => {
                let copy = head.clone();
                models.insert(SnapshotId(step), copy);
                index.apply(&Record::Cut { snapshot: SnapshotId(step) });
            }
            1..5 => {
                head.retain(|held, _| !(block..block + blocks).contains(held));
                index.apply(&Record::Trim { block, blocks });
            }
            5..10 if !written.is_empty() => {
                let (block, blocks, from): (u32, u32, Address) =
                    written[rng.usize(..written.len())];
                for (model, nth) in models.values_mut().zip(std::iter::repeat(0..blocks)) {
                    for nth in nth {
                        let old = (from.chunk, from.offset_bytes + nth * UNIT_STRIDE);
                        if model.get(&(block + nth)) == Some(&old) {
                            model.insert(
                                block + nth,
                                (to.chunk, to.offset_bytes + nth * UNIT_STRIDE),
                            );
                        }
                    }
                }
                index.apply(&Record::Move { block, blocks, from, to });
            }
            _ => {
                for nth in 0..blocks {
                    let offset_bytes = to.offset_bytes + nth * UNIT_STRIDE;
                    head.insert(block + nth, (to.chunk, offset_bytes));
                }
                index.write(block..block + blocks, to.chunk, to.offset_bytes);
                written.push((block, blocks, to));
            }
        }
    }
    (index, models)
}

#[test]
fn every_version_follows_its_model() {
    for seed in 0..10 {
        let (index, models) = exercise(&mut Rng::with_seed(seed));
        for (&snapshot, model) in &models {
            assert_eq!(&contents(&index, snapshot), model, "seed {seed}");
            assert_eq!(index.version(snapshot).unwrap().map.mapped_blocks() as usize, model.len());
        }
    }
}

#[test]
fn the_liveness_scan_counts_each_needed_unit_once() {
    for seed in 0..10 {
        let (index, models) = exercise(&mut Rng::with_seed(seed));
        let needed: BTreeSet<_> = models.values().flatten().map(|(b, p)| (*b, *p)).collect();
        let mut counted = Vec::new();
        let mut page = Some(0);
        while let Some(number) = page {
            page = liveness::visit_page(&index, number, |extent| {
                let chunk = index.chunk(extent.place.slot);
                let unit = |nth| (extent.block + nth, (chunk, extent.place.plus(nth).offset_bytes));
                counted.extend((0..extent.blocks).map(unit));
            });
        }
        counted.sort_unstable();
        assert!(counted.iter().eq(&needed), "seed {seed}");
    }
}

#[test]
fn runs_list_what_differs() {
    let (index, models) = exercise(&mut Rng::with_seed(3));
    let (head, (&snapshot, base)) = (&models[&SnapshotId::NONE], models.last_key_value().unwrap());
    let (runs, covered) = index.head().runs(index.version(snapshot).unwrap(), 100..2900);
    let listed = runs.iter().flat_map(|run| {
        (run.first_block..run.first_block + run.blocks).map(|block| (block, run.data == 1))
    });
    let differing = (100..2900).filter(|block| head.get(block) != base.get(block));
    assert!(
        !runs.is_empty() && listed.eq(differing.map(|block| (block, head.contains_key(&block))))
    );
    assert_eq!(covered, 2800);
}

#[test]
fn a_checkpoint_restores_the_index_and_its_sharing() {
    let (index, _) = exercise(&mut Rng::with_seed(4));
    let bytes = codec::encode(&index);
    let loaded = codec::decode(&bytes).unwrap();
    assert_eq!(loaded, index);
    assert_eq!(codec::encode(&loaded), bytes);
}

#[test]
fn the_checkpoint_layout_is_fixed() {
    let mut index = Index::default();
    index.write(1025..1028, ChunkId(9), 4096);
    let mut expected = b"CAIRNIDX\x01\0\0\0\x01\0\0\0".to_vec();
    expected.extend([0; 16]);
    expected.extend([1, 0, 0, 0, 1, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0]);
    expected.extend([1, 0, 0, 0, 1, 8, 0, 0, 0, 4, 0]);
    expected.extend([0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0]);
    assert_eq!(codec::encode(&index), expected);
    expected[8] = 2;
    assert_eq!(codec::decode(&expected), Err(FormatError::Version("checkpoint", 2)));
}

#[test]
fn mangled_checkpoints_never_panic() {
    let mut rng = Rng::with_seed(5);
    let bytes = codec::encode(&exercise(&mut rng).0);
    for _ in 0..300 {
        assert!(codec::decode(&bytes[..rng.usize(..bytes.len())]).is_err());
        let mut mangled = bytes.clone();
        mangled[rng.usize(..bytes.len())] = rng.u8(..);
        if let Ok(index) = codec::decode(&mangled) {
            assert!(index.memory_bytes() < 10 * bytes.len());
        }
    }
}

#[test]
fn memory_is_eight_bytes_a_random_block_and_far_less_for_a_run() {
    let (mut random, mut sequential) = (Index::default(), Index::default());
    assert_eq!(random.memory_bytes(), 0);
    let mut rng = Rng::with_seed(6);
    // An eighth of the space is written, as with 4 GiB in a segment of 32.
    for nth in 0..1 << 17 {
        let block = rng.u32(..1 << 20);
        random.write(block..block + 1, ChunkId(1 + u64::from(nth / 8192)), nth % 8192 * 8192);
        sequential.write(
            nth..nth + 1,
            ChunkId(1 + u64::from(nth / 8192)),
            nth % 8192 * UNIT_STRIDE,
        );
    }
    assert!(random.memory_bytes() <= 8 * random.head().map.mapped_blocks() as usize);
    assert!(sequential.memory_bytes() <= (1 << 17) / 6);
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
    assert_eq!([0, 1].map(|block| index.head().map.get(block).is_some()), [true, false]);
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
    let certain: Vec<_> =
        (0..BLOCKS).filter(|&b| !index.head().suspect.touches(b..b + 1)).collect();
    assert_eq!(certain, [2, 7, 8]);
    assert!(index.version(SnapshotId(1)).unwrap().suspect.is_empty());

    index.accept_loss(&[ChunkId(2)]);
    assert!(!index.has_suspect_blocks());
    assert!(contents(&index, SnapshotId::NONE).keys().eq(&[0, 1, 2, 3]));
    index.revert(SnapshotId(2), BLOCKS);
    assert!(index.has_suspect_blocks());
}
