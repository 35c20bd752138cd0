//! Finds the units that some version still needs. The index may change meanwhile.

use std::collections::BTreeMap;

use cairn_protocol::ChunkId;

use super::{SegmentMap, walk::PageWalk};
use crate::{
    chunks::BackgroundError,
    index::{Entry, Extent, Index},
};

/// Calls `visit` with every live extent, by pages in order. Fails if a page cannot be read.
pub async fn visit_live(
    map: &SegmentMap,
    mut visit: impl FnMut(&Index, Extent),
) -> Result<(), BackgroundError> {
    let mut walk = PageWalk::background(&map.chunks);
    while let Some((number, stored)) = walk.next(|| map.index(), |_, _| true).await? {
        let page = map.index_mut().pages.current(number, stored);
        map.check_page(number, &page)?;
        let index = map.index();
        page.visit_units(|extent| visit(&index, extent.in_page(number)));
    }
    Ok(())
}

/// The live units of each chunk that has any. A page that cannot be read counts as it last did.
///
/// This reads only the pages that have changed while they were paged out, unless the cache has much
/// room. Then it brings all pages in, so that reads find them and a lost checkpoint loses nothing.
pub async fn count_live(map: &SegmentMap) -> BTreeMap<ChunkId, u32> {
    let _counting = map.counting.lock().await;
    let (cache, mut can_read) = (&map.limits.index_cache, true);
    let mut walk = PageWalk::background(&map.chunks);
    map.index_mut().pages.begin_count();
    loop {
        let wanted = |_, entry: &Entry| can_read && (!entry.is_counted() || cache.has_much_room());
        match walk.next(|| map.index(), wanted).await {
            Ok(Some((number, stored))) => {
                match stored {
                    Some(page) if page.is_lost() || cache.has_much_room() => {
                        map.page_in(number, page);
                    }
                    Some(page) => map.index_mut().pages.recount(number, page),
                    None => {}
                }
                map.index_mut().pages.count_page(number);
            }
            Ok(None) => break,
            Err(_) => can_read = false,
        }
    }
    map.count_is_partial.set(!can_read);
    let by_slot = map.index_mut().pages.end_count();
    map.index().by_chunk(&by_slot)
}
