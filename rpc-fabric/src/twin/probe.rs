//! Probes an RDMA fast path, and compares it with its TCP connection.
//!
//! The same thread of the peer answers both, and RDMA's timeout runs from TCP's answer. So a slow
//! or frozen peer, or a stall of this thread, never counts against the fast path.

use std::cell::Cell;
use std::convert::Infallible;
use std::future::pending;
use std::rc::Rc;

use cairn_reactor::{Instant, now, sleep_until, timeout, timeout_at};

use super::Means;
use super::control::{Control, Ping};
use super::steward::Steward;
use super::tour::{Stop, Tour};
use super::verdict::{Cause, Judge, Probation, Round, Strain, Verdict};
use crate::metrics::METRICS;
use crate::signal::Signal;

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
const HOMING: &str = "the link tries its own ports again";

/// What a link tells its prober of its calls.
#[derive(Default)]
pub(crate) struct Vitals {
    /// The callee's address, or the caller's name.
    pub(super) peer: String,
    used: Cell<bool>,
    urgent: Cell<bool>,
    stumbled: Cell<bool>,
    breached: Cell<bool>,
    strain: Cell<Strain>,
    signal: Signal,
}

impl Vitals {
    pub(crate) fn new(peer: String) -> Rc<Self> {
        Rc::new(Self { peer, ..Self::default() })
    }

    #[inline]
    pub(crate) fn note_call(&self) {
        if !self.used.replace(true) {
            self.signal.wake();
        }
    }

    /// Requests a probe at once, ahead of the link's turn.
    pub(crate) fn alarm(&self) {
        self.used.set(true);
        self.urgent.set(true);
        self.signal.wake();
    }

    /// `is_late` says that the call spent too long in the network.
    pub(crate) fn note_answer(&self, is_late: bool) {
        let mut strain = self.strain.get();
        if strain.add(is_late) {
            self.breached.set(true);
            self.alarm();
        }
        self.strain.set(strain);
        self.stumbled.update(|stumbled| stumbled | is_late);
    }
}

/// Probes the fast paths of one connection.
pub(super) struct Prober {
    means: Rc<Means>,
    vitals: Rc<Vitals>,
    judge: Judge,
    /// The link's reserved turn. An urgent probe leaves it reserved, so that turns do not pile up.
    turn: Instant,
    may_redraw_at: Instant,
    /// The time of the last probe, and the thread's [`FastPathContext::moved_bytes`] then.
    probed: Cell<(Instant, u64)>,
}

impl Prober {
    pub(super) fn new(steward: &Steward) -> Self {
        let (means, vitals) = (steward.means.clone(), steward.vitals.clone());
        let probed = Cell::new((now(), means.moved_bytes.get()));
        Self { means, vitals, judge: Judge::default(), turn: now(), may_redraw_at: now(), probed }
    }

    async fn probe(&self, tour: &mut Tour<'_>, full_sized: bool) -> Result<Round, Stop> {
        self.vitals.urgent.set(false);
        let in_use = self.vitals.used.take() && tour.switched_at.is_some();
        let stumbled = self.vitals.stumbled.take();
        if in_use {
            tour.note_activity(stumbled);
        }
        let (lane, began) = (tour.route.lane.clone(), now());
        let echo = lane.probe(full_sized);
        tour.steward.say(Control::Ping(Ping { in_use, stumbled })).await?;
        tour.wait_or_pong(pending::<()>()).await?;
        let tcp = began.elapsed();
        let echoed_at = tour.wait(timeout(self.means.rules.timeout, echo)).await?;
        let moved_bytes = self.means.moved_bytes.get();
        let (since, before) = self.probed.replace((now(), moved_bytes));
        let loaded =
            u128::from(moved_bytes - before) > since.elapsed().as_micros() * LOADED_BYTES_PER_US;
        let round = Round { tcp, rdma: echoed_at.ok().map(|at| at - began), full_sized, loaded };
        self.vitals.stumbled.update(|stumbled| stumbled | round.stumbled(&self.means.rules));
        METRICS.probes[usize::from(round.rdma.is_none())].inc();
        Ok(round)
    }

    /// Returns once a new fast path has passed enough probes to carry frames.
    pub(super) async fn admit(&self, tour: &mut Tour<'_>, is_returning: bool) -> Result<(), Stop> {
        let (rules, mut probation) = (&self.means.rules, Probation::default());
        let successes = if is_returning { rules.successes } else { 0 };
        let mut full_sized = true;
        for nth in 1.. {
            let round = self.probe(tour, full_sized).await?;
            match probation.weigh(round, successes, rules) {
                Some(true) => break,
                Some(false) => {
                    let reason = if round.rdma.is_none() { BLOCKED } else { SLOWER };
                    return Err(Stop::Leave(Cause::Failed, reason.into()));
                }
                None if round.rdma.is_none() || !is_returning => {}
                None => {
                    full_sized = nth % FULL_SIZED_ONE_IN == 0;
                    tour.wait(sleep_until(self.means.take_probe_turn())).await?;
                }
            }
        }
        if is_returning {
            tour.wait(sleep_until(self.means.take_return_turn())).await?;
        }
        Ok(())
    }

    /// Probes a fast path that is in use, until the link must leave it.
    pub(super) async fn keep_watch(
        &mut self,
        tour: &mut Tour<'_>,
        leave_at: Option<Instant>,
    ) -> Result<Infallible, Stop> {
        let (means, vitals, mut nth) = (self.means.clone(), self.vitals.clone(), 0);
        let leave = |cause, reason: &str| Err(Stop::Leave(cause, reason.into()));
        self.judge.begin_lane();
        vitals.strain.take();
        while leave_at.is_none_or(|at| now() < at) {
            vitals.breached.set(false);
            let used = vitals.signal.until(|| vitals.used.get());
            let is_idle = tour.wait(timeout(means.rules.idle_interval, used)).await?.is_err();
            if self.turn <= now() {
                self.turn = means.take_probe_turn();
            }
            let _ = tour
                .wait(timeout_at(self.turn, vitals.signal.until(|| vitals.urgent.get())))
                .await?;
            nth = (nth + 1) % FULL_SIZED_ONE_IN;
            loop {
                let round = self.probe(tour, is_idle || nth == 0).await?;
                let (breached, may_redraw) = (vitals.breached.get(), now() >= self.may_redraw_at);
                match self.judge.weigh(round, breached, may_redraw, &means.rules) {
                    Verdict::Stay => break,
                    Verdict::Recheck => {}
                    Verdict::Stalled => return leave(Cause::Failed, STALLED),
                    Verdict::Breach => return leave(Cause::Failed, BREACH),
                    Verdict::Redraw => {
                        self.may_redraw_at = now() + means.rules.hold_down_max;
                        return leave(Cause::Redrawn, RAISED);
                    }
                }
            }
        }
        leave(Cause::Homing, HOMING)
    }
}
