//! The layouts that a cluster can have, and what it reports to scripts and Prometheus.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use serde_json::json;

use crate::harness::{Cluster, Json, Load, MIB, Model, assert_same, eventually, free_address};

#[test]
fn the_default_cluster_is_described_and_every_daemon_has_metrics() {
    let mut cluster = Cluster::empty();
    cluster.start_dev("");
    Load::on_new_volume(&cluster).finish(&cluster);
    cluster.await_replicated();
    assert_eq!(cluster.cli("volume info demo")["size_bytes"], 1024 * MIB);
    let (description, status) = (cluster.description(), cluster.cli("status"));
    assert_eq!(Path::new(description["nbd_socket"].text()), cluster.path("nbd.sock"));
    assert_eq!((&status["health"], &status["chunks_degraded"]), (&json!("ok"), &json!(0)));
    assert!((31 * 1024 * MIB..=32 * 1024 * MIB).contains(&status["raw_bytes"].number()));

    for (role, count, family) in [
        ("master", 3, "cairn_raft_"),
        ("blockserver", 2, "cairn_blockserver_"),
        ("chunkserver", 4, "cairn_chunkserver_"),
        ("gateway", 1, "cairn_nbd_"),
    ] {
        let processes = description["processes"].items().iter();
        let processes: Vec<_> =
            processes.filter(|process| process["roles"] == json!([role])).collect();
        assert_eq!(processes.len(), count, "{role}");
        for process in processes {
            let name = process["name"].text();
            assert_eq!(cluster.node(name)["roles"], json!([role]));
            assert_eq!(cluster.node(name)["state"], "up");
            assert_eq!(process["disks"].items().len(), usize::from(role == "chunkserver"));
            let metrics = cluster.metrics(name);
            assert!(metrics.lines().any(|line| line.starts_with(family)), "{name}: {metrics}");
        }
    }
    assert!(cluster.metric("gateway-1", "cairn_nbd_bytes_total") >= (32 * MIB) as f64);
    assert!(cluster.disk("chunkserver-1").0.metadata().unwrap().blocks() * 512 < 512 * MIB);

    cluster.kill("blockserver-2");
    eventually("the death is reported", || cluster.log("dev").contains("blockserver-2 died"));
    cluster.await_state("blockserver-2", "down");
}

#[test]
fn a_converged_cluster_serves_over_tcp_and_survives_a_node() {
    let address = free_address();
    let flags =
        format!("--converged --chunkservers 3 --preallocate --disk-size 128M --nbd {address}");
    let mut cluster = Cluster::dev(&flags);
    let nodes = cluster.names("storage");
    assert_eq!((nodes.len(), cluster.names("").len()), (3, 6));
    assert_eq!(cluster.node(&nodes[0])["roles"].items().len(), 3);
    assert!(cluster.disk(&nodes[0]).0.metadata().unwrap().blocks() * 512 >= 128 * MIB);

    let load = Load::on_new_volume(&cluster);
    cluster.kill(&nodes[1]);
    let model = load.finish(&cluster);
    cluster.tool(&format!("nbdcopy nbd://{address}/vm out.img"));
    assert_same("the copy", &fs::read(cluster.path("out.img")).unwrap(), &model.bytes);
}

#[test]
fn nodes_with_every_role_and_several_threads_and_disks() {
    let masters = [(); 3].map(|()| free_address());
    let mut cluster = Cluster::init(&masters);
    for (nth, master) in masters.iter().enumerate() {
        // Unequal counts, so that not every thread has a counterpart or a disk.
        let (name, threads, listen) = (format!("node{nth}"), 2 + nth, free_address());
        let disks: Vec<_> =
            (0..3).map(|disk| cluster.new_disk(&format!("{name}-{disk}.img")).0).collect();
        let socket = if nth == 0 { "nbd" } else { &name };
        let roles = format!(
            "threads = {threads}\nlisten = {listen:?}\n[blockserver]\n[chunkserver]\ndisks = {disks:?}\n\
             [master]\nlisten = {master:?}\ndirectory = {name:?}\n[gateway]\nsocket = '{socket}.sock'"
        );
        cluster.write_config(&name, &roles);
        cluster.launch(&name);
    }
    for name in cluster.names("") {
        eventually(&format!("{name} has its disks"), || {
            cluster.node(&name)["disks"][2]["state"] == "up"
        });
    }
    let loads =
        ["a", "b", "c"].map(|name| Load::start(&cluster, Model::filled(&cluster, name, 16 * MIB)));
    for disk in cluster.cli("disk list").items() {
        assert!(disk["replicas"].number() > 0, "unused: {disk}");
    }
    cluster.crash_and_restart();
    for load in loads {
        load.into_model().check(&cluster);
    }
}

#[test]
fn a_single_master_is_enough_and_keeps_its_metadata() {
    let mut cluster = Cluster::dev("--masters 1");
    let load = Load::on_new_volume(&cluster);
    cluster.kill("master-1");
    cluster.restart("master-1");
    Model::filled(&cluster, "later", MIB).check(&cluster);
    load.finish(&cluster);
}

#[test]
fn five_masters_outlast_two_leaders() {
    let mut cluster = Cluster::dev("--masters 5");
    let load = Load::on_new_volume(&cluster);
    for name in ["first", "second"] {
        let leader = cluster.leader();
        cluster.kill(&leader);
        assert_ne!(cluster.leader(), leader);
        Model::filled(&cluster, name, MIB).check(&cluster);
    }
    load.finish(&cluster);
}

#[test]
fn copies_go_to_distinct_failure_domains() {
    let mut cluster = Cluster::dev("--chunkservers 2");
    let rack = ["left", "right"].map(|name| {
        let disk = cluster.new_disk(&format!("{name}.img"));
        cluster.add_node(
            name,
            &format!("failure_domain = 'rack'\n[chunkserver]\ndisks = ['{name}.img']"),
        );
        disk
    });
    let model = Model::filled(&cluster, "vm", 16 * MIB);
    let blocks = model.sample(64);
    cluster.await_replicated();
    assert_eq!(rack.iter().map(|disk| disk.count(&blocks)).sum::<usize>(), 64);
    for name in cluster.names("chunkserver") {
        assert_eq!(cluster.disk(&name).count(&blocks), 64);
    }
}
