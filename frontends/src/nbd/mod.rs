//! A gateway that serves every volume and snapshot over NBD.
//!
//! Thread 0 does all handshakes and keeps the attachments. Each connection then moves to the least
//! busy thread, which serves its requests from start to finish.

mod budget;
mod dispatcher;
mod exports;
mod handshake;
pub mod kernel;
mod metrics;
mod peer;
mod plaintext;
mod replies;
mod request;
mod saved;
mod stream;
mod transmission;
mod wire;

use std::{
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use cairn_client::Client;
use cairn_fabric::Fabric;
use cairn_reactor::{
    JoinHandle,
    net::{Interrupt, Listener},
    remote, sleep, spawn,
};
use cairn_security::Guard;

use self::{budget::Pools, dispatcher::Event, transmission::NewConnection};
pub use self::{plaintext::PlaintextPolicy, saved::SavedGateway};
use crate::lock;

/// The length of the dispatcher's queue, which mostly holds accepted connections.
const EVENTS_MAX: usize = 64;

/// The gateway's limits on its peers.
#[derive(Clone, Debug)]
pub struct Config {
    /// If it has a certificate, TCP clients may start TLS, and then have their own credential's
    /// rights.
    pub guard: Guard,
    /// Which TCP clients are served without TLS.
    pub plaintext: PlaintextPolicy,
    /// Only for a gateway whose sole client is the kernel. The kernel sets `NO_HOLE` for
    /// `BLKZEROOUT` without promising space to its caller, and would turn a refusal into an I/O
    /// error.
    pub ignores_no_hole: bool,
    /// The most connections past their handshake.
    pub connections_max: usize,
    /// How long a client's handshake may take.
    pub handshake_timeout: Duration,
    /// How long a client may hold pool memory without sending or receiving, while others wait for
    /// that pool.
    pub stall_timeout: Duration,
}

impl Config {
    pub fn new(guard: Guard) -> Self {
        Self {
            guard,
            plaintext: PlaintextPolicy::Nobody,
            ignores_no_hole: false,
            connections_max: 512,
            handshake_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(5),
        }
    }
}

/// A gateway's saved state and sockets, which a reload passes to the next program.
#[derive(Default)]
pub struct SuspendedGateway {
    pub state: SavedGateway,
    /// One for each of the state's connections, in their order.
    pub sockets: Vec<OwnedFd>,
}

/// The task that accepts a listener's connections. It goes on if this is dropped.
pub struct Acceptor {
    interrupt: Interrupt,
    task: JoinHandle<Listener>,
}

impl Acceptor {
    /// Connections that come later wait in the listener's backlog.
    pub async fn stop(self) -> Listener {
        self.interrupt.raise();
        self.task.await
    }
}

/// The gateway, as all of a process's threads share it.
#[derive(Clone)]
pub struct Gateway(Arc<Shared>);

struct Shared {
    client: Client,
    config: Config,
    pools: Pools,
    /// Counts each connection from the end of its handshake until its volume has been released.
    connections: AtomicUsize,
    events: remote::Sender<Event>,
    /// Taken by thread 0 when it starts.
    event_receiver: Mutex<Option<remote::Receiver<Event>>>,
    /// A queue of new connections for each thread that has started.
    threads: Mutex<Vec<remote::Sender<NewConnection>>>,
}

impl Gateway {
    /// The caller keeps `client`'s heartbeat running.
    pub fn new(client: Client, config: Config) -> Self {
        let (events, event_receiver) = remote::channel(EVENTS_MAX);
        let (event_receiver, threads) = (Mutex::new(Some(event_receiver)), Mutex::default());
        let (pools, connections) = (Pools::new(), 0.into());
        Self(Arc::new(Shared {
            client,
            config,
            pools,
            connections,
            events,
            event_receiver,
            threads,
        }))
    }

    /// Starts the calling thread's share of the work. Call it once on each thread.
    pub fn start(&self, fabric: Fabric) {
        metrics::register();
        let (sender, mut receiver) = remote::channel(self.0.config.connections_max.max(1));
        lock(&self.0.threads).push(sender);
        if fabric.thread() == 0 {
            let event_receiver = lock(&self.0.event_receiver).take().expect("thread 0 starts once");
            spawn(dispatcher::run(self.clone(), fabric.clone(), event_receiver));
        }
        let gateway = self.clone();
        spawn(async move {
            while let Some(incoming) = receiver.recv().await {
                spawn(transmission::serve(gateway.clone(), fabric.clone(), incoming));
            }
        });
    }

    fn connections(&self) -> usize {
        self.0.connections.load(SeqCst)
    }

    /// Accepts connections from `listener`, for as long as the calling thread's reactor runs. A
    /// gateway can have several listeners.
    pub fn listen(&self, listener: Listener) -> Acceptor {
        let (events, interrupt) = (self.0.events.clone(), Interrupt::default());
        let stop = interrupt.clone();
        let task = spawn(async move {
            while !events.is_closed() {
                match listener.accept_unless(&stop).await {
                    Ok(Some(stream)) => drop(events.send(Event::Accepted(stream.detach())).await),
                    Ok(None) => break,
                    Err(error) => {
                        tracing::warn!(%error, "cannot accept an NBD connection");
                        sleep(Duration::from_millis(250)).await;
                    }
                }
            }
            listener
        });
        Acceptor { interrupt, task }
    }

    /// Stops serving permanently, and leaves every connection open and every volume attached. Stop
    /// the acceptors first. `None` means that thread 0 has ended.
    pub async fn suspend(&self) -> Option<SuspendedGateway> {
        let (reply, suspended) = remote::oneshot();
        self.0.events.send(Event::Suspend(reply)).await.ok()?;
        suspended.await.ok()
    }

    /// Serves the connections of a suspended gateway of the same name. Call it once every thread
    /// has started, and before listening.
    pub async fn restore(&self, suspended: SuspendedGateway) {
        drop(self.0.events.send(Event::Restore(suspended)).await);
    }
}
