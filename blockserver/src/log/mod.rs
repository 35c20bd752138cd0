//! A segment's side of its log: puts writes, trims, cuts and GC's moves into the stream. Once they
//! are durable, it enters them in the map and answers them.

mod admission;
mod change;
mod entries;
mod freeze;
#[cfg(test)]
mod tests;

use std::{
    cell::Cell,
    rc::{Rc, Weak},
    time::Duration,
};

use cairn_fabric::Incoming;
use cairn_protocol::{
    BLOCK_BYTES, Epoch, SnapshotId,
    unit::{Sequence, Trailer, UNIT_STRIDE},
    wire::{self, Code},
};
use cairn_reactor::{
    Buf, BufList, Instant, now, sleep, sleep_until, spawn,
    sync::{Notify, oneshot},
    timeout,
};

pub use self::change::Change;
use self::{
    admission::WriteAdmission,
    change::Merged,
    entries::{Origin, Waiter},
    freeze::{FREEZE_MAX, Freeze},
};
use crate::{
    chunks::{ChunkClient, UnitRange},
    lanes::Outcome,
    map::SegmentMap,
    meta::Closed,
    metrics,
    records::{Address, Record},
    shares::{ShareGuard, VolumeShare},
    stream::{Block, Content, Entry, LogStream, NoSpaceAction, Producer, Queue},
};

/// A full cluster has no spare to give, and a snapshot goes ahead without one.
const SPARE_WAIT_MAX: Duration = Duration::from_millis(500);
/// While its index awaits a checkpoint, a log makes one such append at a time. It cannot stop
/// altogether, since GC's moves come before the checkpoint, and wait in the same queue.
const THROTTLED_APPEND_BYTES: usize = 4 * BLOCK_BYTES;

/// Orders one segment's changes, and is the [`Producer`] of its stream.
pub struct SegmentLog {
    pub stream: LogStream<Origin>,
    pub admission: WriteAdmission,
    pub chunks: ChunkClient,
    pub map: Rc<SegmentMap>,
    pub share: Rc<VolumeShare>,
    freeze: Cell<Option<Freeze>>,
    last_cut: Cell<SnapshotId>,
    last_change: Cell<Instant>,
}

impl SegmentLog {
    /// `gc` is as for [`LogStream::new`].
    pub fn new(map: Rc<SegmentMap>, share: Rc<VolumeShare>, gc: Rc<Notify>) -> Rc<Self> {
        let chunks = map.chunks.clone();
        let (stream, last_change) = (LogStream::new(chunks.clone(), gc), Cell::new(now()));
        let (admission, freeze, last_cut) = Default::default();
        Rc::new(Self { stream, admission, chunks, map, share, freeze, last_cut, last_change })
    }

    /// How long ago a client last changed the segment.
    pub fn idle_for(&self) -> Duration {
        self.last_change.get().elapsed()
    }

    pub fn is_idle(&self) -> bool {
        self.idle_for() >= self.chunks.cluster.config.idle_after
    }

    /// Logs a write or a trim, and answers `request` once it is durable or has failed.
    pub fn change(self: &Rc<Self>, mut change: Change, request: Incoming) {
        self.admission.admit(change.write_id, request, |request| {
            if change.patches.is_empty() {
                return self.enqueue(&change, &Merged::new(), request);
            }
            let (log, pin) = (self.clone(), self.map.pin());
            spawn(async move {
                match log.merge(&mut change).await {
                    Ok(merged) => log.enqueue(&change, &merged, request),
                    Err(code) => log.admission.complete(&change.write_id, request, Err(code)),
                }
                drop(pin);
            });
        });
    }

    /// Merges each patch with its block's newest version. There is no await between reading those
    /// versions and returning, so the caller can log the results as the next versions (safety
    /// rule 4).
    async fn merge(&self, change: &mut Change) -> Result<Merged, Code> {
        let mut pages = Vec::new();
        'again: loop {
            self.chunks.meta.check_open()?;
            self.admission.check(&change.write_id)?;
            let mut merged = Merged::new();
            for patch in &mut change.patches {
                let pending = entries::pending_version(&self.stream.state().queue, patch.block);
                let newest = match pending {
                    Some(version) => version,
                    None if self.map.stored_at(patch.block) == Err(Code::Busy) => {
                        pages.push(self.map.hold_pages(patch.block..patch.block + 1).await?);
                        continue 'again;
                    }
                    None => match (self.map.stored_at(patch.block)?, &patch.base) {
                        (None, _) => None,
                        (Some(at), Some((read, base))) if at == *read => Some(base.clone()),
                        (Some(at), _) => {
                            patch.base = Some((at, self.read_block(patch.block, at).await?));
                            continue 'again;
                        }
                    },
                };
                merged.push(patch.apply(newest));
            }
            return Ok(merged);
        }
    }

    async fn read_block(&self, block: u32, at: Address) -> Result<Block, Code> {
        let wanted = UnitRange { offset_bytes: at.offset_bytes, units: 1, first_block: block };
        let unit = self.chunks.read(at.chunk, wanted).await?.ok_or(Code::Lost)?;
        Ok(Block { data: unit.slice(..BLOCK_BYTES), crc: Trailer::of(&unit).data_crc })
    }

    fn enqueue(&self, change: &Change, merged: &Merged, request: Incoming) {
        let (write_id, trims, blocks) =
            (change.write_id, change.trims(merged), change.blocks(merged));
        self.last_change.set(now());
        self.append(write_id.attachment, trims, blocks, Waiter::Change(write_id, request));
    }

    /// Queues records and blocks, and has `waiter` told when all of them are durable.
    fn append(
        &self,
        attachment: Epoch,
        records: impl Iterator<Item = Record>,
        blocks: impl Iterator<Item = (u32, Block)>,
        waiter: Waiter,
    ) {
        self.freeze.update(|freeze| freeze.map(|freeze| freeze.holding(attachment)));
        let held = self.freeze.get().is_some();
        self.stream.submit(|queue| {
            records.for_each(|record| entries::push_record(queue, record, attachment, held));
            // Data goes last, so that the waiter is refused with it if there is no space.
            let blocks = blocks.map(|(number, block)| Content::Data(number, block));
            blocks.for_each(|content| entries::push(queue, content, attachment, held));
            queue.origins_mut().next_back().expect("something was pushed").waiters.push(waiter);
            queue.expects_writes |= attachment != Epoch::NONE;
        });
    }

    /// Queues the segment's own records at once. The future ends when they are durable.
    pub fn append_records(&self, records: Vec<Record>) -> impl Future<Output = Result<(), Closed>> {
        let (signal, durable) = oneshot::channel();
        self.append(Epoch::NONE, records.into_iter(), std::iter::empty(), Waiter::Signal(signal));
        async { durable.await.or(Err(Closed)) }
    }

    /// Tells a unit's waiters its outcome.
    fn finish(&self, entry: Entry<Origin>, outcome: Outcome) {
        for waiter in entry.origin.waiters {
            match waiter {
                Waiter::Change(id, request) => self.admission.complete(&id, request, outcome),
                Waiter::Refused(id, request) => {
                    self.admission.complete(&id, request, outcome.and(Err(Code::NoSpace)));
                }
                Waiter::Signal(signal) if outcome.is_ok() => drop(signal.send(())),
                Waiter::Signal(_) => {}
            }
        }
    }

    /// Refuses the changes that are not yet acknowledged, once the epoch is over.
    pub fn close(&self) {
        self.stream.close(|entry| self.finish(entry, Err(Code::NotOwner)));
    }

    /// Shuts out earlier attachments, and waits until none of their changes is queued.
    pub async fn announce(self: &Rc<Self>, announce: wire::Announce) -> Outcome {
        self.admission.raise_attachment(announce.attachment);
        self.stream.expect_writes(None);
        let is_earlier =
            |it: &Entry<Origin>| (Epoch(1)..announce.attachment).contains(&it.origin.attachment);
        Ok(self.stream.wait_until(|state| !state.queue.entries().any(is_earlier)).await?)
    }

    pub async fn prepare(self: &Rc<Self>, _: wire::Prepare) -> Result<((), BufList), Code> {
        // The cut needs a chunk, and a segment that is being written needs another after it.
        let written = !self.is_idle();
        self.stream.expect_writes(Some(written));
        let ready =
            self.stream.wait_until(|it| !it.spares.is_empty() || it.open.is_some() && !written);
        timeout(SPARE_WAIT_MAX, ready).await.unwrap_or(Ok(()))?;
        Ok(((), if self.is_idle() { Buf::copy_from(&[1]).into() } else { BufList::new() }))
    }

    pub async fn freeze(self: &Rc<Self>, wire::Freeze { snapshot, .. }: wire::Freeze) -> Outcome {
        let (meta, earlier) = (&self.chunks.meta, self.freeze.get());
        meta.check_open()?;
        // A retry must not move a cut that has been made.
        let is_new = snapshot > self.last_cut.get() && self.map.index().version(snapshot).is_none();
        let is_taken = earlier.is_some_and(|earlier| earlier.began.elapsed() < FREEZE_MAX);
        if !is_new || is_taken || !meta.borrow().keeps_snapshot(snapshot) {
            return Err(Code::Aborted);
        }
        // End any earlier freeze. Its coordinator has died, or will try again.
        self.resume(self.last_cut.replace(snapshot));
        let durable = self.append_records(vec![Record::Cut { snapshot }]);
        self.freeze.set(Some(Freeze { snapshot, began: now(), end_by: None }));
        spawn(Self::limit_freeze(Rc::downgrade(self), snapshot));
        durable.await?;
        // The snapshot may have been abandoned while its cut was being appended.
        if !meta.borrow().keeps_snapshot(snapshot) {
            meta.refresh_soon();
        }
        Ok(())
    }

    /// Ends a freeze that has held a change for too long. One that holds nothing back may last,
    /// since thousands of segments take long to cut.
    async fn limit_freeze(log: Weak<Self>, snapshot: SnapshotId) -> Option<bool> {
        let deadline = loop {
            sleep(FREEZE_MAX).await;
            let log = log.upgrade()?;
            let is_kept = log.chunks.meta.borrow().keeps_snapshot(snapshot);
            let freeze = log.freeze.get().filter(|freeze| freeze.snapshot == snapshot && is_kept);
            let Some(Freeze { end_by, .. }) = freeze else { break now() };
            if let Some(due) = end_by.filter(|&due| due <= now() + FREEZE_MAX) {
                break due;
            }
        };
        sleep_until(deadline).await;
        Some(log.upgrade()?.resume(snapshot))
    }

    /// Returns whether changes were still held back for `snapshot`.
    fn resume(&self, snapshot: SnapshotId) -> bool {
        let was_frozen = self.freeze.get().is_some_and(|freeze| freeze.snapshot == snapshot);
        if was_frozen {
            self.freeze.set(None);
            self.stream.submit(Queue::release_held);
        }
        was_frozen
    }

    pub async fn unfreeze(self: &Rc<Self>, request: wire::Unfreeze) -> Outcome {
        self.chunks.meta.check_open()?;
        if !self.resume(request.snapshot) || self.map.index().version(request.snapshot).is_none() {
            return Err(Code::Aborted);
        }
        // A clone can share only sealed chunks.
        self.stream.roll().await?;
        Ok(self.chunks.meta.commit_seals().await?)
    }
}

impl Producer for SegmentLog {
    type Origin = Origin;
    type Charge = ShareGuard;

    fn room_bytes(&self, backlog_bytes: usize, is_idle: bool) -> usize {
        let room_bytes = self.share.append_room_bytes(backlog_bytes, is_idle);
        match self.map.awaits_checkpoint() {
            true if is_idle => room_bytes.min(THROTTLED_APPEND_BYTES),
            true => 0,
            false => room_bytes,
        }
    }

    fn charge(&self, bytes: usize) -> ShareGuard {
        if self.map.awaits_checkpoint() {
            metrics::THROTTLED_APPENDS.inc();
        }
        self.share.append(bytes)
    }

    fn acknowledge(
        &self,
        first: Address,
        last: Sequence,
        entries: impl Iterator<Item = Entry<Origin>>,
    ) -> u64 {
        let mut freed_blocks = 0;
        self.map.apply(first.chunk, last, |batch| {
            for (nth, entry) in (0..).zip(entries) {
                let offset_bytes = first.offset_bytes + nth * UNIT_STRIDE;
                match &entry.content {
                    Content::Data(block, _) => batch.write(*block, offset_bytes),
                    Content::Records(list) => freed_blocks += u64::from(batch.apply(list)),
                }
                // A reply is only queued here, and no request is served before the batch has ended.
                self.finish(entry, Ok(()));
            }
        });
        freed_blocks * u64::from(UNIT_STRIDE)
    }

    fn handle_no_space(
        &self,
        action: NoSpaceAction,
        unsent: Vec<Entry<Origin>>,
        queue: &mut Queue<Origin>,
    ) {
        let refused = entries::prioritize_gc(queue, unsent, action);
        refused.into_iter().for_each(|entry| self.finish(entry, Err(Code::NoSpace)));
    }
}
