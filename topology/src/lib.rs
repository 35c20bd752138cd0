//! How many reactor threads a daemon runs, and on which NUMA nodes.
//!
//! This crate owns reading a [`Machine`] and its devices' nodes from sysfs, and the pure function
//! that makes a [`ThreadPlan`] of them. It must not know the configuration's syntax, and it starts
//! and binds nothing. What cannot be read counts as unknown, and is never an error.

mod cgroup;
mod devices;
mod files;
mod machine;
mod plan;
#[cfg(test)]
mod tests;

pub use devices::{node_of_disk, nodes_of_address};
pub use machine::Machine;
pub use plan::{Demand, POOL_BYTES_PER_THREAD, ThreadPlan};
