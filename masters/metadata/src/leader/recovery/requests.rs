//! What the masters answer while they check their state, and the operator's part in a recovery.

use std::{collections::BTreeSet, time::Duration};

use cairn_protocol::{
    ClusterId,
    pb::{self, recovery::Phase as Stage, request::Body as Request},
};

use crate::{
    Consensus, NotLeader,
    failure::{Answer, Code, refuse, tame},
    leader::{Leader, Phase},
};

/// How long a request waits for the check to end. A heartbeat's refusal calls its disks in.
const REQUEST_WAIT: Duration = Duration::from_secs(3);
const HEARTBEAT_WAIT: Duration = Duration::from_millis(300);
const WITHOUT_MAX: usize = 64;

/// What a node needs in order to start and show its disks, and an operator to see why it waits.
fn is_answered_while_checking(request: &Request) -> bool {
    use Request as R;
    matches!(
        request,
        R::Hello(_) | R::GetTrust(_) | R::SyncArchive(_) | R::GetRecovery(_) | R::Recover(_)
    )
}

impl<C: Consensus> Leader<C> {
    /// Returns once the masters serve, or `false` if the request is to be answered without that.
    pub(in crate::leader) async fn await_check(&self, request: &Request) -> Answer<bool> {
        if self.phase.get() != Phase::Ended && is_answered_while_checking(request) {
            return Ok(false);
        }
        let mut wait = REQUEST_WAIT;
        match request {
            _ if self.phase.get() != Phase::Checking => {}
            Request::ChunkHeartbeat(_) => wait = HEARTBEAT_WAIT,
            Request::RemoveNode(remove) if remove.force => self.go_on_without([&remove.node]),
            Request::CheckRemoval(_) => return Ok(false),
            _ => {}
        }
        let deadline = self.consensus.now() + wait;
        while self.phase.get() == Phase::Checking
            && self.wait(self.phase_changed.notified(), deadline).await
        {}
        match self.phase.get() {
            Phase::Serving => Ok(true),
            Phase::Ended => Err(NotLeader::default().into()),
            Phase::Checking if matches!(request, Request::GetStatus(_)) => Ok(false),
            Phase::Checking => refuse(Code::Unavailable, self.recovery_report().obstacle),
        }
    }

    fn go_on_without<'a>(&self, nodes: impl IntoIterator<Item = &'a String>) {
        let without = &mut self.recovery.borrow_mut().without;
        let room = WITHOUT_MAX.saturating_sub(without.len());
        without.extend(nodes.into_iter().take(room).map(|node| tame(node)));
    }

    /// The other clusters whose archives blank masters hear, and on which nodes.
    fn offers(&self) -> (BTreeSet<ClusterId>, BTreeSet<String>) {
        let (ours, is_blank) = self.consensus.read(|state| (state.cluster(), state.is_blank()));
        let soft = self.soft.borrow();
        let offers = soft.archive.reports.values().filter(|report| {
            is_blank && report.sync.cluster != ours.0 && report.summary.head.is_some()
        });
        offers.map(|it| (ClusterId(it.sync.cluster), it.sync.node.clone())).unzip()
    }

    pub(in crate::leader) fn recovery_report(&self) -> pb::Recovery {
        if self.phase.get() != Phase::Serving {
            let mut report = self.recovery.borrow().report.clone();
            if report.obstacle.is_empty() {
                report.set_phase(Stage::Loading);
                report.obstacle =
                    "the masters are checking their state against the disks; wait".into();
            }
            return report;
        }
        let (clusters, nodes) = self.offers();
        match clusters.first() {
            Some(cluster) => pb::Recovery {
                phase: Stage::Blank.into(),
                cluster: cluster.0,
                heard_nodes: nodes.into_iter().collect(),
                obstacle: format!(
                    "the masters are blank, and storage nodes have disks of cluster {cluster}; run \
                     `cairn metadata recover`"
                ),
                ..<_>::default()
            },
            None => self.consensus.read(|state| pb::Recovery {
                cluster: state.cluster().0,
                volumes: state.blocks.volumes().len() as u64,
                snapshots: state.blocks.volumes().map(|it| it.snapshots.len() as u64).sum(),
                chunks: state.chunks.iter().len() as u64,
                blank: state.is_blank(),
                ..<_>::default()
            }),
        }
    }

    pub(in crate::leader) fn recover(&self, request: &pb::Recover) -> Answer<pb::Recovery> {
        let (clusters, _) = self.offers();
        if self.phase.get() == Phase::Serving && clusters.len() > 1 {
            let clusters = clusters.iter().map(ClusterId::to_string).collect::<Vec<_>>().join(", ");
            let message = format!(
                "the storage nodes have disks of several clusters ({clusters}); stop the nodes of \
                 all but one, which `cairn disk inspect` tells apart"
            );
            return refuse(Code::InUse, message);
        }
        if let Some(&cluster) = clusters.first().filter(|_| self.phase.get() == Phase::Serving) {
            self.begin_check(|recovery| recovery.cluster = Some(cluster));
        }
        if request.force && self.phase.get() == Phase::Checking {
            self.recovery.borrow_mut().is_forced = true;
            self.go_on_without(&request.without);
        }
        Ok(self.recovery_report())
    }
}
