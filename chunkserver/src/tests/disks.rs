//! Disks that come, go and grow while their node runs.

use super::*;

const NEW: &str = "/dev/c";

/// A node with a chunk of two units, and its length.
fn running() -> (Cluster, ChunkServer, u32) {
    let cluster = Cluster::new(1, 1);
    cluster.nodes[0].0.power_cut();
    let server = cluster.start(0).unwrap();
    let length_bytes = cluster.fill(0, &[2]);
    (cluster, server, length_bytes)
}

fn set_disks(cluster: &Cluster, server: &ChunkServer, paths: &[&str]) -> bool {
    let paths: Vec<_> = paths.iter().map(Into::into).collect();
    let is_complete = cluster.client.block_on(server.set_disks(&paths));
    cluster.wait_ms(600);
    is_complete
}

fn mounted(cluster: &Cluster) -> Vec<String> {
    let mut paths: Vec<_> = cluster.view(0).disks.iter().map(|disk| disk.path.clone()).collect();
    paths.sort();
    paths
}

#[test]
fn disks_come_and_go_while_another_takes_appends() {
    let (cluster, server, length_bytes) = running();
    cluster.nodes[0].0.add_disk(NEW, DiskConfig::new(16 << 20));
    assert!(set_disks(&cluster, &server, &[PATHS[1], NEW]));
    assert_eq!(mounted(&cluster), [PATHS[1], NEW]);
    assert!(server.has_disks(&[NEW.into(), PATHS[1].into()]));
    cluster.append(0, length_bytes, units(length_bytes, 1)).unwrap();

    // A disk that is listed again can be reopened, and is reported with its replicas.
    let replica = cluster.replica(0);
    assert!(set_disks(&cluster, &server, &[NEW]));
    let fetch = Fetch { replica, ..Fetch::default() };
    assert_eq!(cluster.call(0, fetch, Buf::default()).err(), Some(Code::NoSuchDisk));
    cluster.view(0).replicas.clear();
    assert!(set_disks(&cluster, &server, &[PATHS[0], NEW, PATHS[1]]));
    assert_eq!((cluster.replica(0), cluster.report(0).state()), (replica, State::Open));
}

#[test]
fn a_misspelt_path_unmounts_nothing_and_what_turns_up_there_is_not_formatted_unasked() {
    let (cluster, server, _) = running();
    for _ in 0..2 {
        assert!(!set_disks(&cluster, &server, &[PATHS[0], NEW]));
        assert_eq!(mounted(&cluster), PATHS);
    }
    assert!(cluster.view(0).unmounted[0].cause.contains("does not exist"));
    let disk = cluster.nodes[0].0.add_disk(NEW, DiskConfig::new(16 << 20));
    cluster.wait_ms(2000);
    assert!(cluster.view(0).unmounted[0].cause.contains("is blank"));
    assert!(disk.written_ranges().is_empty());
    assert!(set_disks(&cluster, &server, &[PATHS[0], NEW]));
    assert_eq!(mounted(&cluster), [PATHS[0], NEW]);
    assert!(cluster.view(0).unmounted.is_empty());
}

#[test]
fn a_copy_that_is_added_never_displaces_the_disk_that_serves() {
    let (cluster, server, length_bytes) = running();
    cluster.wait_ms(1000);
    let copy = cluster.nodes[0].0.add_disk(NEW, DiskConfig::new(16 << 20));
    copy.poke(0, &cluster.disk(0).peek(0, 16 << 20));
    for paths in [&[PATHS[0], NEW][..], &[PATHS[0], PATHS[1], NEW]] {
        set_disks(&cluster, &server, paths);
        assert_eq!(mounted(&cluster), PATHS);
        assert!(cluster.view(0).unmounted[0].cause.contains("is a copy"));
    }
    cluster.append(0, length_bytes, units(length_bytes, 1)).unwrap();
}

#[test]
fn a_disk_that_grows_is_never_missing_and_waits_for_the_masters() {
    let (cluster, _, length_bytes) = running();
    cluster.view(0).is_down = true;
    cluster.disk(0).resize(1 << 30);
    cluster.wait_ms(10_000);
    cluster.append(0, length_bytes, units(length_bytes, 1)).unwrap();
    cluster.view(0).is_down = false;
    for _ in 0..80 {
        cluster.wait_ms(100);
        assert_eq!(mounted(&cluster), PATHS);
    }
    assert!(cluster.view(0).disks.iter().any(|disk| disk.capacity_bytes > 1000 << 20));
    assert_eq!(cluster.intact_units(0, length_bytes + 8192), 3);
}

#[test]
fn the_reply_to_a_heartbeat_from_before_its_mount_does_not_admit_a_disk() {
    let sim = Sim::new(1);
    let host = sim.host("a");
    host.add_disk(NEW, DiskConfig::new(16 << 20));
    host.block_on(async {
        let fs = cairn_ussfs::Ussfs::mount(NEW.as_ref(), CLUSTER, <_>::default()).await.unwrap();
        let heartbeat = crate::heartbeat_state::HeartbeatState::default();
        heartbeat.report(true, 1);
        let _inbox = heartbeat.add_disk(<_>::default(), &fs, NEW.as_ref(), 0);
        heartbeat.dispatch(pb::ChunkDirectives::default());
        assert!(heartbeat.report(false, 1).disks[0].awaits_admission);
        heartbeat.dispatch(pb::ChunkDirectives::default());
        assert!(!heartbeat.awaits_admission(fs.id()));
    });
}

#[test]
fn a_chunk_of_level_2_raises_the_superblock_first() {
    let (cluster, ..) = running();
    let version = || cluster.disk(0).peek(8, 1)[0];
    assert_eq!(version(), 1);
    let replica = Replica { chunk: ChunkId(2), ..cluster.replica(0) };
    cluster.call(0, create(replica, 2), Buf::default()).unwrap();
    assert_eq!(version(), 2);
}
