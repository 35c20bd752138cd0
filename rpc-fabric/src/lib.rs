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
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod journal;
mod link;
mod listener;
mod metrics;
mod node;
#[cfg(test)]
mod pinned;
mod rdma;
mod session;
mod shm;
mod signal;
mod survey;
mod switchboard;
pub mod tls;
mod trust;
mod twin;
mod units;
mod verbs;

pub use config::{Config, Probing, RdmaConfig, Sharing};
pub use fabric::Fabric;
pub use frame::{SharedBody, SplitAppend};
pub use journal::Journal;
pub use link::{Call, CallError};
pub use metrics::count_layout_copy;
pub use node::FabricNode;
pub use rdma::imitation::{Affliction, Fate, Imitation, Packet};
pub use rdma::{NicStatus, Rdma, Verdict, qualify};
pub use session::Incoming;
pub use survey::{LinkReport, Transport};
pub use switchboard::{OPERATOR_S_CHOICE, Switchboard, keeps_on_tcp};
pub use trust::{follow_trust, learn_trust};
pub use units::Units;
