//! Whether this master's state is known to be the latest, as only a running one's can be.
//!
//! A directory can be set back, as by restoring a VM. A leader whose group has not been serving all
//! along therefore checks its state against the disks' archive first.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use crate::{peers::lock, proto, store::SharedState};

/// Several elections. After longer, the others may have gone on without this master.
const LIFE: Duration = Duration::from_secs(10);

pub struct Vouching {
    state: SharedState,
    at: Mutex<Option<Instant>>,
}

impl Vouching {
    pub fn new(state: SharedState) -> Self {
        Self { state, at: Mutex::new(None) }
    }

    pub fn set(&self, is_latest: bool) {
        *lock(&self.at) = is_latest.then(Instant::now);
    }

    pub fn holds(&self) -> bool {
        lock(&self.at).is_some_and(|at| at.elapsed() < LIFE)
    }

    /// What a leader tells its followers of its state, if that is the latest.
    pub fn applied(&self) -> Option<proto::Applied> {
        self.holds().then(|| self.state.applied())
    }

    /// Whether this master has applied as many entries as the leader, and is not as far. The two
    /// then have different histories: the leader's majority was set back, and has been recovered.
    pub fn has_diverged_from(&self, leader: proto::Applied) -> bool {
        let own = self.state.applied();
        own.entries >= leader.entries && own.position < leader.position
    }
}
