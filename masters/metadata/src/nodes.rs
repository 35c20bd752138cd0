//! Commands that change the cluster's nodes and disks.

use std::collections::BTreeSet;

use cairn_protocol::{DiskId, Level, pb};

use crate::{
    State,
    failure::{ApiResult, Code, failure, refuse, sanitize},
    stored::{self, Mode, Role, disk::Condition},
};

const REMOVED_MAX: usize = 1024;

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

impl State {
    pub(crate) fn process(&self, node: &str, role: Role) -> Option<&stored::Process> {
        self.nodes.get(node)?.process(role)
    }

    pub(crate) fn disk(&self, id: DiskId) -> Option<&stored::Disk> {
        self.chunks.disk(id).map(|disk| &disk.record)
    }

    /// How many replicas and segments a node has.
    pub(crate) fn load_of(&self, node: &str) -> (usize, usize) {
        let replicas = self.chunks.disks_of(node).map(|(_, disk)| disk.chunks.len()).sum();
        (replicas, self.blocks.owners().get(node).map_or(0, |owned| owned.segments.len()))
    }

    /// The last known address at which a gateway serves its metrics, or an empty string.
    pub fn gateway_metrics(&self, node: &str) -> &str {
        self.process(node, Role::Gateway).map_or("", |process| &process.metrics)
    }

    /// The records that a ChunkServer's list of its disks would change.
    pub(crate) fn disk_changes(&self, node: &str, listed: &[stored::Disk]) -> Vec<stored::Disk> {
        let is_replaced = |old: &stored::Disk| {
            let is_new = |disk: &stored::Disk| self.disk(DiskId(disk.id)).is_none();
            let is_replacement = |disk: &stored::Disk| disk.path == old.path && is_new(disk);
            old.replaced || (self.level() > Level::FIRST && listed.iter().any(is_replacement))
        };
        let mut changes = Vec::new();
        for disk in listed {
            let Some(known) = self.disk(DiskId(disk.id)) else {
                changes.push(disk.clone());
                continue;
            };
            let mut next =
                stored::Disk { draining: known.draining, revision: known.revision, ..disk.clone() };
            if !disk.is_present() {
                next.replaced = is_replaced(known);
                // A failed disk may no longer report its capacity and geometry.
                next.capacity_bytes = known.capacity_bytes;
                (next.alignment_bytes, next.extent_bytes) =
                    (known.alignment_bytes, known.extent_bytes);
            }
            if !known.is_removed() && next != *known {
                changes.push(next);
            }
        }
        for (_, known) in self.chunks.disks_of(node) {
            let known = &known.record;
            if known.is_removed() || listed.iter().any(|disk| disk.id == known.id) {
                continue;
            }
            let mut next = stored::Disk { replaced: is_replaced(known), ..known.clone() };
            if known.is_present() {
                next.condition = Condition::Missing.into();
            }
            if next != *known {
                changes.push(next);
            }
        }
        changes
    }

    pub(crate) fn register(&mut self, command: stored::Register) -> ApiResult<()> {
        let (name, process) = (command.node, command.process.unwrap_or_default());
        if self.cluster.removed_instances.contains(&process.instance) {
            return Err(was_removed(&name));
        }
        self.check_incarnations(&name, &command.incarnations)?;
        self.note_incarnations(&command.disks, &command.incarnations);
        let (role, threads) = (process.role(), process.threads.max(1));
        self.follow_reboot(&name, &process);
        let node = self.nodes.entry(name.clone()).or_default();
        node.name.clone_from(&name);
        node.processes.retain(|other| other.role() != role);
        node.processes.push(process);
        node.processes.sort_by_key(|process| process.role);
        self.topology_stamp += 1;
        match role {
            Role::Chunkserver => {
                self.disk_changes(&name, &command.disks).into_iter().for_each(|d| self.put_disk(d));
            }
            Role::Blockserver => self.fit_to_threads(&name, threads),
            Role::Gateway => {}
        }
        Ok(())
    }

    /// A machine's identifier changes when it boots. When its first node restarts, the machine's
    /// other nodes get the new identifier too. If the first node has moved to another machine
    /// instead, the next heartbeats of the others undo this.
    fn follow_reboot(&mut self, name: &str, new: &stored::Process) {
        let old = self.process(name, new.role()).filter(|old| old.instance != new.instance);
        let Some(before) = old.map(|old| old.machine).filter(|&id| id != 0 && new.machine != 0)
        else {
            return;
        };
        let processes = self.nodes.values_mut().flat_map(|node| &mut node.processes);
        processes.filter(|it| it.machine == before).for_each(|it| it.machine = new.machine);
    }

    fn put_disk(&mut self, disk: stored::Disk) {
        if let Some(known) = self.chunks.disk(DiskId(disk.id))
            && disk.is_present()
            && !known.record.is_present()
        {
            // Owners may have given up on these replicas.
            let holders = known.chunks.iter().flat_map(|&chunk| self.chunks.referrers(chunk));
            self.blocks.bump_revisions(holders.copied().collect::<BTreeSet<_>>());
        }
        self.chunks.put_disk(disk);
        self.topology_stamp += 1;
    }

    pub(crate) fn set_down(&mut self, command: stored::SetDown) {
        for change in command.changes {
            let processes =
                self.nodes.get_mut(&change.node).into_iter().flat_map(|n| &mut n.processes);
            processes.filter(|p| p.role == change.role).for_each(|p| p.down = change.down);
        }
    }

    pub(crate) fn set_node_mode(&mut self, command: &stored::SetNodeMode) -> ApiResult<()> {
        let node = self.nodes.get_mut(&command.node).ok_or_else(|| no_such_node(&command.node))?;
        (node.mode, node.maintenance_until_unix_s) = (command.mode, command.until_unix_s);
        self.topology_stamp += 1;
        Ok(())
    }

    pub(crate) fn end_maintenance(&mut self, unix_s: u64) {
        for node in self.nodes.values_mut().filter(|node| node.maintenance_is_over(unix_s)) {
            (node.mode, node.maintenance_until_unix_s) = (Mode::InService.into(), 0);
        }
        self.topology_stamp += 1;
    }

    pub(crate) fn remove_node(&mut self, command: &stored::RemoveNode) -> ApiResult<()> {
        let name = &command.node;
        let Some(node) = self.nodes.get(name) else {
            let repeated = self.cluster.removed_nodes.contains(name);
            return if repeated { Ok(()) } else { Err(no_such_node(name)) };
        };
        let (replicas, segments) = self.load_of(name);
        if !command.force && replicas + segments > 0 {
            let message = format!(
                "node {name} still has {replicas} replicas and {segments} segments; move them with \
                 `cairn node drain {name}`, or give them up with `cairn node remove {name} --force`"
            );
            return refuse(Code::InUse, message);
        }
        let removed = &mut self.cluster.removed_instances;
        removed.extend(node.processes.iter().map(|p| p.instance).filter(|&instance| instance != 0));
        removed.drain(..removed.len().saturating_sub(REMOVED_MAX));
        let removed = &mut self.cluster.removed_nodes;
        removed.push(name.clone());
        removed.drain(..removed.len().saturating_sub(REMOVED_MAX));
        let disks: Vec<_> = self.chunks.disks_of(name).map(|(_, d)| d.record.clone()).collect();
        for disk in disks {
            self.put_disk(stored::Disk { condition: Condition::Removed.into(), ..disk });
        }
        self.nodes.remove(name);
        self.topology_stamp += 1;
        Ok(())
    }

    fn disk_record(&self, id: DiskId) -> ApiResult<stored::Disk> {
        let message = || format!("there is no disk {id}; `cairn disk list` shows them");
        self.disk(id).cloned().ok_or_else(|| failure(Code::NotFound, message()))
    }

    pub(crate) fn set_disk_mode(&mut self, command: stored::SetDiskMode) -> ApiResult<()> {
        let id = DiskId(command.disk);
        let disk = self.disk_record(id)?;
        if disk.is_removed() {
            return refuse(
                Code::NotFound,
                format!("disk {id} was removed, and can only come back empty, as a new disk"),
            );
        }
        self.put_disk(stored::Disk { draining: command.draining, ..disk });
        Ok(())
    }

    pub(crate) fn remove_disk(&mut self, command: stored::RemoveDisk) -> ApiResult<()> {
        let id = DiskId(command.disk);
        let disk = self.disk_record(id)?;
        let replicas = self.chunks.disk(id).map_or(0, |disk| disk.chunks.len());
        if !command.force && !disk.is_removed() && replicas > 0 {
            let remedy = match disk.is_present() {
                true => format!("move them with `cairn disk drain {id}`"),
                false => "wait until repair has replaced them".to_owned(),
            };
            let message = format!(
                "disk {id} still has {replicas} replicas; {remedy}, or give them up with `cairn \
                 disk remove {id} --force`"
            );
            return refuse(Code::InUse, message);
        }
        self.put_disk(stored::Disk { condition: Condition::Removed.into(), ..disk });
        Ok(())
    }
}

impl stored::Node {
    pub fn maintenance_is_over(&self, unix_s: u64) -> bool {
        self.mode() == Mode::Maintenance && self.maintenance_until_unix_s <= unix_s
    }
}
