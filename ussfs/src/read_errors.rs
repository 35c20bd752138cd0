//! Deciding when a disk has failed too many reads.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use cairn_protocol::ChunkId;
use cairn_reactor::Instant;

/// A few bad sectors are repaired. A disk is retired when reads fail at this many new places in a
/// row, or at this many within the window.
const ERRORS_IN_A_ROW_MAX: u32 = 16;
const ERRORS_IN_WINDOW_MAX: u32 = 128;
const ERROR_WINDOW: Duration = Duration::from_secs(600);

/// A disk's recent read errors, which decide whether it is retired.
#[derive(Default)]
pub(crate) struct ReadErrors {
    /// A read that succeeds resets this.
    pub in_a_row: u32,
    /// Set by a read that succeeds on another thread, to the same effect.
    pub succeeded_elsewhere: Arc<AtomicBool>,
    in_window: u32,
    window_start: Option<Instant>,
    /// The ranges that have failed in this window and not been rewritten. Readers retry, and one
    /// bad sector must not retire the whole disk.
    bad_ranges: Vec<(ChunkId, Range<u32>)>,
}

fn overlap(a: &Range<u32>, b: &Range<u32>) -> bool {
    a.start < b.end && b.start < a.end
}

impl ReadErrors {
    /// Counts an error unless its range is known to be bad, and returns whether it was counted.
    pub fn count(&mut self, at: Instant, chunk: ChunkId, range: Range<u32>) -> bool {
        if self.window_start.is_none_or(|start| at.duration_since(start) > ERROR_WINDOW) {
            (self.window_start, self.in_window) = (Some(at), 0);
            self.bad_ranges.clear();
        }
        if self.succeeded_elsewhere.swap(false, Relaxed) {
            self.in_a_row = 0;
        }
        let is_new =
            !self.bad_ranges.iter().any(|(id, known)| *id == chunk && overlap(known, &range));
        if is_new {
            self.bad_ranges.push((chunk, range));
            self.in_a_row += 1;
            self.in_window += 1;
        }
        is_new
    }

    pub fn are_too_many(&self) -> bool {
        self.in_a_row >= ERRORS_IN_A_ROW_MAX || self.in_window >= ERRORS_IN_WINDOW_MAX
    }

    /// Forgets errors in a rewritten range, so that a new failure there counts again.
    pub fn rewritten(&mut self, chunk: ChunkId, range: &Range<u32>) {
        self.bad_ranges.retain(|(id, known)| *id != chunk || !overlap(known, range));
    }
}
