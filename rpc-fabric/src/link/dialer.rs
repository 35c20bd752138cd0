//! Connects to a peer, and distinguishes a silent peer from an unreachable one.
//!
//! A host accepts connections for a busy or frozen process, and over a slow network too. So a link
//! is cut off only when new connections fail. Silence and failures are counted in this thread's own
//! short ticks, so that a stall of this thread does not count against the peer.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::Level;
use cairn_reactor::{Instant, Task, net, now, sleep, spawn, timeout};
use futures_util::future::select;

use super::state::LinkState;
use crate::channel::{ChannelError, HandshakeError, tcp};
use crate::handshake::{Greeting, GreetingExtension, HandshakeStream};

const TICK: Duration = Duration::from_millis(50);
/// The peer is probed at this tick since its last frame, when a whole tick has passed in silence.
const PROBE_TICK: u32 = 2;
/// At this tick, a new connection is tried beside the silent one.
const CHECK_TICK: u32 = 6;
/// The kernel would repeat an unanswered attempt to connect only after a second.
const REDIAL_INTERVAL: Duration = Duration::from_millis(200);
const CUT_OFF_MIN: Duration = Duration::from_secs(1);
/// How long a failure to connect is remembered, beyond the time that the next attempt may take.
const OUTAGE_EXPIRY: Duration = Duration::from_secs(3);
/// A peer that accepts connections, and has completed no greeting for this long, is cut off too.
const OUTAGE_MAX: Duration = Duration::from_secs(3);

/// Attempts to connect that have failed, with no success between them.
#[derive(Clone, Copy)]
struct FailedDials {
    span: Duration,
    latest: Instant,
}

/// Opens a link's connections, and keeps track of whether its peer answers and can be reached.
pub(crate) struct Dialer {
    link: Rc<LinkState>,
    /// The times of the first and the latest failure since the link last had a channel.
    outage: Cell<Option<(Instant, Instant)>>,
    failed_dials: Cell<Option<FailedDials>>,
    /// The peer's address that the current connection goes to.
    connected_to: Cell<Option<SocketAddr>>,
    /// Ticks of `watch_silence` since the peer's last frame.
    quiet_ticks: Cell<u32>,
}

impl Dialer {
    pub(super) fn new(link: Rc<LinkState>) -> Self {
        let (outage, failed_dials, connected_to, quiet_ticks) = Default::default();
        Self { link, outage, failed_dials, connected_to, quiet_ticks }
    }

    /// Connects and runs the handshake, for this node's `thread`. Also returns the version.
    pub(super) async fn connect(&self, thread: u16) -> Result<(tcp::Reader, Level), ChannelError> {
        let LinkState { node, peer, .. } = &*self.link;
        let config = &node.config;
        let extension = GreetingExtension {
            node: config.name.clone(),
            thread: thread.into(),
            groups: config.groups().map_or(0, |groups| groups.get().into()),
            ..GreetingExtension::default()
        };
        let stream = self.dial(peer.address).await?;
        let offer = Greeting::new(node.cluster, peer.thread, config.versions());
        let mut handshake = HandshakeStream::open(net::Reader::new(&stream), config, true).await?;
        handshake.send_greeting(offer, extension).await?;
        let (answer, callee) = handshake.receive_greeting().await?;
        let version = offer.check_answer(&answer)?;
        let server = handshake.peer(&callee)?;
        if let Some(Err(rejection)) = server.as_ref().map(|it| config.guard.check_server(it)) {
            return Err(HandshakeError::Tls(format!("the peer's credential {rejection}")).into());
        }
        node.set_alt_address(peer.address, callee.alt_address.parse().ok());
        let keys = handshake.keys(&callee, version);
        self.connected_to.set(stream.peer_addr());
        Ok((tcp::Reader::new(handshake.reader, &config.guard, server.as_ref(), keys), version))
    }

    /// Records that the link has a new channel.
    pub(super) fn note_channel(&self) {
        self.outage.set(None);
        self.note_answer();
    }

    /// Records that the link's channel has ended, or could not be opened.
    pub(super) fn note_failure(&self) {
        self.connected_to.set(None);
        self.outage.set(Some((self.outage().map_or_else(now, |(first, _)| first), now())));
    }

    pub(crate) fn is_cut_off(&self) -> bool {
        self.cannot_connect()
            || self.outage().is_some_and(|(first, last)| last - first >= OUTAGE_MAX)
    }

    fn outage_expiry(&self) -> Duration {
        self.link.node.config.connect_timeout.saturating_add(OUTAGE_EXPIRY)
    }

    fn outage(&self) -> Option<(Instant, Instant)> {
        self.outage.get().filter(|(_, last)| last.elapsed() < self.outage_expiry())
    }

    /// For how long a probe, or an attempt to connect, has gone unanswered while calls waited.
    pub(crate) fn silence(&self) -> Duration {
        TICK * self.quiet_ticks.get().saturating_sub(PROBE_TICK)
    }

    fn failed_dials(&self) -> Option<FailedDials> {
        self.failed_dials.get().filter(|failed| failed.latest.elapsed() < self.outage_expiry())
    }

    /// Whether the peer's port has refused or ignored every attempt to connect, for a second unless
    /// the timeouts have been raised.
    fn cannot_connect(&self) -> bool {
        let config = &self.link.node.config;
        let limit = CUT_OFF_MIN.max(config.connect_timeout / 2).max(config.silence_timeout / 3);
        self.failed_dials().is_some_and(|failed| failed.span >= limit)
    }

    /// After a refusal the link retries until it connects or is cut off, so that the result does
    /// not depend on how soon its callers retry.
    pub(super) fn redial_after(&self) -> Option<Duration> {
        (self.failed_dials().is_some() && !self.cannot_connect()).then_some(REDIAL_INTERVAL / 2)
    }

    fn note_failed_dial(&self) {
        let extended = |it: FailedDials| it.span + it.latest.elapsed().min(REDIAL_INTERVAL);
        let span = self.failed_dials().map_or(Duration::ZERO, extended);
        self.failed_dials.set(Some(FailedDials { span, latest: now() }));
    }

    /// Connects to `address`, or to the peer's other port if that is slow. Once the link is cut
    /// off, its calls fail without waiting for the outcome.
    async fn dial(&self, address: SocketAddr) -> io::Result<net::Stream> {
        let advertised = self.link.peer.address;
        let other = if address == advertised {
            self.link.node.alt_address_of(advertised)
        } else {
            Some(advertised)
        };
        // The first attempt stays open, since a round trip may take longer than `REDIAL_INTERVAL`.
        let mut first = pin!(tcp::dial(address, other));
        let mut answer = timeout(REDIAL_INTERVAL, &mut first).await;
        loop {
            match answer {
                Ok(Ok(stream)) => {
                    self.failed_dials.set(None);
                    return Ok(stream);
                }
                Ok(Err(error)) => {
                    self.note_failed_dial();
                    return Err(error);
                }
                Err(_) => self.note_failed_dial(),
            }
            if self.cannot_connect() {
                self.link.fail_calls();
                self.link.declare_dead();
            }
            let again = pin!(tcp::dial(address, other));
            let either = timeout(REDIAL_INTERVAL, select(&mut first, again)).await;
            answer = either.map(|either| either.factor_first().0);
        }
    }

    /// Ends a silent connection to `address` if new ones fail too, or only the other port works.
    async fn check_path(self: Rc<Self>, address: SocketAddr) {
        while !self.cannot_connect() {
            match self.dial(address).await {
                Ok(stream) if stream.peer_addr() == Some(address) => return,
                Ok(_) => break,
                Err(_) => sleep(TICK).await,
            }
        }
        self.link.declare_dead();
    }

    /// Counts ticks of silence, but only while a call or a probe is unanswered.
    pub(super) async fn watch_silence(self: Rc<Self>) {
        loop {
            self.link.called.until(|| self.link.calls.borrow().has_pending()).await;
            let mut check = None::<Task<()>>;
            loop {
                sleep(TICK).await;
                let (ticks, address) = (self.quiet_ticks.get() + 1, self.connected_to.get());
                let awaits_probe = ticks > PROBE_TICK && address.is_some();
                if !awaits_probe && !self.link.calls.borrow().has_pending() {
                    break;
                }
                self.quiet_ticks.set(ticks);
                match address {
                    Some(_) if ticks == PROBE_TICK => self.link.probe_peer(),
                    Some(address) if ticks == CHECK_TICK => {
                        check = Some(spawn(self.clone().check_path(address)).abort_on_drop());
                    }
                    Some(_) if ticks > CHECK_TICK => {}
                    _ => drop(check.take()),
                }
            }
            self.quiet_ticks.set(0);
        }
    }

    /// Records that the peer has sent a frame.
    pub(super) fn note_answer(&self) {
        self.quiet_ticks.set(0);
        self.failed_dials.set(None);
    }
}
