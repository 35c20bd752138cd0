//! Lists the runs of blocks that a version has, or in which it differs from another.

use cairn_protocol::{
    SnapshotId,
    wire::{self, Code, Priority},
};
use cairn_reactor::{Buf, BufList};
use zerocopy::IntoBytes;

use super::{SegmentMap, walk::PageWalk};
use crate::{
    chunks::BackgroundError,
    index::{Entry, Extent, PAGE_BLOCKS, page_numbers},
};

/// An answer ends after this many pages that may differ, so that its time is bounded.
const PAGES_MAX: usize = 256;

/// Returns the runs, and how many blocks from the start of the range they cover.
pub async fn list_runs(
    map: &SegmentMap,
    asked: wire::Map,
) -> Result<(wire::Mapped, BufList), Code> {
    let blocks = map.range(asked.first_block, asked.blocks)?;
    let trusted = |snapshot| map.trusted_generation(&map.index(), snapshot, &blocks);
    let versions = || {
        let base = (asked.base != SnapshotId::NONE).then(|| trusted(asked.base)).transpose()?;
        Ok::<_, Code>((trusted(asked.snapshot)?, base))
    };
    let (ours, base) = versions()?;
    let may_differ = |_, it: &Entry| base.is_none_or(|base| it.changed_after() >= base.min(ours));
    let mut walk = PageWalk::new(&map.chunks, page_numbers(&blocks), Priority::default());
    let (mut runs, mut end, mut pages) = (Vec::<wire::Run>::new(), blocks.end, 0);
    loop {
        let next = walk.next(|| map.index(), may_differ).await.map_err(|error| match error {
            BackgroundError::Closed => Code::NotOwner,
            BackgroundError::Failed => Code::Busy,
        })?;
        // A snapshot that has been deleted meanwhile would show the contents of another version.
        versions()?;
        let Some((number, stored)) = next else { break };
        if !map.index().pages.entry(number).is_some_and(|entry| may_differ(number, entry)) {
            continue;
        }
        let page = map.index_mut().pages.current(number, stored);
        let is_lost = map.check_page(number, &page).is_err();
        let view = |generation| page.view(generation, 0, PAGE_BLOCKS);
        let (ours, base) = (view(ours), base.map(view).unwrap_or_default());
        let in_range = |it: Extent| it.in_page(number).clip(blocks.start, blocks.end);
        let mut both = ours.iter().chain(base.iter()).filter_map(in_range);
        if is_lost && both.any(|extent| !extent.has_units() && !extent.is_hole()) {
            return Err(Code::Lost);
        }
        for extent in ours.differences(&base).filter_map(in_range) {
            let (first_block, data) = (extent.block, u32::from(extent.has_units()));
            match runs.last_mut() {
                Some(run) if run.first_block + run.blocks == first_block && run.data == data => {
                    run.blocks += extent.blocks;
                }
                _ => runs.push(wire::Run { first_block, blocks: extent.blocks, data }),
            }
        }
        pages += 1;
        if pages == PAGES_MAX || runs.len() + PAGE_BLOCKS as usize > wire::MAP_MAX_RUNS {
            end = end.min((number + 1) * PAGE_BLOCKS);
            break;
        }
    }
    Ok((wire::Mapped { blocks: end - blocks.start }, Buf::copy_from(runs.as_bytes()).into()))
}
