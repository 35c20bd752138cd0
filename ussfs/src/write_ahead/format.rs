//! One record of the write-ahead area: a directory, the entries' bytes, and the directory again.
//!
//! Each entry has a checksum of its own, and the directory's two copies lie in different pages. So
//! damage to a record costs only the bytes that it hits, as it would in a chunk's extents.

use cairn_protocol::{ChunkId, crc32c};
use cairn_reactor::{Buf, BufMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::MountFailure;

const MAGIC: [u8; 4] = *b"USSW";
const VERSION: u32 = 2;
/// A directory is padded to a multiple of this, and every entry's length is one.
pub(crate) const SECTOR_BYTES: usize = 512;
pub(crate) const RECORD_MAX_BYTES: usize = 1 << 20;
pub(crate) const RECORD_MAX_ENTRIES: usize = 510;

/// The start of a directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    /// Covers the rest of the header, and the entries.
    crc: u32,
    magic: [u8; 4],
    version: u32,
    entries: u32,
    id: RecordId,
}

/// Where a record belongs. A position counts the bytes of all earlier records since the mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RecordId {
    /// Differs in each mount. The journal has it.
    pub nonce: u64,
    pub position: u64,
    /// The records before this position are no longer needed.
    pub oldest: u64,
    /// Rises with each record. One that the device refused is followed by another in its position.
    pub attempt: u64,
}

/// Says that a range of a chunk holds certain bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Entry {
    pub chunk: ChunkId,
    pub offset_bytes: u32,
    pub length_bytes: u32,
    pub crc: u32,
    /// 1 if the chunk's extents had these bytes already, in a page that will be rewritten.
    is_copy: u32,
    reserved: u64,
}

impl Entry {
    pub fn new(chunk: ChunkId, offset_bytes: u32, data: &[u8], is_copy: bool) -> Self {
        let length_bytes = data.len().try_into().expect("it lies in a chunk");
        let (crc, is_copy) = (crc32c(data), is_copy.into());
        Self { chunk, offset_bytes, length_bytes, crc, is_copy, reserved: 0 }
    }

    pub fn is_copy(&self) -> bool {
        self.is_copy == 1
    }
}

/// A decoded directory.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Directory {
    pub id: RecordId,
    pub entries: Vec<Entry>,
}

impl Directory {
    pub fn record_bytes(&self, page_bytes: u32) -> usize {
        let data_bytes = self.entries.iter().map(|entry| entry.length_bytes as usize).sum();
        record_bytes(self.entries.len(), data_bytes, page_bytes)
    }

    /// Each entry with its bytes, unchecked. `record` begins with the record.
    pub fn contents<'a>(&'a self, record: &'a [u8]) -> impl Iterator<Item = (Entry, &'a [u8])> {
        let mut rest = &record[directory_bytes(self.entries.len())..];
        self.entries.iter().map(move |&entry| {
            let data;
            (data, rest) = rest.split_at(entry.length_bytes as usize);
            (entry, data)
        })
    }
}

fn directory_bytes(entries: usize) -> usize {
    (size_of::<Header>() + entries * size_of::<Entry>()).next_multiple_of(SECTOR_BYTES)
}

pub(crate) fn record_bytes(entries: usize, data_bytes: usize, page_bytes: u32) -> usize {
    let pages = (2 * directory_bytes(entries) + data_bytes).div_ceil(page_bytes as usize);
    pages.max(2) * page_bytes as usize
}

pub(crate) fn encode(id: RecordId, contents: &[(Entry, Buf)], page_bytes: u32) -> Buf {
    let data_bytes = contents.iter().map(|(_, data)| data.len()).sum();
    let mut record = BufMut::new(record_bytes(contents.len(), data_bytes, page_bytes));
    let (directory, mut rest) = record.split_at_mut(directory_bytes(contents.len()));
    let entries = contents.len().try_into().expect("they are few");
    let header = Header { crc: 0, magic: MAGIC, version: VERSION, entries, id };
    directory.fill(0);
    let mut end = size_of::<Header>();
    directory[..end].copy_from_slice(header.as_bytes());
    for (entry, data) in contents {
        directory[end..][..size_of::<Entry>()].copy_from_slice(entry.as_bytes());
        end += size_of::<Entry>();
        let place;
        (place, rest) = rest.split_at_mut(data.len());
        place.copy_from_slice(data);
    }
    let crc = crc32c(&directory[4..end]);
    directory[..4].copy_from_slice(&crc.to_le_bytes());
    let (padding, second) = rest.split_at_mut(rest.len() - directory.len());
    padding.fill(0);
    second.copy_from_slice(directory);
    record.freeze()
}

/// The directory that `bytes` begin with, if it is intact and has this nonce.
pub(crate) fn decode(
    bytes: &[u8],
    nonce: u64,
    page_bytes: u32,
) -> Result<Option<Directory>, MountFailure> {
    let intact = Header::read_from_prefix(bytes).ok().and_then(|(header, rest)| {
        let is_ours = header.magic == MAGIC && header.id.nonce == nonce;
        let entries =
            rest.get(..header.entries as usize * size_of::<Entry>()).filter(|_| is_ours)?;
        let covered = &bytes[4..size_of::<Header>() + entries.len()];
        (header.crc == crc32c(covered)).then_some((header, entries))
    });
    let Some((Header { version, id, .. }, entries)) = intact else { return Ok(None) };
    if version != VERSION {
        return Err(MountFailure::UnknownVersion(version));
    }
    let read = |bytes| Entry::read_from_bytes(bytes).expect("the length is exact");
    let entries = entries.chunks_exact(size_of::<Entry>()).map(read).collect();
    let directory = Directory { id, entries };
    if directory.entries.iter().any(|entry| entry.is_copy > 1) {
        return Err(MountFailure::UnknownRecord);
    }
    if directory.record_bytes(page_bytes) > RECORD_MAX_BYTES
        || !(id.oldest..1 << 63).contains(&id.position)
    {
        return Err(MountFailure::Damaged("a record of its write-ahead area is impossible"));
    }
    Ok(Some(directory))
}
