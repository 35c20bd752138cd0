//! What all the benchmarks need: their duration, data to work on, rates and rounding.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cairn_reactor::{Buf, BufMut};

pub fn parse_time(text: &str) -> Result<Duration> {
    let time = cairn_config::parse_duration(text)?;
    let range = Duration::from_millis(10)..=Duration::from_secs(60);
    ensure!(range.contains(&time), "give from 10ms to 60s");
    Ok(time)
}

/// The same bytes each time, so that reads can be checked.
pub fn random_data(bytes: usize) -> Buf {
    let mut data = BufMut::new(bytes);
    fastrand::Rng::with_seed(1).fill(&mut data);
    data.freeze()
}

/// How often `work` runs in a second.
pub fn rate(time: Duration, mut work: impl FnMut()) -> f64 {
    work();
    let (began, mut runs) = (Instant::now(), 0.0);
    while began.elapsed() < time {
        work();
        runs += 1.0;
    }
    runs / began.elapsed().as_secs_f64()
}

pub fn rounded(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}
