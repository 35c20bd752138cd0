//! Metadata on disk. Two areas are used in turn, each holding a chunk table followed by a journal.
//! Every page is stored twice.

use std::io;

use cairn_protocol::{DiskId, crc32c};
use cairn_reactor::disk::Disk;
use cairn_reactor::{Buf, BufMut, random};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::MountFailure;
use crate::record::{Records, Table};
use crate::superblock::{Layout, Superblock};

pub(crate) const PAGE_MAGIC: [u8; 4] = *b"USSJ";
pub(crate) const PAGE_HEAD_BYTES: usize = size_of::<PageHead>();
const PAGE_VERSION: u32 = 1;
/// The most that one request reads or writes.
pub(crate) const TRANSFER_BYTES: u32 = 1 << 20;
/// The most of an area that is preallocated in a sparse file.
const BACKED_BYTES: u32 = 4 << 20;

/// The header of a metadata page.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PageHead {
    /// Covers the rest of the header, and the records.
    crc: u32,
    magic: [u8; 4],
    version: u32,
    records_bytes: u32,
    table: TableId,
    index: u32,
    /// The first page of this page's batch. All pages before that one were already durable.
    batch_start: u32,
}

/// Which table a page belongs to, or follows.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TableId {
    disk: DiskId,
    /// Even generations are in area 0, and odd ones in area 1.
    generation: u64,
    /// Tells apart two attempts at the same generation.
    nonce: u64,
    pages: u32,
    reserved: u32,
}

impl TableId {
    fn area(&self) -> u32 {
        u32::from(!self.generation.is_multiple_of(2))
    }
}

/// Bytes and their offsets on the disk.
pub(crate) type Writes = Vec<(u64, Buf)>;

/// Issues the writes without a flush, and returns once all have ended.
pub(crate) async fn write_all(disk: &Disk, writes: &[(u64, Buf)]) -> io::Result<()> {
    let mut result = Ok(());
    for group in writes.chunks(16) {
        let ops: Vec<_> =
            group.iter().map(|(at, bytes)| disk.write_at(*at, bytes.clone())).collect();
        for op in ops {
            result = result.and(op.await);
        }
    }
    result
}

pub(crate) async fn write_and_flush(disk: &Disk, writes: &[(u64, Buf)]) -> io::Result<()> {
    write_all(disk, writes).await?;
    disk.flush().await
}

/// The writes that make some records durable.
#[derive(Default)]
pub(crate) struct Update {
    pub pages: Writes,
    /// Zeroes the previous table's first page, once `pages` are durable and before anything relies
    /// on them. Otherwise, damage to the new table would bring the old one back unnoticed.
    pub erasure: Writes,
}

/// The journal's write position. It encodes records into pages, which the caller writes.
pub(crate) struct Journal {
    layout: Layout,
    table: TableId,
    next_page: u32,
    /// How many of the pages that were loaded had only one good copy.
    pub lone_pages: u32,
}

impl Journal {
    /// For a disk that has no table yet.
    pub fn blank(superblock: &Superblock) -> Self {
        let table =
            TableId { disk: superblock.disk, generation: 0, nonce: 0, pages: 0, reserved: 0 };
        Self { layout: superblock.layout, table, next_page: 0, lone_pages: 0 }
    }

    /// Adds records to the journal, unless it is full.
    pub fn append(&mut self, records: &Records) -> Option<Update> {
        let groups = records.pack(self.layout.page_bytes as usize - PAGE_HEAD_BYTES);
        let room = self.table.pages + self.layout.journal_pages - self.next_page;
        (groups.len() <= room as usize)
            .then(|| Update { pages: self.encode(&groups), erasure: Vec::new() })
    }

    /// Begins the next generation with all of `table`.
    pub fn compact(&mut self, table: &Table) -> Update {
        let records = table.snapshot();
        let groups = records.pack(self.layout.page_bytes as usize - PAGE_HEAD_BYTES);
        let pages = u32::try_from(groups.len()).expect("chunks and extents are bounded");
        assert!(pages + self.layout.journal_pages <= self.layout.area_pages, "the table fits");
        let zeros = BufMut::zeroed(self.layout.page_bytes as usize).freeze();
        let erasure = self.layout.page_at(self.table.area(), 0).map(|at| (at, zeros.clone()));
        let generation = self.table.generation + 1;
        self.table = TableId { generation, nonce: random(), pages, ..self.table };
        self.next_page = 0;
        Update { pages: self.encode(&groups), erasure: erasure.into() }
    }

    /// Zeros for the unused pages at the start of each area, once a compaction is durable. They give
    /// a sparse file real blocks there, so that chunks can be deleted when its file system is full.
    pub fn backing(&self) -> Writes {
        let Layout { area_pages, journal_pages, page_bytes, .. } = self.layout;
        let end = area_pages.min(2 * journal_pages).min(BACKED_BYTES / page_bytes);
        let zeros = BufMut::zeroed((end * page_bytes) as usize).freeze();
        let unused = |area| {
            let start = if area == self.table.area() { self.next_page.min(end) } else { 0 };
            let zeros = zeros.slice((start * page_bytes) as usize..);
            self.layout.page_at(area, start).map(|at| (at, zeros.clone()))
        };
        (0..2).flat_map(unused).collect()
    }

    /// The same journal in another layout. Only [`Self::compact`] may follow.
    pub fn moved_to(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    fn encode(&mut self, groups: &[&[u8]]) -> Writes {
        let page_bytes = self.layout.page_bytes as usize;
        let batch_start = self.next_page;
        let mut writes = Vec::new();
        for groups in groups.chunks(TRANSFER_BYTES as usize / page_bytes) {
            let places = self.layout.page_at(self.table.area(), self.next_page);
            let mut bytes = BufMut::zeroed(groups.len() * page_bytes);
            for (page, records) in bytes.chunks_exact_mut(page_bytes).zip(groups) {
                let head = PageHead {
                    crc: 0,
                    magic: PAGE_MAGIC,
                    version: PAGE_VERSION,
                    records_bytes: records.len().try_into().expect("they fit in a page"),
                    table: self.table,
                    index: self.next_page,
                    batch_start,
                };
                let end = PAGE_HEAD_BYTES + records.len();
                page[..PAGE_HEAD_BYTES].copy_from_slice(head.as_bytes());
                page[PAGE_HEAD_BYTES..end].copy_from_slice(records);
                let crc = crc32c(&page[4..end]);
                page[..4].copy_from_slice(&crc.to_le_bytes());
                self.next_page += 1;
            }
            let bytes = bytes.freeze();
            writes.extend(places.map(|at| (at, bytes.clone())));
        }
        writes
    }

    /// Replays the newest complete table and its journal. Only [`Self::compact`] may follow.
    pub async fn load(disk: &Disk, superblock: &Superblock) -> Result<(Self, Table), MountFailure> {
        let layout = superblock.layout;
        let mut candidates = Vec::new();
        for area in 0..2 {
            for at in layout.page_at(area, 0) {
                let page = read_pages(disk, &layout, at, 1).await.remove(0);
                if let Some((head, _)) = page.as_ref().and_then(decode)
                    && (head.table.disk, head.table.area()) == (superblock.disk, area)
                {
                    if head.version != PAGE_VERSION {
                        return Err(MountFailure::UnknownVersion(head.version));
                    }
                    if !candidates.contains(&head.table) {
                        candidates.push(head.table);
                    }
                }
            }
        }
        candidates.sort_by_key(|id| std::cmp::Reverse(id.generation));
        for id in candidates {
            if let Some((table, lone_pages)) = replay(disk, &layout, id).await? {
                if id.generation >= 1 << 63 || table.chunks.len() > layout.max_chunks as usize {
                    return Err(MountFailure::Damaged("its table is impossible"));
                }
                let next_page = id.pages + layout.journal_pages;
                return Ok((Self { layout, table: id, next_page, lone_pages }, table));
            }
        }
        Err(MountFailure::Damaged("no table is complete"))
    }
}

/// The table and how many pages had only one good copy, or `None` if it was never finished.
async fn replay(
    disk: &Disk,
    layout: &Layout,
    id: TableId,
) -> Result<Option<(Table, u32)>, MountFailure> {
    let (mut table, mut lone_pages) = (Table::default(), 0);
    let mut first_missing = None;
    let end = id.pages.saturating_add(layout.journal_pages).min(layout.area_pages);
    let step = TRANSFER_BYTES / layout.page_bytes;
    for start in (0..end).step_by(step as usize) {
        let count = step.min(end - start);
        let [front, back] = layout.page_at(id.area(), start);
        let front = read_pages(disk, layout, front, count).await;
        let back = read_pages(disk, layout, back, count).await;
        for (index, copies) in (start..).zip(front.into_iter().zip(back).map(<[_; 2]>::from)) {
            let intact = copies.iter().flatten().filter_map(decode);
            let mut intact = intact.filter(|(head, _)| head.table == id && head.index == index);
            match (intact.next(), first_missing) {
                (Some((_, records)), None) => {
                    lone_pages += u32::from(intact.next().is_none());
                    table.replay(records, layout)?;
                }
                (Some((head, _)), Some(missing)) if head.batch_start > missing => {
                    return Err(MountFailure::Damaged("both copies of a committed page are lost"));
                }
                (None, None) if copies.iter().all(Option::is_none) => {
                    return Err(MountFailure::Damaged("neither copy of a page can be read"));
                }
                (None, None) => first_missing = Some(index),
                (_, Some(_)) => {}
            }
        }
    }
    Ok(first_missing.is_none_or(|missing| missing >= id.pages).then_some((table, lone_pages)))
}

fn decode(page: &Buf) -> Option<(PageHead, &[u8])> {
    let (head, _) = PageHead::read_from_prefix(page).ok()?;
    let covered = page.get(4..PAGE_HEAD_BYTES + head.records_bytes as usize)?;
    (head.magic == PAGE_MAGIC && head.crc == crc32c(covered))
        .then(|| (head, &covered[PAGE_HEAD_BYTES - 4..]))
}

/// Each page, or `None` if the device cannot read it.
async fn read_pages(disk: &Disk, layout: &Layout, at: u64, count: u32) -> Vec<Option<Buf>> {
    let page_bytes = layout.page_bytes as usize;
    let whole = disk.read_at(at, count as usize * page_bytes).await;
    let mut pages = Vec::new();
    for start in (0..count as usize).map(|index| index * page_bytes) {
        pages.push(match &whole {
            Ok(bytes) => Some(bytes.slice(start..start + page_bytes)),
            Err(_) => disk.read_at(at + start as u64, page_bytes).await.ok(),
        });
    }
    pages
}
