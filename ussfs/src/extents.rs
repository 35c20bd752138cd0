//! Sets of extents, and the allocator made of them.

use std::collections::BTreeMap;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Consecutive extents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Run {
    pub start: u32,
    pub count: u32,
}

impl Run {
    pub fn end(self) -> u32 {
        self.start + self.count
    }
}

/// A set of extents, kept as non-adjacent runs.
#[derive(Default)]
pub(crate) struct RunSet {
    /// From each run's start to its end.
    runs: BTreeMap<u32, u32>,
    count: u32,
}

impl RunSet {
    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Run> {
        self.runs.iter().map(|(&start, &end)| Run { start, count: end - start })
    }

    /// Adds extents, none of which may be in the set.
    pub fn insert(&mut self, run: Run) {
        let (mut start, mut end) = (run.start, run.end());
        if let Some((&before, &before_end)) = self.runs.range(..end).next_back() {
            assert!(before_end <= start, "an extent was freed twice");
            if before_end == start {
                start = before;
            }
        }
        end = self.runs.remove(&end).unwrap_or(end);
        self.runs.insert(start, end);
        self.count += run.count;
    }

    /// Removes and returns up to `limit` extents of the lowest run.
    pub fn take_first(&mut self, limit: u32) -> Option<Run> {
        let found = self.iter().next().filter(|_| limit > 0)?;
        let run = Run { start: found.start, count: found.count.min(limit) };
        self.remove(run);
        Some(run)
    }

    /// Removes whichever of the extents are in the set, and says how many were.
    pub fn remove(&mut self, run: Run) -> u32 {
        let mut removed = 0;
        while let Some((&start, &end)) = self.runs.range(..run.end()).next_back()
            && end > run.start
        {
            self.runs.remove(&start);
            if start < run.start {
                self.runs.insert(start, run.start);
            }
            if end > run.end() {
                self.runs.insert(run.end(), end);
            }
            removed += end.min(run.end()) - start.max(run.start);
        }
        self.count -= removed;
        removed
    }
}

/// How many free runs are tried for one that is long enough.
const SEARCH_MAX_RUNS: usize = 32;

/// The extent allocator of one disk.
#[derive(Default)]
pub(crate) struct Allocator {
    pub free: RunSet,
    /// Extents that have real blocks in a sparse file, for reserved chunks only. Not in `free`.
    pub prealloc: RunSet,
    /// Free extents that await a discard: those within their grace period, and those past it.
    recently_freed: RunSet,
    discardable: RunSet,
}

impl Allocator {
    /// Takes from 1 to `wanted` extents, from low addresses. Something must be free.
    pub fn take(&mut self, wanted: u32) -> Run {
        let fitting = self.free.iter().take(SEARCH_MAX_RUNS).find(|run| run.count >= wanted);
        let found = fitting.or_else(|| self.free.iter().next()).expect("an extent is free");
        self.claim(Run { start: found.start, count: found.count.min(wanted) })
    }

    /// Takes up to `wanted` extents from the end, which ordinary chunks reach last.
    pub fn take_highest(&mut self, wanted: u32) -> Option<Run> {
        let found = self.free.iter().next_back().filter(|_| wanted > 0)?;
        let count = found.count.min(wanted);
        Some(self.claim(Run { start: found.end() - count, count }))
    }

    fn claim(&mut self, run: Run) -> Run {
        self.free.remove(run);
        self.recently_freed.remove(run);
        self.discardable.remove(run);
        run
    }

    /// Queues a free run for a discard, which is skipped if the run is reused soon.
    pub fn queue_discard(&mut self, run: Run) {
        self.recently_freed.insert(run);
    }

    pub fn has_pending_discards(&self) -> bool {
        self.recently_freed.count() + self.discardable.count() > 0
    }

    /// Ends the grace period of every run queued so far.
    pub fn end_grace_period(&mut self) {
        std::mem::take(&mut self.recently_freed)
            .iter()
            .for_each(|run| self.discardable.insert(run));
    }

    /// Allocates up to `limit` discardable extents, so that none is written during its discard.
    pub fn take_discardable(&mut self, limit: u32) -> Option<Run> {
        let run = self.discardable.take_first(limit)?;
        assert_eq!(self.free.remove(run), run.count, "only free extents are discarded");
        Some(run)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_agrees_with_a_bitmap() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut set, mut bits) = (RunSet::default(), [false; 64]);
        for _ in 0..5000 {
            let run = Run { start: rng.u32(..56), count: rng.u32(1..8) };
            let range = &mut bits[run.start as usize..run.end() as usize];
            let present = range.iter().filter(|&&bit| bit).count();
            if present == 0 {
                set.insert(run);
            } else {
                assert_eq!(set.remove(run) as usize, present);
            }
            range.fill(present == 0);
            let runs = bits.split(|bit| !bit).filter(|run| !run.is_empty()).map(<[_]>::len);
            assert!(set.iter().map(|run| run.count as usize).eq(runs));
        }
    }

    #[test]
    fn the_lowest_run_that_fits_is_taken() {
        let mut allocator = Allocator::default();
        for (start, count) in [(0, 1), (4, 3), (10, 9)] {
            allocator.free.insert(Run { start, count });
        }
        assert_eq!(allocator.take(2), Run { start: 4, count: 2 });
        assert_eq!(allocator.take(20), Run { start: 0, count: 1 });
        assert_eq!(allocator.take(4), Run { start: 10, count: 4 });
    }
}
