//! The superblock: a disk's identity and layout.

use std::io;

use cairn_protocol::{CHUNK_MAX_BYTES, ClusterId, DiskId, crc32c};
use cairn_reactor::{Buf, BufMut, disk::Disk};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::chunk::Chunk;
use crate::extents::Run;
use crate::page::PAGE_HEADER_BYTES;
use crate::record::{HEADER_BYTES, RECORD_MAX_BYTES, RECORD_MAX_RUNS};
use crate::writes::write_and_flush;
use crate::{ALIGNMENT_MAX_BYTES, MountFailure};

const MAGIC: [u8; 8] = *b"CAIRNUSS";
/// A disk is formatted in the first version, and raised to the second before it gets a revision or
/// a reserved chunk.
const FIRST_VERSION: u32 = 1;
pub(crate) const NEWEST_VERSION: u32 = 2;
/// The checksum ends the first sector in every version, and covers the rest of it.
const CRC_AT: usize = 508;

/// The offsets of the superblock's two copies.
pub(crate) const COPIES_AT: [usize; 2] = [0, 128 << 10];
/// The space before the first metadata area.
pub(crate) const RESERVED_BYTES: usize = 256 << 10;
const DISK_MIN_BYTES: u64 = 4 << 20;
const DISK_MIN_EXTENTS: u64 = 16;

/// The sizes and positions of a disk's regions, chosen when it is formatted or grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct DiskLayout {
    pub page_bytes: u32,
    pub extent_bytes: u32,
    pub extents: u32,
    pub max_chunks: u32,
    /// Room for the largest possible table, and for a journal after it.
    pub area_pages: u32,
    pub journal_pages: u32,
    pub data_start_bytes: u64,
}

/// The most pages that a table can take.
fn table_pages(chunks: u64, extents: u64, page_bytes: u64) -> u64 {
    let run_bytes = size_of::<Run>() + HEADER_BYTES.div_ceil(RECORD_MAX_RUNS);
    let table_bytes = (chunks + 1) * HEADER_BYTES as u64 + extents * run_bytes as u64;
    table_bytes.div_ceil(page_bytes - (PAGE_HEADER_BYTES + RECORD_MAX_BYTES) as u64)
}

impl DiskLayout {
    pub fn plan(
        size_bytes: u64,
        block_bytes: u32,
        extent_bytes: u32,
    ) -> Result<Self, MountFailure> {
        let page_bytes = block_bytes.max(4096);
        if !page_bytes.is_power_of_two() || page_bytes > ALIGNMENT_MAX_BYTES {
            let cause = format!("its blocks of {block_bytes} bytes are not supported");
            return Err(MountFailure::Geometry(cause));
        }
        if !extent_bytes.is_power_of_two()
            || !(page_bytes..=CHUNK_MAX_BYTES).contains(&extent_bytes)
        {
            return Err(MountFailure::Geometry(format!(
                "an extent must be a power of two from {page_bytes} bytes to 64 MiB, not \
                 {extent_bytes}"
            )));
        }
        let (page, extent) = (u64::from(page_bytes), u64::from(extent_bytes));
        let most_extents = size_bytes / extent;
        let max_chunks = most_extents.clamp(1024, 1 << 22);
        let table_pages = table_pages(max_chunks, most_extents, page);
        let journal_pages = (size_bytes / 8192 / page).clamp(16, (64 << 20) / page);
        let areas_bytes = 2 * (table_pages + journal_pages) * page;
        let data_start_bytes = (RESERVED_BYTES as u64 + areas_bytes).next_multiple_of(extent);
        let overhead_bytes = data_start_bytes + areas_bytes;
        let needed_bytes = DISK_MIN_BYTES.max(overhead_bytes + DISK_MIN_EXTENTS * extent);
        if size_bytes < needed_bytes {
            return Err(MountFailure::TooSmall { size_bytes, needed_bytes });
        }
        let narrow = |value: u64| {
            let cause = || format!("it is too large for extents of {extent_bytes} bytes");
            u32::try_from(value).map_err(|_| MountFailure::Geometry(cause()))
        };
        Ok(Self {
            page_bytes,
            extent_bytes,
            extents: narrow((size_bytes - overhead_bytes) / extent)?,
            max_chunks: narrow(max_chunks)?,
            area_pages: narrow(table_pages + journal_pages)?,
            journal_pages: narrow(journal_pages)?,
            data_start_bytes,
        })
    }

    /// Whether the sizes agree with each other, as those from [`Self::plan`] do.
    pub fn is_consistent(&self) -> bool {
        let (page, area_pages) = (u64::from(self.page_bytes), u64::from(self.area_pages));
        let is_size =
            |bytes: u32, least, most| bytes.is_power_of_two() && (least..=most).contains(&bytes);
        is_size(self.page_bytes, 4096, ALIGNMENT_MAX_BYTES)
            && is_size(self.extent_bytes, self.page_bytes, CHUNK_MAX_BYTES)
            && self.extents.min(self.journal_pages) > 0
            && table_pages(self.max_chunks.into(), self.extents.into(), page)
                + u64::from(self.journal_pages)
                <= area_pages
            && (RESERVED_BYTES as u64 + 2 * area_pages * page..1 << 60)
                .contains(&self.data_start_bytes)
            && self.data_start_bytes.is_multiple_of(page)
    }

    pub fn extents_bytes(&self, extents: u32) -> u64 {
        u64::from(extents) * u64::from(self.extent_bytes)
    }

    /// The parts of `data`, for which `chunk` has space, and their offsets on the disk.
    pub fn place(
        &self,
        chunk: &Chunk,
        offset_bytes: u32,
        data: &Buf,
    ) -> impl Iterator<Item = (u64, Buf)> {
        let end_bytes = offset_bytes + u32::try_from(data.len()).expect("it lies in a chunk");
        assert!(end_bytes <= chunk.info.allocated_bytes, "a write has space");
        let mut done = 0;
        chunk.pieces(self.extent_bytes, offset_bytes, end_bytes).map(move |(at, length)| {
            done += length;
            (self.data_start_bytes + at, data.slice(done - length..done))
        })
    }

    /// Where a page of an area is: its copy before the data, and its copy after.
    pub fn page_at(&self, area: u32, index: u32) -> [u64; 2] {
        let pages = u64::from(area) * u64::from(self.area_pages) + u64::from(index);
        [RESERVED_BYTES as u64, self.data_start_bytes + self.extents_bytes(self.extents)]
            .map(|start_bytes| start_bytes + pages * u64::from(self.page_bytes))
    }

    pub fn end_bytes(&self) -> u64 {
        self.page_at(1, self.area_pages)[1]
    }
}

/// The on-disk superblock, without its checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Superblock {
    magic: [u8; 8],
    pub version: u32,
    /// 0 until the format is complete.
    pub ready: u32,
    /// `ClusterId::NONE` on a disk that was formatted ahead of its use.
    pub cluster: ClusterId,
    pub disk: DiskId,
    pub layout: DiskLayout,
}

/// The result of decoding one copy of the superblock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Decoded {
    Intact(Superblock),
    /// Intact, and of an unknown version.
    Version(u32),
    /// It has the magic number but fails its checksum, and claims this version if that is unknown.
    Broken(Option<u32>),
    Other,
}

impl Superblock {
    pub fn new(cluster: ClusterId, disk: DiskId, layout: DiskLayout) -> Self {
        Self { magic: MAGIC, version: FIRST_VERSION, ready: 0, cluster, disk, layout }
    }

    pub fn encode(&self) -> Buf {
        let mut page = BufMut::zeroed(self.layout.page_bytes as usize);
        page[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        let crc = crc32c(&page[..CRC_AT]);
        page[CRC_AT..CRC_AT + 4].copy_from_slice(&crc.to_le_bytes());
        page.freeze()
    }

    /// The offsets of the copies on `disk` that differ from this superblock. The worse copy comes
    /// first, to be rewritten while the other still identifies the disk.
    pub async fn stale_copies(&self, disk: &Disk) -> Vec<u64> {
        let (page, mut stale) = (self.encode(), Vec::new());
        for at in COPIES_AT.map(|at| at as u64) {
            match disk.read_at(at, page.len()).await {
                Ok(found) if found == page => {}
                Ok(found) if found[..8] == page[..8] => stale.push(at),
                _ => stale.insert(0, at),
            }
        }
        stale
    }

    /// Rewrites each copy that differs, one at a time so that a power cut cannot tear both.
    pub async fn sync(&self, disk: &Disk) -> io::Result<()> {
        for at in self.stale_copies(disk).await {
            write_and_flush(disk, &[(at, self.encode())]).await?;
        }
        Ok(())
    }

    pub fn decode(bytes: &[u8]) -> Decoded {
        let (found, _) = Self::read_from_prefix(bytes).expect("a sector is longer");
        let intact = bytes[CRC_AT..CRC_AT + 4] == crc32c(&bytes[..CRC_AT]).to_le_bytes();
        let is_known = (FIRST_VERSION..=NEWEST_VERSION).contains(&found.version);
        match (found.magic == MAGIC, intact, is_known) {
            (false, _, _) => Decoded::Other,
            (true, true, true) => Decoded::Intact(found),
            (true, true, false) => Decoded::Version(found.version),
            (true, false, _) => Decoded::Broken((!is_known).then_some(found.version)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layouts_fit_their_disks_and_waste_little() {
        for (size_bytes, block_bytes, extent_bytes, data_permille) in [
            (16 << 20, 512, 16 << 10, 940),
            (64 << 20, 64 << 10, 256 << 10, 900),
            (8 << 30, 4096, 256 << 10, 998),
            (64 << 40, 4096, 256 << 10, 999),
        ] {
            let layout = DiskLayout::plan(size_bytes, block_bytes, extent_bytes).unwrap();
            assert!(layout.is_consistent() && layout.end_bytes() <= size_bytes);
            assert!(layout.page_at(1, layout.area_pages)[0] <= layout.data_start_bytes);
            assert!(layout.extents_bytes(layout.extents) * 1000 / size_bytes >= data_permille);
        }
    }
}
