//! The bodies of the fuzz targets for what a BlockServer stores. Each says whether its input was
//! accepted, and panics if an accepted input breaks an invariant.

use cairn_protocol::{BLOCK_BYTES, ChunkId, SnapshotId, unit::UNIT_STRIDE};

use crate::{
    index::{Index, codec},
    records::{self, Address, Record},
};

fn sample_records() -> Vec<Record> {
    let at = |chunk, offset_bytes| Address { chunk: ChunkId(chunk), offset_bytes };
    vec![
        Record::Cut { snapshot: SnapshotId(7) },
        Record::Trim { block: 1022, blocks: 3 },
        Record::Move { block: 1020, blocks: 8, from: at(5, 0), to: at(6, 32) },
    ]
}

/// Some blocks on both sides of a page's end, after `records`.
fn sample_index(records: &[Record]) -> Index {
    let mut index = Index::default();
    let mut batch = index.batch(ChunkId(5));
    (0..10).for_each(|nth| batch.write(1020 + nth, nth * UNIT_STRIDE));
    batch.apply(records);
    drop(batch);
    index
}

fn assert_survives_a_checkpoint(index: &Index) {
    assert!(codec::decode(&codec::encode(index)).as_ref() == Ok(index));
}

/// The input is the start of a unit's data.
pub fn log_records(input: &[u8]) -> bool {
    let mut data = input.to_vec();
    data.resize(BLOCK_BYTES, 0);
    let Ok(records) = records::decode(&data) else { return false };
    records::encode(&records, &mut data);
    assert_eq!(records::decode(&data).as_ref(), Ok(&records));
    assert_survives_a_checkpoint(&sample_index(&records));
    true
}

pub fn log_records_seeds() -> Vec<Vec<u8>> {
    let mut data = vec![0; BLOCK_BYTES];
    records::encode(&sample_records(), &mut data);
    data.truncate(160);
    vec![data]
}

pub fn checkpoint(input: &[u8]) -> bool {
    let Ok(mut index) = codec::decode(input) else { return false };
    assert_survives_a_checkpoint(&index);
    // A loaded index must be usable.
    let base = index.version(SnapshotId(7)).cloned().unwrap_or_default();
    index.head().runs(&base, 0..4096);
    let mut batch = index.batch(ChunkId(9));
    batch.write(1023, 0);
    batch.apply(&sample_records());
    drop(batch);
    assert_survives_a_checkpoint(&index);
    true
}

pub fn checkpoint_seeds() -> Vec<Vec<u8>> {
    [&[][..], &sample_records()].map(|records| codec::encode(&sample_index(records))).into()
}

#[cfg(test)]
#[path = "../../fuzz/mangle.rs"]
mod mangle;

#[test]
fn mangled_records_and_checkpoints_are_refused_or_sound() {
    mangle::exercise(&log_records_seeds(), 10_000, log_records);
    mangle::exercise(&checkpoint_seeds(), 5000, checkpoint);
}
