//! Routes and answers clients' requests, and parks those that cannot be served yet.

use std::{collections::VecDeque, time::Duration};

use cairn_fabric::Incoming;
use cairn_protocol::wire::{self, Code, Op, Refusal, Target};
use cairn_reactor::{BufList, Instant, now};
use zerocopy::{Immutable, IntoBytes};

/// A client sends a request again after this long. Keeping every retry for as long as a segment
/// waits would fill the client's connection, and stall the other segments on it.
pub const HOLD_MAX: Duration = Duration::from_secs(5);

/// How long to work on a read, whose client waits longer each time that it sends it.
pub fn read_timeout(target: Target) -> Duration {
    Duration::from_secs(target.timeout_s.into()).clamp(HOLD_MAX, HOLD_MAX * 4)
}

/// The segment and epoch that a request is for.
pub fn target_of(request: &Incoming) -> Result<Target, Refusal> {
    Ok(match request.op() {
        Op::Write => request.parse::<wire::Write>()?.target,
        Op::Zero => request.parse::<wire::Zero>()?.target,
        Op::Read => request.parse::<wire::Read>()?.target,
        Op::Map => request.parse::<wire::Map>()?.target,
        Op::Announce => request.parse::<wire::Announce>()?.target,
        Op::Prepare => request.parse::<wire::Prepare>()?.target,
        Op::Freeze => request.parse::<wire::Freeze>()?.target,
        Op::Unfreeze => request.parse::<wire::Unfreeze>()?.target,
        _ => return Err(Code::Unsupported.into()),
    })
}

pub fn head<R: wire::Request>(request: &Incoming) -> R {
    request.parse().expect("the request was routed by this head")
}

pub fn answer(request: Incoming, outcome: Result<(), Code>) {
    respond(request, outcome.map(|()| ((), BufList::new())));
}

pub fn respond(request: Incoming, result: Result<(impl IntoBytes + Immutable, BufList), Code>) {
    match result {
        Ok((reply, body)) => request.reply(&reply, body),
        Err(code) => request.refuse(code.into()),
    }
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

    /// Tells each client that the segment is not served here.
    pub fn refuse_all(self) {
        self.into_requests().for_each(|request| request.refuse(Code::NotOwner.into()));
    }

    pub fn into_requests(self) -> impl Iterator<Item = Incoming> {
        self.0.into_iter().map(|(_, request)| request)
    }
}
