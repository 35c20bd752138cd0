//! A mounted disk's guarantees, one at a time.

use std::time::Duration;

use cairn_reactor::sleep;
use futures_util::FutureExt;

use super::*;
use crate::ChunkState;

on_both!(
    appends_are_ordered_repeatable_and_ended_by_a_fence_or_a_restart,
    a_full_disk_refuses_appends_and_reuses_space_only_after_reads_end,
    the_most_chunks_in_the_most_runs_still_fit_the_table,
    a_sealed_chunk_is_kept_and_read_at_any_offset,
);

fn appends_are_ordered_repeatable_and_ended_by_a_fence_or_a_restart(fixture: &Fixture) {
    fixture.block_on(async {
        let fs = mount().await.unwrap();
        create(&fs, CHUNK).await.unwrap();
        create(&fs, CHUNK).await.unwrap();
        create(&fs, ChunkId(2)).await.unwrap();
        append(&fs, CHUNK, 0, 8192).await.unwrap();
        append(&fs, CHUNK, 0, 8192).await.unwrap();
        assert_eq!(append(&fs, CHUNK, 12_288, 4096).await, Err(Error::OutOfOrder));
        assert_eq!(append(&fs, CHUNK, 8192, 512).await, Err(Error::Invalid));
        assert_eq!(append(&fs, CHUNK, 8192, CAPACITY_BYTES).await, Err(Error::Invalid));
        let in_flight = fs.append(CHUNK, EPOCH, 8192, &contents(CHUNK, 8192, 4096)).unwrap();
        assert_eq!(fs.fence(CHUNK, Epoch(3)).await.unwrap().length_bytes, 12_288);
        fs.durable(in_flight).await.unwrap();
        assert_eq!(append(&fs, CHUNK, 12_288, 4096).await, Err(Error::StaleEpoch(Epoch(3))));
    });
    fixture.power_cut_if_simulated();
    fixture.block_on(async {
        let fs = mount().await.unwrap();
        assert_eq!(fs.fence(CHUNK, Epoch(2)).await, Err(Error::StaleEpoch(Epoch(3))));
        assert_eq!(append(&fs, ChunkId(2), 0, 4096).await, Err(Error::Closed));
    });
}

#[test]
fn a_length_is_exact_after_a_crash_only_if_the_chunk_was_idle() {
    let (_sim, host, _) = world(1);
    let chunks = [1, 2, 3].map(ChunkId);
    host.block_on(async {
        let fs = mount().await.unwrap();
        for chunk in chunks {
            create(&fs, chunk).await.unwrap();
        }
        append(&fs, chunks[1], 0, 4096).await.unwrap();
        append(&fs, chunks[2], 0, 4096).await.unwrap();
        sleep(Duration::from_millis(450)).await;
        append(&fs, chunks[2], 4096, 4096).await.unwrap();
    });
    host.power_cut();
    let found = host.block_on(async { mount().await.unwrap().list() });
    let found: Vec<_> = found.iter().map(|(_, info)| (info.length_bytes, info.exact)).collect();
    assert_eq!(found, [(0, true), (4096, true), (4096, false)]);
}

fn a_full_disk_refuses_appends_and_reuses_space_only_after_reads_end(fixture: &Fixture) {
    fixture.block_on(async {
        let fs = mount().await.unwrap();
        'fill: for chunk in (1..).map(ChunkId) {
            create(&fs, chunk).await.unwrap();
            for offset_bytes in (0..CAPACITY_BYTES).step_by(16 << 10) {
                if let Err(error) = append(&fs, chunk, offset_bytes, 16 << 10).await {
                    assert_eq!(error, Error::NoSpace);
                    break 'fill;
                }
            }
        }
        assert_eq!(fs.status().used_bytes(), fs.capacity_bytes());
        let mut reading = Box::pin(holds(&fs, CHUNK, CAPACITY_BYTES));
        assert_eq!((&mut reading).now_or_never(), None);
        fs.delete(CHUNK).unwrap();
        create(&fs, ChunkId(99)).await.unwrap();
        assert_eq!(append(&fs, ChunkId(99), 0, 4096).await, Err(Error::NoSpace));
        assert!(reading.await);
        append(&fs, ChunkId(99), 0, CAPACITY_BYTES).await.unwrap();
    });
}

fn the_most_chunks_in_the_most_runs_still_fit_the_table(fixture: &Fixture) {
    let before = fixture.block_on(async {
        let fs = mount().await.unwrap();
        let made = (1..).take_while(|&id| fs.create_partial(ChunkId(id), 4096).is_ok()).count();
        assert_eq!(made, 1024);
        let grow = |step: &u32| fs.reserve(ChunkId(u64::from(step % 2 + 1)), (step / 2 + 1) << 14);
        assert!((0..).take_while(|step| grow(step).is_ok()).count() > 200);
        fs.refresh_metadata().await.unwrap();
        fs.status().used_bytes()
    });
    fixture.block_on(async {
        let fs = mount().await.unwrap();
        assert_eq!((fs.chunk_count(), fs.status().used_bytes()), (1024, before));
    });
}

#[test]
fn freed_space_is_discarded_on_a_sparse_file_or_a_device() {
    for (sparse, discard) in [(false, false), (true, false), (false, true)] {
        let (_sim, host, disk) = world(1);
        host.block_on(async {
            let options = Options { sparse, discard, ..OPTIONS };
            let fs = Ussfs::mount(Path::new(PATH), CLUSTER, options).await.unwrap();
            for chunk in [CHUNK, ChunkId(2)] {
                create(&fs, chunk).await.unwrap();
                append(&fs, chunk, 0, 65_536).await.unwrap();
            }
            fs.delete(CHUNK).unwrap();
            sleep(Duration::from_secs(11)).await;
            assert_eq!(
                disk.peek(fs.shared.layout().data_start_bytes, 65_536) == [0; 65_536],
                sparse || discard
            );
            assert!(holds(&fs, ChunkId(2), 65_536).await);
        });
    }
}

#[test]
fn slow_discards_that_leave_anything_behind_never_reach_a_reused_extent() {
    let sim = Sim::new(1);
    let host = sim.host("a");
    let disk = host.add_disk(PATH, DiskConfig { loose_discard: true, ..DiskConfig::new(4 << 20) });
    disk.set_slowdown(100);
    host.block_on(async {
        let options = Options { discard: true, ..OPTIONS };
        let fs = Ussfs::mount(Path::new(PATH), CLUSTER, options).await.unwrap();
        let (mut rng, mut held) = (fastrand::Rng::with_seed(1), Vec::new());
        for chunk in (1..600).map(ChunkId) {
            create(&fs, chunk).await.unwrap();
            append(&fs, chunk, 0, 32_768).await.unwrap();
            held.push(chunk);
            while chunk.0 % 100 == 0 && !held.is_empty() {
                let chunk = held.swap_remove(rng.usize(..held.len()));
                assert!(holds(&fs, chunk, 32_768).await);
                fs.delete(chunk).unwrap();
            }
            sleep(Duration::from_millis(rng.u64(..400))).await;
        }
    });
}

#[test]
fn a_file_that_was_copied_with_holes_can_delete_on_a_full_file_system() {
    let (_sim, host, disk) = world(1);
    // The disk is formatted as non-sparse, so its journal has no preallocated blocks.
    host.block_on(async { create(&mount().await.unwrap(), CHUNK).await.unwrap() });
    host.block_on(async {
        let options = Options { sparse: true, ..OPTIONS };
        let fs = Ussfs::mount(Path::new(PATH), CLUSTER, options).await.unwrap();
        disk.refuse_new_space();
        for chunk in (1..40).map(ChunkId) {
            fs.delete(chunk).unwrap();
            cairn_reactor::timeout(Duration::from_secs(1), fs.sync()).await.unwrap().unwrap();
        }
    });
}

#[test]
fn reserved_chunks_have_room_when_the_file_system_under_a_sparse_file_is_full() {
    let (_sim, host, disk) = world(1);
    host.block_on(async {
        let options = Options { sparse: true, ..OPTIONS };
        let fs = Ussfs::mount(Path::new(PATH), CLUSTER, options).await.unwrap();
        fs.set_reserved_space(3 * 65_536);
        sleep(Duration::from_secs(11)).await;
        disk.refuse_new_space();
        for round in 0..20 {
            let (ordinary, reserved) = (ChunkId(1 + round), ChunkId::FIRST_RESERVED.0 + round);
            create(&fs, ordinary).await.unwrap();
            assert_eq!(append(&fs, ordinary, 0, 4096).await, Err(Error::NoSpace));
            fs.delete(ordinary).unwrap();
            create(&fs, ChunkId(reserved)).await.unwrap();
            append(&fs, ChunkId(reserved), 0, 65_536).await.unwrap();
            fs.delete(ChunkId(reserved - 1)).unwrap();
            sleep(Duration::from_secs(round)).await;
            assert!(holds(&fs, ChunkId(reserved), 65_536).await);
        }
    });
}

#[test]
fn a_failed_write_or_many_failed_reads_retire_the_disk() {
    for reads in [false, true] {
        let (_sim, host, disk) = world(1);
        host.block_on(async {
            let fs = mount().await.unwrap();
            create(&fs, CHUNK).await.unwrap();
            append(&fs, CHUNK, 0, 65_536).await.unwrap();
            if reads {
                disk.fail_reads(1.0);
                // However often one place fails, it counts once.
                for page in std::iter::repeat_n(0, 200).chain(1..16) {
                    let read = fs.read(CHUNK, page * 4096, 100).await;
                    assert_eq!(read.err(), Some(Error::Unreadable));
                }
            } else {
                disk.fail_writes(1.0);
            }
            assert_eq!(append(&fs, CHUNK, 65_536, 4096).await, Err(Error::Retired));
            assert!(fs.status().failure().is_some());
        });
    }
}

#[test]
fn a_bad_sector_beyond_an_exact_end_fails_no_read() {
    let (_sim, host, disk) = world(1);
    host.block_on(async {
        let fs = mount().await.unwrap();
        create(&fs, CHUNK).await.unwrap();
        append(&fs, CHUNK, 0, 8192).await.unwrap();
        let start_bytes = fs.shared.layout().data_start_bytes;
        disk.make_unreadable(start_bytes + 8192);
        assert_eq!(fs.read(CHUNK, 0, 12_288).await.err(), Some(Error::Unreadable));

        assert!(fs.fence(CHUNK, Epoch(2)).await.unwrap().exact);
        let found = fs.read(CHUNK, 0, 12_288).await.unwrap().into_contiguous();
        assert_eq!(found[..], [&contents(CHUNK, 0, 8192)[..], &[0; 4096]].concat());
        disk.make_unreadable(start_bytes + 4096);
        assert_eq!(fs.read(CHUNK, 0, 12_288).await.err(), Some(Error::Unreadable));
    });
}

fn a_sealed_chunk_is_kept_and_read_at_any_offset(fixture: &Fixture) {
    let id = fixture.block_on(async {
        let fs = mount().await.unwrap();
        create(&fs, CHUNK).await.unwrap();
        for offset_bytes in (0..400 << 10).step_by(40 << 10) {
            append(&fs, CHUNK, offset_bytes, 40 << 10).await.unwrap();
        }
        fs.seal(CHUNK, 200 << 10).await.unwrap();
        fs.id()
    });
    fixture.block_on(async {
        let fs = mount().await.unwrap();
        assert_eq!((fs.id(), fs.status().used_bytes()), (id, 208 << 10));
        assert_eq!(fs.info(CHUNK).unwrap().state, ChunkState::Sealed);
        let mut expected = contents(CHUNK, 0, 200 << 10)[4144..].to_vec();
        expected.resize(300_000, 0);
        assert!(fs.read(CHUNK, 4144, 300_000).await.unwrap().into_contiguous()[..] == expected);
    });
}
