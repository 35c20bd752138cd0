//! Commands on attachments: who may attach a volume, and what ends an attachment.

use cairn_protocol::{Epoch, VolumeId, control::ANY_SUCCESSOR};

use super::{BlockTable, Relation, users::check_users};
use crate::{
    failure::{ApiResult, Code, refuse},
    state::tables::Tables,
    stored::{self, Cluster, Detach, Volume},
};

/// Begins the attachment `epoch`. With an empty `holder` the volume is detached.
pub fn set_holder(blocks: &mut BlockTable, id: VolumeId, holder: String, epoch: Epoch) {
    let volume = blocks.volume_mut(id);
    (volume.attachment, volume.holder) = (epoch.0, holder);
    (volume.attach_token, volume.holder_id, volume.client_host) = Default::default();
    (volume.successor, volume.successor_host, volume.ticket) = Default::default();
    volume.users_serial = 0;
    blocks.bump_revisions(blocks.segment_ids(id));
}

/// Like `set_holder`, for when the current holder itself reattaches or detaches. That does not
/// cancel an operator's hand-over.
fn renew_holder(blocks: &mut BlockTable, id: VolumeId, holder: String, epoch: Epoch) {
    let Volume { successor, successor_host, .. } = blocks.volume_mut(id);
    let named = (std::mem::take(successor), std::mem::take(successor_host));
    set_holder(blocks, id, holder, epoch);
    if named.0 != ANY_SUCCESSOR {
        let volume = blocks.volume_mut(id);
        (volume.successor, volume.successor_host) = named;
    }
}

pub fn attach(tables: Tables, mut command: stored::Attach) -> ApiResult<Epoch> {
    let Tables { cluster, blocks, .. } = tables;
    let id = VolumeId(command.volume);
    let volume = blocks.volume(id)?;
    if let Some(attachment) = command.if_attachment {
        volume.check_attachment(attachment)?;
    }
    check_users(cluster, volume, &command.users)?;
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
        volume.check_detached(command.dead_attachment)?;
    }
    if continues && command.client_host.is_empty() {
        command.client_host.clone_from(&volume.client_host);
    }
    let returns = volume.holder.is_empty() && volume.predecessor == command.holder;
    let epoch = cluster.issue_epoch();
    if continues || (returns && !is_handed) {
        renew_holder(blocks, id, command.holder, epoch);
    } else {
        set_holder(blocks, id, command.holder, epoch);
    }
    let volume = blocks.volume_mut(id);
    if volume.last_ticket == command.ticket {
        volume.last_ticket = 0;
    }
    if !continues {
        volume.mark_users_stale(&command.users);
    }
    (volume.attach_token, volume.holder_id) = (command.token, command.id);
    volume.client_host = command.client_host;
    // Another holder has attached the volume, so it is no longer temporary.
    if volume.temporary_for != volume.holder {
        volume.temporary_for.clear();
    }
    volume.add_users(command.users);
    Ok(epoch)
}

pub fn detach(cluster: &mut Cluster, blocks: &mut BlockTable, command: Detach) -> ApiResult<()> {
    let id = VolumeId(command.volume);
    let volume = blocks.volume(id)?;
    let by_token = command.attach_token != 0 && volume.attach_token == command.attach_token;
    if command.force {
        set_holder(blocks, id, String::new(), cluster.issue_epoch());
    } else if by_token || volume.attachment == command.attachment {
        renew_holder(blocks, id, String::new(), cluster.issue_epoch());
        blocks.volume_mut(id).last_ticket = command.ticket;
    }

    Ok(())
}

pub fn hand_over(blocks: &mut BlockTable, command: stored::HandOver) -> ApiResult<()> {
    let id = VolumeId(command.volume);
    let volume @ Volume { name, holder, .. } = blocks.volume(id)?;
    volume.check_attachment(command.attachment)?;
    let has_it = *holder == command.successor && volume.is_for_host(&command.successor_host);
    if !command.successor.is_empty() && (holder.is_empty() || has_it) {
        let holder = if holder.is_empty() { "nobody" } else { holder };
        let message = format!("volume {name} is attached to {holder}, and needs no hand-over");
        return refuse(Code::Invalid, message);
    }
    let volume = blocks.volume_mut(id);
    (volume.predecessor, volume.successor) = (volume.holder.clone(), command.successor);
    (volume.successor_host, volume.ticket) = (command.successor_host, command.ticket);
    Ok(())
}
