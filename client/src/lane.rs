//! What makes a queue's changes take effect once and in order: lanes, serials and overlaps.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ops::Range,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use cairn_protocol::{
    Epoch,
    wire::{LANES_MAX, WriteId},
};
use parking_lot::Mutex;

use crate::{Error, Result};

/// A volume's lanes. Each has its first unused serial, or none while a queue holds the lane.
#[derive(Default)]
pub(crate) struct Lanes(Mutex<Vec<Option<u64>>>);

impl Lanes {
    pub fn take(self: &Arc<Self>) -> Result<Lane> {
        let mut lanes = self.0.lock();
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
        self.lanes.0.lock()[self.number as usize] = Some(self.unused.get());
    }
}

/// The serials of one lane in one segment.
#[derive(Default)]
pub(crate) struct Serials {
    next: Cell<u64>,
    /// In rising order.
    incomplete: RefCell<VecDeque<u64>>,
}

impl Serials {
    pub fn issue(&self, lane: &Lane) -> Serial<'_> {
        let serial = self.next.get().max(lane.first_serial);
        self.next.set(serial + 1);
        lane.unused.set(lane.unused.get().max(serial + 1));
        self.incomplete.borrow_mut().push_back(serial);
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
    pub fn write_id(&self, attachment: Epoch) -> WriteId {
        let completed_below = self.serials.incomplete.borrow()[0];
        WriteId { attachment, serial: self.serial, completed_below, lane: self.lane, reserved: 0 }
    }
}

impl Drop for Serial<'_> {
    fn drop(&mut self) {
        let mut incomplete = self.serials.incomplete.borrow_mut();
        let at = incomplete.binary_search(&self.serial).expect("listed when issued");
        incomplete.remove(at);
    }
}

/// A change's place in the order of submission.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ChangeSeq(u64);

/// A queue's changes in flight. They are few, so a scan beats a tree.
#[derive(Default)]
pub(crate) struct InFlightChanges {
    changes: VecDeque<Entry>,
    next: ChangeSeq,
}

struct Entry {
    seq: ChangeSeq,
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

impl InFlightChanges {
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub fn enter(&mut self, range: Range<u64>) -> ChangeSeq {
        let seq = self.next;
        self.next.0 += 1;
        let mut blockers = 0;
        for earlier in self.changes.iter_mut().filter(|entry| overlap(&entry.range, &range)) {
            earlier.blocks = true;
            blockers += 1;
        }
        self.changes.push_back(Entry { seq, range, blockers, blocks: false, waker: None });
        seq
    }

    /// Ready once every earlier change that overlaps this one has left.
    pub fn poll_unblocked(&mut self, seq: ChangeSeq, context: &Context<'_>) -> Poll<()> {
        let at = self.position(seq);
        let entry = &mut self.changes[at];
        if entry.blockers == 0 {
            return Poll::Ready(());
        }
        entry.waker = Some(context.waker().clone());
        Poll::Pending
    }

    pub fn leave(&mut self, seq: ChangeSeq) {
        let at = self.position(seq);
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

    fn position(&self, seq: ChangeSeq) -> usize {
        self.changes.binary_search_by_key(&seq, |entry| entry.seq).expect("entered, not left")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn serials_complete_from_the_lowest_and_outlive_their_queue() {
        let lanes = Arc::<Lanes>::default();
        let (lane, serials) = (lanes.take().unwrap(), Serials::default());
        let [first, second, third] = [(); 3].map(|()| serials.issue(&lane));
        drop(second);
        assert_eq!(third.write_id(Epoch(1)).completed_below, 1);
        drop(first);
        assert_eq!(third.write_id(Epoch(1)).completed_below, 3);
        assert_eq!(lanes.take().unwrap().number, 1);
        drop(lane);
        let write_id = Serials::default().issue(&lanes.take().unwrap()).write_id(Epoch(1));
        assert_eq!((write_id.lane, write_id.serial), (0, 4));
    }

    #[test]
    fn lanes_run_out() {
        let lanes = Arc::<Lanes>::default();
        let all: Vec<_> = std::iter::from_fn(|| lanes.take().ok()).collect();
        assert_eq!(all.len(), LANES_MAX as usize);
    }

    #[test]
    fn a_change_waits_for_exactly_the_earlier_ones_that_it_overlaps() {
        let mut in_flight = InFlightChanges::default();
        let seqs = [0..10, 10..20, 5..15, 14..16].map(|range| in_flight.enter(range));
        let context = Context::from_waker(Waker::noop());
        for (left, clear) in [(1, [false, false]), (0, [true, false])] {
            in_flight.leave(seqs[left]);
            assert_eq!(
                [2, 3].map(|n| in_flight.poll_unblocked(seqs[n], &context).is_ready()),
                clear
            );
        }
        in_flight.leave(seqs[2]);
        assert!(in_flight.poll_unblocked(seqs[3], &context).is_ready());
    }
}
