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
mod config;
mod control;
mod election;
mod error;
mod freshness;
mod leaderless;
mod leadership_transfer;
mod master;
mod membership;
mod metrics;
mod node;
mod peers;
mod proto;
mod raft_callers;
mod raft_service;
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
mod unavailable;

pub use backup::{back_up_directory, restore_directory};
pub use config::Config;
pub use control::MasterControl;
pub use error::Error;
pub use master::Master;
pub use regroup::{RegroupResult, regroup};
pub use space::has_room;
pub use store::StoreError;
pub use unavailable::refuse_calls;
