//! The monotonic clock, and timers.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::{Add, AddAssign, Sub};
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::executor::Core;

/// A moment on the reactor's monotonic clock. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant(u64);

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

impl Instant {
    /// Clocks start decades in, so that "an hour ago" exists from the first moment.
    pub(crate) const ORIGIN: Self = Self(1_000_000_000_000_000_000);

    /// The same as [`now`].
    pub fn now() -> Self {
        now()
    }

    pub(crate) fn real() -> Self {
        // Continues from the host's monotonic clock, so that all its processes tick together.
        static START: LazyLock<(Instant, std::time::Instant)> = LazyLock::new(|| {
            let host = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
            let host = Duration::try_from(host).unwrap_or_default();
            (Instant::ORIGIN + host, std::time::Instant::now())
        });
        START.0 + START.1.elapsed()
    }

    /// The time that has passed since this moment.
    pub fn elapsed(self) -> Duration {
        now() - self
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

/// The current time. Outside a reactor, this reads the real clock.
pub fn now() -> Instant {
    Core::try_with(|core| core.driver.now()).unwrap_or_else(Instant::real)
}

/// The next multiple of `period` on this host's clock. Most of a periodic call's cost is waking up
/// with cold caches, at both ends, and calls on the same tick share that cost. Hosts boot at
/// different times, so those of a cluster do not all call at once.
pub fn next_tick(period: Duration) -> Instant {
    let (Instant(now), period) = (now(), nanos(period).max(1));
    let offset = Core::try_with(|core| core.driver.tick_offset_ns()).unwrap_or(0);
    Instant(now.saturating_add(period - now.wrapping_add(offset) % period))
}

/// A reactor's pending timers, by deadline and then by age.
#[derive(Default)]
pub(crate) struct Timers {
    pending: BTreeMap<(Instant, u64), Waker>,
    issued: u64,
}

impl Timers {
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.pending.first_key_value().map(|(key, _)| key.0)
    }

    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<Waker> {
        self.pending.first_entry().filter(|first| first.key().0 <= now).map(|due| due.remove())
    }
}

/// The future of [`sleep`] and [`sleep_until`]. It costs nothing until it is first polled.
///
/// It never reads the clock. The reactor ends it after handling the I/O that arrived before the
/// deadline, so a stall of this thread is not mistaken for a peer that does not answer.
#[must_use = "a sleep does nothing unless it is awaited"]
pub struct Sleep {
    deadline: Instant,
    timer: Option<(Rc<Core>, u64)>,
}

impl Sleep {
    /// When it ends.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Some((core, id)) = &self.timer {
            match core.timers.borrow_mut().pending.get_mut(&(self.deadline, *id)) {
                Some(waker) => waker.clone_from(cx.waker()),
                None => return Poll::Ready(()),
            }
        } else {
            let core = Core::current();
            let mut timers = core.timers.borrow_mut();
            timers.issued += 1;
            let id = timers.issued;
            timers.pending.insert((self.deadline, id), cx.waker().clone());
            drop(timers);
            self.timer = Some((core, id));
        }
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some((core, id)) = &self.timer {
            core.timers.borrow_mut().pending.remove(&(self.deadline, *id));
        }
    }
}

/// Waits for `duration`, counted from this call.
pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(now() + duration)
}

/// Waits until `deadline`.
pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep { deadline, timer: None }
}

/// The deadline of a [`timeout`] passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct Elapsed;

/// Runs `future` for at most `limit`, counted from this call. A result that is ready wins a tie.
pub fn timeout<F: Future>(
    limit: Duration,
    future: F,
) -> impl Future<Output = Result<F::Output, Elapsed>> {
    timeout_at(now() + limit, future)
}

/// Runs `future` until `deadline` at the latest.
pub async fn timeout_at<F: Future>(deadline: Instant, future: F) -> Result<F::Output, Elapsed> {
    let mut future = pin!(future);
    let mut limit = sleep_until(deadline);
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(output) => Poll::Ready(Ok(output)),
        Poll::Pending => Pin::new(&mut limit).poll(cx).map(|()| Err(Elapsed)),
    })
    .await
}
