//! Replicas are corrupted or destroyed underneath their ChunkServers.

use std::{thread, time::Duration};

use serde_json::json;

use crate::harness::{
    BLOCK, Cluster, Json, Load, MIB, Model, assert_same, eventually, nbd, to_usize,
};

fn replace_disks(cluster: &mut Cluster, names: &[String]) {
    cluster.kill_all(names);
    for name in names {
        cluster.disk(name).wipe();
        cluster.restart(name);
    }
}

#[track_caller]
fn await_copies(cluster: &Cluster, names: &[String], blocks: &[&[u8]]) {
    for name in names {
        eventually(&format!("{name} has a copy"), || {
            cluster.disk(name).count(blocks) == blocks.len()
        });
    }
    cluster.await_replicated();
}

/// Leaves each of the blocks intact on just one of three disks, and a third of them on each.
fn corrupt_two_copies(cluster: &Cluster, blocks: &[&[u8]]) {
    await_copies(cluster, &cluster.names("chunkserver"), blocks);
    for (spared, name) in cluster.names("chunkserver").iter().enumerate() {
        let victims = blocks.iter().enumerate().filter(|(nth, _)| nth % 3 != spared);
        cluster.disk(name).corrupt(&victims.map(|(_, block)| *block).collect::<Vec<_>>());
    }
}

#[test]
fn two_destroyed_replicas_are_rebuilt_from_the_third() {
    let mut cluster = Cluster::dev("--chunkservers 3");
    let mut model = Model::filled(&cluster, "vm", 16 * MIB);
    let names = cluster.names("chunkserver");
    await_copies(&cluster, &names, &model.sample(64));
    for victims in [&names[..2], &names[1..]] {
        replace_disks(&mut cluster, victims);
        // The owners forget their indexes too, so the logs must come from the one copy left.
        cluster.crash_and_restart();
        model.check(&cluster);
        await_copies(&cluster, &names, &model.sample(64));
    }
}

#[test]
fn a_scrub_repairs_two_corrupt_replicas_and_counts_their_blocks() {
    let cluster = Cluster::dev("--chunkservers 3");
    let mut model = Model::filled(&cluster, "vm", 8 * MIB);
    let counts = || {
        let report = cluster.cli("scrub --wait");
        (report["repaired_blocks"].number(), report["lost_blocks"].number())
    };
    assert_eq!(counts(), (0, 0));
    corrupt_two_copies(&cluster, &model.sample(30));
    assert_eq!(counts(), (60, 0));
    for name in cluster.names("chunkserver") {
        assert_eq!(cluster.disk(&name).count(&model.sample(30)), 30);
    }
    assert_eq!(counts(), (0, 0));
    model.check(&cluster);
    cluster.await_health("ok");
}

#[test]
fn reads_get_past_two_corrupt_replicas_and_have_them_repaired() {
    let mut cluster = Cluster::dev("--chunkservers 3");
    let mut model = Model::filled(&cluster, "vm", 8 * MIB);
    let intact = |cluster: &Cluster, model: &Model| -> usize {
        let names = cluster.names("chunkserver");
        names.iter().map(|name| cluster.disk(name).count(&model.sample(30))).sum()
    };
    corrupt_two_copies(&cluster, &model.sample(30));
    model.check(&cluster);
    // Which replicas the reads try is the cluster's choice, but they cannot miss all damage.
    eventually("a block is repaired", || intact(&cluster, &model) > 30);

    // Segment recovery has to merge the replicas as well.
    let mut fresh = Model::filled(&cluster, "fresh", 8 * MIB);
    corrupt_two_copies(&cluster, &fresh.sample(30));
    cluster.crash_and_restart();
    fresh.check(&cluster);
}

#[test]
fn a_block_that_is_corrupt_everywhere_fails_alone() {
    let cluster = Cluster::dev("--chunkservers 3");
    let mut model = Model::filled(&cluster, "vm", 8 * MIB);
    let mut bystander = Model::filled(&cluster, "bystander", MIB);
    cluster.await_replicated();
    for name in cluster.names("chunkserver") {
        cluster.disk(&name).corrupt(&[&model.bytes[Model::span(MIB, BLOCK)]]);
    }
    let mut nbd = cluster.connect("vm");
    assert_eq!(nbd.read(MIB, BLOCK).err(), Some(nbd::EIO));
    assert_eq!(nbd.write(MIB + 1, b"part of a lost block"), Err(nbd::EIO));
    for (offset, length) in [(0, MIB), (MIB + BLOCK, 7 * MIB - BLOCK)] {
        let found = nbd.read(offset, length).unwrap();
        assert_same("the rest", &found, &model.bytes[Model::span(offset, length)]);
    }
    assert_eq!(cluster.cli("scrub --wait")["lost_blocks"], 1);
    eventually("the status names the volume", || {
        cluster.status()["volumes_affected"] == json!(["vm"])
    });
    bystander.check(&cluster);

    eventually("a node is safe to stop all the same", || {
        cluster.try_cli("node safe-to-stop chunkserver-1").status.success()
    });

    model.write(&mut nbd, MIB, BLOCK);
    cluster.await_health("ok");
    model.check_on(&mut nbd);
}

#[test]
fn the_background_scrub_repairs_what_nobody_reads() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 3");
    let model = Model::filled(&cluster, "vm", 4 * MIB);
    let name = ["chunkserver-1".to_owned()];
    await_copies(&cluster, &name, &model.sample(8));
    cluster.configure(&name[0], "chunkserver", "scrub_interval", "2s");
    cluster.kill(&name[0]);
    cluster.disk(&name[0]).corrupt(&model.sample(8));
    cluster.restart(&name[0]);
    await_copies(&cluster, &name, &model.sample(8));
}

/// Such loss comes from a disk that acknowledges flushes from a volatile cache.
#[test]
fn disks_that_lost_their_last_writes_do_not_overrule_one_that_boots_late() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 3");
    let mut model = Model::blank(&cluster, "vm", MIB, "");
    let mut nbd = cluster.connect("vm");
    model.write(&mut nbd, 0, BLOCK);
    // The replicas record that the chunk ends here.
    thread::sleep(Duration::from_secs(1));
    let reverted = ["chunkserver-1", "chunkserver-2"];
    let before = reverted.map(|name| {
        let image = cluster.new_disk(&format!("{name}.before"));
        cluster.disk(name).copy_to(&image);
        image
    });
    model.write(&mut nbd, 0, BLOCK);

    let names = cluster.names("");
    cluster.kill_all(&names);
    reverted.iter().zip(&before).for_each(|(name, image)| image.copy_to(&cluster.disk(name)));
    names.iter().filter(|name| *name != "chunkserver-3").for_each(|name| cluster.restart(name));
    eventually("segment recovery waits", || {
        cluster.cli_retry("status")["problems"].to_string().contains("more replicas")
    });
    cluster.restart("chunkserver-3");
    model.check(&cluster);
    cluster.await_health("ok");
    await_copies(&cluster, &cluster.names("chunkserver"), &model.sample(1));
}

#[test]
fn after_a_blackout_a_node_that_stays_away_is_waited_for_only_so_long() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 3");
    for name in cluster.names("blockserver") {
        cluster.configure(&name, "blockserver", "late_replica_wait", "1s");
    }
    let load = Load::on_new_volume(&cluster);
    let names = cluster.names("");
    cluster.kill_all(&names);
    let mut model = load.into_model();
    names.iter().filter(|name| *name != "chunkserver-3").for_each(|name| cluster.restart(name));
    model.check(&cluster);
}

#[test]
fn reads_wait_while_every_replica_is_merely_down() {
    let mut cluster = Cluster::dev("--chunkservers 3");
    let model = Model::filled(&cluster, "vm", MIB);
    let mut nbd = cluster.connect("vm");
    cluster.kill_all(&cluster.names("chunkserver"));
    nbd.send(nbd::READ, 0, 0, MIB, &[]).unwrap();
    eventually("the status names the volume", || {
        let status = cluster.status();
        status["health"] == "unavailable" && status["volumes_affected"] == json!(["vm"])
    });
    nbd.expect_silence(Duration::from_secs(2));
    cluster.restart("chunkserver-2");
    assert_same("the read", &nbd.receive().unwrap().1.unwrap(), &model.bytes);
}

#[test]
fn with_all_replicas_gone_only_their_reads_fail() {
    let mut cluster = Cluster::dev("");
    let models: Vec<_> =
        (0..8).map(|nth| Model::filled(&cluster, &format!("v{nth}"), MIB / 4)).collect();
    let is_on = |cluster: &Cluster, name: &str, model: &Model| {
        cluster.disk(name).count(&model.sample(1)) == 1
    };
    let (with_replica, spared): (Vec<_>, Vec<_>) = cluster
        .names("chunkserver")
        .into_iter()
        .partition(|name| is_on(&cluster, name, &models[0]));
    let (mut kept, mut lost): (Vec<_>, Vec<_>) =
        models.into_iter().partition(|model| is_on(&cluster, &spared[0], model));
    assert!(with_replica.len() == 3 && !kept.is_empty());

    // Two come back without their replicas, and the operator gives up on the third.
    cluster.kill(&with_replica[0]);
    replace_disks(&mut cluster, &with_replica[1..]);
    cluster.await_state(&with_replica[0], "down");
    cluster.try_cli(&format!("node remove {}", with_replica[0])).fails_naming(&["--force"]);
    let remove = format!("node remove {} --force --yes", with_replica[0]);
    let names = lost.iter().map(|model| model.name.as_str()).collect::<Vec<_>>().join(",");
    cluster.try_cli(&remove).fails_naming(&[&format!("--accept-loss {names}\n")]);
    cluster.cli(&format!("{remove} --accept-loss {names}"));

    for crash in [false, true] {
        if crash {
            cluster.crash_and_restart();
        }
        kept.iter_mut().for_each(|model| model.check(&cluster));
        for model in &lost {
            let answer = cluster.connect(&model.name).read(0, BLOCK);
            assert_eq!(answer.err(), Some(nbd::EIO), "{}, crash: {crash}", model.name);
        }
        let names: Vec<_> = lost.iter().map(|model| &model.name).collect();
        eventually("the status names the volumes", || {
            cluster.status()["volumes_affected"] == json!(names)
        });
    }

    let model = &mut lost[0];
    cluster.cli(&format!("volume accept-loss {} --yes", model.name));
    assert_eq!(cluster.connect(&model.name).read(0, BLOCK), Ok(vec![0; to_usize(BLOCK)]));
    model.bytes.fill(0);
    model.mutate(&cluster);
    model.check(&cluster);
}
