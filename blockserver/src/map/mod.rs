//! The segment map: where each block of a segment and of its snapshots is stored.
//!
//! It loads the index from a checkpoint and the log, reads blocks through it, stores it as a
//! checkpoint, pages it in and out, and drops it from memory. It must not know how units get into
//! the log.

mod checkpoint;
mod liveness;
#[cfg(test)]
mod paging_tests;
mod replay;
mod runs;
mod segment_map;
mod stored;
#[cfg(test)]
mod tests;
mod walk;

pub use self::{
    checkpoint::take_checkpoint,
    liveness::{count_live, visit_live},
    runs::list_runs,
    segment_map::SegmentMap,
};
