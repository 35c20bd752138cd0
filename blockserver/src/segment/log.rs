//! The tail of a segment's log: the units not yet acknowledged, and the open and spare chunks.

use std::{collections::VecDeque, ops::Range, rc::Rc, time::Duration};

use cairn_fabric::Incoming;
use cairn_protocol::{ChunkId, Epoch, SnapshotId, wire::WriteId};
use cairn_reactor::{Buf, Instant, now, sync::oneshot};

use super::meta::Chunk;
use crate::records::{RECORDS_MAX, Record};

/// A freeze holds a user's change back for this long at most, even if its coordinator has died.
pub const FREEZE_MAX: Duration = Duration::from_secs(1);
/// The same for GC's moves, which can wait for a cut of thousands of segments.
const MOVE_HOLD_MAX: Duration = Duration::from_secs(20);

/// A block's bytes, and their checksum.
#[derive(Clone)]
pub struct Block {
    pub data: Buf,
    pub crc: u32,
}

/// What a unit of the log holds: a block with its number, or records.
pub enum Content {
    Data(u32, Block),
    Records(Vec<Record>),
}

/// Who is told when a unit is durable.
pub enum Waiter {
    Change(WriteId, Incoming),
    /// A change that found no space, of which a part may lie in the units up to this one.
    Refused(WriteId, Incoming),
    Signal(oneshot::Sender<()>),
}

/// What a log without space does with its queued changes.
#[derive(Clone, Copy)]
pub enum NoSpaceAction {
    Wait,
    FailData,
    /// Fails trims as well as writes, since even the reserve is used up.
    FailChanges,
}

/// One unit of the log.
pub struct Entry {
    pub content: Content,
    /// The attachment that made the change; none for the segment's own records.
    pub attachment: Epoch,
    /// It comes after a snapshot's cut, and waits until the segment is unfrozen.
    pub held: bool,
    pub waiters: Vec<Waiter>,
}

impl Entry {
    pub fn is_data(&self) -> bool {
        matches!(self.content, Content::Data(..))
    }

    fn only_moves(&self) -> bool {
        matches!(&self.content, Content::Records(records)
            if records.iter().all(|record| matches!(record, Record::Move { .. })))
    }
}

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
}

/// The queue of unacknowledged units, the chunks ready for them, and the state of a freeze.
pub struct Log {
    entries: VecDeque<Entry>,
    /// How many entries, from the front, are in flight to the open chunk.
    pub sent: usize,
    /// How many, from the front, may be on some disk under their counters. They must not change
    /// until the chunks that they went to are sealed without them.
    pinned: usize,
    /// The counter of the last unit acknowledged.
    pub counter: u64,
    pub open: Option<ReadyChunk>,
    pub spares: VecDeque<ReadyChunk>,
    /// No entry of the masters' list up to this one takes any more appends, but for the open chunk.
    pub used_position: u64,
    /// Chunks that the masters want sealed.
    pub to_seal: Vec<ChunkId>,
    /// A task holds a clone to keep new appends from starting.
    pub pauses: Rc<()>,
    pub frozen_for: Option<SnapshotId>,
    /// When that freeze began, and when it must end so that held entries do not wait too long.
    pub frozen_at: Instant,
    pub unfreeze_by: Option<Instant>,
    pub last_cut: SnapshotId,
    /// Whether to keep a chunk ready even with nothing to write.
    pub expects_writes: bool,
    /// A snapshot is about to end the open chunk.
    pub wants_spare: bool,
    pub last_append: Instant,
    /// When a client last changed the segment.
    pub last_change: Instant,
    /// The capacity of the last chunk that was filled.
    pub filled_bytes: u32,
    /// Bytes written or trimmed since the last liveness scan.
    pub churn_bytes: u64,
    recent: (Instant, u64),
}

impl Log {
    pub fn new(used_position: u64) -> Self {
        Self {
            entries: VecDeque::new(),
            sent: 0,
            pinned: 0,
            counter: 0,
            open: None,
            spares: VecDeque::new(),
            used_position,
            to_seal: Vec::new(),
            pauses: Rc::default(),
            frozen_for: None,
            frozen_at: now(),
            unfreeze_by: None,
            last_cut: SnapshotId::NONE,
            expects_writes: false,
            wants_spare: false,
            last_append: now(),
            last_change: now(),
            filled_bytes: 0,
            churn_bytes: 0,
            recent: (now(), 0),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter()
    }

    pub fn unsent(&self) -> impl ExactSizeIterator<Item = &Entry> {
        self.entries.range(self.sent..)
    }

    pub fn push(&mut self, content: Content, attachment: Epoch) {
        let held = self.frozen_for.is_some();
        if held {
            let due = now() + if attachment == Epoch::NONE { MOVE_HOLD_MAX } else { FREEZE_MAX };
            self.unfreeze_by = Some(self.unfreeze_by.map_or(due, |earlier| earlier.min(due)));
        }
        self.entries.push_back(Entry { content, attachment, held, waiters: Vec::new() });
    }

    /// Adds a record, to the last unit if that can still take it.
    pub fn push_record(&mut self, record: Record, attachment: Epoch) {
        let (changeable, held) = (self.entries.len() > self.pinned, self.frozen_for.is_some());
        if let Some(last) = self.entries.back_mut()
            && changeable
            && (last.attachment, last.held) == (attachment, held)
            && let Content::Records(records) = &mut last.content
            && records.len() < RECORDS_MAX
            && std::mem::discriminant(&records[0]) == std::mem::discriminant(&record)
        {
            return records.push(record);
        }
        self.push(Content::Records(vec![record]), attachment);
    }

    /// Has `waiter` told when what was pushed last is durable.
    pub fn await_last(&mut self, waiter: Waiter) {
        self.entries.back_mut().expect("something was pushed").waiters.push(waiter);
    }

    pub fn mark_sent(&mut self, units: usize) {
        self.sent += units;
        self.pinned = self.pinned.max(self.sent);
    }

    /// Takes the oldest entry, which is now durable.
    pub fn acknowledge(&mut self) -> Entry {
        (self.sent, self.pinned, self.counter) = (self.sent - 1, self.pinned - 1, self.counter + 1);
        self.entries.pop_front().expect("it was in flight")
    }

    pub fn take_all(&mut self) -> VecDeque<Entry> {
        (self.sent, self.pinned) = (0, 0);
        std::mem::take(&mut self.entries)
    }

    pub fn unfreeze(&mut self) {
        (self.frozen_for, self.unfreeze_by) = (None, None);
        self.entries.iter_mut().for_each(|entry| entry.held = false);
    }

    /// The newest version of `block` that is not yet in the index: `Some(None)` if it is trimmed.
    pub fn pending_version(&self, block: u32) -> Option<Option<Block>> {
        let trims = |record: &Record| match *record {
            Record::Trim { block: first, blocks } => {
                Range { start: first, end: first + blocks }.contains(&block)
            }
            Record::Move { .. } | Record::Cut { .. } => false,
        };
        self.entries.iter().rev().find_map(|entry| match &entry.content {
            Content::Data(written, version) => (*written == block).then(|| Some(version.clone())),
            Content::Records(records) => records.iter().any(trims).then_some(None),
        })
    }

    /// Moves GC's records to the front of the queue, since they make room and change no contents.
    /// Removes and returns the entries that `action` fails. Call it only when there is no space for
    /// users' data and no abandoned chunk awaits its seal.
    pub fn prioritize_gc(&mut self, action: NoSpaceAction) -> Vec<Entry> {
        self.pinned = self.sent;
        let (moves, rest): (Vec<_>, Vec<_>) =
            self.entries.drain(self.sent..).partition(|entry| entry.only_moves() && !entry.held);
        let (mut refused, rest): (Vec<_>, Vec<_>) =
            rest.into_iter().partition(|entry| match action {
                NoSpaceAction::Wait => false,
                NoSpaceAction::FailData => entry.is_data(),
                NoSpaceAction::FailChanges => entry.attachment != Epoch::NONE,
            });
        self.entries.extend(moves.into_iter().chain(rest));
        // No part of a change may take effect after its answer, even if the answer is a failure.
        if let Some(last) = self.entries.iter_mut().rfind(|entry| entry.attachment != Epoch::NONE) {
            let waiters = refused.iter_mut().flat_map(|entry| entry.waiters.drain(..));
            last.waiters.extend(waiters.map(|waiter| match waiter {
                Waiter::Change(write_id, request) => Waiter::Refused(write_id, request),
                other => other,
            }));
        }
        refused
    }

    /// The capacity of the open and spare chunks, as far as it was asked for.
    pub fn ready_bytes(&self) -> u64 {
        let ready = self.open.iter().chain(&self.spares);
        ready.map(|ready| ready.wanted_bytes.min(ready.chunk.capacity_bytes.into())).sum()
    }

    /// What was appended in the last second or two.
    pub fn recent_bytes(&self) -> u64 {
        let (since, bytes) = self.recent;
        bytes >> since.elapsed().as_secs().min(63)
    }

    pub fn note_append(&mut self, bytes: u32) {
        let seconds = Duration::from_secs(self.recent.0.elapsed().as_secs());
        self.recent = (self.recent.0 + seconds, self.recent_bytes() + u64::from(bytes));
        self.last_append = now();
    }

    /// Forgets how busy the log was, so that it starts again with small chunks.
    pub fn reset_write_rate(&mut self) {
        (self.filled_bytes, self.recent.1) = (0, 0);
    }
}
