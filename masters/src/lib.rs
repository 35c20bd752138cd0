//! Replicates the cluster's metadata with Raft. This crate owns the Raft log on disk, the group's
//! membership, and the masters' gRPC services. [`Master`] is the server, and `cairn-masters-client`
//! its client.
//!
//! It must not know what a command means: `cairn-metadata` decides and applies commands.

mod acceptor;
mod audit;
mod backup;
mod bootstrap;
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

pub use backup::{back_up_directory, restore_directory};
pub use control::MasterControl;
pub use master::{Config, Error, Master};
pub use outage::refuse_calls;
pub use regroup::{RegroupResult, regroup};
pub use space::has_room;
pub use store::StoreError;

mod api {
    include!(concat!(env!("OUT_DIR"), "/cairn.v1.rs"));
}

mod proto {
    include!(concat!(env!("OUT_DIR"), "/cairn.raft.v1.rs"));
}
