//! Turns diagnoses into work: targets for new replicas, tasks, relocations and balancing.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cairn_protocol::{
    CHUNK_MAX_BYTES, ChunkId, DiskId,
    pb::{self, replica_order::Action},
};

use super::{
    Monitor, Tier,
    kin::family,
    monitor::Watch,
    placement::{Candidate, draw},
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
const DROPS_PER_ORDER: usize = 8;
const SWEEPING_BEATS: u8 = 3;
const UNPARK_INTERVAL: Duration = Duration::from_secs(2);

fn can_receive(watch: &Watch) -> bool {
    watch.standing.in_service && watch.inventoried
}

/// How full a disk is, for balancing. Only sealed data counts: open chunks change too fast.
#[derive(Clone, Copy, Debug)]
pub struct Fill {
    pub bytes: u64,
    pub capacity_bytes: u64,
}

impl Fill {
    fn millionths(self, bytes: u64) -> u128 {
        u128::from(bytes) * 1_000_000 / u128::from(self.capacity_bytes.max(1))
    }

    fn level(self) -> u128 {
        self.millionths(self.bytes)
    }

    /// Whether moving `bytes` to `other` is worthwhile. A move never leaves `other` the fuller of
    /// the two disks, so nothing ever moves back.
    pub fn should_shed(self, other: Self, bytes: u64, slack_permille: u64) -> bool {
        let slack = (u128::from(slack_permille) * 1000).min(self.level() / 2);
        self.level() > other.level() + slack
            && self.millionths(self.bytes.saturating_sub(bytes))
                >= other.millionths(other.bytes + bytes)
    }
}

impl Monitor {
    fn add_target(
        &mut self,
        state: &State,
        id: ChunkId,
        to: DiskId,
        moving: Option<DiskId>,
        now: Duration,
    ) {
        let deadline = now + self.settings.mend_timeout;
        self.examine(state, id, now, |effort| {
            effort.targets.push((to, deadline));
            effort.moving = moving.or(effort.moving);
        });
        // The shard's siblings must keep out of the target's domain.
        family(state, id).skip(1).for_each(|shard| self.examine(state, shard, now, |_| {}));
    }

    /// The disks of a node, if the node has reached its limit of incoming replicas.
    fn busy_disks(&self, state: &State, node: &str) -> Vec<DiskId> {
        let disks = || state.chunks.disks_of(node).map(|(id, _)| id);
        let watches = disks().filter_map(|id| self.disks.get(&id));
        let (count, bytes) =
            watches.fold((0, 0), |(n, b), w| (n + w.incoming, b + w.incoming_bytes));
        let is_busy =
            count >= self.settings.orders_per_node || bytes >= self.settings.order_bytes_per_node;
        if is_busy { disks().collect() } else { Vec::new() }
    }

    /// Finds disks for missing replicas, starting with the chunks that have the fewest good copies.
    /// Only a chunk that is down to one copy may take the space that overwrites need.
    pub fn choose_targets(&mut self, state: &State, usage: &Usage, now: Duration) {
        if self.space_freed && now >= self.unparked_at + UNPARK_INTERVAL {
            (self.space_freed, self.unparked_at) = (false, now);
            self.needy.append(&mut self.parked);
        }
        if self.needy.is_empty() {
            return;
        }
        let busy: BTreeSet<_> =
            state.nodes.keys().flat_map(|node| self.busy_disks(state, node)).collect();
        let disks = self.candidates(state, Tier::Ordinary, |w| can_receive(w) && !w.out_of_space);
        // In the order of their identifiers, each with whether its node is busy.
        let mut disks: Vec<_> = disks.into_iter().map(|d| (d, busy.contains(&d.disk))).collect();
        let mut headroom = self.headroom(state, usage.reclaimable_bytes());
        let mut waiting = Vec::new();
        for _ in 0..TARGETS_MAX {
            let Some(key @ (_, id)) = self.needy.pop_first() else { break };
            let (Some(chunk), Some(case)) = (state.chunks.get(id), self.cases.get(&id)) else {
                continue;
            };
            let Some(taken) = &case.verdict.wants_target else { continue };
            let holding: Vec<_> = self.reports_of(id).map(|(disk, _)| disk).collect();
            let has_some = |disk: &Candidate| holding.contains(&disk.disk);
            let length_bytes = case.length_bytes.into();
            let has_room = |disk: &Candidate| {
                disk.room_bytes >= length_bytes
                    && (case.verdict.good_copies <= 1 || headroom.allows(disk.domain, length_bytes))
            };
            let fits = |disk: &Candidate| {
                (has_room(disk) || has_some(disk))
                    && !taken.contains(&disk.domain)
                    && !chunk.disks.contains(&disk.disk.0)
            };
            let mut open: Vec<_> = disks.iter().filter(|(disk, _)| fits(disk)).collect();
            if let Some(shunned) = case.effort.shunned.filter(|_| open.len() > 1) {
                open.retain(|(disk, _)| disk.disk != shunned);
            }
            let is_apart = |disk: &Candidate| {
                let mut good = case.verdict.good.iter().map(|disk| self.disks[disk].standing);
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
                begun.or_else(|| draw(idle, &mut self.rng))
            else {
                waiting.push(key);
                if waiting.len() == WAITING_MAX {
                    break;
                }
                continue;
            };
            headroom.take(domain, length_bytes);
            self.add_target(state, id, to, None, now);
            let node = state.chunks.disk(to).map_or("", |disk| &disk.record.node);
            for id in self.busy_disks(state, node) {
                if let Ok(at) = disks.binary_search_by_key(&id, |(disk, _)| disk.disk) {
                    disks[at].1 = true;
                }
            }
            if let Ok(at) = disks.binary_search_by_key(&to, |(disk, _)| disk.disk) {
                disks[at].0 = self.candidate(state, to, Tier::Ordinary).unwrap_or(disks[at].0);
            }
        }
        self.needy.extend(waiting);
    }

    /// How many chunks lack a replica for which no disk in another domain has room.
    pub fn unplaceable(&self) -> usize {
        self.parked.len()
    }

    /// Whether some ChunkServer has replicas to create or repair.
    pub fn is_repairing(&self) -> bool {
        self.disks.values().any(|watch| {
            watch.incoming > 0 || watch.orders.get(&Action::Mend).is_some_and(|it| !it.is_empty())
        })
    }

    /// Starts a few moves from fuller to emptier disks on `steady` nodes, unless repair is running.
    pub fn balance(&mut self, state: &State, steady: impl Fn(&str) -> bool, now: Duration) {
        let is_repairing = self.harmed > self.endangered.len()
            || self.disks.values().any(|watch| watch.incoming > 0);
        if is_repairing || self.lap.is_under_way() {
            return;
        }
        let mut fills = BTreeMap::new();
        for (id, disk) in state.chunks.disks().filter(|(id, _)| can_receive(&self.disks[id])) {
            if steady(&disk.record.node) {
                let capacity_bytes = disk.record.capacity_bytes;
                fills.insert(id, Fill { bytes: disk.sealed_bytes, capacity_bytes });
            }
        }
        let mut order: Vec<DiskId> = fills.keys().copied().collect();
        order.sort_by_key(|id| fills[id].level());
        let Some(&emptiest) = order.first() else { return };
        let slack = self.settings.balance_slack_permille;
        let mut moves = 0;
        for &from in order.iter().rev() {
            let Some(source) = state.chunks.disk(from) else { continue };
            let (Some(first), Some(last)) = (source.chunks.first(), source.chunks.last()) else {
                continue;
            };
            if !fills[&from].should_shed(fills[&emptiest], 0, slack) {
                continue;
            }
            let start = ChunkId(self.rng.u64(first.0..=last.0));
            let chunks = source.chunks.range(start..).chain(source.chunks.range(..start));
            let moves_before = moves;
            for &id in chunks.take(BALANCE_LOOKS_MAX) {
                let quiet = family(state, id)
                    .all(|id| !self.cases.contains_key(&id) && !self.dirty.contains(&id));
                let Some(chunk) = state.chunks.get(id).filter(|_| quiet) else { continue };
                let Some(length_bytes) = chunk.sealed_bytes else { continue };
                let bytes = source.record.footprint_bytes(length_bytes);
                let others = || {
                    let chunks = family(state, id).filter_map(|id| state.chunks.get(id));
                    chunks.flat_map(|chunk| chunk.disk_ids()).filter(|&disk| disk != from)
                };
                let worthwhile =
                    order.iter().take_while(|to| fills[&from].should_shed(fills[to], 0, slack));
                let to = worthwhile.copied().find(|to| {
                    let watch = &self.disks[to];
                    watch.incoming_bytes < CHUNK_MAX_BYTES.into()
                        && fills[&from].should_shed(fills[to], bytes, slack)
                        && others().all(|other| {
                            let (other, to) = (self.disks[&other].standing, watch.standing);
                            other.domain != to.domain
                                && (other.actual_domain != to.actual_domain
                                    || self.disks[&from].standing.actual_domain == to.actual_domain)
                        })
                        && self
                            .candidate(state, *to, Tier::Ordinary)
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
        let ready = self.ready.iter().filter(|&&id| self.is_current(id)).take(RELOCATIONS_MAX);
        let ids = |disks: &[DiskId]| disks.iter().map(|disk| disk.0).collect::<Vec<_>>();
        let changes: Vec<_> = ready
            .filter_map(|id| {
                let (chunk, verdict) = (state.chunks.get(*id)?, &self.cases.get(id)?.verdict);
                let kept = chunk.disk_ids().filter(|disk| !verdict.retire.contains(disk));
                Some(relocate::Change {
                    chunk: id.0,
                    from: chunk.disks.clone(),
                    to: kept.map(|disk| disk.0).chain(ids(&verdict.join)).collect(),
                    relies_on: ids(&verdict.keepers),
                })
            })
            .collect();
        self.frozen.extend(changes.iter().map(|change| ChunkId(change.chunk)));
        changes
    }

    /// Call this once every proposed relocation has been applied or never will be.
    pub fn thaw(&mut self) {
        self.dirty.append(&mut self.frozen);
    }

    pub fn has_drops(&self, disks: &[DiskId]) -> bool {
        let mut watches = disks.iter().filter_map(|disk| self.disks.get(disk));
        watches.any(|watch| watch.orders.get(&Action::Drop).is_some_and(|o| !o.is_empty()))
    }

    /// The tasks for one node's disks. `may_drop` requires that leadership was confirmed after the
    /// disks reported.
    pub fn orders(
        &mut self,
        state: &State,
        disks: &[DiskId],
        may_drop: bool,
    ) -> Vec<pb::ReplicaOrder> {
        let limit = self.settings.orders_per_node;
        let drops = if may_drop { limit * DROPS_PER_ORDER } else { 0 };
        let mut orders = Vec::new();
        for (action, limit) in [(Action::Drop, drops), (Action::Seal, limit), (Action::Mend, limit)]
        {
            let mut due = Vec::new();
            for &disk in disks {
                let queue = self.disks.get(&disk).and_then(|watch| watch.orders.get(&action));
                let queue = queue.into_iter().flatten().take(limit);
                let current =
                    queue.filter(|(_, id)| self.is_current(*id) && !self.frozen.contains(id));
                due.extend(current.map(|&(good_copies, id)| (good_copies, id, disk)));
            }
            due.sort_unstable();
            let mut bytes = 0;
            for (good_copies, id, disk) in due.into_iter().take(limit) {
                let mut order =
                    pb::ReplicaOrder { disk: disk.0, chunk: id.0, ..Default::default() };
                order.set_action(action);
                if action == Action::Drop {
                    self.watch(disk).dropping.insert(id);
                    self.watch(disk).sweeping_beats = SWEEPING_BEATS;
                    self.dirty.insert(id);
                } else if let Some(chunk) = state.chunks.get(id) {
                    let sources = self.cases[&id].verdict.sources.iter().filter(|&&s| s != disk);
                    order.sources =
                        sources.filter_map(|&source| self.route(state, source)).collect();
                    (order.length_bytes, order.granule_bytes) =
                        (chunk.sealed_bytes(), chunk.granule_bytes);
                    let route = |&(shard, disk): &(ChunkId, DiskId)| {
                        Some(pb::ShardRoute {
                            chunk: shard.0,
                            disk: Some(self.route(state, disk)?),
                        })
                    };
                    order.kin = self.cases[&id].verdict.kin.iter().filter_map(route).collect();
                    order.group = chunk.group().map(Into::into);
                    order.good_copies = good_copies.try_into().unwrap_or(u32::MAX);
                }
                bytes += u64::from(order.length_bytes);
                orders.push(order);
                if action == Action::Mend && bytes >= self.settings.order_bytes_per_node {
                    break;
                }
            }
        }
        orders
    }
}
