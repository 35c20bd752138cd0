//! Forming a new group around a surviving master, after the majority have lost their directories.
//!
//! The survivor with the longest log becomes a group of one, as if it had been restored from a
//! backup of itself, and the other masters restart blank. Metadata recovery then brings the
//! survivor up to date from the archive.

use cairn_masters_client::{GrpcChannels, cause, proto::ProbeReply};
use cairn_security::Guard;
use futures_util::future::join_all;

use crate::{
    codec::{is_quorum, last_log},
    node::MasterNode,
    peers::PROBE_TIMEOUT,
    proto::{RegroupRequest, discovery_client::DiscoveryClient},
    store::Reset,
};

/// What [`regroup`] did.
#[derive(Debug, PartialEq, Eq)]
pub enum RegroupResult {
    /// The masters have no leader for some other reason.
    NotNeeded,
    /// Regrouping must wait for the master at this address, which does not answer.
    WaitingFor(String),
    Begun,
}

/// If too few of the masters at `addresses` have kept their directories to elect a leader, makes
/// one survivor the leader of the blank masters. Fails if a master refuses.
pub async fn regroup(addresses: &[String], guard: Guard) -> Result<RegroupResult, String> {
    let channels = GrpcChannels::new(guard);
    let probe = async |address: &String| {
        Some((address.clone(), channels.probe(address, PROBE_TIMEOUT).await.ok()?))
    };
    // The masters' own list may have more addresses than the caller's, and other names for them.
    let first = join_all(addresses.iter().map(probe)).await.into_iter().flatten();
    let listed = first.map(|(_, it)| it.listed).max_by_key(Vec::len).unwrap_or_default();
    let listed = if listed.len() < addresses.len() { addresses } else { &listed };
    let found: Vec<_> = join_all(listed.iter().map(probe)).await.into_iter().flatten().collect();
    let absent = listed.iter().find(|&address| found.iter().all(|it| it.0 != *address));
    let (blank, mut survivors): (Vec<_>, Vec<_>) = found.into_iter().partition(|(_, it)| it.blank);
    let lacks_quorum = |(_, it): &(String, ProbeReply)| {
        !it.leads && it.members.len() > 1 && 2 * blank.len() >= it.members.len()
    };
    if !survivors.iter().all(lacks_quorum) {
        return Ok(RegroupResult::NotNeeded);
    }
    if let Some(address) = absent {
        return Ok(RegroupResult::WaitingFor(address.clone()));
    }
    survivors.sort_by_key(|(_, probed)| last_log(probed));
    let Some((_, chosen)) = survivors.last() else { return Ok(RegroupResult::NotNeeded) };
    for (address, ProbeReply { id, name, .. }) in &survivors {
        let request = RegroupRequest { target: *id, keep: *id == chosen.id };
        let call = async { DiscoveryClient::new(channels.get(address)?).regroup(request).await };
        match call.await {
            Ok(_) => {}
            // A master may restart before it has sent its reply. The caller then checks again.
            Err(status) if std::error::Error::source(&status).is_some() => break,
            Err(status) => return Err(format!("master {name} refuses: {}", cause(&status))),
        }
    }
    Ok(RegroupResult::Begun)
}

/// Handles a request from [`regroup`]. Refuses it if this master's group might still have a quorum.
pub async fn handle_request(node: &MasterNode, request: RegroupRequest) -> Result<(), String> {
    let group = node.group();
    let probes = group.nodes().map(async |(&id, peer)| {
        let answer = node.peers.probe(&node.peers.address(id, peer)).await;
        answer.is_ok_and(|probed| probed.id != id).then_some(id)
    });
    let lost: Vec<_> = join_all(probes).await.into_iter().flatten().collect();
    if request.target != node.id || is_quorum(group.membership(), |id| !lost.contains(&id)) {
        return Err("its group may still have a quorum; start blank masters at the addresses of \
                    those that are lost"
            .to_owned());
    }
    let reset = if request.keep { Reset::SingleMember } else { Reset::Blank };
    node.restart_with(reset).map_err(|error| error.to_string())
}
