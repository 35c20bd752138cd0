//! A mounted disk's in-memory state, and the steps that every change is made of.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use cairn_protocol::ChunkId;
use cairn_reactor::disk::{Disk, DiskOp};
use cairn_reactor::sync::{Mutex, Notify};
use cairn_reactor::{ALIGNMENT_BYTES, Buf};

use crate::chunk::Chunk;
use crate::error::{Result, is_out_of_space};
use crate::extents::{Allocator, Run};
use crate::read_errors::ReadErrors;
use crate::record::{ChunkTable, Records};
use crate::superblock::{DiskLayout, NEWEST_VERSION, Superblock};
use crate::write_ahead::ring::{AREA, Ring};
use crate::{Error, Options, metrics};

/// The most space that a chunk is allocated ahead of its appends.
const ALLOC_AHEAD_MAX_BYTES: u32 = 4 << 20;

/// A disk's usage, revision and health, for any thread to read.
#[derive(Debug, Default)]
pub struct DiskStatus {
    used_bytes: AtomicU64,
    pub(crate) write_ahead_bytes: AtomicU64,
    pub(crate) out_of_space: AtomicBool,
    failure: OnceLock<String>,
    pub(crate) revision: AtomicU64,
    pub(crate) changed: AtomicBool,
}

impl DiskStatus {
    /// The space used by chunks that are not reserved.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Relaxed)
    }

    /// The size of the write-ahead area, or 0 if the disk has none.
    pub fn write_ahead_bytes(&self) -> u64 {
        self.write_ahead_bytes.load(Relaxed)
    }

    /// Whether the device has lately refused a write for lack of space.
    pub fn out_of_space(&self) -> bool {
        self.out_of_space.load(Relaxed)
    }

    /// The last revision that [`crate::Ussfs::set_revision`] has made durable, or 0.
    pub fn revision(&self) -> u64 {
        self.revision.load(Relaxed)
    }

    /// Whether a chunk that is not reserved may have changed since the revision was set.
    pub fn has_changed(&self) -> bool {
        self.changed.load(Relaxed)
    }

    /// Why the disk was retired, if it was.
    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }
}

/// A write of a chunk's data that has been issued, and not yet committed.
pub(crate) struct InFlightWrite {
    pub op: DiskOp<()>,
    pub serial: u64,
    pub needs_flush: bool,
    pub chunk: ChunkId,
    pub instance: u64,
    /// The chunk's length once this write is durable, if it ends an append.
    pub completes_bytes: Option<u32>,
}

/// Extents that no chunk holds, but that cannot be reused yet.
pub(crate) struct FreedExtents {
    chunk: ChunkId,
    runs: Vec<Run>,
    /// The serial of the record that frees them, which comes after every write to them.
    serial: u64,
    /// The last read that may cover them.
    read: u64,
}

/// The mutable state of a mounted disk.
#[derive(Default)]
pub(crate) struct State {
    pub table: ChunkTable,
    pub allocator: Allocator,
    /// Every write and record takes the next number, and they become durable in that order.
    pub serial: u64,
    pub durable_serial: u64,
    pub writes: VecDeque<InFlightWrite>,
    pub records: Records,
    /// Present if the disk has a write-ahead area.
    pub ring: Option<Ring>,
    pub compaction_due: bool,
    /// The space that is set aside for reserved chunks.
    pub reserved_bytes: u64,
    /// The last batch had several chunks' writes or several appends, or more writes were waiting.
    pub last_batch_shared: bool,
    /// Chunks with recent appends, whose exact length is journaled once they are idle.
    pub active: BTreeSet<ChunkId>,
    pub reads_begun: u64,
    pub reads_in_flight: BTreeSet<u64>,
    pub read_errors: ReadErrors,
    freed: VecDeque<FreedExtents>,
}

/// What a mounted disk's handle and background tasks share.
pub(crate) struct Shared {
    pub disk: Disk,
    /// The superblock at mount time.
    pub superblock: Superblock,
    /// The current format version, locked while the superblocks are written.
    pub version: Mutex<u32>,
    pub options: Options,
    pub status: Arc<DiskStatus>,
    pub state: RefCell<State>,
    /// Something awaits a commit.
    pub queued: Notify,
    /// `durable_serial` has risen, or the disk was retired.
    pub committed: Notify,
    pub activated: Notify,
    pub space_changed: Notify,
    /// `reserved_bytes` has changed, or a reserved chunk has freed space.
    pub reserved_changed: Notify,
}

impl State {
    /// Whether nothing awaits a commit.
    pub fn is_idle(&self) -> bool {
        self.serial == self.durable_serial
    }

    pub fn chunk(&mut self, id: ChunkId) -> Result<&mut Chunk> {
        self.table.chunks.get_mut(&id).ok_or(Error::NoSuchChunk)
    }

    /// The chunk, unless it was deleted since `instance` was seen.
    pub fn same_chunk(&mut self, id: ChunkId, instance: u64) -> Result<&mut Chunk> {
        self.table.same_chunk(id, instance).ok_or(Error::NoSuchChunk)
    }

    /// Frees extents that the latest record took from a chunk.
    pub fn free(&mut self, chunk: ChunkId, runs: Vec<Run>) {
        let (serial, read) = (self.serial, self.reads_begun);
        self.freed.push_back(FreedExtents { chunk, runs, serial, read });
    }
}

impl Shared {
    pub fn new(
        disk: Disk,
        superblock: Superblock,
        options: Options,
        table: ChunkTable,
        allocator: Allocator,
    ) -> Self {
        let layout = superblock.layout;
        let counted = table.chunks.range(..ChunkId::FIRST_RESERVED);
        let used_bytes = layout.extents_bytes(counted.map(|(_, chunk)| chunk.extents()).sum());
        let ring = table.chunks.get(&AREA).map(|area| Ring::new(&area.info, layout.page_bytes));
        let write_ahead_bytes = ring.as_ref().map_or(0, |ring| u64::from(ring.size_bytes));
        Self {
            disk,
            superblock,
            version: Mutex::new(superblock.version),
            options,
            status: Arc::new(DiskStatus {
                used_bytes: used_bytes.into(),
                write_ahead_bytes: write_ahead_bytes.into(),
                revision: table.revision.into(),
                changed: true.into(),
                ..DiskStatus::default()
            }),
            state: RefCell::new(State { table, allocator, ring, ..State::default() }),
            queued: Notify::new(),
            committed: Notify::new(),
            activated: Notify::new(),
            space_changed: Notify::new(),
            reserved_changed: Notify::new(),
        }
    }

    pub fn layout(&self) -> &DiskLayout {
        &self.superblock.layout
    }

    pub fn require_working(&self) -> Result<()> {
        if self.status.failure().is_some() { Err(Error::Retired) } else { Ok(()) }
    }

    pub fn retire(&self, cause: String) {
        if self.status.failure().is_none() {
            tracing::error!(disk = %self.superblock.disk, cause, "retiring the disk");
            metrics::RETIRED.inc();
            self.status.failure.get_or_init(|| cause);
            self.committed.notify_all();
        }
    }

    pub fn note_out_of_space(&self) {
        if !self.status.out_of_space.swap(true, Relaxed) {
            let disk = self.superblock.disk;
            tracing::warn!(%disk, "the device has no space left; free some under it");
            self.space_changed.notify_one();
        }
    }

    /// Makes the superblocks name the newest format version, which release 0.1.0 refuses.
    pub async fn raise_version(&self) -> Result<()> {
        let mut version = self.version.lock().await;
        if *version < NEWEST_VERSION && !self.write_superblocks(NEWEST_VERSION).await {
            return self.require_working().and(Err(Error::NoSpace));
        }
        *version = NEWEST_VERSION;
        Ok(())
    }

    /// Returns whether both superblocks are durable. The caller holds the lock on the version.
    pub async fn write_superblocks(&self, version: u32) -> bool {
        let mut superblock = self.superblock;
        superblock.version = version;
        match superblock.sync(&self.disk).await {
            Err(error) if is_out_of_space(&error) => self.note_out_of_space(),
            Err(error) => self.retire(format!("a superblock cannot be written: {error}")),
            Ok(()) => return true,
        }
        false
    }

    /// Takes the next serial in the commit queue.
    pub fn enqueue(&self, state: &mut State) {
        if state.is_idle() {
            self.queued.notify_one();
        }
        state.serial += 1;
    }

    /// Journals a chunk's attributes as they are now.
    pub fn journal(&self, state: &mut State, id: ChunkId) {
        let chunk = &state.table.chunks[&id];
        state.records.put(id, &chunk.info, chunk.extents(), &[]);
        self.note_change(id);
        self.enqueue(state);
    }

    /// Reserved chunks do not count: each revision is archived in one, and would trigger the next.
    pub fn note_change(&self, id: ChunkId) {
        if !id.is_reserved() {
            self.status.changed.store(true, Relaxed);
        }
    }

    /// What this many extents of a chunk add to [`DiskStatus::used_bytes`].
    fn counted_bytes(&self, id: ChunkId, extents: u32) -> u64 {
        if id.is_reserved() { 0 } else { self.layout().extents_bytes(extents) }
    }

    /// How many free extents are not set aside for reserved chunks.
    pub fn open_extents(&self, state: &State) -> u32 {
        let (layout, status) = (self.layout(), &self.status);
        let taken_bytes = status.used_bytes() + status.write_ahead_bytes() + state.reserved_bytes;
        let open_bytes = layout.extents_bytes(layout.extents).saturating_sub(taken_bytes);
        let open = (open_bytes / u64::from(layout.extent_bytes)).try_into().unwrap_or(u32::MAX);
        state.allocator.free.count().min(open)
    }

    /// Gives a chunk space up to `end_bytes`. With `ahead`, the chunk's space doubles while the
    /// disk has plenty, which keeps runs long and journal records rare.
    pub fn grow(&self, state: &mut State, id: ChunkId, end_bytes: u32, ahead: bool) -> Result<()> {
        let layout = self.layout();
        let extent_bytes = layout.extent_bytes;
        let free = match id.is_reserved() {
            true => state.allocator.free.count() + state.allocator.prealloc.count(),
            false => self.open_extents(state),
        };
        let chunk = state.table.chunks.get_mut(&id).ok_or(Error::NoSuchChunk)?;
        if end_bytes <= chunk.info.allocated_bytes {
            return Ok(());
        }
        let held = chunk.extents();
        let mut count = end_bytes.div_ceil(extent_bytes) - held;
        let left = free.checked_sub(count).ok_or(Error::NoSpace)?;
        if ahead {
            let room = chunk.info.capacity_bytes.div_ceil(extent_bytes) - held;
            let surplus = left.saturating_sub(layout.extents / 16);
            count =
                count.max(held.min(ALLOC_AHEAD_MAX_BYTES / extent_bytes).min(room).min(surplus));
        }
        chunk.info.allocated_bytes += count * extent_bytes;
        self.status.used_bytes.fetch_add(self.counted_bytes(id, count), Relaxed);
        let mut runs = Vec::new();
        while count > 0 {
            let allocator = &mut state.allocator;
            let prealloc = id.is_reserved().then(|| allocator.prealloc.take_first(count)).flatten();
            let run = prealloc.unwrap_or_else(|| allocator.take(count));
            count -= run.count;
            chunk.push(run);
            runs.push(run);
        }
        state.records.put(id, &chunk.info, held, &runs);
        self.enqueue(state);
        Ok(())
    }

    /// Issues the writes of `data`, for which the chunk has space.
    pub fn write(
        &self,
        state: &mut State,
        id: ChunkId,
        offset_bytes: u32,
        data: &Buf,
        append: bool,
    ) {
        let layout = self.layout();
        self.note_change(id);
        let idle = state.is_idle();
        if idle {
            self.queued.notify_one();
        }
        let chunk = &state.table.chunks[&id];
        let end_bytes = offset_bytes + u32::try_from(data.len()).expect("the range was checked");
        let mut done = 0;
        for (at, length) in chunk.pieces(layout.extent_bytes, offset_bytes, end_bytes) {
            let (at, piece) = (layout.data_start_bytes + at, data.slice(done..done + length));
            done += length;
            metrics::count_write(length);
            // A flush pays only if there is a cache, and another write to share the flush with.
            let alone = idle && !state.last_batch_shared && length == data.len();
            let durable = (alone || !self.disk.has_write_cache()) && !skips_flush();
            let op = if durable {
                self.disk.write_durable_at(at, piece)
            } else {
                self.disk.write_at(at, piece)
            };
            state.serial += 1;
            state.writes.push_back(InFlightWrite {
                op,
                serial: state.serial,
                needs_flush: !(durable || append && skips_flush()),
                chunk: id,
                instance: chunk.info.instance,
                completes_bytes: (append && done == data.len()).then_some(end_bytes),
            });
        }
        assert_eq!(done, data.len(), "a write has space");
    }

    /// `data` itself, or a copy if its address is not aligned for the device.
    pub fn aligned(&self, data: &Buf) -> Buf {
        let alignment = ALIGNMENT_BYTES.min(self.disk.logical_block_bytes() as usize);
        if data.as_ptr().addr().is_multiple_of(alignment) {
            data.clone()
        } else {
            Buf::copy_from(data)
        }
    }

    /// Returns to the allocator the freed extents that no read or write can touch any more.
    pub fn reclaim(&self, state: &mut State) {
        while let Some(freed) = state.freed.front()
            && freed.serial <= state.durable_serial
            && state.reads_in_flight.first().is_none_or(|&oldest| oldest > freed.read)
        {
            let chunk = freed.chunk;
            for run in state.freed.pop_front().into_iter().flat_map(|freed| freed.runs) {
                self.release(state, run);
                self.status.used_bytes.fetch_sub(self.counted_bytes(chunk, run.count), Relaxed);
            }
            if chunk.is_reserved() {
                self.reserved_changed.notify_one();
            }
        }
    }

    /// Makes a run available for reuse, and queues its discard.
    pub fn release(&self, state: &mut State, run: Run) {
        state.allocator.free.insert(run);
        if self.options.sparse || self.options.discard {
            state.allocator.queue_discard(run);
            self.space_changed.notify_one();
        }
    }

    /// Waits until everything up to `serial` is durable.
    pub async fn wait_durable(&self, serial: u64) -> Result<()> {
        loop {
            self.require_working()?;
            if self.state.borrow().durable_serial >= serial {
                return Ok(());
            }
            self.committed.notified().await;
        }
    }
}

pub(crate) fn skips_flush() -> bool {
    cairn_reactor::sabotaged(cairn_reactor::Safeguard::Flush)
}
