//! Mounting a disk, and formatting a blank one.

use std::io;

use cairn_protocol::{ClusterId, DiskId};
use cairn_reactor::disk::Disk;
use cairn_reactor::{BufMut, random};

use crate::error::is_out_of_space;
use crate::extents::{Allocator, Run};
use crate::journal::Journal;
use crate::probe::{self, BLANK_BYTES};
use crate::record::ChunkTable;
use crate::state::Shared;
use crate::superblock::{COPIES_AT, DiskLayout, RESERVED_BYTES, Superblock};
use crate::write_ahead::replay;
use crate::writes::write_and_flush;
use crate::{MountFailure, Options, growth};

/// Checks and loads a disk, and makes it ready for changes.
pub(crate) async fn prepare(
    disk: Disk,
    cluster: ClusterId,
    options: Options,
) -> Result<(Shared, Journal), MountFailure> {
    let mut superblock = match read_superblock(&disk).await? {
        Some(found) if [ClusterId::NONE, cluster].contains(&found.cluster) => found,
        Some(found) => {
            return Err(MountFailure::OtherCluster { found: found.cluster, expected: cluster });
        }
        None if !options.format_blank => return Err(MountFailure::Blank),
        None => {
            let (size_bytes, block_bytes) = (disk.size_bytes(), disk.physical_block_bytes());
            let plan = DiskLayout::plan(size_bytes, block_bytes, options.extent_bytes);
            Superblock::new(cluster, DiskId(random().max(1)), plan?)
        }
    };
    // This adopts a disk that belongs to no cluster.
    superblock.cluster = cluster;
    check_fit(&disk, &superblock.layout)?;
    let is_new = superblock.ready == 0;
    if !is_new {
        // A killed process leaves writes in the device's cache. What replay reads must be durable.
        disk.flush().await?;
    }
    let (mut journal, mut table) = Journal::load(&disk, &superblock).await?;
    // Nothing is written to a disk whose metadata is impossible.
    free_space(&table, &superblock.layout)?;
    replay::load(&disk, &superblock.layout, &mut table).await?;
    // Before any page is written, since an interrupted growth leaves superblocks that differ.
    superblock.sync(&disk).await?;
    replay::apply(&disk, &superblock.layout, &mut table, !options.sparse).await?;
    if !is_new {
        growth::grow(&disk, &mut superblock, &mut journal, &mut table).await?;
    }
    let mut allocator = free_space(&table, &superblock.layout)?;
    // Space freed just before a stop was not discarded, and a new device may have been used before.
    if options.discard || options.sparse && !is_new {
        let free: Vec<_> = allocator.free.iter().collect();
        free.into_iter().for_each(|run| allocator.queue_discard(run));
    }
    // A new generation has two good copies of everything, and no torn end to write after.
    let update = journal.compact(&table);
    write_and_flush(&disk, &update.pages).await?;
    write_and_flush(&disk, &update.invalidation).await?;
    if options.sparse {
        // The file may have been copied with holes. If its file system is full, it is too late.
        match write_and_flush(&disk, &journal.prealloc_writes()).await {
            Err(error) if is_out_of_space(&error) && !is_new => {}
            result => result?,
        }
    }
    superblock.ready = 1;
    superblock.sync(&disk).await?;
    Ok((Shared::new(disk, superblock, options, table, allocator), journal))
}

pub(crate) fn check_fit(disk: &Disk, layout: &DiskLayout) -> Result<(), MountFailure> {
    if !layout.is_consistent() {
        return Err(MountFailure::Damaged("the sizes in its superblock contradict each other"));
    }
    let (size_bytes, needed_bytes) = (disk.size_bytes(), layout.end_bytes());
    if size_bytes < needed_bytes {
        return Err(MountFailure::Shrunk { size_bytes, needed_bytes });
    }
    if disk.physical_block_bytes() > layout.page_bytes {
        let cause = "its blocks are larger than those of the device on which it was formatted";
        return Err(MountFailure::Geometry(cause.into()));
    }
    Ok(())
}

pub(crate) fn free_space(
    table: &ChunkTable,
    layout: &DiskLayout,
) -> Result<Allocator, MountFailure> {
    let mut allocator = Allocator::default();
    allocator.free.insert(Run { start: 0, count: layout.extents });
    for &run in table.chunks.values().flat_map(|chunk| &chunk.runs) {
        if allocator.free.remove(run) != run.count {
            return Err(MountFailure::Damaged("two chunks claim the same space"));
        }
    }
    Ok(allocator)
}

/// The disk's superblock, or `None` if it is blank or too small to tell.
pub(crate) async fn read_superblock(disk: &Disk) -> Result<Option<Superblock>, MountFailure> {
    let size_bytes = disk.size_bytes();
    if size_bytes >= BLANK_BYTES as u64 {
        if let Some(found) = probe::identify(&read_reserved(disk).await?)? {
            return Ok(Some(found));
        }
        let head = disk.read_at(0, BLANK_BYTES).await?;
        let tail = disk.read_at(size_bytes - BLANK_BYTES as u64, BLANK_BYTES).await?;
        probe::require_blank(&head, &tail)?;
    }
    Ok(None)
}

/// The start of the disk, with zeros for one half if only the other can be read.
async fn read_reserved(disk: &Disk) -> io::Result<BufMut> {
    let mut reserved = BufMut::zeroed(RESERVED_BYTES);
    let half_bytes = COPIES_AT[1];
    let mut errors = Vec::new();
    for at in COPIES_AT {
        match disk.read_at(at as u64, half_bytes).await {
            Ok(half) => reserved[at..at + half_bytes].copy_from_slice(&half),
            Err(error) => errors.push(error),
        }
    }
    if errors.len() == COPIES_AT.len() { Err(errors.remove(0)) } else { Ok(reserved) }
}
