//! The SPDK back end on emulated NVMe controllers. `scripts/test-spdk` runs these in a guest.

mod controllers;

use std::{env, fs, os::unix::fs::FileExt, process::Command};

use serde_json::Value;

use self::controllers::{DOUBLE, SINGLE, SLOW, SMALL, SPARES, in_the_guest, reserve_huge_pages};
use super::{OWNER, STORES, a_large_write_reaches_the_disk_uncopied, await_link, fio};
use crate::harness::{Cluster, Json, Load, MIB, Model, cairn, eventually, run, tool};

#[test]
fn what_the_host_lacks_is_named_with_its_remedy() {
    if !in_the_guest() {
        return;
    }
    let inspect = |disk: &str| run(cairn().args(["disk", "inspect", disk]));
    inspect("spdk://00:1d.0/1").fails_naming(&["no PCI device 0000:00:1d.0", "lspci"]);
    inspect("spdk://00:1f.2/1").fails_naming(&["no NVMe controller"]);
    SMALL.for_kernel(1);
    inspect(&SMALL.name(1)).fails_naming(&["kernel's nvme driver", "driverctl"]);
    reserve_huge_pages(0);
    inspect(&SMALL.for_spdk(1)).fails_naming(&["huge pages", "vm.nr_hugepages=32"]);
    // The remedy is enough.
    reserve_huge_pages(32);
    inspect(&SMALL.name(9)).fails_naming(&["no namespace 9", "[1, 2, 3]"]);
    inspect(&SMALL.name(3)).fails_naming(&["8 of metadata", "nvme format"]);
    let mut limited = tool("setpriv --bounding-set -ipc_lock prlimit --memlock=8388608");
    limited.arg(cairn().get_program()).args(["disk", "inspect", &SMALL.name(1)]);
    run(&mut limited).fails_naming(&["locked-memory limit of 8192 KiB", "ulimit -l"]);
}

#[test]
fn the_suites_pass_on_both_back_ends_with_both_sizes_of_block() {
    if !in_the_guest() {
        return;
    }
    for (through_spdk, namespace) in [(false, 1), (false, 2), (true, 1), (true, 2)] {
        let disk =
            if through_spdk { SMALL.for_spdk(namespace) } else { SMALL.for_kernel(namespace) };
        for (suite, filter) in
            [("CAIRN_REACTOR_TESTS", "uring::a_disk"), ("CAIRN_USSFS_TESTS", "real::")]
        {
            let mut tests = Command::new(env::var_os(suite).unwrap());
            tests.args(["--test-threads", "1", filter]).env("CAIRN_TEST_DISK", &disk);
            let output = tests.output().unwrap();
            let [report, errors] =
                [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
            assert!(
                output.status.success() && !report.contains(" 0 passed"),
                "{disk}: {report}{errors}"
            );
            println!("{disk}, {filter}: {}", report.trim_end().lines().last().unwrap());
        }
    }
}

/// An emulated CPU that shares its core is slow enough to pass for any fault.
fn raise_timeouts(cluster: &Cluster) {
    cluster.configure(OWNER, "blockserver", "slow_replica_after", "20s");
    for key in ["blockserver_dead_after", "chunkserver_down_after"] {
        cluster.configure("master-1", "master", key, "30s");
    }
}

/// The entry in `disk list`, or null.
fn listed(cluster: &Cluster, path: &str) -> Value {
    let disks = cluster.cli_retry("disk list");
    let found = disks.items().iter().find(|disk| disk["path"].text().ends_with(path));
    found.cloned().unwrap_or_default()
}

#[test]
fn a_cluster_verifies_over_rdma_and_after_a_kill_and_its_disks_move_to_the_kernel() {
    const MARK_AT: u64 = 128 * MIB;
    const SHAPE: &str = "--rw=randwrite --size=6M --iodepth=8 --blockalign=512 \
        --bssplit=512/25:1536/10:4k/25:20k/20:128k/15:1M/5";
    if !in_the_guest() {
        return;
    }
    run(Command::new(format!("{}/soft-roce", super::SCRIPTS)).arg("up")).ok();
    let device = fs::File::options().write(true).open(SINGLE.for_kernel(1)).unwrap();
    device.write_all_at(&[1; 4096], MARK_AT).and_then(|()| device.sync_all()).unwrap();
    drop(device);
    let disks = [SINGLE.for_spdk(1), DOUBLE.for_spdk(1), DOUBLE.for_spdk(2)];
    let nodes = [STORES[0], STORES[1]].map(String::from);
    let mut cluster = Cluster::dev(
        "--masters 1 --blockservers 1 --chunkservers 3 --disk-size 256M --rdma 10.77.0.1,10.77.0.2",
    );
    cluster.cli(&format!("disk format {}", disks[0]));
    raise_timeouts(&cluster);
    for node in STORES.into_iter().chain([OWNER]) {
        for (key, value) in [("timeout", "2s"), ("probe_timeout", "60s"), ("latency_max", "60s")] {
            cluster.configure(node, "rdma", key, value);
        }
    }
    cluster.crash_and_restart();
    let await_disks = |cluster: &Cluster, disks: &[String]| {
        eventually("the disks are up", || {
            disks.iter().all(|it| listed(cluster, it)["state"] == "up")
        });
    };
    // One node at a time, since the masters need their archive in two failure domains.
    for (node, disks) in nodes.iter().zip([&disks[..1], &disks[1..]]) {
        let file = listed(&cluster, &format!("{node}/disk0"))["id"].take();
        cluster.kill(node);
        cluster.configure(node, "chunkserver", "disks", disks.to_vec());
        let mut config = cluster.config(node);
        config.insert("threads".into(), i64::try_from(disks.len()).unwrap().into());
        fs::write(cluster.path(&format!("{node}.toml")), config.to_string()).unwrap();
        cluster.restart(node);
        await_disks(&cluster, disks);
        let remove = format!("disk remove {} --force --yes", file.text());
        eventually("a file is forgotten", || cluster.try_cli(&remove).status.success());
        cluster.await_health("ok");
    }
    cluster.try_cli(&format!("disk check {}", disks[0])).fails_naming(&["in use"]);

    STORES.iter().for_each(|store| await_link(&cluster, store, "rdma", &[]));
    a_large_write_reaches_the_disk_uncopied(&cluster, "plain");
    let shape = "--offset=8M --size=6M --rw=write --bsrange=4k-1M --iodepth=4";
    fio(&cluster, shape);
    for node in &nodes {
        assert!(super::pulled(&cluster, node, "plain") > MIB);
        assert_eq!(cluster.metric(node, "cairn_spdk_copied_bytes_total"), 0.0);
    }
    eventually("free space is deallocated", || {
        cluster.metric(STORES[0], "cairn_spdk_deallocated_bytes_total") > (MARK_AT + MIB) as f64
    });

    let load = Load::start(&cluster, Model::filled(&cluster, "vm", 4 * MIB));
    cluster.kill_all(&nodes);
    nodes.iter().for_each(|node| cluster.restart(node));
    STORES.iter().for_each(|store| await_link(&cluster, store, "rdma", &[]));
    let mut model = load.finish(&cluster);
    cluster.await_replicated();
    fio(&cluster, &format!("--offset=16M {SHAPE}"));
    // What fio wrote before the kill, from the SPDK disks alone.
    cluster.kill(STORES[2]);
    fio(&cluster, &format!("--verify_only {shape}"));
    cluster.restart(STORES[2]);
    await_link(&cluster, STORES[2], "rdma", &[]);
    cluster.await_replicated();
    cluster.cli("scrub --wait");

    cluster.kill_all(&nodes);
    let checked = |disk: &String| cluster.cli(&format!("disk check {disk}"));
    let through_spdk = disks.each_ref().map(checked);
    let devices = [SINGLE.for_kernel(1), DOUBLE.for_kernel(1), DOUBLE.for_kernel(2)];
    assert_eq!(devices.each_ref().map(checked), through_spdk);
    assert!(through_spdk[0]["checked_bytes"].number() > 8 * MIB, "{through_spdk:?}");
    let mut mark = [1; 4096];
    fs::File::open(&devices[0]).unwrap().read_exact_at(&mut mark, MARK_AT).unwrap();
    assert!(mark == [0; 4096], "the drive still holds what is free");
    for (node, devices) in nodes.iter().zip([&devices[..1], &devices[1..]]) {
        cluster.configure(node, "chunkserver", "disks", devices.to_vec());
        cluster.restart(node);
    }
    await_disks(&cluster, &devices);
    cluster.await_replicated();
    let mut nbd = cluster.connect("vm");
    assert!(cluster.metric(STORES[0], "cairn_chunkserver_repair_bytes_total") < MIB as f64);
    cluster.kill_all(&[STORES[1], STORES[2]].map(String::from));
    model.check_on(&mut nbd);
}

#[track_caller]
fn await_retirement(cluster: &Cluster, disk: &str, cause: &str) {
    eventually("the disk is retired", || listed(cluster, disk)["state"] == "retired");
    let failure = listed(cluster, disk)["failure"].take();
    assert!(failure.text().contains(cause), "{failure}");
}

#[test]
fn a_controller_that_hangs_is_reset_or_is_removed_has_its_disk_retired() {
    if !in_the_guest() {
        return;
    }
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 2");
    raise_timeouts(&cluster);
    cluster.crash_and_restart();
    let slow = SLOW.for_spdk(1);
    cluster.cli(&format!("disk format {slow}"));
    let small_pool = "[spdk]\nmemory = '32M'";
    cluster.add_node(
        "slow",
        &format!("[chunkserver]\ndisks = [{slow:?}]\n{small_pool}\ntimeout = '1s'"),
    );
    let model = Model::filled(&cluster, "vm", 8 * MIB);
    await_retirement(&cluster, &slow, "within 1s");

    let [reset, removed] = SPARES.each_ref().map(|spare| spare.for_spdk(1));
    let healthy = DOUBLE.for_spdk(1);
    cluster.cli(&format!("disk format {healthy} --force --yes"));
    let disks = [&reset, &removed, &healthy];
    cluster.add_node("three", &format!("[chunkserver]\ndisks = {disks:?}\n{small_pool}"));
    let load = Load::start(&cluster, model);
    eventually("both are in use", || {
        [&reset, &removed].iter().all(|disk| listed(&cluster, disk)["replicas"].as_u64() > Some(0))
    });
    SPARES[0].trigger("reset");
    await_retirement(&cluster, &reset, "reset");
    // This returns once the daemon has let go of the device.
    SPARES[1].trigger("remove");
    await_retirement(&cluster, &removed, "removed");
    load.finish(&cluster);
    assert_eq!(listed(&cluster, &healthy)["state"], "up");
    eventually("another process can have the controller that was reset", || {
        cluster.try_cli(&format!("disk check {reset}")).status.success()
    });
}
