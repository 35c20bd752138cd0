//! What the masters answer while they check their state, and the operator's recovery commands.

use std::{collections::BTreeSet, time::Duration};

use cairn_protocol::{
    ClusterId, DiskId,
    pb::{self, metadata_recovery::Phase as Stage, request::Body as Request},
};

use super::MetadataRecovery;
use crate::{
    Consensus, NotLeader,
    failure::{ApiResult, Code, refuse, sanitize},
    history::generation_of,
    leader::{Leader, Phase},
};

/// How long a request waits for the check to end. A refused heartbeat makes its disks report.
const REQUEST_WAIT: Duration = Duration::from_secs(3);
const HEARTBEAT_WAIT: Duration = Duration::from_millis(300);
const WITHOUT_MAX: usize = 64;
const CHECKING: &str = "the masters are checking their state against the disks; wait";

/// The requests that a node needs to start and report its disks, and an operator to see progress.
fn is_answered_while_checking(request: &Request) -> bool {
    use Request as R;
    matches!(
        request,
        R::Hello(_) | R::GetTrust(_) | R::SyncArchive(_) | R::GetRecovery(_) | R::Recover(_)
    )
}

impl<C: Consensus> Leader<C> {
    /// Returns `true` once the masters serve, or `false` if the request need not wait for that.
    pub(in crate::leader) async fn await_check(&self, request: &Request) -> ApiResult<bool> {
        if self.phase.get() != Phase::Ended && is_answered_while_checking(request) {
            return Ok(false);
        }
        let mut wait = REQUEST_WAIT;
        if let Request::ChunkHeartbeat(heartbeat) = request {
            wait = HEARTBEAT_WAIT;
            self.hear_at_first_level(heartbeat);
        }
        let deadline = self.consensus.now() + wait;
        while self.phase.get() == Phase::Checking
            && self.wait(self.phase_changed.notified(), deadline).await
        {}
        match self.phase.get() {
            Phase::Serving => self.check_not_blank(request).map(|()| true),
            Phase::Ended => Err(NotLeader::default().into()),
            Phase::Checking if matches!(request, Request::GetStatus(_)) => Ok(false),
            Phase::Checking => refuse(Code::Unavailable, self.obstacle()),
        }
    }

    /// A first volume would rule out a metadata recovery, and an empty list would invite one.
    fn check_not_blank(&self, request: &Request) -> ApiResult<()> {
        let is_of_volumes = matches!(request, Request::CreateVolume(_) | Request::ListVolumes(_));
        if !is_of_volumes || self.foreign_archives().0.is_empty() {
            return Ok(());
        }
        let obstacle = self.recovery_report().obstacle;
        refuse(Code::InUse, format!("{obstacle}, or give those disks up with `cairn disk format`"))
    }

    fn hear_at_first_level(&self, heartbeat: &pb::ChunkHeartbeat) {
        let is_known = |disk: &pb::DiskReport| {
            self.consensus.read(|state| state.chunks.disk(DiskId(disk.id)).is_some())
        };
        if !self.recovery.borrow().awaits_heartbeat {
            return;
        }
        match self.view(|view| view.position_ahead(heartbeat)) {
            Some(known) if self.check_generation(generation_of(known)).is_ok() => {
                self.recovery.replace(MetadataRecovery {
                    position_ahead: known,
                    ..MetadataRecovery::default()
                });
                self.soft.borrow_mut().archive.new_disk_at = self.consensus.now();
                self.enter(Phase::Checking);
            }
            None if heartbeat.disks.iter().any(is_known) => self.serve_unchecked(),
            _ => {}
        }
    }

    fn serve_unchecked(&self) {
        self.recovery.take();
        self.enter(Phase::Serving);
    }

    fn obstacle(&self) -> String {
        let obstacle = self.recovery.borrow().report.obstacle.clone();
        Some(obstacle).filter(|it| !it.is_empty()).unwrap_or_else(|| CHECKING.to_owned())
    }

    /// The other clusters whose archives reach blank masters, and from which nodes. A cluster that
    /// never had a volume ranks last: earlier blank masters may have created it on a new disk.
    fn foreign_archives(&self) -> (BTreeSet<ClusterId>, BTreeSet<String>) {
        let (ours, is_blank) = self.consensus.read(|state| (state.cluster(), state.is_blank()));
        let soft = self.soft.borrow();
        let archives = soft.archive.reports.values().filter(|report| {
            is_blank && report.sync.cluster != ours.0 && report.summary.head.is_some()
        });
        let are_all_blank = archives.clone().all(|it| it.summary.blank);
        let archives = archives.filter(|it| are_all_blank || !it.summary.blank);
        archives.map(|it| (ClusterId(it.sync.cluster), it.sync.node.clone())).unzip()
    }

    pub(in crate::leader) fn recovery_report(&self) -> pb::MetadataRecovery {
        let (clusters, nodes) = self.foreign_archives();
        let recovery = self.recovery.borrow();
        match clusters.first() {
            Some(cluster) if self.may_adopt() => pb::MetadataRecovery {
                phase: Stage::Blank.into(),
                cluster: cluster.0,
                heard_nodes: nodes.into_iter().collect(),
                obstacle: format!(
                    "the masters are blank, and storage nodes have disks of cluster {cluster}; run \
                     `cairn metadata recover`"
                ),
                ..<_>::default()
            },
            _ if self.phase.get() == Phase::Serving => {
                self.consensus.read(|state| pb::MetadataRecovery {
                    cluster: state.cluster().0,
                    volumes: state.blocks.volumes().len() as u64,
                    snapshots: state.blocks.volumes().map(|it| it.snapshots.len() as u64).sum(),
                    chunks: state.chunks.iter().len() as u64,
                    blank: state.is_blank(),
                    ..<_>::default()
                })
            }
            _ => {
                let is_waiting = recovery.report.phase() == Stage::Waiting;
                let phase = if is_waiting { Stage::Waiting } else { Stage::Loading }.into();
                pb::MetadataRecovery { phase, obstacle: self.obstacle(), ..recovery.report.clone() }
            }
        }
    }

    /// Whether blank masters may adopt a cluster now. After a restart they may be waiting for new
    /// disks of their own, and a cluster that they were told to adopt may have lost its last disk.
    fn may_adopt(&self) -> bool {
        let recovery = self.recovery.borrow();
        let is_gone =
            |chosen| !recovery.report.from_disks && !self.foreign_archives().0.contains(&chosen);
        self.phase.get() == Phase::Serving
            || recovery.report.phase() == Stage::Waiting && recovery.cluster.is_none_or(is_gone)
    }

    pub(in crate::leader) fn recover(
        &self,
        request: &pb::Recover,
    ) -> ApiResult<pb::MetadataRecovery> {
        let clusters =
            Vec::from_iter(self.foreign_archives().0.into_iter().filter(|_| self.may_adopt()));
        match clusters[..] {
            [] if !request.force || self.phase.get() != Phase::Checking => {}
            [] if self.recovery.borrow().awaits_heartbeat => self.serve_unchecked(),
            [] => {
                let recovery = &mut *self.recovery.borrow_mut();
                let without = request.without.iter().take(WITHOUT_MAX).map(|node| sanitize(node));
                (recovery.is_forced, recovery.without) = (true, without.collect());
            }
            [cluster] => self.begin_check(|recovery| recovery.cluster = Some(cluster)),
            _ => {
                let clusters = clusters.iter().map(ClusterId::to_string).collect::<Vec<_>>();
                let message = format!(
                    "the storage nodes have disks of several clusters ({}); stop the nodes of all \
                     but one, which `cairn disk inspect` tells apart",
                    clusters.join(", ")
                );
                return refuse(Code::InUse, message);
            }
        }
        Ok(self.recovery_report())
    }
}
