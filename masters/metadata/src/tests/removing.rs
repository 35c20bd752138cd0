//! Forced removals.

use cairn_protocol::{
    control::Code,
    pb::{self, check_removal::Target},
};

use super::cluster::Cluster;

fn losers(cluster: &mut Cluster, target: Target) -> Vec<String> {
    cluster.call(pb::CheckRemoval { target: Some(target) }).volumes_losing_data
}

#[test]
fn a_last_copy_is_given_up_only_for_the_volumes_that_are_named() {
    let mut cluster = Cluster::new(3, 1);
    cluster.create("empty");
    for name in ["a", "b"] {
        let mut open = cluster.open_new(name);
        cluster.write(&mut open, 2);
    }
    assert!(losers(&mut cluster, Target::Disk(3)).is_empty());
    cluster.call(pb::RemoveDisk { disk: 1, force: true, accept_loss: Vec::new() });

    // The other replica's node has only just fallen silent, and still counts as up.
    cluster.disk(2).silent = true;
    assert_eq!(losers(&mut cluster, Target::Node("c3".into())), ["a", "b"]);
    assert!(losers(&mut cluster, Target::Node("c2".into())).is_empty());
    let remove = |accepted: &[&str]| pb::RemoveNode {
        node: "c3".into(),
        force: true,
        accept_loss: accepted.iter().map(|&name| name.into()).collect(),
    };
    assert!(cluster.refuses(remove(&[]), Code::InUse).contains("volumes a, b would"));
    cluster.elect();
    assert!(cluster.refuses(remove(&["a", "empty"]), Code::InUse).contains("volume b would"));
    cluster.refuses(pb::RemoveDisk { disk: 3, force: true, accept_loss: Vec::new() }, Code::InUse);
    cluster.call(remove(&["a", "b"]));
    cluster.call(remove(&[]));
}

#[test]
fn a_missing_disk_may_hold_the_last_copy() {
    let mut cluster = Cluster::new(3, 1);
    let mut open = cluster.open_new("a");
    cluster.write(&mut open, 1);
    (1..=3).for_each(|disk| cluster.disk(disk).disks.clear());
    cluster.run_ms(500);
    assert_eq!(losers(&mut cluster, Target::Disk(1)), ["a"]);
}
