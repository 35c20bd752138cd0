//! The sections of the roles, each applied to the defaults of the crate that it concerns.

use std::{collections::BTreeSet, net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result, ensure};
use cairn_config::{Source, schema};
use cairn_frontends::nbd::PlaintextPolicy;

use crate::{
    socket_access::{SocketAccess, parse_owner, parse_user},
    spdk,
};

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

pub fn master(
    keys: &mut schema::Master,
    source: &Source,
    name: &str,
    masters: &[String],
) -> Result<MasterRole> {
    let directory = (source.path_of(&keys.directory))
        .context("`master.directory` is missing; say where the master keeps its log")?;
    let listen = keys.listen.get().context(
        "`master.listen` is missing; give the address that `masters` lists for this node",
    )?;
    let mut config = cairn_masters::Config::new(name.to_owned(), directory, masters.to_vec());
    keys.snapshot_after_entries.apply(&mut config.snapshot_after_entries);
    let settings = &mut config.settings;
    keys.min_copies.apply(&mut settings.min_copies);
    keys.blockserver_dead_after.apply(&mut settings.blockserver_dead_after);
    keys.blockserver_unreachable_after.apply(&mut settings.blockserver_unreachable_after);
    keys.chunkserver_down_after.apply(&mut settings.chunkserver_down_after);
    keys.holder_dead_after.apply(&mut settings.holder_dead_after);
    keys.key_lifetime.apply(&mut settings.key_lifetime);
    keys.key_overlap.apply(&mut settings.key_overlap);
    keys.slow_io_after.apply(&mut settings.slow_io_after);
    keys.blacklist_clients.apply(&mut settings.blacklist_clients);
    keys.blacklist_ios.apply(&mut settings.blacklist_ios);
    keys.blacklist_window.apply(&mut settings.blacklist_window);
    keys.blacklist_for.apply(&mut settings.blacklist_for);
    keys.blacklist_max.apply(&mut settings.blacklist_max);
    keys.slow_chunkserver_latency.apply(&mut settings.slow_chunkserver_latency);
    keys.slow_chunkserver_for.apply(&mut settings.slow_chunkserver_for);
    keys.repair_delay.apply(&mut settings.repair_delay);
    keys.maintenance_default.apply(&mut settings.maintenance_default);
    keys.balance_interval.apply(&mut settings.balance_interval);
    keys.balance_after.apply(&mut settings.balance_after);
    keys.near_segments.apply(&mut settings.near_segments);
    keys.balance_slack_permille.apply(&mut settings.balance_slack_permille);
    keys.reserve_permille.apply(&mut settings.reserve_permille);
    keys.reserve_floor.apply(&mut settings.reserve_floor_bytes);
    keys.chunk_size.apply(&mut settings.chunk_max_bytes);
    Ok(MasterRole { listen, config })
}

pub fn blockserver(keys: &mut schema::BlockServer, config: &mut cairn_blockserver::Config) {
    keys.index_cache.apply(&mut config.index_cache_bytes);
    keys.slow_replica_after.apply(&mut config.slow_replica_after);
    keys.late_replica_wait.apply(&mut config.late_replica_wait);
    keys.space_patience.apply(&mut config.space_patience);
    keys.idle_after.apply(&mut config.idle_after);
    keys.checkpoint_after.apply(&mut config.replay_bytes);
    keys.share_window.apply(&mut config.share_window_bytes);
    keys.encode_after.apply(&mut config.encode_after);
    keys.hedge_percent.apply(&mut config.hedge_percent);
    keys.defragment_rate.apply(&mut config.defragment_bytes_per_s);
}

pub fn chunkserver(
    keys: &mut schema::ChunkServer,
    source: &Source,
    mut config: cairn_chunkserver::Config,
) -> Result<cairn_chunkserver::Config> {
    keys.repair_rate_busy.apply(&mut config.repair_busy_bytes_per_second);
    keys.repair_rate_idle.apply(&mut config.repair_idle_bytes_per_second);
    keys.scrub_interval.apply(&mut config.scrub_interval);
    keys.extent_size.apply(&mut config.extent_bytes);
    keys.discard.apply(&mut config.discard);
    keys.queue_size.apply(&mut config.queue_bytes);
    keys.device_queue.apply(&mut config.device_queue_bytes);
    let at = source.locate("chunkserver.extent_size");
    ensure!(config.extent_bytes.is_power_of_two(), "{at} is not a power of two");

    let (at, max) = (source.locate("chunkserver.disks"), cairn_chunkserver::Config::DISKS_MAX);
    let disks =
        keys.disks.get().context("`chunkserver.disks` is missing; list its devices or files")?;
    ensure!(disks.len() <= max, "{at} lists more than {max}");
    config.disks = disks.into_iter().map(|disk| source.resolve(disk)).collect();
    let mut seen = BTreeSet::new();
    for disk in &config.disks {
        ensure!(seen.insert(disk), "{at}: {disk:?} is listed twice");
    }
    Ok(config)
}

/// `memory_bytes` is the size that the pool would have without SPDK.
pub fn spdk(keys: Option<&mut schema::Spdk>, memory_bytes: usize) -> spdk::Settings {
    let mut settings = spdk::Settings { memory_bytes, ..Default::default() };
    if let Some(keys) = keys {
        keys.memory.apply(&mut settings.memory_bytes);
        keys.timeout.apply(&mut settings.timeout);
    }
    settings
}

pub fn gateway(keys: &mut schema::Gateway, source: &Source) -> Result<GatewayRole> {
    let (socket, listen) = (source.path_of(&keys.socket), keys.listen.get());
    let owner = keys.socket_owner.get().as_deref().map(parse_owner).transpose();
    let owner = owner.with_context(|| source.locate("gateway.socket_owner"))?;
    let socket_access = SocketAccess { owner, mode: keys.socket_mode.get() };
    // This only records the mode in force, whose default depends on the owner.
    keys.socket_mode.apply(&mut socket_access.mode());
    let mut config = cairn_frontends::nbd::Config::new(cairn_security::Guard::without_credential());
    config.plaintext = plaintext(keys, source)?;
    keys.connections_max.apply(&mut config.connections_max);
    keys.handshake_timeout.apply(&mut config.handshake_timeout);
    keys.stall_timeout.apply(&mut config.stall_timeout);
    ensure!(socket.is_some() || listen.is_some(), "[gateway] needs `socket`, `listen` or both");
    ensure!(
        socket.is_some() || (socket_access.owner.is_none() && socket_access.mode.is_none()),
        "`gateway.socket_owner` and `gateway.socket_mode` do nothing for TCP; set `socket` too"
    );
    Ok(GatewayRole { socket, socket_access, listen, config })
}

fn plaintext(keys: &mut schema::Gateway, source: &Source) -> Result<PlaintextPolicy> {
    let mut exposed = false;
    keys.allow_remote_without_tls.apply(&mut exposed);
    let user = keys.allow_user_without_tls.get().as_deref().map(parse_user).transpose();
    let user = user.with_context(|| source.locate("gateway.allow_user_without_tls"))?;
    let mut required = !exposed && user.is_none();
    keys.require_tls.apply(&mut required);
    ensure!(
        !(exposed && required),
        "`gateway.require_tls` and `gateway.allow_remote_without_tls` contradict each other"
    );
    Ok(match user {
        _ if required => PlaintextPolicy::Nobody,
        _ if exposed => PlaintextPolicy::Anybody,
        Some(uid) => PlaintextPolicy::User(uid),
        None if keys.listen.get().is_some_and(|address| address.ip().is_loopback()) => {
            PlaintextPolicy::Anybody
        }
        None => PlaintextPolicy::Nobody,
    })
}
