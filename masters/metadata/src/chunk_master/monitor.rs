//! What one leader knows of disks and their replicas, and which chunks it must examine again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{
    ChunkId, DiskId, Level,
    pb::{self, disk_route, replica_report, replica_task::Action},
};
use fastrand::Rng;

use super::{
    backlog::FullScan,
    diagnosis::Presence,
    domains::{Domains, Machine},
    placement::Domain,
    table::Change,
    work::WorkItem,
};
use crate::{
    Settings, State,
    liveness::{Liveness, ProcessStatus},
    stored::{self, Mode, Role},
};

/// The facts about a disk that affect the placement and health of its chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DiskStatus {
    pub domain: Domain,
    /// Differs from `domain` only while [`Domains::places_by_node`] is set.
    pub actual_domain: Domain,
    pub presence: Presence,
    pub draining: bool,
    /// Up, and not draining, in maintenance or about to stop.
    pub in_service: bool,
    /// Up, and not about to stop. Even out of service, it takes a replica that no other disk can.
    pub writable: bool,
}

impl DiskStatus {
    /// Whether the disk takes data once every node is up.
    pub fn is_nominal(self) -> bool {
        self.presence != Presence::Gone && !self.draining
    }
}

/// What a disk last reported of one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaState {
    pub state: replica_report::State,
    pub length_bytes: u32,
    pub lost_blocks: u32,
    pub damaged: bool,
    pub repairing: bool,
}

impl ReplicaState {
    /// Sealed, with nothing known to be wrong.
    pub fn is_clean(&self) -> bool {
        self.state == replica_report::State::Sealed && !self.damaged && self.lost_blocks == 0
    }
}

/// What this leader knows of one disk, and the tasks that are queued for it.
#[derive(Default)]
pub struct TrackedDisk {
    pub status: DiskStatus,
    /// The inventory is complete, so `reported` is all that the disk holds.
    pub inventoried: bool,
    /// Part of the disk's inventory has arrived.
    pub inventory_begun: bool,
    pub reported: BTreeSet<ChunkId>,
    /// Replicas with a drop task that the reports may not show yet. They do not count as sources.
    pub dropping: BTreeSet<ChunkId>,
    /// For how many more heartbeats `used_bytes` may still count dropped replicas.
    pub freeing_heartbeats: u8,
    /// The queued tasks by action, the chunk with the fewest good copies first.
    pub tasks: BTreeMap<Action, BTreeSet<(usize, ChunkId)>>,
    pub used_bytes: u64,
    /// Kept free for the masters' archive.
    pub archive_room_bytes: u64,
    pub out_of_space: bool,
    /// Space that committed state does not know of: strays, targets and allocations being proposed.
    pub unlisted_bytes: u64,
    /// The number and total length of the new replicas that this disk is to get.
    pub incoming: usize,
    pub incoming_bytes: u64,
}

impl TrackedDisk {
    pub fn has_task(&self, action: Action) -> bool {
        self.tasks.get(&action).is_some_and(|queue| !queue.is_empty())
    }
}

/// The ChunkMaster's soft state. Its work is in proportion to what changes: a chunk that needs
/// nothing has no [`WorkItem`], and is not examined until it is marked dirty.
#[derive(Default)]
pub struct ChunkMonitor {
    pub(super) settings: Settings,
    pub(super) rng: Rng,
    pub(super) disks: BTreeMap<DiskId, TrackedDisk>,
    pub(super) reports: BTreeMap<(ChunkId, DiskId), ReplicaState>,
    pub(super) work_items: BTreeMap<ChunkId, WorkItem>,
    /// How many chunks are unhealthy, and which of them cannot be read in full.
    pub(super) unhealthy: usize,
    pub(super) unreadable: BTreeSet<ChunkId>,
    pub(super) dirty: BTreeSet<ChunkId>,
    pub(super) scan: FullScan,
    pub(super) timers: BTreeSet<(Duration, ChunkId)>,
    /// Chunks whose replicas may not have been reported yet, and until when.
    pub(super) settling: BTreeMap<ChunkId, Duration>,
    /// The space that deleted chunks had reserved, until their work items account for it.
    pub(super) deleted_bytes: BTreeMap<ChunkId, u32>,
    /// Chunks that need a target, by good copies; and chunks for which no target was found.
    pub(super) needs_target: BTreeSet<(usize, ChunkId)>,
    pub(super) parked: BTreeSet<(usize, ChunkId)>,
    /// Space was freed since the parked chunks were tried.
    pub(super) space_freed: bool,
    pub(super) unparked_at: Duration,
    /// Chunks whose list of disks should change, and chunks for which the change is being proposed.
    pub(super) to_relocate: BTreeSet<ChunkId>,
    pub(super) relocating: BTreeSet<ChunkId>,
    /// Chunks whose owners must newly be asked to seal or empty them.
    pub(super) owner_requests: Vec<ChunkId>,
    pub(super) disks_in_service: Vec<DiskId>,
    pub(super) domains_in_service: usize,
    pub(super) domains_writable: usize,
    /// When an owner last said that it cannot write to a disk that is up.
    pub failing_seen: Option<Duration>,
    /// Nodes that get new chunks only if the other nodes cannot provide all the replicas.
    pub slow_nodes: BTreeSet<String>,
    pub repair_left_bytes: u64,
    pub repair_done_bytes: u64,
    pub domains: Domains,
    /// Changes whenever a node or disk does.
    pub disks_stamp: u64,
    /// Each ChunkServer's machine according to its heartbeats, and whether any has changed.
    machines: BTreeMap<String, Machine>,
    machines_changed: bool,
    domain_numbers: BTreeMap<String, Domain>,
    change_log_end: usize,
    stamps: Option<(u64, u64)>,
    kept_unlisted: bool,
}

impl ChunkMonitor {
    pub fn new(settings: Settings, seed: u64) -> Self {
        Self { settings, rng: Rng::with_seed(seed), ..Self::default() }
    }

    /// Catches up with committed state and with timers.
    pub fn catch_up(&mut self, state: &State, liveness: &Liveness, now: Duration) {
        let end = std::mem::replace(&mut self.change_log_end, state.chunks.change_log_end());
        match state.chunks.changes_since(end) {
            // A new leader marks every chunk anyway, when it first sees the chunk's disks.
            _ if self.stamps.is_none() => {}
            Some(changes) => {
                changes.for_each(|&(chunk, change)| self.note_change(chunk, change, now))
            }
            None => self.scan.begin(),
        }
        if std::mem::replace(&mut self.kept_unlisted, state.keeps_unlisted())
            && !state.keeps_unlisted()
        {
            self.scan.begin();
        }
        while let Some(&(due, chunk)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            self.dirty.insert(chunk);
            if self.settling.get(&chunk).is_some_and(|&until| until <= now) {
                self.settling.remove(&chunk);
            }
        }
        let stamps = Some((state.topology_stamp, liveness.stamp));
        let changed = std::mem::replace(&mut self.stamps, stamps) != stamps;
        if std::mem::take(&mut self.machines_changed) || changed {
            self.disks_stamp += 1;
            self.update_disks(state, liveness);
        }
    }

    pub fn domain_of(&self, disk: DiskId) -> Option<Domain> {
        self.disks.get(&disk).map(|tracked| tracked.status.domain)
    }

    pub fn note_machine(&mut self, node: &str, machine: Machine) {
        if self.machines.get(node) != Some(&machine) {
            self.machines.insert(node.to_owned(), machine);
            self.machines_changed = true;
        }
    }

    fn note_change(&mut self, chunk: ChunkId, change: Change, now: Duration) {
        self.dirty.insert(chunk);
        self.space_freed = true;
        match change {
            Change::Advanced => {
                let until = now + self.settings.replica_grace;
                self.settling.insert(chunk, until);
                self.timers.insert((until, chunk));
            }
            Change::Deleted { reserved_bytes } => {
                self.deleted_bytes.insert(chunk, reserved_bytes);
            }
            Change::Rearranged => {}
        }
    }

    fn disk_status(
        &mut self,
        state: &State,
        liveness: &Liveness,
        disk: &stored::Disk,
    ) -> DiskStatus {
        let mode = state.nodes.get(&disk.node).map_or(Mode::InService, stored::Node::mode);
        let process = state.process(&disk.node, Role::Chunkserver);
        let actual = self.domains.actual(&disk.node).unwrap_or_default();
        let [domain, actual_domain] =
            [self.domains.for_placement(state, &disk.node), actual].map(|name| {
                let next = Domain(self.domain_numbers.len());
                *self.domain_numbers.entry(name.to_owned()).or_insert(next)
            });
        let presence = match liveness.status(&disk.node, Role::Chunkserver) {
            _ if !disk.is_present() => Presence::Gone,
            ProcessStatus::Up => Presence::Up,
            ProcessStatus::Overdue if mode != Mode::Maintenance => Presence::Overdue,
            ProcessStatus::Down | ProcessStatus::Overdue => Presence::Down,
        };
        let writable = presence == Presence::Up && !process.is_some_and(|it| it.departing);
        DiskStatus {
            domain,
            actual_domain,
            presence,
            draining: disk.draining || mode == Mode::Draining,
            in_service: writable && !disk.draining && mode == Mode::InService,
            writable,
        }
    }

    fn update_disks(&mut self, state: &State, liveness: &Liveness) {
        self.machines.retain(|node, _| state.nodes.contains_key(node));
        self.domains = Domains::of(state, &self.machines);
        let mut changed = false;
        for (id, disk) in state.chunks.disks() {
            let status = self.disk_status(state, liveness, &disk.record);
            if self.disks.get(&id).is_some_and(|tracked| tracked.status == status) {
                continue;
            }
            changed = true;
            self.disks.entry(id).or_default().status = status;
            if status.presence == Presence::Gone {
                self.forget_inventory(state, id);
            }
            self.mark_disk(state, id);
        }
        if changed {
            let in_service = || self.disk_statuses().filter(|(_, status)| status.in_service);
            let domains: BTreeSet<_> = in_service().map(|(_, status)| status.domain).collect();
            self.disks_in_service = in_service().map(|(id, _)| id).collect();
            if std::mem::replace(&mut self.domains_in_service, domains.len()) < domains.len() {
                // Open chunks may no longer need the fallback disks.
                let fallbacks = self.disk_statuses().filter(|(_, s)| s.writable && !s.in_service);
                for id in fallbacks.map(|(id, _)| id).collect::<Vec<_>>() {
                    self.mark_disk(state, id);
                }
            }
            let writable = self.disk_statuses().filter(|(_, status)| status.writable);
            self.domains_writable = writable.map(|(_, s)| s.domain).collect::<BTreeSet<_>>().len();
            self.mark_work_items();
        }
        self.needs_target.append(&mut self.parked);
    }

    pub(super) fn tracked_disk(&mut self, disk: DiskId) -> &mut TrackedDisk {
        self.disks.entry(disk).or_default()
    }

    pub fn is_inventoried(&self, disk: DiskId) -> bool {
        self.disks.get(&disk).is_some_and(|tracked| tracked.inventoried)
    }

    /// Whether the server of these disks has to begin its inventory anew.
    pub fn lacks_inventory(&self, disks: &[DiskId]) -> bool {
        !disks
            .iter()
            .all(|disk| self.disks.get(disk).is_some_and(|w| w.inventoried || w.inventory_begun))
    }

    pub fn count_reported(&self, disks: &[DiskId]) -> usize {
        disks.iter().filter_map(|disk| self.disks.get(disk)).map(|w| w.reported.len()).sum()
    }

    /// Discards what a disk has reported, as when its server restarts.
    pub fn forget_inventory(&mut self, state: &State, disk: DiskId) {
        if self.tracked_disk(disk).inventoried || self.tracked_disk(disk).inventory_begun {
            self.mark_disk(state, disk);
        }
        let tracked = self.tracked_disk(disk);
        (tracked.inventoried, tracked.inventory_begun) = (false, false);
        for chunk in std::mem::take(&mut tracked.reported) {
            self.reports.remove(&(chunk, disk));
        }
    }

    /// Applies a heartbeat's reports on these disks.
    pub fn apply_reports(
        &mut self,
        state: &State,
        disks: &[DiskId],
        heartbeat: &pb::ChunkHeartbeat,
    ) {
        for report in heartbeat.disks.iter().filter(|report| disks.contains(&DiskId(report.id))) {
            let id = DiskId(report.id);
            if heartbeat.begins_inventory {
                self.forget_inventory(state, id);
            }
            let tracked = self.disks.entry(id).or_default();
            tracked.inventory_begun |= heartbeat.begins_inventory;
            self.space_freed |= report.used_bytes < tracked.used_bytes;
            (tracked.used_bytes, tracked.archive_room_bytes) =
                (report.used_bytes, report.archive_room_bytes.min(report.capacity_bytes));
            if !heartbeat.more {
                tracked.freeing_heartbeats = tracked.freeing_heartbeats.saturating_sub(1);
                self.dirty.extend(std::mem::take(&mut tracked.dropping));
            }
            if std::mem::replace(&mut tracked.out_of_space, report.out_of_space)
                != report.out_of_space
            {
                self.mark_work_items();
                self.space_freed = true;
            }
        }
        for replica in heartbeat.replicas.iter().filter(|r| disks.contains(&DiskId(r.disk))) {
            self.apply_replica_report(replica);
        }
        for &disk in disks.iter().filter(|_| !heartbeat.more) {
            if std::mem::take(&mut self.tracked_disk(disk).inventory_begun) {
                self.tracked_disk(disk).inventoried = true;
                self.mark_disk(state, disk);
                self.needs_target.append(&mut self.parked);
            }
        }
    }

    fn apply_replica_report(&mut self, replica: &pb::ReplicaReport) {
        let (chunk, disk) = (ChunkId(replica.chunk), DiskId(replica.disk));
        let Some(tracked) =
            self.disks.get_mut(&disk).filter(|w| w.inventoried || w.inventory_begun)
        else {
            return;
        };
        let pb::ReplicaReport { length_bytes, lost_blocks, damaged, repairing, .. } = *replica;
        let report =
            ReplicaState { state: replica.state(), length_bytes, lost_blocks, damaged, repairing };
        // The end of an inventory marks the whole disk, which is soon enough for a clean replica.
        if tracked.inventoried || !report.is_clean() || self.work_items.contains_key(&chunk) {
            self.dirty.insert(chunk);
        }
        // A queued repair has created no replica yet, but its report keeps the target alive.
        if report.state == replica_report::State::Absent && !repairing {
            tracked.reported.remove(&chunk);
            self.reports.remove(&(chunk, disk));
        } else {
            tracked.reported.insert(chunk);
            self.reports.insert((chunk, disk), report);
        }
    }

    pub fn route(&self, state: &State, id: DiskId) -> Option<pb::DiskRoute> {
        let disk = state.disk(id)?;
        let process = state.process(&disk.node, Role::Chunkserver);
        let presence = match self.disks.get(&id)?.status.presence {
            Presence::Up => disk_route::State::Up,
            Presence::Down | Presence::Overdue => disk_route::State::Down,
            Presence::Gone => disk_route::State::Gone,
        };
        let is_in_its_place = |other: &stored::Disk| other.is_present() && other.path == disk.path;
        let mut neighbours = state.chunks.disks_of(&disk.node);
        // Level 1 does not record whether the disk at the same path was new.
        let may_be_replaced =
            disk.replaced || (state.level() == Level::FIRST && !disk.is_present());
        Some(pb::DiskRoute {
            id: id.0,
            node: disk.node.clone(),
            address: process.map(|process| process.address.clone()).unwrap_or_default(),
            thread: disk.thread,
            state: presence.into(),
            removed: disk.is_removed(),
            replaced: may_be_replaced && neighbours.any(|(_, it)| is_in_its_place(&it.record)),
            slow: self.slow_nodes.contains(&disk.node),
            failure_domain: self.domains.for_placement(state, &disk.node).to_owned(),
        })
    }

    /// Every replica that has been reported, in the order of the chunks.
    pub fn reports(&self) -> impl Iterator<Item = (ChunkId, &ReplicaState)> {
        self.reports.iter().map(|(&(chunk, _), report)| (chunk, report))
    }

    pub fn disk_statuses(&self) -> impl Iterator<Item = (DiskId, DiskStatus)> {
        self.disks.iter().map(|(&id, tracked)| (id, tracked.status))
    }
}
