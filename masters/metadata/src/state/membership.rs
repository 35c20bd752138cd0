//! Commands by which nodes and disks join, drain and leave the cluster.

use std::collections::BTreeSet;

use cairn_protocol::{DiskId, Level};

use super::{
    nodes::{no_such_node, was_removed},
    tables::Tables,
};
use crate::{
    block_master::{
        restore::{check_incarnations, note_incarnations},
        segments::fit_to_threads,
    },
    chunk_master::ChunkTable,
    failure::{ApiResult, Code, failure, refuse},
    stored::{self, Cluster, Role, disk::Condition},
};

const REMOVED_MAX: usize = 1024;

/// The records that a ChunkServer's list of its disks would change.
pub fn disk_changes(
    cluster: &Cluster,
    chunks: &ChunkTable,
    node: &str,
    listed: &[stored::Disk],
) -> Vec<stored::Disk> {
    let is_replaced = |old: &stored::Disk| {
        let is_new = |disk: &stored::Disk| chunks.disk_record(DiskId(disk.id)).is_none();
        let is_replacement = |disk: &stored::Disk| disk.path == old.path && is_new(disk);
        old.replaced || (cluster.level() > Level::FIRST && listed.iter().any(is_replacement))
    };
    let mut changes = Vec::new();
    for disk in listed {
        let Some(known) = chunks.disk_record(DiskId(disk.id)) else {
            changes.push(disk.clone());
            continue;
        };
        let mut next =
            stored::Disk { draining: known.draining, revision: known.revision, ..disk.clone() };
        if !disk.is_present() {
            next.replaced = is_replaced(known);
            // A failed disk may no longer report its capacity and geometry.
            next.capacity_bytes = known.capacity_bytes;
            (next.alignment_bytes, next.extent_bytes) = (known.alignment_bytes, known.extent_bytes);
        }
        if !known.is_removed() && next != *known {
            changes.push(next);
        }
    }
    for (_, known) in chunks.disks_of(node) {
        let known = &known.record;
        if listed.iter().any(|disk| disk.id == known.id) {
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

pub fn register(tables: Tables, command: stored::Register) -> ApiResult<()> {
    let Tables { cluster, nodes, blocks, chunks, .. } = tables;
    let (name, process) = (&command.node, command.process.clone().unwrap_or_default());
    if cluster.removed_instances.contains(&process.instance) {
        return Err(was_removed(name));
    }
    check_incarnations(cluster, chunks, name, &command.incarnations)?;
    note_incarnations(cluster, &command);
    let (role, threads) = (process.role(), process.threads.max(1));
    nodes.put_process(name, process);
    match role {
        Role::Chunkserver => {
            for disk in disk_changes(cluster, chunks, name, &command.disks) {
                if let Some(known) = chunks.disk(DiskId(disk.id))
                    && disk.is_present()
                    && !known.record.is_present()
                {
                    // Owners may have given up on these replicas.
                    let holders = known.chunks.iter().flat_map(|&chunk| chunks.referrers(chunk));
                    blocks.bump_revisions(holders.copied().collect::<BTreeSet<_>>());
                }
                chunks.put_disk(disk);
            }
        }
        Role::Blockserver => fit_to_threads(cluster, blocks, name, threads),
        Role::Gateway => {}
    }
    Ok(())
}

pub fn remove_node(tables: Tables, command: &stored::RemoveNode) -> ApiResult<()> {
    let Tables { cluster, nodes, blocks, chunks, .. } = tables;
    let name = &command.node;
    let Some(node) = nodes.get(name) else {
        let repeated = cluster.removed_nodes.contains(name);
        return if repeated { Ok(()) } else { Err(no_such_node(name)) };
    };
    let (replicas, segments) = (chunks.replicas_on(name), blocks.owned_by(name).count());
    if !command.force && replicas + segments > 0 {
        let message = format!(
            "node {name} still has {replicas} replicas and {segments} segments; move them with \
             `cairn node drain {name}`, or give them up with `cairn node remove {name} --force`"
        );
        return refuse(Code::InUse, message);
    }
    let removed = &mut cluster.removed_instances;
    removed.extend(node.processes.iter().map(|p| p.instance).filter(|&instance| instance != 0));
    removed.drain(..removed.len().saturating_sub(REMOVED_MAX));
    let removed = &mut cluster.removed_nodes;
    removed.push(name.clone());
    removed.drain(..removed.len().saturating_sub(REMOVED_MAX));
    let disks: Vec<_> = chunks.disks_of(name).map(|(_, d)| d.record.clone()).collect();
    for disk in disks {
        chunks.put_disk(stored::Disk { condition: Condition::Removed.into(), ..disk });
    }
    nodes.remove(name);
    Ok(())
}

fn known_disk(chunks: &ChunkTable, id: DiskId) -> ApiResult<stored::Disk> {
    let message = || format!("there is no disk {id}; `cairn disk list` shows them");
    chunks.disk_record(id).cloned().ok_or_else(|| failure(Code::NotFound, message()))
}

pub fn set_disk_mode(tables: Tables, command: stored::SetDiskMode) -> ApiResult<()> {
    let Tables { nodes, chunks, .. } = tables;
    let id = DiskId(command.disk);
    let disk = known_disk(chunks, id)?;
    if disk.is_removed() {
        let message = format!("disk {id} was removed, and can only come back empty, as a new disk");
        return refuse(Code::NotFound, message);
    }
    chunks.put_disk(stored::Disk { draining: command.draining, ..disk });
    nodes.topology_stamp += 1;
    Ok(())
}

pub fn remove_disk(tables: Tables, command: stored::RemoveDisk) -> ApiResult<()> {
    let Tables { nodes, chunks, .. } = tables;
    let id = DiskId(command.disk);
    let disk = known_disk(chunks, id)?;
    let replicas = chunks.disk(id).map_or(0, |disk| disk.chunks.len());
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
    chunks.put_disk(stored::Disk { condition: Condition::Removed.into(), ..disk });
    nodes.topology_stamp += 1;
    Ok(())
}
