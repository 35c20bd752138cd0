//! Daemons with more threads than disks, whose number of threads changes.

use rustix::process::Signal;

use crate::harness::{BLOCK, Cluster, MIB, Model, assert_same, eventually, send_signal};

const STORES: [&str; 2] = ["chunkserver-1", "chunkserver-2"];

/// Reloads a daemon with this many threads, or with as many as it chooses.
fn set_threads(cluster: &Cluster, name: &str, threads: Option<i64>) {
    let mut config = cluster.config(name);
    config.remove("threads");
    config.extend(threads.map(|threads| ("threads".into(), threads.into())));
    cluster.replace_config(name, &config);
    let starts = || cluster.log(name).matches(": started\n").count();
    let before = starts();
    send_signal(cluster.pid(name), Signal::HUP);
    eventually("it has reloaded", || starts() > before);
    cluster.await_state(name, "up");
}

#[test]
fn a_disk_s_readers_serve_small_reads_as_the_number_of_threads_changes() {
    let cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 2");
    // Consecutive threads of a BlockServer read from different threads of a disk.
    set_threads(&cluster, "blockserver-1", Some(2));
    let mut models = ["a", "b"].map(|name| Model::filled(&cluster, name, MIB));
    let total = |metric: &str| -> f64 {
        let metric = format!("cairn_chunkserver_{metric}_total");
        STORES.iter().map(|store| cluster.metric(store, &metric)).sum()
    };
    // The last count leaves the BlockServer with lists of readers that no longer exist.
    for threads in [4, 9, 2] {
        STORES.iter().for_each(|store| set_threads(&cluster, store, Some(threads)));
        for model in &mut models {
            model.mutate(&cluster);
            model.check(&cluster);
            let mut nbd = cluster.connect(&model.name);
            for offset in (0..MIB).step_by(4096) {
                let expected = &model.bytes[Model::span(offset, BLOCK)];
                assert_same(&model.name, &nbd.read(offset, BLOCK).unwrap(), expected);
            }
        }
        let [all, by_readers, forwarded] = ["reads", "reader_reads", "forwarded_reads"].map(total);
        println!("{threads} threads: {all} reads, {by_readers} by readers, {forwarded} forwarded");
        assert!(by_readers > all / 4.0 && forwarded < by_readers);
    }

    set_threads(&cluster, STORES[0], None);
    let words = ["doctor", "--host", "--json", "--config", "chunkserver-1.toml"];
    let output = cluster.command().args(words).current_dir(cluster.path("")).output().unwrap();
    let findings: Vec<serde_json::Value> = serde_json::from_slice(&output.stdout).unwrap();
    let plan = &findings.iter().find(|it| it["check"] == "threads").unwrap()["detail"];
    assert!(cluster.log(STORES[0]).contains(&format!("running {}\n", plan.as_str().unwrap())));
    models.iter_mut().for_each(|model| model.check(&cluster));
}
