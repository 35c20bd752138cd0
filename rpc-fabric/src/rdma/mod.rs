//! The RDMA fast path, and a process's NICs.

mod background;
mod channel;
mod credits;
mod message;
mod nic;
mod parts;
#[cfg(test)]
mod pinned;
mod pull;
mod read_budget;
mod self_test;
#[cfg(feature = "simulation")]
pub(crate) mod sim;
#[cfg(test)]
mod tests;
mod thread_nic;

pub(crate) use channel::LocalQp;
#[cfg(any(test, fuzzing))]
pub(crate) use message::fuzz_message;
pub(crate) use nic::CLIENT_REASON;
pub use nic::{CheckResult, NicStatus, Rdma, qualify};
pub(crate) use thread_nic::ThreadPort;
