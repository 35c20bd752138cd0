//! Giving a disk that has grown the layout that a format would give it now.
//!
//! The metadata areas grow with the disk, so those at the front displace the first extents, whose
//! contents move to the new space. Nothing of the old layout is overwritten until both superblocks
//! name the new one, so a crash leaves one layout or the other intact.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use cairn_reactor::disk::Disk;
use cairn_reactor::sleep;

use crate::chunk::Chunk;
use crate::extents::Run;
use crate::journal::{Journal, TRANSFER_BYTES};
use crate::record::ChunkTable;
use crate::state::Shared;
use crate::superblock::{DiskLayout, Superblock};
use crate::writes::write_and_flush;

const SIZE_POLL: Duration = Duration::from_secs(1);

/// The new layout, and how old extents map to it.
struct GrowthPlan {
    layout: DiskLayout,
    /// The old extents below this move, and the numbers of the others fall by as much.
    displaced: u32,
    /// The first new extent that lies beyond the end of the old layout.
    first_new: u32,
}

/// `None` unless the new space holds all that must be written before the superblocks change.
fn plan(old: &DiskLayout, size_bytes: u64) -> Option<GrowthPlan> {
    let layout = DiskLayout::plan(size_bytes, old.page_bytes, old.extent_bytes).ok()?;
    let extent_bytes = u64::from(old.extent_bytes);
    let shift_bytes = layout.data_start_bytes.checked_sub(old.data_start_bytes)?;
    let displaced = u32::try_from(shift_bytes / extent_bytes).ok()?;
    let old_bytes = old.end_bytes().saturating_sub(layout.data_start_bytes);
    let first_new = u32::try_from(old_bytes.div_ceil(extent_bytes)).ok()?;
    let fits = shift_bytes.is_multiple_of(extent_bytes)
        && layout.max_chunks >= old.max_chunks
        && layout.extents > old.extents
        && layout.extents >= first_new.checked_add(displaced.min(old.extents))?;
    fits.then_some(GrowthPlan { layout, displaced, first_new })
}

/// Gives the disk a new layout if it has grown. A compaction must follow, since the table then has
/// only its second copy.
pub(crate) async fn grow(
    disk: &Disk,
    superblock: &mut Superblock,
    journal: &mut Journal,
    table: &mut ChunkTable,
) -> io::Result<()> {
    let (id, old) = (superblock.disk, superblock.layout);
    let Some(plan) = plan(&old, disk.size_bytes()) else { return Ok(()) };
    match fill_new_space(disk, &old, &plan, journal, table).await {
        Ok(moved) => (*journal, *table) = moved,
        Err(error) => {
            tracing::warn!(disk = %id, %error, "cannot use a disk's new space until remounted");
            return Ok(());
        }
    }
    superblock.layout = plan.layout;
    superblock.sync(disk).await?;
    let [from_bytes, to_bytes] = [old, plan.layout].map(|it| it.extents_bytes(it.extents));
    tracing::info!(disk = %id, from_bytes, to_bytes, "a disk has grown");
    Ok(())
}

/// Copies the displaced extents, and writes the second copy of a table in the new layout.
async fn fill_new_space(
    disk: &Disk,
    old: &DiskLayout,
    plan: &GrowthPlan,
    journal: &Journal,
    table: &ChunkTable,
) -> io::Result<(Journal, ChunkTable)> {
    let &GrowthPlan { layout, displaced, first_new } = plan;
    let mut chunks = BTreeMap::new();
    for (&id, chunk) in &table.chunks {
        let mut moved = Chunk::new(chunk.info);
        for run in &chunk.runs {
            let count = run.count.min(displaced.saturating_sub(run.start));
            if count > 0 {
                let start = first_new + run.start;
                let from = old.data_start_bytes + old.extents_bytes(run.start);
                let to = layout.data_start_bytes + layout.extents_bytes(start);
                copy(disk, from, to, layout.extents_bytes(count)).await?;
                moved.push(Run { start, count });
            }
            if count < run.count {
                moved.push(Run { start: run.start + count - displaced, count: run.count - count });
            }
        }
        chunks.insert(id, moved);
    }
    let (mut journal, table) = (journal.moved_to(layout), ChunkTable { chunks, ..*table });
    let mut pages = journal.compact(&table).pages;
    pages.retain(|&(at, _)| at >= layout.data_start_bytes);
    write_and_flush(disk, &pages).await?;
    Ok((journal, table))
}

async fn copy(disk: &Disk, from: u64, to: u64, length_bytes: u64) -> io::Result<()> {
    for done in (0..length_bytes).step_by(TRANSFER_BYTES as usize) {
        let step = (length_bytes - done).min(TRANSFER_BYTES.into());
        let bytes = disk.read_at(from + done, step.try_into().expect("it is small")).await?;
        disk.write_at(to + done, bytes).await?;
    }
    Ok(())
}

/// Polls the disk's size, for [`crate::Ussfs::until_grown`].
pub(crate) async fn until_grown(shared: &Shared) -> u64 {
    let (layout, mut previous) = (shared.layout(), None);
    loop {
        sleep(SIZE_POLL).await;
        let size = shared.disk.current_size_bytes().ok();
        // Wait until the size is stable, since a file may still be being written out.
        let is_steady = std::mem::replace(&mut previous, size) == size;
        let Some(size_bytes) = size.filter(|&it| is_steady && it != shared.disk.size_bytes())
        else {
            continue;
        };
        if size_bytes < layout.end_bytes() {
            let before = shared.disk.size_bytes();
            shared.retire(format!("it has shrunk from {before} to {size_bytes} bytes"));
        } else if let Some(plan) = plan(layout, size_bytes)
            && shared.require_working().is_ok()
        {
            return layout.extents_bytes(plan.displaced.min(layout.extents));
        }
    }
}
