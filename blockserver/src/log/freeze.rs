//! A segment's freeze for a snapshot (safety rule 12).
//!
//! The cut is a log record. What comes after it is held back until the coordinator has seen every
//! segment's cut durable, so no write that the snapshot lacks is acknowledged before one it has.

use std::time::Duration;

use cairn_protocol::{Epoch, SnapshotId};
use cairn_reactor::{Instant, now};

/// A freeze holds a user's change back for this long at most, even if its coordinator has died.
pub const FREEZE_MAX: Duration = Duration::from_secs(1);
/// The same for GC's moves, which can wait for a cut of thousands of segments.
const MOVE_HOLD_MAX: Duration = Duration::from_secs(20);

/// One freeze, from its cut until the coordinator or a timeout ends it.
#[derive(Clone, Copy)]
pub struct Freeze {
    pub snapshot: SnapshotId,
    pub began: Instant,
    /// When it must end so that held units do not wait too long.
    pub end_by: Option<Instant>,
}

impl Freeze {
    /// The freeze, once it holds a unit of `attachment` back.
    pub fn holding(self, attachment: Epoch) -> Self {
        let due = now() + if attachment == Epoch::NONE { MOVE_HOLD_MAX } else { FREEZE_MAX };
        Self { end_by: Some(self.end_by.map_or(due, |earlier| earlier.min(due))), ..self }
    }
}
