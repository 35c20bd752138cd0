//! What owners have told this leader about their segments.

use std::collections::BTreeMap;

use cairn_protocol::{SegmentId, VolumeId, pb};

use crate::{State, failure::sanitize, stored::Segment};

/// The latest usage report of each segment. It is soft state.
#[derive(Default)]
pub struct Usage {
    segments: BTreeMap<SegmentId, pb::SegmentUsage>,
    deletion_stamp: u64,
}

impl Usage {
    pub fn apply_reports(&mut self, state: &State, node: &str, reports: Vec<pb::SegmentUsage>) {
        if self.deletion_stamp != state.blocks.deletion_stamp() {
            self.deletion_stamp = state.blocks.deletion_stamp();
            self.segments.retain(|&id, _| state.blocks.segment(id).is_some());
        }
        for mut report in reports {
            let id = report.segment.unwrap_or_default().into();
            let age = |usage: &pb::SegmentUsage| (usage.epoch, usage.serial);
            if state.blocks.segment(id).is_some_and(|segment| segment.node == node)
                && self.segments.get(&id).is_none_or(|known| age(known) <= age(&report))
            {
                report.waiting_for = sanitize(&report.waiting_for);
                self.segments.insert(id, report);
            }
        }
    }

    /// What was reported under the segment's present epoch.
    pub fn current(&self, segment: &Segment) -> Option<&pb::SegmentUsage> {
        self.segments.get(&segment.id()).filter(|usage| usage.epoch == segment.epoch)
    }

    pub fn mapped_bytes(&self, state: &State, volume: VolumeId) -> u64 {
        let reports = state.blocks.segments_of(volume).filter_map(|s| self.segments.get(&s.id()));
        reports.fold(0, |sum, usage| sum.saturating_add(usage.mapped_bytes))
    }

    pub fn reclaimable_bytes(&self) -> u64 {
        self.segments.values().fold(0, |sum, usage| sum.saturating_add(usage.reclaimable_bytes))
    }
}
