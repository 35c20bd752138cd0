//! Writes, zeroes and trims.
//!
//! Each runs in a task of its own. A change that has been sent may take effect at any time until it
//! is answered, so it has to keep its place in the order even if its caller drops the future.

use std::{cell::RefCell, future::poll_fn};

use cairn_protocol::{
    Epoch, Piece, crc32c,
    stats::Operation,
    wire::{Write, Zero, block_parts},
};
use cairn_reactor::{Buf, BufList, BufMut, spawn};
use futures_util::{StreamExt, stream};

use crate::{
    Error, Queue, Result,
    lane::{ChangeSeq, Lane},
    pieces::{BLOCK, PIECES_AT_ONCE, blocks_of, first_piece, pieces, to_usize},
    segment_client::SEGMENTS_AT_ONCE,
};

/// What to do to a range.
pub enum Change {
    Write(Buf),
    /// Makes it read as zeros, and frees its whole blocks.
    Zero {
        length_bytes: u64,
    },
    /// Like `Zero`, but on a full cluster it leaves partial blocks alone instead of failing.
    Trim {
        length_bytes: u64,
    },
}

impl Change {
    pub fn length_bytes(&self) -> u64 {
        match *self {
            Self::Write(ref data) => data.len() as u64,
            Self::Zero { length_bytes } | Self::Trim { length_bytes } => length_bytes,
        }
    }
}

impl Queue {
    /// Writes `data`, durably. Like every change it is submitted by this call, not by the first
    /// poll, and it goes on if the future is dropped. After an error, any part of it may have
    /// taken effect.
    pub fn write(&self, offset_bytes: u64, data: Buf) -> impl Future<Output = Result<()>> + use<> {
        spawn(self.enter(offset_bytes, Change::Write(data)).run())
    }

    /// See [`Change::Zero`] and [`Queue::write`].
    pub fn zero(
        &self,
        offset_bytes: u64,
        length_bytes: u64,
    ) -> impl Future<Output = Result<()>> + use<> {
        spawn(self.enter(offset_bytes, Change::Zero { length_bytes }).run())
    }

    /// See [`Change::Trim`] and [`Queue::write`].
    pub fn trim(
        &self,
        offset_bytes: u64,
        length_bytes: u64,
    ) -> impl Future<Output = Result<()>> + use<> {
        spawn(self.enter(offset_bytes, Change::Trim { length_bytes }).run())
    }

    /// Submits a change and calls `done` with its result, which saves a task for a caller that
    /// would only wait.
    pub fn submit(
        &self,
        offset_bytes: u64,
        change: Change,
        done: impl FnOnce(Result<()>) + 'static,
    ) {
        let submitted = self.enter(offset_bytes, change);
        spawn(async move { done(submitted.run().await) });
    }

    /// Waits until the queue has no change in flight.
    pub async fn drain(&self) {
        while !self.0.in_flight.borrow().is_empty() {
            self.0.drained.notified().await;
        }
    }

    fn enter(&self, offset_bytes: u64, change: Change) -> SubmittedChange {
        let range = offset_bytes..offset_bytes.saturating_add(change.length_bytes());
        let seq = self.0.in_flight.borrow_mut().enter(range);
        let attachment = self.volume().0.attachment();
        SubmittedChange { queue: self.clone(), seq, attachment, offset_bytes, change }
    }

    fn lane(&self) -> Result<&Lane> {
        if let Some(lane) = self.0.lane.get() {
            return Ok(lane);
        }
        let lane = self.volume().0.lanes.take()?;
        Ok(self.0.lane.get_or_init(|| lane))
    }
}

/// A change that holds its place in its queue's order.
struct SubmittedChange {
    queue: Queue,
    seq: ChangeSeq,
    attachment: Epoch,
    offset_bytes: u64,
    change: Change,
}

impl Drop for SubmittedChange {
    fn drop(&mut self) {
        let mut in_flight = self.queue.0.in_flight.borrow_mut();
        in_flight.leave(self.seq);
        if in_flight.is_empty() {
            self.queue.0.drained.notify_all();
        }
    }
}

impl SubmittedChange {
    async fn run(self) -> Result<()> {
        let (queue, volume) = (&self.queue, &self.queue.volume().0);
        let (offset_bytes, length_bytes) = (self.offset_bytes, self.change.length_bytes());
        if self.attachment == Epoch::NONE {
            return Err(volume.snapshot.as_ref().map_or(Error::NotAttached, |_| Error::ReadOnly));
        }
        volume.check_range(offset_bytes, length_bytes).await?;
        if length_bytes == 0 {
            return Ok(());
        }
        let has_data = matches!(self.change, Change::Write(_));
        volume.apply_limits(self.attachment, if has_data { length_bytes } else { 0 }).await?;
        poll_fn(|context| queue.0.in_flight.borrow_mut().poll_unblocked(self.seq, context)).await;
        let operation = if has_data { Operation::Write } else { Operation::Trim };
        let count = |()| queue.0.segments.meter.count(operation, length_bytes);
        if let Change::Write(data) = &self.change {
            let piece = first_piece(&volume.geometry, offset_bytes, length_bytes);
            if piece.length_bytes == length_bytes {
                return self.write(piece, data).await.map(count);
            }
        }
        // Boxed, to keep the task of a small write small.
        Box::pin(self.run_in_parts()).await.map(count)
    }

    async fn run_in_parts(&self) -> Result<()> {
        let (offset_bytes, length_bytes) = (self.offset_bytes, self.change.length_bytes());
        let geometry = &self.queue.volume().0.geometry;
        let Change::Write(data) = &self.change else {
            let spans = geometry.spans(offset_bytes, length_bytes);
            return run_all(spans.map(|span| self.clear(span)), SEGMENTS_AT_ONCE).await;
        };
        let writes = pieces(geometry, offset_bytes, length_bytes).map(async |(at, piece)| {
            let (at, length) = (to_usize(at), to_usize(piece.length_bytes));
            self.write(piece, &data.slice(at..at + length)).await
        });
        run_all(writes, PIECES_AT_ONCE).await
    }

    async fn write(&self, piece: Piece, data: &Buf) -> Result<()> {
        let Piece { segment, offset_bytes, length_bytes } = piece;
        let mut crcs = BufMut::new(blocks_of(piece).len() * size_of::<u32>());
        for (crc, part) in crcs.as_chunks_mut().0.iter_mut().zip(block_parts(offset_bytes, data)) {
            *crc = crc32c(part).to_le_bytes();
        }
        let (crcs, router) = (crcs.freeze(), self.queue.0.segments.router(segment));
        let serial = router.serials.issue(self.queue.lane()?);
        let make = |target| {
            let mut body = BufList::from(data.clone());
            body.push(crcs.clone());
            let write_id = serial.write_id(self.attachment);
            (Write { target, write_id, offset_bytes, length_bytes }, body)
        };
        self.queue.0.segments.call_owner(&router, self.attachment, make, |(), _, _| Some(())).await
    }

    async fn clear(&self, span: Piece) -> Result<()> {
        match (self.zero(span).await, &self.change) {
            (Err(Error::NoSpace), Change::Trim { .. }) => {
                let offset_bytes = span.offset_bytes.next_multiple_of(BLOCK);
                let end_bytes = (span.offset_bytes + span.length_bytes) / BLOCK * BLOCK;
                match end_bytes.saturating_sub(offset_bytes) {
                    0 => Ok(()),
                    length_bytes => self.zero(Piece { offset_bytes, length_bytes, ..span }).await,
                }
            }
            (result, _) => result,
        }
    }

    async fn zero(&self, span: Piece) -> Result<()> {
        let Piece { segment, offset_bytes, length_bytes } = span;
        let router = self.queue.0.segments.router(segment);
        if !router.is_written(self.attachment).await? {
            return Ok(());
        }
        let serial = router.serials.issue(self.queue.lane()?);
        let make = |target| {
            let write_id = serial.write_id(self.attachment);
            (Zero { target, write_id, offset_bytes, length_bytes }, BufList::default())
        };
        self.queue.0.segments.call_owner(&router, self.attachment, make, |(), _, _| Some(())).await
    }
}

/// Runs `parts`, `at_once` at a time. After a failure it starts no more, but waits for those in
/// flight, so that none takes effect after a later change.
async fn run_all(
    parts: impl Iterator<Item = impl Future<Output = Result<()>>>,
    at_once: usize,
) -> Result<()> {
    let failure = RefCell::new(None);
    let parts = parts.take_while(|_| failure.borrow().is_none());
    let mut results = stream::iter(parts).buffer_unordered(at_once);
    while let Some(result) = results.next().await {
        if let Err(error) = result {
            failure.borrow_mut().get_or_insert(error);
        }
    }
    failure.take().map_or(Ok(()), Err)
}
