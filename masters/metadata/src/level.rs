//! The cluster's committed level: raising it, and admitting releases to it.

use cairn_protocol::{Level, pb};

use crate::{
    State,
    failure::{ApiResult, Code, failure, refuse, sanitize},
    stored::{self, command::Action},
};

/// From this level on, the disks keep an archive of the state.
pub(crate) const ARCHIVE_LEVEL: Level = Level(2);

impl Action {
    /// The level that this command raises the cluster to, if any.
    pub(crate) fn new_level(&self) -> Option<Level> {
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
pub(crate) fn stored_level(level: Level) -> u32 {
    if level == Level::FIRST { 0 } else { level.into() }
}

impl State {
    pub fn level(&self) -> Level {
        Level::from_field(self.cluster.level)
    }

    /// Refuses `feature`, with the command to run, unless the cluster's level allows it.
    pub(crate) fn require(&self, needed: Level, feature: &str) -> ApiResult<()> {
        self.level().require(needed, feature).map_err(|error| failure(Code::LevelTooLow, error))
    }

    /// Refuses a process that cannot take part in a cluster of this level.
    pub fn admit_release(&self, release: &pb::Release) -> ApiResult<()> {
        let (level, levels) = (self.level(), release.levels());
        if levels.contains(level) {
            return Ok(());
        }
        let name = format!("release {}", sanitize(&release.version));
        self.require(levels.min, &name)?;
        let message = format!(
            "{name} supports {levels}, and this cluster has been upgraded to level {level}; run \
             the masters' release, {}",
            cairn_protocol::VERSION
        );
        refuse(Code::Obsolete, message)
    }

    pub(crate) fn raise_level(&mut self, command: stored::RaiseLevel) -> ApiResult<()> {
        let (from, to, unix_ms) = (self.level(), Level::from_field(command.level), command.unix_ms);
        if to <= from {
            return Ok(());
        }
        self.cluster.level = to.into();
        self.cluster.had_node_domains |= from == Level::FIRST;
        self.topology_stamp += 1;
        let reason = format!("the cluster's level was raised from {from} to {to}");
        self.record_event(unix_ms, "upgraded", reason)
    }
}
