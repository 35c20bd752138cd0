//! An operator's changes to nodes and disks.

use cairn_protocol::{
    DiskId,
    pb::{self, check_removal::Target},
};

use super::{Leader, View};
use crate::{
    Consensus,
    failure::{ApiResult, Code, refuse, sanitize},
    stored::{self, Mode, Role, command::Action},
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

impl View<'_> {
    fn obstacle_to_drain(&self, name: &str) -> Option<String> {
        let can_own = |node: &stored::Node| {
            node.name != name
                && node.mode() != Mode::Draining
                && node.process(Role::Blockserver).is_some()
        };
        if self.state.blocks.owned_by(name).next().is_some()
            && !self.state.nodes.values().any(can_own)
        {
            return Some("no other blockserver could take its segments; add one first".to_owned());
        }
        self.obstacle_to_emptying(&self.state.chunks.disks_of(name).map(|(id, _)| id).collect())
    }
}

impl<C: Consensus> Leader<C> {
    /// Whether the name is that of a master that has no other role.
    fn is_only_master(&self, name: &str) -> bool {
        self.consensus.members().iter().any(|member| member.name == name)
            && !self.view(|view| view.state.nodes.contains_key(name))
    }

    /// Refuses maintenance for a node that cannot stop, and a drain that cannot end.
    async fn check_mode(&self, name: &str, mode: Mode) -> ApiResult<()> {
        let obstacle = match mode {
            Mode::InService => None,
            Mode::Draining => {
                self.await_reports().await?;
                let obstacle = self.view(|view| view.obstacle_to_drain(name));
                obstacle.map(|it| format!("a drain of node {name} could not end: {it}"))
            }
            Mode::Maintenance => {
                let silent = self.hear_others(name).await?;
                let members = self.consensus.members();
                let obstacle =
                    self.view(|view| view.obstacle_to_maintenance(name, &members, &silent));
                obstacle.map(|it| format!("I/O would stop while node {name} is away: {it}"))
            }
        };
        refuse_unless_forced(obstacle)
    }

    pub(super) async fn set_node_mode(&self, request: pb::SetNodeMode) -> ApiResult<()> {
        let mode = mode(request.mode)?;
        let _turn = self.removals.lock().await;
        let present = self.view(|view| view.state.nodes.get(&request.node).map(stored::Node::mode));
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
            return self.confirm().await;
        }
        let until_unix_s = match (mode, request.duration_s) {
            (Mode::Maintenance, 0) => self.unix_s() + self.settings.maintenance_default.as_secs(),
            (Mode::Maintenance, duration_s) => self.unix_s() + u64::from(duration_s),
            _ => 0,
        };
        let command =
            stored::SetNodeMode { node: sanitize(&request.node), mode: mode.into(), until_unix_s };
        self.commit(Action::SetNodeMode(command)).await?;
        self.record_changes().await.map(drop)
    }

    pub(super) async fn remove_node(&self, request: pb::RemoveNode) -> ApiResult<()> {
        let node = sanitize(&request.node);
        if self.is_only_master(&node) {
            return refuse(
                Code::Invalid,
                format!("{node} is a master; use `cairn master remove {node}`"),
            );
        }
        let (target, force) = (Target::Node(node.clone()), request.force);
        let action = Action::RemoveNode(stored::RemoveNode { node, force });
        self.remove(action, &target, force, &request.accept_loss).await
    }

    pub(super) async fn set_disk_mode(&self, request: pb::SetDiskMode) -> ApiResult<()> {
        let draining = match mode(request.mode)? {
            Mode::Maintenance => {
                return refuse(
                    Code::Invalid,
                    "maintenance is for whole nodes; use `cairn node maintenance NAME`",
                );
            }
            mode => mode == Mode::Draining,
        };
        let (_turn, id) = (self.removals.lock().await, DiskId(request.disk));
        if draining && !request.force {
            self.await_reports().await?;
            let obstacle = self.view(|view| {
                view.state.chunks.disk(id).filter(|disk| !disk.record.draining)?;
                view.obstacle_to_emptying(&[id].into())
            });
            refuse_unless_forced(
                obstacle.map(|it| format!("a drain of disk {id} could not end: {it}")),
            )?;
        }
        self.commit(Action::SetDiskMode(stored::SetDiskMode { disk: id.0, draining })).await?;
        self.record_changes().await.map(drop)
    }

    pub(super) async fn remove_disk(&self, request: pb::RemoveDisk) -> ApiResult<()> {
        let pb::RemoveDisk { disk, force, accept_loss } = request;
        let action = Action::RemoveDisk(stored::RemoveDisk { disk, force });
        self.remove(action, &Target::Disk(disk), force, &accept_loss).await
    }
}
