//! The calling end: a link to each endpoint, which opens a channel when it has something to send.

mod call;
mod connection;
mod dialer;
mod state;
mod table;
mod timing;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use cairn_protocol::Endpoint;
use cairn_reactor::spawn;
pub use call::Call;
use connection::Link;
use state::LinkState;
pub use table::CallError;

use crate::failover::FastPathContext;

/// One thread's links.
pub(crate) struct Links {
    thread: u16,
    context: Rc<FastPathContext>,
    /// Keyed by the first thread of the group that the link serves.
    by_endpoint: RefCell<BTreeMap<Endpoint, Rc<Link>>>,
}

impl Links {
    pub(crate) fn new(thread: u16, context: Rc<FastPathContext>) -> Self {
        Self { thread, context, by_endpoint: RefCell::default() }
    }

    fn group_of(&self, peer: Endpoint) -> Endpoint {
        let node = &self.context.node;
        match node.config.groups() {
            Some(groups) if !node.is_local(peer) => {
                Endpoint { thread: peer.thread % groups, ..peer }
            }
            _ => peer,
        }
    }

    /// The link that serves `peer`, if there is one.
    pub(crate) fn get(&self, peer: Endpoint) -> Option<Rc<Link>> {
        self.by_endpoint.borrow().get(&self.group_of(peer)).cloned()
    }

    /// Where calls to `peer` are queued. It starts a link if there is none.
    pub(crate) fn to(self: &Rc<Self>, peer: Endpoint) -> Rc<LinkState> {
        let peer = self.group_of(peer);
        let mut links = self.by_endpoint.borrow_mut();
        let link = links.entry(peer).or_insert_with(|| {
            let link = Rc::new(Link::new(LinkState::new(&self.context, peer).into(), self.thread));
            let (links, running) = (self.clone(), link.clone());
            spawn(async move {
                running.run().await;
                links.by_endpoint.borrow_mut().remove(&peer);
            });
            link
        });
        link.state.clone()
    }
}
