//! Administration of a cluster, and export and import of volumes, as blocking calls.
//!
//! [`Admin::call`] makes any single request to the masters. The modules hold the work that takes
//! several, and this crate owns the format of backup streams. It must not know where the masters
//! are, how they are reached, or how results are shown, and it decides nothing for the cluster.

pub mod cluster;
mod connection;
mod error;
pub mod link;
mod observer;
#[cfg(test)]
mod tests;
pub mod transfer;
pub mod upgrade;
pub mod volume;

pub use connection::{Admin, DataPath, token};
pub use error::{Error, Result};
pub use observer::{Notice, Observer, Progress, Stage, unless_cancelled};
pub use tokio_util::sync::CancellationToken;
