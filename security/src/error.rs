//! The error of reading, writing and issuing credentials.

use std::{io, path::PathBuf};

/// Why a credential or an authority cannot be used. No message contains key material.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {0:?}: {1}")]
    Read(PathBuf, io::Error),
    #[error("cannot read {0:?}: permission denied; run this as a user who may read it")]
    Forbidden(PathBuf),
    #[error("cannot write {0:?}: {1}")]
    Write(PathBuf, io::Error),
    #[error("the key {0:?} is open to every user of this machine; run `chmod o-rwx` on it")]
    Exposed(PathBuf),
    #[error("{0:?} {1}")]
    Unusable(PathBuf, String),
    #[error("cannot make a certificate: {0}")]
    Issue(String),
}
