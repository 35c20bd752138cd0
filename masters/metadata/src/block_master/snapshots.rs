//! Commands on snapshots.

use cairn_protocol::{SnapshotId, VolumeId};

use super::attachments::check_detached;
use crate::{
    State,
    failure::{ApiResult, Code, refuse, sanitize},
    stored::{self, Segment, Snapshot, Volume, entry::Step},
};

impl Volume {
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
}

impl State {
    pub(super) fn drop_snapshots(&mut self, id: VolumeId, unwanted: impl Fn(&Snapshot) -> bool) {
        let snapshots = &mut self.blocks.volume_mut(id).snapshots;
        let dropped: Vec<_> = snapshots.extract_if(.., |snapshot| unwanted(snapshot)).collect();
        for snapshot in &dropped {
            self.blocks.pending.remove(&SnapshotId(snapshot.id));
        }
        if !dropped.is_empty() {
            self.blocks.bump_revisions(self.blocks.segment_ids(id));
        }
    }

    pub(crate) fn begin_snapshot(
        &mut self,
        command: stored::BeginSnapshot,
    ) -> ApiResult<SnapshotId> {
        let volume = self.blocks.volume_named(&command.volume)?;
        if volume.snapshot_named(&command.name).is_ok() {
            let message = format!(
                "snapshot {}@{} already exists; choose another name",
                volume.name, command.name
            );
            return refuse(Code::Exists, message);
        }
        let volume = VolumeId(volume.id);
        self.drop_snapshots(volume, |snapshot| snapshot.name == command.name);
        let id = self.issue_snapshot();
        self.blocks.pending.insert(id, volume);
        self.blocks.volume_mut(volume).snapshots.push(Snapshot {
            id: id.0,
            name: command.name,
            pending: true,
            created_unix_s: command.unix_s,
            fingerprint: command.fingerprint,
            temporary_for: command.temporary_for,
            ..Snapshot::default()
        });
        Ok(id)
    }

    pub(crate) fn finish_snapshot(&mut self, command: &stored::FinishSnapshot) -> ApiResult<()> {
        let id = VolumeId(command.volume);
        let volume = self.blocks.volume(id)?;
        let at = match volume.snapshots.iter().position(|s| s.id == command.snapshot) {
            Some(at) if volume.snapshots[at].pending => at,
            None if !command.abandon => {
                return refuse(Code::Stale, "the snapshot was abandoned; take it again");
            }
            _ => return Ok(()),
        };
        let is_cut = |segment: &Segment| command.cuts.get(&segment.index) == Some(&segment.epoch);
        if command.abandon || !self.blocks.segments_of(id).all(is_cut) {
            self.drop_snapshots(id, |snapshot| snapshot.id == command.snapshot);
            let message = "a segment changed hands or was first written while the snapshot was \
                           being cut; take it again";
            return if command.abandon { Ok(()) } else { refuse(Code::Stale, message) };
        }
        let segments = self.blocks.segments_of(id).map(|segment| segment.index).collect();
        self.blocks.pending.remove(&SnapshotId(command.snapshot));
        let volume = self.blocks.volume_mut(id);
        let snapshot = &mut volume.snapshots[at];
        (snapshot.pending, snapshot.segments) = (false, segments);
        snapshot.size_bytes = volume.size_bytes;
        Ok(())
    }

    pub(crate) fn delete_snapshot(&mut self, command: &stored::DeleteSnapshot) -> ApiResult<()> {
        let volume = self.blocks.volume_named(&command.volume)?;
        let id = volume.snapshot_named(&command.name)?.id;
        self.drop_snapshots(VolumeId(volume.id), |snapshot| snapshot.id == id);
        Ok(())
    }

    pub(crate) fn rollback(&mut self, command: &stored::Rollback) -> ApiResult<VolumeId> {
        let volume = self.blocks.volume_named(&command.volume)?;
        let (id, snapshot) = (VolumeId(volume.id), volume.snapshot_named(&command.name)?.clone());
        check_detached(volume, command.dead_attachment)?;
        self.drop_snapshots(id, |snapshot| snapshot.pending);
        self.set_holder(id, String::new());
        self.mark_users_stale(id, &[]);
        for segment in self.blocks.segment_ids(id) {
            let has_cut = snapshot.segments.binary_search(&segment.index).is_ok();
            self.append_master_step(segment, Step::RevertTo(if has_cut { snapshot.id } else { 0 }));
        }
        Ok(id)
    }
}
