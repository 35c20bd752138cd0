//! The client's handle on a cluster: its heartbeat, and the calls that need no open volume.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use cairn_fabric::Fabric;
use cairn_protocol::{
    Epoch, VERSION,
    control::{CLIENT_HEARTBEAT_INTERVAL, MasterError, Masters},
    names, pb,
};
use cairn_reactor::{next_tick, random, sleep_until};
use parking_lot::Mutex;

use crate::{
    Config, Place, Result, SavedVolume, Volume, master_client::MasterClient,
    segment_client::SegmentClient, volume_state::VolumeState,
};

/// A handle on a cluster, for any thread. Its futures run on a reactor.
#[derive(Clone)]
pub struct Client {
    pub(crate) masters: MasterClient,
    /// The volumes that it has opened, whose sizes and limits come with the heartbeat.
    followed: Arc<Mutex<Vec<Weak<VolumeState>>>>,
}

impl Client {
    pub fn new(config: Config, masters: Masters) -> Self {
        Self { masters: MasterClient::new(config, masters), followed: Arc::default() }
    }

    /// The same client, at `place`. Call it before anything is attached.
    pub fn at(mut self, place: Place) -> Self {
        self.masters.place = place;
        self
    }

    pub fn holder(&self) -> &str {
        &self.masters.config.holder
    }

    pub fn masters(&self) -> &Masters {
        &self.masters.once
    }

    /// Tells the masters that this holder is alive. The future never ends. Spawn it once: without
    /// it a second process of its name may take its volumes, and changes of their limits go
    /// unnoticed.
    pub fn heartbeat(&self) -> impl Future<Output = ()> + use<> {
        let client = self.clone();
        async move {
            let node = pb::NodeIdentity {
                name: client.holder().to_owned(),
                instance: client.masters.instance(),
                version: VERSION.to_owned(),
                ..Default::default()
            };
            let mut was_ok = true;
            loop {
                let next = next_tick(CLIENT_HEARTBEAT_INTERVAL);
                let result = client.send_heartbeat(node.clone()).await;
                if was_ok && let Err(error) = &result {
                    tracing::warn!(%error, "the masters do not take this client's heartbeat");
                }
                was_ok = result.is_ok();
                sleep_until(next).await;
            }
        }
    }

    async fn send_heartbeat(&self, node: pb::NodeIdentity) -> Result<(), MasterError> {
        let followed = || self.followed.lock().iter().filter_map(Weak::upgrade).collect::<Vec<_>>();
        let volumes = followed().iter().map(|volume| volume.id.0).collect();
        let (gateway, io_stats) = (self.masters.config.gateway, self.masters.io_stats.take());
        let request = pb::ClientHeartbeat { node: Some(node), gateway, volumes, io_stats };
        let pb::ClientDirectives { volumes: updates, signing_key, slow_io_us } =
            self.masters.once.call(request).await?;
        self.masters.io_stats.set_slow_after(slow_io_us);
        let updates: BTreeMap<_, _> =
            updates.into_iter().map(|volume| (volume.id, volume)).collect();
        for volume in followed() {
            if let Some(updates) = updates.get(&volume.id.0) {
                volume.learn_size_and_limits(updates.size_bytes, updates.limits);
                volume.renew_if_outdated(signing_key);
                volume.keep_users_recorded();
            }
        }
        Ok(())
    }

    /// Has the heartbeat keep `volume` up to date.
    fn follow(&self, volume: Arc<VolumeState>) -> Volume {
        let mut followed = self.followed.lock();
        followed.retain(|other| other.strong_count() > 0);
        followed.push(Arc::downgrade(&volume));
        Volume(volume)
    }

    /// Opens the volume `NAME` or the snapshot `NAME@SNAPSHOT` for reading. It attaches nothing.
    pub async fn open(&self, name: &str) -> Result<Volume> {
        self.open_for("", name).await
    }

    /// [`Client::open`] for a gateway, which attaches a volume for the clients of one host. `host`
    /// is as in [`pb::VolumeUser`].
    pub async fn open_for(&self, host: &str, name: &str) -> Result<Volume> {
        let (volume, snapshot) = name.split_once('@').map_or((name, None), |(v, s)| (v, Some(s)));
        snapshot.map_or(Ok(()), |snapshot| names::check("snapshot", snapshot))?;
        let info = self.masters.describe(volume).await?;
        Ok(self.follow(VolumeState::new(&self.masters, &info, snapshot, host)?))
    }

    /// The other half of [`Volume::save`]. It asks the masters nothing, so it also works for a
    /// volume that is gone. [`Volume::resume`] or [`Volume::prepare_io`] must come before any I/O.
    pub fn restore(&self, saved: &SavedVolume) -> Result<Volume> {
        Ok(self.follow(saved.restore(&self.masters)?))
    }

    /// Every name that [`Client::open`] would accept now.
    pub async fn list(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for volume in self.masters.call(pb::ListVolumes {}).await?.volumes {
            names.push(volume.name.clone());
            names.extend(volume.snapshots.iter().map(|s| format!("{}@{}", volume.name, s.name)));
        }
        Ok(names)
    }

    /// Ends the attachment of the volume `name`, whoever holds it. It returns once the old holder
    /// can change nothing, and so waits for as long as a segment has no working owner.
    pub async fn force_detach(&self, fabric: &Fabric, name: &str) -> Result<()> {
        let pb::VolumeInfo { id, attachment, .. } = self.masters.describe(name).await?;
        let token = random().max(1);
        let call = pb::Detach { volume: id, attachment, force: true, token, ..Default::default() };
        let info = self.masters.call(call).await?;
        let segments =
            SegmentClient::new(VolumeState::new(&self.masters, &info, None, "")?, fabric);
        segments.announce(&info.segments, Epoch(info.attachment)).await
    }
}
