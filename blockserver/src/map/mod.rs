//! The segment map: where each block of a segment and of its snapshots is stored.
//!
//! It loads the index from a checkpoint and the log, reads blocks through it, stores it as a
//! checkpoint, and drops it from memory. It must not know how units get into the log.

mod checkpoint;
mod replay;
#[cfg(test)]
mod tests;

use std::{
    cell::{Cell, Ref, RefCell, RefMut},
    ops::Range,
    rc::Rc,
    time::Duration,
};

use cairn_fabric::Units;
use cairn_protocol::{
    BLOCK_BYTES, ChunkId, SnapshotId,
    unit::Sequence,
    wire::{self, Code, PresentBlocks, Priority},
};
use cairn_reactor::{Buf, BufList, timeout};
use smallvec::SmallVec;
use tracing::error;
use zerocopy::IntoBytes;

pub use self::checkpoint::take_checkpoint;
use self::replay::{LoadError, Replay};
use crate::{
    chunks::{ChunkClient, UnitRange, spans::read_scattered},
    index::{Batch, Extent, Index, Version},
    limits::WorkerLimits,
    meta::{ChunkState, Closed},
    metrics,
    records::Address,
};

/// Fewer blocks are not worth a NIC's gathering.
const GATHER_MIN_UNITS: u32 = 4;

impl From<Extent> for UnitRange {
    fn from(extent: Extent) -> Self {
        let offset_bytes = extent.place.offset_bytes;
        Self { offset_bytes, units: extent.blocks, first_block: extent.block }
    }
}

/// Owns one segment's index. Whatever uses the index needs it loaded.
pub struct SegmentMap {
    pub blocks: u32,
    pub chunks: ChunkClient,
    pub limits: Rc<WorkerLimits>,
    /// Absent until the segment has been recovered, and after an idle index has been dropped.
    index: RefCell<Option<Index>>,
    pins: Rc<()>,
    bytes: Cell<usize>,
}

impl SegmentMap {
    pub fn new(chunks: ChunkClient, limits: Rc<WorkerLimits>, blocks: u32) -> Rc<Self> {
        let (index, pins, bytes) = Default::default();
        Rc::new(Self { blocks, chunks, limits, index, pins, bytes })
    }

    pub fn is_loaded(&self) -> bool {
        self.index.borrow().is_some()
    }

    /// A task holds this to keep the index loaded across an await.
    pub fn pin(&self) -> Rc<()> {
        self.pins.clone()
    }

    pub fn index(&self) -> Ref<'_, Index> {
        Ref::map(self.index.borrow(), |index| index.as_ref().expect("the index is in use"))
    }

    fn index_mut(&self) -> RefMut<'_, Index> {
        RefMut::map(self.index.borrow_mut(), |index| index.as_mut().expect("the index is in use"))
    }

    /// The index's memory, as last measured.
    pub fn memory_bytes(&self) -> usize {
        self.bytes.get()
    }

    /// Sets what the index counts for in the worker's cache.
    pub fn account(&self, bytes: usize) {
        let before = self.bytes.replace(bytes);
        self.limits.index_bytes.update(|total| total - before + bytes);
        let signed = |bytes| i64::try_from(bytes).expect("it fits in memory");
        metrics::INDEX_BYTES.add(signed(bytes) - signed(before));
    }

    /// Builds the index. If it is stored in a format that this release cannot read, that is
    /// reported, and this never returns.
    pub async fn load(&self) -> Result<(), Closed> {
        let meta = &self.chunks.meta;
        let replay = async {
            // A replay that waits for a disk must release its permit for other segments.
            let mut permit = Some(self.limits.replays.acquire(1).await);
            let replay = Replay { chunks: &self.chunks, meta, blocks: self.blocks };
            let mut replay = std::pin::pin!(replay.run());
            loop {
                match timeout(Duration::from_secs(3), replay.as_mut()).await {
                    Ok(result) => return result,
                    Err(_) => drop(permit.take()),
                }
                meta.report(|usage| usage.waiting_for = "replicas of its log to be read".into());
            }
        };
        let index = match replay.await {
            Ok(index) => index,
            Err(LoadError::Closed(closed)) => return Err(closed),
            Err(error) => {
                error!(segment = %meta.id, %error, "the segment cannot be served");
                meta.report(|usage| usage.waiting_for = format!("an operator, since {error}"));
                return std::future::pending().await;
            }
        };
        self.index.replace(Some(index));
        metrics::INDEX_LOADS.inc();
        self.report_contents();
        Ok(())
    }

    /// Drops the index from memory, unless it is pinned.
    pub fn unload(&self) {
        if Rc::strong_count(&self.pins) == 1 && self.index.take().is_some() {
            self.account(0);
            metrics::INDEX_DROPS.inc();
        }
    }

    /// Measures the index for the cache, and tells the masters what it maps.
    pub fn report_contents(&self) {
        let index = self.index();
        self.account(index.memory_bytes());
        self.chunks.meta.report(|usage| {
            usage.waiting_for.clear();
            usage.has_gap = self.has_gap();
            usage.mapped_bytes = u64::from(index.head().map.mapped_blocks()) * BLOCK_BYTES as u64;
        });
    }

    /// A checkpoint would discard the log around a gap, which a returning disk might yet fill.
    pub fn has_gap(&self) -> bool {
        let meta = self.chunks.meta.borrow();
        self.index().has_suspect_blocks()
            || meta.log_chunks().any(|chunk| chunk.state.get() == ChunkState::Lost)
    }

    /// Lets `apply` enter the units of an acknowledged append, of which `last` is the last.
    pub fn apply(&self, chunk: ChunkId, last: Sequence, apply: impl FnOnce(&mut Batch)) {
        let mut index = self.index_mut();
        apply(&mut index.batch(chunk));
        index.sequence = last;
    }

    /// Forgets the snapshots that have been deleted. Returns whether there may have been any.
    pub fn drop_deleted_snapshots(&self) -> bool {
        let meta = self.chunks.meta.borrow();
        !self.is_loaded() || self.index_mut().retain_snapshots(|it| meta.keeps_snapshot(it))
    }

    /// Where the volume's block is, unless it is a hole.
    pub fn stored_at(&self, block: u32) -> Result<Option<Address>, Code> {
        let index = self.index();
        if index.head().suspect.touches(block..block + 1) {
            return Err(Code::Lost);
        }
        let place = index.head().map.get(block);
        Ok(place.map(|at| Address { chunk: index.chunk(at.slot), offset_bytes: at.offset_bytes }))
    }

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
            None if !self.chunks.meta.borrow().lists_snapshot(snapshot) => {
                Err(Code::NoSuchSnapshot)
            }
            _ => Err(Code::Lost),
        }
    }

    pub async fn read(&self, read: &wire::Read) -> Result<(PresentBlocks, BufList), Code> {
        let blocks = self.range(read.first_block, read.blocks)?;
        let mut present = PresentBlocks::default();
        let mut parts = SmallVec::<[(ChunkId, UnitRange); 2]>::new();
        {
            let index = self.index();
            self.trusted_version(&index, read.snapshot, &blocks)?.map.visit(blocks, |extent| {
                (extent.block..extent.end()).for_each(|it| present.set(it - read.first_block));
                parts.push((index.chunk(extent.place.slot), UnitRange::from(extent)));
            });
        }
        let body = match parts[..] {
            [(chunk, wanted)] => {
                let gather = wanted.units >= GATHER_MIN_UNITS;
                let units = self.chunks.read_span(chunk, [wanted], Priority::default(), gather);
                let units = units.await?.ok_or(Code::Lost)?;
                present.trailers_last = matches!(units, Units::Gathered(_)).into();
                units.into_bytes().into()
            }
            _ => Box::pin(read_scattered(&self.chunks, &mut parts)).await?,
        };
        metrics::READ_BYTES.inc_by(u64::from(present.count()) * BLOCK_BYTES as u64);
        Ok((present, body))
    }

    /// The runs of blocks in which one version differs from another.
    pub fn runs(&self, map: wire::Map) -> Result<(wire::Mapped, BufList), Code> {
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
}
