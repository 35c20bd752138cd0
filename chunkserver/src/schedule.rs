//! The order in which requests reach a disk, after Rein (Reda et al., EuroSys '17).
//!
//! A device serves requests first come, first served, so it is given few at a time. The rest wait
//! here: clients' requests in four queues by the cost of their bottleneck, and each kind of
//! background work in its own. Deficit round robin drains the queues. Reads and writes are kept
//! apart, since a write holds its permit until it has been flushed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use cairn_protocol::wire::{self, Class, Priority};
use cairn_reactor::Instant;
use cairn_reactor::sync::oneshot;

use crate::metrics;
use crate::throttle::RepairThrottle;

/// The greatest bottleneck of each foreground queue but the last.
const THRESHOLDS: [u32; 3] = [40 << 10, 120 << 10, 360 << 10];
const SLOWEST: usize = THRESHOLDS.len();
/// The weights of the foreground queues, then of GC, repair, scrub and the repair of last copies.
const WEIGHTS: [u32; 8] = [81, 27, 9, 3, 3, 3, 1, 27];
const QUANTUM_BYTES: u32 = 16 << 10;
/// The most requests in flight in each direction. Those that are not cheap may take only half.
const REQUESTS_MAX: usize = 256;
/// With no cheap requests to hold up, only throughput matters, and the device gets this much more.
const WIDE_FACTOR: u64 = 16;
/// A cheap request adds this to the disk's `cheap_score`, and any other takes one off. A request is
/// cheap if it belongs to the first queue.
const CHEAP_SCORE_STEP: u32 = 8;
const CHEAP_SCORE_MAX: u32 = 64;

/// Reads and writes are scheduled separately.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// A part that costs a third of its bottleneck is done in time in a queue that is a third as fast.
fn queue_of(priority: Priority, cost: u32) -> usize {
    match priority.class() {
        Class::Foreground => {}
        Class::Gc => return SLOWEST + 1,
        Class::Repair => return SLOWEST + 2,
        Class::Scrub => return SLOWEST + 3,
        Class::LastCopy => return SLOWEST + 4,
    }
    let part = priority.part_cost.max(cost);
    let bottleneck = priority.bottleneck_cost.max(part);
    let queue = THRESHOLDS.partition_point(|&threshold| threshold < bottleneck);
    // Reordering cheap requests gains nothing, and they would no longer bypass the others.
    let slack = if queue == 0 { 0 } else { (bottleneck / part).ilog(3) as usize };
    (queue + slack).min(SLOWEST)
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(u32, oneshot::Sender<IoPermit>)>,
    deficit: u32,
}

/// The queues and the requests in flight of one direction.
#[derive(Default)]
struct DirectionState {
    queues: [Queue; WEIGHTS.len()],
    waiting: u32,
    in_flight: usize,
    /// The requests in flight that are not cheap, and their cost.
    in_flight_costly: usize,
    in_flight_cost: u64,
}

impl DirectionState {
    fn has_room(&self, queue: usize, cost_max: u64) -> bool {
        self.in_flight < REQUESTS_MAX
            && (queue == 0
                || self.in_flight_costly < REQUESTS_MAX / 2 && self.in_flight_cost < cost_max)
    }

    /// The queue to serve next. A queue for which the device has no room gains no deficit.
    fn choose(&mut self, cost_max: u64) -> Option<usize> {
        let room = [0, 1].map(|queue| self.has_room(queue, cost_max));
        let is_ready = |nth: usize, queue: &Queue| room[nth.min(1)] && !queue.waiting.is_empty();
        let ready = self.queues.iter().enumerate().filter(|&(nth, queue)| is_ready(nth, queue));
        let rounds_needed = |(nth, queue): (usize, &Queue)| {
            let lacking = queue.waiting[0].0.saturating_sub(queue.deficit);
            (lacking.div_ceil(WEIGHTS[nth] * QUANTUM_BYTES), nth)
        };
        let (rounds, chosen) = ready.map(rounds_needed).min()?;
        for (nth, queue) in self.queues.iter_mut().enumerate() {
            if is_ready(nth, queue) {
                queue.deficit += rounds * WEIGHTS[nth] * QUANTUM_BYTES;
            }
        }
        Some(chosen)
    }

    fn pop(&mut self, queue: usize) -> (u32, oneshot::Sender<IoPermit>) {
        let Queue { waiting, deficit } = &mut self.queues[queue];
        let (cost, waiter) = waiting.pop_front().expect("it was chosen");
        *deficit = if waiting.is_empty() { 0 } else { *deficit - cost };
        self.waiting -= 1;
        (cost, waiter)
    }
}

/// Cheap reads that the disk's readers have given to the device, and that `cheap_score` does not
/// count yet. The count stops where the score would, so a flood of them writes no shared memory.
#[derive(Default)]
pub(crate) struct CheapReads(AtomicU32);

impl CheapReads {
    pub fn add_one(&self) {
        if self.0.load(Relaxed) < CHEAP_SCORE_MAX / CHEAP_SCORE_STEP {
            self.0.fetch_add(1, Relaxed);
        }
    }

    fn take(&self) -> u32 {
        if self.0.load(Relaxed) == 0 { 0 } else { self.0.swap(0, Relaxed) }
    }
}

/// One disk's I/O scheduler.
#[derive(Default)]
pub(crate) struct Scheduler {
    pub throttle: RepairThrottle,
    pub cheap_reads: Arc<CheapReads>,
    device_queue_bytes: u64,
    states: [RefCell<DirectionState>; 2],
    cheap_score: Cell<u32>,
    dispatching: Cell<bool>,
}

/// The right to have one request in flight on the device, until this is dropped.
pub(crate) struct IoPermit {
    scheduler: Rc<Scheduler>,
    direction: Direction,
    /// 0 for the cheapest queue.
    counted_cost: u64,
    /// When the permit was requested, if this is a client's request and is timed.
    began: Option<Instant>,
}

impl Scheduler {
    /// With a `device_queue_bytes` of 0, every request goes straight to the device.
    pub fn new(device_queue_bytes: u64, repair_max_bytes_per_second: u64) -> Rc<Self> {
        let throttle = RepairThrottle::new(repair_max_bytes_per_second);
        Rc::new(Self { throttle, device_queue_bytes, ..Self::default() })
    }

    pub fn waiting(&self, direction: Direction) -> u32 {
        self.states[direction as usize].borrow().waiting
    }

    /// A permit, if the request need not wait.
    pub fn try_acquire(
        self: &Rc<Self>,
        direction: Direction,
        priority: Priority,
        length_bytes: u32,
    ) -> Option<IoPermit> {
        let cost = wire::cost(length_bytes);
        let (queue, state) = (queue_of(priority, cost), &mut *self.state(direction));
        let is_free = self.device_queue_bytes == 0
            || (queue == 0 || state.waiting == 0)
                && state.queues[0].waiting.is_empty()
                && state.has_room(queue, self.cost_max());
        let mut io_permit = is_free.then(|| self.grant(state, direction, queue, cost))?;
        io_permit.began = self.begin_timing(priority);
        Some(io_permit)
    }

    /// Waits for a permit. The callers' budgets bound the number of waiters.
    pub async fn acquire(
        self: &Rc<Self>,
        direction: Direction,
        priority: Priority,
        length_bytes: u32,
    ) -> IoPermit {
        if let Some(io_permit) = self.try_acquire(direction, priority, length_bytes) {
            return io_permit;
        }
        metrics::QUEUED.inc();
        let began = self.begin_timing(priority);
        let (cost, (waiter, io_permit)) = (wire::cost(length_bytes), oneshot::channel());
        {
            let mut state = self.state(direction);
            state.queues[queue_of(priority, cost)].waiting.push_back((cost, waiter));
            state.waiting += 1;
        }
        self.dispatch(direction);
        let mut io_permit = io_permit.await.expect("a waiter leaves its queue only with a turn");
        io_permit.began = began;
        io_permit
    }

    fn begin_timing(&self, priority: Priority) -> Option<Instant> {
        (priority.class() == Class::Foreground).then(|| self.throttle.begin_request()).flatten()
    }

    fn state(&self, direction: Direction) -> std::cell::RefMut<'_, DirectionState> {
        self.states[direction as usize].borrow_mut()
    }

    /// The limit on the cost in flight. One stray cheap request, such as the end of a large write,
    /// does not lower it.
    fn cost_max(&self) -> u64 {
        let has_cheap = self.cheap_score.get() > CHEAP_SCORE_STEP;
        self.device_queue_bytes * if has_cheap { 1 } else { WIDE_FACTOR }
    }

    fn grant(
        self: &Rc<Self>,
        state: &mut DirectionState,
        direction: Direction,
        queue: usize,
        cost: u32,
    ) -> IoPermit {
        self.cheap_score.update(|cheap_score| match queue {
            0 => (cheap_score + CHEAP_SCORE_STEP).min(CHEAP_SCORE_MAX),
            _ => (cheap_score + self.cheap_reads.take() * CHEAP_SCORE_STEP)
                .min(CHEAP_SCORE_MAX)
                .saturating_sub(1),
        });
        let counted_cost = if queue == 0 { 0 } else { cost.into() };
        state.in_flight += 1;
        state.in_flight_costly += usize::from(counted_cost > 0);
        state.in_flight_cost += counted_cost;
        IoPermit { scheduler: self.clone(), direction, counted_cost, began: None }
    }

    fn dispatch(self: &Rc<Self>, direction: Direction) {
        // A waiter that has gone drops its permit, which must not re-enter this function.
        if self.waiting(direction) == 0 || self.dispatching.replace(true) {
            return;
        }
        loop {
            let mut state = self.state(direction);
            let Some(queue) = state.choose(self.cost_max()) else { break };
            let (cost, waiter) = state.pop(queue);
            let io_permit = self.grant(&mut state, direction, queue, cost);
            drop(state);
            drop(waiter.send(io_permit));
        }
        self.dispatching.set(false);
    }
}

impl Drop for IoPermit {
    fn drop(&mut self) {
        if let Some(began) = self.began {
            self.scheduler.throttle.end_request(self.direction == Direction::Write, began);
        }
        let mut state = self.scheduler.state(self.direction);
        state.in_flight -= 1;
        state.in_flight_costly -= usize::from(self.counted_cost > 0);
        state.in_flight_cost -= self.counted_cost;
        drop(state);
        self.scheduler.dispatch(self.direction);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use cairn_reactor::sync::Semaphore;
    use cairn_reactor::{now, sim::Sim, sleep, spawn};

    use super::*;

    const KIB: u32 = 1 << 10;
    const MIB: u32 = 1 << 20;

    #[test]
    fn queues_by_table() {
        for (priority, cost, queue) in [
            (Priority::default(), 8 * KIB, 0),
            (Priority::default(), 41 * KIB, 1),
            (Priority::default(), 360 * KIB, 2),
            (Priority::default(), MIB, 3),
            // One of many small reads from the bottleneck, and parts with more and more slack.
            (Priority::of_part(100 * KIB, 100 * KIB), 8 * KIB, 1),
            (Priority::of_part(40 * KIB, 100 * KIB), 8 * KIB, 1),
            (Priority::of_part(30 * KIB, 100 * KIB), 8 * KIB, 2),
            (Priority::of_part(8 * KIB, 100 * KIB), 8 * KIB, 3),
            (Priority::of_part(8 * KIB, u32::MAX), 8 * KIB, 3),
            (Priority::of_part(8 * KIB, 32 * KIB), 8 * KIB, 0),
            (Class::Gc.into(), 8 * KIB, 4),
            (Class::Repair.into(), MIB, 5),
            (Class::Scrub.into(), MIB, 6),
            (Class::LastCopy.into(), MIB, 7),
        ] {
            assert_eq!(queue_of(priority, cost), queue, "{priority:?} at {cost}");
        }
    }

    #[test]
    fn readers_take_only_what_the_first_queue_would_and_their_reads_narrow_the_device_queue() {
        let parts = [40 * KIB, 40 * KIB + 1].map(|cost| Priority::of_part(8 * KIB, cost));
        for priority in parts.into_iter().chain([Priority::default(), Class::Gc.into()]) {
            for length_bytes in [4 * KIB, 36 * KIB, 36 * KIB + 1] {
                let fetch = wire::Fetch { priority, length_bytes, ..Default::default() };
                assert_eq!(fetch.is_small(), queue_of(priority, wire::cost(length_bytes)) == 0);
            }
        }
        let in_flight = |cheap_reads| {
            let scheduler = Scheduler::new(MIB.into(), 0);
            (0..cheap_reads).for_each(|_| scheduler.cheap_reads.add_one());
            let next = || scheduler.try_acquire(Direction::Read, Priority::default(), MIB);
            std::iter::from_fn(next).collect::<Vec<_>>().len()
        };
        assert_eq!([0, 100].map(in_flight), [16, 1]);
    }

    /// The latencies of each load (priority, length, depth) in a second on a device of 1 GB/s that
    /// does one thing at a time.
    fn run(device_queue_bytes: u64, loads: &[(Priority, u32, usize)]) -> Vec<Vec<Duration>> {
        Sim::new(1).block_on(async {
            let (scheduler, device) = (Scheduler::new(device_queue_bytes, 0), Semaphore::new(1));
            let latencies = Rc::new(RefCell::new(vec![Vec::new(); loads.len()]));
            for (nth, &(priority, length_bytes, depth)) in loads.iter().enumerate() {
                for _ in 0..depth {
                    let (scheduler, device) = (scheduler.clone(), device.clone());
                    let latencies = latencies.clone();
                    spawn(async move {
                        loop {
                            let began = now();
                            let _io_permit =
                                scheduler.acquire(Direction::Read, priority, length_bytes).await;
                            let _device = device.acquire(1).await;
                            sleep(Duration::from_nanos(wire::cost(length_bytes).into())).await;
                            latencies.borrow_mut()[nth].push(began.elapsed());
                        }
                    });
                }
            }
            sleep(Duration::from_secs(1)).await;
            latencies.borrow().clone()
        })
    }

    #[test]
    fn small_requests_pass_large_ones_at_little_cost() {
        let loads = [(Priority::default(), 4 * KIB, 4), (Priority::default(), MIB, 8)];
        let [in_order, scheduled] = [0, 256 << 10].map(|bytes| {
            let mut latencies = run(bytes, &loads);
            latencies[0].sort_unstable();
            let p99 = latencies[0][latencies[0].len() * 99 / 100];
            (p99, latencies[0].len() * 4 + latencies[1].len() * 1024)
        });
        assert!(scheduled.0 * 4 < in_order.0, "{scheduled:?} against {in_order:?}");
        assert!(scheduled.1 * 10 > in_order.1 * 9, "{scheduled:?} against {in_order:?}");
    }

    #[test]
    fn busy_queues_share_by_weight() {
        let part = |cost| (Priority::of_part(cost, cost), 60 * KIB, 40);
        let class = |class: Class| (class.into(), 60 * KIB, 40);
        let loads = [
            part(100 * KIB),
            part(300 * KIB),
            part(MIB),
            class(Class::Gc),
            class(Class::Repair),
            class(Class::Scrub),
            class(Class::LastCopy),
        ];
        let served: Vec<_> = run(4 << 10, &loads).iter().map(Vec::len).collect();
        for (count, weight) in served.iter().zip(&WEIGHTS[1..]) {
            let expected = served[5] * *weight as usize;
            assert!(count.abs_diff(expected) < expected / 10, "{served:?}");
        }
    }

    #[test]
    fn a_flood_of_cheap_requests_starves_nothing() {
        let flood = (Priority::default(), 28 * KIB, 2 * REQUESTS_MAX);
        let served = run(256 << 10, &[flood, (Class::Scrub.into(), 60 * KIB, 8)]);
        assert!(served[1].len() > 50 && served[0].len() > 50 * served[1].len());
    }
}
