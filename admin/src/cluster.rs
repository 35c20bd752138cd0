//! The masters, nodes and disks in a [`pb::Status`], and waiting for drains and scrubs.

use cairn_protocol::DiskId;
use cairn_protocol::pb::{self, Mode};

use crate::{Admin, Error, Observer, Progress, Result, error::ensure};

/// The members of the masters' group. A leader of release 0.1.0 lists them only among the nodes.
pub fn masters(status: &pb::Status) -> Vec<pb::MasterStatus> {
    if !status.masters.is_empty() {
        return status.masters.clone();
    }
    let describe = |node: &pb::NodeStatus| pb::MasterStatus {
        name: node.name.clone(),
        address: if node.roles.len() == 1 { node.address.clone() } else { String::new() },
        votes: true,
        up: node.up,
        version: node.version.clone(),
        ..Default::default()
    };
    status.nodes.iter().filter(|node| has_role(node, "master")).map(describe).collect()
}

pub fn has_role(node: &pb::NodeStatus, role: &str) -> bool {
    node.roles.iter().any(|held| held == role)
}

/// Whether the node has nothing to drain.
pub fn is_only_master(node: &pb::NodeStatus) -> bool {
    node.roles == ["master"]
}

/// Every disk, with its node.
pub fn disks(status: &pb::Status) -> impl Iterator<Item = (&pb::NodeStatus, &pb::DiskStatus)> {
    status.nodes.iter().flat_map(|node| node.disks.iter().map(move |disk| (node, disk)))
}

/// Finds a node that the masters have just accepted a request for.
pub fn node<'a>(status: &'a pb::Status, name: &str) -> Result<&'a pb::NodeStatus> {
    let found = status.nodes.iter().find(|node| node.name == name);
    found.ok_or_else(|| Error::NotFound(format!("node {name} has been removed")))
}

/// Like [`node`], for a disk.
pub fn disk(status: &pb::Status, id: u64) -> Result<&pb::DiskStatus> {
    let found = disks(status).map(|(_, disk)| disk).find(|disk| disk.id == id);
    found.ok_or_else(|| Error::NotFound(format!("disk {} has been removed", DiskId(id))))
}

/// Whether the node is draining, and holds nothing any more.
pub fn is_drained(node: &pb::NodeStatus) -> bool {
    let is_empty = node.segments == 0 && node.disks.iter().all(|disk| disk.replicas == 0);
    node.mode() == Mode::Draining && is_empty
}

/// Waits until a node that [`pb::SetNodeMode`] set draining is empty.
pub fn await_node_drained(
    admin: &Admin,
    name: &str,
    observer: &dyn Observer,
) -> Result<pb::Status> {
    admin.poll(pb::GetStatus {}, observer, |status| {
        let node = node(status, name)?;
        if is_only_master(node) {
            return Ok(true);
        }
        ensure!(node.mode() == Mode::Draining, Conflict, "the drain of node {name} was cancelled");
        observer.report(drain_progress(status, &format!("Node {name} is draining")));
        Ok(is_drained(node))
    })
}

/// Waits until a disk that [`pb::SetDiskMode`] set draining is empty.
pub fn await_disk_drained(admin: &Admin, id: u64, observer: &dyn Observer) -> Result<pb::Status> {
    admin.poll(pb::GetStatus {}, observer, |status| {
        let (disk, id) = (disk(status, id)?, DiskId(id));
        ensure!(disk.mode() == Mode::Draining, Conflict, "the drain of disk {id} was cancelled");
        observer.report(drain_progress(status, &format!("Disk {id} ")));
        Ok(disk.replicas == 0)
    })
}

/// The problem in `status` that begins with `subject` tells how far a drain has come.
fn drain_progress(status: &pb::Status, subject: &str) -> Progress {
    let sentence = status.problems.iter().find(|problem| problem.starts_with(subject));
    Progress::Draining(sentence.cloned().unwrap_or_default())
}

/// Waits for the end of the scrub whose `generation` [`pb::Scrub`] returned.
pub fn await_scrub(
    admin: &Admin,
    generation: u64,
    observer: &dyn Observer,
) -> Result<pb::ScrubProgress> {
    admin.poll(pb::Scrub { generation }, observer, |scrub| {
        observer.report(Progress::Scrubbing { checked_bytes: scrub.checked_bytes });
        Ok(scrub.finished)
    })
}
