//! `cairn volume handover` and `readmit`, which let a gateway or a host use a volume.

use anyhow::{Result, ensure};
use cairn_protocol::{Level, pb};

use crate::{cluster::Cluster, render::escape};

/// With neither a gateway nor a host, this cancels the hand-over.
pub(super) fn hand_over(
    name: &str,
    gateway: Option<String>,
    host: Option<String>,
    cluster: &Cluster,
) -> Result<(pb::VolumeInfo, String)> {
    let pb::VolumeInfo { id: volume, attachment, holder, .. } = cluster.volume(name)?;
    if host.is_some() {
        cluster.require(Level(2), "`--client`")?;
        ensure!(!holder.is_empty(), "volume {name} is attached to nobody, and needs no hand-over");
    }
    let gateway = gateway.or(host.is_some().then_some(holder));
    let text = match &gateway {
        Some(to) => {
            let nodes = cluster.call(pb::GetStatus::default())?.nodes;
            let known = nodes.iter().any(|node| node.name == *to);
            ensure!(known, "there is no node {to:?}; `cairn node list` shows the gateways");
            let who = host.as_ref().map_or(to.clone(), |it| format!("{} on {to}", escape(it)));
            format!("{who} may now open volume {name}, and takes it at its first write.")
        }
        None => format!("Volume {name} stays with its holder."),
    };
    let (successor, successor_host) = (gateway.unwrap_or_default(), host.unwrap_or_default());
    let call = pb::HandOver { volume, attachment, successor, successor_host, ..<_>::default() };
    Ok((cluster.call(call)?, text))
}

pub(super) fn readmit(
    name: &str,
    host: &str,
    cluster: &Cluster,
) -> Result<(pb::VolumeInfo, String)> {
    let pb::VolumeInfo { id: volume, users: mut remove, .. } = cluster.volume(name)?;
    remove.retain(|user| user.stale && user.host == host);
    ensure!(
        !remove.is_empty(),
        "volume {name} has no stale client on {host:?}; `cairn volume info {name}` lists them"
    );
    cluster.call(pb::UpdateUsers { volume, remove, ..Default::default() })?;
    Ok((cluster.volume(name)?, format!("Clients on {} may use volume {name} again.", escape(host))))
}
