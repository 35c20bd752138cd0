//! Distinguishes a silent peer from an unreachable one.
//!
//! A host accepts connections for a busy or frozen process, and over a slow network too. So a link
//! is cut off only when new connections fail. Silence and failures are counted in this thread's own
//! short ticks, so that a stall of this thread does not count against the peer.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use cairn_reactor::{Instant, Task, net, now, sleep, spawn, timeout};
use futures_util::future::select;

use super::{CallError, Link};
use crate::channel::tcp;
use crate::metrics::METRICS;

const TICK: Duration = Duration::from_millis(50);
/// The peer is probed at this tick since its last frame, when a whole tick has passed in silence.
const PROBE_TICK: u32 = 2;
/// At this tick, a new connection is tried beside the silent one.
const CHECK_TICK: u32 = 6;
/// The kernel would repeat an unanswered attempt to connect only after a second.
const REDIAL_INTERVAL: Duration = Duration::from_millis(200);
const CUT_OFF_MIN: Duration = Duration::from_secs(1);

/// Attempts to connect that have failed, with no success between them.
#[derive(Clone, Copy)]
pub(super) struct FailedDials {
    span: Duration,
    latest: Instant,
}

impl Link {
    /// For how long a probe, or an attempt to connect, has gone unanswered while calls waited.
    pub(super) fn silence(&self) -> Duration {
        TICK * self.quiet_ticks.get().saturating_sub(PROBE_TICK)
    }

    fn failed_dials(&self) -> Option<FailedDials> {
        self.failed_dials.get().filter(|failed| failed.latest.elapsed() < self.outage_expiry())
    }

    /// Whether the peer's port has refused or ignored every attempt to connect, for a second unless
    /// the timeouts have been raised.
    pub(super) fn cannot_connect(&self) -> bool {
        let config = self.node.config();
        let limit = CUT_OFF_MIN.max(config.connect_timeout / 2).max(config.silence_timeout / 3);
        self.failed_dials().is_some_and(|failed| failed.span >= limit)
    }

    /// After a refusal the link retries until it connects or is cut off, so that the result does
    /// not depend on how soon its callers retry.
    pub(super) fn redial_after(&self) -> Option<Duration> {
        (self.failed_dials().is_some() && !self.cannot_connect()).then_some(REDIAL_INTERVAL / 2)
    }

    fn note_failed_dial(&self) {
        let extended = |it: FailedDials| it.span + it.latest.elapsed().min(REDIAL_INTERVAL);
        let span = self.failed_dials().map_or(Duration::ZERO, extended);
        self.failed_dials.set(Some(FailedDials { span, latest: now() }));
    }

    /// Connects to `address`, or to the peer's other port if that is slow. Once the link is cut
    /// off, its calls fail without waiting for the outcome.
    pub(super) async fn dial(&self, address: SocketAddr) -> io::Result<net::Stream> {
        let advertised = self.peer.address;
        let other = if address == advertised {
            self.node.alt_address_of(advertised)
        } else {
            Some(advertised)
        };
        // The first attempt stays open, since a round trip may take longer than `REDIAL_INTERVAL`.
        let mut first = pin!(tcp::dial(address, other));
        let mut answer = timeout(REDIAL_INTERVAL, &mut first).await;
        loop {
            match answer {
                Ok(Ok(stream)) => {
                    self.failed_dials.set(None);
                    return Ok(stream);
                }
                Ok(Err(error)) => {
                    self.note_failed_dial();
                    return Err(error);
                }
                Err(_) => self.note_failed_dial(),
            }
            if self.cannot_connect() {
                self.fail_calls();
                self.declare_dead();
            }
            let again = pin!(tcp::dial(address, other));
            let either = timeout(REDIAL_INTERVAL, select(&mut first, again)).await;
            answer = either.map(|either| either.factor_first().0);
        }
    }

    pub(super) fn fail_calls(&self) {
        let failed = self.calls.borrow_mut().fail(CallError::Unreachable, now(), |_| true);
        METRICS.calls_unreachable.inc_by(failed);
    }

    /// Ends a silent connection to `address` if new ones fail too, or only the other port works.
    async fn check_path(self: Rc<Self>, address: SocketAddr) {
        while !self.cannot_connect() {
            match self.dial(address).await {
                Ok(stream) if stream.peer_addr() == Some(address) => return,
                Ok(_) => break,
                Err(_) => sleep(TICK).await,
            }
        }
        self.declare_dead();
    }

    /// Counts ticks of silence, but only while a call or a probe is unanswered.
    pub(super) async fn watch_silence(self: Rc<Self>) {
        loop {
            self.called.until(|| self.calls.borrow().has_pending()).await;
            let mut check = None::<Task<()>>;
            loop {
                sleep(TICK).await;
                let (ticks, address) = (self.quiet_ticks.get() + 1, self.connected_to.get());
                let awaits_probe = ticks > PROBE_TICK && address.is_some();
                if !awaits_probe && !self.calls.borrow().has_pending() {
                    break;
                }
                self.quiet_ticks.set(ticks);
                match address {
                    Some(_) if ticks == PROBE_TICK => {
                        self.probe_due.set(true);
                        self.has_work.wake();
                    }
                    Some(address) if ticks == CHECK_TICK => {
                        check = Some(spawn(self.clone().check_path(address)).abort_on_drop());
                    }
                    Some(_) if ticks > CHECK_TICK => {}
                    _ => drop(check.take()),
                }
            }
            self.quiet_ticks.set(0);
        }
    }

    /// Records that the peer has sent a frame, or the greeting of a new connection.
    pub(super) fn note_answer(&self) {
        self.quiet_ticks.set(0);
        self.failed_dials.set(None);
    }
}
