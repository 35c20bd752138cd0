//! Finding damage and repairing it.

use cairn_protocol::wire::{Check, Repair, Scan, Source};
use zerocopy::IntoBytes;

use super::*;

#[test]
fn scattered_damage_on_every_replica_is_merged_away() {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let cluster = Cluster::new(seed, 3);
        let appends: Vec<_> = (0..12).map(|_| rng.choice([1, 1, 2, 7, 130]).unwrap()).collect();
        let count = appends.iter().sum::<u32>() as usize;
        let length_bytes = cluster.fill(0, &appends);
        cluster.fill(1, &appends);
        let mut at = 8;
        while at < length_bytes {
            let most_bytes = rng.choice([10, 9000, 600_000]).unwrap();
            let damaged_bytes = rng.u32(1..most_bytes).min(length_bytes - at);
            cluster.corrupt(rng.usize(..2), at, damaged_bytes as usize);
            at += damaged_bytes + UNIT_STRIDE + rng.u32(..50_000);
        }
        for (node, sources) in [(2, [0, 1]), (0, [1, 0])] {
            cluster.assign(node, Action::Repair, length_bytes, &sources);
            cluster.wait_ms(6000);
            let report = cluster.report(node);
            assert_eq!((report.state(), report.lost_blocks), (State::Sealed, 0), "seed {seed}");
            assert_eq!(cluster.intact_units(node, length_bytes), count, "seed {seed}");
        }
    }
}

#[test]
fn a_repair_waits_for_a_silent_source_and_resumes_after_a_restart() {
    let cluster = Cluster::new(1, 3);
    let length_bytes = cluster.fill(0, &[100, 100]);
    cluster.fill(1, &[100, 100]);
    cluster.corrupt(0, 5000, 1);
    cluster.nodes[1].0.power_cut();
    cluster.assign(2, Action::Repair, length_bytes, &[0, 1]);
    cluster.wait_ms(8000);
    cluster.restart(2);
    assert_eq!((cluster.report(2).state(), cluster.report(2).repairing), (State::Partial, false));
    assert_eq!(cluster.fence(2, 9), Err(Code::NoSuchChunk));
    cluster.restart(1);
    // Only the one missing block is fetched now, since the source no longer has the others.
    cluster.corrupt(1, 10_000, 800_000);
    cluster.assign(2, Action::Repair, length_bytes, &[1]);
    cluster.wait_ms(2000);
    assert_eq!((cluster.report(2).state(), cluster.report(2).lost_blocks), (State::Sealed, 0));
    assert_eq!(cluster.intact_units(2, length_bytes), 200);
}

#[test]
fn a_scrub_finds_damage_and_a_repair_reports_what_is_lost() {
    let cluster = Cluster::new(1, 2);
    let length_bytes = cluster.fill(0, &[10]);
    cluster.fill(1, &[10]);
    [(0, 5000), (1, 5000), (0, 30_000)]
        .into_iter()
        .for_each(|(node, at)| cluster.corrupt(node, at, 1));
    let scrub = |generation| {
        cluster.view(0).directives.scrub_generation = generation;
        cluster.wait_ms(1000);
        assert_eq!(cluster.view(0).scrub.finished_generation, generation);
        cluster.report(0).damaged
    };
    assert!(scrub(1));
    cluster.assign(0, Action::Repair, length_bytes, &[1]);
    cluster.wait_ms(1000);
    assert_eq!(cluster.view(0).scrub.repaired_blocks, 1);
    cluster.restart(0);
    assert_eq!((cluster.report(0).state(), cluster.report(0).lost_blocks), (State::Sealed, 1));
    assert!(!scrub(2));
}

#[test]
fn a_copy_of_a_chunk_that_was_just_deleted_reports_no_loss() {
    let cluster = Cluster::new(1, 2);
    cluster.assign(1, Action::Repair, 8192, &[0]);
    cluster.wait_ms(1000);
    assert_eq!((cluster.report(1).state(), cluster.report(1).lost_blocks), (State::Partial, 0));
}

#[test]
fn a_queued_copy_is_reported_before_it_exists() {
    let cluster = Cluster::new(1, 2);
    let length_bytes = cluster.fill(0, &[1]);
    cluster.disk(1).set_slowdown(10_000);
    cluster.assign(1, Action::Repair, length_bytes, &[0]);
    {
        let tasks = &mut cluster.view(1).directives.tasks;
        let urgent = |chunk| pb::ReplicaTask { chunk, good_copies: 0, ..tasks[0].clone() };
        let ahead = [2, 3, 4, 5].map(urgent);
        tasks.extend(ahead);
    }
    cluster.wait_ms(700);
    assert_eq!((cluster.report(1).state(), cluster.report(1).repairing), (State::Absent, true));
}

#[test]
fn an_unreadable_tail_is_never_taken_for_an_absent_one() {
    let cluster = Cluster::new(1, 1);
    let length_bytes = cluster.fill(0, &[1, 1]);
    cluster.restart(0);
    cluster.disk(0).fail_reads(1.0);
    assert_eq!(cluster.fence(0, 2), Err(Code::DiskError));
    cluster.wait_ms(500);
    let fenced = cluster.fence(0, 2).unwrap();
    assert!(fenced.exact == 0 && fenced.end_bytes >= length_bytes, "{fenced:?}");
}

#[test]
fn a_bad_sector_beyond_a_replica_s_end_does_not_fail_its_scan() {
    let cluster = Cluster::new(1, 1);
    let length_bytes = cluster.fill(0, &[1, 1]);
    cluster.disk(0).make_unreadable(cluster.start_of_chunk(0) + u64::from(length_bytes));
    assert_eq!(cluster.fence(0, 2).unwrap().exact, 1);
    let scan = Scan { replica: cluster.replica(0), offset_bytes: 0, length_bytes };
    let ((), found) = cluster.call(0, scan, Buf::default()).unwrap();
    assert_eq!(found.len(), 2 * size_of::<cairn_protocol::wire::Scanned>());
}

#[test]
fn a_check_or_the_background_scrub_finds_damage() {
    let cluster = Cluster::new(1, 2);
    for node in 0..2 {
        cluster.fill(node, &[1]);
        cluster.corrupt(node, 4100, 1);
    }
    cluster.call(0, Check { replica: cluster.replica(0) }, Buf::default()).unwrap();
    cluster.wait_ms(500);
    assert_eq!([0, 1].map(|node| cluster.report(node).damaged), [true, false]);
    cluster.wait_ms(11_000);
    assert!(cluster.report(1).damaged);
}

#[test]
fn segment_recovery_copies_a_tail_without_sealing_it() {
    let cluster = Cluster::new(1, 3);
    let length_bytes = cluster.fill(0, &[1, 30]);
    cluster.fill(1, &[1]);
    let repair = |node, offset_bytes| {
        let (replica, epoch) = (cluster.replica(node), Epoch(2));
        let head = Repair {
            replica,
            epoch,
            offset_bytes,
            length_bytes,
            alignment_bytes: 4096,
            reserved: 0,
        };
        let sources = [Source::new(cluster.replica(0).disk, cluster.endpoint(0))];
        cluster.call(node, head, Buf::copy_from(sources.as_bytes())).map(|(m, _)| m.lost_blocks)
    };
    assert_eq!(repair(1, 8192), Ok(0));
    cluster.restart(1);
    assert_eq!(cluster.fence(1, 3).unwrap().durable_bytes, length_bytes);
    assert_eq!(cluster.intact_units(1, length_bytes), 31);
    assert_eq!(repair(1, 8192), Err(Code::StaleEpoch));
    assert_eq!(repair(2, 8192), Ok(0));
    assert_eq!(cluster.fence(2, 3), Err(Code::NoSuchChunk));
    cluster.nodes[0].0.power_cut();
    assert_eq!(repair(2, 0), Err(Code::Busy));
}

#[test]
fn a_bad_sector_in_a_partial_replica_hides_only_its_own_unit() {
    let cluster = Cluster::new(1, 2);
    let length_bytes = cluster.fill(0, &[1, 1, 1]);
    let (replica, epoch) = (cluster.replica(1), Epoch(2));
    let head = Repair {
        replica,
        epoch,
        offset_bytes: 0,
        length_bytes,
        alignment_bytes: 4096,
        reserved: 0,
    };
    let sources = [Source::new(cluster.replica(0).disk, cluster.endpoint(0))];
    cluster.call(1, head, Buf::copy_from(sources.as_bytes())).unwrap();
    cluster.wait_ms(500);
    assert_eq!(cluster.report(1).state(), State::Partial);
    cluster.disk(1).make_unreadable(cluster.start_of_chunk(1));
    assert_eq!(cluster.intact_units(1, length_bytes), 2);
}

#[test]
fn repair_is_slower_while_a_source_serves_foreground_reads() {
    let rounds = [false, true].map(|busy| {
        let cluster = Cluster::new(1, 2);
        let length_bytes = cluster.fill(0, &[500, 500]);
        cluster.wait_ms(3000);
        cluster.assign(1, Action::Repair, length_bytes, &[0]);
        let sealed = |_: &u32| {
            if busy {
                assert_eq!(cluster.intact_units(0, UNIT_STRIDE), 1);
            }
            cluster.wait_ms(100);
            cluster.report(1).state() == State::Sealed
        };
        (0..100).find(sealed).unwrap()
    });
    assert!(rounds[0] < 15 && rounds[1] > 30, "{rounds:?}");
}
