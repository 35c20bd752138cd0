//! Real Linux guests. They are emulated and slow to boot, so each test covers many steps.

use std::{process::Command, thread, time::Duration};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Json, MIB, Vm, eventually, export::Export, free_address, run};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/guest");

/// Rewrites and trims files on two file systems, and keeps reading them back from the disks.
const CHURN: &str = "churn() { n=0; until [ -e /tmp/stop ]; do n=$((n + 1)); \
    for d in /mnt/b /mnt/c; do f=$d/$((n % 8)); rm -f $f; \
    head -c 600k /dev/urandom | tee $f | md5sum | sed \"s,-,$f,\" >$f.md5; done; \
    sync; fstrim /mnt/b || return; echo 1 >/proc/sys/vm/drop_caches; \
    cat /mnt/?/*.md5 | md5sum -cs || return; echo $n >/tmp/m; mv /tmp/m /tmp/n; done; }";

/// Waits until the guest completes a round of `CHURN` that begins after this call.
#[track_caller]
fn await_progress(vm: &mut Vm) {
    vm.sh("g=$(($(cat /tmp/n) + 2)); \
        until [ $(cat /tmp/n) -ge $g ] || [ -e /tmp/failed ]; do sleep 0.2; done; \
        cat /tmp/errors; [ ! -e /tmp/failed ]");
}

fn disks(host: &str, gateway_socket: &str) -> String {
    let [root, data] = ["root", "data"].map(|id| Vm::vhost_disk(id, &format!("{host}-{id}")));
    format!(
        "{root} {data} -blockdev driver=nbd,node-name=extra,server.type=unix,\
         server.path={gateway_socket},export=extra,discard=unmap -device virtio-blk-pci,drive=extra"
    )
}

#[test]
fn a_guest_boots_from_a_clone_outlives_every_server_and_migrates() {
    let mut cluster = Cluster::dev("--masters 1");
    run(Command::new(format!("{SCRIPTS}/make-vm")).arg(cluster.path(""))).ok();
    for line in [
        "volume import root.img golden",
        "snapshot create golden@1",
        "volume clone golden@1 root",
        "volume create data --size 64M",
        "volume create extra --size 64M",
    ] {
        cluster.cli(line);
    }
    let _root = Export::start(&cluster, "a-root", "root");
    let mut data = Export::start(&cluster, "a-data", "data --threads 2");
    let mut vm = Vm::start(&cluster, "a", &disks("a", "nbd.sock"));
    vm.await_prompt();
    assert_eq!(vm.sh("cat /sys/block/vda/serial; echo booted >/mark"), "root");
    assert_eq!(vm.sh("ls /sys/block/vdb/mq | wc -l"), "2");
    vm.sh(
        "for d in b c; do mkfs.ext4 -q /dev/vd$d && mkdir /mnt/$d && mount /dev/vd$d /mnt/$d; done",
    );
    vm.sh(CHURN);
    vm.sh("echo 0 >/tmp/n; { churn || touch /tmp/failed; } >/tmp/errors 2>&1 &");
    await_progress(&mut vm);

    for victim in [cluster.fullest(), cluster.owner("data")] {
        cluster.kill(&victim);
        await_progress(&mut vm);
        cluster.restart(&victim);
    }
    // At this limit the guest has requests waiting in the back end when it dies.
    cluster.cli("volume set data --iops 2");
    thread::sleep(Duration::from_millis(1500));
    vm.sh("until grep -q '[1-9]' /sys/block/vdb/inflight; do :; done");
    data.end(Signal::KILL);
    cluster.cli("volume set data --iops 0");
    data = Export::start(&cluster, "a-data", "data --threads 2");
    await_progress(&mut vm);

    cluster.cli("volume resize data --size 128M");
    eventually("the guest sees the new size", || {
        vm.sh("blockdev --getsize64 /dev/vdb") == (128 * MIB).to_string()
    });

    cluster.add_gateway("b-gateway");
    cluster.cli("volume handover extra --to b-gateway");
    let source = cluster.cli("volume info data")["holder"].take();
    let _exports = ["root", "data"].map(|name| Export::start(&cluster, &format!("b-{name}"), name));
    let arguments = format!("{} -incoming unix:migration", disks("b", "b-gateway.sock"));
    let mut moved = Vm::start(&cluster, "b", &arguments);
    await_progress(&mut vm);
    vm.qmp("migrate-set-parameters", json!({ "downtime-limit": 100 }));
    vm.qmp("migrate", json!({ "uri": "unix:migration" }));
    eventually("the migration completes", || {
        let progress = vm.qmp("query-migrate", json!({}));
        assert_ne!(progress["status"], "failed", "{progress}");
        // On a busy machine the migration might never catch up with the guest.
        if progress["ram"]["dirty-sync-count"].as_u64() > Some(5) {
            vm.qmp("migrate-set-parameters", json!({ "downtime-limit": 60_000 }));
        }
        progress["status"] == "completed"
    });
    eventually("the guest runs", || moved.qmp("query-status", json!({}))["running"] == true);
    await_progress(&mut moved);
    assert_ne!(cluster.cli("volume info data")["holder"], source);
    assert_eq!(cluster.cli("volume info extra")["holder"], "b-gateway");
    drop((vm, data));
    await_progress(&mut moved);

    moved.sh("touch /tmp/stop; wait; [ ! -e /tmp/failed ]");
    for disk in ["b", "c"] {
        moved.sh(&format!("umount /mnt/{disk} && e2fsck -fn /dev/vd{disk}"));
        moved.sh(&format!("mount /dev/vd{disk} /mnt/{disk} && cat /mnt/{disk}/*.md5 | md5sum -c"));
    }
    moved.sh("! dmesg | grep -E 'I/O error|EXT4-fs error|WARNING:|BUG:'");
    assert_eq!(moved.sh("sync; echo 3 >/proc/sys/vm/drop_caches; cat /mark"), "booted");
    let used_bytes = || cluster.cli("volume info data")["used_bytes"].number();
    eventually("the files take space", || used_bytes() > 4 * MIB);
    moved.sh("umount /mnt/b && blkdiscard /dev/vdb");
    eventually("the trim returns it", || used_bytes() == 0);
}

#[test]
fn ublk_and_the_kernels_nbd_client_outlive_their_servers() {
    let gateway = free_address();
    let cluster = Cluster::dev(&format!("--masters 1 --chunkservers 3 --nbd {gateway}"));
    let network = "user,id=n,ipv6=off,net=127.0.0.0/24,host=127.0.0.1";
    // The runner has a time limit of its own.
    let output = Command::new(format!("{SCRIPTS}/guest-run"))
        .args(["-c", "1", "-t", "420", "-q", "-netdev", "-q", network])
        .args(["-q", "-device", "-q", "virtio-net-pci,netdev=n,romfile=", "--"])
        .args([&format!("{SCRIPTS}/host-devices"), env!("CARGO_BIN_EXE_cairn")])
        .args(gateway.rsplit(':').next())
        .current_dir(cluster.path(""))
        .output()
        .unwrap();
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{stdout}{stderr}");
    assert!(stdout.contains("ublk carried") && stdout.contains("nbd carried"), "{stdout}");
}
