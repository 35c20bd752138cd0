//! Reading and making a store without running Raft.

use std::{collections::BTreeMap, path::Path, time::UNIX_EPOCH};

use cairn_metadata::{Backup, State};
use openraft::CommittedLeaderId;

use super::{
    ADDING_PEERS, FILE_NAME, Result, Store, StoreError, create, lock_directory, snapshot,
    write_record,
};
use crate::{
    codec::{LogId, Membership, Peer, SnapshotMeta, StoredMembership, Vote, commands_of},
    proto,
};

/// Where the log of a restored store begins. No other log is ever purged through so early an entry.
const RESTORED_TERM: u64 = 1;
const RESTORED_INDEX: u64 = 1;

/// Returns the state after the whole log, which this master would commit if it were elected,
/// and the time of the store's last change.
pub fn read_state(directory: &Path, owner: &str) -> Result<(State, u64)> {
    let path = directory.join(FILE_NAME);
    if !path.try_exists()? {
        return Err(StoreError::Absent);
    }
    let changed = path.metadata()?.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
    let store = Store::open(directory, owner)?;
    let (mut state, next) = match snapshot::read(&store)? {
        Some(snapshot) => {
            let next = snapshot.meta.last_log_id.map_or(0, |last| last.index + 1);
            (State::from_snapshot(snapshot.snapshot.get_ref())?, next)
        }
        None => (State::default(), 0),
    };
    for (index, entry) in (next..).zip(store.entries(next.., usize::MAX)?) {
        if entry.log_id.index != index {
            return Err(StoreError::Damaged(format!("its log lacks entry {index}")));
        }
        commands_of(entry).iter().try_for_each(|command| state.apply(command).map(drop))?;
    }
    Ok((state, changed.as_secs()))
}

/// Makes the store of a group of one, whose log has been replaced by a snapshot from `backup`.
pub fn create_restored(directory: &Path, member: Peer, backup: Backup) -> Result<()> {
    let (_lock, path) = (lock_directory(directory)?, directory.join(FILE_NAME));
    if path.try_exists()? {
        return Err(StoreError::Occupied);
    }
    let unix_ms = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    let state = backup.into_restored(fastrand::u64(1..), unix_ms.try_into().unwrap_or(u64::MAX));
    let id = fastrand::u64(1..);
    create(&path, &member.name.clone(), id, state.level(), |transaction| {
        let last = LogId::new(CommittedLeaderId::new(RESTORED_TERM, id), RESTORED_INDEX);
        let group = Membership::new(vec![[id].into()], BTreeMap::from([(id, member)]));
        let meta = SnapshotMeta {
            last_log_id: Some(last),
            last_membership: StoredMembership::new(Some(last), group),
            snapshot_id: format!("{id:016x}"),
        };
        let bytes = state.snapshot();
        snapshot::write_step(transaction, &meta, &bytes, 0, 0..bytes.len())?;
        write_record(transaction, ADDING_PEERS, &proto::Blank {})?;
        write_record(transaction, "purged", &proto::LogId::from(last))?;
        write_record(transaction, "vote", &proto::Ballot::from(Vote::new(RESTORED_TERM, id)))
    })
}

/// Whether the store comes from [`create_restored`], and has logged nothing since.
pub fn is_newly_restored(store: &Store) -> bool {
    store.log_state().is_ok_and(|log| {
        let is_first = |id: Option<LogId>| id.is_some_and(|id| id.index == RESTORED_INDEX);
        is_first(log.last_purged_log_id) && is_first(log.last_log_id)
    })
}
