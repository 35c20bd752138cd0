//! Which ranges hold data, and which differ from a snapshot.

use std::ops::Range;

use cairn_protocol::{
    Piece, SnapshotId,
    wire::{self, Map, Mapped, Run},
};
use cairn_reactor::BufList;
use futures_util::{StreamExt, stream};

use crate::{
    Error, Queue, Volume,
    queue::{BLOCK, PIECES_AT_ONCE, blocks_of},
    volume::Snapshot,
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
    /// The same as in the base. Only [`Queue::differences`] reports it.
    Unchanged,
}

impl Extent {
    pub fn end_bytes(&self) -> u64 {
        self.offset_bytes + self.length_bytes
    }
}

impl Queue {
    /// Tells data from holes. The extents are in order and without gaps, from `offset_bytes` on.
    /// To bound memory they may stop short of the range's end: ask again from the last one's.
    pub async fn extents(
        &self,
        offset_bytes: u64,
        length_bytes: u64,
    ) -> Result<Vec<Extent>, Error> {
        self.map(None, offset_bytes, length_bytes).await
    }

    /// Like [`Queue::extents`], but whatever is as in `base`, a snapshot of the same volume, is
    /// [`Content::Unchanged`]. Beyond its end, `base` counts as zeros.
    pub async fn differences(
        &self,
        base: &Volume,
        offset_bytes: u64,
        length_bytes: u64,
    ) -> Result<Vec<Extent>, Error> {
        let volume = self.volume();
        match &base.0.snapshot {
            Some(cut) if base.id() == volume.id() => {
                self.map(Some(cut), offset_bytes, length_bytes).await
            }
            _ => Err(Error::Invalid(format!(
                "{:?} is not a snapshot of the same volume as {:?}",
                base.name(),
                volume.name()
            ))),
        }
    }

    async fn map(
        &self,
        base: Option<&Snapshot>,
        offset_bytes: u64,
        length_bytes: u64,
    ) -> Result<Vec<Extent>, Error> {
        self.volume().check_range(offset_bytes, length_bytes).await?;
        let geometry = self.volume().0.geometry;
        let length_bytes = length_bytes.min(self.volume().0.map_window_bytes);
        let mut end_bytes = offset_bytes + length_bytes;
        let mut answers = stream::iter(geometry.spans(offset_bytes, length_bytes))
            .map(async |span| (span, self.map_span(base, span).await))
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
                found.extend(ranges(run.first_block..run.first_block + run.blocks).map(
                    |(offset_bytes, length_bytes)| Extent { offset_bytes, length_bytes, content },
                ));
            }
        }
        Ok(fill_gaps(
            found,
            offset_bytes..end_bytes,
            base.map_or(Content::Zeros, |_| Content::Unchanged),
        ))
    }

    /// The runs that differ from `base`, and the first block that they say nothing about.
    async fn map_span(
        &self,
        base: Option<&Snapshot>,
        span: Piece,
    ) -> Result<(Vec<Run>, u32), Error> {
        let (router, attachment) = (self.router(span.segment), self.volume().0.attachment());
        let asked = blocks_of(span);
        let base = base.filter(|base| base.cuts.contains(&span.segment)).map(|base| base.id);
        let (snapshot, base, emptied) =
            match (self.snapshot_to_read(&router, attachment).await?, base) {
                (None, None) => return Ok((Vec::new(), asked.end)),
                (None, Some(base)) => (base, SnapshotId::NONE, true),
                (Some(snapshot), base) => (snapshot, base.unwrap_or(SnapshotId::NONE), false),
            };
        let (first_block, blocks) = (asked.start, asked.end - asked.start);
        let make =
            |target| (Map { target, snapshot, base, first_block, blocks }, BufList::default());
        let (mut runs, end) = self
            .call_owner(&router, attachment, make, |mapped, body, _| parse(&asked, mapped, &body))
            .await?;
        if emptied {
            runs.iter_mut().for_each(|run| run.data = 0);
        }
        Ok((runs, end))
    }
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
