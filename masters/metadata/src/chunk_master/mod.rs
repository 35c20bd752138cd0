//! The ChunkMaster: disks, chunks, placement, space and repair.
//!
//! [`ChunkTable`] is the replicated half. [`ChunkMonitor`] is what a leader learns from reports, in
//! four parts that keep their own state: [`disks`], [`reports`], [`work`] and [`backlog`]. The
//! decisions themselves are the pure functions of [`placement`] and [`diagnosis`].

mod accounts;
mod backlog;
pub mod diagnosis;
pub mod disks;
pub mod domains;
mod examiner;
pub mod headroom;
mod inspector;
mod monitor;
pub mod placement;
mod repair;
pub mod replica;
mod reports;
pub mod siblings;
mod space;
mod table;
mod work;

pub use monitor::ChunkMonitor;
#[cfg(test)]
pub use repair::DiskFill;
pub use repair::RepairPlanner;
pub use space::{ReserveTier, Space};
pub use table::{Chunk, ChunkTable};
