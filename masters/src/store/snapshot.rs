//! The Raft snapshot on disk. The log can be written only between transactions, so a new snapshot
//! is written beside the old one in many small transactions. The last transaction activates it.

use std::{
    io::Cursor,
    sync::{Arc, atomic::Ordering},
};

use openraft::Snapshot;
use redb::{ReadableDatabase, ReadableTable, WriteTransaction};

use super::{
    RECORDS, SNAPSHOT, Store, StoreError, append_crc, read_record, verify_crc, write_record,
};
use crate::{
    codec::{SnapshotMeta, Types},
    metrics,
    proto::{self, Pieces},
};

/// With its checksum and redb's header, a piece just fits a power of two.
const PIECE_BYTES: usize = (256 << 10) - 256;
/// The most pieces that one transaction writes, and removes.
const STEP_PIECES: usize = 8;
const STEP_BYTES: usize = STEP_PIECES * PIECE_BYTES;
const REMOVALS_MAX: usize = 4 * STEP_PIECES;

fn write_pieces(
    transaction: &WriteTransaction,
    first: u64,
    bytes: &[u8],
) -> Result<(), StoreError> {
    let mut table = transaction.open_table(SNAPSHOT)?;
    for (key, piece) in (first..).zip(bytes.chunks(PIECE_BYTES)) {
        table.insert(key, append_crc(piece.to_vec()).as_slice())?;
    }
    Ok(())
}

fn activate(
    transaction: &WriteTransaction,
    meta: &proto::SnapshotMeta,
    first: u64,
    bytes: usize,
) -> Result<(), StoreError> {
    let pieces = Pieces { first, count: bytes.div_ceil(PIECE_BYTES) as u64, bytes: bytes as u64 };
    write_record(transaction, "pieces", &pieces)?;
    write_record(transaction, "snapshot", meta)
}

/// Writes a new store's first Raft snapshot in one transaction.
pub(super) fn write_snapshot(
    transaction: &WriteTransaction,
    meta: &proto::SnapshotMeta,
    bytes: &[u8],
) -> Result<(), StoreError> {
    write_pieces(transaction, 0, bytes)?;
    activate(transaction, meta, 0, bytes.len())
}

impl Store {
    pub(super) fn snapshot(&self) -> Result<Option<Snapshot<Types>>, StoreError> {
        let transaction = self.0.database.begin_read()?;
        let records = transaction.open_table(RECORDS)?;
        let Some(meta) = read_record::<proto::SnapshotMeta>(&records, "snapshot")? else {
            return Ok(None);
        };
        let pieces: Pieces = read_record(&records, "pieces")?.unwrap_or_default();
        let mut bytes = Vec::new();
        for row in
            transaction.open_table(SNAPSHOT)?.range(pieces.first..pieces.first + pieces.count)?
        {
            bytes.extend_from_slice(verify_crc(row?.1.value())?);
        }
        if bytes.is_empty() || bytes.len() as u64 != pieces.bytes {
            return Err(StoreError::Damaged("its snapshot lacks a piece".into()));
        }
        Ok(Some(Snapshot { meta: meta.try_into()?, snapshot: Box::new(Cursor::new(bytes)) }))
    }

    pub(super) fn record_snapshot(&self, meta: &SnapshotMeta, bytes: usize) {
        self.0.snapshot_bytes.store(bytes as u64, Ordering::Relaxed);
        self.0.snapshot_index.send_replace(meta.last_log_id.map(|id| id.index));
        metrics::SNAPSHOT_BYTES.set(bytes.try_into().unwrap_or(i64::MAX));
    }

    pub(super) async fn save_snapshot(
        &self,
        meta: &SnapshotMeta,
        bytes: &Arc<Vec<u8>>,
    ) -> Result<(), StoreError> {
        let _exclusive = self.0.saving.lock().await;
        // A local snapshot may finish after a newer snapshot has come from the leader.
        if *self.0.snapshot_index.borrow() > meta.last_log_id.map(|id| id.index) {
            return Ok(());
        }
        let old: Pieces = self.record("pieces")?.unwrap_or_default();
        let first = old.first + old.count;
        for start in (0..bytes.len()).step_by(STEP_BYTES) {
            let (bytes, meta) = (bytes.clone(), proto::SnapshotMeta::from(meta));
            self.write(move |transaction| {
                let end = bytes.len().min(start + STEP_BYTES);
                write_pieces(
                    transaction,
                    first + (start / PIECE_BYTES) as u64,
                    &bytes[start..end],
                )?;
                if end == bytes.len() {
                    activate(transaction, &meta, first, end)?;
                    remove_pieces(transaction, first)?;
                }
                Ok(())
            })
            .await?;
        }
        self.record_snapshot(meta, bytes.len());
        while self.has_pieces_before(first)? {
            self.write(move |transaction| remove_pieces(transaction, first)).await?;
        }
        Ok(())
    }

    fn has_pieces_before(&self, key: u64) -> Result<bool, StoreError> {
        let table = self.0.database.begin_read()?.open_table(SNAPSHOT)?;
        Ok(table.first()?.is_some_and(|(first, _)| first.value() < key))
    }
}

/// Removes a batch of the pieces before `key`. Pieces that a crash left after the active snapshot
/// are overwritten by a later snapshot.
fn remove_pieces(transaction: &WriteTransaction, key: u64) -> Result<(), StoreError> {
    let mut table = transaction.open_table(SNAPSHOT)?;
    let Some(oldest) = table.first()?.map(|(oldest, _)| oldest.value()) else { return Ok(()) };
    for key in (oldest..key).take(REMOVALS_MAX) {
        table.remove(key)?;
    }
    Ok(())
}
