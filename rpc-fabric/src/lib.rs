//! Pipelined calls between reactor threads, of one process or of different nodes.
//!
//! This crate owns framing, connections, timeouts and the limits on how much memory a peer can make
//! a node use. It must not know what a request does, and it never delivers a request twice.
//!
//! A calling thread has a *link* to each endpoint that it calls. The link opens a *channel*, which
//! carries frames in both directions. At the far end a *session* hands each request to the handler
//! of the thread that it names, which on a shared link may be another thread. A channel to another
//! process is a *fail-over connection*: TCP, and optionally a *fast path* of RDMA or shared memory.
//!
//! The modules form layers. A module imports only from its own layer and from those above it here.
//!
//! | Layer | Modules | Its job |
//! |---|---|---|
//! | Frames | `frame`, `units`, `link_list`, `rdma_config`, `metrics`, `sync`, `tls`, `trust` | What is carried, and helpers |
//! | Channels | `channel` | The wire format and its protection; TCP, in-process queues, and what a fast path is |
//! | Fast paths | `verbs`, `rdma`, `shm` | Moving a fast path's frames |
//! | Process | `config`, `policy`, `reports`, `handshake`, `node_state` | Settings, greetings, and what the threads share |
//! | Fail-over | `failover` | Moving a connection between TCP and a fast path |
//! | Calls | `link`, `session`, `listener` | Making calls, serving them, and accepting connections |
//! | Handles | `fabric`, `node` | [`Fabric`] for a thread, and [`FabricNode`] for a process |

mod channel;
mod config;
mod fabric;
mod failover;
mod frame;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod handshake;
mod link;
mod link_list;
mod listener;
mod metrics;
mod node;
mod node_state;
#[cfg(test)]
mod pinned;
mod policy;
mod rdma;
mod rdma_config;
mod reports;
mod session;
mod shm;
mod sync;
pub mod tls;
mod trust;
mod units;
mod verbs;

pub use config::{Config, Sharing};
pub use fabric::Fabric;
pub use frame::SharedBody;
pub use link::{Call, CallError};
pub use link_list::{LinkReport, Transport};
pub use metrics::count_layout_copy;
pub use node::FabricNode;
pub use policy::{OPERATOR_REASON, TransportPolicy, keeps_on_tcp};
#[cfg(feature = "simulation")]
pub use rdma::sim::{Packet, PacketEffect, RoceFault, SimRoce};
pub use rdma::{CheckResult, NicStatus, Rdma, qualify};
pub use rdma_config::{Probing, RdmaConfig};
pub use reports::ReportBuffer;
pub use session::Incoming;
pub use trust::{follow_trust, learn_trust};
pub use units::Units;
