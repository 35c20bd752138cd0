//! Processes that have been told to stop.

use cairn_protocol::pb;

use super::cluster::Cluster;

#[test]
fn a_blockserver_may_stop_once_its_segments_have_moved_or_cannot() {
    let mut cluster = Cluster::new(3, 2);
    let volume = cluster.open_new("v").volume();
    let first = cluster.locate(volume, 0, "").node;
    cluster.run_ms(250);
    assert!(!cluster.owner(&first).last.may_stop);
    cluster.owner(&first).node.departing = true;
    cluster.run_ms(250);
    assert!(!cluster.owner(&first).last.may_stop);
    cluster.run_ms(250);
    let second = cluster.locate(volume, 0, "").node;
    assert!(cluster.owner(&first).last.may_stop && second != first);

    cluster.owner(&second).node.departing = true;
    cluster.run_ms(500);
    assert!(cluster.owner(&second).last.may_stop);
    assert_eq!((cluster.locate(volume, 0, "").node, cluster.status().failovers), (second, 0));
}

#[test]
fn a_chunkserver_may_stop_once_its_chunks_are_sealed_and_serves_again_when_it_returns() {
    let mut cluster = Cluster::new(3, 1);
    let mut open = cluster.open_new("v");
    let chunk = cluster.begin_chunk(&mut open);
    let may_stop = |cluster: &mut Cluster| {
        let heartbeat = cluster.disk(1).heartbeat();
        cluster.call(heartbeat).may_stop
    };
    cluster.disk(1).node.departing = true;
    assert!(!may_stop(&mut cluster));
    assert_eq!(cluster.info(&open).chunks_to_seal, [chunk.id]);
    assert!(!cluster.begin_chunk(&mut open).disks.contains(&1));
    cluster.seal(&mut open, &chunk, &chunk.disks);
    assert!(may_stop(&mut cluster));

    let node = &mut cluster.disk(1).node;
    *node = pb::NodeIdentity { instance: 77, departing: false, ..node.clone() };
    cluster.run_ms(500);
    assert!(cluster.begin_chunk(&mut open).disks.contains(&1));
}
