//! Passing an attachment from one holder to the next, for a migration.

use std::sync::atomic::Ordering::SeqCst;

use cairn_fabric::Fabric;
use cairn_protocol::{
    Epoch,
    control::{ANY_SUCCESSOR, Code},
    pb,
};
use cairn_reactor::sleep;

use crate::{
    Error, Volume,
    attachment::{FLAG_POLL_INTERVAL, FlagGuard, RETRY_INTERVAL},
};

/// Whether a hand-over names `holder`, for its clients on `host`.
pub(crate) fn is_successor(info: &pb::VolumeInfo, holder: &str, host: &str) -> bool {
    info.successor == holder && (info.successor_host.is_empty() || info.successor_host == host)
}

impl Volume {
    /// Lets the next holder that asks take the attachment, which this holder keeps until then.
    /// Offer it only when no change is in flight.
    pub async fn offer(&self) -> Result<(), Error> {
        self.offer_with_ticket(0).await
    }

    /// [`Volume::offer`], but from level 2 only to a holder that shows `ticket`, which is not 0.
    pub async fn offer_with_ticket(&self, ticket: u64) -> Result<(), Error> {
        self.0.attachments.offered.store(self.0.attachment().0, SeqCst);
        self.name_successor(ANY_SUCCESSOR, ticket).await
    }

    /// Whether its latest attachment was offered, and that has not been withdrawn.
    pub fn is_offered(&self) -> bool {
        let own = &self.0.attachments;
        let offered = own.offered.load(SeqCst);
        offered != 0 && offered == own.granted.load(SeqCst)
    }

    /// Withdraws an offer. It fails as [`Error::Detached`] if another holder has had the volume.
    pub async fn withdraw_offer(&self) -> Result<(), Error> {
        self.name_successor("", 0).await?;
        self.0.attachments.offered.store(0, SeqCst);
        Ok(())
    }

    async fn name_successor(&self, successor: &str, ticket: u64) -> Result<(), Error> {
        let attachment = self.0.attachment();
        if attachment == Epoch::NONE {
            return Err(Error::NotAttached);
        }
        let (volume, successor) = (self.id().0, successor.to_owned());
        let mut call =
            pb::HandOver { volume, attachment: attachment.0, successor, ..<_>::default() };
        if let id @ Some(_) = self.0.client.id() {
            (call.id, call.ticket) = (id, ticket);
        }
        match self.0.client.call_masters(call).await {
            Ok(_) => Ok(()),
            Err(error) if error.code() == Some(Code::Stale) => {
                self.0.end(attachment);
                Err(Error::Detached)
            }
            Err(error) => Err(self.convert_error(error)),
        }
    }

    /// Whether, when the volume was opened, a hand-over named this holder as the successor.
    pub fn awaits_handover(&self) -> bool {
        self.0.awaits_handover
    }

    /// Attaches the volume, unless a hand-over names this holder. Then this holder stands by, and
    /// the current one keeps the volume until [`Volume::prepare_io`] takes the attachment.
    pub async fn attach_or_stand_by(&self, fabric: &Fabric) -> Result<(), Error> {
        if !self.awaits_handover() {
            return self.attach(fabric).await;
        }
        self.0.attachments.standing_by.store(true, SeqCst);
        Ok(())
    }

    /// Makes every [`Volume::prepare_io`] fail, for a user that must not see the volume any more.
    pub fn block_io(&self) {
        self.0.attachments.standing_by.store(true, SeqCst);
        self.0.attachments.handover_cancelled.store(true, SeqCst);
    }

    /// Whether this holder stands by for a hand-over that is not known to be cancelled.
    pub fn is_standing_by(&self) -> bool {
        let own = &self.0.attachments;
        own.standing_by.load(SeqCst) && !own.handover_cancelled.load(SeqCst)
    }

    /// Must come before each request to a volume that may stand by, or was restored; otherwise it
    /// does nothing.
    ///
    /// It takes the attachment if the request is a change, or the holder has left. For a read it
    /// renews the routes, so that the read sees all that the holder has written. It waits for as
    /// long as the masters are away.
    pub async fn prepare_io(&self, fabric: &Fabric, is_change: bool) -> Result<(), Error> {
        let own = &self.0.attachments;
        if self.is_resuming() {
            Box::pin(self.resume(fabric)).await;
        }
        while own.standing_by.load(SeqCst) {
            if own.handover_cancelled.load(SeqCst) {
                return Err(Error::Detached);
            }
            if own.attaching.swap(true, SeqCst) {
                sleep(FLAG_POLL_INTERVAL).await;
                continue;
            }
            let _guard = FlagGuard(&own.attaching);
            match Box::pin(self.try_handover(fabric, is_change)).await {
                Ok(()) => break,
                Err(error) if error.is_transient() => sleep(RETRY_INTERVAL).await,
                Err(_) => own.handover_cancelled.store(true, SeqCst),
            }
        }
        Ok(())
    }

    async fn try_handover(&self, fabric: &Fabric, is_change: bool) -> Result<(), Error> {
        let (own, holder) = (&self.0.attachments, self.0.client.holder());
        if !own.standing_by.load(SeqCst) {
            return Ok(());
        }
        let info = self.describe().await?;
        let granted_unanswered = self.is_named_in(&info) && own.unanswered.load(SeqCst) != 0;
        if !is_successor(&info, holder, self.client_host()) && !granted_unanswered {
            return Err(Error::Detached);
        }
        if is_change || granted_unanswered || info.holder.is_empty() {
            self.attach(fabric).await?;
            own.standing_by.store(false, SeqCst);
        }
        Ok(())
    }
}
