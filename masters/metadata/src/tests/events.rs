//! Each change is recorded as one event, whichever master leads.

use cairn_protocol::pb::{self, Mode};

use super::cluster::{Cluster, identity};

/// Runs `act`, waits, and lists the events that are new.
fn after(cluster: &mut Cluster, wait_ms: u64, act: impl FnOnce(&mut Cluster)) -> String {
    let known = cluster.call(pb::GetEvents {}).events.len();
    act(cluster);
    cluster.run_ms(wait_ms);
    let events = cluster.call(pb::GetEvents {}).events;
    let lines =
        events[known..].iter().map(|it| format!("{} {}", it.kind, it.node).trim().to_owned());
    lines.collect::<Vec<_>>().join(", ")
}

#[test]
fn outages_repairs_drains_and_elections_are_listed() {
    let cluster = &mut Cluster::new(4, 1);
    let mut open = cluster.open_new("v");
    cluster.write(&mut open, 20);
    cluster.run_ms(4000);
    assert_eq!(after(cluster, 9000, |_| {}), "");
    assert_eq!(after(cluster, 5000, Cluster::elect), "elected m");
    assert_eq!(after(cluster, 4000, |it| it.disk(4).silent = true), "node-down c4, degraded");
    assert_eq!(after(cluster, 5000, Cluster::elect), "elected m");
    assert!(after(cluster, 15_000, |_| {}).ends_with("repaired"));
    assert_eq!(after(cluster, 2000, |it| it.disk(4).silent = false), "node-up c4");

    assert_eq!(after(cluster, 4000, |it| it.owner("b1").silent = true), "node-down b1, outage");
    assert_eq!(cluster.events(&["outage"])[0].reason, "No blockserver is up; start one.");
    let back = |it: &mut Cluster| {
        it.owner("b1").silent = false;
        it.elect();
    };
    assert_eq!(after(cluster, 5000, back), "elected m, node-up b1, outage-ended");
    assert_eq!(after(cluster, 2000, |it| it.owner("b1").node.instance += 1000), "node-up b1");

    let drain = |it: &mut Cluster| it.set_mode("c1", Mode::Draining, 0);
    assert_eq!(after(cluster, 5000, drain), "draining c1, drained c1");
    let remove = |it: &mut Cluster| {
        it.call(pb::RemoveNode { node: "c1".into(), ..<_>::default() });
    };
    assert_eq!(after(cluster, 2000, remove), "node-removed c1");
    let rest = |it: &mut Cluster| it.set_mode("c2", Mode::Maintenance, 2);
    assert_eq!(after(cluster, 5000, rest), "maintenance c2, resumed c2");
    let fail = |it: &mut Cluster| it.disk(2).disks[0].failure = "EIO".into();
    assert_eq!(after(cluster, 3000, fail), "disk-failed c2, repair-stalled");
}

#[test]
fn a_node_that_moves_is_not_taken_for_two() {
    let mut cluster = Cluster::new(3, 1);
    cluster.owner("b1").node = identity("b1", 777);
    for _ in 0..16 {
        cluster.run_ms(250);
        assert!(!cluster.has_problem("is used both"));
    }
    assert!(cluster.status().nodes.iter().any(|it| it.up && it.address == "127.0.0.1:777"));
}
