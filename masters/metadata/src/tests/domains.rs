//! ChunkServers that share a machine, and name no failure domain.

use cairn_protocol::pb::{self, segment_updated::Shortage, status::Health};

use super::cluster::{Cluster, allocation};

/// Restarts the ChunkServers from the first on these machines.
fn run_on(cluster: &mut Cluster, machines: &[u64]) {
    for (disk, &machine) in (1..).zip(machines) {
        if !cluster.chunkservers.contains_key(&disk) {
            cluster.add_chunkserver(disk);
        }
        let node = &mut cluster.disk(disk).node;
        (node.machine, node.default_domain, node.instance) = (machine, true, node.instance + 1000);
    }
    cluster.run_ms(1000);
}

fn domains(cluster: &mut Cluster) -> Vec<String> {
    let stores = cluster.status().nodes.into_iter().filter(|node| !node.disks.is_empty());
    stores.map(|node| node.failure_domain).collect()
}

#[test]
fn a_machine_is_one_domain_through_its_reboot_and_an_election() {
    let mut cluster = Cluster::new(3, 1);
    run_on(&mut cluster, &[7, 7, 7]);
    let mut open = cluster.open_new("v");
    assert_eq!(cluster.allocate(&mut open, allocation(1)).shortage(), Shortage::Domains);
    assert!(cluster.has_problem("Nodes c1, c2, c3 run on one machine and are one failure domain"));

    (2..=3).for_each(|disk| cluster.disk(disk).silent = true);
    run_on(&mut cluster, &[8]);
    cluster.elect();
    assert_eq!(domains(&mut cluster), ["c1"; 3]);

    // One node has moved to another machine, and another node names its domain.
    (2..=3).for_each(|disk| cluster.disk(disk).silent = false);
    run_on(&mut cluster, &[8, 8, 8]);
    let moved = &mut cluster.disk(1).node;
    (moved.machine, moved.instance) = (9, 9);
    let named = &mut cluster.disk(3).node;
    (named.failure_domain, named.default_domain) = ("rack".into(), false);
    cluster.run_ms(1000);
    assert_eq!(domains(&mut cluster), ["c1", "rack", "rack"]);
}

#[test]
fn an_upgraded_cluster_keeps_writing_and_spreads_its_copies_once_it_can() {
    let mut cluster = Cluster::bootstrapped_by(pb::Release::first(), 3, 1);
    cluster.log.release.replace(pb::Release::current());
    run_on(&mut cluster, &[7, 7, 7]);
    let (mut open, mut chunks) = (cluster.open_new("v"), Vec::new());
    for _level in 1..=2 {
        cluster.elect();
        cluster.run_ms(500);
        chunks.extend(cluster.write(&mut open, 2));
        assert!(chunks.iter().all(|chunk| chunk.disks.len() == 3));
        assert!(cluster.has_problem("losing that machine can lose data"));
        assert_eq!(
            (domains(&mut cluster), cluster.status().health()),
            (vec!["c1".into(); 3], Health::Ok)
        );
        cluster.call(pb::FinishUpgrade {});
    }

    run_on(&mut cluster, &[7, 7, 7, 8]);
    assert!(cluster.write(&mut open, 20).iter().all(|chunk| chunk.disks.contains(&4)));
    let avoiding = cluster.allocate(&mut open, pb::Allocate { avoid: vec![4], ..allocation(1) });
    assert!(avoiding.allocated.unwrap().disks.contains(&4));
    run_on(&mut cluster, &[7, 7, 7, 8, 9]);
    cluster.run_ms(5000);
    assert!(chunks.iter().all(|chunk| cluster.copies(chunk.id)[1..] == [4, 5]));
    assert!(!cluster.has_problem("one machine") && cluster.status().health() == Health::Ok);

    // Machines whose disks have failed do not count.
    (4..=5).for_each(|disk| cluster.disk(disk).disks[0].failure = "dead".into());
    cluster.run_ms(500);
    assert_eq!(cluster.begin_chunk(&mut open).disks.len(), 3);
}
