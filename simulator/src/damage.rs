//! Disk faults, limited to the data that the plan's `Damage` allows them to destroy.

use std::{cmp::Reverse, collections::BTreeMap, rc::Rc, time::Duration};

use cairn_protocol::{
    BLOCK_BYTES, ChunkId, crc32c,
    unit::{Trailer, UNIT_ALIGN},
};
use cairn_reactor::{sim::SimDisk, sleep};
use fastrand::Rng;

use crate::{
    cluster::{Cluster, Node, SPARE_DISK},
    injection::Injection,
    plan::{Damage, pick},
    stale::image_of,
    stats::{Activity, Fault},
    world::Violation,
};

const SECTOR_BYTES: usize = 512;

/// Corrupts about one in `one_in` of the sectors that have been written, metadata included.
pub fn rot(disk: &SimDisk, one_in: usize, rng: &mut Rng) {
    let ranges = disk.written_ranges();
    let mut sectors = ranges.into_iter().flat_map(|range| range.step_by(SECTOR_BYTES));
    while let Some(offset) = sectors.nth(rng.usize(..2 * one_in)) {
        disk.corrupt(offset + rng.u64(..SECTOR_BYTES as u64 - 16), rng.usize(1..=16));
    }
}

/// A trailer on a disk, whether or not its chunk still exists.
struct FoundTrailer {
    chunk: ChunkId,
    /// Where the trailer is, in its chunk and on the disk.
    within_bytes: usize,
    at: u64,
    acknowledged_bytes: usize,
}

/// Finds trailers by scanning the raw disk, without its metadata. The newest come first.
fn trailers(disk: &SimDisk) -> Vec<FoundTrailer> {
    /// Bytes 42 and 43: the magic number and the version. Byte 41 is the kind, of which 4 is parity.
    const MARK: [u8; 2] = [0xca, 1];
    let mut found = Vec::new();
    for range in disk.written_ranges() {
        let bytes = disk.peek(range.start, range.clone().count());
        let places = (range.start..).zip(bytes.windows(size_of::<Trailer>()));
        for (at, place) in places.step_by(UNIT_ALIGN as usize) {
            if place[42..44] == MARK && place[40] <= 2 && matches!(place[41], 1..=3 | 5) {
                let trailer = Trailer::of(&[&[0; BLOCK_BYTES], place].concat());
                let within_bytes = trailer.offset_bytes as usize + BLOCK_BYTES;
                let acknowledged_bytes = trailer.acknowledged_bytes() as usize;
                let chunk = trailer.chunk;
                found.push(FoundTrailer { chunk, within_bytes, at, acknowledged_bytes });
            }
        }
    }
    found.sort_by_key(|it| Reverse((it.chunk, it.within_bytes)));
    found
}

fn damage_at(disk: &SimDisk, at: u64, unreadable: bool) {
    if unreadable { disk.make_unreadable(at) } else { disk.corrupt(at, 4) }
}

/// Destroys both directories of one of the last records in a disk's write-ahead area, if it has
/// any. The very last is made unreadable, since other damage to it would look like a torn write.
fn destroy_a_record(disk: &SimDisk, rng: &mut Rng) -> bool {
    let sectors = disk.written_ranges().into_iter().flat_map(|range| range.step_by(SECTOR_BYTES));
    let mut by_mount = BTreeMap::<u64, BTreeMap<u64, Vec<u64>>>::new();
    for (at, head) in sectors.map(|at| (at, disk.peek(at, 32))).filter(|it| it.1[4..8] == *b"USSW")
    {
        let field = |at: usize| u64::from_le_bytes(*head[at..].first_chunk().expect("it is long"));
        let (nonce, position) = (field(16), field(24));
        by_mount.entry(nonce).or_default().entry(position).or_default().push(at);
    }
    // Only the journal says which mount was the last.
    for records in by_mount.values().take(8) {
        let from_last = rng.usize(..records.len().min(4));
        let copies = records.values().nth_back(from_last).expect("it was counted");
        copies.iter().for_each(|&at| damage_at(disk, at, from_last == 0));
    }
    !by_mount.is_empty()
}

/// Damages the last few trailers of a disk's newest chunks, which hides those chunks' lengths, or
/// else a record of the write-ahead area, which hides whole appends.
pub fn damage_tails(disk: &SimDisk, rng: &mut Rng) {
    if rng.bool() && destroy_a_record(disk, rng) {
        return;
    }
    let unreadable = rng.u8(..4) == 0;
    // A disk with a great many bad sectors is rightly retired.
    let (chunks, units) = if unreadable { (8, 1) } else { (usize::MAX, 4) };
    for chunk in trailers(disk).chunk_by(|a, b| a.chunk == b.chunk).take(chunks) {
        for last in chunk.iter().take(rng.usize(1..=units)) {
            damage_at(disk, last.at, unreadable);
        }
    }
}

/// Damages one of the last units in each of the newest few chunks, on every disk that has the unit.
/// A unit loses a whole sector only if a later append records it as acknowledged, since otherwise
/// the damage would look like a write torn by a power cut.
pub fn damage_every_replica(cluster: &Cluster, rng: &mut Rng) -> bool {
    let disks: Vec<_> = cluster.stores().flat_map(Node::disks).collect();
    let found: Vec<_> = disks.iter().map(trailers).collect();
    let Some(some) = rng.choice(&found).filter(|some| !some.is_empty()) else { return false };
    for chunk in some.chunk_by(|a, b| a.chunk == b.chunk).take(4) {
        let victim = &chunk[rng.usize(..chunk.len().min(6))];
        let whole_sector = chunk[0].acknowledged_bytes > victim.within_bytes && rng.bool();
        let is_copy =
            |it: &&FoundTrailer| (it.chunk, it.within_bytes) == (victim.chunk, victim.within_bytes);
        for (disk, found) in disks.iter().zip(&found) {
            for &FoundTrailer { at, .. } in found.iter().filter(is_copy) {
                match whole_sector {
                    true => disk.corrupt(at - at % SECTOR_BYTES as u64, SECTOR_BYTES),
                    false => disk.corrupt(at - 32 + rng.u64(..64), rng.usize(1..=16)),
                }
            }
        }
    }
    true
}

/// Lets appends reach only `node`, cuts the other nodes' power, and damages `node`'s last appends.
async fn damage_lone_tails(cluster: &Rc<Cluster>, node: &Node, span: Duration, rng: &mut Rng) {
    let (world, sim) = (&cluster.world, &cluster.world.sim);
    let is_cut = |other: &&Node| other.index != node.index && world.plan.may_crash(other.index);
    let others = || cluster.nodes.iter().filter(is_cut);
    let links = || cluster.blockservers().flat_map(|from| others().map(move |to| (from, to)));
    let links = || links().filter(|(_, to)| !to.paths.is_empty());
    links().for_each(|(from, to)| sim.partition(&from.host, &to.host));
    world.burst.notify_all();
    sleep(Duration::from_millis(20)).await;
    others().for_each(|other| other.host.power_cut());
    links().for_each(|(from, to)| sim.heal(&from.host, &to.host));
    sleep(span).await;
    node.disks().iter().for_each(|disk| damage_tails(disk, rng));
    others().for_each(|other| cluster.boot(other));
}

/// Damages a few units on every node. Each node is assigned its own pages of a chunk, far enough
/// from the other nodes' pages that no unit is damaged on two nodes.
fn damage_scattered(cluster: &Cluster, unreadable: bool, rng: &mut Rng) {
    const PAGES_APART: usize = 3;
    let nodes = cluster.stores().count();
    for node in cluster.stores() {
        let is_assigned = |it: &FoundTrailer| {
            // All shards of a group use one assignment, so that no row is damaged on two nodes.
            let is_coded = cluster.world.plan.redundancies.len() > 1;
            let shift = if is_coded { 0 } else { it.chunk.0.to_le_bytes()[0] };
            let page = it.within_bytes / BLOCK_BYTES + usize::from(shift);
            page % (PAGES_APART * nodes) == PAGES_APART * node.index
        };
        for disk in node.disks() {
            let assigned = trailers(&disk).into_iter().filter(is_assigned).filter(|_| rng.bool());
            let count = if unreadable { 3 } else { 20 };
            assigned.take(count).for_each(|it| damage_at(&disk, it.at, unreadable));
        }
    }
}

/// A node must refuse a disk of a later format, name its version and leave it unchanged (safety
/// rule 16).
pub async fn check_newer_format(cluster: &Rc<Cluster>, node: &Node) -> Result<(), Violation> {
    const SUPERBLOCKS_AT: [u64; 2] = [0, 128 << 10];
    const NEWER: u32 = 9999;
    node.kill();
    let disk = &node.disks()[0];
    let original = disk.peek(0, SECTOR_BYTES);
    let mut newer = original.clone();
    newer[8..12].copy_from_slice(&NEWER.to_le_bytes());
    let (covered, crc) = newer.split_at_mut(SECTOR_BYTES - 4);
    crc.copy_from_slice(&crc32c(covered).to_le_bytes());
    SUPERBLOCKS_AT.into_iter().for_each(|at| disk.poke(at, &newer));

    let before = image_of(disk);
    let refusal = cluster.start_error(node).await;
    if !refusal.as_ref().is_some_and(|why| why.contains(&format!("version {NEWER}")))
        || image_of(disk) != before
    {
        let what = format!("{} used a disk of a newer format; it said {refusal:?}", node.name);
        return Err(Violation::Data(what));
    }
    SUPERBLOCKS_AT.into_iter().for_each(|at| disk.poke(at, &original));
    cluster.boot(node);
    cluster.world.count(Activity::NewerFormatRefused);
    Ok(())
}

/// Returns `None` if the plan leaves the fault no target.
pub async fn inject(injection: &mut Injection, cluster: &Rc<Cluster>) -> Option<()> {
    let (fault, damage) = (injection.fault, cluster.world.plan.damage);
    if damage == Damage::Scattered && matches!(fault, Fault::Rot | Fault::BadSector) {
        injection.record("every node");
        damage_scattered(cluster, fault == Fault::BadSector, &mut injection.rng);
        return Some(());
    }
    let is_exposed = |node: &&Node| match (fault, damage) {
        (Fault::SlowDisk, _) => true,
        (_, Damage::OneNode(victim)) => node.index == victim,
        (Fault::Rot | Fault::BadSector | Fault::Misdirection, Damage::RottenDisks) => true,
        (Fault::DiskErrors | Fault::LostDisk | Fault::AbsentDisk, Damage::LostDisks) => true,
        _ => false,
    };
    let node = injection.choose(cluster.stores().filter(is_exposed))?;
    let (rng, span) = (&mut injection.rng, injection.span);
    let disk = &rng.choice(node.disks())?;
    node.is_damaged.update(|is_damaged| is_damaged || fault != Fault::SlowDisk);
    match fault {
        Fault::SlowDisk => {
            disk.set_slowdown(pick(rng, &[10, 100, 2000]));
            sleep(span).await;
            disk.set_slowdown(1);
        }
        Fault::Rot if damage == Damage::RottenDisks => {
            let one_in = pick(rng, &[20, 60, 200]);
            cluster.stores().for_each(|node| node.is_damaged.set(true));
            cluster.stores().flat_map(Node::disks).for_each(|d| rot(&d, one_in, rng));
        }
        Fault::Rot if rng.u8(..3) == 0 => damage_lone_tails(cluster, node, span, rng).await,
        Fault::Rot => rot(disk, pick(rng, &[30, 200, 1000]), rng),
        Fault::BadSector if damage == Damage::RottenDisks => {
            for disk in cluster.stores().flat_map(Node::disks) {
                trailers(&disk).iter().take(4).for_each(|unit| disk.make_unreadable(unit.at));
            }
        }
        // Damages tails that nobody has read yet, as after a power cut.
        Fault::BadSector if rng.bool() => {
            node.host.power_cut();
            damage_tails(disk, rng);
            cluster.boot(node);
        }
        Fault::BadSector => {
            for range in rng.choose_multiple(disk.written_ranges(), 4) {
                disk.make_unreadable(rng.u64(range));
            }
        }
        Fault::Misdirection => {
            disk.misdirect_next_write(None);
            sleep(span).await;
            disk.heal();
        }
        Fault::DiskErrors => {
            let probability = pick(rng, &[0.02, 0.3, 1.0]);
            match rng.u8(..4) {
                0 => disk.fail_writes(probability),
                1 => disk.fail_flushes(probability),
                _ => disk.fail_reads(probability),
            }
            sleep(span).await;
            // A retired disk is tried again only when its daemon restarts.
            node.kill();
            disk.heal();
            cluster.boot(node);
        }
        Fault::AbsentDisk if rng.bool() => {
            let mut others = node.paths.clone();
            others.remove(rng.usize(..others.len()));
            node.set_disks(others)?;
            sleep(span).await;
            node.set_disks(node.paths.clone())?;
        }
        // The disk returns with replicas that have since been sealed shorter, moved or deleted.
        Fault::AbsentDisk => {
            let path = rng.choice(&node.paths)?;
            for _ in 0..2 {
                cluster.swap_disks(node, path, SPARE_DISK.as_ref());
                sleep(span).await;
            }
        }
        _ => {
            let others = cluster.stores().filter(|_| damage == Damage::LostDisks && rng.bool());
            others.for_each(|other| cluster.replace_disks(other, &other.disks()));
            cluster.replace_disks(node, std::slice::from_ref(disk));
        }
    }
    Some(())
}
