//! The sections that concern links between processes: `[fabric]`, `[rdma]` and `[watchdog]`.

use anyhow::{Result, bail};
use cairn_config::{Source, schema};
use cairn_fabric::RdmaConfig;
use cairn_watchdog::Response;

pub fn fabric(keys: &mut schema::Fabric, config: &mut cairn_fabric::Config) {
    keys.connect_timeout.apply(&mut config.connect_timeout);
    keys.handshake_timeout.apply(&mut config.handshake_timeout);
    keys.silence_timeout.apply(&mut config.silence_timeout);
    keys.slow_call_after.apply(&mut config.slow_call_after);
    keys.connections_max.apply(&mut config.connections_max);
    keys.shared_memory.apply(&mut config.shared_memory);
    keys.link_groups.apply(&mut config.sharing);
}

pub fn rdma(keys: &mut schema::Rdma, source: &Source, config: &mut RdmaConfig) {
    keys.enabled.apply(&mut config.enabled);
    if let Some(addresses) = keys.address.get() {
        (config.address, config.second_address) = (addresses[0], addresses.get(1).copied());
    }
    keys.podset.apply(&mut config.podset);
    keys.memory.apply(&mut config.memory_bytes);
    keys.credits.apply(&mut config.credits);
    keys.reads_max.apply(&mut config.reads_max);
    keys.timeout.apply(&mut config.timeout);
    keys.retries.apply(&mut config.retries);
    keys.traffic_class.apply(&mut config.traffic_class);
    keys.service_level.apply(&mut config.service_level);
    keys.retry_after.apply(&mut config.retry_after);
    let probing = &mut config.probing;
    keys.hold_down_max.apply(&mut probing.hold_down_max);
    keys.probe_interval.apply(&mut probing.interval);
    keys.idle_probe_interval.apply(&mut probing.idle_interval);
    keys.probe_timeout.apply(&mut probing.timeout);
    keys.probe_failures.apply(&mut probing.failures);
    keys.probe_successes.apply(&mut probing.successes);
    keys.latency_max.apply(&mut probing.latency_max);
    keys.umr.apply(&mut config.umr);
    keys.crc_offload.apply(&mut config.crc_offload);
    if let Some(path) = source.path_of(&keys.mlx5_library) {
        config.mlx5_library = path;
    }
}

pub fn watchdog(keys: &mut schema::Watchdog, source: &Source) -> Result<cairn_watchdog::Config> {
    let mut config = cairn_watchdog::Config::default();
    keys.interval.apply(&mut config.interval);
    config.priority = keys.priority.get();
    keys.paused_permille.apply(&mut config.paused_permille);
    keys.pause_frames_per_second.apply(&mut config.pause_frames_per_second);
    keys.storm_after.apply(&mut config.storm_after);
    keys.calm_after.apply(&mut config.calm_after);
    if let Some(text) = keys.response.get() {
        config.response = match text.to_lowercase().as_str() {
            "switch" => Response::Switch,
            "shutdown" => Response::Shutdown,
            "alert" => Response::Alert,
            _ => bail!(
                "{}: {text:?} is not one of switch, shutdown and alert",
                source.locate("watchdog.response")
            ),
        };
    }
    keys.shutdown_for.apply(&mut config.shutdown_for);
    keys.retransmits_per_second.apply(&mut config.retransmits_per_second);
    keys.drift_interval.apply(&mut config.drift_interval);
    let mask = |bits: Vec<u8>| bits.into_iter().fold(0, |all, bit| all | bit);
    config.expected = cairn_watchdog::Expected {
        pfc: keys.pfc.get().map(mask),
        ecn: keys.ecn.get().map(mask),
        dcqcn: keys.dcqcn.get().unwrap_or_default(),
        qos: keys.qos.get().unwrap_or_default(),
        mtu: keys.mtu.get(),
        lro: keys.lro.get(),
        numa_node: keys.numa_node.get(),
    };
    config.sysfs = source.path_of(&keys.sysfs).unwrap_or(config.sysfs);
    config.statistics = source.path_of(&keys.statistics);
    Ok(config)
}
