//! What Cairn's parts agree on: identifiers, the layout of volumes and of stored units, the
//! fabric's messages and the masters' API.
//!
//! It does no I/O and knows no server.

pub mod archive;
pub mod code;
pub mod control;
mod fixed;
mod geometry;
mod heartbeat_pace;
mod ids;
mod level;
pub mod names;
pub mod stats;
pub mod unit;
pub mod users;
pub mod wire;

pub use cairn_crc::crc32c;
pub use geometry::{Geometry, GeometryError, Piece};
pub use heartbeat_pace::HeartbeatPace;
pub use ids::{ChunkId, ClusterId, DiskId, Endpoint, Epoch, SegmentId, SnapshotId, VolumeId};
pub use level::{KnownLevel, Level, LevelTooLow, Levels};

/// The messages of `proto/`.
#[allow(clippy::large_enum_variant)]
pub mod pb {
    include!(concat!(env!("OUT_DIR"), "/cairn.v1.rs"));
}

/// The unit of addressing and of checksums.
pub const BLOCK_BYTES: usize = 4096;

/// No chunk is longer. An index entry has room for no larger offset.
pub const CHUNK_MAX_BYTES: u32 = 64 << 20;

/// The bits of an identifier or epoch from here up are the incarnation of the masters that issued
/// it.
pub const INCARNATION_SHIFT: u32 = 48;

/// The release, as nodes report it.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
