//! The Raft log and vote.

use std::{fmt::Debug, ops::RangeBounds, sync::Arc};

use openraft::{
    LogState, RaftLogReader,
    storage::{LogFlushed, RaftLogStorage},
};
use prost::Message;

use super::{LOG, RaftResult, SnapshotStore, Store, append_crc, write_record};
use crate::{
    codec::{Entry, LogId, Types, Vote},
    proto,
};

/// An append must cross the network within one heartbeat interval, so it stops growing here.
const APPEND_BYTES: usize = 512 << 10;

/// openraft's view of the log and vote in a [`Store`].
#[derive(Clone)]
pub struct RaftLog {
    pub store: Store,
    pub snapshots: Arc<SnapshotStore>,
}

impl RaftLogReader<Types> for RaftLog {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> RaftResult<Vec<Entry>> {
        Ok(self.store.entries(range, usize::MAX)?)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> RaftResult<Vec<Entry>> {
        Ok(self.store.entries(start..end, APPEND_BYTES)?)
    }
}

impl RaftLogStorage<Types> for RaftLog {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> RaftResult<LogState<Types>> {
        Ok(self.store.log_state()?)
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> RaftResult<()> {
        Ok(self.store.set_record("vote", Some(proto::Ballot::from(*vote))).await?)
    }

    async fn read_vote(&mut self) -> RaftResult<Option<Vote>> {
        // A master that was leading must win a new election. Its directory may have been reverted,
        // and in its old term it would reuse the identifiers of entries that other masters have.
        let mut ballot = self.store.record::<proto::Ballot>("vote")?;
        if let Some(own) = ballot.as_mut().filter(|ballot| ballot.node == self.store.id()) {
            own.committed = false;
        }
        Ok(ballot.map(Into::into))
    }

    async fn append<I>(&mut self, entries: I, flushed: LogFlushed<Types>) -> RaftResult<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let encode = |entry| append_crc(proto::Entry::from(entry).encode_to_vec());
        let rows: Vec<_> = entries.into_iter().map(|it| (it.log_id.index, encode(it))).collect();
        let written = self.store.write(move |transaction| {
            let mut log = transaction.open_table(LOG)?;
            for (index, value) in rows {
                log.insert(index, value.as_slice())?;
            }
            Ok(())
        });
        written.await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId) -> RaftResult<()> {
        let written = self.store.write(move |transaction| {
            Ok(transaction.open_table(LOG)?.retain_in(from.index.., |_, _| false)?)
        });
        Ok(written.await?)
    }

    async fn purge(&mut self, through: LogId) -> RaftResult<()> {
        self.snapshots.until_stored(through.index).await;
        let written = self.store.write(move |transaction| {
            transaction.open_table(LOG)?.retain_in(..=through.index, |_, _| false)?;
            write_record(transaction, "purged", &proto::LogId::from(through))
        });
        Ok(written.await?)
    }
}
