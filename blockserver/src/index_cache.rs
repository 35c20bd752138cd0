//! Keeps the indexes of one worker's segments within its share of `index_cache`.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Weak,
};

use crate::metrics;

/// What an index counts for in the cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Charge {
    pub bytes: usize,
    /// The part of it that paging out would free.
    pub evictable_bytes: usize,
    /// The part that only a checkpoint can free.
    pub dirty_bytes: usize,
}

/// An index after it has evicted pages.
pub enum Turn {
    /// The cache has room, and some of the index's pages have yet to be considered.
    Unfinished,
    Finished,
    /// It has no page to evict, and will join again when it has.
    Left,
}

/// An index whose pages can be paged out.
pub trait Evict {
    /// Considers each page once, for as long as the cache is full.
    fn evict(&self) -> Turn;
}

/// The memory of a worker's indexes. They take turns to evict, which makes one clock of their pages.
pub struct IndexCache {
    limit_bytes: usize,
    total: Cell<Charge>,
    turns: RefCell<VecDeque<Weak<dyn Evict>>>,
}

impl IndexCache {
    pub fn new(limit_bytes: u64) -> Self {
        let limit_bytes = limit_bytes.try_into().unwrap_or(usize::MAX);
        Self { limit_bytes, total: Cell::default(), turns: RefCell::default() }
    }

    pub fn replace(&self, old: Charge, new: Charge) {
        self.total.update(|total| Charge {
            bytes: total.bytes + new.bytes - old.bytes,
            evictable_bytes: total.evictable_bytes + new.evictable_bytes - old.evictable_bytes,
            dirty_bytes: total.dirty_bytes + new.dirty_bytes - old.dirty_bytes,
        });
        let signed = |bytes| i64::try_from(bytes).expect("it fits in memory");
        metrics::INDEX_BYTES.add(signed(new.bytes) - signed(old.bytes));
    }

    pub fn is_full(&self) -> bool {
        self.total.get().bytes > self.limit_bytes
    }

    pub fn is_full_of_changes(&self) -> bool {
        self.total.get().dirty_bytes > self.limit_bytes
    }

    /// Whether pages are worth reading before anything asks for them.
    pub fn has_much_room(&self) -> bool {
        self.total.get().bytes < self.limit_bytes / 4 * 3
    }

    /// Whether the cache is about full, and mostly of what paging out cannot free. Idle indexes
    /// should then be dropped, and checkpoints should empty long change lists.
    pub fn is_over(&self) -> bool {
        let Charge { bytes, evictable_bytes, .. } = self.total.get();
        bytes > self.limit_bytes / 8 * 7 && bytes - evictable_bytes > self.limit_bytes / 2
    }

    pub fn join(&self, index: Weak<dyn Evict>) {
        let mut turns = self.turns.borrow_mut();
        if turns.len() == turns.capacity() {
            turns.retain(|index| index.strong_count() > 0);
        }
        turns.push_back(index);
    }

    /// Pages out until the indexes fit, or only pages that must stay are left. No index may be
    /// borrowed.
    pub fn trim(&self) {
        let mut turns = self.turns.borrow_mut();
        // One turn may be half done, and one may only find that every page was read lately.
        for _ in 0..3 * turns.len() {
            let Some(first) = turns.front().filter(|_| self.is_full()) else { return };
            match first.upgrade().map_or(Turn::Left, |index| index.evict()) {
                Turn::Unfinished => return,
                Turn::Finished => turns.rotate_left(1),
                Turn::Left => drop(turns.pop_front()),
            }
        }
    }
}
