//! Snapshots, rollbacks, clones and growth.

use std::{
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
};

use crate::harness::{BLOCK, Cluster, Json, Load, MIB, Model, eventually, nbd, to_usize};

fn snapshot(cluster: &Cluster, volume: &Model, name: &str) -> Model {
    let path = format!("{}@{name}", volume.name);
    cluster.cli(&format!("snapshot create {path}"));
    volume.named(&path)
}

fn clone(cluster: &Cluster, snapshot: &Model, name: &str) -> Model {
    cluster.cli(&format!("volume clone {} {name}", snapshot.name));
    snapshot.named(name)
}

fn delete(cluster: &Cluster, volume: &Model) {
    cluster.await_detached(&volume.name);
    cluster.cli(&format!("volume delete {} --yes", volume.name));
}

#[test]
fn a_snapshot_under_writes_is_one_cut_across_all_segments() {
    const SEGMENTS: u64 = 8;
    let cluster = Cluster::dev("");
    Model::blank(&cluster, "vm", SEGMENTS * 2 * MIB, "--stripe-width 8");
    let place = |count: u64| count % SEGMENTS * 2 * MIB;
    let (mut nbd, acknowledged) = (cluster.connect("vm"), AtomicU64::new(0));
    let mut bounds = Vec::new();
    thread::scope(|scope| {
        let operator = scope.spawn(|| {
            for nth in 0..8 {
                let goal = acknowledged.load(SeqCst) + 3 * SEGMENTS;
                eventually("writes go on", || acknowledged.load(SeqCst) > goal);
                let before = acknowledged.load(SeqCst);
                cluster.cli(&format!("snapshot create vm@s{nth}"));
                bounds.push(before..=acknowledged.load(SeqCst) + 1);
            }
        });
        // Each number goes to the next segment, and only after the one before is acknowledged.
        for count in (1..).take_while(|_| !operator.is_finished()) {
            nbd.write(place(count), &u64::to_le_bytes(count)).unwrap();
            acknowledged.store(count, SeqCst);
        }
    });
    for (nth, bounds) in bounds.iter().enumerate() {
        let mut nbd = cluster.connect(&format!("vm@s{nth}"));
        let mut read =
            |count| u64::from_le_bytes(nbd.read(place(count), 8).unwrap().try_into().unwrap());
        let mut counts: Vec<_> = (0..SEGMENTS).map(&mut read).collect();
        counts.sort_unstable();
        let newest = *counts.last().unwrap();
        assert_eq!(counts, Vec::from_iter(newest + 1 - SEGMENTS..=newest), "snapshot {nth}");
        assert!(bounds.contains(&newest), "snapshot {nth} ends at {newest}, not in {bounds:?}");
    }
}

#[test]
fn snapshots_are_read_only_and_a_volume_rolls_back_to_any() {
    let mut cluster = Cluster::dev("");
    let mut volume = Model::blank(&cluster, "vm", 8 * MIB, "");
    let mut empty = snapshot(&cluster, &volume, "empty");
    volume.write(&mut cluster.connect("vm"), 0, 3 * MIB);
    let mut early = snapshot(&cluster, &volume, "early");
    volume.mutate(&cluster);
    let mut late = snapshot(&cluster, &volume, "late");
    volume.mutate(&cluster);
    let list = cluster.cli("snapshot list vm");
    let names: Vec<_> = list.items().iter().map(|snapshot| snapshot["name"].text()).collect();
    assert_eq!(names, ["empty", "early", "late"]);
    cluster.try_cli("snapshot create vm@late").fails_naming(&["late", "exists"]);

    cluster.tool(&format!("nbdinfo --is read-only {}", cluster.uri("vm@early")));
    let mut reader = cluster.connect("vm@early");
    assert_eq!(reader.write(0, b"no"), Err(nbd::EPERM));
    assert_eq!(reader.trim(0, BLOCK), Err(nbd::EPERM));

    let writer = cluster.connect("vm");
    cluster.try_cli("snapshot rollback vm@early --yes").fails_naming(&["gateway-1"]);
    drop(writer);
    for target in [&early, &empty, &late] {
        cluster.await_detached("vm");
        cluster.cli(&format!("snapshot rollback {} --yes", target.name));
        volume = target.named("vm");
        volume.check(&cluster);
        volume.mutate(&cluster);
    }
    early.check_on(&mut reader);

    cluster.cli("snapshot delete vm@early --yes");
    cluster.crash_and_restart();
    for model in [&mut volume, &mut empty, &mut late] {
        model.check(&cluster);
    }
    cluster.try_cli("snapshot rollback vm@early --yes").fails_naming(&["early"]);
}

#[test]
fn generations_of_clones_outlive_their_parents() {
    let mut cluster = Cluster::dev("");
    let mut line = vec![Model::filled(&cluster, "g0", 8 * MIB)];
    for generation in 1..=6 {
        let parent = line.last_mut().unwrap();
        let mut child =
            clone(&cluster, &snapshot(&cluster, parent, "s"), &format!("g{generation}"));
        parent.mutate(&cluster);
        child.mutate(&cluster);
        line.push(child);
    }
    line.iter_mut().for_each(|model| model.check(&cluster));
    eventually("the space is counted", || {
        cluster.status()["raw_used_bytes"].number() >= 3 * 8 * MIB
    });
    assert!(cluster.status()["raw_used_bytes"].number() < 3 * 7 * 8 * MIB, "clones were copied");

    let load = Load::start(&cluster, line.pop().unwrap());
    cluster.cli("snapshot delete g5@s --yes");
    let mut middle = line.remove(3);
    line.iter().for_each(|parent| delete(&cluster, parent));
    let mut last = load.finish(&cluster);
    cluster.crash_and_restart();
    for model in [&mut middle, &mut last] {
        model.check(&cluster);
        delete(&cluster, model);
    }
    eventually("all space is back", || cluster.cli("status")["raw_used_bytes"] == 0);
}

#[test]
fn deleting_a_snapshot_or_a_parent_frees_what_only_it_held() {
    let cluster = Cluster::dev("");
    let await_copies_of = |least: u64, most: u64| {
        eventually(&format!("the disks hold {least} to {most} MiB, three times"), || {
            (least..=most).contains(&(cluster.status()["raw_used_bytes"].number() / 3 / MIB))
        });
    };
    let mut parent = Model::filled(&cluster, "parent", 32 * MIB);
    snapshot(&cluster, &parent, "first");
    parent.write(&mut cluster.connect("parent"), 0, 32 * MIB);
    let mut child = clone(&cluster, &snapshot(&cluster, &parent, "second"), "child");
    parent.write(&mut cluster.connect("parent"), 0, 32 * MIB);
    await_copies_of(96, 128);
    cluster.cli("snapshot delete parent@first --yes");
    await_copies_of(64, 88);
    delete(&cluster, &parent);
    await_copies_of(32, 56);
    child.check(&cluster);
}

#[test]
fn huge_volumes_cost_what_was_written_to_them() {
    const SEGMENTS: u64 = 300;
    let cluster = Cluster::dev("--masters 1 --blockservers 1 --chunkservers 3");
    cluster.cli("volume create empty --size 1P");
    cluster.cli("volume create vm --size 64T --stripe-width 1");
    let mut nbd = cluster.connect("vm");
    let place = |segment: u64| segment << 35;
    for segment in 0..SEGMENTS {
        nbd.send(nbd::WRITE, 0, place(segment), 8, &segment.to_le_bytes()).unwrap();
    }
    (0..SEGMENTS).for_each(|_| assert!(nbd.receive().unwrap().1.is_ok()));
    cluster.cli("snapshot create vm@s");
    nbd.write(place(7), b"changed!").unwrap();
    assert_eq!(cluster.cli("volume clone vm@s copy")["cloned_from"], "vm@s");

    let list = cluster.cli("volume list");
    let listed = list.items().iter().map(|it| (it["name"].text(), it["segments"].items().len()));
    let written = to_usize(SEGMENTS);
    assert!(listed.eq([("copy", written), ("demo", 4), ("empty", 0), ("vm", written)]), "{list}");

    cluster.cli("snapshot delete vm@s --yes");
    cluster.cli("snapshot create vm@s");
    let copy = cluster.cli("volume info copy");
    assert!(copy["cloned_from"].is_null() && copy["cloned_from_deleted"] == "vm@s", "{copy}");
    let mut copy = cluster.connect("copy");
    for segment in 0..SEGMENTS {
        assert_eq!(copy.read(place(segment), 8).unwrap(), segment.to_le_bytes());
    }
}

#[test]
fn a_volume_grows_while_in_use_and_never_shrinks() {
    let cluster = Cluster::dev("");
    let mut model =
        Model::blank(&cluster, "vm", 3 * MIB + 512, "--segment-size 16M --stripe-width 1");
    let mut nbd = cluster.connect("vm");
    model.write(&mut nbd, 0, 3 * MIB + 512);
    let mut small = snapshot(&cluster, &model, "small");
    assert_eq!(cluster.cli("volume resize vm --size 20M")["size_bytes"], 20 * MIB);
    model.write(&mut nbd, MIB, MIB);

    // NBD tells a client the size only when it connects.
    model.bytes.resize(to_usize(20 * MIB), 0);
    model.check(&cluster);
    model.write(&mut cluster.connect("vm"), 3 * MIB, 17 * MIB);
    cluster.try_cli("volume resize vm --size 19M").fails_naming(&["shrink"]);
    model.check(&cluster);
    small.check(&cluster);
}
