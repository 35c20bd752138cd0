//! What only the connections know of who runs where.

use std::net::{IpAddr, SocketAddr};

use cairn_protocol::pb::{self, request::Body};

use crate::master::Node;

/// The port of `address`, if it listens on every interface and so names no host.
fn port_of_any(address: &str) -> Option<u16> {
    address.parse().ok().filter(|at: &SocketAddr| at.ip().is_unspecified()).map(|at| at.port())
}

/// Gives a host to a heartbeat's address for metrics: that of its fabric, or else the caller's.
pub fn locate_metrics(request: &mut pb::Request, caller: IpAddr) {
    let node = match &mut request.body {
        Some(Body::ChunkHeartbeat(beat)) => &mut beat.node,
        Some(Body::BlockHeartbeat(beat)) => &mut beat.node,
        Some(Body::ClientHeartbeat(beat)) => &mut beat.node,
        _ => return,
    };
    if let Some(node) = node
        && let Some(port) = port_of_any(&node.metrics)
    {
        let host = node.address.parse().map_or(caller.to_canonical(), |at: SocketAddr| at.ip());
        node.metrics = SocketAddr::new(host, port).to_string();
    }
}

/// Adds the metrics' address of each master that has no other role.
pub fn describe_masters(node: &Node, status: &mut pb::Status) {
    let group = node.metrics.borrow().membership_config.clone();
    for (&id, peer) in group.nodes() {
        let is_it = |entry: &&mut pb::NodeStatus| entry.name == peer.name && entry.roles.len() == 1;
        let Some(entry) = status.nodes.iter_mut().find(is_it) else { continue };
        entry.metrics = match id == node.id {
            true => node.metrics_address.clone(),
            false => node.peers.report(id).map(|report| report.metrics).unwrap_or_default(),
        };
        if let (Some(port), Some((host, _))) =
            (port_of_any(&entry.metrics), entry.address.rsplit_once(':'))
        {
            entry.metrics = format!("{host}:{port}");
        }
    }
}
