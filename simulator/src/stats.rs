//! Counts of what the seeds did, which show that a run tested what it claims to.

use std::{collections::BTreeMap, fmt};

use clap::ValueEnum;

/// What a seed does to its cluster. `docs/internals/simulator.md` describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    Crash,
    GracefulRestart,
    PowerCut,
    Blackout,
    CrashInTakeOver,
    Pause,
    Partition,
    Isolation,
    OwnerCutOff,
    Delay,
    Reset,
    LateDuplicate,
    BitFlip,
    RoceStorm,
    LinkFailover,
    Blacklist,
    SlowDisk,
    SwappedDisks,
    GrownDisk,
    Rot,
    BadSector,
    Misdirection,
    DiskErrors,
    LostDisk,
    AbsentDisk,
    Election,
    MasterOutage,
    StaleLeader,
    MasterRestart,
    LostMasters,
    RevertedMasters,
    SlowQuorum,
    LateMasterCalls,
    Drain,
    DiskDrain,
    Maintenance,
    Scrub,
}

/// What the workload and the operator completed. The names are printed in the stats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Activity {
    Write,
    Zero,
    Trim,
    Read,
    Extents,
    Snapshot,
    SnapshotRead,
    Difference,
    SnapshotDelete,
    Rollback,
    Clone,
    Resize,
    Convert,
    Settled,
    Delete,
    ForcedDetach,
    GatewayCrash,
    GatewayStop,
    NbdAttach,
    NbdReconnect,
    NbdRelease,
    NbdHandOver,
    NbdReadmit,
    OldHolderRefused,
    NoSpace,
    FailedRead,
    AcceptLoss,
    NodeHandedOver,
    NodeHandOverCut,
    NodeAdded,
    NodeRemoved,
    TwoCopiesDestroyed,
    TwoTailsDestroyed,
    SoundDiskMissing,
    UnitDestroyed,
    RecoveredWithoutServer,
    WaitEndedByAcceptance,
    NewerFormatRefused,
    SteppedBack,
    FinishRefused,
    LevelRaisedAmidFaults,
    PreviousReleaseRefused,
    CameToRest,
    MastersRecovered,
    RecoveryInterrupted,
    RecoveredWithLostNode,
}

/// The servers' background work, from their own metrics. These count all seeds in this process.
const METRICS: &[(&str, &str)] = &[
    ("link-switch", "cairn_fabric_switches_total"),
    ("take-over", "cairn_blockserver_take_over_seconds"),
    ("abandoned-chunk", "cairn_blockserver_chunks_abandoned_total"),
    ("checkpoint", "cairn_blockserver_checkpoints_total"),
    ("collected-byte", "cairn_blockserver_collected_bytes_total"),
    ("defragmented-byte", "cairn_blockserver_defragmented_bytes_total"),
    ("index-eviction", "cairn_blockserver_index_drops_total"),
    ("index-page-eviction", "cairn_blockserver_index_evictions_total"),
    ("index-page-kept", "cairn_blockserver_index_pages_kept_total"),
    ("index-page-miss", "cairn_blockserver_index_misses_total"),
    ("index-page-read", "cairn_blockserver_index_page_reads_total"),
    ("encoded-byte", "cairn_blockserver_encoded_bytes_total"),
    ("rebuilt-read", "cairn_blockserver_rebuilt_reads_total"),
    ("rebuilt-block", "cairn_chunkserver_rebuilt_blocks_total"),
    ("hedged-read", "cairn_blockserver_hedged_reads_total"),
    ("queued-request", "cairn_chunkserver_queued_total"),
    ("reader-read", "cairn_chunkserver_reader_reads_total"),
    ("forwarded-read", "cairn_chunkserver_forwarded_reads_total"),
    ("repaired-block", "cairn_chunkserver_repaired_blocks_total"),
    ("write-ahead-record", "cairn_ussfs_write_ahead_records_total"),
    ("write-back", "cairn_ussfs_write_backs_total"),
    ("replayed-byte", "cairn_ussfs_replayed_bytes_total"),
    ("lost-write-ahead-record", "cairn_ussfs_damaged_write_ahead_areas_total"),
    ("retired-disk", "cairn_ussfs_disks_retired_total"),
];

/// How often each `Fault` and `Activity` occurred.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub(crate) faults: BTreeMap<Fault, u64>,
    pub(crate) activities: BTreeMap<Activity, u64>,
}

type Counts = Vec<(String, u64)>;

fn named<K: ValueEnum + Ord>(counts: &BTreeMap<K, u64>) -> Counts {
    let entry = |kind: &K| {
        let name = kind.to_possible_value().expect("none is hidden").get_name().to_owned();
        (name, counts.get(kind).copied().unwrap_or(0))
    };
    K::value_variants().iter().map(entry).collect()
}

fn server_counts() -> Counts {
    let families = prometheus::gather();
    let count = |&(name, metric): &(&str, &str)| {
        let families = families.iter().filter(|family| family.name() == metric);
        let total = families.flat_map(|family| family.get_metric()).map(|metric| {
            let counted = format!("{:.0}", metric.get_counter().get_value());
            counted.parse().unwrap_or(0) + metric.get_histogram().get_sample_count()
        });
        (name.to_owned(), total.sum())
    };
    METRICS.iter().map(count).collect()
}

impl Stats {
    pub fn add(&mut self, other: &Self) {
        other.faults.iter().for_each(|(&kind, n)| *self.faults.entry(kind).or_default() += n);
        for (&kind, n) in &other.activities {
            *self.activities.entry(kind).or_default() += n;
        }
    }

    fn sections(&self) -> [(&'static str, Counts); 3] {
        [
            ("faults", named(&self.faults)),
            ("workload", named(&self.activities)),
            ("servers", server_counts()),
        ]
    }

    /// The kinds that never occurred.
    pub fn missing(&self) -> Vec<String> {
        let all = self.sections().into_iter().flat_map(|(_, counts)| counts);
        all.filter(|&(_, count)| count == 0).map(|(name, _)| name).collect()
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const WIDTH: usize = 100;
        for (title, counts) in self.sections() {
            let mut line = format!("{title:9}");
            for (name, count) in counts.into_iter().filter(|&(_, count)| count > 0) {
                let item = format!(" {name}={count}");
                if line.len() + item.len() > WIDTH {
                    writeln!(f, "{}", std::mem::replace(&mut line, " ".repeat(9)))?;
                }
                line += &item;
            }
            writeln!(f, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
