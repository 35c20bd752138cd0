//! The policy for when an idle thread busy-polls for more work, and when it sleeps.

use std::time::Duration;

use crate::Instant;

/// Somewhat longer than an SSD's read, or a local client's turn-around.
const WINDOW: Duration = Duration::from_micros(200);
/// A gap between two pieces of work raises the score by one if it is within the window, and
/// otherwise lowers it by two. A gap of this length resets the score. One request alone has too few
/// steps to reach `SCORE_NEEDED` again.
const SCORE_RESET_GAP: Duration = Duration::from_micros(600);
const SCORE_NEEDED: u8 = 8;
const SCORE_MAX: u8 = 16;
/// A yield that takes longer than this shows that another thread has real work for this core.
const YIELD_MAX: Duration = Duration::from_micros(300);
/// Polling then stops for this many times the yield's length, which bounds what yielding costs.
const BACKOFF_FACTOR: u32 = 20;
const BACKOFF_MAX: Duration = Duration::from_secs(1);

/// How long a thread goes on polling after its last work, which saves a wake-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spin {
    /// Briefly, and only while work keeps arriving within that time and no other thread needs the
    /// core.
    Adaptive,
    /// Always for this long. It pays only where each thread has a core to itself.
    For(Duration),
}

impl Spin {
    /// The thread sleeps as soon as it is idle.
    pub const NEVER: Self = Self::For(Duration::ZERO);
}

/// Decides for one thread whether to keep polling, from the gaps between its recent work.
pub(super) struct SpinPolicy {
    pub(super) spin: Spin,
    polls_until: Instant,
    backoff_until: Instant,
    idle_since: Instant,
    score: u8,
}

impl SpinPolicy {
    pub(super) fn new(spin: Spin) -> Self {
        let never = Instant::ORIGIN;
        Self { spin, polls_until: never, backoff_until: never, idle_since: never, score: 0 }
    }

    pub(super) fn set(&mut self, spin: Spin) {
        if spin != self.spin {
            *self = Self { backoff_until: self.backoff_until, ..Self::new(spin) };
        }
    }

    pub(super) fn should_poll(&self, now: Instant) -> bool {
        now < self.polls_until
    }

    pub(super) fn note_work(&mut self, began: Instant, ended: Instant) {
        self.score = match began - self.idle_since {
            wait if wait < WINDOW => SCORE_MAX.min(self.score + 1),
            wait if wait < SCORE_RESET_GAP => self.score.saturating_sub(2),
            _ => 0,
        };
        self.idle_since = ended;
        self.polls_until = match self.spin {
            Spin::For(time) => ended + time,
            Spin::Adaptive if self.score < SCORE_NEEDED || ended < self.backoff_until => ended,
            Spin::Adaptive => ended + WINDOW,
        };
    }

    /// Records that the thread yielded its core at `began`, and had it back at `ended`.
    pub(super) fn note_yield(&mut self, began: Instant, ended: Instant) {
        let lost = ended - began;
        if lost > YIELD_MAX {
            (self.polls_until, self.backoff_until) =
                (ended, ended + BACKOFF_MAX.min(lost * BACKOFF_FACTOR));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(us: u64) -> Instant {
        Instant::ORIGIN + Duration::from_micros(1_000_000 + us)
    }

    /// Notes work at each of these times, and counts how often the thread polls afterwards.
    fn polls(policy: &mut SpinPolicy, times_us: impl IntoIterator<Item = u64>) -> usize {
        let polls_after = |&us: &u64| {
            policy.note_work(at(us), at(us));
            policy.should_poll(at(us + 1))
        };
        times_us.into_iter().filter(polls_after).count()
    }

    fn every(step_us: usize, span_us: std::ops::Range<u64>) -> impl Iterator<Item = u64> {
        span_us.step_by(step_us)
    }

    #[test]
    fn it_polls_only_while_work_keeps_coming_soon() {
        let policy = &mut SpinPolicy::new(Spin::Adaptive);
        assert_eq!(polls(policy, every(300, 0..9000)), 0);
        assert_eq!(polls(policy, every(100, 10_000..12_000)), 20 - usize::from(SCORE_NEEDED));
        assert!(!policy.should_poll(at(11_900) + WINDOW));
        assert_eq!(polls(policy, [12_200]), 1);
        assert_eq!(polls(policy, [13_000]), 0);
    }

    #[test]
    fn the_steps_of_lone_requests_start_no_polling() {
        let steps = every(1000, 0..50_000).flat_map(|us| every(50, us..us + 300));
        assert_eq!(polls(&mut SpinPolicy::new(Spin::Adaptive), steps), 0);
    }

    #[test]
    fn it_backs_off_after_another_thread_has_needed_the_core() {
        let policy = &mut SpinPolicy::new(Spin::Adaptive);
        polls(policy, every(100, 0..1001));
        policy.note_yield(at(1010), at(1030));
        assert!(policy.should_poll(at(1040)));
        policy.note_yield(at(1040), at(2040));
        assert_eq!(polls(policy, every(100, 2100..22_040)), 0);
        assert_eq!(polls(policy, [22_100]), 1);
    }

    #[test]
    fn only_a_change_of_the_setting_ends_polling() {
        let policy = &mut SpinPolicy::new(Spin::Adaptive);
        polls(policy, every(100, 0..1001));
        policy.set(Spin::Adaptive);
        assert!(policy.should_poll(at(1001)));
        policy.set(Spin::NEVER);
        assert!(!policy.should_poll(at(1001)));
    }

    #[test]
    fn a_fixed_time_is_kept_whatever_came_before() {
        assert_eq!(polls(&mut SpinPolicy::new(Spin::For(WINDOW)), [0, 9000]), 2);
        assert_eq!(polls(&mut SpinPolicy::new(Spin::NEVER), every(10, 0..500)), 0);
    }
}
