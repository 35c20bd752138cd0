//! One worker's view of the disks: their addresses, recent failures and read latencies.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use cairn_protocol::{
    DiskId, Endpoint,
    pb::{self, disk_route::State},
};
use cairn_reactor::{Instant, now, random};
use smallvec::SmallVec;

use crate::{latency::ReadStats, tail::FenceResult};

const PENALTY_FIRST: Duration = Duration::from_secs(2);
const PENALTY_MAX: Duration = Duration::from_secs(32);
/// A disk is failing once this many writes in a row have failed, over this long.
const FAILURES_MIN: u32 = 3;
const FAILING_AFTER: Duration = Duration::from_secs(5);
/// A disk is slow once it has lagged in this many appends in a row.
const LAGS_MAX: u32 = 8;
/// One read in this many tries a replica at random, so that old measurements get corrected.
const EXPLORE_ONE_IN: u64 = 128;
/// A shard on a disk that is faster than this is read without considering its siblings.
const SLOW_COST_US: u64 = 2000;

/// The disks of one chunk.
pub type DiskList = SmallVec<[DiskId; 4]>;

/// A run of consecutive failed writes to a disk.
#[derive(Clone, Copy)]
struct Failures {
    first: Instant,
    last: Instant,
    count: u32,
    /// The disk is unreachable from here, and the masters have no other owner for the segment.
    is_partitioned: bool,
}

struct Disk {
    endpoint: Option<Endpoint>,
    node: String,
    state: State,
    state_since: Instant,
    removed: bool,
    replaced: bool,
    /// The masters have marked the disk's node as slow.
    slow: bool,
    failure_domain: String,
    /// When it last failed or was found slow, and for how long it is then avoided.
    penalty: Option<(Instant, Duration)>,
    /// The writes that have failed since the last that succeeded.
    failures: Option<Failures>,
    lags: u32,
    stats: Rc<ReadStats>,
}

impl Disk {
    fn is_avoided(&self) -> bool {
        self.penalty.is_some_and(|(since, span)| since.elapsed() < span)
    }

    fn is_failing(&self) -> bool {
        let lasts = |it: Failures| it.count >= FAILURES_MIN && it.last - it.first >= FAILING_AFTER;
        self.is_avoided() && self.failures.is_some_and(|it| it.is_partitioned || lasts(it))
    }
}

/// Every disk that a worker knows, with its route and health.
#[derive(Default)]
pub struct DiskTable(BTreeMap<DiskId, Disk>);

impl DiskTable {
    /// Returns whether this changed what was known of a disk.
    pub fn learn(&mut self, routes: &[pb::DiskRoute]) -> bool {
        let mut changed = false;
        for route in routes {
            let (endpoint, state) = (Endpoint::parse(&route.address, route.thread), route.state());
            let disk = self.0.entry(DiskId(route.id)).or_insert_with(|| Disk {
                endpoint,
                node: String::new(),
                state,
                state_since: now(),
                removed: route.removed,
                replaced: route.replaced,
                slow: route.slow,
                failure_domain: String::new(),
                penalty: None,
                failures: None,
                lags: 0,
                stats: Rc::default(),
            });
            if disk.state != state {
                (disk.failures, disk.state_since) = (None, now());
            }
            changed |= (disk.endpoint, disk.state, disk.slow) != (endpoint, state, route.slow);
            (disk.endpoint, disk.state, disk.slow) = (endpoint, state, route.slow);
            (disk.removed, disk.replaced) = (route.removed, route.replaced);
            disk.node.clone_from(&route.node);
            disk.failure_domain.clone_from(&route.failure_domain);
        }
        changed
    }

    pub fn endpoint(&self, disk: DiskId) -> Option<Endpoint> {
        self.0.get(&disk)?.endpoint
    }

    pub fn state(&self, disk: DiskId) -> State {
        self.0.get(&disk).map_or(State::Gone, |disk| disk.state)
    }

    pub fn has_been_up_for(&self, disk: DiskId, span: Duration) -> bool {
        self.0
            .get(&disk)
            .is_some_and(|it| it.state == State::Up && it.state_since.elapsed() >= span)
    }

    /// The fence result to assume for a disk whose state is gone.
    pub fn fence_result_if_gone(&self, disk: DiskId) -> FenceResult {
        match self.0.get(&disk).filter(|disk| !disk.removed) {
            None => FenceResult::Gone,
            Some(disk) if disk.replaced => FenceResult::Replaced,
            Some(_) => FenceResult::Missing,
        }
    }

    pub fn node(&self, disk: DiskId) -> &str {
        self.0.get(&disk).map_or("an unknown node", |disk| &disk.node)
    }

    /// Keeps new chunks and reads away from a disk for a while, longer if it keeps failing.
    pub fn penalise(&mut self, disk: DiskId) {
        let Some(disk) = self.0.get_mut(&disk) else { return };
        let span = match disk.penalty {
            Some((since, span)) if since.elapsed() < span => span,
            Some((since, span)) if since.elapsed() < span * 2 => (span * 2).min(PENALTY_MAX),
            _ => PENALTY_FIRST,
        };
        disk.penalty = Some((now(), span));
        disk.lags = 0;
    }

    /// Records a write that failed because of the disk, its server or the network.
    pub fn note_failure(&mut self, id: DiskId) {
        self.penalise(id);
        let Some(disk) = self.0.get_mut(&id) else { return };
        let earlier = disk.failures.filter(|earlier| earlier.last.elapsed() < 2 * PENALTY_MAX);
        let none = Failures { first: now(), last: now(), count: 0, is_partitioned: false };
        let earlier = earlier.unwrap_or(none);
        disk.failures =
            Some(Failures { last: now(), count: earlier.count.saturating_add(1), ..earlier });
    }

    /// Marks a disk whose writes have failed as failing, without the usual delay.
    pub fn note_partition(&mut self, id: DiskId) {
        if let Some(failures) = self.0.get_mut(&id).and_then(|disk| disk.failures.as_mut()) {
            failures.is_partitioned = true;
        }
    }

    /// Notes which replica, if any, was far behind the others in an append. One that keeps lagging
    /// is avoided too, but only where that costs no copy.
    pub fn note_append(&mut self, disks: &[DiskId], laggard: Option<DiskId>) {
        for id in disks {
            let Some(disk) = self.0.get_mut(id) else { continue };
            disk.failures = None;
            disk.lags = if laggard == Some(*id) { disk.lags + 1 } else { 0 };
            if disk.lags >= LAGS_MAX {
                disk.lags = 0;
                self.penalise_if_dispensable(*id, disks.len());
            }
        }
    }

    /// Penalises a slow but working disk, only if `copies` replicas fit without it.
    pub fn penalise_if_dispensable(&mut self, id: DiskId, copies: usize) {
        let others = self
            .0
            .iter()
            .filter(|&(&other, disk)| other != id && disk.state == State::Up && !disk.is_avoided());
        let domains: BTreeSet<_> = others.map(|(_, disk)| &disk.failure_domain).collect();
        if domains.len() >= copies {
            self.penalise(id);
        }
    }

    pub fn stats(&self, disk: DiskId) -> Option<&Rc<ReadStats>> {
        self.0.get(&disk).map(|disk| &disk.stats)
    }

    pub fn domains_up(&self) -> usize {
        let up = self.0.values().filter(|disk| disk.state == State::Up);
        up.map(|disk| &disk.failure_domain).collect::<BTreeSet<_>>().len()
    }

    /// The failure domains that are up, and in which the masters would place a replica.
    pub fn domains_writable(&self) -> usize {
        let up = self.0.values().filter(|disk| disk.state == State::Up && !disk.is_failing());
        up.map(|disk| &disk.failure_domain).collect::<BTreeSet<_>>().len()
    }

    /// The failure domains of those of `disks` that are up or may come back.
    pub fn domains_left(&self, disks: impl Iterator<Item = DiskId>) -> usize {
        let left = disks.filter_map(|id| self.0.get(&id)).filter(|disk| disk.state != State::Gone);
        left.map(|disk| &disk.failure_domain).collect::<BTreeSet<_>>().len()
    }

    /// Whether the disk is down, penalised or slow, so that a read should consider other sources.
    pub fn is_slow_or_down(&self, id: DiskId) -> bool {
        let is_healthy = |d: &Disk| {
            d.state == State::Up && !(d.is_avoided() || d.slow) && d.stats.cost() < SLOW_COST_US
        };
        !self.0.get(&id).is_some_and(is_healthy)
    }

    /// Whether `reads` reads of disks like `other` would beat one read of `id`. Now and then a slow
    /// disk gets the read anyway, which shows when it has recovered.
    pub fn is_far_worse(&self, id: DiskId, other: DiskId, reads: usize) -> bool {
        let (Some(disk), Some(other)) = (self.0.get(&id), self.0.get(&other)) else { return true };
        let rank = |disk: &Disk| (disk.state, disk.is_avoided() || disk.slow);
        let is_slow = disk.stats.cost() > other.stats.cost() * 2 * reads as u64
            && !random().is_multiple_of(EXPLORE_ONE_IN);
        rank(disk) > rank(other) || rank(disk) == rank(other) && is_slow
    }

    pub fn avoided(&self) -> Vec<u64> {
        self.0.iter().filter(|(_, disk)| disk.is_avoided()).map(|(id, _)| id.0).collect()
    }

    pub fn failing(&self) -> Vec<u64> {
        self.0.iter().filter(|(_, disk)| disk.is_failing()).map(|(id, _)| id.0).collect()
    }

    /// Whether one of `disks` is avoided because of a penalty given at or after `since`.
    pub fn failed_since(&self, disks: &[DiskId], since: Instant) -> bool {
        let mut known = disks.iter().filter_map(|disk| self.0.get(disk));
        known.any(|disk| disk.penalty.is_some_and(|(at, _)| at >= since) && disk.is_avoided())
    }

    /// `disks` in the order in which to read from them.
    pub fn by_preference(&self, disks: &[DiskId], is_local: impl Fn(Endpoint) -> bool) -> DiskList {
        let noise = random();
        let explore = noise.is_multiple_of(EXPLORE_ONE_IN);
        let mut order = DiskList::from_slice(disks);
        order.sort_unstable_by_key(|id| {
            let Some(disk) = self.0.get(id) else { return (State::Gone, true, 0) };
            // A local read also saves both ends the network's work, which its latency understates.
            let weight = if disk.endpoint.is_some_and(&is_local) { 1 } else { 4 };
            let cost = if explore { noise ^ id.0 } else { disk.stats.cost() * weight };
            (disk.state, disk.is_avoided() || disk.slow, cost)
        });
        order
    }
}
