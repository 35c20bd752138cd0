//! Which disks get a new chunk or replica, and how large the chunk is. No state, no I/O.

use std::collections::{BTreeMap, BTreeSet};

use cairn_protocol::{CHUNK_MAX_BYTES, DiskId};
use fastrand::Rng;

use crate::stored::Shortage;

/// No allocation takes more than this fraction of what is free, unless its minimum is more.
const SHARE_DIVISOR: u64 = 16;
/// The same limit for a GC chunk, which is filled at once and frees more space than it takes.
const GC_SHARE_DIVISOR: u64 = 4;

/// A failure domain, numbered by one leader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Domain(pub usize);

/// A disk that placement may choose. It may be full.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub disk: DiskId,
    pub domain: Domain,
    /// Several domains may share a real one. Replicas then span as many real domains as possible.
    pub actual_domain: Domain,
    /// The longest replica that the disk can take.
    pub room_bytes: u64,
    /// A power of two.
    pub alignment_bytes: u32,
    /// The unit of allocation, a power of two.
    pub extent_bytes: u32,
}

/// What a new chunk or coded group needs.
#[derive(Clone, Copy)]
pub struct PlacementRequest<'a> {
    pub copies: usize,
    pub min_copies: usize,
    pub wanted_bytes: u32,
    pub minimum_bytes: u32,
    pub for_gc: bool,
    /// Disks to use only if the chunk would otherwise lack a replica.
    pub avoid: &'a [u64],
    /// Disks that cannot be written to, so their domains do not count as working.
    pub failing: &'a [u64],
    /// The request is for the shards of a code, which can wait instead of using fallback disks.
    pub is_coded: bool,
}

/// The disks and the size chosen for a new chunk or coded group.
#[derive(Debug, PartialEq, Eq)]
pub struct Placement {
    pub disks: Vec<DiskId>,
    pub capacity_bytes: u32,
    pub alignment_bytes: u32,
}

pub fn count_domains<'a>(disks: impl IntoIterator<Item = &'a Candidate>) -> usize {
    disks.into_iter().map(|disk| disk.domain).collect::<BTreeSet<_>>().len()
}

pub fn sum_by_domain(rooms: impl IntoIterator<Item = (Domain, u64)>) -> BTreeMap<Domain, u64> {
    let mut sums = BTreeMap::new();
    rooms.into_iter().for_each(|(domain, bytes)| *sums.entry(domain).or_default() += bytes);
    sums
}

/// How much data fits with `copies` copies, each in a domain of its own.
pub fn placeable_bytes(rooms: impl IntoIterator<Item = (Domain, u64)>, copies: usize) -> u64 {
    let mut rooms: Vec<u64> = sum_by_domain(rooms).into_values().collect();
    rooms.sort_unstable_by(|a, b| b.cmp(a));
    // The largest domains hold at most one copy each, and the rest must hold the others.
    let limit = |large: usize| rooms.iter().skip(large).sum::<u64>() / (copies - large) as u64;
    (0..copies).map(limit).min().unwrap_or(0)
}

/// Picks a disk at random, with odds in proportion to its free space.
pub fn pick_weighted<'a>(
    disks: impl Iterator<Item = &'a Candidate> + Clone,
    rng: &mut Rng,
) -> Option<&'a Candidate> {
    let total: u64 = disks.clone().map(|disk| disk.room_bytes).sum();
    let mut point = rng.u64(..total.max(1));
    disks.into_iter().find(|disk| {
        let hit = point < disk.room_bytes;
        point = point.saturating_sub(disk.room_bytes);
        hit
    })
}

/// The longest chunk for which `copies` domains each have a disk.
fn longest_bytes(disks: &[&Candidate], copies: usize) -> u64 {
    let mut best = BTreeMap::<Domain, u64>::new();
    for disk in disks {
        let room_bytes = best.entry(disk.domain).or_default();
        *room_bytes = disk.room_bytes.max(*room_bytes);
    }
    let mut rooms: Vec<u64> = best.into_values().collect();
    rooms.sort_unstable();
    rooms.into_iter().nth_back(copies - 1).unwrap_or(0)
}

fn try_place(
    disks: &[&Candidate],
    copies: usize,
    request: &PlacementRequest,
    rng: &mut Rng,
) -> Option<Placement> {
    let step = u64::from(disks.iter().map(|disk| disk.alignment_bytes).max()?);
    let free_bytes = placeable_bytes(disks.iter().map(|d| (d.domain, d.room_bytes)), copies);
    let least = u64::from(request.minimum_bytes.max(1)).next_multiple_of(step);
    let most = longest_bytes(disks, copies).min(CHUNK_MAX_BYTES.into()) / step * step;
    // Disks give whole extents, so a chunk that ends within one would waste the rest.
    let extent = u64::from(disks.iter().map(|disk| disk.extent_bytes).min()?).max(step);
    let divisor = if request.for_gc { GC_SHARE_DIVISOR } else { SHARE_DIVISOR };
    let fair = u64::from(request.wanted_bytes).min(free_bytes / divisor).next_multiple_of(extent);
    let capacity_bytes = fair.min(most).max(least);
    if capacity_bytes > most {
        return None;
    }
    let mut chosen: Vec<&Candidate> = Vec::new();
    while chosen.len() < copies {
        let open = disks.iter().copied().filter(|disk| {
            disk.room_bytes >= capacity_bytes && chosen.iter().all(|c| c.domain != disk.domain)
        });
        let preferred = open.clone().filter(|disk| !request.avoid.contains(&disk.disk.0));
        let is_apart = |d: &&Candidate| chosen.iter().all(|c| c.actual_domain != d.actual_domain);
        let disk = pick_weighted(preferred.clone().filter(is_apart), rng)
            .or_else(|| pick_weighted(open.clone().filter(is_apart), rng))
            .or_else(|| pick_weighted(preferred, rng))
            .or_else(|| pick_weighted(open, rng))?;
        chosen.push(disk);
    }
    Some(Placement {
        disks: chosen.iter().map(|disk| disk.disk).collect(),
        capacity_bytes: capacity_bytes.try_into().ok()?,
        alignment_bytes: chosen.iter().map(|disk| disk.alignment_bytes).max()?,
    })
}

/// The number of copies depends on how many domains work, never on how full or slow they are.
pub fn plan(
    disks: &[Candidate],
    request: &PlacementRequest,
    rng: &mut Rng,
) -> Result<Placement, Shortage> {
    let fewest = request.min_copies.min(request.copies);
    if count_domains(disks) < fewest {
        return Err(Shortage::Domains);
    }
    let all: Vec<_> = disks.iter().collect();
    let working: Vec<_> = disks.iter().filter(|d| !request.failing.contains(&d.disk.0)).collect();
    let mut preferred = working.clone();
    preferred.retain(|d| !request.avoid.contains(&d.disk.0));
    let copies = count_domains(working.iter().copied()).clamp(fewest, request.copies);
    let domains_spanned = |disks: &[&Candidate]| {
        disks.iter().map(|disk| disk.actual_domain).collect::<BTreeSet<_>>().len().min(copies)
    };
    if domains_spanned(&preferred) < domains_spanned(&working) {
        preferred.clear();
    }
    let choices = [preferred, working, all];
    choices.iter().find_map(|disks| try_place(disks, copies, request, rng)).ok_or(Shortage::Space)
}
