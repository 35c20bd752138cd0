//! Erasure-coded volumes, and changes of redundancy.

use crate::harness::{Cluster, Json, Load, MIB, Model, eventually};

const REBUILT_READS: &str = "cairn_blockserver_rebuilt_reads_total";

/// How many of the volume's bytes are in sealed chunks with this redundancy.
fn stored_as(cluster: &Cluster, volume: &str, redundancy: &str) -> u64 {
    cluster.cli(&format!("volume info {volume}"))["stored_as"][redundancy].as_u64().unwrap_or(0)
}

fn total(cluster: &Cluster, role: &str, metric: &str) -> f64 {
    cluster.names(role).iter().map(|name| cluster.metric(name, metric)).sum()
}

#[test]
fn a_coded_volume_takes_half_the_space_and_outlasts_two_chunkservers_twice() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 7");
    let refusal = cluster.try_cli("volume create wide --size 1G --redundancy rs6+3");
    refusal.fails_naming(&["9 failure domains", "has 7"]);
    let mut model = Model::filled(&cluster, "vm", 128 * MIB);
    cluster.try_cli("volume set vm --redundancy rs4+9").fails_naming(&["rs4+9", "rsK+M"]);
    assert_eq!(cluster.cli("volume set vm --redundancy rs4+2")["redundancy"], "rs4+2");
    eventually("it takes 1.6 times its data", || {
        cluster.status()["raw_used_bytes"].number() <= model.size_bytes() * 16 / 10
    });
    assert!(stored_as(&cluster, "vm", "rs4+2") >= model.size_bytes());

    // Hedged reads and balancing sometimes add to the count, so retry.
    let mut nbd = cluster.connect("vm");
    eventually("each block is read from one shard", || {
        let reads = || total(&cluster, "chunkserver", "cairn_chunkserver_reads_total");
        let mut read = |count: u64| {
            (0..count).for_each(|nth| drop(nbd.read(nth % 16 * 7 * MIB, 4096).unwrap()));
        };
        // A disk that was once slow gets only one read in 128, and needs several to recover.
        read(512);
        let before = reads();
        read(16);
        reads() == before + 16.0
    });
    drop(nbd);

    let rebuilt_before = total(&cluster, "blockserver", REBUILT_READS);
    for round in 0..2 {
        let names = cluster.names("chunkserver");
        let victims = &names[2 * round..][..2];
        cluster.kill_all(victims);
        model.check(&cluster);
        for name in victims {
            cluster.await_state(name, "down");
            cluster.disk(name).wipe();
            cluster.restart(name);
            cluster.await_state(name, "up");
        }
        cluster.await_health("ok");
    }
    assert!(total(&cluster, "blockserver", REBUILT_READS) > rebuilt_before);
    let report = cluster.cli("scrub --wait");
    assert_eq!((report["repaired_blocks"].number(), report["lost_blocks"].number()), (0, 0));
}

#[test]
fn shards_are_scrubbed_drained_and_shared_with_clones() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 4");
    let mut model = Model::blank(&cluster, "vm", 16 * MIB, "--redundancy rs2+1");
    model.write(&mut cluster.connect("vm"), 0, 16 * MIB);
    cluster.cli("snapshot create vm@before");
    let mut before = model.named("vm@before");
    model.mutate(&cluster);
    eventually("it is coded, and its copies are gone", || {
        stored_as(&cluster, "vm", "rs2+1") >= 16 * MIB
            && stored_as(&cluster, "vm", "3x") < 2 * MIB
            && cluster.status()["raw_used_bytes"].number() < 40 * MIB
    });
    cluster.cli("volume clone vm@before twin");
    let mut cloned = before.named("twin");
    cloned.mutate(&cluster);
    assert!(stored_as(&cluster, "twin", "rs2+1") >= 16 * MIB);

    cluster.cli("node drain chunkserver-4");
    eventually("it is drained", || cluster.replicas_on("chunkserver-4") == 0);
    cluster.kill("chunkserver-4");

    // One of these two disks may hold only parity, but not both.
    let repaired = ["chunkserver-1", "chunkserver-2"].map(|name| {
        cluster.disk(name).corrupt_all(&before.sample(64));
        let report = cluster.cli("scrub --wait");
        assert_eq!(report["lost_blocks"], 0);
        report["repaired_blocks"].number()
    });
    assert_ne!(repaired, [0, 0]);

    // With this node gone, reads depend on the repaired shards.
    cluster.kill("chunkserver-3");
    [&mut model, &mut before, &mut cloned].into_iter().for_each(|model| model.check(&cluster));
}

#[test]
fn conversions_under_load_survive_crashes() {
    let mut cluster = Cluster::dev("--masters 1 --chunkservers 6");
    for name in cluster.names("blockserver") {
        cluster.configure(&name, "blockserver", "encode_after", "100ms");
    }
    cluster.crash_and_restart();
    let mut model = Model::filled(&cluster, "vm", 48 * MIB);
    for (round, redundancy) in ["rs4+2", "2x", "rs3+2", "3x"].into_iter().enumerate() {
        let load = Load::start(&cluster, model);
        let encoded = || total(&cluster, "blockserver", "cairn_blockserver_encoded_bytes_total");
        let before = encoded();
        cluster.cli(&format!("volume set vm --redundancy {redundancy}"));
        if redundancy.starts_with("rs") {
            eventually("encoding is under way", || encoded() > before);
        } else {
            load.await_progress();
        }
        let load = if round.is_multiple_of(3) {
            cluster.crash_and_restart();
            let mut model = load.into_model();
            model.check(&cluster);
            Load::start(&cluster, model)
        } else {
            let names = [cluster.owner("vm"), format!("chunkserver-{round}")];
            cluster.kill_all(&names);
            names.iter().for_each(|name| cluster.restart(name));
            load
        };
        eventually(&format!("it is kept as {redundancy}"), || {
            let stored = cluster.cli("volume info vm")["stored_as"].clone();
            let mut kinds = stored.as_object().unwrap().keys();
            kinds.all(|kind| {
                kind == redundancy || redundancy.starts_with("rs") && kind.ends_with('x')
            }) && stored[redundancy].as_u64() >= Some(24 * MIB)
        });
        model = load.finish(&cluster);
    }
    cluster.await_health("ok");
}

#[test]
fn a_coded_volume_is_filled_beyond_what_copies_would_hold() {
    let cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 6 --disk-size 128M");
    let mut model = Model::blank(&cluster, "vm", 256 * MIB, "--redundancy rs4+2");
    assert!(cluster.status()["raw_bytes"].number() < 3 * model.size_bytes());
    model.write(&mut cluster.connect("vm"), 0, 256 * MIB);
    model.check(&cluster);
}

#[test]
fn what_outlives_too_many_losses_gets_copies() {
    let mut cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 5");
    let mut model = Model::blank(&cluster, "vm", 2 * MIB, "--redundancy rs4+1");
    model.write(&mut cluster.connect("vm"), 0, 2 * MIB);
    eventually("it is coded", || stored_as(&cluster, "vm", "rs4+1") >= 2 * MIB);
    cluster.await_detached("vm");
    cluster.kill("chunkserver-1");
    cluster.cli("node remove chunkserver-1 --force --yes");
    cluster.kill("chunkserver-2");
    let remove = "node remove chunkserver-2 --force --yes";
    cluster.try_cli(remove).fails_naming(&["--accept-loss vm"]);
    cluster.cli(&format!("{remove} --accept-loss vm"));
    cluster.cli("volume accept-loss vm --yes");
    eventually("no shard is left", || stored_as(&cluster, "vm", "rs4+1") == 0);
    let found = cluster.connect("vm").read(0, 2 * MIB).unwrap();
    let blocks = || found.chunks(4096).zip(model.bytes.chunks(4096));
    assert!(blocks().all(|(now, then)| now == then || now == [0; 4096]));
    assert!(blocks().filter(|(now, then)| now == then).count() >= 256);
}

#[test]
fn copies_are_added_and_dropped_in_place() {
    let cluster = Cluster::dev("--masters 1 --chunkservers 3");
    let mut model = Model::filled(&cluster, "vm", 8 * MIB);
    cluster.cli("snapshot create vm@sealed");
    let used_bytes = || cluster.status()["raw_used_bytes"].number();
    cluster.cli("volume set vm --redundancy 2x");
    eventually("two copies are left", || used_bytes() < 24 * MIB);
    cluster.cli("volume set vm --redundancy 3x");
    eventually("there are three again", || used_bytes() >= 24 * MIB);
    cluster.await_health("ok");
    model.check(&cluster);
}
