//! One worker's view of the disks: their addresses, recent failures and read latencies.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use cairn_fabric::CallError;
use cairn_protocol::{
    DiskId, Endpoint,
    pb::{self, disk_route::State},
    wire::{Code, Readers},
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

/// Why a replica, or all of them, did not yield what was wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReadFailure {
    /// The data is missing or damaged.
    Absent,
    /// Asking again may help.
    Unanswered,
}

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
    /// As the masters last described it.
    route: pb::DiskRoute,
    /// The route's address and state, parsed.
    endpoint: Option<Endpoint>,
    state: State,
    state_since: Instant,
    /// As the disk last listed them, unless a read has failed or the route has changed since.
    readers: Readers,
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

    /// Reads prefer a lower rank: a disk that is up, and then one that is neither avoided nor slow.
    fn rank(&self) -> (State, bool) {
        (self.state, self.is_avoided() || self.route.slow)
    }

    fn is_failing(&self) -> bool {
        let lasts = |it: Failures| it.count >= FAILURES_MIN && it.last - it.first >= FAILING_AFTER;
        self.is_avoided() && self.failures.is_some_and(|it| it.is_partitioned || lasts(it))
    }
}

/// How many failure domains the disks are in.
fn domains<'a>(disks: impl Iterator<Item = &'a Disk>) -> usize {
    disks.map(|disk| &disk.route.failure_domain).collect::<BTreeSet<_>>().len()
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
                route: route.clone(),
                endpoint,
                state,
                state_since: now(),
                readers: Readers::default(),
                penalty: None,
                failures: None,
                lags: 0,
                stats: Rc::default(),
            });
            if disk.state != state {
                (disk.failures, disk.state_since) = (None, now());
            }
            if (disk.endpoint, disk.state) != (endpoint, state) {
                disk.readers = Readers::default();
            }
            changed |=
                (disk.endpoint, disk.state, disk.route.slow) != (endpoint, state, route.slow);
            (disk.endpoint, disk.state, disk.route) = (endpoint, state, route.clone());
        }
        changed
    }

    pub fn endpoint(&self, disk: DiskId) -> Option<Endpoint> {
        self.0.get(&disk)?.endpoint
    }

    /// The one of the disk's threads from which a caller reads. Callers with consecutive numbers take
    /// the threads in turn, and each keeps to one, so that it needs few links and fills its batches.
    pub fn read_endpoint(&self, disk: DiskId, caller: usize) -> Option<Endpoint> {
        let Disk { endpoint, readers, .. } = self.0.get(&disk)?;
        let (endpoint, readers) = ((*endpoint)?, readers.threads());
        let reader = readers.get(caller % (readers.len() + 1));
        Some(reader.map_or(endpoint, |&thread| Endpoint { thread: thread.into(), ..endpoint }))
    }

    pub fn set_readers(&mut self, disk: DiskId, readers: Readers) {
        if let Some(disk) = self.0.get_mut(&disk) {
            disk.readers = readers;
        }
    }

    pub fn state(&self, disk: DiskId) -> State {
        self.0.get(&disk).map_or(State::Gone, |disk| disk.state)
    }

    pub fn has_been_up_for(&self, disk: DiskId, span: Duration) -> bool {
        self.state(disk) == State::Up && self.0[&disk].state_since.elapsed() >= span
    }

    /// What to assume of a replica that could not be fenced.
    pub fn failed_fence_result(&mut self, disk: DiskId, error: &CallError) -> FenceResult {
        let lacks_chunk = matches!(error, CallError::Refused(it) if it.code == Code::NoSuchChunk);
        match self.classify_failure(disk, error) {
            ReadFailure::Unanswered => FenceResult::Silent,
            ReadFailure::Absent if lacks_chunk => FenceResult::Gone,
            ReadFailure::Absent => match self.0.get(&disk).filter(|disk| !disk.route.removed) {
                None => FenceResult::Gone,
                Some(disk) if disk.route.replaced => FenceResult::Replaced,
                Some(_) => FenceResult::Missing,
            },
        }
    }

    pub fn node(&self, disk: DiskId) -> &str {
        self.0.get(&disk).map_or("an unknown node", |disk| &disk.route.node)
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

    /// Classifies a failed call, and penalises a disk that is unreachable.
    pub fn classify_failure(&mut self, disk: DiskId, error: &CallError) -> ReadFailure {
        match error {
            CallError::Refused(it) if it.code == Code::NoSuchChunk => return ReadFailure::Absent,
            CallError::Unreachable => self.penalise(disk),
            // A read error may pass. If it lasts, the replica answers with what it can read.
            CallError::Refused(_) | CallError::TimedOut => {}
        }
        if self.state(disk) == State::Gone { ReadFailure::Absent } else { ReadFailure::Unanswered }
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
        let others = self.0.iter().filter(|&(&other, _)| other != id).map(|(_, disk)| disk);
        if domains(others.filter(|disk| disk.state == State::Up && !disk.is_avoided())) >= copies {
            self.penalise(id);
        }
    }

    pub fn stats(&self, disk: DiskId) -> Option<&Rc<ReadStats>> {
        self.0.get(&disk).map(|disk| &disk.stats)
    }

    pub fn domains_up(&self) -> usize {
        domains(self.0.values().filter(|disk| disk.state == State::Up))
    }

    /// The failure domains that are up, and in which the masters would place a replica.
    pub fn domains_writable(&self) -> usize {
        domains(self.0.values().filter(|disk| disk.state == State::Up && !disk.is_failing()))
    }

    /// The failure domains of those of `disks` that are up or may come back.
    pub fn domains_left(&self, disks: impl Iterator<Item = DiskId>) -> usize {
        domains(disks.filter_map(|id| self.0.get(&id)).filter(|disk| disk.state != State::Gone))
    }

    /// Whether the disk is down, penalised or slow, so that a read should consider other sources.
    pub fn is_slow_or_down(&self, id: DiskId) -> bool {
        let is_healthy = |disk: &Disk| disk.rank() == (State::Up, false);
        !self.0.get(&id).is_some_and(|disk| is_healthy(disk) && disk.stats.cost() < SLOW_COST_US)
    }

    /// Whether `reads` reads of disks like `other` would beat one read of `id`. Now and then a slow
    /// disk gets the read anyway, which shows when it has recovered.
    pub fn is_far_worse(&self, id: DiskId, other: DiskId, reads: usize) -> bool {
        let (Some(disk), Some(other)) = (self.0.get(&id), self.0.get(&other)) else { return true };
        let is_slow = disk.stats.cost() > other.stats.cost() * 2 * reads as u64
            && !random().is_multiple_of(EXPLORE_ONE_IN);
        disk.rank() > other.rank() || disk.rank() == other.rank() && is_slow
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
            let Some(disk) = self.0.get(id) else { return ((State::Gone, true), 0) };
            // A local read also saves both ends the network's work, which its latency understates.
            let weight = if disk.endpoint.is_some_and(&is_local) { 1 } else { 4 };
            let cost = if explore { noise ^ id.0 } else { disk.stats.cost() * weight };
            (disk.rank(), cost)
        });
        order
    }
}
