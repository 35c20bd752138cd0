//! The Raft snapshot on disk. The log can be written only between transactions, so a new snapshot
//! is written beside the old one in many small transactions. The last transaction activates it.

use std::{
    io::Cursor,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use openraft::Snapshot;
use redb::{ReadableDatabase, ReadableTable, WriteTransaction};
use tokio::sync::{Mutex, Notify, watch};

use super::{
    RECORDS, Result, SNAPSHOT, Store, StoreError, append_crc, read_record, verify_crc, write_record,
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

/// Writes the range `step`, which begins at a piece, of a snapshot whose first piece has the key
/// `first`. The step that reaches the end activates the snapshot, and begins to remove the old one.
pub(super) fn write_step(
    transaction: &WriteTransaction,
    meta: &SnapshotMeta,
    bytes: &[u8],
    first: u64,
    step: Range<usize>,
) -> Result<()> {
    let keys = first + (step.start / PIECE_BYTES) as u64..;
    for (key, piece) in keys.zip(bytes[step.clone()].chunks(PIECE_BYTES)) {
        transaction.open_table(SNAPSHOT)?.insert(key, append_crc(piece.to_vec()).as_slice())?;
    }
    if step.end < bytes.len() {
        return Ok(());
    }
    let count = bytes.len().div_ceil(PIECE_BYTES) as u64;
    write_record(transaction, "pieces", &Pieces { first, count, bytes: bytes.len() as u64 })?;
    write_record(transaction, "snapshot", &proto::SnapshotMeta::from(meta))?;
    remove_pieces(transaction, first)
}

/// The active snapshot, if there is one.
pub(super) fn read(store: &Store) -> Result<Option<Snapshot<Types>>> {
    let transaction = store.0.database.begin_read()?;
    let records = transaction.open_table(RECORDS)?;
    let Some(meta) = read_record::<proto::SnapshotMeta>(&records, "snapshot")? else {
        return Ok(None);
    };
    let pieces: Pieces = read_record(&records, "pieces")?.unwrap_or_default();
    let mut bytes = Vec::new();
    for row in transaction.open_table(SNAPSHOT)?.range(pieces.first..pieces.first + pieces.count)? {
        bytes.extend_from_slice(verify_crc(row?.1.value())?);
    }
    if bytes.is_empty() || bytes.len() as u64 != pieces.bytes {
        return Err(StoreError::Damaged("its snapshot lacks a piece".into()));
    }
    Ok(Some(Snapshot { meta: meta.try_into()?, snapshot: Box::new(Cursor::new(bytes)) }))
}

/// Saves snapshots to a [`Store`], one at a time, and knows which one is on disk.
#[derive(Default)]
pub struct SnapshotStore {
    /// The last index in the snapshot that is on disk.
    last_index: watch::Sender<Option<u64>>,
    /// The length of that snapshot.
    bytes: AtomicU64,
    /// Held while a snapshot is being stored.
    saving: Mutex<()>,
    /// The log has grown enough for another snapshot.
    pub due: Notify,
    /// A leader has sent a snapshot since the store was opened.
    pub(super) has_received: AtomicBool,
}

impl SnapshotStore {
    /// The length of the snapshot that is on disk.
    pub fn newest_bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// openraft purges the log while it is still installing the snapshot that replaces it. A crash
    /// between the two would leave neither, so the purge waits.
    pub(super) async fn until_stored(&self, index: u64) {
        if self.has_received.load(Ordering::Relaxed) {
            let mut stored = self.last_index.subscribe();
            stored.wait_for(|last| *last >= Some(index)).await.expect("self holds the sender");
        }
    }

    pub(super) fn note_stored(&self, meta: &SnapshotMeta, bytes: usize) {
        self.bytes.store(bytes as u64, Ordering::Relaxed);
        self.last_index.send_replace(meta.last_log_id.map(|id| id.index));
        metrics::SNAPSHOT_BYTES.set(bytes.try_into().unwrap_or(i64::MAX));
    }

    pub(super) async fn save(
        &self,
        store: &Store,
        meta: &SnapshotMeta,
        bytes: &Arc<Vec<u8>>,
    ) -> Result<()> {
        let _exclusive = self.saving.lock().await;
        // A local snapshot may finish after a newer snapshot has come from the leader.
        if *self.last_index.borrow() > meta.last_log_id.map(|id| id.index) {
            return Ok(());
        }
        let old: Pieces = store.record("pieces")?.unwrap_or_default();
        let first = old.first + old.count;
        for start in (0..bytes.len()).step_by(STEP_BYTES) {
            let step = start..bytes.len().min(start + STEP_BYTES);
            let (bytes, meta) = (bytes.clone(), meta.clone());
            store.write(move |it| write_step(it, &meta, &bytes, first, step)).await?;
        }
        self.note_stored(meta, bytes.len());
        while has_pieces_before(store, first)? {
            store.write(move |transaction| remove_pieces(transaction, first)).await?;
        }
        Ok(())
    }
}

fn has_pieces_before(store: &Store, key: u64) -> Result<bool> {
    let table = store.0.database.begin_read()?.open_table(SNAPSHOT)?;
    Ok(table.first()?.is_some_and(|(first, _)| first.value() < key))
}

/// Removes a batch of the pieces before `key`. Pieces that a crash left after the active snapshot
/// are overwritten by a later snapshot.
fn remove_pieces(transaction: &WriteTransaction, key: u64) -> Result<()> {
    let mut table = transaction.open_table(SNAPSHOT)?;
    let Some(oldest) = table.first()?.map(|(oldest, _)| oldest.value()) else { return Ok(()) };
    for key in (oldest..key).take(REMOVALS_MAX) {
        table.remove(key)?;
    }
    Ok(())
}
