//! The applied state, and the thread that applies commands to it and runs the `Leader`.
//!
//! However long a command or a request takes on that thread, Raft's thread must go on with
//! heartbeats and votes. So Raft's thread never blocks on the state's lock: it uses
//! [`SharedState::inspect`], or the summary where it cannot wait at all.

use std::{
    collections::BTreeSet,
    sync::{Arc, RwLock, RwLockReadGuard, TryLockError},
};

use cairn_metadata::State;
use cairn_protocol::{ClusterId, pb};
use cairn_security::CredentialId;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::{codec::LogId, thread::SideThread};

const POISONED: &str = "applying a command panicked";

/// What Raft's messages need of the state, as of the last entry that has been applied.
#[derive(Clone, Default)]
pub struct Summary {
    pub applied: Option<LogId>,
    pub mark: pb::HistoryMark,
    pub cluster: ClusterId,
    pub has_had_volumes: bool,
    revoked: Arc<BTreeSet<CredentialId>>,
    /// The state's lineage and trust serial when `revoked` was last rebuilt.
    trust: (u64, u64),
}

impl Summary {
    fn update(&mut self, state: &State, applied: Option<LogId>) {
        let serial = state.trust(pb::GetTrust { known_serial: u64::MAX }).serial;
        if (self.cluster, self.trust) != (state.cluster(), (state.lineage(), serial)) {
            let revoked = state.trust(pb::GetTrust::default()).revoked;
            let ids = revoked.iter().filter_map(|it| CredentialId::from_bytes(&it.id));
            (self.revoked, self.trust) = (Arc::new(ids.collect()), (state.lineage(), serial));
        }
        (self.applied, self.mark) = (applied, state.mark());
        (self.cluster, self.has_had_volumes) = (state.cluster(), !state.is_blank());
    }
}

/// The applied metadata, shared between a master's threads. Only [`super::StateMachine`] changes
/// it.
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
    /// Blocks while a command is applied, so Raft's thread must not call this.
    pub fn read(&self) -> RwLockReadGuard<'_, State> {
        self.0.state.read().expect(POISONED)
    }

    /// Runs a short read of the state once no command is being applied, without blocking the
    /// thread.
    pub async fn inspect<T>(&self, read_state: impl FnOnce(&State) -> T) -> T {
        loop {
            let unlocked = self.0.unlocked.notified();
            match self.0.state.try_read() {
                Ok(state) => return read_state(&state),
                Err(TryLockError::Poisoned(_)) => panic!("{POISONED}"),
                Err(TryLockError::WouldBlock) => {}
            }
            unlocked.await;
        }
    }

    pub fn summary(&self) -> Summary {
        self.0.summary.lock().clone()
    }

    pub fn is_revoked(&self, id: CredentialId) -> bool {
        self.0.summary.lock().revoked.contains(&id)
    }

    /// Runs `change`, and records `applied` as the last applied entry. Once a `Leader` may exist,
    /// only the state's thread may call this: a `Leader` relies on nothing changing between its
    /// awaits.
    pub fn change<T>(&self, applied: Option<LogId>, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.0.state.write().expect(POISONED);
        let result = change(&mut state);
        self.0.summary.lock().update(&state, applied);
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
