//! Requests that cannot be served yet.

use std::{collections::VecDeque, time::Duration};

use cairn_fabric::Incoming;
use cairn_protocol::wire::{Code, Target};
use cairn_reactor::{Instant, now};

/// A client sends a request again after this long. Keeping every retry for as long as a segment
/// waits would fill the client's connection, and stall the other segments on it.
pub const HOLD_MAX: Duration = Duration::from_secs(5);

/// How long to work on a read, whose client waits longer each time that it sends it.
pub fn read_timeout(target: Target) -> Duration {
    Duration::from_secs(target.timeout_s.into()).clamp(HOLD_MAX, HOLD_MAX * 4)
}

/// Requests that wait for a segment to open or load its index, in order of arrival.
#[derive(Default)]
pub struct ParkedRequests(VecDeque<(Instant, Incoming)>);

impl ParkedRequests {
    /// Adds a request, and refuses those so old that their clients have sent them again.
    pub fn push(&mut self, request: Incoming) {
        let is_old = |(arrived, _): &(Instant, Incoming)| arrived.elapsed() >= HOLD_MAX;
        let old = self.0.partition_point(is_old);
        self.0.drain(..old).for_each(|(_, request)| request.refuse(Code::Busy.into()));
        self.0.push_back((now(), request));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_requests(self) -> impl Iterator<Item = Incoming> {
        self.0.into_iter().map(|(_, request)| request)
    }
}
