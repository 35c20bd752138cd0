//! Reads one range from several replicas at once. Starting another read cancels none.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use cairn_fabric::{Call, CallError, Units};
use cairn_protocol::wire::{Class, Fetch, Readers, Replica};
use cairn_reactor::{BufList, Sleep};
use smallvec::SmallVec;

use crate::{
    cluster::Cluster,
    disks::ReadFailure,
    latency::{self, ReadTimer},
};

struct ReplicaRead {
    replica: Replica,
    /// `None` if the disk has no address.
    call: Option<Call<Fetch>>,
    /// Background reads wait behind others on purpose, so they are not timed.
    timer: Option<ReadTimer>,
}

/// The reads in flight for one range of a chunk.
pub struct InFlightReads<'a> {
    cluster: &'a Cluster,
    fetch: Fetch,
    limit: Duration,
    reads: SmallVec<[ReplicaRead; 1]>,
}

impl<'a> InFlightReads<'a> {
    /// Each replica that is started is sent `fetch`, and gets `limit` to answer.
    pub fn new(cluster: &'a Cluster, fetch: Fetch, limit: Duration) -> Self {
        Self { cluster, fetch, limit, reads: SmallVec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.reads.is_empty()
    }

    pub fn start(&mut self, replica: Replica) {
        let (cluster, Fetch { length_bytes, priority, .. }) = (self.cluster, self.fetch);
        let (disks, fetch) = (cluster.disks.borrow(), Fetch { replica, ..self.fetch });
        let to = cluster.read_endpoint(&fetch);
        let call = to.map(|to| cluster.fabric.call(to, &fetch, BufList::new(), self.limit));
        let stats = disks.stats(replica.disk).filter(|_| priority.class() == Class::Foreground);
        let steps = latency::size_steps(length_bytes.max(priority.part_cost));
        let timer = stats.map(|stats| stats.begin(steps));
        self.reads.push(ReplicaRead { replica, call, timer });
    }

    /// The next answer, or `None` if the timer fires first.
    pub async fn next(
        &mut self,
        timer: &mut Sleep,
    ) -> Option<(Replica, Result<Units, ReadFailure>)> {
        poll_fn(|cx| match self.poll(cx) {
            Some(answer) => Poll::Ready(Some(answer)),
            None => Pin::new(&mut *timer).poll(cx).map(|()| None),
        })
        .await
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Option<(Replica, Result<Units, ReadFailure>)> {
        let (nth, result) =
            self.reads.iter_mut().enumerate().find_map(|(nth, read)| {
                match read.call.as_mut().map(|call| Pin::new(call).poll(cx)) {
                    Some(Poll::Pending) => None,
                    Some(Poll::Ready(result)) => Some((nth, result)),
                    None => Some((nth, Err(CallError::Unreachable))),
                }
            })?;
        let ReplicaRead { replica, timer, call } = self.reads.swap_remove(nth);
        match (timer, &result) {
            (Some(timer), Ok((fetched, _))) => {
                self.cluster.hedging.note_time(timer.answered(fetched.waiting));
            }
            (Some(timer), Err(CallError::TimedOut)) => timer.unanswered(),
            _ => {}
        }
        let readers = match &result {
            Ok((fetched, _)) => Some(fetched.readers).filter(|it| !it.threads().is_empty()),
            // The thread may no longer be a reader of the disk. The disk's own lists them again.
            Err(_) => Some(Readers::default()),
        };
        if let Some(readers) = readers {
            self.cluster.disks.borrow_mut().set_readers(replica.disk, readers);
        }
        let outcome = match result {
            Ok((_, bytes)) if bytes.len() == self.fetch.length_bytes as usize => {
                Ok(Units::new(bytes, call.is_some_and(|call| call.is_gathered())))
            }
            Ok(_) => Err(ReadFailure::Unanswered),
            Err(error) => {
                Err(self.cluster.disks.borrow_mut().classify_failure(replica.disk, &error))
            }
        };
        Some((replica, outcome))
    }
}

impl Drop for InFlightReads<'_> {
    fn drop(&mut self) {
        self.reads.drain(..).filter_map(|read| read.timer).for_each(ReadTimer::unanswered);
    }
}
