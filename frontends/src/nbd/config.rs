//! A gateway's settings.

use std::time::Duration;

use cairn_security::Guard;

use super::PlaintextPolicy;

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
