//! Counters over all of a process's disks.

use cairn_metrics::counters;

counters! {
    FLUSHES "cairn_ussfs_flushes_total" "Device flushes, each shared by a batch of writes",
    DEVICE_WRITES "cairn_ussfs_device_writes_total" "Writes of data and metadata to the devices",
    WRITTEN_BYTES "cairn_ussfs_written_bytes_total" "The bytes of those writes",
    WRITE_AHEAD_RECORDS "cairn_ussfs_write_ahead_records_total" "Batches that wrote to a write-ahead area",
    WRITE_BACKS "cairn_ussfs_write_backs_total" "Times that a packed chunk was written to its extents",
    REPLAYED_BYTES "cairn_ussfs_replayed_bytes_total" "Bytes that mounts took from write-ahead areas",
    LOST_RECORDS "cairn_ussfs_damaged_write_ahead_areas_total" "Mounts that found a write-ahead record lost",
    JOURNAL_COMMITS "cairn_ussfs_journal_commits_total" "Batches that wrote to the journal",
    COMPACTIONS "cairn_ussfs_compactions_total" "Journals compacted into a new table",
    READ_ERRORS "cairn_ussfs_read_errors_total" "Reads of chunks that a device failed",
    RETIRED "cairn_ussfs_disks_retired_total" "Disks retired for their errors",
}

pub(crate) fn count_write(bytes: usize) {
    DEVICE_WRITES.inc();
    WRITTEN_BYTES.inc_by(bytes as u64);
}
