//! The BlockServer's metrics.

use std::sync::LazyLock;

use cairn_metrics::IntCounter;
use prometheus::{Histogram, IntGauge, exponential_buckets, register_histogram};

macro_rules! metrics {
    ($($item:ident: $type:ident $name:literal $help:literal,)*) => {
        $(pub static $item: LazyLock<$type> = LazyLock::new(|| {
            let metric = $type::new($name, $help).expect("the name is valid");
            prometheus::register(Box::new(metric.clone())).expect("the name is unique");
            metric
        });)*

        /// Makes every metric visible before its first use.
        pub fn register() {
            $(LazyLock::force(&$item);)*
            LazyLock::force(&RECOVERY_SECONDS);
        }
    };
}

metrics! {
    SEGMENTS: IntGauge "cairn_blockserver_segments" "Segments owned.",
    INDEX_BYTES: IntGauge "cairn_blockserver_index_bytes" "Memory taken by loaded indexes.",
    INDEX_LOADS: IntCounter "cairn_blockserver_index_loads_total" "Indexes loaded by replay.",
    INDEX_DROPS: IntCounter "cairn_blockserver_index_drops_total"
        "Idle indexes dropped from memory.",
    INDEX_PAGE_READS: IntCounter "cairn_blockserver_index_page_reads_total"
        "Pages of indexes read from checkpoints, for any purpose.",
    INDEX_MISSES: IntCounter "cairn_blockserver_index_misses_total"
        "Pages of indexes that a client's request had to wait for.",
    INDEX_EVICTIONS: IntCounter "cairn_blockserver_index_evictions_total"
        "Pages of indexes paged out.",
    INDEX_PAGES_KEPT: IntCounter "cairn_blockserver_index_pages_kept_total"
        "Unchanged pages that checkpoints did not write again.",
    INDEX_PAGES_LOST: IntCounter "cairn_blockserver_index_pages_lost_total"
        "Paged-out pages of indexes of which no good copy was found.",
    THROTTLED_APPENDS: IntCounter "cairn_blockserver_index_throttled_appends_total"
        "Appends that were kept small because changes to indexes had filled the cache.",
    WRITTEN_BYTES: IntCounter "cairn_blockserver_written_bytes_total" "Bytes that clients wrote.",
    READ_BYTES: IntCounter "cairn_blockserver_read_bytes_total"
        "Bytes of stored blocks that clients read.",
    APPENDS: IntCounter "cairn_blockserver_appends_total" "Appends to logs.",
    APPENDED_BYTES: IntCounter "cairn_blockserver_appended_bytes_total"
        "Bytes of one copy appended to any chunk: logs, GC and checkpoints.",
    CHUNKS_ABANDONED: IntCounter "cairn_blockserver_chunks_abandoned_total"
        "Open chunks left early because a replica failed or was slow.",
    DAMAGED_READS: IntCounter "cairn_blockserver_damaged_reads_total"
        "Reads of a replica that failed their checks.",
    HEDGED_READS: IntCounter "cairn_blockserver_hedged_reads_total"
        "Slow reads that were sent to another disk too.",
    REBUILT_READS: IntCounter "cairn_blockserver_rebuilt_reads_total"
        "Reads of a shard that other shards served.",
    ENCODED_BYTES: IntCounter "cairn_blockserver_encoded_bytes_total" "Bytes of data coded.",
    GC_MOVED_BYTES: IntCounter "cairn_blockserver_collected_bytes_total"
        "Bytes of live blocks that GC moved.",
    DEFRAGMENTED_BYTES: IntCounter "cairn_blockserver_defragmented_bytes_total"
        "Bytes of scattered blocks that were rewritten in address order for their readers.",
    CHECKPOINTS: IntCounter "cairn_blockserver_checkpoints_total" "Checkpoints committed.",
}

pub static RECOVERY_SECONDS: LazyLock<Histogram> = LazyLock::new(|| {
    let help = "Time from a segment's new epoch until it serves.";
    let buckets = exponential_buckets(0.001, 2.0, 16).expect("the buckets are valid");
    register_histogram!("cairn_blockserver_take_over_seconds", help, buckets).expect("it is unique")
});
