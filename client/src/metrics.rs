//! Metrics of the retries and slow I/Os that the client's callers do not see as errors.

use std::sync::LazyLock;

use prometheus::{IntCounterVec, register_int_counter_vec};

static RETRIES: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Requests that were sent to a BlockServer again.";
    register_int_counter_vec!("cairn_client_retries_total", help, &["cause"])
        .expect("the name is unique")
});

pub(crate) fn count_retry(cause: &'static str) {
    RETRIES.with_label_values(&[cause]).inc();
}

static SLOW: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Reads and writes that were slow, by where they spent most of their time.";
    register_int_counter_vec!("cairn_client_slow_ios_total", help, &["stage"])
        .expect("the name is unique")
});

pub(crate) fn count_slow(stage: &'static str) {
    SLOW.with_label_values(&[stage]).inc();
}
