//! Group commit: the task that makes a disk's queue durable, with one flush for each batch.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use cairn_reactor::{Buf, disk::DiskOp, sleep};
use futures_util::FutureExt;

use crate::error::is_out_of_space;
use crate::journal::{Journal, JournalUpdate};
use crate::metrics;
use crate::state::{InFlightWrite, Shared, State, skips_flush};
use crate::write_ahead::batch::WriteAheadBatch;
use crate::writes::{write_all, write_and_flush};

const OUT_OF_SPACE_RETRY: Duration = Duration::from_millis(200);

/// A write that has ended, and whether the device had space for it.
type FinishedWrite = (InFlightWrite, bool);

pub(crate) async fn run(shared: Rc<Shared>, mut journal: Journal) {
    let mut batch = Vec::new();
    while shared.require_working().is_ok() {
        if shared.state.borrow().is_idle() {
            shared.queued.notified().await;
        } else if let Err(error) = commit(&shared, &mut journal, &mut batch).await {
            shared.retire(format!("a write or a flush failed: {error}"));
        }
    }
}

async fn commit(
    shared: &Shared,
    journal: &mut Journal,
    batch: &mut Vec<FinishedWrite>,
) -> io::Result<()> {
    let (mut serial, update, ahead) = {
        let state = &mut *shared.state.borrow_mut();
        batch.extend(state.writes.drain(..).map(|write| (write, true)));
        let (table, layout) = (&mut state.table, shared.layout());
        let ahead = state.ring.as_mut().map(|ring| WriteAheadBatch::begin(ring, table, layout));
        let serial = first_queued_piece(state).map_or(state.serial, |serial| serial - 1);
        (serial, take_update(state, journal), ahead.unwrap_or_default())
    };
    let needs_flush = !update.pages.is_empty()
        || !ahead.write_back_writes.is_empty()
        || batch.iter().any(|(write, _)| write.needs_flush);
    // With no flush to share, the record is written through.
    let ahead_ops = [
        issue(shared, &ahead.record_writes, !needs_flush && !skips_flush()),
        issue(shared, &ahead.write_back_writes, false),
    ];
    let mut journaled = had_space(shared, write_all(&shared.disk, &update.pages).await)?;
    for (write, stored) in batch.iter_mut() {
        *stored = had_space(shared, (&mut write.op).await)?;
    }
    let mut ahead_stored = [true; 2];
    for (ops, stored) in ahead_ops.into_iter().zip(&mut ahead_stored) {
        for op in ops {
            *stored &= had_space(shared, op.await)?;
        }
    }
    if needs_flush {
        serial = add_late_writes(shared, batch)?.unwrap_or(serial);
        metrics::FLUSHES.inc();
        if !had_space(shared, shared.disk.flush().await)? {
            batch.iter_mut().for_each(|(_, stored)| *stored = false);
            (journaled, ahead_stored) = (update.pages.is_empty(), [false; 2]);
        }
    }
    if !journaled {
        retry_until_space(shared, &update.pages).await?;
    }
    if !update.invalidation.is_empty() {
        retry_until_space(shared, &update.invalidation).await?;
    }
    let state = &mut *shared.state.borrow_mut();
    state.last_batch_shared = batch.windows(2).any(|pair| pair[0].0.chunk != pair[1].0.chunk)
        || batch.iter().filter(|(write, _)| write.completes_bytes.is_some()).count() > 1
        || !state.writes.is_empty();
    for (write, stored) in batch.drain(..) {
        let Ok(chunk) = state.same_chunk(write.chunk, write.instance) else { continue };
        chunk.end_write(stored, write.completes_bytes);
    }
    state.durable_serial = serial;
    if let Some(ring) = &mut state.ring {
        ahead.finish(ring, &mut state.table, shared.layout().page_bytes, ahead_stored);
        if !ring.due.is_empty() {
            shared.enqueue(state);
        }
    }
    shared.reclaim(state);
    shared.committed.notify_all();
    Ok(())
}

/// The serial of the first piece of a packed append that no batch has taken.
fn first_queued_piece(state: &State) -> Option<u64> {
    state.ring.as_ref()?.queue.front().map(|piece| piece.serial)
}

fn issue(shared: &Shared, writes: &[(u64, Buf)], durable: bool) -> Vec<DiskOp<()>> {
    let issue = |(at, bytes): &(u64, Buf)| {
        metrics::count_write(bytes.len());
        match durable {
            true => shared.disk.write_durable_at(*at, bytes.clone()),
            false => shared.disk.write_at(*at, bytes.clone()),
        }
    };
    writes.iter().map(issue).collect()
}

fn take_update(state: &mut State, journal: &mut Journal) -> JournalUpdate {
    let records = std::mem::take(&mut state.records);
    if !std::mem::take(&mut state.compaction_due) {
        if records.is_empty() {
            return JournalUpdate::default();
        }
        if let Some(update) = journal.append(&records) {
            metrics::JOURNAL_COMMITS.inc();
            return update;
        }
    }
    metrics::COMPACTIONS.inc();
    journal.compact(&state.table)
}

/// Adds the writes that were issued after the batch began and have already ended, unless they may
/// rely on a record or follow a piece that is not in the batch. Returns the serial of the last
/// write added.
fn add_late_writes(shared: &Shared, batch: &mut Vec<FinishedWrite>) -> io::Result<Option<u64>> {
    let mut state = shared.state.borrow_mut();
    let mut serial = None;
    while state.records.is_empty()
        && !state.compaction_due
        && first_queued_piece(&state).is_none()
        && let Some(result) = state.writes.front_mut().and_then(|w| (&mut w.op).now_or_never())
    {
        let write = state.writes.pop_front().expect("it was just polled");
        serial = Some(write.serial);
        batch.push((write, had_space(shared, result)?));
    }
    Ok(serial)
}

/// An append can be refused for lack of space but metadata cannot, so this retries until it fits.
async fn retry_until_space(shared: &Shared, writes: &[(u64, Buf)]) -> io::Result<()> {
    while !had_space(shared, write_and_flush(&shared.disk, writes).await)? {
        sleep(OUT_OF_SPACE_RETRY).await;
    }
    Ok(())
}

fn had_space(shared: &Shared, result: io::Result<()>) -> io::Result<bool> {
    match result {
        Err(error) if is_out_of_space(&error) => {
            shared.note_out_of_space();
            Ok(false)
        }
        result => result.map(|()| true),
    }
}
