//! The connection to a cluster. Only the calls that need BlockServers start a reactor, so that the
//! others work where io_uring does not.

use std::hash::{BuildHasher, RandomState};
use std::thread;
use std::time::{Duration, Instant};

use cairn_client::{Client, Queue};
use cairn_fabric::{Fabric, FabricNode};
use cairn_protocol::control::{Call, Code, MasterError, Masters};
use cairn_protocol::{Level, pb};
use cairn_reactor::{Handle, try_block_on};
use futures_executor::block_on;

use crate::{Error, Notice, Observer, Progress, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Polling tolerates an outage of the masters for this long.
const OUTAGE_MAX: Duration = Duration::from_secs(60);

/// Blocking calls to the masters, and access to the data path on demand, for any thread that is not
/// a reactor's.
#[derive(Clone)]
pub struct Admin {
    masters: Masters,
    fabric: cairn_fabric::Config,
}

impl Admin {
    /// Sends nothing yet. The caller need not have called `join` on `masters`.
    pub fn new(masters: Masters, fabric: cairn_fabric::Config) -> Self {
        let fabric = cairn_fabric::Config { cluster_level: masters.level().clone(), ..fabric };
        Self { masters, fabric }
    }

    /// Makes one request to the masters.
    pub fn call<C: Call>(&self, call: C) -> Result<C::Reply, MasterError> {
        block_on(self.masters.call(call))
    }

    /// Fails if the cluster is below the level that `feature` needs.
    pub fn require(&self, level: Level, feature: &str) -> Result<(), MasterError> {
        block_on(self.masters.require(level, feature))
    }

    pub fn volume(&self, name: &str) -> Result<pb::VolumeInfo, MasterError> {
        self.call(pb::GetVolume { name: name.to_owned() })
    }

    /// Like [`Self::volume`], but a missing volume is no error.
    pub fn find_volume(&self, name: &str) -> Result<Option<pb::VolumeInfo>, MasterError> {
        match self.volume(name) {
            Err(error) if error.code() == Some(Code::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Deletes a temporary `NAME` or `NAME@SNAPSHOT` if it exists. A failure goes to `observer`.
    pub fn clean_up(&self, path: &str, observer: &dyn Observer) {
        let deleted = match path.split_once('@') {
            Some((volume, name)) => self.call(snapshot_deletion(volume, name)),
            None => self.call(pb::DeleteVolume { name: path.to_owned(), token: token() }),
        };
        let left = if path.contains('@') { Notice::SnapshotLeft } else { Notice::VolumeLeft };
        if let Some(error) = deleted.err().filter(|error| error.code() != Some(Code::NotFound)) {
            observer.report(Progress::CleanUp(left(path.to_owned(), error)));
        }
    }

    /// Runs `work` on a reactor, on this thread, with a client of its own.
    pub fn on_data_path<T, E: From<Error>>(
        &self,
        work: impl AsyncFnOnce(DataPath) -> Result<T, E>,
    ) -> Result<T, E> {
        let masters = block_on(self.masters.join()).map_err(Error::from)?;
        let run = async {
            let node =
                FabricNode::new(masters.cluster(), &[Handle::current()], self.fabric.clone());
            let holder = format!("command-{}-{:08x}", std::process::id(), token() >> 32);
            let client = Client::new(cairn_client::Config::new(holder), masters);
            work(DataPath { client, fabric: node.fabric(0) }).await
        };
        try_block_on(run).map_err(Error::from)?
    }

    /// Repeats `call` until `is_done` accepts a reply, and returns that reply.
    pub(crate) fn poll<C: Call + Clone>(
        &self,
        call: C,
        observer: &dyn Observer,
        is_done: impl Fn(&C::Reply) -> Result<bool>,
    ) -> Result<C::Reply> {
        let mut answered_at = Instant::now();
        while !observer.cancellation().is_cancelled() {
            match self.call(call.clone()) {
                Ok(reply) if is_done(&reply)? => return Ok(reply),
                Ok(_) => answered_at = Instant::now(),
                Err(error) if error.is_transient() && answered_at.elapsed() < OUTAGE_MAX => {}
                Err(error) => return Err(error.into()),
            }
            thread::sleep(POLL_INTERVAL);
        }
        Err(Error::Cancelled)
    }
}

/// A client and its fabric, for work that involves BlockServers.
pub struct DataPath {
    pub client: Client,
    pub fabric: Fabric,
}

impl DataPath {
    /// Makes one request to the masters, without blocking the reactor.
    pub async fn call<C: Call>(&self, call: C) -> Result<C::Reply, MasterError> {
        self.client.masters().call(call).await
    }

    /// Opens `NAME` or `NAME@SNAPSHOT`.
    pub async fn open(&self, name: &str) -> Result<Queue> {
        Ok(self.client.open(name).await?.queue(&self.fabric))
    }

    /// Takes the snapshot `volume@name`, with the other fields of `options`.
    pub(crate) async fn snapshot(
        &self,
        volume: &str,
        name: &str,
        options: pb::BeginSnapshot,
    ) -> Result<()> {
        let request = pb::BeginSnapshot { volume: volume.into(), name: name.into(), ..options };
        Ok(self.client.create_snapshot_with(&self.fabric, request).await.map(drop)?)
    }
}

pub(crate) fn snapshot_deletion(volume: &str, name: &str) -> pb::DeleteSnapshot {
    pb::DeleteSnapshot { volume: volume.into(), name: name.into(), token: token() }
}

/// A new idempotency token: the masters carry out an operation once, however often it is sent.
pub fn token() -> u64 {
    RandomState::new().hash_one(std::process::id()).max(1)
}
