//! The owner's copy of a segment's metadata, which the masters hold.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use cairn_protocol::{
    ChunkId, DiskId, SnapshotId,
    code::{Group, Redundancy, Scheme},
    pb::{self, ChunkPurpose, log_entry::Step},
    unit::UNIT_STRIDE,
    wire::Replica,
};
use cairn_reactor::{Instant, now};

use crate::disks::DiskList;

/// A part of a segment's description that this release does not know. To go on without it could
/// serve wrong data, so the segment is not served here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a newer release on its BlockServer, which does not know one of its {0}")]
pub struct Unsupported(&'static str);

/// Where a chunk is in its life, as its segment's owner sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChunkState {
    Open,
    /// Its length is final, but the masters have not committed it yet.
    Sealing,
    Sealed,
    /// It was open at segment recovery, and no replica was left to tell its length.
    Lost,
}

/// The owner's record of one of the segment's chunks.
pub struct Chunk {
    pub id: ChunkId,
    pub purpose: ChunkPurpose,
    pub alignment_bytes: u32,
    pub capacity_bytes: u32,
    pub state: Cell<ChunkState>,
    /// The acknowledged length.
    pub length_bytes: Cell<u32>,
    pub disks: RefCell<DiskList>,
    pub references: Cell<u32>,
    /// It is a shard of this group.
    pub group: Option<Group>,
    copies: Cell<u32>,
    pub loss_accepted: Cell<bool>,
    /// It was placed on a disk that its owner avoids, so a new chunk would get that disk too.
    pub needs_slow_disk: Cell<bool>,
    /// When it was sealed, or first seen.
    pub finished_at: Cell<Instant>,
    /// Each read in progress holds a clone, which keeps the chunk from being released.
    pub readers: Rc<()>,
}

fn disks_of(info: &pb::ChunkInfo) -> DiskList {
    info.disks.iter().copied().map(DiskId).collect()
}

impl Chunk {
    pub fn new(info: &pb::ChunkInfo) -> Result<Rc<Self>, Unsupported> {
        let group = info.group.map(|group| Group::of(group).ok_or(Unsupported("erasure codes")));
        Ok(Rc::new(Self {
            id: ChunkId(info.id),
            purpose: info.purpose.try_into().map_err(|_| Unsupported("kinds of chunk"))?,
            alignment_bytes: info.alignment_bytes,
            capacity_bytes: info.capacity_bytes,
            state: Cell::new(info.sealed_bytes.map_or(ChunkState::Open, |_| ChunkState::Sealed)),
            length_bytes: Cell::new(info.sealed_bytes.unwrap_or(0)),
            disks: RefCell::new(disks_of(info)),
            references: Cell::new(info.references),
            group: group.transpose()?,
            copies: Cell::new(info.copies),
            loss_accepted: Cell::new(info.loss_accepted),
            needs_slow_disk: Cell::new(false),
            finished_at: Cell::new(now()),
            readers: Rc::default(),
        }))
    }

    pub fn redundancy(&self) -> Redundancy {
        self.group.map_or(Redundancy::Copies(self.copies.get()), |g| Redundancy::Coded(g.scheme))
    }

    /// The chunks that GC moves and releases together with it, itself among them.
    pub fn group_members(&self) -> impl Iterator<Item = ChunkId> + use<> {
        let alone = self.group.is_none().then_some(self.id);
        self.group.into_iter().flat_map(Group::shards).chain(alone)
    }

    pub fn disks(&self) -> DiskList {
        self.disks.borrow().clone()
    }

    pub fn replica_on(&self, disk: DiskId) -> Replica {
        Replica { disk, chunk: self.id }
    }

    /// How many units one append at `offset_bytes` has room for.
    pub fn room_units(&self, offset_bytes: u32) -> u32 {
        (self.capacity_bytes - offset_bytes) / UNIT_STRIDE
    }

    /// Whether its length is final, and it will stay listed until a checkpoint releases it.
    pub fn is_finished(&self) -> bool {
        matches!(self.state.get(), ChunkState::Sealing | ChunkState::Sealed)
            && self.length_bytes.get() > 0
    }
}

/// A segment's chunks, log steps and snapshots, and the changes not yet committed to them.
pub struct SegmentMeta {
    pub revision: u64,
    /// How sealed data should be kept.
    pub redundancy: Redundancy,
    pub checkpoint: Vec<ChunkId>,
    /// By position.
    pub log: BTreeMap<u64, Step>,
    pub chunks: BTreeMap<ChunkId, Rc<Chunk>>,
    /// These go to the masters with the next update, and stay here until it is committed.
    pub seals: Vec<pb::Seal>,
    pub discards: Vec<u64>,
    /// A chunk that replay needs has no disk left, or is a checkpoint with lost blocks, so only the
    /// index in memory has its contents.
    pub history_lost: bool,
    /// The chunks of which every copy lacks some blocks.
    pub to_evacuate: Vec<ChunkId>,
    /// The index's changes take memory that the worker needs, and only a checkpoint frees it.
    pub index_is_too_dirty: Cell<bool>,
    /// Sorted.
    snapshots: Vec<u64>,
    snapshot_horizon: u64,
}

impl SegmentMeta {
    pub fn new(info: &pb::SegmentInfo) -> Result<Self, Unsupported> {
        let step = |entry: &pb::LogEntry| Some((entry.position, entry.step.clone()?));
        let log: Option<_> = info.log.iter().map(step).collect();
        let chunk = |info: &pb::ChunkInfo| Ok((ChunkId(info.id), Chunk::new(info)?));
        let mut meta = Self {
            revision: 0,
            redundancy: Redundancy::Copies(info.copies),
            checkpoint: info.checkpoint.iter().copied().map(ChunkId).collect(),
            log: log.ok_or(Unsupported("log steps"))?,
            chunks: info.chunks.iter().map(chunk).collect::<Result<_, _>>()?,
            seals: Vec::new(),
            discards: Vec::new(),
            history_lost: false,
            to_evacuate: Vec::new(),
            index_is_too_dirty: Cell::new(false),
            snapshots: Vec::new(),
            snapshot_horizon: 0,
        };
        meta.refresh(info)?;
        Ok(meta)
    }

    /// Applies the changes that others may make within an epoch. Returns whether they bear on GC.
    pub(super) fn refresh(&mut self, info: &pb::SegmentInfo) -> Result<bool, Unsupported> {
        let scheme = info.code.map(|code| Scheme::of(code).ok_or(Unsupported("erasure codes")));
        let scheme = scheme.transpose()?;
        self.revision = info.revision;
        let redundancy = scheme.map_or(Redundancy::Copies(info.copies), Redundancy::Coded);
        let mut changed = std::mem::replace(&mut self.redundancy, redundancy) != redundancy;
        let to_evacuate: Vec<_> = info.chunks_to_evacuate.iter().copied().map(ChunkId).collect();
        changed |= to_evacuate != self.to_evacuate;
        self.to_evacuate = to_evacuate;
        self.snapshots.clone_from(&info.snapshots);
        self.snapshots.sort_unstable();
        self.snapshot_horizon = info.snapshot_horizon;
        for fresh in &info.chunks {
            if let Some(chunk) = self.chunks.get(&ChunkId(fresh.id)) {
                chunk.disks.replace(disks_of(fresh));
                changed |= chunk.references.replace(fresh.references) != fresh.references;
                changed |= chunk.copies.replace(fresh.copies) != fresh.copies;
                chunk.loss_accepted.set(fresh.loss_accepted);
            }
        }
        Ok(changed)
    }

    pub fn last_position(&self) -> u64 {
        self.log.last_key_value().map_or(0, |(&position, _)| position)
    }

    /// The log's chunks, in order.
    pub fn log_chunks(&self) -> impl Iterator<Item = &Rc<Chunk>> {
        self.log.values().filter_map(|step| match step {
            Step::Chunk(id) => self.chunks.get(&ChunkId(*id)),
            Step::RevertTo(_) | Step::AcceptedLoss(_) => None,
        })
    }

    /// Whether the operator has accepted a loss since a chunk joined the log.
    pub fn accepts_loss_in(&self, chunk: ChunkId) -> bool {
        let mut since = self.log.values().skip_while(|step| **step != Step::Chunk(chunk.0));
        since.any(|step| matches!(step, Step::AcceptedLoss(_)))
    }

    /// The chunks that loading the index reads.
    pub fn history(&self) -> impl Iterator<Item = &Rc<Chunk>> {
        self.checkpoint.iter().filter_map(|id| self.chunks.get(id)).chain(self.log_chunks())
    }

    /// Every replica of the chunk and of the rest of its group.
    pub fn group_replicas(&self, chunk: &Chunk) -> Vec<Replica> {
        let others = chunk.group_members().filter(|&id| id != chunk.id);
        let others = others.filter_map(|id| self.chunks.get(&id)).map(|shard| &**shard);
        let all = std::iter::once(chunk).chain(others);
        all.flat_map(|chunk| chunk.disks().into_iter().map(|disk| chunk.replica_on(disk))).collect()
    }

    /// The finished chunks that are not part of the checkpoint.
    pub fn finished_chunks(&self) -> Vec<Rc<Chunk>> {
        let finished = self.chunks.values().filter(|chunk| chunk.is_finished());
        finished.filter(|chunk| !self.checkpoint.contains(&chunk.id)).cloned().collect()
    }

    pub fn checkpoint_bytes(&self) -> u64 {
        let chunks = self.checkpoint.iter().filter_map(|id| self.chunks.get(id));
        chunks.map(|chunk| u64::from(chunk.length_bytes.get())).sum()
    }

    /// Whether the masters know of this snapshot.
    pub fn lists_snapshot(&self, snapshot: SnapshotId) -> bool {
        self.snapshots.binary_search(&snapshot.0).is_ok()
    }

    /// The snapshots that the masters list, and those that the log goes back to.
    pub fn needed_cuts(&self) -> Vec<SnapshotId> {
        let reverts = self.log.values().filter_map(|step| match step {
            Step::RevertTo(snapshot) => Some(snapshot),
            Step::Chunk(_) | Step::AcceptedLoss(_) => None,
        });
        let all = self.snapshots.iter().chain(reverts).copied().map(SnapshotId);
        all.filter(|&snapshot| snapshot != SnapshotId::NONE).collect()
    }

    pub fn keeps_snapshot(&self, snapshot: SnapshotId) -> bool {
        snapshot.0 >= self.snapshot_horizon || self.lists_snapshot(snapshot)
    }

    /// Mirrors an update that the masters have committed.
    pub(super) fn apply_committed(&mut self, update: &pb::UpdateSegment) {
        self.discards.drain(..update.discard.len());
        for seal in self.seals.drain(..update.seal.len()) {
            let id = ChunkId(seal.chunk);
            self.chunks[&id].state.set(ChunkState::Sealed);
            if seal.length_bytes == 0 {
                self.chunks.remove(&id);
                self.log.retain(|_, step| *step != Step::Chunk(seal.chunk));
            }
        }
        if let Some(checkpoint) = &update.checkpoint {
            let fresh = checkpoint.chunks.iter().copied().map(ChunkId).collect();
            let mut previous = std::mem::replace(&mut self.checkpoint, fresh);
            previous.retain(|id| !self.checkpoint.contains(id));
            for id in previous.into_iter().chain(checkpoint.release.iter().copied().map(ChunkId)) {
                self.chunks.remove(&id);
            }
            self.log = self.log.split_off(&(checkpoint.covers_position + 1));
            self.history_lost = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_from_a_newer_release_is_refused_by_name() {
        let code = Some(pb::Code { data: 1000, parity: 1000 });
        let empty = pb::SegmentInfo::default;
        let with_chunk = |chunk| pb::SegmentInfo { chunks: vec![chunk], ..empty() };
        let group = Some(pb::Group { first: 1, code });
        for (info, unknown) in [
            (pb::SegmentInfo { log: vec![pb::LogEntry::default()], ..empty() }, "log steps"),
            (pb::SegmentInfo { code, ..empty() }, "erasure codes"),
            (with_chunk(pb::ChunkInfo { group, ..Default::default() }), "erasure codes"),
            (with_chunk(pb::ChunkInfo { purpose: 99, ..Default::default() }), "kinds of chunk"),
        ] {
            assert_eq!(SegmentMeta::new(&info).err(), Some(Unsupported(unknown)));
        }
        assert!(SegmentMeta::new(&empty()).is_ok());
    }
}
