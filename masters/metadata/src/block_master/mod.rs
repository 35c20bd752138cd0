//! The BlockMaster: volumes, segments and their owners, attachments and snapshots.
//!
//! [`BlockTable`] is its replicated half, and [`Usage`] what a leader learns from owners. The
//! choice of owners is the pure [`owners::Spread`].

mod attachments;
mod clones;
mod describe;
pub mod owners;
mod restoration;
mod segments;
mod snapshots;
mod steps;
mod table;
mod update;
mod usage;
mod users;
mod volumes;

pub use attachments::Relation;
pub use table::BlockTable;
pub use usage::Usage;
pub use users::USERS_MAX;
