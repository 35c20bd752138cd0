//! The node-wide limits on repair and scrubbing, which are lower while foreground I/O goes on.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cairn_protocol::DiskId;
use cairn_protocol::wire::{Class, Pulled, REPAIR_RATE_STEP_BYTES};
use cairn_reactor::{Instant, now, sleep_until};

use crate::Config;
use crate::allowance::Allowance;

/// How long after foreground I/O the node counts as busy.
const FOREGROUND_MEMORY: Duration = Duration::from_secs(2);
/// Checking a local byte is charged this many times less than copying one between nodes.
const CHECK_DISCOUNT: u32 = 4;

/// Spaces transfers out at a rate. It allows no burst after idle time.
#[derive(Default)]
pub(crate) struct Clock(Option<Instant>);

impl Clock {
    pub fn turn(&mut self, bytes: u32, bytes_per_second: u64) -> Instant {
        let at = now();
        let turn = self.0.map_or(at, |turn| turn.max(at));
        let cost = Duration::from_nanos(u64::from(bytes) * 1_000_000_000 / bytes_per_second);
        self.0 = Some(turn + cost);
        turn
    }
}

/// The rate limits that all of a node's workers share.
pub(crate) struct Pace {
    /// If set, this fixed rate replaces the disks' adaptive throttles.
    busy_bytes_per_second: Option<u64>,
    idle_bytes_per_second: u64,
    /// A flag, so that the data path neither reads a clock nor takes a lock.
    foreground: AtomicBool,
    times: Mutex<Times>,
}

/// The rate that a source on a busy node last allowed.
struct BusySource {
    bytes_per_second: u64,
    until: Instant,
    clock: Clock,
}

#[derive(Default)]
struct Times {
    foreground_until: Option<Instant>,
    /// Sources on busy nodes, by disk and by whether the repair is of a last copy. They do not
    /// count as this node's foreground I/O, or two nodes that repair from each other would stay
    /// slow.
    busy_sources: BTreeMap<(DiskId, bool), BusySource>,
    fetches: Clock,
    checks: Clock,
}

impl Times {
    fn has_foreground(&self) -> bool {
        self.foreground_until > Some(now())
    }

    fn is_busy(&self) -> bool {
        self.has_foreground() || !self.busy_sources.is_empty()
    }
}

impl Pace {
    pub fn new(config: &Config) -> Self {
        Self {
            busy_bytes_per_second: config.repair_busy_bytes_per_second,
            idle_bytes_per_second: config.repair_idle_bytes_per_second,
            foreground: AtomicBool::new(false),
            times: Mutex::default(),
        }
    }

    pub fn note_foreground(&self) {
        if !self.foreground.load(Relaxed) {
            self.foreground.store(true, Relaxed);
        }
    }

    /// Timestamps the foreground I/O noted so far, so that it does not count as recent much later,
    /// and forgets the sources that have not replied lately.
    pub fn review(&self) {
        let at = now();
        self.with_times(|times| times.busy_sources.retain(|_, source| source.until > at));
    }

    /// The rate that a disk of this node allows a repair that fetches from it.
    pub fn answer_pull(&self, allowance: &Allowance, class: Class) -> Pulled {
        let is_busy = self.with_times(|times| times.has_foreground());
        let steps = is_busy.then(|| allowance.bytes_per_second(class) / REPAIR_RATE_STEP_BYTES);
        Pulled { foreground: steps.unwrap_or(0).try_into().unwrap_or(u32::MAX) }
    }

    pub fn note_pulled(&self, source: DiskId, class: Class, pulled: Pulled) {
        let key = (source, class == Class::LastCopy);
        self.with_times(|times| {
            let clock = times.busy_sources.remove(&key).map(|it| it.clock).unwrap_or_default();
            if pulled.foreground != 0 {
                let bytes_per_second = u64::from(pulled.foreground) * REPAIR_RATE_STEP_BYTES;
                let until = now() + FOREGROUND_MEMORY;
                times.busy_sources.insert(key, BusySource { bytes_per_second, until, clock });
            }
        });
    }

    /// Waits until `bytes` may be fetched from `source`, for the disk that has `throttle`.
    pub async fn fetch(&self, source: DiskId, allowance: &Allowance, class: Class, bytes: u32) {
        let turn = self.with_times(|times| {
            let fixed = self.busy_bytes_per_second.filter(|_| times.is_busy());
            let turn = times.fetches.turn(bytes, fixed.unwrap_or(self.idle_bytes_per_second));
            if fixed.is_some() {
                return turn;
            }
            let own = times.has_foreground().then(|| allowance.turn(class, bytes));
            let source = times.busy_sources.get_mut(&(source, class == Class::LastCopy));
            let source = source.map(|it| it.clock.turn(bytes, it.bytes_per_second));
            own.max(source).map_or(turn, |later| later.max(turn))
        });
        sleep_until(turn).await;
    }

    /// Waits until `bytes` of a local disk may be read and checked.
    pub async fn check(&self, bytes: u32) {
        let least = REPAIR_RATE_STEP_BYTES.min(self.idle_bytes_per_second);
        let busy = self.busy_bytes_per_second.unwrap_or(least);
        let turn = self.with_times(|times| {
            let rate = if times.is_busy() { busy } else { self.idle_bytes_per_second };
            times.checks.turn(bytes / CHECK_DISCOUNT, rate)
        });
        sleep_until(turn).await;
    }

    fn with_times<T>(&self, work: impl FnOnce(&mut Times) -> T) -> T {
        let mut times = self.times.lock().expect("a panic stops the process");
        if self.foreground.swap(false, Relaxed) {
            times.foreground_until = Some(now() + FOREGROUND_MEMORY);
        }
        work(&mut times)
    }
}
