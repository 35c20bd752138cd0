use cairn_protocol::{
    BLOCK_BYTES,
    code::Redundancy,
    crc32c,
    unit::{Kind, Sequence, Trailer, UNIT_BYTES},
};
use cairn_reactor::now;

use super::*;
use crate::testing::run;

const COPIES: ChunkSpec = ChunkSpec {
    purpose: ChunkPurpose::Cold,
    scheme: None,
    from_reserve: false,
    least_copies: 0,
    packed: false,
};
const FIRST_TWO: UnitRange = UnitRange { offset_bytes: 0, units: 2, first_block: 0 };

/// Stores blocks 0 to 7, each filled with its number and 1.
async fn fill(client: &ChunkClient, spec: ChunkSpec) -> Rc<Chunk> {
    let mut writer = ChunkWriter::new(client, spec, 8).await.unwrap();
    for block in 0..8 {
        let data = [block + 1; BLOCK_BYTES];
        let trailer = Trailer::new(Kind::Data, block.into(), Sequence::default(), crc32c(&data));
        writer.push(&data, trailer).await.unwrap();
    }
    writer.flush().await.unwrap();
    let (chunk, _) = writer.finish();
    client.meta.commit_seals().await.unwrap();
    chunk
}

async fn read_first_two(client: &ChunkClient, chunk: &Chunk) -> Option<[u8; 2]> {
    let units = client.read(chunk.id, FIRST_TWO).await.unwrap()?;
    Some([units[0], units[UNIT_BYTES]])
}

#[test]
fn a_read_is_assembled_from_the_intact_units_of_damaged_replicas() {
    run(async |test| {
        let client = test.open();
        let chunk = fill(&client, COPIES).await;
        for (disk, at) in [(1, 0), (2, UNIT_BYTES), (3, 0)] {
            test.disks.borrow_mut().bytes(disk, chunk.id)[at] ^= 0xff;
        }
        assert_eq!(read_first_two(&client, &chunk).await, Some([1, 2]));
        sleep(Duration::from_millis(10)).await;
        assert!(test.disks.borrow().checked.contains(&DiskId(2)));

        test.disks.borrow_mut().bytes(2, chunk.id)[0] ^= 0xff;
        assert_eq!(read_first_two(&client, &chunk).await, None);
    });
}

#[test]
fn a_unit_of_another_block_is_not_returned() {
    run(async |test| {
        let client = test.open();
        let chunk = fill(&client, COPIES).await;
        let other_blocks = UnitRange { first_block: 1, ..FIRST_TWO };
        assert!(client.read(chunk.id, other_blocks).await.unwrap().is_none());
    });
}

#[test]
fn a_slow_read_is_hedged_once_other_reads_have_paid_for_it() {
    run(async |test| {
        let client = test.open();
        let chunk = fill(&client, COPIES).await;
        for _ in 0..100 {
            read_first_two(&client, &chunk).await.unwrap();
        }
        test.disks.borrow_mut().stalled.insert(DiskId(1));
        [2, 3].into_iter().for_each(|id| test.cluster.disks.borrow_mut().penalise(DiskId(id)));
        let began = now();
        assert_eq!(read_first_two(&client, &chunk).await, Some([1, 2]));
        assert!((Duration::from_millis(1)..FIRST_TIMEOUT).contains(&began.elapsed()));
    });
}

#[test]
fn a_read_waits_for_silent_replicas_and_pins_its_chunk() {
    run(async |test| {
        let client = test.open();
        let chunk = fill(&client, COPIES).await;
        test.disks.borrow_mut().stalled.extend(chunk.disks());
        let mut read = std::pin::pin!(read_first_two(&client, &chunk));
        assert!(cairn_reactor::timeout(Duration::from_secs(60), read.as_mut()).await.is_err());
        assert_eq!(Rc::strong_count(&chunk.readers), 2);
        test.disks.borrow_mut().resume();
        assert_eq!(read.await, Some([1, 2]));
        assert_eq!(Rc::strong_count(&chunk.readers), 1);
    });
}

#[test]
fn a_shard_is_rebuilt_until_too_many_are_lost() {
    run(async |test| {
        let (client, scheme) = (test.open(), "rs4+2".parse::<Redundancy>().unwrap().scheme());
        let first = fill(&client, ChunkSpec { scheme, ..COPIES }).await;
        for (lost, expected) in first.group_members().zip([Some([1, 2]), Some([1, 2]), None]) {
            test.disks.borrow_mut().lose(lost);
            assert_eq!(read_first_two(&client, &first).await, expected);
            let trailers = scan::with_siblings(&client, &first).await.unwrap();
            assert_eq!(trailers.len(), expected.map_or(0, |blocks| blocks.len()));
        }
    });
}

#[test]
fn chunks_that_are_not_finished_or_have_too_few_copies_are_discarded() {
    run(async |test| {
        let client = test.open();
        drop(ChunkWriter::new(&client, COPIES, 8).await.unwrap());
        assert_eq!(test.masters().info.chunks.len(), 1);
        client.meta.discarded().await;
        let created = client.create(ChunkSpec { least_copies: 4, ..COPIES }, 1).await.unwrap();
        assert_eq!(created.err(), Some(Shortage::Domains));
        assert_eq!(test.masters().info.chunks, []);
    });
}
