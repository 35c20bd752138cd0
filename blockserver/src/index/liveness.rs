//! Finds the units that some version still needs.
//!
//! Liveness is counted from the index when GC wants it, rather than kept up to date by every write,
//! so that it cannot drift and snapshots need no reference counts.

use std::rc::Rc;

use cairn_protocol::unit::UNIT_STRIDE;

use super::{Extent, Index, PAGE_BLOCKS, map::SharedPage};

impl Index {
    /// Calls `visit` with the live extents of the first mapped page from `number` on, each unit
    /// once however many versions name it. Returns the number to go on from.
    pub fn visit_live(&self, number: u32, mut visit: impl FnMut(Extent)) -> Option<u32> {
        let maps = || self.versions().map(|version| version.map.pages());
        let number = *maps().filter_map(|pages| pages.range(number..).next()).map(|e| e.0).min()?;
        let mut pages: Vec<&SharedPage> = maps().filter_map(|pages| pages.get(&number)).collect();
        pages.dedup_by(|a, b| Rc::ptr_eq(a, b));
        let mut visit =
            |extent: Extent| visit(Extent { block: number * PAGE_BLOCKS + extent.block, ..extent });

        if let [page] = pages[..] {
            page.borrow().extents().for_each(visit);
            return Some(number + 1);
        }
        let mut extents = Vec::new();
        pages.iter().for_each(|page| extents.extend(page.borrow().extents()));
        extents.sort_unstable_by_key(|extent| (extent.place, extent.blocks));
        let mut counted: Option<super::Place> = None;
        for extent in extents {
            let seen = match counted {
                Some(end) if end > extent.place => {
                    (end.offset_bytes - extent.place.offset_bytes) / UNIT_STRIDE
                }
                _ => 0,
            };
            if let Some(rest) = extent.clip(extent.block + seen, extent.end()) {
                counted = Some(rest.place.plus(rest.blocks));
                visit(rest);
            }
        }
        Some(number + 1)
    }
}
