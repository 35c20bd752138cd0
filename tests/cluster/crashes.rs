//! Every process of the cluster is killed at once.

use rustix::process::Signal;

use crate::harness::{Cluster, Json, Load, MIB, Model, eventually};

#[test]
fn acknowledged_writes_survive_repeated_kills_of_every_process() {
    let mut cluster = Cluster::dev("");
    let mut models = ["a", "b"].map(|name| Model::filled(&cluster, name, 16 * MIB));
    for _ in 0..3 {
        let loads = models.map(|model| Load::start(&cluster, model));
        cluster.crash_and_restart();
        models = loads.map(Load::into_model);
        models.iter_mut().for_each(|model| model.check(&cluster));
    }
    cluster.await_health("ok");
}

/// Only preallocated disks get a write-ahead area.
pub const WITH_WRITE_AHEAD: &str = "--converged --chunkservers 3 --preallocate --disk-size 512M";

/// Four volumes give each of three nodes enough logs to ask for packed chunks.
pub fn crowd(cluster: &Cluster) -> [Model; 4] {
    ["a", "b", "c", "d"].map(|name| Model::filled(cluster, name, 8 * MIB))
}

/// Kills every process while the volumes have packed chunks and paged-out indexes, and then reads
/// them until they are being defragmented.
pub fn crash_while_packed_and_paged(cluster: &mut Cluster, models: [Model; 4]) {
    let nodes = cluster.names("storage");
    let has_counted = |cluster: &Cluster, metric: &str| {
        nodes.iter().any(|node| cluster.metric(node, &format!("cairn_{metric}_total")) > 0.0)
    };
    nodes.iter().for_each(|node| cluster.configure(node, "blockserver", "index_cache", "16K"));
    cluster.crash_and_restart();
    let loads = models.map(|model| Load::start(cluster, model));
    for metric in ["ussfs_write_ahead_records", "blockserver_index_evictions"] {
        eventually(metric, || has_counted(cluster, metric));
    }
    loads.iter().for_each(Load::await_progress);
    cluster.crash_and_restart();
    let mut models = loads.map(Load::into_model);
    eventually("the volumes are defragmented", || {
        models.iter_mut().for_each(|model| model.check(cluster));
        has_counted(cluster, "blockserver_defragmented_bytes")
    });
    assert!(has_counted(cluster, "ussfs_replayed_bytes"));
    models.iter_mut().for_each(|model| model.check(cluster));
    cluster.await_health("ok");
}

#[test]
fn packed_chunks_and_paged_indexes_survive_a_kill_of_every_process() {
    let mut cluster = Cluster::dev(WITH_WRITE_AHEAD);
    let models = crowd(&cluster);
    crash_while_packed_and_paged(&mut cluster, models);
}

#[test]
fn dev_takes_its_daemons_with_it_and_reopens_their_data() {
    let mut cluster = Cluster::dev("");
    cluster.cli("volume delete demo --yes");
    let load = Load::on_new_volume(&cluster);
    cluster.stop_dev(Signal::KILL);
    let mut model = load.into_model();
    for signal in [Signal::TERM, Signal::INT] {
        cluster.start_dev("");
        model.check(&cluster);
        model.mutate(&cluster);
        assert_eq!(cluster.cli("volume list").items().len(), 1, "`demo` must not come back");
        assert!(cluster.stop_dev(signal).success());
    }
}

#[test]
fn a_repair_is_finished_after_a_crash_of_every_node() {
    let mut cluster = Cluster::dev("");
    let mut model = Model::filled(&cluster, "vm", 48 * MIB);
    let set_rate = |cluster: &Cluster, rate: &str| {
        for name in cluster.names("chunkserver") {
            cluster.configure(&name, "chunkserver", "repair_rate_busy", rate);
            cluster.configure(&name, "chunkserver", "repair_rate_idle", rate);
        }
    };
    // Slow enough for the crash to interrupt the repair.
    set_rate(&cluster, "2M");
    cluster.crash_and_restart();
    model.check(&cluster);
    cluster.await_health("ok");

    let victim = cluster.fullest();
    cluster.kill(&victim);
    cluster.await_state(&victim, "down");
    cluster.cli(&format!("node remove {victim} --force --yes"));
    let survivors: Vec<_> =
        cluster.names("chunkserver").into_iter().filter(|name| *name != victim).collect();
    eventually("the repair has begun", || {
        survivors
            .iter()
            .any(|name| cluster.metric(name, "cairn_chunkserver_repair_bytes_total") > 0.0)
    });
    assert!(cluster.status()["repair_left_bytes"].number() > 0);
    set_rate(&cluster, "1G");
    cluster.crash_and_restart();

    model.check(&cluster);
    for name in &survivors {
        eventually(&format!("{name} has a copy"), || {
            cluster.disk(name).count(&model.sample(96)) == 96
        });
    }
    cluster.await_health("ok");
    assert_eq!(cluster.cli("scrub --wait")["repaired_blocks"], 0);
}
