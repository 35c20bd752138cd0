//! The ChunkMaster: disks, chunks, placement, space and repair.
//!
//! [`ChunkTable`] is the replicated half, and [`ChunkMonitor`] is what a leader learns from
//! reports. The decisions themselves are the pure functions of [`placement`] and [`diagnosis`].

mod backlog;
pub mod diagnosis;
pub mod domains;
pub mod headroom;
mod last_copies;
mod monitor;
pub mod placement;
mod repair;
pub mod siblings;
mod space;
mod table;
mod volume_space;
mod work;

pub use monitor::ChunkMonitor;
#[cfg(test)]
pub use repair::DiskFill;
pub use space::ReserveTier;
pub use table::{Chunk, ChunkTable};
pub use work::WorkItem;
