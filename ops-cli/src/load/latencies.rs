//! Showing a histogram of latencies in microseconds.

use hdrhistogram::Histogram;

const FIRST_ROW_US: u64 = 32;
const BAR_COLUMNS: u64 = 50;

/// Such as `85 us` or `1.3 ms`.
pub(super) fn duration(us: u64) -> String {
    match us {
        0..1000 => format!("{us} us"),
        1000..1_000_000 => format!("{:.1} ms", us as f64 / 1e3),
        _ => format!("{:.2} s", us as f64 / 1e6),
    }
}

pub(super) fn mean_us(latencies: &Histogram<u64>) -> u64 {
    let totals = latencies.iter_recorded().map(|it| it.value_iterated_to() * it.count_at_value());
    totals.sum::<u64>() / latencies.len().max(1)
}

/// One row for each power of two, from the first with any requests to the last: the row's upper
/// bound in microseconds, and how many requests fell in the row.
pub(super) fn log2_buckets(latencies: &Histogram<u64>) -> impl Iterator<Item = (u64, u64)> {
    let rows = latencies.iter_log(FIRST_ROW_US, 2.0);
    rows.map(|row| (row.value_iterated_to() + 1, row.count_since_last_iteration()))
        .skip_while(|row| row.1 == 0)
}

pub(super) fn plot(latencies: &Histogram<u64>) -> String {
    let most = log2_buckets(latencies).map(|(_, count)| count).max().unwrap_or(0).max(1);
    let line = |(end_us, count): (u64, u64)| {
        let bar: String = (0..(count * BAR_COLUMNS).div_ceil(most)).map(|_| '#').collect();
        let share = count as f64 * 100.0 / latencies.len() as f64;
        format!("  < {:>8} {share:6.2}% {bar}", duration(end_us)).trim_end().to_owned() + "\n"
    };
    log2_buckets(latencies).map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(latencies_us: impl IntoIterator<Item = u64>) -> Histogram<u64> {
        let mut histogram = Histogram::new(3).unwrap();
        latencies_us.into_iter().for_each(|us| histogram.record(us).unwrap());
        histogram
    }

    #[test]
    fn rows_hold_every_request_and_end_with_the_longest() {
        let rows = [(128, 28), (256, 128), (512, 256), (1024, 512), (2048, 76)];
        assert!(log2_buckets(&of(100..1100)).eq(rows));
        assert_eq!(mean_us(&of(100..1100)), 599);
        assert!(log2_buckets(&of([0, 31, 127])).eq([(32, 2), (64, 0), (128, 1)]));
        assert!(log2_buckets(&of([8191, 8192])).eq([(8192, 1), (16_384, 1)]));
    }
}
