//! The table of nodes: their processes, modes and credentials.

use std::{collections::BTreeMap, ops::Deref};

use cairn_protocol::pb;

use crate::{
    failure::{ApiResult, Code, failure, sanitize},
    stored::{self, Mode, Node, Owner, Role},
};

pub fn no_such_node(name: &str) -> pb::Failure {
    let name = sanitize(name);
    failure(Code::NotFound, format!("there is no node {name:?}; `cairn node list` shows them"))
}

pub fn was_removed(name: &str) -> pb::Failure {
    let message = format!(
        "node {name} was removed from the cluster; stop it, or restart it with fresh disks to add \
         it again"
    );
    failure(Code::NotFound, message)
}

/// The nodes by name. It reads as a map, and changes only through its methods.
#[derive(Debug, Default)]
pub struct NodeTable {
    nodes: BTreeMap<String, Node>,
    /// Changes whenever a node's or disk's record does. It is not stored.
    pub topology_stamp: u64,
}

impl Deref for NodeTable {
    type Target = BTreeMap<String, Node>;

    fn deref(&self) -> &Self::Target {
        &self.nodes
    }
}

impl NodeTable {
    pub fn new(records: Vec<Node>) -> Self {
        let nodes = records.into_iter().map(|node| (node.name.clone(), node)).collect();
        Self { nodes, topology_stamp: 0 }
    }

    pub fn process(&self, node: &str, role: Role) -> Option<&stored::Process> {
        self.nodes.get(node)?.process(role)
    }

    pub fn can_own(&self, owner: &Owner) -> bool {
        self.process(&owner.node, Role::Blockserver).is_some_and(|p| owner.thread < p.threads)
    }

    fn processes_mut(&mut self) -> impl Iterator<Item = &mut stored::Process> {
        self.nodes.values_mut().flat_map(|node| &mut node.processes)
    }

    /// Replaces the process that has this role on the node, and adds the node if it is new.
    pub fn put_process(&mut self, name: &str, process: stored::Process) {
        self.follow_reboot(name, &process);
        let node = self.nodes.entry(name.to_owned()).or_default();
        node.name = name.to_owned();
        node.processes.retain(|other| other.role() != process.role());
        node.processes.push(process);
        node.processes.sort_by_key(|process| process.role);
        self.topology_stamp += 1;
    }

    /// A machine's identifier changes when it boots. When its first node restarts, the machine's
    /// other nodes get the new identifier too. If the first node has moved to another machine
    /// instead, the next heartbeats of the others undo this.
    fn follow_reboot(&mut self, name: &str, new: &stored::Process) {
        let old = self.process(name, new.role()).filter(|old| old.instance != new.instance);
        if let Some(before) = old.map(|old| old.machine).filter(|&id| id != 0 && new.machine != 0) {
            let moved = self.processes_mut().filter(|it| it.machine == before);
            moved.for_each(|it| it.machine = new.machine);
        }
    }

    pub fn forget_instances(&mut self) {
        self.processes_mut().for_each(|process| process.instance = 0);
    }

    pub fn remove(&mut self, name: &str) {
        self.nodes.remove(name);
        self.topology_stamp += 1;
    }

    pub fn set_down(&mut self, command: stored::SetDown) {
        for change in command.changes {
            let processes =
                self.nodes.get_mut(&change.node).into_iter().flat_map(|n| &mut n.processes);
            processes.filter(|p| p.role == change.role).for_each(|p| p.down = change.down);
        }
    }

    pub fn set_mode(&mut self, command: &stored::SetNodeMode) -> ApiResult<()> {
        let node = self.nodes.get_mut(&command.node).ok_or_else(|| no_such_node(&command.node))?;
        (node.mode, node.maintenance_until_unix_s) = (command.mode, command.until_unix_s);
        self.topology_stamp += 1;
        Ok(())
    }

    pub fn end_maintenance(&mut self, unix_s: u64) {
        for node in self.nodes.values_mut().filter(|node| node.maintenance_is_over(unix_s)) {
            (node.mode, node.maintenance_until_unix_s) = (Mode::InService.into(), 0);
        }
        self.topology_stamp += 1;
    }

    pub fn bind_credential(&mut self, command: stored::BindCredential) {
        if let Some(node) = self.nodes.get_mut(&command.node) {
            node.credentials.insert(command.role, command.credential);
        }
    }

    /// Lets another shared credential replace a revoked one.
    pub fn unbind_credential(&mut self, credential: &str) {
        for node in self.nodes.values_mut().filter(|node| node.name != credential) {
            node.credentials.values_mut().filter(|it| *it == credential).for_each(String::clear);
        }
    }
}
