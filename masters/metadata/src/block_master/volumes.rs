//! Commands on volumes.

use cairn_protocol::VolumeId;

use super::{
    BlockTable,
    steps::{convert_segments, release_deleted},
    users::keep_users_of_deleted,
};
use crate::{
    failure::{ApiResult, Code, refuse},
    state::tables::Tables,
    stored::{self, Cluster, Volume},
};

pub fn create_volume(tables: Tables, volume: Volume) -> ApiResult<VolumeId> {
    let Tables { cluster, blocks, .. } = tables;
    blocks.check_name_is_free(&volume.name)?;
    let id = cluster.issue_volume();
    add_volume(cluster, blocks, id, volume);
    Ok(id)
}

pub fn add_volume(cluster: &mut Cluster, blocks: &mut BlockTable, id: VolumeId, volume: Volume) {
    let attachment = cluster.issue_epoch().0;
    let name_freed_unix_ms = cluster.take_name(&volume.name);
    blocks.insert_volume(Volume { id: id.0, attachment, name_freed_unix_ms, ..volume });
}

pub fn delete_volume(tables: Tables, command: &stored::DeleteVolume) -> ApiResult<()> {
    let Tables { cluster, blocks, chunks, .. } = tables;
    let volume = blocks.volume_named(&command.name)?;
    volume.check_detached(command.dead_attachment)?;
    let id = VolumeId(volume.id);
    keep_users_of_deleted(cluster, blocks, id);
    blocks.remove_volume(id);
    release_deleted(blocks, chunks, stored::VolumeStep { volume: id.0, step: command.step });
    cluster.free_name(&command.name, command.unix_ms);
    Ok(())
}

pub fn expire_temporary(tables: Tables, command: stored::ExpireTemporary) -> ApiResult<()> {
    let Tables { cluster, blocks, .. } = tables;
    let id = VolumeId(command.volume);
    let volume = blocks.volume(id)?;
    if command.snapshot != 0 {
        blocks.drop_snapshots(id, |it| it.id == command.snapshot && !it.temporary_for.is_empty());
    } else if !volume.temporary_for.is_empty() {
        let name = volume.name.clone();
        blocks.remove_volume(id);
        cluster.free_name(&name, command.unix_ms);
    }
    Ok(())
}

pub fn resize_volume(blocks: &mut BlockTable, command: stored::ResizeVolume) -> ApiResult<()> {
    let id = VolumeId(command.volume);
    let Volume { name, size_bytes, .. } = blocks.volume(id)?;
    if command.size_bytes < *size_bytes {
        let message = format!(
            "volume {name} has {size_bytes} bytes and cannot shrink; copy its data to a \
             smaller volume instead"
        );
        return refuse(Code::Invalid, message);
    }
    blocks.volume_mut(id).size_bytes = command.size_bytes;
    Ok(())
}

pub fn set_volume(tables: Tables, command: stored::SetVolume) -> ApiResult<()> {
    let Tables { blocks, chunks, .. } = tables;
    let id = VolumeId(command.volume);
    let old = blocks.volume(id)?.limits.unwrap_or_default();
    blocks.volume_mut(id).limits = Some(stored::Limits {
        iops: command.iops.unwrap_or(old.iops),
        bytes_per_second: command.bytes_per_second.unwrap_or(old.bytes_per_second),
        burst_ms: command.burst_ms.or(old.burst_ms),
    });
    if command.redundancy.is_some() {
        blocks.volume_mut(id).redundancy = command.redundancy;
        blocks.set_convert_from(id, Some(0));
        convert_segments(blocks, chunks, id, command.step);
        blocks.bump_revisions(blocks.segment_ids(id));
    }
    Ok(())
}
