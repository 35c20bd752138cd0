//! The ChunkMaster: disks, chunks, placement, space and repair.
//!
//! [`ChunkTable`] is the replicated half, and [`ChunkMonitor`] is what a leader learns from
//! reports. The decisions themselves are the pure functions of [`placement`] and [`diagnosis`].

mod backlog;
mod cases;
pub mod domains;
pub mod headroom;
mod holdings;
pub mod kin;
mod last_copies;
mod monitor;
pub mod placement;
mod repair;
mod space;
mod table;
pub mod verdict;

pub use cases::Case;
pub use monitor::Monitor;
#[cfg(test)]
pub use repair::Fill;
pub use space::Tier;
pub use table::{Chunk, ChunkTable};
