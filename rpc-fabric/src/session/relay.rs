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
use crate::failover::fast_path::Wakeup;
use crate::frame::Frame;
use crate::node::Handoff;

/// A frame, and the ID under which the connection's thread tracks the request.
type RelayedFrame = (usize, Frame);

/// One thread's ends of the two rings that join it to another thread.
pub(crate) struct RingEnds {
    out: Producer<RelayedFrame>,
    back: Consumer<RelayedFrame>,
    peer: Handle,
    /// Set by a producer that sleeps with a backlog: this thread's flag, and then the peer's.
    backlogged: [Arc<AtomicBool>; 2],
}

/// The two rings to one other thread, with a backlog for when the outgoing ring is full.
pub(super) struct RingPair {
    ends: RefCell<RingEnds>,
    /// Frames that did not fit in the ring. The sessions' limits bound their number.
    backlog: RefCell<VecDeque<RelayedFrame>>,
}

/// All of a thread's rings, which its reactor polls.
#[derive(Default)]
struct RingPairs {
    /// Keyed by the thread that serves the requests. Replies come back over the same pair.
    outbound: RefCell<BTreeMap<u16, Rc<RingPair>>>,
    inbound: RefCell<Vec<Rc<RingPair>>>,
    wakeup: Wakeup,
}

/// One thread's state for relaying requests to other threads, and serving theirs.
#[derive(Default)]
pub(super) struct Relay {
    ring_pairs: Rc<RingPairs>,
    /// Requests that other threads are serving, each with its session and its cost in bytes.
    in_flight: RefCell<Slab<(Rc<Session>, usize)>>,
    poller: OnceCell<PollerGuard>,
}

impl RingPair {
    fn new(ends: RingEnds) -> Rc<Self> {
        Rc::new(Self { ends: RefCell::new(ends), backlog: RefCell::default() })
    }

    pub(super) fn send(&self, relay_id: usize, frame: Frame) {
        let (mut ends, mut backlog) = (self.ends.borrow_mut(), self.backlog.borrow_mut());
        if !backlog.is_empty() {
            return backlog.push_back((relay_id, frame));
        }
        match ends.out.push((relay_id, frame)) {
            Ok(()) => ends.peer.wake(),
            Err(relayed) => backlog.push_back(relayed),
        }
    }

    fn has_work(&self) -> bool {
        let ends = self.ends.borrow();
        !(ends.back.is_empty() && (self.backlog.borrow().is_empty() || ends.out.is_full()))
    }

    /// Handles one ring's worth of frames at most, so that the thread's other work gets its turn.
    fn process(&self, mut each: impl FnMut(RelayedFrame)) {
        let mut taken = 0;
        while taken < SLOTS {
            let Some(relayed) = self.ends.borrow_mut().back.pop() else { break };
            each(relayed);
            taken += 1;
        }
        let (mut ends, mut backlog) = (self.ends.borrow_mut(), self.backlog.borrow_mut());
        let mut moved = false;
        while !backlog.is_empty() && !ends.out.is_full() {
            moved |= ends.out.push(backlog.pop_front().expect("it was seen")).is_ok();
        }
        if taken > 0 {
            fence(Ordering::SeqCst);
            moved |= ends.backlogged[1].load(Ordering::Relaxed);
        }
        if moved {
            ends.peer.wake();
        }
    }
}

impl RingPairs {
    fn any(&self, mut holds: impl FnMut(&RingPair) -> bool) -> bool {
        self.outbound.borrow().values().any(|rings| holds(rings))
            || self.inbound.borrow().iter().any(|rings| holds(rings))
    }
}

impl Poller for RingPairs {
    fn poll(&self) {
        if self.any(RingPair::has_work) {
            self.wakeup.wake();
        }
    }

    fn arm(&self) -> bool {
        !self.any(|rings| {
            let has_backlog = !rings.backlog.borrow().is_empty();
            rings.ends.borrow().backlogged[0].store(has_backlog, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            rings.has_work()
        })
    }
}

impl Relay {
    /// Breaks the cycle through the sessions.
    pub(super) fn close(&self) {
        drop(self.in_flight.take());
    }
}

impl Services {
    /// Takes the far ends of rings that another thread has made.
    pub(crate) fn accept_relay(self: &Rc<Self>, ends: RingEnds) {
        self.relay.ring_pairs.inbound.borrow_mut().push(RingPair::new(ends));
        self.start_relay();
    }

    /// The rings to `thread`, unless there is no such thread.
    pub(super) fn rings_to(self: &Rc<Self>, thread: u16) -> Option<Rc<RingPair>> {
        let mut outbound = self.relay.ring_pairs.outbound.borrow_mut();
        if let Some(rings) = outbound.get(&thread) {
            return Some(rings.clone());
        }
        let peer = self.node.handle(thread)?.clone();
        let ((out, requests), (replies, back)) = (ring(), ring());
        let [ours, theirs]: [Arc<AtomicBool>; 2] = Default::default();
        let backlogged = [theirs.clone(), ours.clone()];
        let far = RingEnds { out: replies, back: requests, peer: Handle::current(), backlogged };
        self.node.hand_over(thread, Handoff::Relay(far)).ok()?;
        self.start_relay();
        let near = RingPair::new(RingEnds { out, back, peer, backlogged: [ours, theirs] });
        Some(outbound.entry(thread).or_insert(near).clone())
    }

    /// Tracks a request that is going to another thread, and returns its relay ID.
    pub(super) fn track_relayed(&self, session: Rc<Session>, cost_bytes: usize) -> usize {
        self.relay.in_flight.borrow_mut().insert((session, cost_bytes))
    }

    fn start_relay(self: &Rc<Self>) {
        self.relay.poller.get_or_init(|| {
            spawn(self.clone().run_relay());
            register_poller(self.relay.ring_pairs.clone())
        });
    }

    async fn run_relay(self: Rc<Self>) {
        let ring_pairs = &self.relay.ring_pairs;
        loop {
            ring_pairs.wakeup.wait().await;
            for rings in ring_pairs.inbound.borrow().iter() {
                rings.process(|(relay_id, request)| {
                    self.dispatch(request, Origin::Relay(rings.clone(), relay_id), false);
                });
            }
            for rings in ring_pairs.outbound.borrow().values() {
                rings.process(|(relay_id, answer)| {
                    let (session, cost_bytes) = self.relay.in_flight.borrow_mut().remove(relay_id);
                    session.release(answer.thread, cost_bytes);
                    session.queue(answer);
                });
            }
        }
    }
}
