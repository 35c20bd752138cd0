//! The bounds on requests in flight, from their header until their reply has been sent.
//!
//! Each connection has a little memory of its own, so that it makes progress whatever the others
//! do. It reserves the rest from the gateway's shared pools.

use std::{
    cell::Cell,
    collections::VecDeque,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use cairn_reactor::{remote::oneshot, sync::Notify};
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
        let (requests, bytes, own_bytes, reservations, released) = Default::default();
        Rc::new(Self { pools, requests, bytes, own_bytes, reservations, released })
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
        self.grant(bytes, reservation)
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
        budget.requests.update(|requests| requests - 1);
        budget.bytes.update(|held| held - *bytes);
        budget.released.notify_all();
    }
}
