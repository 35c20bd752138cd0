//! Fills in what the state machine cannot know: the hosts in nodes' metrics addresses, and the
//! state of the Raft group's members.

use std::net::{IpAddr, SocketAddr};

use cairn_metadata::{Member, State};
use cairn_protocol::pb::{self, request::Body};

use crate::{
    codec::{Peer, StoreId, matched_index},
    node::MasterNode,
};

/// The port of `address`, if it listens on every interface and so names no host.
fn wildcard_port(address: &str) -> Option<u16> {
    address.parse().ok().filter(|at: &SocketAddr| at.ip().is_unspecified()).map(|at| at.port())
}

/// Replaces a wildcard host in a heartbeat's metrics address with the host of the node's fabric
/// address, or else with the caller's.
pub fn resolve_metrics_address(request: &mut pb::Request, caller: IpAddr) {
    let node = match &mut request.body {
        Some(Body::ChunkHeartbeat(heartbeat)) => &mut heartbeat.node,
        Some(Body::BlockHeartbeat(heartbeat)) => &mut heartbeat.node,
        Some(Body::ClientHeartbeat(heartbeat)) => &mut heartbeat.node,
        _ => return,
    };
    if let Some(node) = node
        && let Some(port) = wildcard_port(&node.metrics)
    {
        let host = node.address.parse().map_or(caller.to_canonical(), |at: SocketAddr| at.ip());
        node.metrics = SocketAddr::new(host, port).to_string();
    }
}

/// Keeps a gateway's recorded metrics address when its heartbeat comes through a follower, since
/// that connection does not show the gateway's host.
pub fn keep_metrics_address(request: &mut pb::Request, state: &State) {
    if let Some(Body::ClientHeartbeat(pb::ClientHeartbeat { node: Some(node), .. })) =
        &mut request.body
        && wildcard_port(&node.metrics).is_some()
    {
        state.gateway_metrics(&node.name).clone_into(&mut node.metrics);
    }
}

/// The voters by name, as the `Leader` sees them.
pub fn voters(node: &MasterNode) -> Vec<Member> {
    let group = node.group();
    let describe = |(&id, peer): (&StoreId, &Peer)| {
        let report = node.report(id);
        Member {
            name: peer.name.clone(),
            address: node.peers.address(id, peer),
            up: node.is_up(id),
            silence: node.peers.silence(id).filter(|_| id != node.id).unwrap_or_default(),
            leads: id == node.id,
            problems: node.problems_of(id),
            leaderless_ms: report.as_ref().map_or(0, |it| it.health.leaderless_ms),
            release: report.map(|it| it.release),
        }
    };
    let voters = group.nodes().filter(|(id, _)| group.voter_ids().any(|voter| voter == **id));
    let mut members: Vec<_> = voters.map(describe).collect();
    members.sort_by(|a, b| a.name.cmp(&b.name));
    members
}

fn members(node: &MasterNode) -> Vec<pb::MasterStatus> {
    let raft = node.metrics.borrow().clone();
    let describe = |(&id, peer): (&StoreId, &Peer)| {
        let (up, report) = (node.is_up(id), node.report(id));
        let (version, health) =
            report.map(|it| (it.release.version, it.health)).unwrap_or_default();
        pb::MasterStatus {
            name: peer.name.clone(),
            address: node.peers.address(id, peer),
            votes: raft.membership_config.voter_ids().any(|voter| voter == id),
            up,
            version,
            entries_behind: (raft.last_log_index.zip(matched_index(&raft, id)))
                .map(|(last, matched)| last.saturating_sub(matched)),
            free_bytes: health.free_bytes.filter(|_| up),
            problems: node.problems_of(id),
        }
    };
    let mut members: Vec<_> = raft.membership_config.nodes().map(describe).collect();
    members.sort_by(|a, b| a.name.cmp(&b.name));
    members
}

/// Adds the group's members to `status`, and the metrics address of each that has no other role.
pub fn describe_masters(node: &MasterNode, status: &mut pb::Status) {
    status.masters = members(node);
    for (&id, peer) in node.group().nodes() {
        let is_peer =
            |entry: &&mut pb::NodeStatus| entry.name == peer.name && entry.roles.len() == 1;
        let Some(entry) = status.nodes.iter_mut().find(is_peer) else { continue };
        entry.metrics = node.report(id).map(|report| report.metrics).unwrap_or_default();
        if let (Some(port), Some((host, _))) =
            (wildcard_port(&entry.metrics), entry.address.rsplit_once(':'))
        {
            entry.metrics = format!("{host}:{port}");
        }
    }
}
