//! Replicates the cluster's metadata with Raft. This crate owns the Raft log on disk, the group's
//! membership, and the masters' gRPC services. [`Master`] is the server and [`GrpcTransport`] the
//! client.
//!
//! It must not know what a command means: `cairn-metadata` decides and applies commands.

mod acceptor;
mod audit;
mod backup;
mod bootstrap;
mod channels;
mod codec;
mod control;
mod election;
mod freshness;
mod leaderless;
mod master;
mod membership;
mod metrics;
mod outage;
mod peers;
mod raft_callers;
mod regroup;
mod rejoin;
mod relay;
mod restored;
mod service;
mod space;
mod status;
mod store;
mod term;
mod thread;
mod transport;

pub use backup::{back_up_directory, restore_directory};
pub use control::MasterControl;
pub use master::{Config, Error, Master};
pub use outage::refuse_calls;
pub use peers::{BadAddress, check_address};
pub use regroup::{RegroupResult, regroup};
pub use space::has_room;
pub use store::StoreError;
pub use transport::GrpcTransport;

/// The largest request or reply of `cairn.v1.Masters`.
pub const MESSAGE_MAX_BYTES: usize = 64 << 20;

/// The most masters in a group, and so in a list of their addresses.
pub const MASTERS_MAX: usize = 9;

mod api {
    include!(concat!(env!("OUT_DIR"), "/cairn.v1.rs"));
}

mod proto {
    include!(concat!(env!("OUT_DIR"), "/cairn.raft.v1.rs"));
}
