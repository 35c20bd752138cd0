//! The records of which tables and journals are made, and their replay.

use std::collections::BTreeMap;

use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, Epoch};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::chunk::{Chunk, ChunkInfo, ChunkState};
use crate::extents::Run;
use crate::{ALIGNMENT_MAX_BYTES, MountFailure};

const PUT: u8 = 1;
const DELETE: u8 = 2;
const SCRUB_CURSOR: u8 = 3;
/// Only under a superblock of version 2.
const REVISION: u8 = 4;

const EXACT: u8 = 1;
const DAMAGED: u8 = 2;
/// These two only under a superblock of version 2.
const PACKED: u8 = 4;
const MAY_LACK_APPENDS: u8 = 8;

/// A chunk of units. This is the only kind so far: shards of an erasure code use it too.
const REPLICA: u8 = 0;

pub(crate) const HEADER_BYTES: usize = size_of::<Header>();
pub(crate) const RECORD_MAX_RUNS: usize = 32;
pub(crate) const RECORD_MAX_BYTES: usize = HEADER_BYTES + RECORD_MAX_RUNS * size_of::<Run>();

/// The fixed part of a record.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    tag: u8,
    /// How many runs follow the header.
    runs: u8,
    state: u8,
    flags: u8,
    kind: u8,
    alignment_log2: u8,
    reserved: u16,
    chunk: ChunkId,
    epoch: Epoch,
    capacity_bytes: u32,
    length_bytes: u32,
    lost_blocks: u32,
    /// The chunk keeps this many of its extents, and the runs come after them.
    kept_extents: u32,
}

/// Encoded records, in order.
#[derive(Default)]
pub(crate) struct Records(Vec<u8>);

impl Records {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sets a chunk's attributes, and puts `runs` after its first `kept_extents`.
    pub fn put(&mut self, chunk: ChunkId, info: &ChunkInfo, mut kept_extents: u32, runs: &[Run]) {
        for group in runs.chunks(RECORD_MAX_RUNS).chain(runs.is_empty().then_some(runs)) {
            let header = Header {
                tag: PUT,
                runs: group.len().try_into().expect("a group is short"),
                state: info.state as u8,
                flags: u8::from(info.exact) * EXACT
                    + u8::from(info.damaged) * DAMAGED
                    + u8::from(info.packed) * PACKED
                    + u8::from(info.may_lack_appends) * MAY_LACK_APPENDS,
                kind: REPLICA,
                alignment_log2: info.alignment_bytes.ilog2().try_into().expect("below 32"),
                reserved: 0,
                chunk,
                epoch: info.epoch,
                capacity_bytes: info.capacity_bytes,
                length_bytes: info.length_bytes,
                lost_blocks: info.lost_blocks,
                kept_extents,
            };
            self.0.extend_from_slice(header.as_bytes());
            self.0.extend_from_slice(group.as_bytes());
            kept_extents += group.iter().map(|run| run.count).sum::<u32>();
        }
    }

    pub fn delete(&mut self, chunk: ChunkId) {
        self.0.extend_from_slice(Header { tag: DELETE, chunk, ..Header::new_zeroed() }.as_bytes());
    }

    pub fn scrub_cursor(&mut self, chunk: ChunkId) {
        let header = Header { tag: SCRUB_CURSOR, chunk, ..Header::new_zeroed() };
        self.0.extend_from_slice(header.as_bytes());
    }

    pub fn revision(&mut self, revision: u64, scrub_cursor: ChunkId) {
        let epoch = Epoch(revision);
        let header = Header { tag: REVISION, chunk: scrub_cursor, epoch, ..Header::new_zeroed() };
        self.0.extend_from_slice(header.as_bytes());
    }

    /// Cuts the records into groups of at most `limit_bytes`.
    pub fn pack(&self, limit_bytes: usize) -> Vec<&[u8]> {
        let (mut groups, mut start, mut end) = (Vec::new(), 0, 0);
        while end < self.0.len() {
            let runs = usize::from(self.0[end + std::mem::offset_of!(Header, runs)]);
            let next = end + HEADER_BYTES + runs * size_of::<Run>();
            if next - start > limit_bytes {
                groups.push(&self.0[start..end]);
                start = end;
            }
            end = next;
        }
        groups.push(&self.0[start..]);
        groups
    }
}

/// A disk's metadata: the state that replaying the records produces.
#[derive(Default)]
pub(crate) struct ChunkTable {
    pub chunks: BTreeMap<ChunkId, Chunk>,
    pub scrub_cursor: ChunkId,
    pub revision: u64,
}

impl ChunkTable {
    /// The chunk, unless it was deleted since `instance` was seen.
    pub fn same_chunk(&mut self, id: ChunkId, instance: u64) -> Option<&mut Chunk> {
        self.chunks.get_mut(&id).filter(|chunk| chunk.info.instance == instance)
    }

    pub fn to_records(&self) -> Records {
        let mut records = Records::default();
        // The layout has room for one record besides the chunks', so it carries both values.
        match self.revision {
            0 => records.scrub_cursor(self.scrub_cursor),
            revision => records.revision(revision, self.scrub_cursor),
        }
        for (&id, chunk) in &self.chunks {
            records.put(id, &chunk.info, 0, &chunk.runs);
        }
        records
    }

    /// Applies the records in `bytes`, for a disk with this many extents of this size.
    pub fn replay(
        &mut self,
        mut bytes: &[u8],
        disk_extents: u32,
        extent_bytes: u32,
    ) -> Result<(), MountFailure> {
        while !bytes.is_empty() {
            let (header, rest) = Header::read_from_prefix(bytes).map_err(|_| IMPOSSIBLE)?;
            let runs_bytes = usize::from(header.runs) * size_of::<Run>();
            let (runs, rest) = rest.split_at_checked(runs_bytes).ok_or(IMPOSSIBLE)?;
            bytes = rest;
            match header.tag {
                PUT => self.replay_put(&header, runs, disk_extents, extent_bytes)?,
                DELETE => drop(self.chunks.remove(&header.chunk)),
                SCRUB_CURSOR => self.scrub_cursor = header.chunk,
                REVISION => (self.revision, self.scrub_cursor) = (header.epoch.0, header.chunk),
                _ => return Err(MountFailure::UnknownRecord),
            }
        }
        Ok(())
    }

    fn replay_put(
        &mut self,
        header: &Header,
        runs: &[u8],
        disk_extents: u32,
        extent_bytes: u32,
    ) -> Result<(), MountFailure> {
        let states = [ChunkState::Open, ChunkState::Partial, ChunkState::Sealed];
        let state = states.into_iter().find(|&state| state as u8 == header.state);
        let known = header.kind == REPLICA
            && header.flags & !(EXACT | DAMAGED | PACKED | MAY_LACK_APPENDS) == 0;
        let state = state.filter(|_| known).ok_or(MountFailure::UnknownRecord)?;
        if u32::from(header.alignment_log2) > ALIGNMENT_MAX_BYTES.ilog2()
            || header.capacity_bytes.max(header.length_bytes) > CHUNK_MAX_BYTES
        {
            return Err(IMPOSSIBLE);
        }
        let info = ChunkInfo {
            length_bytes: header.length_bytes,
            exact: header.flags & EXACT != 0,
            damaged: header.flags & DAMAGED != 0,
            packed: header.flags & PACKED != 0,
            may_lack_appends: header.flags & MAY_LACK_APPENDS != 0,
            lost_blocks: header.lost_blocks,
            ..ChunkInfo::new(state, header.epoch, header.capacity_bytes, 1 << header.alignment_log2)
        };
        let chunk = self.chunks.entry(header.chunk).or_insert_with(|| Chunk::new(info));
        chunk.info = info;
        chunk.cut(header.kept_extents);
        let mut extents = chunk.extents();
        if extents != header.kept_extents {
            return Err(IMPOSSIBLE);
        }
        for run in runs.chunks_exact(size_of::<Run>()) {
            let run = Run::read_from_bytes(run).expect("the length is exact");
            extents = extents.saturating_add(run.count);
            if run.count == 0
                || run.start.saturating_add(run.count) > disk_extents
                || extents > CHUNK_MAX_BYTES / extent_bytes
            {
                return Err(IMPOSSIBLE);
            }
            chunk.push(run);
        }
        chunk.info.allocated_bytes = extents * extent_bytes;
        Ok(())
    }
}

const IMPOSSIBLE: MountFailure = MountFailure::Damaged("a record contradicts the others");
