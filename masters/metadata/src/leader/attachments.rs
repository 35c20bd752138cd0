//! Requests about attachments, and the checks on their callers.

use std::rc::Rc;

use cairn_protocol::{
    Level, VolumeId,
    pb::{self, request::Body},
};
use cairn_security::{Principal, Role};

use super::assigner::SegmentAssigner;
use crate::{
    ClusterTracker, Committer, Consensus, View,
    block_master::{Relation, USERS_MAX},
    failure::{ApiResult, Code, refuse, sanitize},
    stored::{self, Volume, command::Action},
};

pub fn holder_name(name: &str) -> ApiResult<String> {
    match name {
        "" => refuse(Code::Invalid, "a holder needs a name"),
        name => Ok(sanitize(name)),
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

/// The volume's attachment, if `command` comes from the holder's replacement and the holder's
/// own process is silent. Otherwise 0, which grants the command nothing.
fn abandoned_attachment(view: &View, volume: &Volume, command: &stored::Attach) -> ApiResult<u64> {
    let (Volume { name, holder, .. }, holders) = (volume, &view.liveness.holders);
    let instance_of = |id: &Option<stored::HolderId>| id.as_ref().map_or(0, |id| id.instance);
    let (old, new) = (instance_of(&volume.holder_id), instance_of(&command.id));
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
            if old == 0 && holders.is_duplicate(holder, 0) && holders.has_several(holder) =>
        {
            refuse(Code::Unavailable, duplicate())
        }
        Relation::Same | Relation::Other => Ok(0),
        Relation::Replacement
            if holders.is_duplicate(&command.holder, new)
                || holders.overlap((holder, old), (&command.holder, new)) =>
        {
            refuse(Code::InUse, duplicate())
        }
        Relation::Replacement if view.hears_holder(volume) => {
            let message = format!("the earlier process of {holder} may still run; ask again");
            refuse(Code::Undecided, message)
        }
        Relation::Replacement => Ok(volume.attachment),
    }
}

/// Checks who asks for an attachment or its end, and turns the request into a command.
pub struct Attachments<C> {
    committer: Rc<Committer<C>>,
    cluster: Rc<ClusterTracker<C>>,
    assigner: Rc<SegmentAssigner<C>>,
}

impl<C: Consensus> Attachments<C> {
    pub fn new(cluster: Rc<ClusterTracker<C>>, assigner: Rc<SegmentAssigner<C>>) -> Self {
        Self { committer: cluster.committer.clone(), cluster, assigner }
    }

    async fn require_level_2(&self, feature: &str) -> ApiResult<()> {
        if self.cluster.view(|view| view.state.level()) < Level(2) {
            // A new leader may not have applied the command that raised the level yet.
            self.committer.confirm().await?;
        }
        self.cluster.view(|view| view.state.cluster.require(Level(2), feature))
    }

    pub async fn attach(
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
        self.cluster.update(|view| {
            // Only the gateway's own credential may attach under its name, as after a hand-over.
            if view.state.nodes.process(&command.holder, stored::Role::Gateway).is_some() {
                let node =
                    Some(pb::NodeIdentity { name: command.holder.clone(), ..<_>::default() });
                let heartbeat = pb::ClientHeartbeat { node, gateway: true, ..Default::default() };
                view.state.check_permission(caller, &Body::ClientHeartbeat(heartbeat))?;
            }
            if view.state.level() >= Level(2) {
                command.id = Some(stored_id(caller, id.unwrap_or_default()));
                (command.client_host, command.ticket) = (sanitize(&request.client_host), ticket);
                command.users = stored_users(&request.users)?;
            }
            let instance = id.unwrap_or_default().instance;
            view.liveness.holders.hear(&command.holder, instance, view.now)?;
            let record = view.state.blocks.volume(VolumeId(volume))?;
            command.abandoned = abandoned_attachment(view, record, &command)?;
            ApiResult::Ok(())
        })?;
        let attachment = self.committer.commit_once(token, Action::Attach(command)).await?;
        self.assigner.note_holder(VolumeId(volume));
        let info = self.cluster.describe(volume)?;
        if info.attachment != attachment {
            let message = format!("this attachment of volume {} has already ended", info.name);
            return refuse(Code::Stale, message);
        }
        Ok(info)
    }

    pub async fn detach(
        &self,
        caller: &Principal,
        request: pb::Detach,
    ) -> ApiResult<pb::VolumeInfo> {
        let pb::Detach { volume, mut attachment, force, attach_token, token, id, ticket } = request;
        self.cluster.view(|view| {
            let known = view.state.blocks.volume(VolumeId(volume)).ok();
            let current = known.filter(|it| !force && it.attachment == attachment);
            // A future epoch would be another holder's.
            attachment = current.map_or(0, |it| it.attachment);
            current.map_or(Ok(()), |it| check_holder(it, caller, id))
        })?;
        let ticket = self.committer.at_level_2(ticket);
        let command = stored::Detach { volume, attachment, force, attach_token, ticket };
        self.committer.commit_once(token, Action::Detach(command)).await?;
        self.cluster.describe(volume)
    }

    pub async fn hand_over(
        &self,
        caller: &Principal,
        request: pb::HandOver,
    ) -> ApiResult<pb::VolumeInfo> {
        let pb::HandOver { volume, mut attachment, successor, id, successor_host, ticket } =
            request;
        if ticket != 0 || !successor_host.is_empty() {
            self.require_level_2("a hand-over to one client").await?;
        }
        self.cluster.view(|view| {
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
        self.committer.commit(Action::HandOver(command)).await?;
        self.cluster.describe(volume)
    }

    pub async fn update_users(
        &self,
        caller: &Principal,
        request: pb::UpdateUsers,
    ) -> ApiResult<()> {
        self.require_level_2("a list of a volume's clients").await?;
        let id = request.id.unwrap_or_default();
        let holds = self.cluster.view(|view| {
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
        self.committer.commit(Action::UpdateUsers(command)).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        leader::failure_detector::FailureDetector,
        tests::fixture::{Fixture, at_once},
    };

    #[test]
    fn a_restarted_holder_reattaches_only_after_its_earlier_process_is_silent() {
        let fixture = Fixture::new(0, 0);
        let detector = Rc::new(FailureDetector::new(fixture.cluster.clone()));
        let assigner = Rc::new(SegmentAssigner::new(fixture.cluster.clone(), detector));
        let attachments = Attachments::new(fixture.cluster.clone(), assigner);
        let (caller, volume) = (Principal::new(Role::Node, "n"), fixture.create("v").volume.0);
        let id = |instance| Some(pb::HolderId { instance, ..<_>::default() });
        let attach = |holder: &str, instance| {
            let request =
                pb::Attach { volume, holder: holder.into(), id: id(instance), ..<_>::default() };
            at_once(attachments.attach(&caller, request))
                .map(|it| it.attachment)
                .map_err(|it| it.code())
        };
        let attachment = attach("g", 1).unwrap();
        assert_eq!([attach("h", 2), attach("g", 3)], [Err(Code::InUse), Err(Code::Undecided)]);
        let detach = pb::Detach { volume, attachment, id: id(3), ..<_>::default() };
        assert_eq!(at_once(attachments.detach(&caller, detach)).unwrap_err().code(), Code::Denied);
        fixture.run_ms(5000);
        assert_eq!(attach("h", 2), Err(Code::InUse));
        assert!(attach("g", 3).unwrap() > attachment);
    }
}
