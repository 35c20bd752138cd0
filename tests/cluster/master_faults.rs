//! One master's directory is reverted, lost, damaged or full, while the cluster keeps serving.

use std::{fs, io::Write, path::PathBuf};

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    Cluster, Json, Load, MIB, Model, eventually, free_address, have_root, run, tool,
};

const SMALL: &str = "--blockservers 1 --chunkservers 3";

fn followers(cluster: &Cluster) -> Vec<String> {
    let leader = cluster.leader();
    cluster.names("master").into_iter().filter(|name| *name != leader).collect()
}

fn member(cluster: &Cluster, name: &str) -> Value {
    cluster.cli_list("master list").into_iter().find(|it| it["name"] == name).unwrap_or_default()
}

#[track_caller]
fn await_problem(cluster: &Cluster, words: &[&str]) {
    eventually(&format!("the status is degraded, and says {words:?}"), || {
        let status = cluster.status();
        let says = |problem: &Value| words.iter().all(|word| problem.text().contains(word));
        status["health"] == "degraded" && status["problems"].items().iter().any(says)
    });
}

/// Gives a master a BlockServer, from its next start.
fn add_blockserver(cluster: &Cluster, name: &str) {
    let mut config = cluster.config(name);
    config.insert("listen".into(), free_address().into());
    config.insert("blockserver".into(), toml::Table::new().into());
    cluster.replace_config(name, &config);
}

fn readiness(cluster: &Cluster, name: &str) -> String {
    let address = cluster.config(name)["metrics"].as_str().unwrap().to_owned();
    let mut stream = std::net::TcpStream::connect(address).unwrap();
    stream.write_all(b"GET /ready HTTP/1.0\r\n\r\n").unwrap();
    std::io::read_to_string(stream).unwrap()
}

fn copy_directory(cluster: &mut Cluster, name: &str) {
    cluster.kill(name);
    cluster.tool(&format!("cp -a {name} {name}.copy"));
    cluster.restart(name);
    await_caught_up(cluster, name);
}

/// Commits something, and waits until the master has it.
fn await_caught_up(cluster: &Cluster, name: &str) {
    cluster.cli_retry(&format!("volume set demo --iops {}", fastrand::u32(1000..100_000)));
    eventually(&format!("{name} follows"), || {
        let member = member(cluster, name);
        member["state"] == "follower" && member["entries_behind"] == 0
    });
}

fn put_back(cluster: &mut Cluster, name: &str) {
    fs::remove_dir_all(cluster.path(name)).unwrap();
    cluster.tool(&format!("cp -a {name}.copy {name}"));
    cluster.restart(name);
}

/// Makes the quorum depend on `name`.
fn check_that_it_votes(cluster: &mut Cluster, name: &str) {
    await_caught_up(cluster, name);
    cluster.await_health("ok");
    cluster.kill(&cluster.leader());
    cluster.cli_retry("volume set demo --iops 999");
}

#[test]
fn a_follower_that_is_put_back_under_its_leader_rejoins_as_a_new_member() {
    let mut cluster = Cluster::dev(SMALL);
    let (leader, name) = (cluster.leader(), followers(&cluster).remove(0));
    copy_directory(&mut cluster, &name);
    // The second time, the copy is of a member that has been replaced.
    for joined in 1..=2 {
        cluster.kill(&name);
        put_back(&mut cluster, &name);
        eventually("it is added afresh", || {
            let logs = cluster.names("master").into_iter().map(|it| cluster.log(&it));
            logs.collect::<String>().matches("has joined the group").count() >= joined
        });
        assert!(cluster.path(&format!("{name}/set-aside/raft.redb")).exists());
        await_caught_up(&cluster, &name);
    }
    assert_eq!(cluster.cli_list("master list").len(), 3);
    assert!(!cluster.log(&leader).contains("panicked"));
    check_that_it_votes(&mut cluster, &name);
}

#[test]
fn a_follower_with_an_earlier_vote_and_log_makes_up_no_quorum() {
    let mut cluster = Cluster::dev(SMALL);
    let name = followers(&cluster).remove(0);
    copy_directory(&mut cluster, &name);
    // Elections go by, until another master leads in a later term.
    loop {
        let former = cluster.leader();
        cluster.kill(&former);
        let leader = cluster.leader();
        cluster.restart(&former);
        await_caught_up(&cluster, &former);
        if leader != name {
            break;
        }
    }
    let third = followers(&cluster).into_iter().find(|it| *it != name).unwrap();
    cluster.kill(&third);
    cluster.cli_retry("volume create late --size 1M");
    cluster.kill(&name);
    put_back(&mut cluster, &name);
    eventually("the leader has found it out", || {
        let mut logs = cluster.names("master").into_iter().map(|it| cluster.log(&it));
        logs.any(|log| log.contains(&format!("the directory of {name} has been reverted")))
    });
    cluster.try_cli("volume list").fails_naming(&["quorum"]);

    // The reverted master must not elect the third, which lacks the volume too.
    let leader =
        cluster.names("master").into_iter().find(|it| *it != name && *it != third).unwrap();
    cluster.pause(&leader);
    cluster.kill(&name);
    cluster.restart(&name);
    cluster.restart(&third);
    cluster.try_cli("volume list").fails_naming(&["quorum"]);
    cluster.resume(&leader);
    cluster.cli_retry("volume info late");
    cluster.await_health("ok");
}

#[test]
fn two_followers_that_are_put_back_get_the_leaders_log_again() {
    let mut cluster = Cluster::dev(SMALL);
    let names = followers(&cluster);
    names.iter().for_each(|name| copy_directory(&mut cluster, name));
    cluster.cli_retry("volume create late --size 1M");
    cluster.kill_all(&names);
    names.iter().for_each(|name| put_back(&mut cluster, name));
    cluster.cli_retry("volume info late");
    cluster.await_health("ok");
}

#[test]
fn a_master_that_lists_only_itself_does_not_bootstrap_after_setting_its_store_aside() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    cluster.kill("master-1");
    // As if a leader had told the master to reset its store, and then fallen silent.
    fs::write(cluster.path("master-1/reset-blank"), "").unwrap();
    cluster.restart("master-1");
    eventually("it waits", || cluster.log("master-1").contains("belongs to no group yet"));
    assert_eq!(cluster.log("master-1").matches("bootstrapping a new cluster").count(), 1);
}

#[test]
fn a_master_that_is_wiped_under_dev_rejoins_by_itself() {
    let mut cluster = Cluster::dev(SMALL);
    cluster.stop_dev(Signal::TERM);
    fs::remove_dir_all(cluster.path("master-2")).unwrap();
    cluster.start_dev("");
    check_that_it_votes(&mut cluster, "master-2");
}

#[test]
fn a_damaged_database_is_named_and_stops_only_the_master() {
    let mut cluster = Cluster::dev(SMALL);
    let name = followers(&cluster).remove(0);
    let path = cluster.path(&format!("{name}/raft.redb"));
    crate::harness::send_signal(cluster.pid(&name), Signal::TERM);
    cluster.await_end(&name);
    let mut bytes = fs::read(&path).unwrap();
    bytes.iter_mut().skip(4096 + 2).step_by(4096).for_each(|byte| *byte ^= 0x40);
    fs::write(&path, bytes).unwrap();
    let alone = cluster.try_cli(&format!("node --config {name}.toml"));
    alone.fails_naming(&[&name, "raft.redb there is damaged", "move that file away"]);

    add_blockserver(&cluster, &name);
    cluster.restart(&name);
    await_problem(&cluster, &[&name, "raft.redb there is damaged", "move that file away"]);
    eventually("its BlockServer runs", || cluster.node(&name)["roles"].items().len() == 2);
    eventually("it is listed as failed", || member(&cluster, &name)["state"] == "failed");
    assert!(cluster.metrics(&name).contains("cairn_role_failed{role=\"master\"} 1"));
    let answer = readiness(&cluster, &name);
    assert!(answer.contains(" 503 ") && answer.contains("the master has failed"), "{answer}");

    fs::remove_file(path).unwrap();
    await_caught_up(&cluster, &name);
    assert_eq!(cluster.metric(&name, "cairn_role_failed"), 0.0);
    eventually("it is ready", || readiness(&cluster, &name).contains(" 200 "));
}

#[test]
fn a_master_outlives_storage_roles_that_cannot_start() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    let name = "master-1";
    // Another gateway takes the name under which this node's gateway would hold volumes.
    cluster.write_config("rival", "[gateway]\nsocket = 'rival.sock'");
    let mut config = cluster.config("rival");
    config.insert("name".into(), name.into());
    config.insert("credential".into(), cluster.config(name)["credential"].clone());
    fs::write(cluster.path("rival.toml"), config.to_string()).unwrap();
    cluster.launch("rival");
    eventually("the rival runs", || cluster.log("rival").contains("started"));
    cluster.kill(name);
    add_blockserver(&cluster, name);
    cluster.configure(name, "gateway", "socket", "own.sock");
    cluster.restart(name);
    await_problem(&cluster, &["Master master-1 runs without", "another process", "reload"]);
    assert!(cluster.metrics(name).contains("cairn_role_failed{role=\"gateway\"} 1"));
    assert!(readiness(&cluster, name).contains(" 503 "));
    Model::filled(&cluster, "vm", MIB).check(&cluster);

    cluster.kill("rival");
    crate::harness::send_signal(cluster.pid(name), Signal::HUP);
    eventually("it has all its roles", || cluster.node(name)["roles"].items().len() == 3);
    cluster.await_health("ok");
}

/// A small file system of a master's own.
struct Tmpfs(PathBuf);

impl Tmpfs {
    fn under(cluster: &Cluster, name: &str) -> Self {
        cluster.tool(&format!("cp -a {name} {name}.copy"));
        cluster.tool(&format!("mount -t tmpfs -o size=64m tmpfs {name}"));
        let mounted = Self(cluster.path(name));
        cluster.tool(&format!("cp -a {name}.copy/. {name}"));
        mounted
    }

    fn leave_free(&self, bytes: u64) {
        let found = rustix::fs::statvfs(&self.0).unwrap();
        let excess = (found.f_bavail * found.f_frsize).saturating_sub(bytes);
        let file = fs::File::options().create(true).append(true).open(self.0.join("filler"));
        // The master writes too, so the last of it may not fit.
        file.unwrap().write_all(&vec![1; excess.try_into().unwrap()]).ok();
    }

    fn make_room(&self) {
        fs::remove_file(self.0.join("filler")).unwrap();
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        run(tool("umount --lazy").arg(&self.0));
    }
}

#[test]
fn a_leader_whose_file_system_fills_warns_steps_down_and_comes_back() {
    if !have_root() {
        return;
    }
    let mut cluster = Cluster::dev(SMALL);
    let masters = cluster.names("master");
    cluster.kill_all(&masters);
    let mounts: Vec<_> = masters.iter().map(|name| Tmpfs::under(&cluster, name)).collect();
    for name in &masters {
        add_blockserver(&cluster, name);
        cluster.restart(name);
    }
    cluster.await_health("ok");
    let (load, name) = (Load::on_new_volume(&cluster), cluster.leader());
    let mount = &mounts[masters.iter().position(|it| *it == name).unwrap()];

    mount.leave_free(6 * MIB);
    await_problem(&cluster, &[&name, "MiB free", "make room"]);
    assert!(!cluster.try_cli("doctor --cluster").status.success());
    assert_eq!(cluster.metric(&name, "cairn_master_space_low"), 1.0);

    mount.leave_free(0);
    eventually("another master leads", || cluster.leader() != name);
    // The old leader stays a follower until its database must grow.
    let mut made = 0..;
    eventually("its master stops", || {
        for nth in made.by_ref().take(8) {
            cluster.cli_retry(&format!("volume create {nth:x>60} --size 1M"));
        }
        mount.leave_free(0);
        member(&cluster, &name)["state"] == "failed"
    });
    await_problem(&cluster, &[&name, "file system is full", "goes on by itself"]);
    assert!(!cluster.status()["problems"].to_string().contains("(blockserver) is down"));
    load.await_progress();

    mount.make_room();
    check_that_it_votes(&mut cluster, &name);
    load.finish(&cluster);
}

#[test]
fn the_only_master_waits_for_room_and_says_so() {
    if !have_root() {
        return;
    }
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    cluster.kill("master-1");
    let mount = Tmpfs::under(&cluster, "master-1");
    cluster.restart("master-1");
    cluster.await_health("ok");
    mount.leave_free(0);
    let mut made = 0..;
    eventually("a command fails", || {
        let nth = made.next().unwrap();
        let outcome = cluster.try_cli(&format!("volume create {nth:x>60} --size 1M"));
        !outcome.status.success() && outcome.stderr.contains("make room")
    });

    // Now there is no room even to make a store.
    cluster.kill("master-1");
    cluster.tool("mv master-1/raft.redb kept.redb");
    mount.leave_free(0);
    cluster.restart("master-1");
    eventually("commands say why", || {
        cluster.try_cli("volume list").stderr.contains("file system is full")
    });
    cluster.pause("master-1");
    mount.make_room();
    cluster.tool("mv kept.redb master-1/raft.redb");
    cluster.resume("master-1");
    cluster.await_health("ok");
    cluster.cli_retry("volume info demo");
}

#[test]
fn the_list_of_masters_follows_a_failure_and_a_removal() {
    let mut cluster = Cluster::dev(SMALL);
    let (leader, name) = (cluster.leader(), followers(&cluster).remove(0));
    let listed = member(&cluster, &leader);
    assert_eq!(listed["state"], "leader");
    assert_eq!(listed["address"].as_str(), cluster.config(&leader)["master"]["listen"].as_str());
    assert!(listed["free_bytes"].number() > 0 && listed["version"] == env!("CARGO_PKG_VERSION"));
    cluster.kill(&name);
    eventually("it is down", || member(&cluster, &name)["state"] == "down");
    let said = cluster.try_cli(&format!("master remove {name}")).ok();
    assert!(said.contains("Stop it") && said.contains("`masters` list"), "{said}");
    let table = cluster.try_cli("master list").ok();
    assert!(table.lines().count() == 3 && !table.contains(&name), "{table}");
}
