//! Repair and rebalancing of replicas: chooses new disks, and commits the moves that have finished.

use crate::{
    ClusterTracker, Consensus, View,
    chunk_master::RepairPlanner,
    stored::{self, Role, command::Action},
};

/// Chooses targets for the chunks that need one. If `balances`, also for replicas on fuller disks.
pub async fn move_replicas(cluster: &ClusterTracker<impl Consensus>, balances: bool) {
    let changes = cluster.update(|view| {
        let View { state, now, .. } = *view;
        let mut planner = RepairPlanner { monitor: view.monitor, state, rng: view.rng, now };
        planner.choose_targets(view.usage);
        if balances {
            planner.balance(|it| view.liveness.is_steady(it, Role::Chunkserver));
        }
        planner.take_relocations()
    });
    if !changes.is_empty() {
        // A failed proposal may still be committed, so the replicas that it would list must not be
        // dropped until a later proposal has succeeded.
        let mut action = Action::Relocate(stored::Relocate { changes });
        while cluster.committer.commit(action).await.is_err() {
            action = Action::Barrier(stored::Barrier {});
            cluster.committer.sleep(cluster.committer.settings.tick).await;
        }
        cluster.monitor().end_relocations();
    }
}

#[cfg(test)]
mod tests {
    use cairn_protocol::{
        DiskId,
        pb::{self, replica_report::State as Reported},
    };

    use super::*;
    use crate::tests::fixture::{Fixture, at_once};

    #[test]
    fn a_new_replica_is_listed_once_it_is_sealed() {
        let fixture = Fixture::new(3, 1);
        let (_, chunk) = fixture.create_with_chunk("v", &[1, 2]);
        let listed_after_report_of = |disk| {
            let mut replica =
                pb::ReplicaReport { disk, chunk: chunk.0, length_bytes: 4096, ..<_>::default() };
            replica.set_state(Reported::Sealed);
            let heartbeat = pb::ChunkHeartbeat { replicas: vec![replica], ..<_>::default() };
            fixture
                .cluster
                .update(|it| it.monitor.apply_reports(it.state, &[DiskId(disk)], &heartbeat));
            at_once(move_replicas(&fixture.cluster, false));
            fixture.committer.read(|state| state.chunks.get(chunk).unwrap().disks.clone())
        };
        assert_eq!([1, 2].map(listed_after_report_of), [[1, 2], [1, 2]]);
        assert!(fixture.cluster.view(|view| view.monitor.work.is_repairing()));
        assert_eq!(listed_after_report_of(3), [1, 2, 3]);
    }
}
