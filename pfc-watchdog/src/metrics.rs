//! The watchdog's metrics. Its counters go on rising when a driver's are reset.

use std::sync::LazyLock;

use prometheus::{
    CounterVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, register_counter_vec,
    register_int_counter, register_int_counter_vec, register_int_gauge, register_int_gauge_vec,
};

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics::register().expect("new metrics"));

/// The `cairn_watchdog_*` metrics.
pub struct Metrics {
    pub readings: IntCounter,
    pub pause_frames: IntCounterVec,
    pub pause_seconds: CounterVec,
    pub storm: IntGaugeVec,
    pub rdma: IntCounterVec,
    pub drifted: IntGauge,
}

impl Metrics {
    fn register() -> prometheus::Result<Self> {
        let by_priority = &["interface", "priority"];
        Ok(Self {
            readings: register_int_counter!(
                "cairn_watchdog_readings_total",
                "Readings of the counters"
            )?,
            pause_frames: register_int_counter_vec!(
                "cairn_watchdog_pause_frames_total",
                "Pause frames received",
                by_priority
            )?,
            pause_seconds: register_counter_vec!(
                "cairn_watchdog_pause_seconds_total",
                "Time for which received pauses stopped the port",
                by_priority
            )?,
            storm: register_int_gauge_vec!(
                "cairn_watchdog_storm",
                "1 during a PFC storm",
                &["interface"]
            )?,
            rdma: register_int_counter_vec!(
                "cairn_watchdog_rdma_events_total",
                "The RDMA port's counts of congestion and loss",
                &["interface", "kind"]
            )?,
            drifted: register_int_gauge!(
                "cairn_watchdog_drifted_settings",
                "Settings that are not as configured"
            )?,
        })
    }
}
