//! The programs that use a volume through its holder, and may come back with its contents cached.

use cairn_protocol::{VolumeId, pb};

use crate::{
    State,
    failure::{ApiResult, Code, refuse, sanitize},
    stored::{self, DeletedUser, User, Volume},
};

/// The limit for each volume, and for all deleted volumes together.
pub const USERS_MAX: usize = 1024;

impl From<&User> for pb::VolumeUser {
    fn from(user: &User) -> Self {
        let User { pid, pid_space, started, attachment, stale, .. } = *user;
        Self { host: user.host.clone(), pid, pid_space, started, attachment, stale }
    }
}

impl From<&pb::VolumeUser> for User {
    fn from(user: &pb::VolumeUser) -> Self {
        let pb::VolumeUser { pid, pid_space, started, attachment, .. } = *user;
        Self { host: sanitize(&user.host), pid, pid_space, started, attachment, stale: false }
    }
}

impl User {
    fn key(&self) -> (&str, u32, u64, u64) {
        (&self.host, self.pid, self.pid_space, self.started)
    }

    fn is_among(&self, removed: &[Self]) -> bool {
        removed.iter().any(|it| it.key() == self.key() && it.attachment >= self.attachment)
    }
}

impl Volume {
    /// Adds users of the current attachment. Beyond the limit, the least recently seen are dropped.
    pub(super) fn add_users(&mut self, users: Vec<User>) {
        self.users.retain(|old| users.iter().all(|new| new.key() != old.key()));
        let attachment = self.attachment;
        self.users.extend(users.into_iter().map(|user| User { attachment, ..user }));
        self.users.drain(..self.users.len().saturating_sub(USERS_MAX));
    }
}

impl State {
    /// A client asks for a volume by name, so users of a deleted volume of that name count too.
    pub(super) fn users_of<'a>(&'a self, volume: &'a Volume) -> impl Iterator<Item = &'a User> {
        let deleted = self.cluster.deleted_users.iter().filter(|it| it.name == volume.name);
        volume.users.iter().chain(deleted.flat_map(|it| &it.user))
    }

    pub(super) fn check_users(&self, volume: &Volume, users: &[User]) -> ApiResult<()> {
        let mut stale = self.users_of(volume).filter(|it| it.stale).map(pb::VolumeUser::from);
        match stale.find(|old| users.iter().any(|new| old.may_be(&new.into()))) {
            Some(user) => refuse(Code::InUse, user.refusal(&volume.name)),
            None => Ok(()),
        }
    }

    /// Marks the volume's users as stale, since its contents may have changed under them. Users
    /// that cannot be told apart from `new_users` are skipped, or those would lock themselves out.
    pub(super) fn mark_users_stale(&mut self, id: VolumeId, new_users: &[User]) {
        const STALE_TICKETS_MAX: usize = 64;
        let volume = self.blocks.volume_mut(id);
        if volume.last_ticket != 0 {
            volume.stale_tickets.insert(0, std::mem::take(&mut volume.last_ticket));
            volume.stale_tickets.truncate(STALE_TICKETS_MAX);
        }
        for user in &mut volume.users {
            let old = pb::VolumeUser::from(&*user);
            user.stale |= !new_users.iter().any(|new| old.may_be(&new.into()));
        }
    }

    pub(super) fn keep_users_of_deleted(&mut self, id: VolumeId) {
        self.mark_users_stale(id, &[]);
        let (Volume { name, users, .. }, kept) =
            (self.blocks.volume_mut(id), &mut self.cluster.deleted_users);
        let keep = |user| DeletedUser { volume: id.0, name: name.clone(), user: Some(user) };
        kept.extend(users.drain(..).map(keep));
        kept.drain(..kept.len().saturating_sub(USERS_MAX));
    }

    pub(crate) fn update_users(&mut self, command: stored::UpdateUsers) {
        let stored::UpdateUsers { attachment, serial, remove, .. } = &command;
        let id = VolumeId(command.volume);
        let name = self.blocks.volume(id).ok().map(|volume| volume.name.clone());
        self.cluster.deleted_users.retain(|it| {
            let is_of_volume = it.volume == id.0 || Some(&it.name) == name.as_ref();
            !(is_of_volume && it.user.as_ref().is_some_and(|user| user.is_among(remove)))
        });
        if name.is_none() {
            return;
        }
        let volume = self.blocks.volume_mut(id);
        let is_current = volume.attachment == *attachment;
        if is_current && *serial < volume.users_serial {
            return;
        }
        volume.users.retain(|user| !user.is_among(remove));
        if is_current {
            volume.users_serial = *serial;
            if volume.holder_id.as_ref().is_none_or(|id| id.instance == 0) {
                (volume.holder_id, volume.client_host) = (command.id, command.client_host);
            }
            volume.add_users(command.add);
        }
    }
}
