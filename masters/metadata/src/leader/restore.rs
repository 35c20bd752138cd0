//! The operator's view of a restore, and the commands that accept volumes and finish it.

use std::collections::BTreeSet;

use cairn_protocol::{
    ChunkId, DiskId, VolumeId,
    pb::{self, replica_report::State as Reported, status::Health},
};

use super::{Leader, View, status::list_names};
use crate::{
    Consensus,
    chunk_master::diagnosis::ChunkHealth,
    failure::{ApiResult, Code, refuse},
    stored::{self, Volume, accept_restored::Sealed, command::Action},
};

impl View<'_> {
    fn awaited_nodes(&self) -> BTreeSet<String> {
        let disks = self.state.cluster.restore.iter().flat_map(|it| &it.awaited);
        let disks = disks.filter_map(|&id| self.state.chunks.disk(DiskId(id)));
        let nodes = disks.map(|disk| disk.record.node.as_str()).chain(self.without_inventory());
        nodes.map(str::to_owned).collect()
    }

    fn chunks_of(&self, volume: &Volume) -> impl Iterator<Item = ChunkId> {
        self.state.blocks.segments_of(VolumeId(volume.id)).flat_map(stored::Segment::listed)
    }

    /// The seal of a chunk that was open at the backup. A replica is sealed only at a length that
    /// masters committed, and the first length wins (safety rule 7). A segment recovery could
    /// choose a shorter length from the replicas that have not moved.
    fn sealed_since(&self, id: ChunkId) -> Option<Sealed> {
        self.state.chunks.get(id).filter(|chunk| chunk.sealed_bytes.is_none())?;
        let reports = self.soft.monitor.reports_of(id);
        let sealed: Vec<_> = reports.filter(|(_, it)| it.state == Reported::Sealed).collect();
        let length_bytes = sealed.iter().map(|(_, it)| it.length_bytes).max().filter(|&n| n > 0)?;
        let whole = sealed.iter().filter(|(_, it)| it.length_bytes == length_bytes);
        Some(Sealed { chunk: id.0, length_bytes, disks: whole.map(|(disk, _)| disk.0).collect() })
    }

    fn held_volume_status(&self, volume: &Volume) -> pb::restore_status::Volume {
        let mut found = pb::restore_status::Volume { name: volume.name.clone(), ..<_>::default() };
        for chunk in self.chunks_of(volume) {
            if self.sealed_since(chunk).is_some() {
                found.changed = true;
            } else if self
                .soft
                .monitor
                .diagnosis(chunk)
                .is_some_and(|it| it.health == ChunkHealth::Lost)
            {
                found.missing_chunks += 1;
            }
        }
        found
    }

    fn restore_status(&self) -> pb::RestoreStatus {
        let mut report = pb::RestoreStatus::default();
        if !self.state.keeps_unlisted() {
            return report;
        }
        if let Some(stored) = &self.state.cluster.restore {
            let held = self.state.blocks.volumes().filter(|volume| volume.held);
            report.backup_unix_s = stored.backup_unix_s.max(1);
            report.awaited_nodes = self.awaited_nodes().into_iter().collect();
            report.held = held.map(|volume| self.held_volume_status(volume)).collect();
        }
        let mut last = ChunkId::NONE;
        for (chunk, replica) in self.soft.monitor.reports() {
            if self.state.chunks.get(chunk).is_none() && !self.state.is_deleted(chunk) {
                report.unlisted_chunks += u64::from(std::mem::replace(&mut last, chunk) != chunk);
                report.unlisted_bytes += u64::from(replica.length_bytes);
            }
        }
        report
    }

    /// A sentence for the status, and the volumes that are held.
    pub(super) fn restore_problem(&self) -> Option<(Health, String, BTreeSet<String>)> {
        self.state.cluster.restore.as_ref()?;
        let held = self.state.blocks.volumes().filter(|volume| volume.held);
        let held: BTreeSet<_> = held.map(|volume| volume.name.clone()).collect();
        let (health, rest) = if self.state.lacks_incarnation() {
            let nodes = list_names("node", &self.awaited_nodes());
            let rest = format!(
                "serve nothing until they hear of every disk of {nodes}; start it, or remove what \
                 is gone for good with --force"
            );
            (Health::Unavailable, rest)
        } else if !held.is_empty() {
            let volumes = list_names("volume", &held);
            let rest =
                format!("hold {volumes}, which may lack later writes; see `cairn metadata status`");
            (Health::Unavailable, rest)
        } else {
            let rest =
                "keep all older chunks, so space does not come back; see `cairn metadata status`";
            (Health::Ok, rest.to_owned())
        };
        Some((health, format!("The masters were restored from a backup, and {rest}."), held))
    }
}

impl<C: Consensus> Leader<C> {
    pub(super) async fn restore_status(&self) -> ApiResult<pb::RestoreStatus> {
        self.await_reports().await?;
        Ok(self.view(|view| view.restore_status()))
    }

    pub(super) async fn accept_restored(&self, request: pb::AcceptRestored) -> ApiResult<()> {
        self.await_reports().await?;
        let command = self.view(|view| {
            let volume = view.state.blocks.volume_named(&request.name)?;
            if let Some(node) =
                view.without_inventory().next().filter(|_| !view.state.lacks_incarnation())
            {
                let message =
                    format!("node {node} has not yet said what its disks hold; try again");
                return refuse(Code::Unavailable, message);
            }
            let sealed = view.chunks_of(volume).filter_map(|chunk| view.sealed_since(chunk));
            Ok(stored::AcceptRestored { volume: volume.id, sealed: sealed.collect() })
        })?;
        self.commit(Action::AcceptRestored(command)).await.map(drop)
    }

    pub(super) async fn finish_restore(&self) -> ApiResult<()> {
        self.commit(Action::FinishRestoration(stored::FinishRestoration {})).await.map(drop)
    }
}
