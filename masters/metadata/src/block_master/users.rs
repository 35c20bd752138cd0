//! The programs that use a volume through its holder, and may come back with its contents cached.

use cairn_protocol::{VolumeId, pb};

use super::{BlockTable, USERS_MAX};
use crate::{
    failure::{ApiResult, Code, refuse},
    stored::{self, Cluster, DeletedUser, User, Volume},
};

/// A client asks for a volume by name, so users of a deleted volume of that name count too.
pub fn users_of<'a>(cluster: &'a Cluster, volume: &'a Volume) -> impl Iterator<Item = &'a User> {
    let deleted = cluster.deleted_users.iter().filter(|it| it.name == volume.name);
    volume.users.iter().chain(deleted.flat_map(|it| &it.user))
}

pub fn check_users(cluster: &Cluster, volume: &Volume, users: &[User]) -> ApiResult<()> {
    let mut stale = users_of(cluster, volume).filter(|it| it.stale).map(pb::VolumeUser::from);
    match stale.find(|old| users.iter().any(|new| old.may_be(&new.into()))) {
        Some(user) => refuse(Code::InUse, user.refusal(&volume.name)),
        None => Ok(()),
    }
}

pub fn keep_users_of_deleted(cluster: &mut Cluster, blocks: &mut BlockTable, id: VolumeId) {
    let (volume, kept) = (blocks.volume_mut(id), &mut cluster.deleted_users);
    volume.mark_users_stale(&[]);
    let Volume { name, users, .. } = volume;
    let keep = |user| DeletedUser { volume: id.0, name: name.clone(), user: Some(user) };
    kept.extend(users.drain(..).map(keep));
    kept.drain(..kept.len().saturating_sub(USERS_MAX));
}

pub fn update_users(cluster: &mut Cluster, blocks: &mut BlockTable, command: stored::UpdateUsers) {
    let stored::UpdateUsers { attachment, serial, remove, .. } = &command;
    let id = VolumeId(command.volume);
    let name = blocks.volume_name(id);
    cluster.deleted_users.retain(|it| {
        let is_of_volume = it.volume == id.0 || Some(&it.name) == name.as_ref();
        !(is_of_volume && it.user.as_ref().is_some_and(|user| user.is_among(remove)))
    });
    if name.is_none() {
        return;
    }
    let volume = blocks.volume_mut(id);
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
