//! Commands on volumes.

use cairn_protocol::{ChunkId, VolumeId, code::Redundancy};

use super::attachments::check_detached;
use crate::{
    State,
    failure::{ApiResult, Code, refuse},
    stored::{self, Purpose, Volume},
};

impl State {
    pub(super) fn check_name_is_free(&self, name: &str) -> ApiResult<()> {
        if self.blocks.volume_named(name).is_err() {
            return Ok(());
        }
        refuse(Code::Exists, format!("volume {name} already exists; choose another name"))
    }

    pub(crate) fn create_volume(&mut self, volume: Volume) -> ApiResult<VolumeId> {
        self.check_name_is_free(&volume.name)?;
        let id = self.issue_volume();
        self.add_volume(id, volume);
        Ok(id)
    }

    pub(super) fn add_volume(&mut self, id: VolumeId, volume: Volume) {
        let attachment = self.issue_epoch().0;
        let name_freed_unix_ms = self.take_name(&volume.name);
        self.blocks.insert_volume(Volume { id: id.0, attachment, name_freed_unix_ms, ..volume });
    }

    pub(crate) fn delete_volume(&mut self, command: &stored::DeleteVolume) -> ApiResult<()> {
        let volume = self.blocks.volume_named(&command.name)?;
        check_detached(volume, command.dead_attachment)?;
        let id = VolumeId(volume.id);
        self.keep_users_of_deleted(id);
        self.blocks.remove_volume(id);
        self.release_deleted(stored::VolumeStep { volume: id.0, step: command.step });
        self.free_name(&command.name, command.unix_ms);
        Ok(())
    }

    pub(crate) fn expire_temporary(&mut self, command: stored::ExpireTemporary) -> ApiResult<()> {
        let id = VolumeId(command.volume);
        let volume = self.blocks.volume(id)?;
        if command.snapshot != 0 {
            self.drop_snapshots(id, |it| it.id == command.snapshot && !it.temporary_for.is_empty());
        } else if !volume.temporary_for.is_empty() {
            let name = volume.name.clone();
            self.blocks.remove_volume(id);
            self.free_name(&name, command.unix_ms);
        }
        Ok(())
    }

    pub(crate) fn resize_volume(&mut self, command: stored::ResizeVolume) -> ApiResult<()> {
        let id = VolumeId(command.volume);
        let Volume { name, size_bytes, .. } = self.blocks.volume(id)?;
        if command.size_bytes < *size_bytes {
            let message = format!(
                "volume {name} has {size_bytes} bytes and cannot shrink; copy its data to a \
                 smaller volume instead"
            );
            return refuse(Code::Invalid, message);
        }
        self.blocks.volume_mut(id).size_bytes = command.size_bytes;
        Ok(())
    }

    pub(crate) fn set_volume(&mut self, command: stored::SetVolume) -> ApiResult<()> {
        let id = VolumeId(command.volume);
        let old = self.blocks.volume(id)?.limits.unwrap_or_default();
        self.blocks.volume_mut(id).limits = Some(stored::Limits {
            iops: command.iops.unwrap_or(old.iops),
            bytes_per_second: command.bytes_per_second.unwrap_or(old.bytes_per_second),
            burst_ms: command.burst_ms.or(old.burst_ms),
        });
        if command.redundancy.is_some() {
            self.blocks.volume_mut(id).redundancy = command.redundancy;
            self.blocks.set_convert_from(id, Some(0));
            self.convert_segments(id, command.step);
            self.blocks.bump_revisions(self.blocks.segment_ids(id));
        }
        Ok(())
    }

    /// Gives a replicated chunk the most copies that a volume which references it asks for. Repair
    /// then adds or drops replicas. Sealed data that is about to be coded gets no further copies.
    pub(super) fn update_copy_count(&mut self, id: ChunkId) {
        let Some(chunk) = self.chunks.get(id) else { return };
        let Redundancy::Copies(has) = chunk.redundancy_type() else { return };
        let is_data = chunk.sealed_bytes.is_some() && chunk.purpose() != Purpose::Checkpoint;
        let volumes = self.chunks.referrers(id).iter().flat_map(|s| self.blocks.volume(s.volume));
        let wanted = volumes.map(|volume| match volume.redundancy_type() {
            coded @ Redundancy::Coded(_) if is_data => coded.copies().min(has),
            redundancy => redundancy.copies(),
        });
        if let Some(copies) = wanted.max().filter(|&copies| copies != has) {
            self.chunks.set_copies(id, copies);
        }
    }
}
