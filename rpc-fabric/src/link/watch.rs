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
const LOOK_INTERVAL_MIN: Duration = Duration::from_millis(2);

/// The state of a link's channel. Any frame from the peer makes the channel healthy again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Down,
    Sound,
    /// A call ended without an answer. That alone proves nothing, since its handler may be slow.
    Doubted {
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

    pub(super) fn doubt(&self) {
        if self.health.get() == Health::Sound {
            let probe_at = now() + self.node.config().silence_timeout / 3;
            self.health.set(Health::Doubted { probe_at });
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

    pub(super) async fn watch(self: Rc<Self>) {
        loop {
            let alarm = self.alarm.get();
            let moved = self.alarm_moved.until(|| self.alarm.get() != alarm);
            match alarm {
                None => moved.await,
                Some(at) if timeout_at(at, moved).await.is_err() => self.look(at),
                Some(_) => {}
            }
        }
    }

    /// Compares deadlines with `due`, since the reactor has handled all that arrived before then.
    /// After a stall of this thread the clock is later, which must not count against the peer.
    fn look(&self, due: Instant) {
        self.alarm.set(None);
        let expired =
            self.calls.borrow_mut().fail(CallError::TimedOut, now(), |deadline| deadline <= due);
        if expired > 0 {
            METRICS.calls_timed_out.inc_by(expired);
            self.doubt();
        }
        match self.health.get() {
            Health::Doubted { probe_at } if probe_at <= due => {
                let dead_at = now() + self.node.config().silence_timeout * 2 / 3;
                self.health.set(Health::Probed { dead_at });
                self.probe_due.set(true);
                self.has_work.wake();
                self.set_alarm(dead_at);
            }
            Health::Probed { dead_at } if dead_at <= due => self.declare_dead(),
            Health::Doubted { probe_at: at } | Health::Probed { dead_at: at } => self.set_alarm(at),
            Health::Down | Health::Sound | Health::Dead => {}
        }
        if let Some(deadline) = self.calls.borrow().next_deadline() {
            self.set_alarm(deadline.max(now() + LOOK_INTERVAL_MIN));
        }
        if self.transport.get() == Some(Transport::Rdma) {
            self.look_for_overdue(due);
        }
    }

    /// Each call triggers one probe at most, since its handler may take long.
    fn look_for_overdue(&self, due: Instant) {
        let (calls, patience) = (self.calls.borrow(), self.means.rules.timeout);
        let until = self.checked_until.get().max(due - patience);
        if calls.oldest_after(self.checked_until.replace(until)).is_some_and(|at| at <= until) {
            self.vitals.alarm();
        }
        if let Some(next) = calls.oldest_after(until) {
            self.set_alarm((next + patience).max(now() + patience));
        }
    }
}
