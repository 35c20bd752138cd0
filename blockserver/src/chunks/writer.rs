//! Writes chunks outside the log: GC's cold chunks, and checkpoints.
//!
//! A coded group is filled a stripe at a time: an append of the same length to every shard. Each
//! data shard takes a run of neighbouring units, so that a long read needs few disks.

use std::rc::Rc;

use cairn_protocol::{
    BLOCK_BYTES,
    code::{Coder, Scheme},
    unit::{self, Trailer, UNIT_BYTES, UNIT_STRIDE},
    wire,
};
use cairn_reactor::{BufMut, yield_now};
use futures_util::future::try_join_all;

use super::{ChunkClient, ChunkSpec};
use crate::{
    meta::{Chunk, Closed},
    metrics,
    records::Address,
};

/// This many units are a multiple of 4 KiB, so these appends need no padding.
pub const APPEND_UNITS: u32 = 256;
/// Coding yields to other tasks after this many rows.
const ROWS_PER_YIELD: usize = 32;

/// Why GC or a checkpoint stopped.
#[derive(Clone, Copy, Debug)]
pub enum BackgroundError {
    Closed,
    /// There was no space, or a replica failed. It can be tried again later.
    Failed,
}

impl From<Closed> for BackgroundError {
    fn from(Closed: Closed) -> Self {
        Self::Closed
    }
}

/// Fills one chunk or coded group, which is discarded if this is dropped before `finish`.
pub struct ChunkWriter<'a> {
    client: &'a ChunkClient,
    /// All have the same capacity, write alignment and length.
    chunks: Vec<Rc<Chunk>>,
    /// How many of them take data.
    width: u32,
    /// No more than this many units are still to come.
    left_units: u64,
    /// The next append to each chunk, its length in units, and the units so far of all of them.
    bodies: Vec<BufMut>,
    rows: u32,
    buffered: u32,
    finished: bool,
}

impl<'a> ChunkWriter<'a> {
    /// Allocates space for up to `units`. The masters may grant less.
    pub async fn new(
        client: &'a ChunkClient,
        spec: ChunkSpec,
        units: u64,
    ) -> Result<Self, BackgroundError> {
        Self::with_limit(client, spec, units, u64::MAX).await
    }

    /// The same, but asks for a capacity of `limit_bytes` at most.
    pub async fn with_limit(
        client: &'a ChunkClient,
        spec: ChunkSpec,
        units: u64,
        limit_bytes: u64,
    ) -> Result<Self, BackgroundError> {
        let width = spec.scheme.map_or(1, Scheme::data).try_into().expect("there are few shards");
        let wanted_bytes = units.div_ceil(u64::from(width)) * u64::from(UNIT_STRIDE);
        let chunks = client.create(spec, wanted_bytes.min(limit_bytes)).await?;
        let chunks = chunks.or(Err(BackgroundError::Failed))?;
        let (bodies, rows, buffered, finished) = Default::default();
        Ok(Self { client, chunks, width, left_units: units, bodies, rows, buffered, finished })
    }

    fn length_bytes(&self) -> u32 {
        self.chunks[0].length_bytes.get()
    }

    /// The chunk, or the first shard of the group.
    pub fn chunk(&self) -> &Chunk {
        &self.chunks[0]
    }

    pub fn is_full(&self) -> bool {
        self.chunks[0].room_units(self.length_bytes()) == 0
    }

    /// How many more units fit. Padding to a write alignment above 4 KiB can make it a few less.
    pub fn room_units(&self) -> u32 {
        self.chunks[0].room_units(self.length_bytes()) * self.width - self.buffered
    }

    /// Adds a unit, and returns where it will be. Only the place in its trailer changes.
    pub async fn push(
        &mut self,
        data: &[u8],
        trailer: Trailer,
    ) -> Result<Address, BackgroundError> {
        assert!(!self.is_full());
        // Parity does not cover a unit's kind, and would rebuild any other as data.
        if self.chunks[0].group.is_some() && trailer.kind() != Ok(unit::Kind::Data) {
            return Err(BackgroundError::Failed);
        }
        if self.buffered == 0 {
            let wanted = self.left_units.div_ceil(self.width.into()).clamp(1, APPEND_UNITS.into());
            let room = self.chunks[0].room_units(self.length_bytes());
            self.rows = room.min(wanted.try_into().expect("an append has few units"));
            let bytes = unit::append_bytes(self.rows, self.chunks[0].alignment_bytes);
            self.bodies = self.chunks.iter().map(|_| BufMut::new(bytes as usize)).collect();
        }
        self.left_units = self.left_units.saturating_sub(1);
        let address = self.place(data, trailer);
        if self.buffered == self.rows * self.width {
            self.append().await?;
        }
        Ok(address)
    }

    fn place(&mut self, data: &[u8], trailer: Trailer) -> Address {
        let (nth, row) = ((self.buffered / self.rows) as usize, self.buffered % self.rows);
        let (chunk, offset_bytes) = (self.chunks[nth].id, self.length_bytes() + row * UNIT_STRIDE);
        let unit = &mut self.bodies[nth][row as usize * UNIT_BYTES..];
        unit[..BLOCK_BYTES].copy_from_slice(data);
        let following = (self.rows - 1 - row).try_into().expect("an append has few units");
        self.client.cluster.stamp(chunk).write(unit, trailer, offset_bytes, following);
        self.buffered += 1;
        Address { chunk, offset_bytes }
    }

    async fn encode(&mut self) {
        let Some(group) = self.chunks[0].group else { return };
        let (data, parity) = self.bodies.split_at_mut(group.scheme.data());
        let coder = |id| Coder::new(self.client.cluster.fabric.cluster(), group, id);
        let mut coders: Vec<_> = group.shards().skip(data.len()).map(coder).collect();
        for row in 0..self.rows as usize {
            let units: Vec<_> = data.iter().map(|body| &body[row * UNIT_BYTES..]).collect();
            for (coder, body) in coders.iter_mut().zip(&mut *parity) {
                coder.derive(&units, &mut body[row * UNIT_BYTES..]);
            }
            if (row + 1).is_multiple_of(ROWS_PER_YIELD) {
                yield_now().await;
            }
        }
        metrics::ENCODED_BYTES.inc_by(u64::from(self.buffered * UNIT_STRIDE));
    }

    async fn append(&mut self) -> Result<(), BackgroundError> {
        while self.buffered < self.rows * self.width {
            self.place(&[0; BLOCK_BYTES], Trailer::padding());
        }
        self.encode().await;
        let (client, offset_bytes) = (self.client, self.length_bytes());
        let (epoch, priority) = (client.meta.epoch, wire::Class::Gc.into());
        let append = wire::Append { epoch, offset_bytes, priority, ..Default::default() };
        let (rows, bodies) = (self.rows, std::mem::take(&mut self.bodies));
        let send = async |(chunk, mut body): (&Rc<Chunk>, BufMut)| {
            body[rows as usize * UNIT_BYTES..].fill(0);
            let head = |disk| wire::Append { replica: chunk.replica_on(disk), ..append };
            let stored = client.call_replicas(chunk, head, body.freeze()).await?;
            stored.then_some(()).ok_or(BackgroundError::Failed)
        };
        try_join_all(self.chunks.iter().zip(bodies).map(send)).await?;
        let bytes = unit::append_bytes(rows, self.chunks[0].alignment_bytes);
        self.chunks.iter().for_each(|chunk| chunk.length_bytes.set(offset_bytes + bytes));
        metrics::APPENDED_BYTES.inc_by(u64::from(bytes * self.width));
        self.buffered = 0;
        Ok(())
    }

    /// Makes every unit durable.
    pub async fn flush(&mut self) -> Result<(), BackgroundError> {
        if self.buffered == 0 { Ok(()) } else { self.append().await }
    }

    /// Queues the seals of what has been flushed, which are committed together. Returns the first
    /// chunk, and the bytes of data.
    pub fn finish(mut self) -> (Rc<Chunk>, u64) {
        assert_eq!(self.buffered, 0);
        self.finished = true;
        self.chunks.iter().for_each(|chunk| self.client.meta.seal(chunk, &chunk.disks()));
        (self.chunks[0].clone(), u64::from(self.length_bytes()) * u64::from(self.width))
    }
}

impl Drop for ChunkWriter<'_> {
    fn drop(&mut self) {
        if !self.finished {
            self.client.meta.discard_soon(&self.chunks);
        }
    }
}
