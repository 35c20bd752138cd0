//! Every key of the file, with the kind and range of its value, in the order in which
//! `cairn node --check` prints them. `docs/reference/configuration.md` gives their meanings.

use cairn_fabric::{Probing, RdmaConfig};
use cairn_masters_client::MASTERS_MAX;
use cairn_protocol::CHUNK_MAX_BYTES;
use serde::{Deserialize, Serialize};

use crate::{Key, kinds::*};

const MIB: u64 = 1 << 20;
const TIB: u64 = 1 << 40;
const CHUNK: u64 = CHUNK_MAX_BYTES as u64;

/// The keys above the first section, and the sections.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Keys {
    pub masters: Key<List<MasterAddress, MASTERS_MAX>>,
    pub credential: Key<Path>,
    pub authority: Key<Path>,
    pub name: Key<NodeName>,
    pub failure_domain: Key<DomainName>,
    pub listen: Key<FixedAddress>,
    pub advertise: Key<FixedAddress>,
    pub metrics: Key<Address>,
    pub log: Key<LogLevel>,
    pub cpus: Key<List<Cpu>>,
    pub threads: Key<Count<1, 256>>,
    pub numa: Key<Flag>,
    pub spin: Key<SpinTime>,
    pub io_driver: Key<Driver>,
    pub log_format: Key<IsJson>,
    pub hand_over_limit: Key<Time<0>>,
    pub fabric: Option<Fabric>,
    pub watchdog: Option<Watchdog>,
    pub rdma: Option<Rdma>,
    pub spdk: Option<Spdk>,
    pub master: Option<Master>,
    pub blockserver: Option<BlockServer>,
    pub chunkserver: Option<ChunkServer>,
    pub gateway: Option<Gateway>,
}

impl Keys {
    pub(crate) const SECTIONS: [&str; 8] =
        ["fabric", "watchdog", "rdma", "spdk", "master", "blockserver", "chunkserver", "gateway"];
}

/// `[fabric]`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "a section")]
pub struct Fabric {
    pub protection: Key<FrameProtection>,
    pub connect_timeout: Key<Time<100>>,
    pub handshake_timeout: Key<Time<100>>,
    pub silence_timeout: Key<Time<100>>,
    pub slow_call_after: Key<Time<1>>,
    pub connections_max: Key<Count<16, { 1 << 20 }>>,
    pub shared_memory: Key<Flag>,
    pub link_groups: Key<LinkGroups>,
}

/// `[watchdog]`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "a section")]
pub struct Watchdog {
    pub interval: Key<Time<20>>,
    pub priority: Key<Priority>,
    pub paused_permille: Key<Count<1, 1000>>,
    pub pause_frames_per_second: Key<Count<1, { 1 << 32 }>>,
    pub storm_after: Key<Time<20>>,
    pub calm_after: Key<Time<20>>,
    pub response: Key<Text>,
    pub shutdown_for: Key<Time<100>>,
    pub retransmits_per_second: Key<Count<1, { 1 << 32 }>>,
    pub drift_interval: Key<Time<20>>,
    pub pfc: Key<List<PriorityBit>>,
    pub ecn: Key<List<PriorityBit>>,
    pub dcqcn: Key<List<Parameter>>,
    pub qos: Key<List<DscpMapping>>,
    pub mtu: Key<Number>,
    pub lro: Key<Flag>,
    pub numa_node: Key<Number>,
    pub sysfs: Key<Path>,
    pub statistics: Key<Path>,
}

/// `[rdma]`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "a section")]
pub struct Rdma {
    pub enabled: Key<FlagOrAuto>,
    pub address: Key<List<Ip, { RdmaConfig::PORTS_MAX }>>,
    pub podset: Key<PodsetName>,
    pub memory: Key<Size<{ 16 * MIB }, TIB>>,
    pub credits: Key<Count<1, { RdmaConfig::CREDITS_MAX as u64 }>>,
    pub reads_max: Key<Count<1, 65_536>>,
    pub timeout: Key<Time<1>>,
    /// With 7, a stalled link would never fail.
    pub retries: Key<Count<0, 6>>,
    pub traffic_class: Key<Count<0, 255>>,
    pub service_level: Key<Count<0, 15>>,
    pub retry_after: Key<Time<10>>,
    pub hold_down_max: Key<Time<10>>,
    pub probe_interval: Key<Time<1>>,
    pub idle_probe_interval: Key<Time<10>>,
    pub probe_timeout: Key<Time<1>>,
    pub probe_failures: Key<Count<0, { Probing::FAILURES_MAX as u64 }>>,
    pub probe_successes: Key<Count<0, 10_000>>,
    pub latency_max: Key<Time<1>>,
    pub umr: Key<Flag>,
    pub crc_offload: Key<Flag>,
    pub mlx5_library: Key<Path>,
}

/// `[spdk]`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "a section")]
pub struct Spdk {
    pub memory: Key<Size<{ 16 * MIB }, TIB>>,
    pub timeout: Key<Time<1000>>,
}

/// `[master]`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "a section")]
pub struct Master {
    pub listen: Key<FixedAddress>,
    pub directory: Key<Path>,
    pub snapshot_after_entries: Key<Count<8, 1_000_000>>,
    pub min_copies: Key<Count<2, 3>>,
    /// Below two heartbeat intervals, every node would be declared dead between its heartbeats.
    pub blockserver_dead_after: Key<Time<500>>,
    pub blockserver_unreachable_after: Key<Time<500>>,
    pub chunkserver_down_after: Key<Time<500>>,
    pub holder_dead_after: Key<Time<2000>>,
    pub key_lifetime: Key<Time<1000>>,
    pub key_overlap: Key<Time<0>>,
    pub slow_io_after: Key<Time<1>>,
    /// With 1, a single client could have any BlockServer blacklisted.
    pub blacklist_clients: Key<Count<2, 10_000>>,
    pub blacklist_ios: Key<Count<1, 1_000_000>>,
    pub blacklist_window: Key<Time<5000>>,
    pub blacklist_for: Key<Time<1000>>,
    pub blacklist_max: Key<Count<0, 1000>>,
    pub slow_chunkserver_latency: Key<Time<1>>,
    pub slow_chunkserver_for: Key<Time<1000>>,
    pub repair_delay: Key<Time<0>>,
    pub maintenance_default: Key<Time<1000>>,
    pub balance_interval: Key<Time<100>>,
    pub balance_after: Key<Time<0>>,
    pub near_segments: Key<Count<0, 1_000_000>>,
    pub balance_slack_permille: Key<Count<1, 1000>>,
    pub reserve_permille: Key<Count<1, 500>>,
    pub reserve_floor: Key<Size<MIB, TIB>>,
    pub chunk_size: Key<Size<MIB, CHUNK>>,
}

/// `[blockserver]`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "a section")]
pub struct BlockServer {
    pub index_cache: Key<Size<0, { 16 * TIB }>>,
    pub slow_replica_after: Key<Time<10>>,
    pub late_replica_wait: Key<Time<0>>,
    pub space_patience: Key<Time<0>>,
    pub idle_after: Key<Time<100>>,
    pub checkpoint_after: Key<Size<MIB, TIB>>,
    pub share_window: Key<Size<0, { 64 * MIB }>>,
    pub encode_after: Key<Time<0>>,
    pub hedge_percent: Key<Count<0, 100>>,
    pub defragment_rate: Key<Rate<0, TIB>>,
}

/// `[chunkserver]`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "a section")]
pub struct ChunkServer {
    pub disks: Key<List<Disk>>,
    pub repair_rate_busy: Key<OrAuto<Rate<MIB, TIB>>>,
    pub repair_rate_idle: Key<Rate<MIB, TIB>>,
    pub scrub_interval: Key<Time<0>>,
    pub extent_size: Key<Size<{ 64 << 10 }, CHUNK>>,
    pub discard: Key<Flag>,
    pub queue_size: Key<Size<{ 16 * MIB }, TIB>>,
    pub device_queue: Key<Size<0, TIB>>,
}

/// `[gateway]`.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, expecting = "a section")]
pub struct Gateway {
    pub socket: Key<Path>,
    pub socket_owner: Key<Text>,
    pub socket_mode: Key<Mode>,
    pub listen: Key<FixedAddress>,
    pub allow_remote_without_tls: Key<Flag>,
    pub allow_user_without_tls: Key<Text>,
    pub require_tls: Key<Flag>,
    pub connections_max: Key<Count<1, 65_536>>,
    pub handshake_timeout: Key<Time<100>>,
    pub stall_timeout: Key<Time<100>>,
}
