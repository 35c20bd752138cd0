//! Packed chunks and the write-ahead area, one guarantee at a time.

use std::time::Duration;

use cairn_protocol::unit::UNREADABLE_FILL;
use cairn_reactor::{sleep, timeout};

use super::*;
use crate::write_ahead::ring::AREA;
use crate::{ChunkInfo, OfflineDisk};

const AREA_BYTES: u32 = 256 << 10;
/// A lone block, with its trailer and padding.
const SMALL: u32 = 4608;
/// The record of one such append.
const RECORD_BYTES: u64 = 8192;

on_both!(many_chunks_keep_their_appends_while_the_area_wraps_around);

pub(super) async fn mount_with(chunks: impl IntoIterator<Item = ChunkId>) -> Ussfs {
    let fs = mount().await.unwrap();
    fs.add_write_ahead_area(AREA_BYTES.into()).await.unwrap();
    for chunk in chunks {
        fs.create_packed(chunk, EPOCH, CAPACITY_BYTES, 512).await.unwrap();
    }
    fs
}

/// Where a chunk's first extent is on the disk.
fn start_of(fs: &Ussfs, chunk: ChunkId) -> u64 {
    let (layout, state) = (fs.shared.layout(), fs.shared.state.borrow());
    layout.data_start_bytes + layout.extents_bytes(state.table.chunks[&chunk].runs[0].start)
}

pub(super) async fn write_back(fs: &Ussfs) {
    fs.refresh_metadata().await.unwrap();
    sleep(Duration::from_millis(20)).await;
}

/// Makes three appends in a record each, and cuts the power. Returns where each record is.
fn three_records(host: &Host) -> [u64; 3] {
    let area = host.block_on(async {
        let fs = mount_with([CHUNK]).await;
        for nth in 0..3 {
            append(&fs, CHUNK, nth * SMALL, SMALL).await.unwrap();
        }
        start_of(&fs, AREA)
    });
    host.power_cut();
    [0, 1, 2].map(|nth| area + nth * RECORD_BYTES)
}

/// The chunk's attributes after a mount, and the sectors of the three appends that are wrong.
fn remount(host: &Host) -> (ChunkInfo, Vec<(usize, Vec<u8>)>) {
    host.block_on(async {
        let fs = mount().await.unwrap();
        let found = fs.read(CHUNK, 0, 3 * SMALL).await.unwrap().into_contiguous();
        let expected = contents(CHUNK, 0, 3 * SMALL);
        let sectors = found.chunks(512).zip(expected.chunks(512)).enumerate();
        let wrong = sectors.filter(|(_, (a, b))| a != b).map(|(nth, (a, _))| (nth, a.to_vec()));
        (fs.info(CHUNK).unwrap(), wrong.collect())
    })
}

fn many_chunks_keep_their_appends_while_the_area_wraps_around(fixture: &Fixture) {
    let chunks = || (1..=60).map(ChunkId);
    fixture.block_on(async {
        let fs = mount_with(chunks()).await;
        for at in (0..7).map(|nth| nth * SMALL) {
            // More at once than the area holds.
            let begin = |chunk| fs.append(chunk, EPOCH, at, &contents(chunk, at, SMALL)).unwrap();
            for handle in chunks().map(begin).collect::<Vec<_>>() {
                fs.durable(handle).await.unwrap();
            }
            for chunk in chunks() {
                assert!(holds(&fs, chunk, at + SMALL).await);
            }
            let state = fs.shared.state.borrow();
            let unwritten = state.table.chunks.values().map(|it| it.pending.unwritten_bytes);
            assert!(unwritten.sum::<usize>() <= AREA_BYTES as usize);
        }
    });
    fixture.power_cut_if_simulated();
    fixture.block_on(async {
        let fs = mount().await.unwrap();
        for chunk in chunks() {
            assert!(holds(&fs, chunk, 7 * SMALL).await && !fs.info(chunk).unwrap().damaged);
        }
    });
}

#[test]
fn a_batch_is_one_record_and_a_large_append_puts_only_its_ends_there() {
    let (_sim, host, _) = world(1);
    host.block_on(async {
        let chunks = || (1..=6).map(ChunkId);
        let fs = mount_with(chunks()).await;
        let head = || fs.shared.state.borrow().ring.as_ref().unwrap().head;
        let begin = |chunk| fs.append(chunk, EPOCH, 0, &contents(chunk, 0, SMALL)).unwrap();
        fs.durable(*chunks().map(begin).collect::<Vec<_>>().last().unwrap()).await.unwrap();
        assert_eq!(head(), 28 << 10);
        append(&fs, CHUNK, SMALL, 400 << 10).await.unwrap();
        assert_eq!(head(), 40 << 10);
        assert!(holds(&fs, CHUNK, SMALL + (400 << 10)).await);
    });
}

#[test]
fn a_large_append_without_its_record_lacks_its_end() {
    for end_bytes in (0..8).map(|sectors| (64 << 10) + sectors * 512) {
        let (_sim, host, disk) = world(1);
        let record = host.block_on(async {
            let fs = mount_with([CHUNK]).await;
            append(&fs, CHUNK, 0, SMALL).await.unwrap();
            append(&fs, CHUNK, SMALL, end_bytes - SMALL).await.unwrap();
            start_of(&fs, AREA) + RECORD_BYTES
        });
        host.power_cut();
        disk.corrupt(record, 16 << 10);
        let found = host
            .block_on(async { mount().await.unwrap().read(CHUNK, end_bytes - 1024, 1024).await });
        assert!(found.unwrap().into_contiguous().iter().all(|&byte| byte == 0), "{end_bytes}");
    }
}

#[test]
fn a_fenced_or_sealed_chunk_needs_nothing_of_the_area() {
    let (_sim, host, disk) = world(1);
    let chunks = [1, 2].map(ChunkId);
    let area = host.block_on(async {
        let fs = mount_with(chunks).await;
        for chunk in chunks {
            append(&fs, chunk, 0, SMALL).await.unwrap();
        }
        assert_eq!(fs.fence(chunks[0], Epoch(2)).await.unwrap().length_bytes, SMALL);
        fs.seal(chunks[1], SMALL).await.unwrap();
        start_of(&fs, AREA)
    });
    host.power_cut();
    disk.corrupt(area, AREA_BYTES as usize);
    host.block_on(async {
        let fs = mount().await.unwrap();
        for chunk in chunks {
            assert!(holds(&fs, chunk, SMALL).await && fs.info(chunk).unwrap().exact);
        }
    });
}

#[test]
fn an_idle_chunk_journals_its_length() {
    let (_sim, host, _) = world(1);
    host.block_on(async {
        let fs = mount_with([CHUNK]).await;
        for nth in 0..3 {
            append(&fs, CHUNK, nth * SMALL, SMALL).await.unwrap();
            sleep(Duration::from_millis(450)).await;
        }
    });
    host.power_cut();
    let (info, wrong) = remount(&host);
    assert_eq!((info.length_bytes, info.exact, wrong), (3 * SMALL, false, vec![]));
}

#[test]
fn a_page_that_its_second_write_back_destroys_is_restored() {
    let (_sim, host, disk) = world(1);
    let (area, start) = host.block_on(async {
        let fs = mount_with([CHUNK]).await;
        append(&fs, CHUNK, 0, SMALL).await.unwrap();
        write_back(&fs).await;
        append(&fs, CHUNK, SMALL, 2 * SMALL).await.unwrap();
        (start_of(&fs, AREA), start_of(&fs, CHUNK))
    });
    host.power_cut();
    disk.corrupt(area, 8192);
    disk.corrupt(start + 4096, 4096);
    let (info, wrong) = remount(&host);
    assert_eq!((info.damaged, wrong), (false, vec![]));
}

#[test]
fn damage_to_an_entry_appears_in_its_chunk_as_it_is() {
    let (_sim, host, disk) = world(1);
    let records = three_records(&host);
    disk.make_unreadable(records[0] + 1024);
    disk.corrupt(records[2] + 512, 1);
    let rotten = disk.peek(records[2] + 512, 512);
    let (info, wrong) = remount(&host);
    assert_eq!(wrong, [(1, vec![UNREADABLE_FILL; 512]), (18, rotten)]);
    assert!(info.damaged && !info.may_lack_appends);
}

#[test]
fn a_damaged_entry_does_not_replace_what_was_written_back() {
    let (_sim, host, disk) = world(1);
    let area = host.block_on(async {
        let fs = mount_with([CHUNK]).await;
        append(&fs, CHUNK, 0, 3 * SMALL).await.unwrap();
        write_back(&fs).await;
        start_of(&fs, AREA)
    });
    host.power_cut();
    disk.corrupt(area + 512, 4096);
    let (info, wrong) = remount(&host);
    assert_eq!((info.damaged, wrong), (false, vec![]));
}

#[test]
fn either_copy_of_a_directory_is_enough() {
    for copy in [0, RECORD_BYTES - 512] {
        let (_sim, host, disk) = world(1);
        let records = three_records(&host);
        disk.corrupt(records[1] + copy, 512);
        disk.make_unreadable(records[2] + copy);
        let (info, wrong) = remount(&host);
        assert_eq!((info.damaged, info.may_lack_appends, wrong), (false, false, vec![]));
    }
}

#[test]
fn a_lost_record_hides_no_other_and_is_admitted_until_the_seal() {
    for lost in 0..3 {
        let (_sim, host, disk) = world(1);
        let record = three_records(&host)[lost];
        for at in [record, record + RECORD_BYTES - 512] {
            // The last record, if it can be read and is not there, looks like a torn write.
            if lost == 2 { disk.make_unreadable(at) } else { disk.corrupt(at, 512) }
        }
        for _ in 0..2 {
            let (info, wrong) = remount(&host);
            assert!(wrong.iter().map(|it| it.0).eq(9 * lost..9 * lost + 9));
            assert!(info.damaged && info.may_lack_appends);
        }
        host.block_on(async {
            let fs = mount().await.unwrap();
            fs.seal(CHUNK, SMALL).await.unwrap();
            assert!(!fs.info(CHUNK).unwrap().may_lack_appends);
        });
    }
}

#[test]
fn a_mount_does_not_give_up_an_area_that_it_cannot_read() {
    let (_sim, host, disk) = world(1);
    let area = three_records(&host)[0];
    let before = disk.peek(area, AREA_BYTES as usize);
    (area..area + u64::from(AREA_BYTES)).step_by(512).for_each(|at| disk.make_unreadable(at));
    assert!(host.block_on(mount()).is_err_and(|error| error.is_fault()));
    host.block_on(async {
        let disk = cairn_reactor::disk::Disk::open(PATH).unwrap();
        disk.write_durable_at(area, Buf::copy_from(&before)).await.unwrap();
    });
    assert_eq!(remount(&host).1, []);
}

#[test]
fn a_deleted_chunks_entries_reach_no_other_chunk() {
    let (_sim, host, _) = world(1);
    let patch = contents(ChunkId(9), 0, 8192);
    host.block_on(async {
        let fs = mount_with([CHUNK, ChunkId(2)]).await;
        append(&fs, CHUNK, 0, SMALL).await.unwrap();
        append(&fs, ChunkId(2), 0, SMALL).await.unwrap();
        fs.delete(CHUNK).unwrap();
        assert_eq!(fs.create_packed(CHUNK, EPOCH, CAPACITY_BYTES, 512).await, Err(Error::Closed));
        fs.sync().await.unwrap();
        fs.create_partial(CHUNK, 512).unwrap();
        fs.reserve(CHUNK, 8192).unwrap();
        fs.patch(CHUNK, 0, &patch).await.unwrap();
    });
    host.power_cut();
    let found = host.block_on(async { mount().await.unwrap().read(CHUNK, 0, 8192).await });
    assert_eq!(found.unwrap().into_contiguous(), patch);
}

#[test]
fn a_device_without_space_refuses_appends_and_loses_none_that_it_took() {
    // The area has been written before, or has not.
    for laps in [0, 2] {
        let (_sim, host, disk) = world(1);
        let acked_bytes = host.block_on(async {
            // This gives the journal real blocks.
            let sparse = Options { sparse: true, ..OPTIONS };
            drop(Ussfs::mount(PATH.as_ref(), CLUSTER, sparse).await.unwrap());
            let fs = mount_with([CHUNK, ChunkId(2)]).await;
            for nth in 0..laps * 20 {
                append(&fs, ChunkId(2), nth * SMALL, SMALL).await.unwrap();
            }
            append(&fs, CHUNK, 0, SMALL).await.unwrap();
            disk.refuse_new_space();
            let mut at = SMALL;
            while append(&fs, CHUNK, at, SMALL).await.is_ok() {
                at += SMALL;
            }
            assert!(at < AREA_BYTES && (at > SMALL) == (laps > 0) && holds(&fs, CHUNK, at).await);
            assert_eq!(fs.fence(CHUNK, Epoch(2)).await, Err(Error::NoSpace));
            fs.delete(ChunkId(2)).unwrap();
            fs.sync().await.unwrap();
            disk.heal();
            fs.create_packed(ChunkId(3), EPOCH, CAPACITY_BYTES, 512).await.unwrap();
            append(&fs, ChunkId(3), 0, 3 * SMALL).await.unwrap();
            at
        });
        host.power_cut();
        host.block_on(async {
            let fs = mount().await.unwrap();
            assert!(
                holds(&fs, CHUNK, acked_bytes).await && holds(&fs, ChunkId(3), 3 * SMALL).await
            );
            assert!(!fs.info(CHUNK).unwrap().damaged);
        });
    }
}

#[test]
fn a_fence_ends_while_many_older_chunks_find_no_space() {
    let (_sim, host, disk) = world(1);
    host.block_on(async {
        // The journal and the area get real blocks.
        let sparse = Options { sparse: true, ..OPTIONS };
        drop(Ussfs::mount(PATH.as_ref(), CLUSTER, sparse).await.unwrap());
        let fs = mount_with((1..=42).map(ChunkId)).await;
        for nth in 0..40 {
            append(&fs, ChunkId(2), nth * SMALL, SMALL).await.unwrap();
        }
        fs.fence(ChunkId(2), EPOCH).await.unwrap();
        disk.refuse_new_space();
        let begin = |chunk| fs.append(chunk, EPOCH, 0, &contents(chunk, 0, 512)).unwrap();
        let handles: Vec<_> = (3..=42).map(ChunkId).map(begin).collect();
        fs.durable(handles[39]).await.unwrap();
        let mut at = 0;
        while append(&fs, CHUNK, at, SMALL).await.is_ok() {
            at += SMALL;
        }
        let fenced = timeout(Duration::from_millis(200), fs.fence(CHUNK, Epoch(2))).await;
        assert_eq!(fenced.ok(), Some(Err(Error::NoSpace)));
        assert!(fs.shared.state.borrow().is_idle());
        disk.heal();
        assert_eq!(fs.fence(CHUNK, Epoch(2)).await.unwrap().length_bytes, at);
        assert!(at > 0 && holds(&fs, CHUNK, at).await && holds(&fs, ChunkId(3), 512).await);
    });
}

#[test]
fn an_offline_disk_and_a_grown_one_have_what_is_only_in_the_area() {
    let (_sim, host, disk) = world(1);
    three_records(&host);
    let before = disk.peek(0, 4 << 20);
    host.block_on(async {
        let found = OfflineDisk::open(PATH.as_ref()).unwrap().read().await.unwrap().unwrap();
        assert!(holds(found.fs(), CHUNK, 3 * SMALL).await);
    });
    assert!(disk.peek(0, 4 << 20) == before);
    disk.resize(1 << 30);
    host.block_on(async {
        let fs = mount_with([ChunkId(2)]).await;
        assert!(fs.capacity_bytes() > 4 << 20 && holds(&fs, CHUNK, 3 * SMALL).await);
        append(&fs, ChunkId(2), 0, SMALL).await.unwrap();
    });
    host.power_cut();
    assert!(host.block_on(async { holds(&mount().await.unwrap(), ChunkId(2), SMALL).await }));
}

#[test]
fn the_area_needs_spare_space_and_no_sparse_file_and_raises_the_version() {
    let (_sim, host, disk) = world(1);
    host.block_on(async {
        let fs = mount().await.unwrap();
        fs.add_write_ahead_area(64 << 10).await.unwrap();
        assert_eq!(fs.create_packed(CHUNK, EPOCH, 4096, 512).await, Err(Error::Invalid));
        assert_eq!(disk.peek(8, 1), [1]);
        assert_eq!(fs.add_write_ahead_area(fs.capacity_bytes()).await, Err(Error::NoSpace));
    });
    three_records(&host);
    assert_eq!(disk.peek(8, 1), [2]);
    host.block_on(async {
        let fs = mount().await.unwrap();
        assert_eq!((fs.status().write_ahead_bytes(), fs.list_reserved()), (256 << 10, vec![]));
    });
    host.block_on(async {
        let sparse = Options { sparse: true, ..OPTIONS };
        let fs = Ussfs::mount(PATH.as_ref(), CLUSTER, sparse).await.unwrap();
        fs.add_write_ahead_area(AREA_BYTES.into()).await.unwrap();
        assert!(fs.status().write_ahead_bytes() == 0 && holds(&fs, CHUNK, 3 * SMALL).await);
    });
}
