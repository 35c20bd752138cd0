//! Reading the reactor's clock, sleeping, and timeouts.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use pin_project_lite::pin_project;

use crate::executor::Core;
use crate::instant::Instant;

impl Instant {
    /// The time that has passed since this moment.
    pub fn elapsed(self) -> Duration {
        now() - self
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
    now().next_multiple(period, Core::try_with(|core| core.driver.tick_offset_ns()).unwrap_or(0))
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

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Some((core, id)) = &self.timer {
            return core.timers.poll(self.deadline, *id, cx);
        }
        let core = Core::current();
        let id = core.timers.add(self.deadline, cx);
        self.timer = Some((core, id));
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some((core, id)) = &self.timer {
            core.timers.remove(self.deadline, *id);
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
pub fn timeout<F: Future>(limit: Duration, future: F) -> Timeout<F> {
    timeout_at(now() + limit, future)
}

/// Runs `future` until `deadline` at the latest.
pub fn timeout_at<F: Future>(deadline: Instant, future: F) -> Timeout<F> {
    Timeout { future: Some(future), limit: sleep_until(deadline) }
}

pin_project! {
    /// The future of [`timeout`] and [`timeout_at`]. An `async fn` would be twice as large.
    #[must_use = "a future does nothing unless it is awaited"]
    pub struct Timeout<F> {
        // Dropped as soon as there is a result.
        #[pin]
        future: Option<F>,
        limit: Sleep,
    }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, Elapsed>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let future = this.future.as_mut().as_pin_mut().expect("a timeout was polled after its end");
        let result = match future.poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => Pin::new(this.limit).poll(cx).map(|()| Err(Elapsed)),
        };
        if result.is_ready() {
            this.future.set(None);
        }
        result
    }
}
