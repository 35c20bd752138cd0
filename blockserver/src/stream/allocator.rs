//! Keeps chunks ready for the log, so that a write seldom waits for the masters, and commits the
//! seals and discards that are queued.

use std::time::Duration;

use cairn_protocol::pb::{ChunkPurpose, segment_updated::Shortage};
use cairn_reactor::{Instant, now, sleep};
use futures_util::future::select;

use super::{
    Entry, LogStream, NoSpaceAction, Producer,
    state::{ChunkDemand, ReadyChunk},
};
use crate::{chunks::ChunkSpec, meta::Closed};

/// The pause before a failed allocation is retried: while the log waits for it, and for a spare.
const URGENT_RETRY: Duration = Duration::from_millis(25);
const SPARE_RETRY: Duration = Duration::from_millis(250);
/// The masters learn of garbage from heartbeats, so their first "no space" may be out of date.
const REPORTING_DELAY: Duration = Duration::from_millis(750);
/// How long a trim waits for room in the reserve, which others mostly hold for moments only.
const RESERVE_TIMEOUT: Duration = Duration::from_secs(30);

/// Allocates the stream's chunks, and tells `producer` when there is no space for them.
pub async fn run_allocator<P: Producer>(
    stream: &LogStream<P::Origin>,
    producer: &P,
) -> Result<(), Closed> {
    let (meta, config) = (&stream.chunks.meta, &stream.chunks.cluster.config);
    let wakeup = stream.state().allocator.clone();
    let (mut short_since, mut next_spare_at) = (None::<Instant>, now());
    let (mut reserve_short_since, mut was_exhausted) = (None::<Instant>, false);
    loop {
        let demand = stream.state().demand();
        if demand == ChunkDemand::Nothing || demand == ChunkDemand::Spare && now() < next_spare_at {
            reserve_short_since = None;
            meta.commit_seals().await?;
            select(wakeup.notified(), meta.discarded()).await;
            continue;
        }
        let Err(shortage) = add_chunk(stream, false).await? else {
            (short_since, reserve_short_since) = (None, None);
            continue;
        };
        next_spare_at = now() + SPARE_RETRY;
        if stream.state().demand() != ChunkDemand::Urgent {
            continue;
        }
        if shortage == Shortage::Domains {
            sleep(SPARE_RETRY / 2).await;
            continue;
        }
        let is_exhausted = shortage == Shortage::Space && meta.usage().reclaimable_bytes == 0;
        // A trim or a deletion on a full cluster restarts the writes' timeout.
        if std::mem::replace(&mut was_exhausted, is_exhausted) && !is_exhausted {
            short_since = None;
        }
        let waited = short_since.get_or_insert_with(now).elapsed();
        let timeout = if is_exhausted { REPORTING_DELAY } else { config.space_patience };
        let action = match reserve_short_since {
            Some(since) if since.elapsed() >= RESERVE_TIMEOUT => NoSpaceAction::FailChanges,
            _ if waited >= timeout => NoSpaceAction::FailData,
            _ => NoSpaceAction::Wait,
        };
        // Until an abandoned chunk is sealed, recovery could still adopt what was sent to it.
        if meta.borrow().seals.is_empty() {
            let is_short = handle_no_space(stream, producer, action).await?;
            reserve_short_since = is_short.then(|| reserve_short_since.unwrap_or_else(now));
        }
        sleep(URGENT_RETRY).await;
    }
}

/// Lets the producer fail or reorder what waits, and takes a chunk from the reserve if records then
/// come first. Returns whether the reserve had none.
async fn handle_no_space<P: Producer>(
    stream: &LogStream<P::Origin>,
    producer: &P,
    action: NoSpaceAction,
) -> Result<bool, Closed> {
    let needs_reserve = {
        let state = &mut *stream.state.borrow_mut();
        state.gc.notify_one();
        producer.handle_no_space(action, state.queue.take_unsent(), &mut state.queue);
        !state.queue.unsent().next().is_none_or(Entry::is_data)
            && state.demand() == ChunkDemand::Urgent
    };
    stream.progress.notify_all();
    stream.writer.notify_one();
    Ok(needs_reserve && add_chunk(stream, true).await?.is_err())
}

async fn add_chunk<T>(
    stream: &LogStream<T>,
    from_reserve: bool,
) -> Result<Result<(), Shortage>, Closed> {
    let wanted_bytes = stream.state().wanted_bytes(from_reserve);
    let packed = !from_reserve && stream.state.borrow_mut().wants_packed();
    let spec = ChunkSpec {
        purpose: ChunkPurpose::Log,
        scheme: None,
        from_reserve,
        least_copies: 0,
        packed,
    };
    let (chunk, created) = match stream.chunks.create(spec, wanted_bytes).await? {
        Ok(mut chunks) => (chunks.remove(0), now()),
        Err(shortage) => return Ok(Err(shortage)),
    };
    // Only now that every replica exists does the chunk join the log. So a replica that a later
    // owner does not find was lost, and an owner that has been replaced never gets this far.
    let position = stream.chunks.meta.activate(&chunk).await?;
    let spare = ReadyChunk { chunk, position, from_reserve, wanted_bytes, created, end_bytes: 0 };
    stream.state.borrow_mut().add_spare(spare);
    stream.writer.notify_one();
    stream.progress.notify_all();
    Ok(Ok(()))
}
