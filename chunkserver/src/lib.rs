//! The ChunkServer: replicas of chunks on a node's disks, served over the fabric.
//!
//! This crate owns checking what is stored, scheduling, fencing, scrubbing and repair, and reports
//! to the masters what its disks hold. It stores the masters' archive without interpreting it. It
//! must not know what a segment or a volume is, and it never decides where a replica belongs or how
//! long a chunk is.
//!
//! Each disk belongs to one worker. Workers share only the list of disks, the heartbeat state and
//! the rate limits of repair and scrub. A serving disk has these parts, and each uses only those of
//! the later lines:
//!
//! - `DiskService` answers requests, and `TaskRunner` runs the masters' tasks.
//! - `Appender`, `Repairer` and `Scrubber` write, repair and verify replicas.
//! - `ChunkStore` has the USSFS, the scheduler, the chunks' locks and the queue of repairs.
//!
//! A worker that has no disk is a reader of another's: its `ReadService` answers small reads from
//! the device, and forwards the others.

mod appends;
mod archive;
mod assignment;
mod config;
mod dispatch;
mod error;
mod foreign;
mod heartbeat;
mod heartbeat_state;
mod metrics;
mod node;
mod offline;
mod rate_limit;
mod read_service;
mod readers;
mod refusals;
mod repair;
mod repair_queue;
mod replica_tasks;
mod requests;
mod schedule;
mod scrub;
mod server;
mod slots;
mod store;
#[cfg(test)]
mod tests;
mod throttle;
mod verify;
mod worker;

pub use config::Config;
pub use error::Error;
pub use offline::count_bad_blocks;
pub use server::ChunkServer;
