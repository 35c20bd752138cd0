//! Deleting a volume and changing its redundancy, which visit each of its chunks.
//!
//! The operator's command takes effect at once, and does the first step of that work. The leader
//! proposes the other steps, so that no command keeps other requests waiting for long.

use cairn_protocol::{SegmentId, VolumeId};

use crate::{
    State,
    stored::{self, Segment},
};

/// How much work one command may still do. The command ends after the segment that uses this up.
pub struct Budget(usize);

impl Budget {
    /// A `step` of 0 is no limit, as in all commands of level 1.
    pub fn new(step: u32) -> Self {
        Self(if step == 0 { usize::MAX } else { step as usize })
    }

    pub fn is_spent(&self) -> bool {
        self.0 == 0
    }

    /// A chunk costs as much as it has references, since each of them is visited.
    pub fn charge(&mut self, state: &State, segment: &Segment) {
        let visits = segment.chunks().map(|chunk| state.chunks.referrers(chunk).len());
        self.0 = self.0.saturating_sub(1 + visits.sum::<usize>());
    }
}

impl State {
    /// Releases the chunks of some of a deleted volume's segments.
    pub(crate) fn release_deleted(&mut self, command: stored::VolumeStep) {
        let mut budget = Budget::new(command.step);
        while !budget.is_spent()
            && let Some(segment) = self.blocks.take_deleted(VolumeId(command.volume))
        {
            budget.charge(self, &segment);
            self.release(segment.id(), segment.chunks());
        }
    }

    /// Sets the number of copies of the chunks in a volume's next segments. Returns those segments.
    pub(super) fn convert_segments(&mut self, volume: VolumeId, step: u32) -> Vec<SegmentId> {
        let Some(first) = self.blocks.volume(volume).ok().and_then(|volume| volume.convert_from)
        else {
            return Vec::new();
        };
        let (mut budget, mut converted, mut chunks) = (Budget::new(step), Vec::new(), Vec::new());
        let mut segments = self.blocks.segments_from(SegmentId { volume, index: first });
        while !budget.is_spent()
            && let Some(segment) = segments.next()
        {
            budget.charge(self, segment);
            converted.push(segment.id());
            chunks.extend(segment.chunks());
        }
        let next = segments.map(|segment| segment.index).next();
        for chunk in chunks {
            self.update_copy_count(chunk);
            // While only a pending clone referenced the chunk, its loss did not count as unhealthy.
            self.chunks.mark_changed(chunk);
        }
        self.blocks.set_convert_from(volume, next);
        converted
    }

    pub(crate) fn continue_conversion(&mut self, command: stored::VolumeStep) {
        let converted = self.convert_segments(VolumeId(command.volume), command.step);
        self.blocks.bump_revisions(converted);
    }
}
