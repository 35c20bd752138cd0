//! Probes an RDMA fast path, and compares it with its TCP connection.
//!
//! The same thread of the peer answers both, and RDMA's timeout runs from TCP's answer. So a slow
//! or frozen peer, or a stall of this thread, never counts against the fast path.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::pending;
use std::rc::Rc;

use cairn_reactor::{Instant, now, sleep_until, timeout, timeout_at};

use super::decisions::{AdmissionTest, HealthMonitor, ProbeDecision, ProbeResult, TcpCause};
use super::manager::TransportManager;
use super::session::{FastPathSession, StopReason};
use super::{CallStats, FastPathContext};
use crate::channel::control::{Control, Ping};
use crate::metrics::METRICS;

/// One probe in this many is full-sized on a busy link. On an idle one, all are.
const FULL_SIZED_ONE_IN: u32 = 4;

/// Above 128 MB/s, a thread's probes are assumed to queue behind its own data.
const LOADED_BYTES_PER_US: u128 = 128;

const STALLED: &str = "RoCE has stalled: probes go unanswered, while TCP answers them";
const BLOCKED: &str = "RoCE packets do not get through in time, while TCP's do; check that the path \
                       carries UDP port 4791 and full-sized packets, and is not paused";
const SLOWER: &str = "RoCE answers probes more slowly than TCP does";
const BREACH: &str = "calls over RoCE exceed `rdma.latency_max`, while TCP answers promptly";
const RAISED: &str = "the latency stays above its baseline, so the link draws another path";
const FAILBACK: &str = "the link tries its own ports again";

/// Probes the fast paths of one connection.
pub(super) struct Prober {
    context: Rc<FastPathContext>,
    stats: Rc<CallStats>,
    monitor: HealthMonitor,
    /// The link's reserved turn. An urgent probe leaves it reserved, so that turns do not pile up.
    turn: Instant,
    may_redraw_at: Instant,
    /// The time of the last probe, and the thread's [`FastPathContext::moved_bytes`] then.
    probed: Cell<(Instant, u64)>,
}

impl Prober {
    pub(super) fn new(manager: &TransportManager) -> Self {
        let (context, stats) = (manager.context.clone(), manager.stats.clone());
        let probed = Cell::new((now(), context.moved_bytes.get()));
        let monitor = HealthMonitor::default();
        Self { context, stats, monitor, turn: now(), may_redraw_at: now(), probed }
    }

    async fn probe(
        &self,
        session: &mut FastPathSession<'_>,
        full_sized: bool,
    ) -> Result<ProbeResult, StopReason> {
        self.stats.urgent.set(false);
        let in_use = self.stats.used.take() && session.switched_at.is_some();
        let was_late = self.stats.was_late.take();
        if in_use {
            session.note_activity(was_late);
        }
        let (fast_path, began) = (session.connected.fast_path.clone(), now());
        let echo = fast_path.probe(full_sized);
        session.manager.send(Control::Ping(Ping { in_use, was_late })).await?;
        session.wait_or_pong(pending::<()>()).await?;
        let tcp = began.elapsed();
        let echoed_at = session.wait(timeout(self.context.probing.timeout, echo)).await?;
        let moved_bytes = self.context.moved_bytes.get();
        let (since, before) = self.probed.replace((now(), moved_bytes));
        let loaded =
            u128::from(moved_bytes - before) > since.elapsed().as_micros() * LOADED_BYTES_PER_US;
        let result =
            ProbeResult { tcp, rdma: echoed_at.ok().map(|at| at - began), full_sized, loaded };
        self.stats.was_late.update(|was_late| was_late | result.was_late(&self.context.probing));
        METRICS.probes[usize::from(result.rdma.is_none())].inc();
        Ok(result)
    }

    /// Returns once a new fast path has passed enough probes to carry frames.
    pub(super) async fn admit(
        &self,
        session: &mut FastPathSession<'_>,
        is_returning: bool,
    ) -> Result<(), StopReason> {
        let (probing, mut admission) = (&self.context.probing, AdmissionTest::default());
        let successes = if is_returning { probing.successes } else { 0 };
        let mut full_sized = true;
        for nth in 1.. {
            let result = self.probe(session, full_sized).await?;
            match admission.evaluate(result, successes, probing) {
                Some(true) => break,
                Some(false) => {
                    let reason = if result.rdma.is_none() { BLOCKED } else { SLOWER };
                    return Err(StopReason::Leave(TcpCause::Failed, reason.into()));
                }
                None if result.rdma.is_none() || !is_returning => {}
                None => {
                    full_sized = nth % FULL_SIZED_ONE_IN == 0;
                    session.wait(sleep_until(self.context.take_probe_turn())).await?;
                }
            }
        }
        if is_returning {
            session.wait(sleep_until(self.context.take_return_turn())).await?;
        }
        Ok(())
    }

    /// Probes a fast path that is in use, until the link must leave it.
    pub(super) async fn watch(
        &mut self,
        session: &mut FastPathSession<'_>,
        leave_at: Option<Instant>,
    ) -> Result<Infallible, StopReason> {
        let (context, stats, mut nth) = (self.context.clone(), self.stats.clone(), 0);
        let leave = |cause, reason: &str| Err(StopReason::Leave(cause, reason.into()));
        self.monitor.begin_fast_path();
        stats.late_calls.take();
        while leave_at.is_none_or(|at| now() < at) {
            stats.breached.set(false);
            let used = stats.signal.until(|| stats.used.get());
            let is_idle =
                session.wait(timeout(context.probing.idle_interval, used)).await?.is_err();
            if self.turn <= now() {
                self.turn = context.take_probe_turn();
            }
            let urgent = stats.signal.until(|| stats.urgent.get());
            let _ = session.wait(timeout_at(self.turn, urgent)).await?;
            nth = (nth + 1) % FULL_SIZED_ONE_IN;
            loop {
                let result = self.probe(session, is_idle || nth == 0).await?;
                let (breached, may_redraw) = (stats.breached.get(), now() >= self.may_redraw_at);
                match self.monitor.evaluate(result, breached, may_redraw, &context.probing) {
                    ProbeDecision::Stay => break,
                    ProbeDecision::Recheck => {}
                    ProbeDecision::Stalled => return leave(TcpCause::Failed, STALLED),
                    ProbeDecision::Breach => return leave(TcpCause::Failed, BREACH),
                    ProbeDecision::Redraw => {
                        self.may_redraw_at = now() + context.probing.hold_down_max;
                        return leave(TcpCause::Redrawn, RAISED);
                    }
                }
            }
        }
        leave(TcpCause::Failback, FAILBACK)
    }
}
