//! Why a master stops, and why it fails a call.

use std::path::PathBuf;

use cairn_protocol::{control::Code, pb};

use crate::{Config, StoreError};

/// What a gRPC method returns.
pub type GrpcResult<T> = Result<tonic::Response<T>, tonic::Status>;

/// Why a master stopped, or did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the master's directory {directory:?}: {cause}")]
    Store { directory: PathBuf, cause: StoreError },
    #[error("the master cannot go on: {0}")]
    Raft(String),
    #[error("the master's gRPC service failed: {0}")]
    Service(tonic::transport::Error),
    /// Not a failure: the caller must open the master again at once.
    #[error("the master sets its store aside, and starts again")]
    Restart,
}

impl Error {
    pub(crate) fn store(config: &Config, cause: StoreError) -> Self {
        Self::Store { directory: config.directory.clone(), cause }
    }

    /// Whether freeing space on the file system cures the error.
    pub fn is_out_of_space(&self) -> bool {
        matches!(self, Self::Store { cause: StoreError::Full, .. })
    }

    /// Whether the configuration or the release does not match the directory.
    pub fn is_mismatch(&self) -> bool {
        use StoreError::{Foreign, InUse, Owner, Version};
        matches!(self, Self::Store { cause: Foreign | InUse | Owner(_) | Version(_), .. })
    }
}

pub fn failure(code: Code, message: impl ToString) -> pb::Failure {
    pb::Failure { code: code.into(), message: message.to_string(), leader: String::new() }
}

pub fn unavailable(error: impl ToString) -> tonic::Status {
    tonic::Status::unavailable(error.to_string())
}
