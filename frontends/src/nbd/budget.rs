//! The bounds on requests in flight, from their header until their reply has been sent.
//!
//! Each connection has a little memory of its own, so that it makes progress whatever the others
//! do. It reserves the rest from the gateway's shared pools. A busy connection reuses its
//! reservations for a while, since each one writes a cache line that all threads share.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::{Rc, Weak},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use cairn_reactor::{remote::oneshot, sleep, spawn, sync::Notify};
use parking_lot::Mutex;

const CONNECTION_REQUESTS_MAX: usize = 256;
/// A larger request is admitted when the connection has nothing else in flight.
const CONNECTION_MAX_BYTES: usize = 8 * footprint(1 << 20);
/// The bound for a rate-limited volume, whose requests hold shared memory while they are throttled.
const LIMITED_MAX_BYTES: usize = 2 * footprint(1 << 20);
const OWN_BYTES: usize = 64 << 10;
/// Larger requests have a separate pool, or two of them could block all other requests.
const SMALL_MAX_BYTES: usize = footprint(4 << 20);
const SMALL_POOL_BYTES: usize = 48 << 20;
const LARGE_POOL_BYTES: usize = 2 * footprint(32 << 20);
/// The longest that a connection keeps a reservation that no request uses.
const SPARE_FOR: Duration = Duration::from_millis(10);

/// The most memory that a request takes. Buffers are up to an eighth larger than asked for, a write
/// has a page of checksums, and a read comes as whole blocks with trailers.
const fn footprint(payload_bytes: usize) -> usize {
    payload_bytes + payload_bytes / 7 + (12 << 10)
}

/// The memory that all connections share: for small requests, and for large ones.
#[derive(Clone)]
pub struct Pools([Arc<Pool>; 2]);

impl Pools {
    pub fn new() -> Self {
        Self([SMALL_POOL_BYTES, LARGE_POOL_BYTES].map(|bytes| {
            Arc::new(Pool { free_bytes: bytes.into(), waiting: 0.into(), queue: Mutex::default() })
        }))
    }
}

/// Serves reservations from any thread in order of arrival. It takes its lock only when it is short
/// of memory.
struct Pool {
    free_bytes: AtomicUsize,
    waiting: AtomicUsize,
    queue: Mutex<VecDeque<(usize, oneshot::Sender<Reservation>)>>,
}

/// Bytes taken from a pool, and returned on drop.
struct Reservation {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Pool {
    fn has_waiters(&self) -> bool {
        self.waiting.load(SeqCst) > 0
    }

    fn try_reserve(self: &Arc<Self>, bytes: usize) -> Option<Reservation> {
        self.free_bytes.fetch_update(SeqCst, SeqCst, |free| free.checked_sub(bytes)).ok()?;
        Some(Reservation { pool: self.clone(), bytes })
    }

    async fn reserve(self: &Arc<Self>, bytes: usize) -> Reservation {
        if !self.has_waiters()
            && let Some(reservation) = self.try_reserve(bytes)
        {
            return reservation;
        }
        let (sender, receiver) = oneshot::channel();
        self.waiting.fetch_add(1, SeqCst);
        self.queue.lock().push_back((bytes, sender));
        self.wake_waiters();
        receiver.await.expect("a waiter leaves the queue only with its reservation")
    }

    fn wake_waiters(self: &Arc<Self>) {
        loop {
            let mut queue = self.queue.lock();
            let Some(reservation) = queue.front().and_then(|(bytes, _)| self.try_reserve(*bytes))
            else {
                return;
            };
            let (_, waiter) = queue.pop_front().expect("just seen");
            self.waiting.fetch_sub(1, SeqCst);
            // If the waiter is gone, the reservation is dropped here, which takes the lock again.
            drop(queue);
            drop(waiter.send(reservation));
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.free_bytes.fetch_add(self.bytes, SeqCst);
        if self.pool.has_waiters() {
            self.pool.wake_waiters();
        }
    }
}

/// Accounts for one connection's requests in flight. Only one task may admit requests.
pub struct MemoryBudget {
    pools: Pools,
    requests: Cell<usize>,
    bytes: Cell<usize>,
    own_bytes: Cell<usize>,
    /// How many reservations the connection has in each pool.
    reservations: [Cell<usize>; 2],
    /// The reservations of small requests that have ended. `Some` while a task expires them.
    spare: RefCell<Option<Vec<Reservation>>>,
    released: Notify,
}

/// One request's share of the budget, returned on drop.
pub struct MemoryGrant {
    budget: Rc<MemoryBudget>,
    bytes: usize,
    reservation: Option<Reservation>,
}

fn pool_for(bytes: usize) -> usize {
    usize::from(bytes > SMALL_MAX_BYTES)
}

impl MemoryBudget {
    pub fn new(pools: Pools) -> Rc<Self> {
        let (requests, bytes, own_bytes, reservations, spare, released) = Default::default();
        Rc::new(Self { pools, requests, bytes, own_bytes, reservations, spare, released })
    }

    /// Waits for room for a request.
    pub async fn admit(self: &Rc<Self>, payload_bytes: usize, limited: bool) -> MemoryGrant {
        let max_bytes = if limited { LIMITED_MAX_BYTES } else { CONNECTION_MAX_BYTES };
        let bytes = footprint(payload_bytes);
        let pool = &self.pools.0[pool_for(bytes)];
        let reservation = loop {
            let fits = self.requests.get() < CONNECTION_REQUESTS_MAX
                && (self.requests.get() == 0 || self.bytes.get() + bytes <= max_bytes);
            if fits && self.own_bytes.get() + bytes <= OWN_BYTES {
                self.own_bytes.update(|own| own + bytes);
                break None;
            }
            if fits && let Some(reservation) = self.take_spare(bytes) {
                break Some(reservation);
            }
            if fits && bytes > OWN_BYTES {
                break Some(pool.reserve(bytes).await);
            }
            // A small request skips the pool's queue: the connection's own memory is free sooner.
            if fits
                && !pool.has_waiters()
                && let Some(reservation) = pool.try_reserve(bytes)
            {
                break Some(reservation);
            }
            self.released.notified().await;
        };
        if reservation.is_some() && self.spare.borrow().is_none() {
            self.spare.replace(Some(Vec::new()));
            spawn(Self::expire_spares(Rc::downgrade(self)));
        }
        self.grant(bytes, reservation)
    }

    /// Gives all spare reservations back unless the latest one fits. So a connection never holds
    /// more than its requests have needed at once.
    fn take_spare(&self, bytes: usize) -> Option<Reservation> {
        let mut spare = self.spare.borrow_mut();
        let spare = spare.as_mut()?;
        let fitting = spare.pop_if(|last| last.bytes == bytes && !last.pool.has_waiters());
        if fitting.is_none() {
            spare.clear();
        }
        fitting
    }

    async fn expire_spares(budget: Weak<Self>) {
        loop {
            sleep(SPARE_FOR).await;
            let Some(budget) = budget.upgrade() else { return };
            let is_busy = budget.spare.take().is_some_and(|spare| !spare.is_empty());
            if !is_busy {
                return;
            }
            budget.spare.replace(Some(Vec::new()));
        }
    }

    /// Accounts for replies that were still unsent at a reload. They are already in memory, so this
    /// does not wait.
    pub fn admit_unsent(self: &Rc<Self>, bytes: usize) -> MemoryGrant {
        let reservation = self.pools.0[pool_for(bytes)].try_reserve(bytes);
        if reservation.is_none() {
            self.own_bytes.update(|own| own + bytes);
        }
        self.grant(bytes, reservation)
    }

    fn grant(self: &Rc<Self>, bytes: usize, reservation: Option<Reservation>) -> MemoryGrant {
        self.reservations[pool_for(bytes)]
            .update(|count| count + usize::from(reservation.is_some()));
        self.requests.update(|requests| requests + 1);
        self.bytes.update(|held| held + bytes);
        MemoryGrant { budget: self.clone(), bytes, reservation }
    }

    /// Whether the connection holds memory of a pool that has waiters.
    pub fn is_blocking_others(&self) -> bool {
        let mut pools = self.pools.0.iter().zip(&self.reservations);
        pools.any(|(pool, reservations)| reservations.get() > 0 && pool.has_waiters())
    }

    /// Waits until nothing is in flight.
    pub async fn idle(&self) {
        while self.requests.get() > 0 {
            self.released.notified().await;
        }
    }
}

impl Drop for MemoryGrant {
    fn drop(&mut self) {
        let Self { budget, bytes, reservation } = self;
        match reservation {
            Some(_) => budget.reservations[pool_for(*bytes)].update(|count| count - 1),
            None => budget.own_bytes.update(|own| own - *bytes),
        }
        if let Some(spare) = &mut *budget.spare.borrow_mut() {
            spare.extend(
                reservation.take_if(|it| pool_for(it.bytes) == 0 && !it.pool.has_waiters()),
            );
        }
        budget.requests.update(|requests| requests - 1);
        budget.bytes.update(|held| held - *bytes);
        budget.released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_connection_leaves_the_pool_alone_and_an_idle_one_gives_everything_back() {
        const BYTES: usize = 128 << 10;
        cairn_reactor::block_on(async {
            let pools = Pools::new();
            let taken = || SMALL_POOL_BYTES - pools.0[0].free_bytes.load(SeqCst);
            let budget = MemoryBudget::new(pools.clone());
            let mut grants = VecDeque::new();
            for _ in 0..8 {
                grants.push_back(budget.admit(BYTES, false).await);
            }
            for _ in 0..100 {
                grants.pop_front();
                assert_eq!(taken(), 8 * footprint(BYTES));
                grants.push_back(budget.admit(BYTES, false).await);
                assert_eq!(taken(), 8 * footprint(BYTES));
            }
            grants.clear();
            let other_size = budget.admit(2 * BYTES, false).await;
            assert_eq!(taken(), footprint(2 * BYTES));
            drop(other_size);
            let expired = async {
                while taken() > 0 {
                    sleep(SPARE_FOR).await;
                }
            };
            cairn_reactor::timeout(Duration::from_secs(60), expired).await.unwrap();
        });
    }
}
