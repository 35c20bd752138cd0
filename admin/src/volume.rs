//! Volumes, their snapshots and their attachments.

use std::time::Duration;

use cairn_protocol::{Level, pb};
use cairn_reactor::timeout;

use crate::{Admin, Error, Result, error::ensure, token};

/// Long enough for a dead BlockServer's segments to be served by another.
const DETACH_TIMEOUT: Duration = Duration::from_secs(60);

/// How a new volume is stored. `None` leaves a choice to the masters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub segment_bytes: Option<u64>,
    pub stripe_width: Option<u32>,
    pub redundancy: Option<String>,
}

impl Layout {
    /// The request that creates such a volume.
    pub fn request(&self, name: &str, size_bytes: u64) -> Result<pb::CreateVolume> {
        // The masters would read these values as a request for the default.
        ensure!(self.segment_bytes != Some(0), Invalid, "the segment size cannot be 0; try 32G");
        let redundancy = self.redundancy.as_deref();
        ensure!(redundancy != Some(""), Invalid, "the redundancy cannot be empty; try 3x");
        Ok(pb::CreateVolume {
            name: name.to_owned(),
            size_bytes,
            segment_bytes: self.segment_bytes.unwrap_or(0),
            stripe_width: self.stripe_width.unwrap_or(0),
            redundancy: redundancy.unwrap_or_default().to_owned(),
            token: token(),
            ..Default::default()
        })
    }
}

/// Takes a crash-consistent snapshot of a volume, attached or not.
pub fn create_snapshot(admin: &Admin, volume: &str, name: &str) -> Result<pb::SnapshotInfo> {
    admin.on_data_path(async |path| path.snapshot(volume, name, <_>::default()).await)?;
    snapshot(admin, volume, name)
}

/// Describes the snapshot `volume@name`.
pub fn snapshot(admin: &Admin, volume: &str, name: &str) -> Result<pb::SnapshotInfo> {
    let found = admin.volume(volume)?.snapshots.into_iter().find(|it| it.name == name);
    found.ok_or_else(|| {
        Error::NotFound(format!(
            "volume {volume} has no snapshot {name}; `cairn snapshot list {volume}` shows them"
        ))
    })
}

/// Fails while the volume is attached.
pub fn ensure_detached(pb::VolumeInfo { name, holder, .. }: &pb::VolumeInfo) -> Result<()> {
    ensure!(
        holder.is_empty(),
        Conflict,
        "volume {name} is attached to {holder}; stop its user, or run `cairn volume detach {name} \
         --force`"
    );
    Ok(())
}

/// Takes a volume from its holder, and returns once that holder can write no more.
pub fn force_detach(admin: &Admin, name: &str) -> Result<pb::VolumeInfo> {
    admin.on_data_path(async |path| {
        let detached = timeout(DETACH_TIMEOUT, path.client.force_detach(&path.fabric, name)).await;
        let detached = detached.map_err(|elapsed| {
            Error::OutcomeUnknown(format!(
                "a segment does not answer, so the old holder may still be able to write to it; \
                 check `cairn status` and try again: {elapsed}"
            ))
        })?;
        detached.map_err(Error::from)
    })?;
    Ok(admin.volume(name)?)
}

/// Lets another gateway, or another host, take an attached volume at its first write. The gateway
/// of a host defaults to the holder. With neither, this cancels the hand-over.
pub fn hand_over(
    admin: &Admin,
    name: &str,
    gateway: Option<String>,
    host: Option<String>,
) -> Result<pb::VolumeInfo> {
    let pb::VolumeInfo { id: volume, attachment, holder, .. } = admin.volume(name)?;
    if host.is_some() {
        admin.require(Level(2), "`--client`")?;
        let is_held = !holder.is_empty();
        ensure!(is_held, Conflict, "volume {name} is attached to nobody, and needs no hand-over");
    }
    let gateway = gateway.or(host.is_some().then_some(holder));
    if let Some(to) = &gateway {
        let known = admin.call(pb::GetStatus {})?.nodes.iter().any(|node| node.name == *to);
        ensure!(known, NotFound, "there is no node {to:?}; `cairn node list` shows the gateways");
    }
    let (successor, successor_host) = (gateway.unwrap_or_default(), host.unwrap_or_default());
    let call = pb::HandOver { volume, attachment, successor, successor_host, ..<_>::default() };
    Ok(admin.call(call)?)
}

/// Lets `host` use a volume again, once its clients with an outdated cache have ended.
pub fn readmit(admin: &Admin, name: &str, host: &str) -> Result<pb::VolumeInfo> {
    let pb::VolumeInfo { id: volume, users: mut remove, .. } = admin.volume(name)?;
    remove.retain(|user| user.stale && user.host == host);
    ensure!(
        !remove.is_empty(),
        NotFound,
        "volume {name} has no stale client on {host:?}; `cairn volume info {name}` lists them"
    );
    admin.call(pb::UpdateUsers { volume, remove, ..Default::default() })?;
    Ok(admin.volume(name)?)
}
