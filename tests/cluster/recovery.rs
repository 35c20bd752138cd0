//! Segment recovery after blackouts in which the last writes are torn or damaged, and replicas stay
//! away.

use std::{thread, time::Duration};

use crate::harness::{BLOCK, Cluster, Disk, MIB, Model, Nbd, assert_same, eventually, index, nbd};

const NODES: [&str; 3] = ["chunkserver-1", "chunkserver-2", "chunkserver-3"];

/// A cluster with one volume, its model and a connection to it.
struct Scene {
    cluster: Cluster,
    model: Model,
    nbd: Nbd,
}

impl Scene {
    /// A volume with one block written, in a chunk that stays open.
    fn new() -> Self {
        let mut cluster = Cluster::dev("--masters 1 --chunkservers 3");
        for name in cluster.names("blockserver") {
            cluster.configure(&name, "blockserver", "late_replica_wait", "0s");
            cluster.configure(&name, "blockserver", "idle_after", "1h");
            cluster.configure(&name, "blockserver", "slow_replica_after", "20s");
        }
        cluster.crash_and_restart();
        cluster.await_health("ok");
        let mut model = Model::blank(&cluster, "vm", MIB, "");
        let mut nbd = cluster.connect("vm");
        model.write(&mut nbd, 0, BLOCK);
        Self { cluster, model, nbd }
    }

    /// Writes these blocks, one request each, and kills every daemon at once.
    fn write_and_black_out(&mut self, blocks: std::ops::Range<u64>) {
        blocks.for_each(|block| self.model.write(&mut self.nbd, block * BLOCK, BLOCK));
        self.cluster.kill_all(&self.cluster.names(""));
    }

    fn boot_without(&mut self, absent: &[&str]) {
        let names = self.cluster.names("");
        let present = names.iter().filter(|name| !absent.contains(&name.as_str()));
        present.for_each(|name| self.cluster.restart(name));
    }

    fn block(&self, block: u64) -> &[u8] {
        &self.model.bytes[Model::span(block * BLOCK, BLOCK)]
    }

    fn image_of(&self, node: &str) -> Disk {
        let image = self.cluster.new_disk(&format!("{node}.image"));
        self.cluster.disk(node).copy_to(&image);
        image
    }

    /// Clones the disks, once their journals record where the chunk ends. The master stays paused
    /// from now on, so that it cannot learn that the clones are stale.
    fn quiet_images(&self) -> [Disk; 3] {
        self.cluster.freeze("master-1");
        thread::sleep(Duration::from_secs(1));
        NODES.map(|node| self.image_of(node))
    }

    #[track_caller]
    fn await_problem(&self, words: &[&str]) {
        let has_words = |text: &str| words.iter().all(|word| text.contains(word));
        eventually("the status says what the segment waits for", || {
            let problems = self.cluster.ask("status")["problems"].clone();
            problems.as_array().into_iter().flatten().any(|it| has_words(&it.to_string()))
        });
        let owners = self.cluster.names("blockserver");
        assert!(owners.iter().any(|name| self.cluster.log(name).lines().any(has_words)));
    }
}

#[test]
fn a_write_that_only_a_dead_node_has_intact_is_waited_for() {
    let mut scene = Scene::new();
    scene.write_and_black_out(0..1);
    for node in &NODES[..2] {
        let disk = scene.cluster.disk(node);
        // The trailer's first bytes, without which no scan finds the unit.
        disk.overwrite(disk.place_of(scene.block(0)) + BLOCK, b"rot!");
    }
    scene.boot_without(&NODES[2..]);
    scene.await_problem(&["damaged", "of chunkserver-3 (down)", "volume accept-loss"]);
    scene.cluster.restart(NODES[2]);
    scene.model.check(&scene.cluster);
}

#[test]
fn one_disk_that_lost_a_write_is_not_believed_alone() {
    let mut scene = Scene::new();
    let [before, ..] = scene.quiet_images();
    scene.write_and_black_out(0..1);
    before.copy_to(&scene.cluster.disk(NODES[0]));
    scene.boot_without(&NODES[1..]);
    scene.cluster.cli("metadata recover --force --yes");
    scene.await_problem(&["restarted", "of chunkserver-2 (down)", "of chunkserver-3 (down)"]);
    scene.cluster.restart(NODES[1]);
    scene.model.check(&scene.cluster);
}

#[test]
fn a_disk_that_is_missing_from_its_node_is_waited_for() {
    let mut scene = Scene::new();
    scene.write_and_black_out(0..1);
    NODES[..2].iter().for_each(|node| scene.cluster.disk(node).corrupt(&[scene.block(0)]));
    let pulled = scene.image_of(NODES[2]);
    scene.cluster.disk(NODES[2]).wipe();
    scene.boot_without(&[]);
    scene.await_problem(&["of chunkserver-3 (missing or retired)", "volume accept-loss"]);
    scene.cluster.kill(NODES[2]);
    pulled.copy_to(&scene.cluster.disk(NODES[2]));
    scene.cluster.restart(NODES[2]);
    scene.model.check(&scene.cluster);
}

/// The second of three writes is damaged on two nodes, and the third node is dead.
fn waiting_scene(damage: impl Fn(&Disk, &[u8])) -> Scene {
    let mut scene = Scene::new();
    scene.write_and_black_out(1..4);
    NODES[..2].iter().for_each(|node| damage(&scene.cluster.disk(node), scene.block(2)));
    scene.boot_without(&NODES[2..]);
    scene.await_problem(&["damaged", "of chunkserver-3 (down)"]);
    scene
}

#[test]
fn accepting_the_loss_ends_the_wait_and_costs_only_the_damaged_write() {
    for length in [1, 8192] {
        let mut scene = waiting_scene(|disk, block| {
            disk.overwrite(disk.place_of(block), &vec![!block[0]; length]);
        });
        scene.cluster.try_cli("volume accept-loss vm").fails_naming(&["last writes", "--yes"]);
        scene.cluster.cli("volume accept-loss vm --yes");
        scene.model.bytes[Model::span(2 * BLOCK, BLOCK)].fill(0);
        scene.model.check(&scene.cluster);
        scene.model.scribble(&scene.cluster);
        scene.model.check(&scene.cluster);
    }
}

#[test]
fn removing_the_node_ends_the_wait_once_its_cost_is_accepted() {
    const REMOVE: &str = "node remove chunkserver-3 --force --yes";
    let mut scene = waiting_scene(|disk, block| disk.corrupt(&[block]));
    scene.cluster.try_cli(REMOVE).fails_naming(&["--accept-loss vm"]);
    scene.cluster.cli(&format!("{REMOVE} --accept-loss vm"));
    let mut nbd = scene.cluster.connect("vm");
    assert_eq!(nbd.read(2 * BLOCK, BLOCK).err(), Some(nbd::EIO));
    scene.model.write(&mut nbd, 2 * BLOCK, BLOCK);
    scene.model.check_on(&mut nbd);
}

#[test]
fn units_that_are_damaged_on_every_copy_fail_alone() {
    let mut scene = Scene::new();
    scene.write_and_black_out(1..5);
    for node in NODES {
        let disk = scene.cluster.disk(node);
        disk.overwrite(disk.place_of(scene.block(2)), &[0; 512]);
        disk.corrupt(&[scene.block(4)]);
    }
    scene.boot_without(&[]);
    let mut nbd = scene.cluster.connect("vm");
    assert_same("a later write", &nbd.read(3 * BLOCK, BLOCK).unwrap(), scene.block(3));
    for block in [2, 4] {
        assert_eq!(nbd.read(block * BLOCK, BLOCK).err(), Some(nbd::EIO), "block {block}");
        scene.model.write(&mut nbd, block * BLOCK, BLOCK);
    }
    scene.model.check_on(&mut nbd);
}

/// Reverts the disks to `images`, except for the first `lengths` bytes of the append of block 1.
fn keep_only(scene: &Scene, images: &[Disk], lengths: &[u64]) {
    for ((node, image), &length) in NODES.iter().zip(images).zip(lengths) {
        let disk = scene.cluster.disk(node);
        let at = disk.place_of(scene.block(1));
        image.overwrite(at, &disk.read(at, length));
        image.copy_to(&disk);
    }
}

#[test]
fn a_write_that_is_torn_on_both_survivors_needs_no_operator() {
    let mut scene = Scene::new();
    let images = scene.quiet_images();
    scene.model.write(&mut scene.nbd, BLOCK, 4 * BLOCK);
    scene.write_and_black_out(0..0);
    // As if the power had failed in the midst of that write.
    keep_only(&scene, &images, &[2 * BLOCK, 3 * BLOCK + 512]);
    scene.model.bytes[index(BLOCK)..].fill(0);
    scene.boot_without(&NODES[2..]);
    scene.model.check(&scene.cluster);
}

#[test]
fn a_write_is_found_beyond_the_end_that_the_journals_have() {
    let mut scene = Scene::new();
    let images = scene.quiet_images();
    scene.write_and_black_out(1..2);
    keep_only(&scene, &images, &[2 * BLOCK; 3]);
    scene.boot_without(&[]);
    scene.model.check(&scene.cluster);
}
