//! Metadata recovery: the masters lose their directories or get old ones back, and rebuild their
//! state from the disks.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Cluster, Json, Load, MIB, Model, eventually};

/// The volumes, snapshots and data that metadata recovery must bring back.
pub struct Contents {
    exports: Vec<Model>,
    volumes: Value,
}

impl Contents {
    /// Uses every kind of command, beginning with the volume `vm`.
    pub fn make(cluster: &Cluster, mut vm: Model) -> Self {
        vm.write(&mut cluster.connect("vm"), 0, vm.size_bytes());
        cluster.cli("snapshot create vm@then");
        let then = vm.named("vm@then");
        vm.mutate(cluster);
        cluster.cli("volume clone vm@then child");
        let mut child = then.named("child");
        cluster.cli("snapshot create child@new");
        child.named("child").mutate(cluster);
        cluster.await_detached("child");
        cluster.cli("snapshot rollback child@new --yes");
        child.mutate(cluster);

        let mut coded = Model::blank(cluster, "coded", 4 * MIB, "--redundancy rs2+1");
        coded.write(&mut cluster.connect("coded"), 0, 4 * MIB);
        eventually("it is coded", || {
            cluster.cli("volume info coded")["stored_as"]["rs2+1"].is_u64()
        });
        cluster.cli("volume set coded --iops 50000");
        cluster.cli("volume resize coded --size 8M");
        coded.bytes.resize(2 * coded.bytes.len(), 0);
        cluster.cli("credential issue thief --role admin");
        cluster.cli("credential revoke thief");
        // Only the disks know of the revocation.
        let notes =
            fs::read_dir(cluster.path("authority/issued")).unwrap().map(|it| it.unwrap().path());
        let notes = notes.filter(|path| path.extension().unwrap() == "revoked");
        notes.for_each(|path| fs::remove_file(path).unwrap());
        cluster.cli("volume delete demo --yes");
        Self { exports: vec![vm, then, child, coded], volumes: volumes(cluster) }
    }

    #[track_caller]
    pub fn check(&mut self, cluster: &Cluster) {
        assert_eq!(volumes(cluster), self.volumes);
        self.exports.iter_mut().for_each(|model| model.check(cluster));
        cluster
            .try_cli("--config credentials/thief/cairn.toml volume list")
            .fails_naming(&["revoked"]);
        let writable = self.exports.iter_mut().filter(|model| !model.name.contains('@'));
        for model in writable {
            model.mutate(cluster);
            model.check(cluster);
        }
    }
}

fn volumes(cluster: &Cluster) -> Value {
    let describe = |volume: &Value| {
        let info = cluster.cli_retry(&format!("volume info {}", volume["name"].text()));
        let snapshots = cluster.cli_retry(&format!("snapshot list {}", volume["name"].text()));
        let facts = ["name", "size_bytes", "redundancy"].map(|key| info[key].clone());
        assert!(!facts.contains(&Value::Null), "{info}");
        let facts = facts.into_iter().chain([info["iops_limit"].clone()]);
        Value::from_iter(
            facts.into_iter().chain(snapshots.items().iter().map(|it| it["name"].clone())),
        )
    };
    cluster.cli_list("volume list").iter().map(describe).collect()
}

fn start(flags: &str) -> (Cluster, Model) {
    let cluster = Cluster::dev(flags);
    let vm = Model::filled(&cluster, "vm", 4 * MIB);
    (cluster, vm)
}

pub fn wipe(cluster: &Cluster, masters: &[String]) {
    masters.iter().for_each(|name| fs::remove_dir_all(cluster.path(name)).unwrap());
}

/// Stops the masters, copies their directories, and restarts them.
fn copy_directories(cluster: &mut Cluster) {
    let masters = cluster.names("master");
    cluster.kill_all(&masters);
    for name in &masters {
        cluster.tool(&format!("cp -a {name} {name}.copy"));
        cluster.restart(name);
    }
    cluster.cli_retry("volume list");
}

fn put_back(cluster: &Cluster, masters: &[String]) {
    wipe(cluster, masters);
    masters.iter().for_each(|name| drop(cluster.tool(&format!("cp -a {name}.copy {name}"))));
}

/// Each master in turn is needed for the quorum, so each must have the recovered state.
fn check_every_master(cluster: &mut Cluster, contents: &Contents) {
    for name in cluster.names("master") {
        cluster.await_health("ok");
        cluster.kill(&name);
        assert_eq!(volumes(cluster), contents.volumes);
        cluster.restart(&name);
    }
}

#[test]
fn dev_recovers_deleted_masters_also_when_a_disk_is_gone_with_them() {
    let (mut cluster, vm) = start("");
    let (mut contents, masters) = (Contents::make(&cluster, vm), cluster.names("master"));
    let identity = cluster.status()["cluster"].clone();
    for lost_disk in [None, Some("chunkserver-2/disk0")] {
        cluster.stop_dev(Signal::KILL);
        wipe(&cluster, &masters);
        lost_disk.inspect(|disk| fs::remove_file(cluster.path(disk)).unwrap());
        cluster.start_dev("");
        assert!(cluster.log("dev").contains("recovering them from the disks"));
        contents.check(&cluster);
        assert_eq!(cluster.status()["cluster"], identity);
        cluster.await_health("ok");
    }
    assert!(cluster.cli_list("events").iter().any(|event| event["kind"] == "recovered"));
}

#[test]
fn masters_that_are_put_back_catch_up_before_they_answer() {
    let (mut cluster, vm) = start("");
    let masters = cluster.names("master");
    cluster.stop_dev(Signal::TERM);
    masters.iter().for_each(|name| drop(cluster.tool(&format!("cp -a {name} {name}.copy"))));
    cluster.start_dev("");
    let mut contents = Contents::make(&cluster, vm);
    cluster.stop_dev(Signal::TERM);
    put_back(&cluster, &masters);
    cluster.start_dev("");
    contents.check(&cluster);

    // Without the disks, the masters refuse commands and say why.
    let (everyone, stores) = (cluster.names(""), cluster.names("chunkserver"));
    cluster.kill_all(&everyone);
    put_back(&cluster, &masters);
    everyone.iter().filter(|name| !stores.contains(name)).for_each(|name| cluster.restart(name));
    eventually("they name the nodes", || {
        cluster.cli_retry("metadata status")["awaited_nodes"].items().len() == stores.len()
    });
    cluster.try_cli("volume list").fails_naming(&["chunkserver-1", "recover --force"]);
    assert_eq!(cluster.status()["health"], "unavailable");
    stores[1..].iter().for_each(|name| cluster.restart(name));
    assert_eq!(volumes(&cluster), contents.volumes, "all nodes but one suffice");
    // Segment recovery would wait a while for the last node.
    cluster.restart(&stores[0]);
    contents.check(&cluster);
}

#[test]
fn recover_brings_blank_masters_back_under_running_guests() {
    let (mut cluster, vm) = start("--chunkservers 3");
    let (mut contents, masters) = (Contents::make(&cluster, vm), cluster.names("master"));
    assert_eq!(cluster.cli("metadata recover")["recovered"], false);
    let load = Load::start(&cluster, Model::filled(&cluster, "busy", 8 * MIB));
    contents.volumes = volumes(&cluster);
    cluster.kill_all(&masters);
    wipe(&cluster, &masters);
    masters.iter().for_each(|name| cluster.restart(name));
    eventually("the status names the remedy", || {
        cluster.status()["problems"].to_string().contains("cairn metadata recover")
    });
    let report = cluster.cli("metadata recover");
    assert!(report["recovered"] == true && report["volumes"] == 4, "{report}");
    load.await_progress();
    load.finish(&cluster);
    contents.check(&cluster);
}

#[test]
fn with_two_nodes_gone_a_recovery_waits_until_it_is_forced() {
    let (mut cluster, mut vm) = start("--masters 1 --chunkservers 4");
    cluster.await_health("ok");
    let (everyone, gone) = (cluster.names(""), ["chunkserver-1", "chunkserver-4"]);
    cluster.kill_all(&everyone);
    wipe(&cluster, &cluster.names("master"));
    cluster.restart("master-1");
    cluster.try_cli("metadata recover --wait 4s").fails_naming(&["no storage node"]);
    let others = everyone.iter().filter(|name| !gone.contains(&&***name) && *name != "master-1");
    others.for_each(|name| cluster.restart(name));
    eventually("it shows what it found, and whom it awaits", || {
        let said = cluster.try_cli("metadata recover --wait 2s").stderr;
        said.contains("2 volumes") && said.contains("Awaited: chunkserver-1, chunkserver-4.")
    });
    cluster.try_cli("metadata recover --force").fails_naming(&["--yes"]);
    assert_eq!(cluster.cli("metadata recover --force --yes")["volumes"], 2);
    // The nodes were only away, and their chunks count again.
    gone.iter().for_each(|name| cluster.restart(name));
    cluster.await_health("ok");
    vm.check(&cluster);
}

#[test]
fn a_surviving_master_gathers_blank_ones() {
    let (mut cluster, vm) = start("--chunkservers 3");
    copy_directories(&mut cluster);
    let (mut contents, masters) = (Contents::make(&cluster, vm), cluster.names("master"));
    cluster.kill_all(&masters);
    put_back(&cluster, &masters[2..]);
    wipe(&cluster, &masters[..2]);
    masters.iter().for_each(|name| cluster.restart(name));
    assert_eq!(cluster.cli("metadata recover")["recovered"], true);
    contents.check(&cluster);
    check_every_master(&mut cluster, &contents);
}

#[test]
fn a_master_that_was_not_put_back_rejoins_the_two_that_were() {
    let (mut cluster, vm) = start("--chunkservers 3");
    cluster.kill_all(&cluster.names("master"));
    for name in cluster.names("master") {
        cluster.configure(&name, "master", "snapshot_after_entries", 8);
        cluster.restart(&name);
    }
    copy_directories(&mut cluster);
    let (mut contents, masters) = (Contents::make(&cluster, vm), cluster.names("master"));
    cluster.kill_all(&masters);
    put_back(&cluster, &masters[..2]);
    masters[..2].iter().for_each(|name| cluster.restart(name));
    cluster.cli_retry("volume list");
    cluster.cli("volume create later --size 1M");
    cluster.cli("volume delete later --yes");
    cluster.restart(&masters[2]);
    contents.check(&cluster);
    check_every_master(&mut cluster, &contents);

    // A single reverted master catches up from the others.
    let follower = masters.iter().find(|&name| *name != cluster.leader()).unwrap().clone();
    cluster.kill(&follower);
    put_back(&cluster, std::slice::from_ref(&follower));
    cluster.restart(&follower);
    check_every_master(&mut cluster, &contents);
}

#[test]
fn a_command_that_no_disk_could_store_is_refused() {
    let (mut cluster, mut vm) = start("--masters 1 --chunkservers 3");
    let stores = cluster.names("chunkserver");
    cluster.kill_all(&stores[1..]);
    stores[1..].iter().for_each(|name| cluster.await_state(name, "down"));
    cluster.try_cli("volume delete demo --yes").fails_naming(&["2 failure domains"]);
    assert_eq!(cluster.cli_list("volume list").len(), 2);
    cluster.restart(&stores[1]);
    cluster.cli_retry("volume delete demo --yes");
    vm.check(&cluster);
}

#[test]
fn a_lost_authority_is_replaced_while_the_cluster_serves() {
    let cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    let load = Load::on_new_volume(&cluster);
    fs::remove_dir_all(cluster.path("authority")).unwrap();
    cluster.try_cli("credential issue host --volume demo").fails_naming(&["cairn init --like"]);

    let daemons = cluster.names("");
    let old: Vec<_> = daemons.iter().map(|name| format!("credentials/{name}")).collect();
    let masters = cluster.config("master-1")["masters"][0].as_str().unwrap().to_owned();
    cluster.cli(&format!("init --dir new --masters {masters} --like {}", old.join(",")));
    let read = |path: &str| fs::read_to_string(cluster.path(path)).unwrap();
    let install = |round: usize, files: &dyn Fn(&str) -> Vec<(&'static str, String)>| {
        for (name, directory) in daemons.iter().zip(&old) {
            for (file, text) in files(name) {
                fs::write(cluster.path(&format!("{directory}/{file}")), text).unwrap();
            }
        }
        let has =
            |name: &String| cluster.log(name).matches("using a new credential").count() >= round;
        eventually("every daemon has the new files", || daemons.iter().all(has));
        load.await_progress();
    };
    let (former, new) = (read("credentials/admin/ca.crt"), read("new/authority/ca.crt"));
    install(1, &|_| vec![("ca.crt", former.clone() + &new)]);
    let own = |name: &str, file| (file, read(&format!("new/credentials/{name}/{file}")));
    install(2, &|name| vec![own(name, "tls.key"), own(name, "tls.crt")]);
    install(3, &|name| vec![own(name, "ca.crt")]);
    cluster.try_cli("volume list").fails_naming(&["credential"]);

    fs::copy(cluster.path("new/cairn.toml"), cluster.path("cairn.toml")).unwrap();
    cluster.tool("mv new/authority authority");
    cluster.tool("cp -a new/credentials/admin credentials");
    cluster.cli("credential issue host --volume demo");
    cluster.cli("--config credentials/host/cairn.toml volume info demo");
    load.finish(&cluster);
}
