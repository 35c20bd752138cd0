//! Decides when a process that has been told to stop can exit without pausing any I/O.
//!
//! Such a process says so in its heartbeats. From then on it is out of service: its segments move,
//! and the open chunks on its disks are sealed. Its next instance is in service again.

use cairn_protocol::ChunkId;

use crate::{View, stored::Role};

pub fn blockserver_may_stop(view: &View, name: &str) -> bool {
    view.state.nodes.get(name).is_some_and(|node| node.is_departing(Role::Blockserver))
        && (view.state.blocks.owned_by(name).next().is_none() || !view.has_blockserver())
}

pub fn chunkserver_may_stop(view: &View, name: &str) -> bool {
    let chunks = &view.state.chunks;
    let is_open = |&id: &ChunkId| {
        chunks.get(id).is_some_and(|chunk| chunk.in_use && chunk.sealed_bytes.is_none())
            && !chunks.referrers(id).iter().any(|&segment| view.state.is_held(segment))
    };
    let has_open = || chunks.disks_of(name).any(|(_, d)| d.chunks.iter().rev().any(is_open));
    view.state.nodes.get(name).is_some_and(|node| node.is_departing(Role::Chunkserver))
        && (view.monitor.disks.domains_writable < view.settings.min_copies
            || !view.has_blockserver()
            || !has_open())
}
