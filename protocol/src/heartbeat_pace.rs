//! How soon a server sends its next heartbeat.

use std::time::Duration;

use crate::control::{EARLY_HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL};

/// Space is scarce with less than this fraction of it free.
const SCARCE_DIVISOR: u64 = 3;
/// Space changes quickly if this fraction of what is free comes or goes between two heartbeats.
const QUICK_DIVISOR: u64 = 16;
/// Writes and GC can cancel out for a moment, so one quick change counts for this many heartbeats.
const HOLD_HEARTBEATS: u8 = 20;

/// Follows the free space that a server sees, and has it report early while the delay of regular
/// heartbeats would tie up a large part of that space.
#[derive(Default)]
pub struct HeartbeatPace {
    last_free: Option<u64>,
    early_left: u8,
}

impl HeartbeatPace {
    /// Takes the free and the total space at one heartbeat, in any one unit.
    pub fn note_space(&mut self, free: u64, total: u64) {
        let change = self.last_free.replace(free).map_or(0, |last| last.abs_diff(free));
        // A change of one unit may be mere rounding.
        if free < total / SCARCE_DIVISOR && change > (free / QUICK_DIVISOR).max(1) {
            self.early_left = HOLD_HEARTBEATS;
        }
    }

    /// The period of the next heartbeat. Call it once for each.
    pub fn next_interval(&mut self) -> Duration {
        let Some(left) = self.early_left.checked_sub(1) else { return HEARTBEAT_INTERVAL };
        self.early_left = left;
        EARLY_HEARTBEAT_INTERVAL
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 50 heartbeats are early, if `free` gives the free thousandths at the nth.
    fn early(free: fn(u64) -> u64) -> usize {
        let mut pace = HeartbeatPace::default();
        let is_early = |&nth: &u64| {
            pace.note_space(free(nth), 1000);
            pace.next_interval() < HEARTBEAT_INTERVAL
        };
        (0..50).filter(is_early).count()
    }

    #[test]
    fn heartbeats_are_early_only_while_scarce_space_changes_quickly() {
        assert_eq!(early(|nth| nth % 2), 0);
        assert_eq!(early(|nth| 100 - nth), 0);
        assert_eq!(early(|nth| 900 - nth % 2 * 400), 0);
        assert_eq!(early(|nth| 100 - nth % 2 * 20), 49);
        assert_eq!(early(|nth| 100 - nth.min(1) * 20), 20);
    }
}
