//! Who a client is, and how it calls the masters.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use cairn_protocol::{
    Level,
    control::{Call, Code, MasterError, Masters},
    names, pb,
};
use cairn_reactor::{now, random, sleep};

use crate::{Error, Result, io_stats::IoStats};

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

/// Calls the masters as one holder. A client and its volumes each have a clone.
#[derive(Clone)]
pub(crate) struct MasterClient {
    pub config: Arc<Config>,
    pub place: Place,
    /// Drawn when it is first needed, since that takes a reactor.
    instance: Arc<OnceLock<u64>>,
    /// For calls that must not be retried, unlike [`MasterClient::call`].
    pub once: Masters,
    /// What the next heartbeat reports.
    pub io_stats: Arc<IoStats>,
}

impl MasterClient {
    pub fn new(config: Config, masters: Masters) -> Self {
        let (place, instance, io_stats) = Default::default();
        Self { config: Arc::new(config), place, instance, once: masters, io_stats }
    }

    pub fn instance(&self) -> u64 {
        *self.instance.get_or_init(|| random().max(1))
    }

    /// What it tells the masters of itself. Below level 2 they know holders only by name.
    pub fn id(&self) -> Option<pb::HolderId> {
        let Place { lock, origin } = self.place;
        let id = pb::HolderId { instance: self.instance(), lock, origin };
        (self.once.level().get() >= Level(2)).then_some(id)
    }

    pub async fn describe(&self, name: &str) -> Result<pb::VolumeInfo> {
        names::check("volume", name)?;
        match self.call(pb::GetVolume { name: name.to_owned() }).await {
            Err(e) if e.code() == Some(Code::NotFound) => Err(Error::NoSuchVolume(name.to_owned())),
            reply => Ok(reply?),
        }
    }

    /// Calls the masters, retrying for long enough to outlast an election.
    pub async fn call<C: Call + Clone>(&self, call: C) -> Result<C::Reply, MasterError> {
        let deadline = now() + MASTERS_TIMEOUT;
        loop {
            match self.once.call(call.clone()).await {
                Err(error) if error.is_transient() && now() < deadline => {
                    sleep(Duration::from_millis(100)).await;
                }
                result => return result,
            }
        }
    }
}
