//! Passing an open volume to the program that replaces this one under the same holder's name.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use cairn_protocol::pb;

use crate::{Result, master_client::MasterClient, volume_state::VolumeState};

/// An open volume or snapshot, and the state of its attachment.
#[derive(Clone, PartialEq, prost::Message)]
pub struct SavedVolume {
    /// Its name, id, geometry and client's host, and the one snapshot if it is that.
    #[prost(message, required, tag = "1")]
    definition: pb::VolumeInfo,
    /// The latest attachment that the masters granted, or 0.
    #[prost(uint64, tag = "2")]
    attachment: u64,
    /// The token of a request for an attachment that has had no answer, or 0.
    #[prost(fixed64, tag = "3")]
    unanswered: u64,
    #[prost(bool, tag = "4")]
    ended: bool,
    #[prost(bool, tag = "5")]
    deleted: bool,
    #[prost(bool, tag = "6")]
    standing_by: bool,
    #[prost(bool, tag = "7")]
    handover_cancelled: bool,
}

impl SavedVolume {
    pub(crate) fn of(volume: &VolumeState) -> Self {
        let own = &volume.attachments;
        let attachment = own.granted.load(SeqCst);
        // While it resumes, what ended the attachment may be its own unanswered request.
        let ended =
            attachment != 0 && attachment <= own.ended.load(SeqCst) && !own.resuming.load(SeqCst);
        Self {
            definition: volume.definition.clone(),
            attachment,
            unanswered: own.unanswered.load(SeqCst),
            ended,
            deleted: volume.deleted.load(SeqCst),
            standing_by: own.standing_by.load(SeqCst) && attachment == 0,
            handover_cancelled: own.handover_cancelled.load(SeqCst),
        }
    }

    pub(crate) fn restore(&self, masters: &MasterClient) -> Result<Arc<VolumeState>> {
        let snapshot = self.definition.snapshots.first().map(|snapshot| &*snapshot.name);
        let host = &self.definition.client_host;
        let volume = VolumeState::new(masters, &self.definition, snapshot, host)?;
        let own = &volume.attachments;
        own.granted.store(self.attachment, SeqCst);
        own.current.store(self.attachment, SeqCst);
        own.unanswered.store(self.unanswered, SeqCst);
        own.ended.store(if self.ended { self.attachment } else { 0 }, SeqCst);
        own.standing_by.store(self.standing_by, SeqCst);
        own.handover_cancelled.store(self.handover_cancelled, SeqCst);
        own.resuming.store(!(self.ended || self.deleted || self.handover_cancelled), SeqCst);
        volume.deleted.store(self.deleted, SeqCst);
        Ok(volume)
    }
}
