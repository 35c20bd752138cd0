//! Commands that give segments owners and epochs.

use std::collections::BTreeSet;

use cairn_protocol::{ChunkId, DiskId, Epoch, SegmentId, VolumeId};

use crate::{
    State,
    failure::{ApiResult, Code, refuse, sanitize},
    stored::{self, Owner, Role, Segment, entry::Step, segment_id},
};

impl State {
    pub(super) fn can_own(&self, owner: &Owner) -> bool {
        self.process(&owner.node, Role::Blockserver).is_some_and(|p| owner.thread < p.threads)
    }

    fn new_segment(&mut self, id: SegmentId, owner: Owner) -> Segment {
        Segment {
            volume: id.volume.0,
            index: id.index,
            node: owner.node,
            thread: owner.thread,
            epoch: self.issue_epoch().0,
            revision: 1,
            ..Segment::default()
        }
    }

    pub(crate) fn assign(&mut self, command: stored::Assign) {
        for change in command.moves {
            let (id, to) = (segment_id(change.volume, change.index), change.to.unwrap_or_default());
            if self.blocks.volume(id.volume).is_err()
                || self.blocks.segment(id).map(Segment::owner) != change.from
                || !self.can_own(&to)
            {
                continue;
            }
            if change.from.is_some() {
                let epoch = self.issue_epoch();
                self.blocks.reassign(id, to, epoch);
                self.cluster.failovers += u64::from(command.failover);
            } else {
                let segment = self.new_segment(id, to);
                self.blocks.insert_segment(segment);
            }
        }
    }

    /// Moves a node's segments off threads that it no longer has.
    pub(crate) fn fit_to_threads(&mut self, node: &str, threads: u32) {
        let stranded = self.blocks.owned_by(node).filter(|segment| segment.thread >= threads);
        for (id, thread) in stranded.map(|s| (s.id(), s.thread % threads)).collect::<Vec<_>>() {
            let epoch = self.issue_epoch();
            self.blocks.reassign(id, Owner { node: node.to_owned(), thread }, epoch);
        }
    }

    /// Appends a step that the owner did not write, and ends the epoch so that the owner replays.
    pub(super) fn append_master_step(&mut self, id: SegmentId, step: Step) {
        let epoch = self.issue_epoch();
        let segment = self.blocks.segment_mut(id);
        segment.append(step);
        let owner = segment.owner();
        self.blocks.reassign(id, owner, epoch);
    }

    /// Removes a segment's references to chunks, and notifies the segments that still share them.
    pub(super) fn release(&mut self, id: SegmentId, chunks: impl IntoIterator<Item = ChunkId>) {
        let mut sharers = BTreeSet::new();
        for chunk in chunks {
            self.chunks.release(chunk, id);
            self.update_copy_count(chunk);
            sharers.extend(self.chunks.referrers(chunk));
        }
        self.blocks.bump_revisions(sharers);
    }

    pub(crate) fn open_segment(&mut self, command: &stored::OpenSegment) -> ApiResult<Epoch> {
        let id = segment_id(command.volume, command.index);
        let owner = command.owner.clone().unwrap_or_default();
        self.blocks.volume(id.volume)?;
        if self.blocks.segment(id).is_none_or(|segment| segment.owner() != owner) {
            let (node, thread) = (sanitize(&owner.node), owner.thread);
            return refuse(
                Code::Stale,
                format!("segment {id} is not assigned to thread {thread} of {node}"),
            );
        }
        let epoch = self.issue_epoch();
        let segment = self.blocks.segment_mut(id);
        (segment.epoch, segment.last_update) = (epoch.0, None);
        let unused = std::mem::take(&mut segment.allocated);
        self.release(id, unused.into_iter().map(ChunkId));
        Ok(epoch)
    }

    /// Looks up an unsealed chunk for the segment's current owner.
    pub(crate) fn unsealed_chunk(
        &self,
        id: SegmentId,
        epoch: Epoch,
        chunk: ChunkId,
    ) -> ApiResult<&stored::Chunk> {
        self.blocks.segment_at_epoch(id, epoch)?;
        match self.chunks.get(chunk) {
            Some(record)
                if record.sealed_bytes.is_none() && self.chunks.referrers(chunk) == [id] =>
            {
                Ok(record)
            }
            _ => refuse(Code::Invalid, format!("segment {id} has no unsealed chunk {chunk}")),
        }
    }

    pub(crate) fn place_copy(&mut self, command: stored::PlaceCopy) -> ApiResult<()> {
        let id = segment_id(command.volume, command.index);
        let (chunk, disk) = (ChunkId(command.chunk), DiskId(command.disk));
        let record = self.unsealed_chunk(id, Epoch(command.epoch), chunk)?;
        if record.reserved_disks().any(|charged| charged == disk) {
            return Ok(());
        }
        let claim = stored::Claim { disk: disk.0, keep_bytes: 0 };
        if !self.chunks.has_room_for(&claim, record.capacity_bytes) {
            return refuse(
                Code::Unavailable,
                format!("disk {disk} can no longer take chunk {chunk}"),
            );
        }
        self.chunks.add_placed_copy(chunk, disk);
        Ok(())
    }

    pub(crate) fn accept_loss(&mut self, command: stored::AcceptLoss) {
        for (index, mut loss) in command.losses {
            let id = SegmentId { volume: VolumeId(command.volume), index };
            let Some(segment) = self.blocks.segment(id) else { continue };
            let lost: BTreeSet<_> =
                segment.listed().filter(|c| loss.chunks.contains(&c.0)).collect();
            loss.chunks = lost.iter().map(|chunk| chunk.0).collect();
            // Nobody can ever learn a lost unsealed chunk's length, so the chunk leaves the log. A
            // sealed chunk stays until a checkpoint no longer names it.
            let (unsealed, sealed): (Vec<_>, Vec<_>) = lost.into_iter().partition(|&chunk| {
                self.chunks.get(chunk).is_some_and(|chunk| chunk.sealed_bytes.is_none())
            });
            let segment = self.blocks.segment_mut(id);
            segment.log.retain(|e| e.chunk().is_none_or(|c| !unsealed.contains(&ChunkId(c))));
            segment.loss_accepted.extend(sealed.iter().map(|chunk| chunk.0));
            segment.loss_accepted.sort_unstable();
            segment.loss_accepted.dedup();
            sealed.into_iter().for_each(|chunk| self.chunks.mark_changed(chunk));
            self.release(id, unsealed);
            self.append_master_step(id, Step::AcceptedLoss(loss));
        }
    }

    /// Whether the segment still needs the chunk, as it does until its loss is accepted.
    pub(crate) fn needs(&self, id: SegmentId, chunk: ChunkId) -> bool {
        self.blocks.segment(id).is_some_and(|s| s.loss_accepted.binary_search(&chunk.0).is_err())
    }
}
