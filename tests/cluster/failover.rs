//! Daemons are killed, paused or slowed under a load that must see no error and no wrong data.

use std::{thread, time::Duration};

use rustix::process::Signal;

use crate::harness::{
    BLOCK, Cluster, Json, Load, MIB, Model, eventually, nbd, send_signal, to_usize,
};

/// Kills or pauses a daemon, runs `meanwhile`, and brings the daemon back.
fn outage(cluster: &mut Cluster, name: &str, signal: Signal, meanwhile: impl FnOnce(&Cluster)) {
    if signal == Signal::KILL {
        cluster.kill(name);
        meanwhile(cluster);
        cluster.restart(name);
    } else {
        cluster.pause(name);
        meanwhile(cluster);
        cluster.resume(name);
    }
}

fn chunkserver_outage(signal: Signal) {
    let mut cluster = Cluster::dev("");
    let load = Load::on_new_volume(&cluster);
    let victim = cluster.fullest();
    outage(&mut cluster, &victim, signal, |cluster| {
        load.await_progress();
        cluster.await_state(&victim, "down");
        let status = cluster.status();
        assert_eq!(status["health"], "degraded");
        assert!(status["problems"].to_string().contains(&victim), "{status:#}");
        load.await_progress();
    });
    load.finish(&cluster);
    cluster.await_health("ok");
    assert_eq!(cluster.cli("scrub --wait")["lost_blocks"], 0);
}

#[test]
fn a_chunkserver_is_killed() {
    chunkserver_outage(Signal::KILL);
}

#[test]
fn a_chunkserver_is_frozen() {
    chunkserver_outage(Signal::STOP);
}

fn blockserver_outage(signal: Signal) {
    let mut cluster = Cluster::dev("");
    let load = Load::on_new_volume(&cluster);
    // The second time, the first owner has to serve again from what its successor wrote.
    for _ in 0..2 {
        let (owner, failovers) = (cluster.owner("vm"), cluster.status()["failovers"].number());
        outage(&mut cluster, &owner, signal, |cluster| {
            load.await_progress();
            assert_ne!(cluster.owner("vm"), owner);
            assert!(cluster.status()["failovers"].number() > failovers);
        });
        load.await_progress();
        cluster.await_state(&owner, "up");
    }
    let mut model = load.finish(&cluster);
    // Whatever a deposed owner appended must not turn up in a replay either.
    cluster.crash_and_restart();
    model.check(&cluster);
}

#[test]
fn a_blockserver_is_killed() {
    blockserver_outage(Signal::KILL);
}

#[test]
fn a_frozen_blockserver_comes_back_and_harms_nothing() {
    blockserver_outage(Signal::STOP);
}

fn leader_outage(signal: Signal) {
    let mut cluster = Cluster::dev("");
    let load = Load::on_new_volume(&cluster);
    let leader = cluster.leader();
    outage(&mut cluster, &leader, signal, |cluster| {
        load.await_progress();
        Model::filled(cluster, "meanwhile", MIB).check(cluster);
        assert_ne!(cluster.leader(), leader);
    });
    load.finish(&cluster);
    cluster.await_health("ok");
}

#[test]
fn the_leading_master_is_killed() {
    leader_outage(Signal::KILL);
}

#[test]
fn the_leading_master_is_frozen() {
    leader_outage(Signal::STOP);
}

#[test]
fn a_frozen_gateway_goes_on_where_it_was() {
    let cluster = Cluster::dev("");
    let load = Load::on_new_volume(&cluster);
    cluster.pause("gateway-1");
    eventually("the holder is silent", || cluster.cli("volume info vm")["holder_alive"] == false);
    cluster.resume("gateway-1");
    load.finish(&cluster);
}

#[test]
fn without_a_quorum_reads_go_on_and_writes_wait_once_the_chunks_are_full() {
    let mut cluster = Cluster::dev("");
    let mut model = Model::filled(&cluster, "vm", 8 * MIB);
    let (mut reader, mut writer) = (cluster.connect("vm"), cluster.connect("vm"));
    model.write(&mut writer, 0, MIB);
    let masters = &cluster.names("master")[..2];
    cluster.kill_all(masters);
    model.write(&mut writer, 0, BLOCK);

    // The same data again, so that reads have one right answer. No chunk is as large as a disk.
    writer.stream.set_read_timeout(Some(Duration::from_secs(3))).unwrap();
    let stalled = (0..512).any(|_| {
        writer.send(nbd::WRITE, 0, 0, MIB, &model.bytes[..to_usize(MIB)]).unwrap();
        writer.receive().map(|(_, answer)| assert_eq!(answer, Ok(Vec::new()))).is_err()
    });
    assert!(stalled);
    model.check_on(&mut reader);
    let status = cluster.try_cli("status --json");
    assert!(!status.status.success() && status.stdout.contains("unavailable"), "{status:?}");
    writer.expect_silence(Duration::from_millis(100));
    model.check_on(&mut reader);

    masters.iter().for_each(|name| cluster.restart(name));
    assert_eq!(writer.receive().unwrap().1, Ok(Vec::new()));
    Load::start(&cluster, model).finish(&cluster);
    cluster.await_health("ok");
}

#[test]
fn two_failure_domains_take_two_copies_and_one_makes_writes_wait() {
    let mut cluster = Cluster::dev("--chunkservers 3");
    let load = Load::on_new_volume(&cluster);
    cluster.kill("chunkserver-1");
    let mut model = load.finish(&cluster);
    cluster.await_health("degraded");

    let mut nbd = cluster.connect("vm");
    cluster.kill("chunkserver-2");
    model.check_on(&mut nbd);
    model.bytes[..to_usize(BLOCK)].fill(7);
    nbd.send(nbd::WRITE, 0, 0, BLOCK, &model.bytes[..to_usize(BLOCK)]).unwrap();
    nbd.expect_silence(Duration::from_secs(3));
    cluster.restart("chunkserver-1");
    assert_eq!(nbd.receive().unwrap().1, Ok(Vec::new()));

    cluster.restart("chunkserver-2");
    model.check(&cluster);
    for name in cluster.names("chunkserver") {
        let blocks = &model.sample(64)[1..];
        eventually(&format!("{name} has a copy"), || cluster.disk(&name).count(blocks) == 63);
    }
    cluster.await_health("ok");
}

#[test]
fn a_replica_that_is_a_hundred_times_slower_does_not_fill_memory() {
    let cluster = Cluster::dev("--disk-size 2G");
    let load = Load::on_new_volume(&cluster);
    let slow = cluster.pid(&cluster.fullest());
    let flood = format!(
        "fio --name=flood --ioengine=nbd --uri={} --rw=write --bs=1M --iodepth=32 --size=512M \
         --verify=crc32c --verify_fatal=1",
        cluster.uri("demo")
    );
    thread::scope(|scope| {
        let flood = scope.spawn(|| cluster.tool(&flood));
        while !flood.is_finished() {
            send_signal(slow, Signal::STOP);
            thread::sleep(Duration::from_millis(198));
            send_signal(slow, Signal::CONT);
            thread::sleep(Duration::from_millis(2));
        }
    });
    load.finish(&cluster);
    for name in cluster.names("") {
        let peak_mib = cluster.peak_memory_bytes(&name) / MIB;
        assert!(peak_mib <= 300, "{name} took {peak_mib} MiB");
    }
    cluster.await_health("ok");
}
