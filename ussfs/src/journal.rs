//! Metadata on disk. Two areas are used in turn, each holding a chunk table followed by a journal.
//! Every page is stored twice.

use cairn_reactor::disk::Disk;
use cairn_reactor::{Buf, BufMut, random};

use crate::MountFailure;
use crate::page::{self, PAGE_HEADER_BYTES, PAGE_VERSION, TableId};
use crate::record::{ChunkTable, Records};
use crate::superblock::{DiskLayout, Superblock};
use crate::writes::Writes;

/// The most that one request reads or writes.
pub(crate) const TRANSFER_BYTES: u32 = 1 << 20;
/// The most of an area that is preallocated in a sparse file.
const PREALLOC_BYTES: u32 = 4 << 20;

/// The writes that make some records durable.
#[derive(Default)]
pub(crate) struct JournalUpdate {
    pub pages: Writes,
    /// Zeroes the previous table's first page, once `pages` are durable and before anything relies
    /// on them. Otherwise, damage to the new table would bring the old one back unnoticed.
    pub invalidation: Writes,
}

/// The journal's write position. It encodes records into pages, which the caller writes.
pub(crate) struct Journal {
    layout: DiskLayout,
    table: TableId,
    next_page: u32,
    /// How many of the pages that were loaded had only one good copy.
    pub bad_copies: u32,
}

impl Journal {
    /// For a disk that has no table yet.
    pub fn blank(superblock: &Superblock) -> Self {
        let table =
            TableId { disk: superblock.disk, generation: 0, nonce: 0, pages: 0, reserved: 0 };
        Self { layout: superblock.layout, table, next_page: 0, bad_copies: 0 }
    }

    /// Adds records to the journal, unless it is full.
    pub fn append(&mut self, records: &Records) -> Option<JournalUpdate> {
        let groups = records.pack(self.layout.page_bytes as usize - PAGE_HEADER_BYTES);
        let room = self.table.pages + self.layout.journal_pages - self.next_page;
        (groups.len() <= room as usize)
            .then(|| JournalUpdate { pages: self.encode(&groups), invalidation: Vec::new() })
    }

    /// Begins the next generation with all of `table`.
    pub fn compact(&mut self, table: &ChunkTable) -> JournalUpdate {
        let records = table.to_records();
        let groups = records.pack(self.layout.page_bytes as usize - PAGE_HEADER_BYTES);
        let pages = u32::try_from(groups.len()).expect("chunks and extents are bounded");
        assert!(pages + self.layout.journal_pages <= self.layout.area_pages, "the table fits");
        let zeros = BufMut::zeroed(self.layout.page_bytes as usize).freeze();
        let invalidation = self.layout.page_at(self.table.area(), 0).map(|at| (at, zeros.clone()));
        let generation = self.table.generation + 1;
        self.table = TableId { generation, nonce: random(), pages, ..self.table };
        self.next_page = 0;
        JournalUpdate { pages: self.encode(&groups), invalidation: invalidation.into() }
    }

    /// Zeros for the unused pages at the start of each area, once a compaction is durable. They give
    /// a sparse file real blocks there, so that chunks can be deleted when its file system is full.
    pub fn prealloc_writes(&self) -> Writes {
        let DiskLayout { area_pages, journal_pages, page_bytes, .. } = self.layout;
        let end = area_pages.min(2 * journal_pages).min(PREALLOC_BYTES / page_bytes);
        let zeros = BufMut::zeroed((end * page_bytes) as usize).freeze();
        let unused = |area| {
            let start = if area == self.table.area() { self.next_page.min(end) } else { 0 };
            let zeros = zeros.slice((start * page_bytes) as usize..);
            self.layout.page_at(area, start).map(|at| (at, zeros.clone()))
        };
        (0..2).flat_map(unused).collect()
    }

    /// The same journal in another layout. Only [`Self::compact`] may follow.
    pub fn moved_to(&self, layout: DiskLayout) -> Self {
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
                page::encode(page, self.table, self.next_page, batch_start, records);
                self.next_page += 1;
            }
            let bytes = bytes.freeze();
            writes.extend(places.map(|at| (at, bytes.clone())));
        }
        writes
    }

    /// Replays the newest complete table and its journal, of which a disk whose format is
    /// incomplete has none. Only [`Self::compact`] may follow.
    pub async fn load(
        disk: &Disk,
        superblock: &Superblock,
    ) -> Result<(Self, ChunkTable), MountFailure> {
        if superblock.ready == 0 {
            return Ok((Self::blank(superblock), ChunkTable::default()));
        }
        let layout = superblock.layout;
        let mut candidates = Vec::new();
        for area in 0..2 {
            for at in layout.page_at(area, 0) {
                let page = read_pages(disk, &layout, at, 1).await.remove(0);
                if let Some((header, _)) = page.as_ref().and_then(page::decode)
                    && (header.table.disk, header.table.area()) == (superblock.disk, area)
                {
                    if header.version != PAGE_VERSION {
                        return Err(MountFailure::UnknownVersion(header.version));
                    }
                    if !candidates.contains(&header.table) {
                        candidates.push(header.table);
                    }
                }
            }
        }
        candidates.sort_by_key(|id| std::cmp::Reverse(id.generation));
        for id in candidates {
            if let Some((table, bad_copies)) = replay(disk, &layout, id).await? {
                if id.generation >= 1 << 63 || table.chunks.len() > layout.max_chunks as usize {
                    return Err(MountFailure::Damaged("its table is impossible"));
                }
                let next_page = id.pages + layout.journal_pages;
                return Ok((Self { layout, table: id, next_page, bad_copies }, table));
            }
        }
        Err(MountFailure::Damaged("no table is complete"))
    }
}

/// The table and how many pages had only one good copy, or `None` if it was never finished.
async fn replay(
    disk: &Disk,
    layout: &DiskLayout,
    id: TableId,
) -> Result<Option<(ChunkTable, u32)>, MountFailure> {
    let (mut table, mut bad_copies) = (ChunkTable::default(), 0);
    let mut first_missing = None;
    let end = id.pages.saturating_add(layout.journal_pages).min(layout.area_pages);
    let step = TRANSFER_BYTES / layout.page_bytes;
    for start in (0..end).step_by(step as usize) {
        let count = step.min(end - start);
        let [front, back] = layout.page_at(id.area(), start);
        let front = read_pages(disk, layout, front, count).await;
        let back = read_pages(disk, layout, back, count).await;
        for (index, copies) in (start..).zip(front.into_iter().zip(back).map(<[_; 2]>::from)) {
            let intact = copies.iter().flatten().filter_map(page::decode);
            let mut intact =
                intact.filter(|(header, _)| header.table == id && header.index == index);
            match (intact.next(), first_missing) {
                (Some((_, records)), None) => {
                    bad_copies += u32::from(intact.next().is_none());
                    table.replay(records, layout.extents, layout.extent_bytes)?;
                }
                (Some((header, _)), Some(missing)) if header.batch_start > missing => {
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
    Ok(first_missing.is_none_or(|missing| missing >= id.pages).then_some((table, bad_copies)))
}

/// Each page, or `None` if the device cannot read it.
async fn read_pages(disk: &Disk, layout: &DiskLayout, at: u64, count: u32) -> Vec<Option<Buf>> {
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
