//! The owner of a segment's index, which loads it, pages it and reads blocks through it.

use std::{
    cell::{Cell, Ref, RefCell, RefMut},
    collections::BTreeMap,
    ops::Range,
    pin::pin,
    rc::{Rc, Weak},
    time::Duration,
};

use cairn_fabric::Units;
use cairn_protocol::{
    BLOCK_BYTES, ChunkId, Level, SnapshotId,
    unit::Sequence,
    wire::{self, Code, PresentBlocks, Priority},
};
use cairn_reactor::{
    BufList,
    sync::{Mutex, Notify},
    timeout,
};
use futures_util::future::{Either, select, try_join_all};
use smallvec::SmallVec;
use tracing::error;

use super::{
    replay::{LoadError, Replay},
    stored::CheckpointChunks,
    walk::read_page,
};
use crate::{
    chunks::{BackgroundError, ChunkClient, UnitRange, spans::read_scattered},
    index::{Batch, Entry, Extent, Generation, Index, Page, page_numbers},
    index_cache::{Charge, Evict, Turn},
    limits::WorkerLimits,
    meta::{ChunkState, Closed},
    metrics,
    records::Address,
};

/// In a full cache, a checkpoint is due once the index's changes take this fraction of its size in
/// memory. The log since the last one is then about as long as the checkpoint, or longer.
const DIRTY_DIVISOR: u64 = 128;

type Parts = SmallVec<[(ChunkId, UnitRange); 2]>;

/// Keeps a page resident while it exists. Its lock lets one request read the page for all.
pub type PageHold = Rc<Mutex<()>>;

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
    holds: RefCell<BTreeMap<u32, Weak<Mutex<()>>>>,
    /// Tells those who read pages that a checkpoint has given the pages new addresses.
    replaced: Notify,
    /// The index takes one count of its live units at a time.
    pub(super) counting: Mutex<()>,
    /// The last count gave up on a page whose replicas did not answer.
    pub count_is_partial: Cell<bool>,
    charge: Cell<Charge>,
    /// The pages left to consider in its turn to evict. `None` unless the cache gives it turns.
    turn: Cell<Option<usize>>,
    this: Weak<Self>,
}

impl SegmentMap {
    pub fn new(chunks: ChunkClient, limits: Rc<WorkerLimits>, blocks: u32) -> Rc<Self> {
        Rc::new_cyclic(|this| Self {
            blocks,
            chunks,
            limits,
            index: RefCell::default(),
            pins: Rc::default(),
            holds: RefCell::default(),
            replaced: Notify::new(),
            counting: Mutex::new(()),
            count_is_partial: Cell::default(),
            charge: Cell::default(),
            turn: Cell::default(),
            this: this.clone(),
        })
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

    pub(super) fn index_mut(&self) -> RefMut<'_, Index> {
        RefMut::map(self.index.borrow_mut(), |index| index.as_mut().expect("the index is in use"))
    }

    /// The index's memory, as last measured.
    pub fn memory_bytes(&self) -> usize {
        self.charge.get().bytes
    }

    fn set_charge(&self, charge: Charge) {
        self.limits.index_cache.replace(self.charge.replace(charge), charge);
    }

    /// Takes the index out of the worker's cache, once the epoch is over.
    pub fn close(&self) {
        self.set_charge(Charge::default());
    }

    /// Sets what the index counts for in the worker's cache.
    fn account(&self, index: &Index) {
        let (bytes, totals) = (index.memory_bytes(), index.pages.totals());
        let (evictable_bytes, dirty_bytes) = (totals.cached_bytes, totals.dirty_bytes);
        if self.chunks.meta.check_open().is_ok() {
            self.set_charge(Charge { bytes, evictable_bytes, dirty_bytes });
        }
    }

    /// The same, and then makes room in the cache: by paging out, or by asking for a checkpoint.
    fn account_and_trim(&self) {
        let (cache, cluster) = (&self.limits.index_cache, &self.chunks.cluster);
        self.account(&self.index());
        if self.turn.get().is_none() && self.index().pages.evictable_pages() > 0 {
            self.turn.set(Some(0));
            cache.join(self.this.clone());
        }
        cache.trim();
        let (meta, dirty_bytes) =
            (self.chunks.meta.borrow(), self.index().pages.totals().dirty_bytes);
        let least_bytes = u64::from(cluster.config.chunk_min_bytes / 64);
        meta.index_is_too_dirty.set(
            cache.is_over()
                && cluster.masters.level().get() >= Level(2)
                && dirty_bytes as u64 >= least_bytes.max(meta.checkpoint_bytes() / DIRTY_DIVISOR),
        );
    }

    /// Whether writes should slow down until a checkpoint has freed memory. A gap allows none.
    pub fn awaits_checkpoint(&self) -> bool {
        let meta = &self.chunks.meta;
        self.limits.index_cache.is_full_of_changes()
            && meta.borrow().index_is_too_dirty.get()
            && !meta.usage().has_gap
    }

    /// Makes a page resident, given its stored copy. A lost page is a gap from then on.
    pub(super) fn page_in(&self, number: u32, stored: Page) {
        let is_lost = stored.is_lost();
        if self.index_mut().pages.page_in(number, stored) && is_lost {
            let segment = self.chunks.meta.id;
            error!(%segment, number, "no good copy of a page of its index is left");
            metrics::INDEX_PAGES_LOST.inc();
            self.chunks.meta.report(|usage| usage.has_gap = true);
        }
        self.account_and_trim();
    }

    /// Fails if a walk has found the page lost, and has the index remember that.
    pub(super) fn check_page(&self, number: u32, page: &Page) -> Result<(), BackgroundError> {
        if page.is_lost() {
            self.page_in(number, Page::lost());
            return Err(BackgroundError::Failed);
        }
        Ok(())
    }

    pub(super) fn checkpoint_replaced(&self) {
        self.chunks.meta.check_checkpoint();
        self.replaced.notify_all();
        self.report_contents();
    }

    /// Brings in the pages of `blocks`, and waits for as long as their replicas may come back.
    pub async fn hold_pages(&self, blocks: Range<u32>) -> Result<Vec<PageHold>, Closed> {
        try_join_all(page_numbers(&blocks).map(|number| self.hold_page(number))).await
    }

    async fn hold_page(&self, number: u32) -> Result<PageHold, Closed> {
        let hold = {
            let mut holds = self.holds.borrow_mut();
            holds.retain(|_, hold| hold.strong_count() > 0);
            let hold = holds.get(&number).and_then(Weak::upgrade);
            let hold = hold.unwrap_or_else(|| Rc::new(Mutex::new(())));
            holds.insert(number, Rc::downgrade(&hold));
            hold
        };
        let reading = hold.lock().await;
        let address = || self.index().pages.entry(number).and_then(Entry::paged_out);
        while let Some(at) = address() {
            let slots = self.index().slot_count();
            let read = pin!(read_page(&self.chunks, (number, at), slots, Priority::default()));
            // A checkpoint may have released the chunk, so the read counts only if the address does.
            if let Either::Left((page, _)) = select(read, self.replaced.notified()).await
                && address() == Some(at)
            {
                self.page_in(number, page?);
                metrics::INDEX_MISSES.inc();
            }
        }
        drop(reading);
        Ok(hold)
    }

    /// Builds the index. If it is stored in a format that this release cannot read, that is
    /// reported, and this never returns.
    pub async fn load(&self) -> Result<(), Closed> {
        let meta = &self.chunks.meta;
        let replay = async {
            // A replay that waits for a disk must release its permit for other segments.
            let mut permit = Some(self.limits.replays.acquire(1).await);
            let replay = Replay { chunks: &self.chunks, meta, blocks: self.blocks };
            let mut replay = pin!(replay.run());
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
        meta.check_checkpoint();
        // Pages that the log has changed are not counted yet, so an earlier figure is the better.
        let known_bytes = meta.usage().mapped_bytes;
        self.report_contents();
        if known_bytes > 0 {
            meta.report(|usage| usage.mapped_bytes = known_bytes);
        }
        Ok(())
    }

    /// Drops the index from memory, unless it is pinned.
    pub fn unload(&self) {
        if Rc::strong_count(&self.pins) == 1 && self.index.take().is_some() {
            self.set_charge(Charge::default());
            metrics::INDEX_DROPS.inc();
        }
    }

    /// Measures the index for the cache, and tells the masters what it maps.
    pub fn report_contents(&self) {
        self.account_and_trim();
        let mapped_blocks = self.index().pages.totals().mapped_blocks;
        self.chunks.meta.report(|usage| {
            usage.waiting_for.clear();
            usage.has_gap = self.has_gap();
            usage.mapped_bytes = mapped_blocks as u64 * BLOCK_BYTES as u64;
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
        let (bytes, charged_bytes) = (index.memory_bytes(), self.charge.get().bytes);
        drop(index);
        // All threads share the gauge, so small changes are left to add up.
        if bytes > charged_bytes + charged_bytes / 64 {
            self.account_and_trim();
        }
    }

    /// Forgets the snapshots that have been deleted. Returns whether there may have been any.
    pub fn drop_deleted_snapshots(&self) -> bool {
        let meta = self.chunks.meta.borrow();
        !self.is_loaded() || self.index_mut().retain_snapshots(|it| meta.keeps_snapshot(it))
    }

    /// Where the volume's block is, unless it is a hole. `Busy` if its page is paged out.
    pub fn stored_at(&self, block: u32) -> Result<Option<Address>, Code> {
        let parts = self.look_up(SnapshotId::NONE, block..block + 1)?.ok_or(Code::Busy)?;
        Ok(parts.first().map(|&(chunk, at)| Address { chunk, offset_bytes: at.offset_bytes }))
    }

    /// The units of `blocks` in order, or `None` if a page is paged out.
    fn look_up(&self, snapshot: SnapshotId, blocks: Range<u32>) -> Result<Option<Parts>, Code> {
        let (index, mut parts, mut is_lost) = (self.index(), Parts::new(), false);
        let generation = self.trusted_generation(&index, snapshot, &blocks)?;
        let is_resident =
            index.pages.visit(generation, blocks, |extent| match extent.has_units() {
                true => parts.push((index.chunk(extent.place.slot), extent.into())),
                false => is_lost = true,
            });
        if is_lost { Err(Code::Lost) } else { Ok(is_resident.then_some(parts)) }
    }

    /// The same, for which it brings the pages in. The answer holds until the caller next waits.
    pub(super) async fn page_in_and_look_up(
        &self,
        snapshot: SnapshotId,
        blocks: Range<u32>,
    ) -> Result<Parts, Code> {
        // Even a held page goes if it was lost, and a checkpoint has stored a good copy.
        loop {
            let _pages = self.hold_pages(blocks.clone()).await?;
            self.chunks.meta.check_open()?;
            if let Some(parts) = self.look_up(snapshot, blocks.clone())? {
                return Ok(parts);
            }
        }
    }

    pub(super) fn range(&self, first_block: u32, blocks: u32) -> Result<Range<u32>, Code> {
        let end = first_block.checked_add(blocks).filter(|&end| blocks > 0 && end <= self.blocks);
        Ok(first_block..end.ok_or(Code::Invalid)?)
    }

    /// The generation of `snapshot`, provided that none of `blocks` is suspect in it.
    pub(super) fn trusted_generation(
        &self,
        index: &Index,
        snapshot: SnapshotId,
        blocks: &Range<u32>,
    ) -> Result<Generation, Code> {
        match index.version(snapshot) {
            Some(version) if !version.suspect.touches(blocks.clone()) => Ok(version.generation),
            None if !self.chunks.meta.borrow().lists_snapshot(snapshot) => {
                Err(Code::NoSuchSnapshot)
            }
            _ => Err(Code::Lost),
        }
    }

    pub async fn read(&self, read: &wire::Read) -> Result<(PresentBlocks, BufList), Code> {
        let blocks = self.range(read.first_block, read.blocks)?;
        let mut parts = match self.look_up(read.snapshot, blocks.clone())? {
            Some(parts) => parts,
            None => Box::pin(self.page_in_and_look_up(read.snapshot, blocks)).await?,
        };
        let mut present = PresentBlocks::default();
        for (_, block) in parts.iter().flat_map(|(_, wanted)| wanted.each()) {
            present.set(block - read.first_block);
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
}

impl Evict for SegmentMap {
    fn evict(&self) -> Turn {
        let (meta, mut index) = (&self.chunks.meta, self.index.borrow_mut());
        let index = index.as_mut().filter(|it| it.pages.evictable_pages() > 0);
        let Some(index) = index.filter(|_| meta.check_open().is_ok()) else {
            self.turn.set(None);
            return Turn::Left;
        };
        // A page whose stored copy is damaged stays until a checkpoint has stored it again.
        let damaged = meta.borrow().history_lost.then(|| CheckpointChunks::of(meta));
        let must_stay = |number, at| {
            let mut parts = damaged.iter().filter_map(|chunks| chunks.parts(at)).flatten();
            self.holds.borrow().get(&number).is_some_and(|hold| hold.strong_count() > 0)
                || parts.any(|(chunk, _)| meta.is_damaged(&chunk))
        };
        let left = self.turn.get().filter(|&left| left > 0);
        let mut left = left.unwrap_or(index.pages.evictable_pages());
        while left > 0 && self.limits.index_cache.is_full() {
            left -= 1;
            if index.pages.evict_next(must_stay) {
                self.account(index);
                metrics::INDEX_EVICTIONS.inc();
            }
        }
        self.turn.set(Some(left));
        if left > 0 { Turn::Unfinished } else { Turn::Finished }
    }
}
