//! The calls of segments' owners: allocating chunks, listing them, sealing them, and checkpoints.

use std::{cell::Cell, time::Duration};

use anyhow::Result;
use cairn_protocol::{
    CHUNK_MAX_BYTES, Geometry,
    control::{Code, MasterError, Masters},
    pb,
};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use tokio::time::{Instant, sleep};

use super::group::{RETRY_INTERVAL, call_with_retry};
use super::sim_nodes::{OpenedSegment, SimNodes};

/// How many segments are filled at once, and how many keep committing until a Raft snapshot.
const FILL_CONCURRENCY: usize = 256;
const CHURN_CONCURRENCY: u32 = 32;
const SEGMENTS_PER_VOLUME: u32 = 32;
const CHECKPOINT_AFTER_CHUNKS: u64 = 64;

/// `None` if the segment has moved to another owner, as it may at any time.
fn unless_moved<T>(result: Result<T, MasterError>) -> Result<Option<T>, MasterError> {
    match result {
        Err(error) if error.code() == Some(Code::Stale) => Ok(None),
        result => result.map(Some),
    }
}

fn full_chunk_request() -> pb::Allocate {
    pb::Allocate { wanted_bytes: CHUNK_MAX_BYTES, minimum_bytes: CHUNK_MAX_BYTES, ..<_>::default() }
}

/// Makes the calls that segments' owners would make.
pub struct Load<'a> {
    pub sim: &'a SimNodes,
    pub admin: &'a Masters,
    /// With a node's credential.
    pub owners: Masters,
}

impl Load<'_> {
    async fn create(&self, name: String) -> Result<u64> {
        let size_bytes = u64::from(SEGMENTS_PER_VOLUME) * Geometry::DEFAULT_SEGMENT_BYTES;
        let call =
            pb::CreateVolume { name, size_bytes, token: fastrand::u64(1..), ..<_>::default() };
        Ok(call_with_retry(self.admin, call).await?.id)
    }

    /// Opens a segment in the name of whichever node it is assigned to.
    async fn open(&self, key: pb::SegmentKey) -> Result<pb::SegmentInfo> {
        let segment = Some(key);
        loop {
            let locate = pb::Locate { segment, activate: true, ..<_>::default() };
            let pb::SegmentRoute { node, thread, .. } =
                call_with_retry(&self.owners, locate).await?;
            let opened =
                call_with_retry(&self.owners, pb::OpenSegment { segment, node, thread }).await;
            if let Some(info) = unless_moved(opened)? {
                return Ok(info);
            }
        }
    }

    /// One call lists and seals a chunk and allocates the next.
    async fn fill_segment(&self, key: pb::SegmentKey, count: u64) -> Result<()> {
        'opening: loop {
            let pb::SegmentInfo { segment, epoch, revision, chunks, .. } = self.open(key).await?;
            chunks.iter().for_each(|chunk| self.sim.store(chunk));
            let (mut done, mut position) = (chunks.len() as u64, 0);
            let mut written: Option<pb::ChunkInfo> = None;
            for serial in 1.. {
                if done == count {
                    break;
                }
                let mut update = pb::UpdateSegment { segment, epoch, serial, ..<_>::default() };
                if let Some(pb::ChunkInfo { id, disks, .. }) = &written {
                    let (length_bytes, complete_on) = (CHUNK_MAX_BYTES, disks.clone());
                    update.activate = vec![*id];
                    update.seal = vec![pb::Seal { chunk: *id, length_bytes, complete_on }];
                    done += 1;
                }
                update.allocate = (done < count).then(full_chunk_request);
                update.checkpoint = (done.is_multiple_of(CHECKPOINT_AFTER_CHUNKS) && position != 0)
                    .then(|| pb::CommitCheckpoint { covers_position: position, ..<_>::default() });
                let Some(reply) = unless_moved(call_with_retry(&self.owners, update).await)? else {
                    continue 'opening;
                };
                written.inspect(|chunk| self.sim.store(chunk));
                position = reply.positions.first().copied().unwrap_or(position);
                written = reply.allocated;
                if written.is_none() && done < count {
                    sleep(RETRY_INTERVAL).await;
                }
            }
            self.sim.segments.borrow_mut().insert(key.into(), OpenedSegment { epoch, revision });
            return Ok(());
        }
    }

    /// Creates volumes with `chunks` full chunks in all. Their segments are full too, unless that
    /// would leave too few segments to fill concurrently.
    pub async fn fill(&self, chunks: u64) -> Result<()> {
        let full = Geometry::DEFAULT_SEGMENT_BYTES / u64::from(CHUNK_MAX_BYTES);
        let each = (chunks / FILL_CONCURRENCY as u64).clamp(16, full);
        let (mut segments, mut volume) = (Vec::new(), 0);
        for nth in 0..chunks.div_ceil(each) {
            let index = u32::try_from(nth)? % SEGMENTS_PER_VOLUME;
            if index == 0 {
                volume = self.create(format!("volume-{nth}")).await?;
            }
            segments.push((pb::SegmentKey { volume, index }, each.min(chunks - nth * each)));
        }
        let fills = stream::iter(segments).map(|(key, count)| self.fill_segment(key, count));
        fills.buffer_unordered(FILL_CONCURRENCY).try_collect().await
    }

    /// Allocates and discards chunks while `keep_going`, and returns the longest commit time.
    pub async fn churn(&self, keep_going: &Cell<bool>) -> Result<Duration> {
        let name = "churn".to_owned();
        let volume = self.create(name.clone()).await?;
        let churn = async |index| {
            let mut longest = Duration::ZERO;
            while keep_going.get() {
                let pb::SegmentInfo { segment, epoch, .. } =
                    self.open(pb::SegmentKey { volume, index }).await?;
                let allocate = Some(full_chunk_request());
                let mut update = pb::UpdateSegment { segment, epoch, allocate, ..<_>::default() };
                loop {
                    update.serial += 1;
                    let began = Instant::now();
                    let reply = unless_moved(call_with_retry(&self.owners, update.clone()).await)?;
                    longest = longest.max(began.elapsed());
                    let Some(reply) = reply.filter(|_| keep_going.get()) else { break };
                    update.discard = reply.allocated.iter().map(|chunk| chunk.id).collect();
                }
            }
            anyhow::Ok(longest)
        };
        let longest = try_join_all((0..CHURN_CONCURRENCY).map(&churn)).await?;
        call_with_retry(self.admin, pb::DeleteVolume { name, token: fastrand::u64(1..) }).await?;
        Ok(longest.into_iter().max().unwrap_or_default())
    }
}
