//! Restricts the Raft service to the credentials of masters.
//!
//! A master's credential need not have the master's name, and a follower may not have heard of the
//! newest member. So a credential is accepted if it has a member's name, or answers at a master's
//! address.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use cairn_masters_client::MASTERS_MAX;
use futures_util::future::join_all;
use tonic::{Request, Status};

use crate::{acceptor::Caller, master::MasterNode, metrics, peers::lock};

const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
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

impl MasterNode {
    /// Refuses an unknown caller, and probes the masters in the background, so that the retry
    /// succeeds if the caller is a master.
    pub fn check_raft_caller<T>(&self, request: &Request<T>) -> Result<(), Status> {
        let caller = request.extensions().get::<Caller>().expect("every connection has one");
        let (principal, name) = (&caller.principal, &caller.principal.name);
        let group = self.metrics.borrow().membership_config.clone();
        if group.nodes().any(|(_, member)| member.name == *name) {
            return Ok(());
        }
        let members = group.nodes().map(|(&id, member)| self.peers.address(id, member));
        let known: BTreeSet<_> = members.chain(self.listed.iter().cloned()).collect();
        let mut search = lock(&self.raft_callers.0);
        let reported = known.iter().filter_map(|address| search.reported.get(address)).flatten();
        if known.iter().chain(reported).any(|at| self.peers.channels.is_served_by(at, name))
            || self.guard.principal().is_some_and(|own| own.name == *name)
        {
            return Ok(());
        }
        if search.began.is_none_or(|at| at.elapsed() > SEARCH_INTERVAL) {
            search.began = Some(Instant::now());
            for address in known {
                let (peers, search) = (self.peers.clone(), self.raft_callers.0.clone());
                tokio::spawn(async move {
                    let Ok(probed) = peers.channels.probe(&address, PROBE_TIMEOUT).await else {
                        return;
                    };
                    let members: Vec<_> = probed.members.into_iter().take(MASTERS_MAX).collect();
                    lock(&search).reported.insert(address, members.clone());
                    join_all(members.iter().map(|at| peers.channels.probe(at, PROBE_TIMEOUT)))
                        .await;
                });
            }
        }
        metrics::DENIED.inc();
        Err(Status::permission_denied(format!(
            "{principal} is not that of a master that {} knows; if it is one, add its address to \
             `masters` there",
            self.name
        )))
    }
}
