//! Which disks a ChunkServer accepts, how it identifies them, and what it does when one fails.

mod changes;

use std::{fs, os::fd::AsRawFd, path::Path};

use rustix::{
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create},
    process::Signal,
};
use serde_json::Value;

use crate::harness::{
    Cluster, Disk, Json, Load, LoopDevice, MIB, Model, eventually, free_address, have_root, noise,
};

#[track_caller]
fn assert_refused(cluster: &Cluster, disk: &Path, cause: &str) {
    let listen = free_address();
    cluster.write_config(
        "intruder",
        &format!("listen = {listen:?}\n[chunkserver]\ndisks = [{disk:?}]"),
    );
    cluster.try_cli("node --config intruder.toml").fails_naming(&[disk.to_str().unwrap(), cause]);
}

/// The `disk list` entry whose path ends with `path`, or null.
fn listed(cluster: &Cluster, path: &str) -> Value {
    let disks = cluster.cli("disk list");
    disks
        .items()
        .iter()
        .find(|disk| disk["path"].text().ends_with(path))
        .cloned()
        .unwrap_or_default()
}

#[test]
fn disks_that_are_not_ours_to_take_are_refused_untouched() {
    let mut foreign = Cluster::dev("--masters 1 --chunkservers 2 --disk-size 128M");
    foreign.stop_dev(Signal::TERM);
    let cluster = Cluster::dev("--masters 1");
    let load = Load::on_new_volume(&cluster);
    cluster.tool("mkfs.ext4 -q ext4.img 64M");
    fs::write(cluster.path("data.img"), noise(&mut fastrand::Rng::with_seed(1), 16 * MIB)).unwrap();
    for (disk, cause) in [
        (foreign.disk("chunkserver-1").0, "belongs to cluster"),
        (cluster.path("ext4.img"), "ext"),
        (cluster.path("data.img"), "untouched"),
        (Disk::create(cluster.path("tiny.img"), MIB).0, "too small"),
    ] {
        let before = fs::read(&disk).unwrap();
        assert_refused(&cluster, &disk, cause);
        assert!(fs::read(&disk).unwrap() == before, "{disk:?} was changed");
    }
    assert_refused(&cluster, &cluster.disk("chunkserver-1").0, "in use");
    assert_refused(&cluster, &cluster.path("absent.img"), "does not exist");
    assert!(!cluster.path("absent.img").exists());
    load.finish(&cluster);
}

#[test]
fn a_block_device_serves_as_a_disk() {
    if !have_root() {
        return;
    }
    let mut cluster = Cluster::dev("--chunkservers 2");
    let backing = cluster.new_disk("backing.img");
    let device = LoopDevice::over(&backing.0, 4096);
    cluster.add_node("raw", &format!("[chunkserver]\ndisks = [{:?}]", device.0));
    assert_refused(&cluster, Path::new(&device.0), "in use");
    let load = Load::on_new_volume(&cluster);
    cluster.crash_and_restart();
    let mut model = load.into_model();
    model.check(&cluster);
    cluster.await_health("ok");

    let mut nbd = cluster.connect("vm");
    cluster.kill_all(&cluster.names("chunkserver"));
    model.check_on(&mut nbd);
}

#[test]
fn disks_are_known_by_their_identity_when_they_swap_paths() {
    let mut cluster = Cluster::dev("--chunkservers 2");
    let pair = [cluster.new_disk("a.img"), cluster.new_disk("b.img")];
    cluster.add_node("pair", "threads = 2\n[chunkserver]\ndisks = ['a.img', 'b.img']");
    let mut model = Model::filled(&cluster, "vm", 16 * MIB);
    let paths = ["a.img", "b.img", "chunkserver-1/disk0", "chunkserver-2/disk0"];
    let ids = |cluster: &Cluster| paths.map(|path| listed(cluster, path)["id"].clone());
    let [a, b, c, d] = ids(&cluster);

    // Within a node, and between two.
    let nodes = ["pair", "chunkserver-1", "chunkserver-2"].map(String::from);
    cluster.kill_all(&nodes);
    for [left, right] in [pair, [cluster.disk(&nodes[1]), cluster.disk(&nodes[2])]] {
        let aside = cluster.path("aside");
        for (from, to) in [(&left.0, &aside), (&right.0, &left.0), (&aside, &right.0)] {
            fs::rename(from, to).unwrap();
        }
    }
    nodes.iter().for_each(|name| cluster.restart(name));
    let swapped = [b, a, d, c];
    eventually("the disks are listed at their new paths", || ids(&cluster) == swapped);
    model.check(&cluster);
    cluster.await_health("ok");
    for name in &nodes[1..] {
        assert!(cluster.metric(name, "cairn_chunkserver_repair_bytes_total") < MIB as f64);
    }
    Load::start(&cluster, model).finish(&cluster);
}

#[test]
fn a_failing_disk_is_retired_and_repaired_onto_its_neighbour() {
    if !have_root() {
        return;
    }
    let mut cluster = Cluster::dev("--chunkservers 2");
    // Once this file is sealed, the loop device over it fails every write with EIO.
    let flags = MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC;
    let memory = fs::File::from(memfd_create("failing", flags).unwrap());
    memory.set_len(512 * MIB).unwrap();
    let path = format!("/proc/{}/fd/{}", std::process::id(), memory.as_raw_fd());
    let (failing, healthy) =
        (LoopDevice::over(Path::new(&path), 512), cluster.new_disk("sound.img"));
    cluster.add_node("pair", &format!("[chunkserver]\ndisks = [{:?}, 'sound.img']", failing.0));
    let load = Load::on_new_volume(&cluster);
    eventually("the disk is in use", || listed(&cluster, &failing.0)["replicas"].number() > 0);

    fcntl_add_seals(&memory, SealFlags::WRITE).unwrap();
    eventually("the disk is retired", || listed(&cluster, &failing.0)["state"] == "retired");
    assert!(listed(&cluster, &failing.0)["failure"].is_string());
    assert_eq!(listed(&cluster, "sound.img")["state"], "up");
    let model = load.finish(&cluster);
    eventually("the other disk has a copy", || healthy.count(&model.sample(64)) == 64);
    cluster.await_replicated();
    let remove = format!("disk remove {}", listed(&cluster, &failing.0)["id"].text());
    eventually("the disk can be removed", || cluster.try_cli(&remove).status.success());
}

/// A cluster with three ChunkServers, the first of them stopped. `old.img` is a clone of its disk
/// from before the volume's last write. Also returns that disk's ID.
fn with_old_copy() -> (Cluster, Model, String) {
    let mut cluster =
        Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3 --disk-size 128M");
    let mut model = Model::filled(&cluster, "vm", 2 * MIB);
    let id = listed(&cluster, "chunkserver-1/disk0")["id"].text().to_owned();
    cluster.kill("chunkserver-1");
    cluster.tool("cp --sparse=always chunkserver-1/disk0 old.img");
    cluster.await_state("chunkserver-1", "down");
    cluster.restart("chunkserver-1");
    cluster.await_health("ok");
    model.write(&mut cluster.connect("vm"), 0, 2 * MIB);
    cluster.await_replicated();
    cluster.kill("chunkserver-1");
    cluster.await_state("chunkserver-1", "down");
    (cluster, model, id)
}

/// Waits until the status reports the disk at `path`, and no other, as stale. Returns that problem.
#[track_caller]
fn await_stale(cluster: &Cluster, path: &str) -> String {
    let mut sentences = Vec::new();
    eventually(&format!("{path} is named as stale"), || {
        let problems = cluster.cli_retry("status")["problems"].take();
        let problems = problems.items().iter().map(|problem| problem.text().to_owned());
        sentences =
            problems.filter(|it| it.contains("stale copy") || it.contains("wipe")).collect();
        !sentences.is_empty()
    });
    let named = sentences[0].split(", ").nth(1).unwrap();
    assert!(sentences.len() == 1 && named.contains(path), "{sentences:#?}");
    sentences.remove(0)
}

#[track_caller]
fn await_serving(cluster: &mut Cluster, model: &mut Model, path: &str) {
    eventually(&format!("{path} is up"), || listed(cluster, path)["state"] == "up");
    cluster.await_replicated();
    let mut nbd = cluster.connect("vm");
    model.check_on(&mut nbd);
    cluster.kill_all(&["chunkserver-2", "chunkserver-3"].map(String::from));
    model.check_on(&mut nbd);
}

#[test]
fn a_cloned_server_that_starts_first_yields_to_the_original() {
    let (mut cluster, mut model, _) = with_old_copy();
    let mut config = cluster.config("chunkserver-1");
    config.extend(["listen", "metrics"].map(|key| (key.to_owned(), free_address().into())));
    fs::write(cluster.path("clone.toml"), config.to_string()).unwrap();
    cluster.configure("clone", "chunkserver", "disks", vec!["old.img"]);
    cluster.configure("clone", "blockserver", "index_cache", "64M");
    cluster.launch("clone");
    // The clone stays stale through its own restarts and the master's.
    for name in ["clone", "master-1", "clone"] {
        assert!(!await_stale(&cluster, "old.img").contains("wipe"));
        cluster.kill(name);
        cluster.restart(name);
    }
    await_stale(&cluster, "old.img");
    assert!(listed(&cluster, "old.img").is_null());

    cluster.restart("chunkserver-1");
    await_serving(&mut cluster, &mut model, "chunkserver-1/disk0");
    await_stale(&cluster, "old.img");
}

#[test]
fn of_two_copies_on_one_node_the_newer_serves() {
    let (mut cluster, mut model, id) = with_old_copy();
    for disks in [["old.img", "chunkserver-1/disk0"], ["chunkserver-1/disk0", "old.img"]] {
        cluster.configure("chunkserver-1", "chunkserver", "disks", disks.to_vec());
        cluster.restart("chunkserver-1");
        cluster.await_health("ok");
        await_stale(&cluster, "old.img");
        cluster.try_cli(&format!("disk accept-stale {id} --yes")).fails_naming(&["is up"]);
        cluster.kill("chunkserver-1");
        cluster.await_state("chunkserver-1", "down");
    }
    cluster.restart("chunkserver-1");
    await_serving(&mut cluster, &mut model, "chunkserver-1/disk0");
}

#[test]
fn a_restored_image_serves_only_once_it_is_accepted() {
    let (mut cluster, mut model, id) = with_old_copy();
    cluster.tool("mv chunkserver-1/disk0 lost.img");
    cluster.tool("mv old.img chunkserver-1/disk0");
    cluster.restart("chunkserver-1");
    let accept = format!("disk accept-stale {id}");
    assert!(await_stale(&cluster, "disk0").contains(&accept));
    cluster.await_state("chunkserver-1", "up");
    assert_eq!(listed(&cluster, "chunkserver-1/disk0")["state"], "missing");
    cluster.try_cli(&accept).fails_naming(&["--yes"]);
    cluster.cli(&format!("{accept} --yes"));
    cluster.await_health("ok");

    // The copy has been brought up to date, and has taken the original's place.
    cluster.add_node("other", "[chunkserver]\ndisks = ['lost.img']");
    await_stale(&cluster, "lost.img");
    await_serving(&mut cluster, &mut model, "chunkserver-1/disk0");
}
