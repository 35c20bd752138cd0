//! The code paths that a leader uses for many chunks or disks, tested with few.

use cairn_protocol::pb::{self, replica_task::Action, status::Health};

use super::cluster::{Cluster, DISK_BYTES, allocation};

/// A new leader, and the inventory of c1, which the test is left to send.
fn awaiting_an_inventory() -> (Cluster, pb::ChunkHeartbeat) {
    let mut cluster = Cluster::new(3, 1);
    let mut open = cluster.open_new("v");
    cluster.write(&mut open, 6);
    cluster.disk(1).silent = true;
    cluster.elect();
    let server = cluster.disk(1);
    let replicas = server.replicas.iter();
    let replicas = replicas.map(|(&chunk, &r)| pb::ReplicaReport { disk: 1, chunk, ..r }).collect();
    let whole = pb::ChunkHeartbeat { replicas, ..server.heartbeat() };
    (cluster, whole)
}

fn piece(whole: &pb::ChunkHeartbeat, number: u8) -> pb::ChunkHeartbeat {
    let serial = whole.serial + u64::from(number);
    pb::ChunkHeartbeat {
        serial,
        reported_serial: serial - 1,
        begins_inventory: number == 0,
        more: number < 2,
        replicas: whole.replicas.chunks(2).nth(number.into()).unwrap().to_vec(),
        ..whole.clone()
    }
}

#[test]
fn a_replica_is_missed_only_once_the_last_piece_of_the_inventory_has_come() {
    let (mut cluster, whole) = awaiting_an_inventory();
    for number in 0..2 {
        let reply = cluster.call(piece(&whole, number));
        assert!(!reply.send_inventory && reply.tasks.is_empty() && reply.reports_max > 0);
    }
    let status = cluster.status();
    assert_eq!(status.chunks_degraded, 0);
    assert!(status.problems[0].contains("c1 has not yet said"), "{:?}", status.problems);
    let mut last = piece(&whole, 2);
    let left_out = last.replicas.pop().unwrap().chunk;
    let tasks = cluster.call(last).tasks;
    assert!(tasks.iter().map(|o| (o.action(), o.chunk)).eq([(Action::Repair, left_out)]));
}

#[test]
fn an_inventory_of_which_another_leader_took_a_piece_is_asked_for_again() {
    let (mut cluster, whole) = awaiting_an_inventory();
    cluster.call(piece(&whole, 0));
    assert!(cluster.call(piece(&whole, 2)).send_inventory);
    assert_eq!(cluster.status().chunks_degraded, 0);
}

#[test]
fn full_scans_find_what_dirty_marks_would() {
    let mut cluster = Cluster::new(4, 1);
    cluster.settings.dirty_max = 0;
    let (mut kept, mut deleted) = (cluster.open_new("kept"), cluster.open_new("deleted"));
    let chunks = cluster.write(&mut kept, 200);
    cluster.write(&mut deleted, 200);
    let lost = chunks.iter().filter(|chunk| chunk.disks.contains(&1)).count();
    cluster.disk(1).silent = true;
    // The next leader finds the volume's replicas, and no chunk for them.
    cluster.call(pb::DeleteVolume { name: "deleted".into(), token: 1 });
    cluster.elect();
    cluster.run_ms(3000);
    assert_eq!(cluster.status().chunks_degraded, lost as u64);
    cluster.run_ms(12_000);
    assert_eq!((cluster.status().chunks_degraded, cluster.count_tasks(Action::Repair)), (0, lost));
    cluster.disk(1).silent = false;
    cluster.run_ms(1000);
    let held: Vec<_> = cluster.chunkservers.values().map(|server| server.replicas.len()).collect();
    assert_eq!((held, cluster.status().health()), (vec![0, 200, 200, 200], Health::Ok));
}

#[test]
fn among_many_disks_chunks_still_follow_free_space_and_find_the_last_of_it() {
    let mut cluster = Cluster::new(60, 1);
    (1..=30).for_each(|disk| cluster.disk(disk).disks[0].used_bytes = DISK_BYTES * 5 / 8);
    let mut open = cluster.open_new("v");
    let mut allocate = |cluster: &mut Cluster, count| -> Vec<u64> {
        cluster.run_ms(250);
        let wanted = pb::Allocate { avoid: vec![60], ..allocation(32 << 10) };
        let chunks = (0..count).map(|_| cluster.allocate(&mut open, wanted.clone()).allocated);
        chunks.flat_map(|chunk| chunk.unwrap().disks).collect()
    };
    let disks = allocate(&mut cluster, 300);
    let on_fuller = disks.iter().filter(|&&disk| disk <= 30).count();
    assert!(
        disks.len() == 900 && !disks.contains(&60) && (150..290).contains(&on_fuller),
        "{on_fuller}"
    );
    (4..=60).for_each(|disk| cluster.disk(disk).disks[0].used_bytes = DISK_BYTES);
    let disks = allocate(&mut cluster, 20);
    assert!(disks.len() == 60 && disks.iter().all(|&disk| disk <= 3));
}

#[test]
fn a_captured_state_is_untouched_by_later_commands() {
    let mut cluster = Cluster::new(3, 1);
    let mut open = cluster.open_new("v");
    let chunk = cluster.begin_chunk(&mut open);
    let (captured, image) =
        (cluster.log.state.borrow().capture(), cluster.log.state.borrow().snapshot());
    cluster.seal(&mut open, &chunk, &chunk.disks);
    cluster.disk(1).disks[0].extent_bytes = 1 << 20;
    cluster.run_ms(250);
    assert!(captured.encode() == image && cluster.log.state.borrow().snapshot() != image);
}
