//! The sections that concern links between processes: `[fabric]` and `[rdma]`.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use cairn_fabric::{Probing, RdmaConfig, Sharing};

use super::{parse_name, section::Section};

pub fn fabric(keys: Option<Section>) -> Result<cairn_fabric::Config> {
    // The daemon puts its own guard in, once it has loaded the credential.
    let mut config = cairn_fabric::Config::new(cairn_security::Guard::without_credential());
    config.shared_memory = true;
    let Some(mut keys) = keys else { return Ok(config) };
    keys.set("protection", &mut config.protection, |text| {
        text.parse().map_err(anyhow::Error::msg)
    })?;
    keys.duration("connect_timeout", &mut config.connect_timeout, 100)?;
    keys.duration("handshake_timeout", &mut config.handshake_timeout, 100)?;
    keys.duration("silence_timeout", &mut config.silence_timeout, 100)?;
    keys.duration("slow_call_after", &mut config.slow_call_after, 1)?;
    keys.count("connections_max", &mut config.connections_max, 16..=1 << 20)?;
    keys.flag("shared_memory", &mut config.shared_memory)?;
    keys.set("link_groups", &mut config.sharing, parse_sharing)?;
    keys.finish()?;
    Ok(config)
}

fn parse_sharing(text: &str) -> Result<Sharing> {
    match text.to_lowercase().as_str() {
        "auto" => Ok(Sharing::Automatic),
        "mesh" => Ok(Sharing::Mesh),
        number => number.parse().ok().map(Sharing::Groups).with_context(|| {
            format!("{text:?} is neither a number of groups from 1 up, nor \"mesh\" or \"auto\"")
        }),
    }
}

/// Parses an IP address that identifies a NIC.
pub fn parse_ip(text: &str) -> Result<IpAddr> {
    let address: IpAddr = text.trim().parse().ok().with_context(|| {
        format!("{text:?} is no IP address; write one without a port, such as 10.0.0.1")
    })?;
    ensure!(!address.is_unspecified(), "{address} names no interface; give the NIC's own address");
    Ok(address)
}

/// `config` holds the defaults.
pub fn rdma(mut keys: Section, mut config: RdmaConfig) -> Result<RdmaConfig> {
    keys.set("enabled", &mut config.enabled, |text| match text.to_lowercase().as_str() {
        "auto" => Ok(None),
        "true" | "yes" | "on" => Ok(Some(true)),
        "false" | "no" | "off" => Ok(Some(false)),
        _ => anyhow::bail!("{text:?} is not one of auto, true and false"),
    })?;
    if let Some(addresses) = keys.list("address", parse_ip)? {
        ensure!(
            addresses.len() <= RdmaConfig::PORTS_MAX,
            "`rdma.address` lists more than two ports"
        );
        (config.address, config.second_address) = (addresses[0], addresses.get(1).copied());
    }
    keys.set("podset", &mut config.podset, |text| parse_name("podset", text))?;
    keys.size("memory", &mut config.memory_bytes, 16 << 20..=1 << 40)?;
    keys.count("credits", &mut config.credits, 1..=RdmaConfig::CREDITS_MAX.into())?;
    keys.count("reads_max", &mut config.reads_max, 1..=65_536)?;
    keys.duration("timeout", &mut config.timeout, 1)?;
    // With 7, a stalled link would never fail.
    keys.count("retries", &mut config.retries, 0..=6)?;
    keys.count("traffic_class", &mut config.traffic_class, 0..=255)?;
    keys.count("service_level", &mut config.service_level, 0..=15)?;
    keys.duration("retry_after", &mut config.retry_after, 10)?;
    let probing = &mut config.probing;
    keys.duration("hold_down_max", &mut probing.hold_down_max, 10)?;
    keys.duration("probe_interval", &mut probing.interval, 1)?;
    keys.duration("idle_probe_interval", &mut probing.idle_interval, 10)?;
    keys.duration("probe_timeout", &mut probing.timeout, 1)?;
    keys.count("probe_failures", &mut probing.failures, 0..=Probing::FAILURES_MAX.into())?;
    keys.count("probe_successes", &mut probing.successes, 0..=10_000)?;
    keys.duration("latency_max", &mut probing.latency_max, 1)?;
    keys.flag("umr", &mut config.umr)?;
    keys.flag("crc_offload", &mut config.crc_offload)?;
    let path = keys.path();
    keys.set("mlx5_library", &mut config.mlx5_library, path)?;
    keys.finish()?;
    Ok(config)
}
