//! Tests of an index that is paged, at level 2.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use cairn_protocol::{
    ChunkId, DiskId, Level, SnapshotId,
    pb::{self, log_entry::Step},
    unit::UNIT_STRIDE,
    wire::{self, Code},
};
use cairn_reactor::{sleep, timeout, yield_now};
use futures_util::future::join;

use super::{tests::checkpoint, *};
use crate::{
    gc::{Gc, ScatterScores},
    index::{
        PAGE_BLOCKS,
        model::{Contents, Model},
    },
    stream::Producer,
    testing::{TestCluster, TestLog, run},
};

const BLOCKS: u32 = 8 * PAGE_BLOCKS;
const HEAD: SnapshotId = SnapshotId::NONE;

fn at_level_2(test: impl AsyncFnOnce(&TestCluster)) {
    run(async |cluster| {
        cluster.cluster.masters.level().raise(Level(2));
        test(&cluster).await;
    });
}

fn resident_pages(map: &SegmentMap) -> usize {
    map.index().pages.entries(0..u32::MAX).filter(|(_, it)| it.paged_out().is_none()).count()
}

fn chunk_of_page(map: &SegmentMap, number: u32) -> ChunkId {
    map.index().pages.entry(number).unwrap().stored().unwrap().chunk
}

async fn contents(map: &SegmentMap, snapshot: SnapshotId, from: u32, to: u32) -> Contents {
    let mut found = vec![None; (to - from) as usize];
    for (chunk, units) in map.page_in_and_look_up(snapshot, from..to).await.unwrap() {
        for (offset_bytes, block) in units.each() {
            found[(block - from) as usize] = Some((chunk, offset_bytes));
        }
    }
    found
}

async fn check_a_read(map: &SegmentMap, model: &mut Model) {
    let (snapshot, from) = (model.any_version(), model.rng.u32(..BLOCKS));
    let to = (from + model.rng.u32(1..=256)).min(BLOCKS);
    let expected = &model.versions[&snapshot][from as usize..to as usize];
    assert!(contents(map, snapshot, from, to).await == expected);
}

async fn check_runs(map: &SegmentMap, model: &mut Model) {
    let (snapshot, base) = (model.any_version(), model.any_version());
    let (mut first_block, mut listed) = (100, Vec::new());
    while first_block < BLOCKS {
        let blocks = BLOCKS - first_block;
        let asked = wire::Map { snapshot, base, first_block, blocks, ..Default::default() };
        let (mapped, body) = list_runs(map, asked).await.unwrap();
        for run in wire::items::<wire::Run>(&body.into_contiguous()).unwrap() {
            listed.extend((0..run.blocks).map(|nth| (run.first_block + nth, run.data == 1)));
        }
        first_block += mapped.blocks;
    }
    let place = |version, block: u32| model.versions[&version][block as usize];
    let differs = |&it: &u32| place(snapshot, it) != place(base, it).filter(|_| base != HEAD);
    let expected = (100..BLOCKS).filter(differs).map(|it| (it, place(snapshot, it).is_some()));
    assert!(listed.into_iter().eq(expected));
}

async fn check_everything(map: &SegmentMap, model: &mut Model) {
    assert_eq!(count_live(map).await, model.live_by_chunk());
    assert_eq!(
        map.index().pages.totals().mapped_blocks,
        model.versions[&HEAD].iter().flatten().count()
    );
    let mut visited = Vec::new();
    let visit = visit_live(map, |index, extent| {
        let chunk = index.chunk(extent.place.slot);
        let unit = |nth| (extent.block + nth, (chunk, extent.place.plus(nth).offset_bytes));
        visited.extend((0..extent.blocks).map(unit));
    });
    visit.await.unwrap();
    visited.sort_unstable();
    assert!(visited.iter().eq(&model.live()));
    check_runs(map, model).await;
    for (&snapshot, expected) in &model.versions {
        assert!(contents(map, snapshot, 0, BLOCKS).await == *expected);
    }
}

/// Gives each block of these pages an extent of its own.
fn scatter(map: &SegmentMap, model: &mut Model, pages: u32) {
    for block in (0..pages * PAGE_BLOCKS).rev() {
        model.write(&mut map.index_mut(), block, 1);
    }
}

async fn exercise(test: &TestCluster, seed: u64) {
    let mut model = Model::new(seed, BLOCKS);
    let cache_bytes = *model.rng.choice(&[0, 0, 12 << 10, 40 << 10, 1 << 20]).unwrap();
    test.masters().chunk_max_bytes = model.rng.bool().then_some(28 << 10);
    let mut segment = test.open_log_with_cache(cache_bytes).await;
    (0..1500).for_each(|_| {
        let block = model.rng.u32(..BLOCKS);
        model.write(&mut segment.map.index_mut(), block, 1);
    });
    for round in 0..12 {
        if round == seed % 3 {
            test.cluster.masters.level().raise(Level(2));
        }
        let (map, hot_blocks) = (&*segment.map, *model.rng.choice(&[1500, BLOCKS]).unwrap());
        let action = model.rng.u8(..5);
        let changes = async {
            for _ in 0..model.rng.u32(..30) {
                model.step(&mut map.index_mut(), hot_blocks);
                match model.rng.u8(..4) {
                    0 => check_a_read(map, &mut model).await,
                    1 => map.report_contents(),
                    _ => yield_now().await,
                }
            }
        };
        let background = async {
            match action {
                0 => drop(count_live(map).await),
                // A checkpoint that gives up midway.
                1 => {
                    test.masters().is_down = true;
                    let attempt = take_checkpoint(map, 0, |_| 3);
                    assert!(timeout(Duration::from_millis(10), attempt).await.is_err());
                    test.masters().is_down = false;
                }
                _ => take_checkpoint(map, 0, |_| 3).await.unwrap(),
            }
        };
        join(background, changes).await;
        match model.rng.u8(..6) {
            0 => check_everything(map, &mut model).await,
            1 => assert_eq!(count_live(map).await, model.live_by_chunk()),
            2 => {
                take_checkpoint(map, 0, |_| 3).await.unwrap();
                segment = test.open_log_with_cache(cache_bytes).await;
            }
            _ => {}
        }
    }
    check_everything(&segment.map, &mut model).await;
}

#[test]
fn every_version_follows_its_model_through_paging_and_checkpoints() {
    for seed in 0..30 {
        println!("seed {seed}");
        run(async |test| exercise(&test, seed).await);
    }
}

#[test]
fn a_count_is_exact_while_reads_move_pages_in_and_out() {
    at_level_2(async |test| {
        let (segment, mut model) =
            (test.open_log_with_cache(24 << 10).await, Model::new(1, BLOCKS));
        let map = &*segment.map;
        scatter(map, &mut model, 8);
        take_checkpoint(map, 0, |_| 3).await.unwrap();
        for _ in 0..10 {
            (0..4).for_each(|_| model.step(&mut map.index_mut(), BLOCKS));
            count_live(map).await;
            model.write(&mut map.index_mut(), 3000, 2000);
            let expected = model.live_by_chunk();
            let reads = async {
                for _ in 0..20 {
                    check_a_read(map, &mut model).await;
                }
            };
            assert_eq!(join(count_live(map), reads).await.0, expected);
            assert!(map.memory_bytes() <= 24 << 10 || resident_pages(map) <= 2);
        }
    });
}

#[test]
fn a_checkpoint_writes_the_changed_pages_and_frees_chunks_that_are_mostly_unused() {
    for alignment_bytes in [512, 64 << 10] {
        at_level_2(async |test| {
            test.masters().alignment_bytes = Some(alignment_bytes);
            let (segment, mut model) = (test.open_log().await, Model::new(1, 32 * PAGE_BLOCKS));
            let map = &*segment.map;
            // The snapshots make the checkpoint longer than an append.
            for snapshot in 1..=5 {
                scatter(map, &mut model, 32);
                let cut = crate::records::Record::Cut { snapshot: SnapshotId(snapshot) };
                map.index_mut().batch(ChunkId(1)).apply(&[cut]);
            }
            take_checkpoint(map, 0, |_| 3).await.unwrap();
            let first = chunk_of_page(map, 0);
            model.write(&mut map.index_mut(), 0, 1);
            take_checkpoint(map, 0, |_| 3).await.unwrap();
            // Padding can push the last pages into a second chunk.
            assert!((1..28).all(|number| chunk_of_page(map, number) == first));
            let newest = segment.chunks.meta.chunk(chunk_of_page(map, 0)).unwrap();
            let whole_bytes = segment.chunks.meta.chunk(first).unwrap().length_bytes.get();
            assert!(newest.length_bytes.get() <= whole_bytes / 2);

            let next = test.open_log().await;
            assert!(contents(&next.map, HEAD, 0, 32 * PAGE_BLOCKS).await == model.versions[&HEAD]);
            (0..20).for_each(|it| model.write(&mut next.map.index_mut(), it * PAGE_BLOCKS, 1));
            take_checkpoint(&next.map, 0, |_| 3).await.unwrap();
            assert!(test.masters().chunk(first).is_none());
            assert!(contents(&next.map, HEAD, 0, 32 * PAGE_BLOCKS).await == model.versions[&HEAD]);
        });
    }
}

/// A segment with blocks 0 and 1 of its first two pages written, in a checkpoint.
async fn two_pages(test: &TestCluster, cache_bytes: u64) -> TestLog {
    let segment = test.open_log_with_cache(cache_bytes).await;
    for block in [0, 1, PAGE_BLOCKS, PAGE_BLOCKS + 1] {
        segment.write(block, 1).await.unwrap();
    }
    checkpoint(&segment).await;
    segment
}

#[test]
fn recovery_writes_and_an_unchanged_count_need_no_page() {
    at_level_2(async |test| {
        two_pages(test, 0).await.write(0, 2).await.unwrap();
        let segment @ TestLog { map, .. } = &test.open_log().await;
        assert_eq!(resident_pages(map), 0);
        let counted = count_live(map).await;
        assert_eq!((counted.values().sum::<u32>(), resident_pages(map)), (4, 0));

        let disks = [1, 2, 3].map(DiskId);
        test.disks.borrow_mut().stalled.extend(disks);
        disks.into_iter().for_each(|disk| test.cluster.disks.borrow_mut().penalise(disk));
        assert_eq!(timeout(Duration::from_secs(1), count_live(map)).await.unwrap(), counted);
        segment.write(1, 3).await.unwrap();
        segment.trim(PAGE_BLOCKS).await.unwrap();
        assert!(timeout(Duration::from_secs(5), segment.read(2)).await.is_err());
        assert!(visit_live(map, |_, _| {}).await.is_err() && !map.has_gap());

        test.disks.borrow_mut().resume();
        segment.write_bytes(1, &[9]).await.unwrap();
        assert_eq!(segment.read_from(HEAD, 0).await, Ok(Some([2, 9, 2, 2])));
        assert_eq!(
            (segment.read(1).await, segment.read(PAGE_BLOCKS).await),
            (Ok(Some(3)), Ok(None))
        );
    });
}

#[test]
fn a_cache_with_room_takes_all_pages_and_so_can_replace_a_lost_checkpoint() {
    at_level_2(async |test| {
        two_pages(test, 0).await;
        let segment = test.open_log_with_cache(1 << 20).await;
        count_live(&segment.map).await;
        assert_eq!(resident_pages(&segment.map), 2);
        let lost = chunk_of_page(&segment.map, 0);
        test.disks.borrow_mut().lose(lost);
        test.masters().info.chunks_to_evacuate.push(lost.0);
        segment.chunks.meta.refresh().await.unwrap();
        // Other indexes fill the cache.
        let others = crate::index_cache::Charge { bytes: 1 << 20, ..Default::default() };
        segment.map.limits.index_cache.replace(Default::default(), others);
        segment.map.report_contents();
        assert_eq!(resident_pages(&segment.map), 2);
        checkpoint(&segment).await;
        assert_eq!(resident_pages(&segment.map), 0);
        assert_eq!(test.open_log().await.read(PAGE_BLOCKS).await, Ok(Some(1)));
    });
}

#[test]
fn a_lost_page_fails_its_older_blocks_and_stops_checkpoints_until_the_loss_is_accepted() {
    at_level_2(async |test| {
        // The second page reaches into the second unit of the checkpoint.
        let segment = two_pages(test, 0).await;
        segment.write_bytes(u64::from(PAGE_BLOCKS + 2) * 4096, &[1; 4096]).await.unwrap();
        for block in PAGE_BLOCKS + 4..PAGE_BLOCKS + 640 {
            segment.write(block, 1).await.unwrap();
        }
        segment.trim(1).await.unwrap();
        checkpoint(&segment).await;
        let chunk = chunk_of_page(&segment.map, 1);
        for disk in 1..=3 {
            test.disks.borrow_mut().bytes(disk, chunk)[UNIT_STRIDE as usize] ^= 0xff;
        }
        segment.write(PAGE_BLOCKS, 2).await.unwrap();
        let chunks = |it: &TestCluster| BTreeSet::from_iter(it.masters().info.checkpoint.clone());
        let before = chunks(test);
        assert!(take_checkpoint(&segment.map, 0, |_| 3).await.is_err());
        assert!(segment.map.has_gap() && segment.chunks.meta.usage().has_gap);
        assert_eq!(chunks(test), before);
        let asked = wire::Map { blocks: BLOCKS, ..Default::default() };
        assert_eq!(list_runs(&segment.map, asked).await.err(), Some(Code::Lost));
        assert_eq!(segment.write_bytes(1025 * 4096, &[9]).await, Err(Code::Lost));
        let blocks = [0, 1, PAGE_BLOCKS, PAGE_BLOCKS + 1, PAGE_BLOCKS + 3];
        let lost = Err(Code::Lost);
        for (block, expected) in
            blocks.into_iter().zip([Ok(Some(1)), Ok(None), Ok(Some(2)), lost, lost])
        {
            assert_eq!(segment.read(block).await, expected);
        }

        sleep(Duration::from_secs(1)).await;
        let step = Some(Step::AcceptedLoss(pb::AcceptedLoss::default()));
        test.masters().info.log.push(pb::LogEntry { position: 1 << 20, step });
        let next = test.open_log().await;
        checkpoint(&next).await;
        for (block, expected) in blocks.into_iter().zip([Some(1), None, Some(2), Some(1), None]) {
            assert_eq!(next.read(block).await, Ok(expected));
        }
    });
}

#[test]
fn a_full_cache_asks_for_a_checkpoint_once_the_change_lists_are_long() {
    at_level_2(async |test| {
        let segment = two_pages(test, 0).await;
        let is_due = || segment.chunks.meta.borrow().index_is_too_dirty.get();
        segment.write(0, 2).await.unwrap();
        assert!(!is_due());
        for _ in 0..200 {
            segment.write(0, 2).await.unwrap();
        }
        assert!(is_due());
        checkpoint(&segment).await;
        assert!(!is_due());
    });
}

#[test]
fn writes_slow_down_while_change_lists_alone_fill_the_cache() {
    at_level_2(async |test| {
        let segment = two_pages(test, 4 << 10).await;
        let room_bytes = |is_idle| segment.log.room_bytes(1 << 20, is_idle);
        while !segment.chunks.meta.borrow().index_is_too_dirty.get() {
            assert!(room_bytes(false) >= 1 << 20);
            segment.write(0, 2).await.unwrap();
        }
        for _ in 0..200 {
            segment.write(0, 2).await.unwrap();
        }
        assert!(room_bytes(false) == 0 && (1..64 << 10).contains(&room_bytes(true)));
        segment.write_bytes(0, &[3; 64 << 12]).await.unwrap();
        checkpoint(&segment).await;
        assert!(room_bytes(false) >= 1 << 20);
    });
}

#[test]
fn repeated_trims_of_pages_that_are_paged_out_take_no_more_memory() {
    at_level_2(async |test| {
        let segment = two_pages(test, 0).await;
        let trim = || {
            let all = crate::records::Record::Trim { block: 0, blocks: BLOCKS };
            segment.map.index_mut().batch(ChunkId(1)).apply(&[all]);
            segment.map.index().memory_bytes()
        };
        let first_bytes = trim();
        assert!((0..100).all(|_| trim() == first_bytes));
        assert_eq!(segment.read(PAGE_BLOCKS).await, Ok(None));
    });
}

#[test]
fn many_lost_pages_are_salvaged_although_each_takes_long_to_give_up() {
    at_level_2(async |test| {
        // The root and the first pages get a chunk, and the other pages a second one.
        test.masters().chunk_max_bytes = Some(8 << 10);
        let segment = test.open_log().await;
        for block in (0..32).flat_map(|page| (0..20).map(move |it| page * PAGE_BLOCKS + it)) {
            segment.write(block, 1).await.unwrap();
        }
        checkpoint(&segment).await;
        let lost = chunk_of_page(&segment.map, 31);
        assert_ne!(chunk_of_page(&segment.map, 0), lost);
        test.disks.borrow_mut().lose(lost);
        let step = Some(Step::AcceptedLoss(pb::AcceptedLoss { chunks: vec![lost.0] }));
        test.masters().info.log.push(pb::LogEntry { position: 1 << 20, step });
        test.masters().latency = Some(Duration::from_secs(1));
        let next = timeout(Duration::from_secs(300), test.open_log()).await.unwrap();
        assert_eq!(next.read(31 * PAGE_BLOCKS).await, Ok(Some(1)));
    });
}

#[test]
fn gc_counts_again_after_it_could_not_read_a_page() {
    at_level_2(async |test| {
        let segment = two_pages(test, 0).await;
        segment.trim(0).await.unwrap();
        sleep(test.cluster.config.idle_after).await;
        let scan_outdated = Cell::new(false);
        let scatter = RefCell::new(ScatterScores::new(&segment.log.chunks.cluster.config));
        let mut gc = Gc::new(&segment.log, &scan_outdated, &scatter);
        test.disks.borrow_mut().stalled.extend([1, 2, 3].map(DiskId));
        gc.scan().await;
        assert!(gc.scan_is_due() && gc.next_wakeup().is_some());
        test.disks.borrow_mut().resume();
        gc.scan().await;
        assert!(!gc.scan_is_due());
    });
}
