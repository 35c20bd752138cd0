//! The metadata as Raft's state machine. It lives in memory, and is rebuilt at each start from the
//! newest snapshot and the log after it.

use std::{
    future::ready,
    io::Cursor,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use cairn_metadata::{CapturedState, State};
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot, storage::RaftStateMachine};

use super::{RaftResult, Result, SharedState, SnapshotStore, Store, blocking, snapshot};
use crate::{
    codec::{Applied, Entry, LogId, SnapshotMeta, StoredMembership, Types, commands_of},
    metrics,
};

/// A snapshot waits until the log has this fraction of the last snapshot's size, so that the cost
/// per command does not grow with the state.
const SNAPSHOT_DIVISOR: u64 = 8;
/// This much log triggers a snapshot even if it has few entries, to keep restarts short.
const LONG_LOG_BYTES: u64 = 8 << 20;
/// The estimated size of an entry without its commands.
const ENTRY_BYTES: u64 = 64;
/// Applying a long log yields this often, so that requests are answered meanwhile.
const YIELD_INTERVAL: Duration = Duration::from_millis(10);

/// Applies committed entries to the metadata, and takes and installs Raft snapshots.
pub struct StateMachine {
    store: Store,
    pub snapshots: Arc<SnapshotStore>,
    pub state: SharedState,
    membership: StoredMembership,
    /// The entries that were applied since the last snapshot, and their bytes.
    logged: (u64, u64),
    pub snapshot_after_entries: u64,
}

impl StateMachine {
    pub fn load(store: Store) -> Result<Self> {
        let mut machine = Self {
            store,
            state: <_>::default(),
            snapshots: <_>::default(),
            membership: <_>::default(),
            logged: (0, 0),
            snapshot_after_entries: u64::MAX,
        };
        if let Some(snapshot) = snapshot::read(&machine.store)? {
            let restored = State::from_snapshot(snapshot.snapshot.get_ref())?;
            machine.state.change(snapshot.meta.last_log_id, |state| *state = restored);
            machine.adopt_snapshot(&snapshot.meta);
            machine.snapshots.note_stored(&snapshot.meta, snapshot.snapshot.get_ref().len());
        }
        Ok(machine)
    }

    fn adopt_snapshot(&mut self, meta: &SnapshotMeta) {
        self.logged = (0, 0);
        self.membership = meta.last_membership.clone();
    }

    /// Records an entry that is about to be applied. Returns its commands, or none if they were
    /// decided in another term.
    fn accept(&mut self, entry: Entry) -> (LogId, Vec<Vec<u8>>) {
        if let EntryPayload::Membership(membership) = &entry.payload {
            self.membership = StoredMembership::new(Some(entry.log_id), membership.clone());
        }
        let (id, commands) = (entry.log_id, commands_of(entry));
        let bytes = commands.iter().map(|command| command.len() as u64).sum::<u64>();
        self.logged = (self.logged.0 + 1, self.logged.1 + ENTRY_BYTES + bytes);
        (id, commands)
    }

    fn needs_snapshot(&self) -> bool {
        let (entries, bytes) = self.logged;
        bytes >= self.snapshots.newest_bytes() / SNAPSHOT_DIVISOR
            && (entries >= self.snapshot_after_entries || bytes >= LONG_LOG_BYTES)
    }
}

async fn apply_all(
    state: SharedState,
    entries: Vec<(LogId, Vec<Vec<u8>>)>,
) -> Result<Vec<Applied>> {
    let (mut results, mut began) = (Vec::new(), Instant::now());
    for (id, commands) in entries {
        if began.elapsed() > YIELD_INTERVAL {
            tokio::task::yield_now().await;
            began = Instant::now();
        }
        let outcomes = state.change(Some(id), |state| {
            commands.iter().map(|command| state.apply(command)).collect::<Result<_, _>>()
        });
        results.push(Applied { outcomes: outcomes? });
    }
    Ok(results)
}

/// A frozen copy of the state, which is yet to be encoded and stored as a Raft snapshot.
pub struct SnapshotBuilder {
    store: Store,
    snapshots: Arc<SnapshotStore>,
    meta: SnapshotMeta,
    began: Instant,
    state: Option<Result<CapturedState>>,
}

impl RaftSnapshotBuilder<Types> for SnapshotBuilder {
    async fn build_snapshot(&mut self) -> RaftResult<Snapshot<Types>> {
        let state = self.state.take().expect("a builder is used once")?;
        let bytes = Arc::new(blocking(move || Ok(state.encode())).await?);
        self.snapshots.save(&self.store, &self.meta, &bytes).await?;
        metrics::SNAPSHOT_SECONDS.observe(self.began.elapsed().as_secs_f64());
        let snapshot = Box::new(Cursor::new(Arc::unwrap_or_clone(bytes)));
        Ok(Snapshot { meta: self.meta.clone(), snapshot })
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotBuilder = SnapshotBuilder;

    async fn applied_state(&mut self) -> RaftResult<(Option<LogId>, StoredMembership)> {
        Ok((self.state.summary().applied, self.membership.clone()))
    }

    async fn apply<I>(&mut self, entries: I) -> RaftResult<Vec<Applied>>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let entries = entries.into_iter().map(|entry| self.accept(entry)).collect();
        let state = self.state.clone();
        let results = self.state.run(move || apply_all(state, entries)).await?;
        // Raise the level on apply, not on append: another leader may overwrite a logged command.
        let level = self.state.inspect(State::level).await;
        self.store.raise_level(level).await?;
        if self.needs_snapshot() {
            self.snapshots.due.notify_one();
        }
        Ok(results)
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotBuilder {
        let (state, began) = (self.state.clone(), Instant::now());
        self.logged = (0, 0);
        let meta = SnapshotMeta {
            last_log_id: self.state.summary().applied,
            last_membership: self.membership.clone(),
            snapshot_id: format!("{:016x}", fastrand::u64(..)),
        };
        // Nothing is applied meanwhile, but heartbeats and reads go on.
        let state = blocking(move || Ok(state.read().capture())).await;
        let (store, snapshots) = (self.store.clone(), self.snapshots.clone());
        SnapshotBuilder { store, snapshots, meta, began, state: Some(state) }
    }

    async fn begin_receiving_snapshot(&mut self) -> RaftResult<Box<Cursor<Vec<u8>>>> {
        self.snapshots.has_received.store(true, Ordering::Relaxed);
        Ok(Box::default())
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMeta,
        snapshot: Box<Cursor<Vec<u8>>>,
    ) -> RaftResult<()> {
        let bytes = snapshot.into_inner();
        let (state, bytes) = blocking(move || Ok((State::from_snapshot(&bytes)?, bytes))).await?;
        self.store.raise_level(state.level()).await?;
        self.snapshots.save(&self.store, meta, &Arc::new(bytes)).await?;
        let (shared, last) = (self.state.clone(), meta.last_log_id);
        let replace = move || ready(shared.change(last, |old| std::mem::replace(old, state)));
        let replaced = self.state.run(replace).await;
        self.adopt_snapshot(meta);
        tokio::task::spawn_blocking(move || drop(replaced));
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> RaftResult<Option<Snapshot<Types>>> {
        let store = self.store.clone();
        Ok(blocking(move || snapshot::read(&store)).await?)
    }
}
