//! Why a disk does not mount, and why a request fails.

use std::{io, path::PathBuf};

use cairn_protocol::{ClusterId, Epoch};
use cairn_reactor::disk::OpenError;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request to a mounted disk failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the request is misaligned, out of range or at odds with the chunk")]
    Invalid,
    #[error("the disk has no such chunk")]
    NoSuchChunk,
    #[error("the chunk has the later epoch {0}")]
    StaleEpoch(Epoch),
    #[error("the chunk takes no more appends")]
    Closed,
    #[error("the append does not begin at the chunk's end")]
    OutOfOrder,
    #[error("the disk is full")]
    NoSpace,
    #[error("the device cannot read the range")]
    Unreadable,
    #[error("the disk has been retired")]
    Retired,
}

/// Why a disk was not mounted.
#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error("the disk {path:?} {failure}")]
    Failed { path: PathBuf, failure: MountFailure },
}

/// What is wrong with a disk that could be opened.
#[derive(Debug, thiserror::Error)]
pub enum MountFailure {
    #[error(
        "belongs to cluster {found}, not to {expected}; check the path and the masters' addresses"
    )]
    OtherCluster { found: ClusterId, expected: ClusterId },
    /// This may be the system disk under another name, so the message does not suggest formatting.
    #[error(
        "holds {0} and was left untouched; check the path, since names such as /dev/sdb can change \
         at a reboot, unlike those in /dev/disk/by-id"
    )]
    Occupied(&'static str),
    #[error("is blank; reload the node to have it formatted")]
    Blank,
    #[error(
        "has shrunk to {size_bytes} bytes from at least {needed_bytes}, and was left untouched; \
         give it back its size and contents, or replace it"
    )]
    Shrunk { size_bytes: u64, needed_bytes: u64 },
    #[error("has USSFS format version {0}, which this release does not know; upgrade this node")]
    UnknownVersion(u32),
    #[error("holds a kind of chunk or record that this release does not know; upgrade this node")]
    UnknownRecord,
    #[error("is too small: it has {size_bytes} bytes and needs at least {needed_bytes}")]
    TooSmall { size_bytes: u64, needed_bytes: u64 },
    #[error("cannot be used: {0}")]
    Geometry(String),
    #[error(
        "has damaged metadata ({0}); replace it, or if `cairn status` shows no data that needs \
         it, run `cairn disk format --force` on it"
    )]
    Damaged(&'static str),
    #[error("failed a request: {0}; check the device and the free space under it")]
    Io(#[from] io::Error),
}

impl MountError {
    /// Whether the disk has broken, as opposed to being one that should not have been configured.
    pub fn is_fault(&self) -> bool {
        match self {
            Self::Open(OpenError::Io { cause, .. }) => {
                const EIO: i32 = 5;
                const ENXIO: i32 = 6;
                matches!(cause.raw_os_error(), Some(EIO | ENXIO))
            }
            Self::Open(OpenError::Nvme { broken, .. }) => *broken,
            Self::Open(_) => false,
            Self::Failed { failure, .. } => {
                use MountFailure::{Damaged, Io, Shrunk};
                matches!(failure, Damaged(_) | Shrunk { .. } | Io(_))
            }
        }
    }
}

/// Whether the device lacks space, which does not count as a fault of the device.
pub(crate) fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
