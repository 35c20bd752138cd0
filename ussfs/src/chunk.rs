//! One chunk's attributes and extents, as kept in memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use cairn_protocol::Epoch;

use crate::extents::Run;
use crate::pending::Pending;

/// Where a chunk is in its life. The numbers are stored on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ChunkState {
    /// Created by its segment's owner, and not sealed.
    Open = 1,
    /// Being filled from other replicas.
    Partial = 2,
    Sealed = 3,
}

/// A chunk's attributes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkInfo {
    pub state: ChunkState,
    /// The epoch that created the chunk, or the greatest that has fenced it.
    pub epoch: Epoch,
    pub capacity_bytes: u32,
    pub alignment_bytes: u32,
    /// The sealed length, or how much is known to be durable.
    pub length_bytes: u32,
    /// No append beyond `length_bytes` has been acknowledged or is in flight.
    pub exact: bool,
    pub damaged: bool,
    /// Its appends go through the write-ahead area, until it is fenced or sealed or mounted again.
    pub packed: bool,
    /// A record of the write-ahead area was lost, which may have held appends to the chunk.
    pub may_lack_appends: bool,
    pub lost_blocks: u32,
    /// The space allocated to the chunk.
    pub allocated_bytes: u32,
    /// Tells the chunk from an earlier one with the same identifier, deleted since the mount.
    pub instance: u64,
}

impl ChunkInfo {
    /// The attributes of a chunk that has no data and no space.
    pub fn new(state: ChunkState, epoch: Epoch, capacity_bytes: u32, alignment_bytes: u32) -> Self {
        Self {
            state,
            epoch,
            capacity_bytes,
            alignment_bytes,
            length_bytes: 0,
            exact: state == ChunkState::Open,
            damaged: false,
            packed: false,
            may_lack_appends: false,
            lost_blocks: 0,
            allocated_bytes: 0,
            instance: 0,
        }
    }
}

/// A chunk's entry in the table.
pub(crate) struct Chunk {
    pub info: ChunkInfo,
    pub runs: Vec<Run>,
    pub pending: Pending,
    /// Only a chunk that was created since the mount has a tail.
    pub tail: Option<Tail>,
    /// Writes that the device refused for lack of space.
    pub refused_writes: u64,
    /// Present once other threads have been given the chunk's runs.
    pub maps: Option<MapGuard>,
}

/// Revokes other threads' copies of a chunk's runs when it is dropped, which must happen before any
/// of those extents is reused or discarded.
#[derive(Default)]
pub(crate) struct MapGuard {
    pub is_revoked: Arc<AtomicBool>,
}

impl Drop for MapGuard {
    fn drop(&mut self) {
        self.is_revoked.store(true, SeqCst);
    }
}

/// The growing end of a chunk.
#[derive(Default)]
pub(crate) struct Tail {
    /// Includes the appends in flight.
    pub end_bytes: u32,
    pub closed: bool,
    /// The last append's serial in the commit queue.
    pub serial: u64,
    /// How many idle checks have run since the last append.
    pub idle_checks: u8,
}

impl Chunk {
    pub fn new(info: ChunkInfo) -> Self {
        Self {
            info,
            runs: Vec::new(),
            pending: Pending::default(),
            tail: None,
            refused_writes: 0,
            maps: None,
        }
    }

    /// Below this offset, the chunk's own extents hold all that a read must return, and go on doing
    /// so until [`Self::maps`] is dropped.
    pub fn readable_in_place_bytes(&self) -> u32 {
        let first_pending = self.pending.spans.first().map(|span| span.start_bytes);
        self.info.length_bytes.min(first_pending.unwrap_or(u32::MAX))
    }

    pub fn close(&mut self) {
        if let Some(tail) = &mut self.tail {
            tail.closed = true;
        }
    }

    /// Notes that a write has become durable, or that the device had no space for it.
    pub fn end_write(&mut self, stored: bool, completes_bytes: Option<u32>) {
        if !stored {
            // Later appends may be on the disk, but they would follow a hole.
            self.refused_writes += 1;
            self.close();
        } else if let (Some(length_bytes), 0) = (completes_bytes, self.refused_writes) {
            self.info.length_bytes = length_bytes;
        }
    }

    pub fn extents(&self) -> u32 {
        self.runs.iter().map(|run| run.count).sum()
    }

    pub fn push(&mut self, run: Run) {
        match self.runs.last_mut() {
            Some(last) if last.end() == run.start => last.count += run.count,
            _ => self.runs.push(run),
        }
    }

    /// Keeps the first `kept` extents, and returns the others.
    pub fn cut(&mut self, kept: u32) -> Vec<Run> {
        self.maps = None;
        let mut excess = self.extents().saturating_sub(kept);
        let mut freed = Vec::new();
        while excess > 0 {
            let last = self.runs.last_mut().expect("the excess is in some run");
            let count = last.count.min(excess);
            last.count -= count;
            excess -= count;
            freed.push(Run { start: last.end(), count });
            if last.count == 0 {
                self.runs.pop();
            }
        }
        freed
    }

    /// Maps the allocated part of a range to offsets in the data area and lengths, in order.
    pub fn pieces(
        &self,
        extent_bytes: u32,
        offset_bytes: u32,
        end_bytes: u32,
    ) -> impl Iterator<Item = (u64, usize)> {
        pieces(&self.runs, extent_bytes, offset_bytes, end_bytes)
    }
}

/// [`Chunk::pieces`] for a chunk that has these runs.
pub(crate) fn pieces(
    runs: &[Run],
    extent_bytes: u32,
    mut offset_bytes: u32,
    end_bytes: u32,
) -> impl Iterator<Item = (u64, usize)> {
    let mut run_end_bytes = 0;
    runs.iter().filter_map(move |run| {
        let run_start_bytes = run_end_bytes;
        run_end_bytes += run.count * extent_bytes;
        let length_bytes = end_bytes.min(run_end_bytes).saturating_sub(offset_bytes);
        (length_bytes > 0).then(|| {
            let within_bytes = u64::from(offset_bytes - run_start_bytes);
            offset_bytes += length_bytes;
            let base_bytes = u64::from(run.start) * u64::from(extent_bytes);
            (base_bytes + within_bytes, length_bytes as usize)
        })
    })
}
