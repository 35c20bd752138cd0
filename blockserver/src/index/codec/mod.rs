//! An index as the bytes of a checkpoint: a root, and pages that can be read singly.
//! `docs/formats.md` gives the layout.

mod fields;
pub mod v1;

use std::collections::BTreeMap;

use cairn_protocol::{ChunkId, SnapshotId};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::fields::{
    Header, MAGIC, MALFORMED, count, is_page_number, put_extents, take, take_extents, take_slots,
};
use super::{
    Entry, Extent, Generation, Index, PAGE_BLOCKS, Page, PageAddress, PageTable, Version,
    extents::Extents, page::HEAD,
};
use crate::format_error::FormatError;

const VERSION: u32 = 2;

/// What the root says about one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RootEntry {
    pub number: u32,
    pub changed_after: Generation,
    pub mapped_blocks: u32,
    pub length_bytes: u32,
    /// None stands for the first of the checkpoint's chunks, in which the root begins.
    pub chunk: ChunkId,
    pub offset_bytes: u64,
}

/// How much of a checkpoint must be read to open it.
#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    /// All of it, for [`v1::decode`].
    Whole,
    Root {
        length_bytes: u32,
    },
}

/// Tells from the start of a checkpoint how to go on.
pub fn opening(mut bytes: &[u8]) -> Result<Opening, FormatError> {
    let header = take(&mut bytes).filter(|it: &Header| it.magic == MAGIC).ok_or(MALFORMED)?;
    let length_bytes = root_bytes_of(header.slots, header.snapshots, header.pages);
    match header.version {
        1 => Ok(Opening::Whole),
        VERSION => Ok(Opening::Root { length_bytes: length_bytes.try_into().or(Err(MALFORMED))? }),
        version => Err(FormatError::Version("checkpoint", version)),
    }
}

fn root_bytes_of(slots: u32, snapshots: u32, pages: u32) -> u64 {
    let fixed_bytes = size_of::<Header>() + size_of::<Generation>();
    let entry_bytes = u64::from(pages) * size_of::<RootEntry>() as u64;
    fixed_bytes as u64 + 12 * (u64::from(slots) + u64::from(snapshots)) + entry_bytes
}

pub fn root_bytes(index: &Index, pages: usize) -> u64 {
    root_bytes_of(count(index.chunks.len()), count(index.snapshots.len()), count(pages))
}

/// `live_units` are by slot.
pub fn encode_root(index: &Index, live_units: &[u32], entries: &[RootEntry]) -> Vec<u8> {
    assert!(!index.has_suspect_blocks(), "a checkpoint would make a gap's guesses permanent");
    let header = Header {
        magic: MAGIC,
        version: VERSION,
        slots: count(index.chunks.len()),
        sequence: index.sequence,
        pages: count(entries.len()),
        snapshots: count(index.snapshots.len()),
    };
    let mut bytes = [header.as_bytes(), index.chunks.as_bytes()].concat();
    for slot in 0..index.chunks.len() {
        bytes.extend(live_units.get(slot).unwrap_or(&0).as_bytes());
    }
    bytes.extend(index.last_generation.as_bytes());
    for (snapshot, version) in &index.snapshots {
        bytes.extend(snapshot.as_bytes());
        bytes.extend(version.generation.as_bytes());
    }
    bytes.extend(entries.as_bytes());
    bytes
}

/// An index with every page paged out, at the address that `locate` gives it.
pub fn decode_root(
    mut bytes: &[u8],
    locate: impl Fn(&RootEntry) -> PageAddress,
) -> Result<Index, FormatError> {
    let header = take(&mut bytes).filter(|it: &Header| (it.magic, it.version) == (MAGIC, VERSION));
    header.and_then(|header| decode_body(&header, bytes, locate)).ok_or(MALFORMED)
}

fn decode_body(
    header: &Header,
    mut bytes: &[u8],
    locate: impl Fn(&RootEntry) -> PageAddress,
) -> Option<Index> {
    let mut index = take_slots(header, &mut bytes)?;
    let live_units = (0..header.slots).map(|_| take(&mut bytes)).collect::<Option<_>>()?;
    index.last_generation = take(&mut bytes).filter(|&last| last < HEAD / 2)?;
    let mut kept = Vec::new();
    for _ in 0..header.snapshots {
        let snapshot = take(&mut bytes).filter(|&it| it != SnapshotId::NONE)?;
        let generation = take(&mut bytes).filter(|it| (1..=index.last_generation).contains(it))?;
        let version = Version { generation, ..Version::default() };
        index.snapshots.insert(snapshot, version).is_none().then_some(())?;
        kept.push(generation);
    }
    kept.sort_unstable();
    kept.is_sorted_by(|a, b| a < b).then_some(())?;
    let mut entries = Vec::new();
    for _ in 0..header.pages {
        let page @ RootEntry { number, changed_after, mapped_blocks, .. } = take(&mut bytes)?;
        (is_page_number(number) && mapped_blocks <= PAGE_BLOCKS).then_some(())?;
        let (stored, counted) = (Some(locate(&page)), Some(0));
        let entry = Entry { stored, counted, changed_after, mapped_blocks, ..Entry::default() };
        entries.push((number, entry));
    }
    entries.is_sorted_by(|a, b| a.0 < b.0).then_some(())?;
    index.pages = PageTable::new(BTreeMap::from_iter(entries), kept, live_units);
    Some(index)
}

/// The length of what [`encode_page`] returns.
pub fn page_bytes(page: &Page) -> u32 {
    let bytes = |extents: &Extents| 8 + size_of_val(extents.packed());
    count(4 + bytes(page.head()) + page.layers().map(|it| bytes(it.1)).sum::<usize>())
}

pub fn encode_page(number: u32, page: &Page) -> Vec<u8> {
    assert!(!page.is_lost(), "a checkpoint would make the loss permanent");
    let mut bytes = Vec::with_capacity(page_bytes(page) as usize);
    bytes.extend([number, count(page.layers().len())].as_bytes());
    put_extents(&mut bytes, page.head());
    for (generation, extents) in page.layers() {
        bytes.extend(generation.as_bytes());
        put_extents(&mut bytes, extents);
    }
    bytes
}

/// `None` unless the bytes are exactly page `number` of an index that has this many `slots`.
pub fn decode_page(mut bytes: &[u8], number: u32, slots: usize) -> Option<Page> {
    let [_, layer_count] = take(&mut bytes).filter(|it: &[u32; 2]| it[0] == number)?;
    let has_slot = |extent: Extent| usize::from(extent.place.slot) < slots;
    let head = take_extents(&mut bytes).filter(|head| head.iter().all(has_slot))?;
    let mut layers: Vec<(Generation, Extents)> = Vec::new();
    for _ in 0..layer_count {
        let older = layers.last().map_or(0, |layer| layer.0);
        let generation = take(&mut bytes).filter(|&it| older < it && it < HEAD)?;
        let is_valid = |it: Extent| has_slot(it) || it == Extent::hole(it.block, it.end());
        let extents = take_extents(&mut bytes).filter(|layer| layer.iter().all(is_valid))?;
        layers.push((generation, extents));
    }
    bytes.is_empty().then(|| Page::new(head, layers))
}
