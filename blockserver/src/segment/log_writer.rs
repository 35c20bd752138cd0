//! Appends the log's units to its open chunk, and acknowledges them in order.
//!
//! There is no timer in group commit: what arrives while earlier appends are in flight goes out
//! together in the next.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    rc::Rc,
    task::Poll,
    time::Duration,
};

use cairn_fabric::{CallError, SharedBody, SplitAppend, Transport, count_layout_copy};
use cairn_protocol::{
    BLOCK_BYTES, Level, crc32c,
    unit::{
        self, APPEND_MAX_UNITS, Kind, Sequence, TRAILER_BYTES, Trailer, UNIT_BYTES, UNIT_STRIDE,
    },
    wire,
};
use cairn_reactor::{Buf, BufList, BufMut, Instant, now, sleep_until};
use zerocopy::IntoBytes;

use super::{
    Closed, Segment,
    fan_out::{FanOut, ReplicaFailure},
    log::{Content, Log, ReadyChunk},
    meta::Chunk,
};
use crate::{metrics, policy, records, shares::ShareGuard, tail::APPENDS_IN_FLIGHT_MAX};

/// The most small appends in flight. More would only make each of them smaller. Even the second
/// does not pay while the worker's other segments keep the disks busy.
const SMALL_IN_FLIGHT_MAX: usize = 2;
/// An append of this many units gains little from waiting for more.
const LARGE_UNITS: usize = 64;
/// How often a log that has no usable chunk looks again, since a disk's penalty runs out silently.
const BLOCKED_RECHECK: Duration = Duration::from_millis(250);
/// The pause after a replica had no room for an append. It doubles while that keeps happening.
const BUSY_PAUSE_MIN: Duration = Duration::from_millis(4);
const BUSY_PAUSE_MAX: Duration = Duration::from_millis(256);

/// An append that has been sent to the replicas and is not yet acknowledged.
struct InFlightAppend {
    fan_out: FanOut<wire::Append>,
    chunk: Rc<Chunk>,
    offset_bytes: u32,
    units: u32,
    _share: ShareGuard,
    _counted: Rc<()>,
}

/// The state of the task that appends to the log.
struct LogWriter {
    appends: VecDeque<InFlightAppend>,
    /// When space is short, the next append waits until then.
    not_before: Instant,
    /// Bytes appended since the allocator was last woken.
    since_allocator_bytes: u32,
    /// The end and the length of the last pause for an overloaded replica.
    busy: Option<(Instant, Duration)>,
}

impl LogWriter {
    fn back_off(&mut self) {
        let pause = match self.busy {
            Some((until, pause)) if until.elapsed() < BUSY_PAUSE_MAX => pause * 2,
            _ => BUSY_PAUSE_MIN,
        };
        let pause = pause.min(BUSY_PAUSE_MAX);
        self.busy = Some((now() + pause, pause));
    }
}

impl Segment {
    pub(super) async fn run_writer(self: Rc<Self>) -> Result<(), Closed> {
        let mut writer = LogWriter {
            appends: VecDeque::new(),
            not_before: now(),
            since_allocator_bytes: 0,
            busy: None,
        };
        loop {
            let mut timer = self.send_appends(&mut writer).map(sleep_until);
            let mut woken = pin!(self.writer.notified());
            let (durable, failure) = poll_fn(|cx| {
                let (mut durable, mut failure) = (0, None::<ReplicaFailure>);
                for (nth, append) in writer.appends.iter_mut().enumerate() {
                    match append.fan_out.poll(cx) {
                        Poll::Ready(Ok(())) if nth == durable => durable += 1,
                        Poll::Ready(Err(failed)) => failure = failure.or(Some(failed)),
                        _ => {}
                    }
                }
                let ready = durable > 0
                    || failure.is_some()
                    || woken.as_mut().poll(cx).is_ready()
                    || timer.as_mut().is_some_and(|timer| Pin::new(timer).poll(cx).is_ready());
                if ready { Poll::Ready((durable, failure)) } else { Poll::Pending }
            })
            .await;

            writer.appends.drain(..durable).for_each(|append| self.acknowledge(&append));
            if let Some(failure) = failure {
                self.handle_failure(&writer.appends[0].chunk, &failure)?;
                // A refusal comes at once, and the next chunk may get the same.
                if matches!(failure.1, CallError::Refused(_)) {
                    writer.back_off();
                }
                metrics::CHUNKS_ABANDONED.inc();
                writer.appends.clear();
                let mut log = self.log.borrow_mut();
                log.sent = 0;
                self.end_open_chunk(&mut log);
                self.progress.notify_all();
            }
        }
    }

    /// Sends what can go now. Returns when to look again, if no event will say.
    fn send_appends(&self, writer: &mut LogWriter) -> Option<Instant> {
        let log = &mut *self.log.borrow_mut();
        if !log.to_seal.is_empty() && !self.seal_requested(log) {
            return None;
        }
        while Rc::strong_count(&log.pauses) == 1 {
            let first_is_data = log.unsent().next().filter(|entry| !entry.held)?.is_data();
            let is_alone = Rc::strong_count(&self.worker.appends) - 1 == writer.appends.len();
            let in_flight_max = match log.unsent().len() {
                LARGE_UNITS.. => APPENDS_IN_FLIGHT_MAX,
                _ if is_alone => SMALL_IN_FLIGHT_MAX,
                _ => 1,
            };
            if writer.appends.len() >= in_flight_max {
                return None;
            }
            if let Some((until, _)) = writer.busy.filter(|&(until, _)| now() < until) {
                return Some(until);
            }
            if first_is_data && now() < writer.not_before {
                return Some(writer.not_before);
            }
            let (backlog_bytes, idle) =
                (log.unsent().len() * BLOCK_BYTES, writer.appends.is_empty());
            let share_units =
                self.share.append_room_bytes(backlog_bytes, idle).div_ceil(BLOCK_BYTES);
            if share_units == 0 {
                return None;
            }
            if !self.choose_chunk(log, first_is_data) {
                return writer.appends.is_empty().then(|| now() + BLOCKED_RECHECK);
            }
            let append = self.send_append(log, share_units);
            let bytes = unit::append_bytes(append.units, append.chunk.alignment_bytes);
            writer.appends.push_back(append);
            log.note_append(bytes);
            metrics::APPENDS.inc();
            metrics::APPENDED_BYTES.inc_by(bytes.into());
            if first_is_data && self.usage.borrow().reclaimable_bytes > 0 {
                let delay = policy::write_delay(self.worker.free_permille.get(), bytes);
                writer.not_before = now() + delay;
            }
            writer.since_allocator_bytes += bytes;
            if writer.since_allocator_bytes >= self.config().chunk_min_bytes / 4 {
                writer.since_allocator_bytes = 0;
                self.allocator.notify_one();
            }
        }
        None
    }

    /// Seals the chunks that the masters asked for. Returns false if the open chunk is among them,
    /// and its appends have to end first.
    fn seal_requested(&self, log: &mut Log) -> bool {
        let (to_seal, mut is_done) = (std::mem::take(&mut log.to_seal), true);
        self.release_spares(log, |spare| to_seal.contains(&spare.chunk.id));
        if log.open.as_ref().is_some_and(|open| to_seal.contains(&open.chunk.id)) {
            if log.sent > 0 {
                is_done = false;
            } else {
                self.end_open_chunk(log);
            }
        }
        // The masters ask only once, and may name a chunk that is still being made.
        log.to_seal = to_seal;
        is_done
    }

    /// Whether no disk of the chunk has failed since it was made.
    pub(super) fn is_healthy(&self, ready: &ReadyChunk) -> bool {
        !self.worker.disks.borrow().failed_since(&ready.chunk.disks.borrow(), ready.created)
    }

    /// Makes the open chunk one that can take the next unit, if that can be done now.
    fn choose_chunk(&self, log: &mut Log, for_data: bool) -> bool {
        let suits =
            |ready: &ReadyChunk| ready.room_units() > 0 && !(for_data && ready.from_reserve);
        let open = log.open.as_ref().filter(|open| suits(open));
        if open.is_some_and(|open| self.is_healthy(open)) {
            return true;
        }
        let spare = log.spares.iter().find(|spare| suits(spare) && self.is_healthy(spare));
        let spare = spare.map(|spare| spare.position);
        if spare.is_none() {
            self.allocator.notify_one();
            if open.is_some() {
                return true;
            }
        }
        // A chunk is begun only when all before it is acknowledged, so the log has no holes.
        if log.sent > 0 {
            return false;
        }
        if let Some(full) = log.open.as_ref().filter(|open| open.room_units() == 0) {
            log.filled_bytes = full.chunk.capacity_bytes;
            self.end_open_chunk(log);
        }
        let Some(position) = spare else { return false };
        self.end_open_chunk(log);
        self.release_spares(log, |spare| spare.position < position);
        log.open = log.spares.pop_front();
        log.used_position = position;
        self.allocator.notify_one();
        true
    }

    fn send_append(&self, log: &mut Log, units_max: usize) -> InFlightAppend {
        let open = log.open.as_ref().expect("a chunk was chosen");
        let (chunk, offset_bytes) = (open.chunk.clone(), open.end_bytes);
        let fitting = log
            .unsent()
            .take(units_max.min(open.room_units().min(APPEND_MAX_UNITS) as usize))
            .take_while(|entry| !(entry.held || entry.is_data() && open.from_reserve));
        let units = u16::try_from(fitting.count()).expect("an append has few units");

        let append = wire::Append { epoch: self.epoch, offset_bytes, ..Default::default() };
        let head = |disk| wire::Append { replica: chunk.replica_on(disk), ..append };
        let body: SharedBody = match self.split(log, &chunk, offset_bytes, units) {
            Some(split) => split.into(),
            None => self.lay_out(log, &chunk, offset_bytes, units).into(),
        };
        let fan_out = self.fan_out(&chunk, head, &body);
        log.mark_sent(units.into());
        log.open.as_mut().expect("a chunk was chosen").end_bytes +=
            unit::append_bytes(units.into(), chunk.alignment_bytes);
        let _share = self.share.append(usize::from(units) * BLOCK_BYTES);
        let _counted = self.worker.appends.clone();
        InFlightAppend { fan_out, chunk, offset_bytes, units: units.into(), _share, _counted }
    }

    fn sequence_of(&self, log: &Log, nth_unsent: u16) -> Sequence {
        let counter = log.counter + log.sent as u64 + u64::from(nth_unsent) + 1;
        Sequence { epoch: self.epoch, counter }
    }

    /// The acknowledged length that the next append's trailers record for segment recovery.
    fn acknowledged_bytes(&self, chunk: &Chunk) -> u32 {
        if self.worker.masters.level().get() >= Level(2) { chunk.length_bytes.get() } else { 0 }
    }

    /// The next `units` without copying their blocks, if encryption or the replicas' NICs can
    /// interleave blocks and trailers. Any other replica costs a copy, so at most one is allowed.
    fn split(
        &self,
        log: &Log,
        chunk: &Chunk,
        offset_bytes: u32,
        units: u16,
    ) -> Option<SplitAppend> {
        let (known, disks) = (self.worker.disks.borrow(), chunk.disks.borrow());
        let fabric = &self.worker.fabric;
        let encrypts = |to| fabric.encrypts_into_layout(to);
        let is_free = |to| encrypts(to) || fabric.transport(to) == Some(Transport::Rdma);
        let endpoints = || disks.iter().map(|&disk| known.endpoint(disk));
        if units == 1 || endpoints().filter(|to| !to.is_some_and(is_free)).count() > 1 {
            return None;
        }
        let (mut runs, stamp) = (BufList::new(), self.stamp(chunk.id));
        let acknowledged_bytes = self.acknowledged_bytes(chunk);
        let mut trailers = BufMut::new(usize::from(units) * TRAILER_BYTES);
        for ((nth, entry), place) in
            (0..units).zip(log.unsent()).zip(trailers.chunks_mut(TRAILER_BYTES))
        {
            let Content::Data(number, block) = &entry.content else { return None };
            runs.join(&block.data);
            let trailer = Trailer::new(Kind::Data, *number, self.sequence_of(log, nth), block.crc)
                .with_acknowledged(acknowledged_bytes);
            let at = offset_bytes + u32::from(nth) * UNIT_STRIDE;
            place.copy_from_slice(stamp.place(trailer, at, units - 1 - nth).as_bytes());
        }
        let body_bytes = unit::append_bytes(units.into(), chunk.alignment_bytes);
        let is_worthwhile =
            SplitAppend::is_worthwhile(&runs) || endpoints().all(|to| to.is_some_and(encrypts));
        is_worthwhile.then(|| SplitAppend::new(runs, trailers.freeze(), body_bytes))
    }

    /// The next `units` as they will lie on disk.
    fn lay_out(&self, log: &Log, chunk: &Chunk, offset_bytes: u32, units: u16) -> Buf {
        let mut body =
            BufMut::new(unit::append_bytes(units.into(), chunk.alignment_bytes) as usize);
        let (places, padding) = body.split_at_mut(usize::from(units) * UNIT_BYTES);
        padding.fill(0);
        count_layout_copy(usize::from(units) * BLOCK_BYTES);
        let (stamp, acknowledged_bytes) = (self.stamp(chunk.id), self.acknowledged_bytes(chunk));
        for ((nth, entry), place) in (0..units).zip(log.unsent()).zip(places.chunks_mut(UNIT_BYTES))
        {
            let data = &mut place[..BLOCK_BYTES];
            let sequence = self.sequence_of(log, nth);
            let trailer = match &entry.content {
                Content::Data(number, block) => {
                    data.copy_from_slice(&block.data);
                    Trailer::new(Kind::Data, *number, sequence, block.crc)
                }
                Content::Records(list) => {
                    records::encode(list, data);
                    Trailer::new(Kind::Records, 0, sequence, crc32c(data))
                }
            };
            stamp.write(
                place,
                trailer.with_acknowledged(acknowledged_bytes),
                offset_bytes + u32::from(nth) * UNIT_STRIDE,
                units - 1 - nth,
            );
        }
        body.freeze()
    }

    /// Applies an append that is durable on every replica, and answers its waiters. This is where a
    /// write is acknowledged (safety rule 1).
    fn acknowledge(
        &self,
        InFlightAppend { fan_out, chunk, offset_bytes, units, .. }: &InFlightAppend,
    ) {
        let (mut log, mut index) = (self.log.borrow_mut(), self.index_mut());
        let bytes = unit::append_bytes(*units, chunk.alignment_bytes);
        chunk.length_bytes.set(offset_bytes + bytes);
        let mut churn_bytes = u64::from(bytes);
        let mut batch = index.batch(chunk.id);
        for nth in 0..*units {
            let entry = log.acknowledge();
            match &entry.content {
                Content::Data(block, _) => batch.write(*block, offset_bytes + nth * UNIT_STRIDE),
                Content::Records(list) => {
                    let freed_blocks = batch.apply(list);
                    churn_bytes += u64::from(freed_blocks) * u64::from(UNIT_STRIDE);
                }
            }
            // A reply is only queued here, and no request is served before the batch has ended.
            self.finish(entry, Ok(()));
        }
        drop(batch);
        index.sequence = Sequence { epoch: self.epoch, counter: log.counter };
        if log.churn_bytes == 0 {
            self.wake_background();
        }
        log.churn_bytes += churn_bytes;
        self.worker.disks.borrow_mut().note_append(&chunk.disks.borrow(), fan_out.laggard);
        self.progress.notify_all();
    }

    /// Ends the open chunk at what has been acknowledged.
    pub(super) fn end_open_chunk(&self, log: &mut Log) {
        assert_eq!(log.sent, 0);
        if let Some(ReadyChunk { chunk, .. }) = log.open.take() {
            self.seal_soon(&chunk);
            log.churn_bytes += 1;
            self.wake_background();
        }
    }

    pub(super) fn release_spares(&self, log: &mut Log, to_seal: impl Fn(&ReadyChunk) -> bool) {
        log.spares.retain(|spare| {
            let kept = !to_seal(spare);
            if !kept {
                self.seal_soon(&spare.chunk);
            }
            kept
        });
    }

    pub(super) fn seal_soon(&self, chunk: &Rc<Chunk>) {
        self.meta.borrow_mut().seal(chunk, &chunk.disks());
        self.allocator.notify_one();
    }

    /// Lets the appends in flight end, and ends the open chunk. Until the caller next waits, the
    /// index is exactly the log up to `used_position`.
    pub(super) async fn roll(&self) -> Result<(), Closed> {
        let pause = self.log.borrow().pauses.clone();
        self.wait_until(|log| log.sent == 0).await?;
        drop(pause);
        self.end_open_chunk(&mut self.log.borrow_mut());
        self.writer.notify_one();
        Ok(())
    }
}
