//! The masters lose their directories, and are restored from backups.

use std::fs;

use serde_json::Value;

use crate::harness::{BLOCK, Cluster, Json, MIB, Model, Nbd, eventually, index, nbd};

/// Replaces the dead masters with restored ones. The other daemons are left to find out.
fn restore(cluster: &mut Cluster, file: &str) {
    let masters = cluster.names("master");

    let command = format!("--config master-2.toml metadata restore {file}");
    cluster.try_cli(&command).fails_naming(&["move the directory away"]);
    masters.iter().for_each(|name| fs::remove_dir_all(cluster.path(name)).unwrap());
    cluster.cli(&command);
    masters.iter().for_each(|name| cluster.restart(name));
    for name in cluster.names("storage") {
        cluster.await_end(&name);
        assert!(cluster.log(&name).contains("restored from a backup"), "{name}");
    }
    assert_eq!(cluster.ask("metadata status")["awaited_nodes"].items().len(), 3);
    cluster.names("storage").iter().for_each(|name| cluster.restart(name));
    eventually("every disk is heard", || {
        cluster.ask("metadata status")["awaited_nodes"].items().is_empty()
    });
    masters.iter().for_each(|name| cluster.await_state(name, "up"));
}

fn has_everywhere(cluster: &Cluster, model: &Model) -> bool {
    let blocks = model.sample(32);
    cluster.names("storage").iter().all(|name| cluster.disk(name).count(&blocks) == blocks.len())
}

#[test]
fn an_old_backup_deletes_nothing_and_hides_nothing() {
    let mut cluster = Cluster::dev("--converged --chunkservers 3");
    cluster.await_health("ok");
    // Too little for a spare chunk or a checkpoint, so nothing about it changes later.
    let mut cold = Model::filled(&cluster, "cold", 16 * BLOCK);
    let mut vm = Model::filled(&cluster, "vm", 4 * MIB);
    cluster.cli("snapshot create vm@then");
    let mut then = vm.named("vm@then");
    let taken = cluster.ask("metadata backup old.backup");
    cluster.cli("credential issue thief --role admin");
    cluster.cli("credential revoke thief");

    vm.write(&mut cluster.connect("vm"), 0, 3 * MIB);
    let mut later = Model::filled(&cluster, "later", 4 * MIB);
    eventually("it has three copies", || has_everywhere(&cluster, &later));
    cluster.try_cli("metadata backup cairn.toml").fails_naming(&["is no backup"]);
    let (leader, masters) = (cluster.leader(), cluster.names("master"));
    cluster.kill_all(&masters);
    cluster.cli(&format!("--config {leader}.toml metadata backup --offline new.backup"));

    let mut damaged = fs::read(cluster.path("old.backup")).unwrap();
    damaged.pop();
    fs::write(cluster.path("cut.backup"), damaged).unwrap();
    cluster
        .try_cli("--config master-2.toml metadata restore cut.backup")
        .fails_naming(&["cut short"]);

    restore(&mut cluster, "old.backup");
    let status = cluster.ask("status");
    assert!(status["health"] == "unavailable" && status["problems"][0].text().contains("restored"));
    for export in ["vm", "vm@then", "demo"] {
        eventually("the gateway says why it refuses", || {
            Nbd::connect(&cluster.path("nbd.sock"), export).err().unwrap().contains("is held")
        });
    }
    // A scheduled backup neither replaces one that may be needed, nor passes old data for new.
    cluster.try_cli("metadata backup new.backup").fails_naming(&["not finished"]);
    assert_eq!(cluster.ask("metadata backup during.backup")["unix_s"], taken["unix_s"]);
    cluster.try_cli("metadata accept vm").fails_naming(&["--yes"]);
    cluster.try_cli("metadata finish --yes").fails_naming(&["still held"]);
    assert!(cluster.ask("metadata status")["unlisted_chunks"].number() > 0);

    cluster.ask("metadata accept vm cold --yes");
    cluster.try_cli("--config credentials/thief/cairn.toml volume list").fails_naming(&["revoked"]);
    cold.check(&cluster);
    // Whether collection has taken chunks of the old backup is a matter of timing.
    for (export, newest) in [("vm", &vm), ("vm@then", &then)] {
        let mut connection = cluster.connect(export);
        for offset in (0..vm.size_bytes()).step_by(index(16 * BLOCK)) {
            let span = Model::span(offset, BLOCK);
            match connection.read(offset, BLOCK) {
                Ok(found) => {
                    assert!(found == newest.bytes[span.clone()] || found == then.bytes[span])
                }
                Err(errno) => assert_eq!(errno, nbd::EIO),
            }
        }
    }
    // The new incarnation writes under identifiers of its own.
    Model::filled(&cluster, "between", 2 * MIB).check(&cluster);
    assert!(has_everywhere(&cluster, &later));

    // So the newer backup, when it turns up, still finds all of its data.
    cluster.kill_all(&masters);
    restore(&mut cluster, "new.backup");
    cluster.ask("metadata accept --all --yes");
    [&mut vm, &mut then, &mut cold].into_iter().for_each(|model| model.check(&cluster));
    assert!(cluster.ask("metadata status")["unlisted_chunks"].number() > 0);
    cluster.cli("metadata finish --yes");
    later.check(&cluster);
    for name in ["vm", "cold", "later"] {
        cluster.await_detached(name);
        cluster.cli(&format!("volume delete {name} --yes"));
    }
    let is_empty = |disk: &Value| disk["used_bytes"] == 0;
    eventually("all space is back", || cluster.listed("disk list").iter().all(is_empty));
    Model::filled(&cluster, "after", MIB).check(&cluster);
    cluster.await_health("ok");
}

#[test]
fn masters_that_start_afresh_keep_the_backup_from_which_an_idle_volume_returns() {
    let mut cluster = Cluster::dev("--masters 1 --converged --chunkservers 3");
    let mut idle = Model::filled(&cluster, "idle", 16 * BLOCK);
    // This leaves a spare chunk in the log, which the next owner deletes.
    cluster.cli("snapshot create idle@then");
    cluster.ask("metadata backup masters.backup");
    cluster.crash_and_restart();
    idle.check(&cluster);

    let storage = cluster.names("storage");
    cluster.kill_all(&storage);
    let forget = |cluster: &mut Cluster| {
        cluster.kill("master-1");
        fs::remove_dir_all(cluster.path("master-1")).unwrap();
    };
    forget(&mut cluster);
    cluster.restart("master-1");
    cluster.ask("metadata backup fresh.backup");
    eventually("the good backup is kept", || {
        cluster.try_cli("metadata backup masters.backup").stderr.contains("another cluster")
    });

    forget(&mut cluster);
    cluster.cli("--config master-1.toml metadata restore masters.backup");
    cluster.restart("master-1");
    storage.iter().for_each(|name| cluster.restart(name));
    eventually("every disk is heard", || {
        cluster.ask("metadata status")["awaited_nodes"].items().is_empty()
    });
    cluster.ask("metadata accept --all --yes");
    eventually("it can be read", || {
        cluster.try_cli("volume accept-loss idle --yes");
        cluster.connect("idle").read(0, 16 * BLOCK).is_ok()
    });
    idle.check(&cluster);
}
