//! Taking a volume's one read-write attachment, giving it up, and passing it on.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use cairn_fabric::Fabric;
use cairn_protocol::{
    Epoch, Level,
    control::{ANY_SUCCESSOR, Code, MasterError},
    pb,
};
use cairn_reactor::{random, sleep};

use crate::{Error, Volume};

pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(100);
pub(crate) const TURN_INTERVAL: Duration = Duration::from_millis(1);

/// What a volume's threads know of its attachments.
#[derive(Default)]
pub(crate) struct Attachments {
    /// The token of a request that the masters may have granted, or may yet, unheard. Or 0.
    pub unanswered: AtomicU64,
    /// The latest attachment that the masters granted, announced or not.
    pub granted: AtomicU64,
    /// The attachment that I/O goes under, or 0.
    pub current: AtomicU64,
    /// Attachments up to this one are over.
    pub ended: AtomicU64,
    /// The volume's epoch after this holder gave it up, which stays for as long as it is untouched.
    released: AtomicU64,
    pub standing_by: AtomicBool,
    /// The hand-over that it stood by for will not happen.
    pub passed_over: AtomicBool,
    /// One thread at a time steps in, since a second attachment would end the first.
    pub stepping_in: AtomicBool,
    /// It was restored, and [`Volume::resume`] has yet to finish.
    pub resuming: AtomicBool,
}

pub(crate) struct Turn<'a>(pub &'a AtomicBool);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

fn is_stale(reply: &Result<pb::VolumeInfo, MasterError>) -> bool {
    reply.as_ref().is_err_and(|error| error.code() == Some(Code::Stale))
}

impl Volume {
    /// Whether it was attached and nothing has shown that to be over.
    pub fn is_attached(&self) -> bool {
        let attachment = self.0.attachment();
        attachment != Epoch::NONE && self.0.check(attachment).is_ok()
    }

    /// Takes the volume's one read-write attachment, ending any earlier one of this holder's.
    ///
    /// It returns once no earlier holder can change anything, and so waits for as long as a segment
    /// has no working owner. After a failure, or giving up on it, call [`Volume::detach`].
    pub async fn attach(&self, fabric: &Fabric) -> Result<(), Error> {
        let (shared, own) = (&self.0, &self.0.attachments);
        if shared.snapshot.is_some() {
            return Err(Error::ReadOnly);
        }
        let repeats = own.unanswered.load(SeqCst) != 0;
        let mut reply = self.request_attachment(None).await;
        if repeats && is_stale(&reply) {
            reply = self.request_attachment(None).await;
        }
        self.begin_attachment(fabric, reply).await
    }

    /// Shuts earlier attachments out of the segments, and then uses the one in `reply`.
    pub(crate) async fn begin_attachment(
        &self,
        fabric: &Fabric,
        reply: Result<pb::VolumeInfo, MasterError>,
    ) -> Result<(), Error> {
        let (shared, own) = (&self.0, &self.0.attachments);
        let info = reply.map_err(|error| self.refusal(error))?;
        shared.learn(&info);
        let attachment = Epoch(info.attachment);
        self.queue(fabric).announce(&info.segments, attachment).await?;
        own.current.fetch_max(attachment.0, SeqCst);
        shared.check(attachment)
    }

    /// Attaches the volume for a user that has had it all along, and has its contents in mind,
    /// such as a guest whose back end was restarted. It fails if anybody else may have changed it.
    pub async fn reattach(&self, fabric: &Fabric) -> Result<(), Error> {
        if self.0.snapshot.is_some() {
            return Err(Error::ReadOnly);
        }
        loop {
            let info = self.describe().await?;
            let released = self.0.attachments.released.load(SeqCst);
            let is_untouched = info.holder.is_empty() && info.attachment == released;
            if info.holder != self.0.client.holder() && !is_untouched {
                return Err(Error::InUse(format!(
                    "volume {} has changed hands since this disk was last served, so what its \
                     user has cached may be out of date; reboot the guest, or remove the device \
                     with --remove",
                    info.name
                )));
            }
            let reply = self.request_attachment(Some(info.attachment)).await;
            if !is_stale(&reply) {
                return self.begin_attachment(fabric, reply).await;
            }
        }
    }

    /// Takes note of an attachment that an earlier client of this name left, so that
    /// [`Volume::detach`] ends it. Returns whether there is one.
    pub async fn adopt(&self) -> Result<bool, Error> {
        let info = self.describe().await?;
        let ours = info.holder == self.0.client.holder();
        if ours {
            self.0.attachments.granted.fetch_max(info.attachment, SeqCst);
        }
        Ok(ours)
    }

    /// An unanswered request is repeated, so that there is never more than one to call off.
    ///
    /// From level 2, the masters refuse it if the volume's epoch is no longer the one `seen`.
    pub(crate) async fn request_attachment(
        &self,
        seen: Option<u64>,
    ) -> Result<pb::VolumeInfo, MasterError> {
        let (client, own) = (&self.0.client, &self.0.attachments);
        let fresh = random().max(1);
        let token =
            own.unanswered.compare_exchange(0, fresh, SeqCst, SeqCst).err().unwrap_or(fresh);
        let holder = client.holder().to_owned();
        let if_attachment = seen.filter(|_| client.masters().level().get() >= Level(2));
        let call = pb::Attach { volume: self.id().0, holder, token, if_attachment };
        let reply = client.ask(call).await;
        match &reply {
            Ok(info) => drop(own.granted.fetch_max(info.attachment, SeqCst)),
            Err(error) if error.code() == Some(Code::Stale) => {}
            // Even after a refusal, an earlier copy of the request may be on its way.
            Err(_) => return reply,
        }
        let _ = own.unanswered.compare_exchange(token, 0, SeqCst, SeqCst);
        reply
    }

    /// Gives the attachment up, if there is one, and calls off an attempt that was not answered.
    /// Changes that are unfinished may or may not take effect; see [`crate::Queue::settled`]. It
    /// can be called again if the masters were away.
    pub async fn detach(&self) -> Result<(), Error> {
        let (shared, own) = (&self.0, &self.0.attachments);
        let (attach_token, attachment) = (own.unanswered.load(SeqCst), own.granted.load(SeqCst));
        if (attach_token, attachment) == (0, 0) {
            return Ok(());
        }
        let held = attachment != 0 && shared.check(Epoch(attachment)).is_ok();
        shared.end(Epoch(attachment));
        let _ = own.current.fetch_update(SeqCst, SeqCst, |a| (a <= attachment).then_some(0));
        let call =
            pb::Detach { volume: shared.id.0, attachment, force: false, attach_token, token: 0 };
        match shared.client.ask(call).await {
            Err(error) if error.code() != Some(Code::NotFound) => Err(error.into()),
            Ok(info) if held => {
                own.released.store(info.attachment, SeqCst);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Lets the next holder that asks take the attachment, which stays this one's until then. Offer
    /// it only when no change is unfinished.
    pub async fn offer(&self) -> Result<(), Error> {
        self.name_successor(ANY_SUCCESSOR).await
    }

    /// Withdraws an offer. It fails as [`Error::Detached`] if another holder has had the volume.
    pub async fn withdraw_offer(&self) -> Result<(), Error> {
        self.name_successor("").await
    }

    async fn name_successor(&self, successor: &str) -> Result<(), Error> {
        let attachment = self.0.attachment();
        if attachment == Epoch::NONE {
            return Err(Error::NotAttached);
        }
        let (volume, successor) = (self.id().0, successor.to_owned());
        let call = pb::HandOver { volume, attachment: attachment.0, successor };
        match self.0.client.ask(call).await {
            Ok(_) => Ok(()),
            Err(error) if error.code() == Some(Code::Stale) => {
                self.0.end(attachment);
                Err(Error::Detached)
            }
            Err(error) => Err(self.refusal(error)),
        }
    }

    /// Attaches the volume, unless its holder is to hand it over to this one. Then it stands by,
    /// and the holder goes on until [`Volume::step_in`] takes the attachment.
    pub async fn attach_or_stand_by(&self, fabric: &Fabric) -> Result<(), Error> {
        if !self.0.is_promised {
            return self.attach(fabric).await;
        }
        self.0.attachments.standing_by.store(true, SeqCst);
        Ok(())
    }

    /// Whether it stands by, and nothing has shown that to be in vain.
    pub fn is_standing_by(&self) -> bool {
        let own = &self.0.attachments;
        own.standing_by.load(SeqCst) && !own.passed_over.load(SeqCst)
    }

    /// Must come before each request to a volume that may stand by, or was restored; otherwise it
    /// does nothing.
    ///
    /// It takes the attachment if the request is a change, or the holder has left. For a read it
    /// renews the routes, so that the read sees all that the holder has written. It waits for as
    /// long as the masters are away.
    pub async fn step_in(&self, fabric: &Fabric, is_change: bool) -> Result<(), Error> {
        let own = &self.0.attachments;
        if self.is_resuming() {
            Box::pin(self.resume(fabric)).await;
        }
        while own.standing_by.load(SeqCst) {
            if own.passed_over.load(SeqCst) {
                return Err(Error::Detached);
            }
            if own.stepping_in.swap(true, SeqCst) {
                sleep(TURN_INTERVAL).await;
                continue;
            }
            let _turn = Turn(&own.stepping_in);
            match Box::pin(self.try_stepping_in(fabric, is_change)).await {
                Ok(()) => break,
                Err(error) if error.is_transient() => sleep(RETRY_INTERVAL).await,
                Err(_) => own.passed_over.store(true, SeqCst),
            }
        }
        Ok(())
    }

    async fn try_stepping_in(&self, fabric: &Fabric, is_change: bool) -> Result<(), Error> {
        let (own, holder) = (&self.0.attachments, self.0.client.holder());
        if !own.standing_by.load(SeqCst) {
            return Ok(());
        }
        let info = self.describe().await?;
        let granted_unheard = info.holder == holder && own.unanswered.load(SeqCst) != 0;
        if info.successor != holder && !granted_unheard {
            return Err(Error::Detached);
        }
        if is_change || granted_unheard || info.holder.is_empty() {
            self.attach(fabric).await?;
            own.standing_by.store(false, SeqCst);
        }
        Ok(())
    }

    fn refusal(&self, error: MasterError) -> Error {
        match error.code() {
            Some(Code::NotFound) => self.0.mark_deleted(),
            _ => error.into(),
        }
    }
}
