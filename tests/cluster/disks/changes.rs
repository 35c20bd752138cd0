//! Disks that die, vanish, change their names or sizes, and are added and removed, around a node
//! that keeps running.

use std::{
    fs,
    os::unix::fs::{MetadataExt, symlink},
};

use rustix::{
    fs::{major, minor},
    process::Signal,
};

use super::listed;
use crate::{
    harness::{
        Cluster, Disk, Json, Load, LoopDevice, MIB, Model, eventually, have_root, run, send_signal,
        tool,
    },
    upgrading::Programs,
};

const SMALL: &str = "--masters 1 --blockservers 1 --chunkservers 2";

fn problems(cluster: &Cluster) -> String {
    cluster.cli_retry("status")["problems"].to_string()
}

#[track_caller]
fn await_problem(cluster: &Cluster, words: &str) {
    eventually(&format!("the status says {words:?}"), || problems(cluster).contains(words));
}

#[track_caller]
fn await_disk(cluster: &Cluster, path: &str, state: &str) {
    eventually(&format!("{path} is {state}"), || listed(cluster, path)["state"] == state);
}

fn reload_with(cluster: &Cluster, node: &str, disks: &[&str]) {
    cluster.configure(node, "chunkserver", "disks", disks.to_vec());
    send_signal(cluster.pid(node), Signal::HUP);
}

fn resize(disk: &Disk, size_bytes: u64) {
    fs::File::options().write(true).open(&disk.0).unwrap().set_len(size_bytes).unwrap();
}

/// Makes a device node in the cluster's directory, so that a search for a disk looks only there.
fn name_device(cluster: &Cluster, name: &str, device: &LoopDevice) {
    let number = fs::metadata(&device.0).unwrap().rdev();
    fs::remove_file(cluster.path(name)).ok();
    cluster.tool(&format!("mknod {name} b {} {}", major(number), minor(number)));
}

#[test]
fn a_node_whose_only_disk_has_died_runs_on_and_takes_another() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    let (node, disk) = ("chunkserver-1", cluster.disk("chunkserver-1"));
    let model = Model::filled(&cluster, "vm", 2 * MIB);
    cluster.kill(node);
    resize(&disk, 256 * MIB);
    cluster.restart(node);
    await_problem(&cluster, "has shrunk");
    await_disk(&cluster, "chunkserver-1/disk0", "missing");
    cluster.await_state(node, "up");
    assert_eq!(cluster.metric(node, "cairn_chunkserver_disks_unmounted"), 1.0);

    disk.wipe();
    send_signal(cluster.pid(node), Signal::HUP);
    eventually("the new disk has a copy", || disk.count(&model.sample(64)) == 64);
    assert!(!problems(&cluster).contains("has shrunk"));
    assert_eq!(cluster.metric(node, "cairn_reloads_total"), 0.0);
}

#[test]
fn a_node_with_a_misspelt_disk_stays_down_and_says_why() {
    let mut cluster = Cluster::dev(SMALL);
    let (node, path) = ("chunkserver-1", "chunkserver-1/disk0");
    cluster.kill(node);
    cluster.configure(node, "chunkserver", "disks", vec!["dsk0"]);
    cluster.restart(node);
    await_problem(&cluster, "does not exist");
    await_disk(&cluster, path, "down");
    reload_with(&cluster, node, &[path]);
    await_disk(&cluster, path, "up");
}

#[test]
fn a_disk_that_has_vanished_is_left_out_until_it_returns() {
    let mut cluster = Cluster::dev(SMALL);
    let [_, healthy] = ["doomed.img", "sound.img"].map(|name| cluster.new_disk(name));
    cluster.add_node("pair", "threads = 2\n[chunkserver]\ndisks = ['doomed.img', 'sound.img']");
    let model = Model::filled(&cluster, "vm", 16 * MIB);
    cluster.kill("pair");
    cluster.tool("mv doomed.img aside.img");
    cluster.restart("pair");
    await_disk(&cluster, "doomed.img", "missing");
    eventually("the other disk has a copy", || healthy.count(&model.sample(64)) == 64);
    cluster.tool("mv aside.img doomed.img");
    await_disk(&cluster, "doomed.img", "up");
}

#[test]
fn a_disk_is_found_when_a_reboot_swaps_its_name_with_the_system_disk_s() {
    if !have_root() {
        return;
    }
    let mut cluster = Cluster::dev(SMALL);
    cluster.tool("mkfs.ext4 -q system.img 16M");
    let before = fs::read(cluster.path("system.img")).unwrap();
    let backing = [cluster.path("system.img"), cluster.new_disk("data.img").0];
    let [system, data] = backing.map(|file| LoopDevice::over(&file, 512));
    name_device(&cluster, "sdb", &data);
    cluster.add_node("raw", "[chunkserver]\ndisks = ['sdb']");
    let mut model = Model::filled(&cluster, "vm", 2 * MIB);
    let id = listed(&cluster, "/sdb")["id"].clone();

    let blank = cluster.new_disk("blank.img");
    let unrelated = LoopDevice::over(&blank.0, 512);
    for (name, other) in [("sda", &system), ("sdc", &unrelated)] {
        cluster.kill("raw");
        fs::remove_file(cluster.path("sda")).ok();
        name_device(&cluster, "sdb", other);
        name_device(&cluster, name, &data);
        cluster.restart("raw");
        await_disk(&cluster, &format!("/{name}"), "up");
        assert_eq!(listed(&cluster, &format!("/{name}"))["id"], id);
    }
    // With a clone of the disk beside it, neither is used, and the blank device stays blank.
    cluster.kill("raw");
    cluster.tool("cp data.img clone.img");
    let clone = LoopDevice::over(&cluster.path("clone.img"), 512);
    name_device(&cluster, "sdd", &clone);
    cluster.restart("raw");
    await_problem(&cluster, "is not listed");
    cluster.kill("raw");
    fs::remove_file(cluster.path("sdd")).unwrap();
    cluster.restart("raw");
    await_problem(&cluster, "in its stead");
    await_disk(&cluster, "/sdc", "up");
    // Switching to a stable name does not remount the disk.
    symlink("sdc", cluster.path("by-id")).unwrap();
    let mounts = cluster.log("raw").matches("mounted").count();
    reload_with(&cluster, "raw", &["by-id"]);
    await_disk(&cluster, "/by-id", "up");
    assert_eq!(cluster.log("raw").matches("mounted").count(), mounts);
    assert!(!problems(&cluster).contains("in its stead"));
    assert!(blank.read(0, MIB).iter().all(|&byte| byte == 0));
    cluster.await_replicated();
    let mut nbd = cluster.connect("vm");
    cluster.kill_all(&cluster.names("chunkserver"));
    model.check_on(&mut nbd);

    cluster.kill("raw");
    cluster.configure("raw", "chunkserver", "disks", vec!["sdb"]);
    fs::remove_file(cluster.path("sdc")).unwrap();
    name_device(&cluster, "sdb", &system);
    cluster.restart("raw");
    await_problem(&cluster, "ext4 file system");
    let refusal = cluster.try_cli("disk format sdb").stderr;
    let said = [problems(&cluster), cluster.log("raw"), refusal];
    assert!(said.iter().all(|it| it.contains("by-id") && !it.contains("format --force")));
    assert!(!said[2].contains("--force"), "{}", said[2]);
    let doctor = cluster.try_cli("doctor --host --config raw.toml");
    assert!(!doctor.status.success() && doctor.stdout.contains("ext4 file system"), "{doctor:?}");
    assert!(fs::read(cluster.path("system.img")).unwrap() == before);
}

#[test]
fn a_backup_beside_a_disk_that_was_overwritten_is_left_alone() {
    let (mut cluster, _, _) = super::with_old_copy();
    cluster.tool("mv old.img chunkserver-1/backup");
    let backup = cluster.path("chunkserver-1/backup");
    let modified = || backup.metadata().unwrap().modified().unwrap();
    let before = modified();
    cluster.tool("mkfs.ext4 -qF chunkserver-1/disk0");
    cluster.restart("chunkserver-1");
    await_problem(&cluster, "ext4 file system");
    assert_eq!(modified(), before);
}

#[test]
fn a_disk_is_added_and_another_drained_and_removed_under_load_without_a_restart() {
    let cluster = Cluster::dev("--masters 1 --chunkservers 3");
    let (node, path) = ("chunkserver-1", "chunkserver-1/disk0");
    let load = Load::on_new_volume(&cluster);
    let (old, new) = (listed(&cluster, path), cluster.new_disk("new.img"));
    reload_with(&cluster, node, &["nwe.img"]);
    await_problem(&cluster, "does not exist");
    assert_eq!(listed(&cluster, path)["state"], "up");
    // A master that was added to the list meanwhile is no reason to restart.
    let mut config = cluster.config(node);
    config["masters"].as_array_mut().unwrap().push(crate::harness::free_address().into());
    cluster.replace_config(node, &config);
    reload_with(&cluster, node, &[path, "new.img"]);
    await_disk(&cluster, "new.img", "up");

    let id = old["id"].text();
    cluster.try_cli(&format!("disk remove {id}")).fails_naming(&["drain"]);
    cluster.cli(&format!("disk drain {id} --wait"));
    assert!(cluster.try_cli(&format!("disk remove {id}")).ok().contains("reload"));
    await_problem(&cluster, "which was removed");
    // The node closes the disk at once.
    cluster.cli(&format!("disk inspect {path}"));
    reload_with(&cluster, node, &["new.img"]);
    eventually("nothing is left to do", || !problems(&cluster).contains("does not use"));

    let model = load.finish(&cluster);
    eventually("the new disk has a copy", || new.count(&model.sample(64)) == 64);
    cluster.await_health("ok");
    assert_eq!(cluster.cli("disk list").items().len(), 3);
    assert_eq!(cluster.metric(node, "cairn_reloads_total"), 0.0);
}

#[test]
fn disks_that_grow_under_load_are_used_in_full() {
    let cluster = Cluster::dev("--masters 1 --chunkservers 3 --disk-size 256M");
    let load = Load::on_new_volume(&cluster);
    cluster.names("chunkserver").iter().for_each(|it| resize(&cluster.disk(it), 8192 * MIB));
    eventually("the disks grow", || cluster.status()["raw_bytes"].number() > 3 * 8000 * MIB);
    load.await_progress();
    load.finish(&cluster);
    cluster.await_replicated();
    assert_eq!(cluster.cli("scrub --wait")["repaired_blocks"], 0);
}

#[test]
fn the_previous_release_serves_disks_that_this_one_has_grown() {
    let Some(programs) = Programs::find() else { return };
    let mut cluster = programs.old_cluster(SMALL);
    let mut model = Model::filled(&cluster, "vm", 8 * MIB);
    let (names, old) = (cluster.names("chunkserver"), cluster.program.clone());
    cluster.kill_all(&names);
    for name in &names {
        resize(&cluster.disk(name), 65_536 * MIB);
        cluster.install(name, &programs.new);
        cluster.restart(name);
    }
    eventually("the disks grow", || cluster.status()["raw_bytes"].number() > 2 * 65_000 * MIB);
    cluster.kill_all(&names);
    for name in &names {
        cluster.install(name, &old);
        cluster.restart(name);
    }
    model.check(&cluster);
    model.mutate(&cluster);
    model.check(&cluster);
}

#[test]
fn a_block_device_discards_what_is_free_and_can_grow() {
    if !have_root() {
        return;
    }
    let mut cluster = Cluster::dev(SMALL);
    let backing = Disk::create(cluster.path("backing.img"), 256 * MIB);
    let device = LoopDevice::over(&backing.0, 512);
    name_device(&cluster, "sdb", &device);
    cluster.add_node("raw", "[chunkserver]\ndisks = ['sdb']");
    let mut kept = Model::filled(&cluster, "kept", 2 * MIB);
    let doomed = Model::filled(&cluster, "doomed", 16 * MIB);
    eventually("it has a copy", || backing.count(&doomed.sample(64)) == 64);
    cluster.await_detached("doomed");
    cluster.cli("volume delete doomed --yes");
    resize(&backing, 1024 * MIB);
    run(tool("losetup --set-capacity").arg(&device.0)).ok();

    eventually("it has grown", || listed(&cluster, "/sdb")["capacity_bytes"].number() > 1000 * MIB);
    eventually("the blocks are gone", || backing.count(&doomed.sample(64)) == 0);
    cluster.await_replicated();
    let mut nbd = cluster.connect("kept");
    cluster.kill_all(&cluster.names("chunkserver"));
    kept.check_on(&mut nbd);
}
