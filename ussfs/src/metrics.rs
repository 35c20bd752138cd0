//! Counters over all of a process's disks.

use std::sync::LazyLock;

use cairn_metrics::{IntCounter, register_counter};

macro_rules! counters {
    ($($item:ident $name:literal $help:literal,)*) => {$(
        pub(crate) static $item: LazyLock<IntCounter> =
            LazyLock::new(|| register_counter($name, $help));
    )*};
}

counters! {
    FLUSHES "cairn_ussfs_flushes_total" "Device flushes, each shared by a batch of writes",
    JOURNAL_COMMITS "cairn_ussfs_journal_commits_total" "Batches that wrote to the journal",
    COMPACTIONS "cairn_ussfs_compactions_total" "Journals compacted into a new table",
    READ_ERRORS "cairn_ussfs_read_errors_total" "Reads of chunks that a device failed",
    RETIRED "cairn_ussfs_disks_retired_total" "Disks retired for their errors",
}
