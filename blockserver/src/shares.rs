//! Fair shares of one worker, and of the links and disks behind it, between volumes.
//!
//! Queues further on are first come, first served, so a volume's share follows what it has in
//! flight. While several are busy, each may therefore have the same number of bytes in flight, and
//! the rest of its work waits here. No volume ever waits for another's requests, which may be
//! stuck.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::{Rc, Weak},
    time::Duration,
};

use cairn_protocol::VolumeId;
use cairn_reactor::{
    Instant, now,
    sync::{Notify, Semaphore},
    timeout,
};

/// A volume counts as busy for this long after a request, which bridges the gaps between the
/// requests of one that sends them one by one.
const LINGER: Duration = Duration::from_millis(10);
/// That time accumulates, up to this. Otherwise one slow request on another worker would release a
/// neighbour's whole backlog here, which would slow the next request, and so on.
const LINGER_MAX: Duration = Duration::from_millis(250);
/// Between volumes that all want more, only throughput matters, and windows are this much wider.
const WIDE_FACTOR: usize = 16;
/// A volume that wanted more than its window this recently counts as backlogged.
const BACKLOGGED_FOR: Duration = Duration::from_millis(100);
/// Requests that have been in flight for this long, with none ending, no longer count.
const STUCK_AFTER: Duration = Duration::from_millis(250);

/// The last two active volumes, and until when each counts as active.
#[derive(Clone, Copy, Default)]
struct Recent([Option<(VolumeId, Instant)>; 2]);

impl Recent {
    fn note(&mut self, volume: VolumeId, until: Instant) {
        if self.0[0].is_some_and(|(last, _)| last != volume) {
            self.0[1] = self.0[0];
        }
        self.0[0] = Some((volume, until));
    }

    fn has_other_than(&self, volume: VolumeId, now: Instant) -> bool {
        self.0.iter().flatten().any(|&(other, until)| other != volume && now < until)
    }
}

/// The shares of all the volumes on one worker.
pub struct FairShares {
    window_bytes: usize,
    busy: Cell<Recent>,
    /// Volumes that stay within the window without being throttled. They are sensitive to latency.
    light: Cell<Recent>,
    volumes: RefCell<BTreeMap<VolumeId, Weak<VolumeShare>>>,
}

/// One volume's share, which all its segments on the worker use.
pub struct VolumeShare {
    all: Rc<FairShares>,
    volume: VolumeId,
    /// Bytes in flight, for each [`Flow`].
    in_flight: [Cell<usize>; 2],
    backlogged_at: Cell<Option<Instant>>,
    lingers_until: Cell<Instant>,
    /// Keeps waiting reads in their order of arrival.
    readers: Semaphore,
    read_done: Notify,
    /// How often the reads in flight were found stuck.
    stuck_resets: Cell<u64>,
}

#[derive(Clone, Copy)]
enum Flow {
    Reads,
    Appends,
}

/// Bytes that are in flight until this is dropped.
pub struct ShareGuard {
    share: Rc<VolumeShare>,
    flow: Flow,
    bytes: usize,
    stuck_resets: u64,
}

impl FairShares {
    /// A window of 0 turns sharing off.
    pub fn new(window_bytes: usize) -> Rc<Self> {
        let (busy, light, volumes) = Default::default();
        Rc::new(Self { window_bytes, busy, light, volumes })
    }

    pub fn of(self: &Rc<Self>, volume: VolumeId) -> Rc<VolumeShare> {
        let mut volumes = self.volumes.borrow_mut();
        volumes.get(&volume).and_then(Weak::upgrade).unwrap_or_else(|| {
            let share = Rc::new(VolumeShare {
                all: self.clone(),
                volume,
                in_flight: Default::default(),
                backlogged_at: Cell::new(None),
                lingers_until: Cell::new(now()),
                readers: Semaphore::new(1),
                read_done: Notify::new(),
                stuck_resets: Cell::new(0),
            });
            volumes.insert(volume, Rc::downgrade(&share));
            share
        })
    }
}

impl VolumeShare {
    /// What the volume may have in flight, for reads and for appends each.
    fn window_bytes(&self, now: Instant) -> usize {
        let FairShares { window_bytes, busy, light, .. } = &*self.all;
        if *window_bytes == 0 || !busy.get().has_other_than(self.volume, now) {
            usize::MAX
        } else if light.get().has_other_than(self.volume, now) {
            *window_bytes
        } else {
            window_bytes * WIDE_FACTOR
        }
    }

    /// How much more may go now, of the `wanted_bytes` that wait.
    fn room_bytes(&self, flow: Flow, wanted_bytes: usize) -> usize {
        let (now, in_flight_bytes) = (now(), self.in_flight[flow as usize].get());
        if in_flight_bytes + wanted_bytes > self.all.window_bytes {
            self.backlogged_at.set(Some(now));
        }
        self.window_bytes(now).saturating_sub(in_flight_bytes)
    }

    fn note_activity(&self) {
        let now = now();
        let is_idle = self.in_flight.iter().all(|bytes| bytes.get() == 0);
        let until = if is_idle {
            self.lingers_until.update(|until| (until.max(now) + LINGER).min(now + LINGER_MAX));
            self.lingers_until.get()
        } else {
            now + STUCK_AFTER
        };
        let note = |mut recent: Recent| {
            recent.note(self.volume, until);
            recent
        };
        self.all.busy.update(note);
        if self.backlogged_at.get().is_none_or(|at| now >= at + BACKLOGGED_FOR) {
            self.all.light.update(note);
        }
    }

    fn take(self: &Rc<Self>, flow: Flow, bytes: usize) -> ShareGuard {
        self.in_flight[flow as usize].update(|in_flight| in_flight + bytes);
        self.note_activity();
        ShareGuard { share: self.clone(), flow, bytes, stuck_resets: self.stuck_resets.get() }
    }

    /// Waits for a read's turn. One larger than the window goes alone.
    pub async fn read(self: &Rc<Self>, bytes: usize) -> ShareGuard {
        let _first = self.readers.acquire(1).await;
        let in_flight = &self.in_flight[Flow::Reads as usize];
        while self.room_bytes(Flow::Reads, bytes) < bytes && in_flight.get() > 0 {
            if timeout(STUCK_AFTER, self.read_done.notified()).await.is_err() {
                // The stuck reads may be waiting for a lost disk, which the next read does not
                // need.
                in_flight.set(0);
                self.stuck_resets.update(|count| count + 1);
            }
        }
        self.take(Flow::Reads, bytes)
    }

    /// How much of a log's backlog may be appended now. A log with nothing in flight always gets
    /// a little, since nothing would wake it; less once the volume's other logs overrun the window.
    pub fn append_room_bytes(&self, backlog_bytes: usize, log_is_idle: bool) -> usize {
        let overruns = self.in_flight[Flow::Appends as usize].get() > self.all.window_bytes;
        let least_bytes = self.all.window_bytes.div_ceil(if overruns { 16 } else { 4 });
        let least_bytes = if log_is_idle { least_bytes } else { 0 };
        self.room_bytes(Flow::Appends, backlog_bytes).max(least_bytes)
    }

    pub fn append(self: &Rc<Self>, bytes: usize) -> ShareGuard {
        self.take(Flow::Appends, bytes)
    }
}

impl Drop for VolumeShare {
    fn drop(&mut self) {
        self.all.volumes.borrow_mut().remove(&self.volume);
    }
}

impl Drop for ShareGuard {
    fn drop(&mut self) {
        let Self { share, flow, bytes, stuck_resets } = &*self;
        if let Flow::Reads = flow {
            if *stuck_resets != share.stuck_resets.get() {
                return;
            }
            share.read_done.notify_all();
        }
        share.in_flight[*flow as usize].update(|in_flight| in_flight - bytes);
        share.note_activity();
    }
}

#[cfg(test)]
mod tests {
    use cairn_reactor::{sim::Sim, sleep, spawn};

    use super::*;

    const WINDOW: usize = 128 << 10;
    const MIB: usize = 1 << 20;

    #[test]
    fn the_window_depends_on_who_else_is_busy() {
        Sim::new(1).block_on(async {
            let shares = FairShares::new(WINDOW);
            let [bulk, other] = [1, 2].map(|id| shares.of(VolumeId(id)));
            let _in_flight = bulk.append(WINDOW);
            assert!(bulk.append_room_bytes(MIB, false) > 1024 * MIB);

            drop(other.read(4096).await);
            assert_eq!(bulk.append_room_bytes(MIB, false), 0);
            assert_eq!(bulk.append_room_bytes(MIB, true), WINDOW / 4);
            let beyond = bulk.append(WINDOW / 4);
            assert_eq!(bulk.append_room_bytes(MIB, true), WINDOW / 16);
            drop(beyond);
            sleep(LINGER).await;
            assert!(bulk.append_room_bytes(MIB, false) > 1024 * MIB);

            drop(other.read(MIB).await);
            assert_eq!(bulk.append_room_bytes(MIB, false), (WIDE_FACTOR - 1) * WINDOW);
        });
    }

    #[test]
    fn a_steady_reader_stays_protected_through_a_gap() {
        Sim::new(1).block_on(async {
            let shares = FairShares::new(WINDOW);
            let [bulk, other] = [1, 2].map(|id| shares.of(VolumeId(id)));
            for _ in 0..100 {
                drop(other.read(4096).await);
            }
            sleep(LINGER_MAX - LINGER).await;
            assert_eq!(bulk.append_room_bytes(MIB, false), WINDOW);
            sleep(LINGER).await;
            assert!(bulk.append_room_bytes(MIB, false) > 1024 * MIB);
        });
    }

    #[test]
    fn a_stuck_read_holds_up_the_next_only_briefly() {
        Sim::new(1).block_on(async {
            let shares = FairShares::new(WINDOW);
            let [bulk, other] = [1, 2].map(|id| shares.of(VolumeId(id)));
            let (stuck, _light, began) = (bulk.read(MIB).await, other.read(1).await, now());
            drop(bulk.read(MIB).await);
            assert!((STUCK_AFTER..STUCK_AFTER * 2).contains(&began.elapsed()));
            drop(stuck);
            assert_eq!(bulk.in_flight[Flow::Reads as usize].get(), 0);
        });
    }

    #[test]
    fn a_deep_queue_gets_no_more_than_a_shallow_one() {
        Sim::new(1).block_on(async {
            let (shares, disk) = (FairShares::new(WINDOW), Semaphore::new(1));
            let served = Rc::new([0, 0].map(Cell::new));
            for (volume, depth) in [(0, 4), (1, 64)] {
                for _ in 0..depth {
                    let (disk, served) = (disk.clone(), served.clone());
                    let share = shares.of(VolumeId(volume as u64));
                    spawn(async move {
                        loop {
                            let _guard = share.read(MIB).await;
                            let _disk = disk.acquire(1).await;
                            sleep(Duration::from_millis(1)).await;
                            served[volume].update(|count: u32| count + 1);
                        }
                    });
                }
            }
            sleep(Duration::from_secs(5)).await;
            let [shallow, deep] = [0, 1].map(|volume| served[volume].get());
            assert!(shallow + deep >= 4900 && shallow.abs_diff(deep) < 100, "{shallow} and {deep}");
        });
    }
}
