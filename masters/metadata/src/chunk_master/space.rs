//! How much free space disks have, and who may use their reserve.

use std::collections::BTreeSet;

use cairn_protocol::{CHUNK_MAX_BYTES, DiskId, pb::replica_task::Action};

use super::{
    ChunkMonitor,
    diagnosis::Presence,
    headroom::{self, Headroom},
    monitor::TrackedDisk,
    placement::{self, Candidate, Placement, PlacementRequest, pick_weighted, placeable_bytes},
};
use crate::{
    Settings, State,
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

impl ChunkMonitor {
    fn usable_bytes_of(&self, disk: &stored::Disk, tier: ReserveTier) -> u64 {
        let keep_bytes = tier.keep_bytes(&self.settings, disk.capacity_bytes);
        (disk.capacity_bytes - keep_bytes).saturating_sub(self.archive_room_bytes(DiskId(disk.id)))
    }

    pub fn archive_room_bytes(&self, disk: DiskId) -> u64 {
        self.disks.get(&disk).map_or(0, |tracked| tracked.archive_room_bytes)
    }

    pub(super) fn candidate(
        &self,
        state: &State,
        id: DiskId,
        tier: ReserveTier,
    ) -> Option<Candidate> {
        let (disk, tracked) = (state.chunks.disk(id)?, self.disks.get(&id)?);
        // The disk's own figure also covers replicas that no chunk accounts for.
        let taken_bytes = (disk.reserved_bytes + tracked.unlisted_bytes).max(tracked.used_bytes);
        let room_bytes = self.usable_bytes_of(&disk.record, tier).saturating_sub(taken_bytes);
        let extent_bytes = u64::from(disk.record.extent_bytes.max(1));
        Some(Candidate {
            disk: id,
            domain: tracked.status.domain,
            actual_domain: tracked.status.actual_domain,
            room_bytes: if tracked.out_of_space {
                0
            } else {
                room_bytes / extent_bytes * extent_bytes
            },
            alignment_bytes: disk.record.alignment_bytes,
            extent_bytes: disk.record.extent_bytes,
        })
    }

    pub fn candidates(
        &self,
        state: &State,
        tier: ReserveTier,
        admit: impl Fn(&TrackedDisk) -> bool,
    ) -> Vec<Candidate> {
        let disks = self.disks.iter().filter(|(_, tracked)| admit(tracked));
        disks.filter_map(|(&id, _)| self.candidate(state, id, tier)).collect()
    }

    pub fn domains_in_service(&self) -> usize {
        self.domains_in_service
    }

    /// The failure domains that new chunks can have copies in.
    pub fn domains_writable(&self) -> usize {
        self.domains_writable
    }

    /// The failure domains that take data once every node is up.
    pub fn nominal_domains(&self) -> usize {
        let statuses = self.disk_statuses().filter(|(_, status)| status.is_nominal());
        statuses.map(|(_, status)| status.domain).collect::<BTreeSet<_>>().len()
    }

    /// The disks that writes go to now, and how many copies the writes get. While fewer than two
    /// domains are writable, these are the disks that writes would go to if every node were up.
    fn disks_for_writes(&self, state: &State) -> (Vec<Candidate>, usize) {
        let mut disks =
            self.candidates(state, ReserveTier::Ordinary, |tracked| match self.domains_writable {
                0 | 1 => tracked.status.presence != Presence::Gone,
                _ => tracked.status.in_service,
            });
        disks.extend(self.fallback_disks(state, ReserveTier::Ordinary, &disks, 3));
        let copies = placement::count_domains(&disks).clamp(2, 3);
        (disks, copies)
    }

    /// The capacity that writes can use now.
    pub fn capacity(&self, state: &State) -> Capacity {
        let (disks, copies) = self.disks_for_writes(state);
        self.capacity_of(state, &disks, copies)
    }

    /// How much of the capacity repair may take, given the garbage that GC can free.
    pub(super) fn headroom(&self, state: &State, garbage_bytes: u64) -> Headroom {
        let (disks, copies) = self.disks_for_writes(state);
        let usable_bytes = self.capacity_of(state, &disks, copies).usable_bytes;
        let rooms = disks.iter().map(|disk| (disk.domain, disk.room_bytes));
        Headroom::new(rooms, copies, headroom::wanted_bytes(usable_bytes, garbage_bytes))
    }

    /// What the cluster holds once every node is up: at three copies, or at two while only two
    /// failure domains have a disk.
    pub fn nominal_capacity(&self, state: &State) -> Capacity {
        let disks = self.candidates(state, ReserveTier::Ordinary, |it| it.status.is_nominal());
        self.capacity_of(state, &disks, placement::count_domains(&disks).clamp(2, 3))
    }

    pub fn capacity_of(&self, state: &State, disks: &[Candidate], copies: usize) -> Capacity {
        let open = disks.iter().filter_map(|it| {
            Some((it.domain, self.usable_bytes_of(state.disk(it.disk)?, ReserveTier::Ordinary)))
        });
        Capacity {
            usable_bytes: placeable_bytes(open, copies),
            free_bytes: placeable_bytes(disks.iter().map(|d| (d.domain, d.room_bytes)), copies),
        }
    }

    /// Disks that are draining or in maintenance, if `disks` span too few domains without them.
    fn fallback_disks<'a>(
        &self,
        state: &State,
        tier: ReserveTier,
        disks: impl IntoIterator<Item = &'a Candidate>,
        copies: usize,
    ) -> Vec<Candidate> {
        let domains: BTreeSet<_> = disks.into_iter().map(|disk| disk.domain).collect();
        if domains.len() >= copies {
            return Vec::new();
        }
        self.candidates(state, tier, |TrackedDisk { status, .. }| {
            status.writable && !status.in_service && !domains.contains(&status.domain)
        })
    }

    /// A placement among a random sample of disks, if it is as good as a choice among all could be.
    fn plan_from_sample(
        &mut self,
        state: &State,
        tier: ReserveTier,
        request: &PlacementRequest,
    ) -> Option<Placement> {
        let (count, all) = (SAMPLE_PER_COPY * request.copies, &self.disks_in_service);
        if all.len() <= 2 * count {
            return None;
        }
        let mut ids: Vec<_> = (0..count).map(|_| all[self.rng.usize(..all.len())]).collect();
        ids.sort_unstable();
        ids.dedup();
        let is_slow = |id| state.disk(id).is_some_and(|it| self.slow_nodes.contains(&it.node));
        ids.retain(|&id| !request.avoid.contains(&id.0) && !is_slow(id));
        let sample: Vec<_> = ids.iter().filter_map(|&id| self.candidate(state, id, tier)).collect();
        placement::plan(&sample, request, &mut self.rng).ok().filter(|plan| {
            plan.disks.len() == request.copies
                && plan.capacity_bytes >= request.wanted_bytes.min(CHUNK_MAX_BYTES)
        })
    }

    pub fn plan(
        &mut self,
        state: &State,
        tier: ReserveTier,
        request: &PlacementRequest,
    ) -> Result<Placement, Shortage> {
        if let Some(plan) = self.plan_from_sample(state, tier, request) {
            return Ok(plan);
        }
        let mut disks = self.candidates(state, tier, |tracked| tracked.status.in_service);
        if !self.slow_nodes.is_empty() {
            let slow = self.slow_nodes.iter().flat_map(|node| state.chunks.disk_ids_of(node));
            let slow: BTreeSet<_> = slow.collect();
            let quick: Vec<_> = disks.iter().filter(|d| !slow.contains(&d.disk)).copied().collect();
            let plan = placement::plan(&quick, request, &mut self.rng);
            if plan.as_ref().is_ok_and(|plan| plan.disks.len() >= request.copies) {
                return plan;
            }
        }
        let mut avoid = request.avoid.to_vec();
        if !request.is_coded {
            let working = disks.iter().filter(|disk| !request.failing.contains(&disk.disk.0));
            let fallbacks = self.fallback_disks(state, tier, working, request.copies);
            avoid.extend(fallbacks.iter().map(|disk| disk.disk.0));
            disks.extend(fallbacks);
        }
        placement::plan(&disks, &PlacementRequest { avoid: &avoid, ..*request }, &mut self.rng)
    }

    /// Whether dropped replicas are about to free their space, or may be.
    pub fn is_freeing_space(&self) -> bool {
        if !self.deleted_bytes.is_empty() || self.scan.is_under_way() {
            return true;
        }
        let mut up = self.disks.values().filter(|tracked| tracked.status.presence == Presence::Up);
        up.any(|tracked| {
            !tracked.inventoried || tracked.freeing_heartbeats > 0 || tracked.has_task(Action::Drop)
        })
    }

    /// Sets space aside while an allocation is being committed.
    pub fn reserve(&mut self, disk: DiskId, bytes: u64) {
        self.tracked_disk(disk).unlisted_bytes += bytes;
    }

    pub fn unreserve(&mut self, disk: DiskId, bytes: u64) {
        self.tracked_disk(disk).unlisted_bytes -= bytes;
    }

    pub fn used_bytes(&self, disk: DiskId) -> Option<u64> {
        self.disks
            .get(&disk)
            .filter(|tracked| tracked.inventoried)
            .map(|tracked| tracked.used_bytes)
    }

    pub fn is_out_of_space(&self, disk: DiskId) -> bool {
        self.disks.get(&disk).is_some_and(|tracked| tracked.out_of_space)
    }

    /// A disk for a further replica of an unsealed chunk: a disk that already has a placed replica,
    /// else a new disk, else one of the chunk's own disks.
    pub fn place_extra_replica(
        &mut self,
        state: &State,
        chunk: &stored::Chunk,
        existing: &[u64],
    ) -> Option<DiskId> {
        let domains_of = |disks: &[u64]| -> BTreeSet<_> {
            let tracked_disks = disks.iter().filter_map(|&disk| self.disks.get(&DiskId(disk)));
            tracked_disks.map(|tracked| tracked.status.domain).collect()
        };
        let (barred, used) = (domains_of(existing), domains_of(&chunk.disks));
        let up = self.candidates(state, ReserveTier::Essential, |tracked| {
            tracked.status.presence == Presence::Up && !barred.contains(&tracked.status.domain)
        });
        let among = |disks: &[u64]| up.iter().find(|disk| disks.contains(&disk.disk.0));
        let fresh = up.iter().filter(|disk| {
            disk.room_bytes >= chunk.capacity_bytes.into() && !chunk.disks.contains(&disk.disk.0)
        });
        let best = fresh.clone().filter(|disk| {
            self.disks[&disk.disk].status.in_service && !used.contains(&disk.domain)
        });
        let found = among(&chunk.placed)
            .or_else(|| pick_weighted(best, &mut self.rng))
            .or_else(|| pick_weighted(fresh, &mut self.rng))
            .or_else(|| among(&chunk.disks));
        found.map(|disk| disk.disk)
    }
}
