//! Telling the masters which programs use a volume through this holder.
//!
//! The masters remember each until it is removed, and mark it stale when the volume changes without
//! it. A holder can thus refuse one that comes back with an outdated cache, even after a restart.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use cairn_protocol::pb::{self, VolumeUser};
use cairn_reactor::{sleep, spawn};

use crate::{
    Error, Volume,
    attachment::{FLAG_POLL_INTERVAL, FlagGuard},
    route::lock,
    volume::Shared,
};

/// The programs that use a volume through this holder, and what the masters have confirmed of them.
#[derive(Default)]
pub(crate) struct Users {
    state: Mutex<State>,
    sending: AtomicBool,
}

#[derive(Default)]
struct State {
    present: Vec<VolumeUser>,
    /// Users whose removal the masters have yet to confirm.
    removed: Vec<VolumeUser>,
    /// Counts the changes to these two.
    serial: u64,
    /// The attachment and the serial that the masters have confirmed.
    confirmed: (u64, u64),
    /// The masters' list, with the volume's epoch at the time.
    recorded: (u64, Vec<VolumeUser>),
}

impl Users {
    pub fn present(&self) -> Vec<VolumeUser> {
        lock(&self.state).present.clone()
    }

    pub fn learn(&self, info: &pb::VolumeInfo) {
        let mut state = lock(&self.state);
        if info.attachment >= state.recorded.0 {
            state.recorded = (info.attachment, info.users.clone());
        }
    }

    /// The request that made `attachment` listed `users`.
    pub fn note_attached(&self, attachment: u64, users: &[VolumeUser]) {
        let mut state = lock(&self.state);
        if state.present == users && state.removed.is_empty() {
            state.confirmed = (attachment, state.serial);
        }
    }
}

impl Shared {
    /// The update that the masters have yet to confirm, if any.
    fn user_update(&self) -> Option<pb::UpdateUsers> {
        let (id, state) = (self.client.id()?, lock(&self.users.state));
        let attachment = self.attachments.granted.load(SeqCst);
        let is_due = (attachment != 0 && state.confirmed != (attachment, state.serial))
            || !state.removed.is_empty();
        is_due.then(|| pb::UpdateUsers {
            volume: self.id.0,
            attachment,
            holder: self.client.holder().to_owned(),
            id: Some(id),
            client_host: self.definition.client_host.clone(),
            serial: state.serial,
            add: state.present.clone(),
            remove: state.removed.clone(),
        })
    }

    /// Sends an update that failed earlier, or that the cluster's level did not allow then.
    pub fn keep_users_recorded(self: &Arc<Self>) {
        if !self.users.sending.load(SeqCst) && self.user_update().is_some() {
            let volume = Volume(self.clone());
            spawn(async move { volume.record_users().await.ok() });
        }
    }
}

impl Volume {
    /// The volume's users, as last heard from the masters.
    pub fn recorded_users(&self) -> Vec<VolumeUser> {
        lock(&self.0.users.state).recorded.1.clone()
    }

    /// Lists `user` with the next attachment, or [`Volume::record_users`].
    pub fn add_user(&self, user: &VolumeUser) {
        let mut state = lock(&self.0.users.state);
        if !state.present.iter().any(|other| other.is(user)) {
            state.removed.retain(|other| !other.is(user));
            state.present.push(user.clone());
            state.serial += 1;
        }
    }

    /// Has the masters forget `user`, unless it has used a later attachment than both the one that
    /// it names and this volume's.
    pub fn remove_user(&self, user: &VolumeUser) {
        let attachment = user.attachment.max(self.0.attachments.granted.load(SeqCst));
        let mut state = lock(&self.0.users.state);
        state.present.retain(|other| !other.is(user));
        state.removed.retain(|other| !other.is(user));
        state.serial += 1;
        if self.0.client.id().is_some() {
            state.removed.push(VolumeUser { attachment, ..user.clone() });
        }
    }

    /// Sends the changes to the list of users. The heartbeat repeats that if it fails.
    pub async fn record_users(&self) -> Result<(), Error> {
        let users = &self.0.users;
        while users.sending.swap(true, SeqCst) {
            sleep(FLAG_POLL_INTERVAL).await;
        }
        let _guard = FlagGuard(&users.sending);
        let Some(update) = self.0.user_update() else { return Ok(()) };
        self.0.client.call_masters(update.clone()).await?;
        let mut state = lock(&users.state);
        state.confirmed = state.confirmed.max((update.attachment, update.serial));
        state.removed.retain(|user| !update.remove.contains(user));
        Ok(())
    }
}
