//! Loads a daemon's configuration, and checks that its credential suits its roles.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use cairn_protocol::control::Masters;
use cairn_sdk::Connection;
use cairn_security::{ALL_VOLUMES, Access, Role};
use tokio::runtime::Handle;

use crate::{
    config::{Config, Daemon},
    spdk,
};

pub fn load(path: &Path, control: &Handle) -> Result<(Config, Daemon, Masters)> {
    let mut config = Config::load(path)?;
    let mut daemon = config.daemon.take().with_context(|| {
        format!(
            "{path:?} gives this node no role; add a [master], [blockserver], [chunkserver] or \
             [gateway] section"
        )
    })?;
    spdk::namespaces(daemon.disks()).with_context(|| format!("in {path:?}"))?;
    let Connection { masters, fabric } =
        Connection::open_on(&config.client, control).with_context(|| format!("in {path:?}"))?;
    let own = fabric.guard.principal().context("there is no credential")?;
    let is_gateway = daemon.master.is_none() && daemon.port.is_none();
    ensure!(
        own.role == Role::Node || (is_gateway && own.role == Role::Client),
        "{path:?} names {own}, which is not for this daemon; use one from `cairn credential issue \
         {} {}`",
        daemon.name,
        if is_gateway { "--volume '*'" } else { "--role node" }
    );
    ensure!(
        own.role == Role::Node
            || own.name == daemon.name
            || own.access(ALL_VOLUMES) != Access::None,
        "{path:?} names {own}, whose heartbeats the masters would refuse; issue one that is called \
         {}, or one with --volume '*'",
        daemon.name
    );
    if let Some(gateway) = &mut daemon.gateway {
        gateway.config.guard = fabric.guard.clone();
    }
    daemon.fabric.guard = fabric.guard;
    Ok((config, daemon, masters))
}
