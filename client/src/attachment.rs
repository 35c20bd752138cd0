//! Taking a volume's one read-write attachment, and giving it up.

use std::{
    pin::pin,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use cairn_fabric::Fabric;
use cairn_protocol::{
    Epoch,
    control::{ANY_SUCCESSOR, Code, MasterError},
    pb,
};
use cairn_reactor::{random, sleep};
use futures_util::future::{Either, select};

use crate::{Error, Volume};

pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(100);
pub(crate) const FLAG_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// What a volume's threads know of its attachments.
#[derive(Default)]
pub(crate) struct Attachments {
    /// The token of an unanswered `Attach` that the masters may have granted, or may yet grant. Or
    /// 0.
    pub unanswered: AtomicU64,
    /// The latest attachment that the masters granted, announced or not.
    pub granted: AtomicU64,
    /// The attachment that I/O goes under, or 0.
    pub current: AtomicU64,
    /// Attachments up to this one are over.
    pub ended: AtomicU64,
    /// The volume's attachment epoch after this holder detached. It changes if anyone else attaches
    /// the volume or rolls it back.
    released: AtomicU64,
    /// The attachment for which an offer may have reached the masters, or 0.
    pub offered: AtomicU64,
    /// This holder waits for the current one to hand the volume over.
    pub standing_by: AtomicBool,
    /// The awaited hand-over will not happen.
    pub handover_cancelled: AtomicBool,
    /// Lets one thread at a time attach, since a second attachment would end the first.
    pub attaching: AtomicBool,
    /// The volume came from [`crate::Client::restore`], and [`Volume::resume`] has yet to finish.
    pub resuming: AtomicBool,
}

/// Clears a flag that serves as a lock, when it is dropped.
pub(crate) struct FlagGuard<'a>(pub &'a AtomicBool);

impl Drop for FlagGuard<'_> {
    fn drop(&mut self) {
        self.0.store(false, SeqCst);
    }
}

fn is_stale(reply: &Result<pb::VolumeInfo, MasterError>) -> bool {
    reply.as_ref().is_err_and(|error| error.code() == Some(Code::Stale))
}

impl Volume {
    /// The host that it was opened for, or nothing.
    pub fn client_host(&self) -> &str {
        &self.0.definition.client_host
    }

    /// Whether the volume is attached under this holder's name, and not for another host.
    pub(crate) fn is_named_in(&self, info: &pb::VolumeInfo) -> bool {
        let hosts = [&*info.client_host, self.client_host()];
        info.holder == self.0.client.holder() && (hosts.contains(&"") || hosts[0] == hosts[1])
    }

    /// The epoch that its I/O goes under, which is none unless it has been attached.
    pub fn attachment(&self) -> Epoch {
        self.0.attachment()
    }

    /// Whether the volume was attached and the attachment is not known to have ended.
    pub fn is_attached(&self) -> bool {
        let attachment = self.0.attachment();
        attachment != Epoch::NONE && self.0.check(attachment).is_ok()
    }

    /// Takes the volume's one read-write attachment, ending any earlier one of this holder's.
    ///
    /// It returns once no earlier holder can change anything, and so waits for as long as a segment
    /// has no working owner. After a failure, or giving up on it, call [`Volume::detach`].
    /// The attachment lasts until then, even if this process ends.
    pub async fn attach(&self, fabric: &Fabric) -> Result<(), Error> {
        self.attach_with_ticket(fabric, 0).await
    }

    /// [`Volume::attach`], which also takes up an [offer](Volume::offer) with this ticket.
    pub async fn attach_with_ticket(&self, fabric: &Fabric, ticket: u64) -> Result<(), Error> {
        let (shared, own) = (&self.0, &self.0.attachments);
        if shared.snapshot.is_some() {
            return Err(Error::ReadOnly);
        }
        let repeats = own.unanswered.load(SeqCst) != 0;
        let mut reply = self.request_attachment(None, ticket).await;
        if repeats && is_stale(&reply) {
            reply = self.request_attachment(None, ticket).await;
        }
        self.begin_attachment(fabric, reply).await
    }

    /// Announces the attachment in `reply` to the segments, which blocks earlier ones, and then
    /// uses it.
    pub(crate) async fn begin_attachment(
        &self,
        fabric: &Fabric,
        reply: Result<pb::VolumeInfo, MasterError>,
    ) -> Result<(), Error> {
        let (shared, own) = (&self.0, &self.0.attachments);
        let info = reply.map_err(|error| self.convert_error(error))?;
        shared.learn(&info);
        let attachment = Epoch(info.attachment);
        let queue = self.queue(fabric);
        // An attachment that has ended gets no further capability to announce it with.
        let ended = async {
            while shared.check(attachment).is_ok() {
                sleep(RETRY_INTERVAL).await;
            }
        };
        if let Either::Left((announced, _)) =
            select(pin!(queue.announce(&info.segments, attachment)), pin!(ended)).await
        {
            announced?;
        }
        own.current.fetch_max(attachment.0, SeqCst);
        shared.check(attachment)
    }

    /// Attaches the volume for a user that has had it all along, and has its contents cached, such
    /// as a guest whose back end was restarted. It fails if anybody else may have changed it.
    pub async fn reattach(&self, fabric: &Fabric) -> Result<(), Error> {
        if self.0.snapshot.is_some() {
            return Err(Error::ReadOnly);
        }
        loop {
            let info = self.describe().await?;
            let released = self.0.attachments.released.load(SeqCst);
            let is_untouched = info.holder.is_empty() && info.attachment == released;
            if !self.is_named_in(&info) && !is_untouched {
                return Err(Error::InUse(format!(
                    "volume {} has changed hands since this disk was last served, so what its \
                     user has cached may be out of date; reboot the guest, or remove the device \
                     with --remove",
                    info.name
                )));
            }
            let reply = self.request_attachment(Some(info.attachment), 0).await;
            if !is_stale(&reply) {
                return self.begin_attachment(fabric, reply).await;
            }
        }
    }

    /// Adopts an attachment that an earlier client of this name left, so that [`Volume::detach`]
    /// ends it. Returns whether there is one.
    pub async fn adopt_attachment(&self) -> Result<bool, Error> {
        let info = self.describe().await?;
        let (own, ours) = (&self.0.attachments, self.is_named_in(&info));
        if ours {
            own.granted.fetch_max(info.attachment, SeqCst);
            if info.successor == ANY_SUCCESSOR {
                own.offered.store(info.attachment, SeqCst);
            }
        }
        Ok(ours)
    }

    /// An unanswered request is repeated, so that there is never more than one to cancel.
    ///
    /// From level 2, the masters refuse it if the volume's epoch is no longer the one `seen`.
    pub(crate) async fn request_attachment(
        &self,
        seen: Option<u64>,
        ticket: u64,
    ) -> Result<pb::VolumeInfo, MasterError> {
        let (client, own) = (&self.0.client, &self.0.attachments);
        let fresh = random().max(1);
        let token =
            own.unanswered.compare_exchange(0, fresh, SeqCst, SeqCst).err().unwrap_or(fresh);
        let holder = client.holder().to_owned();
        let mut call = pb::Attach { volume: self.id().0, holder, token, ..Default::default() };
        if let id @ Some(_) = client.id() {
            let (client_host, users) = (self.client_host().to_owned(), self.0.users.present());
            call = pb::Attach { if_attachment: seen, id, client_host, users, ticket, ..call };
        }
        let mut reply = client.call_masters(call.clone()).await;
        while reply.as_ref().is_err_and(|error| error.code() == Some(Code::Undecided)) {
            sleep(RETRY_INTERVAL).await;
            reply = client.call_masters(call.clone()).await;
        }
        match &reply {
            Ok(info) => {
                own.granted.fetch_max(info.attachment, SeqCst);
                if call.id.is_some() {
                    self.0.users.note_attached(info.attachment, &call.users);
                }
            }
            Err(error) if error.code() == Some(Code::Stale) => {}
            // Even after a refusal, an earlier copy of the request may be on its way.
            Err(_) => return reply,
        }
        let _ = own.unanswered.compare_exchange(token, 0, SeqCst, SeqCst);
        reply
    }

    /// Releases the attachment, if there is one, and cancels an unanswered attempt to attach.
    /// Changes in flight may or may not take effect; see [`crate::Queue::drain`]. Call it again if
    /// the masters were unreachable.
    pub async fn detach(&self) -> Result<(), Error> {
        self.detach_with_ticket(0).await
    }

    /// [`Volume::detach`], for a guest that may resume on another host. The guest can attach with
    /// `ticket` only if nobody else has had the volume meanwhile.
    pub async fn detach_with_ticket(&self, ticket: u64) -> Result<(), Error> {
        let (shared, own) = (&self.0, &self.0.attachments);
        let (attach_token, attachment) = (own.unanswered.load(SeqCst), own.granted.load(SeqCst));
        let held = attachment != 0 && shared.check(Epoch(attachment)).is_ok();
        shared.end(Epoch(attachment));
        let _ = own.current.fetch_update(SeqCst, SeqCst, |a| (a <= attachment).then_some(0));
        match self.record_users().await {
            Err(error) if error.is_transient() => return Err(error),
            _ if (attach_token, attachment) == (0, 0) => return Ok(()),
            _ => {}
        }
        let (volume, id) = (shared.id.0, shared.client.id());
        let ticket = if id.is_some() { ticket } else { 0 };
        let call =
            pb::Detach { volume, attachment, attach_token, id, ticket, ..Default::default() };
        match shared.client.call_masters(call).await {
            Err(error) if error.code() != Some(Code::NotFound) => Err(error.into()),
            Ok(info) if held => {
                own.released.store(info.attachment, SeqCst);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn convert_error(&self, error: MasterError) -> Error {
        match error.code() {
            Some(Code::NotFound) => self.0.mark_deleted(),
            _ => error.into(),
        }
    }
}
