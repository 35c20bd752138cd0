//! Scrubbing: in the background, when an operator asks, and for one replica after a failed read.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::ChunkId;
use cairn_protocol::wire::Class;
use cairn_reactor::sync::Notify;
use cairn_reactor::{Task, now, sleep, spawn};
use cairn_ussfs::{ChunkInfo, ChunkState, Error};
use futures_util::FutureExt;

use crate::metrics;
use crate::store::ChunkStore;
use crate::verify::{UnitScan, WINDOW_BYTES};

const QUEUED_CHECKS_MAX: usize = 1024;
/// Readers of a block that is known to be lost must not keep the disk busy with checks.
const FALSE_ALARM_PAUSE: Duration = Duration::from_millis(250);
/// The first background check comes this soon, so that a node that often restarts still advances.
const FIRST_CHECK_DELAY: Duration = Duration::from_secs(10);
/// How often the background scrub's rate is adjusted to the number of chunks.
const RATE_UPDATE_INTERVAL: Duration = Duration::from_secs(60);

/// Verifies one disk's replicas, and reports the damaged ones.
pub(crate) struct Scrubber {
    store: Rc<ChunkStore>,
    generation: Cell<u64>,
    requested: Notify,
    to_check: RefCell<BTreeSet<ChunkId>>,
    check_requested: Notify,
}

impl Scrubber {
    pub fn new(store: Rc<ChunkStore>) -> Rc<Self> {
        let (generation, requested, to_check, check_requested) = Default::default();
        Rc::new(Self { store, generation, requested, to_check, check_requested })
    }

    /// Each task ends when the disk is retired. A zero `interval` means no background scrub.
    pub fn start(self: &Rc<Self>, interval: Duration, tasks: &mut Vec<Task<()>>) {
        tasks.push(spawn(self.clone().run_checks().map(drop)).abort_on_drop());
        tasks.push(spawn(self.clone().scrub_on_request().map(drop)).abort_on_drop());
        if !interval.is_zero() {
            tasks.push(spawn(self.clone().scrub_in_background(interval).map(drop)).abort_on_drop());
        }
    }

    pub fn request_scrub(&self, generation: u64) {
        if generation > self.generation.get() {
            self.generation.set(generation);
            self.requested.notify_one();
        }
    }

    pub fn request_check(&self, chunk: ChunkId) {
        let mut to_check = self.to_check.borrow_mut();
        if to_check.len() < QUEUED_CHECKS_MAX && to_check.insert(chunk) {
            self.check_requested.notify_one();
        }
    }

    async fn run_checks(self: Rc<Self>) -> Result<(), Error> {
        loop {
            let next = self.to_check.borrow_mut().pop_first();
            match next {
                None => self.check_requested.notified().await,
                Some(chunk) if !self.check(chunk).await? => sleep(FALSE_ALARM_PAUSE).await,
                Some(_) => {}
            }
        }
    }

    async fn scrub_on_request(self: Rc<Self>) -> Result<(), Error> {
        loop {
            self.requested.notified().await;
            let generation = self.generation.get();
            let mut cursor = ChunkId::NONE;
            while let Some(chunk) = self.store.fs.chunk_before(cursor) {
                self.check(chunk).await?;
                cursor = chunk;
            }
            self.store.fs.refresh_metadata().await?;
            self.store.heartbeat.finish_scrub(self.store.fs.id(), generation);
        }
    }

    /// A pass goes from the newest chunk to the oldest, so that new chunks cannot prolong it.
    async fn scrub_in_background(self: Rc<Self>, interval: Duration) -> Result<(), Error> {
        let fs = &self.store.fs;
        let per_chunk = || interval / u32::try_from(fs.chunk_count() + 1).unwrap_or(u32::MAX);
        sleep(per_chunk().min(FIRST_CHECK_DELAY)).await;
        loop {
            let began = now();
            let next = fs.chunk_before(fs.scrub_cursor());
            match next {
                Some(chunk) => drop(self.check(chunk).await?),
                None => fs.refresh_metadata().await?,
            }
            fs.set_scrub_cursor(next.unwrap_or(ChunkId::NONE))?;
            while began.elapsed() < per_chunk() {
                sleep(per_chunk().saturating_sub(began.elapsed()).min(RATE_UPDATE_INTERVAL)).await;
            }
        }
    }

    /// Checks what a replica is known to hold, and returns whether it needs repair.
    async fn check(&self, chunk: ChunkId) -> Result<bool, Error> {
        match self.check_present(chunk).await {
            Err(Error::NoSuchChunk) => Ok(false),
            result => result,
        }
    }

    /// After a crash, appends may lie anywhere in a replica's space beyond its known length.
    async fn tail_is_readable(&self, chunk: ChunkId, info: &ChunkInfo) -> Result<bool, Error> {
        for at in (info.length_bytes..info.allocated_bytes).step_by(WINDOW_BYTES as usize) {
            let length_bytes = WINDOW_BYTES.min(info.allocated_bytes - at);
            let _io_permit = self.store.wait_to_check(Class::Scrub, length_bytes).await;
            match self.store.fs.read(chunk, at, length_bytes).await {
                Err(Error::Unreadable) => return Ok(false),
                result => drop(result?),
            }
        }
        Ok(true)
    }

    async fn check_present(&self, chunk: ChunkId) -> Result<bool, Error> {
        let (fs, stamp) = (&self.store.fs, self.store.stamp(chunk));
        loop {
            let before = fs.info(chunk)?;
            if before.damaged || before.state == ChunkState::Partial {
                return Ok(true);
            }
            let mut scan = UnitScan::new(stamp, before.alignment_bytes, 0..before.length_bytes);
            while let Some(range) = scan.next_window(fs.alignment_bytes())
                && scan.bad_blocks <= before.lost_blocks
            {
                scan.step(&self.store.salvage(Class::Scrub, chunk, &range).await?, range.start);
                self.store.heartbeat.add_checked(range.end - range.start);
            }
            let hidden_tail = !before.exact && !self.tail_is_readable(chunk, &before).await?;
            let after = fs.info(chunk)?;
            // What was cut or deleted during the scan is not damage.
            if after.instance != before.instance || after.length_bytes < before.length_bytes {
                continue;
            }
            let damaged = scan.bad_blocks > after.lost_blocks || hidden_tail && !after.exact;
            if damaged {
                tracing::warn!(disk = %fs.id(), %chunk, "a replica is damaged");
                metrics::DAMAGED.inc();
                fs.set_health(chunk, true, after.lost_blocks)?;
                self.store.report_replica(chunk);
            }
            return Ok(damaged);
        }
    }
}
