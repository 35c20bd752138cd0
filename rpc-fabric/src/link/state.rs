//! A link's calls and its timer. The timer times calls out, triggers a probe of the fast path for
//! overdue calls, and detects a connection that has died silently.

use std::cell::{Cell, OnceCell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cairn_protocol::Endpoint;
use cairn_protocol::stats::{Meter, Stage};
use cairn_protocol::wire::Op;
use cairn_reactor::{Instant, now, timeout_at};
use futures_util::future::{Either, select};

use super::table::{CallError, CallId, CallTable, EndedCall};
use crate::Transport;
use crate::channel::{ChannelError, Ended};
use crate::failover::{CallStats, FastPathContext};
use crate::frame::Frame;
use crate::metrics::METRICS;
use crate::node_state::NodeState;
use crate::sync::Signal;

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

/// What a link shares with the futures of its calls: the calls, and the state of their channel.
pub(crate) struct LinkState {
    pub(super) node: Arc<NodeState>,
    pub(super) context: Rc<FastPathContext>,
    pub(super) peer: Endpoint,
    /// `None` without a channel.
    pub(crate) transport: Cell<Option<Transport>>,
    pub(super) calls: RefCell<CallTable>,
    /// One for the calls to the peer's BlockServer, and one for the calls to its ChunkServer.
    meters: [OnceCell<Arc<Meter>>; 2],
    pub(super) stats: Rc<CallStats>,
    /// Overdue calls that were made up to this time have already triggered a probe.
    checked_until: Cell<Instant>,
    pub(super) health: Cell<Health>,
    pub(super) called: Signal,
    pub(super) probe_due: Cell<bool>,
    /// When the timer next checks the calls' deadlines and the link's health.
    alarm: Cell<Option<Instant>>,
    alarm_moved: Signal,
    pub(super) has_work: Signal,
    died: Signal,
}

impl LinkState {
    pub(super) fn new(context: &Rc<FastPathContext>, peer: Endpoint) -> Self {
        Self {
            node: context.node.clone(),
            context: context.clone(),
            peer,
            transport: Cell::new(None),
            calls: RefCell::default(),
            meters: Default::default(),
            stats: CallStats::new(peer.address.to_string()),
            checked_until: Cell::new(now()),
            health: Cell::new(Health::Down),
            called: Signal::default(),
            probe_due: Cell::new(false),
            alarm: Cell::new(None),
            alarm_moved: Signal::default(),
            has_work: Signal::default(),
            died: Signal::default(),
        }
    }

    pub(super) fn submit(&self, request: Frame, timeout: Duration) -> Option<CallId> {
        let (now, room_bytes) = (now(), self.node.config.queued_bytes_max);
        let deadline = now + timeout;
        self.note_bytes(request.body.len());
        let Some(id) = self.calls.borrow_mut().insert(request, now, deadline, room_bytes) else {
            METRICS.calls_overflowed.inc();
            return None;
        };
        self.set_alarm(deadline);
        if self.transport.get() == Some(Transport::Rdma) {
            self.stats.note_call();
            self.set_alarm(now + self.context.probing.timeout);
        }
        self.has_work.wake_after_turn();
        self.called.wake();
        Some(id)
    }

    #[inline]
    pub(super) fn note_bytes(&self, bytes: usize) {
        if self.transport.get() == Some(Transport::Rdma) {
            self.context.moved_bytes.update(|moved| moved + bytes as u64);
        }
    }

    pub(super) fn set_transport(&self, transport: Option<Transport>) {
        self.transport.replace(transport).inspect(|&old| METRICS.traffic(old).links.dec());
        transport.inspect(|&new| METRICS.traffic(new).links.inc());
    }

    pub(super) fn fail_calls(&self) {
        let failed = self.calls.borrow_mut().fail(CallError::Unreachable, now(), |_| true);
        METRICS.calls_unreachable.inc_by(failed);
    }

    /// Adds a call that has ended to the link's stats.
    #[inline]
    pub(super) fn count(&self, &EndedCall { op, timing, ref outcome }: &EndedCall) {
        // The time of other requests depends on their work, and says nothing about the server.
        let chunks = match Op::from_number(op) {
            Some(Op::Read | Op::Write) => false,
            Some(Op::Fetch | Op::Append) => true,
            _ => return,
        };
        let slow_after = self.node.config.slow_call_after;
        match outcome {
            None if timing.total() < slow_after => return,
            Some(Ok(_)) if self.transport.get() == Some(Transport::Rdma) => {
                self.stats
                    .note_answer(timing.at(Stage::Network) > self.context.probing.latency_max);
            }
            _ => {}
        }
        let make = || self.node.reports.meter(self.peer.address, chunks);
        let meter = self.meters[usize::from(chunks)].get_or_init(make);
        meter.record(timing, matches!(outcome, Some(Err(_))), slow_after);
    }

    /// Has the channel send a probe, which any living peer answers.
    pub(super) fn probe_peer(&self) {
        self.probe_due.set(true);
        self.has_work.wake();
    }

    /// Under steady load the alarm is already earlier, and a call costs no timer.
    fn set_alarm(&self, at: Instant) {
        if self.alarm.get().is_none_or(|alarm| at < alarm) {
            self.alarm.set(Some(at));
            self.alarm_moved.wake();
        }
    }

    pub(super) fn note_unanswered(&self) {
        if self.health.get() == Health::Healthy {
            let probe_at = now() + self.node.config.silence_timeout / 3;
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

    pub(super) async fn until_dead(&self, work: impl Future<Output = Ended>) -> Ended {
        let dead = self.died.until(|| self.health.get() == Health::Dead);
        match select(pin!(work), pin!(dead)).await {
            Either::Left((ended, _)) => ended,
            Either::Right(_) => Err(ChannelError::Silent),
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
                let dead_at = now() + self.node.config.silence_timeout * 2 / 3;
                self.health.set(Health::Probed { dead_at });
                self.probe_peer();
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

impl Drop for LinkState {
    fn drop(&mut self) {
        self.set_transport(None);
    }
}
