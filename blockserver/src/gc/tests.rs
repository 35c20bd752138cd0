use cairn_protocol::{
    BLOCK_BYTES, DiskId,
    pb::{self, disk_route::State},
};
use cairn_reactor::sleep;
use futures_util::future::join;

use super::*;
use crate::testing::{TestCluster, TestLog, run};

/// Runs `test` on an idle segment, whose one sealed chunk has only blocks 0 and 1 left alive.
fn with_garbage(test: impl AsyncFnOnce(&TestCluster, &TestLog, &mut Gc)) {
    run(async |cluster| {
        let segment @ TestLog { log, .. } = &cluster.open_log().await;
        segment.write_bytes(0, &[1; 100 * BLOCK_BYTES]).await.unwrap();
        for block in 2..100 {
            segment.trim(block).await.unwrap();
        }
        log.stream.roll().await.unwrap();
        sleep(cluster.cluster.config.idle_after).await;
        let scan_outdated = Cell::new(false);
        let mut gc = Gc::new(log, &scan_outdated);
        sleep(TICK).await;
        assert!(gc.scan_is_due());
        gc.scan().await;
        assert!(!gc.scan_is_due());
        test(&cluster, segment, &mut gc).await;
    });
}

#[test]
fn a_round_moves_the_live_blocks_and_frees_their_chunk() {
    with_garbage(async |test, segment, gc| {
        let victim = segment.chunk_of(0);
        assert!(segment.chunks.meta.usage().reclaimable_bytes > 98 * BLOCK_BYTES as u64);
        assert!(gc.run(gc.next_round().unwrap()).await.unwrap());
        assert!(test.masters().chunk(victim).is_none());
        assert!(gc.next_round().is_none());
        assert_eq!(segment.chunks.meta.usage().reclaimable_bytes, 0);
        let next_owner = test.open_log().await;
        assert_eq!((next_owner.read(1).await, next_owner.read(2).await), (Ok(Some(1)), Ok(None)));
    });
}

#[test]
fn a_write_or_trim_during_a_round_prevails_over_the_move() {
    with_garbage(async |test, segment, gc| {
        // The round's read waits for the victim's disks, and the changes go to the other three.
        let disks = [1, 2, 3].map(DiskId);
        test.disks.borrow_mut().stalled.extend(disks);
        disks.into_iter().for_each(|disk| test.cluster.disks.borrow_mut().penalise(disk));
        let change = async {
            sleep(TICK).await;
            segment.write(0, 2).await.unwrap();
            segment.trim(1).await.unwrap();
            test.disks.borrow_mut().resume();
        };
        assert!(join(gc.run(gc.next_round().unwrap()), change).await.0.unwrap());
        assert_eq!((segment.read(0).await, segment.read(1).await), (Ok(Some(2)), Ok(None)));
    });
}

#[test]
fn a_lost_block_keeps_its_chunk_but_not_its_neighbour() {
    with_garbage(async |test, segment, gc| {
        let victim = segment.chunk_of(0);
        (1..=3).for_each(|disk| test.disks.borrow_mut().bytes(disk, victim)[0] ^= 0xff);
        gc.run(gc.next_round().unwrap()).await.unwrap();
        assert_eq!(segment.chunk_of(0), victim);
        assert_ne!(segment.chunk_of(1), victim);
        assert!(test.masters().chunk(victim).is_some());
        sleep(TICK).await;
        assert!(gc.next_round().is_none());
    });
}

#[test]
fn no_round_runs_while_it_would_leave_fewer_copies() {
    with_garbage(async |test, _, gc| {
        let down = |id| pb::DiskRoute {
            id,
            state: State::Down.into(),
            failure_domain: format!("rack-{id}"),
            ..Default::default()
        };
        test.cluster.learn_disks(&[4, 5, 6].map(down));
        assert!(gc.next_round().is_some() && gc.next_wakeup().is_none());
        test.cluster.learn_disks(&[down(3)]);
        assert!(gc.next_round().is_none() && gc.next_wakeup().is_some());
    });
}
