//! Calls the masters over gRPC. [`GrpcTransport`] finds the leader and sends it requests, over the
//! connections of [`GrpcChannels`], which the masters also use among themselves.
//! [`NodeLifecycle`] carries a process's graceful stop in its heartbeats, over any transport.
//!
//! Every client links this crate, so it must not know Raft or the masters' state.

mod address;
mod channels;
mod lifecycle;
mod transport;
pub mod tunnel;

pub use address::{BadAddress, check_address};
pub use channels::{GrpcChannels, RAFT_SERVER_NAME, cause, dial};
pub use lifecycle::{NodeLifecycle, ServerRoles};
pub use transport::GrpcTransport;

/// The largest request or reply of `cairn.v1.Masters`.
pub const MESSAGE_MAX_BYTES: usize = 64 << 20;

/// The most masters in a group, and so in a list of their addresses.
pub const MASTERS_MAX: usize = 9;

mod api {
    include!(concat!(env!("OUT_DIR"), "/cairn.v1.rs"));
}

/// The messages of `proto/`.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/cairn.raft.v1.rs"));
}
