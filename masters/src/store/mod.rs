//! A master's directory: one redb file with its identity, vote, log and newest snapshot.
//!
//! redb verifies its checksums only when the file is opened, so [`file`] checks what is read later.
//! Each value in the tables `log`, `snapshot` and `records` also ends in its CRC32C.

mod file;
mod log;
mod machine;
mod offline;
mod reset;
mod shared;
mod snapshot;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use cairn_protocol::{KnownLevel, Level, Levels, crc32c};
pub use machine::StateMachine;
use prost::Message;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
pub use reset::Reset;
pub use shared::SharedState;
use tokio::sync::{Notify, watch};

use self::file::{CheckedFile, FirstError};
use crate::{codec::StoreId, metrics};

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

impl From<crate::codec::Malformed> for StoreError {
    fn from(error: crate::codec::Malformed) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl From<StoreError> for openraft::StorageError<StoreId> {
    fn from(error: StoreError) -> Self {
        openraft::StorageIOError::write(openraft::AnyError::error(error)).into()
    }
}

/// A master's durable Raft state: its identity, vote, log and snapshot. Clones share the database.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    database: Database,
    file_error: FirstError,
    id: StoreId,
    level: KnownLevel,
    /// The last index in the snapshot that is on disk.
    snapshot_index: watch::Sender<Option<u64>>,
    /// The length of that snapshot.
    snapshot_bytes: AtomicU64,
    /// Held while a snapshot is being stored.
    saving: tokio::sync::Mutex<()>,
    /// The log has grown enough for another snapshot.
    snapshot_due: Notify,
    /// A leader has sent a snapshot since the store was opened.
    received_snapshot: AtomicBool,
    _lock: File,
}

impl Store {
    /// Opens the store of the master `owner`, or makes an empty one under a new identifier.
    pub fn open(directory: &Path, owner: &str) -> Result<Self, StoreError> {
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
        Ok(Self(Arc::new(Inner {
            database,
            file_error,
            id,
            level,
            snapshot_index: watch::Sender::new(None),
            snapshot_bytes: AtomicU64::new(0),
            saving: tokio::sync::Mutex::new(()),
            snapshot_due: Notify::new(),
            received_snapshot: AtomicBool::new(false),
            _lock: lock,
        })))
    }

    pub fn id(&self) -> StoreId {
        self.0.id
    }

    /// The file's first I/O error, after which the store fails every call.
    pub fn failure(&self) -> Option<StoreError> {
        let (kind, message) = self.0.file_error.get()?;
        Some(StoreError::of_file(io::Error::new(*kind, message.clone())))
    }

    /// The length of the newest snapshot.
    pub fn snapshot_bytes(&self) -> u64 {
        self.0.snapshot_bytes.load(Ordering::Relaxed)
    }

    /// The level that a release must support to open the store.
    pub fn level(&self) -> Level {
        self.0.level.get()
    }

    /// From now on, a release that does not support `level` refuses the store.
    async fn raise_level(&self, level: Level) -> Result<(), StoreError> {
        if level > self.level() {
            self.write(move |transaction| {
                transaction.open_table(IDENTITY)?.insert("version", level.to_string().as_str())?;
                Ok(())
            })
            .await?;
            self.0.level.raise(level);
        }
        Ok(())
    }

    fn record<M: Message + Default>(&self, key: &str) -> Result<Option<M>, StoreError> {
        read_record(&self.0.database.begin_read()?.open_table(RECORDS)?, key)
    }

    /// Commits `change` durably, away from the event loop.
    async fn write(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<(), StoreError> + Send + 'static,
    ) -> Result<(), StoreError> {
        let store = self.clone();
        blocking(move || {
            let _timer = metrics::FLUSH_SECONDS.start_timer();
            let transaction = begin_write(&store.0.database)?;
            change(&transaction)?;
            Ok(transaction.commit()?)
        })
        .await
    }

    /// openraft purges the log while it is still installing the snapshot that replaces it. A crash
    /// between the two would leave neither, so the purge waits.
    async fn await_snapshot_of(&self, index: u64) {
        if self.0.received_snapshot.load(Ordering::Relaxed) {
            let mut stored = self.0.snapshot_index.subscribe();
            stored.wait_for(|last| *last >= Some(index)).await.expect("self holds the sender");
        }
    }
}

/// Uses two-phase commit. A one-phase commit survives a torn write too, since redb then falls back
/// to the previous commit. But after a crash redb also falls back when a finished commit is
/// damaged, and the master would silently lose a vote or entries that it has acknowledged. With two
/// phases that damage is an error.
fn begin_write(database: &Database) -> Result<WriteTransaction, StoreError> {
    let mut transaction = database.begin_write()?;
    transaction.set_two_phase_commit(true);
    Ok(transaction)
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}

/// Makes the directory if need be, and locks it.
fn lock_directory(directory: &Path) -> Result<File, StoreError> {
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
    fill: impl FnOnce(&WriteTransaction) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    let temporary: PathBuf = path.with_extension("new");
    File::create(&temporary)?;
    let database = Database::create(&temporary)?;
    let transaction = begin_write(&database)?;
    let id = format!("{id:016x}");
    for (key, value) in
        [("magic", MAGIC), ("version", &level.to_string()), ("owner", owner), ("id", &id)]
    {
        transaction.open_table(IDENTITY)?.insert(key, value)?;
    }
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

fn check_identity(database: &Database, owner: &str) -> Result<(StoreId, Level), StoreError> {
    let table = database.begin_read()?.open_table(IDENTITY).map_err(|_| StoreError::Foreign)?;
    let field = |key: &str| -> Result<String, StoreError> {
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

fn verify_crc(value: &[u8]) -> Result<&[u8], StoreError> {
    match value.split_last_chunk() {
        Some((bytes, crc)) if crc32c(bytes) == u32::from_le_bytes(*crc) => Ok(bytes),
        _ => Err(StoreError::Damaged("a checksum does not match".into())),
    }
}

fn decode<M: Message + Default>(value: &[u8]) -> Result<M, StoreError> {
    M::decode(verify_crc(value)?).map_err(|error| StoreError::Damaged(error.to_string()))
}

fn read_record<M: Message + Default>(
    records: &impl ReadableTable<&'static str, &'static [u8]>,
    key: &str,
) -> Result<Option<M>, StoreError> {
    records.get(key)?.map(|value| decode(value.value())).transpose()
}

fn write_record(
    transaction: &WriteTransaction,
    key: &str,
    record: &impl Message,
) -> Result<(), StoreError> {
    transaction.open_table(RECORDS)?.insert(key, append_crc(record.encode_to_vec()).as_slice())?;
    Ok(())
}
