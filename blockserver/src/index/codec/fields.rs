//! What both versions of the checkpoint have in common.

use cairn_protocol::{BLOCK_BYTES, ChunkId, Geometry, unit::Sequence};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    format_error::FormatError,
    index::{
        Index, PAGE_BLOCKS,
        extents::{Extents, Packed, Slot},
    },
};

pub const MAGIC: [u8; 8] = *b"CAIRNIDX";
pub const MALFORMED: FormatError = FormatError::Malformed("checkpoint");

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub magic: [u8; 8],
    pub version: u32,
    pub slots: u32,
    pub sequence: Sequence,
    pub pages: u32,
    /// In version 1 the volume counts as one.
    pub snapshots: u32,
}

pub fn count(items: usize) -> u32 {
    items.try_into().expect("an index has far fewer items")
}

pub fn is_page_number(number: u32) -> bool {
    u64::from(number) < Geometry::SEGMENT_MAX_BYTES / BLOCK_BYTES as u64 / u64::from(PAGE_BLOCKS)
}

pub fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let (value, rest) = T::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

pub fn put_extents(bytes: &mut Vec<u8>, extents: &Extents) {
    bytes.extend(count(extents.packed().len()).as_bytes());
    bytes.extend_from_slice(extents.packed().as_flattened());
}

pub fn take_extents(bytes: &mut &[u8]) -> Option<Extents> {
    let extents = take::<u32>(bytes)? as usize;
    let (packed, rest) = <[Packed]>::ref_from_prefix_with_elems(bytes, extents).ok()?;
    *bytes = rest;
    Extents::from_packed(packed)
}

/// An index that has only the header's sequence and the slots that follow it.
pub fn take_slots(header: &Header, bytes: &mut &[u8]) -> Option<Index> {
    let mut index = Index { sequence: header.sequence, ..Index::default() };
    for slot in 0..Slot::try_from(header.slots).ok()? {
        let chunk: ChunkId = take(bytes)?;
        index.chunks.push(chunk);
        if chunk != ChunkId::NONE && index.slots.insert(chunk, slot).is_some() {
            return None;
        }
    }
    Some(index)
}
