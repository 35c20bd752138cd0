//! The archive's records, appended to a series of reserved chunks.

use std::collections::BTreeSet;

use cairn_protocol::archive::{ArchiveIndex, EXTRACT_BYTES};
use cairn_protocol::pb::{self, archive_record::Content};
use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, ClusterId, Epoch};
use cairn_ussfs::{Error, Ussfs};

use super::frame::{self, RecordAddress, UnknownVersion};

const EPOCH: Epoch = Epoch(1);
/// A chunk holds this share of a snapshot of the masters' state, within the two bounds below. Space
/// is freed only in whole chunks.
const CHUNKS_PER_SNAPSHOT: u64 = 8;
const CHUNK_MIN_DEVICE_BLOCKS: u32 = 4;
const CHUNK_USUAL_MAX_BYTES: u32 = 16 << 20;

#[derive(Clone, Copy, Debug, Default)]
struct Location {
    chunk: ChunkId,
    offset_bytes: u32,
    length_bytes: u32,
}

impl Location {
    fn end_bytes(self) -> u32 {
        self.offset_bytes + self.length_bytes
    }
}

/// One disk's archive log, and the index of its records.
pub struct ArchiveLog {
    cluster: ClusterId,
    index: ArchiveIndex<Location>,
    /// The newest record, which carries the latest `promised` and `known` positions.
    last: Option<Location>,
    /// The capacity of the last record's chunk, while that chunk takes appends.
    capacity_bytes: Option<u32>,
    is_damaged: bool,
}

fn smallest_chunk_bytes(fs: &Ussfs) -> u32 {
    fs.extent_bytes().max(CHUNK_MIN_DEVICE_BLOCKS * fs.alignment_bytes())
}

fn address(fs: &Ussfs, cluster: ClusterId, chunk: ChunkId, offset_bytes: u32) -> RecordAddress {
    RecordAddress { cluster, disk: fs.id(), chunk, offset_bytes: offset_bytes.into() }
}

impl ArchiveLog {
    /// Finds every intact record, also beyond a damaged one.
    pub async fn load(fs: &Ussfs, cluster: ClusterId) -> Result<Self, UnknownVersion> {
        let (mut index, mut last, mut is_damaged) = (ArchiveIndex::default(), None, false);
        for (chunk, info) in fs.list_reserved() {
            let bytes = fs.salvage(chunk, 0, info.allocated_bytes).await.unwrap_or_default();
            let (mut offset_bytes, mut end_bytes) = (0, 0);
            while let Some(rest) = bytes.get(offset_bytes as usize..).filter(|it| !it.is_empty()) {
                let Some(record) = frame::decode(rest, address(fs, cluster, chunk, offset_bytes))?
                else {
                    offset_bytes += info.alignment_bytes;
                    continue;
                };
                let length_bytes = frame::length_bytes(&record, info.alignment_bytes);
                let length_bytes = length_bytes.try_into().expect("it lies in a chunk");
                let location = *last.insert(Location { chunk, offset_bytes, length_bytes });
                index.push(&record, location);
                (offset_bytes, end_bytes, is_damaged) =
                    (location.end_bytes(), location.end_bytes(), false);
            }
            is_damaged |= end_bytes < info.length_bytes;
        }
        Ok(Self { cluster, index, last, capacity_bytes: None, is_damaged })
    }

    /// Drops the records that can no longer be read, but keeps the `promised` and `known`
    /// positions.
    pub async fn scrub(&mut self, fs: &Ussfs) {
        let Ok(mut found) = Self::load(fs, self.cluster).await else { return };
        let mut remembered = pb::ArchiveRecord::default();
        self.index.carry_forward(&mut remembered);
        self.last.inspect(|&last| found.index.push(&remembered, last));
        if found.summary() != self.summary() || found.is_damaged != self.is_damaged {
            tracing::warn!(disk = %fs.id(), "the masters' archive is damaged; they will replace it");
            *self = found;
        }
    }

    pub fn summary(&self) -> pb::ArchiveSummary {
        self.index.summary()
    }

    pub fn is_damaged(&self) -> bool {
        self.is_damaged
    }

    /// The space of a snapshot and of the commands that it is worth keeping after one.
    fn usual_bytes(&self, fs: &Ussfs) -> u64 {
        3 * self.index.snapshot_bytes() + 4 * u64::from(smallest_chunk_bytes(fs))
    }

    pub fn wants_snapshot(&self, fs: &Ussfs) -> bool {
        let taken = fs.list_reserved().into_iter().map(|(_, info)| u64::from(info.allocated_bytes));
        self.is_damaged || taken.sum::<u64>() > self.usual_bytes(fs)
    }

    /// The most space that the log takes, which is while a snapshot is being replaced.
    pub fn reserved_bytes(&self, fs: &Ussfs) -> u64 {
        let step_bytes = 4 * u64::from(smallest_chunk_bytes(fs));
        match self.index.snapshot_bytes() {
            0 => 0,
            bytes => (self.usual_bytes(fs) + 2 * bytes).next_multiple_of(step_bytes),
        }
    }

    /// Returns once the record is durable.
    pub async fn append(&mut self, fs: &Ussfs, mut record: pb::ArchiveRecord) -> Result<(), Error> {
        self.index.carry_forward(&mut record);
        let alignment_bytes = fs.alignment_bytes();
        let length_bytes = u32::try_from(frame::length_bytes(&record, alignment_bytes));
        let length_bytes = length_bytes.ok().filter(|&it| it <= CHUNK_MAX_BYTES);
        let length_bytes = length_bytes.ok_or(Error::Invalid)?;
        // The records that a snapshot or a discard makes obsolete must not share a chunk with it.
        let needs_new_chunk = match &record.content {
            Some(Content::Piece(piece)) => piece.offset_bytes == 0,
            content => matches!(content, Some(Content::Discard(_))),
        };
        // After a failure the next record goes to a new chunk.
        let open = self.last.zip(self.capacity_bytes.take()).filter(|(last, capacity_bytes)| {
            !needs_new_chunk && last.end_bytes() + length_bytes <= *capacity_bytes
        });
        let (chunk, offset_bytes, capacity_bytes) = match open {
            Some((last, capacity_bytes)) => (last.chunk, last.end_bytes(), capacity_bytes),
            None => {
                let (chunk, capacity_bytes) = self.begin_chunk(fs, length_bytes).await?;
                (chunk, 0, capacity_bytes)
            }
        };
        let at = address(fs, self.cluster, chunk, offset_bytes);
        let data = frame::encode(&record, at, alignment_bytes);
        fs.durable(fs.append(chunk, EPOCH, offset_bytes, &data)?).await?;
        self.index.push(&record, *self.last.insert(Location { chunk, offset_bytes, length_bytes }));
        (self.capacity_bytes, self.is_damaged) = (Some(capacity_bytes), false);
        if !matches!(record.content, Some(Content::Commands(_))) {
            self.delete_obsolete(fs, chunk)?;
        }
        Ok(())
    }

    /// Creates the next chunk, and returns it with its capacity.
    async fn begin_chunk(&self, fs: &Ussfs, record_bytes: u32) -> Result<(ChunkId, u32), Error> {
        let newest = fs.list_reserved().last().map(|(id, _)| id.0);
        let chunk = newest.map_or(ChunkId::FIRST_RESERVED, |id| ChunkId(id + 1));
        let share = u32::try_from(self.index.snapshot_bytes() / CHUNKS_PER_SNAPSHOT);
        let share_bytes = share.unwrap_or(u32::MAX).min(CHUNK_USUAL_MAX_BYTES);
        let capacity_bytes =
            share_bytes.max(record_bytes).next_multiple_of(smallest_chunk_bytes(fs));
        fs.create(chunk, EPOCH, capacity_bytes, fs.alignment_bytes()).await?;
        if !self.is_damaged {
            self.delete_obsolete(fs, chunk)?;
        }
        Ok((chunk, capacity_bytes))
    }

    /// The newest chunk always stays, so that no identifier is used twice.
    fn delete_obsolete(&self, fs: &Ussfs, newest: ChunkId) -> Result<(), Error> {
        let needed = self.index.needed().chain(&self.last).map(|location| location.chunk);
        let needed: BTreeSet<_> = needed.chain([newest]).collect();
        let chunks = fs.list_reserved().into_iter().map(|(chunk, _)| chunk);
        chunks.filter(|chunk| !needed.contains(chunk)).try_for_each(|chunk| fs.delete(chunk))
    }

    /// `None` if a record can no longer be read.
    pub async fn extract(&self, fs: &Ussfs, first: u64) -> Option<pb::ArchiveExtract> {
        let mut rest = self.index.contents().skip(first.try_into().ok()?);
        let (mut records, mut bytes) = (Vec::new(), 0);
        while bytes < EXTRACT_BYTES
            && let Some(&Location { chunk, offset_bytes, length_bytes }) = rest.next()
        {
            let stored = fs.salvage(chunk, offset_bytes, length_bytes).await.ok()?;
            let at = address(fs, self.cluster, chunk, offset_bytes);
            records.push(frame::decode(&stored, at).ok()??);
            bytes += stored.len();
        }
        Some(pb::ArchiveExtract { first, records, more: rest.next().is_some() })
    }
}
