//! Accepting connections, and passing each to the thread that it asks for.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cairn_reactor::net::{BindError, Listener, Reader, Stream};
use cairn_reactor::{Instant, Task, now, sleep, spawn, timeout};
use cairn_security::{CredentialQuota, Principal, Role};

use crate::channel::{ChannelError, HandshakeError};
use crate::handshake::{Greeting, GreetingExtension, HandshakeStream};
use crate::metrics::METRICS;
use crate::node_state::{Admitted, ConnectionPermit, Handoff, NodeState};

const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const BIND_RETRY: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// Runs the handshakes of new connections, and enforces the limits on connections.
struct Acceptor {
    node: Arc<NodeState>,
    /// Every permit holds a clone, so the reference count is the number of connections plus one.
    permits: Arc<()>,
    quota: CredentialQuota,
    handshakes: RefCell<VecDeque<Task<()>>>,
    quiet_until: Cell<Instant>,
}

/// Also listens on the node's second port, once the host has that address. Both share the limits.
pub(crate) fn serve(node: Arc<NodeState>, listener: Listener) {
    let is_wildcard = listener.local_addr().is_some_and(|at| at.ip().is_unspecified());
    let alt_address = node.config.alt_address.filter(|_| !is_wildcard);
    let (permits, quota, handshakes) = Default::default();
    let quiet_until = Cell::new(now());
    let acceptor = Rc::new(Acceptor { node, permits, quota, handshakes, quiet_until });
    spawn(accept_all(acceptor.clone(), listener));
    let Some(alt_address) = alt_address else { return };
    spawn(async move {
        loop {
            match Listener::bind_tcp(alt_address) {
                Ok(listener) => return accept_all(acceptor, listener).await,
                Err(BindError::NotLocal(_)) => sleep(BIND_RETRY).await,
                Err(error) => return tracing::warn!("not listening on the second port: {error}"),
            }
        }
    });
}

async fn accept_all(acceptor: Rc<Acceptor>, listener: Listener) {
    loop {
        match listener.accept().await {
            Ok(stream) => {
                let handshakes = &mut *acceptor.handshakes.borrow_mut();
                handshakes.retain(|task| !task.is_finished());
                // A real peer greets at once, so the oldest handshake is least likely to be real.
                if handshakes.len() >= acceptor.node.config.handshakes_max {
                    METRICS.handshakes_failed.inc();
                    handshakes.pop_front();
                }
                handshakes.push_back(spawn(acceptor.clone().receive(stream)).abort_on_drop());
            }
            Err(error) => {
                acceptor.warn(format_args!("cannot accept a fabric connection: {error}"));
                sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

impl Acceptor {
    async fn receive(self: Rc<Self>, stream: Stream) {
        let peer = stream.peer_addr();
        let outcome = timeout(self.node.config.handshake_timeout, self.shake_hands(stream)).await;
        let Err(error) = outcome.unwrap_or(Err(ChannelError::Silent)) else { return };
        METRICS.handshakes_failed.inc();
        if let (ChannelError::Handshake(_), Some(peer)) = (&error, peer) {
            self.warn(format_args!("refused a fabric connection from {peer}: {error}"));
        } else {
            tracing::debug!(?peer, %error, "a fabric handshake failed");
        }
    }

    async fn shake_hands(&self, stream: Stream) -> Result<(), ChannelError> {
        let (config, cluster) = (&self.node.config, self.node.cluster);
        let mut reader = Reader::new(&stream);
        drop(stream);
        // Peers and masters connect and close again, to learn whether this port can be reached.
        if reader.peek(1).await.is_err() {
            return Ok(());
        }
        let mut handshake = HandshakeStream::open(reader, config, false).await?;
        let (offer, caller) = handshake.receive_greeting().await?;
        let peer = handshake.peer(&caller)?;
        let permit = self.acquire_permit(peer.as_ref());
        let (answer, version) = match &peer {
            Some(peer) if config.guard.is_revoked(peer.id) => {
                (Greeting::revoked(cluster, config.versions()), Err(HandshakeError::Revoked))
            }
            _ => offer.answer(cluster, config.versions(), self.node.threads(), permit.is_some()),
        };
        let alt_address = config.alt_address.map(|address| address.to_string()).unwrap_or_default();
        let extension = GreetingExtension { alt_address, ..Default::default() };
        handshake.send_greeting(answer, extension).await?;
        let (version, permit) = (version?, permit.ok_or(HandshakeError::Full)?);
        let keys = handshake.keys(&caller, version);
        let (stream, unread) = handshake.reader.detach();
        let thread = caller.counterpart(offer.thread, self.node.threads());
        let admitted = Box::new(Admitted { peer, keys, version, _permit: permit });
        self.node.hand_over(thread, Handoff::Tcp { stream, unread, caller, admitted })
    }

    /// A quarter of the permits is reserved for nodes. Any other credential gets a quarter at most.
    fn acquire_permit(&self, peer: Option<&Principal>) -> Option<ConnectionPermit> {
        let mut permits = self.node.config.connections_max;
        let mut quota_permit = None;
        if let Some(peer) = peer.filter(|peer| peer.role != Role::Node) {
            quota_permit = Some(self.quota.try_acquire(peer.id, permits / 4)?);
            permits -= permits / 4;
        }
        (Arc::strong_count(&self.permits) <= permits).then(|| {
            METRICS.connections.inc();
            ConnectionPermit { _taken: (self.permits.clone(), quota_permit) }
        })
    }

    /// Rate-limited, so that unauthenticated peers cannot flood the log.
    fn warn(&self, message: impl Display) {
        if now() >= self.quiet_until.get() {
            self.quiet_until.set(now() + WARNING_INTERVAL);
            tracing::warn!("{message}");
        }
    }
}
