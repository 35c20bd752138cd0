//! The error of decoding log records or a checkpoint.

/// Stored bytes that pass their checksums, and still cannot be understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("a {0} has format version {1}, which this release cannot read; upgrade this node")]
    Version(&'static str, u32),
    #[error("a {0} is malformed")]
    Malformed(&'static str),
}
