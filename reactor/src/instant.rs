//! Moments on the monotonic clock, real or simulated.

use std::ops::{Add, AddAssign, Sub};
use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_gettime};

/// A moment on the reactor's monotonic clock. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(u64);

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

impl Instant {
    /// Clocks start decades in, so that "an hour ago" exists from the first moment.
    pub(crate) const ORIGIN: Self = Self(1_000_000_000_000_000_000);

    /// The host's monotonic clock, so that all its processes tick together.
    pub(crate) fn real() -> Self {
        let Timespec { tv_sec, tv_nsec } = clock_gettime(ClockId::Monotonic);
        Self(Self::ORIGIN.0 + (tv_sec * 1_000_000_000 + tv_nsec).cast_unsigned())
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
