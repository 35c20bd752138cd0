//! The rules that concern one volume's record alone: its holder, users, snapshots and limits.

use cairn_protocol::{Geometry, control::ANY_SUCCESSOR, pb, users::LOCAL_HOST_PREFIX};
use cairn_security::{Access, Principal};

use crate::{
    failure::{ApiResult, Code, failure, refuse, sanitize},
    stored::{self, Snapshot, User, Volume},
};

/// Enough to make up for a late timer, and too little to show in a benchmark.
const DEFAULT_BURST_MS: u32 = 100;

/// The limit for each volume, and for all deleted volumes together.
pub const USERS_MAX: usize = 1024;
const STALE_TICKETS_MAX: usize = 64;

/// How a process that asks for an attached volume is related to its holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// The process is the holder, or has the lock that the holder had.
    Same,
    /// The process is a restart of the holder, unless the holder's process still runs.
    Replacement,
    Other,
}

impl Volume {
    pub fn geometry(&self) -> ApiResult<Geometry> {
        Geometry::new(self.size_bytes, self.segment_bytes, self.stripe_bytes, self.stripe_width)
            .map_err(|error| failure(Code::Invalid, error))
    }

    pub fn effective_limits(&self) -> pb::Limits {
        let stored::Limits { iops, bytes_per_second, burst_ms } = self.limits.unwrap_or_default();
        pb::Limits { iops, bytes_per_second, burst_ms: burst_ms.unwrap_or(DEFAULT_BURST_MS) }
    }

    /// What `caller` may do with the volume's data.
    pub fn access(&self, caller: &Principal) -> Access {
        caller.access_to(&self.name, self.name_freed_unix_ms)
    }

    /// A finished snapshot.
    pub fn snapshot_named(&self, name: &str) -> ApiResult<&Snapshot> {
        if let Some(found) = self.snapshots.iter().find(|s| s.name == name && !s.pending) {
            return Ok(found);
        }
        let (volume, name) = (&self.name, sanitize(name));
        let message = format!(
            "volume {volume} has no snapshot {name:?}; `cairn snapshot list {volume}` shows them"
        );
        refuse(Code::NotFound, message)
    }

    /// Why the volume must not be used, or an empty string if it may be.
    pub fn hold_reason(&self) -> String {
        let name = &self.name;
        match self.held {
            false => String::new(),
            true => format!(
                "volume {name} is held, since the masters were restored from a backup and it may \
                 lack later writes; see `cairn metadata status`, then run `cairn metadata accept \
                 {name}`"
            ),
        }
    }

    pub fn check_not_held(&self) -> ApiResult<()> {
        if self.held { refuse(Code::InUse, self.hold_reason()) } else { Ok(()) }
    }

    /// Refuses unless the volume is detached. Only the commands of release 0.1.0's leaders have a
    /// `dead_attachment`, which counts as ended.
    pub fn check_detached(&self, dead_attachment: u64) -> ApiResult<()> {
        if self.holder.is_empty() || self.attachment == dead_attachment {
            return Ok(());
        }
        let Volume { name, holder, client_host, .. } = self;
        let client = if client_host.is_empty() { "" } else { " for " };
        let message = format!(
            "volume {name} is attached to {holder}{client}{client_host}; disconnect it there, or \
             run `cairn volume detach {name} --force`"
        );
        refuse(Code::InUse, message)
    }

    pub fn check_attachment(&self, attachment: u64) -> ApiResult<()> {
        if self.attachment == attachment {
            return Ok(());
        }
        let name = &self.name;
        let message = format!("volume {name} has changed hands; see `cairn volume info {name}`");
        refuse(Code::Stale, message)
    }

    pub fn relation(&self, name: &str, new: Option<&stored::HolderId>) -> Relation {
        let same_name = self.holder == name;
        let (Some(old), Some(new)) = (&self.holder_id, new) else {
            return if same_name { Relation::Same } else { Relation::Other };
        };
        let same = |old: u64, new: u64| old == new && old != 0;
        let (same_subject, same_lock) = (old.subject == new.subject, same(old.lock, new.lock));
        if same_name && same(old.instance, new.instance)
            || same_name && same_subject && (same_lock || old.instance == 0)
        {
            return Relation::Same;
        }
        // A network client can follow its gateway to another machine. A local client cannot.
        let may_move =
            !self.client_host.starts_with(LOCAL_HOST_PREFIX) || same(old.origin, new.origin);
        if same_name && (same_lock || same_subject && may_move)
            || same_subject && same(old.origin, new.origin)
        {
            return Relation::Replacement;
        }
        Relation::Other
    }

    /// Whether the attachment may serve the clients on `host`.
    pub fn is_for_host(&self, host: &str) -> bool {
        // An export's name changes with a reboot. `relation` checks that the machine is the same.
        let are_local =
            [&*self.client_host, host].iter().all(|it| it.starts_with(LOCAL_HOST_PREFIX));
        self.client_host.is_empty() || host.is_empty() || self.client_host == host || are_local
    }

    /// Whether a hand-over lets `command` take the attachment.
    pub fn is_handed_to(&self, command: &stored::Attach) -> bool {
        if self.successor == ANY_SUCCESSOR {
            return self.ticket == 0 || self.ticket == command.ticket;
        }
        self.successor == command.holder
            && (self.successor_host.is_empty() || self.successor_host == command.client_host)
    }

    /// Adds users of the current attachment. Beyond the limit, the least recently seen are dropped.
    pub fn add_users(&mut self, users: Vec<User>) {
        self.users.retain(|old| users.iter().all(|new| new.key() != old.key()));
        let attachment = self.attachment;
        self.users.extend(users.into_iter().map(|user| User { attachment, ..user }));
        self.users.drain(..self.users.len().saturating_sub(USERS_MAX));
    }

    /// Marks the volume's users as stale, since its contents may have changed under them. Users
    /// that cannot be told apart from `new_users` are skipped, or those would lock themselves out.
    pub fn mark_users_stale(&mut self, new_users: &[User]) {
        if self.last_ticket != 0 {
            self.stale_tickets.insert(0, std::mem::take(&mut self.last_ticket));
            self.stale_tickets.truncate(STALE_TICKETS_MAX);
        }
        for user in &mut self.users {
            let old = pb::VolumeUser::from(&*user);
            user.stale |= !new_users.iter().any(|new| old.may_be(&new.into()));
        }
    }
}

impl User {
    fn key(&self) -> (&str, u32, u64, u64) {
        (&self.host, self.pid, self.pid_space, self.started)
    }

    pub fn is_among(&self, removed: &[Self]) -> bool {
        removed.iter().any(|it| it.key() == self.key() && it.attachment >= self.attachment)
    }
}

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

#[cfg(test)]
mod tests {
    use super::{Relation::*, *};

    #[test]
    fn a_name_alone_does_not_make_a_holder() {
        let id = |subject, instance, lock, origin| stored::HolderId {
            subject: vec![subject],
            instance,
            lock,
            origin,
        };
        for (host, name, new, expected) in [
            ("", "g", id(2, 1, 0, 0), Same),
            ("", "g", id(1, 2, 1, 0), Same),
            ("", "g", id(2, 2, 1, 1), Replacement),
            ("", "g", id(2, 2, 2, 1), Other),
            ("host-1", "g", id(1, 2, 2, 2), Replacement),
            ("local:g", "g", id(1, 2, 2, 2), Other),
            ("local:g", "g", id(1, 2, 2, 1), Replacement),
            ("", "rebooted", id(1, 2, 2, 1), Replacement),
            ("", "rebooted", id(2, 2, 2, 1), Other),
            ("", "h", id(1, 1, 1, 0), Other),
        ] {
            let (holder, holder_id) = ("g".to_owned(), Some(id(1, 1, 1, 1)));
            let volume = Volume { holder, holder_id, client_host: host.into(), ..<_>::default() };
            assert_eq!(volume.relation(name, Some(&new)), expected, "{host} {name} {new:?}");
        }

        // Two machines without an identifier do not count as the same.
        let (holder, holder_id) = ("g".to_owned(), Some(id(1, 1, 1, 0)));
        let volume = Volume { holder, holder_id, client_host: "local:g".into(), ..<_>::default() };
        assert_eq!(volume.relation("g", Some(&id(1, 2, 2, 0))), Other);
        assert!(volume.is_for_host("local:rebooted") && !volume.is_for_host("host-1"));
    }
}
