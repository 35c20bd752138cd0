//! Admits processes and their disks to the cluster, under names that are theirs.

pub mod disk_clones;
mod identity;

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeMap,
    net::SocketAddr,
    rc::Rc,
    time::Duration,
};

use cairn_protocol::{
    DiskId, Level,
    pb::{self, request::Body},
};
use cairn_security::Principal;

use self::{disk_clones::DiskClones, identity::acting_node};
use crate::{
    ClusterTracker, Committer, Consensus, View,
    committer::{POLL_INTERVAL, Undo},
    failure::{ApiResult, Code, check_name, refuse, sanitize},
    state::nodes::was_removed,
    stored::{self, Process, Role, command::Action},
    tracker::NOTICE_TTL,
};

const THREADS_MAX: u32 = 1024;
/// Several heartbeats, and less than a caller's timeout.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(2);

/// Validates the identity that a node reports, and converts it to a stored record.
pub fn identify(node: Option<pb::NodeIdentity>, role: Role) -> ApiResult<(String, Process)> {
    let node = node.unwrap_or_default();
    check_name("node", &node.name)?;
    if role == Role::Chunkserver {
        check_name("failure domain", &node.failure_domain)?;
    }
    if role != Role::Gateway
        && (node.address.parse::<SocketAddr>().is_err()
            || !(1..=THREADS_MAX).contains(&node.threads))
    {
        let message = format!(
            "node {} must have an address of the form IP:PORT and 1 to {THREADS_MAX} threads, not \
             {:?} and {}",
            node.name,
            sanitize(&node.address),
            node.threads
        );
        return refuse(Code::Invalid, message);
    }
    let process = Process {
        role: role.into(),
        address: sanitize(&node.address),
        failure_domain: sanitize(&node.failure_domain),
        threads: node.threads,
        instance: node.instance,
        version: sanitize(&node.version),
        rdma: sanitize(&node.rdma),
        metrics: node.metrics.parse().map(|at: SocketAddr| at.to_string()).unwrap_or_default(),
        portable_driver: node.portable_driver,
        departing: node.departing,
        ..Process::default()
    };
    Ok((node.name, process))
}

/// Decides which process has a node's name and which clone of a disk is used, and commits that.
pub struct NodeRegistry<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    clones: RefCell<DiskClones>,
    /// By name and address: when a process first claimed the name of a node that counts as up.
    name_claims: RefCell<BTreeMap<(String, String), Duration>>,
}

impl<C: Consensus> NodeRegistry<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>) -> Self {
        let (clones, name_claims) = <_>::default();
        Self { committer: cluster.committer.clone(), cluster, clones, name_claims }
    }

    pub fn disk_clones(&self) -> RefMut<'_, DiskClones> {
        self.clones.borrow_mut()
    }

    pub fn forget_old_claims(&self, now: Duration) {
        self.name_claims.borrow_mut().retain(|_, first_seen| now < *first_seen + NOTICE_TTL);
    }

    /// Refuses a process that may not use its node name.
    pub fn check_name_claim(
        &self,
        view: &mut View,
        name: &str,
        process: &Process,
    ) -> ApiResult<()> {
        let role = process.role();
        if view.state.cluster.removed_instances.contains(&process.instance) {
            view.notice(format!("Node {name} was removed but still runs; stop it."));
            return Err(was_removed(name));
        }
        let known = view.state.nodes.get(name).map_or(&[][..], |node| &node.processes);
        let rival = known.iter().find(|other| {
            role != Role::Gateway
                && other.role() != Role::Gateway
                && other.address != process.address
                && view.liveness.heard(name, other.role()).is_some()
                && !self.disk_clones().is_stale_clone(view, name, &other.address)
        });
        if let Some(rival @ Process { address, .. }) = rival {
            // A node that has moved counts as up at its old address until that address is silent.
            let key = (name.to_owned(), process.address.clone());
            let first_seen = *self.name_claims.borrow_mut().entry(key).or_insert(view.now);
            if view.liveness.heard(name, rival.role()).is_none_or(|at| at <= first_seen) {
                let message = format!(
                    "node {name} was at {address} a moment ago; it joins from its new address once \
                     the old one has stayed silent"
                );
                return refuse(Code::InUse, message);
            }
            let problem = format!(
                "The node name {name} is used both at {address} and at {}; stop one of them or give \
                 it another name.",
                process.address
            );
            view.notice(problem.clone());
            return refuse(Code::InUse, problem);
        }
        Ok(())
    }

    /// Records a heartbeat, if the process may use its name. Returns whether its record is current.
    pub fn admit(&self, view: &mut View, name: &str, process: &Process) -> ApiResult<bool> {
        self.check_name_claim(view, name, process)?;
        view.liveness.hear(name, process.role());
        let known = view.state.nodes.get(name).map_or(&[][..], |node| &node.processes);
        Ok(known.iter().any(|known| *known == Process { down: known.down, ..process.clone() }))
    }

    pub async fn register(
        &self,
        name: &str,
        process: &Process,
        disks: Vec<stored::Disk>,
        incarnations: BTreeMap<u64, u32>,
    ) -> ApiResult<()> {
        let (node, record) = (name.to_owned(), Some(process.clone()));
        let command = stored::Register { node, process: record, disks, incarnations };
        self.committer.commit(Action::Register(command)).await?;
        self.cluster.update(|view| view.liveness.hear(name, process.role()));
        Ok(())
    }

    /// Admits a process that has no disks, and registers it unless its record is current.
    pub async fn join(&self, node: Option<pb::NodeIdentity>, role: Role) -> ApiResult<String> {
        let (name, process) = identify(node, role)?;
        if !self.cluster.update(|view| self.admit(view, &name, &process))? {
            self.register(&name, &process, Vec::new(), BTreeMap::new()).await?;
        }
        Ok(name)
    }

    /// Refuses a request that acts for a node which is not `caller`'s. Returns whether the request
    /// was verified to act for one of `caller`'s nodes.
    pub fn check_acting_node(&self, caller: &Principal, body: &Body) -> ApiResult<bool> {
        let result = self.committer.read(|state| {
            let (name, role) =
                acting_node(&state.blocks, body).filter(|_| state.level() > Level::FIRST)?;
            let is_shared = || {
                !state.nodes.contains_key(&caller.name)
                    && !state.cluster.removed_nodes.contains(&caller.name)
                    && !self.committer.is_master(&caller.name)
            };
            let is_own = name == caller.name
                || match state.nodes.get(name) {
                    Some(node) => node.admits(&caller.name, role, is_shared),
                    None => is_shared(),
                };
            Some(if is_own { Ok(()) } else { Err(sanitize(name)) })
        });
        let Some(Err(name)) = result else { return Ok(result.is_some()) };
        let message = format!(
            "{caller} is not for the node {name:?}; give that node a credential of its own name, \
             or of the name that it joined with"
        );
        if caller.role == cairn_security::Role::Node {
            self.cluster.update(|view| view.notice(format!("A daemon is refused: {message}.")));
        }
        refuse(Code::Denied, message)
    }

    /// Records the credential of a process whose heartbeat has been accepted.
    pub async fn bind(&self, caller: &Principal, node: &str, role: Role) -> ApiResult<()> {
        let is_due = self.committer.read(|state| {
            let known = state.nodes.get(node).filter(|known| known.process(role).is_some());
            known.is_some_and(|it| it.credentials.get(&role.into()) != Some(&caller.name))
        });
        if is_due {
            let (node, credential) = (node.to_owned(), caller.name.clone());
            let command = stored::BindCredential { node, role: role.into(), credential };
            self.committer.commit(Action::BindCredential(command)).await?;
        }
        Ok(())
    }

    pub async fn commit_revisions(&self) -> ApiResult<()> {
        let revisions = self.cluster.view(|view| self.disk_clones().uncommitted_revisions(view));
        if !revisions.is_empty() {
            let command = stored::RaiseRevisions { revisions };
            self.committer.commit(Action::RaiseRevisions(command)).await?;
        }
        Ok(())
    }

    pub async fn accept_stale_disk(&self, request: pb::AcceptStaleDisk) -> ApiResult<()> {
        self.cluster.await_reports().await?;
        let id = DiskId(request.disk);
        let entry = (id, self.cluster.view(|view| self.disk_clones().stale_clone_of(view, id))?);
        self.disk_clones().accepted.insert(entry.clone());
        let _accepted = Undo(|| drop(self.disk_clones().accepted.take(&entry)));
        let serves = |view: &View| {
            view.state.disk(id).is_some_and(|disk| view.is_in_use(disk))
                && view.monitor.replicas.is_inventoried(id)
        };
        let deadline = self.committer.now() + ADMISSION_TIMEOUT;
        while !self.cluster.view(serves) {
            if self.committer.now() >= deadline {
                let message = format!(
                    "node {} has not put disk {id} to use; see `cairn status`, and try again",
                    entry.1.0
                );
                return refuse(Code::Unavailable, message);
            }
            self.committer.sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{
        cluster::identity,
        fixture::{Fixture, at_once},
    };

    #[test]
    fn a_process_registers_once_and_keeps_its_name_while_it_is_up() {
        let fixture = Fixture::new(0, 0);
        let (registry, commits) = (NodeRegistry::new(fixture.cluster.clone()), fixture.commits());
        let join = |port| at_once(registry.join(Some(identity("b", port)), Role::Blockserver));
        assert_eq!([join(1), join(1)], [Ok("b".to_owned()), Ok("b".to_owned())]);
        assert_eq!(fixture.commits(), commits + 1);

        assert!(join(2).unwrap_err().message.contains("a moment ago"));
        fixture.run_ms(100);
        join(1).unwrap();
        assert!(join(2).unwrap_err().message.contains("is used both at"));
        fixture.declare_down("b", Role::Blockserver);
        join(2).unwrap();
        assert_eq!(fixture.commits(), commits + 2);
    }
}
