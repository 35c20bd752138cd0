//! A log's open and spare chunks: which takes the next unit, and how many more the log needs.

use std::{collections::VecDeque, rc::Rc, sync::Arc, time::Duration};

use cairn_protocol::{ChunkId, Level, unit::UNIT_BYTES};
use cairn_reactor::{Instant, now, sync::Notify};

use super::queue::Queue;
use crate::{chunks::ChunkClient, meta::Chunk, policy};

/// A log releases its large chunks after this many times `idle_after` without a need for them.
const SHRINK_FACTOR: u32 = 5;
/// Large chunks are needed while their capacity is at most this many times the recent writes.
const READY_FACTOR_MAX: u64 = 64;
/// About how many appends the moving average of their size covers.
const MEAN_APPENDS: usize = 16;

/// An open or spare chunk, which the masters have listed in the log.
pub struct ReadyChunk {
    pub chunk: Rc<Chunk>,
    pub position: u64,
    /// It was taken from the space that disks keep back, so it holds no user's data.
    pub from_reserve: bool,
    /// The capacity that was asked for. The masters round that up to the disks' extents.
    pub wanted_bytes: u64,
    /// When the replicas were created, so all were working then.
    pub created: Instant,
    /// Where the next append goes.
    pub end_bytes: u32,
}

impl ReadyChunk {
    pub fn room_units(&self) -> u32 {
        self.chunk.room_units(self.end_bytes)
    }

    fn suits(&self, for_data: bool) -> bool {
        self.room_units() > 0 && !(for_data && self.from_reserve)
    }
}

/// How urgently the log needs another chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChunkDemand {
    Nothing,
    /// Another spare would be good.
    Spare,
    /// The log cannot go on without a chunk.
    Urgent,
}

/// The queue and the chunks that are ready for it. Only the stream can change it.
pub struct State<T> {
    chunks: ChunkClient,
    pub queue: Queue<T>,
    pub open: Option<ReadyChunk>,
    pub spares: VecDeque<ReadyChunk>,
    /// Bytes written or trimmed since [`super::LogStream::reset_churn`].
    pub churn_bytes: u64,
    /// No entry of the masters' list up to this one takes any more appends, but for the open chunk.
    pub(super) used_position: u64,
    /// Chunks that the masters want sealed.
    pub(super) to_seal: Vec<ChunkId>,
    /// The open chunk is about to be ended.
    pub(super) wants_spare: bool,
    pub(super) allocator: Rc<Notify>,
    pub(super) gc: Rc<Notify>,
    last_append: Instant,
    /// When the log last had a use for all the chunks that it keeps ready.
    last_busy: Instant,
    /// The capacity of the last chunk that was filled.
    filled_bytes: u32,
    recent: (Instant, u64),
    /// The moving average of an append's units, times [`MEAN_APPENDS`].
    recent_units: usize,
    /// Counts the log among the node's written logs, until it falls idle.
    pub(super) counted: Option<Arc<()>>,
}

impl<T> State<T> {
    pub(super) fn new(chunks: ChunkClient, gc: Rc<Notify>) -> Self {
        let used_position = chunks.meta.borrow().last_position();
        Self {
            chunks,
            queue: Queue::new(),
            open: None,
            spares: VecDeque::new(),
            churn_bytes: 0,
            used_position,
            to_seal: Vec::new(),
            wants_spare: false,
            allocator: Rc::default(),
            gc,
            last_append: now(),
            last_busy: now(),
            filled_bytes: 0,
            recent: (now(), 0),
            recent_units: 0,
            counted: None,
        }
    }

    fn chunk_min_bytes(&self) -> u64 {
        self.chunks.cluster.config.chunk_min_bytes.into()
    }

    /// Whether no disk of the chunk has failed since it was made.
    fn is_healthy(&self, ready: &ReadyChunk) -> bool {
        let disks = self.chunks.cluster.disks.borrow();
        !disks.failed_since(&ready.chunk.disks.borrow(), ready.created)
    }

    /// Makes the open chunk one that can take the next unit, if that can be done now.
    pub(super) fn choose_chunk(&mut self, for_data: bool) -> bool {
        let open = self.open.as_ref().filter(|open| open.suits(for_data));
        if open.is_some_and(|open| self.is_healthy(open)) {
            return true;
        }
        let spare =
            self.spares.iter().find(|spare| spare.suits(for_data) && self.is_healthy(spare));
        let spare = spare.map(|spare| spare.position);
        if spare.is_none() {
            self.allocator.notify_one();
            if open.is_some() {
                return true;
            }
        }
        // A chunk is begun only when all before it is acknowledged, so the log has no holes.
        if self.queue.sent() > 0 {
            return false;
        }
        if let Some(full) = self.open.as_ref().filter(|open| open.room_units() == 0) {
            self.filled_bytes = full.chunk.capacity_bytes;
            self.end_open_chunk();
        }
        let Some(position) = spare else { return false };
        self.end_open_chunk();
        self.release_spares(|_, spare| spare.position < position);
        self.open = self.spares.pop_front();
        self.used_position = position;
        self.allocator.notify_one();
        true
    }

    /// Seals the chunks that the masters asked for. Returns false if the open chunk is among them,
    /// and its appends have to end first.
    pub(super) fn seal_requested(&mut self) -> bool {
        // The list is kept: the masters ask only once, and may name a chunk that is being made.
        self.release_spares(|state, spare| state.to_seal.contains(&spare.chunk.id));
        if self.open.as_ref().is_some_and(|open| self.to_seal.contains(&open.chunk.id)) {
            if self.queue.sent() > 0 {
                return false;
            }
            self.end_open_chunk();
        }
        true
    }

    /// Ends the open chunk at what has been acknowledged.
    pub(super) fn end_open_chunk(&mut self) {
        assert_eq!(self.queue.sent(), 0);
        if let Some(open) = self.open.take() {
            self.seal_soon(&open);
            self.churn_bytes += 1;
            self.gc.notify_one();
        }
    }

    fn release_spares(&mut self, to_seal: impl Fn(&Self, &ReadyChunk) -> bool) {
        for _ in 0..self.spares.len() {
            let spare = self.spares.pop_front().expect("they were counted");
            if to_seal(self, &spare) {
                self.seal_soon(&spare)
            } else {
                self.spares.push_back(spare)
            }
        }
    }

    fn seal_soon(&self, ReadyChunk { chunk, .. }: &ReadyChunk) {
        self.chunks.meta.seal(chunk, &chunk.disks());
        self.allocator.notify_one();
    }

    pub(super) fn add_spare(&mut self, spare: ReadyChunk) {
        self.release_spares(|state, spare| !state.is_healthy(spare));
        self.spares.push_back(spare);
        self.wants_spare = false;
    }

    pub(super) fn demand(&self) -> ChunkDemand {
        let ready = || self.open.iter().chain(&self.spares);
        let usable = |for_data| ready().any(|it| it.suits(for_data) && self.is_healthy(it));
        if self.queue.unsent().next().is_some_and(|first| !usable(first.is_data())) {
            return ChunkDemand::Urgent;
        }
        let spares = self.spares.iter().filter(|it| !it.from_reserve && self.is_healthy(it));
        let (count, bytes) = spares.fold((0, 0), |(count, bytes), spare| {
            (count + 1, bytes + u64::from(spare.chunk.capacity_bytes))
        });
        // Two to four seconds of writes outlast an election of the masters.
        let busy = self.recent_bytes() >= self.chunk_min_bytes() / 4;
        let too_few = busy && bytes < 2 * self.recent_bytes() || self.wants_spare && count == 0;
        let ChunkClient { cluster, meta } = &self.chunks;
        let room = count
            < policy::spares_max(cluster.free_permille.get(), bytes, meta.usage().mapped_bytes);
        if too_few && room || self.queue.expects_writes && !usable(true) {
            ChunkDemand::Spare
        } else {
            ChunkDemand::Nothing
        }
    }

    /// The capacity to ask for, which grows with the rate of writes.
    pub(super) fn wanted_bytes(&self, from_reserve: bool) -> u64 {
        let queued_bytes = (self.queue.unsent().len() * UNIT_BYTES) as u64;
        let busy_bytes = self.recent_bytes().max(2 * queued_bytes.max(self.filled_bytes.into()));
        if from_reserve { 0 } else { busy_bytes }.max(self.chunk_min_bytes())
    }

    fn count_as_written(&mut self) -> &Arc<()> {
        self.counted.get_or_insert_with(|| self.chunks.cluster.heartbeat_state.written_logs.clone())
    }

    /// Whether to ask for a packed chunk. What is queued counts as one more append.
    pub(super) fn wants_packed(&mut self) -> bool {
        let logs = Arc::strong_count(self.count_as_written()) - 1;
        let cluster = &self.chunks.cluster;
        cluster.masters.level().get() >= Level(2)
            && logs >= cluster.config.packed_logs_min
            && self.recent_units + self.queue.unsent().len()
                < cluster.config.packed_mean_units * MEAN_APPENDS
    }

    /// The capacity of the open and spare chunks, as far as it was asked for.
    fn ready_bytes(&self) -> u64 {
        let ready = self.open.iter().chain(&self.spares);
        ready.map(|ready| ready.wanted_bytes.min(ready.chunk.capacity_bytes.into())).sum()
    }

    /// What was appended in the last second or two.
    fn recent_bytes(&self) -> u64 {
        let (since, bytes) = self.recent;
        bytes >> since.elapsed().as_secs().min(63)
    }

    pub(super) fn note_append(&mut self, bytes: u32, units: u16) {
        self.recent_units -= self.recent_units.div_ceil(MEAN_APPENDS);
        self.recent_units += usize::from(units);
        let seconds = Duration::from_secs(self.recent.0.elapsed().as_secs());
        self.recent = (self.recent.0 + seconds, self.recent_bytes() + u64::from(bytes));
        self.last_append = now();
        self.count_as_written();
    }

    /// Whether more than one small chunk is set aside for the log.
    pub fn has_large_chunks(&self) -> bool {
        self.ready_bytes() > self.chunk_min_bytes() * 3 / 2
    }

    pub(super) fn should_shrink(&mut self) -> bool {
        let is_large = self.has_large_chunks();
        if !is_large || self.recent_bytes() * READY_FACTOR_MAX >= self.ready_bytes() {
            self.last_busy = now();
        }
        let short = self.chunks.cluster.free_permille.get() < policy::LOW_SPACE_PERMILLE;
        // When space is short, release chunks before another log has to refuse writes.
        let idle_after = self.chunks.cluster.config.idle_after;
        let after = if short { idle_after / 8 } else { idle_after * SHRINK_FACTOR };
        self.queue.is_empty() && self.last_append.min(self.last_busy).elapsed() >= after && is_large
    }

    pub(super) fn shrink(&mut self) {
        if self.should_shrink() {
            // Forgetting how busy the log was makes it start again with small chunks.
            (self.filled_bytes, self.recent.1, self.recent_units) = (0, 0, 0);
            self.release_spares(|_, _| true);
            self.end_open_chunk();
        }
    }
}
