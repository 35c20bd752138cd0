//! The replicated tables of disks and chunks, with the space that chunks reserve.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::RangeInclusive,
    sync::Arc,
};

use cairn_protocol::{
    ChunkId, DiskId, SegmentId, VolumeId,
    code::{Group, Redundancy},
};

use super::accounts::{ADD, Disk, SUBTRACT, Sign, SpaceByVolume, VolumeSpace};
use crate::{
    failure::{ApiResult, Code, failure},
    stored,
};

const CHANGE_LOG_MAX: usize = 1 << 16;

/// A chunk's record, with the segments that reference it.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub record: stored::Chunk,
    pub referrers: Vec<SegmentId>,
}

/// What happened to a chunk.
#[derive(Clone, Copy, Debug)]
pub enum Change {
    /// The chunk was allocated, activated or sealed. Replica reports take a while to show that.
    Advanced,
    /// The chunk's disks, references or redundancy changed.
    Rearranged,
    Deleted {
        reserved_bytes: u32,
    },
}

/// The ChunkMaster's replicated state: disks, chunks and their space.
#[derive(Debug, Default)]
pub struct ChunkTable {
    /// Removed disks stay, so that they are known if they come back.
    disks: BTreeMap<DiskId, Disk>,
    by_node: BTreeMap<String, BTreeSet<DiskId>>,
    /// A captured state shares the chunks while it is encoded, so a change may have to copy one.
    chunks: BTreeMap<ChunkId, Arc<Chunk>>,
    volume_space: SpaceByVolume,
    /// The latest changes, so that a leader need examine only those chunks. Not stored.
    change_log: VecDeque<(ChunkId, Change)>,
    change_log_end: usize,
}

impl ChunkTable {
    pub fn disk(&self, id: DiskId) -> Option<&Disk> {
        self.disks.get(&id)
    }

    pub fn disk_record(&self, id: DiskId) -> Option<&stored::Disk> {
        self.disk(id).map(|disk| &disk.record)
    }

    pub fn disks(&self) -> impl Iterator<Item = (DiskId, &Disk)> {
        self.disks.iter().map(|(&id, disk)| (id, disk))
    }

    /// A node's disks, without the removed ones.
    pub fn disks_of(&self, node: &str) -> impl Iterator<Item = (DiskId, &Disk)> {
        self.by_node.get(node).into_iter().flatten().map(|id| (*id, &self.disks[id]))
    }

    pub fn disk_ids_of(&self, node: &str) -> impl Iterator<Item = DiskId> {
        self.disks_of(node).map(|(id, _)| id)
    }

    pub fn replicas_on(&self, node: &str) -> usize {
        self.disks_of(node).map(|(_, disk)| disk.chunks.len()).sum()
    }

    /// The chunk and, if it is a shard, its siblings.
    pub fn with_siblings(&self, id: ChunkId) -> impl Iterator<Item = ChunkId> + use<> {
        let group = self.get(id).and_then(|chunk| chunk.group());
        let others = group.into_iter().flat_map(Group::shards).filter(move |&shard| shard != id);
        std::iter::once(id).chain(others)
    }

    pub fn get(&self, id: ChunkId) -> Option<&stored::Chunk> {
        self.chunks.get(&id).map(|chunk| &chunk.record)
    }

    pub fn is_open(&self, id: ChunkId) -> bool {
        self.get(id).is_some_and(|chunk| chunk.sealed_bytes.is_none())
    }

    /// Looks up an unsealed chunk for the one segment that references it.
    pub fn unsealed(&self, id: ChunkId, segment: SegmentId) -> ApiResult<&stored::Chunk> {
        let found = self.get(id).filter(|_| self.is_open(id) && self.referrers(id) == [segment]);
        let message = || format!("segment {segment} has no unsealed chunk {id}");
        found.ok_or_else(|| failure(Code::Invalid, message()))
    }

    /// The disks that the chunk and its siblings list.
    pub fn disks_of_group(&self, id: ChunkId) -> impl Iterator<Item = DiskId> {
        self.with_siblings(id).filter_map(|id| self.get(id)).flat_map(stored::Chunk::disk_ids)
    }

    pub fn referrers(&self, id: ChunkId) -> &[SegmentId] {
        self.chunks.get(&id).map_or(&[], |chunk| &chunk.referrers)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (ChunkId, &Arc<Chunk>)> {
        self.chunks.iter().map(|(&id, chunk)| (id, chunk))
    }

    pub fn ids(&self, range: RangeInclusive<ChunkId>) -> impl Iterator<Item = ChunkId> {
        self.chunks.range(range).map(|(&id, _)| id)
    }

    pub fn space_of(&self, volume: VolumeId) -> VolumeSpace {
        self.volume_space.of(volume)
    }

    pub fn change_log_end(&self) -> usize {
        self.change_log_end
    }

    /// The changes since the change log ended at `end`, unless they have been forgotten.
    pub fn changes_since(&self, end: usize) -> Option<impl Iterator<Item = &(ChunkId, Change)>> {
        let start = self.change_log.len().checked_sub(self.change_log_end.checked_sub(end)?)?;
        Some(self.change_log.range(start..))
    }

    fn note_change(&mut self, id: ChunkId, change: Change) {
        if self.change_log.len() == CHANGE_LOG_MAX {
            self.change_log.pop_front();
        }
        self.change_log.push_back((id, change));
        self.change_log_end += 1;
    }

    fn count_disk(&mut self, sign: Sign, id: DiskId) {
        for chunk in self.disks[&id].chunks.iter().map(|chunk| &self.chunks[chunk]) {
            self.volume_space.count(sign, &chunk.record, &chunk.referrers, &self.disks);
        }
    }

    pub fn put_disk(&mut self, record: stored::Disk) {
        let id = DiskId(record.id);
        let reshaped = self.disk(id).is_some_and(|d| d.record.extent_bytes != record.extent_bytes);
        if reshaped {
            self.count_disk(SUBTRACT, id);
        }
        let disk = self.disks.entry(id).or_default();
        let old = std::mem::replace(&mut disk.record, record);
        if let Some(ids) = self.by_node.get_mut(&old.node) {
            ids.remove(&id);
        }
        if !disk.record.is_removed() {
            self.by_node.entry(disk.record.node.clone()).or_default().insert(id);
        }
        if reshaped {
            (disk.reserved_bytes, disk.sealed_bytes) = (0, 0);
            for chunk in std::mem::take(&mut disk.chunks) {
                disk.reserve(&self.chunks[&chunk].record);
            }
            self.count_disk(ADD, id);
        }
    }

    pub fn raise_revisions(&mut self, command: &stored::RaiseRevisions) {
        for (&id, &revision) in &command.revisions {
            if let Some(disk) = self.disks.get_mut(&DiskId(id)) {
                disk.record.revision = disk.record.revision.max(revision);
            }
        }
    }

    /// The newest of the chunks that a disk is known to have stored.
    pub fn newest_stored(&self, id: DiskId) -> Option<ChunkId> {
        self.disks.get(&id)?.chunks.iter().rev().copied().find(|chunk| {
            let chunk = &self.chunks[chunk].record;
            chunk.in_use && chunk.disks.contains(&id.0) && !chunk.behind.contains(&id.0)
        })
    }

    /// Whether the disk has room for the claim, beyond the space that it must keep free.
    pub fn has_room_for(&self, claim: &stored::Claim, length_bytes: u32) -> bool {
        self.disk(DiskId(claim.disk)).is_some_and(|disk| {
            let after_bytes = disk.reserved_bytes + disk.record.footprint_bytes(length_bytes);
            disk.record.is_present()
                && after_bytes.saturating_add(claim.keep_bytes) <= disk.record.capacity_bytes
        })
    }

    /// Adds a chunk, whose disks must be known.
    pub fn insert(&mut self, record: stored::Chunk) {
        let id = ChunkId(record.id);
        for disk in record.reserved_disks() {
            self.disks.get_mut(&disk).expect("a known disk").reserve(&record);
        }
        self.chunks.insert(id, Arc::new(Chunk { record, referrers: Vec::with_capacity(1) }));
    }

    /// Changes a chunk, and updates the space accounts of its disks and volumes.
    fn edit(&mut self, id: ChunkId, change: Change, edit: impl FnOnce(&mut stored::Chunk)) {
        let Chunk { record, referrers } =
            Arc::make_mut(self.chunks.get_mut(&id).expect("a known chunk"));
        self.volume_space.count(SUBTRACT, record, referrers, &self.disks);
        for disk in record.reserved_disks() {
            self.disks.get_mut(&disk).expect("a known disk").unreserve(record);
        }
        edit(record);
        for disk in record.reserved_disks() {
            self.disks.get_mut(&disk).expect("a known disk").reserve(record);
        }
        self.volume_space.count(ADD, record, referrers, &self.disks);
        self.note_change(id, change);
    }

    pub fn allocate(&mut self, record: stored::Chunk, referrer: SegmentId) {
        let id = ChunkId(record.id);
        self.insert(record);
        self.add_reference(id, referrer);
        self.note_change(id, Change::Advanced);
    }

    pub fn activate(&mut self, id: ChunkId) {
        self.edit(id, Change::Advanced, |chunk| chunk.in_use = true);
    }

    pub fn seal(&mut self, seal: &stored::update_segment::Seal) {
        self.edit(ChunkId(seal.chunk), Change::Advanced, |chunk| {
            let whole = |disk: &u64| seal.complete_on.contains(disk);
            chunk.behind = chunk.disks.iter().copied().filter(|disk| !whole(disk)).collect();
            chunk.disks.extend(chunk.placed.drain(..).filter(whole));
            (chunk.sealed_bytes, chunk.in_use) = (Some(seal.length_bytes), true);
        });
    }

    /// Adopts a seal that earlier masters committed. The chunk's replicas may have moved since.
    pub fn adopt_seal(&mut self, sealed: &stored::accept_restored::Sealed) {
        self.edit(ChunkId(sealed.chunk), Change::Rearranged, |chunk| {
            chunk.disks.retain(|disk| !sealed.disks.contains(disk));
            (chunk.behind, chunk.placed) = (chunk.disks.clone(), Vec::new());
            chunk.disks.extend(&sealed.disks);
            chunk.sealed_bytes = Some(sealed.length_bytes);
        });
    }

    pub fn relocate(&mut self, change: stored::relocate::Change) {
        self.edit(ChunkId(change.chunk), Change::Rearranged, |chunk| {
            chunk.behind.retain(|d| change.to.contains(d) && !change.relies_on.contains(d));
            chunk.disks = change.to;
        });
    }

    pub fn set_copies(&mut self, id: ChunkId, copies: u32) {
        let redundancy = Some(Redundancy::Copies(copies).into());
        self.edit(id, Change::Rearranged, |chunk| chunk.redundancy = redundancy);
    }

    pub fn add_placed_copy(&mut self, id: ChunkId, disk: DiskId) {
        self.edit(id, Change::Rearranged, |chunk| chunk.placed.push(disk.0));
    }

    /// Makes the leader examine a chunk again, because a segment that references it has changed.
    pub fn mark_changed(&mut self, id: ChunkId) {
        self.note_change(id, Change::Rearranged);
    }

    pub fn add_reference(&mut self, id: ChunkId, referrer: SegmentId) {
        let chunk = Arc::make_mut(self.chunks.get_mut(&id).expect("a known chunk"));
        chunk.referrers.push(referrer);
        self.volume_space.count(ADD, &chunk.record, &[referrer], &self.disks);
    }

    /// Removes a segment's reference to a chunk, and deletes the chunk if that was the last.
    pub fn release(&mut self, id: ChunkId, referrer: SegmentId) {
        let chunk = Arc::make_mut(self.chunks.get_mut(&id).expect("a held chunk"));
        for referrer in chunk.referrers.extract_if(.., |other| *other == referrer) {
            self.volume_space.count(SUBTRACT, &chunk.record, &[referrer], &self.disks);
        }
        if !chunk.referrers.is_empty() {
            return self.note_change(id, Change::Rearranged);
        }
        let change = Change::Deleted { reserved_bytes: chunk.record.reserved_bytes() };
        self.edit(id, change, |chunk| (chunk.disks, chunk.placed) = Default::default());
        self.chunks.remove(&id);
    }
}
