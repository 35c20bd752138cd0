//! The operator's view of a restore, and the commands that accept volumes and finish it.

use std::collections::BTreeSet;

use cairn_protocol::{
    ChunkId, DiskId, VolumeId,
    pb::{self, replica_report::State as Reported, status::Health},
};

use crate::{
    ClusterTracker, Consensus, View,
    failure::{ApiResult, Code, list_names, refuse},
    stored::{self, Volume, accept_restored::Sealed, command::Action},
};

fn awaited_nodes(view: &View) -> BTreeSet<String> {
    let disks = view.state.cluster.restore.iter().flat_map(|it| &it.awaited);
    let disks = disks.filter_map(|&id| view.state.disk(DiskId(id)));
    let nodes = disks.map(|disk| disk.node.as_str()).chain(view.without_inventory());
    nodes.map(str::to_owned).collect()
}

fn chunks_of(view: &View, volume: &Volume) -> impl Iterator<Item = ChunkId> {
    view.state.blocks.segments_of(VolumeId(volume.id)).flat_map(stored::Segment::listed)
}

/// The seal of a chunk that was open at the backup. A replica is sealed only at a length that
/// masters committed, and the first length wins (safety rule 7). A segment recovery could
/// choose a shorter length from the replicas that have not moved.
fn sealed_since(view: &View, id: ChunkId) -> Option<Sealed> {
    view.state.chunks.get(id).filter(|chunk| chunk.sealed_bytes.is_none())?;
    let reports = view.monitor.replicas.reports_of(id);
    let sealed: Vec<_> = reports.filter(|(_, it)| it.state == Reported::Sealed).collect();
    let length_bytes = sealed.iter().map(|(_, it)| it.length_bytes).max().filter(|&n| n > 0)?;
    let whole = sealed.iter().filter(|(_, it)| it.length_bytes == length_bytes);
    Some(Sealed { chunk: id.0, length_bytes, disks: whole.map(|(disk, _)| disk.0).collect() })
}

fn held_volume_status(view: &View, volume: &Volume) -> pb::restore_status::Volume {
    let mut found = pb::restore_status::Volume { name: volume.name.clone(), ..<_>::default() };
    for chunk in chunks_of(view, volume) {
        if sealed_since(view, chunk).is_some() {
            found.changed = true;
        } else if view.is_lost(chunk) {
            found.missing_chunks += 1;
        }
    }
    found
}

fn report(view: &View) -> pb::RestoreStatus {
    let mut report = pb::RestoreStatus::default();
    if !view.state.cluster.keeps_unlisted() {
        return report;
    }
    if let Some(stored) = &view.state.cluster.restore {
        let held = view.state.blocks.volumes().filter(|volume| volume.held);
        report.backup_unix_s = stored.backup_unix_s.max(1);
        report.awaited_nodes = awaited_nodes(view).into_iter().collect();
        report.held = held.map(|volume| held_volume_status(view, volume)).collect();
    }
    let mut last = ChunkId::NONE;
    for (chunk, replica) in view.monitor.replicas.reports(ChunkId(0), ChunkId(u64::MAX)) {
        if view.state.chunks.get(chunk).is_none() && !view.state.is_deleted(chunk) {
            report.unlisted_chunks += u64::from(std::mem::replace(&mut last, chunk) != chunk);
            report.unlisted_bytes += u64::from(replica.length_bytes);
        }
    }
    report
}

/// A sentence for the status, and the volumes that are held.
pub fn problem(view: &View) -> Option<(Health, String, BTreeSet<String>)> {
    view.state.cluster.restore.as_ref()?;
    let held = view.state.blocks.volumes().filter(|volume| volume.held);
    let held: BTreeSet<_> = held.map(|volume| volume.name.clone()).collect();
    let (health, rest) = if view.state.cluster.lacks_incarnation() {
        let nodes = list_names("node", &awaited_nodes(view));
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

pub async fn status(cluster: &ClusterTracker<impl Consensus>) -> ApiResult<pb::RestoreStatus> {
    cluster.await_reports().await?;
    Ok(cluster.view(report))
}

pub async fn accept(
    cluster: &ClusterTracker<impl Consensus>,
    request: pb::AcceptRestored,
) -> ApiResult<()> {
    cluster.await_reports().await?;
    let command = cluster.view(|view| {
        let volume = view.state.blocks.volume_named(&request.name)?;
        let unheard = view.without_inventory().next();
        if let Some(node) = unheard.filter(|_| !view.state.cluster.lacks_incarnation()) {
            let message = format!("node {node} has not yet said what its disks hold; try again");
            return refuse(Code::Unavailable, message);
        }
        let sealed = chunks_of(view, volume).filter_map(|chunk| sealed_since(view, chunk));
        Ok(stored::AcceptRestored { volume: volume.id, sealed: sealed.collect() })
    })?;
    cluster.committer.commit(Action::AcceptRestored(command)).await.map(drop)
}

pub async fn finish(cluster: &ClusterTracker<impl Consensus>) -> ApiResult<()> {
    let action = Action::FinishRestoration(stored::FinishRestoration {});
    cluster.committer.commit(action).await.map(drop)
}
