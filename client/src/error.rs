//! The errors that the client returns instead of retrying.

use cairn_protocol::{control::MasterError, names::BadName};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A permanent failure, or the failure of a call that needs the masters.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("there is no volume {0:?}; `cairn volume list` shows those that exist")]
    NoSuchVolume(String),
    #[error("there is no snapshot {0:?}; `cairn snapshot list` shows those that exist")]
    NoSuchSnapshot(String),
    #[error("the volume has been deleted")]
    Deleted,
    /// The masters' message, which names the holder.
    #[error("{0}")]
    InUse(String),
    #[error("the volume is not attached; attach it before changing it")]
    NotAttached,
    #[error("the attachment was ended or preempted; attach the volume again to use it")]
    Detached,
    #[error("it is read-only; clone a snapshot, or use a credential that may change the volume")]
    ReadOnly,
    #[error("{length_bytes} bytes at {offset_bytes} do not fit in a volume of {size_bytes} bytes")]
    OutOfRange { offset_bytes: u64, length_bytes: u64, size_bytes: u64 },
    #[error("the cluster is full; trim or delete data, or add disks")]
    NoSpace,
    #[error("no good copy of the data is left; `cairn status` says more")]
    Lost,
    #[error("{0}")]
    Invalid(String),
    #[error("the snapshot was abandoned, as {0}; check `cairn status` and try again")]
    SnapshotAbandoned(String),
    /// Never the result of I/O.
    #[error("the masters are unreachable: {0}")]
    MastersUnreachable(String),
    /// Any other refusal by the masters.
    #[error(transparent)]
    Refused(MasterError),
}

impl Error {
    /// Whether the masters could not answer, so that the same call may succeed later.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Refused(refusal) => refusal.is_transient(),
            other => matches!(other, Self::MastersUnreachable(_)),
        }
    }
}

impl From<MasterError> for Error {
    fn from(error: MasterError) -> Self {
        use cairn_protocol::control::Code;
        match error {
            MasterError::Unreachable(cause) => Self::MastersUnreachable(cause),
            MasterError::Refused { code: Code::InUse, message } => Self::InUse(message),
            refused => Self::Refused(refused),
        }
    }
}

impl From<BadName> for Error {
    fn from(error: BadName) -> Self {
        Self::Invalid(error.to_string())
    }
}
