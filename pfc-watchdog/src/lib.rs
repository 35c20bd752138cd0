//! Watches a node's RDMA ports for PFC storms, retransmissions and drifting settings.
//!
//! This crate owns the drivers' names for their counters, the code that reads them, and the
//! decisions based on them. It must not know what a link is: it acts through [`Links`]. It blocks,
//! so it belongs on a thread of its own.

mod config;
mod counters;
mod dcb;
mod drift;
mod ethtool;
mod inspect;
mod metrics;
mod priority;
mod storm;
mod sysfs;
#[cfg(test)]
mod tests;
mod vlan;
mod watchdog;

pub use config::{Config, Expected, Response};
pub use inspect::{Pfc, Port, ports};
pub use priority::{Marking, Qos, Vendor};
pub use watchdog::{Links, Watchdog};
