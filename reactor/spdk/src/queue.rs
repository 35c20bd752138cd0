//! A namespace's requests, split into commands. A buffer is held until its commands complete.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::time::Duration;
use std::{io, mem};

use cairn_reactor::disk::device::{Command, Reply};
use cairn_reactor::{Buf, BufMut};
use slab::Slab;

use crate::caps::{self, NamespaceCaps};
use crate::controller::{Controller, Operation, QueuePair};
use crate::metrics::METRICS;
use crate::registry::TICK;

/// The most commands in flight. SPDK allocates requests for four times as many.
const DEPTH: usize = 128;
/// When the pool is low on space, buffers come from the heap, which a controller cannot reach.
/// Their data is copied through bounce buffers. Each queue owns its own, so it always makes
/// progress.
const BOUNCE_BUFS: usize = 16;
const BOUNCE_BYTES: usize = 64 << 10;

/// One request of the reactor, which may take several commands.
struct Request {
    /// For a write or a discard, what is still to be submitted.
    command: Command,
    /// How much of a read has been submitted.
    read_bytes: usize,
    /// Its commands in flight, plus one while it has more to submit.
    refs: usize,
    result: io::Result<()>,
    reply: Reply,
}

/// The memory that a command in flight uses, besides its request's buffer.
enum Memory {
    None,
    Written(Buf),
    WriteBounce(BufMut),
    /// The bytes are copied to this range of the request's buffer afterwards.
    ReadBounce(BufMut, std::ops::Range<usize>),
}

/// A command that the controller has yet to complete.
struct InFlightCommand {
    request: usize,
    memory: Memory,
    /// The tick in which it was submitted.
    began: u64,
}

/// A namespace's request queue. It must end in [`Self::into_pair`] or [`Self::abandon`].
pub(crate) struct Queue {
    pair: QueuePair,
    requests: Slab<Request>,
    /// The requests that have commands left to submit, oldest first.
    waiting: VecDeque<usize>,
    in_flight: Slab<InFlightCommand>,
    bounce_bufs: Vec<BufMut>,
    completions: Vec<(usize, u16)>,
    ticks: u64,
}

/// `None` if the pinned region has no room for a queue's bounce buffers.
pub(crate) fn new_bounce_bufs() -> Option<Vec<BufMut>> {
    (0..BOUNCE_BUFS).map(|_| BufMut::pinned(BOUNCE_BYTES)).collect()
}

impl Queue {
    pub fn new(pair: QueuePair, bounce_bufs: Vec<BufMut>) -> Self {
        Self {
            pair,
            requests: Slab::new(),
            waiting: VecDeque::new(),
            in_flight: Slab::with_capacity(DEPTH),
            bounce_bufs,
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
        let NamespaceCaps { geometry, can_deallocate, .. } = self.pair.caps;
        match command {
            Command::Flush if !geometry.has_write_cache => reply.send(Ok(command)),
            Command::Discard { .. } if !can_deallocate => reply.send(Ok(command)),
            command => {
                let request = Request { command, read_bytes: 0, refs: 1, result: Ok(()), reply };
                self.waiting.push_back(self.requests.insert(request));
                self.submit_waiting();
            }
        }
    }

    /// Replies to the requests that have completed, and submits waiting commands.
    pub fn poll(&mut self) {
        if self.in_flight.is_empty() {
            return;
        }
        let mut completions = mem::take(&mut self.completions);
        self.pair.poll(&mut completions);
        for (tag, status) in completions.drain(..) {
            self.complete(tag, caps::decode_status(status));
        }
        self.completions = completions;
        self.submit_waiting();
    }

    /// Fails the controller if a command has taken longer than `timeout`. Time is counted in calls,
    /// so that a process that was stopped for a while does not fail its disks.
    pub fn tick(&mut self, timeout: Duration) {
        self.ticks += 1;
        let oldest = self.in_flight.iter().map(|(_, cmd)| cmd.began).min();
        let whole_ticks = oldest.map_or(0, |began| self.ticks - began - 1);
        if u128::from(whole_ticks) * TICK.as_millis() >= timeout.as_millis().max(1) {
            self.controller().fail(&format!("has not completed a command within {timeout:?}"));
        }
    }

    fn submit_waiting(&mut self) {
        while self.in_flight.len() < DEPTH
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
        let (caps, request) = (self.pair.caps, &mut self.requests[key]);
        let mut bounce_for = |len: usize| {
            let (bounce, len) = (self.bounce_bufs.pop()?, len.min(BOUNCE_BYTES));
            METRICS.copied_bytes.inc_by(len as u64);
            Some((bounce, len))
        };
        let (operation, at, len, memory, is_last) = match &mut request.command {
            Command::Read { offset, buf } => {
                let (start, at) = (request.read_bytes, *offset + request.read_bytes as u64);
                let len = caps.transfer_bytes(at, buf.len() - start);
                let (into, len, memory) = if buf.is_pinned() {
                    (buf[start..].as_mut_ptr(), len, Memory::None)
                } else {
                    let (mut bounce, len) = bounce_for(len)?;
                    (bounce.as_mut_ptr(), len, Memory::ReadBounce(bounce, start..start + len))
                };
                request.read_bytes += len;
                (Operation::Read(into), at, len, memory, request.read_bytes == buf.len())
            }
            Command::Write { offset, data, durable } => {
                let (part, at) = (data.iter().next().expect("a write is not empty"), *offset);
                let len = caps.transfer_bytes(at, part.len());
                let (from, len, memory) = if part.is_pinned() {
                    (part.as_ptr(), len, Memory::Written(part.clone()))
                } else {
                    let (mut bounce, len) = bounce_for(len)?;
                    bounce[..len].copy_from_slice(&part[..len]);
                    (bounce.as_ptr(), len, Memory::WriteBounce(bounce))
                };
                tracing::trace!(target: "buffers", address = ?from, bytes = len, "writing to a disk");
                data.advance(len);
                *offset += len as u64;
                (Operation::Write { from, durable: *durable }, at, len, memory, data.is_empty())
            }
            Command::Flush => (Operation::Flush, 0, 0, Memory::None, true),
            Command::Discard { offset, len: left } => {
                let (at, len) = (*offset, NamespaceCaps::deallocation_bytes(*left));
                (*offset, *left) = (at + len as u64, *left - len as u64);
                METRICS.deallocated_bytes.inc_by(len as u64);
                (Operation::Deallocate, at, len, Memory::None, *left == 0)
            }
        };
        request.refs += 1;
        let tag =
            self.in_flight.insert(InFlightCommand { request: key, memory, began: self.ticks });
        // SAFETY: the bytes are pinned, and belong to the command or to its request. Both live
        // until `complete`, which follows the completion, or until `abandon`.
        if let Err(error) = unsafe { self.pair.submit(tag, operation, at, len) } {
            self.complete(tag, Err(error));
        }
        Some(is_last)
    }

    fn complete(&mut self, tag: usize, result: io::Result<()>) {
        let cmd = self.in_flight.remove(tag);
        let request = &mut self.requests[cmd.request];
        match cmd.memory {
            Memory::None | Memory::Written(_) => {}
            Memory::WriteBounce(bounce) => self.bounce_bufs.push(bounce),
            Memory::ReadBounce(bounce, range) => {
                let Command::Read { buf, .. } = &mut request.command else { unreachable!() };
                buf[range.clone()].copy_from_slice(&bounce[..range.len()]);
                self.bounce_bufs.push(bounce);
            }
        }
        if request.result.is_ok() {
            request.result = result;
        }
        self.release(cmd.request);
    }

    fn release(&mut self, key: usize) {
        self.requests[key].refs -= 1;
        if self.requests[key].refs == 0 {
            let Request { command, result, reply, .. } = self.requests.remove(key);
            reply.send(result.map(|()| command));
        }
    }

    pub fn into_pair(self) -> QueuePair {
        assert!(self.is_idle(), "a controller still has buffers");
        self.pair
    }

    /// Fails every request at once, but keeps the buffers from reuse until the failed controller
    /// can no longer reach them.
    pub fn abandon(self, cause: &str) {
        let mut buffers = Vec::new();
        for (_, cmd) in self.in_flight {
            match cmd.memory {
                Memory::None => {}
                Memory::Written(buf) => buffers.push(buf),
                Memory::WriteBounce(buf) | Memory::ReadBounce(buf, _) => buffers.push(buf.freeze()),
            }
        }
        for (_, request) in self.requests {
            if let Command::Read { buf, .. } = request.command {
                buffers.push(buf.freeze());
            }
            request.reply.send(Err(io::Error::other(cause)));
        }
        self.pair.abandon(buffers);
    }
}
