//! The write-ahead area's space: where the next record goes, and which records are still needed.

use std::collections::{BTreeSet, VecDeque};

use cairn_protocol::ChunkId;
use cairn_reactor::Buf;

use super::format::{RECORD_MAX_BYTES, RecordId, record_bytes};
use crate::ChunkInfo;

/// The reserved chunk that holds the area's extents. Its epoch is the records' nonce.
pub(crate) const AREA: ChunkId = ChunkId(u64::MAX);
/// The whole pages of an append go straight to its chunk if they are this long.
pub(crate) const IN_PLACE_MIN_BYTES: u32 = 32 << 10;
/// A record takes at most this fraction of the area.
const RECORD_DIVISOR: u32 = 4;

/// The smallest area in which the longest piece fits a record.
pub(crate) fn area_min_bytes(page_bytes: u32) -> u32 {
    RECORD_DIVISOR * (IN_PLACE_MIN_BYTES + 4 * page_bytes)
}

/// A part of an append that awaits its record. It may be empty.
pub(crate) struct Piece {
    pub serial: u64,
    pub chunk: ChunkId,
    pub instance: u64,
    pub offset_bytes: u32,
    pub data: Buf,
    /// The chunk's length once this piece is durable, if it ends an append.
    pub completes_bytes: Option<u32>,
}

/// The state of a mounted disk's write-ahead area.
pub(crate) struct Ring {
    nonce: u64,
    pub size_bytes: u32,
    page_bytes: u32,
    /// The next record's position.
    pub head: u64,
    /// What the last durable record gave as the oldest position. A mount would replay from there,
    /// so only the space before it is free.
    recorded_oldest: u64,
    attempts: u64,
    pub queue: VecDeque<Piece>,
    /// For each chunk that needs the ring, the first record that it needs.
    pub needed: BTreeSet<(u64, ChunkId)>,
    /// Chunks to write back without waiting for the ring to fill.
    pub due: BTreeSet<ChunkId>,
    /// Deleted chunks of which a mount may still find entries, each with the head at the time.
    deleted: VecDeque<(u64, ChunkId)>,
}

impl Ring {
    pub fn new(area: &ChunkInfo, page_bytes: u32) -> Self {
        Self {
            nonce: area.epoch.0,
            size_bytes: area.allocated_bytes,
            page_bytes,
            head: 0,
            recorded_oldest: 0,
            attempts: 0,
            queue: VecDeque::new(),
            needed: BTreeSet::new(),
            due: BTreeSet::new(),
            deleted: VecDeque::new(),
        }
    }

    fn oldest(&self) -> u64 {
        self.needed.first().map_or(self.head, |&(position, _)| position)
    }

    /// The longest that the next record may be. Room for an empty record is always kept, since only
    /// a record can free space.
    pub fn room_bytes(&self) -> usize {
        let used_bytes =
            usize::try_from(self.head - self.recorded_oldest).expect("within the area");
        let kept_bytes = record_bytes(0, 0, self.page_bytes);
        (self.size_bytes as usize - used_bytes - kept_bytes)
            .min((self.size_bytes / RECORD_DIVISOR) as usize)
            .min(RECORD_MAX_BYTES)
    }

    /// Whether the next record would free space.
    pub fn can_free(&self) -> bool {
        self.oldest() > self.recorded_oldest
    }

    /// Whether the oldest chunks should be written back, so that appends never wait for room.
    pub fn is_nearly_full(&self) -> bool {
        self.head - self.oldest() > u64::from(self.size_bytes / 8 * 7)
    }

    /// Where the next record begins in the area.
    pub fn head_offset_bytes(&self) -> u32 {
        (self.head % u64::from(self.size_bytes)).try_into().expect("within the area")
    }

    pub fn next_id(&mut self) -> RecordId {
        self.attempts += 1;
        let (nonce, position, attempt) = (self.nonce, self.head, self.attempts);
        RecordId { nonce, position, oldest: self.oldest(), attempt }
    }

    /// Moves past a record that has become durable.
    pub fn advance(&mut self, id: RecordId, record_bytes: usize) {
        (self.head, self.recorded_oldest) = (id.position + record_bytes as u64, id.oldest);
        while self.deleted.front().is_some_and(|&(head, _)| head < id.oldest) {
            self.deleted.pop_front();
        }
    }

    pub fn note_deleted(&mut self, chunk: ChunkId, last_position: Option<u64>) {
        if last_position.is_some_and(|position| position >= self.recorded_oldest) {
            self.deleted.push_back((self.head, chunk));
        }
    }

    /// Whether a mount could take a deleted chunk's entries for those of a new one of this name.
    pub fn has_deleted(&self, chunk: ChunkId) -> bool {
        self.deleted.iter().any(|&(_, deleted)| deleted == chunk)
    }
}
