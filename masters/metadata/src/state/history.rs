//! The state's position in the masters' history, and the most recent commands.
//!
//! From level 2 on every command has a position and goes into a running digest. That lets the
//! archive on the disks be extended, and compared with the masters' own state.

use std::collections::VecDeque;

use cairn_protocol::{archive::GENERATION_SHIFT, pb::HistoryMark};

/// A disk that is further behind than this gets a snapshot.
const RECENT_MAX_BYTES: usize = 8 << 20;
/// The estimated memory that a command takes besides its frame.
const ENTRY_BYTES: usize = 64;

/// The latest commands, each with the mark that follows it. They are kept in memory only.
#[derive(Debug, Default)]
pub struct RecentCommands {
    before: HistoryMark,
    commands: VecDeque<(HistoryMark, Vec<u8>)>,
    bytes: usize,
}

impl RecentCommands {
    pub fn starting_at(before: HistoryMark) -> Self {
        Self { before, ..Self::default() }
    }

    pub fn push(&mut self, mark: HistoryMark, frame: &[u8]) {
        self.commands.push_back((mark, frame.into()));
        self.bytes += frame.len() + ENTRY_BYTES;
        while self.bytes > RECENT_MAX_BYTES
            && let Some((mark, frame)) = self.commands.pop_front()
        {
            (self.before, self.bytes) = (mark, self.bytes - frame.len() - ENTRY_BYTES);
        }
    }

    /// Whether `mark` is no later than `position`, and known to be of another history.
    pub fn is_forked_from(&self, mark: HistoryMark, position: u64) -> bool {
        (self.before.position..=position).contains(&mark.position) && self.after(mark).is_none()
    }

    /// The commands after `mark`. `None` if `mark` is too old, or of another history.
    pub fn after(
        &self,
        mark: HistoryMark,
    ) -> Option<impl Iterator<Item = &(HistoryMark, Vec<u8>)>> {
        let next = self.commands.partition_point(|(it, _)| it.position <= mark.position);
        let found = next.checked_sub(1).map_or(self.before, |last| self.commands[last].0);
        (found == mark).then(|| self.commands.range(next..))
    }
}

/// The first generation that does not fit in a position.
pub const GENERATION_END: u64 = 1 << (u64::BITS - GENERATION_SHIFT);

pub fn generation_of(position: u64) -> u64 {
    position >> GENERATION_SHIFT
}

/// SplitMix64's step.
pub fn mix(digest: u64, value: u64) -> u64 {
    let x = (digest ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
