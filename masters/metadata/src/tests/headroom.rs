//! Repair leaves room for overwrites, and the status warns beforehand if that would stop a repair.

use cairn_protocol::pb;

use super::cluster::{Cluster, OpenSegment};

const WARNING: &str = "could not absorb the loss of failure domain c1";

fn full_percent(cluster: &mut Cluster) -> u64 {
    let status = cluster.status();
    100 - status.usable_free_bytes * 100 / status.usable_bytes
}

pub fn fill_to(cluster: &mut Cluster, open: &mut OpenSegment, percent: u64) {
    while full_percent(cluster) < percent {
        cluster.write(open, 8);
    }
}

fn lose(cluster: &mut Cluster, disk: u64) {
    cluster.disk(disk).silent = true;
    cluster.run_ms(25_000);
}

fn free_permille(cluster: &mut Cluster) -> u32 {
    cluster.owner("b1").last.free_permille
}

#[test]
fn repair_stops_where_overwrites_would_lose_their_room() {
    let mut cluster = Cluster::new(4, 1);
    let mut open = cluster.open_new("v");
    fill_to(&mut cluster, &mut open, 60);
    assert!(!cluster.has_problem(WARNING));
    fill_to(&mut cluster, &mut open, 75);
    assert!(cluster.has_problem(WARNING));
    let forecast = cluster.status().forecast.unwrap();
    assert!(forecast.data_bytes > forecast.absorbable_bytes, "{forecast:?}");
    assert_eq!((forecast.provisioned_bytes, forecast.domains_after_loss), (16 << 40, 3));

    lose(&mut cluster, 4);
    assert!((120..135).contains(&free_permille(&mut cluster)), "{}", free_permille(&mut cluster));
    assert!(cluster.has_problem("beyond what overwrites need"));
    assert_eq!(cluster.events(&["repair-stalled"]).len(), 1);

    // A chunk that is down to one copy may have that room.
    cluster.disk(3).silent = true;
    cluster.run_ms(25_000);
    let chunks: Vec<_> = cluster.disk(4).replicas.keys().copied().collect();
    let is_on =
        |cluster: &mut Cluster, disk, chunk| cluster.disk(disk).replicas.contains_key(&chunk);
    let doubled =
        chunks.iter().filter(|&&it| is_on(&mut cluster, 1, it) && is_on(&mut cluster, 2, it));
    assert!(doubled.count() * 10 > chunks.len() * 9);
    assert!(free_permille(&mut cluster) < 40);

    (5..=6).for_each(|id| cluster.add_chunkserver(id));
    cluster.run_ms(15_000);
    assert_eq!(cluster.status().chunks_degraded, 0);
}

#[test]
fn a_cluster_that_gave_no_warning_repairs_a_loss_in_full() {
    let mut cluster = Cluster::new(4, 1);
    let mut open = cluster.open_new("v");
    fill_to(&mut cluster, &mut open, 64);
    assert!(!cluster.has_problem("could not absorb"));
    lose(&mut cluster, 1);
    assert_eq!(cluster.status().chunks_degraded, 0);
}

#[test]
fn two_copies_on_three_nodes_need_room_on_the_two_that_are_left() {
    let mut cluster = Cluster::new(3, 1);
    let redundancy = "2x".into();
    let volume =
        pb::CreateVolume { name: "v".into(), size_bytes: 1 << 30, redundancy, ..<_>::default() };
    let volume = cluster.call(volume).id;
    let mut open = cluster.open(volume);
    fill_to(&mut cluster, &mut open, 55);
    assert!(!cluster.has_problem(WARNING));
    fill_to(&mut cluster, &mut open, 65);
    assert!(cluster.has_problem(WARNING));

    // Garbage in two copies counts for two thirds, as the data does.
    let data_bytes = |cluster: &mut Cluster| cluster.status().forecast.unwrap().data_bytes;
    let (before, segment) = (data_bytes(&mut cluster), cluster.owner("b1").assignments[0].segment);
    let usage = pb::SegmentUsage { segment, reclaimable_bytes: 3 << 20, ..Default::default() };
    (cluster.owner("b1").usage, cluster.owner("b1").usage_changed) = (vec![usage], true);
    cluster.run_ms(250);
    assert_eq!((before - data_bytes(&mut cluster) + (1 << 19)) >> 20, 2);
}

#[test]
fn garbage_is_no_reason_to_warn_of_a_full_cluster_until_writes_slow_down() {
    const FULL: &str = "writes fail when it is full";
    let mut cluster = Cluster::new(3, 1);
    let mut open = cluster.open_new("v");
    fill_to(&mut cluster, &mut open, 90);
    assert!(cluster.has_problem(FULL));

    let reclaimable_bytes = cluster.status().usable_bytes / 5;
    let segment = cluster.owner("b1").assignments[0].segment;
    let usage = pb::SegmentUsage { segment, reclaimable_bytes, ..Default::default() };
    (cluster.owner("b1").usage, cluster.owner("b1").usage_changed) = (vec![usage], true);
    cluster.run_ms(250);
    assert!(!cluster.has_problem(FULL));
    fill_to(&mut cluster, &mut open, 95);
    assert!(cluster.has_problem(FULL));
}

#[test]
fn a_disk_of_a_nearly_full_cluster_is_replaced_since_writes_lose_nothing_by_it() {
    let mut cluster = Cluster::new(3, 1);
    let mut open = cluster.open_new("v");
    fill_to(&mut cluster, &mut open, 94);
    cluster.add_chunkserver(4);
    cluster.disk(4).node.failure_domain = "c3".into();
    cluster.run_ms(500);
    let mode = pb::Mode::Draining.into();
    cluster.call(pb::SetNodeMode { node: "c3".into(), mode, ..<_>::default() });
    cluster.run_ms(10_000);
    assert!(cluster.has_problem("Node c3 is drained"));
}

#[test]
fn a_dead_disk_among_three_leaves_the_usable_space_and_is_named_as_what_repair_waits_for() {
    let mut cluster = Cluster::new(3, 1);
    let mut open = cluster.open_new("v");
    cluster.write(&mut open, 8);
    let usable_bytes = cluster.status().usable_bytes;
    cluster.disk(3).disks[0].failure = "EIO".into();
    cluster.run_ms(3000);
    assert_eq!(cluster.status().usable_bytes, usable_bytes);
    assert!(cluster.has_problem("repair waits, since too few failure domains"));
    assert!(!cluster.has_problem("needs no command") && !cluster.has_problem("free space"));
}

#[test]
fn the_rate_of_growth_outlasts_an_election() {
    let mut cluster = Cluster::new(3, 1);
    let mut open = cluster.open_new("v");
    cluster.run_ms(2000);
    cluster.write(&mut open, 1);
    assert_eq!(cluster.status().forecast.unwrap().growth_bytes_per_day, None);
    cluster.log.now.set(cluster.log.now.get() + std::time::Duration::from_secs(24 * 3600));
    cluster.elect();
    cluster.run_ms(2000);
    let status = cluster.status();
    let forecast = status.forecast.unwrap();
    assert_eq!(forecast.growth_bytes_per_day, Some(128 << 10));
    assert_eq!(forecast.days_left, Some(status.usable_bytes / (128 << 10) - 1));
}
