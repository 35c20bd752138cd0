//! Counters over all of a process's namespaces.

use std::sync::LazyLock;

use prometheus::{IntCounter, register_int_counter};

/// The SPDK back end's Prometheus counters.
pub(crate) struct Metrics {
    pub copied_bytes: IntCounter,
    pub deallocated_bytes: IntCounter,
    pub controllers_lost: IntCounter,
}

pub(crate) static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let counter = |name, help| register_int_counter!(name, help).expect("the name is unique");
    Metrics {
        copied_bytes: counter(
            "cairn_spdk_copied_bytes_total",
            "Bytes copied because their buffer was not in DMA memory",
        ),
        deallocated_bytes: counter(
            "cairn_spdk_deallocated_bytes_total",
            "Free space that was deallocated",
        ),
        controllers_lost: counter(
            "cairn_spdk_controllers_lost_total",
            "Controllers that hung, failed, were reset or were removed",
        ),
    }
});
