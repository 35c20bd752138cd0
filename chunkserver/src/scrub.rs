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
use crate::schedule::Direction;
use crate::store::ChunkStore;
use crate::verify::{UnitScan, WINDOW_BYTES};

const QUEUED_CHECKS_MAX: usize = 1024;
/// Readers of a block that is known to be lost must not keep the disk busy with checks.
const FALSE_ALARM_PAUSE: Duration = Duration::from_millis(250);
/// The first background check comes this soon, so that a node that often restarts still advances.
const FIRST_CHECK_DELAY: Duration = Duration::from_secs(10);
/// How often the background scrub's rate is adjusted to the number of chunks.
const RATE_UPDATE_INTERVAL: Duration = Duration::from_secs(60);

/// The scrubs and single checks that a disk has been asked for.
#[derive(Default)]
pub(crate) struct ScrubQueue {
    generation: Cell<u64>,
    requested: Notify,
    to_check: RefCell<BTreeSet<ChunkId>>,
    check_requested: Notify,
}

impl ScrubQueue {
    pub fn request(&self, generation: u64) {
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
}

/// Each task ends when the disk is retired.
pub(crate) fn start(store: &Rc<ChunkStore>) -> Vec<Task<()>> {
    let mut tasks = vec![
        spawn(run_checks(store.clone()).map(drop)).abort_on_drop(),
        spawn(scrub_on_request(store.clone()).map(drop)).abort_on_drop(),
    ];
    if !store.node.config.scrub_interval.is_zero() {
        tasks.push(spawn(scrub_in_background(store.clone()).map(drop)).abort_on_drop());
    }
    tasks
}

async fn run_checks(store: Rc<ChunkStore>) -> Result<(), Error> {
    loop {
        let next = store.scrubs.to_check.borrow_mut().pop_first();
        match next {
            None => store.scrubs.check_requested.notified().await,
            Some(chunk) if !check(&store, chunk).await? => sleep(FALSE_ALARM_PAUSE).await,
            Some(_) => {}
        }
    }
}

async fn scrub_on_request(store: Rc<ChunkStore>) -> Result<(), Error> {
    loop {
        store.scrubs.requested.notified().await;
        let generation = store.scrubs.generation.get();
        let mut cursor = ChunkId::NONE;
        while let Some(chunk) = store.fs.chunk_before(cursor) {
            check(&store, chunk).await?;
            cursor = chunk;
        }
        store.fs.refresh_metadata().await?;
        store.node.heartbeat.finish_scrub(store.fs.id(), generation);
    }
}

/// A pass goes from the newest chunk to the oldest, so that new chunks cannot keep it from ending.
async fn scrub_in_background(store: Rc<ChunkStore>) -> Result<(), Error> {
    let fs = &store.fs;
    let per_chunk = || {
        let steps = u32::try_from(fs.chunk_count() + 1).unwrap_or(u32::MAX);
        store.node.config.scrub_interval / steps
    };
    sleep(per_chunk().min(FIRST_CHECK_DELAY)).await;
    loop {
        let began = now();
        let next = fs.chunk_before(fs.scrub_cursor());
        match next {
            Some(chunk) => drop(check(&store, chunk).await?),
            None => fs.refresh_metadata().await?,
        }
        fs.set_scrub_cursor(next.unwrap_or(ChunkId::NONE))?;
        while began.elapsed() < per_chunk() {
            sleep(per_chunk().saturating_sub(began.elapsed()).min(RATE_UPDATE_INTERVAL)).await;
        }
    }
}

/// Checks what a replica is known to hold, and returns whether it needs repair.
async fn check(store: &ChunkStore, chunk: ChunkId) -> Result<bool, Error> {
    match check_present(store, chunk).await {
        Err(Error::NoSuchChunk) => Ok(false),
        result => result,
    }
}

/// After a crash, appends may lie anywhere between a replica's known length and the end of its space.
async fn tail_is_readable(
    store: &ChunkStore,
    chunk: ChunkId,
    info: &ChunkInfo,
) -> Result<bool, Error> {
    for at in (info.length_bytes..info.allocated_bytes).step_by(WINDOW_BYTES as usize) {
        let length_bytes = WINDOW_BYTES.min(info.allocated_bytes - at);
        store.node.limits.wait_to_check(length_bytes).await;
        let _io_permit =
            store.scheduler.acquire(Direction::Read, Class::Scrub.into(), length_bytes).await;
        match store.fs.read(chunk, at, length_bytes).await {
            Err(Error::Unreadable) => return Ok(false),
            result => drop(result?),
        }
    }
    Ok(true)
}

async fn check_present(store: &ChunkStore, chunk: ChunkId) -> Result<bool, Error> {
    let fs = &store.fs;
    loop {
        let before = fs.info(chunk)?;
        if before.damaged || before.state == ChunkState::Partial {
            return Ok(true);
        }
        let mut scan =
            UnitScan::new(store.stamp(chunk), before.alignment_bytes, 0..before.length_bytes);
        while let Some(range) = scan.next_window(fs.alignment_bytes())
            && scan.bad_blocks <= before.lost_blocks
        {
            let length_bytes = range.end - range.start;
            store.node.limits.wait_to_check(length_bytes).await;
            let bytes = store.salvage(Class::Scrub, chunk, range.start, length_bytes).await?;
            scan.step(&bytes, range.start);
            store.node.heartbeat.add_checked(length_bytes);
        }
        let hidden_tail = !before.exact && !tail_is_readable(store, chunk, &before).await?;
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
            store.report_replica(chunk);
        }
        return Ok(damaged);
    }
}
