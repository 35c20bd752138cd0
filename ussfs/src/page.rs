//! One page of metadata: a header with a checksum, and records.

use cairn_protocol::{DiskId, crc32c};
use cairn_reactor::Buf;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const PAGE_MAGIC: [u8; 4] = *b"USSJ";
pub(crate) const PAGE_HEADER_BYTES: usize = size_of::<PageHeader>();
pub(crate) const PAGE_VERSION: u32 = 1;

/// The header of a metadata page.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PageHeader {
    /// Covers the rest of the header, and the records.
    crc: u32,
    magic: [u8; 4],
    pub version: u32,
    records_bytes: u32,
    pub table: TableId,
    pub index: u32,
    /// The first page of this page's batch. All pages before that one were already durable.
    pub batch_start: u32,
}

/// Which table a page belongs to, or follows.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct TableId {
    pub disk: DiskId,
    /// Even generations are in area 0, and odd ones in area 1.
    pub generation: u64,
    /// Tells apart two attempts at the same generation.
    pub nonce: u64,
    pub pages: u32,
    pub reserved: u32,
}

impl TableId {
    pub fn area(&self) -> u32 {
        u32::from(!self.generation.is_multiple_of(2))
    }
}

/// Fills a `page` of zeros with a header and `records`.
pub(crate) fn encode(
    page: &mut [u8],
    table: TableId,
    index: u32,
    batch_start: u32,
    records: &[u8],
) {
    let (magic, version) = (PAGE_MAGIC, PAGE_VERSION);
    let records_bytes = records.len().try_into().expect("they fit in a page");
    let header = PageHeader { crc: 0, magic, version, records_bytes, table, index, batch_start };
    let end = PAGE_HEADER_BYTES + records.len();
    page[..PAGE_HEADER_BYTES].copy_from_slice(header.as_bytes());
    page[PAGE_HEADER_BYTES..end].copy_from_slice(records);
    let crc = crc32c(&page[4..end]);
    page[..4].copy_from_slice(&crc.to_le_bytes());
}

/// The header and the records, if the page is intact.
pub(crate) fn decode(page: &Buf) -> Option<(PageHeader, &[u8])> {
    let (header, _) = PageHeader::read_from_prefix(page).ok()?;
    let covered = page.get(4..PAGE_HEADER_BYTES + header.records_bytes as usize)?;
    (header.magic == PAGE_MAGIC && header.crc == crc32c(covered))
        .then(|| (header, &covered[PAGE_HEADER_BYTES - 4..]))
}
