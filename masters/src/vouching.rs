//! Tracks whether this master's state is fresh: known to be the cluster's latest. Only a running
//! master can know that, so it is never stored.
//!
//! A directory can be reverted, as by restoring a VM. So a leader whose group has not served
//! continuously first checks its state against the archive on the storage disks.

use std::{
    cmp::Ordering,
    sync::Mutex,
    time::{Duration, Instant},
};

use cairn_protocol::pb::Mark;

use crate::{codec::LogId, peers::lock, proto, store::SharedState};

/// Long enough for several elections. After that, the others may have gone on without this master.
const LIFE: Duration = Duration::from_secs(10);

/// When this master's state was last confirmed to be the latest.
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

    /// The mark of its state that a leader sends to its followers, if that state is fresh.
    pub fn applied(&self) -> Option<proto::Applied> {
        self.holds().then(|| self.own())
    }

    /// Whether this master has applied entries that the leader's log lacks, as after a majority's
    /// directories were reverted. Raft would assume that they match the leader's, without checking.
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
