//! Tracks each disk's recent read latency on one worker, and decides when to hedge a read.

use std::{cell::Cell, rc::Rc, time::Duration};

use cairn_reactor::{Instant, now};

/// Latencies are divided by the read's size in these steps, since a long read says little about a
/// short one.
const SIZE_STEP_BYTES: u32 = 64 << 10;
/// This many of the worker's own reads in flight count as one read that waits at the disk.
const OWN_READS_PER_WAITING: u32 = 16;
/// An earlier hedge would mostly react to the operating system's jitter.
const HEDGE_DELAY_MIN: Duration = Duration::from_millis(1);
/// The most size steps that may be hedged in a burst.
const HEDGE_BURST: u32 = 64;

/// The size of a read, for comparing times and counting hedges.
pub fn size_steps(length_bytes: u32) -> u32 {
    length_bytes.div_ceil(SIZE_STEP_BYTES).max(1)
}

fn micros(time: Duration) -> u32 {
    u32::try_from(time.as_micros()).unwrap_or(u32::MAX)
}

/// One disk's average read latency and queue depth.
#[derive(Default)]
pub struct ReadStats {
    read_us: Cell<u32>,
    in_flight: Cell<u32>,
    /// The reads that were waiting at the disk when it last answered.
    waiting: Cell<u32>,
}

impl ReadStats {
    /// About how long a short read would take, in microseconds.
    pub fn cost(&self) -> u64 {
        let queue =
            1 + u64::from(self.waiting.get() + self.in_flight.get() / OWN_READS_PER_WAITING);
        (u64::from(self.read_us.get()) + 50) * queue
    }

    pub fn begin(self: &Rc<Self>, steps: u32) -> ReadTimer {
        self.in_flight.update(|in_flight| in_flight + 1);
        ReadTimer { stats: self.clone(), began: now(), steps }
    }

    fn note(&self, took_us: u32) {
        self.read_us.update(|read_us| read_us - read_us / 8 + took_us / 8);
    }
}

/// Times one read, and counts it as in flight until it is dropped.
pub struct ReadTimer {
    stats: Rc<ReadStats>,
    began: Instant,
    steps: u32,
}

impl ReadTimer {
    /// Records an answer, and returns the latency for each size step.
    pub fn answered(self, waiting: u32) -> Duration {
        let took = self.began.elapsed() / self.steps;
        self.stats.note(micros(took));
        self.stats.waiting.set(waiting.min(u16::MAX.into()));
        took
    }

    /// Records a read that got no answer. Its true latency is unknown, so it never lowers the
    /// average.
    pub fn unanswered(self) {
        let guess_us = micros(self.began.elapsed() / self.steps).saturating_mul(2);
        self.stats.note(guess_us.max(self.stats.read_us.get()));
    }
}

impl Drop for ReadTimer {
    fn drop(&mut self) {
        self.stats.in_flight.update(|in_flight| in_flight - 1);
    }
}

/// The delay and the budget for hedged reads. Without a budget, hedges would add to the load that
/// causes them.
pub struct Hedging {
    percent: u32,
    /// In hundredths of a size step.
    credit: Cell<u32>,
    /// A running estimate of the 95th percentile.
    p95_ns: Cell<u64>,
}

impl Hedging {
    pub fn new(percent: u32) -> Self {
        Self { percent, credit: Cell::new(0), p95_ns: Cell::new(500_000) }
    }

    /// How long a read waits before it is hedged, or `None` if hedging is off.
    pub fn delay(&self, steps: u32) -> Option<Duration> {
        let usual = Duration::from_nanos(self.p95_ns.get()) * steps;
        (self.percent > 0).then(|| (usual * 2).max(HEDGE_DELAY_MIN))
    }

    pub fn note_read(&self, steps: u32) {
        self.credit.update(|credit| (credit + steps * self.percent).min(HEDGE_BURST * 100));
    }

    pub fn note_time(&self, took: Duration) {
        self.p95_ns.update(|p95| match took > Duration::from_nanos(p95) {
            true => p95 + p95 * 19 / 256,
            false => (p95 - p95 / 256).max(1000),
        });
    }

    /// Pays for a hedge, if the budget allows it.
    pub fn spend(&self, steps: u32) -> bool {
        let left = self.credit.get().checked_sub(steps * 100);
        left.inspect(|&left| self.credit.set(left)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use cairn_reactor::{sim::Sim, sleep};

    use super::*;

    #[test]
    fn hedges_stay_within_their_budget() {
        let hedging = Hedging::new(5);
        let hedged = (0..2000).filter(|_| {
            hedging.note_read(1);
            hedging.spend(1)
        });
        assert_eq!(hedged.count(), 100);
        (0..100_000).for_each(|_| hedging.note_read(1));
        assert_eq!((0..1000).filter(|_| hedging.spend(1)).count(), HEDGE_BURST as usize);
        assert_eq!(Hedging::new(0).delay(1), None);
    }

    #[test]
    fn the_delay_follows_the_reads_and_ignores_a_few_slow_ones() {
        let (hedging, mut rng) = (Hedging::new(5), fastrand::Rng::with_seed(1));
        for top_us in [20_000, 2000] {
            for _ in 0..5000 {
                let took_us = if rng.u8(..100) == 0 { 1_000_000 } else { rng.u64(..top_us) };
                hedging.note_time(Duration::from_micros(took_us));
            }
            let delay_us = u64::from(micros(hedging.delay(1).unwrap()));
            assert!((top_us * 3 / 2..top_us * 3).contains(&delay_us), "{delay_us} for {top_us}");
        }
    }

    #[test]
    fn slowness_and_queues_both_raise_the_cost() {
        Sim::new(1).block_on(async {
            let stats = Rc::<ReadStats>::default();
            let (idle, timer) = (stats.cost(), stats.begin(1));
            sleep(Duration::from_millis(20)).await;
            timer.answered(0);
            let slow = stats.cost();
            stats.begin(1).unanswered();
            assert!(slow > 20 * idle && stats.cost() >= slow);
            let in_flight: Vec<_> = (0..OWN_READS_PER_WAITING).map(|_| stats.begin(1)).collect();
            assert_eq!(stats.cost(), 2 * slow);
            drop(in_flight);
            stats.begin(1).answered(3);
            assert!(stats.cost() > 3 * slow);
        });
    }
}
