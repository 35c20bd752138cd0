//! Finds the units that some version still needs.
//!
//! Liveness is counted from the index when GC wants it, rather than kept up to date by every write,
//! so that it cannot drift and snapshots need no reference counts.

use std::{collections::BTreeMap, ops::Deref, rc::Rc};

use cairn_protocol::{ChunkId, unit::UNIT_STRIDE};
use cairn_reactor::yield_now;

use super::{Extent, Index, PAGE_BLOCKS, map::SharedPage};

/// Calls `visit` with every live extent, letting other tasks run in between. The index is asked
/// for afresh each time, so it may change meanwhile.
pub async fn visit_live<I: Deref<Target = Index>>(
    index: impl Fn() -> I,
    mut visit: impl FnMut(&Index, Extent),
) {
    const EXTENTS_PER_YIELD: u32 = 16_384;
    let mut page = Some(0);
    while page.is_some() {
        {
            let (index, mut extents) = (index(), 0);
            while let Some(number) = page.filter(|_| extents < EXTENTS_PER_YIELD) {
                page = visit_page(&index, number, |extent| {
                    extents += 1;
                    visit(&index, extent);
                });
            }
        }
        yield_now().await;
    }
}

/// The live units of each chunk that has any.
pub async fn count_live<I: Deref<Target = Index>>(index: impl Fn() -> I) -> BTreeMap<ChunkId, u32> {
    let mut by_slot: Vec<(ChunkId, u32)> = Vec::new();
    visit_live(index, |index, extent| {
        let slot = usize::from(extent.place.slot);
        by_slot.resize(by_slot.len().max(slot + 1), (ChunkId::NONE, 0));
        by_slot[slot] = (index.chunk(extent.place.slot), by_slot[slot].1 + extent.blocks);
    })
    .await;
    by_slot.into_iter().filter(|&(_, units)| units > 0).collect()
}

/// Calls `visit` with the live extents of the first mapped page from `number` on, each unit
/// once however many versions name it. Returns the number to go on from.
pub fn visit_page(index: &Index, number: u32, mut visit: impl FnMut(Extent)) -> Option<u32> {
    let maps = || index.versions().map(|version| version.map.pages());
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
