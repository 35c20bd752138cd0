//! The pages of an index, resident or paged out, and the counts of their live units.
//!
//! Liveness is counted from the pages when GC wants it, rather than kept up to date by every write,
//! so snapshots need no reference counts. The table remembers the counts of the pages that are paged
//! out, so that a count has to read only those that have changed. They only guide GC: a checkpoint
//! counts every page itself before it releases a chunk.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    rc::Rc,
};

use super::{
    entry::{Entry, PageAddress, Totals},
    extents::{Extent, PAGE_BLOCKS, Place},
    page::{Change, Generation, Page},
};

pub fn page_numbers(blocks: &Range<u32>) -> Range<u32> {
    blocks.start / PAGE_BLOCKS..blocks.end.div_ceil(PAGE_BLOCKS)
}

/// The part of `blocks` that lies in page `number`, counted from the start of the page.
fn within(number: u32, blocks: &Range<u32>) -> (u32, u32) {
    let base = number * PAGE_BLOCKS;
    (blocks.start.saturating_sub(base), (blocks.end - base).min(PAGE_BLOCKS))
}

/// The parts of `extent` that can be packed, each with the number of its page.
fn split(extent: Extent) -> impl Iterator<Item = (u32, Extent)> {
    let blocks = extent.block..extent.end();
    page_numbers(&blocks).flat_map(move |number| {
        let (from, to) = within(number, &blocks);
        let place = extent.place.plus(number * PAGE_BLOCKS + from - extent.block);
        Extent { block: from, blocks: to - from, place }.pieces().map(move |part| (number, part))
    })
}

/// `page` after `changes`, with only the snapshots `kept`.
fn replayed(mut page: Page, changes: &[Change], kept: &[Generation]) -> Page {
    changes.iter().for_each(|change| page.apply(change));
    // Not before the changes, which may revert to a snapshot that has been deleted since.
    if page.needs_pruning(kept) {
        page.prune(kept);
    }
    page
}

/// A count of live units that is under way.
#[derive(Clone, Debug)]
struct Count {
    /// It has all the pages before this one, and those from it on that are paged out.
    next_page: u32,
    by_slot: Vec<u32>,
}

/// Maps page numbers to entries. A page that has no entry is empty in every version.
#[derive(Clone, Debug, Default)]
pub struct PageTable {
    entries: BTreeMap<u32, Entry>,
    totals: Totals,
    /// The generations of the snapshots, in order.
    kept: Vec<Generation>,
    /// By slot, the live units of the pages that are paged out and have been counted.
    paged_out_units: Vec<u32>,
    count: Option<Count>,
    /// The pages that may be evicted, in the order in which they are considered.
    clock: VecDeque<u32>,
    /// A checkpoint's image has a further reference.
    images: Rc<()>,
}

impl PageTable {
    pub(super) fn new(
        entries: BTreeMap<u32, Entry>,
        kept: Vec<Generation>,
        paged_out_units: Vec<u32>,
    ) -> Self {
        let mut totals = Totals::default();
        entries.values().for_each(|entry| totals.replace(Totals::default(), entry.totals()));
        Self { entries, totals, kept, paged_out_units, ..Self::default() }
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn entry(&self, number: u32) -> Option<&Entry> {
        self.entries.get(&number)
    }

    pub fn entries(&self, numbers: Range<u32>) -> impl Iterator<Item = (u32, &Entry)> {
        self.entries.range(numbers).map(|(&number, entry)| (number, entry))
    }

    fn has_image(&self) -> bool {
        Rc::strong_count(&self.images) > 1
    }

    fn newest(&self) -> Generation {
        self.kept.last().copied().unwrap_or(0)
    }

    fn update(&mut self, number: u32, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = self.entries.get_mut(&number) {
            let old = entry.totals();
            change(entry);
            self.totals.replace(old, entry.totals());
        }
    }

    fn insert(&mut self, number: u32, entry: Entry) {
        let new = entry.totals();
        let old = self.entries.insert(number, entry).map(|old| old.totals());
        self.totals.replace(old.unwrap_or_default(), new);
    }

    fn remove_if_empty(&mut self, number: u32) {
        let page = self.entries.get(&number).and_then(|entry| entry.resident.as_ref());
        if page.is_some_and(|page| page.is_empty() && !page.is_lost())
            && !self.has_image()
            && let Some(entry) = self.entries.remove(&number)
        {
            self.totals.replace(entry.totals(), Totals::default());
        }
    }

    /// Calls `visit` with each extent of a version in `blocks`, cut to it, in order. Stops and
    /// returns false at a page that is paged out.
    pub fn visit(
        &self,
        generation: Generation,
        blocks: Range<u32>,
        mut visit: impl FnMut(Extent),
    ) -> bool {
        for number in page_numbers(&blocks) {
            let Some(entry) = self.entries.get(&number) else { continue };
            let Some(page) = &entry.resident else { return false };
            entry.is_referenced.set(true);
            let (from, to) = within(number, &blocks);
            for extent in page.view(generation, from, to).range(from, to) {
                if !extent.is_hole() {
                    visit(extent.in_page(number));
                }
            }
        }
        true
    }

    pub(super) fn write(&mut self, extent: Extent) {
        let (newest, has_image) = (self.newest(), self.has_image());
        split(extent).for_each(|(number, part)| {
            let entry = self.entries.entry(number).or_insert_with(|| {
                let entry = Entry::unstored(Page::default());
                self.totals.replace(Totals::default(), entry.totals());
                entry
            });
            let old = entry.totals();
            entry.apply(&Change::Write { extent: part.pack(), newest }, has_image);
            self.totals.replace(old, entry.totals());
        });
    }

    /// Returns how many of the blocks may have been mapped.
    pub(super) fn trim(&mut self, blocks: Range<u32>) -> u32 {
        let (newest, has_image, mut trimmed) = (self.newest(), self.has_image(), 0);
        let numbers: Vec<_> = self.entries(page_numbers(&blocks)).map(|it| it.0).collect();
        for number in numbers {
            let (from, to) = within(number, &blocks);
            let mapped = self.entries[&number].mapped_at_most(from, to);
            if mapped > 0 {
                self.update(number, |it| it.apply(&Change::Trim { from, to, newest }, has_image));
                self.remove_if_empty(number);
                trimmed += mapped;
            }
        }
        trimmed
    }

    /// Points the blocks of `old` at `new` in every version that still has them where `old` says.
    pub(super) fn relocate(&mut self, old: Extent, new: Place) {
        let has_image = self.has_image();
        for ((number, old), (_, new)) in split(old).zip(split(Extent { place: new, ..old })) {
            let change = Change::Move { old: old.pack(), new: new.pack() };
            self.update(number, |entry| entry.apply(&change, has_image));
        }
    }

    pub(super) fn revert(&mut self, to: Generation) {
        let change = Change::Revert { to, newest: self.newest() };
        self.change_all(&change, |entry| entry.changed_after >= to);
    }

    pub(super) fn change_all(&mut self, change: &Change, applies: impl Fn(&Entry) -> bool) {
        let has_image = self.has_image();
        for entry in self.entries.values_mut().filter(|entry| applies(entry)) {
            let old = entry.totals();
            entry.apply(change, has_image);
            self.totals.replace(old, entry.totals());
        }
    }

    /// Has later changes keep the present contents for a new snapshot.
    pub(super) fn keep(&mut self, generation: Generation) {
        self.kept.push(generation);
    }

    /// Drops these snapshots, which are sorted. Each page lets go of them when it is next counted.
    pub(super) fn forget(&mut self, generations: &[Generation]) {
        self.kept.retain(|generation| generations.binary_search(generation).is_err());
        self.forget_counts();
    }

    fn forget_counts(&mut self) {
        self.paged_out_units.clear();
        self.entries.values_mut().for_each(|entry| entry.counted = None);
    }

    /// Empties lost pages in every version, so that they can be written anew.
    pub fn reset(&mut self, numbers: impl Iterator<Item = u32>) {
        numbers.for_each(|number| self.insert(number, Entry::unstored(Page::default())));
        self.forget_counts();
    }

    /// The page as it is now, without making it resident. One that is paged out needs `stored`.
    pub fn current(&mut self, number: u32, stored: Option<Page>) -> Rc<Page> {
        let entry = self.entries.get_mut(&number).expect("the caller found the entry");
        let old = entry.totals();
        let Some(page) = &mut entry.resident else {
            let stored = stored.expect("the caller has read the page");
            return Rc::new(replayed(stored, &entry.changes, &self.kept));
        };
        if page.needs_pruning(&self.kept) {
            Rc::make_mut(page).prune(&self.kept);
        }
        let page = page.clone();
        self.totals.replace(old, entry.totals());
        page
    }

    /// The counts that include page `number` while it is paged out.
    fn counts_of(&mut self, number: u32) -> impl Iterator<Item = &mut Vec<u32>> {
        let running = self.count.as_mut().filter(|count| count.next_page <= number);
        std::iter::once(&mut self.paged_out_units).chain(running.map(|count| &mut count.by_slot))
    }

    /// Returns false if the page was not paged out.
    fn install(&mut self, number: u32, mut page: Page) -> bool {
        let entry = self.entries.get(&number).filter(|entry| entry.resident.is_none());
        let Some(entry) = entry else { return false };
        let (counted, rest) = entry.changes.split_at(entry.counted.unwrap_or(0) as usize);
        counted.iter().for_each(|change| page.apply(change));
        let as_counted = entry.counted.map(|_| replayed(page.clone(), &[], &self.kept));
        let page = Rc::new(replayed(page, rest, &self.kept));
        if let Some(old) = as_counted {
            self.counts_of(number).for_each(|by_slot| old.uncount_units(by_slot));
        }
        self.update(number, |entry| (entry.resident, entry.counted) = (Some(page), None));
        true
    }

    /// Makes a page resident, given its stored copy. Returns false if it was not paged out.
    pub fn page_in(&mut self, number: u32, stored: Page) -> bool {
        let is_new = self.install(number, stored);
        self.clock.extend(is_new.then_some(number));
        is_new
    }

    /// Drops the resident copy, unless it is the only one.
    fn page_out(&mut self, number: u32) -> bool {
        if !self.has_image() {
            self.update(number, Entry::drop_long_change_list);
        }
        if self.entries.get(&number).is_none_or(|entry| entry.totals().cached_bytes == 0) {
            return false;
        }
        let page = self.current(number, None);
        self.counts_of(number).for_each(|by_slot| page.count_units(by_slot));
        self.update(number, |entry| {
            entry.counted = Some(entry.changes.len().try_into().expect("a changes is shorter"));
            (entry.resident, entry.mapped_blocks) = (None, page.mapped_blocks());
        });
        true
    }

    /// Brings the counts of a page that is paged out up to date, given its stored copy.
    pub fn recount(&mut self, number: u32, stored: Page) {
        if self.install(number, stored) {
            self.page_out(number);
        }
    }

    /// How many calls of [`Self::evict_next`] consider every page once.
    pub fn evictable_pages(&self) -> usize {
        self.clock.len()
    }

    /// Pages out the next page in turn, unless it was read since its last turn or must stay.
    /// Returns whether it did.
    pub fn evict_next(&mut self, must_stay: impl Fn(u32, PageAddress) -> bool) -> bool {
        let Some(number) = self.clock.pop_front() else { return false };
        let Some(entry) = self.entries.get(&number) else { return false };
        if entry.is_referenced.take() || entry.stored.is_some_and(|at| must_stay(number, at)) {
            self.clock.push_back(number);
            return false;
        }
        self.page_out(number)
    }

    /// Begins a count, which takes the pages in order. They may change and be paged meanwhile.
    pub fn begin_count(&mut self) {
        self.count = Some(Count { next_page: 0, by_slot: self.paged_out_units.clone() });
    }

    pub fn count_page(&mut self, number: u32) {
        let page = self.entries[&number].resident.is_some().then(|| self.current(number, None));
        let count = self.count.as_mut().expect("a count has begun");
        page.inspect(|page| page.count_units(&mut count.by_slot));
        count.next_page = number + 1;
        self.remove_if_empty(number);
    }

    /// The live units by slot.
    pub fn end_count(&mut self) -> Vec<u32> {
        self.count.take().expect("a count has begun").by_slot
    }

    /// A page without a stored copy needs its change list only while an image exists.
    pub(super) fn clear_needless_change_lists(&mut self) {
        assert!(!self.has_image(), "a segment takes one checkpoint at a time");
        for entry in self.entries.values_mut().filter(|entry| entry.stored.is_none()) {
            let old = entry.totals();
            entry.changes = Vec::new();
            self.totals.replace(old, entry.totals());
        }
    }

    /// Takes a committed checkpoint of `image` as the stored copy. `stored` lacks the empty pages.
    /// The pages that were paged out have been through [`Self::recount`] since the image was made.
    pub fn rebase(&mut self, image: Self, stored: &BTreeMap<u32, PageAddress>) {
        if self.totals.lost_pages > 0 {
            self.forget_counts();
        }
        for (&number, old) in &image.entries {
            let (address, changes) = (stored.get(&number).copied(), old.changes.len());
            self.update(number, |entry| {
                entry.stored = address;
                entry.changes = entry.changes.split_off(changes);
                entry.counted = entry.counted.map(|counted| {
                    let left = (counted as usize).checked_sub(changes).expect("it was recounted");
                    left.try_into().expect("it has become smaller")
                });
                // The image had a good copy of a page that has been found lost since.
                entry.resident.take_if(|page| page.is_lost());
            });
            if address.is_none() {
                self.install(number, Page::default());
            }
        }
        drop(image);
        self.clear_needless_change_lists();
        let numbers: Vec<_> = self.entries.keys().copied().collect();
        numbers.into_iter().for_each(|number| self.remove_if_empty(number));
        let cached = self.entries.iter().filter(|(_, entry)| entry.totals().cached_bytes > 0);
        self.clock = cached.map(|(&number, _)| number).collect();
    }
}
