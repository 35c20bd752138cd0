//! An index as the bytes of a checkpoint. `docs/formats.md` gives the layout.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use cairn_protocol::{BLOCK_BYTES, ChunkId, Geometry, SnapshotId, unit::Sequence};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    BlockMap, Index, PAGE_BLOCKS, Slot, Version,
    map::SharedPage,
    page::{Packed, Page},
};
use crate::format_error::FormatError;

const MAGIC: [u8; 8] = *b"CAIRNIDX";
const VERSION: u32 = 1;
const WHAT: &str = "checkpoint";

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: u32,
    slots: u32,
    sequence: Sequence,
    pages: u32,
    versions: u32,
}

fn count(items: usize) -> u32 {
    items.try_into().expect("an index has far fewer items")
}

pub fn encode(index: &Index) -> Vec<u8> {
    assert!(!index.has_suspect_blocks(), "a checkpoint would make a gap's guesses permanent");
    // A page that several versions share is stored once, and is shared again when it is loaded.
    let mut ordinals = BTreeMap::new();
    let (mut pages, mut versions) = (Vec::new(), Vec::new());
    let snapshots = index.snapshots.iter().map(|(&snapshot, version)| (snapshot, version));
    for (snapshot, version) in [(SnapshotId::NONE, &index.head)].into_iter().chain(snapshots) {
        versions.extend(snapshot.as_bytes());
        versions.extend(count(version.map.pages().len()).as_bytes());
        for (number, page) in version.map.pages() {
            let next = count(ordinals.len());
            let ordinal = *ordinals.entry(Rc::as_ptr(page)).or_insert_with(|| {
                let page = page.borrow();
                pages.extend(count(page.packed().len()).as_bytes());
                pages.extend_from_slice(page.packed().as_flattened());
                next
            });
            versions.extend([*number, ordinal].as_bytes());
        }
    }
    let header = Header {
        magic: MAGIC,
        version: VERSION,
        slots: count(index.chunks.len()),
        sequence: index.sequence,
        pages: count(ordinals.len()),
        versions: count(index.snapshots.len() + 1),
    };
    [header.as_bytes(), index.chunks.as_bytes(), &pages, &versions].concat()
}

fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let (value, rest) = T::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

pub fn decode(mut bytes: &[u8]) -> Result<Index, FormatError> {
    let header: Header = take(&mut bytes).ok_or(FormatError::Malformed(WHAT))?;
    if header.magic != MAGIC {
        return Err(FormatError::Malformed(WHAT));
    }
    if header.version != VERSION {
        return Err(FormatError::Version(WHAT, header.version));
    }
    decode_body(&header, bytes).ok_or(FormatError::Malformed(WHAT))
}

fn decode_body(header: &Header, mut bytes: &[u8]) -> Option<Index> {
    let mut index = Index { sequence: header.sequence, ..Index::default() };
    for slot in 0..header.slots {
        let (slot, chunk): (Slot, ChunkId) = (slot.try_into().ok()?, take(&mut bytes)?);
        index.chunks.push(chunk);
        if chunk != ChunkId::NONE && index.slots.insert(chunk, slot).is_some() {
            return None;
        }
    }
    let mut pages: Vec<SharedPage> = Vec::new();
    for _ in 0..header.pages {
        let extents = take::<u32>(&mut bytes)? as usize;
        let (packed, rest) = <[Packed]>::ref_from_prefix_with_elems(bytes, extents).ok()?;
        bytes = rest;
        let page = Page::from_packed(packed)?;
        let in_use =
            |slot| index.chunks.get(usize::from(slot)).is_some_and(|&c| c != ChunkId::NONE);
        page.extents().all(|extent| in_use(extent.place.slot)).then_some(())?;
        pages.push(Rc::new(RefCell::new(page)));
    }
    let pages_max = Geometry::SEGMENT_MAX_BYTES / BLOCK_BYTES as u64 / u64::from(PAGE_BLOCKS);
    for _ in 0..header.versions {
        let snapshot: SnapshotId = take(&mut bytes)?;
        let mut directory = BTreeMap::new();
        for _ in 0..take::<u32>(&mut bytes)? {
            let [number, ordinal]: [u32; 2] = take(&mut bytes)?;
            (u64::from(number) < pages_max).then_some(())?;
            directory.insert(number, pages.get(ordinal as usize)?.clone());
        }
        let version = Version { map: BlockMap::from_pages(directory), ..Version::default() };
        if snapshot == SnapshotId::NONE {
            index.head = version;
        } else {
            index.snapshots.insert(snapshot, version);
        }
    }
    Some(index)
}
