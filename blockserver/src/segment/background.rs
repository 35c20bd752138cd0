//! A segment's background task: recovery, loading the index, GC, checkpoints and releasing spare
//! chunks. An idle segment with nothing to do has no timer running.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use cairn_protocol::{BLOCK_BYTES, ChunkId};
use cairn_reactor::{Instant, now, timeout};
use tracing::{debug, error};

use super::{
    Closed, Segment, checkpoint::count_live, chunk_writer::BackgroundError, fetch::ReadFailure,
    gc_rounds::ConversionBackoff, log::Log, replay::LoadError,
};
use crate::{
    metrics,
    policy::{self, GcCandidate},
};

const TICK: Duration = Duration::from_millis(200);
const FAILURE_PAUSE: Duration = Duration::from_millis(500);
/// How long GC leaves alone a chunk that it could not read.
const UNREADABLE_PAUSE: Duration = Duration::from_secs(30);
/// A segment releases its large chunks after this many times `idle_after` without a need for them.
const SHRINK_FACTOR: u32 = 5;
/// Large chunks are needed while their capacity is at most this many times the recent writes.
const READY_FACTOR_MAX: u64 = 64;

/// What the background task remembers between its steps.
struct BackgroundState {
    /// The result of the last liveness scan, oldest chunk first. It outlives a dropped index.
    candidates: Vec<GcCandidate>,
    counted: Instant,
    unreadable: BTreeMap<ChunkId, ReadFailure>,
    /// The live units of each chunk whose lost blocks were still live at the last attempt. GC does
    /// not try the chunk again for them until that count changes.
    stuck: BTreeMap<ChunkId, u32>,
    unreadable_since: Instant,
    not_before: Instant,
    /// When the log last had a use for all the chunks that it keeps ready.
    last_busy: Instant,
    backoff: ConversionBackoff,
}

impl BackgroundState {
    /// Removes from a fresh liveness scan the chunks that another round would fail to read again.
    fn skip_unreadable(&mut self) {
        let before = std::mem::take(&mut self.stuck);
        self.candidates.retain_mut(|candidate| {
            let (id, live_units) = (candidate.chunk, candidate.live_units);
            let failure = self.unreadable.get(&id).filter(|_| live_units > 0);
            let known = before.get(&id).copied();
            // The count of a chunk that is being skipped stays as it was after the attempt.
            let stuck = match failure {
                Some(ReadFailure::Absent) => known.or(Some(live_units)),
                _ => known.filter(|&units| units == live_units),
            };
            self.stuck.extend(stuck.map(|units| (id, units)));
            candidate.has_lost_blocks &= stuck.is_none();
            failure.is_none()
        });
    }
}

impl Segment {
    pub(super) async fn run_background(self: Rc<Self>) -> Result<(), Closed> {
        let began = now();
        self.recover().await?;
        self.load().await?;
        metrics::RECOVERY_SECONDS.observe(began.elapsed().as_secs_f64());
        debug!(segment = %self.id, epoch = %self.epoch, took = ?began.elapsed(), "serving");

        let mut background = BackgroundState {
            candidates: Vec::new(),
            counted: began,
            unreadable: BTreeMap::new(),
            stuck: BTreeMap::new(),
            unreadable_since: began,
            not_before: began,
            last_busy: began,
            backoff: ConversionBackoff::none(),
        };
        loop {
            let index_use = self.index_users.clone();
            let worked = self.background_step(&mut background).await?;
            drop(index_use);
            self.worker.trim_index_cache();
            if worked {
                continue;
            }
            match self.next_wakeup(&background) {
                Some(pause) => drop(timeout(pause, self.background.notified()).await),
                None => self.background.notified().await,
            }
        }
    }

    /// Loads the index unless it is in memory, and serves the requests that waited for it.
    async fn load(self: &Rc<Self>) -> Result<(), Closed> {
        if self.index.borrow().is_some() {
            return Ok(());
        }
        let replay = async {
            // A replay that waits for a disk must release its permit for other segments.
            let mut permit = Some(self.worker.replays.acquire(1).await);
            let mut replay = std::pin::pin!(self.replay());
            loop {
                match timeout(Duration::from_secs(3), replay.as_mut()).await {
                    Ok(result) => return result,
                    Err(_) => drop(permit.take()),
                }
                self.report(|usage| {
                    usage.waiting_for = "replicas of its log to be read".to_owned()
                });
            }
        };
        let index = match replay.await {
            Ok(index) => index,
            Err(LoadError::Closed) => return Err(Closed),
            Err(error) => {
                error!(segment = %self.id, %error, "the segment cannot be served");
                self.report(|usage| usage.waiting_for = format!("an operator, since {error}"));
                return std::future::pending().await;
            }
        };
        self.account_index(index.memory_bytes());
        self.index.replace(Some(index));
        metrics::INDEX_LOADS.inc();
        self.report_contents();
        self.parked.take().into_requests().for_each(|request| self.serve(request));
        Ok(())
    }

    fn report_contents(&self) {
        self.report(|usage| {
            usage.waiting_for.clear();
            usage.has_gap = self.has_gap();
            usage.mapped_bytes =
                u64::from(self.index().head().map.mapped_blocks()) * BLOCK_BYTES as u64;
        });
    }

    /// Does the most urgent piece of work, and returns whether there may be another.
    async fn background_step(
        self: &Rc<Self>,
        background: &mut BackgroundState,
    ) -> Result<bool, Closed> {
        if !self.parked.borrow().is_empty() {
            self.load().await?;
        }
        if !background.unreadable.is_empty()
            && background.unreadable_since.elapsed() >= UNREADABLE_PAUSE
        {
            background.unreadable.clear();
            self.meta.borrow_mut().liveness_outdated = true;
        }
        if self.liveness_scan_is_due(background) {
            self.load().await?;
            self.scan_liveness(background).await;
        }
        if self.should_shrink(&self.log.borrow(), background) {
            self.shrink_ready_chunks(background).await?;
            return Ok(true);
        }
        if now() < background.not_before || self.usage.borrow().has_gap {
            return Ok(false);
        }
        let mut round = self.next_round(&background.candidates, &background.backoff);
        if round.victims.is_empty() && !self.checkpoint_is_due() {
            return Ok(false);
        }
        self.load().await?;
        if self.has_gap() {
            return Ok(false);
        }
        // What is in the open chunk would otherwise need a round, and a group, of its own.
        if round.converts && self.is_idle() && self.log.borrow().open.is_some() {
            self.roll().await?;
            self.scan_liveness(background).await;
            round = self.next_round(&background.candidates, &background.backoff);
        }
        let victims = &round.victims;
        let known_unreadable = background.unreadable.len();
        let newest = self.meta.borrow().chunks.last_key_value().map(|(&id, _)| id);
        let gc_result = self.run_gc(&round, &mut background.unreadable).await;
        if background.unreadable.len() > known_unreadable {
            background.unreadable_since = now();
        }
        let moved = self.meta.borrow().chunks.last_key_value().map(|(&id, _)| id) > newest;
        let all_unreadable =
            victims.iter().all(|victim| background.unreadable.contains_key(&victim.chunk))
                && victims.iter().any(|victim| victim.live_units > 0);
        let outcome = match gc_result {
            Err(BackgroundError::Closed) => gc_result,
            Err(BackgroundError::Failed) if round.converts && !moved => gc_result,
            // A checkpoint would free nothing.
            Ok(()) if !moved && all_unreadable && !self.checkpoint_is_due() => gc_result,
            _ => self.checkpoint().await.and(gc_result),
        };
        // Readers can keep a victim, and trying again at once would only spin.
        let is_kept = |victim: &GcCandidate| self.meta.borrow().chunks.contains_key(&victim.chunk);
        let (kept, freed) = (victims.iter().any(is_kept), !victims.iter().all(is_kept));
        background.backoff.note_kind(&round);
        if victims.iter().any(|victim| victim.live_units > 0) {
            background.backoff.note_result(&round, gc_result.is_err() && !(moved && freed));
        }
        debug!(segment = %self.id, victims = victims.len(), ?outcome, "a GC round ended");
        match outcome {
            Err(BackgroundError::Closed) => return Err(Closed),
            // A round that ran out of space midway has made room for the next.
            Err(BackgroundError::Failed) if freed => {}
            Err(BackgroundError::Failed) => background.not_before = now() + FAILURE_PAUSE,
            Ok(()) if kept => background.not_before = now() + TICK,
            Ok(()) => {}
        }
        self.scan_liveness(background).await;
        Ok(true)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.log.borrow().last_change.elapsed() >= self.config().idle_after
    }

    /// A liveness scan costs time in proportion to the index, so it waits for that much more
    /// change.
    fn liveness_scan_is_due(&self, background: &BackgroundState) -> bool {
        let churn_bytes = self.log.borrow().churn_bytes;
        let worthwhile = churn_bytes >= 16 * self.index_bytes.get() as u64
            || self.is_idle()
            || self.worker.free_permille.get() < policy::LOW_SPACE_PERMILLE;
        self.meta.borrow().liveness_outdated
            || churn_bytes > 0 && worthwhile && background.counted.elapsed() >= TICK
    }

    async fn scan_liveness(&self, background: &mut BackgroundState) {
        self.log.borrow_mut().churn_bytes = 0;
        self.meta.borrow_mut().liveness_outdated = false;
        // Only a chunk that is finished before the count begins is counted in full.
        let finished: Vec<_> = {
            let meta = self.meta.borrow();
            let chunks = meta.chunks.values().filter(|chunk| chunk.is_finished());
            chunks.filter(|chunk| !meta.checkpoint.contains(&chunk.id)).cloned().collect()
        };
        let live = count_live(|| self.index()).await;
        background.candidates = self.candidates(&finished, &live);
        background.skip_unreadable();
        background.counted = now();
        self.account_index(self.index().memory_bytes());
        let reclaimable_bytes = self.reclaimable_bytes(&background.candidates, &background.backoff);
        self.report_contents();
        self.report(|usage| {
            usage.reclaimable_bytes = if usage.has_gap { 0 } else { reclaimable_bytes }
        });
    }

    /// Whether more than one small chunk is set aside for the log.
    fn has_large_chunks(&self, log: &Log) -> bool {
        log.ready_bytes() > u64::from(self.config().chunk_min_bytes) * 3 / 2
    }

    fn should_shrink(&self, log: &Log, background: &mut BackgroundState) -> bool {
        if !self.has_large_chunks(log) || log.recent_bytes() * READY_FACTOR_MAX >= log.ready_bytes()
        {
            background.last_busy = now();
        }
        let short = self.worker.free_permille.get() < policy::LOW_SPACE_PERMILLE;
        // When space is short, release chunks before another segment has to refuse writes.
        let idle_after = self.config().idle_after;
        let after = if short { idle_after / 8 } else { idle_after * SHRINK_FACTOR };
        let unneeded_for = log.last_append.min(background.last_busy).elapsed();
        log.is_empty() && unneeded_for >= after && self.has_large_chunks(log)
    }

    /// Trades the log's large chunks for one small one, which also lets GC reclaim their garbage.
    async fn shrink_ready_chunks(
        self: &Rc<Self>,
        background: &mut BackgroundState,
    ) -> Result<(), Closed> {
        // While the masters are away, these chunks are all that the log has.
        self.reach_masters().await?;
        let log = &mut *self.log.borrow_mut();
        if self.should_shrink(log, background) {
            log.reset_write_rate();
            self.release_spares(log, |_| true);
            self.end_open_chunk(log);
        }
        Ok(())
    }

    /// Waits for the masters to answer, while still loading the index for any request.
    async fn reach_masters(self: &Rc<Self>) -> Result<(), Closed> {
        let segment = self.clone();
        let mut answered = cairn_reactor::spawn(async move { segment.refresh().await });
        loop {
            match timeout(TICK, &mut answered).await {
                Ok(result) => return result,
                Err(_) if self.parked.borrow().is_empty() => {}
                Err(_) => self.load().await?,
            }
        }
    }

    /// How long until some work may become due by time alone.
    fn next_wakeup(&self, background: &BackgroundState) -> Option<Duration> {
        let log = self.log.borrow();
        let droppable = self.index.borrow().is_some() && self.worker.index_cache_is_over();
        if log.churn_bytes > 0 || now() < background.not_before || !self.is_idle() {
            Some(TICK)
        } else if self.has_large_chunks(&log)
            || droppable
            || !background.unreadable.is_empty()
            || self.expects_round(&background.candidates, &background.backoff)
        {
            Some(self.config().idle_after / 2)
        } else {
            None
        }
    }
}
