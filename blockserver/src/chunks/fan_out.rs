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
use cairn_reactor::{Instant, Sleep, now, sleep};
use smallvec::{SmallVec, smallvec};
use tracing::debug;

use crate::{
    cluster::Cluster,
    disks::DiskList,
    meta::{Chunk, Closed, MetaClient},
};

/// If no replica answers, the calls time out after this many times the lag limit.
const ALL_SLOW_FACTOR: u32 = 6;
/// The disk's scheduler delays GC and checkpoints on purpose, so their lag limit is this many times
/// longer.
const BACKGROUND_FACTOR: u32 = 4;
/// A replica lags if it takes this much longer than the others, and several times as long.
const LAG: Duration = Duration::from_millis(10);

/// The replicas that failed, and how.
#[derive(Clone)]
pub struct ReplicaFailure(DiskList, pub CallError);

impl ReplicaFailure {
    /// Penalises the disks, or ends the epoch if the chunk has a newer owner.
    pub fn handle(&self, meta: &MetaClient, chunk: &Chunk) -> Result<(), Closed> {
        let (Self(disks, error), cluster) = (self, &meta.cluster);
        debug!(segment = %meta.id, chunk = %chunk.id, ?disks, %error, "a replica failed");
        match FailureCause::of(error, chunk.purpose) {
            FailureCause::NewerOwner => return Err(meta.close("a newer owner fenced its chunk")),
            FailureCause::Benign => {}
            FailureCause::Load => {
                // A shard has one copy, but the penalty holds for the worker's logs too.
                let copies = chunk.disks().len().max(if chunk.group.is_some() { 3 } else { 0 });
                let mut known = cluster.disks.borrow_mut();
                disks.iter().for_each(|&disk| known.penalise_if_dispensable(disk, copies));
            }
            FailureCause::Disk => {
                disks.iter().for_each(|&disk| cluster.disks.borrow_mut().note_failure(disk))
            }
        }
        Ok(())
    }
}

/// The cause of a replica's failure.
#[derive(Debug, PartialEq, Eq)]
enum FailureCause {
    /// A newer owner has fenced the chunk.
    NewerOwner,
    /// The replica takes no more appends, but its disk is not at fault.
    Benign,
    /// A full or overloaded disk has not failed, and must not cost the log a copy.
    Load,
    /// The disk, its server or the network. A path that corrupted one request may corrupt them all.
    Disk,
}

impl FailureCause {
    fn of(error: &CallError, purpose: ChunkPurpose) -> Self {
        match error {
            CallError::TimedOut if purpose != ChunkPurpose::Log => Self::Load,
            CallError::TimedOut | CallError::Unreachable => Self::Disk,
            CallError::Refused(refusal) => match refusal.code {
                Code::StaleEpoch => Self::NewerOwner,
                Code::Closed | Code::NoSuchChunk | Code::OutOfOrder => Self::Benign,
                Code::NoSpace | Code::Busy => Self::Load,
                _ => Self::Disk,
            },
        }
    }
}

/// One request in flight to all replicas of a chunk.
pub struct FanOut<R: Request> {
    calls: SmallVec<[(DiskId, Call<R>); 3]>,
    sent: Instant,
    lag_limit: Duration,
    /// When the latest answer came, and the timer for the remaining replicas' lag limit.
    answered: Option<(Instant, Sleep)>,
    failure: Option<ReplicaFailure>,
    pub laggard: Option<DiskId>,
}

impl<R: Request> FanOut<R> {
    pub fn start(
        cluster: &Cluster,
        chunk: &Chunk,
        request: impl Fn(DiskId) -> R,
        body: &SharedBody,
    ) -> Self {
        let factor = if chunk.purpose == ChunkPurpose::Log { 1 } else { BACKGROUND_FACTOR };
        let lag_limit = cluster.config.slow_replica_after * factor;
        let timeout = lag_limit * ALL_SLOW_FACTOR;
        let lag_limit = if chunk.needs_slow_disk.get() { timeout } else { lag_limit };
        let (sent, mut calls, mut failure) = (now(), SmallVec::new(), None);
        let (disks, fabric) = (cluster.disks.borrow(), &cluster.fabric);
        for &disk in chunk.disks.borrow().iter() {
            match disks.endpoint(disk) {
                Some(to) => {
                    calls.push((disk, fabric.call_shared(to, &request(disk), body, timeout)))
                }
                None => failure = Some(ReplicaFailure(smallvec![disk], CallError::Unreachable)),
            }
        }
        Self { calls, sent, lag_limit, answered: None, failure, laggard: None }
    }

    /// Ready once every replica has answered, or as soon as one has failed. It may be polled again.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), ReplicaFailure>> {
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
                    self.failure = Some(ReplicaFailure(smallvec![disk], error))
                }
            }
        }
        if self.failure.is_none()
            && !self.calls.is_empty()
            && let Some((_, lag_limit)) = &mut self.answered
            && Pin::new(lag_limit).poll(cx).is_ready()
        {
            let stragglers = self.calls.iter().map(|(disk, _)| *disk).collect();
            self.failure = Some(ReplicaFailure(stragglers, CallError::TimedOut));
        }
        match &self.failure {
            Some(failure) => Poll::Ready(Err(failure.clone())),
            None if self.calls.is_empty() => Poll::Ready(Ok(())),
            None => Poll::Pending,
        }
    }

    fn note_answer(&mut self, disk: DiskId) {
        let Some((latest, _)) = &mut self.answered else {
            self.answered = Some((now(), sleep(self.lag_limit)));
            return;
        };
        let lag = latest.elapsed();
        if self.calls.is_empty() && lag > LAG && lag > (*latest - self.sent) * 4 {
            self.laggard = Some(disk);
        }
        *latest = now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failure_causes_by_table() {
        use ChunkPurpose::{Cold, Log};
        let refused = |code: Code| CallError::Refused(code.into());
        for (error, purpose, expected) in [
            (refused(Code::StaleEpoch), Log, FailureCause::NewerOwner),
            (refused(Code::Closed), Log, FailureCause::Benign),
            (refused(Code::NoSpace), Log, FailureCause::Load),
            (refused(Code::Corrupt), Log, FailureCause::Disk),
            (refused(Code::DiskError), Cold, FailureCause::Disk),
            (CallError::TimedOut, Log, FailureCause::Disk),
            (CallError::TimedOut, Cold, FailureCause::Load),
            (CallError::Unreachable, Cold, FailureCause::Disk),
        ] {
            assert_eq!(FailureCause::of(&error, purpose), expected, "{error}, {purpose:?}");
        }
    }
}
