//! Re-examines dirty chunks in steps of bounded size, however many there are.

use std::time::Duration;

use cairn_protocol::{ChunkId, DiskId};

use super::{ChunkMonitor, monitor::ReplicaState, siblings::with_siblings};
use crate::{State, stored};

/// How many chunks a full scan marks dirty at a time.
const SCAN_STEP_CHUNKS: usize = 128;

/// A scan of all chunk identifiers, used when too many chunks are affected to mark each one.
#[derive(Default)]
pub struct FullScan {
    /// A diagnosis from before this scan may be out of date.
    pub number: u64,
    next: u64,
    /// Where the running scan ends. This is below `next` if the scan has yet to wrap around.
    last: Option<u64>,
}

impl FullScan {
    /// Starts where the last scan stopped, so that even interrupted scans reach every chunk.
    pub fn begin(&mut self) {
        self.number += 1;
        self.last = Some(self.next.wrapping_sub(1));
    }

    pub fn is_under_way(&self) -> bool {
        self.last.is_some()
    }
}

impl ChunkMonitor {
    fn has_room_to_mark(&mut self, count: usize) -> bool {
        let fits = count == 0 || self.dirty.len() + count <= self.settings.dirty_max;
        if !fits {
            self.scan.begin();
        }
        fits
    }

    /// Marks as dirty every chunk that a disk holds or should hold.
    pub(super) fn mark_disk(&mut self, state: &State, id: DiskId) {
        let listed = state.chunks.disk(id).map(|disk| &disk.chunks);
        let count =
            self.tracked_disk(id).reported.len().max(listed.map_or(0, |listed| listed.len()));
        if self.has_room_to_mark(count) {
            self.dirty.extend(listed.into_iter().flatten().chain(&self.disks[&id].reported));
        }
    }

    pub(super) fn mark_work_items(&mut self) {
        if self.has_room_to_mark(self.work_items.len()) {
            self.dirty.extend(self.work_items.keys());
        }
    }

    /// Whether some diagnosis may be out of date.
    pub fn has_backlog(&self) -> bool {
        !self.dirty.is_empty() || self.scan.is_under_way()
    }

    /// Whether a chunk's work item is up to date, and so may be acted on.
    pub(super) fn is_current(&self, id: ChunkId) -> bool {
        !self.dirty.contains(&id)
            && self.work_items.get(&id).is_some_and(|c| c.scan == self.scan.number)
    }

    /// Marks the next few chunks that are listed, are reported or have a work item.
    fn advance_scan(&mut self, state: &State) {
        let FullScan { next, last: Some(last), .. } = self.scan else { return };
        let (first, end) = (ChunkId(next), ChunkId(if last >= next { last } else { u64::MAX }));
        let end = state.chunks.ids(first..=end).nth(SCAN_STEP_CHUNKS).unwrap_or(end);
        let end =
            self.work_items.range(first..=end).nth(SCAN_STEP_CHUNKS).map_or(end, |(&id, _)| id);
        let reported = |end| {
            let reports = self.reports.range((first, DiskId(0))..=(end, DiskId(u64::MAX)));
            reports.map(|(&(id, _), _)| id)
        };
        let end = reported(end).nth(4 * SCAN_STEP_CHUNKS).unwrap_or(end);
        let items = self.work_items.range(first..=end).map(|(&id, _)| id);
        self.dirty = state.chunks.ids(first..=end).chain(items).chain(reported(end)).collect();
        self.scan.next = end.0.wrapping_add(1);
        self.scan.last.take_if(|last| *last == end.0);
    }

    /// Examines up to `limit` chunks: first the dirty chunks, then those of the full scan.
    pub fn examine_dirty(&mut self, state: &State, now: Duration, limit: usize) {
        let mut examined = 0;
        while examined < limit && self.has_backlog() {
            let Some(first) = self.dirty.pop_first() else {
                self.advance_scan(state);
                continue;
            };
            let needs_nothing = self.needs_nothing(state, first);
            for chunk in with_siblings(state, first) {
                self.dirty.remove(&chunk);
                // Debug builds run the full diagnosis too, and check the fast path against it.
                if !needs_nothing || cfg!(debug_assertions) {
                    self.examine(state, chunk, now, |_| {});
                    debug_assert!(!needs_nothing || !self.work_items.contains_key(&chunk));
                }
                examined += 1;
            }
        }
    }

    /// The fast path: whether a chunk and its siblings clearly need nothing, as is true of nearly
    /// all chunks. It costs a fraction of a diagnosis.
    fn needs_nothing(&self, state: &State, id: ChunkId) -> bool {
        let mut domains = Vec::new();
        let mut is_whole = |id: ChunkId, chunk: &stored::Chunk| {
            let is_right = |disk: DiskId, report: &ReplicaState| {
                report.is_clean()
                    && chunk.sealed_bytes == Some(report.length_bytes)
                    && chunk.disks.contains(&disk.0)
            };
            let mut reports = self.reports_of(id);
            let Some(reported) = reports.try_fold(0, |n, (d, r)| is_right(d, r).then_some(n + 1))
            else {
                return false;
            };
            let presumed = || chunk.behind.is_empty() && self.settling.contains_key(&id);
            let is_in_place = |disk: DiskId| {
                let tracked = &self.disks[&disk];
                let is_apart = !domains.contains(&tracked.status.domain);
                domains.push(tracked.status.domain);
                let awaited = !tracked.inventoried && !chunk.behind.contains(&disk.0);
                is_apart
                    && tracked.status.in_service
                    && (reported == chunk.disks.len() || awaited || presumed())
            };
            chunk.sealed_bytes.is_some()
                && chunk.disks.len() == chunk.copies()
                && !self.work_items.contains_key(&id)
                && chunk.disk_ids().all(is_in_place)
        };
        with_siblings(state, id)
            .all(|id| state.chunks.get(id).is_some_and(|chunk| is_whole(id, chunk)))
    }
}
