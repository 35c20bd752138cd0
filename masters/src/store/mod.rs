//! A master's directory: one redb file with its identity, vote, log and newest snapshot.
//!
//! redb verifies its checksums only when the file is opened, so [`file`] checks what is read later.
//! Each value in the tables `log`, `snapshot` and `records` also ends in its CRC32C.

mod file;
mod log;
mod machine;
pub mod offline;
mod reset;
mod shared;
mod snapshot;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    ops::RangeBounds,
    os::unix::fs::DirBuilderExt,
    path::Path,
    sync::Arc,
};

pub use self::log::RaftLog;
use cairn_protocol::{KnownLevel, Level, Levels, crc32c};
pub use machine::StateMachine;
use openraft::LogState;
use prost::Message;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
pub use reset::Reset;
pub use shared::SharedState;
pub use snapshot::SnapshotStore;

use self::file::{CheckedFile, FirstError};
use crate::{
    codec::{Entry, LogId, Malformed, StoreId, Types},
    metrics, proto,
};

const FILE_NAME: &str = "raft.redb";
const MAGIC: &str = "cairn master store";
const CACHE_BYTES: usize = 8 << 20;

/// `magic`, `version`, `owner` and `id`, as text. The version is the cluster's level.
const IDENTITY: TableDefinition<&str, &str> = TableDefinition::new("identity");
/// `vote`, `purged`, `snapshot`, `pieces`, `gathering`, `rejoining` and `forgotten`, as messages of
/// `raft.proto`.
const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");
/// Entries by index.
const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
/// The snapshot's bytes in numbered pieces, and what may be left of other snapshots.
const SNAPSHOT: TableDefinition<u64, &[u8]> = TableDefinition::new("snapshot");

const LOST_ENTRY: &str = "forgotten";
const REJOINING: &str = "rejoining";
const ADDING_PEERS: &str = "gathering";

type Result<T, E = StoreError> = std::result::Result<T, E>;
type RaftResult<T> = Result<T, openraft::StorageError<StoreId>>;

/// Why a master's directory cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Io(io::Error),
    #[error("{FILE_NAME}: {0}; check the disk and the file's owner")]
    Database(Box<redb::Error>),
    #[error("another master is using it; stop that one, or give this one a directory of its own")]
    InUse,
    #[error("{FILE_NAME} there is not a master's store; choose another directory")]
    Foreign,
    #[error(
        "its format is version {0:?}, and this release supports {levels}; upgrade Cairn",
        levels = Levels::SUPPORTED
    )]
    Version(String),
    #[error("it belongs to the master {0:?}; use that name, or an empty directory")]
    Owner(String),
    #[error(
        "{FILE_NAME} there is damaged ({0}); move that file away and start this master, which then \
         gets the metadata from the others, or if they have no quorum from `cairn metadata recover`"
    )]
    Damaged(String),
    #[error("its file system is full; make room there")]
    Full,
    #[error(
        "it has no {FILE_NAME}; use the configuration of a master whose directory has survived"
    )]
    Absent,
    #[error(
        "it has a {FILE_NAME}, which may be newer than the backup; move the directory away first"
    )]
    Occupied,
    #[error("{0}")]
    Metadata(#[from] cairn_metadata::FormatError),
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::Full,
            _ => Self::Io(error),
        }
    }
}

impl StoreError {
    /// Classifies an I/O error of the database file.
    fn of_file(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::Full,
            ErrorKind::InvalidData | ErrorKind::UnexpectedEof => Self::Damaged(error.to_string()),
            _ => Self::Database(Box::new(error.into())),
        }
    }
}

macro_rules! from_redb {
    ($($error:ident),*) => {$(
        impl From<redb::$error> for StoreError {
            fn from(error: redb::$error) -> Self {
                match error.into() {
                    redb::Error::Corrupted(cause) => Self::Damaged(cause),
                    redb::Error::Io(error) => Self::of_file(error),
                    error @ redb::Error::UpgradeRequired(_) => Self::Damaged(error.to_string()),
                    error => Self::Database(Box::new(error)),
                }
            }
        }
    )*};
}
from_redb!(CommitError, DatabaseError, StorageError, TableError, TransactionError);

impl From<Malformed> for StoreError {
    fn from(error: Malformed) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl From<StoreError> for openraft::StorageError<StoreId> {
    fn from(error: StoreError) -> Self {
        openraft::StorageIOError::write(openraft::AnyError::error(error)).into()
    }
}

/// A master's open database, with its identity and records. [`RaftLog`] writes the log and vote
/// through it, and [`SnapshotStore`] the snapshot. Clones share the database.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    database: Database,
    file_error: FirstError,
    id: StoreId,
    level: KnownLevel,
    _lock: File,
}

impl Store {
    /// Opens the store of the master `owner`, or makes an empty one under a new identifier.
    pub fn open(directory: &Path, owner: &str) -> Result<Self> {
        let lock = lock_directory(directory)?;
        let path = directory.join(FILE_NAME);
        if !path.try_exists()? {
            create(&path, owner, fastrand::u64(1..), Level::FIRST, |_| Ok(()))?;
        }
        let (file, file_error) = CheckedFile::open(&path).map_err(StoreError::of_file)?;
        // Without the check, redb trusts a file that was closed cleanly, and panics on damage.
        let database = Database::builder()
            .set_cache_size(CACHE_BYTES)
            .set_check_integrity_on_open(true)
            .create_with_backend(file)?;
        let (id, found) = check_identity(&database, owner)?;
        let level = KnownLevel::default();
        level.raise(found);
        Ok(Self(Arc::new(Inner { database, file_error, id, level, _lock: lock })))
    }

    pub fn id(&self) -> StoreId {
        self.0.id
    }

    /// The file's first I/O error, after which the store fails every call.
    pub fn failure(&self) -> Option<StoreError> {
        let (kind, message) = self.0.file_error.get()?;
        Some(StoreError::of_file(io::Error::new(*kind, message.clone())))
    }

    /// The level that a release must support to open the store.
    pub fn level(&self) -> Level {
        self.0.level.get()
    }

    /// From now on, a release that does not support `level` refuses the store.
    async fn raise_level(&self, level: Level) -> Result<()> {
        if level > self.level() {
            self.write(move |transaction| write_identity(transaction, "version", level)).await?;
            self.0.level.raise(level);
        }
        Ok(())
    }

    fn record<M: Message + Default>(&self, key: &str) -> Result<Option<M>> {
        read_record(&self.0.database.begin_read()?.open_table(RECORDS)?, key)
    }

    /// Commits `change` durably, away from the event loop.
    async fn write(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let store = self.clone();
        blocking(move || {
            let _timer = metrics::FLUSH_SECONDS.start_timer();
            let transaction = begin_write(&store.0.database)?;
            change(&transaction)?;
            Ok(transaction.commit()?)
        })
        .await
    }

    /// Durably replaces the record `key`, or removes it.
    async fn set_record(
        &self,
        key: &'static str,
        record: Option<impl Message + 'static>,
    ) -> Result<()> {
        self.write(move |transaction| match record {
            Some(record) => write_record(transaction, key, &record),
            None => Ok(transaction.open_table(RECORDS)?.remove(key).map(drop)?),
        })
        .await
    }

    fn entries(&self, range: impl RangeBounds<u64>, enough_bytes: usize) -> Result<Vec<Entry>> {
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
    pub fn lost_entry(&self) -> Result<Option<LogId>> {
        Ok(self.record::<proto::LogId>(LOST_ENTRY)?.map(Into::into))
    }

    pub async fn set_lost_entry(&self, entry: Option<LogId>) -> Result<()> {
        self.set_record(LOST_ENTRY, entry.map(proto::LogId::from)).await
    }

    /// Where the log begins and ends.
    pub fn log_state(&self) -> Result<LogState<Types>> {
        let log = self.0.database.begin_read()?.open_table(LOG)?;
        let last = log.last()?.map(|(_, value)| decode::<proto::Entry>(value.value()));
        let last = last.transpose()?.and_then(|entry| entry.id);
        let purged = self.record::<proto::LogId>("purged")?;
        Ok(LogState {
            last_purged_log_id: purged.map(Into::into),
            last_log_id: last.or(purged).map(Into::into),
        })
    }

    /// Whether [`Reset::Blank`] created the store, so that it must rejoin an existing group.
    pub fn is_for_rejoining(&self) -> bool {
        !matches!(self.record::<proto::Blank>(REJOINING), Ok(None))
    }

    /// Whether the store was restored from a backup, and a listed master has yet to join.
    pub fn is_adding_peers(&self) -> bool {
        self.record::<proto::Blank>(ADDING_PEERS).is_ok_and(|record| record.is_some())
    }

    pub async fn finish_adding_peers(&self) -> Result<()> {
        self.set_record(ADDING_PEERS, None::<proto::Blank>).await
    }
}

/// Uses two-phase commit. A one-phase commit survives a torn write too, since redb then falls back
/// to the previous commit. But after a crash redb also falls back when a finished commit is
/// damaged, and the master would silently lose a vote or entries that it has acknowledged. With two
/// phases that damage is an error.
fn begin_write(database: &Database) -> Result<WriteTransaction> {
    let mut transaction = database.begin_write()?;
    transaction.set_two_phase_commit(true);
    Ok(transaction)
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}

/// Makes the directory if need be, and locks it.
fn lock_directory(directory: &Path) -> Result<File> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let lock = File::open(directory)?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => StoreError::InUse,
        TryLockError::Error(error) => error.into(),
    })?;
    Ok(lock)
}

/// Builds the file under another name, so that a crash never leaves half a store.
fn create(
    path: &Path,
    owner: &str,
    id: StoreId,
    level: Level,
    fill: impl FnOnce(&WriteTransaction) -> Result<()>,
) -> Result<()> {
    let temporary = path.with_extension("new");
    File::create(&temporary)?;
    let database = Database::create(&temporary)?;
    let transaction = begin_write(&database)?;
    write_identity(&transaction, "magic", MAGIC)?;
    write_identity(&transaction, "version", level)?;
    write_identity(&transaction, "owner", owner)?;
    write_identity(&transaction, "id", format!("{id:016x}"))?;
    transaction.open_table(RECORDS)?;
    transaction.open_table(LOG)?;
    transaction.open_table(SNAPSHOT)?;
    fill(&transaction)?;
    transaction.commit()?;
    drop(database);
    fs::rename(&temporary, path)?;
    // The directory may be as new as the file.
    for directory in fs::canonicalize(path)?.ancestors().skip(1).take(2) {
        File::open(directory)?.sync_all()?;
    }
    Ok(())
}

fn write_identity(transaction: &WriteTransaction, key: &str, value: impl ToString) -> Result<()> {
    Ok(transaction.open_table(IDENTITY)?.insert(key, value.to_string().as_str()).map(drop)?)
}

fn check_identity(database: &Database, owner: &str) -> Result<(StoreId, Level)> {
    let table = database.begin_read()?.open_table(IDENTITY).map_err(|_| StoreError::Foreign)?;
    let field = |key: &str| -> Result<String> {
        Ok(table.get(key)?.ok_or(StoreError::Foreign)?.value().to_owned())
    };
    if field("magic")? != MAGIC {
        return Err(StoreError::Foreign);
    }
    let version = field("version")?;
    let level = version.parse().ok().map(Level).filter(|&level| Levels::SUPPORTED.contains(level));
    let level = level.ok_or(StoreError::Version(version))?;
    if field("owner")? != owner {
        return Err(StoreError::Owner(field("owner")?));
    }
    let id = StoreId::from_str_radix(&field("id")?, 16);
    Ok((id.map_err(|_| StoreError::Damaged("its id".into()))?, level))
}

fn append_crc(mut bytes: Vec<u8>) -> Vec<u8> {
    let crc = crc32c(&bytes);
    bytes.extend(crc.to_le_bytes());
    bytes
}

fn verify_crc(value: &[u8]) -> Result<&[u8]> {
    match value.split_last_chunk() {
        Some((bytes, crc)) if crc32c(bytes) == u32::from_le_bytes(*crc) => Ok(bytes),
        _ => Err(StoreError::Damaged("a checksum does not match".into())),
    }
}

fn decode<M: Message + Default>(value: &[u8]) -> Result<M> {
    M::decode(verify_crc(value)?).map_err(|error| StoreError::Damaged(error.to_string()))
}

fn read_record<M: Message + Default>(
    records: &impl ReadableTable<&'static str, &'static [u8]>,
    key: &str,
) -> Result<Option<M>> {
    records.get(key)?.map(|value| decode(value.value())).transpose()
}

fn write_record(transaction: &WriteTransaction, key: &str, record: &impl Message) -> Result<()> {
    transaction.open_table(RECORDS)?.insert(key, append_crc(record.encode_to_vec()).as_slice())?;
    Ok(())
}
