//! The serving end of a channel.

pub(crate) mod access;
mod dispatch;
mod incoming;
mod outbox;
mod relay;
mod services;

use std::rc::Rc;

use cairn_reactor::net::Reader;
use cairn_reactor::remote::Receiver;
use cairn_reactor::spawn;
use cairn_security::Authorizer;
pub use incoming::Incoming;
use relay::Relay;
pub(crate) use services::Services;

use crate::channel::control::sanitize;
use crate::channel::{ChannelError, Side, tcp};
use crate::failover::{self, CallStats, FastPathContext};
use crate::node_state::Handoff;
use crate::{LinkReport, Transport, rdma};

/// Serves the channels that are handed to a thread, until its reactor stops.
pub(crate) struct ChannelServer(Rc<Relay>, Rc<FastPathContext>);

impl ChannelServer {
    pub(crate) fn new(services: Rc<Services>, context: Rc<FastPathContext>) -> Self {
        Self(Relay::new(services), context)
    }

    pub(crate) async fn serve_all(self, mut handoffs: Receiver<Handoff>) {
        while let Some(handoff) = handoffs.recv().await {
            spawn(serve(self.0.clone(), self.1.clone(), handoff));
        }
    }
}

impl Drop for ChannelServer {
    fn drop(&mut self) {
        // Breaks the reference cycle between the handlers and the fabric.
        self.0.services.close();
    }
}

async fn serve(relay: Rc<Relay>, context: Rc<FastPathContext>, handoff: Handoff) {
    use ChannelError::{BadFrame, Handshake, RepliesUnread};
    let Services { node, thread, .. } = &*relay.services;
    let (peer, Err(error)) = match handoff {
        Handoff::Memory(channel) => {
            (None, dispatch::run(&relay, channel, node.config.levels.max, None).await)
        }
        Handoff::Relay(ends) => return relay.accept(ends),
        Handoff::Tcp { stream, unread, caller, admitted } => {
            let reader = Reader::resume(&stream.attach(), &unread);
            drop(unread);
            let (guard, principal) = (&node.config.guard, admitted.peer.as_ref());
            let reader = tcp::Reader::new(reader, guard, principal, admitted.keys.clone());
            let authorizer =
                principal.map(|peer| Authorizer::new(guard.clone(), node.cluster, peer));
            let entry = node.registry.insert(LinkReport {
                from: sanitize(&caller.node),
                from_thread: caller.thread,
                to_thread: u32::from(*thread),
                transport: Transport::Tcp.to_string(),
                // A storage node offers RDMA at once, which replaces this reason.
                reason: rdma::CLIENT_REASON.into(),
                path: String::new(),
                version: admitted.version.into(),
            });
            let observer = Box::new(move |transport, reason: &str| entry.update(transport, reason));
            let peer = reader.stream.socket.peer_addr();
            let stats = CallStats::new(sanitize(&caller.node));
            let channel = failover::open(reader, Side::Callee, context, observer, stats);
            (peer, dispatch::run(&relay, channel, admitted.version, authorizer).await)
        }
    };
    match (peer, &error) {
        (Some(peer), BadFrame(_) | RepliesUnread | Handshake(_)) => {
            tracing::warn!(%peer, "closed a fabric connection: {error}");
        }
        _ => tracing::debug!(?peer, %error, "a fabric connection ended"),
    }
}
