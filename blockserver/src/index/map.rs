//! One version of a segment's contents: a map from blocks to places.
//!
//! Cloning a map shares its pages, and a write copies a page that is shared. That is all that a
//! snapshot costs in memory.

use std::{cell::RefCell, collections::BTreeMap, ops::Range, rc::Rc};

use super::page::{Extent, PAGE_BLOCKS, Page, Place};

/// A page that a volume and its snapshots share until the volume changes it.
pub type SharedPage = Rc<RefCell<Page>>;

/// Maps block numbers to stored units, in copy-on-write pages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockMap {
    pages: BTreeMap<u32, SharedPage>,
    mapped_blocks: u32,
}

fn page_numbers(blocks: &Range<u32>) -> Range<u32> {
    blocks.start / PAGE_BLOCKS..blocks.end.div_ceil(PAGE_BLOCKS)
}

/// The part of `blocks` that lies in page `number`, counted from the start of the page.
fn within(number: u32, blocks: &Range<u32>) -> (u32, u32) {
    let base = number * PAGE_BLOCKS;
    (blocks.start.saturating_sub(base), (blocks.end - base).min(PAGE_BLOCKS))
}

/// Copies the page first if another version shares it.
fn unshare(page: &mut SharedPage) -> &mut Page {
    Rc::make_mut(page).get_mut()
}

impl BlockMap {
    pub fn from_pages(pages: BTreeMap<u32, SharedPage>) -> Self {
        let blocks = |page: &SharedPage| page.borrow().extents().map(|e| e.blocks).sum::<u32>();
        Self { mapped_blocks: pages.values().map(blocks).sum(), pages }
    }

    pub fn pages(&self) -> &BTreeMap<u32, SharedPage> {
        &self.pages
    }

    pub fn mapped_blocks(&self) -> u32 {
        self.mapped_blocks
    }

    /// Calls `visit` with each extent in `blocks`, cut to it, in order.
    pub fn visit(&self, blocks: Range<u32>, mut visit: impl FnMut(Extent)) {
        for (&number, page) in self.pages.range(page_numbers(&blocks)) {
            let (from, to) = within(number, &blocks);
            for extent in page.borrow().range(from, to) {
                visit(Extent { block: number * PAGE_BLOCKS + extent.block, ..extent });
            }
        }
    }

    pub fn get(&self, block: u32) -> Option<Place> {
        let mut place = None;
        self.visit(block..block + 1, |extent| place = Some(extent.place));
        place
    }

    pub fn insert(&mut self, extent: Extent) {
        let blocks = extent.block..extent.end();
        for number in page_numbers(&blocks) {
            let (from, to) = within(number, &blocks);
            let place = extent.place.plus(number * PAGE_BLOCKS + from - extent.block);
            let replaced =
                unshare(self.pages.entry(number).or_default()).set(from, to, Some(place));
            self.mapped_blocks += to - from - replaced;
        }
    }

    pub fn remove(&mut self, blocks: Range<u32>) {
        let mut emptied = Vec::new();
        for (&number, page) in self.pages.range_mut(page_numbers(&blocks)) {
            let (from, to) = within(number, &blocks);
            if page.borrow().range(from, to).next().is_some() {
                let page = unshare(page);
                self.mapped_blocks -= page.set(from, to, None);
                if page.packed().is_empty() {
                    emptied.push(number);
                }
            }
        }
        for number in emptied {
            self.pages.remove(&number);
        }
    }

    /// Points the blocks of `old` at `new` instead, each only if it is still where `old` says.
    ///
    /// A shared page is changed in place: every version that shares it names the old place too.
    pub fn relocate(&self, old: Extent, new: Place) {
        let mut unchanged = smallvec::SmallVec::<[Extent; 4]>::new();
        self.visit(old.block..old.end(), |extent| {
            if extent.place == old.place.plus(extent.block - old.block) {
                unchanged.push(extent);
            }
        });
        for extent in unchanged {
            let number = extent.block / PAGE_BLOCKS;
            let (from, to) = within(number, &(extent.block..extent.end()));
            let place = new.plus(extent.block - old.block);
            self.pages[&number].borrow_mut().set(from, to, Some(place));
        }
    }

    /// Calls `visit` with each block of page `number` that is not in the same place as in `base`,
    /// and with whether it is mapped here.
    pub fn differences(&self, base: &Self, number: u32, mut visit: impl FnMut(u32, bool)) {
        let pages = [self, base].map(|map| map.pages.get(&number));
        if pages[0].map(Rc::as_ptr) == pages[1].map(Rc::as_ptr) {
            return;
        }
        let [ours, theirs] = pages.map(|page| {
            let mut places = vec![None; PAGE_BLOCKS as usize];
            if let Some(page) = page {
                for extent in page.borrow().extents() {
                    for nth in 0..extent.blocks {
                        places[(extent.block + nth) as usize] = Some(extent.place.plus(nth));
                    }
                }
            }
            places
        });
        for (block, (ours, theirs)) in (number * PAGE_BLOCKS..).zip(ours.into_iter().zip(theirs)) {
            if ours != theirs {
                visit(block, ours.is_some());
            }
        }
    }
}
