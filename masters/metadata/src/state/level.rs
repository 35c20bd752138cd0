//! The cluster's committed level: how it is stored, and which commands raise it.

use cairn_protocol::Level;

use super::tables::Tables;
use crate::stored::{self, Event, command::Action};

/// From this level on, the disks keep an archive of the state.
pub const ARCHIVE_LEVEL: Level = Level(2);

impl Action {
    /// The level that this command raises the cluster to, if any.
    pub fn new_level(&self) -> Option<Level> {
        match self {
            Self::Bootstrap(command) => Some(Level::from_field(command.level)),
            Self::RaiseLevel(command) => Some(Level::from_field(command.level)),
            // The masters' state may have been set back to before the level was raised.
            Self::Stage(_) | Self::Install(_) | Self::BeginGeneration(_) => Some(ARCHIVE_LEVEL),
            _ => None,
        }
    }
}

/// A level as it is stored. Level 1 is stored as 0, since its formats have no such field.
pub fn stored_level(level: Level) -> u32 {
    if level == Level::FIRST { 0 } else { level.into() }
}

pub fn raise_level(tables: Tables, command: stored::RaiseLevel) {
    let Tables { cluster, nodes, service, .. } = tables;
    let (from, to, unix_ms) = (cluster.level(), Level::from_field(command.level), command.unix_ms);
    if to <= from {
        return;
    }
    cluster.level = to.into();
    cluster.had_node_domains |= from == Level::FIRST;
    nodes.topology_stamp += 1;
    let reason = format!("the cluster's level was raised from {from} to {to}");
    service.record(vec![Event::new(unix_ms, "upgraded", "", reason)], to, nodes);
}
