//! Which drains and maintenance the masters refuse.

use cairn_protocol::{control::Code, pb, pb::Mode};

use super::{cluster::Cluster, headroom::fill_to};

fn set(node: &str, mode: Mode) -> pb::SetNodeMode {
    pb::SetNodeMode { node: node.into(), mode: mode.into(), ..<_>::default() }
}

#[track_caller]
fn refuses(cluster: &mut Cluster, node: &str, mode: Mode, words: &str) {
    let message = cluster.refuses(set(node, mode), Code::InUse);
    assert!(message.contains(words) && message.ends_with("--force"), "{message}");
}

fn with_data(chunkservers: u64, blockservers: u64) -> Cluster {
    let mut cluster = Cluster::new(chunkservers, blockservers);
    let mut open = cluster.open_new("v");
    cluster.write(&mut open, 20);
    cluster
}

#[test]
fn maintenance_is_refused_where_io_would_stop() {
    let mut cluster = with_data(3, 2);
    for (first, second, words) in [
        (
            "c1",
            "c2",
            "writes need 2 failure domains, and 1 would be left; start and resume node c1",
        ),
        ("b1", "b2", "no blockserver would be left"),
    ] {
        cluster.call(set(first, Mode::Maintenance));
        refuses(&mut cluster, second, Mode::Maintenance, words);
        cluster.call(set(first, Mode::Maintenance));
        cluster.call(set(first, Mode::InService));
    }
    refuses(&mut cluster, "m", Mode::Maintenance, "no quorum");
    // The silent node still counts as up.
    cluster.disk(3).silent = true;
    refuses(&mut cluster, "c1", Mode::Maintenance, "node c3");
    cluster.call(set("c3", Mode::Maintenance));

    let mut cluster = with_data(6, 1);
    cluster.call(set("c1", Mode::Maintenance));
    cluster.call(set("c2", Mode::Maintenance));
    refuses(&mut cluster, "c3", Mode::Maintenance, "some data may be only in those");
    cluster.call(pb::SetNodeMode { force: true, ..set("c3", Mode::Maintenance) });
}

#[test]
fn a_drain_is_refused_where_it_could_not_end() {
    let mut cluster = with_data(4, 1);
    refuses(&mut cluster, "b1", Mode::Draining, "no other blockserver");
    cluster.call(set("c4", Mode::Draining));
    refuses(&mut cluster, "c3", Mode::Draining, "needs 3 failure domains, and 2 would be left");
    let disk = pb::SetDiskMode { disk: 3, mode: Mode::Draining.into(), force: false };
    assert!(cluster.refuses(disk, Code::InUse).contains("needs 3 failure domains"));
    cluster.call(pb::SetDiskMode { force: true, ..disk });
    cluster.call(disk);

    let mut cluster = Cluster::new(4, 1);
    let mut open = cluster.open_new("v");
    fill_to(&mut cluster, &mut open, 70);
    refuses(&mut cluster, "c4", Mode::Draining, "% full, and it stops at 87%");
    cluster.add_chunkserver(5);
    cluster.run_ms(500);
    cluster.call(set("c4", Mode::Draining));
    cluster.run_ms(10_000);
    assert!(cluster.has_problem("Node c4 is drained"));
}
