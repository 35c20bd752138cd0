//! A volume's limits on requests and bytes, which all of its threads draw on together.
//!
//! The holder enforces them, since only it sees all of a volume's I/O: the segments have different
//! owners, and a split of the limit among them would fail any load that is uneven.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use cairn_protocol::pb;
use cairn_reactor::{Instant, now, sleep_until};
use parking_lot::Mutex;

use crate::Result;

/// How often a waiting request looks for new limits.
const RECHECK_INTERVAL: Duration = Duration::from_millis(200);

/// Delays a volume's requests to keep them within its rate limits.
#[derive(Default)]
pub(crate) struct Throttle {
    /// Saves the lock for a volume without limits.
    limited: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    limits: pb::Limits,
    /// Counts the changes of limits, each of which voids the start times that were reserved.
    generation: u64,
    requests: TokenBucket,
    bytes: TokenBucket,
}

/// A token bucket, as the time at which it will be full again.
#[derive(Default)]
struct TokenBucket(Option<Instant>);

impl TokenBucket {
    /// Takes `amount` tokens, and returns when the request may start. The bucket may go into debt,
    /// so that a request of any size can pass.
    fn reserve(&mut self, amount: u64, per_second: u64, burst: Duration, now: Instant) -> Instant {
        if per_second == 0 || amount == 0 {
            return now;
        }
        let cost_ns = (u128::from(amount) * 1_000_000_000).div_ceil(per_second.into());
        let full = self.0.map_or(now, |full| full.max(now));
        self.0 = Some(full + Duration::from_nanos(cost_ns.try_into().unwrap_or(u64::MAX)));
        now + (full - now).saturating_sub(burst)
    }
}

impl Throttle {
    pub fn set(&self, limits: pb::Limits) {
        let mut state = self.state.lock();
        if state.limits != limits {
            *state = State { limits, generation: state.generation + 1, ..State::default() };
            self.limited.store(limits.iops > 0 || limits.bytes_per_second > 0, Relaxed);
        }
    }

    pub fn is_limited(&self) -> bool {
        self.limited.load(Relaxed)
    }

    /// Waits until a request that moves `bytes` may start, unless `wanted` fails meanwhile.
    pub async fn acquire(&self, bytes: u64, wanted: impl Fn() -> Result<()>) -> Result<()> {
        let (mut generation, mut start_at) = self.reserve(bytes);
        while now() < start_at {
            sleep_until(start_at.min(now() + RECHECK_INTERVAL)).await;
            wanted()?;
            if self.state.lock().generation != generation {
                (generation, start_at) = self.reserve(bytes);
            }
        }
        Ok(())
    }

    fn reserve(&self, bytes: u64) -> (u64, Instant) {
        let state = &mut *self.state.lock();
        let pb::Limits { iops, bytes_per_second, burst_ms } = state.limits;
        let (burst, now) = (Duration::from_millis(burst_ms.into()), now());
        let by_requests = state.requests.reserve(1, iops, burst, now);
        let by_bytes = state.bytes.reserve(bytes, bytes_per_second, burst, now);
        (state.generation, by_requests.max(by_bytes))
    }
}
