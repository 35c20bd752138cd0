//! The commands' connection to the cluster. Only the commands that need BlockServers start a
//! reactor, so that the others work where io_uring does not.

use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use cairn_client::{Client, Queue};
use cairn_fabric::{Fabric, FabricNode};
use cairn_protocol::control::{Call, Code, MasterError, Masters};
use cairn_protocol::pb;
use cairn_reactor::{Handle, try_block_on};

use crate::console::note;
use crate::render::escape;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Polling tolerates an outage of the masters for this long.
const OUTAGE_MAX: Duration = Duration::from_secs(60);

/// Blocking calls to the masters, and access to the data path on demand.
pub(crate) struct Cluster {
    masters: Masters,
    fabric: cairn_fabric::Config,
}

impl Cluster {
    pub(crate) fn new(masters: Masters, fabric: cairn_fabric::Config) -> Self {
        let fabric = cairn_fabric::Config { cluster_level: masters.level().clone(), ..fabric };
        Self { masters, fabric }
    }

    pub(crate) fn try_call<C: Call>(&self, call: C) -> Result<C::Reply, MasterError> {
        block_on(self.masters.call(call))
    }

    pub(crate) fn call<C: Call>(&self, call: C) -> Result<C::Reply> {
        self.try_call(call).map_err(escape_error)
    }

    /// Fails if the cluster is below the level that `feature` needs.
    pub(crate) fn require(&self, level: cairn_protocol::Level, feature: &str) -> Result<()> {
        block_on(self.masters.require(level, feature)).map_err(escape_error)
    }

    pub(crate) fn volume(&self, name: &str) -> Result<pb::VolumeInfo> {
        self.call(pb::GetVolume { name: name.to_owned() })
    }

    pub(crate) fn find_volume(&self, name: &str) -> Result<Option<pb::VolumeInfo>> {
        match self.try_call(pb::GetVolume { name: name.to_owned() }) {
            Err(error) if error.code() == Some(Code::NotFound) => Ok(None),
            found => found.map(Some).map_err(escape_error),
        }
    }

    /// Deletes a temporary volume or snapshot. If that fails, tells the user to run `command`.
    pub(crate) fn clean_up(&self, command: &str, deletion: impl Call) {
        if let Err(error) = self.try_call(deletion)
            && error.code() != Some(Code::NotFound)
        {
            note(&format!("Cannot clean up: {}. Run `{command}`.", escape_error(error)));
        }
    }

    /// Runs `work` on a reactor, on this thread.
    pub(crate) fn on_data_path<T>(
        &self,
        work: impl AsyncFnOnce(DataPath) -> Result<T>,
    ) -> Result<T> {
        let masters = block_on(self.masters.join()).map_err(escape_error)?;
        try_block_on(async {
            let node =
                FabricNode::new(masters.cluster(), &[Handle::current()], self.fabric.clone());
            let holder = format!("command-{}-{:08x}", std::process::id(), token() >> 32);
            let client = Client::new(cairn_client::Config::new(holder), masters);
            work(DataPath { client, fabric: node.fabric(0) }).await
        })?
    }

    /// Repeats `call` until `check` yields a result.
    pub(crate) fn poll<C: Call + Clone, T>(
        &self,
        call: C,
        mut check: impl FnMut(C::Reply) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut answered_at = Instant::now();
        loop {
            match self.try_call(call.clone()) {
                Ok(reply) => match check(reply)? {
                    Some(result) => return Ok(result),
                    None => answered_at = Instant::now(),
                },
                Err(error) if error.is_transient() && answered_at.elapsed() < OUTAGE_MAX => {}
                Err(error) => return Err(escape_error(error)),
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}

/// A client and its fabric, for commands that talk to BlockServers.
pub(crate) struct DataPath {
    pub(crate) client: Client,
    pub(crate) fabric: Fabric,
}

impl DataPath {
    pub(crate) async fn call<C: Call>(&self, call: C) -> Result<C::Reply> {
        self.client.masters().call(call).await.map_err(escape_error)
    }

    /// Opens `NAME` or `NAME@SNAPSHOT`.
    pub(crate) async fn open(&self, name: &str) -> Result<Queue> {
        Ok(self.client.open(name).await.map_err(escape_error)?.queue(&self.fabric))
    }

    /// Takes the snapshot `volume@name`, with the other fields of `options`.
    pub(crate) async fn snapshot(
        &self,
        volume: &str,
        name: &str,
        options: pb::BeginSnapshot,
    ) -> Result<()> {
        let request = pb::BeginSnapshot { volume: volume.into(), name: name.into(), ..options };
        self.client
            .create_snapshot_with(&self.fabric, request)
            .await
            .map(drop)
            .map_err(escape_error)
    }
}

/// Escapes an error whose text came from the cluster, so that it is safe for a terminal.
pub(crate) fn escape_error(error: impl std::error::Error) -> anyhow::Error {
    anyhow!(escape(&error.to_string()))
}

/// A new idempotency token: the masters carry out an operation once, however often it is sent.
pub(crate) fn token() -> u64 {
    RandomState::new().hash_one(std::process::id()).max(1)
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Runs `future` to completion on a thread that has no reactor.
pub(crate) fn block_on<F: Future>(future: F) -> F::Output {
    let waker = Arc::new(Unparker(thread::current())).into();
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}
