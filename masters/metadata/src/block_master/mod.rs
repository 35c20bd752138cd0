//! The BlockMaster: volumes, segments and their owners, attachments and snapshots.
//!
//! [`BlockTable`] is the replicated half, and [`Usage`] is what a leader learns from owners.
//! [`owners::OwnerPlanner`] chooses owners, without I/O.
//! The other public modules apply commands to the tables, or describe them.

mod assignments;
pub mod attachments;
pub mod clones;
pub mod describe;
pub mod owners;
pub mod restore;
pub mod segments;
pub mod snapshots;
pub mod steps;
mod table;
pub mod update;
mod usage;
pub mod users;
mod volume_record;
pub mod volumes;

pub use assignments::Assignments;
pub use table::BlockTable;
pub use usage::Usage;
pub use volume_record::{Relation, USERS_MAX};
