//! Reading a disk through a reader, while its own thread changes it.

use std::pin::pin;

use futures_util::FutureExt;

use super::packed::{mount_with, write_back};
use super::*;
use crate::{ChunkMap, DiskReader, ReaderHandle};

const OTHER: ChunkId = ChunkId(2);

on_both!(
    a_reader_reads_what_was_durable_when_its_map_was_made,
    a_read_in_flight_is_dropped_if_its_extents_are_freed,
    a_reader_returns_nothing_of_a_packed_chunk_that_is_only_in_the_area,
);

async fn reader_of(fs: &Ussfs, length_bytes: u32) -> DiskReader {
    create(fs, CHUNK).await.unwrap();
    append(fs, CHUNK, 0, length_bytes).await.unwrap();
    fs.seal(CHUNK, length_bytes).await.unwrap();
    let reader = ReaderHandle::of(fs).open().unwrap();
    reader.insert(ChunkMap::of(fs, CHUNK).unwrap());
    reader
}

fn a_reader_reads_what_was_durable_when_its_map_was_made(fixture: &Fixture) {
    fixture.block_on(async {
        let fs = mount().await.unwrap();
        let (reader, mut rng) =
            (ReaderHandle::of(&fs).open().unwrap(), fastrand::Rng::with_seed(1));
        // Appending in turn gives each chunk several runs.
        for (chunk, at) in (0..4).flat_map(|nth| [(CHUNK, nth << 16), (OTHER, nth << 16)]) {
            create(&fs, chunk).await.unwrap();
            append(&fs, chunk, at, 1 << 16).await.unwrap();
        }
        assert!(reader.read(CHUNK, 0, 4096).await.is_none());
        let in_flight = fs.append(CHUNK, EPOCH, 4 << 16, &contents(CHUNK, 4 << 16, 4096)).unwrap();
        reader.insert(ChunkMap::of(&fs, CHUNK).unwrap());
        fs.durable(in_flight).await.unwrap();
        let all = contents(CHUNK, 0, 4 << 16);
        for _ in 0..40 {
            let at = rng.u32(..4 << 16);
            let length = rng.u32(..=(4 << 16) - at);
            let bytes = reader.read(CHUNK, at, length).await.unwrap().into_contiguous();
            assert!(bytes[..] == all[at as usize..][..length as usize]);
        }
        for (at, length) in [(4 << 16, 1), (4096, u32::MAX)] {
            assert!(reader.read(CHUNK, at, length).await.is_none());
        }
        fs.set_health(CHUNK, true, 0).unwrap();
        fs.create_partial(ChunkId(3), 4096).unwrap();
        assert!([1, 3, 4].into_iter().all(|chunk| ChunkMap::of(&fs, ChunkId(chunk)).is_none()));
    });
}

fn a_read_in_flight_is_dropped_if_its_extents_are_freed(fixture: &Fixture) {
    fixture.block_on(async {
        let fs = mount().await.unwrap();
        for is_deleted in [true, false] {
            let reader = reader_of(&fs, 64 << 10).await;
            let mut read = pin!(reader.read(CHUNK, 32 << 10, 4096));
            assert!((&mut read).now_or_never().is_none());
            if is_deleted {
                fs.delete(CHUNK).unwrap();
            } else {
                fs.seal(CHUNK, 4096).await.unwrap();
            }
            fs.sync().await.unwrap();
            assert!(read.await.is_none() && reader.read(CHUNK, 0, 4096).await.is_none());
        }
    });
}

fn a_reader_returns_nothing_of_a_packed_chunk_that_is_only_in_the_area(fixture: &Fixture) {
    fixture.block_on(async {
        let fs = mount_with([CHUNK]).await;
        let (reader, mut rng) =
            (ReaderHandle::of(&fs).open().unwrap(), fastrand::Rng::with_seed(1));
        // Checks what a new map lets the reader return, and gives its length.
        let readable_bytes = async |end_bytes: u32| {
            reader.insert(ChunkMap::of(&fs, CHUNK).unwrap());
            for length_bytes in (512..=end_bytes).rev().step_by(512) {
                if let Some(bytes) = reader.read(CHUNK, 0, length_bytes).await {
                    assert!(bytes.into_contiguous() == contents(CHUNK, 0, length_bytes));
                    return length_bytes;
                }
            }
            0
        };
        let mut end_bytes = 0;
        for nth in 1..=30 {
            // The whole pages of every seventh append are written in place.
            let length_bytes = 512 * if nth % 7 == 0 { rng.u32(88..104) } else { rng.u32(1..18) };
            let data = contents(CHUNK, end_bytes, length_bytes);
            let handle = fs.append(CHUNK, EPOCH, end_bytes, &data).unwrap();
            end_bytes += length_bytes;
            readable_bytes(end_bytes).await;
            fs.durable(handle).await.unwrap();
            assert!(readable_bytes(end_bytes).await < end_bytes);
            if nth % 4 == 0 {
                write_back(&fs).await;
                fs.sync().await.unwrap();
                assert_eq!(readable_bytes(end_bytes).await, end_bytes - end_bytes % 4096);
            }
        }
        fs.fence(CHUNK, EPOCH).await.unwrap();
        assert_eq!(readable_bytes(end_bytes).await, end_bytes);
    });
}

#[test]
fn maps_of_deleted_chunks_do_not_pile_up() {
    let (_sim, host, _) = world(1);
    host.block_on(async {
        let fs = mount().await.unwrap();
        let reader = ReaderHandle::of(&fs).open().unwrap();
        for chunk in 1..400 {
            create(&fs, ChunkId(chunk)).await.unwrap();
            reader.insert(ChunkMap::of(&fs, ChunkId(chunk)).unwrap());
            fs.delete(ChunkId(chunk.saturating_sub(10))).unwrap();
            assert!(reader.map_count() <= 20);
        }
    });
}

#[test]
fn a_reader_leaves_errors_to_the_disk_s_thread_and_stops_when_the_disk_is_retired() {
    let (_sim, host, disk) = world(1);
    host.block_on(async {
        let fs = mount().await.unwrap();
        let reader = reader_of(&fs, 256 << 10).await;
        // The disk's thread sees only the errors, but they are not in a row.
        for block in 0..40 {
            disk.fail_reads(1.0);
            assert!(reader.read(CHUNK, block * 4096, 4096).await.is_none());
            assert_eq!(fs.read(CHUNK, block * 4096, 4096).await.err(), Some(Error::Unreadable));
            disk.heal();
            reader.insert(ChunkMap::of(&fs, CHUNK).unwrap());
            assert!(reader.read(CHUNK, 0, 4096).await.is_some());
        }
        disk.fail_writes(1.0);
        assert_eq!(create(&fs, OTHER).await, Err(Error::Retired));
        assert!(reader.read(CHUNK, 0, 4096).await.is_none());
    });
}
