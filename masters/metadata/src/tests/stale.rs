//! Disk clones and stale disks.

use cairn_protocol::{control::Code, pb};

use super::cluster::Cluster;

/// A heartbeat of a node that has just mounted a clone of disk 1.
fn offer(
    cluster: &mut Cluster,
    node: u64,
    revision: u64,
    newest_chunk: u64,
) -> pb::ChunkDirectives {
    let mut heartbeat = cluster.disk(node).heartbeat();
    let disk = &mut heartbeat.disks[0];
    (disk.id, disk.revision, disk.newest_chunk, disk.awaits_admission) =
        (1, revision, newest_chunk, true);
    cluster.call(heartbeat)
}

fn holder(cluster: &mut Cluster) -> Option<String> {
    let has_it = |node: &pb::NodeStatus| node.disks.iter().any(|d| d.id == 1 && d.state == "up");
    cluster.status().nodes.into_iter().find(has_it).map(|node| node.name)
}

/// Node c1 has stopped with its disk at revision 5, and c4 has yet to start.
fn stopped(release: pb::Release) -> (Cluster, u64) {
    let mut cluster = Cluster::bootstrapped_by(release.clone(), 3, 1);
    let mut open = cluster.open_new("v");
    cluster.disk(1).disks[0].revision = if release == pb::Release::first() { 0 } else { 5 };
    let newest = cluster.write(&mut open, 2)[1].id;
    cluster.add_chunkserver(4);
    [1, 4].into_iter().for_each(|node| cluster.disk(node).silent = true);
    cluster.run_ms(3000);
    cluster.elect();
    (cluster, newest)
}

#[test]
fn a_stale_clone_that_is_alone_gets_no_revision_and_yields_to_the_disk() {
    let (mut cluster, newest) = stopped(pb::Release::current());
    for _ in 0..3 {
        let directives = offer(&mut cluster, 4, 4, newest);
        assert!(directives.unused_disks == [1] && directives.revisions.is_empty());
    }
    assert!(cluster.has_problem("stale copy, /dev/a on c4") && !cluster.has_problem("wipe"));

    let directives = offer(&mut cluster, 1, 5, newest);
    assert!(directives.unused_disks.contains(&1) && directives.revisions[&1] == 6);
    assert!(offer(&mut cluster, 1, 6, newest).unused_disks.is_empty());
    (cluster.disk(1).silent, cluster.disk(1).disks[0].revision) = (false, 6);
    cluster.elect();
    cluster.run_ms(500);
    assert_eq!(offer(&mut cluster, 4, 5, newest).unused_disks, [1]);
    assert_eq!(holder(&mut cluster).as_deref(), Some("c1"));
    cluster.refuses(pb::AcceptStaleDisk { disk: 1 }, Code::InUse);
}

#[test]
fn at_level_1_a_clone_that_lacks_the_newest_chunk_is_stale() {
    let (mut cluster, newest) = stopped(pb::Release::first());
    assert_eq!(offer(&mut cluster, 4, 0, newest - 1).unused_disks, [1]);
    let directives = offer(&mut cluster, 1, 0, newest);
    assert!(directives.unused_disks.is_empty() && directives.revisions.is_empty());
    assert_eq!(holder(&mut cluster).as_deref(), Some("c1"));
}

#[test]
fn an_open_chunk_is_sealed_before_a_disk_that_was_missing_counts_again() {
    let mut cluster = Cluster::new(3, 1);
    let mut open = cluster.open_new("v");
    let chunk = cluster.begin_chunk(&mut open);
    cluster.run_ms(4000);
    let disks = std::mem::take(&mut cluster.disk(3).disks);
    cluster.run_ms(500);
    cluster.disk(3).disks = disks;
    cluster.run_ms(2000);
    assert_eq!(cluster.info(&open).chunks_to_seal, [chunk.id]);
    assert_eq!(cluster.status().chunks_degraded, 1);
}

#[test]
fn a_neighbour_that_gets_a_missing_disk_s_path_has_not_replaced_it() {
    for (successor, replaced) in [(11, false), (12, true)] {
        let mut cluster = Cluster::new(3, 1);
        let first = cluster.disk(1).disks[0].clone();
        let neighbour = pb::DiskReport { id: 11, path: "/dev/b".into(), ..first.clone() };
        cluster.disk(1).disks.push(neighbour);
        cluster.run_ms(500);
        cluster.disk(1).disks = vec![pb::DiskReport { id: successor, ..first }];
        cluster.run_ms(500);
        let node = Some(cluster.owner("b1").node.clone());
        let routes = cluster.call(pb::BlockHeartbeat { node, ..Default::default() }).disks;
        assert_eq!(routes.iter().find(|route| route.id == 1).unwrap().replaced, replaced);
    }
}
