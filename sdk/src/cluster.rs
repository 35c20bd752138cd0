//! Connecting to a cluster, and the calls that need no open volume.

use std::{
    hash::{BuildHasher, RandomState},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use cairn_admin::Admin;
use cairn_client::{self as client, Client, ClientRuntime};
use cairn_config::ClientConfig;
use cairn_fabric::{Fabric, FabricNode};
use cairn_protocol::{SnapshotId, control::Call, names};
use cairn_reactor::{Handle, Runtime, RuntimeConfig, remote::oneshot};

use crate::{Connection, Error, Pending, Volume, handles::Handles, reactors::Reactors};

/// The choices that a program makes, and its configuration file does not.
#[derive(Clone, Debug)]
pub struct Options {
    /// The name under which volumes are attached. After a crash, only a program with the same name
    /// and credential gets them back without an operator. By default each connection has a new one.
    pub holder: Option<String>,
    /// The threads that do the I/O. By default there is one, which sleeps when it is idle.
    pub reactors: RuntimeConfig,
}

impl Default for Options {
    fn default() -> Self {
        Self { holder: None, reactors: RuntimeConfig::new(1) }
    }
}

/// Connects to the cluster that the `cairn.toml` at `path` describes.
pub fn connect(path: impl AsRef<Path>) -> Pending<Cluster> {
    let path = path.as_ref().to_owned();
    on_new_thread(move || Cluster::start(&ClientConfig::load(&path)?, Options::default()))
}

/// [`connect`] with options. `config` comes from [`ClientConfig::load`], or from the program.
pub fn connect_with(config: ClientConfig, options: Options) -> Pending<Cluster> {
    on_new_thread(move || Cluster::start(&config, options))
}

/// Starting reads files and waits for threads, which would block a caller's executor.
fn on_new_thread(
    start: impl FnOnce() -> Result<Cluster, Error> + Send + 'static,
) -> Pending<Cluster> {
    let (sender, mut result) = oneshot::channel();
    if let Err(error) = thread::Builder::new().spawn(move || drop(sender.send(start()))) {
        let sender;
        (sender, result) = oneshot::channel();
        drop(sender.send(Err(Error::Thread(error))));
    }
    Pending { result, _reactors: None }
}

/// A connected cluster, for any thread. Clones share its threads and its links.
///
/// The threads stop with the last `Cluster`, [`Volume`] or [`Pending`]. That drop blocks until the
/// volumes are detached, for up to 10 s.
#[derive(Clone)]
pub struct Cluster {
    connection: Connection,
    runtime: ClientRuntime,
    /// Counts the volumes opened, so that they take the reactors in turn.
    opened: Arc<AtomicUsize>,
    handles: Arc<Handles>,
    reactors: Arc<Reactors>,
}

impl Cluster {
    fn start(config: &ClientConfig, Options { holder, reactors }: Options) -> Result<Self, Error> {
        if !(1..=256).contains(&reactors.threads) {
            return Err(client::Error::Invalid("a client has 1 to 256 reactors".into()).into());
        }
        let holder = holder.unwrap_or_else(unique_holder);
        names::check("holder", &holder).map_err(client::Error::from)?;
        let Connection { masters, mut fabric } = Connection::open(config)?;
        fabric.guard.watch().map_err(Error::Thread)?;
        let threads = Runtime::start_with(&reactors)?;
        let joined = threads.handles()[0].spawn(async move || masters.join().await).wait();
        let masters = joined.map_err(|_| Error::Stopped)?.map_err(client::Error::from)?;
        fabric.cluster_level = masters.level().clone();
        let client = Client::new(client::Config::new(holder), masters.clone());
        Ok(Self {
            runtime: ClientRuntime::start(client, fabric.clone(), threads.handles()),
            connection: Connection { masters, fabric },
            opened: Arc::default(),
            handles: Arc::default(),
            reactors: Arc::new(Reactors::new(threads)),
        })
    }

    /// The name under which it attaches volumes.
    pub fn holder(&self) -> &str {
        self.runtime.client.holder()
    }

    /// Administration, export and import, as blocking calls.
    pub fn admin(&self) -> Admin {
        self.connection.clone().into()
    }

    /// Opens the volume `NAME` or the snapshot `NAME@SNAPSHOT` for reading. It attaches nothing.
    pub fn open(&self, name: &str) -> Pending<Volume> {
        let (name, handles) = (name.to_owned(), self.handles.clone());
        // An abandoned call must not hold the reactors, or the program's last drop would not wait.
        let reactors = Arc::downgrade(&self.reactors);
        self.spawn(self.opened.fetch_add(1, Relaxed), async move |client, fabric| {
            let queue = client.open(&name).await?.queue(&fabric);
            let abandoned = || client::Error::Invalid("the connection has been dropped".into());
            Ok(Volume::start(queue, handles, reactors.upgrade().ok_or_else(abandoned)?))
        })
    }

    /// Takes the crash-consistent snapshot `volume@name`, whoever is writing to the volume.
    pub fn create_snapshot(&self, volume: &str, name: &str) -> Pending<SnapshotId> {
        let (volume, name) = (volume.to_owned(), name.to_owned());
        self.spawn(0, async move |client, fabric| {
            client.create_snapshot(&fabric, &volume, &name, None).await
        })
    }

    /// Sends the masters a request of [`pb`](cairn_protocol::pb).
    pub fn call<C: Call<Reply: Send> + Send + 'static>(&self, call: C) -> Pending<C::Reply> {
        self.spawn(0, async move |client, _| Ok(client.masters().call(call).await?))
    }

    /// Starts a fabric on the calling reactor, which is one of the program's own. The fabric has
    /// links of its own, and lasts as long as that reactor.
    pub fn start_fabric(&self) -> Fabric {
        let Connection { masters, fabric } = &self.connection;
        FabricNode::new(masters.cluster(), &[Handle::current()], fabric.clone()).fabric(0)
    }

    /// Runs `work` on reactor `thread`, modulo the number of reactors, with that thread's fabric.
    /// Its future need not be `Send`, and must not block.
    pub fn spawn<T: Send + 'static>(
        &self,
        thread: usize,
        work: impl AsyncFnOnce(Client, Fabric) -> Result<T, client::Error> + Send + 'static,
    ) -> Pending<T> {
        let (client, delay) = (self.runtime.client.clone(), self.reactors.delay_stop());
        let result = self.runtime.spawn(thread, async move |fabric| {
            let _delay = delay;
            Ok(work(client, fabric).await?)
        });
        Pending { result, _reactors: Some(self.reactors.clone()) }
    }
}

/// A name that tells an operator where to look, and that no other connection has.
fn unique_holder() -> String {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let host = host.replace(|c: char| !c.is_ascii_alphanumeric() && c != '.', "-");
    let (pid, random) = (std::process::id(), RandomState::new().hash_one(()) >> 32);
    format!("program-{host}-{pid}-{random:08x}")
}
