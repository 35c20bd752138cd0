//! Turns diagnoses into work: targets for new replicas, tasks, relocations and balancing.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{
    CHUNK_MAX_BYTES, ChunkId, DiskId,
    pb::{self, replica_task::Action},
};

use super::{
    ChunkMonitor, ReserveTier,
    monitor::TrackedDisk,
    placement::{Candidate, pick_weighted},
    siblings::with_siblings,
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
/// Drops cost a ChunkServer far less than repairs, so it gets this many times as many.
const DROPS_PER_TASK: usize = 8;
const FREEING_HEARTBEATS: u8 = 3;
const UNPARK_INTERVAL: Duration = Duration::from_secs(2);

fn can_receive(tracked: &TrackedDisk) -> bool {
    tracked.status.in_service && tracked.inventoried
}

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

impl ChunkMonitor {
    fn add_target(
        &mut self,
        state: &State,
        id: ChunkId,
        to: DiskId,
        moving: Option<DiskId>,
        now: Duration,
    ) {
        let deadline = now + self.settings.repair_timeout;
        self.examine(state, id, now, |progress| {
            progress.targets.push((to, deadline));
            progress.moving = moving.or(progress.moving);
        });
        // The shard's siblings must keep out of the target's domain.
        with_siblings(state, id).skip(1).for_each(|shard| self.examine(state, shard, now, |_| {}));
    }

    /// The disks of a node, if the node has reached its limit of incoming replicas.
    fn busy_disks(&self, state: &State, node: &str) -> Vec<DiskId> {
        let disks = || state.chunks.disk_ids_of(node);
        let tracked_disks = disks().filter_map(|id| self.disks.get(&id));
        let (count, bytes) =
            tracked_disks.fold((0, 0), |(n, b), w| (n + w.incoming, b + w.incoming_bytes));
        let is_busy =
            count >= self.settings.tasks_per_node || bytes >= self.settings.task_bytes_per_node;
        if is_busy { disks().collect() } else { Vec::new() }
    }

    /// Finds disks for missing replicas, starting with the chunks that have the fewest good copies.
    /// Only a chunk that is down to one copy may take the space that overwrites need.
    pub fn choose_targets(&mut self, state: &State, usage: &Usage, now: Duration) {
        if self.space_freed && now >= self.unparked_at + UNPARK_INTERVAL {
            (self.space_freed, self.unparked_at) = (false, now);
            self.needs_target.append(&mut self.parked);
        }
        if self.needs_target.is_empty() {
            return;
        }
        let busy: BTreeSet<_> =
            state.nodes.keys().flat_map(|node| self.busy_disks(state, node)).collect();
        let disks =
            self.candidates(state, ReserveTier::Ordinary, |w| can_receive(w) && !w.out_of_space);
        // In the order of their identifiers, each with whether its node is busy.
        let mut disks: Vec<_> = disks.into_iter().map(|d| (d, busy.contains(&d.disk))).collect();
        let mut headroom = self.headroom(state, usage.reclaimable_bytes());
        let mut waiting = Vec::new();
        for _ in 0..TARGETS_MAX {
            let Some(key @ (_, id)) = self.needs_target.pop_first() else { break };
            let (Some(chunk), Some(item)) = (state.chunks.get(id), self.work_items.get(&id)) else {
                continue;
            };
            let Some(taken) = &item.diagnosis.wants_target else { continue };
            let with_replica: Vec<_> = self.reports_of(id).map(|(disk, _)| disk).collect();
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
                let mut good = item.diagnosis.good.iter().map(|disk| self.disks[disk].status);
                good.all(|copy| copy.draining || copy.actual_domain != disk.actual_domain)
            };
            if self.domains.places_by_node && open.iter().any(|(disk, _)| is_apart(disk)) {
                open.retain(|(disk, _)| is_apart(disk));
            }
            if open.is_empty() {
                self.parked.insert(key);
                continue;
            }
            // A disk that has part of the chunk need fetch only the rest.
            let begun = open.iter().map(|(disk, _)| disk).find(|disk| has_some(disk));
            let idle = open.iter().filter(|(_, is_busy)| !is_busy).map(|(disk, _)| disk);
            let Some(&Candidate { disk: to, domain, .. }) =
                begun.or_else(|| pick_weighted(idle, &mut self.rng))
            else {
                waiting.push(key);
                if waiting.len() == WAITING_MAX {
                    break;
                }
                continue;
            };
            headroom.take(domain, length_bytes);
            self.add_target(state, id, to, None, now);
            let node = state.disk(to).map_or("", |disk| &disk.node);
            for id in self.busy_disks(state, node) {
                if let Ok(at) = disks.binary_search_by_key(&id, |(disk, _)| disk.disk) {
                    disks[at].1 = true;
                }
            }
            if let Ok(at) = disks.binary_search_by_key(&to, |(disk, _)| disk.disk) {
                disks[at].0 =
                    self.candidate(state, to, ReserveTier::Ordinary).unwrap_or(disks[at].0);
            }
        }
        self.needs_target.extend(waiting);
    }

    /// How many chunks lack a replica for which no disk in another domain has room.
    pub fn unplaceable(&self) -> usize {
        self.parked.len()
    }

    /// Whether some ChunkServer has replicas to create or repair.
    pub fn is_repairing(&self) -> bool {
        self.disks.values().any(|tracked| tracked.incoming > 0 || tracked.has_task(Action::Repair))
    }

    /// Starts a few moves from fuller to emptier disks on `steady` nodes, unless repair is running.
    pub fn balance(&mut self, state: &State, steady: impl Fn(&str) -> bool, now: Duration) {
        let is_repairing = self.unhealthy > self.unreadable.len()
            || self.disks.values().any(|tracked| tracked.incoming > 0);
        if is_repairing || self.scan.is_under_way() {
            return;
        }
        let mut fills = BTreeMap::new();
        for (id, disk) in state.chunks.disks().filter(|(id, _)| can_receive(&self.disks[id])) {
            if steady(&disk.record.node) {
                let capacity_bytes = disk.record.capacity_bytes;
                fills.insert(id, DiskFill { bytes: disk.sealed_bytes, capacity_bytes });
            }
        }
        let mut task: Vec<DiskId> = fills.keys().copied().collect();
        task.sort_by_key(|id| fills[id].level());
        let Some(&emptiest) = task.first() else { return };
        let slack = self.settings.balance_slack_permille;
        let mut moves = 0;
        for &from in task.iter().rev() {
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
                let quiet = with_siblings(state, id)
                    .all(|id| !self.work_items.contains_key(&id) && !self.dirty.contains(&id));
                let Some(chunk) = state.chunks.get(id).filter(|_| quiet) else { continue };
                let Some(length_bytes) = chunk.sealed_bytes else { continue };
                let bytes = source.record.footprint_bytes(length_bytes);
                let others = || {
                    let chunks = with_siblings(state, id).filter_map(|id| state.chunks.get(id));
                    chunks.flat_map(|chunk| chunk.disk_ids()).filter(|&disk| disk != from)
                };
                let worthwhile =
                    task.iter().take_while(|to| fills[&from].should_move_to(fills[to], 0, slack));
                let to = worthwhile.copied().find(|to| {
                    let tracked = &self.disks[to];
                    tracked.incoming_bytes < CHUNK_MAX_BYTES.into()
                        && fills[&from].should_move_to(fills[to], bytes, slack)
                        && others().all(|other| {
                            let (other, to) = (self.disks[&other].status, tracked.status);
                            other.domain != to.domain
                                && (other.actual_domain != to.actual_domain
                                    || self.disks[&from].status.actual_domain == to.actual_domain)
                        })
                        && self
                            .candidate(state, *to, ReserveTier::Ordinary)
                            .is_some_and(|c| c.room_bytes >= length_bytes.into())
                });
                let Some(to) = to else { continue };
                self.add_target(state, id, to, Some(from), now);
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
    /// [`Self::end_relocations`].
    pub fn take_relocations(&mut self, state: &State) -> Vec<relocate::Change> {
        let ready =
            self.to_relocate.iter().filter(|&&id| self.is_current(id)).take(RELOCATIONS_MAX);
        let ids = |disks: &[DiskId]| disks.iter().map(|disk| disk.0).collect::<Vec<_>>();
        let changes: Vec<_> = ready
            .filter_map(|id| {
                let (chunk, diagnosis) =
                    (state.chunks.get(*id)?, &self.work_items.get(id)?.diagnosis);
                let kept = chunk.disk_ids().filter(|disk| !diagnosis.retire.contains(disk));
                Some(relocate::Change {
                    chunk: id.0,
                    from: chunk.disks.clone(),
                    to: kept.map(|disk| disk.0).chain(ids(&diagnosis.join)).collect(),
                    relies_on: ids(&diagnosis.relies_on),
                })
            })
            .collect();
        self.relocating.extend(changes.iter().map(|change| ChunkId(change.chunk)));
        changes
    }

    /// Call this once every proposed relocation has been applied or never will be.
    pub fn end_relocations(&mut self) {
        self.dirty.append(&mut self.relocating);
    }

    pub fn has_drops(&self, disks: &[DiskId]) -> bool {
        disks.iter().filter_map(|disk| self.disks.get(disk)).any(|it| it.has_task(Action::Drop))
    }

    /// The tasks for one node's disks. `may_drop` requires that leadership was confirmed after the
    /// disks reported.
    pub fn tasks(
        &mut self,
        state: &State,
        disks: &[DiskId],
        may_drop: bool,
    ) -> Vec<pb::ReplicaTask> {
        let limit = self.settings.tasks_per_node;
        let drops = if may_drop { limit * DROPS_PER_TASK } else { 0 };
        let mut tasks = Vec::new();
        for (action, limit) in
            [(Action::Drop, drops), (Action::Seal, limit), (Action::Repair, limit)]
        {
            let mut due = Vec::new();
            for &disk in disks {
                let queue = self.disks.get(&disk).and_then(|tracked| tracked.tasks.get(&action));
                let queue = queue.into_iter().flatten().take(limit);
                let current =
                    queue.filter(|(_, id)| self.is_current(*id) && !self.relocating.contains(id));
                due.extend(current.map(|&(good_copies, id)| (good_copies, id, disk)));
            }
            due.sort_unstable();
            let mut bytes = 0;
            for (good_copies, id, disk) in due.into_iter().take(limit) {
                let mut task = pb::ReplicaTask { disk: disk.0, chunk: id.0, ..Default::default() };
                task.set_action(action);
                if action == Action::Drop {
                    self.tracked_disk(disk).dropping.insert(id);
                    self.tracked_disk(disk).freeing_heartbeats = FREEING_HEARTBEATS;
                    self.dirty.insert(id);
                } else if let Some(chunk) = state.chunks.get(id) {
                    let sources =
                        self.work_items[&id].diagnosis.sources.iter().filter(|&&s| s != disk);
                    task.sources =
                        sources.filter_map(|&source| self.route(state, source)).collect();
                    (task.length_bytes, task.alignment_bytes) =
                        (chunk.sealed_bytes(), chunk.alignment_bytes);
                    let route = |&(shard, disk): &(ChunkId, DiskId)| {
                        Some(pb::ShardRoute {
                            chunk: shard.0,
                            disk: Some(self.route(state, disk)?),
                        })
                    };
                    task.siblings =
                        self.work_items[&id].diagnosis.siblings.iter().filter_map(route).collect();
                    task.group = chunk.group().map(Into::into);
                    task.good_copies = good_copies.try_into().unwrap_or(u32::MAX);
                }
                bytes += u64::from(task.length_bytes);
                tasks.push(task);
                if action == Action::Repair && bytes >= self.settings.task_bytes_per_node {
                    break;
                }
            }
        }
        tasks
    }
}
