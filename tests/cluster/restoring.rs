//! The masters lose their directories, and are restored from backups.

use std::fs;

use serde_json::Value;

use crate::{
    harness::{BLOCK, Cluster, Json, MIB, Model, Nbd, eventually},
    lost_masters::{Contents, wipe},
    released::{Fixture, releases},
};

#[test]
fn an_old_backup_catches_up_from_the_disks() {
    let mut cluster = Cluster::dev("--converged --chunkservers 3");
    let vm = Model::filled(&cluster, "vm", 4 * MIB);
    cluster.cli_retry("metadata backup old.backup");
    let (mut contents, masters) = (Contents::make(&cluster, vm), cluster.names("master"));
    cluster.try_cli("metadata backup cairn.toml").fails_naming(&["is no backup"]);
    cluster.kill_all(&masters);

    let mut damaged = fs::read(cluster.path("old.backup")).unwrap();
    damaged.pop();
    fs::write(cluster.path("cut.backup"), damaged).unwrap();
    let restore = |file| format!("--config master-2.toml metadata restore {file}.backup");
    cluster.try_cli(&restore("cut")).fails_naming(&["cut short"]);
    cluster.try_cli(&restore("old")).fails_naming(&["move the directory away"]);
    wipe(&cluster, &masters);
    cluster.cli(&restore("old"));
    masters.iter().for_each(|name| cluster.restart(name));

    // The steps that release 0.1.0 needed find nothing to do.
    eventually("every disk is heard", || {
        cluster.cli_retry("metadata status")["awaited_nodes"].items().is_empty()
    });
    assert!(cluster.cli_retry("metadata accept --all --yes")["accepted"].items().is_empty());
    assert_eq!(cluster.cli("metadata finish --yes")["deleted_chunks"], 0);
    contents.check(&cluster);
    masters.iter().for_each(|name| cluster.await_state(name, "up"));

    for name in ["child", "coded", "vm"] {
        cluster.await_detached(name);
        cluster.cli(&format!("volume delete {name} --yes"));
    }
    let is_empty = |disk: &Value| disk["used_bytes"] == 0;
    eventually("all space is back", || cluster.cli_list("disk list").iter().all(is_empty));
}

#[test]
fn masters_that_start_afresh_keep_the_backup() {
    let mut cluster = Cluster::dev("--masters 1 --converged --chunkservers 3");
    cluster.cli_retry("metadata backup masters.backup");
    cluster.kill_all(&cluster.names(""));
    wipe(&cluster, &cluster.names("master"));
    cluster.restart("master-1");
    cluster.cli_retry("metadata backup fresh.backup");
    cluster.try_cli("metadata backup masters.backup").fails_naming(&["another cluster"]);
}

/// Replaces the masters with restored ones. The other daemons are left to find out.
fn restore(cluster: &mut Cluster, file: &str) {
    let masters = cluster.names("master");
    cluster.kill_all(&masters);
    wipe(cluster, &masters);
    cluster.cli(&format!("--config master-1.toml metadata restore {file}"));
    masters.iter().for_each(|name| cluster.restart(name));
}

#[test]
fn without_an_archive_an_old_backup_deletes_nothing_and_hides_nothing() {
    let mut fixture = Fixture::configured(&releases()[0]);
    fixture.launch();
    let cluster = &mut fixture.cluster;
    cluster.await_health("ok");
    // Too little for a spare chunk or a checkpoint, so nothing about it changes later.
    let mut cold = Model::filled(cluster, "cold", 16 * BLOCK);
    let taken = cluster.cli_retry("metadata backup old.backup");
    cluster.cli("credential issue intruder --role admin");
    cluster.cli("credential revoke intruder");
    let mut later = Model::filled(cluster, "later", 4 * MIB);
    cluster.cli_retry("metadata backup new.backup");

    let others: Vec<_> =
        cluster.names("").into_iter().filter(|it| !it.starts_with("master")).collect();
    let restore_all = |cluster: &mut Cluster, file| {
        restore(cluster, file);
        for name in &others {
            cluster.await_end(name);
            assert!(cluster.log(name).contains("restored from a backup"), "{name}");
        }
        assert!(!cluster.cli_retry("metadata status")["awaited_nodes"].items().is_empty());
        others.iter().for_each(|name| cluster.restart(name));
        eventually("every disk is heard", || {
            cluster.cli_retry("metadata status")["awaited_nodes"].items().is_empty()
        });
    };
    restore_all(cluster, "old.backup");
    let status = cluster.cli_retry("status");
    assert!(status["health"] == "unavailable" && status["problems"][0].text().contains("restored"));
    eventually("the gateway says why it refuses", || {
        Nbd::connect(&cluster.path("nbd.sock"), "cold").err().unwrap().contains("is held")
    });
    // A scheduled backup neither replaces one that may be needed, nor passes old data for new.
    cluster.try_cli("metadata backup new.backup").fails_naming(&["not finished"]);
    assert_eq!(cluster.cli_retry("metadata backup during.backup")["unix_s"], taken["unix_s"]);
    cluster.try_cli("metadata accept cold").fails_naming(&["--yes"]);
    cluster.try_cli("metadata finish --yes").fails_naming(&["still held"]);
    assert!(cluster.cli_retry("metadata status")["unlisted_chunks"].number() > 0);
    cluster.cli_retry("metadata accept cold --yes");
    let intruder = cluster.try_cli("--config credentials/intruder/cairn.toml volume list");
    intruder.fails_naming(&["revoked"]);
    cold.check(cluster);
    // The new incarnation writes under identifiers of its own.
    Model::filled(cluster, "between", 2 * MIB).check(cluster);

    // So the newer backup, when it turns up, still finds all of its data.
    restore_all(cluster, "new.backup");
    cluster.cli_retry("metadata accept --all --yes");
    assert!(cluster.cli_retry("metadata status")["unlisted_chunks"].number() > 0);
    cluster.cli("metadata finish --yes");
    later.check(cluster);
}
