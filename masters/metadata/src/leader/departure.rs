//! Decides when a process that has been told to stop can exit without pausing any I/O.
//!
//! Such a process says so in its heartbeats. From then on it is out of service: its segments move,
//! and the open chunks on its disks are sealed. Its next instance is in service again.

use cairn_protocol::ChunkId;

use super::View;
use crate::stored::{Mode, Node, Role};

impl Node {
    /// Whether the node may be given segments when no better node can take them.
    pub(super) fn can_be_fallback(&self) -> bool {
        self.mode() == Mode::InService && !self.is_departing(Role::Blockserver)
    }
}

impl View<'_> {
    fn is_departing(&self, name: &str, role: Role) -> bool {
        self.state.nodes.get(name).is_some_and(|node| node.is_departing(role))
    }

    fn has_blockserver(&self) -> bool {
        let is_up = |node: &Node| self.soft.liveness.is_up(&node.name, Role::Blockserver);
        self.state.nodes.values().any(|node| node.can_be_fallback() && is_up(node))
    }

    pub(super) fn blockserver_may_stop(&self, name: &str) -> bool {
        self.is_departing(name, Role::Blockserver)
            && (self.state.blocks.owned_by(name).next().is_none() || !self.has_blockserver())
    }

    pub(super) fn chunkserver_may_stop(&self, name: &str) -> bool {
        let chunks = &self.state.chunks;
        let is_open = |&id: &ChunkId| {
            chunks.get(id).is_some_and(|chunk| chunk.in_use && chunk.sealed_bytes.is_none())
                && !chunks.referrers(id).iter().any(|&segment| self.state.is_held(segment))
        };
        let has_open = || chunks.disks_of(name).any(|(_, d)| d.chunks.iter().rev().any(is_open));
        self.is_departing(name, Role::Chunkserver)
            && (self.soft.monitor.domains_writable() < self.settings.min_copies
                || !self.has_blockserver()
                || !has_open())
    }
}
