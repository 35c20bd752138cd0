//! Liveness, fail-over and the spread of segments.

use std::time::Duration;

use cairn_protocol::{control::Code, pb};

use super::cluster::{Cluster, identity};

fn counts(cluster: &Cluster) -> Vec<usize> {
    cluster.blockservers.values().map(|server| server.assignments.len()).collect()
}

fn with_segments(blockservers: u64, count: u32) -> (Cluster, u64) {
    let mut cluster = Cluster::new(3, blockservers);
    let volume = cluster.create("v");
    (0..count).for_each(|index| drop(cluster.locate(volume, index, "")));
    cluster.run_ms(500);
    (cluster, volume)
}

#[test]
fn an_idle_cluster_needs_no_raft_round() {
    let mut cluster = Cluster::new(4, 2);
    let mut open = cluster.open_new("v");
    cluster.write(&mut open, 3);
    cluster.begin_chunk(&mut open);
    cluster.run_ms(20_000);
    let barriers = cluster.log.barriers.get();
    cluster.run_ms(60_000);
    assert_eq!(cluster.log.barriers.get(), barriers);
    assert_eq!(cluster.status().problems, [""; 0]);
}

#[test]
fn a_silent_owners_segments_are_spread_over_the_living() {
    let (mut cluster, volume) = with_segments(3, 12);
    assert_eq!(counts(&cluster), [4, 4, 4]);
    assert_eq!(cluster.owner("b1").assignments.iter().filter(|a| a.thread == 0).count(), 2);
    let before = cluster.locate(volume, 0, "");
    cluster.owner("b1").silent = true;
    cluster.run_ms(1500);
    assert_eq!(cluster.locate(volume, 0, ""), before);
    cluster.run_ms(1000);
    assert_eq!(counts(&cluster)[1..], [6, 6]);
    assert!(cluster.locate(volume, 0, "").epoch > before.epoch);
    assert_eq!(cluster.status().failovers, 4);
    let segment = Some(pb::SegmentKey { volume, index: 0 });
    cluster.refuses(
        pb::OpenSegment { segment, node: before.node, thread: before.thread },
        Code::Stale,
    );

    cluster.owner("b1").silent = false;
    cluster.run_ms(30_000);
    assert_eq!(counts(&cluster), [4, 4, 4]);
    let commands = cluster.log.commands.borrow().len();
    cluster.run_ms(30_000);
    assert_eq!(cluster.log.commands.borrow().len(), commands);
}

#[test]
fn segments_follow_their_gateway_as_far_as_its_node_has_room() {
    let (mut cluster, volume) = with_segments(3, 6);
    let settles_at = |cluster: &mut Cluster, expected: [usize; 3]| {
        cluster.run_ms(60_000);
        let commands = cluster.log.commands.borrow().len();
        cluster.run_ms(30_000);
        assert_eq!(counts(cluster), expected);
        assert_eq!(cluster.log.commands.borrow().len(), commands);
    };
    let attach =
        |holder: &str| pb::Attach { volume, holder: holder.into(), token: 0, ..Default::default() };
    cluster.call(attach("b2"));
    settles_at(&mut cluster, [0, 6, 0]);
    cluster.elect();
    settles_at(&mut cluster, [0, 6, 0]);
    (6..14).for_each(|index| drop(cluster.locate(volume, index, "")));
    settles_at(&mut cluster, [2, 10, 2]);
    let attachment = cluster.call(attach("b2")).attachment;
    cluster.call(pb::Detach { volume, attachment, ..Default::default() });
    settles_at(&mut cluster, [2, 10, 2]);
    cluster.call(attach("elsewhere"));
    cluster.run_ms(60_000);
    assert!(counts(&cluster).iter().all(|count| (4..=5).contains(count)));
}

#[test]
fn a_clients_evidence_shortens_the_wait() {
    let (mut cluster, volume) = with_segments(2, 1);
    assert_eq!(cluster.locate(volume, 0, "b1").node, "b1");
    cluster.owner("b1").silent = true;
    let began = cluster.log.now.get();
    assert_eq!(cluster.locate(volume, 0, "b1").node, "b2");
    assert_eq!(cluster.log.now.get() - began, Duration::from_millis(550));

    cluster.owner("b2").silent = true;
    assert_eq!(cluster.locate(volume, 0, "b2").node, "b2");
    let status = cluster.status();
    assert_eq!(
        (status.health(), status.volumes_affected),
        (pb::status::Health::Unavailable, vec!["v".into()])
    );
}

#[test]
fn a_port_that_refuses_the_leader_too_ends_the_wait_unless_its_process_has_outlived_that() {
    let (mut cluster, volume) = with_segments(2, 1);
    cluster.log.closed_ports.borrow_mut().insert(101);
    let began = cluster.log.now.get();
    assert_eq!(cluster.locate(volume, 0, "b1").node, "b2");
    assert!(cluster.log.now.get() - began < Duration::from_millis(50));

    // It was a firewall that refused.
    cluster.set_mode("b2", pb::Mode::Maintenance, 60);
    cluster.run_ms(1000);
    cluster.set_mode("b2", pb::Mode::InService, 0);
    assert_eq!(cluster.locate(volume, 0, "b1").node, "b1");
    assert_eq!(cluster.status().failovers, 1);
}

#[test]
fn silence_counts_early_only_once_a_client_and_the_leader_have_both_met_enough_of_it() {
    // How long the owner has been silent to the leader and to the client, and the remaining wait.
    for (unheard_ms, silent_ms, wait_ms) in [(0, 5000, 670), (1000, 200, 470), (1000, 700, 0)] {
        let (mut cluster, volume) = with_segments(2, 1);
        let (segment, silent) = (Some(pb::SegmentKey { volume, index: 0 }), "b1".to_owned());
        let complaint = pb::Locate { segment, silent, silent_ms, ..Default::default() };
        assert_eq!(cluster.call(complaint.clone()).node, "b1");
        cluster.owner("b1").silent = true;
        cluster.run_ms(unheard_ms);
        let began = cluster.log.now.get();
        assert_eq!(cluster.call(complaint).node, "b2");
        let waited_ms = (cluster.log.now.get() - began).as_millis();
        assert!(waited_ms.abs_diff(wait_ms) <= 20, "{waited_ms} ms and not {wait_ms}");
    }
}

#[test]
fn an_owner_gives_a_segment_up_only_for_disks_that_the_masters_hear() {
    let (mut cluster, volume) = with_segments(2, 1);
    cluster.disk(1).silent = true;
    cluster.run_ms(1000);
    let mut give_up = |disk| {
        let (segment, partitioned) = (Some(pb::SegmentKey { volume, index: 0 }), "b1".to_owned());
        cluster.call(pb::Locate {
            segment,
            partitioned,
            unreached_disks: vec![disk],
            ..<_>::default()
        })
    };
    assert_eq!(give_up(1).node, "b1");
    assert_eq!(give_up(2).node, "b2");
}

#[test]
fn a_segment_leaves_a_partition_but_neither_in_circles_nor_back() {
    let (mut cluster, volume) = with_segments(2, 2);
    let segment = Some(pb::SegmentKey { volume, index: 0 });
    let report_cut_off = |cluster: &mut Cluster, node: &str| {
        cluster.call(pb::Locate { segment, partitioned: node.into(), ..Default::default() }).node
    };
    assert_eq!(report_cut_off(&mut cluster, "b2"), "b1");
    assert_eq!(report_cut_off(&mut cluster, "b1"), "b2");
    assert_eq!(report_cut_off(&mut cluster, "b2"), "b2");
    cluster.run_ms(60_000);
    assert_eq!((counts(&cluster), cluster.status().failovers), (vec![0, 2], 1));
    cluster.run_ms(600_000);
    assert_eq!(counts(&cluster), [1, 1]);

    let (mut cluster, _) = with_segments(6, 1);
    let last = (0..6).fold("b1".to_owned(), |node, _| report_cut_off(&mut cluster, &node));
    assert_eq!((last.as_str(), cluster.status().failovers), ("b4", 3));
}

#[test]
fn a_stall_or_an_election_causes_no_fail_over() {
    let (mut cluster, volume) = with_segments(2, 4);
    cluster.log.now.set(cluster.log.now.get() + Duration::from_secs(5));
    assert_eq!(cluster.locate(volume, 0, "b1").node, "b1");
    cluster.log.now.set(cluster.log.now.get() + Duration::from_secs(5));
    cluster.elect();
    cluster.run_ms(5000);
    assert_eq!(cluster.status().failovers, 0);
}

#[test]
fn a_new_leader_knows_who_was_down() {
    let mut cluster = Cluster::new(4, 1);
    cluster.disk(4).silent = true;
    cluster.run_ms(2500);
    cluster.elect();
    assert!(cluster.has_problem("Node c4 (chunkserver) is down"));
}

#[test]
fn segments_follow_threads_and_modes() {
    let (mut cluster, _) = with_segments(2, 8);
    cluster.owner("b1").node.threads = 1;
    cluster.run_ms(500);
    assert!(cluster.owner("b1").assignments.iter().map(|a| a.thread).eq([0; 4]));
    cluster.set_mode("b1", pb::Mode::Maintenance, 5);
    cluster.run_ms(500);
    assert_eq!(counts(&cluster), [0, 8]);
    assert!(!cluster.call(pb::CheckStop { node: "m".into() }).safe);
    assert!(cluster.call(pb::CheckStop { node: "b1".into() }).safe);
    cluster.run_ms(30_000);
    assert_eq!((counts(&cluster), cluster.status().failovers), (vec![4, 4], 0));
}

#[test]
fn two_processes_cannot_share_a_name() {
    let mut cluster = Cluster::new(3, 1);
    let duplicate = pb::BlockHeartbeat { node: Some(identity("b1", 7)), ..Default::default() };
    cluster.refuses(duplicate.clone(), Code::InUse);
    cluster.run_ms(500);
    let message = cluster.refuses(duplicate.clone(), Code::InUse);
    assert!(message.contains("127.0.0.1:101") && message.contains("127.0.0.1:7"), "{message}");
    cluster.owner("b1").silent = true;
    cluster.run_ms(2500);
    cluster.call(duplicate);
}
