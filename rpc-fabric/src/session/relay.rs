//! Shared links: the thread that holds a connection hands requests to the threads that they name.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;

use cairn_reactor::{PollerGuard, register_poller, spawn};
use slab::Slab;

use super::Services;
use super::incoming::Origin;
use super::outbox::Outbox;
use crate::channel::relay::{self, RingEnds, RingPair, RingPairs};
use crate::node_state::Handoff;

/// Relays one thread's requests to other threads, and serves theirs.
pub(super) struct Relay {
    pub(super) services: Rc<Services>,
    ring_pairs: Rc<RingPairs>,
    /// Requests that other threads are serving, each with its outbox and its cost in bytes.
    in_flight: RefCell<Slab<(Rc<Outbox>, usize)>>,
    poller: OnceCell<PollerGuard>,
}

impl Relay {
    pub(super) fn new(services: Rc<Services>) -> Rc<Self> {
        let (ring_pairs, in_flight, poller) = Default::default();
        Rc::new(Self { services, ring_pairs, in_flight, poller })
    }

    /// Takes the far ends of rings that another thread has made.
    pub(super) fn accept(self: &Rc<Self>, ends: RingEnds) {
        self.ring_pairs.inbound.borrow_mut().push(RingPair::new(ends));
        self.start();
    }

    /// The rings to `thread`, unless there is no such thread.
    pub(super) fn rings_to(self: &Rc<Self>, thread: u16) -> Option<Rc<RingPair>> {
        let (node, mut outbound) = (&self.services.node, self.ring_pairs.outbound.borrow_mut());
        if let Some(rings) = outbound.get(&thread) {
            return Some(rings.clone());
        }
        let (near, far) = relay::rings_to(node.handles.get(usize::from(thread))?.clone());
        node.hand_over(thread, Handoff::Relay(far)).ok()?;
        self.start();
        Some(outbound.entry(thread).or_insert(RingPair::new(near)).clone())
    }

    /// Tracks a request that is going to another thread, and returns its relay ID.
    pub(super) fn track(&self, outbox: Rc<Outbox>, cost_bytes: usize) -> usize {
        self.in_flight.borrow_mut().insert((outbox, cost_bytes))
    }

    fn start(self: &Rc<Self>) {
        self.poller.get_or_init(|| {
            spawn(self.clone().run());
            register_poller(self.ring_pairs.clone())
        });
    }

    async fn run(self: Rc<Self>) {
        loop {
            self.ring_pairs.wakeup.wait().await;
            for rings in self.ring_pairs.inbound.borrow().iter() {
                rings.process(|(relay_id, request)| {
                    self.services.dispatch(request, Origin::Relay(rings.clone(), relay_id), false);
                });
            }
            for rings in self.ring_pairs.outbound.borrow().values() {
                rings.process(|(relay_id, answer)| {
                    let (outbox, cost_bytes) = self.in_flight.borrow_mut().remove(relay_id);
                    outbox.release(answer.thread, cost_bytes);
                    outbox.queue(answer);
                });
            }
        }
    }
}
