//! What an operator, or the simulator, can tune. Only the leader reads the settings, and its
//! decisions reach the Raft log as commands, so masters may have different settings.

use std::time::Duration;

use cairn_protocol::CHUNK_MAX_BYTES;

/// The leader's timeouts and limits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// How often the leader looks for something to do.
    pub tick: Duration,
    /// A tick that is this late means that the leader stalled, so nodes' silence proves nothing.
    pub stall_after: Duration,
    /// How long one key signs capabilities, and how long the key stays valid after that.
    pub key_lifetime: Duration,
    pub key_overlap: Duration,
    /// The silence after which a BlockServer's segments move.
    pub blockserver_dead_after: Duration,
    /// The same, once a client has found the BlockServer unreachable.
    pub blockserver_unreachable_after: Duration,
    pub chunkserver_down_after: Duration,
    pub holder_dead_after: Duration,
    /// Clients complain of a read or write that takes this long.
    pub slow_io_after: Duration,
    /// A BlockServer is blacklisted once this many clients have each complained of this many
    /// requests within the window.
    pub blacklist_clients: usize,
    pub blacklist_ios: u64,
    pub blacklist_window: Duration,
    pub blacklist_for: Duration,
    /// The most entries that the blacklist may have, the operator's included.
    pub blacklist_max: u32,
    /// A ChunkServer whose calls take less than this is never slow, however fast the others are.
    pub slow_chunkserver_latency: Duration,
    pub slow_chunkserver_for: Duration,
    /// How long a ChunkServer stays down before its chunks are copied elsewhere.
    pub repair_delay: Duration,
    /// How long a replica may lag behind its chunk's creation or seal before that is a fault.
    pub replica_grace: Duration,
    /// How long a ChunkServer may leave a new replica untouched, before another disk is tried.
    pub repair_timeout: Duration,
    /// The most seal tasks, and the most repair tasks, that one ChunkServer is given at a time.
    pub tasks_per_node: usize,
    /// The most bytes that one ChunkServer's repair tasks may add up to.
    pub task_bytes_per_node: u64,
    /// The most replica reports in one round of heartbeats, all nodes together.
    pub reports_per_round: usize,
    /// When more chunks than this would be marked dirty, the leader scans all chunks instead.
    pub dirty_max: usize,
    /// The fewest copies that a new chunk of a three-copy volume may have: 2 or 3.
    pub min_copies: usize,
    /// The most capacity that a chunk gets, unless its owner's minimum is more.
    pub chunk_max_bytes: u32,
    /// The share of each disk that is kept back from users' writes.
    pub reserve_permille: u64,
    /// The least that a disk keeps back, unless that is more than an eighth of it.
    pub reserve_floor_bytes: u64,
    /// The pause between rounds of balancing.
    pub balance_interval: Duration,
    /// How long a node must have been up before balancing gives it segments or replicas.
    pub balance_after: Duration,
    /// Balancing leaves disks alone whose fill differs by less than this.
    pub balance_slack_permille: u64,
    /// A node serves the volumes of its own gateway until it has this many more segments than the
    /// least loaded node.
    pub near_segments: usize,
    pub maintenance_default: Duration,
    /// How long a snapshot may stay pending, and how long a pending clone may make no progress.
    pub snapshot_timeout: Duration,
    /// The silence of an import or export after which its temporary volume or snapshot is deleted.
    pub temporary_ttl: Duration,
    /// About how many chunks one command visits to delete, clone or convert a volume.
    pub step_chunks: u32,
    /// The smallest segment and stripe of a new volume. No configuration key sets these.
    pub segment_min_bytes: u64,
    pub stripe_min_bytes: u32,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            tick: Duration::from_millis(100),
            stall_after: Duration::from_millis(250),
            key_lifetime: Duration::from_secs(24 * 3600),
            key_overlap: Duration::from_secs(3600),
            blockserver_dead_after: Duration::from_secs(2),
            blockserver_unreachable_after: Duration::from_millis(550),
            chunkserver_down_after: Duration::from_secs(2),
            holder_dead_after: Duration::from_secs(5),
            slow_io_after: Duration::from_millis(500),
            blacklist_clients: 3,
            blacklist_ios: 5,
            blacklist_window: Duration::from_secs(30),
            blacklist_for: Duration::from_secs(10 * 60),
            blacklist_max: 3,
            slow_chunkserver_latency: Duration::from_millis(20),
            slow_chunkserver_for: Duration::from_secs(30),
            repair_delay: Duration::from_secs(10),
            replica_grace: Duration::from_secs(3),
            repair_timeout: Duration::from_secs(30),
            tasks_per_node: 256,
            task_bytes_per_node: 512 << 20,
            reports_per_round: 1 << 16,
            dirty_max: 1 << 17,
            min_copies: 2,
            chunk_max_bytes: CHUNK_MAX_BYTES,
            reserve_permille: 40,
            reserve_floor_bytes: 64 << 20,
            balance_interval: Duration::from_secs(2),
            balance_after: Duration::from_secs(10),
            balance_slack_permille: 50,
            near_segments: 8,
            maintenance_default: Duration::from_secs(30 * 60),
            snapshot_timeout: Duration::from_secs(60),
            temporary_ttl: Duration::from_secs(10 * 60),
            step_chunks: 8192,
            segment_min_bytes: 16 << 20,
            stripe_min_bytes: 1 << 20,
        }
    }
}
