//! The chunk client: creates, writes and reads chunks, whether they are replicated or coded.
//!
//! It chooses replicas, hedges, verifies, rebuilds shards and retries. It must not know what the
//! units mean, or whether a log, a checkpoint or GC wants them.

mod fan_out;
mod fetch;
mod in_flight_reads;
mod read_plan;
pub mod scan;
pub mod spans;
#[cfg(test)]
mod tests;
mod writer;

use std::{future::poll_fn, rc::Rc, time::Duration};

use cairn_fabric::Units;
use cairn_protocol::{
    ChunkId, DiskId, Level,
    code::Scheme,
    pb::{self, ChunkPurpose, segment_updated::Shortage},
    unit::ALIGNMENT_MIN_BYTES,
    wire::{self, Priority, Request},
};
use cairn_reactor::{Buf, sleep};
use futures_util::future::try_join_all;

use self::fetch::FIRST_TIMEOUT;
pub use self::{
    fan_out::{FanOut, ReplicaFailure},
    fetch::{UnitRange, fetch},
    writer::{APPEND_UNITS, BackgroundError, ChunkWriter},
};
use crate::{
    cluster::Cluster,
    disks::ReadFailure,
    index::CHUNKS_MAX,
    meta::{Chunk, Closed, MetaClient},
};

const TIMEOUT_MAX: Duration = Duration::from_secs(10);
/// A read times out after this many times the timeout of its round.
const LIMIT_FACTOR: u32 = 16;
const LIMIT_MAX: Duration = Duration::from_secs(20);
const RETRY_PAUSE_MAX: Duration = Duration::from_millis(250);
/// Slots of the index that only GC, checkpoints and trims may take.
const RESERVED_CHUNKS: usize = 1024;

/// The kind of chunk to allocate.
#[derive(Clone, Copy)]
pub struct ChunkSpec {
    pub purpose: ChunkPurpose,
    pub scheme: Option<Scheme>,
    pub from_reserve: bool,
    /// A replicated chunk with fewer copies is refused, since the data that it replaces has this
    /// many.
    pub least_copies: usize,
    /// Asks for a packed chunk, whose small appends share device writes with other chunks'.
    pub packed: bool,
}

/// Does I/O on the chunks that a [`MetaClient`] lists, under its epoch. Clones are cheap.
#[derive(Clone)]
pub struct ChunkClient {
    pub cluster: Rc<Cluster>,
    pub meta: Rc<MetaClient>,
}

impl ChunkClient {
    /// Sends a request to every replica, and returns whether all of them carried it out.
    async fn call_replicas<R: Request>(
        &self,
        chunk: &Chunk,
        request: impl Fn(DiskId) -> R,
        body: Buf,
    ) -> Result<bool, Closed> {
        let mut fan_out = FanOut::start(&self.cluster, chunk, request, &body.into());
        match poll_fn(|cx| fan_out.poll(cx)).await {
            Ok(()) => Ok(true),
            Err(failure) => failure.handle(&self.meta, chunk).map(|()| false),
        }
    }

    /// Allocates a chunk or group at the masters, and creates its replicas.
    pub async fn create(
        &self,
        ChunkSpec { purpose, scheme, from_reserve, least_copies, packed }: ChunkSpec,
        wanted_bytes: u64,
    ) -> Result<Result<Vec<Rc<Chunk>>, Shortage>, Closed> {
        let (config, meta) = (&self.cluster.config, &self.meta);
        let chunks_max = CHUNKS_MAX - if from_reserve { 0 } else { RESERVED_CHUNKS };
        if meta.borrow().chunks.len() + 1 + scheme.map_or(1, |s| s.shards()) >= chunks_max {
            return meta.commit_seals().await.map(|()| Err(Shortage::Space));
        }
        let wanted_bytes =
            u32::try_from(wanted_bytes).unwrap_or(u32::MAX).min(config.chunk_max_bytes);
        let mut pause = Duration::ZERO;
        loop {
            let avoid = self.cluster.disks.borrow().avoided();
            let allocate = pb::Allocate {
                purpose: purpose.into(),
                wanted_bytes,
                minimum_bytes: wanted_bytes.min(config.chunk_min_bytes / 4),
                from_reserve,
                avoid: avoid.clone(),
                failing: self.cluster.disks.borrow().failing(),
                code: scheme.map(Into::into),
                packed,
            };
            let update = pb::UpdateSegment { allocate: Some(allocate), ..Default::default() };
            let reply = meta.update(update).await?;
            let Some(info) = &reply.allocated else { return Ok(Err(reply.shortage())) };
            let chunks: Result<Vec<_>, _> =
                [info].into_iter().chain(&reply.other_shards).map(Chunk::new).collect();
            let chunks = chunks.map_err(|it| meta.close(&format!("it needs {it}")))?;
            if scheme.is_none() && info.disks.len() < least_copies {
                meta.discard(&chunks);
                return meta.commit_seals().await.map(|()| Err(Shortage::Domains));
            }
            let has_avoided_disk = info.disks.iter().any(|disk| avoid.contains(disk));
            chunks[0].needs_slow_disk.set(scheme.is_none() && has_avoided_disk);
            let level = self.cluster.masters.level().get();
            let create = async |chunk: &Rc<Chunk>| {
                let create = |disk| wire::Create {
                    replica: chunk.replica_on(disk),
                    epoch: meta.epoch,
                    capacity_bytes: chunk.capacity_bytes,
                    alignment_bytes: chunk.alignment_bytes,
                    level: if level > Level::FIRST { level.into() } else { 0 },
                    packed: (packed && chunk.alignment_bytes == ALIGNMENT_MIN_BYTES).into(),
                };
                self.call_replicas(chunk, create, Buf::default()).await
            };
            if !try_join_all(chunks.iter().map(create)).await?.contains(&false) {
                return Ok(Ok(chunks));
            }
            meta.discard(&chunks);
            // A group may need every failure domain, and GC can do without one.
            if scheme.is_some() {
                return meta.commit_seals().await.map(|()| Err(Shortage::Domains));
            }
            // Otherwise the next attempt may do without the disk that has failed.
            if chunks[0].needs_slow_disk.get() {
                meta.fail_over_if_partitioned(&chunks[0]);
            }
            sleep(pause).await;
            pause = (pause * 2 + Duration::from_millis(5)).min(RETRY_PAUSE_MAX);
        }
    }

    /// Reads and verifies units as [`fetch()`] does, waiting for as long as a replica may come
    /// back. `None` if they are lost. From this call on, the chunk cannot be released.
    pub fn read_span(
        &self,
        chunk: ChunkId,
        span: impl AsRef<[UnitRange]>,
        priority: Priority,
        gather: bool,
    ) -> impl Future<Output = Result<Option<Units>, Closed>> {
        let chunk = self.meta.borrow().chunks.get(&chunk).map(|c| (c.clone(), c.readers.clone()));
        async move {
            let Some((chunk, _reading)) = chunk else { return Ok(None) };
            let attempt = async |timeout: Duration| {
                let limit = (timeout * LIMIT_FACTOR).min(LIMIT_MAX);
                fetch(&self.meta, &chunk, span.as_ref(), priority, gather, limit).await
            };
            self.retry_on_replicas(&chunk, attempt).await
        }
    }

    /// As [`Self::read_span`], for neighbouring units in their stored layout.
    pub async fn read(&self, chunk: ChunkId, wanted: UnitRange) -> Result<Option<Buf>, Closed> {
        let units = self.read_span(chunk, [wanted], Priority::default(), false).await?;
        Ok(units.map(Units::into_stored))
    }

    /// Repeats an attempt on a chunk's replicas until it works or the loss is certain.
    async fn retry_on_replicas<T>(
        &self,
        chunk: &Chunk,
        mut attempt: impl AsyncFnMut(Duration) -> Result<T, ReadFailure>,
    ) -> Result<Option<T>, Closed> {
        let (mut timeout, mut absences) = (FIRST_TIMEOUT, 0);
        loop {
            match attempt(timeout).await {
                Ok(value) => return Ok(Some(value)),
                Err(ReadFailure::Unanswered) => {
                    self.meta.fail_over_if_partitioned(chunk);
                    sleep((timeout / 8).min(RETRY_PAUSE_MAX)).await;
                    self.meta.check_open()?;
                    timeout = (timeout * 2).min(TIMEOUT_MAX);
                }
                // Repair may have moved the replicas, or a newer owner may have released the chunk.
                Err(ReadFailure::Absent) => {
                    let replicas = || self.meta.borrow().group_replicas(chunk);
                    let asked = replicas();
                    Box::pin(self.meta.refresh()).await?;
                    absences = if asked == replicas() { absences + 1 } else { 0 };
                    if absences == 2 {
                        return Ok(None);
                    }
                }
            }
        }
    }
}
