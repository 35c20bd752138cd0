//! Prometheus metrics of a master and its Raft group.

use std::sync::LazyLock;

use prometheus::{
    Histogram, IntCounter, IntGauge, exponential_buckets, register_histogram, register_int_counter,
    register_int_gauge,
};

use crate::codec::RaftMetrics;

macro_rules! metrics {
    ($($id:ident: $kind:ty = $register:expr;)*) => {$(
        pub static $id: LazyLock<$kind> = LazyLock::new(|| $register.expect("a unique name"));
    )*};
}

metrics! {
    FAILED_HANDSHAKES: IntCounter = register_int_counter!(
        "cairn_master_failed_handshakes_total", "Accepted connections turned away.");
    DENIED: IntCounter = register_int_counter!(
        "cairn_master_denied_calls_total", "Calls that their credential did not allow.");
    SERVING: IntGauge = register_int_gauge!(
        "cairn_raft_leader", "1 if this master leads, has a quorum and answers calls.");
    FREE_BYTES: IntGauge = register_int_gauge!(
        "cairn_master_free_bytes", "Room on the file system of the master's directory.");
    SPACE_LOW: IntGauge = register_int_gauge!(
        "cairn_master_space_low", "1 if the master's directory is running out of room.");
    TERM: IntGauge = register_int_gauge!("cairn_raft_term", "The current term.");
    VOTERS: IntGauge = register_int_gauge!("cairn_raft_voters", "Masters that have a vote.");
    LAST_INDEX: IntGauge = register_int_gauge!(
        "cairn_raft_last_index", "The last entry in this master's log.");
    APPLIED_INDEX: IntGauge = register_int_gauge!(
        "cairn_raft_applied_index", "The last entry applied to the metadata.");
    SNAPSHOT_INDEX: IntGauge = register_int_gauge!(
        "cairn_raft_snapshot_index", "The last entry in the newest snapshot.");
    SNAPSHOT_BYTES: IntGauge = register_int_gauge!(
        "cairn_raft_snapshot_bytes", "The size of the newest snapshot.");
    SNAPSHOT_SECONDS: Histogram = register_histogram!(
        "cairn_raft_snapshot_seconds", "Time to take a snapshot and store it.", buckets());
    ELECTIONS: IntCounter = register_int_counter!(
        "cairn_raft_elections_total", "Elections that this master has called.");
    COMMANDS: IntCounter = register_int_counter!(
        "cairn_raft_commands_total", "Commands that this master has committed as the leader.");
    COMMIT_SECONDS: Histogram = register_histogram!(
        "cairn_raft_commit_seconds", "Time to replicate and apply a batch of commands.", buckets());
    FLUSH_SECONDS: Histogram = register_histogram!(
        "cairn_raft_flush_seconds", "Time to make a change to the store durable.", buckets());
}

fn buckets() -> Vec<f64> {
    exponential_buckets(10e-6, 2.0, 20).expect("valid buckets")
}

pub fn observe(raft: &RaftMetrics, serving: bool) {
    let set = |gauge: &IntGauge, value: u64| gauge.set(value.try_into().unwrap_or(i64::MAX));
    set(&SERVING, serving.into());
    set(&TERM, raft.current_term);
    set(&VOTERS, raft.membership_config.voter_ids().count() as u64);
    set(&LAST_INDEX, raft.last_log_index.unwrap_or(0));
    set(&APPLIED_INDEX, raft.last_applied.map_or(0, |id| id.index));
    set(&SNAPSHOT_INDEX, raft.snapshot.map_or(0, |id| id.index));
    LazyLock::force(&ELECTIONS);
    LazyLock::force(&COMMANDS);
}
