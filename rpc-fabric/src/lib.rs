//! Pipelined calls between reactor threads, of one process or of different nodes.
//!
//! This crate owns framing, connections, timeouts and the limits on how much memory a peer can make
//! a node use. It must not know what a request does, and it never delivers a request twice.
//!
//! A calling thread has a *link* to each endpoint that it calls. The link opens a *channel*, which
//! carries frames in both directions. At the far end a *session* hands each request to the handler
//! of the thread that it names, which on a shared link may be another thread. A channel to another
//! process is a *fail-over connection*: TCP, and optionally a *fast path* of RDMA or shared memory.

mod channel;
mod config;
mod fabric;
mod failover;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod link;
mod link_list;
mod listener;
mod metrics;
mod node;
#[cfg(test)]
mod pinned;
mod policy;
mod rdma;
mod reports;
mod session;
mod shm;
mod signal;
pub mod tls;
mod trust;
mod units;
mod verbs;

pub use config::{Config, Probing, RdmaConfig, Sharing};
pub use fabric::Fabric;
pub use frame::{SharedBody, SplitAppend};
pub use link::{Call, CallError};
pub use link_list::{LinkReport, Transport};
pub use metrics::count_layout_copy;
pub use node::FabricNode;
pub use policy::{OPERATOR_REASON, TransportPolicy, keeps_on_tcp};
#[cfg(feature = "simulation")]
pub use rdma::sim::{Packet, PacketEffect, RoceFault, SimRoce};
pub use rdma::{CheckResult, NicStatus, Rdma, qualify};
pub use reports::ReportBuffer;
pub use session::Incoming;
pub use trust::{follow_trust, learn_trust};
pub use units::Units;
