//! Chunks on a raw device or one big file, with their own allocator and crash-safe metadata.
//!
//! This crate owns a disk's identity, its space and what is known of each chunk's length. It must
//! not know what a chunk holds, nor that other disks exist. `docs/internals/ussfs.md` gives the format.
//!
//! One thread owns a mounted disk. A change takes effect in memory at once, and joins a single
//! queue of writes and journal records that become durable in order, a batch at a time. Other threads
//! can read what is durable through a [`DiskReader`].

mod background;
mod chunk;
mod commit;
mod error;
mod extents;
mod fs;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod growth;
mod journal;
mod metrics;
mod mount;
mod offline;
mod options;
mod page;
mod pending;
mod prealloc;
mod probe;
mod read;
mod read_errors;
mod reader;
mod record;
mod state;
mod superblock;
#[cfg(test)]
mod tests;
mod write_ahead;
mod writes;

pub use chunk::{ChunkInfo, ChunkState};
pub use error::{Error, MountError, MountFailure};
pub use fs::{AppendHandle, Ussfs};
pub use metrics::register as register_metrics;
pub use offline::{DiskContents, OfflineDisk};
pub use options::Options;
pub use probe::{DiskIdentity, IDENTITY_BYTES};
pub use reader::{ChunkMap, DiskReader, ReaderHandle};
pub use state::DiskStatus;

/// The largest supported physical block, and so the largest write alignment of a chunk.
pub const ALIGNMENT_MAX_BYTES: u32 = 64 << 10;
