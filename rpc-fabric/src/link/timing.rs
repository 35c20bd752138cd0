//! Where a link's calls spend their time.

use cairn_protocol::stats::{Stage, Timing};
use cairn_protocol::wire::{Append, Class, Fetch, Op};
use cairn_reactor::Instant;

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
