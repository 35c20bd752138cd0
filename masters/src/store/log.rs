//! The Raft log and vote.

use std::{fmt::Debug, ops::RangeBounds};

use openraft::{
    LogState, RaftLogReader,
    storage::{LogFlushed, RaftLogStorage},
};
use prost::Message;
use redb::{ReadableDatabase, ReadableTable};

use super::{LOG, RECORDS, Store, StoreError, append_crc, decode, write_record};
use crate::{
    codec::{Entry, LogId, StoreId, Types, Vote},
    proto,
};

type RaftResult<T> = Result<T, openraft::StorageError<StoreId>>;

/// An append must cross the network within one heartbeat interval, so it stops growing here.
const APPEND_BYTES: usize = 512 << 10;
const LOST_ENTRY: &str = "forgotten";

impl Store {
    pub(super) fn entries(
        &self,
        range: impl RangeBounds<u64>,
        enough_bytes: usize,
    ) -> Result<Vec<Entry>, StoreError> {
        let log = self.0.database.begin_read()?.open_table(LOG)?;
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for row in log.range((range.start_bound().cloned(), range.end_bound().cloned()))? {
            let (_, value) = row?;
            entries.push(decode::<proto::Entry>(value.value())?.try_into()?);
            bytes += value.value().len();
            if bytes >= enough_bytes {
                break;
            }
        }
        Ok(entries)
    }

    /// The last entry that this master acknowledged and lost when its directory was reverted.
    pub fn lost_entry(&self) -> Result<Option<LogId>, StoreError> {
        Ok(self.record::<proto::LogId>(LOST_ENTRY)?.map(Into::into))
    }

    pub async fn set_lost_entry(&self, entry: Option<LogId>) -> Result<(), StoreError> {
        self.write(move |transaction| match entry {
            Some(entry) => write_record(transaction, LOST_ENTRY, &proto::LogId::from(entry)),
            None => Ok(transaction.open_table(RECORDS)?.remove(LOST_ENTRY).map(drop)?),
        })
        .await
    }

    /// Where the log begins and ends.
    pub fn log_state(&self) -> Result<LogState<Types>, StoreError> {
        let log = self.0.database.begin_read()?.open_table(LOG)?;
        let last = log.last()?.map(|(_, value)| decode::<proto::Entry>(value.value()));
        let last = last.transpose()?.and_then(|entry| entry.id);
        let purged = self.record::<proto::LogId>("purged")?;
        Ok(LogState {
            last_purged_log_id: purged.map(Into::into),
            last_log_id: last.or(purged).map(Into::into),
        })
    }
}

impl RaftLogReader<Types> for Store {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> RaftResult<Vec<Entry>> {
        Ok(self.entries(range, usize::MAX)?)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> RaftResult<Vec<Entry>> {
        Ok(self.entries(start..end, APPEND_BYTES)?)
    }
}

impl RaftLogStorage<Types> for Store {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> RaftResult<LogState<Types>> {
        Ok(self.log_state()?)
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> RaftResult<()> {
        let ballot = proto::Ballot::from(*vote);
        Ok(self.write(move |transaction| write_record(transaction, "vote", &ballot)).await?)
    }

    async fn read_vote(&mut self) -> RaftResult<Option<Vote>> {
        // A master that was leading must win a new election. Its directory may have been reverted,
        // and in its old term it would reuse the identifiers of entries that other masters have.
        let mut ballot = self.record::<proto::Ballot>("vote")?;
        if let Some(own) = ballot.as_mut().filter(|ballot| ballot.node == self.id()) {
            own.committed = false;
        }
        Ok(ballot.map(Into::into))
    }

    async fn append<I>(&mut self, entries: I, flushed: LogFlushed<Types>) -> RaftResult<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let rows: Vec<_> = (entries.into_iter())
            .map(|entry| {
                (entry.log_id.index, append_crc(proto::Entry::from(entry).encode_to_vec()))
            })
            .collect();
        self.write(move |transaction| {
            let mut log = transaction.open_table(LOG)?;
            for (index, value) in rows {
                log.insert(index, value.as_slice())?;
            }
            Ok(())
        })
        .await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId) -> RaftResult<()> {
        let written = self.write(move |transaction| {
            Ok(transaction.open_table(LOG)?.retain_in(from.index.., |_, _| false)?)
        });
        Ok(written.await?)
    }

    async fn purge(&mut self, through: LogId) -> RaftResult<()> {
        self.await_snapshot_of(through.index).await;
        let written = self.write(move |transaction| {
            transaction.open_table(LOG)?.retain_in(..=through.index, |_, _| false)?;
            write_record(transaction, "purged", &proto::LogId::from(through))
        });
        Ok(written.await?)
    }
}
