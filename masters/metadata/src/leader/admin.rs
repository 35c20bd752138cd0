//! An operator's changes to nodes and disks.

use cairn_protocol::pb::{self, check_removal::Target};

use super::Leader;
use crate::{
    Consensus,
    failure::{Answer, Code, refuse, tame},
    stored::{self, Mode, command::Action},
};

fn mode(number: i32) -> Answer<Mode> {
    match pb::Mode::try_from(number) {
        Ok(pb::Mode::InService) => Ok(Mode::InService),
        Ok(pb::Mode::Draining) => Ok(Mode::Draining),
        Ok(pb::Mode::Maintenance) => Ok(Mode::Maintenance),
        Err(_) => {
            refuse(Code::Invalid, format!("the masters do not know mode {number}; upgrade them"))
        }
    }
}

impl<C: Consensus> Leader<C> {
    /// Whether the name is that of a master that has no other role.
    fn is_only_master(&self, name: &str) -> bool {
        self.consensus.members().iter().any(|member| member.name == name)
            && !self.view(|view| view.state.nodes.contains_key(name))
    }

    pub(super) async fn set_node_mode(&self, request: pb::SetNodeMode) -> Answer<()> {
        let mode = mode(request.mode)?;
        if self.is_only_master(&request.node) {
            // It holds nothing to move away or to hold repair back for.
            return self.confirm().await;
        }
        let present = self.view(|view| view.state.nodes.get(&request.node).map(stored::Node::mode));
        if (present, mode) == (Some(Mode::Draining), Mode::Maintenance) {
            let node = &request.node;
            let message = format!(
                "node {node} is draining, and maintenance would call that off; reboot it as it is, \
                 or run `cairn node resume {node}` first"
            );
            return refuse(Code::InUse, message);
        }
        let until_unix_s = match (mode, request.duration_s) {
            (Mode::Maintenance, 0) => self.unix_s() + self.settings.maintenance_default.as_secs(),
            (Mode::Maintenance, duration_s) => self.unix_s() + u64::from(duration_s),
            _ => 0,
        };
        let command =
            stored::SetNodeMode { node: tame(&request.node), mode: mode.into(), until_unix_s };
        self.commit(Action::SetNodeMode(command)).await.map(drop)
    }

    pub(super) async fn remove_node(&self, request: pb::RemoveNode) -> Answer<()> {
        let node = tame(&request.node);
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

    pub(super) async fn set_disk_mode(&self, request: pb::SetDiskMode) -> Answer<()> {
        let draining = match mode(request.mode)? {
            Mode::Maintenance => {
                return refuse(
                    Code::Invalid,
                    "maintenance is for whole nodes; use `cairn node maintenance NAME`",
                );
            }
            mode => mode == Mode::Draining,
        };
        self.commit(Action::SetDiskMode(stored::SetDiskMode { disk: request.disk, draining }))
            .await
            .map(drop)
    }

    pub(super) async fn remove_disk(&self, request: pb::RemoveDisk) -> Answer<()> {
        let pb::RemoveDisk { disk, force, accept_loss } = request;
        let action = Action::RemoveDisk(stored::RemoveDisk { disk, force });
        self.remove(action, &Target::Disk(disk), force, &accept_loss).await
    }
}
