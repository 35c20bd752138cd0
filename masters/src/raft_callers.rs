//! Restricts the Raft service to the credentials of masters.
//!
//! A master's credential need not have the master's name, and a follower may not have heard of the
//! newest member. So a credential is accepted if it has a member's name, or answers at a master's
//! address.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use cairn_masters_client::MASTERS_MAX;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tonic::{Request, Status};

use crate::{acceptor::Caller, metrics, node::MasterNode};

const SEARCH_INTERVAL: Duration = Duration::from_secs(1);

/// The state of the search for masters whose credentials are not known yet.
#[derive(Default)]
pub struct RaftCallers(Arc<Mutex<CallerSearch>>);

#[derive(Default)]
struct CallerSearch {
    began: Option<Instant>,
    /// For each known master's address: the members' addresses that this master reported.
    reported: BTreeMap<String, Vec<String>>,
}

impl RaftCallers {
    /// Returns the message of a master's request. Refuses an unknown caller, and probes the masters
    /// in the background, so that the retry succeeds if the caller is a master.
    pub fn admit<T>(&self, node: &MasterNode, request: Request<T>) -> Result<T, Status> {
        let principal = &Caller::of(request.extensions()).principal;
        let (name, group) = (&principal.name, node.group());
        if group.nodes().any(|(_, member)| member.name == *name) {
            return Ok(request.into_inner());
        }
        let members = group.nodes().map(|(&id, member)| node.peers.address(id, member));
        let known: BTreeSet<_> = members.chain(node.config.masters.iter().cloned()).collect();
        let mut search = self.0.lock();
        let reported = known.iter().filter_map(|address| search.reported.get(address)).flatten();
        if known.iter().chain(reported).any(|at| node.peers.channels.is_served_by(at, name))
            || node.guard.principal().is_some_and(|own| own.name == *name)
        {
            return Ok(request.into_inner());
        }
        if search.began.is_none_or(|at| at.elapsed() > SEARCH_INTERVAL) {
            search.began = Some(Instant::now());
            for address in known {
                let (peers, search) = (node.peers.clone(), self.0.clone());
                tokio::spawn(async move {
                    let Ok(probed) = peers.probe(&address).await else { return };
                    let members: Vec<_> = probed.members.into_iter().take(MASTERS_MAX).collect();
                    search.lock().reported.insert(address, members.clone());
                    join_all(members.iter().map(|at| peers.probe(at))).await;
                });
            }
        }
        metrics::DENIED.inc();
        Err(Status::permission_denied(format!(
            "{principal} is not that of a master that {} knows; if it is one, add its address to \
             `masters` there",
            node.config.name
        )))
    }
}
