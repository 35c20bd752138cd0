//! The limits that one worker's segments share.
//!
//! They are apart from `Cluster` because the stream can reach that, and must see no volume, request
//! or index.

use std::{cell::Cell, rc::Rc};

use cairn_reactor::{Instant, now, sync::Semaphore};

use crate::{Config, index_cache::IndexCache, shares::FairShares};

/// Keeps one volume, GC or the indexes from taking too much of a worker.
pub struct WorkerLimits {
    pub shares: Rc<FairShares>,
    /// Bounds the replays that run at once, and so their memory.
    pub replays: Semaphore,
    /// The same for rounds of GC.
    pub gc_rounds: Semaphore,
    /// When the defragmentation that segments have booked so far will have used up its budget.
    pub defragment_booked_until: Cell<Instant>,
    /// When a client last sent a request. GC pauses while they come.
    pub last_request: Cell<Instant>,
    pub index_cache: IndexCache,
}

impl WorkerLimits {
    pub fn new(config: &Config, thread_count: u16) -> Rc<Self> {
        Rc::new(Self {
            shares: FairShares::new(config.share_window_bytes as usize),
            replays: Semaphore::new(8),
            gc_rounds: Semaphore::new(2),
            defragment_booked_until: Cell::new(now()),
            last_request: Cell::new(now()),
            index_cache: IndexCache::new(config.index_cache_bytes / u64::from(thread_count)),
        })
    }
}
