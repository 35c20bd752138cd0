//! The applied state, and the thread on which it is changed and the leader decides.
//!
//! However long a command or a request takes there, Raft's own thread goes on with heartbeats and
//! votes. So that one must never wait for the state's lock: it has [`SharedState::inspect`], and a
//! summary for what cannot wait at all.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, RwLock, RwLockReadGuard, TryLockError},
};

use cairn_metadata::State;
use cairn_protocol::{ClusterId, pb};
use cairn_security::CredentialId;
use tokio::sync::Notify;

use crate::{codec::LogId, peers::lock, thread::SideThread};

const POISONED: &str = "applying a command panicked";

/// What Raft's messages need of the state, as of the last entry that has been applied.
#[derive(Default)]
struct Summary {
    applied: Option<LogId>,
    mark: pb::Mark,
    cluster: ClusterId,
    has_had_volumes: bool,
    revoked: BTreeSet<CredentialId>,
    /// The lineage and the serial of the trust that `revoked` is from.
    trust: (u64, u64),
}

impl Summary {
    fn update(&mut self, state: &State, applied: Option<LogId>) {
        let serial = state.trust(pb::GetTrust { known_serial: u64::MAX }).serial;
        if (self.cluster, self.trust) != (state.cluster(), (state.lineage(), serial)) {
            let revoked = state.trust(pb::GetTrust::default()).revoked;
            let ids = revoked.iter().filter_map(|it| CredentialId::from_bytes(&it.id));
            (self.revoked, self.trust) = (ids.collect(), (state.lineage(), serial));
        }
        (self.applied, self.mark) = (applied, state.mark());
        (self.cluster, self.has_had_volumes) = (state.cluster(), !state.is_blank());
    }
}

/// Only the [`super::Machine`] changes it.
#[derive(Clone, Default)]
pub struct SharedState(Arc<Inner>);

#[derive(Default)]
struct Inner {
    state: RwLock<State>,
    unlocked: Notify,
    summary: Mutex<Summary>,
    thread: SideThread,
}

impl SharedState {
    /// It blocks while a command is applied, so it is not for Raft's thread.
    pub fn read(&self) -> RwLockReadGuard<'_, State> {
        self.0.state.read().expect(POISONED)
    }

    /// Looks at the state, briefly, once no command is being applied.
    pub async fn inspect<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        loop {
            let unlocked = self.0.unlocked.notified();
            match self.0.state.try_read() {
                Ok(state) => return look(&state),
                Err(TryLockError::Poisoned(_)) => panic!("{POISONED}"),
                Err(TryLockError::WouldBlock) => {}
            }
            unlocked.await;
        }
    }

    pub fn cluster(&self) -> ClusterId {
        lock(&self.0.summary).cluster
    }

    pub fn has_had_volumes(&self) -> bool {
        lock(&self.0.summary).has_had_volumes
    }

    /// The last entry that has been applied, and where that has left the state.
    pub fn applied(&self) -> (Option<LogId>, pb::Mark) {
        let summary = lock(&self.0.summary);
        (summary.applied, summary.mark)
    }

    pub fn is_revoked(&self, id: CredentialId) -> bool {
        lock(&self.0.summary).revoked.contains(&id)
    }

    /// Brings the state to where `applied` leaves it. Once a leader may exist, this is only for
    /// the state's thread: a leader relies on nothing changing until it next waits.
    pub fn change<T>(&self, applied: Option<LogId>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.state.write().expect(POISONED);
        let result = change(&mut state);
        lock(&self.0.summary).update(&state, applied);
        drop(state);
        self.0.unlocked.notify_waiters();
        result
    }

    /// Runs `work` on the state's thread, until it ends or this future is dropped.
    pub async fn run<F>(&self, work: impl FnOnce() -> F + Send + 'static) -> F::Output
    where
        F: Future<Output: Send> + 'static,
    {
        self.0.thread.run(work).await
    }
}
