//! The calling end: a link to each endpoint, which opens a channel when it has something to send.

mod call;
mod silence;
mod table;
mod timer;
mod timing;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::{Endpoint, Level};
use cairn_reactor::{BufList, Instant, now, sleep_until, spawn, timeout};
pub use call::{Call, CallError};
use silence::FailedDials;
use table::{CallId, CallTable};
use timer::Health;
pub(crate) use timing::ServerTime;

use crate::channel::handshake::GreetingExtension;
use crate::channel::protected::Keys;
use crate::channel::{Channel, ChannelError, Receive, Transmit, duplex, memory, tcp};
use crate::failover::{CallStats, FailoverConnection, FastPathContext, Observer, Side};
use crate::frame::{Frame, Kind, PROBE_OP};
use crate::metrics::METRICS;
use crate::node::Handoff;
use crate::signal::Signal;
use crate::{FabricNode, Transport};

/// A link without a channel is forgotten after this long without a call.
const UNUSED_MAX: Duration = Duration::from_secs(60);
/// How long a failure to connect is remembered, beyond the time that the next attempt may take.
const OUTAGE_EXPIRY: Duration = Duration::from_secs(3);
/// A peer that accepts connections, and has completed no greeting for this long, is cut off too.
const OUTAGE_MAX: Duration = Duration::from_secs(3);

/// One thread's links.
pub(crate) struct Links {
    pub(crate) node: FabricNode,
    thread: u16,
    context: Rc<FastPathContext>,
    /// Keyed by the first thread of the group that the link serves.
    by_endpoint: RefCell<BTreeMap<Endpoint, Rc<Link>>>,
}

impl Links {
    pub(crate) fn new(node: FabricNode, thread: u16, context: Rc<FastPathContext>) -> Self {
        Self { node, thread, context, by_endpoint: RefCell::default() }
    }

    fn group_of(&self, peer: Endpoint) -> Endpoint {
        match self.node.config().groups() {
            Some(groups) if !self.node.is_local(peer) => {
                Endpoint { thread: peer.thread % groups, ..peer }
            }
            _ => peer,
        }
    }

    pub(crate) fn transport(&self, peer: Endpoint) -> Option<Transport> {
        self.by_endpoint.borrow().get(&self.group_of(peer))?.transport.get()
    }

    pub(crate) fn encrypts_into_layout(&self, peer: Endpoint) -> bool {
        self.by_endpoint.borrow().get(&self.group_of(peer)).is_some_and(|link| {
            link.keys_lay_out.get()
                && matches!(link.transport.get(), Some(Transport::Tcp | Transport::Rdma))
        })
    }

    pub(crate) fn is_cut_off(&self, peer: Endpoint) -> bool {
        self.by_endpoint.borrow().get(&self.group_of(peer)).is_some_and(|link| {
            link.cannot_connect()
                || link.outage().is_some_and(|(first, last)| last - first >= OUTAGE_MAX)
        })
    }

    pub(crate) fn silence(&self, peer: Endpoint) -> Duration {
        self.by_endpoint.borrow().get(&self.group_of(peer)).map_or(Duration::ZERO, |l| l.silence())
    }

    pub(crate) fn to(self: &Rc<Self>, peer: Endpoint) -> Rc<Link> {
        let peer = self.group_of(peer);
        let mut links = self.by_endpoint.borrow_mut();
        let link = links.entry(peer).or_insert_with(|| {
            let link = Rc::new(Link::new(self, peer));
            let (links, running) = (self.clone(), link.clone());
            spawn(async move {
                running.run().await;
                links.by_endpoint.borrow_mut().remove(&peer);
            });
            link
        });
        link.clone()
    }
}

/// One thread's calls to one endpoint, or to a group of a peer's threads, and their channel.
pub(crate) struct Link {
    node: FabricNode,
    thread: u16,
    context: Rc<FastPathContext>,
    peer: Endpoint,
    /// `None` without a channel.
    transport: Cell<Option<Transport>>,
    /// Whether [`Keys::lays_out_bodies`] held for its latest connection.
    keys_lay_out: Cell<bool>,
    /// The last reason for being on TCP, or the RDMA path. A reason is logged only when it changes.
    reason: RefCell<String>,
    calls: RefCell<CallTable>,
    meters: timing::Meters,
    stats: Rc<CallStats>,
    /// Overdue calls that were made up to this time have already triggered a probe.
    checked_until: Cell<Instant>,
    health: Cell<Health>,
    /// The times of the first and the latest failure since the link last had a channel.
    outage: Cell<Option<(Instant, Instant)>>,
    failed_dials: Cell<Option<FailedDials>>,
    /// The peer's address that the current connection goes to.
    connected_to: Cell<Option<SocketAddr>>,
    /// Ticks of `watch_silence` since the peer's last frame.
    quiet_ticks: Cell<u32>,
    called: Signal,
    probe_due: Cell<bool>,
    /// When the timer next checks the calls' deadlines and the link's health.
    alarm: Cell<Option<Instant>>,
    alarm_moved: Signal,
    has_work: Signal,
    died: Signal,
}

impl Link {
    fn new(links: &Links, peer: Endpoint) -> Self {
        Self {
            node: links.node.clone(),
            thread: links.thread,
            context: links.context.clone(),
            peer,
            transport: Cell::new(None),
            keys_lay_out: Cell::new(false),
            reason: RefCell::default(),
            calls: RefCell::default(),
            meters: Default::default(),
            stats: CallStats::new(peer.address.to_string()),
            checked_until: Cell::new(now()),
            health: Cell::new(Health::Down),
            outage: Cell::new(None),
            failed_dials: Cell::new(None),
            connected_to: Cell::new(None),
            quiet_ticks: Cell::new(0),
            called: Signal::default(),
            probe_due: Cell::new(false),
            alarm: Cell::new(None),
            alarm_moved: Signal::default(),
            has_work: Signal::default(),
            died: Signal::default(),
        }
    }

    fn submit(&self, request: Frame, timeout: Duration) -> Option<CallId> {
        let (now, room_bytes) = (now(), self.node.config().queued_bytes_max);
        let deadline = now + timeout;
        self.note_bytes(request.body.len());
        let Some(id) = self.calls.borrow_mut().insert(request, now, deadline, room_bytes) else {
            METRICS.calls_overflowed.inc();
            return None;
        };
        self.set_alarm(deadline);
        if self.transport.get() == Some(Transport::Rdma) {
            self.stats.note_call();
            self.set_alarm(now + self.context.probing.timeout);
        }
        self.has_work.wake_after_turn();
        self.called.wake();
        Some(id)
    }

    fn outage_expiry(&self) -> Duration {
        self.node.config().connect_timeout.saturating_add(OUTAGE_EXPIRY)
    }

    fn outage(&self) -> Option<(Instant, Instant)> {
        self.outage.get().filter(|(_, last)| last.elapsed() < self.outage_expiry())
    }

    #[inline]
    fn note_bytes(&self, bytes: usize) {
        if self.transport.get() == Some(Transport::Rdma) {
            self.context.moved_bytes.update(|moved| moved + bytes as u64);
        }
    }

    /// Connects whenever calls are queued, or until it is known whether the peer is cut off.
    /// Returns once the link has fallen out of use.
    async fn run(self: Rc<Self>) {
        let _timer = spawn(self.clone().run_timer()).abort_on_drop();
        let is_remote = !self.node.is_local(self.peer);
        let _silence = is_remote.then(|| spawn(self.clone().watch_silence()).abort_on_drop());
        let mut last_message = String::new();
        loop {
            let wanted = self.has_work.until(|| self.calls.borrow().has_queued());
            let redial = self.redial_after();
            if timeout(redial.unwrap_or(UNUSED_MAX), wanted).await.is_err() && redial.is_none() {
                return;
            }
            let next_attempt = now() + self.node.config().reconnect_interval;
            let error = self.connect_and_run().await;
            self.set_transport(None);
            self.connected_to.set(None);
            self.outage.set(Some((self.outage().map_or_else(now, |(first, _)| first), now())));
            let was_up = self.health.replace(Health::Down) != Health::Down;
            self.fail_calls();
            METRICS.link_failures.inc();
            let message = error.to_string();
            if was_up {
                tracing::info!(peer = %self.peer, "a link broke: {message}");
            } else if message != last_message {
                tracing::warn!(peer = %self.peer, "cannot connect: {message}");
            }
            last_message = message;
            // Calls wait for this backoff and do not fail at once, which throttles their retries.
            sleep_until(next_attempt).await;
        }
    }

    async fn connect_and_run(self: &Rc<Self>) -> ChannelError {
        if self.node.is_local(self.peer) {
            let (near, far) = memory::pair();
            return match self.node.hand_over(self.peer.thread, Handoff::Memory(far)) {
                Ok(()) => {
                    self.run_channel(near, Transport::Memory, self.node.config().levels.max).await
                }
                Err(error) => error,
            };
        }
        let config = self.node.config();
        let extension = GreetingExtension {
            node: config.name.clone(),
            thread: self.thread.into(),
            groups: config.groups().map_or(0, |groups| groups.get().into()),
            ..GreetingExtension::default()
        };
        let connecting = async {
            let stream = self.dial(self.peer.address).await?;
            tcp::greet(stream, self.peer, &self.node, &extension).await
        };
        match timeout(config.connect_timeout, connecting).await {
            Ok(Ok((reader, version))) => {
                self.connected_to.set(reader.stream().peer_addr());
                self.keys_lay_out.set(reader.stream().keys().is_some_and(Keys::lays_out_bodies));
                let (context, observer) = (self.context.clone(), self.observer());
                let stats = self.stats.clone();
                let connection =
                    FailoverConnection { reader, side: Side::Caller, context, observer, stats };
                self.run_channel(connection, Transport::Tcp, version).await
            }
            Ok(Err(error)) => error,
            Err(_) => ChannelError::Silent,
        }
    }

    fn set_transport(&self, transport: Option<Transport>) {
        self.transport.replace(transport).inspect(|&old| METRICS.traffic(old).links.dec());
        transport.inspect(|&new| METRICS.traffic(new).links.inc());
    }

    fn observer(self: &Rc<Self>) -> Observer {
        let link = self.clone();
        Box::new(move |transport, reason| {
            link.set_transport(Some(transport));
            let (peer, previous) = (link.peer, link.reason.replace(reason.to_owned()));
            if !link.node.config().rdma.is_expected() {
                tracing::debug!(%peer, %transport, reason, "a link has chosen its transport");
            } else if transport == Transport::Rdma {
                tracing::info!(%peer, path = reason, "a link is on RDMA");
            } else if previous != reason {
                tracing::warn!(%peer, "a link is on TCP: {reason}");
            }
        })
    }

    async fn run_channel(
        self: &Rc<Self>,
        channel: impl Channel,
        transport: Transport,
        version: Level,
    ) -> ChannelError {
        self.set_transport(Some(transport));
        self.health.set(Health::Healthy);
        self.outage.set(None);
        self.note_answer();
        self.probe_due.set(false);
        let (transmit, receive) = channel.split();
        let receiving = self.until_dead(self.receive_all(receive));
        duplex(receiving, self.clone().send_all(transmit, version)).await
    }

    /// Never pauses, since the peer stops reading requests while its replies go unread.
    async fn receive_all(&self, mut channel: impl Receive) -> ChannelError {
        loop {
            match channel.receive().await {
                Ok(frame) if frame.kind == Kind::Request => {
                    return ChannelError::bad_frame("is not a reply");
                }
                Ok(answer) => {
                    self.health.set(Health::Healthy);
                    self.note_answer();
                    self.note_bytes(answer.body.len());
                    self.calls.borrow_mut().answer(answer, now());
                }
                Err(error) => return error,
            }
        }
    }

    async fn send_all(self: Rc<Self>, mut channel: impl Transmit, version: Level) -> ChannelError {
        let mut batch = Vec::new();
        loop {
            self.has_work.until(|| self.calls.borrow().has_queued() || self.probe_due.get()).await;
            if let Err(error) = self.node.check_version(version) {
                return error;
            }
            if self.probe_due.take() {
                batch.push(self.probe());
            }
            self.calls.borrow_mut().take_batch(&mut batch, now());
            if let Err(error) = channel.send(&mut batch).await {
                return error;
            }
        }
    }

    fn probe(&self) -> Frame {
        Frame {
            id: CallId::NONE,
            ..Frame::request(PROBE_OP, self.peer.thread, &[], BufList::new())
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.set_transport(None);
    }
}
