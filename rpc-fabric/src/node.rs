//! What the threads of one process share.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};

use cairn_protocol::{ClusterId, Endpoint, Level};
use cairn_reactor::net::{DetachedStream, Listener};
use cairn_reactor::remote::{self, Receiver, Sender};
use cairn_reactor::{Buf, Handle};

use crate::channel::ChannelError;
use crate::channel::handshake::{GreetingExtension, HandshakeError};
use crate::channel::memory::MemoryChannel;
use crate::link_list::LinkRegistry;
use crate::listener::{self, Admitted};
use crate::session::RingEnds;
use crate::{Config, Fabric, ReportBuffer, TransportPolicy};

/// A channel that is passed to the thread that will serve it.
pub(crate) enum Handoff {
    Tcp { stream: DetachedStream, unread: Buf, caller: GreetingExtension, admitted: Box<Admitted> },
    Memory(MemoryChannel),
    Relay(RingEnds),
}

/// The fabric's state that all threads of a process share. Clones are cheap.
#[derive(Clone)]
pub struct FabricNode(Arc<Shared>);

struct Shared {
    cluster: ClusterId,
    config: Config,
    advertised: OnceLock<SocketAddr>,
    alt_addresses: Mutex<BTreeMap<SocketAddr, SocketAddr>>,
    handles: Vec<Handle>,
    registry: LinkRegistry,
    policy: TransportPolicy,
    reports: ReportBuffer,
    inboxes: Vec<Sender<Handoff>>,
    /// Each thread takes its receiver from here when it starts.
    unclaimed: Mutex<Vec<Option<Receiver<Handoff>>>>,
}

impl FabricNode {
    /// A node of `cluster` that runs on `threads`.
    pub fn new(cluster: ClusterId, threads: &[Handle], config: Config) -> Self {
        let (inboxes, unclaimed) = threads
            .iter()
            .map(|_| remote::channel(config.connections_max + 2 * threads.len()))
            .map(|(inbox, handoffs)| (inbox, Some(handoffs)))
            .unzip();
        let unclaimed = Mutex::new(unclaimed);
        Self(Arc::new(Shared {
            cluster,
            config,
            advertised: OnceLock::new(),
            alt_addresses: Mutex::default(),
            handles: threads.to_vec(),
            registry: LinkRegistry::default(),
            policy: TransportPolicy::default(),
            reports: ReportBuffer::default(),
            inboxes,
            unclaimed,
        }))
    }

    /// Starts the calling thread's fabric, which lasts as long as its reactor. Call it once on
    /// each thread, with that thread's index.
    pub fn fabric(&self, thread: u16) -> Fabric {
        let mut unclaimed = self.0.unclaimed.lock().expect("no thread panicked");
        let handoffs = unclaimed.get_mut(usize::from(thread)).and_then(Option::take);
        Fabric::start(self.clone(), thread, handoffs.expect("one fabric for each thread"))
    }

    /// Serves `listener` for all threads, from the calling one. From now on, this process's calls
    /// to `advertised` skip the network.
    pub fn listen(&self, listener: Listener, advertised: SocketAddr) {
        self.0.advertised.set(advertised).expect("a node listens once");
        listener::serve(self.clone(), listener);
    }

    /// The latest [`Config::alt_address`] that the node at `advertised` has sent.
    pub(crate) fn alt_address_of(&self, advertised: SocketAddr) -> Option<SocketAddr> {
        self.0.alt_addresses.lock().expect("no thread panicked").get(&advertised).copied()
    }

    pub(crate) fn set_alt_address(&self, advertised: SocketAddr, alt_address: Option<SocketAddr>) {
        let mut alt_addresses = self.0.alt_addresses.lock().expect("no thread panicked");
        match alt_address {
            Some(alt_address) => alt_addresses.insert(advertised, alt_address),
            None => alt_addresses.remove(&advertised),
        };
    }

    pub fn policy(&self) -> &TransportPolicy {
        &self.0.policy
    }

    pub fn reports(&self) -> &ReportBuffer {
        &self.0.reports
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
            return Err(HandshakeError::Obsolete(version).into());
        }
        Ok(())
    }

    pub(crate) fn threads(&self) -> usize {
        self.0.inboxes.len()
    }

    pub(crate) fn handle(&self, thread: u16) -> Option<&Handle> {
        self.0.handles.get(usize::from(thread))
    }

    pub(crate) fn registry(&self) -> &LinkRegistry {
        &self.0.registry
    }

    pub(crate) fn is_local(&self, endpoint: Endpoint) -> bool {
        self.0.advertised.get() == Some(&endpoint.address)
    }

    pub(crate) fn hand_over(&self, thread: u16, handoff: Handoff) -> Result<(), ChannelError> {
        let inbox =
            self.0.inboxes.get(usize::from(thread)).ok_or(HandshakeError::Thread(thread))?;
        inbox.try_send(handoff).map_err(|_| ChannelError::Closed)
    }
}
