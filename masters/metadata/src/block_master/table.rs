//! The replicated tables of volumes and segments, and their indexes.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{ChunkId, Epoch, SegmentId, SnapshotId, VolumeId};

use crate::{
    failure::{ApiResult, Code, failure, refuse, sanitize},
    stored::{Owner, PendingClone, Segment, Snapshot, Volume},
};

/// The segments that one node owns.
#[derive(Debug, Default)]
pub struct OwnedSegments {
    pub segments: BTreeSet<SegmentId>,
    pub per_thread: BTreeMap<u32, usize>,
    /// Changes whenever the node's assignments do. It is not stored.
    pub stamp: u64,
}

/// The BlockMaster's replicated state: volumes, segments and the segments' owners.
#[derive(Debug, Default)]
pub struct BlockTable {
    volumes: BTreeMap<VolumeId, Volume>,
    names: BTreeMap<String, VolumeId>,
    /// Only the segments that have been activated.
    segments: BTreeMap<SegmentId, Segment>,
    owners: BTreeMap<String, OwnedSegments>,
    pub(super) pending: BTreeMap<SnapshotId, VolumeId>,
    pub pending_clones: BTreeMap<VolumeId, PendingClone>,
    /// Segments of deleted volumes, which still reference their chunks.
    deleted: BTreeMap<SegmentId, Segment>,
    /// The volumes that have a `convert_from`.
    converting: BTreeSet<VolumeId>,
    stamp: u64,
    /// Changes whenever segments cease to exist. It is not stored.
    deletion_stamp: u64,
}

impl BlockTable {
    /// In the order of their names.
    pub fn volumes(&self) -> impl ExactSizeIterator<Item = &Volume> {
        self.names.values().map(|id| &self.volumes[id])
    }

    pub fn volume(&self, id: VolumeId) -> ApiResult<&Volume> {
        let deleted = || failure(Code::NotFound, format!("volume {id} has been deleted"));
        self.volumes.get(&id).ok_or_else(deleted)
    }

    pub fn volume_named(&self, name: &str) -> ApiResult<&Volume> {
        if let Some(&id) = self.names.get(name) {
            return self.volume(id);
        }
        let name = sanitize(name);
        let message = format!("there is no volume {name:?}; `cairn volume list` shows them");
        refuse(Code::NotFound, message)
    }

    pub fn volume_name(&self, id: VolumeId) -> Option<String> {
        self.volume(id).ok().map(|volume| volume.name.clone())
    }

    pub fn check_name_is_free(&self, name: &str) -> ApiResult<()> {
        if self.volume_named(name).is_err() {
            return Ok(());
        }
        refuse(Code::Exists, format!("volume {name} already exists; choose another name"))
    }

    pub fn copies_of(&self, id: SegmentId) -> usize {
        self.volume(id.volume).map_or(3, |it| it.redundancy_type().copies() as usize)
    }

    /// Whether `volume` is a clone whose snapshot is gone, even if another snapshot has its name.
    pub fn is_parent_deleted(&self, volume: &Volume) -> bool {
        let Some((parent, name)) = volume.cloned_from.split_once('@') else { return false };
        let Ok(parent) = self.volume_named(parent) else { return true };
        let is_source = |snapshot: &Snapshot| match volume.cloned_from_snapshot {
            // Level 1 recorded only the name.
            0 => parent.id < volume.id && snapshot.created_unix_s <= volume.created_unix_s,
            id => snapshot.id == id,
        };
        !parent.snapshot_named(name).is_ok_and(is_source)
    }

    pub(super) fn volume_mut(&mut self, id: VolumeId) -> &mut Volume {
        self.volumes.get_mut(&id).expect("a known volume")
    }

    pub fn pending_snapshots(&self) -> &BTreeMap<SnapshotId, VolumeId> {
        &self.pending
    }

    pub fn drop_snapshots(&mut self, id: VolumeId, unwanted: impl Fn(&Snapshot) -> bool) {
        let snapshots = &mut self.volume_mut(id).snapshots;
        let dropped: Vec<_> = snapshots.extract_if(.., |snapshot| unwanted(snapshot)).collect();
        for snapshot in &dropped {
            self.pending.remove(&SnapshotId(snapshot.id));
        }
        if !dropped.is_empty() {
            self.bump_revisions(self.segment_ids(id));
        }
    }

    pub fn pending_clone(&self, snapshot: u64, name: &str) -> Option<&PendingClone> {
        let mut pending = self.pending_clones.values();
        pending.find(|clone| clone.snapshot == snapshot && clone.name == name)
    }

    pub fn abandon_clone(&mut self, id: VolumeId) {
        if let Some(clone) = self.pending_clones.remove(&id) {
            self.add_deleted(clone.segments);
        }
    }

    /// Whether the segment still needs the chunk, as it does until its loss is accepted.
    pub fn needs(&self, id: SegmentId, chunk: ChunkId) -> bool {
        self.segment(id).is_some_and(|s| s.loss_accepted.binary_search(&chunk.0).is_err())
    }

    pub fn segment(&self, id: SegmentId) -> Option<&Segment> {
        self.segments.get(&id)
    }

    /// The segment, if `epoch` is its current epoch.
    pub fn segment_at_epoch(&self, id: SegmentId, epoch: Epoch) -> ApiResult<&Segment> {
        self.volume(id.volume)?;
        match self.segment(id) {
            Some(segment) if segment.epoch == epoch.0 => Ok(segment),
            _ => refuse(Code::Stale, format!("epoch {epoch} of segment {id} has ended")),
        }
    }

    /// For changes that leave the owner and the revision alone.
    pub(super) fn segment_mut(&mut self, id: SegmentId) -> &mut Segment {
        self.segments.get_mut(&id).expect("an active segment")
    }

    pub fn segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.values()
    }

    pub fn segments_of(&self, volume: VolumeId) -> impl Iterator<Item = &Segment> {
        self.segments_from(SegmentId { volume, index: 0 })
    }

    /// The segments of a volume, from `first` on.
    pub(super) fn segments_from(&self, first: SegmentId) -> impl Iterator<Item = &Segment> {
        let range = first..=SegmentId { index: u32::MAX, ..first };
        self.segments.range(range).map(|(_, segment)| segment)
    }

    pub fn deleted(&self) -> impl Iterator<Item = &Segment> {
        self.deleted.values()
    }

    pub fn add_deleted(&mut self, segments: Vec<Segment>) {
        self.deleted.extend(segments.into_iter().map(|segment| (segment.id(), segment)));
    }

    pub(super) fn take_deleted(&mut self, volume: VolumeId) -> Option<Segment> {
        let (&id, _) = self.deleted.range(SegmentId { volume, index: 0 }..).next()?;
        if id.volume == volume { self.deleted.remove(&id) } else { None }
    }

    pub fn converting(&self) -> impl Iterator<Item = VolumeId> {
        self.converting.iter().copied()
    }

    pub(super) fn set_convert_from(&mut self, id: VolumeId, index: Option<u32>) {
        self.volume_mut(id).convert_from = index;
        self.converting.remove(&id);
        self.converting.extend(index.map(|_| id));
    }

    pub(super) fn segment_ids(&self, volume: VolumeId) -> Vec<SegmentId> {
        self.segments_of(volume).map(Segment::id).collect()
    }

    /// The nodes that own a segment. A node that was removed by force can be among them.
    pub fn owners(&self) -> &BTreeMap<String, OwnedSegments> {
        &self.owners
    }

    pub fn owned_by(&self, node: &str) -> impl Iterator<Item = &Segment> {
        self.owners.get(node).into_iter().flat_map(|o| &o.segments).map(|id| &self.segments[id])
    }

    pub fn deletion_stamp(&self) -> u64 {
        self.deletion_stamp
    }

    pub fn insert_volume(&mut self, volume: Volume) {
        let id = VolumeId(volume.id);
        let pending = volume.snapshots.iter().filter(|snapshot| snapshot.pending);
        self.pending.extend(pending.map(|snapshot| (SnapshotId(snapshot.id), id)));
        self.converting.extend(volume.convert_from.map(|_| id));
        self.names.insert(volume.name.clone(), id);
        self.volumes.insert(id, volume);
    }

    /// Removes a volume, and moves its segments to `deleted`.
    pub(super) fn remove_volume(&mut self, id: VolumeId) {
        let volume = self.volumes.remove(&id).expect("a known volume");
        self.names.remove(&volume.name);
        self.pending.retain(|_, volume| *volume != id);
        self.deletion_stamp += 1;
        self.converting.remove(&id);
        let segments = self.segment_ids(id).into_iter().map(|id| self.remove_segment(id)).collect();
        self.add_deleted(segments);
    }

    pub fn insert_segment(&mut self, segment: Segment) {
        self.stamp += 1;
        let owned = self.owners.entry(segment.node.clone()).or_default();
        owned.segments.insert(segment.id());
        *owned.per_thread.entry(segment.thread).or_default() += 1;
        owned.stamp = self.stamp;
        self.segments.insert(segment.id(), segment);
    }

    fn remove_segment(&mut self, id: SegmentId) -> Segment {
        self.stamp += 1;
        let segment = self.segments.remove(&id).expect("an active segment");
        let owned = self.owners.get_mut(&segment.node).expect("its owner");
        owned.segments.remove(&id);
        *owned.per_thread.entry(segment.thread).or_default() -= 1;
        owned.stamp = self.stamp;
        if owned.segments.is_empty() {
            self.owners.remove(&segment.node);
        }
        segment
    }

    /// Ends the segment's epoch, and assigns it to `to`, which may be the current owner.
    pub(super) fn reassign(&mut self, id: SegmentId, to: Owner, epoch: Epoch) {
        let mut segment = self.remove_segment(id);
        (segment.node, segment.thread) = (to.node, to.thread);
        (segment.epoch, segment.last_update) = (epoch.0, None);
        segment.revision += 1;
        self.insert_segment(segment);
    }

    /// Ends the segment's epoch, so that its owner replays the steps that it did not write.
    pub(super) fn end_epoch(&mut self, id: SegmentId, next: Epoch) {
        self.reassign(id, self.segments[&id].owner(), next);
    }

    /// Raises the segments' revisions, which makes their owners fetch them again.
    pub fn bump_revisions(&mut self, ids: impl IntoIterator<Item = SegmentId>) {
        self.stamp += 1;
        for id in ids {
            if let Some(segment) = self.segments.get_mut(&id) {
                segment.revision += 1;
                self.owners.get_mut(&segment.node).expect("its owner").stamp = self.stamp;
            }
        }
    }
}
