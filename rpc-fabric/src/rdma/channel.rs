//! Frames over a queue pair. A small body goes in the SEND. For a large body the sender grants the
//! peer a remote READ, or sends it in parts if either NIC lacks memory windows.

use std::collections::VecDeque;
use std::error::Error;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cairn_reactor::{BufList, BufMut, Instant, Task, now, sleep, spawn};
use smallvec::SmallVec;

use super::background::Background;
use super::credits::Credits;
use super::message::{self, Composer, Content, PendingFrame, PreparedFrame};
use super::parts::next_part;
use super::read_budget::LinkReads;
use super::thread_nic::{Mailbox, ThreadNic, ThreadPort};
use crate::channel::control::{Decline, QpInfo};
use crate::channel::fast_path::{Backend, FastPath, FrameQueues};
use crate::channel::protected::{self, Decoder, Encoder, Keys};
use crate::channel::{ChannelError, Side};
use crate::frame::GRANTS_MAX;
use crate::metrics::METRICS;
use crate::verbs::{
    Completion, DropOnControl, MESSAGE_BYTES, PREFIX_BYTES, QpAddress, QueuePair, RefillBatch,
    RemoteReadGrant, VerbsError, Window, gid_to_ip,
};
use crate::{RdmaConfig, Transport};

/// No further pull, or body in parts, begins while this much has been transferred but not taken.
const PULLED_BYTES_MAX: usize = 4 << 20;
/// How often a channel retries when registered memory has run out, and for how long.
const MEMORY_RETRY: Duration = Duration::from_millis(1);
const MEMORY_WAIT_MAX: Duration = Duration::from_millis(200);

/// A stalled peer keeps a grant for once to twice this long, unless the NIC's timeouts are longer.
const GRANT_TIMEOUT: Duration = Duration::from_secs(5);

/// This end's queue pair, registered with its thread's poller.
pub(crate) struct LocalQp {
    pair: DropOnControl<QueuePair>,
    mailbox: Rc<Mailbox>,
    thread_nic: Rc<ThreadNic>,
    /// See [`QpInfo::channel`].
    number: u64,
}

impl LocalQp {
    pub(crate) async fn new(port: &ThreadPort) -> Result<Self, Decline> {
        static NEXT: AtomicU64 = AtomicU64::new(protected::TCP + 1);
        let (thread_nic, pair) = port.create_pair().await?;
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        Ok(Self { mailbox: thread_nic.open_mailbox(pair.tag()), pair, thread_nic, number })
    }

    pub(crate) fn qp_info(&self) -> QpInfo {
        let (address, config) = (self.pair.address(), &self.thread_nic.nic.config);
        QpInfo {
            podset: config.podset.clone(),
            gid: address.gid.into(),
            mtu_bytes: self.pair.port.mtu_bytes,
            queue_pair: address.number,
            first_packet: address.first_packet,
            reads_max: address.reads_max,
            credits: config.credits,
            channel: self.number,
            knows_parts: true,
            needs_parts: !self.thread_nic.nic.device.has_windows(),
        }
    }

    pub(crate) async fn connect(
        self,
        peer: &QpInfo,
        side: Side,
        keys: Option<&Keys>,
    ) -> Result<Rc<FastPath>, Decline> {
        let refuse = |reason| Err(Decline { reason, transient: true });
        let (Ok(gid), 1..=RdmaConfig::CREDITS_MAX) =
            (<[u8; 16]>::try_from(&*peer.gid), peer.credits)
        else {
            return refuse("the peer's queue pair is not described as this release expects".into());
        };
        let (ours, theirs) = (gid_to_ip(self.pair.port.gid), gid_to_ip(gid));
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
        let in_parts = peer.needs_parts || !self.thread_nic.nic.device.has_windows();
        if in_parts && !peer.knows_parts {
            return refuse(format!(
                "the NIC at {ours} has no memory windows, and the release at {theirs} needs them; \
                 upgrade that node"
            ));
        }
        let QpInfo { queue_pair: number, first_packet, reads_max, .. } = *peer;
        let address = QpAddress { gid, number, first_packet, reads_max };
        let connect = self.pair.connector(address, &self.thread_nic.nic.config);
        let connected = self.thread_nic.control.run_apart(connect);
        // Destroying the pair would make the control thread wait for the connecting one, so a task
        // that nobody aborts holds it.
        let qp = spawn(async move { connected.await.map(|()| self) }).await?;
        let wakeup = qp.mailbox.wakeup.clone();
        let channel = Channel {
            credits: Credits::new(qp.thread_nic.nic.config.credits, peer.credits),
            encoder: Encoder::new(keys, qp.number),
            prepared: None,
            in_parts,
            unsent: BufList::new(),
            decoder: Decoder::new(keys, peer.channel),
            reads: LinkReads::new(qp.thread_nic.reads.clone(), wakeup.clone()),
            refilling: None,
            diagnosis: None,
            qp,
            peer: gid,
            side,
            has_received: false,
            windows: VecDeque::new(),
            pending_frames: VecDeque::new(),
            announced: 0,
            pulling_bytes: 0,
            out_of_credits: false,
            memory_wait: None,
            grant_deadline: None,
        };
        Ok(FastPath::new(Transport::Rdma, Box::new(channel), wakeup))
    }
}

impl Drop for LocalQp {
    fn drop(&mut self) {
        self.thread_nic.close_mailbox(self.pair.tag());
    }
}

/// The RDMA backend of a fast path.
struct Channel {
    qp: LocalQp,
    peer: [u8; 16],
    credits: Credits,
    encoder: Encoder,
    /// The next frame to be sent, if it has been protected and is waiting for room.
    prepared: Option<PreparedFrame>,
    /// Whether large bodies go in parts, and the unsent rest of the current body.
    in_parts: bool,
    unsent: BufList,
    decoder: Decoder,
    side: Side,
    /// Whether any message has arrived from the peer.
    has_received: bool,
    /// The open memory windows, each with the number of its frame.
    windows: VecDeque<(u64, Window)>,
    /// Frames that have been announced and not yet delivered, in order.
    pending_frames: VecDeque<PendingFrame>,
    announced: u64,
    pulling_bytes: usize,
    reads: LinkReads,
    /// The windows and keys that the control thread is making.
    refilling: Option<Background<Result<DropOnControl<RefillBatch>, VerbsError>>>,
    /// Set once the queue pair has failed, while the control thread looks for the cause.
    diagnosis: Option<Background<VerbsError>>,
    out_of_credits: bool,
    /// Since when registered memory has been lacking, and the timer for the next retry.
    memory_wait: Option<(Instant, Task<()>)>,
    /// A frame with a grant, the deadline for the peer to take it, and the timer for that deadline.
    grant_deadline: Option<(u64, Instant, Task<()>)>,
}

impl Backend for Channel {
    fn advance(&mut self, queues: &mut FrameQueues) -> Result<(), Box<dyn Error>> {
        let mailbox = self.qp.mailbox.clone();
        for completion in mailbox.completions.borrow_mut().drain(..) {
            if self.diagnosis.is_none() {
                self.complete(completion, queues)?;
            }
        }
        if let Some(diagnosis) = &self.diagnosis {
            return diagnosis.take().map_or(Ok(()), |cause| Err(cause.into()));
        }
        self.reads.set_held(self.qp.pair.sq.read_bytes());
        if let Some(batch) = self.refilling.as_ref().and_then(Background::take) {
            self.refilling = None;
            self.qp.pair.sq.add_batch(batch?.into_inner());
        }
        self.deliver(queues)?;
        // READs go first, since the peer gets its memory and credits back only after them.
        let has_memory = self.pull(queues)? & self.probe(queues) & self.send(queues)?;
        if self.credits.want_ack(queues.taken) {
            self.send_ack(queues, BufList::new());
        }
        // Revocations go last: some NICs delay one until all earlier requests have completed.
        let sq = &mut self.qp.pair.sq;
        while self.windows.front().is_some_and(|(frame, _)| *frame < queues.released)
            && sq.can_post()
        {
            sq.revoke(self.windows.pop_front().expect("it was seen").1);
        }
        sq.flush()?;
        if self.refilling.is_none()
            && let Some(refill) = sq.take_refill()
        {
            let batch = self.qp.thread_nic.control.run(move || refill.fill());
            self.refilling = Some(Background::start(batch, &mailbox.wakeup));
        }
        queues.awaited = self.credits.ack_due_at().max(queues.taken + 1);
        self.check_grant_deadline(queues)?;
        Ok(self.wait_for_memory(!has_memory)?)
    }
}

impl Channel {
    fn complete(
        &mut self,
        completion: Completion,
        queues: &mut FrameQueues,
    ) -> Result<(), Box<dyn Error>> {
        let is_path = completion.is_retry_exceeded() || completion.is_flushed();
        let outcome = self.qp.pair.complete(completion);
        let outcome = outcome.map_err(|error| self.diagnose(error, is_path));
        let Ok(Some(mut message)) = outcome else { return Ok(()) };
        let rest = std::mem::take(&mut message.body);
        let rest_bytes = rest.len();
        let (acks, content) = message::parse(&mut self.decoder, message.prefix(), rest)?;
        if !self.credits.receive(acks) {
            return Err(ChannelError::bad_frame("confirms what was not sent").into());
        }
        queues.release(acks.frames);
        self.has_received = true;
        match content {
            Content::Ack if rest_bytes == 0 => {}
            Content::Ack => queues.receive_probe(self.side, rest_bytes > MESSAGE_BYTES / 2),
            Content::Frame(pending) => self.admit(pending)?,
            Content::Part(part) => {
                let parts = self.pending_frames.back_mut().and_then(|last| last.parts.as_mut());
                if !parts.is_some_and(|parts| parts.add(&part)) {
                    return Err(ChannelError::bad_frame("has more parts than its length").into());
                }
            }
        }
        Ok(())
    }

    fn admit(&mut self, pending: PendingFrame) -> Result<(), ChannelError> {
        let last_parts = self.pending_frames.back().and_then(|last| last.parts.as_ref());
        if last_parts.is_some_and(|parts| !parts.is_complete()) {
            return Err(ChannelError::cut_short());
        }
        let (is_granted, is_in_parts) = (pending.pull.is_some(), pending.parts.is_some());
        if (is_granted && self.in_parts) || (is_in_parts && !self.in_parts) {
            return Err(ChannelError::bad_frame("is sent in a way that was not agreed"));
        }
        if !self.credits.admit(self.announced, is_granted || is_in_parts) {
            return Err(ChannelError::bad_frame("exceeds its credits"));
        }
        self.announced += 1;
        self.pending_frames.push_back(pending);
        Ok(())
    }

    /// The cause depends on the port's state, which is slow to query.
    fn diagnose(&mut self, error: VerbsError, is_path: bool) {
        let LocalQp { pair, mailbox, thread_nic, .. } = &self.qp;
        let (ours, theirs) = (gid_to_ip(pair.port.gid), gid_to_ip(self.peer));
        let (device, has_received) = (thread_nic.nic.device.clone(), self.has_received);
        let port = thread_nic.control.run(move || device.port());
        let cause = async move {
            match port.await {
                Err(down) => down,
                Ok(_) if is_path && has_received => {
                    VerbsError(format!("RoCE from {ours} to {theirs} has stalled ({error})"))
                }
                Ok(port) if is_path => VerbsError(format!(
                    "RoCE packets do not get through from GID {ours} to GID {theirs} ({error}); \
                     check that the path carries UDP port 4791 with an MTU above {}",
                    port.mtu_bytes
                )),
                Ok(_) => error,
            }
        };
        self.reads.skip_turn();
        self.diagnosis = Some(Background::start(cause, &mailbox.wakeup));
    }

    fn deliver(&mut self, queues: &mut FrameQueues) -> Result<(), ChannelError> {
        while let Some(pending) = self.pending_frames.front_mut() {
            if let PendingFrame { frame, pull: Some(pull), .. } = pending {
                let Some((body, layout)) = pull.finish(self.qp.thread_nic.nic.mode) else { break };
                self.pulling_bytes -= pull.body_bytes();
                (frame.body, frame.layout) = (body.into(), layout);
            } else if !pending.finish_parts() {
                break;
            }
            let PendingFrame { frame, check, .. } =
                self.pending_frames.pop_front().expect("it was seen");
            queues.deliver(self.decoder.finish(frame, check)?);
        }
        Ok(())
    }

    /// Like `probe` and `send`, returns false if registered memory has run out.
    fn pull(&mut self, queues: &FrameQueues) -> Result<bool, VerbsError> {
        let sq = &mut self.qp.pair.sq;
        for pending in &mut self.pending_frames {
            let Some(pull) = &mut pending.pull else { continue };
            if !pull.has_begun() {
                if self.pulling_bytes + queues.incoming_bytes >= PULLED_BYTES_MAX {
                    break;
                }
                if !pull.begin() {
                    return Ok(false);
                }
                self.pulling_bytes += pull.body_bytes();
            }
            while let Some(wanted_bytes) = pull.wanted_bytes() {
                if !pull.can_read(sq) {
                    self.reads.skip_turn();
                    return Ok(true);
                }
                let Some(bytes) = self.reads.allowance(wanted_bytes) else { return Ok(true) };
                pull.read_next(sq, bytes)?;
                self.reads.set_held(sq.read_bytes());
            }
        }
        Ok(true)
    }

    /// A probe is an ack with filler that reaches beyond the prefix.
    fn probe(&mut self, queues: &mut FrameQueues) -> bool {
        while let Some(&full_sized) = queues.probes.front()
            && self.credits.allow_probe()
            && self.qp.pair.sq.can_send(0)
        {
            let bytes = if full_sized { MESSAGE_BYTES } else { PREFIX_BYTES };
            let Some(mut filler) = BufMut::pinned(bytes) else { return false };
            filler.fill(0);
            self.send_ack(queues, filler.into());
            queues.probes.pop_front();
        }
        true
    }

    fn send(&mut self, queues: &mut FrameQueues) -> Result<bool, VerbsError> {
        while self.send_parts(queues.taken) && queues.sent < queues.outgoing.len() {
            if !self.credits.allow_frame() || self.is_peer_full(queues) {
                METRICS.credit_waits.inc_by((!self.out_of_credits).into());
                self.out_of_credits = true;
                break;
            }
            self.out_of_credits = false;
            let (sq, frame) = (&mut self.qp.pair.sq, &mut queues.outgoing[queues.sent]);
            if self.prepared.is_none() {
                self.prepared = PreparedFrame::new(&mut self.encoder, frame);
            }
            let (frame, auth) =
                self.prepared.as_mut().map_or((frame, None), |it| (&mut it.frame, it.auth));
            if self.in_parts {
                frame.lay_out();
            }
            let is_small = message::is_small(&self.encoder, frame);
            let is_granted = !is_small && !self.in_parts;
            let gathered_max = self.qp.thread_nic.nic.device.pieces_max - 1;
            if !message::stage(frame, if is_small { gathered_max } else { GRANTS_MAX }) {
                return Ok(false);
            }
            let pieces = if is_granted { frame.body.iter().len() } else { 0 };
            if !sq.can_send(pieces) || !sq.has_windows(pieces) {
                break;
            }
            let mut grants = SmallVec::<[RemoteReadGrant; 4]>::new();
            for piece in frame.body.iter().filter(|_| is_granted) {
                let (window, grant) = sq.grant_read(piece)?;
                self.windows.push_back((queues.released + queues.sent as u64, window));
                grants.push(grant);
            }
            let mut composer =
                Composer::new(&mut self.encoder, self.credits.spend(true, queues.taken));
            let first = if is_small || is_granted {
                composer.frame(frame, auth, &grants)
            } else {
                self.unsent = frame.body.clone();
                composer.frame_in_parts(frame, auth)
            };
            sq.send(first, if is_small { frame.body.clone() } else { BufList::new() });
            queues.sent += 1;
            self.prepared = None;
        }
        Ok(true)
    }

    /// The receiver cannot delay parts, so the sender enforces `PULLED_BYTES_MAX` for it.
    fn is_peer_full(&self, queues: &FrameQueues) -> bool {
        let untaken = queues.outgoing.iter().take(queues.sent).map(|frame| frame.body.len());
        self.in_parts && untaken.sum::<usize>() >= PULLED_BYTES_MAX
    }

    /// Returns whether all parts have been sent.
    fn send_parts(&mut self, taken: u64) -> bool {
        let LocalQp { pair, thread_nic, .. } = &mut self.qp;
        while !self.unsent.is_empty() {
            if !self.credits.allow_probe() || !pair.sq.can_send(0) {
                return false;
            }
            let part = next_part(&mut self.unsent, thread_nic.nic.device.pieces_max - 1);
            let acks = self.credits.spend(false, taken);
            pair.sq.send(Composer::new(&mut self.encoder, acks).part(part.len()), part);
            if self.unsent.is_empty() {
                pair.sq.request_completion();
            }
        }
        true
    }

    /// Does nothing if the send queue is full. The next completion brings another attempt.
    fn send_ack(&mut self, queues: &FrameQueues, filler: BufList) {
        if self.qp.pair.sq.can_send(0) {
            let acks = self.credits.spend(false, queues.taken);
            self.qp.pair.sq.send(Composer::new(&mut self.encoder, acks).ack(filler.len()), filler);
        }
    }

    fn wake_after(&self, delay: Duration) -> Task<()> {
        let wakeup = self.qp.mailbox.wakeup.clone();
        let timer = spawn(async move {
            sleep(delay).await;
            wakeup.wake();
        });
        timer.abort_on_drop()
    }

    /// One timer serves all grants. When it expires, the peer must have taken the frame that was
    /// the newest with a grant when the timer started.
    fn check_grant_deadline(&mut self, queues: &FrameQueues) -> Result<(), VerbsError> {
        let expired = self.grant_deadline.take_if(|(_, until, _)| now() >= *until);
        if expired.is_some_and(|(frame, ..)| frame >= queues.released) {
            return Err(VerbsError("the peer has not read a body in time".into()));
        }
        if let (None, Some(&(frame, _))) = (&self.grant_deadline, self.windows.back()) {
            let config = &self.qp.thread_nic.nic.config;
            let timeout = GRANT_TIMEOUT.max(config.timeout * 2 * (u32::from(config.retries) + 1));
            self.grant_deadline = Some((frame, now() + timeout, self.wake_after(timeout)));
        }
        Ok(())
    }

    fn wait_for_memory(&mut self, lacks_memory: bool) -> Result<(), VerbsError> {
        let since = self.memory_wait.take().map(|(since, _)| since);
        if lacks_memory {
            let since = since.unwrap_or_else(now);
            if since.elapsed() > MEMORY_WAIT_MAX {
                return Err(VerbsError::out_of_memory());
            }
            self.memory_wait = Some((since, self.wake_after(MEMORY_RETRY)));
        }
        Ok(())
    }
}
