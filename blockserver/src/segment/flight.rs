//! Sends one request to every replica of a chunk, and classifies their failures.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use cairn_fabric::{Call, CallError, SharedBody};
use cairn_protocol::{
    DiskId,
    pb::ChunkPurpose,
    wire::{Code, Request},
};
use cairn_reactor::{Buf, Instant, Sleep, now, sleep};
use smallvec::SmallVec;
use tracing::debug;

use super::{Closed, Segment, layout::Chunk};
use crate::disks::DiskList;

/// If no replica answers, the calls time out after this many times the lag limit.
const ALL_SLOW_FACTOR: u32 = 6;
/// The disk's scheduler delays GC and checkpoints on purpose, so their lag limit is this many times
/// longer.
const BACKGROUND_FACTOR: u32 = 4;
/// A replica lags if it takes this much longer than the others, and several times as long.
const LAG: Duration = Duration::from_millis(10);

/// The replicas that failed, and how.
pub type Failure = (DiskList, CallError);

/// The cause of a replica's failure.
#[derive(Debug, PartialEq, Eq)]
enum Blame {
    /// A newer owner has fenced the chunk.
    Epoch,
    /// The replica takes no more appends, but its disk is not at fault.
    Nobody,
    /// A full or overloaded disk has not failed, and must not cost the log a copy.
    Load,
    /// The disk, its server or the network. A path that corrupted one request may corrupt them all.
    Disk,
}

impl Blame {
    fn of(error: &CallError, purpose: ChunkPurpose) -> Self {
        match error {
            CallError::TimedOut if purpose != ChunkPurpose::Log => Self::Load,
            CallError::TimedOut | CallError::Unreachable => Self::Disk,
            CallError::Refused(refusal) => match refusal.code {
                Code::StaleEpoch => Self::Epoch,
                Code::Closed | Code::NoSuchChunk | Code::OutOfOrder => Self::Nobody,
                Code::NoSpace | Code::Busy => Self::Load,
                _ => Self::Disk,
            },
        }
    }
}

/// One request in flight to all replicas of a chunk.
pub struct Flight<R: Request> {
    calls: SmallVec<[(DiskId, Call<R>); 3]>,
    sent: Instant,
    allowance: Duration,
    /// When the latest answer came, and the timer for the remaining replicas' lag limit.
    answered: Option<(Instant, Sleep)>,
    failure: Option<Failure>,
    pub laggard: Option<DiskId>,
}

impl<R: Request> Flight<R> {
    /// Ready once every replica has answered, or as soon as one has failed. It may be polled again.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        let mut nth = 0;
        while self.failure.is_none() && nth < self.calls.len() {
            let (disk, call) = &mut self.calls[nth];
            let disk = *disk;
            match Pin::new(call).poll(cx) {
                Poll::Pending => nth += 1,
                Poll::Ready(Ok(_)) => {
                    drop(self.calls.swap_remove(nth));
                    self.note_answer(disk);
                }
                Poll::Ready(Err(error)) => {
                    self.failure = Some((DiskList::from_elem(disk, 1), error))
                }
            }
        }
        if self.failure.is_none()
            && !self.calls.is_empty()
            && let Some((_, allowance)) = &mut self.answered
            && Pin::new(allowance).poll(cx).is_ready()
        {
            let stragglers = self.calls.iter().map(|(disk, _)| *disk).collect();
            self.failure = Some((stragglers, CallError::TimedOut));
        }
        match &self.failure {
            Some(failure) => Poll::Ready(Err(failure.clone())),
            None if self.calls.is_empty() => Poll::Ready(Ok(())),
            None => Poll::Pending,
        }
    }

    fn note_answer(&mut self, disk: DiskId) {
        let Some((latest, _)) = &mut self.answered else {
            self.answered = Some((now(), sleep(self.allowance)));
            return;
        };
        let lag = latest.elapsed();
        if self.calls.is_empty() && lag > LAG && lag > (*latest - self.sent) * 4 {
            self.laggard = Some(disk);
        }
        *latest = now();
    }
}

impl Segment {
    pub(super) fn fan_out<R: Request>(
        &self,
        chunk: &Chunk,
        request: impl Fn(DiskId) -> R,
        body: &SharedBody,
    ) -> Flight<R> {
        let factor = if chunk.purpose == ChunkPurpose::Log { 1 } else { BACKGROUND_FACTOR };
        let allowance = self.config().slow_replica_after * factor;
        let patience = allowance * ALL_SLOW_FACTOR;
        let mut flight = Flight {
            calls: SmallVec::new(),
            sent: now(),
            allowance: if chunk.needs_slow_disk.get() { patience } else { allowance },
            answered: None,
            failure: None,
            laggard: None,
        };
        let (disks, fabric) = (self.shard.disks.borrow(), &self.shard.fabric);
        for &disk in chunk.disks.borrow().iter() {
            match disks.endpoint(disk) {
                Some(to) => flight
                    .calls
                    .push((disk, fabric.call_shared(to, &request(disk), body, patience))),
                None => {
                    flight.failure = Some((DiskList::from_elem(disk, 1), CallError::Unreachable))
                }
            }
        }
        flight
    }

    /// Sends a request to every replica, and returns whether all of them carried it out.
    pub(super) async fn on_all<R: Request>(
        &self,
        chunk: &Chunk,
        request: impl Fn(DiskId) -> R,
        body: &Buf,
    ) -> Result<bool, Closed> {
        let mut flight = self.fan_out(chunk, request, &body.clone().into());
        match std::future::poll_fn(|cx| flight.poll(cx)).await {
            Ok(()) => Ok(true),
            Err(failure) => self.blame(chunk, &failure).map(|()| false),
        }
    }

    /// Acts on a failure: penalises the disks, or closes the segment if it has a newer owner.
    pub(super) fn blame(&self, chunk: &Chunk, (disks, error): &Failure) -> Result<(), Closed> {
        debug!(segment = %self.id, chunk = %chunk.id, ?disks, %error, "a replica failed");
        match Blame::of(error, chunk.purpose) {
            Blame::Epoch => return Err(self.close("a newer owner fenced its chunk")),
            Blame::Nobody => {}
            Blame::Load => {
                // A shard has one copy, but the penalty holds for the worker's logs too.
                let copies = chunk.disks().len().max(if chunk.group.is_some() { 3 } else { 0 });
                let mut known = self.shard.disks.borrow_mut();
                disks.iter().for_each(|&disk| known.penalise_if_dispensable(disk, copies));
            }
            Blame::Disk => {
                disks.iter().for_each(|&disk| self.shard.disks.borrow_mut().note_failure(disk))
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blame_by_table() {
        use ChunkPurpose::{Cold, Log};
        let refused = |code: Code| CallError::Refused(code.into());
        for (error, purpose, expected) in [
            (refused(Code::StaleEpoch), Log, Blame::Epoch),
            (refused(Code::Closed), Log, Blame::Nobody),
            (refused(Code::NoSpace), Log, Blame::Load),
            (refused(Code::Corrupt), Log, Blame::Disk),
            (refused(Code::DiskError), Cold, Blame::Disk),
            (CallError::TimedOut, Log, Blame::Disk),
            (CallError::TimedOut, Cold, Blame::Load),
            (CallError::Unreachable, Cold, Blame::Disk),
        ] {
            assert_eq!(Blame::of(&error, purpose), expected, "{error}, {purpose:?}");
        }
    }
}
