use cairn_protocol::{
    BLOCK_BYTES, DiskId, Level,
    pb::{self, disk_route::State},
    unit::UNIT_STRIDE,
    wire,
};
use cairn_reactor::sleep;
use futures_util::future::join;

use super::*;
use crate::testing::{TestCluster, TestLog, run};

fn down(id: u64) -> pb::DiskRoute {
    let failure_domain = format!("rack-{id}");
    pb::DiskRoute { id, state: State::Down.into(), failure_domain, ..Default::default() }
}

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
        let scatter = RefCell::new(ScatterScores::new(&cluster.cluster.config));
        let mut gc = Gc::new(log, &scan_outdated, &scatter);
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
fn a_busy_segment_leaves_time_between_rounds_while_space_is_ample() {
    with_garbage(async |test, segment, gc| {
        gc.run(gc.next_round().unwrap()).await.unwrap();
        for fill in [2, 3] {
            segment.write_bytes(0, &[fill; 100 * BLOCK_BYTES]).await.unwrap();
            segment.log.stream.roll().await.unwrap();
        }
        gc.scan().await;
        let is_due_at = |free_permille| {
            test.cluster.free_permille.set(free_permille);
            gc.next_round().is_some()
        };
        assert!(is_due_at(policy::AMPLE_SPACE_PERMILLE - 1));
        assert!(!is_due_at(policy::AMPLE_SPACE_PERMILLE));
        sleep(test.cluster.config.idle_after).await;
        assert_eq!(gc.next_wakeup(), Some(TICK));
        assert!(gc.next_round().is_some());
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
        test.cluster.learn_disks(&[4, 5, 6].map(down));
        assert!(gc.next_round().is_some() && gc.next_wakeup().is_none());
        test.cluster.learn_disks(&[down(3)]);
        assert!(gc.next_round().is_none() && gc.next_wakeup().is_some());
    });
}

/// Two regions.
const SCATTERED: u32 = 64;

/// A segment whose first blocks were written one by one in a scattered order, and its GC.
struct Scattered<'a> {
    test: &'a TestCluster,
    segment: &'a TestLog,
    scatter: &'a RefCell<ScatterScores>,
    gc: Gc<'a>,
}

fn with_scattered(test: impl AsyncFnOnce(&mut Scattered)) {
    run(async |cluster| {
        let segment = &cluster.open_log().await;
        for block in (0..SCATTERED).map(|nth| nth * 27 % SCATTERED) {
            segment.write(block, block.try_into().unwrap()).await.unwrap();
        }
        segment.log.stream.roll().await.unwrap();
        let scan_outdated = Cell::new(false);
        let scatter = &RefCell::new(ScatterScores::new(&cluster.cluster.config));
        let gc = Gc::new(&segment.log, &scan_outdated, scatter);
        test(&mut Scattered { test: &cluster, segment, scatter, gc }).await;
    });
}

impl Scattered<'_> {
    /// Reads both regions as a client does, and returns how many extents that took.
    async fn read(&self) -> usize {
        let (mut extents, blocks) = (0, SCATTERED / 2);
        for first_block in [0, blocks] {
            let read = wire::Read { first_block, blocks, ..Default::default() };
            let (_, body) = self.segment.map.read(&read).await.unwrap();
            self.scatter.borrow_mut().note_read(&read, body.iter().len());
            extents += body.iter().len();
        }
        extents
    }

    async fn defragment(&mut self) {
        while self.gc.defragmenter.has_work() {
            match self.gc.next_defragmentation() {
                Some(spec) => self.gc.defragment(spec).await.unwrap(),
                None => sleep(TICK).await,
            }
        }
    }

    /// Reads `passes` times, lets defragmentation finish, and returns how many blocks it moved.
    async fn moved_after(&mut self, passes: u32) -> usize {
        let segment = self.segment;
        let before: Vec<_> = (0..SCATTERED).map(|block| segment.chunk_of(block)).collect();
        for _ in 0..passes {
            self.read().await;
        }
        self.defragment().await;
        (0..).zip(before).filter(|&(block, chunk)| segment.chunk_of(block) != chunk).count()
    }
}

#[test]
fn gc_writes_live_blocks_in_address_order() {
    with_scattered(async |Scattered { segment, gc, .. }| {
        sleep(segment.chunks.cluster.config.idle_after).await;
        gc.scan().await;
        gc.run(gc.next_round().unwrap()).await.unwrap();
        let offset = |block| segment.map.stored_at(block).unwrap().unwrap().offset_bytes;
        assert!((0..SCATTERED).all(|block| offset(block) == block * UNIT_STRIDE));
    });
}

#[test]
fn a_round_that_runs_out_of_space_still_frees_its_first_victim() {
    with_scattered(async |Scattered { test, segment, gc, .. }| {
        sleep(segment.chunks.cluster.config.idle_after).await;
        gc.scan().await;
        let round = gc.next_round().unwrap();
        let (first, last) = (round.victims[0], round.victims[round.victims.len() - 1]);
        test.masters().cold_bytes_left = Some((first.live_units + 1) * UNIT_STRIDE);
        gc.run(round).await.unwrap();
        assert!(test.masters().chunk(first.chunk).is_none());
        assert!(test.masters().chunk(last.chunk).is_some());
    });
}

#[test]
fn a_scattered_range_is_rewritten_once_it_has_been_read_twice() {
    with_scattered(async |it| {
        assert_eq!(it.moved_after(1).await, 0);
        assert_eq!(it.moved_after(1).await, SCATTERED as usize);
        assert_eq!(it.read().await, 2);
        assert_eq!(it.moved_after(100).await, 0);
        let next_owner = it.test.open_log().await;
        assert_eq!(next_owner.chunk_of(5), it.segment.chunk_of(5));
        for block in 0..SCATTERED {
            assert_eq!(next_owner.read(block).await, Ok(block.try_into().ok()));
        }
    });
}

#[test]
fn a_range_is_rewritten_although_its_page_has_been_paged_out() {
    with_scattered(async |it| {
        it.test.cluster.masters.level().raise(Level(2));
        it.gc.checkpoint().await.unwrap();
        assert!(it.read().await + it.read().await > SCATTERED as usize);
        it.segment.map.limits.index_cache.trim();
        assert!(matches!(it.segment.map.stored_at(0), Err(wire::Code::Busy)));
        it.defragment().await;
        assert_eq!(it.read().await, 2);
        let next_owner = it.test.open_log().await;
        for block in 0..SCATTERED {
            assert_eq!(next_owner.read(block).await, Ok(block.try_into().ok()));
        }
    });
}

#[test]
fn defragmentation_waits_for_what_other_segments_have_booked() {
    with_scattered(async |it| {
        let booked_until = &it.segment.map.limits.defragment_booked_until;
        let turn = now() + Duration::from_secs(20);
        booked_until.set(turn);
        assert_eq!(it.moved_after(2).await, SCATTERED as usize);
        assert!(now() >= turn);
        // 256 KiB at 16 MiB a second.
        assert_eq!(booked_until.get(), turn + Duration::from_secs(1) / 64);
    });
}

#[test]
fn nothing_is_defragmented_at_the_cost_of_space_or_copies() {
    with_scattered(async |it| {
        let (cluster, meta) = (&it.test.cluster, &it.segment.chunks.meta);
        cluster.free_permille.set(120);
        assert_eq!(it.moved_after(2).await, 0);
        cluster.free_permille.set(1000);

        let share = |with| meta.borrow().chunks.values().for_each(|it| it.references.set(with));
        share(2);
        assert_eq!(it.moved_after(2).await, 0);
        share(1);

        it.test.masters().is_full = true;
        assert_eq!(it.moved_after(2).await, 0);
        it.test.masters().is_full = false;

        cluster.learn_disks(&[3, 4, 5, 6].map(down));
        assert_eq!(it.moved_after(2).await, 0);
    });
}
