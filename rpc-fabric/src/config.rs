//! The fabric's settings and limits.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;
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

/// How a storage node uses its NIC.
#[derive(Clone, Debug)]
pub struct RdmaConfig {
    /// `None` uses RDMA if the host has it. `Some(true)` also warns if the host does not.
    pub enabled: Option<bool>,
    /// The address that selects the device and the GID.
    pub address: IpAddr,
    /// The address of a second port. Links spread over both ports.
    pub second_address: Option<IpAddr>,
    /// Links to nodes of other podsets stay on TCP.
    pub podset: String,
    /// How much of the process's buffer memory is registered, and thereby locked.
    pub memory_bytes: usize,
    /// The number of reactor threads that share the registered memory.
    pub threads: usize,
    /// How many frames a peer may send over one link ahead of those that this node has taken.
    pub credits: u32,
    /// The RDMA READs that the process may have outstanding, shared evenly among its threads.
    pub reads_max: usize,
    /// How long the NIC waits for an acknowledgement, and how often it then retries. With 7
    /// retries, some NICs never give up.
    pub timeout: Duration,
    pub retries: u8,
    pub traffic_class: u8,
    pub service_level: u8,
    /// How long a link stays on TCP after the first failure of its RDMA channel.
    pub retry_after: Duration,
    pub probing: Probing,
    /// Whether to use mlx5's interleaved keys and its signatures, if they pass the self-test.
    pub umr: bool,
    pub crc_offload: bool,
    pub mlx5_library: PathBuf,
}

/// How a thread probes its RDMA channels, and when a link fails over to TCP.
#[derive(Clone, Copy, Debug)]
pub struct Probing {
    /// The time between a thread's probes, which go to its busy links in turn.
    pub interval: Duration,
    /// The time between the probes of a link that has no calls.
    pub idle_interval: Duration,
    /// How long RDMA's answer may come after TCP's. A call of this age also triggers a probe.
    pub timeout: Duration,
    /// A link moves to TCP after more failed probes than this, and back after more good ones.
    pub failures: u32,
    pub successes: u32,
    /// How long a call may spend in the network.
    pub latency_max: Duration,
    /// The longest hold-down on TCP. A channel that lasts this long does not count as flapping.
    pub hold_down_max: Duration,
}

impl Default for Probing {
    fn default() -> Self {
        Self {
            interval: Duration::from_millis(10),
            idle_interval: Duration::from_secs(8),
            timeout: Duration::from_millis(50),
            failures: 3,
            successes: 8,
            latency_max: Duration::from_millis(20),
            hold_down_max: Duration::from_secs(30),
        }
    }
}

impl Probing {
    /// Bounds `failures`, since each failed probe stays in flight.
    pub const FAILURES_MAX: u32 = 64;

    /// Settings for benchmarks and tests, where a channel must stay in use however slow it gets.
    pub fn lenient() -> Self {
        let long = Duration::from_secs(60);
        Self { timeout: long, latency_max: long, ..Self::default() }
    }
}

impl RdmaConfig {
    pub const PORTS_MAX: usize = 2;
    pub const CREDITS_MAX: u32 = 256;

    /// If `address` belongs to one of two ports, returns the other port's address.
    pub fn other_port_address(&self, address: IpAddr) -> Option<IpAddr> {
        let ports = [self.address, self.second_address?];
        ports.into_iter().find(|&other| other != address).filter(|_| ports.contains(&address))
    }

    /// The defaults for a node of `threads` at `address`.
    pub fn new(address: IpAddr, threads: usize) -> Self {
        Self {
            enabled: None,
            address,
            second_address: None,
            podset: "default".into(),
            memory_bytes: threads * (128 << 20),
            threads,
            credits: 16,
            reads_max: 64,
            timeout: Duration::from_millis(60),
            retries: 3,
            traffic_class: 0,
            service_level: 0,
            retry_after: Duration::from_secs(1),
            probing: Probing::default(),
            umr: true,
            crc_offload: true,
            mlx5_library: "libmlx5.so.1".into(),
        }
    }
}
