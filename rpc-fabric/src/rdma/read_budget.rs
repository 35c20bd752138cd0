//! Bounds the bytes that a port's outstanding READs ask for, and so the incast that they can cause.
//!
//! Half of the budget is split evenly among the threads, which use their shares without any
//! synchronisation and cannot starve each other. A link that needs more borrows from the other half.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sync::Wakeup;

/// The longest READ. It is also the unit of `rdma.reads_max`, and of borrowing.
pub(super) const READ_BYTES_MAX: usize = 256 << 10;

/// One port's budget.
pub(super) struct ReadBudget {
    share_bytes: usize,
    /// The most units that one link may borrow.
    borrowed_max: usize,
    spare: Spare,
}

/// The units that no link has borrowed, in a cache line of their own.
#[repr(align(128))]
struct Spare(AtomicUsize);

/// One thread's share.
pub(super) struct ThreadReads {
    budget: Arc<ReadBudget>,
    used_bytes: Cell<usize>,
    /// The links that wait for the share, first come, first served.
    waiting: RefCell<VecDeque<Rc<Wakeup>>>,
}

/// One link's use of the budget, which ends when this is dropped.
pub(super) struct LinkReads {
    thread: Rc<ThreadReads>,
    wakeup: Rc<Wakeup>,
    held_bytes: usize,
    borrowed: usize,
}

impl ReadBudget {
    /// The budget is `reads_max` units, and at least one for each thread.
    pub(super) fn new(reads_max: usize, threads: usize) -> Arc<Self> {
        let (units, threads) = (reads_max.max(threads).max(1), threads.max(1));
        let spare = units / 2;
        let share_bytes = (units - spare) * READ_BYTES_MAX / threads;
        Arc::new(Self { share_bytes, borrowed_max: spare.div_ceil(2), spare: Spare(spare.into()) })
    }
}

impl ThreadReads {
    pub(super) fn new(budget: Arc<ReadBudget>) -> Rc<Self> {
        Rc::new(Self { budget, used_bytes: Cell::new(0), waiting: RefCell::default() })
    }

    fn wake_first(&self) {
        self.waiting.borrow().front().inspect(|first| first.wake());
    }
}

impl LinkReads {
    /// `wakeup` fires when the link's turn may have come.
    pub(super) fn new(thread: Rc<ThreadReads>, wakeup: Rc<Wakeup>) -> Self {
        Self { thread, wakeup, held_bytes: 0, borrowed: 0 }
    }

    /// The part of the link's READs that counts against its thread's share.
    fn own_bytes(&self) -> usize {
        self.held_bytes.saturating_sub(self.borrowed * READ_BYTES_MAX)
    }

    fn update(&mut self, held_bytes: usize, borrowed: usize) {
        let before = self.own_bytes();
        (self.held_bytes, self.borrowed) = (held_bytes, borrowed);
        self.thread.used_bytes.update(|used| used - before + self.own_bytes());
        if self.own_bytes() < before {
            self.thread.wake_first();
        }
    }

    /// What the link may add to its READs now, and what it could if it had the thread to itself.
    fn room_bytes(&self) -> (usize, usize) {
        let ThreadReads { budget, used_bytes, waiting } = &*self.thread;
        let unused = (self.borrowed * READ_BYTES_MAX).saturating_sub(self.held_bytes);
        // A stalled peer holds its READs until they time out, and must leave some for the others.
        let alone = budget.share_bytes / 2 - self.own_bytes();
        let has_turn = waiting.borrow().front().is_none_or(|it| Rc::ptr_eq(it, &self.wakeup));
        let shared = if has_turn { budget.share_bytes - used_bytes.get() } else { 0 };
        (unused + alone.min(shared), unused + alone)
    }

    fn try_borrow(&mut self) {
        let budget = &self.thread.budget;
        if self.borrowed < budget.borrowed_max
            && budget.spare.0.fetch_update(Relaxed, Relaxed, |units| units.checked_sub(1)).is_ok()
        {
            self.update(self.held_bytes, self.borrowed + 1);
        }
    }

    /// How long the next READ may be: `wanted_bytes`, or else at least 32 KiB. If the link must
    /// wait, its wakeup fires or one of its own READs completes when it should ask again.
    pub(super) fn allowance(&mut self, wanted_bytes: usize) -> Option<usize> {
        let mut bytes = wanted_bytes.min(READ_BYTES_MAX);
        if self.room_bytes().0 < bytes {
            self.try_borrow();
        }
        let (room, room_alone) = self.room_bytes();
        if self.borrowed == 0 {
            // The link's half of the share then has room for a second READ.
            bytes = bytes.min(self.thread.budget.share_bytes / 4);
        }
        if room >= bytes || room_alone < bytes {
            self.skip_turn();
        } else if !self.thread.waiting.borrow().iter().any(|it| Rc::ptr_eq(it, &self.wakeup)) {
            self.thread.waiting.borrow_mut().push_back(self.wakeup.clone());
        }
        (room >= bytes).then_some(bytes)
    }

    /// Call it whenever READs have begun or ended, with the bytes that are outstanding.
    pub(super) fn set_held(&mut self, bytes: usize) {
        let kept = self.borrowed.min(bytes.div_ceil(READ_BYTES_MAX));
        if kept < self.borrowed {
            self.thread.budget.spare.0.fetch_add(self.borrowed - kept, Relaxed);
        }
        self.update(bytes, kept);
    }

    /// Gives up the place in the queue of a link that cannot READ now.
    pub(super) fn skip_turn(&self) {
        let place = self.thread.waiting.borrow().iter().position(|it| Rc::ptr_eq(it, &self.wakeup));
        if let Some(place) = place {
            self.thread.waiting.borrow_mut().remove(place);
            self.thread.wake_first();
        }
    }
}

impl Drop for LinkReads {
    fn drop(&mut self) {
        self.set_held(0);
        self.skip_turn();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// A link, and the lengths of its outstanding READs.
    struct Link(LinkReads, VecDeque<usize>);

    impl Link {
        fn begin(&mut self, wanted_bytes: usize) -> Option<usize> {
            let bytes = self.0.allowance(wanted_bytes)?;
            assert!((wanted_bytes.min(32 << 10)..=wanted_bytes).contains(&bytes));
            self.1.push_back(bytes);
            self.0.set_held(self.1.iter().sum());
            Some(bytes)
        }

        fn fill(&mut self, wanted_bytes: usize) -> usize {
            std::iter::from_fn(|| self.begin(wanted_bytes)).count()
        }
    }

    fn links(budget: &Arc<ReadBudget>, threads: usize, each: usize) -> Vec<Link> {
        let threads = (0..threads).map(|_| ThreadReads::new(budget.clone()));
        let link = |thread| Link(LinkReads::new(thread, Rc::default()), VecDeque::new());
        threads.flat_map(|thread| vec![thread; each]).map(link).collect()
    }

    #[test]
    fn no_link_of_a_large_server_stops_and_waits() {
        for threads in [1, 22, 64, 256] {
            for (wanted_bytes, alone_min, crowded_min) in [(1 << 20, 16, 2), (16 << 10, 256, 4)] {
                let mut links = links(&ReadBudget::new(64, threads), threads, 1);
                let depths: Vec<_> = links.iter_mut().map(|it| it.fill(wanted_bytes)).collect();
                assert!(depths[0] >= alone_min, "{depths:?}");
                assert!(depths.iter().all(|&depth| depth >= crowded_min), "{depths:?}");
            }
        }
    }

    #[test]
    fn the_budget_holds_and_every_link_finishes_beside_a_stalled_one() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (reads_max, threads) = (rng.usize(1..12), rng.usize(1..5));
            let budget = ReadBudget::new(reads_max, threads);
            let mut links = links(&budget, threads, 4);
            // The first link's READs never complete.
            links[0].fill(1 << 20);
            let mut bodies: Vec<VecDeque<_>> = (0..links.len())
                .map(|nth| (0..nth.min(1) * 8).map(|_| rng.usize(1..700_000)).collect())
                .collect();
            links.iter().for_each(|link| link.0.wakeup.wake());
            // A link acts only when it is woken, or when one of its READs completes.
            loop {
                let is_woken = |link: &Link| link.0.wakeup.wait().now_or_never().is_some();
                let completing = (1..links.len()).filter(|&nth| !links[nth].1.is_empty());
                let nth = if let Some(nth) = links.iter().position(is_woken) {
                    nth
                } else if let Some(nth) = rng.choice(completing.collect::<Vec<_>>()) {
                    let Link(reads, lengths) = &mut links[nth];
                    lengths.pop_front();
                    reads.set_held(lengths.iter().sum());
                    nth
                } else {
                    break;
                };
                while let Some(left) = bodies[nth].front_mut()
                    && let Some(bytes) = links[nth].begin(*left)
                {
                    *left -= bytes;
                    bodies[nth].retain(|&left| left > 0);
                }
                let held: usize = links.iter().flat_map(|link| &link.1).sum();
                assert!(held <= reads_max.max(threads) * READ_BYTES_MAX, "seed {seed}");
            }
            assert!(bodies.iter().all(VecDeque::is_empty), "seed {seed}");
            drop(links);
            assert_eq!(budget.spare.0.load(Relaxed), reads_max.max(threads) / 2, "seed {seed}");
        }
    }
}
