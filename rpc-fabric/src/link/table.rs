//! A link's calls, from queueing until the caller takes the result. No I/O and no clock.

use std::collections::VecDeque;
use std::mem;
use std::task::{Poll, Waker};

use cairn_protocol::stats::Timing;
use cairn_protocol::wire::Refusal;
use cairn_reactor::Instant;
use slab::Slab;

use super::timing::{Timestamps, metered_op};
use crate::channel::BATCH_BYTES;
use crate::frame::Frame;

/// The low bits of a call's identifier are its slot, and the rest is a serial number.
const SLOT_BITS: u32 = 16;

/// Why a call ended without a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The peer refused the request. `Busy` may also mean that this link's queue is full.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// No connection could be made, or it broke. The request may yet take effect.
    #[error("the peer cannot be reached")]
    Unreachable,
    /// The request may yet take effect.
    #[error("the peer did not answer in time")]
    TimedOut,
}

/// Identifies a call on its link. The reply echoes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CallId(u64);

impl CallId {
    /// Names no call: serial numbers begin at 1.
    pub(super) const NONE: u64 = 0;

    fn slot(self) -> usize {
        usize::try_from(self.0 % (1 << SLOT_BITS)).expect("16 bits")
    }
}

enum Stage {
    Queued(Frame),
    Sent,
    Done(Result<Frame, CallError>, Timing),
}

/// A call that has been removed from the table.
pub(super) struct EndedCall {
    pub(super) op: u16,
    pub(super) timing: Timing,
    /// `None` if the call was still unanswered.
    pub(super) outcome: Option<Result<Frame, CallError>>,
}

struct Entry {
    id: CallId,
    stamps: Timestamps,
    deadline: Instant,
    stage: Stage,
    waker: Option<Waker>,
}

impl Entry {
    fn is_pending(&self) -> bool {
        !matches!(self.stage, Stage::Done(..))
    }

    /// Returns how many bytes this removes from the queue.
    fn finish(&mut self, outcome: Result<Frame, CallError>, now: Instant) -> usize {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
        let timing = self.stamps.timing(outcome.as_ref().ok(), now);
        match mem::replace(&mut self.stage, Stage::Done(outcome, timing)) {
            Stage::Queued(request) => request.cost_bytes(),
            _ => 0,
        }
    }
}

/// The queued, sent and finished calls of one link.
#[derive(Default)]
pub(super) struct CallTable {
    entries: Slab<Entry>,
    /// In the order of calling. Calls that have ended are skipped when they reach the front.
    queue: VecDeque<CallId>,
    queued_bytes: usize,
    serial: u64,
}

impl CallTable {
    /// `None` if there is no room.
    pub(super) fn insert(
        &mut self,
        mut request: Frame,
        now: Instant,
        deadline: Instant,
        queued_bytes_max: usize,
    ) -> Option<CallId> {
        if self.queued_bytes >= queued_bytes_max || self.entries.len() >= 1 << SLOT_BITS {
            return None;
        }
        // While the peer is frozen the queue does not advance, so ended calls would pile up in it.
        if self.queue.len() > 2 * self.entries.len() + 64 {
            self.queue.retain(|id| self.entries.get(id.slot()).is_some_and(|held| held.id == *id));
        }
        self.serial += 1;
        let id = CallId(self.serial << SLOT_BITS | self.entries.vacant_key() as u64);
        request.id = id.0;
        self.queued_bytes += request.cost_bytes();
        let stamps = Timestamps { op: metered_op(&request), submitted: now, sent: None };
        let stage = Stage::Queued(request);
        self.entries.insert(Entry { id, stamps, deadline, stage, waker: None });
        self.queue.push_back(id);
        Some(id)
    }

    pub(super) fn has_queued(&self) -> bool {
        self.queued_bytes > 0
    }

    pub(super) fn has_pending(&self) -> bool {
        !self.entries.is_empty() && self.pending().next().is_some()
    }

    fn pending(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().map(|(_, entry)| entry).filter(|entry| entry.is_pending())
    }

    fn find(&mut self, id: CallId) -> Option<&mut Entry> {
        self.entries.get_mut(id.slot()).filter(|entry| entry.id == id)
    }

    /// Moves the oldest requests to `batch`, and marks them as sent.
    pub(super) fn take_batch(&mut self, batch: &mut Vec<Frame>, now: Instant) {
        let mut batch_bytes = 0;
        while batch_bytes < BATCH_BYTES
            && let Some(id) = self.queue.pop_front()
        {
            if let Some(entry) = self.find(id).filter(|entry| entry.is_pending())
                && let Stage::Queued(request) = mem::replace(&mut entry.stage, Stage::Sent)
            {
                entry.stamps.sent = Some(now);
                batch_bytes += request.cost_bytes();
                batch.push(request);
            }
        }
        self.queued_bytes -= batch_bytes;
    }

    /// Finishes the call that `answer` names. An answer that nobody waits for is discarded.
    pub(super) fn answer(&mut self, answer: Frame, now: Instant) {
        if let Some(entry @ Entry { stage: Stage::Sent, .. }) = self.find(CallId(answer.id)) {
            entry.finish(Ok(answer), now);
        }
    }

    /// Fails the pending calls whose deadline is `due`, and counts them.
    pub(super) fn fail(
        &mut self,
        error: CallError,
        now: Instant,
        due: impl Fn(Instant) -> bool,
    ) -> u64 {
        let mut failed = 0;
        for (_, entry) in &mut self.entries {
            if entry.is_pending() && due(entry.deadline) {
                self.queued_bytes -= entry.finish(Err(error), now);
                failed += 1;
            }
        }
        failed
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.pending().map(|entry| entry.deadline).min()
    }

    /// The submission time of the oldest pending call that was submitted after `time`.
    pub(super) fn oldest_after(&self, time: Instant) -> Option<Instant> {
        self.pending().map(|entry| entry.stamps.submitted).filter(|&made| made > time).min()
    }

    /// Removes the call from the table once it has finished.
    pub(super) fn poll(&mut self, id: CallId, waker: &Waker) -> Poll<EndedCall> {
        let entry = &mut self.entries[id.slot()];
        if entry.is_pending() {
            match &mut entry.waker {
                Some(known) => known.clone_from(waker),
                None => entry.waker = Some(waker.clone()),
            }
            return Poll::Pending;
        }
        Poll::Ready(self.remove(id, || unreachable!("the call was not pending")))
    }

    #[inline]
    pub(super) fn remove(&mut self, id: CallId, now: impl FnOnce() -> Instant) -> EndedCall {
        let Entry { stamps, stage, .. } = self.entries.remove(id.slot());
        if let Stage::Queued(request) = &stage {
            self.queued_bytes -= request.cost_bytes();
        }
        let Stage::Done(outcome, timing) = stage else {
            return EndedCall { op: stamps.op, timing: stamps.timing(None, now()), outcome: None };
        };
        EndedCall { op: stamps.op, timing, outcome: Some(outcome) }
    }
}
