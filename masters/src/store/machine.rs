//! The metadata as Raft's state machine. It lives in memory, and is rebuilt at each start from the
//! newest snapshot and the log after it.

use std::{
    io::Cursor,
    sync::{Arc, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard, atomic::Ordering},
    time::{Duration, Instant},
};

use cairn_metadata::{Frozen, State};
use cairn_protocol::pb::Mark;
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot, storage::RaftStateMachine};

use super::{Store, StoreError, blocking};
use crate::{
    codec::{Applied, Entry, LogId, SnapshotMeta, StoreId, StoredMembership, Types},
    metrics,
    peers::lock,
};

type RaftResult<T> = Result<T, openraft::StorageError<StoreId>>;

/// A snapshot waits for the log to be this fraction of the last one, so that its cost for each
/// command does not grow with the state.
const IMAGE_DIVISOR: u64 = 8;
/// So much log calls for one even if its entries are few, or a restart would take long.
const LONG_LOG_BYTES: u64 = 8 << 20;
/// What an entry is reckoned to take besides its commands.
const ENTRY_BYTES: u64 = 64;
/// A long log is applied in stretches of this, between which Raft's messages are answered.
const STRETCH: Duration = Duration::from_millis(10);

/// The applied state. Only the [`Machine`] changes it.
#[derive(Clone, Default)]
pub struct SharedState(Arc<RwLock<State>>, Arc<Mutex<(Option<LogId>, Mark)>>);

impl SharedState {
    pub fn read(&self) -> RwLockReadGuard<'_, State> {
        self.0.read().expect("applying a command panicked")
    }

    /// The last entry that has been applied, and where that has left the state.
    pub fn applied(&self) -> (Option<LogId>, Mark) {
        *lock(&self.1)
    }

    fn note_applied(&self, last: Option<LogId>) {
        *lock(&self.1) = (last, self.read().mark());
    }

    fn write(&self) -> RwLockWriteGuard<'_, State> {
        self.0.write().expect("applying a command panicked")
    }
}

pub struct Machine {
    store: Store,
    state: SharedState,
    applied: Option<LogId>,
    membership: StoredMembership,
    /// The entries that were applied since the last snapshot, and their bytes.
    logged: (u64, u64),
    pub snapshot_after_entries: u64,
}

impl Machine {
    pub fn load(store: Store) -> Result<Self, StoreError> {
        let mut machine = Self {
            store,
            state: <_>::default(),
            applied: None,
            membership: <_>::default(),
            logged: (0, 0),
            snapshot_after_entries: u64::MAX,
        };
        if let Some(snapshot) = machine.store.snapshot()? {
            machine.adopt(&snapshot.meta, State::restore(snapshot.snapshot.get_ref())?);
            machine.store.note_snapshot(&snapshot.meta, snapshot.snapshot.get_ref().len());
        }
        Ok(machine)
    }

    pub fn state(&self) -> SharedState {
        self.state.clone()
    }

    /// Returns the state that was replaced.
    fn adopt(&mut self, meta: &SnapshotMeta, state: State) -> State {
        (self.applied, self.logged) = (meta.last_log_id, (0, 0));
        self.membership = meta.last_membership.clone();
        let replaced = std::mem::replace(&mut *self.state.write(), state);
        self.state.note_applied(self.applied);
        replaced
    }

    fn apply_one(&mut self, entry: Entry) -> Result<Applied, StoreError> {
        let mut outcomes = Vec::new();
        match entry.payload {
            EntryPayload::Normal(batch) if batch.term == entry.log_id.leader_id.term => {
                let mut state = self.state.write();
                for command in &batch.commands {
                    outcomes.push(state.apply(command)?);
                    self.logged.1 += command.len() as u64;
                }
            }
            EntryPayload::Normal(_) | EntryPayload::Blank => {}
            EntryPayload::Membership(membership) => {
                self.membership = StoredMembership::new(Some(entry.log_id), membership);
            }
        }
        self.applied = Some(entry.log_id);
        self.state.note_applied(self.applied);
        self.logged = (self.logged.0 + 1, self.logged.1 + ENTRY_BYTES);
        Ok(Applied(outcomes))
    }

    fn needs_snapshot(&self) -> bool {
        let (entries, bytes) = self.logged;
        bytes >= self.store.0.snapshot_bytes.load(Ordering::Relaxed) / IMAGE_DIVISOR
            && (entries >= self.snapshot_after_entries || bytes >= LONG_LOG_BYTES)
    }
}

impl Store {
    pub async fn until_snapshot_is_due(&self) {
        self.0.snapshot_due.notified().await;
    }
}

/// A snapshot that has been taken but not yet stored.
pub struct Taken {
    store: Store,
    meta: SnapshotMeta,
    began: Instant,
    state: Option<Result<Frozen, StoreError>>,
}

impl RaftSnapshotBuilder<Types> for Taken {
    async fn build_snapshot(&mut self) -> RaftResult<Snapshot<Types>> {
        let state = self.state.take().expect("a builder is used once")?;
        let bytes = Arc::new(blocking(move || Ok(state.encode())).await?);
        self.store.save_snapshot(&self.meta, &bytes).await?;
        metrics::SNAPSHOT_SECONDS.observe(self.began.elapsed().as_secs_f64());
        let snapshot = Box::new(Cursor::new(Arc::unwrap_or_clone(bytes)));
        Ok(Snapshot { meta: self.meta.clone(), snapshot })
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotBuilder = Taken;

    async fn applied_state(&mut self) -> RaftResult<(Option<LogId>, StoredMembership)> {
        Ok((self.applied, self.membership.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> RaftResult<Vec<Applied>>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let entries: Vec<_> = entries.into_iter().collect();
        let (mut results, mut began) = (Vec::new(), Instant::now());
        for entry in entries {
            if began.elapsed() > STRETCH {
                tokio::task::yield_now().await;
                began = Instant::now();
            }
            results.push(self.apply_one(entry)?);
        }
        // Not when the command is logged, since another leader may still overwrite it.
        let level = self.state.read().level();
        self.store.raise_level(level).await?;
        if self.needs_snapshot() {
            self.store.0.snapshot_due.notify_one();
        }
        Ok(results)
    }

    async fn get_snapshot_builder(&mut self) -> Taken {
        let (state, began) = (self.state.clone(), Instant::now());
        self.logged = (0, 0);
        let meta = SnapshotMeta {
            last_log_id: self.applied,
            last_membership: self.membership.clone(),
            snapshot_id: format!("{:016x}", fastrand::u64(..)),
        };
        // Nothing is applied meanwhile, but heartbeats and reads go on.
        let state = blocking(move || Ok(state.read().freeze())).await;
        Taken { store: self.store.clone(), meta, began, state: Some(state) }
    }

    async fn begin_receiving_snapshot(&mut self) -> RaftResult<Box<Cursor<Vec<u8>>>> {
        self.store.0.received_snapshot.store(true, Ordering::Relaxed);
        Ok(Box::default())
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta,
        snapshot: Box<Cursor<Vec<u8>>>,
    ) -> RaftResult<()> {
        let bytes = snapshot.into_inner();
        let (state, bytes) = blocking(move || Ok((State::restore(&bytes)?, bytes))).await?;
        self.store.raise_level(state.level()).await?;
        self.store.save_snapshot(meta, &Arc::new(bytes)).await?;
        let replaced = self.adopt(meta, state);
        tokio::task::spawn_blocking(move || drop(replaced));
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> RaftResult<Option<Snapshot<Types>>> {
        let store = self.store.clone();
        Ok(blocking(move || store.snapshot()).await?)
    }
}
