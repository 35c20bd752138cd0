//! Reading and making a store without running Raft.

use std::{collections::BTreeMap, path::Path, time::UNIX_EPOCH};

use cairn_metadata::{Backup, State};
use openraft::{CommittedLeaderId, EntryPayload};

use super::{
    FILE_NAME, RECORDS, Store, StoreError, create, lock_directory, snapshot::write_snapshot,
    write_record,
};
use crate::{
    codec::{LogId, Membership, Peer, SnapshotMeta, StoredMembership, Vote},
    proto,
};

/// Where the log of a restored store begins. No other log is ever purged through so early an entry.
const RESTORED_TERM: u64 = 1;
const RESTORED_INDEX: u64 = 1;
const ADDING_PEERS: &str = "gathering";

impl Store {
    /// Returns the state after the whole log, which this master would commit if it were elected,
    /// and the time of the store's last change.
    pub fn read_offline(directory: &Path, owner: &str) -> Result<(State, u64), StoreError> {
        let path = directory.join(FILE_NAME);
        if !path.try_exists()? {
            return Err(StoreError::Absent);
        }
        let changed = path.metadata()?.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        let store = Self::open(directory, owner)?;
        let (mut state, next) = match store.snapshot()? {
            Some(snapshot) => {
                let next = snapshot.meta.last_log_id.map_or(0, |last| last.index + 1);
                (State::from_snapshot(snapshot.snapshot.get_ref())?, next)
            }
            None => (State::default(), 0),
        };
        for (index, entry) in (next..).zip(store.entries(next.., usize::MAX)?) {
            match entry.payload {
                _ if entry.log_id.index != index => {
                    return Err(StoreError::Damaged(format!("its log lacks entry {index}")));
                }
                EntryPayload::Normal(batch) if batch.term == entry.log_id.leader_id.term => {
                    batch.commands.iter().try_for_each(|command| state.apply(command).map(drop))?;
                }
                _ => {}
            }
        }
        Ok((state, changed.as_secs()))
    }

    /// Makes the store of a group of one, whose log has been replaced by a snapshot from `backup`.
    pub fn create_restored(
        directory: &Path,
        member: Peer,
        backup: Backup,
    ) -> Result<(), StoreError> {
        let (_lock, path) = (lock_directory(directory)?, directory.join(FILE_NAME));
        if path.try_exists()? {
            return Err(StoreError::Occupied);
        }
        let unix_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let state =
            backup.into_restored(fastrand::u64(1..), unix_ms.try_into().unwrap_or(u64::MAX));
        let id = fastrand::u64(1..);
        create(&path, &member.name.clone(), id, state.level(), |transaction| {
            let last = LogId::new(CommittedLeaderId::new(RESTORED_TERM, id), RESTORED_INDEX);
            let group = Membership::new(vec![[id].into()], BTreeMap::from([(id, member)]));
            let meta = SnapshotMeta {
                last_log_id: Some(last),
                last_membership: StoredMembership::new(Some(last), group),
                snapshot_id: format!("{id:016x}"),
            };
            write_snapshot(transaction, &(&meta).into(), &state.snapshot())?;
            write_record(transaction, ADDING_PEERS, &proto::Blank {})?;
            write_record(transaction, "purged", &proto::LogId::from(last))?;
            write_record(transaction, "vote", &proto::Ballot::from(Vote::new(RESTORED_TERM, id)))
        })
    }

    /// Whether the store comes from [`Self::create_restored`], and a listed master has yet to join.
    pub fn is_adding_peers(&self) -> bool {
        self.record::<proto::Blank>(ADDING_PEERS).is_ok_and(|record| record.is_some())
    }

    pub async fn finish_adding_peers(&self) -> Result<(), StoreError> {
        self.write(|transaction| {
            Ok(transaction.open_table(RECORDS)?.remove(ADDING_PEERS).map(drop)?)
        })
        .await
    }

    /// Whether the store comes from [`Self::create_restored`], and has logged nothing since.
    pub fn is_newly_restored(&self) -> bool {
        self.log_state().is_ok_and(|log| {
            let is_first = |id: Option<LogId>| id.is_some_and(|id| id.index == RESTORED_INDEX);
            is_first(log.last_purged_log_id) && is_first(log.last_log_id)
        })
    }
}
