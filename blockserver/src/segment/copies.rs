//! Keeps GC and checkpoints from replacing chunks by ones with fewer copies, as they would while a
//! failure domain is down. A copy on a node that is down counts, since it may come back.

use std::borrow::Cow;

use cairn_protocol::pb::disk_route::State;

use super::{Segment, meta::Chunk};
use crate::policy::{self, GcCandidate};

impl Segment {
    fn wanted_copies(&self) -> usize {
        self.meta.borrow().redundancy.copies() as usize
    }

    /// The chunk's remaining copies. For a shard, the copies that would survive as many further
    /// losses as its group does.
    fn copies_left(&self, chunk: &Chunk) -> usize {
        let meta = self.meta.borrow();
        let disks =
            chunk.group_members().filter_map(|id| meta.chunks.get(&id)).flat_map(|c| c.disks());
        let domains = self.worker.disks.borrow().domains_left(disks);
        let needed = chunk.group.map_or(1, |group| group.scheme.data());
        (domains + 1).saturating_sub(needed).min(self.wanted_copies())
    }

    /// If space is short and some of the chunk's replicas are down, GC would write more copies than
    /// it frees. Returns both numbers in that case.
    pub(super) fn copies_freed_and_written(&self, candidate: &GcCandidate) -> Option<(u64, u64)> {
        if self.worker.free_permille.get() >= policy::AMPLE_SPACE_PERMILLE
            || candidate.live_units == 0
        {
            return None;
        }
        let (meta, disks) = (self.meta.borrow(), self.worker.disks.borrow());
        let chunk = meta.chunks.get(&candidate.chunk)?;
        let parts = chunk.group_members().filter_map(|id| meta.chunks.get(&id));
        let up = parts.flat_map(|it| it.disks()).filter(|&id| disks.state(id) == State::Up).count();
        let width =
            chunk.group.map_or(candidate.redundancy.copies() as usize, |it| it.scheme.shards());
        if up >= width {
            return None;
        }
        let written = width.min(disks.domains_writable());
        (up < written).then_some((up as u64, written as u64))
    }

    /// The copies that the live blocks of `victims` must get.
    pub(super) fn copies_to_move(&self, victims: &[GcCandidate]) -> usize {
        let meta = self.meta.borrow();
        let occupied = victims.iter().filter(|victim| victim.live_units > 0);
        let chunks = occupied.filter_map(|victim| meta.chunks.get(&victim.chunk));
        chunks.map(|chunk| self.copies_left(chunk)).max().unwrap_or(0)
    }

    /// The copies that a checkpoint must get. Replay needs all of the history that it replaces,
    /// which is therefore as safe as its weakest chunk.
    pub(super) fn copies_to_checkpoint(&self, frees_chunks: bool) -> usize {
        // A full cluster must be able to free chunks. No volume's data loses a copy by this.
        if frees_chunks && self.worker.free_permille.get() < policy::LOW_SPACE_PERMILLE {
            return 0;
        }
        let meta = self.meta.borrow();
        let written = meta.history().filter(|chunk| chunk.length_bytes.get() > 0);
        written.map(|chunk| self.copies_left(chunk)).min().unwrap_or(0)
    }

    fn lacks_domains(&self) -> bool {
        self.worker.disks.borrow().domains_writable() < self.wanted_copies()
    }

    pub(super) fn can_checkpoint(&self, frees_chunks: bool) -> bool {
        self.copies_to_checkpoint(frees_chunks) <= self.worker.disks.borrow().domains_writable()
    }

    /// The candidates that need not wait for a failure domain to return.
    pub(super) fn gc_eligible<'a>(&self, candidates: &'a [GcCandidate]) -> Cow<'a, [GcCandidate]> {
        if !self.lacks_domains() {
            return candidates.into();
        }
        let (domains, can_free) =
            (self.worker.disks.borrow().domains_writable(), self.can_checkpoint(true));
        let can_go =
            |&candidate: &GcCandidate| can_free && self.copies_to_move(&[candidate]) <= domains;
        candidates.iter().copied().filter(can_go).collect()
    }

    /// Whether GC or a checkpoint may be waiting for a failure domain to return.
    pub(super) fn awaits_domain(&self, candidates: &[GcCandidate]) -> bool {
        self.lacks_domains()
            && (!self.can_checkpoint(false)
                || self.gc_eligible(candidates).len() < candidates.len())
    }
}
