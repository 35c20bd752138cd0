//! The fabric's metrics. Most counters on the data path are updated once a batch, not once a frame.

use std::sync::LazyLock;

use cairn_metrics::{IntCounter, IntCounterVec, register_counter, register_counters};
use prometheus::{IntGauge, IntGaugeVec, register_int_gauge, register_int_gauge_vec};

use crate::Transport;

pub(crate) static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::register);

/// The `cairn_fabric_*` metrics.
pub(crate) struct Metrics {
    traffic: [Traffic; Transport::ALL.len()],
    pub(crate) copied: Copied,
    /// Bytes pulled by RDMA READ: unchanged, scattered by each method, and gathered by list or key.
    pub(crate) pulled: IntCounter,
    pub(crate) scattered: [IntCounter; 3],
    pub(crate) gathered: [IntCounter; 2],
    pub(crate) requests_relayed: IntCounter,
    pub(crate) credit_waits: IntCounter,
    pub(crate) fallbacks: IntCounter,
    pub(crate) switches: IntCounterVec,
    /// Probes that RDMA answered, and probes that it missed.
    pub(crate) probes: [IntCounter; 2],
    pub(crate) queue_pairs: IntGauge,
    pub(crate) registered_bytes: IntGauge,
    pub(crate) nic: IntGaugeVec,
    pub(crate) calls_timed_out: IntCounter,
    pub(crate) calls_unreachable: IntCounter,
    pub(crate) calls_overflowed: IntCounter,
    pub(crate) requests_shed: IntCounter,
    pub(crate) link_failures: IntCounter,
    pub(crate) bad_frames: IntCounter,
    pub(crate) forged_frames: IntCounter,
    pub(crate) sealed_bytes: IntCounter,
    pub(crate) handshakes_failed: IntCounter,
    pub(crate) connections: IntGauge,
}

/// Bytes of payload that the CPU has copied, by the reason for the copy.
pub(crate) struct Copied {
    /// To and from the kernel.
    pub(crate) tcp: IntCounter,
    pub(crate) shared_memory: IntCounter,
    /// To or from registered memory.
    pub(crate) staging: IntCounter,
    /// Pieces into one aligned buffer.
    pub(crate) joining: IntCounter,
    /// From plaintext into ciphertext.
    pub(crate) encrypting: IntCounter,
    layout: IntCounter,
}

/// Counts blocks that the CPU has copied into units.
pub fn count_layout_copy(bytes: usize) {
    METRICS.copied.layout.inc_by(bytes as u64);
}

/// What one transport has sent.
pub(crate) struct Traffic {
    pub(crate) links: IntGauge,
    pub(crate) batches: IntCounter,
    pub(crate) frames: IntCounter,
    pub(crate) body_bytes: IntCounter,
}

fn counter(name: &str, help: &str) -> IntCounter {
    register_counter(&format!("cairn_fabric_{name}_total"), help)
}

fn counters(name: &str, help: &str, label: &str) -> IntCounterVec {
    register_counters(&format!("cairn_fabric_{name}_total"), help, label)
}

fn gauge(name: &str, help: &str) -> IntGauge {
    register_int_gauge!(format!("cairn_fabric_{name}"), help).expect("a new metric")
}

fn gauges(name: &str, help: &str, labels: &[&str]) -> IntGaugeVec {
    register_int_gauge_vec!(format!("cairn_fabric_{name}"), help, labels).expect("a new metric")
}

impl Metrics {
    pub(crate) fn traffic(&self, transport: Transport) -> &Traffic {
        &self.traffic[transport as usize]
    }

    fn register() -> Self {
        let batches = counters("sent_batches", "Groups of frames sent together", "transport");
        let frames = counters("sent_frames", "Requests and replies sent", "transport");
        let body_bytes = counters("sent_bytes", "Bytes of the bodies sent", "transport");
        let links = gauges("links", "Connected links that this node calls over", &["transport"]);
        let copied = counters("copied_bytes", "Payload that the CPU has copied", "site");
        let copied = |site| copied.with_label_values(&[site]);
        let pulled = counters("rdma_read_bytes", "Bodies pulled by RDMA READ", "path");
        let pulled = |path| pulled.with_label_values(&[path]);
        let traffic = |transport: &str| Traffic {
            links: links.with_label_values(&[transport]),
            batches: batches.with_label_values(&[transport]),
            frames: frames.with_label_values(&[transport]),
            body_bytes: body_bytes.with_label_values(&[transport]),
        };
        let probes = counters("probes", "Probes of RDMA channels", "outcome");
        let switches = counters("switches", "Links that left a channel or came back", "kind");
        for kind in ["link-to-tcp", "link-restored", "link-redrawn"] {
            switches.with_label_values(&[kind]);
        }
        let failed = counters("failed_calls", "Calls that the peer did not answer", "cause");
        Self {
            traffic: Transport::ALL.map(Transport::name).map(traffic),
            copied: Copied {
                tcp: copied("tcp"),
                shared_memory: copied("shm"),
                staging: copied("staging"),
                joining: copied("joining"),
                encrypting: copied("encrypting"),
                layout: copied("layout"),
            },
            pulled: pulled("plain"),
            scattered: ["list", "umr", "umr_crc"].map(pulled),
            gathered: ["gather_list", "gather_umr"].map(pulled),
            requests_relayed: counter("relayed_requests", "Requests handed to another thread"),
            credit_waits: counter("rdma_credit_waits", "Times that a sender ran out of credits"),
            fallbacks: counter("fallbacks", "Channels given up for TCP while they were in use"),
            switches,
            probes: ["answered", "missed"].map(|outcome| probes.with_label_values(&[outcome])),
            queue_pairs: gauge("rdma_queue_pairs", "Queue pairs that exist"),
            registered_bytes: gauge("rdma_registered_bytes", "Memory registered with the NIC"),
            nic: gauges("rdma_nic", "1 for the NIC in use", &["device", "scatter", "crc"]),
            calls_timed_out: failed.with_label_values(&["timed_out"]),
            calls_unreachable: failed.with_label_values(&["unreachable"]),
            calls_overflowed: failed.with_label_values(&["queue_full"]),
            requests_shed: counter("shed_requests", "Requests refused because too many were held"),
            link_failures: counter("link_failures", "Links that broke or could not connect"),
            bad_frames: counter("bad_frames", "Malformed or damaged frames received"),
            forged_frames: counter("forged_frames", "Frames that failed their authentication"),
            sealed_bytes: counter("sealed_bytes", "Bytes authenticated or encrypted for sending"),
            handshakes_failed: counter("failed_handshakes", "Accepted connections turned away"),
            connections: gauge("connections", "Accepted connections"),
        }
    }
}
