//! The rings over which the threads of a process relay the requests of shared links.
//!
//! Each ordered pair of threads has a ring for requests and one for replies, made when it is first
//! needed. A ring has one producer and one consumer, and takes no lock.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use cairn_reactor::{Handle, Poller};

use super::ring::{Consumer, Producer, SLOTS, ring};
use crate::frame::Frame;
use crate::sync::Wakeup;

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
pub(crate) struct RingPair {
    ends: RefCell<RingEnds>,
    /// Frames that did not fit in the ring. The sessions' limits bound their number.
    backlog: RefCell<VecDeque<RelayedFrame>>,
}

/// All of a thread's rings, which its reactor polls.
#[derive(Default)]
pub(crate) struct RingPairs {
    /// Keyed by the thread that serves the requests. Replies come back over the same pair.
    pub(crate) outbound: RefCell<BTreeMap<u16, Rc<RingPair>>>,
    pub(crate) inbound: RefCell<Vec<Rc<RingPair>>>,
    pub(crate) wakeup: Wakeup,
}

/// New rings between the calling thread and `peer`: the caller's ends, and then the peer's.
pub(crate) fn rings_to(peer: Handle) -> (RingEnds, RingEnds) {
    let ((out, requests), (replies, back)) = (ring(), ring());
    let [ours, theirs]: [Arc<AtomicBool>; 2] = Default::default();
    let backlogged = [theirs.clone(), ours.clone()];
    let far = RingEnds { out: replies, back: requests, peer: Handle::current(), backlogged };
    (RingEnds { out, back, peer, backlogged: [ours, theirs] }, far)
}

impl RingPair {
    pub(crate) fn new(ends: RingEnds) -> Rc<Self> {
        Rc::new(Self { ends: RefCell::new(ends), backlog: RefCell::default() })
    }

    pub(crate) fn send(&self, relay_id: usize, frame: Frame) {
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
    pub(crate) fn process(&self, mut each: impl FnMut(RelayedFrame)) {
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
