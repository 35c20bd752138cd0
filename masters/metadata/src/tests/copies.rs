//! How many copies new chunks get.

use cairn_protocol::pb::{self, Mode, replica_report::State as Replica};

use super::cluster::{Cluster, OpenSegment, allocation};

fn disks(
    cluster: &mut Cluster,
    open: &mut OpenSegment,
    avoid: &[u64],
    failing: &[u64],
) -> Vec<u64> {
    let wanted = pb::Allocate { avoid: avoid.into(), failing: failing.into(), ..allocation(1) };
    let mut disks = cluster.allocate(open, wanted).allocated.unwrap().disks;
    disks.sort_unstable();
    disks
}

#[test]
fn an_avoided_disk_gets_its_copy_until_it_is_silent_or_failing() {
    let mut cluster = Cluster::new(3, 1);
    let open = &mut cluster.open_new("v");
    assert_eq!(disks(&mut cluster, open, &[1], &[]), [1, 2, 3]);
    assert_eq!(disks(&mut cluster, open, &[1], &[1]), [2, 3]);
    assert!(cluster.has_problem("Every write from b1 to disk"));
    cluster.run_ms(3000);

    cluster.disk(2).silent = true;
    cluster.run_ms(400);
    assert_eq!(disks(&mut cluster, open, &[], &[]), [1, 2, 3]);
    assert_eq!(disks(&mut cluster, open, &[2], &[]), [1, 3]);
    assert!(cluster.has_problem("c2 (chunkserver) is down"));

    let short = cluster.begin_chunk(open);
    cluster.disk(2).silent = false;
    cluster.run_ms(300);
    assert!(cluster.info(open).chunks_to_seal.contains(&short.id));
}

#[test]
fn a_chunk_is_packed_only_if_each_of_its_disks_has_a_write_ahead_area() {
    let mut cluster = Cluster::new(3, 1);
    let open = &mut cluster.open_new("v");
    for (disk, packed_alignment) in [(1, 4096), (2, 4096), (3, 512)] {
        cluster.disk(disk).disks[0].write_ahead_bytes = 1 << 20;
        cluster.run_ms(500);
        let alignments = [true, false].map(|packed| {
            let wanted = pb::Allocate { packed, ..allocation(1) };
            cluster.allocate(open, wanted).allocated.unwrap().alignment_bytes
        });
        assert_eq!(alignments, [packed_alignment, 4096]);
    }
}

#[test]
fn an_owner_of_the_first_release_can_do_without_a_disk_that_hangs() {
    let mut cluster = Cluster::bootstrapped_by(pb::Release::first(), 3, 1);
    let mut open = cluster.open_new("v");
    let allocate = Some(pb::Allocate { avoid: vec![1], ..allocation(1) });
    let updated = cluster.call_as_first_release(pb::UpdateSegment { allocate, ..open.next() });
    assert!(!updated.allocated.unwrap().disks.contains(&1));
}

#[test]
fn a_node_that_is_out_of_service_takes_only_the_copies_that_no_other_can() {
    for mode in [Mode::Draining, Mode::Maintenance] {
        let mut cluster = Cluster::new(3, 1);
        let open = &mut cluster.open_new("v");
        cluster.set_mode("c1", mode, 0);
        let chunk = cluster.begin_chunk(open);
        cluster.run_ms(4000);
        assert_eq!((chunk.disks.len(), cluster.info(open).chunks_to_seal), (3, vec![]));

        cluster.add_chunkserver(4);
        cluster.run_ms(500);
        assert_eq!(cluster.info(open).chunks_to_seal, [chunk.id]);
        assert_eq!(disks(&mut cluster, open, &[2], &[]), [2, 3, 4]);
    }
}

#[test]
fn two_shards_in_one_domain_are_degraded_and_count_once() {
    let mut cluster = Cluster::new(4, 1);
    let open = &mut cluster.open_new("v");
    let (purpose, code) = (pb::ChunkPurpose::Cold.into(), Some(pb::Code { data: 2, parity: 2 }));
    let group = cluster.allocate(open, pb::Allocate { purpose, code, ..allocation(1) });
    let mut seal = Vec::new();
    for shard in group.allocated.iter().chain(&group.other_shards) {
        cluster.disk(shard.disks[0]).set(shard.id, |replica| replica.set_state(Replica::Open));
        seal.push(pb::Seal {
            chunk: shard.id,
            length_bytes: 8192,
            complete_on: shard.disks.clone(),
        });
    }
    cluster.call(pb::UpdateSegment { seal, ..open.next() });
    cluster.run_ms(1000);
    assert_eq!(cluster.status().chunks_degraded, 0);

    cluster.disk(2).node.failure_domain = "c1".into();
    cluster.run_ms(1000);
    assert_eq!(cluster.status().chunks_degraded, 1);
    // Without c3, the loss of that one domain would leave one shard of the two that are needed.
    assert!(!cluster.call(pb::CheckStop { node: "c3".into() }).safe);
    ["c1", "c2"].into_iter().for_each(|node| cluster.set_mode(node, Mode::Draining, 0));
    assert_eq!(cluster.status().chunks_degraded, 1);
}
