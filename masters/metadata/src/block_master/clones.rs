//! Commands on clones.
//!
//! A clone references every chunk of its parent's segments. If there are many, a pending clone adds
//! the references in steps, and the volume appears only with the last command. Each segment reverts
//! to the snapshot, so it does not matter in which step it was shared.

use std::collections::BTreeSet;

use cairn_protocol::{ChunkId, Level, SegmentId, VolumeId};

use super::steps::Budget;
use crate::{
    State,
    failure::{ApiResult, Code, refuse},
    stored::{self, PendingClone, Segment, Snapshot, Volume, entry::Step},
};

impl State {
    fn pending_clone(&self, snapshot: u64, name: &str) -> Option<&PendingClone> {
        let mut pending = self.blocks.pending_clones.values();
        pending.find(|clone| clone.snapshot == snapshot && clone.name == name)
    }

    /// The parent's segments that the clone `name` does not share yet.
    fn unshared<'a>(
        &'a self,
        parent: &Volume,
        snapshot: &'a Snapshot,
        name: &str,
    ) -> impl Iterator<Item = &'a Segment> + use<'a> {
        let shared = self.pending_clone(snapshot.id, name).map_or(0, |it| it.segments.len());
        let volume = VolumeId(parent.id);
        snapshot.segments[shared..].iter().map(move |&index| {
            self.blocks.segment(SegmentId { volume, index }).expect("it lasts as its volume does")
        })
    }

    /// The segments that this command would share. `None` if no step is needed, because the final
    /// command can share the rest within one step, or would be refused.
    pub(crate) fn clone_step(&self, command: &stored::PrepareClone) -> Option<Vec<SegmentId>> {
        self.check_name_is_free(&command.name).ok()?;
        let parent = self.blocks.volume_named(&command.volume).ok()?;
        let snapshot = parent.snapshot_named(&command.snapshot).ok()?;
        let (mut budget, mut sources) = (Budget::new(command.step), Vec::new());
        for source in self.unshared(parent, snapshot, &command.name) {
            if budget.is_spent() {
                return Some(sources);
            }
            budget.charge(self, source);
            sources.push(source.id());
        }
        None
    }

    /// Returns segments of `clone` that reference the chunks of `sources`, and have no owner yet.
    fn share(&mut self, sources: Vec<SegmentId>, snapshot: u64, clone: VolumeId) -> Vec<Segment> {
        let (mut segments, mut sharers) = (Vec::new(), BTreeSet::new());
        for id in sources {
            let source = self.blocks.segment(id).expect("an active segment").clone();
            let is_open = |c| self.chunks.get(ChunkId(c)).is_some_and(|c| c.sealed_bytes.is_none());
            let log =
                source.log.into_iter().take_while(|entry| !entry.chunk().is_some_and(is_open));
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
                sharers.extend(self.chunks.referrers(chunk));
                self.chunks.add_reference(chunk, segment.id());
            }
            segments.push(segment);
        }
        self.blocks.bump_revisions(sharers);
        segments
    }

    pub(crate) fn prepare_clone(&mut self, command: stored::PrepareClone) -> ApiResult<()> {
        let Some(sources) = self.clone_step(&command) else { return Ok(()) };
        let parent = self.blocks.volume_named(&command.volume)?;
        let snapshot = parent.snapshot_named(&command.snapshot)?.id;
        let known = self.pending_clone(snapshot, &command.name).map(|it| VolumeId(it.id));
        let id = known.unwrap_or_else(|| self.issue_volume());
        let shared = self.share(sources, snapshot, id);
        let new = PendingClone { id: id.0, snapshot, name: command.name, segments: Vec::new() };
        self.blocks.pending_clones.entry(id).or_insert(new).segments.extend(shared);
        Ok(())
    }

    pub(crate) fn abandon_clone(&mut self, id: VolumeId) {
        if let Some(clone) = self.blocks.pending_clones.remove(&id) {
            self.blocks.add_deleted(clone.segments);
        }
    }

    pub(crate) fn clone_volume(&mut self, mut command: stored::CloneVolume) -> ApiResult<VolumeId> {
        let parent = self.blocks.volume_named(&command.volume)?;
        let snapshot = parent.snapshot_named(&command.snapshot)?;
        let owner = |index| command.owners.remove(index).filter(|owner| self.can_own(owner));
        let Some(owners) = snapshot.segments.iter().map(owner).collect::<Option<Vec<_>>>() else {
            return refuse(Code::Unavailable, "no blockserver is up to serve the clone; start one");
        };
        self.check_name_is_free(&command.name)?;
        let sources = self.unshared(parent, snapshot, &command.name).map(Segment::id).collect();
        let pending = self.pending_clone(snapshot.id, &command.name).map(|it| VolumeId(it.id));
        let volume = Volume {
            name: command.name,
            size_bytes: snapshot.size_bytes,
            segment_bytes: parent.segment_bytes,
            stripe_bytes: parent.stripe_bytes,
            stripe_width: parent.stripe_width,
            redundancy: parent.redundancy,
            cloned_from: format!("{}@{}", parent.name, snapshot.name),
            cloned_from_snapshot: if self.level() > Level::FIRST { snapshot.id } else { 0 },
            // The parent's redundancy may have changed since the first step.
            convert_from: pending.map(|_| 0),
            created_unix_s: command.unix_s,
            ..Volume::default()
        };
        let snapshot = snapshot.id;
        let id = pending.unwrap_or_else(|| self.issue_volume());
        self.add_volume(id, volume);
        let mut segments = self.blocks.pending_clones.remove(&id).unwrap_or_default().segments;
        segments.extend(self.share(sources, snapshot, id));
        for (segment, stored::Owner { node, thread }) in segments.into_iter().zip(owners) {
            let epoch = self.issue_epoch().0;
            self.blocks.insert_segment(Segment { node, thread, epoch, ..segment });
        }
        Ok(id)
    }

    /// Whether `volume` is a clone whose snapshot is gone, even if another snapshot has its name.
    pub(super) fn is_parent_deleted(&self, volume: &Volume) -> bool {
        let Some((parent, name)) = volume.cloned_from.split_once('@') else { return false };
        let Ok(parent) = self.blocks.volume_named(parent) else { return true };
        let is_source = |snapshot: &Snapshot| match volume.cloned_from_snapshot {
            // Level 1 recorded only the name.
            0 => parent.id < volume.id && snapshot.created_unix_s <= volume.created_unix_s,
            id => snapshot.id == id,
        };
        !parent.snapshot_named(name).is_ok_and(is_source)
    }
}
