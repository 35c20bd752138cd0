//! Decides from probes and calls whether to use a fast path, and when and where to try the next. No
//! I/O and no clock.

use std::time::Duration;

use crate::Probing;

/// A lag below `latency_max` divided by this comes from the threads' scheduling, not from the path.
const NOISE_DIVISOR: u32 = 10;
/// Latency counts as raised at this many times the baseline, for this many probes in a row.
const RAISED_FACTOR: u32 = 4;
const RAISED_PROBES: u32 = 16;
/// If this many new paths are no better, the network has changed and the baseline follows.
const REDRAWS_MAX: u32 = 3;
/// The latency limit is breached when more than a tenth of this many calls are late.
const WINDOW_CALLS: u8 = 64;
/// A lasting fault doubles the backoff this many times at most. Flapping doubles it further.
const REFUSAL_DOUBLINGS_MAX: u32 = 3;

/// The round-trip times of one probe, which was sent over both channels at once.
#[derive(Clone, Copy, Debug)]
pub(super) struct ProbeResult {
    pub(super) tcp: Duration,
    /// `None` if RDMA's answer was not back within the timeout after TCP's.
    pub(super) rdma: Option<Duration>,
    pub(super) full_sized: bool,
    /// The thread's RDMA links have moved so much data that it explains a delay.
    pub(super) loaded: bool,
}

impl ProbeResult {
    fn lag(self) -> Option<Duration> {
        self.rdma.map(|rdma| rdma.saturating_sub(self.tcp))
    }

    pub(super) fn was_late(self, probing: &Probing) -> bool {
        self.lag().is_none_or(|lag| lag > probing.latency_max / NOISE_DIVISOR)
    }
}

/// Counts the calls that spent too long in the network.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LateCalls {
    calls: u8,
    late: u8,
}

impl LateCalls {
    /// Counts a call, and returns whether the latency limit is now breached.
    pub(super) fn add(&mut self, is_late: bool) -> bool {
        (self.calls, self.late) = (self.calls + 1, self.late + u8::from(is_late));
        let is_breach = self.late > WINDOW_CALLS / 10;
        if is_breach || self.calls == WINDOW_CALLS {
            *self = Self::default();
        }
        is_breach
    }
}

/// Decides whether a new fast path may carry frames.
#[derive(Default)]
pub(super) struct AdmissionTest {
    successes: u32,
    failures: u32,
}

impl AdmissionTest {
    /// Returns whether the fast path passes, once that is known. The test is stricter than the one
    /// that would end its use.
    pub(super) fn evaluate(
        &mut self,
        result: ProbeResult,
        successes: u32,
        probing: &Probing,
    ) -> Option<bool> {
        if result.lag().is_some_and(|lag| lag <= probing.latency_max / 4) {
            self.successes += 1;
            return (self.successes > successes).then_some(true);
        }
        (self.successes, self.failures) = (0, self.failures + 1);
        (self.failures > probing.failures).then_some(false)
    }
}

/// What to do with a fast path in use, after a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ProbeDecision {
    Stay,
    /// Probe again at once.
    Recheck,
    Stalled,
    /// Calls are late, and TCP would be quicker.
    Breach,
    /// Reconnect with a new flow label, since another network path may be quicker.
    Redraw,
}

/// Evaluates the probes of a link's fast path. The baseline carries over to the next fast path.
#[derive(Default)]
pub(super) struct HealthMonitor {
    failures: u32,
    breaches: u32,
    raised: u32,
    redraws: u32,
    /// The quickest small probe.
    baseline: Option<Duration>,
}

impl HealthMonitor {
    pub(super) fn begin_fast_path(&mut self) {
        (self.failures, self.breaches, self.raised) = (0, 0, 0);
    }

    /// `breached` says that the link's calls have been late.
    pub(super) fn evaluate(
        &mut self,
        result: ProbeResult,
        breached: bool,
        may_redraw: bool,
        probing: &Probing,
    ) -> ProbeDecision {
        // A link leaves only after more than `failures` probes in a row agree.
        let confirmed = |decision, probes| {
            if probes > probing.failures { decision } else { ProbeDecision::Recheck }
        };
        let Some(rdma) = result.rdma else {
            self.failures += 1;
            return confirmed(ProbeDecision::Stalled, self.failures);
        };
        self.failures = 0;
        if result.loaded {
            (self.breaches, self.raised) = (0, 0);
            return ProbeDecision::Stay;
        }
        if breached && result.was_late(probing) && result.tcp <= probing.latency_max / 2 {
            self.breaches += 1;
            return confirmed(ProbeDecision::Breach, self.breaches);
        }
        self.breaches = 0;
        if result.full_sized {
            return ProbeDecision::Stay;
        }
        let baseline = *self.baseline.insert(self.baseline.map_or(rdma, |known| known.min(rdma)));
        if !result.was_late(probing) || rdma <= baseline * RAISED_FACTOR {
            (self.raised, self.redraws) = (0, 0);
            return ProbeDecision::Stay;
        }
        self.raised = self.raised.saturating_add(1);
        if self.raised < RAISED_PROBES || !may_redraw {
            return ProbeDecision::Stay;
        }
        self.redraws += 1;
        if self.redraws > REDRAWS_MAX {
            self.baseline = Some(rdma);
            return ProbeDecision::Stay;
        }
        ProbeDecision::Redraw
    }
}

/// Why a connection has returned to TCP, or stayed on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TcpCause {
    /// Only a restart can change this.
    Permanent,
    /// The policy at one end allows no fast path.
    Disabled,
    Failed,
    /// An end has closed the fast path on purpose, as when its policy changed.
    Closed,
    Redrawn,
    /// It is time to retry the link's preferred ports.
    Failback,
}

/// When to make the next offer. A change of policy ends either kind of wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NextOffer {
    Never,
    Now,
    After(Duration),
    OnNewPolicy,
}

/// Which ports a link tries, and how long it is held down.
#[derive(Default)]
pub(super) struct PathSelector {
    /// The port that the link prefers at each end.
    pub(super) preferred_port: usize,
    step: usize,
    /// Paths that have failed since the last hold-down.
    tried: usize,
    flaps: u32,
    refusals: u32,
}

impl PathSelector {
    pub(super) fn new(preferred_port: usize) -> Self {
        Self { preferred_port, ..Self::default() }
    }

    /// This end's port and the peer's. Equal numbers come first, as a network may join only those.
    pub(super) fn ports(&self) -> [usize; 2] {
        let own = self.preferred_port + self.step;
        [own % 2, (own + self.step / 2) % 2]
    }

    /// `used_for` is how long the fast path was in use, if it was. There are 1, 2 or 4 `paths`.
    pub(super) fn next(
        &mut self,
        cause: TcpCause,
        used_for: Option<Duration>,
        paths: usize,
        retry_after: Duration,
        hold_down_max: Duration,
    ) -> NextOffer {
        if let Some(used_for) = used_for {
            self.refusals = 0;
            if used_for >= hold_down_max {
                (self.flaps, self.tried) = (0, 0);
            }
        }
        match cause {
            TcpCause::Permanent => NextOffer::Never,
            TcpCause::Disabled => NextOffer::OnNewPolicy,
            TcpCause::Redrawn => NextOffer::Now,
            TcpCause::Closed | TcpCause::Failback => {
                (self.step, self.tried) = (0, 0);
                NextOffer::Now
            }
            TcpCause::Failed => {
                self.flaps += u32::from(used_for.is_some());
                (self.step, self.tried) = ((self.step + 1) % paths, self.tried + 1);
                if self.tried < paths {
                    return NextOffer::Now;
                }
                let doublings = self.flaps.saturating_sub(1).min(16) + self.refusals;
                self.refusals = (self.refusals + 1).min(REFUSAL_DOUBLINGS_MAX);
                (self.step, self.tried) = (0, 0);
                NextOffer::After(retry_after.saturating_mul(1 << doublings).min(hold_down_max))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ProbeDecision::*;
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// TCP's and RDMA's times in milliseconds. RDMA's is 0 for a probe that does not come back.
    fn probe_result((tcp, rdma): (u64, u64)) -> ProbeResult {
        let rdma = (rdma > 0).then(|| Duration::from_millis(rdma));
        ProbeResult { tcp: Duration::from_millis(tcp), rdma, full_sized: false, loaded: false }
    }

    #[test]
    fn a_fast_path_is_left_only_when_tcp_keeps_doing_better() {
        let (lost, good, slow) = ((1, 0), (1, 1), (1, 30));
        for (probes, breached, decision) in [
            (&[lost; 3][..], false, Recheck),
            (&[lost; 4], false, Stalled),
            (&[lost, lost, lost, good, lost], false, Recheck),
            (&[(900, 0); 4], false, Stalled),
            (&[(900, 901); 9], true, Stay),
            (&[slow; 4], false, Stay),
            (&[slow; 3], true, Recheck),
            (&[slow; 4], true, Breach),
            (&[slow, slow, slow, good], true, Stay),
            (&[(15, 40); 4], true, Stay),
            (&[good; 9], true, Stay),
        ] {
            let mut monitor = HealthMonitor::default();
            let evaluate =
                |&times| monitor.evaluate(probe_result(times), breached, true, &Probing::default());
            let decisions: Vec<_> = probes.iter().map(evaluate).collect();
            assert_eq!(decisions.last(), Some(&decision), "{probes:?}");
        }
    }

    #[test]
    fn latency_above_the_baseline_draws_a_few_new_paths_and_then_becomes_the_baseline() {
        let (mut monitor, probing) = (HealthMonitor::default(), Probing::default());
        let mut redraws = |times, may_redraw| {
            let evaluate = |_: &u32| {
                let redraws =
                    monitor.evaluate(probe_result(times), false, may_redraw, &probing) == Redraw;
                redraws.then(|| monitor.begin_fast_path()).is_some()
            };
            (0..200).filter(evaluate).count()
        };
        assert_eq!([redraws((1, 1), true), redraws((1, 4), true), redraws((9, 9), true)], [0; 3]);
        assert_eq!(
            [redraws((1, 9), false), redraws((1, 9), true), redraws((1, 9), true)],
            [0, 3, 0]
        );
    }

    #[test]
    fn a_returning_fast_path_needs_a_run_of_prompt_answers() {
        let (lost, good, slow) = ((1, 0), (1, 1), (1, 9));
        for (probes, fit) in [
            (&[good; 2][..], None),
            (&[good; 3], Some(true)),
            (&[good, good, slow, good, good], None),
            (&[lost, good, slow, good, lost, slow], Some(false)),
        ] {
            let mut admission = AdmissionTest::default();
            let evaluate = |&times| admission.evaluate(probe_result(times), 2, &Probing::default());
            assert_eq!(probes.iter().find_map(evaluate), fit, "{probes:?}");
        }
    }

    #[test]
    fn a_breach_is_more_than_a_tenth_of_the_calls() {
        for (late_one_in, breaches) in [(1, true), (8, true), (11, false), (1000, false)] {
            let mut late_calls = LateCalls::default();
            assert_eq!((1..999).any(|nth| late_calls.add(nth % late_one_in == 0)), breaches);
        }
    }

    #[test]
    fn the_hold_down_grows_with_flapping_and_less_with_a_lasting_fault() {
        let (brief, long) = (Some(SECOND), Some(SECOND * 30));
        for (used_for, seconds) in [
            (&[brief; 7][..], &[1, 2, 4, 8, 16, 30, 30][..]),
            (&[brief, None, None, None, None, None], &[1, 2, 4, 8, 8, 8]),
            (&[brief, brief, brief, long, brief], &[1, 2, 4, 1, 2]),
        ] {
            let mut selector = PathSelector::new(0);
            let next =
                |&used_for| selector.next(TcpCause::Failed, used_for, 1, SECOND, SECOND * 30);
            assert!(
                used_for.iter().map(next).eq(seconds.iter().map(|&s| NextOffer::After(SECOND * s)))
            );
        }
    }

    #[test]
    fn every_pair_of_ports_is_tried_before_a_hold_down() {
        let mut selector = PathSelector::new(1);
        for (ports, waits) in [([1, 1], false), ([0, 0], false), ([1, 0], false), ([0, 1], true)] {
            assert_eq!(selector.ports(), ports);
            assert_eq!(
                selector.next(TcpCause::Failed, None, 4, SECOND, SECOND) != NextOffer::Now,
                waits
            );
        }
        assert_eq!(selector.ports(), [1, 1]);
    }
}
