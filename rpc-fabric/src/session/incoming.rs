//! A request that a handler has yet to answer.

use std::cell::Cell;
use std::rc::Rc;
use std::{fmt, mem};

use cairn_protocol::BLOCK_BYTES;
use cairn_protocol::unit::UNIT_BYTES;
use cairn_protocol::wire::{self, BODY_MAX_BYTES, Code, Op, Refusal, Request};
use cairn_reactor::{ALIGNMENT_BYTES, Buf, BufList, Instant, now};
use zerocopy::{Immutable, IntoBytes};

use super::outbox::Outbox;
use crate::channel::relay::RingPair;
use crate::frame::{BodyLayout, Frame, Head, ServerTime};
use crate::metrics::METRICS;

/// Where a request's answer goes.
pub(super) enum Origin {
    Session(Rc<Outbox>),
    /// Back to the thread that holds the session, with that thread's ID for the request.
    Relay(Rc<RingPair>, usize),
}

impl Origin {
    pub(super) fn answer(self, answer: Frame) {
        match self {
            Self::Session(outbox) => outbox.queue(answer),
            Self::Relay(rings, relay_id) => rings.send(relay_id, answer),
        }
    }
}

/// A request that awaits its answer. Dropping it refuses it as `Busy`.
pub struct Incoming {
    /// `None` once answered.
    origin: Option<Origin>,
    /// The cost of the unanswered requests of its service on this thread.
    held_bytes: Rc<Cell<usize>>,
    op: Op,
    request: Frame,
    cost_bytes: usize,
    arrived: Instant,
}

/// Estimates the length of the reply, since a short request can cost much memory.
fn reply_bytes(op: Op, head: &Head) -> usize {
    let asked = match op {
        Op::Fetch => head.parse().map(|fetch: wire::Fetch| fetch.length_bytes as usize),
        Op::Scan => head.parse().map(|scan: wire::Scan| scan.length_bytes as usize),
        Op::Read => head.parse().map(|read: wire::Read| read.blocks as usize * BLOCK_BYTES),
        Op::Map => Some(wire::MAP_MAX_RUNS * size_of::<wire::Run>()),
        _ => None,
    };
    asked.unwrap_or(0).min(BODY_MAX_BYTES)
}

/// How much a request counts against the limits on memory until it is answered.
pub(super) fn cost_bytes(op: Op, request: &Frame) -> usize {
    request.cost_bytes() + reply_bytes(op, &request.head)
}

impl Incoming {
    pub(super) fn new(
        held_bytes: &Rc<Cell<usize>>,
        origin: Origin,
        op: Op,
        request: Frame,
    ) -> Self {
        let cost_bytes = cost_bytes(op, &request);
        held_bytes.update(|held| held + cost_bytes);
        if let Origin::Session(outbox) = &origin {
            outbox.hold(request.thread, cost_bytes);
        }
        let held_bytes = held_bytes.clone();
        Self { origin: Some(origin), held_bytes, op, request, cost_bytes, arrived: now() }
    }

    /// The kind of request.
    pub fn op(&self) -> Op {
        self.op
    }

    /// Parses the head. Fails as `Invalid` if the head is too short, or the request is not an `R`.
    pub fn parse<R: Request>(&self) -> Result<R, Refusal> {
        self.request.head.parse().filter(|_| R::OP == self.op).ok_or(Code::Invalid.into())
    }

    /// The body, as one buffer that is aligned for direct I/O. A second call yields nothing.
    pub fn take_body(&mut self) -> Buf {
        let pieces = mem::take(&mut self.request.body);
        if pieces.iter().len() > 1 {
            METRICS.copied.joining.inc_by(pieces.len() as u64);
        }
        let body = pieces.into_contiguous();
        if body.is_empty() || body.as_ptr().addr().is_multiple_of(ALIGNMENT_BYTES) {
            body
        } else {
            METRICS.copied.joining.inc_by(body.len() as u64);
            Buf::copy_from(&body)
        }
    }

    /// Splits the body after `len` bytes, if it has that many. If an in-process caller sent exactly
    /// those two pieces, they are not copied, and so may be unaligned.
    pub fn take_body_split(&mut self, len: usize) -> Option<(Buf, Buf)> {
        if let [first, rest] = self.request.body.iter().as_slice()
            && first.len() == len
        {
            let parts = (first.clone(), rest.clone());
            self.request.body = BufList::new();
            return Some(parts);
        }
        let body = self.take_body();
        (len <= body.len()).then(|| (body.slice(..len), body.slice(len..)))
    }

    /// The CRC32C of each block in the body, if the NIC computed them on arrival.
    pub fn block_checksums(&self) -> Option<&[u32]> {
        let BodyLayout::Checksummed(checksums) = &self.request.layout else { return None };
        Some(checksums)
    }

    /// Answers. Panics if the head or the body is longer than the protocol allows.
    pub fn reply(self, head: &(impl IntoBytes + Immutable), body: BufList) {
        self.reply_as(head.as_bytes(), body, BodyLayout::Plain);
    }

    /// Answers with units. An RDMA or encrypted link may gather their blocks; see
    /// [`crate::Call::is_gathered`].
    pub fn reply_units(self, head: &(impl IntoBytes + Immutable), body: BufList) {
        let is_whole = body.len().is_multiple_of(UNIT_BYTES);
        let layout = if is_whole { BodyLayout::Units } else { BodyLayout::Plain };
        self.reply_as(head.as_bytes(), body, layout);
    }

    fn reply_as(mut self, head: &[u8], body: BufList, layout: BodyLayout) {
        assert!(body.len() <= BODY_MAX_BYTES, "a reply of {} bytes is too long", body.len());
        let reply = self.request.reply(head, body);
        self.answer(Frame { server_time: ServerTime::of(self.arrived.elapsed()), layout, ..reply });
    }

    /// Answers that the request was not carried out.
    pub fn refuse(mut self, refusal: Refusal) {
        self.answer(self.request.refused(refusal));
    }

    fn answer(&mut self, answer: Frame) {
        let origin = self.origin.take().expect("a request is answered once");
        self.held_bytes.update(|held| held - self.cost_bytes);
        if let Origin::Session(outbox) = &origin {
            outbox.release(self.request.thread, self.cost_bytes);
        }
        origin.answer(answer);
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if self.origin.is_some() {
            self.answer(self.request.refused(Code::Busy.into()));
        }
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").field("op", &self.op).finish_non_exhaustive()
    }
}
