//! Plans repair and balancing: disks for new replicas, and the moves that are ready to commit.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{CHUNK_MAX_BYTES, ChunkId, DiskId};
use fastrand::Rng;

use super::{
    ChunkMonitor, ReserveTier, Space,
    disks::DiskStatus,
    placement::{Candidate, pick_weighted},
};
use crate::{State, block_master::Usage, stored::relocate};

/// Bounds on the work of one call.
const TARGETS_MAX: usize = 1024;
const WAITING_MAX: usize = 64;
const RELOCATIONS_MAX: usize = 1024;
const BALANCE_MOVES_MAX: usize = 64;
/// Several full disks give up replicas in each round, or the first would end up below the others.
const BALANCE_MOVES_PER_DISK_MAX: usize = 16;
const BALANCE_LOOKS_MAX: usize = 256;

/// How full a disk is, for balancing. Only sealed data counts: open chunks change too fast.
#[derive(Clone, Copy, Debug)]
pub struct DiskFill {
    pub bytes: u64,
    pub capacity_bytes: u64,
}

impl DiskFill {
    fn millionths(self, bytes: u64) -> u128 {
        u128::from(bytes) * 1_000_000 / u128::from(self.capacity_bytes.max(1))
    }

    fn level(self) -> u128 {
        self.millionths(self.bytes)
    }

    /// Whether moving `bytes` to `other` is worthwhile. A move never leaves `other` the fuller of
    /// the two disks, so nothing ever moves back.
    pub fn should_move_to(self, other: Self, bytes: u64, slack_permille: u64) -> bool {
        let slack = (u128::from(slack_permille) * 1000).min(self.level() / 2);
        self.level() > other.level() + slack
            && self.millionths(self.bytes.saturating_sub(bytes))
                >= other.millionths(other.bytes + bytes)
    }
}

/// One round of planning. What it decides is kept in the monitor's work items.
pub struct RepairPlanner<'a> {
    pub monitor: &'a mut ChunkMonitor,
    pub state: &'a State,
    pub rng: &'a mut Rng,
    pub now: Duration,
}

impl RepairPlanner<'_> {
    fn space(&self) -> Space<'_> {
        self.monitor.space(self.state)
    }

    fn can_receive(&self, disk: DiskId) -> bool {
        self.monitor.disks.status(disk).in_service && self.monitor.replicas.is_inventoried(disk)
    }

    fn add_target(&mut self, id: ChunkId, to: DiskId, moving: Option<DiskId>) {
        let Self { state, now, .. } = *self;
        let deadline = now + self.monitor.settings.repair_timeout;
        self.monitor.examine(state, id, now, |progress| {
            progress.targets.push((to, deadline));
            progress.moving = moving.or(progress.moving);
        });
        // The shard's siblings must keep out of the target's domain.
        for shard in state.chunks.with_siblings(id).skip(1) {
            self.monitor.examine(state, shard, now, |_| {});
        }
    }

    /// The disks of a node, if the node has reached its limit of incoming replicas.
    fn busy_disks(&self, node: &str) -> Vec<DiskId> {
        let disks = || self.state.chunks.disk_ids_of(node);
        let ChunkMonitor { settings, work, .. } = &*self.monitor;
        let queues = || disks().filter_map(|id| work.by_disk.get(&id));
        let count: usize = queues().map(|queue| queue.incoming).sum();
        let bytes: u64 = queues().map(|queue| queue.incoming_bytes).sum();
        let is_busy = count >= settings.tasks_per_node || bytes >= settings.task_bytes_per_node;
        if is_busy { disks().collect() } else { Vec::new() }
    }

    /// Finds disks for missing replicas, starting with the chunks that have the fewest good copies.
    /// Only a chunk that is down to one copy may take the space that overwrites need.
    pub fn choose_targets(&mut self, usage: &Usage) {
        let state = self.state;
        self.monitor.work.unpark_if_due(self.now);
        if self.monitor.work.needs_target.is_empty() {
            return;
        }
        let busy: BTreeSet<_> = state.nodes.keys().flat_map(|node| self.busy_disks(node)).collect();
        let mut disks = self.space().candidates(ReserveTier::Ordinary, |it| it.in_service);
        disks
            .retain(|it| self.can_receive(it.disk) && !self.monitor.disks.is_out_of_space(it.disk));
        // In the order of their identifiers, each with whether its node is busy.
        let mut disks: Vec<_> = disks.into_iter().map(|d| (d, busy.contains(&d.disk))).collect();
        let mut headroom = self.space().headroom(usage.reclaimable_bytes());
        let mut waiting = Vec::new();
        for _ in 0..TARGETS_MAX {
            let Some(key @ (_, id)) = self.monitor.work.needs_target.pop_first() else { break };
            let ChunkMonitor { disks: tracker, replicas, work, .. } = &mut *self.monitor;
            let (Some(chunk), Some(item)) = (state.chunks.get(id), work.items.get(&id)) else {
                continue;
            };
            let Some(taken) = &item.diagnosis.wants_target else { continue };
            let with_replica: Vec<_> = replicas.reports_of(id).map(|(disk, _)| disk).collect();
            let has_some = |disk: &Candidate| with_replica.contains(&disk.disk);
            let length_bytes = item.length_bytes.into();
            let has_room = |disk: &Candidate| {
                disk.room_bytes >= length_bytes
                    && (item.diagnosis.good_copies <= 1
                        || headroom.allows(disk.domain, length_bytes))
            };
            let fits = |disk: &Candidate| {
                (has_room(disk) || has_some(disk))
                    && !taken.contains(&disk.domain)
                    && !chunk.disks.contains(&disk.disk.0)
            };
            let mut open: Vec<_> = disks.iter().filter(|(disk, _)| fits(disk)).collect();
            if let Some(avoided) = item.progress.failed_target.filter(|_| open.len() > 1) {
                open.retain(|(disk, _)| disk.disk != avoided);
            }
            let is_apart = |disk: &Candidate| {
                let mut good = item.diagnosis.good.iter().map(|&disk| tracker.status(disk));
                good.all(|copy| copy.draining || copy.actual_domain != disk.actual_domain)
            };
            if tracker.domains.places_by_node && open.iter().any(|(disk, _)| is_apart(disk)) {
                open.retain(|(disk, _)| is_apart(disk));
            }
            if open.is_empty() {
                work.parked.insert(key);
                continue;
            }
            // A disk that has part of the chunk need fetch only the rest.
            let begun = open.iter().map(|(disk, _)| disk).find(|disk| has_some(disk));
            let idle = open.iter().filter(|(_, is_busy)| !is_busy).map(|(disk, _)| disk);
            let Some(&Candidate { disk: to, domain, .. }) =
                begun.or_else(|| pick_weighted(idle, self.rng))
            else {
                waiting.push(key);
                if waiting.len() == WAITING_MAX {
                    break;
                }
                continue;
            };
            headroom.take(domain, length_bytes);
            self.add_target(id, to, None);
            let node = state.disk(to).map_or("", |disk| &disk.node);
            for id in self.busy_disks(node) {
                if let Ok(at) = disks.binary_search_by_key(&id, |(disk, _)| disk.disk) {
                    disks[at].1 = true;
                }
            }
            if let Ok(at) = disks.binary_search_by_key(&to, |(disk, _)| disk.disk) {
                disks[at].0 =
                    self.space().candidate(to, ReserveTier::Ordinary).unwrap_or(disks[at].0);
            }
        }
        self.monitor.work.needs_target.extend(waiting);
    }

    /// Starts a few moves from fuller to emptier disks on `steady` nodes, unless repair is running.
    pub fn balance(&mut self, steady: impl Fn(&str) -> bool) {
        let (state, ChunkMonitor { work, backlog, .. }) = (self.state, &*self.monitor);
        let is_repairing = work.unhealthy > work.unreadable().len()
            || work.by_disk.values().any(|queue| queue.incoming > 0);
        if is_repairing || backlog.is_scanning() {
            return;
        }
        let mut fills = BTreeMap::new();
        for (id, disk) in state.chunks.disks().filter(|&(id, _)| self.can_receive(id)) {
            if steady(&disk.record.node) {
                let capacity_bytes = disk.record.capacity_bytes;
                fills.insert(id, DiskFill { bytes: disk.sealed_bytes, capacity_bytes });
            }
        }
        let mut by_level: Vec<DiskId> = fills.keys().copied().collect();
        by_level.sort_by_key(|id| fills[id].level());
        let Some(&emptiest) = by_level.first() else { return };
        let slack = self.monitor.settings.balance_slack_permille;
        let mut moves = 0;
        for &from in by_level.iter().rev() {
            let Some(source) = state.chunks.disk(from) else { continue };
            let (Some(first), Some(last)) = (source.chunks.first(), source.chunks.last()) else {
                continue;
            };
            if !fills[&from].should_move_to(fills[&emptiest], 0, slack) {
                continue;
            }
            let start = ChunkId(self.rng.u64(first.0..=last.0));
            let chunks = source.chunks.range(start..).chain(source.chunks.range(..start));
            let moves_before = moves;
            for &id in chunks.take(BALANCE_LOOKS_MAX) {
                let ChunkMonitor { disks, work, backlog, .. } = &*self.monitor;
                let is_quiet = |id| !work.items.contains_key(&id) && !backlog.dirty.contains(&id);
                let quiet = state.chunks.with_siblings(id).all(is_quiet);
                let Some(chunk) = state.chunks.get(id).filter(|_| quiet) else { continue };
                let Some(length_bytes) = chunk.sealed_bytes else { continue };
                let bytes = source.record.footprint_bytes(length_bytes);
                let others = || state.chunks.disks_of_group(id).filter(|&disk| disk != from);
                let should_move = |to, bytes| fills[&from].should_move_to(fills[&to], bytes, slack);
                let stays_apart = |to: DiskStatus| {
                    others().map(|disk| disks.status(disk)).all(|other| {
                        other.domain != to.domain
                            && (other.actual_domain != to.actual_domain
                                || disks.status(from).actual_domain == to.actual_domain)
                    })
                };
                let to =
                    by_level.iter().copied().take_while(|&to| should_move(to, 0)).find(|&to| {
                        let candidate = || self.space().candidate(to, ReserveTier::Ordinary);
                        let incoming_bytes =
                            work.by_disk.get(&to).map_or(0, |it| it.incoming_bytes);
                        incoming_bytes < CHUNK_MAX_BYTES.into()
                            && should_move(to, bytes)
                            && stays_apart(disks.status(to))
                            && candidate().is_some_and(|it| it.room_bytes >= length_bytes.into())
                    });
                let Some(to) = to else { continue };
                self.add_target(id, to, Some(from));
                fills.entry(from).and_modify(|fill| fill.bytes = fill.bytes.saturating_sub(bytes));
                fills.entry(to).and_modify(|fill| fill.bytes += bytes);
                moves += 1;
                if moves == BALANCE_MOVES_MAX {
                    return;
                } else if moves == moves_before + BALANCE_MOVES_PER_DISK_MAX {
                    break;
                }
            }
        }
    }

    /// The changes of chunks' disks to commit. No replica of these chunks is dropped until
    /// [`ChunkMonitor::end_relocations`].
    pub fn take_relocations(&mut self) -> Vec<relocate::Change> {
        let (state, ChunkMonitor { work, backlog, .. }) = (self.state, &mut *self.monitor);
        let ready = work.to_relocate.iter().filter(|&&id| backlog.is_current(work, id));
        let ids = |disks: &[DiskId]| disks.iter().map(|disk| disk.0).collect::<Vec<_>>();
        let change = |&id: &ChunkId| {
            let (chunk, diagnosis) = (state.chunks.get(id)?, work.diagnosis(id)?);
            let kept = chunk.disk_ids().filter(|disk| !diagnosis.retire.contains(disk));
            let to = kept.map(|disk| disk.0).chain(ids(&diagnosis.join)).collect();
            let (from, relies_on) = (chunk.disks.clone(), ids(&diagnosis.relies_on));
            Some(relocate::Change { chunk: id.0, from, to, relies_on })
        };
        let changes: Vec<_> = ready.take(RELOCATIONS_MAX).filter_map(change).collect();
        work.relocating.extend(changes.iter().map(|change| ChunkId(change.chunk)));
        changes
    }
}
