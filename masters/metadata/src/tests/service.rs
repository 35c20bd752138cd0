//! The blacklist, slow ChunkServers, rules for links, and events.

use cairn_protocol::{control::Code, pb};

use super::cluster::{Cluster, identity};
use crate::sla::tests::uniform_stats;

/// Three clients, each holding a volume that has a segment on each of three BlockServers.
fn with_clients() -> (Cluster, [u64; 3]) {
    let mut cluster = Cluster::new(3, 3);
    let volumes = ["g0", "g1", "g2"].map(|holder| {
        let volume = cluster.create(holder);
        cluster.call(pb::Attach { volume, holder: holder.into(), token: 0, ..Default::default() });
        (0..3).for_each(|index| drop(cluster.locate(volume, index, "")));
        volume
    });
    (cluster, volumes)
}

/// For five seconds, clients complain of `nodes` as they use these volumes.
fn complain(cluster: &mut Cluster, clients: &[(&str, u64)], nodes: &[&str]) {
    for _ in 0..5 {
        for &(client, id) in clients {
            let io_stats = pb::IoStats {
                volumes: vec![pb::io_stats::Volume { id, stats: Some(uniform_stats(9, 900)) }],
                slow_or_failed: nodes.iter().map(|&node| (node.into(), 9)).collect(),
            };
            let (node, io_stats) = (Some(identity(client, 1)), Some(io_stats));
            cluster.call(pb::ClientHeartbeat { node, io_stats, ..Default::default() });
        }
        cluster.run_ms(1000);
    }
}

fn listed(cluster: &mut Cluster) -> Vec<String> {
    cluster.call(pb::GetBlacklist {}).entries.into_iter().map(|entry| entry.node).collect()
}

fn add(node: &str) -> pb::AddToBlacklist {
    pb::AddToBlacklist { node: node.into(), duration_s: 60, token: 0 }
}

#[test]
fn three_holders_get_a_blockserver_blacklisted_until_the_entry_expires() {
    let (mut cluster, [v0, v1, v2]) = with_clients();
    complain(&mut cluster, &[("g0", v0), ("alias", v0), ("g1", v0), ("g2", v0)], &["b1"]);
    assert_eq!(listed(&mut cluster), [""; 0]);
    complain(&mut cluster, &[("g0", v0), ("g1", v1), ("g2", v2)], &["b1"]);
    assert_eq!(cluster.owner("b1").assignments, []);
    cluster.elect();
    cluster.run_ms(30_000);
    assert_eq!(
        (listed(&mut cluster), cluster.owner("b1").assignments.len()),
        (vec!["b1".into()], 0)
    );
    cluster.run_ms(600_000);
    assert_eq!((listed(&mut cluster), cluster.owner("b1").assignments.len()), (vec![], 3));
    let events = cluster.events(&["blacklisted", "unblacklisted"]);
    assert!(events.iter().map(|event| &event.kind).eq(["blacklisted", "unblacklisted"]));
    assert!(events[0].reason.contains("clients g0, g1, g2"), "{events:?}");
}

#[test]
fn nobody_is_blacklisted_where_all_are_slow() {
    let (mut cluster, [v0, v1, v2]) = with_clients();
    // Only one BlockServer has complaints from enough clients.
    complain(&mut cluster, &[("g0", v0)], &["b1", "b2", "b3"]);
    complain(&mut cluster, &[("g1", v1), ("g2", v2)], &["b1"]);
    assert_eq!(listed(&mut cluster), [""; 0]);
    let volumes = cluster.call(pb::GetSla {}).volumes;
    assert!(volumes.iter().map(|row| row.stats.as_ref().unwrap().slow_requests()).eq([45; 3]));
}

#[test]
fn the_blacklist_has_a_cap_and_spares_the_last_blockserver() {
    let (mut cluster, _) = with_clients();
    cluster.call(add("b1"));
    cluster.owner("b2").silent = true;
    cluster.run_ms(3000);
    assert!(cluster.refuses(add("b3"), Code::InUse).contains("the last blockserver"));
    cluster.call(add("c1"));
    cluster.call(add("c2"));
    assert!(cluster.refuses(add("c3"), Code::InUse).contains("blacklist_max"));
    cluster.call(add("c2"));
    cluster.refuses(add("nobody"), Code::NotFound);

    // A blacklisted BlockServer is better than none.
    cluster.set_mode("b3", pb::Mode::Maintenance, 0);
    cluster.run_ms(3000);
    assert_eq!(cluster.owner("b1").assignments.len(), 9);
    let remove = pb::RemoveFromBlacklist { node: "b1".into(), token: 0 };
    assert_eq!(cluster.call(remove.clone()).entries.len(), 2);
    cluster.refuses(remove, Code::NotFound);
}

#[test]
fn a_slow_chunkserver_gets_new_chunks_only_to_make_up_the_copies() {
    let mut cluster = Cluster::new(4, 1);
    let mut open = cluster.open_new("v");
    cluster.run_ms(11_000);
    let link = |(number, ms)| pb::report::Link {
        address: format!("127.0.0.1:{number}"),
        chunks: true,
        stats: Some(uniform_stats(20, ms)),
    };
    let links = [(1, 1), (2, 80), (3, 1), (4, 2)].map(link).into();
    cluster.call(pb::Report { node: "b1".into(), links, ..Default::default() });
    cluster.run_ms(4000);
    assert!(cluster.status().problems[0].starts_with("Node c2 is slow"));
    let allocate = |cluster: &mut Cluster, open: &mut super::cluster::OpenSegment| {
        open.serial += 1;
        let (segment, epoch, serial) = (open.segment, open.epoch, open.serial);
        let allocate = Some(pb::Allocate { wanted_bytes: 4096, ..Default::default() });
        cluster
            .call(pb::UpdateSegment { segment, epoch, serial, allocate, ..Default::default() })
            .disks
    };
    for _ in 0..10 {
        assert!(allocate(&mut cluster, &mut open).iter().map(|disk| disk.id).eq([1, 3, 4]));
    }
    cluster.disk(4).silent = true;
    cluster.run_ms(3000);
    assert!(
        allocate(&mut cluster, &mut open).iter().map(|disk| disk.slow).eq([false, true, false])
    );
    cluster.run_ms(30_000);
    assert!(allocate(&mut cluster, &mut open).iter().map(|disk| disk.slow).eq([false; 3]));
}

#[test]
fn rules_and_events_outlast_the_leader_and_a_repeated_report_counts_once() {
    let mut cluster = Cluster::new(2, 1);
    let rule = |to: &str| Some(pb::LinkRule { from: "b1".into(), to: to.into(), tcp: true });
    cluster.refuses(pb::SetLinks { rule: rule("c9"), token: 0 }, Code::NotFound);
    let rules = cluster.call(pb::SetLinks { rule: rule("c1"), token: 0 });
    let peers = vec!["127.0.0.1:1".into()];
    let event = pb::Event { kind: "link-to-tcp".into(), peers, ..Default::default() };
    let report =
        pb::Report { node: "b1".into(), token: 7, events: vec![event], ..Default::default() };
    assert_eq!(cluster.call(report.clone()).rules, []);
    cluster.elect();
    cluster.call(report);
    assert_eq!(cluster.call(pb::Report { node: "c1".into(), ..Default::default() }), rules);
    let events = cluster.events(&["failover", "link-to-tcp"]);
    assert!(events.iter().map(|event| &event.kind).eq(["failover", "link-to-tcp"]));
    assert_eq!(events[1].peers, ["c1"]);
}
