//! The sections of the file, each read into the settings of the crate that it concerns.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result, ensure};
use cairn_frontends::nbd::PlaintextPolicy;
use cairn_protocol::CHUNK_MAX_BYTES;
use cairn_reactor::disk::NvmeName;

use super::{parse_fixed_address, section::Section};
use crate::{
    socket_access::{SocketAccess, parse_mode, parse_owner, parse_user},
    spdk,
};

const MIB: u64 = 1 << 20;
const TIB: u64 = 1 << 40;

/// The section `[master]`.
#[derive(Debug)]
pub struct MasterRole {
    pub listen: SocketAddr,
    pub config: cairn_masters::Config,
}

/// The section `[gateway]`.
#[derive(Clone, Debug)]
pub struct GatewayRole {
    pub socket: Option<PathBuf>,
    pub socket_access: SocketAccess,
    pub listen: Option<SocketAddr>,
    pub config: cairn_frontends::nbd::Config,
}

pub fn master(mut keys: Section, name: &str, masters: &[String]) -> Result<MasterRole> {
    let listen = keys.value("listen", parse_fixed_address)?;
    let directory = keys.value("directory", keys.path())?;
    let mut config = cairn_masters::Config::new(name.to_owned(), PathBuf::new(), masters.to_vec());
    keys.count("snapshot_after_entries", &mut config.snapshot_after_entries, 8..=1_000_000)?;
    let settings = &mut config.settings;
    keys.count("min_copies", &mut settings.min_copies, 2..=3)?;
    // Below two heartbeat intervals, every node would be declared dead between its heartbeats.
    keys.duration("blockserver_dead_after", &mut settings.blockserver_dead_after, 500)?;
    keys.duration(
        "blockserver_unreachable_after",
        &mut settings.blockserver_unreachable_after,
        500,
    )?;
    keys.duration("chunkserver_down_after", &mut settings.chunkserver_down_after, 500)?;
    keys.duration("holder_dead_after", &mut settings.holder_dead_after, 2000)?;
    keys.duration("key_lifetime", &mut settings.key_lifetime, 1000)?;
    keys.duration("key_overlap", &mut settings.key_overlap, 0)?;
    keys.duration("slow_io_after", &mut settings.slow_io_after, 1)?;
    // With 1, a single client could have any BlockServer blacklisted.
    keys.count("blacklist_clients", &mut settings.blacklist_clients, 2..=10_000)?;
    keys.count("blacklist_ios", &mut settings.blacklist_ios, 1..=1_000_000)?;
    keys.duration("blacklist_window", &mut settings.blacklist_window, 5000)?;
    keys.duration("blacklist_for", &mut settings.blacklist_for, 1000)?;
    keys.count("blacklist_max", &mut settings.blacklist_max, 0..=1000)?;
    keys.duration("slow_chunkserver_latency", &mut settings.slow_chunkserver_latency, 1)?;
    keys.duration("slow_chunkserver_for", &mut settings.slow_chunkserver_for, 1000)?;
    keys.duration("repair_delay", &mut settings.repair_delay, 0)?;
    keys.duration("maintenance_default", &mut settings.maintenance_default, 1000)?;
    keys.duration("balance_interval", &mut settings.balance_interval, 100)?;
    keys.duration("balance_after", &mut settings.balance_after, 0)?;
    keys.count("near_segments", &mut settings.near_segments, 0..=1_000_000)?;
    keys.count("balance_slack_permille", &mut settings.balance_slack_permille, 1..=1000)?;
    keys.count("reserve_permille", &mut settings.reserve_permille, 1..=500)?;
    keys.size("reserve_floor", &mut settings.reserve_floor_bytes, MIB..=TIB)?;
    keys.size("chunk_size", &mut settings.chunk_max_bytes, MIB..=CHUNK_MAX_BYTES.into())?;
    keys.finish()?;
    config.directory =
        directory.context("`master.directory` is missing; say where the master keeps its log")?;
    let listen = listen.context(
        "`master.listen` is missing; give the address that `masters` lists for this node",
    )?;
    Ok(MasterRole { listen, config })
}

pub fn blockserver(
    mut keys: Section,
    mut config: cairn_blockserver::Config,
) -> Result<cairn_blockserver::Config> {
    keys.size("index_cache", &mut config.index_cache_bytes, 0..=16 * TIB)?;
    keys.duration("slow_replica_after", &mut config.slow_replica_after, 10)?;
    keys.duration("late_replica_wait", &mut config.late_replica_wait, 0)?;
    keys.duration("space_patience", &mut config.space_patience, 0)?;
    keys.duration("idle_after", &mut config.idle_after, 100)?;
    keys.size("checkpoint_after", &mut config.replay_bytes, MIB..=TIB)?;
    keys.size("share_window", &mut config.share_window_bytes, 0..=64 * MIB)?;
    keys.duration("encode_after", &mut config.encode_after, 0)?;
    keys.count("hedge_percent", &mut config.hedge_percent, 0..=100)?;
    keys.finish()?;
    Ok(config)
}

pub fn chunkserver(
    mut keys: Section,
    mut config: cairn_chunkserver::Config,
) -> Result<cairn_chunkserver::Config> {
    let path = keys.path();
    let disks = keys.list("disks", |text| {
        NvmeName::of(text.as_ref())?.map_or_else(|| path(text), |name| Ok(name.to_path()))
    })?;
    keys.rate_or_auto("repair_rate_busy", &mut config.repair_busy_bytes_per_second, MIB..=TIB)?;
    keys.rate("repair_rate_idle", &mut config.repair_idle_bytes_per_second, MIB..=TIB)?;
    keys.duration("scrub_interval", &mut config.scrub_interval, 0)?;
    keys.size("extent_size", &mut config.extent_bytes, 64 << 10..=CHUNK_MAX_BYTES.into())?;
    keys.flag("discard", &mut config.discard)?;
    keys.size("queue_size", &mut config.queue_bytes, 16 * MIB..=TIB)?;
    keys.size("device_queue", &mut config.device_queue_bytes, 0..=TIB)?;
    keys.finish()?;
    ensure!(
        config.extent_bytes.is_power_of_two(),
        "`chunkserver.extent_size` is not a power of two"
    );
    config.disks = disks.context("`chunkserver.disks` is missing; list its devices or files")?;
    let max = cairn_chunkserver::Config::DISKS_MAX;
    ensure!(config.disks.len() <= max, "`chunkserver.disks` lists more than {max}");
    Ok(config)
}

/// `memory_bytes` is the size that the pool would have without SPDK.
pub fn spdk(keys: Option<Section>, memory_bytes: usize) -> Result<spdk::Settings> {
    let mut settings = spdk::Settings { memory_bytes, ..Default::default() };
    let Some(mut keys) = keys else { return Ok(settings) };
    keys.size("memory", &mut settings.memory_bytes, 16 * MIB..=TIB)?;
    keys.duration("timeout", &mut settings.timeout, 1000)?;
    keys.finish()?;
    Ok(settings)
}

pub fn gateway(mut keys: Section) -> Result<GatewayRole> {
    let socket = keys.value("socket", keys.path())?;
    let socket_access = socket_access(&mut keys)?;
    let listen = keys.value("listen", parse_fixed_address)?;
    let plaintext = plaintext(&mut keys, listen)?;
    let mut config = cairn_frontends::nbd::Config::new(cairn_security::Guard::without_credential());
    config.plaintext = plaintext;
    keys.count("connections_max", &mut config.connections_max, 1..=65_536)?;
    keys.duration("handshake_timeout", &mut config.handshake_timeout, 100)?;
    keys.duration("stall_timeout", &mut config.stall_timeout, 100)?;
    keys.finish()?;
    ensure!(socket.is_some() || listen.is_some(), "[gateway] needs `socket`, `listen` or both");
    ensure!(
        socket.is_some() || (socket_access.owner.is_none() && socket_access.mode.is_none()),
        "`gateway.socket_owner` and `gateway.socket_mode` do nothing for TCP; set `socket` too"
    );
    Ok(GatewayRole { socket, socket_access, listen, config })
}

fn socket_access(keys: &mut Section) -> Result<SocketAccess> {
    let owner = keys.value("socket_owner", parse_owner)?;
    // A TOML octal such as 0o660 arrives in decimal. Read as octal, none of these is a valid mode.
    let usual = [0o600, 0o660, 0o666, 0o700, 0o770, 0o777];
    let mode = keys.value("socket_mode", |text| {
        usual.into_iter().find(|mode| mode.to_string() == text).map_or_else(|| parse_mode(text), Ok)
    })?;
    let access = SocketAccess { owner, mode };
    keys.record_value("socket_mode", format!("{:04o}", access.mode()));
    Ok(access)
}

fn plaintext(keys: &mut Section, listen: Option<SocketAddr>) -> Result<PlaintextPolicy> {
    let mut exposed = false;
    keys.flag("allow_remote_without_tls", &mut exposed)?;
    let user = keys.value("allow_user_without_tls", parse_user)?;
    let mut required = !exposed && user.is_none();
    keys.flag("require_tls", &mut required)?;
    ensure!(
        !(exposed && required),
        "`gateway.require_tls` and `gateway.allow_remote_without_tls` contradict each other"
    );
    Ok(match user {
        _ if required => PlaintextPolicy::Nobody,
        _ if exposed => PlaintextPolicy::Anybody,
        Some(uid) => PlaintextPolicy::User(uid),
        None if listen.is_some_and(|address| address.ip().is_loopback()) => {
            PlaintextPolicy::Anybody
        }
        None => PlaintextPolicy::Nobody,
    })
}
