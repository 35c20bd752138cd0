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

use cairn_protocol::{ChunkId, DiskId, SegmentId, VolumeId};

use crate::{
    State,
    failure::{ApiResult, Code, refuse},
    stored::{self, RestoreState, Volume, command::Action, disk::Condition},
};

impl Volume {
    /// Why the volume must not be used, or an empty string if it may be.
    pub(crate) fn hold_reason(&self) -> String {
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
}

impl State {
    pub(crate) fn begin_restore(&mut self, backup_unix_s: u64, lineage: u64) {
        let may_return = |condition| matches!(condition, Condition::Present | Condition::Missing);
        let disks = self.chunks.disks().filter(|(_, disk)| may_return(disk.record.condition()));
        let awaited = disks.map(|(id, _)| id.0).collect();
        self.cluster.restore =
            Some(RestoreState { backup_unix_s, awaited, ..RestoreState::default() });
        self.cluster.lineage = lineage;
        // Some of the keys may have been retired since the backup.
        self.cluster.keys.clear();
        let volumes: Vec<_> = self.blocks.volumes().map(|volume| VolumeId(volume.id)).collect();
        for id in volumes {
            let volume = self.blocks.volume_mut(id);
            volume.held = true;
            (volume.holder, volume.successor, volume.predecessor) = Default::default();
            (volume.holder_id, volume.client_host, volume.successor_host) = Default::default();
            self.mark_users_stale(id, &[]);
        }
        // The identifiers of pending clones may have gone to volumes since the backup.
        let pending: Vec<_> = self.blocks.pending_clones.keys().copied().collect();
        pending.into_iter().for_each(|id| self.abandon_clone(id));
        // This makes each process register again, and report what is on its disks.
        let processes = self.nodes.values_mut().flat_map(|node| &mut node.processes);
        processes.for_each(|process| process.instance = 0);
    }

    /// Whether the masters were restored from a backup, and the restore is not finished.
    pub fn is_restoring(&self) -> bool {
        self.cluster.restore.is_some()
    }

    /// Whether restored masters have yet to learn which incarnations have been used.
    pub(crate) fn lacks_incarnation(&self) -> bool {
        self.cluster.restore.as_ref().is_some_and(|it| !it.has_incarnation)
    }

    pub(crate) fn is_held(&self, segment: SegmentId) -> bool {
        self.is_restoring() && self.blocks.volume(segment.volume).is_ok_and(|volume| volume.held)
    }

    pub(crate) fn check_not_held(&self, volume: ApiResult<&Volume>) -> ApiResult<()> {
        match volume {
            Ok(volume) if volume.held => refuse(Code::InUse, volume.hold_reason()),
            _ => Ok(()),
        }
    }

    /// Refuses a command that would use a held volume, or an identifier that may have been used.
    pub(crate) fn check_restore_rules(&self, action: &Action) -> ApiResult<()> {
        let by_id = |id| self.check_not_held(self.blocks.volume(VolumeId(id)));
        let by_name = |name| self.check_not_held(self.blocks.volume_named(name));
        match action {
            Action::CreateVolume(_) | Action::AcceptRestored(_) | Action::FinishRestoration(_)
                if self.lacks_incarnation() =>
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
    pub(crate) fn check_incarnations(
        &self,
        node: &str,
        incarnations: &BTreeMap<u64, u32>,
    ) -> ApiResult<()> {
        if self.cluster.lineage == 0 || self.lacks_incarnation() {
            return Ok(());
        }
        let is_foreign = |&(&disk, &incarnation): &(&u64, &u32)| {
            incarnation >= self.cluster.incarnation && self.chunks.disk(DiskId(disk)).is_none()
        };
        let Some((&disk, _)) = incarnations.iter().find(is_foreign) else { return Ok(()) };
        let message = format!(
            "Disk {} on {node} was written under masters that these do not descend from, so that \
             node is refused; restore again while it runs, or wipe the disk.",
            DiskId(disk)
        );
        refuse(Code::InUse, message)
    }

    pub(crate) fn note_incarnations(
        &mut self,
        disks: &[stored::Disk],
        incarnations: &BTreeMap<u64, u32>,
    ) {
        let Some(restore) = &mut self.cluster.restore else { return };
        restore.awaited.retain(|&id| disks.iter().all(|disk| disk.id != id));
        restore.incarnation_seen =
            incarnations.values().copied().fold(restore.incarnation_seen, u32::max);
    }

    pub(crate) fn begin_incarnation_if_due(&mut self) {
        let stored::Cluster { restore, incarnation, .. } = &mut self.cluster;
        let Some(restore) = restore.as_mut().filter(|it| !it.has_incarnation) else {
            return;
        };
        let is_removed = |id| self.chunks.disk(DiskId(id)).is_none_or(|d| d.record.is_removed());
        restore.awaited.retain(|&id| !is_removed(id));
        if restore.awaited.is_empty() {
            *incarnation = restore.incarnation_seen.max(*incarnation) + 1;
            restore.has_incarnation = true;
        }
    }

    pub(crate) fn accept_restored(&mut self, command: stored::AcceptRestored) -> ApiResult<()> {
        let id = VolumeId(command.volume);
        if !self.blocks.volume(id)?.held {
            return Ok(());
        }
        for sealed in command.sealed {
            let chunk = self.chunks.get(ChunkId(sealed.chunk));
            if chunk.is_some_and(|chunk| chunk.sealed_bytes.is_none())
                && sealed.disks.iter().all(|&disk| self.chunks.disk(DiskId(disk)).is_some())
            {
                self.chunks.adopt_seal(&sealed);
            }
        }
        self.blocks.volume_mut(id).held = false;
        self.set_holder(id, String::new());
        for segment in self.blocks.segment_ids(id) {
            let (owner, epoch) = (self.blocks.segment_mut(segment).owner(), self.issue_epoch());
            self.blocks.reassign(segment, owner, epoch);
        }
        Ok(())
    }

    pub(crate) fn finish_restore(&mut self) -> ApiResult<()> {
        if let Some(Volume { name, .. }) = self.blocks.volumes().find(|volume| volume.held) {
            let message = format!(
                "volume {name} is still held; run `cairn metadata accept {name}`, or delete it"
            );
            return refuse(Code::InUse, message);
        }
        self.cluster.restore = None;
        self.cluster.unknown_chunks.clear();
        Ok(())
    }
}
