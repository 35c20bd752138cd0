//! The node-wide limits on repair and scrubbing, which are lower while foreground I/O goes on.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use cairn_protocol::DiskId;
use cairn_protocol::wire::{Class, REPAIR_RATE_STEP_BYTES, RepairFetched};
use cairn_reactor::{Instant, now};

use crate::Config;
use crate::throttle::{RateLimiter, RepairThrottle};

/// How long after foreground I/O the node counts as busy.
const BUSY_WINDOW: Duration = Duration::from_secs(2);
/// Checking a local byte is charged this many times less than copying one between nodes.
const CHECK_DISCOUNT: u32 = 4;

/// The rate limits that all of a node's workers share.
pub(crate) struct RateLimits {
    /// If set, this fixed rate replaces the disks' adaptive throttles.
    busy_bytes_per_second: Option<u64>,
    idle_bytes_per_second: u64,
    /// A flag, so that the data path neither reads a clock nor takes a lock.
    foreground: AtomicBool,
    state: Mutex<State>,
}

/// The rate that a source on a busy node last allowed.
struct BusySource {
    bytes_per_second: u64,
    until: Instant,
    limiter: RateLimiter,
}

#[derive(Default)]
struct State {
    foreground_until: Option<Instant>,
    /// Sources on busy nodes, by disk and by whether the repair is of a last copy. They do not
    /// count as this node's foreground I/O, or two nodes that repair from each other would stay
    /// slow.
    busy_sources: BTreeMap<(DiskId, bool), BusySource>,
    fetches: RateLimiter,
    checks: RateLimiter,
}

impl State {
    fn has_foreground(&self) -> bool {
        self.foreground_until > Some(now())
    }

    fn is_busy(&self) -> bool {
        self.has_foreground() || !self.busy_sources.is_empty()
    }
}

impl RateLimits {
    pub fn new(config: &Config) -> Self {
        Self {
            busy_bytes_per_second: config.repair_busy_bytes_per_second,
            idle_bytes_per_second: config.repair_idle_bytes_per_second,
            foreground: AtomicBool::new(false),
            state: Mutex::default(),
        }
    }

    pub fn note_foreground(&self) {
        if !self.foreground.load(Relaxed) {
            self.foreground.store(true, Relaxed);
        }
    }

    /// Timestamps the foreground I/O noted so far, so that it does not count as recent much later,
    /// and forgets the sources that have not replied lately.
    pub fn expire(&self) {
        let at = now();
        self.lock().busy_sources.retain(|_, source| source.until > at);
    }

    /// The rate that a disk of this node allows a repair that fetches from it.
    pub fn repair_fetch_reply(&self, throttle: &RepairThrottle, class: Class) -> RepairFetched {
        let is_busy = self.lock().has_foreground();
        let steps = is_busy.then(|| throttle.bytes_per_second(class) / REPAIR_RATE_STEP_BYTES);
        RepairFetched { rate_steps: steps.unwrap_or(0).try_into().unwrap_or(u32::MAX) }
    }

    pub fn note_source_rate(&self, source: DiskId, class: Class, reply: RepairFetched) {
        let key = (source, class == Class::LastCopy);
        let sources = &mut self.lock().busy_sources;
        let limiter = sources.remove(&key).map(|it| it.limiter).unwrap_or_default();
        if reply.rate_steps != 0 {
            let bytes_per_second = u64::from(reply.rate_steps) * REPAIR_RATE_STEP_BYTES;
            let until = now() + BUSY_WINDOW;
            sources.insert(key, BusySource { bytes_per_second, until, limiter });
        }
    }

    /// Reserves `bytes` from `source` for the disk that has `throttle`, and returns when they may
    /// be fetched.
    pub fn reserve_fetch(
        &self,
        source: DiskId,
        throttle: &RepairThrottle,
        class: Class,
        bytes: u32,
    ) -> Instant {
        let mut state = self.lock();
        let fixed = self.busy_bytes_per_second.filter(|_| state.is_busy());
        let start = state.fetches.reserve(bytes, fixed.unwrap_or(self.idle_bytes_per_second));
        if fixed.is_some() {
            return start;
        }
        let own = state.has_foreground().then(|| throttle.reserve(class, bytes));
        let source = state.busy_sources.get_mut(&(source, class == Class::LastCopy));
        let source = source.map(|it| it.limiter.reserve(bytes, it.bytes_per_second));
        own.max(source).map_or(start, |later| later.max(start))
    }

    /// Reserves `bytes` of a local disk, and returns when they may be read and checked.
    pub fn reserve_check(&self, bytes: u32) -> Instant {
        let least = REPAIR_RATE_STEP_BYTES.min(self.idle_bytes_per_second);
        let busy = self.busy_bytes_per_second.unwrap_or(least);
        let mut state = self.lock();
        let rate = if state.is_busy() { busy } else { self.idle_bytes_per_second };
        state.checks.reserve(bytes / CHECK_DISCOUNT, rate)
    }

    /// The state, with the foreground I/O noted so far.
    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().expect("a panic stops the process");
        if self.foreground.swap(false, Relaxed) {
            state.foreground_until = Some(now() + BUSY_WINDOW);
        }
        state
    }
}
