//! Commands that give segments owners and epochs, and that change their chunks' replicas.

use std::collections::BTreeSet;

use cairn_protocol::{ChunkId, DiskId, Epoch, SegmentId, VolumeId, code::Redundancy};

use super::BlockTable;
use crate::{
    chunk_master::ChunkTable,
    failure::{ApiResult, Code, refuse, sanitize},
    state::tables::Tables,
    stored::{self, Cluster, Owner, Purpose, Segment, entry::Step, segment_id},
};

pub fn assign(tables: Tables, command: stored::Assign) {
    let Tables { cluster, nodes, blocks, .. } = tables;
    for change in command.moves {
        let (id, to) = (segment_id(change.volume, change.index), change.to.unwrap_or_default());
        if blocks.volume(id.volume).is_err()
            || blocks.segment(id).map(Segment::owner) != change.from
            || !nodes.can_own(&to)
        {
            continue;
        }
        let epoch = cluster.issue_epoch();
        if change.from.is_some() {
            blocks.reassign(id, to, epoch);
            cluster.failovers += u64::from(command.failover);
        } else {
            let (Owner { node, thread }, epoch) = (to, epoch.0);
            let new = Segment { node, thread, epoch, revision: 1, ..Segment::default() };
            blocks.insert_segment(Segment { volume: change.volume, index: change.index, ..new });
        }
    }
}

/// Moves a node's segments off threads that it no longer has.
pub fn fit_to_threads(cluster: &mut Cluster, blocks: &mut BlockTable, node: &str, threads: u32) {
    let stranded = blocks.owned_by(node).filter(|segment| segment.thread >= threads);
    for (id, thread) in stranded.map(|s| (s.id(), s.thread % threads)).collect::<Vec<_>>() {
        let epoch = cluster.issue_epoch();
        blocks.reassign(id, Owner { node: node.to_owned(), thread }, epoch);
    }
}

/// Removes a segment's references to chunks, and notifies the segments that still share them.
pub fn release(
    blocks: &mut BlockTable,
    chunks: &mut ChunkTable,
    id: SegmentId,
    released: impl IntoIterator<Item = ChunkId>,
) {
    let mut sharers = BTreeSet::new();
    for chunk in released {
        chunks.release(chunk, id);
        update_copy_count(blocks, chunks, chunk);
        sharers.extend(chunks.referrers(chunk));
    }
    blocks.bump_revisions(sharers);
}

pub fn open_segment(tables: Tables, command: &stored::OpenSegment) -> ApiResult<Epoch> {
    let Tables { cluster, blocks, chunks, .. } = tables;
    let id = segment_id(command.volume, command.index);
    let owner = command.owner.clone().unwrap_or_default();
    blocks.volume(id.volume)?;
    if blocks.segment(id).is_none_or(|segment| segment.owner() != owner) {
        let (node, thread) = (sanitize(&owner.node), owner.thread);
        let message = format!("segment {id} is not assigned to thread {thread} of {node}");
        return refuse(Code::Stale, message);
    }
    let epoch = cluster.issue_epoch();
    let segment = blocks.segment_mut(id);
    (segment.epoch, segment.last_update) = (epoch.0, None);
    let unused = std::mem::take(&mut segment.allocated);
    release(blocks, chunks, id, unused.into_iter().map(ChunkId));
    Ok(epoch)
}

pub fn place_copy(tables: Tables, command: stored::PlaceCopy) -> ApiResult<()> {
    let Tables { blocks, chunks, .. } = tables;
    let id = segment_id(command.volume, command.index);
    let (chunk, disk) = (ChunkId(command.chunk), DiskId(command.disk));
    blocks.segment_at_epoch(id, Epoch(command.epoch))?;
    let record = chunks.unsealed(chunk, id)?;
    if record.reserved_disks().any(|charged| charged == disk) {
        return Ok(());
    }
    let claim = stored::Claim { disk: disk.0, keep_bytes: 0 };
    if !chunks.has_room_for(&claim, record.capacity_bytes) {
        return refuse(Code::Unavailable, format!("disk {disk} can no longer take chunk {chunk}"));
    }
    chunks.add_placed_copy(chunk, disk);
    Ok(())
}

pub fn accept_loss(tables: Tables, command: stored::AcceptLoss) {
    let Tables { cluster, blocks, chunks, .. } = tables;
    for (index, mut loss) in command.losses {
        let id = SegmentId { volume: VolumeId(command.volume), index };
        let Some(segment) = blocks.segment(id) else { continue };
        let lost: BTreeSet<_> = segment.listed().filter(|c| loss.chunks.contains(&c.0)).collect();
        loss.chunks = lost.iter().map(|chunk| chunk.0).collect();
        // Nobody can ever learn a lost unsealed chunk's length, so the chunk leaves the log. A
        // sealed chunk stays until a checkpoint no longer names it.
        let (unsealed, sealed): (Vec<_>, Vec<_>) = lost.iter().partition(|&&it| chunks.is_open(it));
        let segment = blocks.segment_mut(id);
        segment.log.retain(|e| e.chunk().is_none_or(|c| !unsealed.contains(&ChunkId(c))));
        segment.loss_accepted.extend(sealed.iter().map(|chunk| chunk.0));
        segment.loss_accepted.sort_unstable();
        segment.loss_accepted.dedup();
        sealed.into_iter().for_each(|chunk| chunks.mark_changed(chunk));
        release(blocks, chunks, id, unsealed);
        blocks.segment_mut(id).append(Step::AcceptedLoss(loss));
        blocks.end_epoch(id, cluster.issue_epoch());
    }
}

pub fn relocate(blocks: &mut BlockTable, chunks: &mut ChunkTable, command: stored::Relocate) {
    let mut referrers = BTreeSet::new();
    for change in command.changes {
        let id = ChunkId(change.chunk);
        let disk = |&disk: &u64| chunks.disk(DiskId(disk));
        let current = |c: &stored::Chunk| c.sealed_bytes.is_some() && c.disks == change.from;
        if chunks.get(id).is_some_and(current)
            && change.to.iter().all(|id| disk(id).is_some())
            && change.relies_on.iter().all(|id| disk(id).is_some_and(|d| d.record.is_present()))
        {
            chunks.relocate(change);
            referrers.extend(chunks.referrers(id));
        }
    }
    blocks.bump_revisions(referrers);
}

/// Gives a replicated chunk the most copies that a volume which references it asks for. Repair
/// then adds or drops replicas. Sealed data that is about to be coded gets no further copies.
pub fn update_copy_count(blocks: &BlockTable, chunks: &mut ChunkTable, id: ChunkId) {
    let Some(chunk) = chunks.get(id) else { return };
    let Redundancy::Copies(has) = chunk.redundancy_type() else { return };
    let is_data = chunk.sealed_bytes.is_some() && chunk.purpose() != Purpose::Checkpoint;
    let volumes = chunks.referrers(id).iter().flat_map(|s| blocks.volume(s.volume));
    let wanted = volumes.map(|volume| match volume.redundancy_type() {
        coded @ Redundancy::Coded(_) if is_data => coded.copies().min(has),
        redundancy => redundancy.copies(),
    });
    if let Some(copies) = wanted.max().filter(|&copies| copies != has) {
        chunks.set_copies(id, copies);
    }
}
