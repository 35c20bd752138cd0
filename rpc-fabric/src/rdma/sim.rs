//! A simulated RoCE network, beneath the production code that probes and switches fast paths.
//!
//! It keeps the properties that this code relies on: messages arrive in order, a delayed message
//! delays those behind it, and a sender whose packets are lost gives up after its retries. Messages
//! have the real format and protection. There are no remote READs: a message has its whole body, or
//! else large bodies go in parts.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::error::Error;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_reactor::sync::mpsc;
use cairn_reactor::{Buf, BufMut, Instant, Task, now, remote, sleep, sleep_until, spawn};

use super::credits::AckCounts;
use super::message::{self, Composer, Content, PendingFrame, PreparedFrame};
use super::parts::next_part;
use crate::channel::control::QpInfo;
use crate::channel::fast_path::{Backend, FastPath, FrameQueues};
use crate::channel::protected::{Decoder, Encoder, Keys};
use crate::channel::{ChannelError, Side};
use crate::frame::{Frame, Kind, OVERHEAD_BYTES};
use crate::sync::{Wakeup, lock};
use crate::verbs::{MESSAGE_BYTES, PREFIX_BYTES, gid_to_ip};
use crate::{RdmaConfig, Transport};

/// A control thread makes a real queue pair, while the link goes on over TCP.
pub(crate) const CREATION_TIME: Duration = Duration::from_millis(2);
const DELAY: Duration = Duration::from_micros(20);
const PAUSE_POLL: Duration = Duration::from_millis(20);
/// More than the credits and probes can put in flight.
const MESSAGES_MAX: usize = 16_384;

/// A message that is about to be sent.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub from: IpAddr,
    pub to: IpAddr,
    /// Stands for the source port. It is higher for each new queue pair.
    pub flow: u32,
    pub bytes: usize,
    pub is_request: bool,
}

/// What an injected fault does to a packet.
#[derive(Clone, Copy, Debug)]
pub enum PacketEffect {
    Lost,
    /// The packet waits, as under PFC, and the NIC does not time out.
    Paused,
    Delayed(Duration),
}

type Rule = Box<dyn Fn(Packet) -> Option<PacketEffect> + Send>;

/// The network that [`crate::Rdma::simulated`] ports are on.
#[derive(Clone, Default)]
pub struct SimRoce(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    issued: u32,
    in_parts: bool,
    /// The inbox of each queue pair whose peer has not connected yet.
    inboxes: BTreeMap<u32, remote::Sender<(Instant, Message)>>,
    rules: BTreeMap<u32, Rule>,
}

/// A fault of the network, which ends when this is dropped.
#[must_use = "the fault ends when this is dropped"]
pub struct RoceFault(SimRoce, u32);

impl Drop for RoceFault {
    fn drop(&mut self) {
        lock(&self.0.0).rules.remove(&self.1);
    }
}

impl SimRoce {
    /// Injects a fault. The oldest rule that returns an effect for a packet applies to it.
    pub fn inject(
        &self,
        rule: impl Fn(Packet) -> Option<PacketEffect> + Send + 'static,
    ) -> RoceFault {
        let state = &mut *lock(&self.0);
        state.issued += 1;
        state.rules.insert(state.issued, Box::new(rule));
        RoceFault(self.clone(), state.issued)
    }

    /// Makes new channels send large bodies in parts, as NICs without memory windows do.
    pub fn set_in_parts(&self, in_parts: bool) {
        lock(&self.0).in_parts = in_parts;
    }

    /// The highest flow so far.
    pub fn last_flow(&self) -> u32 {
        lock(&self.0).issued
    }

    pub(super) fn create_qp(&self, config: &RdmaConfig) -> SimQp {
        let (state, (inbox, arrivals)) = (&mut *lock(&self.0), remote::channel(MESSAGES_MAX));
        state.issued += 1;
        state.inboxes.insert(state.issued, inbox);
        let entry =
            Registration { network: self.clone(), number: state.issued, config: config.clone() };
        SimQp { entry, arrivals }
    }
}

struct Message {
    prefix: Vec<u8>,
    rest: Buf,
    /// These two fields fill in the message's [`Packet`].
    bytes: usize,
    is_request: bool,
}

impl Message {
    fn new(first: &[u8], last: Buf, bytes: usize, is_request: bool) -> Self {
        if first.len() == PREFIX_BYTES {
            return Self { prefix: first.into(), rest: last, bytes, is_request };
        }
        let mut prefix = [first, &last].concat();
        let rest = Buf::copy_from(&prefix.split_off(prefix.len().min(PREFIX_BYTES)));
        Self { prefix, rest, bytes, is_request }
    }
}

/// A queue pair's entry in the network, which is removed on drop.
struct Registration {
    network: SimRoce,
    number: u32,
    config: RdmaConfig,
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.network.0).inboxes.remove(&self.number);
    }
}

/// A simulated queue pair that is not connected yet.
pub(crate) struct SimQp {
    entry: Registration,
    arrivals: remote::Receiver<(Instant, Message)>,
}

impl SimQp {
    pub(crate) fn qp_info(&self) -> QpInfo {
        let Registration { number, config, .. } = &self.entry;
        let gid = match config.address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let (podset, gid) = (config.podset.clone(), gid.octets().into());
        let (credits, channel) = (config.credits, u64::from(*number));
        QpInfo { podset, gid, queue_pair: *number, credits, channel, ..QpInfo::default() }
    }

    pub(crate) fn connect(self, peer: &QpInfo, side: Side, keys: Option<&Keys>) -> Rc<FastPath> {
        let (encoder, decoder) =
            (Encoder::new(keys, self.qp_info().channel), Decoder::new(keys, peer.channel));
        let Self { entry, mut arrivals } = self;
        let (mailbox, (wire, outgoing)) = (Rc::<Mailbox>::default(), mpsc::channel(MESSAGES_MAX));
        let in_parts = lock(&entry.network.0).in_parts;
        let (own, credits) = (mailbox.clone(), entry.config.credits);
        let receiving = spawn(async move {
            while let Some((due, message)) = arrivals.recv().await {
                sleep_until(due).await;
                own.messages.borrow_mut().push_back(message);
                own.wakeup.wake();
            }
        });
        let (own, qp_info) = (mailbox.clone(), peer.clone());
        let sending = spawn(async move {
            transmit(&entry, &qp_info, outgoing).await;
            own.has_failed.set(true);
            own.wakeup.wake();
        });
        let wakeup = mailbox.wakeup.clone();
        let channel = Channel {
            mailbox,
            wire,
            encoder,
            decoder,
            side,
            in_parts,
            incomplete: None,
            sendable: peer.credits as usize,
            ack_after: credits.div_ceil(2).into(),
            reported: 0,
            _tasks: [receiving.abort_on_drop(), sending.abort_on_drop()],
        };
        FastPath::new(Transport::Rdma, Box::new(channel), wakeup)
    }
}

/// Returns when the retries have run out.
async fn transmit(entry: &Registration, peer: &QpInfo, mut outgoing: mpsc::Receiver<Message>) {
    let Registration { network, number, config } = entry;
    let inbox = lock(&network.0).inboxes.remove(&peer.queue_pair);
    let to = gid_to_ip(peer.gid.as_slice().try_into().unwrap_or_default());
    while let Some(message) = outgoing.recv().await {
        let Message { bytes, is_request, .. } = message;
        let packet = Packet { from: config.address, to, flow: *number, bytes, is_request };
        let mut retries = 0;
        let (inbox, delay) = loop {
            let effect = lock(&network.0).rules.values().find_map(|rule| rule(packet));
            match (effect, inbox.as_ref().filter(|inbox| !inbox.is_closed())) {
                (None, Some(inbox)) => break (inbox, DELAY),
                (Some(PacketEffect::Delayed(delay)), Some(inbox)) => break (inbox, delay),
                (Some(PacketEffect::Paused), _) => sleep(PAUSE_POLL).await,
                _ => {
                    sleep(config.timeout).await;
                    retries += 1;
                    if retries > config.retries {
                        return;
                    }
                }
            }
        };
        if inbox.try_send((now() + delay, message)).is_err() {
            return;
        }
    }
}

#[derive(Default)]
struct Mailbox {
    messages: RefCell<VecDeque<Message>>,
    has_failed: Cell<bool>,
    wakeup: Rc<Wakeup>,
}

/// The simulated RDMA backend of a fast path.
struct Channel {
    mailbox: Rc<Mailbox>,
    wire: mpsc::Sender<Message>,
    encoder: Encoder,
    decoder: Decoder,
    side: Side,
    in_parts: bool,
    /// The frame whose parts are arriving.
    incomplete: Option<PendingFrame>,
    sendable: usize,
    ack_after: u64,
    reported: u64,
    _tasks: [Task<()>; 2],
}

impl Backend for Channel {
    fn advance(&mut self, queues: &mut FrameQueues) -> Result<(), Box<dyn Error>> {
        let stalled = "RoCE has stalled (the NIC's retries have run out)";
        if self.mailbox.has_failed.get() {
            return Err(stalled.into());
        }
        for message in self.mailbox.messages.take() {
            self.receive(message, queues)?;
        }
        let acks = AckCounts { messages: 0, frames: queues.taken };
        let mut messages = Vec::new();
        for full_sized in queues.probes.drain(..) {
            messages.push(self.ack(acks, if full_sized { MESSAGE_BYTES } else { PREFIX_BYTES }));
        }
        for frame in queues.outgoing.iter_mut().take(self.sendable).skip(queues.sent) {
            self.add_frame(acks, frame, &mut messages);
            queues.sent += 1;
        }
        if messages.is_empty() && queues.taken >= self.reported + self.ack_after {
            messages.push(self.ack(acks, 0));
        }
        for message in messages {
            self.reported = queues.taken;
            self.wire.try_send(message).map_err(|_| stalled)?;
        }
        queues.awaited = self.reported + self.ack_after;
        Ok(())
    }
}

impl Channel {
    fn receive(&mut self, message: Message, queues: &mut FrameQueues) -> Result<(), ChannelError> {
        let rest_bytes = message.rest.len();
        let (acks, content) = message::parse(&mut self.decoder, &message.prefix, message.rest)?;
        queues.release(acks.frames);
        match content {
            Content::Frame(pending) => self.incomplete = Some(pending),
            Content::Part(part) => {
                let parts = self.incomplete.as_mut().and_then(|it| it.parts.as_mut());
                assert!(parts.expect("an announcement came first").add(&part));
            }
            Content::Ack if rest_bytes == 0 => {}
            Content::Ack => queues.receive_probe(self.side, rest_bytes > MESSAGE_BYTES / 2),
        }
        if let Some(pending) = self.incomplete.take_if(PendingFrame::finish_parts) {
            queues.deliver(self.decoder.finish(pending.frame, pending.check)?);
        }
        Ok(())
    }

    fn ack(&mut self, acks: AckCounts, filler_bytes: usize) -> Message {
        let mut composer = Composer::new(&mut self.encoder, acks);
        let filler = BufMut::zeroed(filler_bytes).freeze();
        Message::new(composer.ack(filler_bytes), filler, filler_bytes.max(OVERHEAD_BYTES), false)
    }

    fn add_frame(&mut self, acks: AckCounts, frame: &mut Frame, messages: &mut Vec<Message>) {
        let (cost_bytes, is_request) = (frame.cost_bytes(), frame.kind == Kind::Request);
        let mut prepared = PreparedFrame::new(&mut self.encoder, frame);
        let (frame, auth) = prepared.as_mut().map_or((frame, None), |it| (&mut it.frame, it.auth));
        frame.lay_out();
        let mut body = frame.body.clone();
        let is_whole = !self.in_parts || message::is_small(&self.encoder, frame);
        let mut composer = Composer::new(&mut self.encoder, acks);
        if is_whole {
            let (first, body) = (composer.frame(frame, auth, &[]), body.into_contiguous());
            return messages.push(Message::new(first, body, cost_bytes, is_request));
        }
        let first = composer.frame_in_parts(frame, auth);
        messages.push(Message::new(first, Buf::default(), OVERHEAD_BYTES, is_request));
        while !body.is_empty() {
            let part = next_part(&mut body, 1).into_contiguous();
            let (bytes, mut composer) = (part.len(), Composer::new(&mut self.encoder, acks));
            messages.push(Message::new(composer.part(bytes), part, bytes, is_request));
        }
    }
}
