//! The serving end of a channel.

pub(crate) mod access;
mod incoming;
mod relay;
mod ring;
mod services;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::Level;
use cairn_protocol::wire::{BODY_MAX_BYTES, Code, Op};
use cairn_reactor::{Buf, timeout};
use cairn_security::Authorizer;
pub use incoming::Incoming;
use incoming::Origin;
use prost::Message;
pub(crate) use relay::RingEnds;
pub(crate) use services::Services;

use crate::channel::{BATCH_BYTES, Channel, ChannelError, Receive, Transmit, duplex};
use crate::frame::{Frame, Head, Kind, LIST_LINKS_OP};
use crate::metrics::METRICS;
use crate::signal::Signal;

/// How long reading pauses for the handlers to catch up. Their requests may be waiting for a later
/// request on the same connection, so after this long the excess is refused instead.
const PAUSE_MAX: Duration = Duration::from_millis(100);
/// A peer that leaves its replies unread for this long loses the connection.
const UNREAD_MAX: Duration = Duration::from_secs(30);

/// A connection's unanswered requests on one thread.
#[derive(Default)]
struct Load {
    requests: Cell<usize>,
    bytes: Cell<usize>,
    shedding: Cell<bool>,
}

/// Dispatches one channel's requests, and sends their answers.
struct Session {
    services: Rc<Services>,
    version: Level,
    /// Decides which requests the peer may make. `None` allows all.
    authorizer: Option<Authorizer>,
    /// By thread, so that a stuck thread does not get a shared link's other requests refused.
    loads: Vec<Load>,
    /// `None` once the channel has ended.
    outbox: RefCell<Option<VecDeque<Frame>>>,
    unsent_bytes: Cell<usize>,
    has_replies: Signal,
    has_room: Signal,
}

/// Serves the requests that come over `channel`, until it ends.
pub(crate) async fn run(
    services: Rc<Services>,
    channel: impl Channel,
    version: Level,
    authorizer: Option<Authorizer>,
) -> ChannelError {
    let open = CloseOnDrop(Rc::new(Session {
        loads: (0..services.node.threads()).map(|_| Load::default()).collect(),
        services,
        version,
        authorizer,
        outbox: RefCell::new(Some(VecDeque::new())),
        unsent_bytes: Cell::new(0),
        has_replies: Signal::default(),
        has_room: Signal::default(),
    }));
    let (transmit, receive) = channel.split();
    duplex(open.0.receive_all(receive), open.0.clone().send_all(transmit)).await
}

/// Closes the session on drop. Handlers may still hold its requests, whose answers are discarded.
struct CloseOnDrop(Rc<Session>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.outbox.take();
    }
}

impl Session {
    async fn receive_all(self: &Rc<Self>, mut channel: impl Receive) -> ChannelError {
        loop {
            let flowing =
                || self.unsent_bytes.get() <= self.services.node.config().unsent_bytes_max;
            if !flowing() && timeout(UNREAD_MAX, self.has_room.until(flowing)).await.is_err() {
                return ChannelError::RepliesUnread;
            }
            let request = match channel.receive().await {
                Ok(frame) if frame.kind == Kind::Request => frame,
                Ok(_) => return ChannelError::bad_frame("is not a request"),
                Err(error) => return error,
            };
            if let Err(error) = self.services.node.check_version(self.version) {
                return error;
            }
            if let Some(answer) = access::intercept(self.authorizer.as_ref(), &request) {
                self.queue(answer);
                continue;
            }
            let load = self.load(request.thread);
            let has_room = || !self.is_full(load);
            let shedding = !has_room()
                && (load.shedding.get()
                    || timeout(PAUSE_MAX, self.has_room.until(has_room)).await.is_err());
            load.shedding.set(shedding);
            self.dispatch(request, shedding);
        }
    }

    /// A request for a thread that does not exist counts against this thread, which refuses it.
    fn load(&self, thread: u16) -> &Load {
        self.loads
            .get(usize::from(thread))
            .unwrap_or(&self.loads[usize::from(self.services.thread)])
    }

    fn is_full(&self, load: &Load) -> bool {
        let config = self.services.node.config();
        load.requests.get() >= config.serving_requests_max
            || load.bytes.get() >= config.serving_bytes_max
    }

    fn dispatch(self: &Rc<Self>, request: Frame, shedding: bool) {
        let services = &self.services;
        if request.op == LIST_LINKS_OP {
            let list = services.node.registry().list(BODY_MAX_BYTES).encode_to_vec();
            let body = Buf::copy_from(&list).into();
            return self.queue(request.answer(Kind::Reply, Head::new(&[]), body));
        }
        if request.thread != services.thread
            && let Some(op) = Op::from_number(request.op)
            && let Some(rings) = services.rings_to(request.thread)
        {
            if shedding {
                METRICS.requests_shed.inc();
                return self.queue(request.refused(Code::Busy.into()));
            }
            let cost_bytes = incoming::cost_bytes(op, &request);
            self.hold(request.thread, cost_bytes);
            rings.send(services.track_relayed(self.clone(), cost_bytes), request);
            return METRICS.requests_relayed.inc();
        }
        services.dispatch(request, Origin::Session(self.clone()), shedding);
    }

    fn hold(&self, thread: u16, cost_bytes: usize) {
        let load = self.load(thread);
        load.requests.update(|held| held + 1);
        load.bytes.update(|held| held + cost_bytes);
    }

    fn release(&self, thread: u16, cost_bytes: usize) {
        let load = self.load(thread);
        load.requests.update(|held| held - 1);
        load.bytes.update(|held| held - cost_bytes);
        self.has_room.wake();
    }

    fn queue(&self, answer: Frame) {
        if let Some(outbox) = &mut *self.outbox.borrow_mut() {
            self.unsent_bytes.update(|unsent| unsent + answer.cost_bytes());
            outbox.push_back(answer);
            self.has_replies.wake_after_turn();
        }
    }

    async fn send_all(self: Rc<Self>, mut channel: impl Transmit) -> ChannelError {
        let mut batch = Vec::new();
        loop {
            self.has_replies.until(|| self.unsent_bytes.get() > 0).await;
            let batch_bytes = self.take_batch(&mut batch);
            if let Err(error) = channel.send(&mut batch).await {
                return error;
            }
            self.unsent_bytes.update(|unsent| unsent - batch_bytes);
            self.has_room.wake();
        }
    }

    fn take_batch(&self, batch: &mut Vec<Frame>) -> usize {
        let mut outbox = self.outbox.borrow_mut();
        let mut batch_bytes = 0;
        while batch_bytes < BATCH_BYTES
            && let Some(answer) = outbox.as_mut().and_then(VecDeque::pop_front)
        {
            batch_bytes += answer.cost_bytes();
            batch.push(answer);
        }
        batch_bytes
    }
}
