//! Re-examines dirty chunks in steps of bounded size, however many there are.

use std::time::Duration;

use cairn_protocol::{ChunkId, DiskId};

use super::{Monitor, kin::family, monitor::Report};
use crate::{State, stored};

/// How many chunks a full scan marks dirty at a time.
const STEP: usize = 128;

/// A scan of all chunk identifiers, used when too many chunks are affected to mark each one.
#[derive(Default)]
pub struct Lap {
    /// A diagnosis from before this scan may be out of date.
    pub number: u64,
    next: u64,
    /// Where the running scan ends. This is below `next` if the scan has yet to wrap around.
    last: Option<u64>,
}

impl Lap {
    /// Starts where the last scan stopped, so that even interrupted scans reach every chunk.
    pub fn begin(&mut self) {
        self.number += 1;
        self.last = Some(self.next.wrapping_sub(1));
    }

    pub fn is_under_way(&self) -> bool {
        self.last.is_some()
    }
}

impl Monitor {
    fn has_room_to_mark(&mut self, count: usize) -> bool {
        let fits = count == 0 || self.dirty.len() + count <= self.settings.marked_max;
        if !fits {
            self.lap.begin();
        }
        fits
    }

    /// Marks as dirty every chunk that a disk holds or should hold.
    pub(super) fn mark_disk(&mut self, state: &State, id: DiskId) {
        let listed = state.chunks.disk(id).map(|disk| &disk.chunks);
        let count = self.watch(id).reported.len().max(listed.map_or(0, |listed| listed.len()));
        if self.has_room_to_mark(count) {
            self.dirty.extend(listed.into_iter().flatten().chain(&self.disks[&id].reported));
        }
    }

    pub(super) fn mark_cases(&mut self) {
        if self.has_room_to_mark(self.cases.len()) {
            self.dirty.extend(self.cases.keys());
        }
    }

    /// Whether some diagnosis may be out of date.
    pub fn has_backlog(&self) -> bool {
        !self.dirty.is_empty() || self.lap.is_under_way()
    }

    /// Whether a chunk's work item is up to date, and so may be acted on.
    pub(super) fn is_current(&self, id: ChunkId) -> bool {
        !self.dirty.contains(&id) && self.cases.get(&id).is_some_and(|c| c.lap == self.lap.number)
    }

    /// Marks the next few chunks that are listed, are reported or have a work item.
    fn step(&mut self, state: &State) {
        let Lap { next, last: Some(last), .. } = self.lap else { return };
        let (first, end) = (ChunkId(next), ChunkId(if last >= next { last } else { u64::MAX }));
        let end = state.chunks.ids(first..=end).nth(STEP).unwrap_or(end);
        let end = self.cases.range(first..=end).nth(STEP).map_or(end, |(&id, _)| id);
        let reported = |end| {
            let reports = self.reports.range((first, DiskId(0))..=(end, DiskId(u64::MAX)));
            reports.map(|(&(id, _), _)| id)
        };
        let end = reported(end).nth(4 * STEP).unwrap_or(end);
        let cases = self.cases.range(first..=end).map(|(&id, _)| id);
        self.dirty = state.chunks.ids(first..=end).chain(cases).chain(reported(end)).collect();
        self.lap.next = end.0.wrapping_add(1);
        self.lap.last.take_if(|last| *last == end.0);
    }

    /// Examines up to `limit` chunks: first the dirty chunks, then those of the full scan.
    pub fn review(&mut self, state: &State, now: Duration, limit: usize) {
        let mut looked = 0;
        while looked < limit && self.has_backlog() {
            let Some(first) = self.dirty.pop_first() else {
                self.step(state);
                continue;
            };
            let is_sound = self.is_sound(state, first);
            for chunk in family(state, first) {
                self.dirty.remove(&chunk);
                // Debug builds run the full diagnosis too, and check the fast path against it.
                if !is_sound || cfg!(debug_assertions) {
                    self.examine(state, chunk, now, |_| {});
                    debug_assert!(!is_sound || !self.cases.contains_key(&chunk));
                }
                looked += 1;
            }
        }
    }

    /// The fast path: whether a chunk and its siblings clearly need nothing, as is true of nearly
    /// all chunks. It costs a fraction of a diagnosis.
    fn is_sound(&self, state: &State, id: ChunkId) -> bool {
        let mut domains = Vec::new();
        let mut is_whole = |id: ChunkId, chunk: &stored::Chunk| {
            let is_right = |disk: DiskId, report: &Report| {
                report.is_clean()
                    && chunk.sealed_bytes == Some(report.length_bytes)
                    && chunk.disks.contains(&disk.0)
            };
            let mut reports = self.reports_of(id);
            let Some(reported) = reports.try_fold(0, |n, (d, r)| is_right(d, r).then_some(n + 1))
            else {
                return false;
            };
            let presumed = || chunk.behind.is_empty() && self.young.contains_key(&id);
            let stands = |disk: DiskId| {
                let watch = &self.disks[&disk];
                let is_apart = !domains.contains(&watch.standing.domain);
                domains.push(watch.standing.domain);
                let awaited = !watch.inventoried && !chunk.behind.contains(&disk.0);
                is_apart
                    && watch.standing.in_service
                    && (reported == chunk.disks.len() || awaited || presumed())
            };
            chunk.sealed_bytes.is_some()
                && chunk.disks.len() == chunk.copies()
                && !self.cases.contains_key(&id)
                && chunk.disk_ids().all(stands)
        };
        family(state, id).all(|id| state.chunks.get(id).is_some_and(|chunk| is_whole(id, chunk)))
    }
}
