//! One thread's handle on the fabric.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cairn_protocol::wire::{Request, Service};
use cairn_protocol::{ClusterId, Endpoint};
use cairn_reactor::{BufList, spawn};
use prost::Message;

use crate::failover::FastPathContext;
use crate::frame::{Frame, LIST_LINKS_OP};
use crate::link::Links;
use crate::link_list::LinkList;
use crate::node_state::NodeState;
use crate::session::{ChannelServer, Services};
use crate::{Call, CallError, Incoming, LinkReport, NicStatus, SharedBody, Transport};

/// Makes and serves calls on one thread. Clones are cheap.
#[derive(Clone)]
pub struct Fabric {
    links: Rc<Links>,
    services: Rc<Services>,
}

impl Fabric {
    pub(crate) fn start(node: &Arc<NodeState>, thread: u16) -> Self {
        let handoffs = node.claim_handoffs(thread).expect("one fabric for each thread");
        let services = Rc::new(Services::new(thread, node.clone()));
        let context = FastPathContext::new(node.clone());
        spawn(ChannelServer::new(services.clone(), context.clone()).serve_all(handoffs));
        Self { links: Rc::new(Links::new(thread, context)), services }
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

    /// Whether the link to `endpoint` lays out a [`SharedBody::split_append`] while it encrypts it.
    /// The layout then costs no extra copy, however short the runs are.
    pub fn encrypts_into_layout(&self, endpoint: Endpoint) -> bool {
        self.links.get(endpoint).is_some_and(|link| link.encrypts_into_layout())
    }

    /// The transport of this thread's link to `endpoint`, if the link is connected.
    pub fn transport(&self, endpoint: Endpoint) -> Option<Transport> {
        self.links.get(endpoint)?.state.transport.get()
    }

    /// Whether this thread has failed to connect to `endpoint` for a second, or to finish a
    /// handshake for three. A slow peer still accepts connections, and the masters detect a dead
    /// peer sooner. So a peer that is cut off, but that the masters hear, is behind a partition.
    pub fn is_cut_off(&self, endpoint: Endpoint) -> bool {
        self.links.get(endpoint).is_some_and(|link| link.dialer.is_cut_off())
    }

    /// For how long `endpoint` has sent nothing, not even the answer to a probe, while calls
    /// waited. Neither a slow handler nor a stall of this thread counts as silence.
    pub fn silence(&self, endpoint: Endpoint) -> Duration {
        self.links.get(endpoint).map_or(Duration::ZERO, |link| link.dialer.silence())
    }

    /// A line for the operator: the NIC in use and its features, or why RDMA is not in use. It is
    /// empty if the node is not meant to use RDMA.
    pub fn rdma_summary(&self) -> String {
        let rdma = &self.services.node.config.rdma;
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
        self.services.node.cluster
    }

    /// Whether the thread that `endpoint` names also does the network's work for calls to it. It
    /// does not within this process, or on a shared link.
    pub fn has_own_connection(&self, endpoint: Endpoint) -> bool {
        self.services.node.config.groups().is_none() && !self.is_local(endpoint)
    }

    /// Whether `endpoint` is a thread of this process.
    pub fn is_local(&self, endpoint: Endpoint) -> bool {
        self.services.node.is_local(endpoint)
    }
}
