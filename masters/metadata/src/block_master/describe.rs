//! Converts stored records to the API's messages, as far as replicated state can fill them in.

use cairn_protocol::{ChunkId, SegmentId, VolumeId, pb};

use super::users::users_of;
use crate::{
    State,
    failure::ApiResult,
    stored::{self, Purpose, Role, entry::Step},
};

pub fn segment_route(state: &State, id: SegmentId) -> pb::SegmentRoute {
    let Some(segment) = state.blocks.segment(id) else {
        return pb::SegmentRoute { index: id.index, ..Default::default() };
    };
    let process = state.nodes.process(&segment.node, Role::Blockserver);
    pb::SegmentRoute {
        index: id.index,
        epoch: segment.epoch,
        node: segment.node.clone(),
        address: process.map(|process| process.address.clone()).unwrap_or_default(),
        thread: segment.thread,
    }
}

/// Fills in all fields but `holder_alive` and `used_bytes`.
pub fn volume_info(state: &State, volume: &stored::Volume) -> pb::VolumeInfo {
    let mut info = volume_summary(state, volume);
    for route in &mut info.segments {
        *route = segment_route(state, stored::segment_id(volume.id, route.index));
    }
    let snapshots = volume.snapshots.iter().filter(|snapshot| !snapshot.pending);
    for (described, snapshot) in info.snapshots.iter_mut().zip(snapshots) {
        described.segments.clone_from(&snapshot.segments);
    }
    info
}

/// Like [`volume_info`], for a list: it leaves out what only I/O needs.
pub fn volume_summary(state: &State, volume: &stored::Volume) -> pb::VolumeInfo {
    let segments = state.blocks.segments_of(VolumeId(volume.id)).map(|segment| pb::SegmentRoute {
        index: segment.index,
        node: segment.node.clone(),
        ..<_>::default()
    });
    let space = state.chunks.space_of(VolumeId(volume.id));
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
        users: users_of(&state.cluster, volume).map(Into::into).collect(),
        limits: Some(volume.effective_limits()),
        snapshots: snapshots.collect(),
        stored_bytes: space.stored_bytes,
        raw_bytes: space.raw_bytes,
        stored_as: stored_as.map(|(redundancy, bytes)| (redundancy.to_string(), bytes)).collect(),
        cloned_from: volume.cloned_from.clone(),
        parent_deleted: state.blocks.is_parent_deleted(volume),
        hold: volume.hold_reason(),
        created_unix_s: volume.created_unix_s,
        name_freed_unix_ms: volume.name_freed_unix_ms,
        ..Default::default()
    }
}

pub fn chunk_info(state: &State, id: ChunkId) -> Option<pb::ChunkInfo> {
    let chunk = state.chunks.get(id)?;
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
        references: state.chunks.referrers(id).len().try_into().unwrap_or(u32::MAX),
        group: chunk.group().map(Into::into),
        copies: chunk.copies().try_into().unwrap_or(u32::MAX),
        loss_accepted: false,
    })
}

/// Fills in all fields but `revision`, `disks`, `chunks_to_seal` and `chunks_to_evacuate`.
pub fn segment_info(state: &State, segment: &stored::Segment) -> ApiResult<pb::SegmentInfo> {
    let volume = state.blocks.volume(VolumeId(segment.volume))?;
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
        Some(pb::ChunkInfo { loss_accepted, ..chunk_info(state, chunk)? })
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
        snapshot_horizon: state.cluster.snapshot_horizon().0,
        ..Default::default()
    })
}
