//! Thin volumes, GC, and a full cluster.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::harness::{
    BLOCK, Cluster, Json, MIB, Model, TIMEOUT, assert_same, eventually, nbd, noise, to_usize,
};

fn raw_used_bytes(cluster: &Cluster) -> u64 {
    cluster.cli("status")["raw_used_bytes"].number()
}

#[test]
fn reads_leave_the_masters_alone_though_extents_exceed_the_smallest_chunk() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 3 --blockservers 1");
    cluster.configure("blockserver-1", "blockserver", "idle_after", "100ms");
    // Each reload of the index makes the segment examine its chunks again.
    cluster.configure("blockserver-1", "blockserver", "index_cache", "0");
    let names = cluster.names("chunkserver");
    cluster.kill_all(&names);
    for name in &names {
        cluster.configure(name, "chunkserver", "extent_size", "4M");
        cluster.disk(name).wipe();
        cluster.restart(name);
    }
    cluster.crash_and_restart();
    let mut model = Model::blank(&cluster, "vm", MIB, "");
    let mut nbd = cluster.connect("vm");
    model.write(&mut nbd, 0, BLOCK);
    eventually("nothing is committed for two seconds", || {
        let commands = || cluster.metric("master-1", "cairn_raft_commands_total");
        let before = commands();
        for _ in 0..5 {
            thread::sleep(Duration::from_millis(400));
            model.check_on(&mut nbd);
        }
        commands() == before
    });
}

#[test]
fn a_volume_of_16_tib_takes_no_space_until_it_is_written() {
    let cluster = Cluster::dev("");
    assert_eq!(cluster.cli("volume create huge --size 16T")["size_bytes"], 16 * MIB * MIB);
    let mut nbd = cluster.connect("huge");
    let last = nbd.size_bytes - BLOCK;
    assert_eq!(nbd.read(last, BLOCK), Ok(vec![0; to_usize(BLOCK)]));
    assert_eq!(nbd.trim(last / 2, 1 << 30), Ok(()));
    assert_eq!((cluster.status()["chunks"].number(), raw_used_bytes(&cluster)), (0, 0));

    let places = [0, 4 << 30, last / 2, last + BLOCK - 8];
    for at in places {
        nbd.write(at, &(!at).to_le_bytes()).unwrap();
    }
    for at in places {
        assert_eq!(nbd.read(at, 8).unwrap(), (!at).to_le_bytes());
    }
    eventually("the blocks are counted", || {
        cluster.cli("volume info huge")["used_bytes"] == 4 * BLOCK
    });
    assert!(raw_used_bytes(&cluster) < 32 * MIB);
}

#[test]
fn space_comes_back_after_a_trim_and_after_a_delete() {
    let cluster = Cluster::dev("");
    let listed_bytes = || cluster.cli("volume list")[1]["used_bytes"].number();
    let mut model = Model::filled(&cluster, "vm", 96 * MIB);
    eventually("the data is counted", || {
        raw_used_bytes(&cluster) >= 3 * 96 * MIB && listed_bytes() == 96 * MIB
    });
    model.trim(&mut cluster.connect("vm"), 4 * MIB, 88 * MIB);
    eventually("the trim has effect", || {
        raw_used_bytes(&cluster) < 3 * 48 * MIB && listed_bytes() == 8 * MIB
    });
    model.check(&cluster);

    cluster.await_detached("vm");
    cluster.try_cli("volume delete vm").fails_naming(&["--yes"]);
    cluster.cli("volume delete vm --yes");
    eventually("all space is back", || raw_used_bytes(&cluster) == 0);
    // The name is free again, and nothing of the old volume shows.
    Model::blank(&cluster, "vm", 8 * MIB, "").check(&cluster);
}

#[test]
fn a_cluster_at_70_percent_is_overwritten_three_times() {
    let mut cluster = Cluster::dev("--disk-size 128M");
    let size_bytes = cluster.status()["usable_bytes"].number() * 7 / 10 / MIB * MIB;
    let mut model = Model::filled(&cluster, "vm", size_bytes);
    let mut nbd = cluster.connect("vm");
    let (mut written_bytes, began) = (0, Instant::now());
    while written_bytes < 3 * size_bytes {
        // A cluster that merely crawls answers each request in time, and would never finish.
        assert!(began.elapsed() < 4 * TIMEOUT, "stuck at {written_bytes} bytes over {size_bytes}");
        // One write in each sixteenth of the volume, so that none overlap.
        let part_bytes = size_bytes / 16;
        for part in 0..16 {
            let length = model.rng.u64(1..=8) * BLOCK;
            let offset =
                part * part_bytes + model.rng.u64(..=(part_bytes - length) / BLOCK) * BLOCK;
            let data = noise(&mut model.rng, length);
            nbd.send(nbd::WRITE, 0, offset, length, &data).unwrap();
            model.bytes[Model::span(offset, length)].copy_from_slice(&data);
            written_bytes += length;
        }
        for _ in 0..16 {
            let answer = nbd.receive().unwrap().1;
            assert_eq!(answer, Ok(Vec::new()), "after {written_bytes} bytes over {size_bytes}");
        }
    }
    model.check_on(&mut nbd);
    cluster.crash_and_restart();
    model.check(&cluster);
}

#[test]
fn overwrites_go_on_after_one_of_four_nodes_is_lost_at_three_quarters_full() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --disk-size 128M");
    cluster.configure("master-1", "master", "repair_delay", "1s");
    cluster.crash_and_restart();
    let says = |cluster: &Cluster, words| cluster.status()["problems"].to_string().contains(words);
    assert!(!says(&cluster, "could not absorb"));
    let size_bytes = cluster.status()["usable_bytes"].number() * 74 / 100 / MIB * MIB;
    let mut model = Model::filled(&cluster, "vm", size_bytes);
    let status = cluster.status();
    assert_eq!(status["provisioned_bytes"], size_bytes + 1024 * MIB);
    assert!(status["data_bytes"].number() > status["absorbable_bytes"].number(), "{status}");
    assert!(says(&cluster, "could not absorb"));
    assert!(cluster.try_cli("doctor --cluster").stdout.contains("could not absorb"));

    cluster.kill("chunkserver-4");
    eventually("repair stops", || !cluster.cli_list("events --kind repair-stalled").is_empty());
    let mut nbd = cluster.connect("vm");
    for _ in 0..1000 {
        let offset = model.rng.u64(..size_bytes / BLOCK - 4) * BLOCK;
        model.write(&mut nbd, offset, 4 * BLOCK);
    }
    model.check_on(&mut nbd);
    assert!(says(&cluster, "beyond what overwrites need"));

    cluster.restart("chunkserver-4");
    cluster.await_replicated();
    model.check_on(&mut nbd);
}

/// Writes from `end` on until the cluster is full, and returns the new end.
fn fill_up(cluster: &Cluster, model: &mut Model, mut end: u64) -> u64 {
    let mut nbd = cluster.connect(&model.name);
    loop {
        assert!(end < model.size_bytes(), "the cluster took more than its disks hold");
        let data = noise(&mut model.rng, MIB);
        match nbd.write(end, &data) {
            Ok(()) => model.bytes[Model::span(end, MIB)].copy_from_slice(&data),
            Err(errno) => {
                assert_eq!(errno, nbd::ENOSPC);
                // A write that failed may have happened in part.
                model.trim(&mut nbd, end, MIB);
                return end;
            }
        }
        end += MIB;
    }
}

#[track_caller]
fn await_room(cluster: &Cluster, model: &mut Model, offset: u64) {
    let (mut nbd, data) = (cluster.connect(&model.name), noise(&mut model.rng, 8 * MIB));
    eventually("writes resume", || match nbd.write(offset, &data) {
        Err(nbd::ENOSPC) => false,
        answer => answer.map(|()| true).unwrap(),
    });
    model.bytes[Model::span(offset, 8 * MIB)].copy_from_slice(&data);
}

#[test]
fn a_full_cluster_refuses_writes_and_does_everything_else() {
    let mut cluster = Cluster::dev("--chunkservers 3 --disk-size 192M");
    let usable_bytes = cluster.status()["usable_bytes"].number();
    let mut ballast = Model::filled(&cluster, "ballast", 24 * MIB);
    let mut model = Model::blank(&cluster, "vm", 192 * MIB, "");
    let end = usable_bytes * 9 / 10 / MIB * MIB - 24 * MIB;
    model.write(&mut cluster.connect("vm"), 0, end);
    eventually("the status warns", || cluster.status()["problems"].to_string().contains("full"));

    let end = fill_up(&cluster, &mut model, end);
    model.check(&cluster);
    cluster.crash_and_restart();
    model.check(&cluster);
    ballast.check(&cluster);

    let end = fill_up(&cluster, &mut model, end);
    model.trim(&mut cluster.connect("vm"), 0, 24 * MIB);
    await_room(&cluster, &mut model, 0);

    fill_up(&cluster, &mut model, end);
    cluster.await_detached("ballast");
    cluster.cli("volume delete ballast --yes");
    await_room(&cluster, &mut model, 8 * MIB);
    model.check(&cluster);
}

#[test]
fn many_tiny_volumes_take_little_space_and_leave_the_disks_alone() {
    const VOLUMES: u64 = 100;
    // A tenth of the volumes that the default disks must hold, on a tenth of their size.
    let cluster = Cluster::dev("--disk-size 819M");
    let block = |nth| noise(&mut fastrand::Rng::with_seed(nth), BLOCK);
    for nth in 0..VOLUMES {
        cluster.cli(&format!("volume create v{nth} --size 1G"));
        cluster.connect(&format!("v{nth}")).write(0, &block(nth)).unwrap();
    }
    let activity = || -> f64 {
        let counters =
            [("chunkserver", "cairn_ussfs_flushes_total"), ("master", "cairn_raft_last_index")];
        let of = |(role, metric)| {
            cluster.names(role).iter().map(|name| cluster.metric(name, metric)).sum::<f64>()
        };
        counters.map(of).iter().sum()
    };
    eventually("nothing is written for two seconds", || {
        let before = activity();
        thread::sleep(Duration::from_secs(2));
        activity() == before
    });
    assert_eq!(cluster.status()["health"], "ok");
    for nth in 0..VOLUMES {
        let name = format!("v{nth}");
        assert_same(&name, &cluster.connect(&name).read(0, BLOCK).unwrap(), &block(nth));
    }
}

#[test]
fn gc_waits_rather_than_trade_three_copies_for_two() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    let mut model = Model::filled(&cluster, "vm", 16 * MIB);
    cluster.kill("chunkserver-1");
    cluster.await_state("chunkserver-1", "down");
    let mut nbd = cluster.connect("vm");
    (0..16).for_each(|nth| model.write(&mut nbd, nth * MIB, 3 * MIB / 4));
    let collected = |cluster: &Cluster| {
        cluster.metric("blockserver-1", "cairn_blockserver_collected_bytes_total")
    };
    // Twice the time after which GC runs on an idle segment.
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert!(collected(&cluster) < MIB as f64, "{} bytes were moved", collected(&cluster));

    cluster.restart("chunkserver-1");
    eventually("GC resumes", || collected(&cluster) >= MIB as f64);
    model.check_on(&mut nbd);
}
