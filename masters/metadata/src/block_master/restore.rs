//! The rules from the restore of a backup until the operator gives up the chunks that it lacks.
//!
//! The cluster may have run for any time after the backup, even under other restored masters.
//! Nothing on the disks says which volume a later chunk belongs to, so no volume is known to be
//! current.
//!
//! | Until | What holds |
//! |---|---|
//! | Every disk has reported or been removed | No ChunkServer gets a task, and no epoch is served |
//! | A volume is accepted | Its segments are not opened, so its chunks stay as they were found |
//! | The restore is finished | No chunk of an earlier incarnation counts as deleted |

use std::collections::BTreeMap;

use cairn_protocol::{ChunkId, DiskId, VolumeId};

use super::{BlockTable, attachments::set_holder};
use crate::{
    chunk_master::ChunkTable,
    failure::{ApiResult, Code, refuse},
    state::tables::Tables,
    stored::{self, Cluster, RestoreState, Volume, command::Action, disk::Condition},
};

pub fn begin_restore(tables: Tables, backup_unix_s: u64, lineage: u64) {
    let Tables { cluster, nodes, blocks, chunks, .. } = tables;
    let may_return = |condition| matches!(condition, Condition::Present | Condition::Missing);
    let disks = chunks.disks().filter(|(_, disk)| may_return(disk.record.condition()));
    let awaited = disks.map(|(id, _)| id.0).collect();
    cluster.restore = Some(RestoreState { backup_unix_s, awaited, ..RestoreState::default() });
    cluster.lineage = lineage;
    // Some of the keys may have been retired since the backup.
    cluster.keys.clear();
    let volumes: Vec<_> = blocks.volumes().map(|volume| VolumeId(volume.id)).collect();
    for id in volumes {
        let volume = blocks.volume_mut(id);
        volume.held = true;
        (volume.holder, volume.successor, volume.predecessor) = Default::default();
        (volume.holder_id, volume.client_host, volume.successor_host) = Default::default();
        volume.mark_users_stale(&[]);
    }
    // The identifiers of pending clones may have gone to volumes since the backup.
    let pending = std::mem::take(&mut blocks.pending_clones);
    pending.into_values().for_each(|clone| blocks.add_deleted(clone.segments));
    // This makes each process register again, and report what is on its disks.
    nodes.forget_instances();
}

/// Refuses a command that would use a held volume, or an identifier that may have been used.
pub fn check_restore_rules(tables: Tables, action: &Action) -> ApiResult<()> {
    let Tables { cluster, blocks, .. } = tables;
    let by_id = |id| blocks.volume(VolumeId(id)).map_or(Ok(()), Volume::check_not_held);
    let by_name = |name| blocks.volume_named(name).map_or(Ok(()), Volume::check_not_held);
    match action {
        Action::CreateVolume(_) | Action::AcceptRestored(_) | Action::FinishRestoration(_)
            if cluster.lacks_incarnation() =>
        {
            let message = "the masters were restored from a backup, and wait to hear of every \
                           disk; `cairn metadata status` says whose";
            refuse(Code::InUse, message)
        }
        Action::OpenSegment(command) => by_id(command.volume),
        Action::Attach(command) => by_id(command.volume),
        Action::AcceptLoss(command) => by_id(command.volume),
        Action::BeginSnapshot(command) => by_name(&command.volume),
        Action::Rollback(command) => by_name(&command.volume),
        Action::CloneVolume(command) => by_name(&command.volume),
        Action::PrepareClone(command) => by_name(&command.volume),
        _ => Ok(()),
    }
}

/// Refuses an unknown disk that reports after the new incarnation was chosen, if it may have
/// chunks with identifiers that are being issued now. Those chunks would be mistaken for
/// replicas of the new chunks, or for deleted chunks.
pub fn check_incarnations(
    cluster: &Cluster,
    chunks: &ChunkTable,
    node: &str,
    incarnations: &BTreeMap<u64, u32>,
) -> ApiResult<()> {
    if cluster.lineage == 0 || cluster.lacks_incarnation() {
        return Ok(());
    }
    let is_foreign = |&(&disk, &incarnation): &(&u64, &u32)| {
        incarnation >= cluster.incarnation && chunks.disk(DiskId(disk)).is_none()
    };
    let Some((&disk, _)) = incarnations.iter().find(is_foreign) else { return Ok(()) };
    let message = format!(
        "Disk {} on {node} was written under masters that these do not descend from, so that \
         node is refused; restore again while it runs, or wipe the disk.",
        DiskId(disk)
    );
    refuse(Code::InUse, message)
}

pub fn note_incarnations(cluster: &mut Cluster, command: &stored::Register) {
    let Some(restore) = &mut cluster.restore else { return };
    restore.awaited.retain(|&id| command.disks.iter().all(|disk| disk.id != id));
    restore.incarnation_seen =
        command.incarnations.values().copied().fold(restore.incarnation_seen, u32::max);
}

pub fn begin_incarnation_if_due(cluster: &mut Cluster, chunks: &ChunkTable) {
    let Some(restore) = cluster.restore.as_mut().filter(|it| !it.has_incarnation) else { return };
    let is_removed = |id| chunks.disk_record(DiskId(id)).is_none_or(|disk| disk.is_removed());
    restore.awaited.retain(|&id| !is_removed(id));
    if restore.awaited.is_empty() {
        cluster.incarnation = restore.incarnation_seen.max(cluster.incarnation) + 1;
        restore.has_incarnation = true;
    }
}

pub fn accept_restored(tables: Tables, command: stored::AcceptRestored) -> ApiResult<()> {
    let Tables { cluster, blocks, chunks, .. } = tables;
    let id = VolumeId(command.volume);
    if !blocks.volume(id)?.held {
        return Ok(());
    }
    for sealed in command.sealed {
        let is_known = |&disk: &u64| chunks.disk(DiskId(disk)).is_some();
        if chunks.is_open(ChunkId(sealed.chunk)) && sealed.disks.iter().all(is_known) {
            chunks.adopt_seal(&sealed);
        }
    }
    blocks.volume_mut(id).held = false;
    set_holder(blocks, id, String::new(), cluster.issue_epoch());
    for segment in blocks.segment_ids(id) {
        blocks.end_epoch(segment, cluster.issue_epoch());
    }
    Ok(())
}

pub fn finish_restore(cluster: &mut Cluster, blocks: &BlockTable) -> ApiResult<()> {
    if let Some(Volume { name, .. }) = blocks.volumes().find(|volume| volume.held) {
        let message = format!(
            "volume {name} is still held; run `cairn metadata accept {name}`, or delete it"
        );
        return refuse(Code::InUse, message);
    }
    cluster.restore = None;
    cluster.unknown_chunks.clear();
    Ok(())
}
