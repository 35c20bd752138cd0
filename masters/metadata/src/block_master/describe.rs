//! Converts stored records to the API's messages, as far as replicated state can fill them in.

use std::collections::BTreeSet;

use cairn_protocol::{ChunkId, Geometry, SegmentId, VolumeId, code::Redundancy, pb};

use crate::{
    State,
    failure::{ApiResult, Code, failure},
    stored::{self, Purpose, Role, entry::Step},
};

/// Enough to make up for a late timer, and too little to show in a benchmark.
const DEFAULT_BURST_MS: u32 = 100;

impl stored::Volume {
    pub(crate) fn geometry(&self) -> ApiResult<Geometry> {
        Geometry::new(self.size_bytes, self.segment_bytes, self.stripe_bytes, self.stripe_width)
            .map_err(|error| failure(Code::Invalid, error))
    }

    pub(crate) fn effective_limits(&self) -> pb::Limits {
        let stored::Limits { iops, bytes_per_second, burst_ms } = self.limits.unwrap_or_default();
        pb::Limits { iops, bytes_per_second, burst_ms: burst_ms.unwrap_or(DEFAULT_BURST_MS) }
    }
}

impl State {
    pub(crate) fn volume_name(&self, id: VolumeId) -> Option<String> {
        self.blocks.volume(id).ok().map(|volume| volume.name.clone())
    }

    /// The volumes that need any of these chunks.
    pub(crate) fn volumes_of(&self, chunks: impl Iterator<Item = ChunkId>) -> BTreeSet<String> {
        let ids: BTreeSet<_> = chunks
            .flat_map(|chunk| {
                let referrers = self.chunks.referrers(chunk).iter();
                // The restore's status reports what a held volume lacks, with another remedy.
                let counts = move |&&id: &&_| self.needs(id, chunk) && !self.is_held(id);
                referrers.filter(counts).map(|id| id.volume)
            })
            .collect();
        ids.into_iter().filter_map(|id| self.volume_name(id)).collect()
    }

    pub(crate) fn copies_of(&self, id: SegmentId) -> usize {
        self.blocks.volume(id.volume).map_or(3, |it| it.redundancy_type().copies() as usize)
    }

    /// The redundancies with which volumes' data is stored now.
    pub(crate) fn redundancies_in_use(&self) -> BTreeSet<Redundancy> {
        let mut all = BTreeSet::new();
        for volume in self.blocks.volumes() {
            let space = self.chunks.space_of(VolumeId(volume.id));
            all.extend(space.stored_as.keys());
            let log = Redundancy::Copies(volume.redundancy_type().copies());
            all.extend((space.raw_bytes > 0).then_some(log));
        }
        all
    }

    pub(crate) fn segment_route(&self, id: SegmentId) -> pb::SegmentRoute {
        let Some(segment) = self.blocks.segment(id) else {
            return pb::SegmentRoute { index: id.index, ..Default::default() };
        };
        let process = self.process(&segment.node, Role::Blockserver);
        pb::SegmentRoute {
            index: id.index,
            epoch: segment.epoch,
            node: segment.node.clone(),
            address: process.map(|process| process.address.clone()).unwrap_or_default(),
            thread: segment.thread,
        }
    }

    /// Fills in all fields but `holder_alive` and `used_bytes`.
    pub(crate) fn volume_info(&self, volume: &stored::Volume) -> pb::VolumeInfo {
        let mut info = self.volume_summary(volume);
        for route in &mut info.segments {
            *route = self.segment_route(stored::segment_id(volume.id, route.index));
        }
        let snapshots = volume.snapshots.iter().filter(|snapshot| !snapshot.pending);
        for (described, snapshot) in info.snapshots.iter_mut().zip(snapshots) {
            described.segments.clone_from(&snapshot.segments);
        }
        info
    }

    /// Like [`Self::volume_info`], for a list: it leaves out what only I/O needs.
    pub(crate) fn volume_summary(&self, volume: &stored::Volume) -> pb::VolumeInfo {
        let segments = self.blocks.segments_of(VolumeId(volume.id)).map(|segment| {
            pb::SegmentRoute { index: segment.index, node: segment.node.clone(), ..<_>::default() }
        });
        let space = self.chunks.space_of(VolumeId(volume.id));
        let stored_as = space.stored_as.into_iter();
        let snapshots = volume.snapshots.iter().filter(|snapshot| !snapshot.pending);
        let snapshots = snapshots.map(|snapshot| pb::SnapshotInfo {
            id: snapshot.id,
            name: snapshot.name.clone(),
            size_bytes: snapshot.size_bytes,
            segments: Vec::new(),
            created_unix_s: snapshot.created_unix_s,
            fingerprint: snapshot.fingerprint,
        });
        pb::VolumeInfo {
            id: volume.id,
            name: volume.name.clone(),
            size_bytes: volume.size_bytes,
            segment_bytes: volume.segment_bytes,
            stripe_bytes: volume.stripe_bytes,
            stripe_width: volume.stripe_width,
            redundancy: volume.redundancy_type().to_string(),
            segments: segments.collect(),
            attachment: volume.attachment,
            holder: volume.holder.clone(),
            successor: volume.successor.clone(),
            client_host: volume.client_host.clone(),
            successor_host: volume.successor_host.clone(),
            users: self.users_of(volume).map(Into::into).collect(),
            limits: Some(volume.effective_limits()),
            snapshots: snapshots.collect(),
            stored_bytes: space.stored_bytes,
            raw_bytes: space.raw_bytes,
            stored_as: stored_as
                .map(|(redundancy, bytes)| (redundancy.to_string(), bytes))
                .collect(),
            cloned_from: volume.cloned_from.clone(),
            parent_deleted: self.is_parent_deleted(volume),
            hold: volume.hold_reason(),
            created_unix_s: volume.created_unix_s,
            name_freed_unix_ms: volume.name_freed_unix_ms,
            ..Default::default()
        }
    }

    pub(crate) fn chunk_info(&self, id: ChunkId) -> Option<pb::ChunkInfo> {
        let chunk = self.chunks.get(id)?;
        let purpose = match chunk.purpose() {
            Purpose::Log => pb::ChunkPurpose::Log,
            Purpose::Cold => pb::ChunkPurpose::Cold,
            Purpose::Checkpoint => pb::ChunkPurpose::Checkpoint,
        };
        Some(pb::ChunkInfo {
            id: id.0,
            purpose: purpose.into(),
            alignment_bytes: chunk.alignment_bytes,
            capacity_bytes: chunk.capacity_bytes,
            sealed_bytes: chunk.sealed_bytes,
            disks: chunk.disks.clone(),
            references: self.chunks.referrers(id).len().try_into().unwrap_or(u32::MAX),
            group: chunk.group().map(Into::into),
            copies: chunk.copies().try_into().unwrap_or(u32::MAX),
            loss_accepted: false,
        })
    }

    /// Fills in all fields but `revision`, `disks`, `chunks_to_seal` and `chunks_to_evacuate`.
    pub(crate) fn segment_info(&self, segment: &stored::Segment) -> ApiResult<pb::SegmentInfo> {
        let volume = self.blocks.volume(VolumeId(segment.volume))?;
        let log = segment.log.iter().map(|entry| pb::LogEntry {
            position: entry.position,
            step: entry.step.clone().map(|step| match step {
                Step::Chunk(chunk) => pb::log_entry::Step::Chunk(chunk),
                Step::RevertTo(snapshot) => pb::log_entry::Step::RevertTo(snapshot),
                Step::AcceptedLoss(stored::Loss { chunks }) => {
                    pb::log_entry::Step::AcceptedLoss(pb::AcceptedLoss { chunks })
                }
            }),
        });
        let describe = |chunk: ChunkId| {
            let loss_accepted = segment.loss_accepted.binary_search(&chunk.0).is_ok();
            Some(pb::ChunkInfo { loss_accepted, ..self.chunk_info(chunk)? })
        };
        Ok(pb::SegmentInfo {
            code: volume.redundancy_type().scheme().map(Into::into),
            copies: volume.redundancy_type().copies(),
            segment: Some(segment.id().into()),
            epoch: segment.epoch,
            size_bytes: volume.segment_bytes,
            attachment: volume.attachment,
            checkpoint: segment.checkpoint.clone(),
            log: log.collect(),
            chunks: segment.listed().filter_map(describe).collect(),
            snapshots: volume.snapshots.iter().map(|snapshot| snapshot.id).collect(),
            snapshot_horizon: self.snapshot_horizon().0,
            ..Default::default()
        })
    }
}
