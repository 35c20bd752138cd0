//! Version 1 of the checkpoint, which level 1 stores. It has whole pages for each snapshot, and can
//! only be read whole.

use std::collections::BTreeMap;

use cairn_protocol::{ChunkId, SnapshotId};
use zerocopy::IntoBytes;

use super::fields::{
    Header, MAGIC, MALFORMED, count, is_page_number, put_extents, take, take_extents, take_slots,
};
use crate::{
    format_error::FormatError,
    index::{Entry, Generation, Index, Page, PageTable, Version, extents::Extents, page::HEAD},
};

/// The page's distinct contents, oldest first, each with the last generation that has it.
fn views(page: &Page) -> Vec<(Generation, Extents)> {
    let mut views = vec![(HEAD, page.head().clone())];
    for (generation, layer) in page.layers().rev() {
        let mut view = views[views.len() - 1].1.clone();
        for extent in layer.iter() {
            view.set(extent.block, extent.end(), extent.has_units().then_some(extent.place));
        }
        views.push((generation, view));
    }
    views.reverse();
    views
}

/// Every page must be resident.
pub fn encode(index: &Index) -> Vec<u8> {
    assert!(!index.has_suspect_blocks(), "a checkpoint would make a gap's guesses permanent");
    let views = |entry: &Entry| views(entry.resident.as_ref().expect("no page is stored singly"));
    let all: Vec<_> = index.pages.entries(0..u32::MAX).map(|(n, it)| (n, views(it))).collect();
    // A page that several versions share is stored once.
    let mut ordinals = BTreeMap::new();
    let (mut pages, mut versions) = (Vec::new(), Vec::new());
    for (snapshot, version) in
        [(&SnapshotId::NONE, &index.head)].into_iter().chain(&index.snapshots)
    {
        let mut directory = Vec::new();
        for (number, views) in &all {
            let (last, view) = &views[views.partition_point(|it| it.0 < version.generation)];
            if !view.is_empty() {
                let next = count(ordinals.len());
                let ordinal = *ordinals.entry((*number, *last)).or_insert_with(|| {
                    put_extents(&mut pages, view);
                    next
                });
                directory.push([*number, ordinal]);
            }
        }
        versions.extend(snapshot.as_bytes());
        versions.extend(count(directory.len()).as_bytes());
        versions.extend(directory.as_bytes());
    }
    let header = Header {
        magic: MAGIC,
        version: 1,
        slots: count(index.chunks.len()),
        sequence: index.sequence,
        pages: count(ordinals.len()),
        snapshots: count(index.snapshots.len() + 1),
    };
    [header.as_bytes(), index.chunks.as_bytes(), &pages, &versions].concat()
}

pub fn decode(mut bytes: &[u8]) -> Result<Index, FormatError> {
    let header = take(&mut bytes).filter(|it: &Header| (it.magic, it.version) == (MAGIC, 1));
    header.and_then(|header| decode_body(&header, bytes)).ok_or(MALFORMED)
}

fn decode_body(header: &Header, mut bytes: &[u8]) -> Option<Index> {
    let mut index = take_slots(header, &mut bytes)?;
    let mut stored = Vec::new();
    for _ in 0..header.pages {
        let extents = take_extents(&mut bytes)?;
        let in_use =
            |slot| index.chunks.get(usize::from(slot)).is_some_and(|&c| c != ChunkId::NONE);
        extents.iter().all(|extent| in_use(extent.place.slot)).then_some(())?;
        stored.push(extents);
    }
    let mut directories = BTreeMap::new();
    for _ in 0..header.snapshots {
        let snapshot: SnapshotId = take(&mut bytes)?;
        let mut directory = BTreeMap::new();
        for _ in 0..take::<u32>(&mut bytes)? {
            let [number, ordinal]: [u32; 2] = take(&mut bytes)?;
            (is_page_number(number) && ordinal < header.pages).then_some(())?;
            directory.insert(number, ordinal as usize);
        }
        directories.insert(snapshot, directory);
    }

    // The volume takes the contents of each snapshot in turn, and then its own.
    let head = (SnapshotId::NONE, directories.remove(&SnapshotId::NONE).unwrap_or_default());
    let (mut pages, mut previous) = (BTreeMap::<u32, Page>::new(), BTreeMap::new());
    for (snapshot, directory) in directories.into_iter().chain([head]) {
        let newest = index.last_generation;
        for (number, page) in &mut pages {
            if previous.contains_key(number) && !directory.contains_key(number) {
                page.replace(&Extents::default(), newest);
            }
        }
        for (number, ordinal) in directory.iter().filter(|it| previous.get(it.0) != Some(it.1)) {
            pages.entry(*number).or_default().replace(&stored[*ordinal], newest);
        }
        previous = directory;
        if snapshot != SnapshotId::NONE {
            index.last_generation += 1;
            let version = Version { generation: index.last_generation, ..Version::default() };
            index.snapshots.insert(snapshot, version);
        }
    }
    let entries = pages.into_iter().map(|(number, page)| (number, Entry::unstored(page))).collect();
    index.pages = PageTable::new(entries, (1..=index.last_generation).collect(), Vec::new());
    Some(index)
}
