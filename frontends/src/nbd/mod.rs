//! A gateway that serves every volume and snapshot over NBD.
//!
//! Thread 0 does all handshakes and keeps the attachments. Each connection then moves to the least
//! busy thread, which serves its requests from start to finish.

mod admission;
mod budget;
mod config;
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
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use cairn_client::Client;
use cairn_fabric::Fabric;
use cairn_reactor::{
    JoinHandle,
    net::{Interrupt, Listener},
    remote, sleep, spawn,
};
use parking_lot::Mutex;

use self::{
    admission::Admission,
    budget::Pools,
    dispatcher::{Dispatcher, Event, Threads},
};
pub use self::{
    config::Config,
    plaintext::PlaintextPolicy,
    saved::{SavedGateway, SuspendedGateway},
};

/// The length of the dispatcher's queue, which mostly holds accepted connections.
const EVENTS_MAX: usize = 64;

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
    threads: Arc<Threads>,
    events: remote::Sender<Event>,
    /// Taken by thread 0 when it starts.
    event_receiver: Mutex<Option<remote::Receiver<Event>>>,
}

impl Gateway {
    /// The caller keeps `client`'s heartbeat running.
    pub fn new(client: Client, config: Config) -> Self {
        let (events, event_receiver) = remote::channel(EVENTS_MAX);
        let event_receiver = Mutex::new(Some(event_receiver));
        let (pools, threads) = (Pools::new(), Arc::default());
        Self(Arc::new(Shared { client, config, pools, threads, events, event_receiver }))
    }

    /// Starts the calling thread's share of the work. Call it once on each thread.
    pub fn start(&self, fabric: Fabric) {
        metrics::register();
        let Shared { client, config, threads, event_receiver, .. } = &*self.0;
        let (sender, mut receiver) = remote::channel(config.connections_max.max(1));
        threads.queues.lock().push(sender);
        if fabric.thread() == 0 {
            let events = event_receiver.lock().take().expect("thread 0 starts once");
            let admission = Admission::new(client, config, &fabric);
            spawn(Dispatcher::new(admission, threads.clone()).run(events));
        }
        let shared = self.0.clone();
        spawn(async move {
            while let Some(incoming) = receiver.recv().await {
                let (config, pools) = (shared.config.clone(), shared.pools.clone());
                spawn(transmission::serve(config, pools, fabric.clone(), incoming));
            }
        });
    }

    fn connections(&self) -> usize {
        self.0.threads.connections.load(SeqCst)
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
