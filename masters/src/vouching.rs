//! Whether this master's state is known to be the latest, as only a running one's can be.
//!
//! A directory can be set back, as by restoring a VM. A leader whose group has not been serving all
//! along therefore checks its state against the disks' archive first.

use std::{
    cmp::Ordering,
    sync::Mutex,
    time::{Duration, Instant},
};

use cairn_protocol::pb::Mark;

use crate::{codec::LogId, peers::lock, proto, store::SharedState};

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

    fn own(&self) -> proto::Applied {
        let (last, Mark { position, digest }) = self.state.applied();
        proto::Applied { entries: last.map_or(0, |last| last.index + 1), position, digest }
    }

    /// What a leader tells its followers of its state, if that is the latest.
    pub fn applied(&self) -> Option<proto::Applied> {
        self.holds().then(|| self.own())
    }

    /// Whether this master has applied entries that the leader's log lacks, as after a majority's
    /// directories were set back. Raft would take those for the leader's own without a look.
    pub fn has_diverged(
        &self,
        mut logged: impl Iterator<Item = LogId>,
        vouched: Option<proto::Applied>,
    ) -> bool {
        let (own, last) = (self.own(), self.state.applied().0);
        let differs = |leader: proto::Applied| match own.entries.cmp(&leader.entries) {
            Ordering::Less => false,
            Ordering::Equal => own != leader,
            Ordering::Greater => own.position < leader.position,
        };
        last.is_some_and(|last| logged.any(|id| id.index <= last.index && id > last))
            || vouched.is_some_and(differs)
    }
}
