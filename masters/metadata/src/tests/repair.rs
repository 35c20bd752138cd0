//! Replicas, space, and changes of membership.

use cairn_protocol::{
    control::Code,
    pb::{
        self, replica_report::State as Replica, replica_task::Action, segment_updated::Shortage,
        status::Health,
    },
};

use super::cluster::{Cluster, DISK_BYTES, OpenSegment, allocation};

fn written(chunkservers: u64, count: usize) -> (Cluster, OpenSegment, Vec<pb::ChunkInfo>) {
    let mut cluster = Cluster::new(chunkservers, 1);
    let mut open = cluster.open_new("v");
    let chunks = cluster.write(&mut open, count);
    (cluster, open, chunks)
}

fn assigned_revision(cluster: &mut Cluster) -> u64 {
    cluster.run_ms(250);
    cluster.owner("b1").assignments[0].revision
}

#[test]
fn a_dead_nodes_chunks_are_copied_after_the_delay_and_dropped_on_its_return() {
    let (mut cluster, open, chunks) = written(4, 380);
    let revision = assigned_revision(&mut cluster);
    cluster.disk(1).silent = true;
    cluster.run_ms(11_000);
    let status = cluster.status();
    assert_eq!((status.health(), cluster.count_tasks(Action::Repair)), (Health::Degraded, 0));
    assert_eq!(status.repair_left_bytes, status.chunks_degraded * (128 << 10));
    cluster.run_ms(3000);
    assert_eq!(cluster.status().chunks_degraded, 0);
    assert_eq!(cluster.count_tasks(Action::Repair) as u64, status.chunks_degraded);
    let info = cluster.info(&open);
    assert!(info.chunks.iter().all(|chunk| chunk.disks.len() == 3 && !chunk.disks.contains(&1)));
    assert!(info.revision != revision && info.revision == assigned_revision(&mut cluster));

    cluster.disk(1).silent = false;
    cluster.run_ms(1000);
    assert!(chunks.iter().all(|chunk| cluster.copies(chunk.id) == [2, 3, 4]));
    assert_eq!(cluster.status().health(), Health::Ok);
}

#[test]
fn maintenance_holds_repair_back_until_it_expires() {
    let (mut cluster, _, chunks) = written(4, 1);
    let disk = chunks[0].disks[0];
    cluster.set_mode(&format!("c{disk}"), pb::Mode::Maintenance, 60);
    cluster.disk(disk).silent = true;
    cluster.run_ms(55_000);
    assert_eq!(cluster.status().chunks_degraded, 1);
    cluster.run_ms(8000);
    assert_eq!(cluster.status().chunks_degraded, 0);
}

#[test]
fn only_committed_deletions_are_dropped_and_only_by_a_confirmed_leader() {
    let (mut cluster, _, chunks) = written(3, 1);
    let unknown = [chunks[0].id + 1000, 2 << 48 | 1];
    unknown.iter().for_each(|&id| cluster.disk(1).set(id, |r| r.set_state(Replica::Sealed)));
    cluster.run_ms(500);
    cluster.call(pb::DeleteVolume { name: "v".into(), token: 1 });
    cluster.log.deposed.set(true);
    cluster.run_ms(1000);
    assert_eq!(cluster.count_tasks(Action::Drop), 0);
    cluster.log.deposed.set(false);
    cluster.elect();
    cluster.run_ms(1000);
    assert!(cluster.disk(1).replicas.keys().eq(&unknown));
    assert_eq!(cluster.count_tasks(Action::Drop), 3);
}

#[test]
fn lagging_replicas_are_sealed_and_short_ones_repaired() {
    let (mut cluster, mut open, _) = written(3, 0);
    let chunk = cluster.begin_chunk(&mut open);
    cluster.seal(&mut open, &chunk, &[1, 2, 3]);
    assert_eq!(cluster.status().health(), Health::Ok);
    let chunk = cluster.begin_chunk(&mut open);
    cluster.seal(&mut open, &chunk, &[1, 2]);
    assert_eq!(cluster.status().chunks_degraded, 1);
    cluster.run_ms(600);
    assert_eq!((cluster.count_tasks(Action::Seal), cluster.count_tasks(Action::Repair)), (5, 1));
    assert_eq!(cluster.status().health(), Health::Ok);
}

#[test]
fn an_owner_is_asked_to_seal_and_a_two_copy_chunk_gets_its_third() {
    let (mut cluster, mut open, _) = written(3, 0);
    let first = cluster.begin_chunk(&mut open);
    let revision = assigned_revision(&mut cluster);
    cluster.disk(3).silent = true;
    cluster.run_ms(2500);
    let info = cluster.info(&open);
    assert_eq!(info.chunks_to_seal, [first.id]);
    assert!(info.revision != revision && info.revision == assigned_revision(&mut cluster));
    cluster.seal(&mut open, &first, &[1, 2]);
    let second = cluster.begin_chunk(&mut open);
    cluster.run_ms(5000);
    assert_eq!((second.disks.len(), assigned_revision(&mut cluster)), (2, info.revision));
    assert!(!cluster.call(pb::CheckStop { node: "c1".into() }).safe);

    cluster.disk(3).silent = false;
    cluster.run_ms(500);
    assert_eq!(cluster.info(&open).chunks_to_seal, [second.id]);
    cluster.seal(&mut open, &second, &second.disks);
    cluster.run_ms(1500);
    assert_eq!((cluster.copies(second.id), cluster.status().health()), (vec![1, 2, 3], Health::Ok));
    assert!(cluster.call(pb::CheckStop { node: "c1".into() }).safe);
}

#[test]
fn a_placed_copy_is_kept_and_counts_once_sealed() {
    let (mut cluster, mut open, _) = written(4, 0);
    let chunk = cluster.begin_chunk(&mut open);
    let (segment, epoch, existing_disks) = (open.segment, open.epoch, vec![chunk.disks[0]]);
    let place = pb::PlaceCopy { segment, epoch, chunk: chunk.id, existing_disks };
    let disk = cluster.call(place.clone()).id;
    assert!(!chunk.disks.contains(&disk) && cluster.call(place).id == disk);
    cluster.disk(disk).set(chunk.id, |replica| replica.set_state(Replica::Partial));
    cluster.run_ms(5000);
    assert_eq!(cluster.copies(chunk.id).len(), 4);
    cluster.seal(&mut open, &chunk, &[chunk.disks[0], disk]);
    assert!(cluster.info(&open).chunks[0].disks.contains(&disk));
    cluster.run_ms(2000);
    assert_eq!((cluster.copies(chunk.id).len(), cluster.status().health()), (3, Health::Ok));
}

#[test]
fn a_copy_with_lost_blocks_replaces_nothing() {
    let (mut cluster, open, _) = written(3, 1);
    cluster.add_chunkserver(4);
    cluster.disk(4).loses_blocks = 1;
    cluster.set_mode("c1", pb::Mode::Draining, 0);
    cluster.run_ms(10_000);
    assert!(cluster.info(&open).chunks[0].disks.contains(&1));
    cluster.disk(4).loses_blocks = 0;
    cluster.run_ms(35_000);
    assert!(cluster.disk(1).replicas.is_empty());
}

#[test]
fn the_chunks_with_the_fewest_copies_are_repaired_first() {
    let (mut cluster, _, chunks) = written(3, 20);
    let worst = chunks[10].id;
    cluster.disk(3).tasks.clear();
    cluster.disk(2).set(worst, |replica| replica.damaged = true);
    chunks.iter().for_each(|chunk| cluster.disk(3).set(chunk.id, |r| r.damaged = true));
    cluster.run_ms(250);
    assert_eq!((cluster.disk(3).tasks[0].chunk, cluster.disk(3).tasks.len()), (worst, 20));
}

#[test]
fn a_node_that_has_just_stopped_or_is_about_to_makes_others_unsafe_to_stop() {
    let (mut cluster, _, _) = written(4, 20);
    let is_safe = |cluster: &mut Cluster| cluster.call(pb::CheckStop { node: "c1".into() }).safe;
    assert!(is_safe(&mut cluster));
    cluster.disk(2).node.departing = true;
    assert!(!is_safe(&mut cluster));
    cluster.disk(2).node.departing = false;
    assert!(is_safe(&mut cluster));
    cluster.disk(2).silent = true;
    assert!(!is_safe(&mut cluster));
}

#[test]
fn shards_that_share_a_domain_are_degraded_until_one_has_moved() {
    let (mut cluster, mut open, _) = written(3, 0);
    let (purpose, code) = (pb::ChunkPurpose::Cold.into(), Some(pb::Code { data: 2, parity: 1 }));
    let group =
        cluster.allocate(&mut open, pb::Allocate { purpose, code, ..allocation(256 << 10) });
    let mut seal = Vec::new();
    for shard in group.allocated.iter().chain(&group.other_shards) {
        cluster.disk(shard.disks[0]).set(shard.id, |replica| replica.set_state(Replica::Open));
        let complete_on = shard.disks.clone();
        seal.push(pb::Seal { chunk: shard.id, length_bytes: 128 << 10, complete_on });
    }
    cluster.call(pb::UpdateSegment { seal, ..open.next() });
    cluster.run_ms(1000);
    assert_eq!(cluster.status().health(), Health::Ok);
    cluster.disk(3).node.failure_domain = "c2".into();
    cluster.run_ms(1000);
    assert_eq!(cluster.status().chunks_degraded, 1);
    cluster.add_chunkserver(4);
    cluster.run_ms(5000);
    assert_eq!((cluster.status().health(), cluster.disk(4).replicas.len()), (Health::Ok, 1));
}

#[test]
fn a_scrub_finishes_when_its_damage_is_repaired() {
    let (mut cluster, _, chunks) = written(3, 1);
    let generation = cluster.call(pb::Scrub { generation: 0 }).generation;
    [1, 2].into_iter().for_each(|disk| cluster.disk(disk).set(chunks[0].id, |r| r.damaged = true));
    assert!(!cluster.call(pb::Scrub { generation }).finished);
    cluster.run_ms(1000);
    cluster.elect();
    let progress = cluster.call(pb::Scrub { generation });
    assert_eq!((progress.finished, progress.repaired_blocks, progress.lost_blocks), (true, 2, 0));
    assert_eq!(cluster.disk(1).tasks.last().unwrap().sources.len(), 2);
}

#[test]
fn loss_is_named_and_can_be_accepted() {
    let (mut cluster, mut open, chunks) = written(3, 1);
    let unsealed = cluster.begin_chunk(&mut open);
    for (disk, chunk) in (1..=3).flat_map(|disk| [(disk, chunks[0].id), (disk, unsealed.id)]) {
        cluster.disk(disk).set(chunk, |replica| replica.set_state(Replica::Absent));
    }
    cluster.run_ms(4000);
    let status = cluster.status();
    assert_eq!((status.health(), status.chunks_unavailable), (Health::Unavailable, 2));
    assert_eq!(
        (status.volumes_affected, cluster.count_tasks(Action::Repair)),
        (vec!["v".into()], 0)
    );
    cluster.call(pb::AcceptLoss { name: "v".into() });
    cluster.refuses(open.next(), Code::Stale);
    let open = cluster.open(open.volume());
    let info = cluster.info(&open);
    let loss = pb::AcceptedLoss { chunks: vec![chunks[0].id, unsealed.id] };
    assert_eq!(info.log[1].step, Some(pb::log_entry::Step::AcceptedLoss(loss)));
    assert_eq!((info.chunks.len(), cluster.status().health()), (1, Health::Ok));
}

#[test]
fn a_disk_counts_again_on_another_node() {
    let (mut cluster, open, _) = written(3, 2);
    let disks = std::mem::take(&mut cluster.disk(3).disks);
    cluster.run_ms(500);
    assert!(cluster.has_problem("is missing") && cluster.has_problem("too few failure domains"));
    let revision = cluster.info(&open).revision;
    cluster.add_chunkserver(4);
    cluster.disk(4).disks = disks;
    cluster.disk(4).replicas = cluster.disk(3).replicas.clone();
    cluster.run_ms(1000);
    assert_eq!((cluster.status().problems.len(), cluster.count_tasks(Action::Repair)), (0, 0));
    assert_ne!(cluster.info(&open).revision, revision);
}

#[test]
fn a_new_node_takes_a_share_and_an_old_one_leaves() {
    let (mut cluster, _, _) = written(3, 200);
    cluster.add_chunkserver(4);
    cluster.run_ms(30_000);
    let moved = cluster.count_tasks(Action::Repair);
    assert!(moved > 100 && moved == cluster.disk(4).replicas.len(), "{moved}");
    cluster.run_ms(30_000);
    assert_eq!(cluster.count_tasks(Action::Repair), moved);

    let remove = pb::RemoveNode { node: "c1".into(), ..Default::default() };
    cluster.refuses(remove.clone(), Code::InUse);
    cluster.set_mode("c1", pb::Mode::Draining, 0);
    assert_eq!(cluster.status().health(), Health::Ok);
    cluster.run_ms(3000);
    cluster.call(remove.clone());
    cluster.call(remove);
    cluster.run_ms(500);
    assert!(cluster.has_problem("c1 was removed but still runs"));
    cluster.disk(1).node.instance = 55;
    cluster.run_ms(500);
    assert!(cluster.has_problem("which was removed") && cluster.status().nodes.len() == 5);
    cluster.disk(1).disks[0].id = 9;
    cluster.run_ms(500);
    let status = cluster.status();
    assert_eq!((status.health(), status.raw_bytes), (Health::Ok, 4 * DISK_BYTES));
}

#[test]
fn a_full_cluster_keeps_room_for_gc_and_then_for_trims() {
    let (mut cluster, mut open, _) = written(3, 0);
    cluster.run_ms(500);
    let mut fill = |cluster: &mut Cluster, purpose: pb::ChunkPurpose, from_reserve| {
        let wanted = pb::Allocate { purpose: purpose.into(), from_reserve, ..allocation(64 << 20) };
        let mut sizes = Vec::new();
        loop {
            let reply = cluster.allocate(&mut open, wanted.clone());
            let Some(chunk) = &reply.allocated else { return (sizes, reply.shortage()) };
            assert_eq!(chunk.disks.len(), 3);
            sizes.push(u64::from(chunk.capacity_bytes));
        }
    };
    let (sizes, shortage) = fill(&mut cluster, pb::ChunkPurpose::Log, false);
    assert!(sizes[0] <= DISK_BYTES / 16 && sizes.is_sorted_by(|a, b| a >= b));
    assert_eq!(shortage, Shortage::Space);
    cluster.run_ms(500);
    assert_eq!(cluster.status().health(), Health::Degraded);
    assert!(cluster.has_problem("100% full") && cluster.owner("b1").last.free_permille == 0);

    let segment = cluster.owner("b1").assignments[0].segment;
    let usage = pb::SegmentUsage { segment, reclaimable_bytes: 1 << 20, ..Default::default() };
    (cluster.owner("b1").usage, cluster.owner("b1").usage_changed) = (vec![usage], true);
    cluster.run_ms(250);
    assert_eq!(fill(&mut cluster, pb::ChunkPurpose::Log, false), (vec![], Shortage::SpaceForNow));
    for purpose in [pb::ChunkPurpose::Cold, pb::ChunkPurpose::Log, pb::ChunkPurpose::Checkpoint] {
        assert!(!fill(&mut cluster, purpose, true).0.is_empty());
    }
    assert!(cluster.log.state.borrow().chunks.disks().all(|(_, d)| d.reserved_bytes == DISK_BYTES));

    cluster.open(segment.unwrap().volume);
    cluster.run_ms(500);
    assert_eq!(cluster.owner("b1").last.free_permille, 1000);
}
