use cairn_protocol::{DiskId, wire::WriteId};

use super::*;
use crate::testing::run;

const MOMENT: Duration = Duration::from_millis(50);
const SNAPSHOT: SnapshotId = SnapshotId(7);

#[test]
fn a_partial_write_merges_with_the_newest_version_stored_or_in_flight() {
    run(async |test| {
        let segment = test.open_log().await;
        segment.write(0, 1).await.unwrap();
        test.disks.borrow_mut().stalled.insert(DiskId(3));
        test.cluster.disks.borrow_mut().penalise(DiskId(3));
        let writes = [segment.write_bytes(1, &[2]), segment.write_bytes(2, &[3])];
        sleep(MOMENT).await;
        test.disks.borrow_mut().resume();
        for write in writes {
            write.await.unwrap();
        }
        assert_eq!(segment.read_from(SnapshotId::NONE, 0).await, Ok(Some([1, 2, 3, 1])));

        let (_trim, write) = (segment.trim(0), segment.write_bytes(3, &[4]));
        write.await.unwrap();
        assert_eq!(segment.read_from(SnapshotId::NONE, 0).await, Ok(Some([0, 0, 0, 4])));
    });
}

#[test]
fn a_late_duplicate_or_an_earlier_attachment_changes_nothing() {
    run(async |test| {
        let segment = test.open_log().await;
        let first = segment.next_id.get();
        segment.write(0, 1).await.unwrap();
        segment.write(0, 2).await.unwrap();
        segment.next_id.set(first);
        segment.write(0, 1).await.unwrap();

        let announce = wire::Announce { attachment: Epoch(2), ..Default::default() };
        segment.log.announce(announce).await.unwrap();
        segment.next_id.set(WriteId { serial: 9, ..first });
        assert_eq!(segment.write(0, 3).await, Err(Code::Detached));
        assert_eq!(segment.read(0).await, Ok(Some(2)));
    });
}

#[test]
fn a_freeze_holds_later_writes_back_until_it_ends() {
    run(async |test| {
        let segment = test.open_log().await;
        let freeze = wire::Freeze { snapshot: SNAPSHOT, ..Default::default() };
        segment.write(0, 1).await.unwrap();
        segment.log.freeze(freeze).await.unwrap();
        let later = segment.write(0, 2);
        sleep(FREEZE_MAX / 2).await;
        assert!(!later.is_finished());
        assert_eq!(segment.log.freeze(freeze).await, Err(Code::Aborted));

        let unfreeze = wire::Unfreeze { snapshot: SNAPSHOT, ..Default::default() };
        segment.log.unfreeze(unfreeze).await.unwrap();
        later.await.unwrap();
        assert_eq!(segment.read_from(SNAPSHOT, 0).await, Ok(Some([1; 4])));
        assert_eq!(segment.read(0).await, Ok(Some(2)));
    });
}

#[test]
fn a_freeze_that_holds_a_write_too_long_ends_and_aborts_its_snapshot() {
    run(async |test| {
        let segment = test.open_log().await;
        segment.log.freeze(wire::Freeze { snapshot: SNAPSHOT, ..<_>::default() }).await.unwrap();
        sleep(FREEZE_MAX * 5).await;
        let began = now();
        segment.write(0, 1).await.unwrap();
        assert!((FREEZE_MAX..FREEZE_MAX + MOMENT).contains(&began.elapsed()));
        let unfreeze = wire::Unfreeze { snapshot: SNAPSHOT, ..Default::default() };
        assert_eq!(segment.log.unfreeze(unfreeze).await, Err(Code::Aborted));
    });
}

#[test]
fn a_full_cluster_refuses_a_write_and_lets_the_trim_behind_it_through() {
    run(async |test| {
        let segment = test.open_log().await;
        segment.write(0, 1).await.unwrap();
        test.masters().is_full = true;
        segment.log.stream.roll().await.unwrap();
        let (write, trim) = (segment.write(1, 1), segment.trim(0));
        assert_eq!((write.await, trim.await), (Err(Code::NoSpace), Ok(())));
        assert_eq!((segment.read(0).await, segment.read(1).await), (Ok(None), Ok(None)));
    });
}
