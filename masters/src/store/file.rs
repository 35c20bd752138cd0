//! The database's file, with a checksum in memory for each page that has been read or written.
//!
//! redb verifies every live page when it opens the file, and trusts all later reads. A page that is
//! corrupted after that would lead redb to wrong records, or to a panic.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, ErrorKind},
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, OnceLock},
};

use cairn_protocol::crc32c;
use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

const PAGE: usize = 4096;
const PAGE_BYTES: u64 = PAGE as u64;

/// The file's first I/O error. redb reports the cause only to the call that hit the error.
pub type FirstError = Arc<OnceLock<(ErrorKind, String)>>;

/// A redb backend that verifies each page that it reads. It takes no file lock, since the store has
/// locked the directory.
#[derive(Debug)]
pub struct CheckedFile {
    file: File,
    /// By page number.
    checksums: Mutex<BTreeMap<u64, u32>>,
    first_error: FirstError,
}

/// The number and checksum of each page that `bytes` at `offset` cover whole.
fn whole_pages(offset: u64, bytes: &[u8]) -> Vec<(u64, u32)> {
    let first = offset.div_ceil(PAGE_BYTES);
    let skipped = usize::try_from(first * PAGE_BYTES - offset).expect("less than a page");
    (first..).zip(bytes.get(skipped..).unwrap_or_default().chunks_exact(PAGE).map(crc32c)).collect()
}

impl CheckedFile {
    pub fn open(path: &Path) -> io::Result<(Self, FirstError)> {
        let file = File::options().read(true).write(true).open(path)?;
        // redb would turn an empty file into a new database.
        if file.metadata()?.len() == 0 {
            return Err(io::Error::new(ErrorKind::InvalidData, "it is empty"));
        }
        let first_error = FirstError::default();
        let checksums = Mutex::default();
        Ok((Self { file, checksums, first_error: first_error.clone() }, first_error))
    }

    fn record_error<T>(&self, result: io::Result<T>) -> Result<T, BackendError> {
        result.map_err(|error| {
            self.first_error.get_or_init(|| (error.kind(), error.to_string()));
            error.into()
        })
    }

    fn verify(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (pages, mut known) = (whole_pages(offset, bytes), self.checksums.lock());
        match pages.into_iter().find(|&(page, crc)| *known.entry(page).or_insert(crc) != crc) {
            None => Ok(()),
            Some((page, _)) => {
                Err(io::Error::new(ErrorKind::InvalidData, format!("page {page} has changed")))
            }
        }
    }
}

impl StorageBackend for CheckedFile {
    fn len(&self) -> Result<u64, BackendError> {
        self.record_error(self.file.metadata().map(|file| file.len()))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.record_error(
            self.file.read_exact_at(out, offset).and_then(|()| self.verify(offset, out)),
        )
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.checksums.lock().split_off(&(len / PAGE_BYTES));
        self.record_error(self.file.set_len(len))
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.record_error(self.file.sync_data())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        self.record_error(self.file.write_all_at(data, offset))?;
        let (pages, mut known) = (whole_pages(offset, data), self.checksums.lock());
        // Only the header is written in part, and that is not read again.
        let last_byte = (offset + data.len() as u64).saturating_sub(1);
        for edge in [offset, last_byte] {
            known.remove(&(edge / PAGE_BYTES));
        }
        known.extend(pages);
        Ok(())
    }
}
