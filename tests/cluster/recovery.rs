//! Segment recovery after blackouts in which the last writes are torn or damaged, and replicas stay
//! away.

use std::{thread, time::Duration};

use crate::harness::{
    BLOCK, Cluster, Disk, MIB, Model, Nbd, assert_same, eventually, nbd, to_usize,
};

const NODES: [&str; 3] = ["chunkserver-1", "chunkserver-2", "chunkserver-3"];

/// A cluster with one volume, its model and a connection to it.
struct Setup {
    cluster: Cluster,
    model: Model,
    nbd: Nbd,
}

impl Setup {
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
        self.cluster.pause("master-1");
        thread::sleep(Duration::from_secs(1));
        NODES.map(|node| self.image_of(node))
    }

    #[track_caller]
    fn await_problem(&self, words: &[&str]) {
        let has_words = |text: &str| words.iter().all(|word| text.contains(word));
        eventually("the status says what the segment waits for", || {
            let problems = self.cluster.cli_retry("status")["problems"].clone();
            problems.as_array().into_iter().flatten().any(|it| has_words(&it.to_string()))
        });
        let owners = self.cluster.names("blockserver");
        assert!(owners.iter().any(|name| self.cluster.log(name).lines().any(has_words)));
    }
}

#[test]
fn a_write_that_only_a_dead_node_has_intact_is_waited_for() {
    let mut setup = Setup::new();
    setup.write_and_black_out(0..1);
    for node in &NODES[..2] {
        let disk = setup.cluster.disk(node);
        // The trailer's first bytes, without which no scan finds the unit.
        disk.overwrite(disk.place_of(setup.block(0)) + BLOCK, b"rot!");
    }
    setup.boot_without(&NODES[2..]);
    setup.await_problem(&["damaged", "of chunkserver-3 (down)", "volume accept-loss"]);
    setup.cluster.restart(NODES[2]);
    setup.model.check(&setup.cluster);
}

#[test]
fn one_disk_that_lost_a_write_does_not_decide_the_tail_alone() {
    let mut setup = Setup::new();
    let [before, ..] = setup.quiet_images();
    setup.write_and_black_out(0..1);
    before.copy_to(&setup.cluster.disk(NODES[0]));
    setup.boot_without(&NODES[1..]);
    setup.cluster.cli("metadata recover --force --yes");
    setup.await_problem(&["restarted", "of chunkserver-2 (down)", "of chunkserver-3 (down)"]);
    setup.cluster.restart(NODES[1]);
    setup.model.check(&setup.cluster);
}

#[test]
fn a_disk_that_is_missing_from_its_node_is_waited_for() {
    let mut setup = Setup::new();
    setup.write_and_black_out(0..1);
    NODES[..2].iter().for_each(|node| setup.cluster.disk(node).corrupt(&[setup.block(0)]));
    let pulled = setup.image_of(NODES[2]);
    setup.cluster.disk(NODES[2]).wipe();
    setup.boot_without(&[]);
    setup.await_problem(&["of chunkserver-3 (missing or retired)", "volume accept-loss"]);
    setup.cluster.kill(NODES[2]);
    pulled.copy_to(&setup.cluster.disk(NODES[2]));
    setup.cluster.restart(NODES[2]);
    setup.model.check(&setup.cluster);
}

/// The second of three writes is damaged on two nodes, and the third node is dead.
fn waiting_setup(damage: impl Fn(&Disk, &[u8])) -> Setup {
    let mut setup = Setup::new();
    setup.write_and_black_out(1..4);
    NODES[..2].iter().for_each(|node| damage(&setup.cluster.disk(node), setup.block(2)));
    setup.boot_without(&NODES[2..]);
    setup.await_problem(&["damaged", "of chunkserver-3 (down)"]);
    setup
}

#[test]
fn accepting_the_loss_ends_the_wait_and_costs_only_the_damaged_write() {
    for length in [1, 8192] {
        let mut setup = waiting_setup(|disk, block| {
            disk.overwrite(disk.place_of(block), &vec![!block[0]; length]);
        });
        setup.cluster.try_cli("volume accept-loss vm").fails_naming(&["last writes", "--yes"]);
        setup.cluster.cli("volume accept-loss vm --yes");
        setup.model.bytes[Model::span(2 * BLOCK, BLOCK)].fill(0);
        setup.model.check(&setup.cluster);
        setup.model.mutate(&setup.cluster);
        setup.model.check(&setup.cluster);
    }
}

#[test]
fn removing_the_node_ends_the_wait_once_its_cost_is_accepted() {
    const REMOVE: &str = "node remove chunkserver-3 --force --yes";
    let mut setup = waiting_setup(|disk, block| disk.corrupt(&[block]));
    setup.cluster.try_cli(REMOVE).fails_naming(&["--accept-loss vm"]);
    setup.cluster.cli(&format!("{REMOVE} --accept-loss vm"));
    let mut nbd = setup.cluster.connect("vm");
    assert_eq!(nbd.read(2 * BLOCK, BLOCK).err(), Some(nbd::EIO));
    setup.model.write(&mut nbd, 2 * BLOCK, BLOCK);
    setup.model.check_on(&mut nbd);
}

#[test]
fn units_that_are_damaged_on_every_copy_fail_alone() {
    let mut setup = Setup::new();
    setup.write_and_black_out(1..5);
    for node in NODES {
        let disk = setup.cluster.disk(node);
        disk.overwrite(disk.place_of(setup.block(2)), &[0; 512]);
        disk.corrupt(&[setup.block(4)]);
    }
    setup.boot_without(&[]);
    let mut nbd = setup.cluster.connect("vm");
    assert_same("a later write", &nbd.read(3 * BLOCK, BLOCK).unwrap(), setup.block(3));
    for block in [2, 4] {
        assert_eq!(nbd.read(block * BLOCK, BLOCK).err(), Some(nbd::EIO), "block {block}");
        setup.model.write(&mut nbd, block * BLOCK, BLOCK);
    }
    setup.model.check_on(&mut nbd);
}

/// Reverts the disks to `images`, except for the first `lengths` bytes of the append of block 1.
fn keep_only(setup: &Setup, images: &[Disk], lengths: &[u64]) {
    for ((node, image), &length) in NODES.iter().zip(images).zip(lengths) {
        let disk = setup.cluster.disk(node);
        let at = disk.place_of(setup.block(1));
        image.overwrite(at, &disk.read(at, length));
        image.copy_to(&disk);
    }
}

#[test]
fn a_write_that_is_torn_on_both_survivors_needs_no_operator() {
    let mut setup = Setup::new();
    let images = setup.quiet_images();
    setup.model.write(&mut setup.nbd, BLOCK, 4 * BLOCK);
    setup.write_and_black_out(0..0);
    // As if the power had failed in the midst of that write.
    keep_only(&setup, &images, &[2 * BLOCK, 3 * BLOCK + 512]);
    setup.model.bytes[to_usize(BLOCK)..].fill(0);
    setup.boot_without(&NODES[2..]);
    setup.model.check(&setup.cluster);
}

#[test]
fn a_write_is_found_beyond_the_end_that_the_journals_have() {
    let mut setup = Setup::new();
    let images = setup.quiet_images();
    setup.write_and_black_out(1..2);
    keep_only(&setup, &images, &[2 * BLOCK; 3]);
    setup.boot_without(&[]);
    setup.model.check(&setup.cluster);
}
