//! A BlockServer's settings.

use std::{net::SocketAddr, time::Duration};

use cairn_protocol::CHUNK_MAX_BYTES;

/// A BlockServer's identity and tuning.
#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    /// Where others reach this node's fabric.
    pub address: SocketAddr,
    pub failure_domain: String,
    /// Above this, indexes are paged out, and those of idle segments dropped from memory. Workers
    /// share it equally.
    pub index_cache_bytes: u64,
    /// How long an append waits for a replica after another has answered, before the log goes on
    /// in a chunk without it.
    pub slow_replica_after: Duration,
    /// How long segment recovery waits for a silent replica that it could do without, when all the
    /// replicas that answer have restarted. A replica that it needs is waited for without limit.
    pub late_replica_wait: Duration,
    /// How long a write waits for GC to free space before it fails.
    pub space_patience: Duration,
    /// A segment with no writes for this long is idle: GC is more thorough with it, and its index
    /// may be dropped once it has no reads either.
    pub idle_after: Duration,
    /// A log starts with chunks of the least size, and a busy one grows them to the greatest.
    pub chunk_min_bytes: u32,
    pub chunk_max_bytes: u32,
    /// A log asks for packed chunks while its node is writing this many logs, and its appends
    /// have fewer units than this on average. Packing writes the data twice, which pays only for
    /// small appends that have others to share a device write with.
    pub packed_logs_min: usize,
    pub packed_mean_units: usize,
    /// A checkpoint is taken when the log since the last is this long, and eight times as long as
    /// a checkpoint.
    pub replay_bytes: u64,
    /// Unchanged pages stay in a chunk of an earlier checkpoint while they fill this many
    /// thousandths of it.
    pub checkpoint_keep_permille: u32,
    /// The bytes of reads, and of appends, that a volume may have in flight on a worker while
    /// another volume there needs less. 0 turns fair shares off.
    pub share_window_bytes: u32,
    /// The most extra reads that hedging may cause, as a percentage of all reads.
    pub hedge_percent: u32,
    /// How long a chunk of a coded volume stays replicated while its segment is being written.
    pub encode_after: Duration,
    /// How fast a worker rewrites scattered ranges that are being read. 0 turns that off.
    pub defragment_bytes_per_s: u64,
}

impl Config {
    pub fn new(name: String, address: SocketAddr, failure_domain: String) -> Self {
        Self {
            name,
            address,
            failure_domain,
            index_cache_bytes: 4 << 30,
            slow_replica_after: Duration::from_millis(500),
            late_replica_wait: Duration::from_secs(30),
            space_patience: Duration::from_secs(30),
            idle_after: Duration::from_secs(2),
            chunk_min_bytes: 1 << 20,
            chunk_max_bytes: CHUNK_MAX_BYTES,
            packed_logs_min: 4,
            packed_mean_units: 3,
            replay_bytes: 64 << 20,
            checkpoint_keep_permille: 500,
            share_window_bytes: 128 << 10,
            hedge_percent: 5,
            encode_after: Duration::from_secs(10),
            defragment_bytes_per_s: 16 << 20,
        }
    }

    pub(crate) fn assert_valid(&self) {
        assert!((32 << 10..=self.chunk_max_bytes).contains(&self.chunk_min_bytes));
        assert!(self.chunk_max_bytes <= CHUNK_MAX_BYTES);
    }
}
