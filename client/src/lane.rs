//! What makes a queue's changes take effect once and in order: lanes, serials and overlaps.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ops::Range,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
};

use cairn_protocol::{
    Epoch,
    wire::{LANES_MAX, Ticket},
};

use crate::{Error, route::lock};

/// A volume's lanes. Each has its first unused serial, or none while a queue holds the lane.
#[derive(Default)]
pub(crate) struct Lanes(Mutex<Vec<Option<u64>>>);

impl Lanes {
    pub fn take(self: &Arc<Self>) -> Result<Lane, Error> {
        let mut lanes = lock(&self.0);
        if lanes.len() < LANES_MAX as usize && lanes.iter().all(Option::is_none) {
            lanes.push(Some(1));
        }
        let free = (0..).zip(lanes.iter_mut()).find_map(|(n, lane)| Some((n, lane.take()?)));
        let (number, first_serial) = free.ok_or_else(|| {
            Error::Invalid(format!("more than {LANES_MAX} queues are changing one volume"))
        })?;
        Ok(Lane { lanes: self.clone(), number, first_serial, unused: first_serial.into() })
    }
}

/// One queue's claim to a lane.
pub(crate) struct Lane {
    lanes: Arc<Lanes>,
    number: u32,
    first_serial: u64,
    /// Above every serial issued, in any segment.
    unused: Cell<u64>,
}

impl Drop for Lane {
    fn drop(&mut self) {
        lock(&self.lanes.0)[self.number as usize] = Some(self.unused.get());
    }
}

/// The serials of one lane in one segment.
#[derive(Default)]
pub(crate) struct Serials {
    next: Cell<u64>,
    /// In rising order.
    unsettled: RefCell<VecDeque<u64>>,
}

impl Serials {
    pub fn issue(&self, lane: &Lane) -> Serial<'_> {
        let serial = self.next.get().max(lane.first_serial);
        self.next.set(serial + 1);
        lane.unused.set(lane.unused.get().max(serial + 1));
        self.unsettled.borrow_mut().push_back(serial);
        Serial { serials: self, serial, lane: lane.number }
    }
}

/// A serial that counts as incomplete until this is dropped.
pub(crate) struct Serial<'a> {
    serials: &'a Serials,
    serial: u64,
    lane: u32,
}

impl Serial<'_> {
    pub fn ticket(&self, attachment: Epoch) -> Ticket {
        let settled_below = self.serials.unsettled.borrow()[0];
        Ticket { attachment, serial: self.serial, settled_below, lane: self.lane, reserved: 0 }
    }
}

impl Drop for Serial<'_> {
    fn drop(&mut self) {
        let mut unsettled = self.serials.unsettled.borrow_mut();
        let at = unsettled.binary_search(&self.serial).expect("listed when issued");
        unsettled.remove(at);
    }
}

/// A change's place in the order of submission.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn(u64);

/// A queue's changes in flight. They are few, so a scan beats a tree.
#[derive(Default)]
pub(crate) struct Unfinished {
    changes: VecDeque<Entry>,
    next: Turn,
}

struct Entry {
    turn: Turn,
    range: Range<u64>,
    /// How many earlier changes in flight overlap it.
    blockers: usize,
    /// Whether any later change has counted this one among its blockers.
    blocks: bool,
    waker: Option<Waker>,
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Unfinished {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn enter(&mut self, range: Range<u64>) -> Turn {
        let turn = self.next;
        self.next.0 += 1;
        let mut blockers = 0;
        for earlier in self.changes.iter_mut().filter(|entry| overlap(&entry.range, &range)) {
            earlier.blocks = true;
            blockers += 1;
        }
        self.changes.push_back(Entry { turn, range, blockers, blocks: false, waker: None });
        turn
    }

    /// Ready once every earlier change that overlaps this one has left.
    pub fn poll_clear(&mut self, turn: Turn, context: &Context<'_>) -> Poll<()> {
        let at = self.position(turn);
        let entry = &mut self.changes[at];
        if entry.blockers == 0 {
            return Poll::Ready(());
        }
        entry.waker = Some(context.waker().clone());
        Poll::Pending
    }

    pub fn leave(&mut self, turn: Turn) {
        let at = self.position(turn);
        let left = self.changes.remove(at).expect("just found");
        if !left.blocks {
            return;
        }
        for later in self.changes.range_mut(at..).filter(|e| overlap(&e.range, &left.range)) {
            later.blockers -= 1;
            if later.blockers == 0
                && let Some(waker) = later.waker.take()
            {
                waker.wake();
            }
        }
    }

    fn position(&self, turn: Turn) -> usize {
        self.changes.binary_search_by_key(&turn, |entry| entry.turn).expect("entered, not left")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn serials_settle_from_the_lowest_and_outlive_their_queue() {
        let lanes = Arc::<Lanes>::default();
        let (lane, serials) = (lanes.take().unwrap(), Serials::default());
        let [first, second, third] = [(); 3].map(|()| serials.issue(&lane));
        drop(second);
        assert_eq!(third.ticket(Epoch(1)).settled_below, 1);
        drop(first);
        assert_eq!(third.ticket(Epoch(1)).settled_below, 3);
        assert_eq!(lanes.take().unwrap().number, 1);
        drop(lane);
        let ticket = Serials::default().issue(&lanes.take().unwrap()).ticket(Epoch(1));
        assert_eq!((ticket.lane, ticket.serial), (0, 4));
    }

    #[test]
    fn lanes_run_out() {
        let lanes = Arc::<Lanes>::default();
        let all: Vec<_> = std::iter::from_fn(|| lanes.take().ok()).collect();
        assert_eq!(all.len(), LANES_MAX as usize);
    }

    #[test]
    fn a_change_waits_for_exactly_the_earlier_ones_that_it_overlaps() {
        let mut unfinished = Unfinished::default();
        let turns = [0..10, 10..20, 5..15, 14..16].map(|range| unfinished.enter(range));
        let context = Context::from_waker(Waker::noop());
        for (left, clear) in [(1, [false, false]), (0, [true, false])] {
            unfinished.leave(turns[left]);
            assert_eq!([2, 3].map(|n| unfinished.poll_clear(turns[n], &context).is_ready()), clear);
        }
        unfinished.leave(turns[2]);
        assert!(unfinished.poll_clear(turns[3], &context).is_ready());
    }
}
