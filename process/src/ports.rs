//! Loopback ports that stay free while their daemon is down.
//!
//! They lie outside the kernel's ephemeral range. Each is claimed against every other `cairn dev`
//! by an abstract Unix socket named after it. Such a name has the same scope as a port, and
//! vanishes with its process.

use std::{
    net::{Ipv4Addr, TcpListener},
    ops::RangeInclusive,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use anyhow::{Result, bail};

const CANDIDATES: RangeInclusive<u16> = 11_000..=65_535;

/// A set of claimed ports. The claims end when it is dropped.
pub struct Ports {
    claims: Vec<UnixDatagram>,
    candidates: Vec<u16>,
}

impl Default for Ports {
    fn default() -> Self {
        let range = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range");
        let bounds: Vec<u16> =
            range.unwrap_or_default().split_whitespace().flat_map(str::parse).collect();
        let ephemeral = if let [low, high] = bounds[..] { low..=high } else { 32_768..=60_999 };
        // Candidates are taken from the end, so the ephemeral ones are the last resort.
        let mut candidates: Vec<_> = CANDIDATES.collect();
        fastrand::shuffle(&mut candidates);
        candidates.sort_by_key(|port| !ephemeral.contains(port));
        Self { claims: Vec::new(), candidates }
    }
}

impl Ports {
    /// Claims `port` if nothing uses it.
    pub fn claim(&mut self, port: u16) -> bool {
        let name = SocketAddr::from_abstract_name(format!("cairn-dev-port-{port}"));
        let claim = name.and_then(|name| UnixDatagram::bind_addr(&name)).ok();
        let claim =
            claim.filter(|_| port != 0 && TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok());
        claim.map(|claim| self.claims.push(claim)).is_some()
    }

    /// Claims a free port.
    pub fn pick(&mut self) -> Result<u16> {
        while let Some(port) = self.candidates.pop() {
            if self.claim(port) {
                return Ok(port);
            }
        }
        bail!("no port on 127.0.0.1 is free; is the loopback interface up?")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_refused_while_it_is_claimed_or_bound() {
        let (mut first, mut second) = (Ports::default(), Ports::default());
        assert!(!second.claim(first.pick().unwrap()));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        assert!(!second.claim(listener.local_addr().unwrap().port()));
    }
}
