//! A namespace's requests, split into commands. A buffer is held until its commands complete.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::time::Duration;
use std::{io, mem};

use cairn_reactor::disk::device::{Command, Reply};
use cairn_reactor::{Buf, BufMut};
use slab::Slab;

use crate::controller::{Controller, Operation, Pair};
use crate::metrics::METRICS;
use crate::registry::TICK;
use crate::shape::{self, Shape};

/// The most commands in flight. SPDK allocates requests for four times as many.
const DEPTH: usize = 128;
/// When the pool is low on space, buffers come from the heap, which a controller cannot reach.
/// Their data is copied through bounce buffers. Each queue owns its own, so it always makes
/// progress.
const RELAYS: usize = 16;
const RELAY_BYTES: usize = 64 << 10;

/// One request of the reactor, which may take several commands.
struct Request {
    /// For a write or a discard, what is still to be submitted.
    command: Command,
    /// How much of a read has been submitted.
    read_bytes: usize,
    /// Its commands in flight, plus one while it has more to submit.
    holds: usize,
    result: io::Result<()>,
    reply: Reply,
}

/// The memory that a command in flight uses, besides its request's buffer.
enum Memory {
    None,
    Written(Buf),
    Relay(BufMut),
    /// The bytes are copied to this range of the request's buffer afterwards.
    ReadRelay(BufMut, std::ops::Range<usize>),
}

/// A command that the controller has yet to complete.
struct Flight {
    request: usize,
    memory: Memory,
    /// The tick in which it was submitted.
    began: u64,
}

/// A namespace's request queue. It must end in [`Self::into_pair`] or [`Self::abandon`].
pub(crate) struct Queue {
    pair: Pair,
    requests: Slab<Request>,
    /// The requests that have commands left to submit, oldest first.
    waiting: VecDeque<usize>,
    flights: Slab<Flight>,
    relays: Vec<BufMut>,
    completions: Vec<(usize, u16)>,
    ticks: u64,
}

/// `None` if the pinned region has no room for a queue's bounce buffers.
pub(crate) fn relays() -> Option<Vec<BufMut>> {
    (0..RELAYS).map(|_| BufMut::pinned(RELAY_BYTES)).collect()
}

impl Queue {
    pub fn new(pair: Pair, relays: Vec<BufMut>) -> Self {
        Self {
            pair,
            requests: Slab::new(),
            waiting: VecDeque::new(),
            flights: Slab::with_capacity(DEPTH),
            relays,
            completions: Vec::new(),
            ticks: 0,
        }
    }

    pub fn controller(&self) -> &Controller {
        &self.pair.controller
    }

    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn push(&mut self, command: Command, reply: Reply) {
        let Shape { has_volatile_cache, can_deallocate, .. } = self.pair.shape;
        match command {
            Command::Flush if !has_volatile_cache => reply.send(Ok(None)),
            Command::Discard { .. } if !can_deallocate => reply.send(Ok(None)),
            command => {
                let request = Request { command, read_bytes: 0, holds: 1, result: Ok(()), reply };
                self.waiting.push_back(self.requests.insert(request));
                self.feed();
            }
        }
    }

    /// Replies to the requests that have completed, and submits waiting commands.
    pub fn poll(&mut self) {
        if self.flights.is_empty() {
            return;
        }
        let mut completions = mem::take(&mut self.completions);
        self.pair.poll(&mut completions);
        for (tag, status) in completions.drain(..) {
            self.land(tag, shape::outcome(status));
        }
        self.completions = completions;
        self.feed();
    }

    /// Fails the controller if a command has taken longer than `timeout`. Time is counted in calls,
    /// so that a process that was stopped for a while does not fail its disks.
    pub fn tick(&mut self, timeout: Duration) {
        self.ticks += 1;
        let oldest = self.flights.iter().map(|(_, flight)| flight.began).min();
        let whole_ticks = oldest.map_or(0, |began| self.ticks - began - 1);
        if u128::from(whole_ticks) * TICK.as_millis() >= timeout.as_millis().max(1) {
            self.controller().fail(&format!("has not completed a command within {timeout:?}"));
        }
    }

    fn feed(&mut self) {
        while self.flights.len() < DEPTH
            && let Some(&key) = self.waiting.front()
        {
            let Some(is_last) = self.submit_next(key) else { return };
            if is_last || self.requests[key].result.is_err() {
                self.waiting.pop_front();
                self.release(key);
            }
        }
    }

    /// Submits a request's next command and returns whether that is its last. `None` if it must
    /// wait for a bounce buffer.
    fn submit_next(&mut self, key: usize) -> Option<bool> {
        let (shape, request) = (self.pair.shape, &mut self.requests[key]);
        let mut relay_for = |len: usize| {
            let (relay, len) = (self.relays.pop()?, len.min(RELAY_BYTES));
            METRICS.copied_bytes.inc_by(len as u64);
            Some((relay, len))
        };
        let (operation, at, len, memory, is_last) = match &mut request.command {
            Command::Read { offset, buf } => {
                let (start, at) = (request.read_bytes, *offset + request.read_bytes as u64);
                let len = shape.transfer_bytes(at, buf.len() - start);
                let (into, len, memory) = if buf.is_pinned() {
                    (buf[start..].as_mut_ptr(), len, Memory::None)
                } else {
                    let (mut relay, len) = relay_for(len)?;
                    (relay.as_mut_ptr(), len, Memory::ReadRelay(relay, start..start + len))
                };
                request.read_bytes += len;
                (Operation::Read(into), at, len, memory, request.read_bytes == buf.len())
            }
            Command::Write { offset, data, durable } => {
                let (part, at) = (data.iter().next().expect("a write is not empty"), *offset);
                let len = shape.transfer_bytes(at, part.len());
                let (from, len, memory) = if part.is_pinned() {
                    (part.as_ptr(), len, Memory::Written(part.clone()))
                } else {
                    let (mut relay, len) = relay_for(len)?;
                    relay[..len].copy_from_slice(&part[..len]);
                    (relay.as_ptr(), len, Memory::Relay(relay))
                };
                tracing::trace!(target: "buffers", address = ?from, bytes = len, "writing to a disk");
                data.advance(len);
                *offset += len as u64;
                (Operation::Write { from, durable: *durable }, at, len, memory, data.is_empty())
            }
            Command::Flush => (Operation::Flush, 0, 0, Memory::None, true),
            Command::Discard { offset, len: left } => {
                let (at, len) = (*offset, Shape::deallocation_bytes(*left));
                (*offset, *left) = (at + len as u64, *left - len as u64);
                METRICS.deallocated_bytes.inc_by(len as u64);
                (Operation::Deallocate, at, len, Memory::None, *left == 0)
            }
        };
        request.holds += 1;
        let tag = self.flights.insert(Flight { request: key, memory, began: self.ticks });
        // SAFETY: the bytes are pinned, and belong to the command or to its request. Both live
        // until `complete`, which follows the completion, or until `abandon`.
        if let Err(error) = unsafe { self.pair.submit(tag, operation, at, len) } {
            self.land(tag, Err(error));
        }
        Some(is_last)
    }

    fn land(&mut self, tag: usize, result: io::Result<()>) {
        let flight = self.flights.remove(tag);
        let request = &mut self.requests[flight.request];
        match flight.memory {
            Memory::None | Memory::Written(_) => {}
            Memory::Relay(relay) => self.relays.push(relay),
            Memory::ReadRelay(relay, range) => {
                let Command::Read { buf, .. } = &mut request.command else { unreachable!() };
                buf[range.clone()].copy_from_slice(&relay[..range.len()]);
                self.relays.push(relay);
            }
        }
        if request.result.is_ok() {
            request.result = result;
        }
        self.release(flight.request);
    }

    fn release(&mut self, key: usize) {
        self.requests[key].holds -= 1;
        if self.requests[key].holds == 0 {
            let Request { command, result, reply, .. } = self.requests.remove(key);
            reply.send(result.map(|()| filled_by(command)));
        }
    }

    pub fn into_pair(self) -> Pair {
        assert!(self.is_idle(), "a controller still has buffers");
        self.pair
    }

    /// Fails every request at once, but keeps the buffers from reuse until the failed controller
    /// can no longer reach them.
    pub fn abandon(self, cause: &str) {
        let mut buffers = Vec::new();
        for (_, flight) in self.flights {
            buffers.extend(match flight.memory {
                Memory::None => None,
                Memory::Written(buf) => Some(buf),
                Memory::Relay(relay) | Memory::ReadRelay(relay, _) => Some(relay.freeze()),
            });
        }
        for (_, request) in self.requests {
            buffers.extend(filled_by(request.command));
            request.reply.send(Err(io::Error::other(cause)));
        }
        self.pair.abandon(buffers);
    }
}

fn filled_by(command: Command) -> Option<Buf> {
    match command {
        Command::Read { buf, .. } => Some(buf.freeze()),
        _ => None,
    }
}
