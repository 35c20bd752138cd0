//! Request latencies and I/O counts, which the data path records and the masters add up.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::pb::RequestStats;

/// Histogram buckets: four for each doubling, from a microsecond to a minute.
const BUCKETS: usize = 100;

/// Where a request spends time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// At the caller, until its link could send it.
    Queue,
    /// In transit both ways, until the threads at both ends had read it.
    Network,
    /// With the handler that served it.
    Server,
    /// In failed attempts, and in finding the segment's owner.
    Unanswered,
}

impl Stage {
    pub const ALL: [Self; 4] = [Self::Queue, Self::Network, Self::Server, Self::Unanswered];

    pub fn name(self) -> &'static str {
        ["queue", "network", "server", "unanswered"][self as usize]
    }
}

/// What a request does to a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read,
    Write,
    /// A trim, or a request to write zeros.
    Trim,
}

impl Operation {
    pub const ALL: [Self; 3] = [Self::Read, Self::Write, Self::Trim];

    pub fn name(self) -> &'static str {
        ["read", "write", "trim"][self as usize]
    }
}

/// One request's microseconds at each stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing([u32; Stage::ALL.len()]);

impl Timing {
    #[inline]
    pub fn set(&mut self, stage: Stage, time: Duration) {
        self.0[stage as usize] = time.as_micros().try_into().unwrap_or(u32::MAX);
    }

    #[inline]
    pub fn at(&self, stage: Stage) -> Duration {
        Duration::from_micros(self.0[stage as usize].into())
    }

    #[inline]
    fn total_us(&self) -> u64 {
        self.0.iter().copied().map(u64::from).sum()
    }

    #[inline]
    pub fn total(&self) -> Duration {
        Duration::from_micros(self.total_us())
    }

    pub fn longest_stage(&self) -> Stage {
        Stage::ALL.into_iter().max_by_key(|&stage| self.0[stage as usize]).expect("there are some")
    }
}

#[inline]
fn bucket_of(us: u64) -> usize {
    let shift = (us / 4).checked_ilog2().unwrap_or(0);
    let bucket = u64::from(shift) * 4 + (us >> shift);
    usize::try_from(bucket).map_or(BUCKETS - 1, |bucket| bucket.min(BUCKETS - 1))
}

/// The longest time that falls in a bucket.
fn bucket_end_us(bucket: usize) -> u64 {
    let shift = (bucket / 4).saturating_sub(1);
    (((bucket - shift * 4 + 1) as u64) << shift) - 1
}

/// Request stats that one thread records without a lock, and another reads.
#[derive(Default)]
pub struct Meter {
    /// A row for each doubling.
    buckets: [[AtomicU64; 4]; BUCKETS / 4],
    /// Never 0 once something has been counted.
    longest_us: AtomicU64,
    queued_us: AtomicU64,
    spent_us: AtomicU64,
    errors: AtomicU64,
    slow: [AtomicU64; Stage::ALL.len()],
}

impl Meter {
    /// Returns whether the request was slow.
    #[inline]
    pub fn record(&self, timing: Timing, failed: bool, slow_after: Duration) -> bool {
        let (total_us, queued_us) = (timing.total_us(), timing.0[Stage::Queue as usize]);
        self.buckets.as_flattened()[bucket_of(total_us)].fetch_add(1, Relaxed);
        self.queued_us.fetch_add(queued_us.into(), Relaxed);
        self.spent_us.fetch_add(total_us, Relaxed);
        if failed {
            self.errors.fetch_add(1, Relaxed);
        }
        let is_slow = timing.total() >= slow_after;
        if is_slow {
            self.slow[timing.longest_stage() as usize].fetch_add(1, Relaxed);
        }
        if self.longest_us.load(Relaxed) <= total_us {
            self.longest_us.fetch_max(total_us.max(1), Relaxed);
        }
        is_slow
    }

    /// What has been counted since the last call, if anything.
    pub fn take(&self) -> Option<RequestStats> {
        let take = |counter: &AtomicU64| counter.swap(0, Relaxed);
        let longest_us = Some(take(&self.longest_us)).filter(|&us| us > 0)?;
        let mut buckets: Vec<_> = self.buckets.as_flattened().iter().map(take).collect();
        buckets.truncate(buckets.iter().rposition(|&count| count > 0).map_or(0, |last| last + 1));
        Some(RequestStats {
            buckets,
            longest_us,
            queued_us: take(&self.queued_us),
            errors: take(&self.errors),
            slow: self.slow.iter().map(take).collect(),
            spent_us: take(&self.spent_us),
            ..RequestStats::default()
        })
    }
}

fn add_each(sums: &mut Vec<u64>, more: &[u64], len_max: usize) {
    sums.resize(sums.len().max(more.len().min(len_max)), 0);
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum = sum.saturating_add(*more));
}

fn sum(counts: &[u64]) -> u64 {
    counts.iter().copied().fold(0, u64::saturating_add)
}

impl RequestStats {
    /// Saturates and truncates, since `other` is unvalidated input.
    pub fn add(&mut self, other: &Self) {
        add_each(&mut self.buckets, &other.buckets, BUCKETS);
        add_each(&mut self.slow, &other.slow, Stage::ALL.len());
        add_each(&mut self.operations, &other.operations, Operation::ALL.len());
        add_each(&mut self.bytes, &other.bytes, Operation::ALL.len());
        self.longest_us = self.longest_us.max(other.longest_us);
        self.queued_us = self.queued_us.saturating_add(other.queued_us);
        self.spent_us = self.spent_us.saturating_add(other.spent_us);
        self.errors = self.errors.saturating_add(other.errors);
    }

    /// The growth since `earlier`. `longest_us` still covers the whole period.
    pub fn since(&self, earlier: &Self) -> Self {
        let less = |now: &[u64], then: &[u64]| {
            let then = then.iter().chain(std::iter::repeat(&0));
            now.iter().zip(then).map(|(now, then)| now.saturating_sub(*then)).collect()
        };
        Self {
            buckets: less(&self.buckets, &earlier.buckets),
            slow: less(&self.slow, &earlier.slow),
            operations: less(&self.operations, &earlier.operations),
            bytes: less(&self.bytes, &earlier.bytes),
            longest_us: self.longest_us,
            queued_us: self.queued_us.saturating_sub(earlier.queued_us),
            spent_us: self.spent_us.saturating_sub(earlier.spent_us),
            errors: self.errors.saturating_sub(earlier.errors),
        }
    }

    /// How many took less than `us`. That is exact for 10 us times a power of two.
    pub fn requests_below(&self, us: u64) -> u64 {
        sum(&self.buckets[..bucket_of(us).min(self.buckets.len())])
    }

    pub fn requests(&self) -> u64 {
        sum(&self.buckets)
    }

    pub fn slow_requests(&self) -> u64 {
        sum(&self.slow)
    }

    /// The latency at this quantile, in thousandths. The estimate is at most 25% too high.
    pub fn percentile_us(&self, permille: u32) -> u64 {
        let (wanted, mut seen) = (u128::from(self.requests()) * u128::from(permille), 0);
        let bucket = self.buckets.iter().take(BUCKETS - 1).position(|&count| {
            seen += u128::from(count) * 1000;
            seen >= wanted
        });
        bucket.map_or(u64::MAX, bucket_end_us).min(self.longest_us)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_adjoin_and_are_narrow() {
        for bucket in 0..BUCKETS - 1 {
            let end_us = bucket_end_us(bucket);
            assert_eq!([end_us, end_us + 1].map(bucket_of), [bucket, bucket + 1]);
            assert!(bucket_end_us(bucket + 1) <= (end_us + 1) * 5 / 4);
        }
        assert_eq!(bucket_of(u64::MAX), BUCKETS - 1);
    }

    #[test]
    fn stats_add_up_and_name_the_stage_of_slow_requests() {
        let (meter, mut sum) = (Meter::default(), RequestStats::default());
        for us in 1..=1000 {
            let mut timing = Timing::default();
            timing.set(Stage::Queue, Duration::from_micros(2));
            timing.set(Stage::Server, Duration::from_micros(us * 10 - 2));
            assert_eq!(meter.record(timing, us == 7, Duration::from_millis(9)), us >= 900);
            if us % 100 == 0 {
                sum.add(&meter.take().unwrap());
            }
        }
        assert_eq!(meter.take(), None);
        assert_eq!((sum.requests(), sum.errors, sum.queued_us), (1000, 1, 2000));
        assert_eq!(sum.slow, [0, 0, 101, 0]);
        assert_eq!([10, 640, 10_240].map(|us| sum.requests_below(us)), [0, 63, 1000]);
        assert_eq!((sum.spent_us, sum.since(&sum).requests()), (5_005_000, 0));
        assert_eq!([500, 999].map(|permille| sum.percentile_us(permille)), [5119, 10_000]);
        sum.add(&RequestStats { buckets: vec![u64::MAX; 999], ..RequestStats::default() });
        assert_eq!((sum.buckets.len(), sum.requests()), (BUCKETS, u64::MAX));
        sum.add(&RequestStats {
            operations: vec![1; 999],
            bytes: vec![2; 999],
            ..RequestStats::default()
        });
        assert_eq!((sum.operations, sum.bytes), (vec![1; 3], vec![2; 3]));
    }
}
