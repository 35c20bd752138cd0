//! An open volume or snapshot, and its one read-write attachment: taking it, giving it up, handing
//! it over for a migration, and resuming it after a reload.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use cairn_fabric::Fabric;
use cairn_protocol::{
    Epoch, VolumeId,
    control::{ANY_SUCCESSOR, Code, MasterError},
    pb::{self, VolumeUser},
};
use cairn_reactor::{random, sleep};
use futures_util::future::{Either, select};

use crate::{
    Error, Result, SavedVolume,
    segment_client::SegmentClient,
    volume_state::{LOCK_POLL_INTERVAL, VolumeState, is_successor},
};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// An open volume or snapshot. Its clones, on any thread, share routes and the attachment.
#[derive(Clone)]
pub struct Volume(pub(crate) Arc<VolumeState>);

fn is_stale(reply: &Result<pb::VolumeInfo, MasterError>) -> bool {
    reply.as_ref().is_err_and(|error| error.code() == Some(Code::Stale))
}

impl Volume {
    pub fn id(&self) -> VolumeId {
        self.0.id
    }

    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// When an earlier volume of its name was deleted, or 0.
    pub fn name_freed_unix_ms(&self) -> u64 {
        self.0.definition.name_freed_unix_ms
    }

    /// The size, as last heard from the masters.
    pub fn size_bytes(&self) -> u64 {
        self.0.size_bytes.load(SeqCst)
    }

    /// What the masters said of the snapshot, if this is one.
    pub fn snapshot(&self) -> Option<&pb::SnapshotInfo> {
        self.0.snapshot.as_ref().map(|snapshot| &snapshot.info)
    }

    /// Whether it is a snapshot, or the credential lets it only be read.
    pub fn is_read_only(&self) -> bool {
        self.0.snapshot.is_some() || self.0.definition.read_only
    }

    /// Whether it has a limit on requests or on bytes.
    pub fn is_limited(&self) -> bool {
        self.0.throttle.is_limited()
    }

    /// Asks the masters for the size and the routes, and whether the attachment still stands.
    pub async fn refresh(&self) -> Result<()> {
        self.0.describe().await.map(drop)
    }

    /// The volume's users, as last heard from the masters.
    pub fn recorded_users(&self) -> Vec<VolumeUser> {
        self.0.users.recorded()
    }

    /// Lists `user` with the next attachment, or [`Volume::record_users`].
    pub fn add_user(&self, user: &VolumeUser) {
        self.0.users.add(user);
    }

    /// Has the masters forget `user`, unless it has used a later attachment than both the one that
    /// it names and this volume's.
    pub fn remove_user(&self, user: &VolumeUser) {
        let attachment = user.attachment.max(self.0.attachments.granted.load(SeqCst));
        let user = VolumeUser { attachment, ..user.clone() };
        self.0.users.remove(user, self.0.masters.id().is_some());
    }

    /// Sends the changes to the list of users. The heartbeat repeats that if it fails.
    pub async fn record_users(&self) -> Result<()> {
        self.0.record_users().await
    }

    /// The host that it was opened for, or nothing.
    pub fn client_host(&self) -> &str {
        &self.0.definition.client_host
    }

    /// Whether the volume is attached under this holder's name, and not for another host.
    fn is_named_in(&self, info: &pb::VolumeInfo) -> bool {
        let hosts = [&*info.client_host, self.client_host()];
        info.holder == self.0.masters.config.holder && (hosts.contains(&"") || hosts[0] == hosts[1])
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
    pub async fn attach(&self, fabric: &Fabric) -> Result<()> {
        self.attach_with_ticket(fabric, 0).await
    }

    /// [`Volume::attach`], which also takes up a [`Volume::offer_with_ticket`] of this ticket.
    pub async fn attach_with_ticket(&self, fabric: &Fabric, ticket: u64) -> Result<()> {
        if self.0.snapshot.is_some() {
            return Err(Error::ReadOnly);
        }
        let repeats = self.0.attachments.unanswered.load(SeqCst) != 0;
        let mut reply = self.request_attachment(None, ticket).await;
        if repeats && is_stale(&reply) {
            reply = self.request_attachment(None, ticket).await;
        }
        self.begin_attachment(fabric, reply).await
    }

    /// Announces the attachment in `reply` to the segments, which blocks earlier ones, and then
    /// uses it.
    async fn begin_attachment(
        &self,
        fabric: &Fabric,
        reply: Result<pb::VolumeInfo, MasterError>,
    ) -> Result<()> {
        let (state, own) = (&self.0, &self.0.attachments);
        let info = reply.map_err(|error| self.0.convert_error(error))?;
        state.learn(&info);
        let attachment = Epoch(info.attachment);
        let segments = SegmentClient::new(state.clone(), fabric);
        // An attachment that has ended gets no further capability to announce it with.
        let ended = async {
            while state.check(attachment).is_ok() {
                sleep(RETRY_INTERVAL).await;
            }
        };
        let announce = pin!(segments.announce(&info.segments, attachment));
        if let Either::Left((announced, _)) = select(announce, pin!(ended)).await {
            announced?;
        }
        own.current.fetch_max(attachment.0, SeqCst);
        state.check(attachment)
    }

    /// Attaches the volume for a user that has had it all along, and has its contents cached, such
    /// as a guest whose back end was restarted. It fails if anybody else may have changed it.
    pub async fn reattach(&self, fabric: &Fabric) -> Result<()> {
        if self.0.snapshot.is_some() {
            return Err(Error::ReadOnly);
        }
        loop {
            let info = self.0.describe().await?;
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
    pub async fn adopt_attachment(&self) -> Result<bool> {
        let info = self.0.describe().await?;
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
    async fn request_attachment(
        &self,
        seen: Option<u64>,
        ticket: u64,
    ) -> Result<pb::VolumeInfo, MasterError> {
        let (masters, own) = (&self.0.masters, &self.0.attachments);
        let fresh = random().max(1);
        let token =
            own.unanswered.compare_exchange(0, fresh, SeqCst, SeqCst).err().unwrap_or(fresh);
        let holder = masters.config.holder.clone();
        let mut call = pb::Attach { volume: self.id().0, holder, token, ..Default::default() };
        if let id @ Some(_) = masters.id() {
            let (client_host, users) = (self.client_host().to_owned(), self.0.users.present());
            call = pb::Attach { if_attachment: seen, id, client_host, users, ticket, ..call };
        }
        let mut reply = masters.call(call.clone()).await;
        while reply.as_ref().is_err_and(|error| error.code() == Some(Code::Undecided)) {
            sleep(RETRY_INTERVAL).await;
            reply = masters.call(call.clone()).await;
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
    pub async fn detach(&self) -> Result<()> {
        self.detach_with_ticket(0).await
    }

    /// [`Volume::detach`], for a guest that may resume on another host. The guest can attach with
    /// `ticket` only if nobody else has had the volume meanwhile.
    pub async fn detach_with_ticket(&self, ticket: u64) -> Result<()> {
        let (state, own) = (&self.0, &self.0.attachments);
        let (attach_token, attachment) = (own.unanswered.load(SeqCst), own.granted.load(SeqCst));
        let held = attachment != 0 && state.check(Epoch(attachment)).is_ok();
        state.end(Epoch(attachment));
        let _ = own.current.fetch_update(SeqCst, SeqCst, |a| (a <= attachment).then_some(0));
        match self.record_users().await {
            Err(error) if error.is_transient() => return Err(error),
            _ if (attach_token, attachment) == (0, 0) => return Ok(()),
            _ => {}
        }
        let (volume, id) = (state.id.0, state.masters.id());
        let ticket = if id.is_some() { ticket } else { 0 };
        let call =
            pb::Detach { volume, attachment, attach_token, id, ticket, ..Default::default() };
        match state.masters.call(call).await {
            Err(error) if error.code() != Some(Code::NotFound) => Err(error.into()),
            Ok(info) if held => {
                own.released.store(info.attachment, SeqCst);
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Lets the next holder that asks take the attachment, which this holder keeps until then. From
    /// level 2, that holder must show `ticket`, unless it is 0. Offer only when no change is in
    /// flight.
    pub async fn offer_with_ticket(&self, ticket: u64) -> Result<()> {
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
    pub async fn withdraw_offer(&self) -> Result<()> {
        self.name_successor("", 0).await?;
        self.0.attachments.offered.store(0, SeqCst);
        Ok(())
    }

    async fn name_successor(&self, successor: &str, ticket: u64) -> Result<()> {
        let attachment = self.0.attachment();
        if attachment == Epoch::NONE {
            return Err(Error::NotAttached);
        }
        let (volume, successor) = (self.id().0, successor.to_owned());
        let mut call =
            pb::HandOver { volume, attachment: attachment.0, successor, ..<_>::default() };
        if let id @ Some(_) = self.0.masters.id() {
            (call.id, call.ticket) = (id, ticket);
        }
        match self.0.masters.call(call).await {
            Ok(_) => Ok(()),
            Err(error) if error.code() == Some(Code::Stale) => {
                self.0.end(attachment);
                Err(Error::Detached)
            }
            Err(error) => Err(self.0.convert_error(error)),
        }
    }

    /// Whether, when the volume was opened, a hand-over named this holder as the successor.
    pub fn awaits_handover(&self) -> bool {
        self.0.awaits_handover
    }

    /// Attaches the volume, unless a hand-over names this holder. Then this holder stands by, and
    /// the current one keeps the volume until [`Volume::prepare_io`] takes the attachment.
    pub async fn attach_or_stand_by(&self, fabric: &Fabric) -> Result<()> {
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
    pub async fn prepare_io(&self, fabric: &Fabric, is_change: bool) -> Result<()> {
        let own = &self.0.attachments;
        if self.is_resuming() {
            Box::pin(self.resume(fabric)).await;
        }
        while own.standing_by.load(SeqCst) {
            if own.handover_cancelled.load(SeqCst) {
                return Err(Error::Detached);
            }
            let Some(_attaching) = own.attaching.try_lock() else {
                sleep(LOCK_POLL_INTERVAL).await;
                continue;
            };
            match Box::pin(self.try_handover(fabric, is_change)).await {
                Ok(()) => break,
                Err(error) if error.is_transient() => sleep(RETRY_INTERVAL).await,
                Err(_) => own.handover_cancelled.store(true, SeqCst),
            }
        }
        Ok(())
    }

    async fn try_handover(&self, fabric: &Fabric, is_change: bool) -> Result<()> {
        let (own, holder) = (&self.0.attachments, &self.0.masters.config.holder);
        if !own.standing_by.load(SeqCst) {
            return Ok(());
        }
        let info = self.0.describe().await?;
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

    /// Saves the volume for [`crate::Client::restore`]. No call that attaches may be running, or
    /// begin afterwards. Changes may be in flight: the next attachment blocks them.
    pub fn save(&self) -> SavedVolume {
        SavedVolume::of(&self.0)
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
            let Some(_attaching) = own.attaching.try_lock() else {
                sleep(LOCK_POLL_INTERVAL).await;
                continue;
            };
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

    async fn try_resuming(&self, fabric: &Fabric) -> Result<()> {
        if !self.is_resuming() {
            return Ok(());
        }
        let (own, info) = (&self.0.attachments, self.0.describe().await?);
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
