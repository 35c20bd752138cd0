//! Cluster levels, which let two releases run side by side.
//!
//! A level names a set of stored formats and messages. The masters commit the cluster's level, and
//! no process stores or sends anything of a higher one. Each release supports a range of levels.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use crate::{VERSION, pb};

/// A set of stored formats and messages. Each includes those below it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level(pub u16);

impl Level {
    /// The level of release 0.1.0, which neither stores nor reports one.
    pub const FIRST: Self = Self(1);

    /// The level in a message's field, where 0 stands for the first.
    pub fn from_field(number: u32) -> Self {
        Self(number.try_into().unwrap_or(u16::MAX)).max(Self::FIRST)
    }

    /// Refuses `feature` on a cluster of this level, if it needs a higher one.
    pub fn require(self, needed: Self, feature: impl fmt::Display) -> Result<(), LevelTooLow> {
        if self >= needed {
            return Ok(());
        }
        Err(LevelTooLow { feature: feature.to_string(), needed, cluster: self })
    }
}

impl From<Level> for u32 {
    fn from(level: Level) -> Self {
        level.0.into()
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Something that the cluster's level does not allow yet.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{feature} needs cluster level {needed}, and the cluster is at level {cluster}; run `cairn \
     upgrade finish` once every process supports level {needed}"
)]
pub struct LevelTooLow {
    feature: String,
    needed: Level,
    cluster: Level,
}

/// The levels of the clusters in which a process can take part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Levels {
    pub min: Level,
    pub max: Level,
}

impl Levels {
    /// The levels that this release supports.
    pub const SUPPORTED: Self = Self { min: Level::FIRST, max: Level(2) };

    pub fn contains(self, level: Level) -> bool {
        (self.min..=self.max).contains(&level)
    }
}

impl fmt::Display for Levels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.min == self.max {
            true => write!(f, "only level {}", self.max),
            false => write!(f, "levels {} to {}", self.min, self.max),
        }
    }
}

impl pb::Release {
    pub fn new(version: &str, levels: Levels) -> Self {
        let (level_min, level_max) = (levels.min.into(), levels.max.into());
        Self { version: version.to_owned(), level_min, level_max }
    }

    /// The release of this program.
    pub fn current() -> Self {
        Self::new(VERSION, Levels::SUPPORTED)
    }

    /// The release of a process that reports none.
    pub fn first() -> Self {
        Self::new("0.1.0", Levels { min: Level::FIRST, max: Level::FIRST })
    }

    /// What to tell the operator of a process that keeps the cluster's level down.
    pub fn too_old(&self, process: &str) -> String {
        let (version, levels) = (&self.version, self.levels());
        format!("{process} runs release {version}, which supports {levels}; upgrade it.")
    }

    pub fn levels(&self) -> Levels {
        Levels { min: Level::from_field(self.level_min), max: Level::from_field(self.level_max) }
    }
}

/// The cluster's level, as far as this process has heard of it. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct KnownLevel(Arc<AtomicU32>);

impl KnownLevel {
    #[inline]
    pub fn get(&self) -> Level {
        Level::from_field(self.0.load(Relaxed))
    }

    /// A level never falls, so a lower one is from a late reply and is ignored.
    pub fn raise(&self, level: Level) {
        self.0.fetch_max(level.into(), Relaxed);
    }
}

impl pb::Upgrade {
    pub fn new(level: Level, processes: Vec<pb::upgrade::Process>, obstacles: Vec<String>) -> Self {
        let level = u32::from(level);
        let level_max = processes.iter().map(|it| it.level_max).min().unwrap_or(0).max(level);
        Self { level, level_max, processes, obstacles }
    }

    /// What the status says while some processes support a higher level than the cluster's.
    pub fn unfinished(level: Level, target: Level) -> String {
        format!(
            "The upgrade from level {level} to {target} is unfinished; `cairn upgrade status` says \
             what is left before `cairn upgrade finish`."
        )
    }
}
