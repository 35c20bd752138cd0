//! Which chunks a leader must examine again, in steps of bounded size however many there are.

use std::{collections::BTreeSet, time::Duration};

use cairn_protocol::ChunkId;

use super::{ChunkTable, reports::ReplicaTracker, work::WorkQueues};

/// How many chunks a full scan marks dirty at a time.
const SCAN_STEP_CHUNKS: usize = 128;

/// The dirty chunks. When too many are affected to mark each, a full scan marks a few at a time.
#[derive(Default)]
pub struct Backlog {
    pub dirty: BTreeSet<ChunkId>,
    dirty_max: usize,
    /// Chunks that become dirty at a later time.
    pub timers: BTreeSet<(Duration, ChunkId)>,
    /// The number of the latest full scan. A diagnosis from before it may be out of date.
    pub scan: u64,
    next: u64,
    /// Where the running scan ends. This is below `next` if the scan has yet to wrap around.
    last: Option<u64>,
}

impl Backlog {
    pub fn new(dirty_max: usize) -> Self {
        Self { dirty_max, ..Self::default() }
    }

    /// Starts where the last scan stopped, so that even interrupted scans reach every chunk.
    pub fn begin_scan(&mut self) {
        self.scan += 1;
        self.last = Some(self.next.wrapping_sub(1));
    }

    pub fn is_scanning(&self) -> bool {
        self.last.is_some()
    }

    /// Whether every diagnosis is up to date.
    pub fn is_empty(&self) -> bool {
        self.dirty.is_empty() && !self.is_scanning()
    }

    /// Marks about `count` chunks as dirty, or begins a full scan if they are too many.
    pub fn mark<'a>(&mut self, count: usize, chunks: impl Iterator<Item = &'a ChunkId>) {
        if count == 0 || self.dirty.len() + count <= self.dirty_max {
            self.dirty.extend(chunks);
        } else {
            self.begin_scan();
        }
    }

    /// Whether a chunk's work item is up to date, and so may be acted on.
    pub fn is_current(&self, work: &WorkQueues, id: ChunkId) -> bool {
        !self.dirty.contains(&id) && work.items.get(&id).is_some_and(|c| c.scan == self.scan)
    }

    /// Marks the next few chunks that are listed, are reported or have a work item.
    pub fn advance_scan(
        &mut self,
        chunks: &ChunkTable,
        replicas: &ReplicaTracker,
        work: &WorkQueues,
    ) {
        let Self { next, last: Some(last), .. } = *self else { return };
        let (first, end) = (ChunkId(next), ChunkId(if last >= next { last } else { u64::MAX }));
        let end = chunks.ids(first..=end).nth(SCAN_STEP_CHUNKS).unwrap_or(end);
        let end = work.items.range(first..=end).nth(SCAN_STEP_CHUNKS).map_or(end, |(&id, _)| id);
        let reported = |end| replicas.reports(first, end).map(|(id, _)| id);
        let end = reported(end).nth(4 * SCAN_STEP_CHUNKS).unwrap_or(end);
        let items = work.items.range(first..=end).map(|(&id, _)| id);
        self.dirty = chunks.ids(first..=end).chain(items).chain(reported(end)).collect();
        self.next = end.0.wrapping_add(1);
        self.last.take_if(|last| *last == end.0);
    }
}
