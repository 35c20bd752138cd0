//! Prometheus metrics for credentials and capabilities.

use std::sync::LazyLock;

use prometheus::{
    IntCounterVec, IntGauge, IntGaugeVec, register_int_counter_vec, register_int_gauge,
    register_int_gauge_vec,
};

/// The gauges that report on this process's credential.
pub(crate) struct CredentialMetrics {
    pub expiry: IntGaugeVec,
    pub expiring: IntGaugeVec,
    pub unusable: IntGauge,
}

pub(crate) static CREDENTIAL: LazyLock<CredentialMetrics> = LazyLock::new(|| {
    let gauges =
        |name, help| register_int_gauge_vec!(name, help, &["certificate"]).expect("a new metric");
    let unusable = register_int_gauge!(
        "cairn_credential_unusable",
        "1 while the credential's files cannot be used, and the earlier ones are"
    );
    CredentialMetrics {
        expiry: gauges("cairn_credential_expiry_timestamp_seconds", "When it expires, since 1970"),
        expiring: gauges("cairn_credential_expiring", "1 if the certificate is about to expire"),
        unusable: unusable.expect("a new metric"),
    }
});

pub(crate) static CAPABILITY_CHECKS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    let help = "Capabilities whose signature was checked";
    register_int_counter_vec!("cairn_capability_checks_total", help, &["verdict"])
        .expect("a new metric")
});
