//! Reads one range from several replicas at once. Starting another read cancels none.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use cairn_fabric::{Call, CallError, Units};
use cairn_protocol::wire::{Class, Fetch, Replica};
use cairn_reactor::{BufList, Sleep};
use smallvec::SmallVec;

use super::{Segment, fetch::Miss};
use crate::latency::{self, Timing};

struct Leg {
    replica: Replica,
    /// `None` if the disk has no address.
    call: Option<Call<Fetch>>,
    /// Background reads wait behind others on purpose, so they are not timed.
    timing: Option<Timing>,
}

/// The reads in flight for one range of a chunk.
pub struct Race<'a> {
    segment: &'a Segment,
    fetch: Fetch,
    limit: Duration,
    legs: SmallVec<[Leg; 1]>,
}

impl<'a> Race<'a> {
    /// Each replica that is started is sent `fetch`, and gets `limit` to answer.
    pub fn new(segment: &'a Segment, fetch: Fetch, limit: Duration) -> Self {
        Self { segment, fetch, limit, legs: SmallVec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.legs.is_empty()
    }

    pub fn start(&mut self, replica: Replica) {
        let (shard, Fetch { length_bytes, priority, .. }) = (&self.segment.shard, self.fetch);
        let (disks, fetch) = (shard.disks.borrow(), Fetch { replica, ..self.fetch });
        let to = disks.endpoint(replica.disk);
        let call = to.map(|to| shard.fabric.call(to, &fetch, BufList::new(), self.limit));
        let gauge = disks.gauge(replica.disk).filter(|_| priority.class() == Class::Foreground);
        let units = latency::units(length_bytes.max(priority.part_cost));
        self.legs.push(Leg { replica, call, timing: gauge.map(|gauge| gauge.begin(units)) });
    }

    /// The next answer, or `None` if the timer fires first.
    pub async fn next(&mut self, alarm: &mut Sleep) -> Option<(Replica, Result<Units, Miss>)> {
        poll_fn(|cx| match self.poll(cx) {
            Some(answer) => Poll::Ready(Some(answer)),
            None => Pin::new(&mut *alarm).poll(cx).map(|()| None),
        })
        .await
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Option<(Replica, Result<Units, Miss>)> {
        let (nth, result) = self.legs.iter_mut().enumerate().find_map(|(nth, leg)| {
            match leg.call.as_mut().map(|call| Pin::new(call).poll(cx)) {
                Some(Poll::Pending) => None,
                Some(Poll::Ready(result)) => Some((nth, result)),
                None => Some((nth, Err(CallError::Unreachable))),
            }
        })?;
        let Leg { replica, timing, call } = self.legs.swap_remove(nth);
        match (timing, &result) {
            (Some(timing), Ok((fetched, _))) => {
                self.segment.shard.hedging.note_time(timing.answered(fetched.waiting));
            }
            (Some(timing), Err(CallError::TimedOut)) => timing.unanswered(),
            _ => {}
        }
        let outcome = match result {
            Ok((_, bytes)) if bytes.len() == self.fetch.length_bytes as usize => {
                Ok(Units::new(bytes, call.is_some_and(|call| call.came_apart())))
            }
            Ok(_) => Err(Miss::Unanswered),
            Err(error) => Err(self.segment.judge(replica.disk, &error)),
        };
        Some((replica, outcome))
    }
}

impl Drop for Race<'_> {
    fn drop(&mut self) {
        self.legs.drain(..).filter_map(|leg| leg.timing).for_each(Timing::unanswered);
    }
}
