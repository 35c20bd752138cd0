//! Each volume's I/O counts and latencies, and the slow BlockServers to report to the masters.

use std::{
    collections::BTreeMap,
    mem::replace,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use cairn_protocol::{
    Endpoint, VolumeId, pb,
    stats::{Meter, Operation, Stage, Timing},
    wire::Op,
};
use cairn_reactor::{Instant, now};
use parking_lot::Mutex;

use crate::{metrics::count_slow, route::Route};

/// The threshold for a slow I/O, until the masters give one.
const SLOW_AFTER: Duration = Duration::from_millis(500);
const LOG_INTERVAL: Duration = Duration::from_secs(1);

/// The stats that a client's threads record for its next heartbeat.
#[derive(Default)]
pub(crate) struct IoStats {
    slow_after_us: AtomicU64,
    state: Mutex<State>,
}

/// What one queue counts. Only that queue's thread writes to it.
#[derive(Default)]
pub(crate) struct QueueMeter {
    volume: VolumeId,
    /// The name that the volume was opened by, for the log.
    name: String,
    latencies: Meter,
    /// These two are by [`Operation`]. They only grow, so that their one writer needs no atomic
    /// read-modify-write.
    operations: [AtomicU64; Operation::ALL.len()],
    bytes: [AtomicU64; Operation::ALL.len()],
}

impl QueueMeter {
    /// Counts a request that has succeeded.
    #[inline]
    pub fn count(&self, operation: Operation, length_bytes: u64) {
        let add =
            |total: &AtomicU64, more| total.store(total.load(Relaxed).wrapping_add(more), Relaxed);
        add(&self.operations[operation as usize], 1);
        add(&self.bytes[operation as usize], length_bytes);
    }
}

/// A queue's meter, with its totals when it was last read.
struct MeterReader {
    meter: Arc<QueueMeter>,
    operations: [u64; Operation::ALL.len()],
    bytes: [u64; Operation::ALL.len()],
}

impl MeterReader {
    /// What has been counted since the last call, if anything.
    fn take(&mut self) -> Option<pb::RequestStats> {
        let growth = |totals: &[AtomicU64], last: &mut [u64]| -> Vec<u64> {
            let totals = totals.iter().map(|total| total.load(Relaxed));
            totals.zip(last).map(|(now, last)| now.wrapping_sub(replace(last, now))).collect()
        };
        let operations = growth(&self.meter.operations, &mut self.operations);
        let bytes = growth(&self.meter.bytes, &mut self.bytes);
        let has_grown = operations.iter().chain(&bytes).any(|&count| count > 0);
        let latencies = self.meter.latencies.take().or(has_grown.then(pb::RequestStats::default))?;
        Some(pb::RequestStats { operations, bytes, ..latencies })
    }
}

#[derive(Default)]
struct State {
    /// One for each queue.
    meters: Vec<MeterReader>,
    /// What the meters held when they were last read, by volume.
    stats: BTreeMap<u64, pb::RequestStats>,
    slow_or_failed: BTreeMap<String, u64>,
    logged: Option<Instant>,
}

impl State {
    fn read_meters(&mut self) {
        self.meters.retain_mut(|reader| {
            let (in_use, volume) = (Arc::strong_count(&reader.meter) > 1, reader.meter.volume);
            reader.take().inspect(|more| self.stats.entry(volume.0).or_default().add(more));
            in_use
        });
    }
}

impl IoStats {
    pub fn meter(&self, volume: VolumeId, name: &str) -> Arc<QueueMeter> {
        let meter = Arc::new(QueueMeter { volume, name: name.to_owned(), ..Default::default() });
        let mut state = self.state.lock();
        // A client without a heartbeat must forget its old queues too.
        if state.meters.len() == state.meters.capacity() {
            state.read_meters();
        }
        let (operations, bytes) = Default::default();
        state.meters.push(MeterReader { meter: meter.clone(), operations, bytes });
        meter
    }

    pub fn set_slow_after(&self, us: u64) {
        self.slow_after_us.store(us, Relaxed);
    }

    fn slow_after(&self) -> Duration {
        match self.slow_after_us.load(Relaxed) {
            0 => SLOW_AFTER,
            us => Duration::from_micros(us),
        }
    }

    /// What has happened since the last call, if anything.
    pub fn take(&self) -> Option<pb::IoStats> {
        let mut state = self.state.lock();
        state.read_meters();
        let volumes = std::mem::take(&mut state.stats).into_iter();
        let volumes = volumes.map(|(id, sum)| pb::io_stats::Volume { id, stats: Some(sum) });
        let slow_or_failed = std::mem::take(&mut state.slow_or_failed);
        let io_stats = pb::IoStats { volumes: volumes.collect(), slow_or_failed };
        (io_stats != pb::IoStats::default()).then_some(io_stats)
    }
}

/// Times one request through all its attempts. Only reads and writes count.
pub(crate) struct Stopwatch<'a> {
    stats: &'a IoStats,
    meter: &'a QueueMeter,
    route: &'a Route,
    counts: bool,
    began: Instant,
    is_first_attempt: bool,
}

impl<'a> Stopwatch<'a> {
    pub fn start(stats: &'a IoStats, meter: &'a QueueMeter, route: &'a Route, op: Op) -> Self {
        let counts = matches!(op, Op::Read | Op::Write);
        Self { stats, meter, route, counts, began: now(), is_first_attempt: true }
    }

    /// Notes a retry that is no BlockServer's fault.
    pub fn note_retry(&mut self) {
        self.is_first_attempt = false;
    }

    /// Notes a failed attempt. `failed` is false if the BlockServer was merely busy or not the
    /// owner.
    pub fn note_failed_attempt(&mut self, owner: Endpoint, failed: bool, attempt: Timing) {
        self.note_retry();
        if self.counts && (failed || attempt.total() >= self.stats.slow_after()) {
            self.report_owner(owner);
        }
    }

    fn report_owner(&self, owner: Endpoint) {
        if let Some(node) = self.route.node_at(owner) {
            let mut state = self.stats.state.lock();
            *state.slow_or_failed.entry(node).or_default() += 1;
            // The masters accept a report of an owner only from a client that names one of its
            // volumes.
            state.stats.entry(self.meter.volume.0).or_default();
        }
    }

    pub fn stop(&self, owner: Endpoint, attempt: Timing, failed: bool) {
        if !self.counts {
            return;
        }
        let (mut timing, slow_after) = (attempt, self.stats.slow_after());
        if !self.is_first_attempt {
            timing.set(Stage::Unanswered, self.began.elapsed().saturating_sub(attempt.total()));
        }
        if !self.meter.latencies.record(timing, failed, slow_after) {
            return;
        }
        // Lost data and a full cluster are not the BlockServer's doing.
        if !failed && attempt.total() >= slow_after {
            self.report_owner(owner);
        }
        count_slow(timing.longest_stage().name());
        let mut state = self.stats.state.lock();
        if state.logged.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            state.logged = Some(now());
            let [queue, network, server, unanswered] = Stage::ALL.map(|stage| timing.at(stage));
            let volume = self.meter.name.as_str();
            tracing::info!(volume, %owner, ?queue, ?network, ?server, ?unanswered, "a slow I/O");
        }
    }
}
