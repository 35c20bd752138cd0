//! Moments on the monotonic clock, real or simulated.

use std::ops::{Add, AddAssign, Sub};
use std::sync::LazyLock;
use std::time::Duration;

/// A moment on the reactor's monotonic clock. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(u64);

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

impl Instant {
    /// Clocks start decades in, so that "an hour ago" exists from the first moment.
    pub(crate) const ORIGIN: Self = Self(1_000_000_000_000_000_000);

    pub(crate) fn real() -> Self {
        // Continues from the host's monotonic clock, so that all its processes tick together.
        static START: LazyLock<(Instant, std::time::Instant)> = LazyLock::new(|| {
            let host = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
            let host = Duration::try_from(host).unwrap_or_default();
            (Instant::ORIGIN + host, std::time::Instant::now())
        });
        START.0 + START.1.elapsed()
    }

    /// The next moment that is a multiple of `period` once `offset_ns` is added to it.
    pub(crate) fn next_multiple(self, period: Duration, offset_ns: u64) -> Self {
        let period = nanos(period).max(1);
        Self(self.0.saturating_add(period - self.0.wrapping_add(offset_ns) % period))
    }

    /// The time from `earlier` to this moment, or zero.
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, duration: Duration) {
        *self = *self + duration;
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.duration_since(earlier)
    }
}
