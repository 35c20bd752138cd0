//! Tracks whether this master's state is fresh: known to be the cluster's latest. Only a running
//! master can know that, so it is never stored.
//!
//! A directory can be reverted, as by restoring a VM. So a leader whose group has not served
//! continuously first checks its state against the archive on the storage disks.

use std::{
    cmp::Ordering,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::{codec::LogId, proto, store::SharedState};

/// Long enough for several elections. After that, the others may have gone on without this master.
const FRESH_FOR: Duration = Duration::from_secs(10);

/// When this master's state was last confirmed to be the latest.
pub struct Freshness {
    state: SharedState,
    confirmed_at: Mutex<Option<Instant>>,
}

impl Freshness {
    pub fn new(state: SharedState) -> Self {
        Self { state, confirmed_at: Mutex::new(None) }
    }

    pub fn set(&self, is_latest: bool) {
        *self.confirmed_at.lock() = is_latest.then(Instant::now);
    }

    pub fn is_fresh(&self) -> bool {
        self.confirmed_at.lock().is_some_and(|at| at.elapsed() < FRESH_FOR)
    }

    fn own_mark(&self) -> proto::AppliedMark {
        let summary = self.state.summary();
        let (entries, mark) = (summary.applied.map_or(0, |last| last.index + 1), summary.mark);
        proto::AppliedMark { entries, position: mark.position, digest: mark.digest }
    }

    /// The mark of its state that a leader sends to its followers, if that state is fresh.
    pub fn fresh_mark(&self) -> Option<proto::AppliedMark> {
        self.is_fresh().then(|| self.own_mark())
    }

    /// Whether this master has applied entries that the leader's log lacks, as after a majority's
    /// directories were reverted. Raft would assume that they match the leader's, without checking.
    pub fn has_diverged(
        &self,
        mut logged: impl Iterator<Item = LogId>,
        fresh_mark: Option<proto::AppliedMark>,
    ) -> bool {
        let (own, last) = (self.own_mark(), self.state.summary().applied);
        let differs = |leader: proto::AppliedMark| match own.entries.cmp(&leader.entries) {
            Ordering::Less => false,
            Ordering::Equal => own != leader,
            Ordering::Greater => own.position < leader.position,
        };
        last.is_some_and(|last| logged.any(|id| id.index <= last.index && id > last))
            || fresh_mark.is_some_and(differs)
    }
}
