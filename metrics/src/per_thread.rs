//! A number that is the sum of one term for each thread.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use prometheus::core::Atomic;

/// Further threads share rows, which is slower and still exact.
const ROWS: usize = 256;
const NUMBERS_MAX: usize = 1024;

/// One thread's terms of all numbers. The pages of unused rows are never written, and cost nothing.
#[repr(align(128))]
struct Row([AtomicU64; NUMBERS_MAX]);

static TABLE: [Row; ROWS] = [const { Row([const { AtomicU64::new(0) }; NUMBERS_MAX]) }; ROWS];
static THREADS: AtomicUsize = AtomicUsize::new(0);
static NUMBERS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ROW: &'static Row = &TABLE[THREADS.fetch_add(1, Relaxed) % ROWS];
}

/// The value of a metric that lasts as long as the process. Its room is never reused.
#[derive(Debug)]
pub struct PerThread {
    column: usize,
}

impl PerThread {
    #[inline]
    fn own_term(&self) -> &'static AtomicU64 {
        &ROW.with(|row| *row).0[self.column]
    }
}

impl Atomic for PerThread {
    type T = u64;

    fn new(value: u64) -> Self {
        let number = Self { column: NUMBERS.fetch_add(1, Relaxed) };
        assert!(number.column < NUMBERS_MAX, "too many per-thread metrics");
        number.inc_by(value);
        number
    }

    fn set(&self, value: u64) {
        self.inc_by(value.wrapping_sub(self.get()));
    }

    fn get(&self) -> u64 {
        let rows = TABLE.iter().take(THREADS.load(Relaxed));
        rows.fold(0, |sum, row| sum.wrapping_add(row.0[self.column].load(Relaxed)))
    }

    #[inline]
    fn inc_by(&self, delta: u64) {
        self.own_term().fetch_add(delta, Relaxed);
    }

    fn dec_by(&self, delta: u64) {
        self.inc_by(delta.wrapping_neg());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn threads_write_separate_cache_lines_and_the_sum_outlasts_them() {
        let number = PerThread::new(5);
        let count = || {
            (0..100).for_each(|_| number.inc_by(1));
            std::ptr::from_ref(number.own_term()).addr() / 128
        };
        let in_new_thread = |_| std::thread::scope(|scope| scope.spawn(count).join().unwrap());
        assert_eq!((0..64).map(in_new_thread).collect::<BTreeSet<_>>().len(), 64);
        assert!((0..ROWS).map(in_new_thread).collect::<BTreeSet<_>>().len() <= ROWS);
        assert_eq!(number.get(), 5 + 100 * (64 + ROWS as u64));
        number.set(3);
        assert_eq!(number.get(), 3);
    }
}
