//! Requests about attachments, and the checks on their callers.

use cairn_protocol::{Level, VolumeId, pb};
use cairn_security::{Principal, Role};

use super::{Leader, View};
use crate::{
    Consensus,
    block_master::{Relation, USERS_MAX},
    failure::{ApiResult, Code, refuse, sanitize},
    stored::{self, Volume, command::Action},
};

pub fn holder_name(name: &str) -> ApiResult<String> {
    if name.is_empty() {
        refuse(Code::Invalid, "a holder needs a name")
    } else {
        Ok(sanitize(name))
    }
}

fn stored_id(caller: &Principal, id: pb::HolderId) -> stored::HolderId {
    let pb::HolderId { instance, lock, origin } = id;
    stored::HolderId { subject: caller.subject().into(), instance, lock, origin }
}

fn stored_users(users: &[pb::VolumeUser]) -> ApiResult<Vec<stored::User>> {
    if users.len() > USERS_MAX {
        return refuse(Code::Invalid, format!("a volume has at most {USERS_MAX} users"));
    }
    Ok(users.iter().map(Into::into).collect())
}

/// Whether the caller holds the volume's attachment. For an attachment made below level 2, the
/// masters cannot tell until its holder sends [`pb::UpdateUsers`].
pub fn is_holder(volume: &Volume, caller: &Principal, id: pb::HolderId) -> bool {
    !volume.holder.is_empty()
        && volume.relation(&volume.holder, Some(&stored_id(caller, id))) == Relation::Same
}

fn check_holder(volume: &Volume, caller: &Principal, id: Option<pb::HolderId>) -> ApiResult<()> {
    let Volume { name, holder, .. } = volume;
    if holder.is_empty() || is_holder(volume, caller, id.unwrap_or_default()) {
        return Ok(());
    }
    refuse(Code::Denied, format!("volume {name} is attached to {holder}, and not to this process"))
}

fn instance_of(volume: &Volume) -> u64 {
    volume.holder_id.as_ref().map_or(0, |id| id.instance)
}

impl View<'_> {
    pub(super) fn hears_holder(&self, volume: &Volume) -> bool {
        let liveness = &self.soft.liveness;
        liveness.is_process_alive(&volume.holder, instance_of(volume), self.settings, self.now)
    }

    /// Records a holder's heartbeat. Returns whether an earlier process of that name still runs.
    pub(super) fn hear_holder(&mut self, name: &str, instance: u64) -> ApiResult<bool> {
        let holders = &mut self.soft.liveness.holders;
        holders.hear(name, instance, self.now)?;
        Ok(holders.is_duplicate(name, instance) && holders.has_several(name))
    }

    /// The volume's attachment, if `command` comes from the holder's replacement and the holder's
    /// own process is silent. Otherwise 0, which grants the command nothing.
    fn abandoned_attachment(&self, volume: &Volume, command: &stored::Attach) -> ApiResult<u64> {
        let (Volume { name, holder, .. }, holders) = (volume, &self.soft.liveness.holders);
        let instance = command.id.as_ref().map_or(0, |id| id.instance);
        let duplicate = || {
            format!(
                "volume {name} is attached to another process that is called {holder}; stop one of \
                 the two or rename it, or run `cairn volume detach {name} --force`"
            )
        };
        if volume.is_handed_to(command) || !volume.is_for_host(&command.client_host) {
            return Ok(0);
        }
        match volume.relation(&command.holder, command.id.as_ref()) {
            // The masters do not know which of the two processes is the holder.
            Relation::Same
                if instance_of(volume) == 0
                    && holders.is_duplicate(holder, 0)
                    && holders.has_several(holder) =>
            {
                refuse(Code::Unavailable, duplicate())
            }
            Relation::Same | Relation::Other => Ok(0),
            Relation::Replacement
                if holders.is_duplicate(&command.holder, instance)
                    || holders
                        .overlap((holder, instance_of(volume)), (&command.holder, instance)) =>
            {
                refuse(Code::InUse, duplicate())
            }
            Relation::Replacement if self.hears_holder(volume) => {
                let message = format!("the earlier process of {holder} may still run; ask again");
                refuse(Code::Undecided, message)
            }
            Relation::Replacement => Ok(volume.attachment),
        }
    }
}

impl<C: Consensus> Leader<C> {
    async fn require_level_2(&self, feature: &str) -> ApiResult<()> {
        if self.view(|view| view.state.level()) < Level(2) {
            // A new leader may not have applied the command that raised the level yet.
            self.confirm().await?;
        }
        self.view(|view| view.state.require(Level(2), feature))
    }

    pub(super) async fn attach(
        &self,
        caller: &Principal,
        request: pb::Attach,
    ) -> ApiResult<pb::VolumeInfo> {
        let pb::Attach { volume, token, if_attachment, id, ticket, .. } = request;
        let holder = holder_name(&request.holder)?;
        if if_attachment.is_some() || id.is_some() {
            self.require_level_2("a conditional attachment").await?;
        }
        let mut command =
            stored::Attach { volume, holder, token, if_attachment, ..Default::default() };
        self.view(|view| {
            // Only the gateway's own credential may attach under its name, as after a hand-over.
            if view.state.process(&command.holder, stored::Role::Gateway).is_some() {
                let node =
                    Some(pb::NodeIdentity { name: command.holder.clone(), ..<_>::default() });
                let heartbeat = pb::ClientHeartbeat { node, gateway: true, ..Default::default() };
                view.state
                    .check_permission(caller, &pb::request::Body::ClientHeartbeat(heartbeat))?;
            }
            if view.state.level() >= Level(2) {
                command.id = Some(stored_id(caller, id.unwrap_or_default()));
                (command.client_host, command.ticket) = (sanitize(&request.client_host), ticket);
                command.users = stored_users(&request.users)?;
            }
            view.hear_holder(&command.holder, id.unwrap_or_default().instance)?;
            let record = view.state.blocks.volume(VolumeId(volume))?;
            command.abandoned = view.abandoned_attachment(record, &command)?;
            ApiResult::Ok(())
        })?;
        let attachment = self.commit_once(token, Action::Attach(command)).await?;
        self.view(|view| view.note_preferred_node(VolumeId(volume)));
        let info = self.describe(volume)?;
        if info.attachment != attachment {
            return refuse(
                Code::Stale,
                format!("this attachment of volume {} has already ended", info.name),
            );
        }
        Ok(info)
    }

    pub(super) async fn detach(
        &self,
        caller: &Principal,
        request: pb::Detach,
    ) -> ApiResult<pb::VolumeInfo> {
        let pb::Detach { volume, mut attachment, force, attach_token, token, id, ticket } = request;
        self.view(|view| match view.state.blocks.volume(VolumeId(volume)) {
            Ok(volume) if !force && volume.attachment == attachment => {
                check_holder(volume, caller, id)
            }
            // A future epoch would be another holder's.
            _ => {
                attachment = 0;
                Ok(())
            }
        })?;
        let ticket =
            if self.consensus.read(|state| state.level()) >= Level(2) { ticket } else { 0 };
        let command = stored::Detach { volume, attachment, force, attach_token, ticket };
        self.commit_once(token, Action::Detach(command)).await?;
        self.describe(volume)
    }

    pub(super) async fn hand_over(
        &self,
        caller: &Principal,
        request: pb::HandOver,
    ) -> ApiResult<pb::VolumeInfo> {
        let pb::HandOver { volume, mut attachment, successor, id, successor_host, ticket } =
            request;
        if ticket != 0 || !successor_host.is_empty() {
            self.require_level_2("a hand-over to one client").await?;
        }
        self.view(|view| {
            let volume = view.state.blocks.volume(VolumeId(volume))?;
            if volume.attachment != attachment {
                attachment = 0;
            } else if caller.role != Role::Admin {
                check_holder(volume, caller, id)?;
            }
            ApiResult::Ok(())
        })?;
        let (successor, successor_host) = (sanitize(&successor), sanitize(&successor_host));
        let command = stored::HandOver { volume, attachment, successor, successor_host, ticket };
        self.commit(Action::HandOver(command)).await?;
        self.describe(volume)
    }

    pub(super) async fn update_users(
        &self,
        caller: &Principal,
        request: pb::UpdateUsers,
    ) -> ApiResult<()> {
        self.require_level_2("a list of a volume's clients").await?;
        let id = request.id.unwrap_or_default();
        let holds = self.view(|view| {
            view.state.blocks.volume(VolumeId(request.volume)).is_ok_and(|volume| {
                volume.attachment == request.attachment
                    && volume.holder == sanitize(&request.holder)
                    && is_holder(volume, caller, id)
            })
        });
        let command = stored::UpdateUsers {
            volume: request.volume,
            attachment: if holds { request.attachment } else { 0 },
            id: Some(stored_id(caller, id)),
            client_host: sanitize(&request.client_host),
            serial: request.serial,
            add: stored_users(&request.add)?,
            remove: stored_users(&request.remove)?,
        };
        self.commit(Action::UpdateUsers(command)).await.map(drop)
    }
}
