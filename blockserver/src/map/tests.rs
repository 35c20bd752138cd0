use cairn_protocol::{
    SnapshotId,
    wire::{Code, Priority},
};

use super::*;
use crate::{
    chunks::UnitRange,
    index::codec,
    testing::{TestLog, run},
};

pub async fn checkpoint(segment: &TestLog) {
    let position = segment.log.stream.roll().await.unwrap();
    take_checkpoint(&segment.map, position, |_| 3).await.unwrap();
}

#[test]
fn a_checkpoint_and_the_log_since_give_the_same_index() {
    run(async |test| {
        let old = test.open_log().await;
        for block in 0..3 {
            old.write(block, 1).await.unwrap();
        }
        checkpoint(&old).await;
        old.write(1, 2).await.unwrap();
        old.trim(2).await.unwrap();

        let new = test.open_log().await;
        assert_eq!(codec::v1::encode(&new.map.index()), codec::v1::encode(&old.map.index()));
        for (block, expected) in (0..).zip([Some(1), Some(2), None]) {
            assert_eq!(new.read(block).await, Ok(expected));
        }
    });
}

#[test]
fn a_checkpoint_releases_a_dead_chunk_only_once_no_read_uses_it() {
    run(async |test| {
        let segment = test.open_log().await;
        segment.write(0, 1).await.unwrap();
        let first = segment.chunk_of(0);
        let wanted = [UnitRange { offset_bytes: 0, units: 1, first_block: 0 }];
        let read = segment.chunks.read_span(first, wanted, Priority::default(), false);
        segment.trim(0).await.unwrap();
        checkpoint(&segment).await;
        assert!(read.await.unwrap().is_some());
        assert!(test.masters().chunk(first).is_some());
        checkpoint(&segment).await;
        assert!(test.masters().chunk(first).is_none());
    });
}

#[test]
fn a_gap_fails_reads_of_the_blocks_that_were_not_written_since() {
    run(async |test| {
        let old = test.open_log().await;
        for block in 0..3 {
            old.write(block, 1).await.unwrap();
            old.log.stream.roll().await.unwrap();
        }
        test.disks.borrow_mut().lose(old.chunk_of(1));

        let new = test.open_log().await;
        assert!(new.map.has_gap() && new.chunks.meta.usage().has_gap);
        for (block, expected) in [(0, Err(Code::Lost)), (2, Ok(Some(1))), (3, Err(Code::Lost))] {
            assert_eq!(new.read(block).await, expected);
        }
    });
}

#[test]
fn an_index_that_is_not_pinned_can_be_dropped_and_loaded_again() {
    run(async |test| {
        let segment @ TestLog { map, .. } = &test.open_log().await;
        segment.write(0, 1).await.unwrap();
        map.report_contents();
        let pin = map.pin();
        map.unload();
        assert!(map.is_loaded() && map.limits.index_cache.is_over());
        drop(pin);
        map.unload();
        assert!(!map.is_loaded() && !map.limits.index_cache.is_over());
        map.load().await.unwrap();
        assert_eq!(segment.read(0).await, Ok(Some(1)));
    });
}

#[test]
fn reads_outside_the_segment_or_of_an_unknown_snapshot_are_refused() {
    run(async |test| {
        let segment = test.open_log().await;
        assert_eq!(segment.read(segment.map.blocks).await, Err(Code::Invalid));
        assert_eq!(segment.read(u32::MAX).await, Err(Code::Invalid));
        assert_eq!(segment.read_from(SnapshotId(7), 0).await, Err(Code::NoSuchSnapshot));
    });
}
