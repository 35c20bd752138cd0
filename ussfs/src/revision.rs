//! A disk's revision, which tells it from a stale disk clone, and raising the superblocks' version.

use std::sync::atomic::Ordering::Relaxed;

use crate::error::is_out_of_space;
use crate::mount::sync_superblocks;
use crate::superblock::NEWEST_VERSION;
use crate::{Error, Ussfs};

impl Ussfs {
    /// Records `revision` after every change so far, unless the disk has a later one. From the
    /// first call on, release 0.1.0 refuses the disk.
    pub async fn set_revision(&self, revision: u64) -> Result<(), Error> {
        self.raise_version().await?;
        {
            let state = &mut *self.state()?;
            if revision <= state.table.revision {
                return Ok(());
            }
            state.table.revision = revision;
            state.records.revision(revision, state.table.scrub_cursor);
            self.shared.enqueue(state);
            self.shared.status.changed.store(false, Relaxed);
        }
        self.sync().await?;
        self.shared.status.revision.fetch_max(revision, Relaxed);
        Ok(())
    }

    pub(crate) async fn raise_version(&self) -> Result<(), Error> {
        let mut version = self.shared.version.lock().await;
        if *version < NEWEST_VERSION && !self.write_superblocks(NEWEST_VERSION).await {
            return self.shared.require_working().and(Err(Error::NoSpace));
        }
        *version = NEWEST_VERSION;
        Ok(())
    }

    /// Returns whether both superblocks are durable. The caller holds the lock on the version.
    pub(crate) async fn write_superblocks(&self, version: u32) -> bool {
        let mut superblock = self.shared.superblock;
        superblock.version = version;
        match sync_superblocks(&self.shared.disk, &superblock).await {
            Err(error) if is_out_of_space(&error) => self.shared.note_out_of_space(),
            Err(error) => self.shared.retire(format!("a superblock cannot be written: {error}")),
            Ok(()) => return true,
        }
        false
    }
}
