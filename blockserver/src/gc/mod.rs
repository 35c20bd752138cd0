//! GC: moves the live blocks of mostly dead chunks to cold chunks, apart from fresh writes, and
//! takes the checkpoints that free chunks. The same moves take data into and out of coded groups,
//! and put scattered ranges that are being read back in order.

mod conversion;
mod copies;
mod defragment;
mod evacuate;
mod mover;
mod planner;
mod scatter;
#[cfg(test)]
mod tests;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::Duration,
};

use cairn_protocol::ChunkId;
use cairn_reactor::{Instant, now, timeout};
use tracing::debug;

pub use self::scatter::ScatterScores;
use self::{
    copies::Copies,
    defragment::Defragmenter,
    evacuate::move_live_blocks,
    planner::{ConversionBackoff, GcRound, Planner},
};
use crate::{
    chunks::{BackgroundError, ChunkClient, ChunkSpec},
    disks::ReadFailure,
    log::SegmentLog,
    map::{count_live, take_checkpoint},
    meta::Closed,
    policy::{self, GcCandidate},
};

pub const TICK: Duration = Duration::from_millis(200);
const FAILURE_PAUSE: Duration = Duration::from_millis(500);
/// How long GC leaves alone a chunk that it could not read.
const UNREADABLE_PAUSE: Duration = Duration::from_secs(30);
/// How long a checkpoint waits for the log to get its next chunk.
const SPARE_WAIT_MAX: Duration = Duration::from_millis(100);

/// One segment's GC: what it has learned of the chunks, and when it may next run.
pub struct Gc<'a> {
    /// GC reaches the segment's map and chunks through its log.
    log: &'a SegmentLog,
    /// The last liveness scan may be out of date, for a reason other than appends to the log.
    scan_outdated: &'a Cell<bool>,
    /// The result of the last liveness scan, oldest chunk first. It outlives a dropped index.
    candidates: Vec<GcCandidate>,
    counted: Instant,
    unreadable: BTreeMap<ChunkId, ReadFailure>,
    /// The live units of each chunk whose lost blocks were still live at the last attempt. GC does
    /// not try the chunk again for them until that count changes.
    stuck: BTreeMap<ChunkId, u32>,
    unreadable_since: Instant,
    not_before: Instant,
    last_round: Option<Instant>,
    has_deferred_round: Cell<bool>,
    backoff: ConversionBackoff,
    defragmenter: Defragmenter<'a>,
    /// The garbage that defragmentation has made since the last liveness scan.
    rewritten_bytes: u64,
}

impl<'a> Gc<'a> {
    pub fn new(
        log: &'a SegmentLog,
        scan_outdated: &'a Cell<bool>,
        scatter: &'a RefCell<ScatterScores>,
    ) -> Self {
        Self {
            log,
            scan_outdated,
            candidates: Vec::new(),
            counted: now(),
            unreadable: BTreeMap::new(),
            stuck: BTreeMap::new(),
            unreadable_since: now(),
            not_before: now(),
            last_round: None,
            has_deferred_round: Cell::new(false),
            backoff: ConversionBackoff::none(),
            defragmenter: Defragmenter::new(log, scatter),
            rewritten_bytes: 0,
        }
    }

    fn planner(&self) -> Planner<'_> {
        let ChunkClient { cluster, meta } = &self.log.chunks;
        let (disks, free_permille) = (cluster.disks.borrow(), cluster.free_permille.get());
        let copies = Copies { meta: meta.borrow(), disks, free_permille };
        // Chunks that defragmentation is emptying are not worth moving as an idle segment's are.
        let idle_for =
            if self.defragmenter.is_under_way() { Duration::ZERO } else { self.log.idle_for() };
        Planner { copies, config: &cluster.config, backoff: &self.backoff, idle_for }
    }

    /// A liveness scan costs time in proportion to the index, so it waits for that much more
    /// change.
    pub fn scan_is_due(&mut self) -> bool {
        let log @ SegmentLog { chunks, map, .. } = self.log;
        if !self.unreadable.is_empty() && self.unreadable_since.elapsed() >= UNREADABLE_PAUSE {
            self.unreadable.clear();
            self.scan_outdated.set(true);
        }
        let churn_bytes = log.stream.state().churn_bytes + self.rewritten_bytes;
        let index_bytes = chunks.meta.borrow().checkpoint_bytes().max(map.memory_bytes() as u64);
        let worthwhile = churn_bytes >= 16 * index_bytes
            || log.is_idle() && !self.defragmenter.is_under_way()
            || chunks.cluster.free_permille.get() < policy::CRITICAL_SPACE_PERMILLE;
        self.scan_outdated.get() || churn_bytes > 0 && worthwhile && self.counted.elapsed() >= TICK
    }

    /// Counts each chunk's live units, and reports what GC could free. It needs the index.
    pub async fn scan(&mut self) {
        let log @ SegmentLog { chunks, map, .. } = self.log;
        log.stream.reset_churn();
        self.rewritten_bytes = 0;
        self.scan_outdated.set(false);
        // Only a chunk that is finished before the count begins is counted in full.
        let finished = chunks.meta.borrow().finished_chunks();
        let live = count_live(map).await;
        self.scan_outdated.update(|is_outdated| is_outdated || map.count_is_partial.get());
        let candidates = self.planner().candidates(&finished, &live);
        (self.candidates, self.counted) = (candidates, now());
        self.skip_unreadable();
        let bytes = self.planner().reclaimable_bytes(&self.candidates);
        map.report_contents();
        chunks.meta.report(|it| it.reclaimable_bytes = if it.has_gap { 0 } else { bytes });
    }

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

    /// The round to run now, if any. One without victims only takes a checkpoint.
    pub fn next_round(&self) -> Option<GcRound> {
        self.has_deferred_round.set(false);
        if now() < self.not_before || self.log.chunks.meta.usage().has_gap {
            return None;
        }
        let planner = self.planner();
        let round = planner.next_round(&self.candidates);
        let has_victims = !round.victims.is_empty();
        let is_due =
            has_victims && !planner.defers(&round, self.last_round) || planner.checkpoint_is_due();
        self.has_deferred_round.set(has_victims && !is_due);
        is_due.then_some(round)
    }

    /// Runs a round unless the log has a gap, and returns whether it did. It needs the index.
    pub async fn run(&mut self, mut round: GcRound) -> Result<bool, Closed> {
        let (log, meta) = (self.log, &self.log.chunks.meta);
        if log.map.has_gap() {
            return Ok(false);
        }
        // What is in the open chunk would otherwise need a round, and a group, of its own.
        if round.converts && log.is_idle() && log.stream.state().open.is_some() {
            log.stream.roll().await?;
            self.scan().await;
            round = self.planner().next_round(&self.candidates);
        }
        let victims = &round.victims;
        let known_unreadable = self.unreadable.len();
        let newest = meta.borrow().chunks.last_key_value().map(|(&id, _)| id);
        let gc_result = move_live_blocks(log, &round, &mut self.unreadable).await;
        if self.unreadable.len() > known_unreadable {
            self.unreadable_since = now();
        }
        let moved = meta.borrow().chunks.last_key_value().map(|(&id, _)| id) > newest;
        let all_unreadable =
            victims.iter().all(|victim| self.unreadable.contains_key(&victim.chunk))
                && victims.iter().any(|victim| victim.live_units > 0);
        let outcome = match gc_result {
            Err(BackgroundError::Closed) => gc_result,
            Err(BackgroundError::Failed) if round.converts && !moved => gc_result,
            // A checkpoint would free nothing.
            Ok(()) if !moved && all_unreadable && !self.planner().checkpoint_is_due() => gc_result,
            _ => self.checkpoint().await.and(gc_result),
        };
        // Readers can keep a victim, and trying again at once would only spin.
        let is_kept = |victim: &GcCandidate| meta.borrow().chunks.contains_key(&victim.chunk);
        let (kept, freed) = (victims.iter().any(is_kept), !victims.iter().all(is_kept));
        self.last_round = Some(now());
        self.backoff.note_round(&round, gc_result.is_err() && !(moved && freed));
        debug!(segment = %meta.id, victims = victims.len(), ?outcome, "a GC round ended");
        match outcome {
            Err(BackgroundError::Closed) => return Err(Closed),
            // A round that ran out of space midway has made room for the next.
            Err(BackgroundError::Failed) if freed => {}
            Err(BackgroundError::Failed) => self.not_before = now() + FAILURE_PAUSE,
            Ok(()) if kept => self.not_before = now() + TICK,
            Ok(()) => {}
        }
        self.scan().await;
        Ok(true)
    }

    /// What the next round of defragmentation writes, if one is due now.
    pub fn next_defragmentation(&mut self) -> Option<ChunkSpec> {
        if !self.defragmenter.has_work() {
            return None;
        }
        let spec = self.planner().defragmentation_spec();
        self.defragmenter.schedule(spec.filter(|_| !self.log.chunks.meta.usage().has_gap))
    }

    /// Runs that round. It needs the index, and leaves the old places to later rounds of GC.
    pub async fn defragment(&mut self, spec: ChunkSpec) -> Result<(), Closed> {
        self.rewritten_bytes += self.defragmenter.run(spec).await?;
        Ok(())
    }

    /// A checkpoint ends the open chunk, so writes would wait for the masters if there were no
    /// spare. A cluster that is nearly full may have none to give.
    async fn await_spare(&self) -> Result<(), Closed> {
        let SegmentLog { stream, chunks, .. } = self.log;
        let is_written = !self.log.is_idle() && stream.state().queue.expects_writes;
        if !is_written
            || stream.state().open.is_none()
            || !stream.state().spares.is_empty()
            || chunks.cluster.free_permille.get() == 0
        {
            return Ok(());
        }
        stream.expect_writes(Some(true));
        let has_spare = stream.wait_until(|state| !state.spares.is_empty());
        timeout(SPARE_WAIT_MAX, has_spare).await.unwrap_or(Ok(()))
    }

    async fn checkpoint(&self) -> Result<(), BackgroundError> {
        self.await_spare().await?;
        let position = self.log.stream.roll().await?;
        let least_copies = |frees_chunks| self.planner().copies.to_checkpoint(frees_chunks);
        take_checkpoint(&self.log.map, position, least_copies).await
    }

    /// How long until a scan or a round may become due by time alone.
    pub fn next_wakeup(&self) -> Option<Duration> {
        let (log, planner) = (self.log, self.planner());
        let is_busy = log.stream.state().churn_bytes > 0 || !log.is_idle();
        if is_busy
            || self.has_deferred_round.get()
            || now() < self.not_before
            || self.defragmenter.has_work()
        {
            return Some(TICK);
        }
        let is_expected = !self.unreadable.is_empty()
            || self.scan_outdated.get()
            || planner.expects_round(&self.candidates);
        is_expected.then(|| planner.config.idle_after / 2)
    }
}
