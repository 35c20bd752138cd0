//! What one leader knows of each disk: its failure domain, whether it takes data, and its space.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{
    DiskId, Level,
    pb::{self, disk_route},
};

use super::{
    domains::{Domains, Machine},
    placement::Domain,
    replica::Presence,
};
use crate::{
    State,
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

/// What this leader knows of one disk, apart from its replicas.
#[derive(Default)]
pub struct TrackedDisk {
    pub status: DiskStatus,
    pub used_bytes: u64,
    /// Kept for the masters' archive and the write-ahead area.
    pub set_aside_bytes: u64,
    pub has_write_ahead_area: bool,
    pub out_of_space: bool,
    /// Space that committed state does not know of: strays, targets and allocations being proposed.
    pub unlisted_bytes: u64,
}

/// Keeps every disk's [`DiskStatus`] in step with the state and with its node's liveness.
#[derive(Default)]
pub struct DiskTracker {
    pub(super) by_id: BTreeMap<DiskId, TrackedDisk>,
    pub(super) in_service: Vec<DiskId>,
    pub domains: Domains,
    pub domains_in_service: usize,
    /// The failure domains that new chunks can have copies in.
    pub domains_writable: usize,
    /// When an owner last said that it cannot write to a disk that is up.
    pub failing_seen: Option<Duration>,
    /// Nodes that get new chunks only if the other nodes cannot provide all the replicas.
    pub slow_nodes: BTreeSet<String>,
    /// Changes whenever a node or disk does. It is 0 before the first update.
    pub stamp: u64,
    /// The stamps of the nodes and of liveness at the last update, unless a machine has changed.
    updated_for: Option<(u64, u64)>,
    /// Each ChunkServer's machine according to its heartbeats.
    machines: BTreeMap<String, Machine>,
    domain_numbers: BTreeMap<String, Domain>,
}

impl DiskTracker {
    pub fn note_machine(&mut self, node: &str, machine: Machine) {
        if self.machines.get(node) != Some(&machine) {
            self.machines.insert(node.to_owned(), machine);
            self.updated_for = None;
        }
    }

    /// Returns the disks whose chunks must be examined again, or `None` if no input has changed.
    pub(super) fn update(&mut self, state: &State, liveness: &Liveness) -> Option<Vec<DiskId>> {
        let stamps = (state.nodes.topology_stamp, liveness.stamp);
        if self.updated_for.replace(stamps) == Some(stamps) {
            return None;
        }
        self.stamp += 1;
        self.machines.retain(|node, _| state.nodes.contains_key(node));
        self.domains = Domains::of(state, &self.machines);
        let mut affected = Vec::new();
        for (id, disk) in state.chunks.disks() {
            let status = self.status_of(state, liveness, &disk.record);
            if self.by_id.get(&id).is_none_or(|tracked| tracked.status != status) {
                self.get_mut(id).status = status;
                affected.push(id);
            }
        }
        self.in_service = self.having(|it| it.in_service).collect();
        self.domains_writable = self.count_domains(|it| it.writable);
        let domains = self.count_domains(|it| it.in_service);
        if std::mem::replace(&mut self.domains_in_service, domains) < domains {
            // Open chunks may no longer need the fallback disks.
            affected.extend(self.having(|it| it.writable && !it.in_service));
        }
        Some(affected)
    }

    fn status_of(&mut self, state: &State, liveness: &Liveness, disk: &stored::Disk) -> DiskStatus {
        let mode = state.nodes.get(&disk.node).map_or(Mode::InService, stored::Node::mode);
        let process = state.nodes.process(&disk.node, Role::Chunkserver);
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

    pub fn get_mut(&mut self, disk: DiskId) -> &mut TrackedDisk {
        self.by_id.entry(disk).or_default()
    }

    /// The status of a disk that the state has.
    pub(super) fn status(&self, disk: DiskId) -> DiskStatus {
        self.by_id[&disk].status
    }

    pub fn statuses(&self) -> impl Iterator<Item = (DiskId, DiskStatus)> {
        self.by_id.iter().map(|(&id, tracked)| (id, tracked.status))
    }

    pub(super) fn having(&self, pick: fn(DiskStatus) -> bool) -> impl Iterator<Item = DiskId> {
        self.statuses().filter(move |&(_, status)| pick(status)).map(|(id, _)| id)
    }

    /// How many failure domains have a disk that `pick` accepts.
    pub fn count_domains(&self, pick: fn(DiskStatus) -> bool) -> usize {
        self.having(pick).map(|id| self.status(id).domain).collect::<BTreeSet<_>>().len()
    }

    pub fn domain_of(&self, disk: DiskId) -> Option<Domain> {
        self.by_id.get(&disk).map(|tracked| tracked.status.domain)
    }

    pub fn set_aside_bytes(&self, disk: DiskId) -> u64 {
        self.by_id.get(&disk).map_or(0, |tracked| tracked.set_aside_bytes)
    }

    pub fn has_write_ahead_area(&self, disk: DiskId) -> bool {
        self.by_id.get(&disk).is_some_and(|tracked| tracked.has_write_ahead_area)
    }

    pub fn is_out_of_space(&self, disk: DiskId) -> bool {
        self.by_id.get(&disk).is_some_and(|tracked| tracked.out_of_space)
    }

    /// Sets space aside that committed state does not know of.
    pub fn reserve(&mut self, disk: DiskId, bytes: u64) {
        self.get_mut(disk).unlisted_bytes += bytes;
    }

    pub fn unreserve(&mut self, disk: DiskId, bytes: u64) {
        self.get_mut(disk).unlisted_bytes -= bytes;
    }

    pub fn route(&self, state: &State, id: DiskId) -> Option<pb::DiskRoute> {
        let disk = state.disk(id)?;
        let process = state.nodes.process(&disk.node, Role::Chunkserver);
        let presence = match self.by_id.get(&id)?.status.presence {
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
}
