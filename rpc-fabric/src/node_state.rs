//! What the threads of one process share, and how they pass channels to each other.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock};

use cairn_protocol::{ClusterId, Endpoint, Level};
use cairn_reactor::net::DetachedStream;
use cairn_reactor::remote::{self, Receiver, Sender};
use cairn_reactor::{Buf, Handle};
use cairn_security::{Principal, QuotaPermit};

use crate::channel::memory::MemoryChannel;
use crate::channel::protected::Keys;
use crate::channel::relay::RingEnds;
use crate::channel::{ChannelError, HandshakeError};
use crate::handshake::GreetingExtension;
use crate::link_list::LinkRegistry;
use crate::metrics::METRICS;
use crate::sync::lock;
use crate::{Config, ReportBuffer, TransportPolicy};

/// A channel that is passed to the thread that will serve it.
pub(crate) enum Handoff {
    Tcp { stream: DetachedStream, unread: Buf, caller: GreetingExtension, admitted: Box<Admitted> },
    Memory(MemoryChannel),
    Relay(RingEnds),
}

/// Counts a connection against the node's limit, and against its credential's quota.
pub(crate) struct ConnectionPermit {
    pub(crate) _taken: (Arc<()>, Option<QuotaPermit>),
}

/// The result of an accepted connection's handshake, with the connection's permit.
pub(crate) struct Admitted {
    /// `None` if this process does not authenticate its peers.
    pub(crate) peer: Option<Principal>,
    pub(crate) keys: Option<Keys>,
    pub(crate) version: Level,
    pub(crate) _permit: ConnectionPermit,
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        METRICS.connections.dec();
    }
}

/// The inside of a [`crate::FabricNode`], which its links, sessions and listener use.
pub(crate) struct NodeState {
    pub(crate) cluster: ClusterId,
    pub(crate) config: Config,
    pub(crate) advertised: OnceLock<SocketAddr>,
    alt_addresses: Mutex<BTreeMap<SocketAddr, SocketAddr>>,
    pub(crate) handles: Vec<Handle>,
    pub(crate) registry: LinkRegistry,
    pub(crate) policy: TransportPolicy,
    pub(crate) reports: ReportBuffer,
    inboxes: Vec<Sender<Handoff>>,
    /// Each thread takes its receiver from here when it starts.
    unclaimed: Mutex<Vec<Option<Receiver<Handoff>>>>,
}

impl NodeState {
    pub(crate) fn new(cluster: ClusterId, threads: &[Handle], config: Config) -> Self {
        let (inboxes, unclaimed) = threads
            .iter()
            .map(|_| remote::channel(config.connections_max + 2 * threads.len()))
            .map(|(inbox, handoffs)| (inbox, Some(handoffs)))
            .unzip();
        Self {
            cluster,
            config,
            advertised: OnceLock::new(),
            alt_addresses: Mutex::default(),
            handles: threads.to_vec(),
            registry: LinkRegistry::default(),
            policy: TransportPolicy::default(),
            reports: ReportBuffer::default(),
            inboxes,
            unclaimed: Mutex::new(unclaimed),
        }
    }

    /// Yields the channels that are handed to `thread`. `None` if it has been called before.
    pub(crate) fn claim_handoffs(&self, thread: u16) -> Option<Receiver<Handoff>> {
        lock(&self.unclaimed).get_mut(usize::from(thread))?.take()
    }

    /// The latest [`Config::alt_address`] that the node at `advertised` has sent.
    pub(crate) fn alt_address_of(&self, advertised: SocketAddr) -> Option<SocketAddr> {
        lock(&self.alt_addresses).get(&advertised).copied()
    }

    pub(crate) fn set_alt_address(&self, advertised: SocketAddr, alt_address: Option<SocketAddr>) {
        let mut alt_addresses = lock(&self.alt_addresses);
        match alt_address {
            Some(alt_address) => alt_addresses.insert(advertised, alt_address),
            None => alt_addresses.remove(&advertised),
        };
    }

    /// Fails once the cluster's level is above a connection's version. The peer may be cut off from
    /// the masters, and so not know that it is obsolete.
    #[inline]
    pub(crate) fn check_version(&self, version: Level) -> Result<(), ChannelError> {
        if version < self.config.cluster_level.get() {
            return Err(HandshakeError::Obsolete(version).into());
        }
        Ok(())
    }

    pub(crate) fn threads(&self) -> usize {
        self.handles.len()
    }

    pub(crate) fn is_local(&self, endpoint: Endpoint) -> bool {
        self.advertised.get() == Some(&endpoint.address)
    }

    pub(crate) fn hand_over(&self, thread: u16, handoff: Handoff) -> Result<(), ChannelError> {
        let inbox = self.inboxes.get(usize::from(thread)).ok_or(HandshakeError::Thread(thread))?;
        inbox.try_send(handoff).map_err(|_| ChannelError::Closed)
    }
}
