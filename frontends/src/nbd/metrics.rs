//! The gateway's metrics.

use std::{sync::LazyLock, time::Duration};

use cairn_metrics::{
    DurationHistogram, IntCounter, register_counter, register_counters,
    register_duration_histograms,
};
use prometheus::{IntGauge, exponential_buckets, register_int_gauge};

use super::{request::Request, wire::command};

const UNIQUE: &str = "the name is unique";

pub static CONNECTIONS: LazyLock<IntGauge> = LazyLock::new(|| {
    register_int_gauge!("cairn_nbd_connections", "Connections past their handshake.").expect(UNIQUE)
});

pub static STALLED: LazyLock<IntCounter> = LazyLock::new(|| {
    let help = "Connections closed because they stalled while holding memory.";
    register_counter("cairn_nbd_stalled_connections_total", help)
});

/// The metrics of one NBD command.
struct Operation {
    requests: IntCounter,
    bytes: IntCounter,
    errors: IntCounter,
    duration: DurationHistogram,
}

static OPERATIONS: LazyLock<[Operation; 7]> = LazyLock::new(|| {
    let counter = |name, help| register_counters(name, help, "op");
    let requests = counter("cairn_nbd_requests_total", "Requests answered.");
    let bytes = counter("cairn_nbd_bytes_total", "Bytes that successful requests covered.");
    let errors = counter("cairn_nbd_errors_total", "Requests answered with an error.");
    let ops = ["read", "write", "flush", "trim", "write_zeroes", "block_status", "other"];
    let durations = register_duration_histograms(
        "cairn_nbd_request_duration_seconds",
        "The time from a request's header to its reply being ready.",
        "op",
        ops,
        &exponential_buckets(10e-6, 2.0, 21).expect("valid buckets"),
    );
    std::array::from_fn(|nth| Operation {
        requests: requests.with_label_values(&[ops[nth]]),
        bytes: bytes.with_label_values(&[ops[nth]]),
        errors: errors.with_label_values(&[ops[nth]]),
        duration: durations[nth].clone(),
    })
});

/// Makes every series visible before its first event.
pub fn register() {
    LazyLock::force(&CONNECTIONS);
    LazyLock::force(&STALLED);
    LazyLock::force(&OPERATIONS);
}

pub fn record(request: &Request, succeeded: bool, took: Duration) {
    let operation = &OPERATIONS[match request.command {
        command::READ => 0,
        command::WRITE => 1,
        command::FLUSH => 2,
        command::TRIM => 3,
        command::WRITE_ZEROES => 4,
        command::BLOCK_STATUS => 5,
        _ => 6,
    }];
    operation.requests.inc();
    operation.duration.observe(took);
    if succeeded {
        operation.bytes.inc_by(request.length_bytes.into());
    } else {
        operation.errors.inc();
    }
}
