//! A ChunkServer's Prometheus metrics.

use std::sync::LazyLock;

use cairn_metrics::counters;
use cairn_protocol::{DiskId, pb};
use prometheus::{Gauge, GaugeVec, register_gauge, register_gauge_vec};

counters! {
    APPENDS "cairn_chunkserver_appends_total" "Appends taken",
    APPENDED_BYTES "cairn_chunkserver_appended_bytes_total" "Bytes of the appends taken",
    READS "cairn_chunkserver_reads_total" "Reads served",
    READ_BYTES "cairn_chunkserver_read_bytes_total" "Bytes of the reads served",
    READER_READS "cairn_chunkserver_reader_reads_total" "Reads that a disk's readers did themselves",
    FORWARDED_READS "cairn_chunkserver_forwarded_reads_total" "Reads that a disk's readers forwarded",
    FENCES "cairn_chunkserver_fences_total" "Fences answered",
    BUSY "cairn_chunkserver_busy_total" "Requests refused because a disk's queue was full",
    QUEUED "cairn_chunkserver_queued_total" "Requests that waited in a disk's scheduler",
    CORRUPT_APPENDS "cairn_chunkserver_corrupt_appends_total" "Appends that failed their checks",
    CHECKED_BYTES "cairn_chunkserver_checked_bytes_total" "Bytes that scrubs and checks have read",
    DAMAGED "cairn_chunkserver_damaged_replicas_total" "Replicas in which damage was found",
    FETCHED_BYTES "cairn_chunkserver_repair_bytes_total" "Bytes fetched by repairs",
    REBUILT_BLOCKS "cairn_chunkserver_rebuilt_blocks_total" "Blocks of shards made from other shards",
    REPAIRED_BLOCKS "cairn_chunkserver_repaired_blocks_total" "Damaged blocks that were replaced",
    LOST_BLOCKS "cairn_chunkserver_lost_blocks_total" "Blocks that a repair found on no replica",
}

macro_rules! disk_gauges {
    ($($item:ident $name:literal $help:literal,)*) => {$(
        static $item: LazyLock<GaugeVec> = LazyLock::new(|| {
            register_gauge_vec!($name, $help, &["disk"]).expect("the name is unique")
        });
    )*};
}

disk_gauges! {
    CAPACITY "cairn_chunkserver_disk_capacity_bytes" "A disk's space for chunks",
    USED "cairn_chunkserver_disk_used_bytes" "The space that a disk's chunks take",
    FAILED "cairn_chunkserver_disk_failed" "1 if a disk has been retired",
}

static UNMOUNTED: LazyLock<Gauge> = LazyLock::new(|| {
    let help = "Configured disks that the node does not use";
    register_gauge!("cairn_chunkserver_disks_unmounted", help).expect("the name is unique")
});

pub(crate) fn forget_disk(disk: DiskId) {
    for gauges in [&CAPACITY, &USED, &FAILED] {
        gauges.remove_label_values(&[disk.to_string()]).ok();
    }
}

pub(crate) fn observe_disks(disks: &[pb::DiskReport], unmounted: usize) {
    UNMOUNTED.set(unmounted as f64);
    for disk in disks {
        let label = [DiskId(disk.id).to_string()];
        CAPACITY.with_label_values(&label).set(disk.capacity_bytes as f64);
        USED.with_label_values(&label).set(disk.used_bytes as f64);
        FAILED.with_label_values(&label).set(f64::from(!disk.failure.is_empty()));
    }
}
