//! Commands on attachments: who may attach a volume, and what ends an attachment.

use cairn_protocol::{Epoch, VolumeId, control::ANY_SUCCESSOR, users::LOCAL_HOST_PREFIX};

use crate::{
    State,
    failure::{ApiResult, Code, refuse},
    stored::{self, Volume},
};

/// Refuses unless the volume is detached. Only the commands of release 0.1.0's leaders have a
/// `dead_attachment`, which counts as ended.
pub(super) fn check_detached(volume: &Volume, dead_attachment: u64) -> ApiResult<()> {
    if volume.holder.is_empty() || volume.attachment == dead_attachment {
        return Ok(());
    }
    let Volume { name, holder, client_host, .. } = volume;
    let client = if client_host.is_empty() { "" } else { " for " };
    let message = format!(
        "volume {name} is attached to {holder}{client}{client_host}; disconnect it there, or run \
         `cairn volume detach {name} --force`"
    );
    refuse(Code::InUse, message)
}

fn check_attachment(volume: &Volume, attachment: u64) -> ApiResult<()> {
    if volume.attachment == attachment {
        return Ok(());
    }
    let name = &volume.name;
    refuse(Code::Stale, format!("volume {name} has changed hands; see `cairn volume info {name}`"))
}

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
    pub(crate) fn relation(&self, name: &str, new: Option<&stored::HolderId>) -> Relation {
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
    pub(crate) fn is_for_host(&self, host: &str) -> bool {
        // An export's name changes with a reboot. `relation` checks that the machine is the same.
        let are_local =
            [&*self.client_host, host].iter().all(|it| it.starts_with(LOCAL_HOST_PREFIX));
        self.client_host.is_empty() || host.is_empty() || self.client_host == host || are_local
    }

    /// Whether a hand-over lets `command` take the attachment.
    pub(crate) fn is_handed_to(&self, command: &stored::Attach) -> bool {
        if self.successor == ANY_SUCCESSOR {
            return self.ticket == 0 || self.ticket == command.ticket;
        }
        self.successor == command.holder
            && (self.successor_host.is_empty() || self.successor_host == command.client_host)
    }
}

impl State {
    pub(super) fn set_holder(&mut self, id: VolumeId, holder: String) -> Epoch {
        let epoch = self.issue_epoch();
        let volume = self.blocks.volume_mut(id);
        (volume.attachment, volume.holder) = (epoch.0, holder);
        (volume.attach_token, volume.holder_id, volume.client_host) = Default::default();
        (volume.successor, volume.successor_host, volume.ticket) = Default::default();
        volume.users_serial = 0;
        self.blocks.bump_revisions(self.blocks.segment_ids(id));
        epoch
    }

    /// Like `set_holder`, for when the current holder itself reattaches or detaches. That does not
    /// cancel an operator's hand-over.
    fn renew_holder(&mut self, id: VolumeId, holder: String) -> Epoch {
        let Volume { successor, successor_host, .. } = self.blocks.volume_mut(id);
        let named = (std::mem::take(successor), std::mem::take(successor_host));
        let epoch = self.set_holder(id, holder);
        if named.0 != ANY_SUCCESSOR {
            let volume = self.blocks.volume_mut(id);
            (volume.successor, volume.successor_host) = named;
        }
        epoch
    }

    pub(crate) fn attach(&mut self, mut command: stored::Attach) -> ApiResult<Epoch> {
        let id = VolumeId(command.volume);
        let volume = self.blocks.volume(id)?;
        if let Some(attachment) = command.if_attachment {
            check_attachment(volume, attachment)?;
        }
        self.check_users(volume, &command.users)?;
        if volume.stale_tickets.contains(&command.ticket) {
            let message = format!(
                "volume {} has been rolled back or attached elsewhere since this guest last ran, so \
                 what it has cached may be out of date; reboot it",
                volume.name
            );
            return refuse(Code::Invalid, message);
        }
        let continues = volume.is_for_host(&command.client_host)
            && match volume.relation(&command.holder, command.id.as_ref()) {
                Relation::Same => true,
                Relation::Replacement => command.abandoned == volume.attachment,
                Relation::Other => false,
            };
        let is_handed = volume.is_handed_to(&command);
        if !continues && !is_handed {
            check_detached(volume, command.dead_attachment)?;
        }
        if continues && command.client_host.is_empty() {
            command.client_host.clone_from(&volume.client_host);
        }
        let returns = volume.holder.is_empty() && volume.predecessor == command.holder;
        let epoch = if continues || (returns && !is_handed) {
            self.renew_holder(id, command.holder)
        } else {
            self.set_holder(id, command.holder)
        };
        if self.blocks.volume_mut(id).last_ticket == command.ticket {
            self.blocks.volume_mut(id).last_ticket = 0;
        }
        if !continues {
            self.mark_users_stale(id, &command.users);
        }
        let volume = self.blocks.volume_mut(id);
        (volume.attach_token, volume.holder_id) = (command.token, command.id);
        volume.client_host = command.client_host;
        // Another holder has attached the volume, so it is no longer temporary.
        if volume.temporary_for != volume.holder {
            volume.temporary_for.clear();
        }
        volume.add_users(command.users);
        Ok(epoch)
    }

    pub(crate) fn detach(&mut self, command: stored::Detach) -> ApiResult<()> {
        let id = VolumeId(command.volume);
        let volume = self.blocks.volume(id)?;
        let by_token = command.attach_token != 0 && volume.attach_token == command.attach_token;
        if command.force {
            self.set_holder(id, String::new());
        } else if by_token || volume.attachment == command.attachment {
            self.renew_holder(id, String::new());
            self.blocks.volume_mut(id).last_ticket = command.ticket;
        }
        self.cancel_token(command.attach_token);
        Ok(())
    }

    pub(crate) fn hand_over(&mut self, command: stored::HandOver) -> ApiResult<()> {
        let id = VolumeId(command.volume);
        let volume @ Volume { name, holder, .. } = self.blocks.volume(id)?;
        check_attachment(volume, command.attachment)?;
        let has_it = *holder == command.successor && volume.is_for_host(&command.successor_host);
        if !command.successor.is_empty() && (holder.is_empty() || has_it) {
            let holder = if holder.is_empty() { "nobody" } else { holder };
            let message = format!("volume {name} is attached to {holder}, and needs no hand-over");
            return refuse(Code::Invalid, message);
        }
        let volume = self.blocks.volume_mut(id);
        (volume.predecessor, volume.successor) = (volume.holder.clone(), command.successor);
        (volume.successor_host, volume.ticket) = (command.successor_host, command.ticket);
        Ok(())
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
