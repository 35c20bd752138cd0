//! A link's timer. It times calls out, triggers a probe of the fast path for overdue calls, and
//! detects a connection that has died silently.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use cairn_reactor::{Instant, now, timeout_at};
use futures_util::future::{Either, select};

use super::{CallError, Link};
use crate::Transport;
use crate::channel::ChannelError;
use crate::metrics::METRICS;

/// Each check scans all calls, so checks are at least this far apart.
const CHECK_INTERVAL_MIN: Duration = Duration::from_millis(2);

/// The state of a link's channel. Any frame from the peer makes the channel healthy again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Down,
    Healthy,
    /// A call ended without an answer. That alone proves nothing, since its handler may be slow.
    Unanswered {
        probe_at: Instant,
    },
    Probed {
        dead_at: Instant,
    },
    Dead,
}

impl Link {
    /// Under steady load the alarm is already earlier, and a call costs no timer.
    pub(super) fn set_alarm(&self, at: Instant) {
        if self.alarm.get().is_none_or(|alarm| at < alarm) {
            self.alarm.set(Some(at));
            self.alarm_moved.wake();
        }
    }

    pub(super) fn note_unanswered(&self) {
        if self.health.get() == Health::Healthy {
            let probe_at = now() + self.node.config().silence_timeout / 3;
            self.health.set(Health::Unanswered { probe_at });
            self.set_alarm(probe_at);
        }
    }

    /// Ends the channel, if there is one.
    pub(super) fn declare_dead(&self) {
        if self.health.get() != Health::Down {
            self.health.set(Health::Dead);
            self.died.wake();
        }
    }

    pub(super) async fn until_dead(
        &self,
        work: impl Future<Output = ChannelError>,
    ) -> ChannelError {
        let dead = self.died.until(|| self.health.get() == Health::Dead);
        match select(pin!(work), pin!(dead)).await {
            Either::Left((error, _)) => error,
            Either::Right(_) => ChannelError::Silent,
        }
    }

    pub(super) async fn run_timer(self: Rc<Self>) {
        loop {
            let alarm = self.alarm.get();
            let moved = self.alarm_moved.until(|| self.alarm.get() != alarm);
            match alarm {
                None => moved.await,
                Some(at) if timeout_at(at, moved).await.is_err() => self.check_deadlines(at),
                Some(_) => {}
            }
        }
    }

    /// Compares deadlines with `due`, since the reactor has handled all that arrived before then.
    /// After a stall of this thread the clock is later, which must not count against the peer.
    fn check_deadlines(&self, due: Instant) {
        self.alarm.set(None);
        let expired =
            self.calls.borrow_mut().fail(CallError::TimedOut, now(), |deadline| deadline <= due);
        if expired > 0 {
            METRICS.calls_timed_out.inc_by(expired);
            self.note_unanswered();
        }
        match self.health.get() {
            Health::Unanswered { probe_at } if probe_at <= due => {
                let dead_at = now() + self.node.config().silence_timeout * 2 / 3;
                self.health.set(Health::Probed { dead_at });
                self.probe_due.set(true);
                self.has_work.wake();
                self.set_alarm(dead_at);
            }
            Health::Probed { dead_at } if dead_at <= due => self.declare_dead(),
            Health::Unanswered { probe_at: at } | Health::Probed { dead_at: at } => {
                self.set_alarm(at)
            }
            Health::Down | Health::Healthy | Health::Dead => {}
        }
        if let Some(deadline) = self.calls.borrow().next_deadline() {
            self.set_alarm(deadline.max(now() + CHECK_INTERVAL_MIN));
        }
        if self.transport.get() == Some(Transport::Rdma) {
            self.probe_if_overdue(due);
        }
    }

    /// Each call triggers one probe at most, since its handler may take long.
    fn probe_if_overdue(&self, due: Instant) {
        let (calls, probe_after) = (self.calls.borrow(), self.context.probing.timeout);
        let until = self.checked_until.get().max(due - probe_after);
        if calls.oldest_after(self.checked_until.replace(until)).is_some_and(|at| at <= until) {
            self.stats.request_probe();
        }
        if let Some(next) = calls.oldest_after(until) {
            self.set_alarm((next + probe_after).max(now() + probe_after));
        }
    }
}
