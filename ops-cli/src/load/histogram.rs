//! A latency histogram that is accurate to about 3%.

use std::fmt::Write;
use std::time::Duration;

/// Buckets for each power of two.
const STEPS: u64 = 32;
const BAR_COLUMNS: u64 = 50;

/// Counts latencies in log-linear buckets.
#[derive(Default)]
pub(super) struct Histogram {
    buckets: Vec<u64>,
    count: u64,
    total_us: u64,
    longest_us: u64,
}

fn bucket_of(us: u64) -> usize {
    let shift = (us / STEPS).checked_ilog2().unwrap_or(0);
    usize::try_from(u64::from(shift) * STEPS + (us >> shift)).expect("a few thousand at most")
}

/// The longest time that falls in a bucket.
fn bucket_max_us(bucket: usize) -> u64 {
    let shift = (bucket as u64 / STEPS).saturating_sub(1);
    ((bucket as u64 - shift * STEPS + 1) << shift) - 1
}

/// Such as `85 us` or `1.3 ms`.
pub(super) fn duration(us: u64) -> String {
    match us {
        0..1000 => format!("{us} us"),
        1000..1_000_000 => format!("{:.1} ms", us as f64 / 1e3),
        _ => format!("{:.2} s", us as f64 / 1e6),
    }
}

impl Histogram {
    pub(super) fn record(&mut self, time: Duration) {
        let us = u64::from(u32::try_from(time.as_micros()).unwrap_or(u32::MAX));
        let bucket = bucket_of(us);
        if self.buckets.len() <= bucket {
            self.buckets.resize(bucket + 1, 0);
        }
        self.buckets[bucket] += 1;
        self.count += 1;
        self.total_us += us;
        self.longest_us = self.longest_us.max(us);
    }

    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn mean_us(&self) -> u64 {
        self.total_us / self.count.max(1)
    }

    pub(super) fn percentile_us(&self, permille: u64) -> u64 {
        let mut seen = 0;
        let bucket = self.buckets.iter().position(|&count| {
            seen += count;
            seen * 1000 >= self.count * permille
        });
        bucket.map_or(0, bucket_max_us).min(self.longest_us)
    }

    /// One row for each power of two, from the first with any requests to the last: the row's upper
    /// bound in microseconds, and how many requests fell in the row.
    pub(super) fn log2_buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        let rows = self.buckets.chunks(bucket_of(STEPS)).zip(0..);
        rows.map(|(row, nth)| (STEPS << nth, row.iter().sum())).skip_while(|row| row.1 == 0)
    }

    pub(super) fn plot(&self) -> String {
        let most = self.log2_buckets().map(|(_, count)| count).max().unwrap_or(0).max(1);
        self.log2_buckets().fold(String::new(), |mut text, (end_us, count)| {
            let bar: String = (0..(count * BAR_COLUMNS).div_ceil(most)).map(|_| '#').collect();
            let share = count as f64 * 100.0 / self.count as f64;
            let line = format!("  < {:>8} {share:6.2}% {bar}", duration(end_us));
            let _ = writeln!(text, "{}", line.trim_end());
            text
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_close_and_rows_hold_every_request() {
        let mut histogram = Histogram::default();
        (100..1100).for_each(|us| histogram.record(Duration::from_micros(us)));
        assert_eq!([500, 990, 1000].map(|at| histogram.percentile_us(at)), [607, 1099, 1099]);
        assert_eq!(histogram.mean_us(), 599);
        let rows = [(128, 28), (256, 128), (512, 256), (1024, 512), (2048, 76)];
        assert!(histogram.log2_buckets().eq(rows));
    }
}
