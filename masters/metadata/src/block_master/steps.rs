//! Deleting a volume and changing its redundancy, which visit each of its chunks.
//!
//! The operator's command takes effect at once, and does the first step of that work. The leader
//! proposes the other steps, so that no command keeps other requests waiting for long.

use cairn_protocol::{SegmentId, VolumeId};

use super::{
    BlockTable,
    segments::{release, update_copy_count},
};
use crate::{
    chunk_master::ChunkTable,
    stored::{Segment, VolumeStep},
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
    pub fn charge(&mut self, chunks: &ChunkTable, segment: &Segment) {
        let visits = segment.chunks().map(|chunk| chunks.referrers(chunk).len());
        self.0 = self.0.saturating_sub(1 + visits.sum::<usize>());
    }
}

/// Releases the chunks of some of a deleted volume's segments.
pub fn release_deleted(blocks: &mut BlockTable, chunks: &mut ChunkTable, command: VolumeStep) {
    let mut budget = Budget::new(command.step);
    while !budget.is_spent()
        && let Some(segment) = blocks.take_deleted(VolumeId(command.volume))
    {
        budget.charge(chunks, &segment);
        release(blocks, chunks, segment.id(), segment.chunks());
    }
}

/// Sets the number of copies of the chunks in a volume's next segments. Returns those segments.
pub fn convert_segments(
    blocks: &mut BlockTable,
    chunks: &mut ChunkTable,
    volume: VolumeId,
    step: u32,
) -> Vec<SegmentId> {
    let Some(first) = blocks.volume(volume).ok().and_then(|volume| volume.convert_from) else {
        return Vec::new();
    };
    let (mut budget, mut converted) = (Budget::new(step), Vec::new());
    let mut segments = blocks.segments_from(SegmentId { volume, index: first });
    while !budget.is_spent()
        && let Some(segment) = segments.next()
    {
        budget.charge(chunks, segment);
        converted.push(segment.id());
    }
    let next = segments.map(|segment| segment.index).next();
    for chunk in converted.iter().flat_map(|&id| blocks.segment(id)).flat_map(Segment::chunks) {
        update_copy_count(blocks, chunks, chunk);
        // While only a pending clone referenced the chunk, its loss did not count as unhealthy.
        chunks.mark_changed(chunk);
    }
    blocks.set_convert_from(volume, next);
    converted
}

pub fn continue_conversion(blocks: &mut BlockTable, chunks: &mut ChunkTable, command: VolumeStep) {
    let converted = convert_segments(blocks, chunks, VolumeId(command.volume), command.step);
    blocks.bump_revisions(converted);
}
