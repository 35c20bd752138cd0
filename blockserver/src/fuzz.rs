//! The bodies of the fuzz targets for what a BlockServer stores. Each says whether its input was
//! accepted, and panics if an accepted input breaks an invariant.

use cairn_protocol::{BLOCK_BYTES, ChunkId, SnapshotId, unit::UNIT_STRIDE};

use crate::{
    index::{
        Index, PAGE_BLOCKS, Page, PageAddress,
        codec::{self, Opening, RootEntry},
    },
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

/// The root, with the pages after it.
fn encode_v2(index: &mut Index) -> Vec<u8> {
    let entries = index.pages.entries(0..u32::MAX);
    let numbers: Vec<_> = entries.map(|(number, entry)| (number, entry.changed_after())).collect();
    let root_bytes = codec::root_bytes(index, numbers.len());
    let (mut entries, mut pages, mut live_units) = (Vec::new(), Vec::new(), Vec::new());
    for (number, changed_after) in numbers {
        let page = index.pages.current(number, None);
        page.count_units(&mut live_units);
        entries.push(RootEntry {
            number,
            changed_after,
            mapped_blocks: page.mapped_blocks(),
            length_bytes: codec::page_bytes(&page),
            chunk: ChunkId::NONE,
            offset_bytes: root_bytes + pages.len() as u64,
        });
        pages.extend(codec::encode_page(number, &page));
    }
    [codec::encode_root(index, &live_units, &entries), pages].concat()
}

/// Opens a checkpoint, applies `change` while its pages are paged out, and then brings them in.
fn decode(bytes: &[u8], change: impl FnOnce(&mut Index)) -> Option<Index> {
    let locate = |page: &RootEntry| PageAddress {
        chunk: page.chunk,
        offset_bytes: page.offset_bytes.try_into().unwrap_or(u32::MAX),
        length_bytes: page.length_bytes,
    };
    let mut index = match codec::opening(bytes).ok()? {
        Opening::Whole => codec::v1::decode(bytes).ok()?,
        Opening::Root { length_bytes } => {
            codec::decode_root(bytes.get(..length_bytes as usize)?, locate).ok()?
        }
    };
    change(&mut index);
    let entries = index.pages.entries(0..u32::MAX);
    let stored: Vec<_> = entries.filter_map(|(n, entry)| Some((n, entry.paged_out()?))).collect();
    for (number, at) in stored {
        let page = bytes.get(at.offset_bytes as usize..)?.get(..at.length_bytes as usize)?;
        index.pages.page_in(number, codec::decode_page(page, number, index.slot_count())?);
    }
    Some(index)
}

/// `copy` must have the same volume and snapshot 7.
fn assert_same(index: &mut Index, copy: Option<Index>) {
    let mut copy = copy.expect("what was encoded can be decoded");
    let entries = index.pages.entries(0..u32::MAX).chain(copy.pages.entries(0..u32::MAX));
    for number in entries.map(|(number, _)| number).collect::<Vec<_>>() {
        for snapshot in [SnapshotId::NONE, SnapshotId(7)] {
            let [ours, theirs] = [&mut *index, &mut copy].map(|it| {
                let generation = it.version(snapshot)?.generation;
                let page = it.pages.entry(number).is_some().then(|| it.pages.current(number, None));
                let page: &Page = &page.unwrap_or_default();
                Some(page.view(generation, 0, PAGE_BLOCKS).into_owned())
            });
            assert_eq!(ours.is_some(), theirs.is_some());
            assert!(ours.zip(theirs).is_none_or(|(a, b)| a.differences(&b).next().is_none()));
        }
    }
}

fn assert_survives_a_checkpoint(index: &mut Index, as_version_1: bool) {
    let bytes = if as_version_1 { codec::v1::encode(index) } else { encode_v2(index) };
    assert_same(index, decode(&bytes, |_| {}));
}

/// The input is the start of a unit's data.
pub fn log_records(input: &[u8]) -> bool {
    let mut data = input.to_vec();
    data.resize(BLOCK_BYTES, 0);
    let Ok(records) = records::decode(&data) else { return false };
    records::encode(&records, &mut data);
    assert_eq!(records::decode(&data).as_ref(), Ok(&records));
    for as_version_1 in [true, false] {
        assert_survives_a_checkpoint(&mut sample_index(&records), as_version_1);
    }
    true
}

pub fn log_records_seeds() -> Vec<Vec<u8>> {
    let mut data = vec![0; BLOCK_BYTES];
    records::encode(&sample_records(), &mut data);
    data.truncate(160);
    vec![data]
}

/// The input is a checkpoint of either version, in one chunk.
pub fn checkpoint(input: &[u8]) -> bool {
    let Some(mut index) = decode(input, |_| {}) else { return false };
    let is_version_1 = codec::opening(input) == Ok(Opening::Whole);
    assert_survives_a_checkpoint(&mut index, is_version_1);
    // A loaded index must be usable.
    let change = |index: &mut Index| {
        index.batch(ChunkId(9)).write(1023, 0);
        index.revert(SnapshotId(7), 4096);
        index.accept_loss(&[]);
        let mut batch = index.batch(ChunkId(9));
        batch.write(1024, UNIT_STRIDE);
        batch.apply(&sample_records());
    };
    assert_survives_a_checkpoint(&mut decode(input, change).expect("it was decoded before"), false);
    true
}

pub fn checkpoint_seeds() -> Vec<Vec<u8>> {
    let both = |mut index: Index| [codec::v1::encode(&index), encode_v2(&mut index)];
    [&[][..], &sample_records()].map(sample_index).into_iter().flat_map(both).collect()
}

#[cfg(test)]
#[path = "../../fuzz/mangle.rs"]
mod mangle;

#[test]
fn mangled_records_and_checkpoints_are_refused_or_sound() {
    mangle::exercise(&log_records_seeds(), 10_000, log_records);
    mangle::exercise(&checkpoint_seeds(), 5000, checkpoint);
}
