//! Commands on volumes and their attachments.

use cairn_protocol::{ChunkId, Epoch, VolumeId, code::Redundancy, control::ANY_SUCCESSOR};

use crate::{
    State,
    failure::{Answer, Code, refuse},
    stored::{self, Purpose, Volume},
};

/// Refuses unless nobody is attached but a holder that the leader found silent.
pub(super) fn check_detached(volume: &Volume, dead_attachment: u64) -> Answer<()> {
    if volume.holder.is_empty() || volume.attachment == dead_attachment {
        return Ok(());
    }
    let Volume { name, holder, .. } = volume;
    let message = format!(
        "volume {name} is attached to {holder}; disconnect it there, or run \
         `cairn volume detach {name} --force`"
    );
    refuse(Code::InUse, message)
}

impl State {
    pub(crate) fn create_volume(&mut self, volume: Volume) -> Answer<VolumeId> {
        if self.blocks.volume_named(&volume.name).is_ok() {
            return refuse(
                Code::Exists,
                format!("volume {} already exists; choose another name", volume.name),
            );
        }
        let (id, attachment) = (self.issue_volume(), self.issue_epoch().0);
        let name_freed_unix_ms = self.take_name(&volume.name);
        self.blocks.insert_volume(Volume { id: id.0, attachment, name_freed_unix_ms, ..volume });
        Ok(id)
    }

    pub(crate) fn delete_volume(&mut self, command: &stored::DeleteVolume) -> Answer<()> {
        let volume = self.blocks.volume_named(&command.name)?;
        check_detached(volume, command.dead_attachment)?;
        for segment in self.blocks.remove_volume(VolumeId(volume.id)) {
            self.release(segment.id(), segment.chunks());
        }
        self.free_name(&command.name, command.unix_ms);
        Ok(())
    }

    pub(crate) fn resize_volume(&mut self, command: stored::ResizeVolume) -> Answer<()> {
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

    pub(super) fn set_holder(&mut self, id: VolumeId, holder: String) -> Epoch {
        let epoch = self.issue_epoch();
        let volume = self.blocks.volume_mut(id);
        (volume.attachment, volume.holder) = (epoch.0, holder);
        (volume.attach_token, volume.successor) = (0, String::new());
        self.blocks.revise(self.blocks.segment_ids(id));
        epoch
    }

    /// Like `set_holder`, for the present holder's own coming and going, which does not call off
    /// an operator's hand-over.
    fn renew_holder(&mut self, id: VolumeId, holder: String) -> Epoch {
        let successor = std::mem::take(&mut self.blocks.volume_mut(id).successor);
        let epoch = self.set_holder(id, holder);
        if successor != ANY_SUCCESSOR {
            self.blocks.volume_mut(id).successor = successor;
        }
        epoch
    }

    pub(crate) fn attach(&mut self, command: stored::Attach) -> Answer<Epoch> {
        let id = VolumeId(command.volume);
        let volume = self.blocks.volume(id)?;
        if let Some(attachment) = command.if_attachment {
            check_attachment(volume, attachment)?;
        }
        let returns = volume.holder.is_empty() && volume.predecessor == command.holder;
        let epoch = if volume.holder == command.holder || returns {
            self.renew_holder(id, command.holder)
        } else {
            if volume.successor != command.holder && volume.successor != ANY_SUCCESSOR {
                check_detached(volume, command.dead_attachment)?;
            }
            self.set_holder(id, command.holder)
        };
        self.blocks.volume_mut(id).attach_token = command.token;
        Ok(epoch)
    }

    pub(crate) fn detach(&mut self, command: stored::Detach) -> Answer<()> {
        let id = VolumeId(command.volume);
        let volume = self.blocks.volume(id)?;
        let by_token = command.attach_token != 0 && volume.attach_token == command.attach_token;
        if command.force {
            self.set_holder(id, String::new());
        } else if by_token || volume.attachment == command.attachment {
            self.renew_holder(id, String::new());
        }
        self.void_token(command.attach_token);
        Ok(())
    }

    pub(crate) fn hand_over(&mut self, command: stored::HandOver) -> Answer<()> {
        let id = VolumeId(command.volume);
        let volume @ Volume { name, holder, .. } = self.blocks.volume(id)?;
        check_attachment(volume, command.attachment)?;
        if !command.successor.is_empty() && (holder.is_empty() || *holder == command.successor) {
            let holder = if holder.is_empty() { "nobody" } else { holder };
            let message = format!("volume {name} is attached to {holder}, and needs no hand-over");
            return refuse(Code::Invalid, message);
        }
        let volume = self.blocks.volume_mut(id);
        (volume.predecessor, volume.successor) = (volume.holder.clone(), command.successor);
        Ok(())
    }

    pub(crate) fn set_volume(&mut self, command: stored::SetVolume) -> Answer<()> {
        let id = VolumeId(command.volume);
        let old = self.blocks.volume(id)?.limits.unwrap_or_default();
        self.blocks.volume_mut(id).limits = Some(stored::Limits {
            iops: command.iops.unwrap_or(old.iops),
            bytes_per_second: command.bytes_per_second.unwrap_or(old.bytes_per_second),
            burst_ms: command.burst_ms.or(old.burst_ms),
        });
        if command.redundancy.is_some() {
            self.blocks.volume_mut(id).redundancy = command.redundancy;
            let chunks: Vec<_> = self.blocks.segments_of(id).flat_map(|s| s.chunks()).collect();
            chunks.into_iter().for_each(|chunk| self.fit_copies(chunk));
            self.blocks.revise(self.blocks.segment_ids(id));
        }
        Ok(())
    }

    /// Gives a replicated chunk the most copies that one of its holders asks for, which repair
    /// then adds or drops. Sealed data that is about to be coded gets no more than it has.
    pub(super) fn fit_copies(&mut self, id: ChunkId) {
        let Some(chunk) = self.chunks.get(id) else { return };
        let Redundancy::Copies(has) = chunk.kept() else { return };
        let is_data = chunk.sealed_bytes.is_some() && chunk.purpose() != Purpose::Checkpoint;
        let volumes = self.chunks.holders(id).iter().flat_map(|s| self.blocks.volume(s.volume));
        let wishes = volumes.map(|volume| match volume.kept() {
            coded @ Redundancy::Coded(_) if is_data => coded.copies().min(has),
            kept => kept.copies(),
        });
        if let Some(copies) = wishes.max().filter(|&copies| copies != has) {
            self.chunks.set_copies(id, copies);
        }
    }
}

fn check_attachment(volume: &Volume, attachment: u64) -> Answer<()> {
    if volume.attachment == attachment {
        return Ok(());
    }
    let name = &volume.name;
    refuse(Code::Stale, format!("volume {name} has changed hands; see `cairn volume info {name}`"))
}
