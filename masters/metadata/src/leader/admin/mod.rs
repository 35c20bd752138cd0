//! An operator's changes to nodes and disks, refused if they would stop I/O or lose data.

mod safety;

use std::{collections::BTreeSet, rc::Rc};

use cairn_protocol::{
    DiskId,
    pb::{self, check_removal::Target},
};
use tokio::sync::Mutex;

use self::safety::{
    losing_data, obstacle_to_drain, obstacle_to_maintenance, obstacles_to_stop, unheard,
};
use super::{events::EventRecorder, forecast::obstacle_to_emptying};
use crate::{
    ClusterTracker, Committer, Consensus, View,
    failure::{ApiResult, Code, failure, list_names, refuse, sanitize},
    state::nodes::no_such_node,
    stored::{self, Mode, Node, command::Action},
    tracker::POLL_TIMEOUT,
};

fn mode(number: i32) -> ApiResult<Mode> {
    match pb::Mode::try_from(number) {
        Ok(pb::Mode::InService) => Ok(Mode::InService),
        Ok(pb::Mode::Draining) => Ok(Mode::Draining),
        Ok(pb::Mode::Maintenance) => Ok(Mode::Maintenance),
        Err(_) => {
            refuse(Code::Invalid, format!("the masters do not know mode {number}; upgrade them"))
        }
    }
}

fn refuse_unless_forced(obstacle: Option<String>) -> ApiResult<()> {
    obstacle.map_or(Ok(()), |it| refuse(Code::InUse, format!("{it}, or go ahead with --force")))
}

/// Commits drains, maintenance and removals, one at a time.
pub struct NodeAdmin<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    events: Rc<EventRecorder<C>>,
    /// Serializes forced removals, drains and maintenance, or two could rely on each other's node.
    removals: Mutex<()>,
}

impl<C: Consensus> NodeAdmin<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>, events: Rc<EventRecorder<C>>) -> Self {
        Self { committer: cluster.committer.clone(), cluster, events, removals: Mutex::default() }
    }

    /// A node that was stopped a moment ago still counts as up, so this waits until each node but
    /// `name` has been heard again or is declared down. Returns the nodes that are still neither.
    async fn hear_others(&self, name: &str) -> ApiResult<BTreeSet<String>> {
        let began = self.committer.now();
        let silent = || {
            let members = self.committer.members();
            self.cluster.view(|view| unheard(view, name, &members, began))
        };
        while !silent().is_empty() && self.committer.now() < began + POLL_TIMEOUT {
            self.committer.sleep(self.committer.settings.tick / 4).await;
        }
        self.cluster.await_reports().await?;
        Ok(silent())
    }

    pub async fn check_stop(&self, request: pb::CheckStop) -> ApiResult<pb::StopSafety> {
        let name = &request.node;
        self.committer.confirm().await?;
        if !self.committer.is_master(name) && !self.is_node(name) {
            return Err(no_such_node(name));
        }
        let silent = self.hear_others(name).await?;
        let members = self.committer.members();
        let mut reasons = self.cluster.view(|view| obstacles_to_stop(view, name, &members));
        // A node in maintenance may be stopped at any moment.
        let with_maintenance = self.cluster.view(|view| {
            let mut others = view.state.nodes.values().filter(|node| node.name != *name);
            let applies = reasons.is_empty() && others.any(|it| it.mode() == Mode::Maintenance);
            applies.then(|| obstacle_to_maintenance(view, name, &members, &silent)).flatten()
        });
        let sentence = |it| format!("With the nodes in maintenance away, {it}.");
        reasons.extend(with_maintenance.map(sentence));
        reasons.extend(silent.iter().map(|node| format!("Node {node} is silent; ask again.")));
        Ok(pb::StopSafety { safe: reasons.is_empty(), reasons })
    }

    async fn volumes_losing_data(&self, target: &Target) -> ApiResult<BTreeSet<String>> {
        let node = if let Target::Node(node) = target { node } else { "" };
        let silent = self.hear_others(node).await?;
        Ok(self.cluster.view(|view| losing_data(view, target, &silent)))
    }

    pub async fn check_removal(&self, request: pb::CheckRemoval) -> ApiResult<pb::RemovalImpact> {
        let nothing = || failure(Code::Invalid, "the request names no node or disk");
        let volumes = self.volumes_losing_data(&request.target.ok_or_else(nothing)?).await?;
        Ok(pb::RemovalImpact { volumes_losing_data: volumes.into_iter().collect() })
    }

    /// Whether the name is that of a master that has no other role.
    fn is_only_master(&self, name: &str) -> bool {
        self.committer.is_master(name) && !self.is_node(name)
    }

    fn is_node(&self, name: &str) -> bool {
        self.cluster.view(|view| view.state.nodes.contains_key(name))
    }

    /// Refuses maintenance for a node that cannot stop, and a drain that cannot end.
    async fn check_mode(&self, name: &str, mode: Mode) -> ApiResult<()> {
        let obstacle = match mode {
            Mode::InService => None,
            Mode::Draining => {
                self.cluster.await_reports().await?;
                let obstacle = self.cluster.view(|view| obstacle_to_drain(view, name));
                obstacle.map(|it| format!("a drain of node {name} could not end: {it}"))
            }
            Mode::Maintenance => {
                let silent = self.hear_others(name).await?;
                let members = self.committer.members();
                let check = |view: &View| obstacle_to_maintenance(view, name, &members, &silent);
                let obstacle = self.cluster.view(check);
                obstacle.map(|it| format!("I/O would stop while node {name} is away: {it}"))
            }
        };
        refuse_unless_forced(obstacle)
    }

    pub async fn set_node_mode(&self, request: pb::SetNodeMode) -> ApiResult<()> {
        let mode = mode(request.mode)?;
        let _turn = self.removals.lock().await;
        let present = self.cluster.view(|view| view.state.nodes.get(&request.node).map(Node::mode));
        if (present, mode) == (Some(Mode::Draining), Mode::Maintenance) {
            let node = &request.node;
            let message = format!(
                "node {node} is draining, and maintenance would call that off; reboot it as it is, \
                 or run `cairn node resume {node}` first"
            );
            return refuse(Code::InUse, message);
        }
        if !request.force && present != Some(mode) {
            self.check_mode(&request.node, mode).await?;
        }
        if self.is_only_master(&request.node) {
            // A master has no data to move away, and no repair to delay.
            return self.committer.confirm().await;
        }
        let (unix_s, settings) = (self.committer.unix_s(), &self.committer.settings);
        let until_unix_s = match (mode, request.duration_s) {
            (Mode::Maintenance, 0) => unix_s + settings.maintenance_default.as_secs(),
            (Mode::Maintenance, duration_s) => unix_s + u64::from(duration_s),
            _ => 0,
        };
        let command =
            stored::SetNodeMode { node: sanitize(&request.node), mode: mode.into(), until_unix_s };
        self.committer.commit(Action::SetNodeMode(command)).await?;
        self.events.record_changes().await.map(drop)
    }

    pub async fn set_disk_mode(&self, request: pb::SetDiskMode) -> ApiResult<()> {
        let draining = match mode(request.mode)? {
            Mode::Maintenance => {
                let message = "maintenance is for whole nodes; use `cairn node maintenance NAME`";
                return refuse(Code::Invalid, message);
            }
            mode => mode == Mode::Draining,
        };
        let (_turn, id) = (self.removals.lock().await, DiskId(request.disk));
        if draining && !request.force {
            self.cluster.await_reports().await?;
            let obstacle = self.cluster.view(|view| {
                view.state.disk(id).filter(|disk| !disk.draining)?;
                obstacle_to_emptying(view, &[id].into())
            });
            let obstacle = obstacle.map(|it| format!("a drain of disk {id} could not end: {it}"));
            refuse_unless_forced(obstacle)?;
        }
        let command = stored::SetDiskMode { disk: id.0, draining };
        self.committer.commit(Action::SetDiskMode(command)).await?;
        self.events.record_changes().await.map(drop)
    }

    pub async fn remove_node(&self, request: pb::RemoveNode) -> ApiResult<()> {
        let node = sanitize(&request.node);
        if self.is_only_master(&node) {
            let message = format!("{node} is a master; use `cairn master remove {node}`");
            return refuse(Code::Invalid, message);
        }
        let (target, force) = (Target::Node(node.clone()), request.force);
        let action = Action::RemoveNode(stored::RemoveNode { node, force });
        self.remove(action, &target, force, &request.accept_loss).await
    }

    pub async fn remove_disk(&self, request: pb::RemoveDisk) -> ApiResult<()> {
        let pb::RemoveDisk { disk, force, accept_loss } = request;
        let action = Action::RemoveDisk(stored::RemoveDisk { disk, force });
        self.remove(action, &Target::Disk(disk), force, &accept_loss).await
    }

    /// Commits `action`, which removes `target`, unless a volume that is not `accepted` would lose
    /// data by it.
    async fn remove(
        &self,
        action: Action,
        target: &Target,
        force: bool,
        accepted: &[String],
    ) -> ApiResult<()> {
        if !force {
            return self.committer.commit(action).await.map(drop);
        }
        let _turn = self.removals.lock().await;
        // An earlier removal whose request was dropped may still be in the Raft log, unapplied.
        self.committer.commit(Action::Barrier(stored::Barrier {})).await?;
        let mut volumes = self.volumes_losing_data(target).await?;
        accepted.iter().for_each(|name| drop(volumes.take(name)));
        if !volumes.is_empty() {
            let message = format!(
                "{} would lose data of which no other disk that is up has a copy; bring the other \
                 copies back or wait for repair, or name each volume with --accept-loss",
                list_names("volume", &volumes)
            );
            return refuse(Code::InUse, message);
        }
        self.committer.commit(action).await.map(drop)
    }
}
