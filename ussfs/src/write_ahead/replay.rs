//! Reading the write-ahead area at a mount, to find what the chunks' extents still lack.
//!
//! An append's bytes go to its chunk even if they fail their checksum. Segment recovery then finds
//! in the chunk what a power cut or damage did to them, as if they had been written in place.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use cairn_protocol::unit::UNREADABLE_FILL;
use cairn_protocol::{ChunkId, Epoch, crc32c};
use cairn_reactor::{disk::Disk, random};
use futures_util::future::join_all;

use super::format::{self, Directory, Entry, RECORD_MAX_BYTES, SECTOR_BYTES};
use super::ring::{AREA, area_min_bytes};
use crate::chunk::Chunk;
use crate::journal::TRANSFER_BYTES;
use crate::pending::Span;
use crate::record::ChunkTable;
use crate::superblock::DiskLayout;
use crate::writes::write_all;
use crate::{MountFailure, metrics};

/// A replay gives a sector up for good, so it does not take one failed read for that.
const READ_ATTEMPTS: usize = 4;
/// With more unreadable sectors than this the mount fails, and changes nothing.
const UNREADABLE_SECTORS_MAX: u32 = 256;
const CHUNKS_AT_ONCE: usize = 32;

/// An entry, with its bytes as they were found.
struct FoundEntry<'a> {
    entry: Entry,
    data: &'a [u8],
    /// A later record shows that this entry's record was durable.
    was_durable: bool,
}

impl FoundEntry<'_> {
    fn range(&self) -> Range<u32> {
        self.entry.offset_bytes..self.entry.offset_bytes.saturating_add(self.entry.length_bytes)
    }
}

/// Reads what the device can read, for one replay.
struct SectorReader<'a> {
    disk: &'a Disk,
    layout: &'a DiskLayout,
    unreadable_sectors: Cell<u32>,
}

impl SectorReader<'_> {
    /// Pages of a chunk's space, and where in them the unreadable sectors begin.
    async fn read(&self, chunk: &Chunk, pages: Range<u32>) -> io::Result<(Vec<u8>, Vec<usize>)> {
        let (mut bytes, mut unreadable) = (Vec::with_capacity(pages.len()), Vec::new());
        let sector_bytes = self.disk.logical_block_bytes() as usize;
        let mut left: Vec<_> =
            chunk.pieces(self.layout.extent_bytes, pages.start, pages.end).collect();
        left.reverse();
        while let Some((at, length)) = left.pop() {
            let mut result = Err(io::ErrorKind::FileTooLarge.into());
            for _ in 0..if length == sector_bytes { READ_ATTEMPTS } else { 1 } {
                if result.is_err() && length <= TRANSFER_BYTES as usize {
                    result = self.disk.read_at(self.layout.data_start_bytes + at, length).await;
                }
            }
            match result {
                Ok(read) => bytes.extend_from_slice(&read),
                Err(_) if length > sector_bytes => {
                    let half = (length / 2).next_multiple_of(sector_bytes);
                    left.extend([(at + half as u64, length - half), (at, half)]);
                }
                Err(error) if self.unreadable_sectors.get() == UNREADABLE_SECTORS_MAX => {
                    return Err(error);
                }
                Err(_) => {
                    self.unreadable_sectors.update(|count| count + 1);
                    unreadable.push(bytes.len());
                    bytes.resize(bytes.len() + length, UNREADABLE_FILL);
                }
            }
        }
        Ok((bytes, unreadable))
    }
}

/// Puts the pages that packed chunks' extents lack in the chunks' pending bytes, and marks the
/// chunks that damage has hit. Nothing is written.
pub(crate) async fn load(
    disk: &Disk,
    layout: &DiskLayout,
    table: &mut ChunkTable,
) -> Result<(), MountFailure> {
    // A chunk is exact until its first append.
    let is_written = |chunk: &Chunk| chunk.info.packed && !chunk.info.exact;
    let area = table.chunks.get(&AREA).filter(|area| is_complete(area, layout));
    let Some(area) = area.filter(|_| table.chunks.values().any(is_written)) else { return Ok(()) };
    let reader = SectorReader { disk, layout, unreadable_sectors: Cell::new(0) };
    let (mut bytes, unreadable) = reader.read(area, 0..area.info.allocated_bytes).await?;
    let size_bytes = bytes.len();
    let offset_of = |position| usize::try_from(position % size_bytes as u64).expect("it is small");
    // This makes a record that wraps around contiguous.
    bytes.reserve_exact(RECORD_MAX_BYTES);
    while bytes.len() < size_bytes + RECORD_MAX_BYTES {
        bytes.extend_from_within(..size_bytes.min(size_bytes + RECORD_MAX_BYTES - bytes.len()));
    }
    let records = needed_records(&bytes, size_bytes, area.info.epoch.0, layout.page_bytes)?;

    let mut next = records.last().map_or(0, |last| last.id.oldest);
    let (mut by_chunk, mut is_record_lost) = (BTreeMap::<ChunkId, Vec<_>>::new(), false);
    for (nth, record) in records.iter().enumerate() {
        is_record_lost |= record.id.position != next;
        next = record.id.position + record.record_bytes(layout.page_bytes) as u64;
        for (entry, data) in record.contents(&bytes[offset_of(record.id.position)..]) {
            let found = FoundEntry { entry, data, was_durable: nth + 1 < records.len() };
            // An append for which the journal has no space was not acknowledged.
            let has_space = |chunk: &Chunk| found.range().end <= chunk.info.allocated_bytes;
            if table.chunks.get(&entry.chunk).is_some_and(|it| is_written(it) && has_space(it)) {
                by_chunk.entry(entry.chunk).or_default().push(found);
            }
        }
    }
    let next_page = offset_of(next)..offset_of(next) + layout.page_bytes as usize;
    is_record_lost |= unreadable.iter().any(|at| next_page.contains(at));

    let mut chunks = table.chunks.iter_mut().filter(|(_, chunk)| is_written(chunk)).peekable();
    while chunks.peek().is_some() {
        let group = chunks.by_ref().take(CHUNKS_AT_ONCE).map(|(id, chunk)| {
            chunk.info.may_lack_appends |= is_record_lost;
            chunk.info.damaged |= is_record_lost;
            restore(&reader, chunk, by_chunk.remove(id).unwrap_or_default())
        });
        join_all(group).await.into_iter().collect::<io::Result<()>>()?;
    }
    if is_record_lost {
        metrics::LOST_RECORDS.inc();
        tracing::warn!("a record of a write-ahead area is lost; other replicas will replace it");
    }
    Ok(())
}

/// A crash may have cut the area's creation short.
fn is_complete(Chunk { info, .. }: &Chunk, layout: &DiskLayout) -> bool {
    info.allocated_bytes == info.capacity_bytes
        && info.allocated_bytes >= area_min_bytes(layout.page_bytes)
}

/// The last record and those that it says are needed, in order, as far as they can be found.
fn needed_records(
    bytes: &[u8],
    size_bytes: usize,
    nonce: u64,
    page_bytes: u32,
) -> Result<Vec<Directory>, MountFailure> {
    let mut found = BTreeMap::<u64, Directory>::new();
    for at in (0..size_bytes).step_by(SECTOR_BYTES) {
        if let Some(record) = format::decode(&bytes[at..], nonce, page_bytes)?
            && found.get(&record.id.position).is_none_or(|it| it.id.attempt < record.id.attempt)
        {
            found.insert(record.id.position, record);
        }
    }
    let oldest = found.last_key_value().map_or(0, |(_, last)| last.id.oldest);
    Ok(found.split_off(&oldest).into_values().collect())
}

/// Applies a chunk's entries to what its extents hold, and keeps the pages that they change.
async fn restore(
    reader: &SectorReader<'_>,
    chunk: &mut Chunk,
    mut entries: Vec<FoundEntry<'_>>,
) -> io::Result<()> {
    let page_bytes = reader.layout.page_bytes;
    let pages_of =
        |Range::<u32> { start, end }| start - start % page_bytes..end.next_multiple_of(page_bytes);
    // Entries that overlap have the same bytes unless they are damaged, so their order is free.
    entries.sort_by_key(|found| found.entry.offset_bytes);
    let mut entries = entries.iter().peekable();
    while let Some(first) = entries.next() {
        let (mut pages, mut group) = (pages_of(first.range()), vec![first]);
        while let Some(found) = entries.next_if(|found| found.range().start <= pages.end) {
            pages.end = pages.end.max(pages_of(found.range()).end);
            group.push(found);
        }
        let (mut bytes, _) = reader.read(chunk, pages.clone()).await?;
        let within =
            |it: Range<u32>| (it.start - pages.start) as usize..(it.end - pages.start) as usize;
        let mut changed = None::<Range<u32>>;
        // The intact entries come last, so that they prevail.
        let (intact, broken): (Vec<_>, Vec<_>) =
            group.into_iter().partition(|found| crc32c(found.data) == found.entry.crc);
        for (found, is_intact) in
            broken.into_iter().map(|it| (it, false)).chain(intact.into_iter().map(|it| (it, true)))
        {
            let (range, place) = (found.range(), &mut bytes[within(found.range())]);
            let is_needless = match is_intact {
                true => place == found.data,
                false => found.entry.is_copy() || crc32c(place) == found.entry.crc,
            };
            if !is_needless {
                place.copy_from_slice(found.data);
                let was_durable = found.was_durable || range.start < chunk.info.length_bytes;
                chunk.info.damaged |= !is_intact && was_durable;
                let before = changed.unwrap_or(range.clone());
                changed = Some(before.start.min(range.start)..before.end.max(range.end));
            }
        }
        chunk.pending.spans.extend(changed.map(pages_of).map(|changed| Span {
            start_bytes: changed.start,
            bytes: bytes[within(changed)].to_vec(),
        }));
    }
    Ok(())
}

/// Makes what [`load`] found durable in the chunks' extents, and changes the table so that it
/// refers to no record. A compaction must follow before the area is written again.
pub(crate) async fn apply(
    disk: &Disk,
    layout: &DiskLayout,
    table: &mut ChunkTable,
    keeps_area: bool,
) -> io::Result<()> {
    let (mut writes, mut is_changed) = (Vec::new(), false);
    for chunk in table.chunks.values_mut() {
        chunk.info.packed = false;
        for span in std::mem::take(&mut chunk.pending.spans) {
            metrics::REPLAYED_BYTES.inc_by(span.bytes.len() as u64);
            let data = span.copy(span.pages(layout.page_bytes));
            writes.extend(layout.place(chunk, span.start_bytes, &data));
            is_changed = true;
        }
        if writes.len() >= CHUNKS_AT_ONCE {
            write_all(disk, &std::mem::take(&mut writes)).await?;
        }
    }
    if is_changed {
        write_all(disk, &writes).await?;
        disk.flush().await?;
    }
    match table.chunks.get_mut(&AREA) {
        Some(area) if keeps_area && is_complete(area, layout) => area.info.epoch = Epoch(random()),
        _ => drop(table.chunks.remove(&AREA)),
    }
    Ok(())
}
