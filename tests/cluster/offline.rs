//! The offline `cairn disk` commands, on the kernel's back end.

use std::fs;

use crate::harness::{Cluster, Disk, Json, MIB, Model, eventually, free_address};

#[test]
fn a_disk_is_formatted_used_inspected_and_checked() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 2");
    let disk = cluster.new_disk("d.img");
    cluster.try_cli("disk inspect d.img").fails_naming(&["blank"]);
    let new = cluster.cli("disk format d.img --extent-size 64K");
    assert!(new["cluster"].is_null() && new["extent_bytes"] == 64 << 10, "{new}");
    cluster.add_node("own", "[chunkserver]\ndisks = ['d.img']");
    eventually("it has the disk", || cluster.node("own")["disks"][0]["id"] == new["id"]);
    let model = Model::filled(&cluster, "vm", 4 * MIB);
    eventually("the disk has a copy", || disk.count(&model.sample(16)) == 16);
    cluster.await_replicated();
    // A scrub makes the ChunkServers record every replica's length.
    cluster.cli("scrub --wait");
    cluster.try_cli("disk format d.img --force --yes").fails_naming(&["in use"]);
    let id = cluster.cli_retry("status")["cluster"].take();
    cluster.kill_all(&["blockserver-1", "own"].map(String::from));
    eventually("the disk is free", || cluster.try_cli("disk inspect d.img").status.success());

    let modified = || disk.0.metadata().unwrap().modified().unwrap();
    let before = modified();
    let found = cluster.cli("disk inspect d.img --chunks");
    assert_eq!((&found["id"], &found["cluster"]), (&new["id"], &id));
    let spaces = found["chunks"].items().iter().map(|chunk| chunk["allocated_bytes"].number());
    assert_eq!(spaces.sum::<u64>(), found["used_bytes"].number());
    let intact = cluster.cli("disk check d.img");
    assert!(intact["bad_blocks"] == 0 && intact["checked_bytes"].number() > 2 * MIB, "{intact}");
    cluster.try_cli("disk format d.img").fails_naming(&[id.text(), "--force"]);
    cluster.try_cli("disk format d.img --force").fails_naming(&["--yes"]);
    assert_eq!(modified(), before);

    disk.corrupt_all(&model.sample(16));
    let damaged = cluster.try_cli("disk check d.img");
    assert!(damaged.stdout.contains("BAD BLOCKS"), "{damaged:?}");
    damaged.fails_naming(&["bad block", "scrub"]);
    let again = cluster.cli("disk format d.img --force --yes");
    assert!(again["id"] != new["id"] && again["replicas"] == 0, "{again}");
}

#[test]
fn what_is_no_ussfs_is_named_and_left_alone() {
    let cluster = Cluster::init(&[free_address()]);
    cluster.tool("mkfs.ext4 -q ext4.img 8M");
    fs::write(cluster.path("notes.txt"), "not a disk").unwrap();
    Disk::create(cluster.path("small.img"), 8 * MIB);
    for (line, file, words) in [
        ("format", "ext4.img", "ext4"),
        ("check", "ext4.img", "ext4"),
        ("format --force --yes --extent-size 64M", "ext4.img", "too small"),
        ("format --force --yes", "notes.txt", "too small"),
        ("format --extent-size 100K", "small.img", "power of two"),
    ] {
        let before = fs::read(cluster.path(file)).unwrap();
        cluster.try_cli(&format!("disk {line} {file}")).fails_naming(&[words]);
        assert!(fs::read(cluster.path(file)).unwrap() == before, "{line} changed {file}");
    }
    cluster.try_cli("disk format absent.img").fails_naming(&["does not exist"]);
    cluster.try_cli("disk check spdk://0000:5e:00.0").fails_naming(&["spdk://0000:5e:00.0/1"]);
    let check = |disks: &str| {
        let listen = free_address();
        cluster.write_config("n", &format!("listen = {listen:?}\n[chunkserver]\ndisks = {disks}"));
        cluster.try_cli("node --check --config n.toml")
    };
    check("['spdk://0000:5e:00.0/1', 'SPDK://5E:00.0/1']").fails_naming(&["twice"]);
    if !cfg!(feature = "spdk") {
        check("['spdk://5e:00.0/1']").fails_naming(&["spdk://0000:5e:00.0/1", "--features spdk"]);
        cluster.try_cli("disk inspect spdk://5e:00.0/1").fails_naming(&["--features spdk"]);
    }
}

#[test]
fn the_disk_s_benchmark_reports_on_each_store_and_leaves_nothing() {
    let cluster = Cluster::empty();
    Disk::create(cluster.path("d.img"), 64 * MIB);
    let report = cluster.cli("bench disk . --disk d.img --size 64M --time 10ms --rounds 1");
    assert_eq!(report["jobs"].items().len(), 8);
    for job in report["jobs"].items() {
        let ran = |store: &str| job[store]["iops"].as_f64() > Some(0.0);
        assert!(ran("ussfs") && ran("direct_files"), "{job}");
        assert_eq!(ran("plain_files"), job["job"].text().starts_with("append"));
    }
    assert!(cluster.cli("disk inspect d.img")["cluster"].is_null());
    assert_eq!(fs::read_dir(cluster.path("")).unwrap().count(), 1);
}
