//! Frames over a queue pair. A small body goes in the SEND. For a large body the sender grants the
//! peer a remote READ, or sends it in parts if either NIC lacks memory windows.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cairn_reactor::{BufList, BufMut, Instant, Task, now, remote, sleep, spawn};
use smallvec::SmallVec;

use super::credits::{Credits, Tally};
use super::hub::{Mailbox, Station};
use super::message::{self, Arrival, Content, FIRST_BYTES_MAX, LOANS_MAX, Prepared};
use super::parts::next_part;
use crate::channel::ChannelError;
use crate::channel::sealed::{self, Decoder, Encoder, Keys};
use crate::metrics::METRICS;
use crate::twin::Side;
use crate::twin::control::{Card, Decline};
use crate::twin::lane::{Fault, Lane, Medium, Queues};
use crate::verbs::{
    Address, Completion, Loan, MESSAGE_BYTES, PREFIX_BYTES, QueuePair, VerbsError, Window, show_gid,
};
use crate::{RdmaConfig, Transport};

/// No further pull, or body in parts, begins while this much has been transferred but not taken.
const PULLED_BYTES_MAX: usize = 4 << 20;
/// How often a channel retries when registered memory has run out, and for how long.
const HUNGER_RETRY: Duration = Duration::from_millis(1);
const HUNGER_MAX: Duration = Duration::from_millis(200);

/// A stalled peer keeps a grant for once to twice this long, unless the NIC's timeouts are longer.
const LEASE: Duration = Duration::from_secs(5);

/// This end's queue pair, registered with its thread's poller.
pub(crate) struct End {
    pair: QueuePair,
    mailbox: Rc<Mailbox>,
    station: Rc<Station>,
    /// See [`QpInfo::channel`].
    number: u64,
}

impl End {
    pub(super) fn new(station: Rc<Station>, pair: QueuePair) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(sealed::TCP + 1);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        Self { mailbox: station.open_mailbox(pair.tag()), pair, station, number }
    }

    pub(crate) fn card(&self) -> Card {
        let (address, config) = (self.pair.address(), &self.station.nic.config);
        Card {
            podset: config.podset.clone(),
            gid: address.gid.into(),
            mtu_bytes: self.pair.port.mtu_bytes,
            queue_pair: address.number,
            first_packet: address.first_packet,
            reads_max: address.reads_max,
            credits: config.credits,
            channel: self.number,
            knows_parts: true,
            needs_parts: !self.station.nic.device.lends(),
        }
    }

    pub(crate) async fn connect(
        self,
        peer: &Card,
        side: Side,
        keys: Option<&Keys>,
    ) -> Result<Rc<Lane>, Decline> {
        let refuse = |reason| Err(Decline { reason, passing: true });
        let (Ok(gid), 1..=RdmaConfig::CREDITS_MAX) =
            (<[u8; 16]>::try_from(&*peer.gid), peer.credits)
        else {
            return refuse("the peer's queue pair is not described as this release expects".into());
        };
        let (ours, theirs) = (show_gid(self.pair.port.gid), show_gid(gid));
        if ours.is_ipv4() != theirs.is_ipv4() {
            return refuse(format!(
                "the GIDs do not match: {theirs} and {ours} are of different IP versions; set \
                 `rdma.address` to addresses of one"
            ));
        }
        if peer.mtu_bytes != self.pair.port.mtu_bytes {
            return refuse(format!(
                "the RoCE MTUs do not match: {} at {theirs} and {} at {ours}; give both \
                 interfaces the same MTU",
                peer.mtu_bytes, self.pair.port.mtu_bytes
            ));
        }
        let in_parts = peer.needs_parts || !self.station.nic.device.lends();
        if in_parts && !peer.knows_parts {
            return refuse(format!(
                "the NIC at {ours} has no memory windows, and the release at {theirs} needs them; \
                 upgrade that node"
            ));
        }
        let Card { queue_pair: number, first_packet, reads_max, .. } = *peer;
        let address = Address { gid, number, first_packet, reads_max };
        let (connect, (report, outcome)) =
            (self.pair.connector(address, &self.station.nic.config), remote::oneshot());
        let thread = std::thread::Builder::new().name("rdma-connect".into());
        if let Err(error) = thread.spawn(move || drop(report.send(connect()))) {
            return refuse(format!("cannot start a thread to connect a queue pair: {error}"));
        }
        // Dropping the pair would block on that thread, so a task that nobody aborts holds it.
        let end = match spawn(async move { (outcome.await, self) }).await {
            (Ok(Ok(())), end) => end,
            (Ok(Err(error)), _) => return refuse(error.0),
            (Err(_), _) => return refuse("the thread that connects a queue pair has died".into()),
        };
        let bell = end.mailbox.bell.clone();
        let channel = Channel {
            credits: Credits::new(end.station.nic.config.credits, peer.credits),
            encoder: Encoder::new(keys, end.number),
            prepared: None,
            in_parts,
            unsent: BufList::new(),
            decoder: Decoder::new(keys, peer.channel),
            end,
            peer: gid,
            side,
            proven: false,
            windows: VecDeque::new(),
            arrivals: VecDeque::new(),
            announced: 0,
            pulling_bytes: 0,
            out_of_credits: false,
            hunger: None,
            lease: None,
        };
        Ok(Lane::new(Transport::Rdma, Box::new(channel), bell))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.station.close_mailbox(self.pair.tag(), self.pair.work.reads());
    }
}

/// The RDMA backend of a fast path.
struct Channel {
    end: End,
    peer: [u8; 16],
    credits: Credits,
    encoder: Encoder,
    /// The next frame to be sent, if it has been protected and is waiting for room.
    prepared: Option<Prepared>,
    /// Whether large bodies go in parts, and the unsent rest of the current body.
    in_parts: bool,
    unsent: BufList,
    decoder: Decoder,
    side: Side,
    /// Whether any message has arrived from the peer.
    proven: bool,
    /// The open memory windows, each with the number of its frame.
    windows: VecDeque<(u64, Window)>,
    /// Frames that have been announced and not yet delivered, in order.
    arrivals: VecDeque<Arrival>,
    announced: u64,
    pulling_bytes: usize,
    out_of_credits: bool,
    /// Since when registered memory has been lacking, and the timer for the next retry.
    hunger: Option<(Instant, Task<()>)>,
    /// A frame with a grant, the deadline for the peer to take it, and the timer for that deadline.
    lease: Option<(u64, Instant, Task<()>)>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Verbs(#[from] VerbsError),
    #[error(transparent)]
    Peer(#[from] ChannelError),
}

impl Medium for Channel {
    fn advance(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        self.step(queues).map_err(|failure| failure.to_string())
    }
}

impl Channel {
    fn step(&mut self, queues: &mut Queues) -> Result<(), Failure> {
        let mailbox = self.end.mailbox.clone();
        for completion in mailbox.completions.borrow_mut().drain(..) {
            self.complete(completion, queues)?;
        }
        self.deliver(queues)?;
        // READs go first, since the peer gets its memory and credits back only after them.
        let fed = self.pull(queues)? & self.probe(queues) & self.send(queues)?;
        if self.credits.want_note(queues.taken) {
            self.note(queues, BufList::new());
        }
        // Revocations go last: some NICs delay one until all earlier requests have completed.
        let work = &mut self.end.pair.work;
        while self.windows.front().is_some_and(|(frame, _)| *frame < queues.released)
            && work.can_post()
        {
            work.revoke(self.windows.pop_front().expect("it was seen").1);
        }
        work.flush()?;
        queues.awaited = self.credits.note_due_at().max(queues.taken + 1);
        self.review_lease(queues)?;
        Ok(self.note_hunger(!fed)?)
    }

    fn complete(&mut self, completion: Completion, queues: &mut Queues) -> Result<(), Failure> {
        let (unanswered, flushed) = (completion.is_unanswered(), completion.is_flushed());
        let reads = self.end.pair.work.reads();
        let outcome = self.end.pair.complete(completion);
        if reads > self.end.pair.work.reads() {
            self.end.station.end_reads(reads - self.end.pair.work.reads());
        }
        let explain = |error| self.explain(error, unanswered || flushed, self.proven);
        let Some(mut message) = outcome.map_err(explain)? else { return Ok(()) };
        let rest = std::mem::take(&mut message.body);
        let rest_bytes = rest.len();
        let (tally, content) = message::parse(&mut self.decoder, message.prefix(), rest)?;
        self.confirm(tally, queues)?;
        self.proven = true;
        match content {
            Content::Note if rest_bytes == 0 => {}
            Content::Note => queues.receive_probe(self.side, rest_bytes > MESSAGE_BYTES / 2),
            Content::Frame(arrival) => self.admit(arrival)?,
            Content::Part(part) => {
                let parts = self.arrivals.back_mut().and_then(|last| last.parts.as_mut());
                if !parts.is_some_and(|parts| parts.add(&part)) {
                    return Err(ChannelError::bad_frame("has more parts than its length").into());
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, arrival: Arrival) -> Result<(), ChannelError> {
        let last_parts = self.arrivals.back().and_then(|last| last.parts.as_ref());
        if last_parts.is_some_and(|parts| !parts.is_complete()) {
            return Err(ChannelError::bad_frame("is cut short"));
        }
        let (is_lent, is_in_parts) = (arrival.pull.is_some(), arrival.parts.is_some());
        if (is_lent && self.in_parts) || (is_in_parts && !self.in_parts) {
            return Err(ChannelError::bad_frame("is sent in a way that was not agreed"));
        }
        if !self.credits.admit(self.announced, is_lent || is_in_parts) {
            return Err(ChannelError::bad_frame("exceeds its credits"));
        }
        self.announced += 1;
        self.arrivals.push_back(arrival);
        Ok(())
    }

    fn explain(&self, error: VerbsError, is_path: bool, proven: bool) -> VerbsError {
        let (ours, theirs) = (show_gid(self.end.pair.port.gid), show_gid(self.peer));
        match self.end.station.nic.device.port() {
            Err(down) => down,
            Ok(_) if is_path && proven => {
                VerbsError(format!("RoCE from {ours} to {theirs} has stalled ({error})"))
            }
            Ok(port) if is_path => VerbsError(format!(
                "RoCE packets do not get through from GID {ours} to GID {theirs} ({error}); check \
                 that the path carries UDP port 4791 with an MTU above {}",
                port.mtu_bytes
            )),
            Ok(_) => error,
        }
    }

    fn confirm(&mut self, tally: Tally, queues: &mut Queues) -> Result<(), ChannelError> {
        if !self.credits.receive(tally) {
            return Err(ChannelError::bad_frame("confirms what was not sent"));
        }
        while queues.released < tally.frames {
            queues.outgoing.pop_front();
            (queues.released, queues.sent) = (queues.released + 1, queues.sent - 1);
        }
        Ok(())
    }

    fn deliver(&mut self, queues: &mut Queues) -> Result<(), ChannelError> {
        while let Some(arrival) = self.arrivals.front_mut() {
            if let Arrival { frame, pull: Some(pull), .. } = arrival {
                let Some((body, shape)) = pull.finish(self.end.station.nic.path) else { break };
                self.pulling_bytes -= pull.body_bytes();
                (frame.body, frame.shape) = (body.into(), shape);
            } else if let Arrival { frame, parts: Some(parts), .. } = arrival {
                let Some(body) = parts.finish() else { break };
                frame.body = body.into();
            }
            let Arrival { frame, check, .. } = self.arrivals.pop_front().expect("it was seen");
            queues.deliver(self.decoder.finish(frame, check)?);
        }
        Ok(())
    }

    /// Like `probe` and `send`, returns false if registered memory has run out.
    fn pull(&mut self, queues: &Queues) -> Result<bool, VerbsError> {
        let End { pair, mailbox, station, .. } = &mut self.end;
        for arrival in &mut self.arrivals {
            let Some(pull) = &mut arrival.pull else { continue };
            if !pull.has_begun() {
                if self.pulling_bytes + queues.incoming_bytes >= PULLED_BYTES_MAX {
                    break;
                }
                if !pull.begin() {
                    return Ok(false);
                }
                self.pulling_bytes += pull.body_bytes();
            }
            while pull.wants_read() {
                if !pair.work.can_post() {
                    station.pass(&mailbox.bell);
                    return Ok(true);
                }
                if !station.begin_read(&mailbox.bell, pair.work.reads()) {
                    return Ok(true);
                }
                pull.read_next(&mut pair.work).inspect_err(|_| station.end_reads(1))?;
            }
        }
        Ok(true)
    }

    /// A probe is an ack with filler that reaches beyond the prefix.
    fn probe(&mut self, queues: &mut Queues) -> bool {
        while let Some(&full_sized) = queues.probes.front()
            && self.credits.allow_probe()
            && self.end.pair.work.can_send(0)
        {
            let bytes = if full_sized { MESSAGE_BYTES } else { PREFIX_BYTES };
            let Some(mut filler) = BufMut::pinned(bytes) else { return false };
            filler.fill(0);
            self.note(queues, filler.into());
            queues.probes.pop_front();
        }
        true
    }

    fn send(&mut self, queues: &mut Queues) -> Result<bool, VerbsError> {
        while self.send_parts(queues.taken) && queues.sent < queues.outgoing.len() {
            if !self.credits.allow_frame() || self.is_peer_full(queues) {
                METRICS.credit_waits.inc_by((!self.out_of_credits).into());
                self.out_of_credits = true;
                break;
            }
            self.out_of_credits = false;
            let (work, frame) = (&mut self.end.pair.work, &mut queues.outgoing[queues.sent]);
            if self.prepared.is_none() {
                self.prepared = Prepared::new(&mut self.encoder, frame);
            }
            let (frame, seal) =
                self.prepared.as_mut().map_or((frame, None), |it| (&mut it.frame, it.seal));
            if self.in_parts {
                frame.lay_out();
            }
            let is_small = message::is_small(&self.encoder, frame);
            let is_lent = !is_small && !self.in_parts;
            let gathered_max = self.end.station.nic.device.pieces_max - 1;
            if !message::stage(frame, if is_small { gathered_max } else { LOANS_MAX }) {
                return Ok(false);
            }
            if !work.can_send(if is_lent { frame.body.iter().len() } else { 0 }) {
                break;
            }
            let mut loans = SmallVec::<[Loan; 4]>::new();
            for piece in frame.body.iter().filter(|_| is_lent) {
                let (window, loan) = work.lend(piece)?;
                self.windows.push_back((queues.released + queues.sent as u64, window));
                loans.push(loan);
            }
            let (tally, mut first) = (self.credits.spend(true, queues.taken), [0; FIRST_BYTES_MAX]);
            let bytes = if is_small || is_lent {
                message::compose(&mut first, &mut self.encoder, tally, (frame, seal), &loans)
            } else {
                self.unsent = frame.body.clone();
                message::compose_in_parts(&mut first, &mut self.encoder, tally, (frame, seal))
            };
            work.send(&first[..bytes], if is_small { frame.body.clone() } else { BufList::new() });
            queues.sent += 1;
            self.prepared = None;
        }
        Ok(true)
    }

    /// The receiver cannot delay parts, so the sender enforces `PULLED_BYTES_MAX` for it.
    fn is_peer_full(&self, queues: &Queues) -> bool {
        let untaken = queues.outgoing.iter().take(queues.sent).map(|frame| frame.body.len());
        self.in_parts && untaken.sum::<usize>() >= PULLED_BYTES_MAX
    }

    /// Returns whether all parts have been sent.
    fn send_parts(&mut self, taken: u64) -> bool {
        let End { pair, station, .. } = &mut self.end;
        while !self.unsent.is_empty() {
            if !self.credits.allow_probe() || !pair.work.can_send(0) {
                return false;
            }
            let part = next_part(&mut self.unsent, station.nic.device.pieces_max - 1);
            let (tally, mut first) = (self.credits.spend(false, taken), [0; FIRST_BYTES_MAX]);
            let bytes = message::compose_part(&mut first, &mut self.encoder, tally, part.len());
            pair.work.send(&first[..bytes], part);
            if self.unsent.is_empty() {
                pair.work.request_completion();
            }
        }
        true
    }

    /// Does nothing if the send queue is full. The next completion brings another attempt.
    fn note(&mut self, queues: &Queues, filler: BufList) {
        if self.end.pair.work.can_send(0) {
            let (tally, mut first) =
                (self.credits.spend(false, queues.taken), [0; FIRST_BYTES_MAX]);
            let bytes = message::compose_note(&mut first, &mut self.encoder, tally, filler.len());
            self.end.pair.work.send(&first[..bytes], filler);
        }
    }

    fn ring_after(&self, delay: Duration) -> Task<()> {
        let bell = self.end.mailbox.bell.clone();
        let timer = spawn(async move {
            sleep(delay).await;
            bell.ring();
        });
        timer.abort_on_drop()
    }

    /// One timer serves all grants. When it expires, the peer must have taken the frame that was
    /// the newest with a grant when the timer started.
    fn review_lease(&mut self, queues: &Queues) -> Result<(), VerbsError> {
        let expired = self.lease.take_if(|(_, until, _)| now() >= *until);
        if expired.is_some_and(|(frame, ..)| frame >= queues.released) {
            return Err(VerbsError("the peer has not read a body in time".into()));
        }
        if let (None, Some(&(frame, _))) = (&self.lease, self.windows.back()) {
            let config = &self.end.station.nic.config;
            let term = LEASE.max(config.timeout * 2 * (u32::from(config.retries) + 1));
            self.lease = Some((frame, now() + term, self.ring_after(term)));
        }
        Ok(())
    }

    fn note_hunger(&mut self, is_hungry: bool) -> Result<(), VerbsError> {
        let since = self.hunger.take().map(|(since, _)| since);
        if is_hungry {
            let since = since.unwrap_or_else(now);
            if since.elapsed() > HUNGER_MAX {
                return Err(VerbsError::out_of_memory());
            }
            self.hunger = Some((since, self.ring_after(HUNGER_RETRY)));
        }
        Ok(())
    }
}
