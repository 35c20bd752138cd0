//! Shared links: the thread that holds a connection hands requests to the threads that they name.
//!
//! Each ordered pair of threads has a ring for requests and one for replies, made when it is first
//! needed. A ring has one producer and one consumer, and takes no lock.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use cairn_reactor::{Handle, Poller, PollerGuard, register_poller, spawn};
use slab::Slab;

use super::incoming::Origin;
use super::ring::{Consumer, Producer, SLOTS, ring};
use super::{Services, Session};
use crate::frame::Frame;
use crate::node::Arrival;
use crate::twin::lane::Bell;

/// A frame, and the ID under which the connection's thread tracks the request.
type Parcel = (usize, Frame);

/// One thread's ends of the two rings that join it to another thread.
pub(crate) struct Ends {
    out: Producer<Parcel>,
    back: Consumer<Parcel>,
    peer: Handle,
    /// Set by a producer that sleeps with a backlog: this thread's flag, and then the peer's.
    crowded: [Arc<AtomicBool>; 2],
}

/// The two rings to one other thread, with a backlog for when the outgoing ring is full.
pub(super) struct Conduit {
    ends: RefCell<Ends>,
    /// Frames that did not fit in the ring. The sessions' limits bound their number.
    backlog: RefCell<VecDeque<Parcel>>,
}

/// All of a thread's rings, which its reactor polls.
#[derive(Default)]
struct Conduits {
    /// Keyed by the thread that serves the requests. Replies come back over the same pair.
    outbound: RefCell<BTreeMap<u16, Rc<Conduit>>>,
    inbound: RefCell<Vec<Rc<Conduit>>>,
    bell: Bell,
}

/// One thread's state for relaying requests to other threads, and serving theirs.
#[derive(Default)]
pub(super) struct Relay {
    conduits: Rc<Conduits>,
    /// Requests that other threads are serving, each with its session and its cost in bytes.
    away: RefCell<Slab<(Rc<Session>, usize)>>,
    poller: OnceCell<PollerGuard>,
}

impl Conduit {
    fn new(ends: Ends) -> Rc<Self> {
        Rc::new(Self { ends: RefCell::new(ends), backlog: RefCell::default() })
    }

    pub(super) fn send(&self, ticket: usize, frame: Frame) {
        let (mut ends, mut backlog) = (self.ends.borrow_mut(), self.backlog.borrow_mut());
        if !backlog.is_empty() {
            return backlog.push_back((ticket, frame));
        }
        match ends.out.push((ticket, frame)) {
            Ok(()) => ends.peer.rouse(),
            Err(parcel) => backlog.push_back(parcel),
        }
    }

    fn has_work(&self) -> bool {
        let ends = self.ends.borrow();
        !(ends.back.is_empty() && (self.backlog.borrow().is_empty() || ends.out.is_full()))
    }

    /// Handles one ring's worth of frames at most, so that the thread's other work gets its turn.
    fn work(&self, mut each: impl FnMut(Parcel)) {
        let mut taken = 0;
        while taken < SLOTS {
            let Some(parcel) = self.ends.borrow_mut().back.pop() else { break };
            each(parcel);
            taken += 1;
        }
        let (mut ends, mut backlog) = (self.ends.borrow_mut(), self.backlog.borrow_mut());
        let mut moved = false;
        while !backlog.is_empty() && !ends.out.is_full() {
            moved |= ends.out.push(backlog.pop_front().expect("it was seen")).is_ok();
        }
        if taken > 0 {
            fence(Ordering::SeqCst);
            moved |= ends.crowded[1].load(Ordering::Relaxed);
        }
        if moved {
            ends.peer.rouse();
        }
    }
}

impl Conduits {
    fn any(&self, mut holds: impl FnMut(&Conduit) -> bool) -> bool {
        self.outbound.borrow().values().any(|conduit| holds(conduit))
            || self.inbound.borrow().iter().any(|conduit| holds(conduit))
    }
}

impl Poller for Conduits {
    fn poll(&self) {
        if self.any(Conduit::has_work) {
            self.bell.ring();
        }
    }

    fn arm(&self) -> bool {
        !self.any(|conduit| {
            let is_crowded = !conduit.backlog.borrow().is_empty();
            conduit.ends.borrow().crowded[0].store(is_crowded, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            conduit.has_work()
        })
    }
}

impl Relay {
    /// Breaks the cycle through the sessions.
    pub(super) fn close(&self) {
        drop(self.away.take());
    }
}

impl Services {
    /// Takes the far ends of rings that another thread has made.
    pub(crate) fn accept_relay(self: &Rc<Self>, ends: Ends) {
        self.relay.conduits.inbound.borrow_mut().push(Conduit::new(ends));
        self.start_relay();
    }

    /// The rings to `thread`, unless there is no such thread.
    pub(super) fn conduit_to(self: &Rc<Self>, thread: u16) -> Option<Rc<Conduit>> {
        let mut outbound = self.relay.conduits.outbound.borrow_mut();
        if let Some(conduit) = outbound.get(&thread) {
            return Some(conduit.clone());
        }
        let peer = self.node.handle(thread)?.clone();
        let ((out, requests), (replies, back)) = (ring(), ring());
        let [ours, theirs]: [Arc<AtomicBool>; 2] = Default::default();
        let crowded = [theirs.clone(), ours.clone()];
        let far = Ends { out: replies, back: requests, peer: Handle::current(), crowded };
        self.node.hand_over(thread, Arrival::Relay(far)).ok()?;
        self.start_relay();
        let near = Conduit::new(Ends { out, back, peer, crowded: [ours, theirs] });
        Some(outbound.entry(thread).or_insert(near).clone())
    }

    /// Tracks a request that is going to another thread, and returns its relay ID.
    pub(super) fn remember(&self, session: Rc<Session>, weight_bytes: usize) -> usize {
        self.relay.away.borrow_mut().insert((session, weight_bytes))
    }

    fn start_relay(self: &Rc<Self>) {
        self.relay.poller.get_or_init(|| {
            spawn(self.clone().run_relay());
            register_poller(self.relay.conduits.clone())
        });
    }

    async fn run_relay(self: Rc<Self>) {
        let conduits = &self.relay.conduits;
        loop {
            conduits.bell.wait().await;
            for conduit in conduits.inbound.borrow().iter() {
                conduit.work(|(ticket, request)| {
                    self.dispatch(request, Origin::Relay(conduit.clone(), ticket), false);
                });
            }
            for conduit in conduits.outbound.borrow().values() {
                conduit.work(|(ticket, answer)| {
                    let (session, weight_bytes) = self.relay.away.borrow_mut().remove(ticket);
                    session.release(answer.thread, weight_bytes);
                    session.queue(answer);
                });
            }
        }
    }
}
