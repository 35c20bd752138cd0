//! Where a link's calls spend their time.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use cairn_protocol::stats::{Meter, Stage, Timing};
use cairn_protocol::wire::{Append, Class, Fetch, Op};
use cairn_reactor::Instant;

use super::{CallError, Link};
use crate::Transport;
use crate::frame::{Frame, Kind, PROBE_OP};

/// When a call was submitted and sent.
#[derive(Clone, Copy)]
pub(super) struct Timestamps {
    /// See [`metered_op`].
    pub(super) op: u16,
    pub(super) submitted: Instant,
    pub(super) sent: Option<Instant>,
}

/// The operation to count a request under. Background work waits at a disk on purpose, so it gets
/// `PROBE_OP`, which is not counted.
#[inline]
pub(super) fn metered_op(request: &Frame) -> u16 {
    let priority = match Op::from_number(request.op) {
        Some(Op::Fetch) => request.head.parse().map(|fetch: Fetch| fetch.priority),
        Some(Op::Append) => request.head.parse().map(|append: Append| append.priority),
        _ => None,
    };
    if priority.is_some_and(|it| it.class() != Class::Foreground) { PROBE_OP } else { request.op }
}

impl Timestamps {
    /// The timing of a call that ends `now`.
    #[inline]
    pub(super) fn timing(self, answer: Option<&Frame>, now: Instant) -> Timing {
        let (mut timing, sent) = (Timing::default(), self.sent.unwrap_or(now));
        timing.set(Stage::Queue, sent - self.submitted);
        let round_trip = now - sent;
        match answer {
            None => timing.set(Stage::Unanswered, round_trip),
            Some(answer) => {
                // A refusal does not carry the server's time.
                let server_time =
                    if answer.kind == Kind::Reply { answer.server_time.time() } else { round_trip };
                timing.set(Stage::Server, server_time.min(round_trip));
                timing.set(Stage::Network, round_trip.saturating_sub(server_time));
            }
        }
        timing
    }
}

/// One meter for the calls to a peer's BlockServer, and one for the calls to its ChunkServer.
pub(super) type Meters = [OnceCell<Arc<Meter>>; 2];

impl Link {
    /// Counts a call that has ended. `outcome` is `None` if its caller gave up on it.
    #[inline]
    pub(super) fn count(
        &self,
        op: u16,
        timing: Timing,
        outcome: Option<&Result<Frame, CallError>>,
    ) {
        // The time of other requests depends on their work, and says nothing about the server.
        let chunks = match Op::from_number(op) {
            Some(Op::Read | Op::Write) => false,
            Some(Op::Fetch | Op::Append) => true,
            _ => return,
        };
        let slow_after = self.node.config().slow_call_after;
        match outcome {
            None if timing.total() < slow_after => return,
            Some(Ok(_)) if self.transport.get() == Some(Transport::Rdma) => {
                self.stats
                    .note_answer(timing.at(Stage::Network) > self.context.probing.latency_max);
            }
            _ => {}
        }
        let make = || self.node.reports().meter(self.peer.address, chunks);
        let meter = self.meters[usize::from(chunks)].get_or_init(make);
        meter.record(timing, matches!(outcome, Some(Err(_))), slow_after);
    }
}

/// How long a handler took over a request, as the reply encodes it: up to 32 ms in microseconds, or
/// with the top bit set, up to 32 s in milliseconds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ServerTime(pub(crate) u16);

impl ServerTime {
    const COARSE: u16 = 1 << 15;

    #[inline]
    pub(crate) fn of(time: Duration) -> Self {
        let fitting = |count: u128| u16::try_from(count).ok().filter(|&count| count < Self::COARSE);
        let coarse = || fitting(time.as_millis()).map_or(u16::MAX, |ms| ms | Self::COARSE);
        Self(fitting(time.as_micros()).unwrap_or_else(coarse))
    }

    #[inline]
    fn time(self) -> Duration {
        match self.0.checked_sub(Self::COARSE) {
            None => Duration::from_micros(self.0.into()),
            Some(ms) => Duration::from_millis(ms.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handler_s_time_fits_two_bytes() {
        for (us, carried_us) in [(0, 0), (32_767, 32_767), (40_999, 40_000), (u64::MAX, 32_767_000)]
        {
            assert_eq!(ServerTime::of(Duration::from_micros(us)).time().as_micros(), carried_us);
        }
    }
}
