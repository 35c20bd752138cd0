//! Keeps GC and checkpoints from replacing chunks by ones with fewer copies, as they would while a
//! failure domain is down. A copy on a node that is down counts, since it may come back.

use std::{borrow::Cow, cell::Ref};

use cairn_protocol::{DiskId, pb::disk_route::State};

use crate::{
    disks::DiskTable,
    meta::{Chunk, SegmentMeta},
    policy::{self, GcCandidate},
};

/// A segment's chunks and the disks that they are on, at one instant. Never keep it over an await.
pub struct Copies<'a> {
    pub meta: Ref<'a, SegmentMeta>,
    pub disks: Ref<'a, DiskTable>,
    pub free_permille: u32,
}

impl Copies<'_> {
    pub fn wanted_copies(&self) -> usize {
        self.meta.redundancy.copies() as usize
    }

    fn group_disks(&self, chunk: &Chunk) -> impl Iterator<Item = DiskId> {
        chunk.group_members().filter_map(|id| self.meta.chunks.get(&id)).flat_map(|c| c.disks())
    }

    /// The chunk's remaining copies. For a shard, the copies that would survive as many further
    /// losses as its group does.
    fn copies_left(&self, chunk: &Chunk) -> usize {
        let domains = self.disks.domains_left(self.group_disks(chunk));
        let needed = chunk.group.map_or(1, |group| group.scheme.data());
        (domains + 1).saturating_sub(needed).min(self.wanted_copies())
    }

    /// If space is short and some of the chunk's replicas are down, GC would write more copies than
    /// it frees. Returns both numbers in that case.
    pub fn freed_and_written(&self, candidate: &GcCandidate) -> Option<(u64, u64)> {
        if self.free_permille >= policy::AMPLE_SPACE_PERMILLE || candidate.live_units == 0 {
            return None;
        }
        let chunk = self.meta.chunks.get(&candidate.chunk)?;
        let up = self.group_disks(chunk).filter(|&id| self.disks.state(id) == State::Up).count();
        let width =
            chunk.group.map_or(candidate.redundancy.copies() as usize, |it| it.scheme.shards());
        if up >= width {
            return None;
        }
        let written = width.min(self.disks.domains_writable());
        (up < written).then_some((up as u64, written as u64))
    }

    /// The copies that the live blocks of `victims` must get.
    pub fn to_move(&self, victims: &[GcCandidate]) -> usize {
        let occupied = victims.iter().filter(|victim| victim.live_units > 0);
        let chunks = occupied.filter_map(|victim| self.meta.chunks.get(&victim.chunk));
        chunks.map(|chunk| self.copies_left(chunk)).max().unwrap_or(0)
    }

    /// The copies that a checkpoint must get. Replay needs all of the history that it replaces,
    /// which is therefore as safe as its weakest chunk.
    pub fn to_checkpoint(&self, frees_chunks: bool) -> usize {
        // A full cluster must be able to free chunks. No volume's data loses a copy by this.
        if frees_chunks && self.free_permille < policy::LOW_SPACE_PERMILLE {
            return 0;
        }
        let written = self.meta.history().filter(|chunk| chunk.length_bytes.get() > 0);
        written.map(|chunk| self.copies_left(chunk)).min().unwrap_or(0)
    }

    pub fn lacks_domains(&self) -> bool {
        self.disks.domains_writable() < self.wanted_copies()
    }

    pub fn can_checkpoint(&self, frees_chunks: bool) -> bool {
        self.to_checkpoint(frees_chunks) <= self.disks.domains_writable()
    }

    /// The candidates that need not wait for a failure domain to return.
    pub fn gc_eligible<'a>(&self, candidates: &'a [GcCandidate]) -> Cow<'a, [GcCandidate]> {
        if !self.lacks_domains() {
            return candidates.into();
        }
        let (domains, can_free) = (self.disks.domains_writable(), self.can_checkpoint(true));
        let can_go = |&candidate: &GcCandidate| can_free && self.to_move(&[candidate]) <= domains;
        candidates.iter().copied().filter(can_go).collect()
    }

    /// Whether GC or a checkpoint may be waiting for a failure domain to return.
    pub fn awaits_domain(&self, candidates: &[GcCandidate]) -> bool {
        self.lacks_domains()
            && (!self.can_checkpoint(false)
                || self.gc_eligible(candidates).len() < candidates.len())
    }
}
