//! The errors of all calls.

use std::io;

use cairn_protocol::{control::MasterError, names::BadName};

use crate::transfer::{Container, StreamError};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The text may quote the cluster or a file, so escape it for a terminal.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Masters(#[from] MasterError),
    #[error(transparent)]
    Client(#[from] cairn_client::Error),
    #[error(transparent)]
    Reactor(#[from] cairn_reactor::StartError),
    /// The caller's reader, writer or file failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Stream(#[from] StreamError),
    #[error(transparent)]
    Container(#[from] Container),
    #[error(transparent)]
    Name(#[from] BadName),
    /// The arguments contradict each other, or the input.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// Something that exists, or that another caller did, is in the way.
    #[error("{0}")]
    Conflict(String),
    /// The cluster did not answer, and the call may have taken effect.
    #[error("{0}")]
    OutcomeUnknown(String),
    /// An incremental stream needs a volume or a snapshot that the cluster lacks.
    #[error("{0}; import the earlier streams first, beginning with one exported with --stream")]
    MissingBase(String),
    #[error("it has been imported already")]
    AlreadyImported,
    #[error(
        "the volume has changed since {0}; to discard those changes, run `cairn snapshot rollback \
         {0}`"
    )]
    ChangedSince(String),
    #[error("cannot read at {0}: {1}")]
    Read(u64, cairn_client::Error),
    #[error("the volume is whole but lacks its snapshot; delete {0} and try again: {1}")]
    MissingSnapshot(String, Box<Error>),
    #[error("interrupted")]
    Cancelled,
}

/// `error`, with the `action` that failed.
pub(crate) fn io_error(action: &str, error: io::Error) -> Error {
    io::Error::new(error.kind(), format!("{action}: {error}")).into()
}

/// Unless `$condition` holds, returns the [`Error`] variant `$kind` with a formatted text.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $text:literal) => {
        if !$condition {
            return Err($crate::Error::$kind(format!($text)));
        }
    };
}
pub(crate) use ensure;
