//! Which programs use a volume through this holder, and what the masters know of them.
//!
//! The masters remember each until it is removed, and mark it stale when the volume changes without
//! it. A holder can thus refuse one that comes back with an outdated cache, even after a restart.

use cairn_protocol::pb::{self, VolumeUser};
use parking_lot::Mutex;

/// The programs that use a volume through this holder, and what the masters have confirmed of them.
#[derive(Default)]
pub(crate) struct Users(Mutex<State>);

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
        self.0.lock().present.clone()
    }

    pub fn learn(&self, info: &pb::VolumeInfo) {
        let mut state = self.0.lock();
        if info.attachment >= state.recorded.0 {
            state.recorded = (info.attachment, info.users.clone());
        }
    }

    /// The request that made `attachment` listed `users`.
    pub fn note_attached(&self, attachment: u64, users: &[VolumeUser]) {
        let mut state = self.0.lock();
        if state.present == users && state.removed.is_empty() {
            state.confirmed = (attachment, state.serial);
        }
    }

    /// The masters' list, as last heard.
    pub fn recorded(&self) -> Vec<VolumeUser> {
        self.0.lock().recorded.1.clone()
    }

    pub fn add(&self, user: &VolumeUser) {
        let mut state = self.0.lock();
        if !state.present.iter().any(|other| other.is(user)) {
            state.removed.retain(|other| !other.is(user));
            state.present.push(user.clone());
            state.serial += 1;
        }
    }

    /// `tell_masters` is false while the cluster's level has no users.
    pub fn remove(&self, user: VolumeUser, tell_masters: bool) {
        let mut state = self.0.lock();
        state.present.retain(|other| !other.is(&user));
        state.removed.retain(|other| !other.is(&user));
        state.serial += 1;
        if tell_masters {
            state.removed.push(user);
        }
    }

    /// The changes that the masters have yet to confirm under `attachment`, if any. The caller adds
    /// the volume and the holder.
    pub fn unconfirmed(&self, attachment: u64) -> Option<pb::UpdateUsers> {
        let State { present, removed, serial, confirmed, .. } = &*self.0.lock();
        let is_due =
            (attachment != 0 && *confirmed != (attachment, *serial)) || !removed.is_empty();
        is_due.then(|| {
            let (add, remove) = (present.clone(), removed.clone());
            pb::UpdateUsers { attachment, serial: *serial, add, remove, ..Default::default() }
        })
    }

    /// The masters have applied `update`.
    pub fn confirm(&self, update: &pb::UpdateUsers) {
        let mut state = self.0.lock();
        state.confirmed = state.confirmed.max((update.attachment, update.serial));
        state.removed.retain(|user| !update.remove.contains(user));
    }
}
