//! The fabric's settings and limits.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::time::Duration;

use cairn_protocol::{KnownLevel, Levels};
use cairn_security::{Guard, Protection};

use crate::Rdma;

/// The limits of one process's fabric.
#[derive(Clone, Debug)]
pub struct Config {
    /// The node's name, under which its peers list its links.
    pub name: String,
    /// The process's credential. A process without one cannot join a cluster.
    pub guard: Guard,
    /// The minimum protection of the process's links. A link uses the stronger of its two ends'.
    pub protection: Protection,
    /// The levels that the process supports, which are also its versions of the fabric's protocol.
    pub levels: Levels,
    /// No connection is made or kept with a version below this level.
    pub cluster_level: KnownLevel,
    pub rdma: Rdma,
    /// The node's address on its other port. Callers use it if the advertised address fails.
    pub alt_address: Option<SocketAddr>,
    /// Whether links to processes of the same host move to shared memory. Not for a simulation.
    pub shared_memory: bool,
    pub sharing: Sharing,
    /// The timeout for connecting and the handshake together.
    pub connect_timeout: Duration,
    /// The minimum time between a link's attempts to connect. Calls wait for the next attempt.
    pub reconnect_interval: Duration,
    /// A link's channel is closed if the peer sends nothing for this long after an unanswered call.
    pub silence_timeout: Duration,
    /// A read, write or append that takes this long counts as slow in the link's stats.
    pub slow_call_after: Duration,
    /// The limit on a link's unsent calls. Further calls are refused as `Busy`.
    pub queued_bytes_max: usize,
    /// How many of one connection's requests a thread's handlers may hold at once.
    pub serving_requests_max: usize,
    /// The same limit in bytes, counting the requests' bodies and the replies that they ask for.
    pub serving_bytes_max: usize,
    /// The limit for one service of one thread over all connections, closed ones included.
    pub service_bytes_max: usize,
    /// A connection is not read while more than this many bytes of replies wait to be sent on it.
    pub unsent_bytes_max: usize,
    /// The limit on accepted connections.
    pub connections_max: usize,
    /// The limit on unfinished handshakes. A further connection displaces the oldest.
    pub handshakes_max: usize,
    /// How long an accepted connection has to finish its handshake.
    pub handshake_timeout: Duration,
}

impl Config {
    /// The default settings, for a process with this credential.
    pub fn new(guard: Guard) -> Self {
        Self {
            name: String::new(),
            guard,
            protection: Protection::default(),
            levels: Levels::SUPPORTED,
            cluster_level: KnownLevel::default(),
            rdma: Rdma::default(),
            alt_address: None,
            shared_memory: false,
            sharing: Sharing::Automatic,
            connect_timeout: Duration::from_secs(2),
            reconnect_interval: Duration::from_millis(20),
            silence_timeout: Duration::from_secs(3),
            slow_call_after: Duration::from_millis(100),
            queued_bytes_max: 72 << 20,
            serving_requests_max: 4096,
            serving_bytes_max: 96 << 20,
            service_bytes_max: 512 << 20,
            unsent_bytes_max: 16 << 20,
            connections_max: 4096,
            handshakes_max: 256,
            handshake_timeout: Duration::from_secs(5),
        }
    }

    /// The default settings with [`Guard::unchecked`].
    #[cfg(feature = "simulation")]
    pub fn unchecked() -> Self {
        Self::new(Guard::unchecked())
    }

    /// The versions that a new connection may have.
    pub(crate) fn versions(&self) -> Levels {
        Levels { min: self.levels.min.max(self.cluster_level.get()), ..self.levels }
    }

    /// `None` for a full mesh.
    pub(crate) fn groups(&self) -> Option<NonZeroU16> {
        match self.sharing {
            Sharing::Automatic => self.rdma.is_expected().then_some(NonZeroU16::MIN),
            Sharing::Groups(groups) => Some(groups),
            Sharing::Mesh => None,
        }
    }
}

/// Which threads of a peer share one link from each of this node's threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// All threads if this node is meant to use RDMA, since many queue pairs slow a NIC down.
    /// Otherwise none, which saves a hand-off between threads.
    Automatic,
    /// Threads whose numbers are equal modulo this number.
    Groups(NonZeroU16),
    /// No threads share a link.
    Mesh,
}
