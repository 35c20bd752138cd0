//! The units of a log that are not yet acknowledged, in log order.

use std::collections::VecDeque;

use cairn_reactor::Buf;

use crate::records::Record;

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

/// One unit of the log.
pub struct Entry<T> {
    pub content: Content,
    /// Neither it nor any later unit is sent before [`Queue::release_held`].
    pub held: bool,
    pub origin: T,
}

impl<T> Entry<T> {
    pub fn is_data(&self) -> bool {
        matches!(self.content, Content::Data(..))
    }
}

/// Numbers the units, and keeps those that may have reached a disk from being changed.
pub struct Queue<T> {
    entries: VecDeque<Entry<T>>,
    /// How many entries, from the front, are in flight to the open chunk.
    sent: usize,
    /// How many, from the front, may be on some disk under their counters. They must not change
    /// until the chunks that they went to are sealed without them.
    pinned: usize,
    /// The counter of the last unit acknowledged.
    counter: u64,
    /// Whether to keep a chunk ready even with nothing to write.
    pub expects_writes: bool,
}

impl<T> Queue<T> {
    pub(super) fn new() -> Self {
        Self { entries: VecDeque::new(), sent: 0, pinned: 0, counter: 0, expects_writes: false }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry<T>> {
        self.entries.iter()
    }

    pub fn origins_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut T> {
        self.entries.iter_mut().map(|entry| &mut entry.origin)
    }

    pub fn push(&mut self, entry: Entry<T>) {
        self.entries.push_back(entry);
    }

    /// The last entry, if it may still be changed.
    pub fn last_unpinned(&mut self) -> Option<&mut Entry<T>> {
        self.entries.range_mut(self.pinned..).next_back()
    }

    pub fn release_held(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.held = false);
    }

    pub(super) fn sent(&self) -> usize {
        self.sent
    }

    pub(super) fn unsent(&self) -> impl ExactSizeIterator<Item = &Entry<T>> {
        self.entries.range(self.sent..)
    }

    /// The counter of the first unsent unit.
    pub(super) fn next_counter(&self) -> u64 {
        self.counter + self.sent as u64 + 1
    }

    pub(super) fn mark_sent(&mut self, units: usize) {
        self.sent += units;
        self.pinned = self.pinned.max(self.sent);
    }

    /// Has the units in flight sent again, under the same counters.
    pub(super) fn rewind(&mut self) {
        self.sent = 0;
    }

    /// Takes the oldest entries, which are now durable. Also returns the last one's counter.
    pub(super) fn acknowledge(&mut self, units: usize) -> (u64, impl Iterator<Item = Entry<T>>) {
        (self.sent, self.pinned) = (self.sent - units, self.pinned - units);
        self.counter += units as u64;
        (self.counter, self.entries.drain(..units))
    }

    /// Call it only when no abandoned chunk awaits its seal.
    pub(super) fn take_unsent(&mut self) -> Vec<Entry<T>> {
        self.pinned = self.sent;
        self.entries.drain(self.sent..).collect()
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Entry<T>> {
        (self.sent, self.pinned) = (0, 0);
        self.entries.drain(..)
    }
}
