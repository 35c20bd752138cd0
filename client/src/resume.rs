//! Passing an open volume to the program that replaces this one under the same holder's name.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use cairn_fabric::Fabric;
use cairn_protocol::{Epoch, pb};
use cairn_reactor::sleep;

use crate::{
    Client, Error, Volume,
    attachment::{FLAG_POLL_INTERVAL, FlagGuard, RETRY_INTERVAL},
};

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

impl Client {
    /// The other half of [`Volume::save`]. It asks the masters nothing, so it also works for a
    /// volume that is gone. [`Volume::resume`] or [`Volume::prepare_io`] must come before any I/O.
    pub fn restore(&self, saved: &SavedVolume) -> Result<Volume, Error> {
        let snapshot = saved.definition.snapshots.first().map(|snapshot| &*snapshot.name);
        let host = &saved.definition.client_host;
        let volume = Volume::new(self.clone(), &saved.definition, snapshot, host)?;
        let own = &volume.0.attachments;
        own.granted.store(saved.attachment, SeqCst);
        own.current.store(saved.attachment, SeqCst);
        own.unanswered.store(saved.unanswered, SeqCst);
        own.ended.store(if saved.ended { saved.attachment } else { 0 }, SeqCst);
        own.standing_by.store(saved.standing_by, SeqCst);
        own.handover_cancelled.store(saved.handover_cancelled, SeqCst);
        own.resuming.store(!(saved.ended || saved.deleted || saved.handover_cancelled), SeqCst);
        volume.0.deleted.store(saved.deleted, SeqCst);
        self.follow(Arc::downgrade(&volume.0));
        Ok(volume)
    }
}

impl Volume {
    /// Saves the volume for [`Client::restore`]. No call that attaches may be running, or begin
    /// afterwards. Changes may be in flight: the next attachment blocks them.
    pub fn save(&self) -> SavedVolume {
        let (shared, own) = (&self.0, &self.0.attachments);
        let attachment = own.granted.load(SeqCst);
        // While it resumes, what ended the attachment may be its own unanswered request.
        let ended = attachment != 0 && attachment <= own.ended.load(SeqCst) && !self.is_resuming();
        SavedVolume {
            definition: shared.definition.clone(),
            attachment,
            unanswered: own.unanswered.load(SeqCst),
            ended,
            deleted: shared.deleted.load(SeqCst),
            standing_by: own.standing_by.load(SeqCst) && attachment == 0,
            handover_cancelled: own.handover_cancelled.load(SeqCst),
        }
    }

    /// Whether it was restored, and has yet to learn whether its attachment still stands.
    pub fn is_resuming(&self) -> bool {
        self.0.attachments.resuming.load(SeqCst)
    }

    /// Readies a restored volume for I/O, waiting for as long as the masters are away. It attaches
    /// anew only if the saved attachment is still the volume's. Otherwise I/O fails, as it would
    /// have without the save. The future may be dropped.
    pub async fn resume(&self, fabric: &Fabric) {
        let own = &self.0.attachments;
        while self.is_resuming() {
            if own.attaching.swap(true, SeqCst) {
                sleep(FLAG_POLL_INTERVAL).await;
                continue;
            }
            let _guard = FlagGuard(&own.attaching);
            match self.try_resuming(fabric).await {
                Ok(()) => {}
                Err(error) if error.is_transient() => {
                    sleep(RETRY_INTERVAL).await;
                    continue;
                }
                Err(error) => {
                    tracing::warn!(volume = self.name(), %error, "cannot resume a volume");
                    self.0.end(Epoch(own.granted.load(SeqCst)));
                }
            }
            own.resuming.store(false, SeqCst);
        }
    }

    async fn try_resuming(&self, fabric: &Fabric) -> Result<(), Error> {
        if !self.is_resuming() {
            return Ok(());
        }
        let (own, info) = (&self.0.attachments, self.describe().await?);
        let attachment = own.granted.load(SeqCst);
        if attachment == 0 {
            return Ok(());
        }
        // A repeat of an unanswered request gets the attachment that it made, unless that is over.
        let is_repeat = own.unanswered.load(SeqCst) != 0;
        if !self.is_named_in(&info) || (info.attachment != attachment && !is_repeat) {
            return Err(Error::Detached);
        }
        let reply = self.request_attachment(Some(info.attachment), 0).await;
        self.begin_attachment(fabric, reply).await
    }
}
