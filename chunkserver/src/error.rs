//! The errors of starting a ChunkServer and of mounting its disks.

use std::path::PathBuf;

use cairn_protocol::DiskId;
use cairn_ussfs::MountError;

/// Why a ChunkServer did not start, or does not use a disk.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a repair rate must be above zero")]
    ZeroRate,
    #[error(transparent)]
    Mount(#[from] MountError),
    #[error(
        "the disk {0:?} has an archive of version {1}, which this release does not know; upgrade \
         this node"
    )]
    ArchiveVersion(PathBuf, u32),
    #[error(
        "{0:?} is a copy of disk {1}, which is mounted from another path; list only one of them, and \
         restart the node to change from one to the other"
    )]
    Copy(PathBuf, DiskId),
}

impl Error {
    /// Whether a disk has broken, as opposed to being one that should not have been configured.
    pub fn is_fault(&self) -> bool {
        matches!(self, Self::Mount(error) if error.is_fault())
    }
}
