//! A link's task: it opens a channel whenever calls wait, and moves their frames over it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::Level;
use cairn_reactor::{BufList, now, sleep_until, spawn, timeout};

use super::dialer::Dialer;
use super::state::{Health, LinkState};
use super::table::CallId;
use crate::Transport;
use crate::channel::protected::Keys;
use crate::channel::{ChannelError, Ended, Receive, Side, Transmit, duplex, memory};
use crate::failover::{self, Observer};
use crate::frame::{Frame, Kind, PROBE_OP};
use crate::metrics::METRICS;
use crate::node_state::Handoff;

/// A link without a channel is forgotten after this long without a call.
const UNUSED_MAX: Duration = Duration::from_secs(60);

/// One thread's calls to one endpoint, or to a group of a peer's threads, and their channel.
pub(crate) struct Link {
    pub(crate) state: Rc<LinkState>,
    pub(crate) dialer: Rc<Dialer>,
    thread: u16,
    /// Whether [`Keys::lays_out_bodies`] held for its latest connection.
    keys_lay_out: Cell<bool>,
    /// The last reason for being on TCP, or the RDMA path. A reason is logged only when it changes.
    reason: RefCell<String>,
}

impl Link {
    pub(super) fn new(state: Rc<LinkState>, thread: u16) -> Self {
        let dialer = Rc::new(Dialer::new(state.clone()));
        Self { state, dialer, thread, keys_lay_out: Cell::new(false), reason: RefCell::default() }
    }

    pub(crate) fn encrypts_into_layout(&self) -> bool {
        self.keys_lay_out.get()
            && matches!(self.state.transport.get(), Some(Transport::Tcp | Transport::Rdma))
    }

    /// Connects whenever calls are queued, or until it is known whether the peer is cut off.
    /// Returns once the link has fallen out of use.
    pub(super) async fn run(self: Rc<Self>) {
        let Self { state, dialer, .. } = &*self;
        let _timer = spawn(state.clone().run_timer()).abort_on_drop();
        let is_remote = !state.node.is_local(state.peer);
        let _silence = is_remote.then(|| spawn(dialer.clone().watch_silence()).abort_on_drop());
        let mut last_message = String::new();
        loop {
            let wanted = state.has_work.until(|| state.calls.borrow().has_queued());
            let redial = dialer.redial_after();
            if timeout(redial.unwrap_or(UNUSED_MAX), wanted).await.is_err() && redial.is_none() {
                return;
            }
            let next_attempt = now() + state.node.config.reconnect_interval;
            let Err(error) = self.connect_and_run().await;
            state.set_transport(None);
            dialer.note_failure();
            let was_up = state.health.replace(Health::Down) != Health::Down;
            state.fail_calls();
            METRICS.link_failures.inc();
            let message = error.to_string();
            if was_up {
                tracing::info!(peer = %state.peer, "a link broke: {message}");
            } else if message != last_message {
                tracing::warn!(peer = %state.peer, "cannot connect: {message}");
            }
            last_message = message;
            // Calls wait for this backoff and do not fail at once, which throttles their retries.
            sleep_until(next_attempt).await;
        }
    }

    async fn connect_and_run(self: &Rc<Self>) -> Ended {
        let LinkState { node, peer, context, stats, .. } = &*self.state;
        if node.is_local(*peer) {
            let (near, far) = memory::pair();
            node.hand_over(peer.thread, Handoff::Memory(far))?;
            return self.run_channel(near, Transport::Memory, node.config.levels.max).await;
        }
        let connecting = timeout(node.config.connect_timeout, self.dialer.connect(self.thread));
        let (reader, version) = connecting.await.map_err(|_| ChannelError::Silent)??;
        self.keys_lay_out.set(reader.stream.keys.as_ref().is_some_and(Keys::lays_out_bodies));
        let channel =
            failover::open(reader, Side::Caller, context.clone(), self.observer(), stats.clone());
        self.run_channel(channel, Transport::Tcp, version).await
    }

    fn observer(self: &Rc<Self>) -> Observer {
        let link = self.clone();
        Box::new(move |transport, reason| {
            link.state.set_transport(Some(transport));
            let (peer, previous) = (link.state.peer, link.reason.replace(reason.to_owned()));
            if !link.state.node.config.rdma.is_expected() {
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
        (transmit, receive): (impl Transmit, impl Receive),
        transport: Transport,
        version: Level,
    ) -> Ended {
        self.state.set_transport(Some(transport));
        self.state.health.set(Health::Healthy);
        self.dialer.note_channel();
        self.state.probe_due.set(false);
        let receiving = self.state.until_dead(self.receive_all(receive));
        duplex(receiving, self.clone().send_all(transmit, version)).await
    }

    /// Never pauses, since the peer stops reading requests while its replies go unread.
    async fn receive_all(&self, mut channel: impl Receive) -> Ended {
        loop {
            let answer = channel.receive().await?;
            if answer.kind == Kind::Request {
                return Err(ChannelError::bad_frame("is not a reply"));
            }
            self.state.health.set(Health::Healthy);
            self.dialer.note_answer();
            self.state.note_bytes(answer.body.len());
            self.state.calls.borrow_mut().answer(answer, now());
        }
    }

    async fn send_all(self: Rc<Self>, mut channel: impl Transmit, version: Level) -> Ended {
        let LinkState { node, peer, calls, probe_due, has_work, .. } = &*self.state;
        let mut batch = Vec::new();
        loop {
            has_work.until(|| calls.borrow().has_queued() || probe_due.get()).await;
            node.check_version(version)?;
            if probe_due.take() {
                let probe = Frame::request(PROBE_OP, peer.thread, &[], BufList::new());
                batch.push(Frame { id: CallId::NONE, ..probe });
            }
            calls.borrow_mut().take_batch(&mut batch, now());
            channel.send(&mut batch).await?;
        }
    }
}
