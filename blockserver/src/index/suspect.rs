//! The blocks that a gap in the log might have changed.

use std::{collections::BTreeMap, ops::Range};

/// A set of blocks, as ranges by their start. It is empty unless replay met a gap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SuspectRanges(BTreeMap<u32, u32>);

impl SuspectRanges {
    pub fn all(blocks: u32) -> Self {
        Self(BTreeMap::from([(0, blocks)]))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn last_touching(&self, blocks: &Range<u32>) -> Option<(u32, u32)> {
        let (&start, &end) = self.0.range(..blocks.end).next_back()?;
        (end > blocks.start).then_some((start, end))
    }

    pub fn touches(&self, blocks: Range<u32>) -> bool {
        self.last_touching(&blocks).is_some()
    }

    /// Clears blocks that have been written or trimmed since the gap.
    pub fn clear(&mut self, blocks: Range<u32>) {
        while let Some((start, end)) = self.last_touching(&blocks) {
            self.0.remove(&start);
            if start < blocks.start {
                self.0.insert(start, blocks.start);
            }
            if end > blocks.end {
                self.0.insert(blocks.end, end);
            }
        }
    }
}
