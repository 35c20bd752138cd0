//! The settings of RDMA, and of the probes that decide when a link leaves it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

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
    /// The number of reactor threads that share the registered memory and the READs.
    pub threads: usize,
    /// How many frames a peer may send over one link ahead of those that this node has taken.
    pub credits: u32,
    /// What the process may have outstanding in RDMA READs, counted in READs of the greatest length.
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
