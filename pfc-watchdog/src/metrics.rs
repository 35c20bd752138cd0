//! The watchdog's metrics. Its counters go on rising when a driver's are reset.

use std::sync::LazyLock;

use prometheus::{
    CounterVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, register_counter_vec,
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
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("cairn_watchdog");
        let readings = opts("readings_total", "Readings of the counters");
        let frames = opts("pause_frames_total", "Pause frames received");
        let paused = opts("pause_seconds_total", "Time for which received pauses stopped the port");
        let storm = opts("storm", "1 during a PFC storm");
        let rdma = opts("rdma_events_total", "The RDMA port's counts of congestion and loss");
        let drifted = opts("drifted_settings", "Settings that are not as configured");
        Ok(Self {
            readings: register_int_counter!(readings)?,
            pause_frames: register_int_counter_vec!(frames, &["interface", "priority"])?,
            pause_seconds: register_counter_vec!(paused, &["interface", "priority"])?,
            storm: register_int_gauge_vec!(storm, &["interface"])?,
            rdma: register_int_counter_vec!(rdma, &["interface", "kind"])?,
            drifted: register_int_gauge!(drifted)?,
        })
    }
}
