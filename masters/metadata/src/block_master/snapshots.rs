//! Commands on snapshots.

use cairn_protocol::{SnapshotId, VolumeId};

use super::{BlockTable, attachments::set_holder};
use crate::{
    failure::{ApiResult, Code, refuse},
    state::tables::Tables,
    stored::{self, Segment, Snapshot, entry::Step},
};

pub fn begin_snapshot(tables: Tables, command: stored::BeginSnapshot) -> ApiResult<SnapshotId> {
    let Tables { cluster, blocks, .. } = tables;
    let volume = blocks.volume_named(&command.volume)?;
    if volume.snapshot_named(&command.name).is_ok() {
        let (volume, name) = (&volume.name, &command.name);
        let message = format!("snapshot {volume}@{name} already exists; choose another name");
        return refuse(Code::Exists, message);
    }
    let volume = VolumeId(volume.id);
    blocks.drop_snapshots(volume, |snapshot| snapshot.name == command.name);
    let id = cluster.issue_snapshot();
    blocks.pending.insert(id, volume);
    blocks.volume_mut(volume).snapshots.push(Snapshot {
        id: id.0,
        name: command.name,
        pending: true,
        created_unix_s: command.unix_s,
        fingerprint: command.fingerprint,
        temporary_for: command.temporary_for,
        ..Snapshot::default()
    });
    Ok(id)
}

pub fn finish_snapshot(blocks: &mut BlockTable, command: &stored::FinishSnapshot) -> ApiResult<()> {
    let id = VolumeId(command.volume);
    let volume = blocks.volume(id)?;
    let at = match volume.snapshots.iter().position(|s| s.id == command.snapshot) {
        Some(at) if volume.snapshots[at].pending => at,
        None if !command.abandon => {
            return refuse(Code::Stale, "the snapshot was abandoned; take it again");
        }
        _ => return Ok(()),
    };
    let is_cut = |segment: &Segment| command.cuts.get(&segment.index) == Some(&segment.epoch);
    if command.abandon || !blocks.segments_of(id).all(is_cut) {
        blocks.drop_snapshots(id, |snapshot| snapshot.id == command.snapshot);
        let message = "a segment changed hands or was first written while the snapshot was \
                       being cut; take it again";
        return if command.abandon { Ok(()) } else { refuse(Code::Stale, message) };
    }
    let segments = blocks.segments_of(id).map(|segment| segment.index).collect();
    blocks.pending.remove(&SnapshotId(command.snapshot));
    let volume = blocks.volume_mut(id);
    let snapshot = &mut volume.snapshots[at];
    (snapshot.pending, snapshot.segments) = (false, segments);
    snapshot.size_bytes = volume.size_bytes;
    Ok(())
}

pub fn delete_snapshot(blocks: &mut BlockTable, command: &stored::DeleteSnapshot) -> ApiResult<()> {
    let volume = blocks.volume_named(&command.volume)?;
    let id = volume.snapshot_named(&command.name)?.id;
    blocks.drop_snapshots(VolumeId(volume.id), |snapshot| snapshot.id == id);
    Ok(())
}

pub fn rollback(tables: Tables, command: &stored::Rollback) -> ApiResult<VolumeId> {
    let Tables { cluster, blocks, .. } = tables;
    let volume = blocks.volume_named(&command.volume)?;
    let (id, snapshot) = (VolumeId(volume.id), volume.snapshot_named(&command.name)?.clone());
    volume.check_detached(command.dead_attachment)?;
    blocks.drop_snapshots(id, |snapshot| snapshot.pending);
    set_holder(blocks, id, String::new(), cluster.issue_epoch());
    blocks.volume_mut(id).mark_users_stale(&[]);
    for segment in blocks.segment_ids(id) {
        let has_cut = snapshot.segments.binary_search(&segment.index).is_ok();
        blocks.segment_mut(segment).append(Step::RevertTo(if has_cut { snapshot.id } else { 0 }));
        blocks.end_epoch(segment, cluster.issue_epoch());
    }
    Ok(id)
}
