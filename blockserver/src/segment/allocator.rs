//! Keeps chunks ready for the log, so that a write seldom waits for the masters.

use std::{rc::Rc, time::Duration};

use cairn_protocol::{
    pb::{self, ChunkPurpose, log_entry::Step, segment_updated::Shortage},
    unit::UNIT_BYTES,
    wire::{self, Code},
};
use cairn_reactor::{Buf, Instant, now, sleep};
use futures_util::future::try_join_all;

use super::{
    Closed, Segment,
    chunk_writer::ChunkSpec,
    log::{Entry, Log, NoSpaceAction, ReadyChunk},
    meta::Chunk,
};
use crate::{index::CHUNKS_MAX, policy};

/// The pause before a failed allocation is retried: while the log waits for it, and for a spare.
const URGENT_RETRY: Duration = Duration::from_millis(25);
const SPARE_RETRY: Duration = Duration::from_millis(250);
/// The masters learn of garbage from heartbeats, so their first "no space" may be out of date.
const REPORTING_DELAY: Duration = Duration::from_millis(750);
/// How long a trim waits for room in the reserve, which others mostly hold for moments only.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(30);
/// Slots of the index that only GC, checkpoints and trims may take.
const RESERVED_CHUNKS: usize = 1024;

/// How urgently the log needs another chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ChunkDemand {
    Nothing,
    /// Another spare would be good.
    Spare,
    /// The log cannot go on without a chunk.
    Urgent,
}

impl Segment {
    pub(super) fn expect_writes(&self) {
        self.log.borrow_mut().expects_writes = true;
        self.allocator.notify_one();
    }

    pub(super) async fn run_allocator(self: Rc<Self>) -> Result<(), Closed> {
        let (mut short_since, mut next_spare_at) = (None::<Instant>, now());
        let (mut reserve_short_since, mut was_exhausted) = (None::<Instant>, false);
        loop {
            let demand = self.chunk_demand(&self.log.borrow());
            if demand == ChunkDemand::Nothing
                || demand == ChunkDemand::Spare && now() < next_spare_at
            {
                reserve_short_since = None;
                self.commit_seals().await?;
                self.allocator.notified().await;
                continue;
            }
            let Err(shortage) = self.add_chunk(false).await? else {
                (short_since, reserve_short_since) = (None, None);
                continue;
            };
            next_spare_at = now() + SPARE_RETRY;
            if self.chunk_demand(&self.log.borrow()) != ChunkDemand::Urgent {
                continue;
            }
            if shortage == Shortage::Domains {
                sleep(SPARE_RETRY / 2).await;
                continue;
            }
            let is_exhausted =
                shortage == Shortage::Space && self.usage.borrow().reclaimable_bytes == 0;
            // A trim or a deletion on a full cluster restarts the writes' timeout.
            if std::mem::replace(&mut was_exhausted, is_exhausted) && !is_exhausted {
                short_since = None;
            }
            let waited = short_since.get_or_insert_with(now).elapsed();
            let timeout = if is_exhausted { REPORTING_DELAY } else { self.config().space_patience };
            let action = match reserve_short_since {
                Some(since) if since.elapsed() >= RESERVE_TIMEOUT => NoSpaceAction::FailChanges,
                _ if waited >= timeout => NoSpaceAction::FailData,
                _ => NoSpaceAction::Wait,
            };
            self.handle_no_space(action, &mut reserve_short_since).await?;
            sleep(URGENT_RETRY).await;
        }
    }

    fn chunk_demand(&self, log: &Log) -> ChunkDemand {
        let ready = || log.open.iter().chain(&log.spares).filter(|ready| ready.room_units() > 0);
        let usable = |for_data: bool| {
            ready().any(|ready| !(for_data && ready.from_reserve) && self.is_healthy(ready))
        };
        if log.unsent().next().is_some_and(|first| !usable(first.is_data())) {
            return ChunkDemand::Urgent;
        }
        let spares =
            log.spares.iter().filter(|spare| !spare.from_reserve && self.is_healthy(spare));
        let (count, bytes) = spares.fold((0, 0), |(count, bytes), spare| {
            (count + 1, bytes + u64::from(spare.chunk.capacity_bytes))
        });
        // Two to four seconds of writes outlast an election of the masters.
        let busy = log.recent_bytes() >= u64::from(self.config().chunk_min_bytes / 4);
        let too_few = busy && bytes < 2 * log.recent_bytes() || log.wants_spare && count == 0;
        let room = count < policy::spares_max(self.worker.free_permille.get());
        if too_few && room || log.expects_writes && !usable(true) {
            ChunkDemand::Spare
        } else {
            ChunkDemand::Nothing
        }
    }

    /// Lets trims and moves through on a full cluster, and fails the changes that `action` names.
    async fn handle_no_space(
        &self,
        action: NoSpaceAction,
        reserve_short_since: &mut Option<Instant>,
    ) -> Result<(), Closed> {
        // Until an abandoned chunk is sealed, segment recovery could still adopt what was sent to
        // it.
        if !self.meta.borrow().seals.is_empty() {
            return Ok(());
        }
        self.wake_background();
        let refused = self.log.borrow_mut().prioritize_gc(action);
        refused.into_iter().for_each(|entry| self.finish(entry, Err(Code::NoSpace)));
        self.progress.notify_all();
        self.writer.notify_one();
        let records_wait = |log: &Log| {
            !log.unsent().next().is_none_or(Entry::is_data)
                && self.chunk_demand(log) == ChunkDemand::Urgent
        };
        let needs_reserve = records_wait(&self.log.borrow());
        let is_short = needs_reserve && self.add_chunk(true).await?.is_err();
        *reserve_short_since = is_short.then(|| reserve_short_since.unwrap_or_else(now));
        Ok(())
    }

    async fn add_chunk(&self, from_reserve: bool) -> Result<Result<(), Shortage>, Closed> {
        let config = self.config();
        let wanted_bytes = {
            let log = self.log.borrow();
            let queued_bytes = (log.unsent().len() * UNIT_BYTES) as u64;
            let busy_bytes = log.recent_bytes().max(2 * queued_bytes.max(log.filled_bytes.into()));
            if from_reserve { 0 } else { busy_bytes }.max(config.chunk_min_bytes.into())
        };
        let spec =
            ChunkSpec { purpose: ChunkPurpose::Log, scheme: None, from_reserve, least_copies: 0 };
        let (chunk, created) = match self.create_chunks(spec, wanted_bytes).await? {
            Ok((mut chunks, created)) => (chunks.remove(0), created),
            Err(shortage) => return Ok(Err(shortage)),
        };
        // Only now that every replica exists does the chunk join the log. So a replica that a later
        // owner does not find was lost, and an owner that has been replaced never gets this far.
        let activate = pb::UpdateSegment { activate: vec![chunk.id.0], ..Default::default() };
        let position = self.update(activate).await?.positions[0];
        {
            let mut meta = self.meta.borrow_mut();
            meta.log.insert(position, Step::Chunk(chunk.id.0));
            meta.chunks.insert(chunk.id, chunk.clone());
        }
        let mut log = self.log.borrow_mut();
        self.release_spares(&mut log, |spare| !self.is_healthy(spare));
        log.spares.push_back(ReadyChunk {
            chunk,
            position,
            from_reserve,
            wanted_bytes,
            created,
            end_bytes: 0,
        });
        log.wants_spare = false;
        self.writer.notify_one();
        self.progress.notify_all();
        Ok(Ok(()))
    }

    /// Allocates a chunk or group at the masters and creates its replicas. Also returns the time at
    /// which all had answered.
    pub(super) async fn create_chunks(
        &self,
        ChunkSpec { purpose, scheme, from_reserve, least_copies }: ChunkSpec,
        wanted_bytes: u64,
    ) -> Result<Result<(Vec<Rc<Chunk>>, Instant), Shortage>, Closed> {
        let config = self.config();
        let chunks_max = CHUNKS_MAX - if from_reserve { 0 } else { RESERVED_CHUNKS };
        if self.meta.borrow().chunks.len() + 1 + scheme.map_or(1, |s| s.shards()) >= chunks_max {
            return self.commit_seals().await.map(|()| Err(Shortage::Space));
        }
        let wanted_bytes =
            u32::try_from(wanted_bytes).unwrap_or(u32::MAX).min(config.chunk_max_bytes);
        let mut pause = Duration::ZERO;
        loop {
            let avoid = self.worker.disks.borrow().avoided();
            let allocate = pb::Allocate {
                purpose: purpose.into(),
                wanted_bytes,
                minimum_bytes: wanted_bytes.min(config.chunk_min_bytes / 4),
                from_reserve,
                avoid: avoid.clone(),
                failing: self.worker.disks.borrow().failing(),
                code: scheme.map(Into::into),
            };
            let update = pb::UpdateSegment { allocate: Some(allocate), ..Default::default() };
            let reply = self.update(update).await?;
            let Some(info) = &reply.allocated else { return Ok(Err(reply.shortage())) };
            let chunks: Result<Vec<_>, _> =
                [info].into_iter().chain(&reply.other_shards).map(Chunk::new).collect();
            let chunks =
                chunks.map_err(|unsupported| self.close(&format!("it needs {unsupported}")))?;
            if scheme.is_none() && info.disks.len() < least_copies {
                self.meta.borrow_mut().discards.push(info.id);
                return self.commit_seals().await.map(|()| Err(Shortage::Domains));
            }
            chunks[0]
                .needs_slow_disk
                .set(scheme.is_none() && info.disks.iter().any(|disk| avoid.contains(disk)));
            let create = async |chunk: &Rc<Chunk>| {
                let create = |disk| wire::Create {
                    replica: chunk.replica_on(disk),
                    epoch: self.epoch,
                    capacity_bytes: chunk.capacity_bytes,
                    alignment_bytes: chunk.alignment_bytes,
                };
                self.call_replicas(chunk, create, &Buf::default()).await
            };
            if !try_join_all(chunks.iter().map(create)).await?.contains(&false) {
                return Ok(Ok((chunks, now())));
            }
            self.meta.borrow_mut().discards.extend(chunks.iter().map(|chunk| chunk.id.0));
            // A group may need every failure domain, and GC can do without one.
            if scheme.is_some() {
                return self.commit_seals().await.map(|()| Err(Shortage::Domains));
            }
            // Otherwise the next attempt may do without the disk that has failed.
            if chunks[0].needs_slow_disk.get() {
                self.fail_over_if_partitioned(&chunks[0]);
            }
            sleep(pause).await;
            pause = (pause * 2 + Duration::from_millis(5)).min(SPARE_RETRY);
        }
    }
}
