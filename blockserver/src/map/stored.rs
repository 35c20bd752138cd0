//! The data of a version 2 checkpoint's chunks as bytes, of which any range can be read.
//!
//! Each append but a chunk's last has the same number of units, so a byte's place follows from its
//! offset. A range that passes the end of a chunk goes on in the next of the masters' list.

use std::{ops::Range, rc::Rc};

use cairn_protocol::{
    BLOCK_BYTES, ChunkId, crc32c,
    unit::{Kind, Sequence, Trailer, UNIT_BYTES, UNIT_STRIDE, append_bytes},
    wire::Priority,
};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    chunks::{BackgroundError, ChunkClient, ChunkSpec, ChunkWriter, UnitRange},
    index::{PageAddress, codec::RootEntry},
    meta::{Chunk, Closed, MetaClient},
};

/// Part of the format.
const APPEND_UNITS: u32 = 256;
const BLOCK: u32 = 4096;
const READS_AT_ONCE: usize = 4;

const _: () = assert!(APPEND_UNITS == crate::chunks::APPEND_UNITS && BLOCK as usize == BLOCK_BYTES);

fn unit_offset_bytes(chunk: &Chunk, unit: u32) -> u32 {
    let full_bytes = append_bytes(APPEND_UNITS, chunk.alignment_bytes);
    unit / APPEND_UNITS * full_bytes + unit % APPEND_UNITS * UNIT_STRIDE
}

/// Padding can make this too much, but only for a chunk that no range goes on from.
pub fn data_bytes(chunk: &Chunk) -> u32 {
    let full_bytes = append_bytes(APPEND_UNITS, chunk.alignment_bytes);
    let (full, rest_bytes) =
        (chunk.length_bytes.get() / full_bytes, chunk.length_bytes.get() % full_bytes);
    (full * APPEND_UNITS + (rest_bytes / UNIT_STRIDE).min(APPEND_UNITS)) * BLOCK
}

/// The chunks of the committed checkpoint, in order.
pub struct CheckpointChunks(Vec<(ChunkId, Option<Rc<Chunk>>)>);

impl CheckpointChunks {
    pub fn of(meta: &MetaClient) -> Self {
        Self(meta.borrow().checkpoint.iter().map(|&id| (id, meta.chunk(id))).collect())
    }

    /// `first` and those after it, up to one that is missing.
    fn starting_at(&self, first: ChunkId) -> impl Iterator<Item = &Rc<Chunk>> {
        self.0.iter().skip_while(move |(id, _)| *id != first).map_while(|(_, chunk)| chunk.as_ref())
    }

    /// The page's address from the chunk that it begins in, which is none if there is no such chunk.
    pub fn locate(&self, page: &RootEntry) -> PageAddress {
        let first = self.0.first().filter(|_| page.chunk == ChunkId::NONE);
        let (mut left_bytes, length_bytes) = (page.offset_bytes, page.length_bytes);
        for chunk in self.starting_at(first.map_or(page.chunk, |(id, _)| *id)) {
            match u32::try_from(left_bytes).ok().filter(|&bytes| bytes < data_bytes(chunk)) {
                Some(offset_bytes) => {
                    return PageAddress { chunk: chunk.id, offset_bytes, length_bytes };
                }
                None => left_bytes -= u64::from(data_bytes(chunk)),
            }
        }
        PageAddress { chunk: ChunkId::NONE, offset_bytes: 0, length_bytes }
    }

    /// The part of the range that each chunk has. `None` unless they have all of it.
    pub fn parts(&self, at: PageAddress) -> Option<Vec<(Rc<Chunk>, Range<u32>)>> {
        let (mut parts, mut start, mut left) = (Vec::new(), at.offset_bytes, at.length_bytes);
        let mut chunks = self.starting_at(at.chunk);
        while left > 0 {
            let chunk = chunks.next()?;
            let bytes = left.min(data_bytes(chunk).checked_sub(start)?);
            parts.push((chunk.clone(), start..start + bytes));
            (start, left) = (0, left - bytes);
        }
        Some(parts)
    }
}

/// Reads a range of the committed checkpoint. `None` if any of it is lost.
pub async fn read(
    chunks: &ChunkClient,
    at: PageAddress,
    priority: Priority,
) -> Result<Option<Vec<u8>>, Closed> {
    let Some(parts) = CheckpointChunks::of(&chunks.meta).parts(at) else { return Ok(None) };
    let mut wanted = Vec::new();
    for (chunk, bytes) in parts {
        let (mut first_block, end) = (bytes.start / BLOCK, bytes.end.div_ceil(BLOCK));
        while first_block < end {
            let units = (end - first_block).min(APPEND_UNITS - first_block % APPEND_UNITS);
            let offset_bytes = unit_offset_bytes(&chunk, first_block);
            wanted.push((chunk.id, UnitRange { offset_bytes, units, first_block }));
            first_block += units;
        }
    }
    let reads =
        stream::iter(wanted).map(|(id, units)| chunks.read_span(id, [units], priority, false));
    let mut reads = std::pin::pin!(reads.buffered(READS_AT_ONCE));
    let (mut bytes, mut skip) = (Vec::new(), (at.offset_bytes % BLOCK) as usize);
    while let Some(units) = reads.try_next().await? {
        let Some(units) = units else { return Ok(None) };
        for unit in units.into_stored().chunks(UNIT_BYTES) {
            bytes.extend_from_slice(&unit[std::mem::take(&mut skip)..BLOCK_BYTES]);
        }
    }
    bytes.truncate(at.length_bytes as usize);
    Ok(Some(bytes))
}

/// Writes a known number of bytes to as many new chunks as they need. Only a checkpoint releases a
/// sealed chunk, so none is sealed before all are written.
pub struct CheckpointWriter<'a> {
    chunks: &'a ChunkClient,
    spec: ChunkSpec,
    sequence: Sequence,
    /// Version 1 numbers its units across its chunks, and version 2 from 0 in each.
    numbers_across: bool,
    number: u32,
    left_units: u64,
    /// Less than a block.
    buffered: Vec<u8>,
    writers: Vec<ChunkWriter<'a>>,
}

impl<'a> CheckpointWriter<'a> {
    pub fn new(
        chunks: &'a ChunkClient,
        spec: ChunkSpec,
        sequence: Sequence,
        total_bytes: u64,
        numbers_across: bool,
    ) -> Self {
        let left_units = total_bytes.div_ceil(BLOCK.into());
        let (number, buffered, writers) = Default::default();
        Self { chunks, spec, sequence, numbers_across, number, left_units, buffered, writers }
    }

    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<(), BackgroundError> {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.buffered.len()));
            self.buffered.extend_from_slice(part);
            if self.buffered.len() == BLOCK_BYTES {
                self.push_block().await?;
            }
            bytes = rest;
        }
        Ok(())
    }

    async fn push_block(&mut self) -> Result<(), BackgroundError> {
        if self.writers.last().is_none_or(ChunkWriter::is_full) {
            self.writers.push(ChunkWriter::new(self.chunks, self.spec, self.left_units).await?);
            self.number = if self.numbers_across { self.number } else { 0 };
        }
        let (writer, data) = (self.writers.last_mut().expect("it has room"), &self.buffered);
        let trailer = Trailer::new(Kind::Checkpoint, self.number, self.sequence, crc32c(data));
        let at = writer.push(data, trailer).await?;
        if !self.numbers_across {
            let chunk = writer.chunk();
            assert_eq!(at.offset_bytes, unit_offset_bytes(chunk, self.number));
            let goes_on = self.left_units > 1 && writer.is_full();
            assert!(!goes_on || data_bytes(chunk) == (self.number + 1) * BLOCK);
        }
        self.buffered.clear();
        self.number += 1;
        self.left_units -= 1;
        Ok(())
    }

    /// Makes everything durable, queues the seals, and returns the chunks in order.
    pub async fn finish(mut self) -> Result<Vec<ChunkId>, BackgroundError> {
        if !self.buffered.is_empty() {
            self.buffered.resize(BLOCK_BYTES, 0);
            self.push_block().await?;
        }
        assert_eq!(self.left_units, 0);
        for writer in &mut self.writers {
            writer.flush().await?;
        }
        Ok(self.writers.into_iter().map(|writer| writer.finish().0.id).collect())
    }
}
