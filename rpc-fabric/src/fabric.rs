//! One thread's handle on the fabric.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::wire::{Request, Service};
use cairn_protocol::{ClusterId, Endpoint};
use cairn_reactor::net::Reader;
use cairn_reactor::remote::Receiver;
use cairn_reactor::{BufList, spawn};
use cairn_security::Authorizer;
use prost::Message;

use crate::channel::{ChannelError, tcp};
use crate::failover::control::sanitize;
use crate::failover::{CallStats, FailoverConnection, FastPathContext, Side};
use crate::frame::{Frame, LIST_LINKS_OP};
use crate::link::Links;
use crate::link_list::LinkList;
use crate::node::Handoff;
use crate::session::{self, Services};
use crate::{
    Call, CallError, FabricNode, Incoming, LinkReport, NicStatus, SharedBody, Transport, rdma,
};

/// Makes and serves calls on one thread. Clones are cheap.
#[derive(Clone)]
pub struct Fabric {
    links: Rc<Links>,
    services: Rc<Services>,
}

impl Fabric {
    pub(crate) fn start(node: FabricNode, thread: u16, handoffs: Receiver<Handoff>) -> Self {
        let services = Rc::new(Services::new(thread, node.clone()));
        let context = FastPathContext::new(node.clone());
        spawn(ChannelServer(services.clone(), context.clone()).serve_all(handoffs));
        Self { links: Rc::new(Links::new(node, thread, context)), services }
    }

    /// Queues a request at once. Calls to one endpoint reach its handler in the order of calling,
    /// except that a call which fails or is dropped may arrive late or never.
    pub fn call<R: Request>(
        &self,
        to: Endpoint,
        head: &R,
        body: BufList,
        timeout: Duration,
    ) -> Call<R> {
        let request = Frame::request(R::OP as u16, to.thread, head.as_bytes(), body);
        Call::start(self.links.to(to), request, timeout)
    }

    /// Like [`Self::call`], for a `body` that goes to several nodes. Each node learns the key that
    /// protects the body on its way to the others. A split append arrives laid out in units.
    pub fn call_shared<R: Request>(
        &self,
        to: Endpoint,
        head: &R,
        body: &SharedBody,
        timeout: Duration,
    ) -> Call<R> {
        let request = body.request(R::OP as u16, to.thread, head.as_bytes());
        Call::start(self.links.to(to), request, timeout)
    }

    /// Whether the link to `endpoint` lays out a [`crate::SplitAppend`] while it encrypts it. The
    /// layout then costs no extra copy, however short the runs are.
    pub fn encrypts_into_layout(&self, endpoint: Endpoint) -> bool {
        self.links.encrypts_into_layout(endpoint)
    }

    /// The transport of this thread's link to `endpoint`, if the link is connected.
    pub fn transport(&self, endpoint: Endpoint) -> Option<Transport> {
        self.links.transport(endpoint)
    }

    /// Whether this thread has failed to connect to `endpoint` for a second, or to finish a
    /// handshake for three. A slow peer still accepts connections, and the masters detect a dead
    /// peer sooner. So a peer that is cut off, but that the masters hear, is behind a partition.
    pub fn is_cut_off(&self, endpoint: Endpoint) -> bool {
        self.links.is_cut_off(endpoint)
    }

    /// For how long `endpoint` has sent nothing, not even the answer to a probe, while calls
    /// waited. Neither a slow handler nor a stall of this thread counts as silence.
    pub fn silence(&self, endpoint: Endpoint) -> Duration {
        self.links.silence(endpoint)
    }

    /// A line for the operator: the NIC in use and its features, or why RDMA is not in use. It is
    /// empty if the node is not meant to use RDMA.
    pub fn rdma_summary(&self) -> String {
        let rdma = &self.links.node.config().rdma;
        match rdma.is_expected().then(|| rdma.status()) {
            Some(Ok(NicStatus { device, scatter, crc })) => {
                format!("{device}, scatter by {scatter}, CRC by {crc}")
            }
            Some(Err(reason)) => format!("not in use: {reason}"),
            None => String::new(),
        }
    }

    /// Asks the node at `address` for its inbound links.
    pub async fn list_links(
        &self,
        address: SocketAddr,
        timeout: Duration,
    ) -> Result<Vec<LinkReport>, CallError> {
        let link = self.links.to(Endpoint { address, thread: 0 });
        let mut call =
            Call::<()>::start(link, Frame::request(LIST_LINKS_OP, 0, &[], BufList::new()), timeout);
        let body = poll_fn(|cx| call.poll_reply(cx)).await?.body.into_contiguous();
        Ok(LinkList::decode(&*body).map_err(|_| CallError::Unreachable)?.links)
    }

    /// Sets this thread's handler for `service`. The handler must not block, and never runs within
    /// [`Self::call`]. Without a handler, requests are refused as `Unsupported`.
    pub fn serve(&self, service: Service, handler: impl Fn(Incoming) + 'static) {
        self.services.set_handler(service, Some(Rc::new(handler)));
    }

    /// This thread's index in its node.
    pub fn thread(&self) -> u16 {
        self.services.thread
    }

    /// The only cluster whose nodes this fabric talks to.
    pub fn cluster(&self) -> ClusterId {
        self.links.node.cluster()
    }

    /// Whether `endpoint` is a thread of this process.
    pub fn is_local(&self, endpoint: Endpoint) -> bool {
        self.links.node.is_local(endpoint)
    }
}

/// Serves the channels that are handed to this thread, until the reactor stops.
struct ChannelServer(Rc<Services>, Rc<FastPathContext>);

impl ChannelServer {
    async fn serve_all(self, mut handoffs: Receiver<Handoff>) {
        while let Some(handoff) = handoffs.recv().await {
            spawn(serve(self.0.clone(), self.1.clone(), handoff));
        }
    }
}

impl Drop for ChannelServer {
    fn drop(&mut self) {
        // Breaks the reference cycle between the handlers and the fabric.
        self.0.close();
    }
}

async fn serve(services: Rc<Services>, context: Rc<FastPathContext>, handoff: Handoff) {
    let (peer, error) = match handoff {
        Handoff::Memory(channel) => {
            let version = services.node.config().levels.max;
            (None, session::run(services, channel, version, None).await)
        }
        Handoff::Relay(ends) => return services.accept_relay(ends),
        Handoff::Tcp { stream, unread, caller, admitted } => {
            let reader = Reader::resume(&stream.attach(), &unread);
            drop(unread);
            let (guard, principal) = (&services.node.config().guard, admitted.peer.as_ref());
            let reader = tcp::Reader::new(reader, guard, principal, admitted.keys.clone());
            let authorizer = principal.map(|principal| {
                Authorizer::new(guard.clone(), services.node.cluster(), principal)
            });
            let entry = services.node.registry().insert(LinkReport {
                from: sanitize(&caller.node),
                from_thread: caller.thread,
                to_thread: services.thread.into(),
                transport: Transport::Tcp.to_string(),
                // A storage node offers RDMA at once, which replaces this reason.
                reason: rdma::CLIENT_REASON.into(),
                path: String::new(),
                version: admitted.version.into(),
            });
            let observer = Box::new(move |transport, reason: &str| entry.update(transport, reason));
            let peer = reader.stream().peer_addr();
            let stats = CallStats::new(sanitize(&caller.node));
            let connection =
                FailoverConnection { reader, side: Side::Callee, context, observer, stats };
            (peer, session::run(services, connection, admitted.version, authorizer).await)
        }
    };
    match (peer, &error) {
        (
            Some(peer),
            ChannelError::BadFrame(_) | ChannelError::RepliesUnread | ChannelError::Handshake(_),
        ) => {
            tracing::warn!(%peer, "closed a fabric connection: {error}");
        }
        _ => tracing::debug!(?peer, %error, "a fabric connection ended"),
    }
}
