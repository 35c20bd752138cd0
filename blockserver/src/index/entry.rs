//! What stays in memory of a page: where it is stored, and how it has changed since.

use std::{cell::Cell, rc::Rc};

use cairn_protocol::ChunkId;

use super::page::{Change, Generation, Page};

/// An entry with its key, in a tree whose nodes are about two thirds full.
const ENTRY_BYTES: usize = (size_of::<Entry>() + 4) * 3 / 2;
/// A shorter change list is kept even if its page would take less memory.
const LONG_CHANGE_LIST: usize = 1024;

/// Where a page is in the data of the checkpoint's chunks. It may go on into the chunks that follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageAddress {
    pub chunk: ChunkId,
    pub offset_bytes: u32,
    pub length_bytes: u32,
}

/// Sums over entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub memory_bytes: usize,
    /// The part of the memory that paging out would free.
    pub cached_bytes: usize,
    /// The part that only a checkpoint can free: change lists, and pages that are not stored.
    pub dirty_bytes: usize,
    /// Of the volume. A page that is paged out counts as it was when it was last in memory.
    pub mapped_blocks: usize,
    pub lost_pages: usize,
}

impl Totals {
    /// Takes `old` out of the sums, and adds `new`.
    pub(super) fn replace(&mut self, old: Self, new: Self) {
        self.memory_bytes = self.memory_bytes + new.memory_bytes - old.memory_bytes;
        self.cached_bytes = self.cached_bytes + new.cached_bytes - old.cached_bytes;
        self.dirty_bytes = self.dirty_bytes + new.dirty_bytes - old.dirty_bytes;
        self.mapped_blocks = self.mapped_blocks + new.mapped_blocks - old.mapped_blocks;
        self.lost_pages = self.lost_pages + new.lost_pages - old.lost_pages;
    }
}

/// A page is its stored copy with the change list applied, so the resident copy can be dropped at
/// any time. A page without a stored copy stays resident.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub(super) stored: Option<PageAddress>,
    pub(super) changes: Vec<Change>,
    /// It has every change of the change list.
    pub(super) resident: Option<Rc<Page>>,
    /// For a page that is paged out: the length of its change list when its units were counted.
    pub(super) counted: Option<u32>,
    /// No later snapshot differs from the volume in this page.
    pub(super) changed_after: Generation,
    pub(super) mapped_blocks: u32,
    /// It has been read since eviction last considered it.
    pub(super) is_referenced: Cell<bool>,
}

impl Entry {
    pub(super) fn unstored(page: Page) -> Self {
        let changed_after = page.layers().next_back().map_or(0, |(generation, _)| generation);
        Self { resident: Some(Rc::new(page)), changed_after, ..Self::default() }
    }

    pub fn stored(&self) -> Option<PageAddress> {
        self.stored
    }

    /// Where to read the page from, unless it is resident.
    pub fn paged_out(&self) -> Option<PageAddress> {
        self.stored.filter(|_| self.resident.is_none())
    }

    /// Whether the page differs from its stored copy, other than by deleted snapshots.
    pub fn is_dirty(&self) -> bool {
        self.stored.is_none() || !self.changes.is_empty()
    }

    /// Whether the table's counts are right for the page, given that it is paged out.
    pub fn is_counted(&self) -> bool {
        self.counted.is_some_and(|changes| changes as usize == self.changes.len())
    }

    /// How many blocks of `from..to` the volume has. Without the page, that is only an upper bound.
    pub(super) fn mapped_at_most(&self, from: u32, to: u32) -> u32 {
        match (&self.resident, self.changes.last()) {
            (Some(page), _) => page.head().range(from, to).map(|extent| extent.blocks).sum(),
            // Otherwise each trim of a whole segment would lengthen every change list.
            (_, Some(&Change::Trim { from: start, to: end, .. })) if start <= from && to <= end => {
                0
            }
            _ => to - from,
        }
    }

    pub fn changed_after(&self) -> Generation {
        self.changed_after
    }

    pub fn totals(&self) -> Totals {
        let page = self.resident.as_deref();
        let page_bytes = page.map_or(0, Page::memory_bytes);
        let changes_bytes = self.changes.capacity() * size_of::<Change>();
        let is_lost = page.is_some_and(Page::is_lost);
        let cached_bytes = if self.stored.is_some() && !is_lost { page_bytes } else { 0 };
        Totals {
            memory_bytes: ENTRY_BYTES + page_bytes + changes_bytes,
            cached_bytes,
            dirty_bytes: page_bytes - cached_bytes + changes_bytes,
            mapped_blocks: page.map_or(self.mapped_blocks, Page::mapped_blocks) as usize,
            lost_pages: is_lost.into(),
        }
    }

    /// `has_image` says that a checkpoint is being written, which may give the page a stored copy.
    pub(super) fn apply(&mut self, change: &Change, has_image: bool) {
        self.changed_after = self.changed_after.max(change.newest());
        if let Some(page) = &mut self.resident {
            Rc::make_mut(page).apply(change);
        }
        if self.stored.is_some() || has_image {
            self.changes.push(change.clone());
        }
        if !has_image {
            self.drop_long_change_list();
        }
    }

    /// Gives up the stored copy once the change list takes more memory than the page itself.
    pub(super) fn drop_long_change_list(&mut self) {
        let changes_bytes = self.changes.len() * size_of::<Change>();
        let is_smaller = |page: &Rc<Page>| !page.is_lost() && page.memory_bytes() < changes_bytes;
        if self.changes.len() >= LONG_CHANGE_LIST && self.resident.as_ref().is_some_and(is_smaller)
        {
            (self.stored, self.changes) = (None, Vec::new());
        }
    }
}
