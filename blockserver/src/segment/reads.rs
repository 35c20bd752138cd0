//! Answers reads, and questions about what is mapped.

use std::{ops::Range, rc::Rc};

use cairn_fabric::{Incoming, Units};
use cairn_protocol::{
    BLOCK_BYTES, ChunkId, Epoch, SnapshotId,
    wire::{self, Code, IO_MAX_BLOCKS, PresentBlocks, Priority},
};
use cairn_reactor::{Buf, BufList, spawn, timeout};
use futures_util::{TryFutureExt, future::try_join_all};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::{Segment, fetch::UnitRange, head, parked::read_timeout, respond, spans::spans};
use crate::{
    index::{Index, Version},
    metrics,
};

/// Reading over this many unwanted bytes costs less than a second request.
const SKIP_MAX_BYTES: u32 = 20 << 10;
/// Fewer blocks are not worth a NIC's gathering.
const GATHER_MIN_UNITS: u32 = 4;

impl Segment {
    fn range(&self, first_block: u32, blocks: u32) -> Result<Range<u32>, Code> {
        let end = first_block.checked_add(blocks).filter(|&end| blocks > 0 && end <= self.blocks);
        Ok(first_block..end.ok_or(Code::Invalid)?)
    }

    /// The version of `snapshot`, provided that none of `blocks` is suspect in it.
    fn trusted_version<'a>(
        &self,
        index: &'a Index,
        snapshot: SnapshotId,
        blocks: &Range<u32>,
    ) -> Result<&'a Version, Code> {
        match index.version(snapshot) {
            Some(version) if !version.suspect.touches(blocks.clone()) => Ok(version),
            None if !self.meta.borrow().lists_snapshot(snapshot) => Err(Code::NoSuchSnapshot),
            _ => Err(Code::Lost),
        }
    }

    pub(super) fn read(self: &Rc<Self>, request: Incoming) {
        let (segment, index_use) = (self.clone(), self.index_users.clone());
        spawn(async move {
            let read: wire::Read = head(&request);
            let result = timeout(read_timeout(read.target), segment.read_blocks(read)).await;
            drop(index_use);
            respond(request, result.unwrap_or(Err(Code::Busy)));
        });
    }

    async fn read_blocks(&self, read: wire::Read) -> Result<(PresentBlocks, BufList), Code> {
        if read.blocks > IO_MAX_BLOCKS {
            return Err(Code::Invalid);
        }
        let _permit = self.share.read(read.blocks as usize * BLOCK_BYTES).await;
        self.check_open()?;
        if read.attachment != Epoch::NONE && read.attachment < self.attachment.get() {
            return Err(Code::Detached);
        }
        let blocks = self.range(read.first_block, read.blocks)?;
        let mut present = PresentBlocks::default();
        let mut parts = SmallVec::<[(ChunkId, UnitRange); 2]>::new();
        {
            let index = self.index();
            self.trusted_version(&index, read.snapshot, &blocks)?.map.visit(blocks, |extent| {
                (extent.block..extent.end())
                    .for_each(|block| present.set(block - read.first_block));
                parts.push((index.chunk(extent.place.slot), UnitRange::from(extent)));
            });
        }
        let body = match parts[..] {
            [(chunk, wanted)] => {
                let gather = wanted.units >= GATHER_MIN_UNITS;
                let units = self.read_span(chunk, [wanted], Priority::default(), gather).await?;
                present.trailers_last = matches!(units, Units::Gathered(_)).into();
                units.into_bytes().into()
            }
            _ => Box::pin(self.read_scattered(&mut parts)).await?,
        };
        metrics::READ_BYTES.inc_by(u64::from(present.count()) * BLOCK_BYTES as u64);
        Ok((present, body))
    }

    /// The units of several extents, in the order of their blocks.
    async fn read_scattered(&self, parts: &mut [(ChunkId, UnitRange)]) -> Result<BufList, Code> {
        parts.sort_unstable_by_key(|(chunk, wanted)| (*chunk, wanted.offset_bytes));
        let extents: Vec<_> = parts.iter().map(|&(_, wanted)| wanted).collect();
        let (mut rest, mut plan, mut bottleneck_cost) = (&extents[..], Vec::new(), 0);
        for of_chunk in parts.chunk_by(|a, b| a.0 == b.0) {
            let extents = rest.split_off(..of_chunk.len()).expect("one for each part");
            let cost = |span: &[UnitRange]| {
                wire::cost(span[span.len() - 1].end_bytes() - span[0].offset_bytes)
            };
            let part_cost: u32 = spans(extents, SKIP_MAX_BYTES).map(cost).sum();
            bottleneck_cost = part_cost.max(bottleneck_cost);
            plan.extend(spans(extents, SKIP_MAX_BYTES).map(|s| (of_chunk[0].0, s, part_cost)));
        }
        let reads = plan.into_iter().map(|(chunk, span, part_cost)| {
            let priority = Priority::of_part(part_cost, bottleneck_cost);
            self.read_span(chunk, span, priority, false).map_ok(move |it| (span, it.into_stored()))
        });
        let mut pieces = Vec::with_capacity(extents.len());
        for (span, bytes) in try_join_all(reads).await? {
            let within = |offset_bytes| (offset_bytes - span[0].offset_bytes) as usize;
            pieces.extend(span.iter().map(|wanted| {
                let range = within(wanted.offset_bytes)..within(wanted.end_bytes());
                (wanted.first_block, bytes.slice(range))
            }));
        }
        pieces.sort_unstable_by_key(|&(block, _)| block);
        Ok(pieces.into_iter().map(|(_, units)| units).collect())
    }

    pub(super) fn map(&self, map: wire::Map) -> Result<(wire::Mapped, BufList), Code> {
        let blocks = self.range(map.first_block, map.blocks)?;
        let (index, empty) = (self.index(), Version::default());
        let base = match map.base {
            SnapshotId::NONE => &empty,
            base => self.trusted_version(&index, base, &blocks)?,
        };
        let (runs, blocks) =
            self.trusted_version(&index, map.snapshot, &blocks)?.runs(base, blocks);
        Ok((wire::Mapped { blocks }, Buf::copy_from(runs.as_bytes()).into()))
    }

    /// Reads and checks neighbouring units, keeping their chunk from being released meanwhile.
    pub(super) fn read_units(
        &self,
        chunk: ChunkId,
        wanted: UnitRange,
    ) -> impl Future<Output = Result<Buf, Code>> {
        self.read_span(chunk, [wanted], Priority::default(), false).map_ok(Units::into_stored)
    }

    fn read_span(
        &self,
        chunk: ChunkId,
        span: impl AsRef<[UnitRange]>,
        priority: Priority,
        gather: bool,
    ) -> impl Future<Output = Result<Units, Code>> {
        let chunk = self.meta.borrow().chunks.get(&chunk).cloned();
        let reading = chunk.as_ref().map(|chunk| chunk.readers.clone());
        async move {
            let chunk = chunk.ok_or(Code::Lost)?;
            let units = self.fetch_with_retry(&chunk, span.as_ref(), priority, gather).await?;
            drop(reading);
            units.ok_or(Code::Lost)
        }
    }
}
