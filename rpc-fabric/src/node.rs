//! What the threads of one process share.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};

use cairn_protocol::{ClusterId, Endpoint, Level};
use cairn_reactor::net::{DetachedStream, Listener};
use cairn_reactor::remote::{self, Receiver, Sender};
use cairn_reactor::{Buf, Handle};

use crate::channel::ChannelError;
use crate::channel::handshake::{Introduction, Mismatch};
use crate::channel::memory::MemoryChannel;
use crate::listener::{self, Admitted};
use crate::session::Ends;
use crate::survey::Register;
use crate::{Config, Fabric, Journal, Switchboard};

/// A channel that is passed to the thread that will serve it.
pub(crate) enum Arrival {
    Tcp { stream: DetachedStream, unread: Buf, caller: Introduction, admitted: Box<Admitted> },
    Memory(MemoryChannel),
    Relay(Ends),
}

/// The fabric's state that all threads of a process share. Clones are cheap.
#[derive(Clone)]
pub struct FabricNode(Arc<Shared>);

struct Shared {
    cluster: ClusterId,
    config: Config,
    advertised: OnceLock<SocketAddr>,
    detours: Mutex<BTreeMap<SocketAddr, SocketAddr>>,
    handles: Vec<Handle>,
    register: Register,
    switchboard: Switchboard,
    journal: Journal,
    doors: Vec<Sender<Arrival>>,
    /// Each thread takes its receiver from here when it starts.
    unclaimed: Mutex<Vec<Option<Receiver<Arrival>>>>,
}

impl FabricNode {
    /// A node of `cluster` that runs on `threads`.
    pub fn new(cluster: ClusterId, threads: &[Handle], config: Config) -> Self {
        let (doors, unclaimed) = threads
            .iter()
            .map(|_| remote::channel(config.connections_max + 2 * threads.len()))
            .map(|(door, arrivals)| (door, Some(arrivals)))
            .unzip();
        let unclaimed = Mutex::new(unclaimed);
        Self(Arc::new(Shared {
            cluster,
            config,
            advertised: OnceLock::new(),
            detours: Mutex::default(),
            handles: threads.to_vec(),
            register: Register::default(),
            switchboard: Switchboard::default(),
            journal: Journal::default(),
            doors,
            unclaimed,
        }))
    }

    /// Starts the calling thread's fabric, which lasts as long as its reactor. Call it once on
    /// each thread, with that thread's index.
    pub fn fabric(&self, thread: u16) -> Fabric {
        let mut unclaimed = self.0.unclaimed.lock().expect("no thread panicked");
        let arrivals = unclaimed.get_mut(usize::from(thread)).and_then(Option::take);
        Fabric::start(self.clone(), thread, arrivals.expect("one fabric for each thread"))
    }

    /// Serves `listener` for all threads, from the calling one. From now on, this process's calls
    /// to `advertised` skip the network.
    pub fn listen(&self, listener: Listener, advertised: SocketAddr) {
        self.0.advertised.set(advertised).expect("a node listens once");
        listener::serve(self.clone(), listener);
    }

    /// The latest [`Config::alt_address`] that the node at `advertised` has sent.
    pub(crate) fn detour_to(&self, advertised: SocketAddr) -> Option<SocketAddr> {
        self.0.detours.lock().expect("no thread panicked").get(&advertised).copied()
    }

    pub(crate) fn learn_detour(&self, advertised: SocketAddr, detour: Option<SocketAddr>) {
        let mut detours = self.0.detours.lock().expect("no thread panicked");
        match detour {
            Some(detour) => detours.insert(advertised, detour),
            None => detours.remove(&advertised),
        };
    }

    pub fn switchboard(&self) -> &Switchboard {
        &self.0.switchboard
    }

    pub fn journal(&self) -> &Journal {
        &self.0.journal
    }

    pub(crate) fn cluster(&self) -> ClusterId {
        self.0.cluster
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    /// Fails once the cluster's level is above a connection's version. The peer may be cut off from
    /// the masters, and so not know that it is obsolete.
    #[inline]
    pub(crate) fn check_version(&self, version: Level) -> Result<(), ChannelError> {
        if version < self.0.config.cluster_level.get() {
            return Err(Mismatch::Obsolete(version).into());
        }
        Ok(())
    }

    pub(crate) fn threads(&self) -> usize {
        self.0.doors.len()
    }

    pub(crate) fn handle(&self, thread: u16) -> Option<&Handle> {
        self.0.handles.get(usize::from(thread))
    }

    pub(crate) fn register(&self) -> &Register {
        &self.0.register
    }

    pub(crate) fn is_local(&self, endpoint: Endpoint) -> bool {
        self.0.advertised.get() == Some(&endpoint.address)
    }

    pub(crate) fn hand_over(&self, thread: u16, arrival: Arrival) -> Result<(), ChannelError> {
        let door = self.0.doors.get(usize::from(thread)).ok_or(Mismatch::Thread(thread))?;
        door.try_send(arrival).map_err(|_| ChannelError::Closed)
    }
}
