//! How much free space disks have, and who may use their reserve.

use std::collections::BTreeSet;

use cairn_protocol::{CHUNK_MAX_BYTES, DiskId};
use fastrand::Rng;

use super::{
    ChunkTable,
    disks::{DiskStatus, DiskTracker},
    headroom::{self, Headroom},
    placement::{self, Candidate, Placement, PlacementRequest, pick_weighted, placeable_bytes},
    replica::Presence,
};
use crate::{
    Settings,
    stored::{self, Shortage},
};

/// In a large cluster, placement chooses among this many random disks for each replica.
const SAMPLE_PER_COPY: usize = 8;

/// What space is requested for. Each tier may go deeper into a disk's reserve than the one before,
/// so that GC leaves room for trims, and trims leave room for the checkpoints that free chunks
/// (safety rule 13).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReserveTier {
    Ordinary,
    Gc,
    Trim,
    Essential,
}

impl ReserveTier {
    /// What must stay free on a disk of this size.
    pub fn keep_bytes(self, settings: &Settings, capacity_bytes: u64) -> u64 {
        let floor_bytes = settings.reserve_floor_bytes.min(capacity_bytes / 8);
        let reserve_bytes =
            (capacity_bytes / 1000 * settings.reserve_permille.min(500)).max(floor_bytes);
        match self {
            Self::Ordinary => reserve_bytes,
            Self::Gc => reserve_bytes / 2,
            Self::Trim => reserve_bytes / 8,
            Self::Essential => 0,
        }
    }
}

/// The space available to users' writes, counted in one copy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capacity {
    pub usable_bytes: u64,
    pub free_bytes: u64,
}

impl Capacity {
    pub fn free_permille(self) -> u32 {
        let permille = (u128::from(self.free_bytes) * 1000).checked_div(self.usable_bytes.into());
        permille.and_then(|permille| permille.try_into().ok()).unwrap_or(1000)
    }
}

/// Read access to the disks' space: the cluster's capacity, and the disks for new replicas.
pub struct Space<'a> {
    pub(super) settings: &'a Settings,
    pub(super) chunks: &'a ChunkTable,
    pub(super) disks: &'a DiskTracker,
}

impl Space<'_> {
    fn usable_bytes_of(&self, disk: &stored::Disk, tier: ReserveTier) -> u64 {
        let keep_bytes = tier.keep_bytes(self.settings, disk.capacity_bytes);
        (disk.capacity_bytes - keep_bytes)
            .saturating_sub(self.disks.set_aside_bytes(DiskId(disk.id)))
    }

    pub fn candidate(&self, id: DiskId, tier: ReserveTier) -> Option<Candidate> {
        let (disk, tracked) = (self.chunks.disk(id)?, self.disks.by_id.get(&id)?);
        // The disk's own figure also covers replicas that no chunk accounts for.
        let taken_bytes = (disk.reserved_bytes + tracked.unlisted_bytes).max(tracked.used_bytes);
        let room_bytes = self.usable_bytes_of(&disk.record, tier).saturating_sub(taken_bytes);
        let extent_bytes = u64::from(disk.record.extent_bytes.max(1));
        let room_bytes = room_bytes / extent_bytes * extent_bytes;
        Some(Candidate {
            disk: id,
            domain: tracked.status.domain,
            actual_domain: tracked.status.actual_domain,
            room_bytes: if tracked.out_of_space { 0 } else { room_bytes },
            alignment_bytes: disk.record.alignment_bytes,
            extent_bytes: disk.record.extent_bytes,
        })
    }

    pub fn candidates(
        &self,
        tier: ReserveTier,
        admit: impl Fn(DiskStatus) -> bool,
    ) -> Vec<Candidate> {
        let disks = self.disks.statuses().filter(|&(_, status)| admit(status));
        disks.filter_map(|(id, _)| self.candidate(id, tier)).collect()
    }

    /// The disks that writes go to now, and how many copies the writes get. While fewer than two
    /// domains are writable, these are the disks that writes would go to if every node were up.
    fn disks_for_writes(&self) -> (Vec<Candidate>, usize) {
        let mut disks =
            self.candidates(ReserveTier::Ordinary, |it| match self.disks.domains_writable {
                0 | 1 => it.presence != Presence::Gone,
                _ => it.in_service,
            });
        disks.extend(self.fallback_disks(ReserveTier::Ordinary, &disks, 3));
        let copies = placement::count_domains(&disks).clamp(2, 3);
        (disks, copies)
    }

    /// The capacity that writes can use now.
    pub fn capacity(&self) -> Capacity {
        let (disks, copies) = self.disks_for_writes();
        self.capacity_of(&disks, copies)
    }

    /// How much of the capacity repair may take, given the garbage that GC can free.
    pub fn headroom(&self, garbage_bytes: u64) -> Headroom {
        let (disks, copies) = self.disks_for_writes();
        let usable_bytes = self.capacity_of(&disks, copies).usable_bytes;
        let rooms = disks.iter().map(|disk| (disk.domain, disk.room_bytes));
        Headroom::new(rooms, copies, headroom::wanted_bytes(usable_bytes, garbage_bytes))
    }

    /// What the cluster holds once every node is up: at three copies, or at two while only two
    /// failure domains have a disk.
    pub fn nominal_capacity(&self) -> Capacity {
        let disks = self.candidates(ReserveTier::Ordinary, DiskStatus::is_nominal);
        self.capacity_of(&disks, placement::count_domains(&disks).clamp(2, 3))
    }

    pub fn capacity_of(&self, disks: &[Candidate], copies: usize) -> Capacity {
        let usable_bytes = |disk| self.usable_bytes_of(disk, ReserveTier::Ordinary);
        let open = disks
            .iter()
            .filter_map(|it| Some((it.domain, usable_bytes(self.chunks.disk_record(it.disk)?))));
        Capacity {
            usable_bytes: placeable_bytes(open, copies),
            free_bytes: placeable_bytes(disks.iter().map(|d| (d.domain, d.room_bytes)), copies),
        }
    }

    /// Disks that are draining or in maintenance, if `disks` span too few domains without them.
    fn fallback_disks<'a>(
        &self,
        tier: ReserveTier,
        disks: impl IntoIterator<Item = &'a Candidate>,
        copies: usize,
    ) -> Vec<Candidate> {
        let domains: BTreeSet<_> = disks.into_iter().map(|disk| disk.domain).collect();
        if domains.len() >= copies {
            return Vec::new();
        }
        self.candidates(tier, |it| it.writable && !it.in_service && !domains.contains(&it.domain))
    }

    /// A placement among a random sample of disks, if it is as good as a choice among all could be.
    fn plan_from_sample(
        &self,
        tier: ReserveTier,
        request: &PlacementRequest,
        rng: &mut Rng,
    ) -> Option<Placement> {
        let (count, all) = (SAMPLE_PER_COPY * request.copies, &self.disks.in_service);
        if all.len() <= 2 * count {
            return None;
        }
        let mut ids: Vec<_> = (0..count).map(|_| all[rng.usize(..all.len())]).collect();
        ids.sort_unstable();
        ids.dedup();
        let is_slow = |id| {
            self.chunks.disk_record(id).is_some_and(|it| self.disks.slow_nodes.contains(&it.node))
        };
        ids.retain(|&id| !request.avoid.contains(&id.0) && !is_slow(id));
        let sample: Vec<_> = ids.iter().filter_map(|&id| self.candidate(id, tier)).collect();
        placement::plan(&sample, request, rng).ok().filter(|plan| {
            plan.disks.len() == request.copies
                && plan.capacity_bytes >= request.wanted_bytes.min(CHUNK_MAX_BYTES)
        })
    }

    pub fn plan(
        &self,
        tier: ReserveTier,
        request: &PlacementRequest,
        rng: &mut Rng,
    ) -> Result<Placement, Shortage> {
        if let Some(plan) = self.plan_from_sample(tier, request, rng) {
            return Ok(plan);
        }
        let mut disks = self.candidates(tier, |it| it.in_service);
        if !self.disks.slow_nodes.is_empty() {
            let slow = self.disks.slow_nodes.iter().flat_map(|node| self.chunks.disk_ids_of(node));
            let slow: BTreeSet<_> = slow.collect();
            let quick: Vec<_> = disks.iter().filter(|d| !slow.contains(&d.disk)).copied().collect();
            let plan = placement::plan(&quick, request, rng);
            if plan.as_ref().is_ok_and(|plan| plan.disks.len() >= request.copies) {
                return plan;
            }
        }
        let mut avoid = request.avoid.to_vec();
        if !request.is_coded {
            let working = disks.iter().filter(|disk| !request.failing.contains(&disk.disk.0));
            let fallbacks = self.fallback_disks(tier, working, request.copies);
            avoid.extend(fallbacks.iter().map(|disk| disk.disk.0));
            disks.extend(fallbacks);
        }
        placement::plan(&disks, &PlacementRequest { avoid: &avoid, ..*request }, rng)
    }

    /// A disk for a further replica of an unsealed chunk: a disk that already has a placed replica,
    /// else a new disk, else one of the chunk's own disks.
    pub fn place_extra_replica(
        &self,
        chunk: &stored::Chunk,
        existing: &[u64],
        rng: &mut Rng,
    ) -> Option<DiskId> {
        let domains_of = |disks: &[u64]| -> BTreeSet<_> {
            disks.iter().filter_map(|&disk| self.disks.domain_of(DiskId(disk))).collect()
        };
        let (barred, used) = (domains_of(existing), domains_of(&chunk.disks));
        let up = self.candidates(ReserveTier::Essential, |it| {
            it.presence == Presence::Up && !barred.contains(&it.domain)
        });
        let among = |disks: &[u64]| up.iter().find(|disk| disks.contains(&disk.disk.0));
        let fresh = up.iter().filter(|disk| {
            disk.room_bytes >= chunk.capacity_bytes.into() && !chunk.disks.contains(&disk.disk.0)
        });
        let is_in_service = |disk: &Candidate| self.disks.status(disk.disk).in_service;
        let best = fresh.clone().filter(|disk| is_in_service(disk) && !used.contains(&disk.domain));
        let found = among(&chunk.placed)
            .or_else(|| pick_weighted(best, rng))
            .or_else(|| pick_weighted(fresh, rng))
            .or_else(|| among(&chunk.disks));
        found.map(|disk| disk.disk)
    }
}
