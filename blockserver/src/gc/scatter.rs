//! Finds the regions of a segment whose reads have lost more to scattering than a rewrite would
//! cost. There is no I/O here.
//!
//! A read earns its region a point for each extent beyond the first, and a write takes points away.
//! No single pass can earn enough, so reading everything once, as a backup does, rewrites nothing.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use cairn_protocol::{SnapshotId, wire};
use cairn_reactor::{Instant, now};

use crate::Config;

/// Extents of this many blocks are read nearly as fast as one long one.
pub const LONG_EXTENT_BLOCKS: u32 = 32;
/// What a written block costs its region. It adds up to two extents to every later read.
const WRITE_POINTS: u32 = 4;
/// Points are forgotten this often, so that hourly or daily passes do not add up.
const FORGET_AFTER: Duration = Duration::from_secs(30 * 60);

/// One segment's points, and the regions that have earned a rewrite.
pub struct ScatterScores {
    region_blocks: u32,
    /// By region, up to the last that has earned any. That is 64 KiB for a segment of 32 GiB.
    points: Vec<u16>,
    since: Instant,
    due: BTreeSet<u32>,
}

impl ScatterScores {
    pub fn new(config: &Config) -> Self {
        // A rewrite of one region then fills the smallest chunk.
        let region_blocks = (config.chunk_min_bytes >> 12).min(wire::IO_MAX_BLOCKS);
        Self { region_blocks, points: Vec::new(), since: now(), due: BTreeSet::new() }
    }

    pub fn region_blocks(&self) -> u32 {
        self.region_blocks
    }

    fn due_points(&self) -> u32 {
        self.region_blocks * 3 / 2
    }

    /// Notes a read that took `extents`. Returns whether a region is now due, and none was before.
    pub fn note_read(&mut self, read: &wire::Read, extents: usize) -> bool {
        let extents = u32::try_from(extents).expect("a read has few blocks");
        let region = read.first_block / self.region_blocks;
        // A rewrite takes along the blocks that a snapshot shares, and leaves its others behind.
        if read.snapshot != SnapshotId::NONE {
            self.deduct(region, read.blocks.saturating_sub(extents));
            return false;
        }
        if extents <= read.blocks.div_ceil(LONG_EXTENT_BLOCKS) {
            return false;
        }
        if self.since.elapsed() >= FORGET_AFTER {
            (self.points, self.since) = (Vec::new(), now());
        }
        if self.points.len() <= region as usize {
            self.points.resize(region as usize + 1, 0);
        }
        let earned = (extents - 1).min(self.region_blocks - 1);
        let points = (u32::from(self.points[region as usize]) + earned).min(self.due_points());
        self.points[region as usize] = points.try_into().expect("a region has few blocks");
        points == self.due_points() && self.due.insert(region) && self.due.len() == 1
    }

    /// Notes a write or a trim.
    pub fn note_change(&mut self, blocks: Range<u32>) {
        let size = self.region_blocks;
        let regions = blocks.start / size..blocks.end.div_ceil(size);
        let known = self.points.len();
        for region in regions.take_while(|&region| (region as usize) < known) {
            let changed = blocks.end.min((region + 1) * size) - blocks.start.max(region * size);
            self.deduct(region, changed * WRITE_POINTS);
        }
    }

    fn deduct(&mut self, region: u32, lost: u32) {
        let least = self.due_points() / 2;
        let Some(points) = self.points.get_mut(region as usize) else { return };
        *points = points.saturating_sub(lost.try_into().unwrap_or(u16::MAX));
        if u32::from(*points) < least {
            self.due.remove(&region);
        }
    }

    pub fn due_regions(&self) -> usize {
        self.due.len()
    }

    /// The blocks of the first region that is due, which starts again without points.
    pub fn take_due(&mut self) -> Option<Range<u32>> {
        let region = self.due.pop_first()?;
        self.deduct(region, u32::MAX);
        Some(region * self.region_blocks..(region + 1) * self.region_blocks)
    }
}

#[cfg(test)]
mod tests {
    use cairn_reactor::{sim::Sim, sleep};

    use super::*;

    enum Step {
        /// Reads the region in requests of this many blocks, each of this many extents.
        Read(u32, usize),
        ReadSnapshot(usize),
        Write(u32),
        Wait,
    }

    #[test]
    fn regions_that_earn_a_rewrite_by_table() {
        use Step::*;
        let cases: [(&[Step], usize, bool); 10] = [
            (&[Read(256, 256)], 1, false),
            (&[Read(256, 256)], 2, true),
            (&[Read(4, 4)], 2, true),
            (&[Read(1, 1)], 100, false),
            (&[Read(256, 8)], 1000, false),
            (&[Read(256, 20)], 21, true),
            (&[Read(256, 256), Write(64)], 100, false),
            (&[Read(256, 256), Write(8)], 2, true),
            (&[Read(256, 100), ReadSnapshot(1)], 100, false),
            (&[Read(256, 256), Wait], 3, false),
        ];
        let config = Config::new(String::new(), ([0; 4], 0).into(), String::new());
        let read = |snapshot, first_block, blocks| wire::Read {
            snapshot,
            first_block,
            blocks,
            ..Default::default()
        };
        Sim::new(1).block_on(async {
            for (nth, (steps, times, is_due)) in cases.into_iter().enumerate() {
                let mut scores = ScatterScores::new(&config);
                for step in steps.iter().cycle().take(steps.len() * times) {
                    match *step {
                        Read(blocks, extents) => {
                            for first in (512..768).step_by(blocks as usize) {
                                scores.note_read(&read(SnapshotId::NONE, first, blocks), extents);
                            }
                        }
                        ReadSnapshot(extents) => {
                            scores.note_read(&read(SnapshotId(1), 512, 256), extents);
                        }
                        Write(blocks) => scores.note_change(0..512 + blocks),
                        Wait => sleep(FORGET_AFTER).await,
                    }
                }
                assert_eq!(scores.take_due(), is_due.then_some(512..768), "case {nth}");
                assert_eq!(scores.due_regions(), 0);
            }
        });
    }
}
