//! Which ranges hold data, and which differ from a snapshot.

use std::ops::Range;

use cairn_protocol::{
    Piece, SnapshotId,
    wire::{self, Map, Mapped, Run},
};
use cairn_reactor::{Buf, BufList};
use futures_util::{StreamExt, stream};

use crate::{
    Result,
    pieces::{BLOCK, PIECES_AT_ONCE, blocks_of},
    segment_client::SegmentClient,
    volume_state::{Snapshot, VolumeState},
};

/// A range of a volume that is all of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub offset_bytes: u64,
    pub length_bytes: u64,
    pub content: Content,
}

/// What an [`Extent`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Data,
    /// A hole.
    Zeros,
    /// The same as in the base. Only [`crate::Queue::differences`] reports it.
    Unchanged,
}

impl Extent {
    pub fn end_bytes(&self) -> u64 {
        self.offset_bytes + self.length_bytes
    }
}

/// The extents of a range, or with a `base` those that differ from it.
pub(crate) async fn map(
    client: &SegmentClient,
    base: Option<&Snapshot>,
    offset_bytes: u64,
    length_bytes: u64,
) -> Result<Vec<Extent>> {
    client.volume.check_range(offset_bytes, length_bytes).await?;
    let VolumeState { geometry, definition, .. } = &*client.volume;
    // The most that one query looks at.
    let window_bytes =
        (u64::from(definition.stripe_bytes) << 14).min(definition.segment_bytes << 6);
    let length_bytes = length_bytes.min(window_bytes);
    let mut end_bytes = offset_bytes + length_bytes;
    let mut answers = stream::iter(geometry.spans(offset_bytes, length_bytes))
        .map(async |span| (span, map_span(client, base, span).await))
        .buffer_unordered(PIECES_AT_ONCE);
    let mut found = Vec::new();
    while let Some((span, answer)) = answers.next().await {
        let (runs, unmapped_block) = answer?;
        let ranges = |blocks| geometry.volume_ranges(clip(span, blocks));
        if let Some((unmapped_bytes, _)) = ranges(unmapped_block..u32::MAX).next() {
            end_bytes = end_bytes.min(unmapped_bytes);
        }
        for run in runs {
            let content = if run.data == 0 { Content::Zeros } else { Content::Data };
            let extent =
                |(offset_bytes, length_bytes)| Extent { offset_bytes, length_bytes, content };
            found.extend(ranges(run.first_block..run.first_block + run.blocks).map(extent));
        }
    }
    let rest = if base.is_some() { Content::Unchanged } else { Content::Zeros };
    Ok(fill_gaps(found, offset_bytes..end_bytes, rest))
}

/// The runs that differ from `base`, and the first block that they say nothing about.
async fn map_span(
    client: &SegmentClient,
    base: Option<&Snapshot>,
    span: Piece,
) -> Result<(Vec<Run>, u32)> {
    let (router, attachment) = (client.router(span.segment), client.volume.attachment());
    let asked = blocks_of(span);
    let base = base.filter(|base| base.cuts.contains(&span.segment)).map(|base| base.id);
    let (snapshot, base, emptied) = match (router.snapshot_to_read(attachment).await?, base) {
        (None, None) => return Ok((Vec::new(), asked.end)),
        (None, Some(base)) => (base, SnapshotId::NONE, true),
        (Some(snapshot), base) => (snapshot, base.unwrap_or(SnapshotId::NONE), false),
    };
    let (first_block, blocks) = (asked.start, asked.end - asked.start);
    let make = |target| (Map { target, snapshot, base, first_block, blocks }, BufList::default());
    let accept = |mapped, body: Buf, _| parse(&asked, mapped, &body);
    let (mut runs, end) = client.call_owner(&router, attachment, make, accept).await?;
    if emptied {
        runs.iter_mut().for_each(|run| run.data = 0);
    }
    Ok((runs, end))
}

/// The runs of a reply and the end of what they describe, unless they make no sense.
fn parse(asked: &Range<u32>, mapped: Mapped, body: &[u8]) -> Option<(Vec<Run>, u32)> {
    let end = asked.start.checked_add(mapped.blocks)?;
    let runs: Vec<Run> = wire::items(body)?.collect();
    let last = runs.iter().try_fold(asked.start, |at, run| {
        run.first_block.checked_add(run.blocks).filter(|_| run.first_block >= at)
    })?;
    (mapped.blocks > 0 && last <= end && end <= asked.end).then_some((runs, end))
}

/// The part of `span` that lies in `blocks`.
fn clip(span: Piece, blocks: Range<u32>) -> Piece {
    let bound = |block: u32| {
        (u64::from(block) * BLOCK).clamp(span.offset_bytes, span.offset_bytes + span.length_bytes)
    };
    let offset_bytes = bound(blocks.start);
    Piece { offset_bytes, length_bytes: bound(blocks.end) - offset_bytes, ..span }
}

/// Covers `range` with `found`, and with `rest` between them, joining neighbours of one kind.
fn fill_gaps(mut found: Vec<Extent>, range: Range<u64>, rest: Content) -> Vec<Extent> {
    found.sort_unstable_by_key(|extent| extent.offset_bytes);
    let mut extents: Vec<Extent> = Vec::new();
    let mut extend_to = |end_bytes: u64, content| {
        let offset_bytes = extents.last().map_or(range.start, Extent::end_bytes);
        let length_bytes = end_bytes.min(range.end).saturating_sub(offset_bytes);
        match extents.last_mut() {
            _ if length_bytes == 0 => {}
            Some(last) if last.content == content => last.length_bytes += length_bytes,
            _ => extents.push(Extent { offset_bytes, length_bytes, content }),
        }
    };
    for extent in found {
        extend_to(extent.offset_bytes, rest);
        extend_to(extent.end_bytes(), extent.content);
    }
    extend_to(range.end, rest);
    extents
}
