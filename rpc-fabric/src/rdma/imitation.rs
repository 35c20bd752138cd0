//! A simulated RoCE network, beneath the production code that probes and switches fast paths.
//!
//! It keeps the properties that this code relies on: messages arrive in order, a delayed message
//! delays those behind it, and a sender whose packets are lost gives up after its retries. Messages
//! have the real format and protection. There are no remote READs: a message has its whole body, or
//! else large bodies go in parts.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cairn_reactor::sync::mpsc;
use cairn_reactor::{Buf, BufMut, Instant, Task, now, remote, sleep, sleep_until, spawn};

use super::credits::Tally;
use super::message::{self, Arrival, Content, FIRST_BYTES_MAX, Prepared};
use super::parts::next_part;
use crate::channel::ChannelError;
use crate::channel::sealed::{Decoder, Encoder, Keys};
use crate::frame::{Frame, Kind, OVERHEAD_BYTES};
use crate::twin::Side;
use crate::twin::control::Card;
use crate::twin::lane::{Bell, Fault, Lane, Medium, Queues};
use crate::verbs::{MESSAGE_BYTES, PREFIX_BYTES, show_gid};
use crate::{RdmaConfig, Transport};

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
pub enum Fate {
    Lost,
    /// The packet waits, as under PFC, and the NIC does not time out.
    Paused,
    Delayed(Duration),
}

type Rule = Box<dyn Fn(Packet) -> Option<Fate> + Send>;

/// The network that [`crate::Rdma::simulated`] ports are on.
#[derive(Clone, Default)]
pub struct Imitation(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    issued: u32,
    in_parts: bool,
    /// The inbox of each queue pair whose peer has not connected yet.
    doors: BTreeMap<u32, remote::Sender<(Instant, Message)>>,
    rules: BTreeMap<u32, Rule>,
}

/// A fault of the network, which ends when this is dropped.
#[must_use = "the fault ends when this is dropped"]
pub struct Affliction(Imitation, u32);

impl Drop for Affliction {
    fn drop(&mut self) {
        self.0.lock().rules.remove(&self.1);
    }
}

impl Imitation {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Injects a fault. The oldest rule that returns an effect for a packet applies to it.
    pub fn afflict(&self, rule: impl Fn(Packet) -> Option<Fate> + Send + 'static) -> Affliction {
        let state = &mut *self.lock();
        state.issued += 1;
        state.rules.insert(state.issued, Box::new(rule));
        Affliction(self.clone(), state.issued)
    }

    /// Makes new channels send large bodies in parts, as NICs without memory windows do.
    pub fn set_in_parts(&self, in_parts: bool) {
        self.lock().in_parts = in_parts;
    }

    /// The highest flow so far.
    pub fn last_flow(&self) -> u32 {
        self.lock().issued
    }

    pub(super) fn open_end(&self, config: &RdmaConfig) -> End {
        let (state, (door, arrivals)) = (&mut *self.lock(), remote::channel(MESSAGES_MAX));
        state.issued += 1;
        state.doors.insert(state.issued, door);
        let seat = Seat { network: self.clone(), number: state.issued, config: config.clone() };
        End { seat, arrivals }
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
struct Seat {
    network: Imitation,
    number: u32,
    config: RdmaConfig,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.network.lock().doors.remove(&self.number);
    }
}

/// A simulated queue pair that is not connected yet.
pub(crate) struct End {
    seat: Seat,
    arrivals: remote::Receiver<(Instant, Message)>,
}

impl End {
    pub(crate) fn card(&self) -> Card {
        let Seat { number, config, .. } = &self.seat;
        let gid = match config.address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let (podset, gid) = (config.podset.clone(), gid.octets().into());
        let (credits, channel) = (config.credits, u64::from(*number));
        Card { podset, gid, queue_pair: *number, credits, channel, ..Card::default() }
    }

    pub(crate) fn connect(self, peer: &Card, side: Side, keys: Option<&Keys>) -> Rc<Lane> {
        let (encoder, decoder) =
            (Encoder::new(keys, self.card().channel), Decoder::new(keys, peer.channel));
        let Self { seat, mut arrivals } = self;
        let (mailbox, (wire, outgoing)) = (Rc::<Mailbox>::default(), mpsc::channel(MESSAGES_MAX));
        let in_parts = seat.network.lock().in_parts;
        let (own, credits) = (mailbox.clone(), seat.config.credits);
        let receiving = spawn(async move {
            while let Some((due, message)) = arrivals.recv().await {
                sleep_until(due).await;
                own.messages.borrow_mut().push_back(message);
                own.bell.ring();
            }
        });
        let (own, card) = (mailbox.clone(), peer.clone());
        let sending = spawn(async move {
            transmit(&seat, &card, outgoing).await;
            own.has_failed.set(true);
            own.bell.ring();
        });
        let bell = mailbox.bell.clone();
        let channel = Channel {
            mailbox,
            wire,
            encoder,
            decoder,
            side,
            in_parts,
            incomplete: None,
            sendable: peer.credits as usize,
            note_after: credits.div_ceil(2).into(),
            told: 0,
            _tasks: [receiving.abort_on_drop(), sending.abort_on_drop()],
        };
        Lane::new(Transport::Rdma, Box::new(channel), bell)
    }
}

/// Returns when the retries have run out.
async fn transmit(seat: &Seat, peer: &Card, mut outgoing: mpsc::Receiver<Message>) {
    let Seat { network, number, config } = seat;
    let door = network.lock().doors.remove(&peer.queue_pair);
    let to = show_gid(peer.gid.as_slice().try_into().unwrap_or_default());
    while let Some(message) = outgoing.recv().await {
        let Message { bytes, is_request, .. } = message;
        let packet = Packet { from: config.address, to, flow: *number, bytes, is_request };
        let mut retries = 0;
        let (door, delay) = loop {
            let fate = network.lock().rules.values().find_map(|rule| rule(packet));
            match (fate, door.as_ref().filter(|door| !door.is_closed())) {
                (None, Some(door)) => break (door, DELAY),
                (Some(Fate::Delayed(delay)), Some(door)) => break (door, delay),
                (Some(Fate::Paused), _) => sleep(PAUSE_POLL).await,
                _ => {
                    sleep(config.timeout).await;
                    retries += 1;
                    if retries > config.retries {
                        return;
                    }
                }
            }
        };
        if door.try_send((now() + delay, message)).is_err() {
            return;
        }
    }
}

#[derive(Default)]
struct Mailbox {
    messages: RefCell<VecDeque<Message>>,
    has_failed: Cell<bool>,
    bell: Rc<Bell>,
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
    incomplete: Option<Arrival>,
    sendable: usize,
    note_after: u64,
    told: u64,
    _tasks: [Task<()>; 2],
}

impl Medium for Channel {
    fn advance(&mut self, queues: &mut Queues) -> Result<(), Fault> {
        let stalled = || Fault::from("RoCE has stalled (the NIC's retries have run out)");
        if self.mailbox.has_failed.get() {
            return Err(stalled());
        }
        for message in self.mailbox.messages.take() {
            self.receive(message, queues).map_err(|error| error.to_string())?;
        }
        let tally = Tally { messages: 0, frames: queues.taken };
        let mut messages = Vec::new();
        for full_sized in queues.probes.drain(..) {
            messages.push(self.note(tally, if full_sized { MESSAGE_BYTES } else { PREFIX_BYTES }));
        }
        for frame in queues.outgoing.iter_mut().take(self.sendable).skip(queues.sent) {
            self.add_frame(tally, frame, &mut messages);
            queues.sent += 1;
        }
        if messages.is_empty() && queues.taken >= self.told + self.note_after {
            messages.push(self.note(tally, 0));
        }
        for message in messages {
            self.told = queues.taken;
            self.wire.try_send(message).map_err(|_| stalled())?;
        }
        queues.awaited = self.told + self.note_after;
        Ok(())
    }
}

impl Channel {
    fn receive(&mut self, message: Message, queues: &mut Queues) -> Result<(), ChannelError> {
        let rest_bytes = message.rest.len();
        let (tally, content) = message::parse(&mut self.decoder, &message.prefix, message.rest)?;
        while queues.released < tally.frames {
            queues.outgoing.pop_front();
            (queues.released, queues.sent) = (queues.released + 1, queues.sent - 1);
        }
        match content {
            Content::Frame(Arrival { frame, check, parts: None, .. }) => {
                queues.deliver(self.decoder.finish(frame, check)?)
            }
            Content::Frame(arrival) => self.incomplete = Some(arrival),
            Content::Part(part) => {
                let parts = self.incomplete.as_mut().and_then(|it| it.parts.as_mut());
                let parts = parts.expect("an announcement came first");
                assert!(parts.add(&part));
                if let Some(body) = parts.finish() {
                    let Arrival { frame, check, .. } = self.incomplete.take().expect("it was seen");
                    queues
                        .deliver(self.decoder.finish(Frame { body: body.into(), ..frame }, check)?);
                }
            }
            Content::Note if rest_bytes == 0 => {}
            Content::Note => queues.receive_probe(self.side, rest_bytes > MESSAGE_BYTES / 2),
        }
        Ok(())
    }

    fn note(&mut self, tally: Tally, filler_bytes: usize) -> Message {
        let mut first = [0; FIRST_BYTES_MAX];
        let bytes = message::compose_note(&mut first, &mut self.encoder, tally, filler_bytes);
        let filler = BufMut::zeroed(filler_bytes).freeze();
        Message::new(&first[..bytes], filler, filler_bytes.max(OVERHEAD_BYTES), false)
    }

    fn add_frame(&mut self, tally: Tally, frame: &mut Frame, messages: &mut Vec<Message>) {
        let (weight_bytes, is_request) = (frame.weight_bytes(), frame.kind == Kind::Request);
        let mut prepared = Prepared::new(&mut self.encoder, frame);
        let (frame, seal) = prepared.as_mut().map_or((frame, None), |it| (&mut it.frame, it.seal));
        frame.lay_out();
        let mut first = [0; FIRST_BYTES_MAX];
        let mut body = frame.body.clone();
        if !self.in_parts || message::is_small(&self.encoder, frame) {
            let bytes = message::compose(&mut first, &mut self.encoder, tally, (frame, seal), &[]);
            let body = body.into_contiguous();
            return messages.push(Message::new(&first[..bytes], body, weight_bytes, is_request));
        }
        let bytes = message::compose_in_parts(&mut first, &mut self.encoder, tally, (frame, seal));
        messages.push(Message::new(&first[..bytes], Buf::default(), OVERHEAD_BYTES, is_request));
        while !body.is_empty() {
            let part = next_part(&mut body, 1).into_contiguous();
            let (part_bytes, mut first) = (part.len(), [0; FIRST_BYTES_MAX]);
            let bytes = message::compose_part(&mut first, &mut self.encoder, tally, part_bytes);
            messages.push(Message::new(&first[..bytes], part, part_bytes, is_request));
        }
    }
}
