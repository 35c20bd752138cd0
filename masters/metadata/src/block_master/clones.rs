//! Commands on clones.
//!
//! A clone references every chunk of its parent's segments. If there are many, a pending clone adds
//! the references in steps, and the volume appears only with the last command. Each segment reverts
//! to the snapshot, so it does not matter in which step it was shared.

use std::collections::BTreeSet;

use cairn_protocol::{ChunkId, Level, SegmentId, VolumeId};

use super::{BlockTable, steps::Budget, volumes::add_volume};
use crate::{
    chunk_master::ChunkTable,
    failure::{ApiResult, Code, refuse},
    state::tables::Tables,
    stored::{self, PendingClone, Segment, Snapshot, Volume, entry::Step},
};

/// The parent's segments that the clone `name` does not share yet.
fn unshared<'a>(
    blocks: &'a BlockTable,
    parent: &Volume,
    snapshot: &'a Snapshot,
    name: &str,
) -> impl Iterator<Item = &'a Segment> + use<'a> {
    let shared = blocks.pending_clone(snapshot.id, name).map_or(0, |it| it.segments.len());
    let volume = VolumeId(parent.id);
    snapshot.segments[shared..].iter().map(move |&index| {
        blocks.segment(SegmentId { volume, index }).expect("it lasts as its volume does")
    })
}

/// The segments that this command would share. `None` if no step is needed, because the final
/// command can share the rest within one step, or would be refused.
pub fn clone_step(
    blocks: &BlockTable,
    chunks: &ChunkTable,
    command: &stored::PrepareClone,
) -> Option<Vec<SegmentId>> {
    blocks.check_name_is_free(&command.name).ok()?;
    let parent = blocks.volume_named(&command.volume).ok()?;
    let snapshot = parent.snapshot_named(&command.snapshot).ok()?;
    let (mut budget, mut sources) = (Budget::new(command.step), Vec::new());
    for source in unshared(blocks, parent, snapshot, &command.name) {
        if budget.is_spent() {
            return Some(sources);
        }
        budget.charge(chunks, source);
        sources.push(source.id());
    }
    None
}

/// Returns segments of `clone` that reference the chunks of `sources`, and have no owner yet.
fn share(
    blocks: &mut BlockTable,
    chunks: &mut ChunkTable,
    sources: Vec<SegmentId>,
    snapshot: u64,
    clone: VolumeId,
) -> Vec<Segment> {
    let (mut segments, mut sharers) = (Vec::new(), BTreeSet::new());
    for id in sources {
        let source = blocks.segment(id).expect("an active segment").clone();
        let is_open = |chunk| chunks.is_open(ChunkId(chunk));
        let log = source.log.into_iter().take_while(|entry| !entry.chunk().is_some_and(is_open));
        let mut segment = Segment {
            volume: clone.0,
            index: source.index,
            revision: 1,
            log: log.collect(),
            checkpoint: source.checkpoint,
            retained: source.retained,
            loss_accepted: source.loss_accepted,
            last_position: source.last_position,
            ..Segment::default()
        };
        segment.append(Step::RevertTo(snapshot));
        for chunk in segment.listed() {
            sharers.extend(chunks.referrers(chunk));
            chunks.add_reference(chunk, segment.id());
        }
        segments.push(segment);
    }
    blocks.bump_revisions(sharers);
    segments
}

pub fn prepare_clone(tables: Tables, command: stored::PrepareClone) -> ApiResult<()> {
    let Tables { cluster, blocks, chunks, .. } = tables;
    let Some(sources) = clone_step(blocks, chunks, &command) else { return Ok(()) };
    let parent = blocks.volume_named(&command.volume)?;
    let snapshot = parent.snapshot_named(&command.snapshot)?.id;
    let known = blocks.pending_clone(snapshot, &command.name).map(|it| VolumeId(it.id));
    let id = known.unwrap_or_else(|| cluster.issue_volume());
    let shared = share(blocks, chunks, sources, snapshot, id);
    let new = PendingClone { id: id.0, snapshot, name: command.name, segments: Vec::new() };
    blocks.pending_clones.entry(id).or_insert(new).segments.extend(shared);
    Ok(())
}

pub fn clone_volume(tables: Tables, mut command: stored::CloneVolume) -> ApiResult<VolumeId> {
    let Tables { cluster, nodes, blocks, chunks, .. } = tables;
    let parent = blocks.volume_named(&command.volume)?;
    let snapshot = parent.snapshot_named(&command.snapshot)?;
    let owner = |index| command.owners.remove(index).filter(|owner| nodes.can_own(owner));
    let Some(owners) = snapshot.segments.iter().map(owner).collect::<Option<Vec<_>>>() else {
        return refuse(Code::Unavailable, "no blockserver is up to serve the clone; start one");
    };
    blocks.check_name_is_free(&command.name)?;
    let sources = unshared(blocks, parent, snapshot, &command.name).map(Segment::id).collect();
    let pending = blocks.pending_clone(snapshot.id, &command.name).map(|it| VolumeId(it.id));
    let volume = Volume {
        name: command.name,
        size_bytes: snapshot.size_bytes,
        segment_bytes: parent.segment_bytes,
        stripe_bytes: parent.stripe_bytes,
        stripe_width: parent.stripe_width,
        redundancy: parent.redundancy,
        cloned_from: format!("{}@{}", parent.name, snapshot.name),
        cloned_from_snapshot: if cluster.level() > Level::FIRST { snapshot.id } else { 0 },
        // The parent's redundancy may have changed since the first step.
        convert_from: pending.map(|_| 0),
        created_unix_s: command.unix_s,
        ..Volume::default()
    };
    let snapshot = snapshot.id;
    let id = pending.unwrap_or_else(|| cluster.issue_volume());
    add_volume(cluster, blocks, id, volume);
    let mut segments = blocks.pending_clones.remove(&id).unwrap_or_default().segments;
    segments.extend(share(blocks, chunks, sources, snapshot, id));
    for (segment, stored::Owner { node, thread }) in segments.into_iter().zip(owners) {
        let epoch = cluster.issue_epoch().0;
        blocks.insert_segment(Segment { node, thread, epoch, ..segment });
    }
    Ok(id)
}
