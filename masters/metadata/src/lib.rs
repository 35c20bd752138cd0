//! The cluster's metadata and decisions, without I/O.
//!
//! [`State`] is what the masters replicate: a pure function of the commands applied to it.
//! [`Leader`] answers requests for one term. It keeps what nodes report in memory, decides, and
//! proposes commands through a [`Consensus`].
//!
//! The crate knows no Raft library, executor, clock or network, so that the same code runs in a
//! master and in the simulator.

mod access;
mod backup;
mod block_master;
mod chunk_master;
mod committer;
mod consensus;
mod failure;
mod holders;
mod leader;
mod liveness;
mod settings;
mod sla;
mod state;
mod stored;
#[cfg(test)]
mod tests;
mod tracker;

pub use access::Permission;
pub use backup::{Backup, BackupError};
use committer::Committer;
pub use consensus::{Consensus, Member, NotLeader};
pub use leader::Leader;
pub use settings::Settings;
pub use state::{CapturedState, Outcome, State};
pub use stored::FormatError;
use tracker::{ClusterTracker, View};
