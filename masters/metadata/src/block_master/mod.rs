//! The BlockMaster: volumes, segments and their owners, attachments and snapshots.
//!
//! [`BlockTable`] is the replicated half, and [`Usage`] is what a leader learns from owners.
//! [`owners::OwnerPlanner`] chooses owners, without I/O.

mod assignments;
mod attachments;
mod clones;
mod describe;
pub mod owners;
mod restore;
mod segments;
mod snapshots;
mod steps;
mod table;
mod update;
mod usage;
mod users;
mod volumes;

pub use assignments::Assignments;
pub use attachments::Relation;
pub use table::BlockTable;
pub use usage::Usage;
pub use users::USERS_MAX;
