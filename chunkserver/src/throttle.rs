//! The adaptive limit on repair to and from one disk while its node serves clients.
//!
//! While repair uses the disk, the throttle times clients' requests in short windows. In one window
//! of eight, repair is held to its minimum rate, which gives the baseline latency. In the others
//! the rate rises until requests take notably longer than the baseline, and then falls.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cairn_protocol::wire::{Class, REPAIR_RATE_STEP_BYTES};
use cairn_reactor::{Instant, now};

const WINDOW: Duration = Duration::from_millis(250);
const WINDOWS_BETWEEN_BASELINES: u8 = 7;
/// After so long without repair, timing stops and the rates start over.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// A window with fewer requests than this is ignored.
const SAMPLES_MIN: u32 = 4;
/// An added delay that is too small to matter in a client's round trip.
const NEGLIGIBLE_DELAY: Duration = Duration::from_micros(50);

/// Spaces transfers out at a rate. It allows no burst after idle time.
#[derive(Default)]
pub(crate) struct RateLimiter(Option<Instant>);

impl RateLimiter {
    pub fn reserve(&mut self, bytes: u32, bytes_per_second: u64) -> Instant {
        let at = now();
        let start = self.0.map_or(at, |start| start.max(at));
        let cost = Duration::from_nanos(u64::from(bytes) * 1_000_000_000 / bytes_per_second);
        self.0 = Some(start + cost);
        start
    }
}

/// The minimum rate of a kind of repair, and how much longer it may make clients' requests take.
struct RepairPolicy {
    min_bytes_per_second: u64,
    delay_percent: u32,
}

/// For ordinary repair, and for a chunk that is down to one copy.
const POLICIES: [RepairPolicy; 2] = [
    RepairPolicy { min_bytes_per_second: REPAIR_RATE_STEP_BYTES, delay_percent: 25 },
    RepairPolicy { min_bytes_per_second: 3 * REPAIR_RATE_STEP_BYTES, delay_percent: 150 },
];

fn policy_index(class: Class) -> usize {
    usize::from(class == Class::LastCopy)
}

/// Exists while repair is active. Latencies are of reads and of writes, and rates and limiters
/// by policy.
struct State {
    last_repair: Instant,
    window_began: Instant,
    latencies: [(Duration, u32); 2],
    baselines: [Option<Duration>; 2],
    /// 0 in a window that measures the baselines.
    windows_left: u8,
    bytes_per_second: [u64; 2],
    limiters: [RateLimiter; 2],
}

impl State {
    fn new(at: Instant) -> Self {
        Self {
            last_repair: at,
            window_began: at,
            latencies: Default::default(),
            baselines: [None; 2],
            windows_left: 0,
            bytes_per_second: POLICIES.map(|policy| policy.min_bytes_per_second),
            limiters: Default::default(),
        }
    }

    fn end_window(&mut self, max_bytes_per_second: u64) {
        let means = std::mem::take(&mut self.latencies)
            .map(|(sum, count)| (count >= SAMPLES_MIN).then(|| sum / count));
        if self.windows_left == 0 {
            for (baseline, mean) in self.baselines.iter_mut().zip(means) {
                *baseline = mean.map(|mean| (mean + baseline.unwrap_or(mean)) / 2).or(*baseline);
            }
            self.windows_left = WINDOWS_BETWEEN_BASELINES;
            return;
        }
        let compared = || means.iter().zip(self.baselines).filter_map(|(a, b)| Some(((*a)?, b)));
        if compared().any(|(_, baseline)| baseline.is_none()) {
            self.windows_left = 0;
            return;
        }
        for (rate, policy) in self.bytes_per_second.iter_mut().zip(&POLICIES) {
            let limit = |baseline| baseline * (100 + policy.delay_percent) / 100 + NEGLIGIBLE_DELAY;
            let is_too_slow = compared().any(|(mean, baseline)| Some(mean) > baseline.map(limit));
            let next = if is_too_slow { *rate * 3 / 4 } else { *rate * 5 / 4 };
            *rate = next.min(max_bytes_per_second).max(policy.min_bytes_per_second);
        }
        self.windows_left -= 1;
    }
}

/// One disk's repair rate, adapted to its clients' latency.
#[derive(Default)]
pub(crate) struct RepairThrottle {
    max_bytes_per_second: u64,
    state: RefCell<Option<State>>,
    /// Whether there is a state. The disk's readers then forward some reads, to be timed.
    pub is_timing: Arc<AtomicBool>,
}

impl RepairThrottle {
    pub fn new(max_bytes_per_second: u64) -> Self {
        Self { max_bytes_per_second, ..Self::default() }
    }

    /// The start time of a client's request, if it is to be timed. Without repair no clock is read.
    pub fn begin_request(&self) -> Option<Instant> {
        self.state.borrow().is_some().then(now)
    }

    pub fn end_request(&self, is_write: bool, began: Instant) {
        let (at, state) = (now(), &mut *self.state.borrow_mut());
        if state.take_if(|state| at.duration_since(state.last_repair) > IDLE_AFTER).is_some() {
            self.is_timing.store(false, Relaxed);
        }
        if let Some(state) = state {
            let (sum, count) = &mut state.latencies[usize::from(is_write)];
            (*sum, *count) = (*sum + at.duration_since(began), *count + 1);
        }
    }

    /// The current rate for `class`. Calling this counts as repair activity.
    pub fn bytes_per_second(&self, class: Class) -> u64 {
        self.with_state(class, |_, rate| rate)
    }

    /// Reserves `bytes` of this disk's rate, and returns when they may be fetched.
    pub fn reserve(&self, class: Class, bytes: u32) -> Instant {
        self.with_state(class, |state, rate| {
            state.limiters[policy_index(class)].reserve(bytes, rate)
        })
    }

    fn with_state<T>(&self, class: Class, work: impl FnOnce(&mut State, u64) -> T) -> T {
        let (at, state) = (now(), &mut *self.state.borrow_mut());
        state.take_if(|state| at.duration_since(state.last_repair) > IDLE_AFTER);
        let state = state.get_or_insert_with(|| State::new(at));
        state.last_repair = at;
        self.is_timing.store(true, Relaxed);
        if at.duration_since(state.window_began) >= WINDOW {
            state.end_window(self.max_bytes_per_second);
            state.window_began = at;
        }
        let rate = match state.windows_left {
            0 => POLICIES[policy_index(class)].min_bytes_per_second,
            _ => state.bytes_per_second[policy_index(class)],
        };
        work(state, rate)
    }
}
