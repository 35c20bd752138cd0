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
const STRAIN_CALLS: u8 = 64;
/// A lasting fault doubles the backoff this many times at most. Flapping doubles it further.
const REFUSAL_DOUBLINGS_MAX: u32 = 3;

/// The round-trip times of one probe, which was sent over both channels at once.
#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    pub(super) tcp: Duration,
    /// `None` if RDMA's answer was not back within the timeout after TCP's.
    pub(super) rdma: Option<Duration>,
    pub(super) full_sized: bool,
    /// The thread's RDMA links have moved so much data that it explains a delay.
    pub(super) loaded: bool,
}

impl Round {
    fn lag(self) -> Option<Duration> {
        self.rdma.map(|rdma| rdma.saturating_sub(self.tcp))
    }

    pub(super) fn stumbled(self, rules: &Probing) -> bool {
        self.lag().is_none_or(|lag| lag > rules.latency_max / NOISE_DIVISOR)
    }
}

/// Counts the calls that spent too long in the network.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Strain {
    calls: u8,
    late: u8,
}

impl Strain {
    /// Counts a call, and returns whether the latency limit is now breached.
    pub(super) fn add(&mut self, is_late: bool) -> bool {
        (self.calls, self.late) = (self.calls + 1, self.late + u8::from(is_late));
        let is_breach = self.late > STRAIN_CALLS / 10;
        if is_breach || self.calls == STRAIN_CALLS {
            *self = Self::default();
        }
        is_breach
    }
}

/// Decides whether a new fast path may carry frames.
#[derive(Default)]
pub(super) struct Probation {
    successes: u32,
    failures: u32,
}

impl Probation {
    /// Returns whether the fast path passes, once that is known. The test is stricter than the one
    /// that would end its use.
    pub(super) fn weigh(&mut self, round: Round, successes: u32, rules: &Probing) -> Option<bool> {
        if round.lag().is_some_and(|lag| lag <= rules.latency_max / 4) {
            self.successes += 1;
            return (self.successes > successes).then_some(true);
        }
        (self.successes, self.failures) = (0, self.failures + 1);
        (self.failures > rules.failures).then_some(false)
    }
}

/// What to do with a fast path in use, after a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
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
pub(super) struct Judge {
    failures: u32,
    breaches: u32,
    raised: u32,
    redraws: u32,
    /// The quickest small probe.
    baseline: Option<Duration>,
}

impl Judge {
    pub(super) fn begin_lane(&mut self) {
        (self.failures, self.breaches, self.raised) = (0, 0, 0);
    }

    /// `breached` says that the link's calls have been late.
    pub(super) fn weigh(
        &mut self,
        round: Round,
        breached: bool,
        may_redraw: bool,
        rules: &Probing,
    ) -> Verdict {
        let Some(rdma) = round.rdma else {
            self.failures += 1;
            return if self.failures > rules.failures {
                Verdict::Stalled
            } else {
                Verdict::Recheck
            };
        };
        self.failures = 0;
        if round.loaded {
            (self.breaches, self.raised) = (0, 0);
            return Verdict::Stay;
        }
        if breached && round.stumbled(rules) && round.tcp <= rules.latency_max / 2 {
            self.breaches += 1;
            return if self.breaches > rules.failures { Verdict::Breach } else { Verdict::Recheck };
        }
        self.breaches = 0;
        if round.full_sized {
            return Verdict::Stay;
        }
        let baseline = *self.baseline.insert(self.baseline.map_or(rdma, |known| known.min(rdma)));
        if !round.stumbled(rules) || rdma <= baseline * RAISED_FACTOR {
            (self.raised, self.redraws) = (0, 0);
            return Verdict::Stay;
        }
        self.raised = self.raised.saturating_add(1);
        if self.raised < RAISED_PROBES || !may_redraw {
            return Verdict::Stay;
        }
        self.redraws += 1;
        if self.redraws > REDRAWS_MAX {
            self.baseline = Some(rdma);
            return Verdict::Stay;
        }
        Verdict::Redraw
    }
}

/// Why a connection has returned to TCP, or stayed on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cause {
    /// Only a restart can change this.
    Final,
    /// The policy at one end allows no fast path.
    Held,
    Failed,
    /// An end has closed the fast path on purpose, as when its policy changed.
    Ordered,
    Redrawn,
    /// It is time to retry the link's preferred ports.
    Homing,
}

/// When to make the next offer. A change of policy ends either kind of wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    Never,
    Now,
    After(Duration),
    OnNewOrders,
}

/// Which ports a link tries, and how long it is held down.
#[derive(Default)]
pub(super) struct Course {
    /// The port that the link prefers at each end.
    pub(super) home: usize,
    step: usize,
    /// Paths that have failed since the last hold-down.
    tried: usize,
    flaps: u32,
    refusals: u32,
}

impl Course {
    pub(super) fn new(home: usize) -> Self {
        Self { home, ..Self::default() }
    }

    /// This end's port and the peer's. Equal numbers come first, as a network may join only those.
    pub(super) fn ports(&self) -> [usize; 2] {
        let own = self.home + self.step;
        [own % 2, (own + self.step / 2) % 2]
    }

    /// `used_for` is how long the fast path was in use, if it was. There are 1, 2 or 4 `paths`.
    pub(super) fn next(
        &mut self,
        cause: Cause,
        carried: Option<Duration>,
        paths: usize,
        retry_after: Duration,
        hold_down_max: Duration,
    ) -> Next {
        if let Some(carried) = carried {
            self.refusals = 0;
            if carried >= hold_down_max {
                (self.flaps, self.tried) = (0, 0);
            }
        }
        match cause {
            Cause::Final => Next::Never,
            Cause::Held => Next::OnNewOrders,
            Cause::Redrawn => Next::Now,
            Cause::Ordered | Cause::Homing => {
                (self.step, self.tried) = (0, 0);
                Next::Now
            }
            Cause::Failed => {
                self.flaps += u32::from(carried.is_some());
                (self.step, self.tried) = ((self.step + 1) % paths, self.tried + 1);
                if self.tried < paths {
                    return Next::Now;
                }
                let doublings = self.flaps.saturating_sub(1).min(16) + self.refusals;
                self.refusals = (self.refusals + 1).min(REFUSAL_DOUBLINGS_MAX);
                (self.step, self.tried) = (0, 0);
                Next::After(retry_after.saturating_mul(1 << doublings).min(hold_down_max))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// TCP's and RDMA's times in milliseconds. RDMA's is 0 for a probe that does not come back.
    fn round((tcp, rdma): (u64, u64)) -> Round {
        let rdma = (rdma > 0).then(|| Duration::from_millis(rdma));
        Round { tcp: Duration::from_millis(tcp), rdma, full_sized: false, loaded: false }
    }

    #[test]
    fn a_lane_is_left_only_when_tcp_keeps_doing_better() {
        let (lost, good, slow) = ((1, 0), (1, 1), (1, 30));
        for (rounds, breached, verdict) in [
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
            let mut judge = Judge::default();
            let weigh = |&times| judge.weigh(round(times), breached, true, &Probing::default());
            let verdicts: Vec<_> = rounds.iter().map(weigh).collect();
            assert_eq!(verdicts.last(), Some(&verdict), "{rounds:?}");
        }
    }

    #[test]
    fn latency_above_the_baseline_draws_a_few_new_paths_and_then_becomes_the_baseline() {
        let (mut judge, rules) = (Judge::default(), Probing::default());
        let mut redraws = |times, may_redraw| {
            let weigh = |_: &u32| {
                let redraws = judge.weigh(round(times), false, may_redraw, &rules) == Redraw;
                redraws.then(|| judge.begin_lane()).is_some()
            };
            (0..200).filter(weigh).count()
        };
        assert_eq!([redraws((1, 1), true), redraws((1, 4), true), redraws((9, 9), true)], [0; 3]);
        assert_eq!(
            [redraws((1, 9), false), redraws((1, 9), true), redraws((1, 9), true)],
            [0, 3, 0]
        );
    }

    #[test]
    fn a_returning_lane_needs_a_run_of_prompt_answers() {
        let (lost, good, slow) = ((1, 0), (1, 1), (1, 9));
        for (rounds, fit) in [
            (&[good; 2][..], None),
            (&[good; 3], Some(true)),
            (&[good, good, slow, good, good], None),
            (&[lost, good, slow, good, lost, slow], Some(false)),
        ] {
            let mut probation = Probation::default();
            let weigh = |&times| probation.weigh(round(times), 2, &Probing::default());
            assert_eq!(rounds.iter().find_map(weigh), fit, "{rounds:?}");
        }
    }

    #[test]
    fn a_breach_is_more_than_a_tenth_of_the_calls() {
        for (late_one_in, breaches) in [(1, true), (8, true), (11, false), (1000, false)] {
            let mut strain = Strain::default();
            assert_eq!((1..999).any(|nth| strain.add(nth % late_one_in == 0)), breaches);
        }
    }

    #[test]
    fn the_hold_down_grows_with_flapping_and_less_with_a_lasting_fault() {
        let (brief, long) = (Some(SECOND), Some(SECOND * 30));
        for (carried, seconds) in [
            (&[brief; 7][..], &[1, 2, 4, 8, 16, 30, 30][..]),
            (&[brief, None, None, None, None, None], &[1, 2, 4, 8, 8, 8]),
            (&[brief, brief, brief, long, brief], &[1, 2, 4, 1, 2]),
        ] {
            let mut course = Course::new(0);
            let next = |&carried| course.next(Cause::Failed, carried, 1, SECOND, SECOND * 30);
            assert!(carried.iter().map(next).eq(seconds.iter().map(|&s| Next::After(SECOND * s))));
        }
    }

    #[test]
    fn every_pair_of_ports_is_tried_before_a_hold_down() {
        let mut course = Course::new(1);
        for (ports, waits) in [([1, 1], false), ([0, 0], false), ([1, 0], false), ([0, 1], true)] {
            assert_eq!(course.ports(), ports);
            assert_eq!(course.next(Cause::Failed, None, 4, SECOND, SECOND) != Next::Now, waits);
        }
        assert_eq!(course.ports(), [1, 1]);
    }
}
