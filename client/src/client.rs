//! The client's handle on a cluster: its identity, its heartbeat, and opening volumes.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

use cairn_fabric::Fabric;
use cairn_protocol::{
    Epoch, Level, VERSION,
    control::{CLIENT_HEARTBEAT_INTERVAL, Call, Code, MasterError, Masters},
    names, pb,
};
use cairn_reactor::{next_tick, now, random, sleep, sleep_until};

use crate::{Error, Volume, io_stats::IoStats, route::lock, volume::Shared};

/// For how long a call that the masters could not serve is sent again.
const MASTERS_TIMEOUT: Duration = Duration::from_secs(3);

/// Who the client is.
#[derive(Clone, Debug)]
pub struct Config {
    /// The name under which it attaches volumes. A client preempts the attachments of an earlier
    /// client with the same name and credential, once that client has ended: see [`Place`].
    pub holder: String,
    /// Whether it is listed among the cluster's nodes.
    pub gateway: bool,
}

impl Config {
    /// A client that is not a gateway.
    pub fn new(holder: impl Into<String>) -> Self {
        Self { holder: holder.into(), gateway: false }
    }
}

/// Where a holder runs. Without it, a holder that is restarted waits until its earlier process has
/// been silent for `holder_dead_after`, and only then takes its volumes back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    /// Identifies something that only one process can have at a time, such as a locked file during
    /// one boot. A process with the same value preempts the earlier holder at once. 0 for none.
    pub lock: u64,
    /// Identifies the machine and the holder's job on it. After a reboot, a process with the same
    /// value preempts the earlier holder even under another name. 0 for none.
    pub origin: u64,
}

/// A handle on a cluster, for any thread. Its futures run on a reactor.
#[derive(Clone)]
pub struct Client {
    config: Arc<Config>,
    place: Place,
    /// Drawn when it is first needed, since that takes a reactor.
    instance: Arc<OnceLock<u64>>,
    masters: Masters,
    /// The volumes that it has opened, whose sizes and limits come with the heartbeat.
    followed: Arc<Mutex<Vec<Weak<Shared>>>>,
    pub(crate) io_stats: Arc<IoStats>,
}

impl Client {
    pub fn new(config: Config, masters: Masters) -> Self {
        Self {
            config: Arc::new(config),
            place: Place::default(),
            instance: Arc::default(),
            masters,
            followed: Arc::default(),
            io_stats: Arc::default(),
        }
    }

    /// The same client, at `place`. Call it before anything is attached.
    pub fn at(self, place: Place) -> Self {
        Self { place, ..self }
    }

    fn instance(&self) -> u64 {
        *self.instance.get_or_init(|| random().max(1))
    }

    /// What it tells the masters of itself. Below level 2 they know holders only by name.
    pub(crate) fn id(&self) -> Option<pb::HolderId> {
        let Place { lock, origin } = self.place;
        let id = pb::HolderId { instance: self.instance(), lock, origin };
        (self.masters.level().get() >= Level(2)).then_some(id)
    }

    pub fn holder(&self) -> &str {
        &self.config.holder
    }

    pub fn masters(&self) -> &Masters {
        &self.masters
    }

    /// Tells the masters that this holder is alive. The future never ends. Spawn it once: without
    /// it a second process of its name may take its volumes, and changes of their limits go
    /// unnoticed.
    pub fn heartbeat(&self) -> impl Future<Output = ()> + use<> {
        let client = self.clone();
        async move {
            let node = pb::NodeIdentity {
                name: client.config.holder.clone(),
                instance: client.instance(),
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
        let followed = || lock(&self.followed).iter().filter_map(Weak::upgrade).collect::<Vec<_>>();
        let volumes = followed().iter().map(|volume| volume.id.0).collect();
        let (gateway, io_stats) = (self.config.gateway, self.io_stats.take());
        let request = pb::ClientHeartbeat { node: Some(node), gateway, volumes, io_stats };
        let pb::ClientDirectives { volumes: updates, signing_key, slow_io_us } =
            self.masters.call(request).await?;
        self.io_stats.set_slow_after(slow_io_us);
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

    pub(crate) fn follow(&self, volume: Weak<Shared>) {
        let mut followed = lock(&self.followed);
        followed.retain(|other| other.strong_count() > 0);
        followed.push(volume);
    }

    /// Opens the volume `NAME` or the snapshot `NAME@SNAPSHOT` for reading. It attaches nothing.
    pub async fn open(&self, name: &str) -> Result<Volume, Error> {
        self.open_for("", name).await
    }

    /// [`Client::open`] for a gateway, which attaches a volume for the clients of one host. `host`
    /// is as in [`pb::VolumeUser`].
    pub async fn open_for(&self, host: &str, name: &str) -> Result<Volume, Error> {
        let (volume, snapshot) = name.split_once('@').map_or((name, None), |(v, s)| (v, Some(s)));
        snapshot.map_or(Ok(()), |snapshot| names::check("snapshot", snapshot))?;
        let volume = Volume::new(self.clone(), &self.describe(volume).await?, snapshot, host)?;
        self.follow(Arc::downgrade(&volume.0));
        Ok(volume)
    }

    /// Every name that [`Client::open`] would accept now.
    pub async fn list(&self) -> Result<Vec<String>, Error> {
        let mut names = Vec::new();
        for volume in self.call_masters(pb::ListVolumes {}).await?.volumes {
            names.push(volume.name.clone());
            names.extend(volume.snapshots.iter().map(|s| format!("{}@{}", volume.name, s.name)));
        }
        Ok(names)
    }

    /// Ends the attachment of the volume `name`, whoever holds it. It returns once the old holder
    /// can change nothing, and so waits for as long as a segment has no working owner.
    pub async fn force_detach(&self, fabric: &Fabric, name: &str) -> Result<(), Error> {
        let pb::VolumeInfo { id, attachment, .. } = self.describe(name).await?;
        let token = random().max(1);
        let call = pb::Detach { volume: id, attachment, force: true, token, ..Default::default() };
        let info = self.call_masters(call).await?;
        let queue = Volume::new(self.clone(), &info, None, "")?.queue(fabric);
        queue.announce(&info.segments, Epoch(info.attachment)).await
    }

    pub(crate) async fn describe(&self, name: &str) -> Result<pb::VolumeInfo, Error> {
        names::check("volume", name)?;
        self.call_masters(pb::GetVolume { name: name.to_owned() }).await.map_err(|e| {
            match e.code() {
                Some(Code::NotFound) => Error::NoSuchVolume(name.to_owned()),
                _ => e.into(),
            }
        })
    }

    /// Calls the masters, retrying for long enough to outlast an election.
    pub(crate) async fn call_masters<C: Call + Clone>(
        &self,
        call: C,
    ) -> Result<C::Reply, MasterError> {
        let deadline = now() + MASTERS_TIMEOUT;
        loop {
            match self.masters.call(call.clone()).await {
                Err(error) if error.is_transient() && now() < deadline => {
                    sleep(Duration::from_millis(100)).await;
                }
                result => return result,
            }
        }
    }
}
