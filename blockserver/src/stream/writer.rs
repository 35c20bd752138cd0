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

use cairn_fabric::CallError;
use cairn_protocol::{
    BLOCK_BYTES,
    unit::{APPEND_MAX_UNITS, Sequence},
    wire,
};
use cairn_reactor::{Instant, now, sleep_until};

use super::{LogStream, Producer, body::NextAppend, state::State};
use crate::{
    chunks::{FanOut, ReplicaFailure},
    meta::{Chunk, Closed},
    metrics, policy,
    records::Address,
    tail::APPENDS_IN_FLIGHT_MAX,
};

/// The most small appends in flight. More would only make each of them smaller. Even the second
/// does not pay while the worker's other logs keep the disks busy.
const SMALL_IN_FLIGHT_MAX: usize = 2;
/// An append of this many units gains little from waiting for more.
const LARGE_UNITS: usize = 64;
/// How often a log that has no usable chunk looks again, since a disk's penalty runs out silently.
const BLOCKED_RECHECK: Duration = Duration::from_millis(250);
/// The pause after a replica had no room for an append. It doubles while that keeps happening.
const BUSY_PAUSE_MIN: Duration = Duration::from_millis(4);
const BUSY_PAUSE_MAX: Duration = Duration::from_millis(256);

/// An append that has been sent to the replicas and is not yet acknowledged.
struct InFlightAppend<C> {
    fan_out: FanOut<wire::Append>,
    chunk: Rc<Chunk>,
    offset_bytes: u32,
    bytes: u32,
    units: u16,
    _charge: C,
    _counted: Rc<()>,
}

/// The state of the task that appends to the log.
struct LogWriter<'a, P: Producer> {
    stream: &'a LogStream<P::Origin>,
    producer: &'a P,
    appends: VecDeque<InFlightAppend<P::Charge>>,
    /// When space is short, the next append waits until then.
    not_before: Instant,
    /// Bytes appended since the allocator was last woken.
    since_allocator_bytes: u32,
    /// The end and the length of the last pause for an overloaded replica.
    busy: Option<(Instant, Duration)>,
}

/// Sends the stream's units, and hands them back to `producer` once they are durable.
pub async fn run_writer<P: Producer>(
    stream: &LogStream<P::Origin>,
    producer: &P,
) -> Result<(), Closed> {
    let (appends, since_allocator_bytes, busy) = Default::default();
    let mut writer =
        LogWriter { stream, producer, appends, not_before: now(), since_allocator_bytes, busy };
    loop {
        let mut timer = writer.send_appends().map(sleep_until);
        let mut woken = pin!(stream.writer.notified());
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

        (0..durable).for_each(|_| writer.acknowledge());
        if let Some(failure) = failure {
            failure.handle(&stream.chunks.meta, &writer.appends[0].chunk)?;
            // A refusal comes at once, and the next chunk may get the same.
            if matches!(failure.1, CallError::Refused(_)) {
                writer.back_off();
            }
            metrics::CHUNKS_ABANDONED.inc();
            writer.appends.clear();
            let mut state = stream.state.borrow_mut();
            state.queue.rewind();
            state.end_open_chunk();
            stream.progress.notify_all();
        }
    }
}

impl<P: Producer> LogWriter<'_, P> {
    fn back_off(&mut self) {
        let pause = match self.busy {
            Some((until, pause)) if until.elapsed() < BUSY_PAUSE_MAX => pause * 2,
            _ => BUSY_PAUSE_MIN,
        };
        let pause = pause.min(BUSY_PAUSE_MAX);
        self.busy = Some((now() + pause, pause));
    }

    /// Sends what can go now. Returns when to look again, if no event will say.
    fn send_appends(&mut self) -> Option<Instant> {
        let LogStream { chunks, state, pauses, .. } = self.stream;
        let (cluster, state) = (&chunks.cluster, &mut *state.borrow_mut());
        if !state.to_seal.is_empty() && !state.seal_requested() {
            return None;
        }
        while Rc::strong_count(pauses) == 1 {
            let first_is_data = state.queue.unsent().next().filter(|entry| !entry.held)?.is_data();
            let is_alone = Rc::strong_count(&cluster.appends) - 1 == self.appends.len();
            let in_flight_max = match state.queue.unsent().len() {
                LARGE_UNITS.. => APPENDS_IN_FLIGHT_MAX,
                _ if is_alone => SMALL_IN_FLIGHT_MAX,
                _ => 1,
            };
            if self.appends.len() >= in_flight_max {
                return None;
            }
            if let Some((until, _)) = self.busy.filter(|&(until, _)| now() < until) {
                return Some(until);
            }
            if first_is_data && now() < self.not_before {
                return Some(self.not_before);
            }
            let (backlog, idle) = (state.queue.unsent().len(), self.appends.is_empty());
            let share_bytes = self.producer.room_bytes(backlog * BLOCK_BYTES, idle);
            if share_bytes == 0 {
                return None;
            }
            if !state.choose_chunk(first_is_data) {
                return self.appends.is_empty().then(|| now() + BLOCKED_RECHECK);
            }
            let append = self.send_append(state, share_bytes.div_ceil(BLOCK_BYTES));
            let (bytes, units) = (append.bytes, append.units);
            self.appends.push_back(append);
            state.note_append(bytes, units);
            metrics::APPENDS.inc();
            metrics::APPENDED_BYTES.inc_by(bytes.into());
            if first_is_data && chunks.meta.usage().reclaimable_bytes > 0 {
                let delay = policy::write_delay(cluster.free_permille.get(), bytes);
                self.not_before = now() + delay;
            }
            self.since_allocator_bytes += bytes;
            if self.since_allocator_bytes >= cluster.config.chunk_min_bytes / 4 {
                self.since_allocator_bytes = 0;
                state.allocator.notify_one();
            }
        }
        None
    }

    fn send_append(
        &self,
        state: &mut State<P::Origin>,
        units_max: usize,
    ) -> InFlightAppend<P::Charge> {
        let (chunks, queue) = (&self.stream.chunks, &mut state.queue);
        let open = state.open.as_mut().expect("a chunk was chosen");
        let (chunk, offset_bytes) = (open.chunk.clone(), open.end_bytes);
        let fitting = queue
            .unsent()
            .take(units_max.min(open.room_units().min(APPEND_MAX_UNITS) as usize))
            .take_while(|entry| !(entry.held || entry.is_data() && open.from_reserve));
        let units = u16::try_from(fitting.count()).expect("an append has few units");

        let append = wire::Append { epoch: chunks.meta.epoch, offset_bytes, ..<_>::default() };
        let head = |disk| wire::Append { replica: chunk.replica_on(disk), ..append };
        let next = NextAppend { chunks, queue, chunk: &chunk, offset_bytes, units };
        let fan_out = FanOut::start(&chunks.cluster, &chunk, head, &next.body());
        let bytes = next.bytes();
        queue.mark_sent(units.into());
        open.end_bytes += bytes;
        let _charge = self.producer.charge(usize::from(units) * BLOCK_BYTES);
        let _counted = chunks.cluster.appends.clone();
        InFlightAppend { fan_out, chunk, offset_bytes, bytes, units, _charge, _counted }
    }

    /// Hands the oldest append, which is durable on every replica, to the producer. This is where
    /// a write is acknowledged (safety rule 1).
    fn acknowledge(&mut self) {
        let append = self.appends.pop_front().expect("it was in flight");
        let InFlightAppend { ref chunk, offset_bytes, bytes, units, .. } = append;
        let (chunks, mut state) = (&self.stream.chunks, self.stream.state.borrow_mut());
        chunk.length_bytes.set(offset_bytes + bytes);
        let (counter, entries) = state.queue.acknowledge(units.into());
        let first = Address { chunk: chunk.id, offset_bytes };
        let last = Sequence { epoch: chunks.meta.epoch, counter };
        let freed_bytes = self.producer.acknowledge(first, last, entries);
        if state.churn_bytes == 0 {
            state.gc.notify_one();
        }
        state.churn_bytes += u64::from(bytes) + freed_bytes;
        let mut disks = chunks.cluster.disks.borrow_mut();
        disks.note_append(&chunk.disks.borrow(), append.fan_out.laggard);
        self.stream.progress.notify_all();
    }
}
