//! Drops duplicate writes and trims by their write IDs, so that each takes effect once.

use std::collections::BTreeMap;

use cairn_protocol::wire::{Code, LANES_MAX, Ticket};

/// The most changes of a lane whose answers the client has not yet seen.
const UNSETTLED_MAX: usize = 1 << 16;

pub type Outcome = Result<(), Code>;

enum Progress<W> {
    /// With the latest retry, which waits for the same answer. The client has given up on earlier
    /// retries, and keeping them would fill its connection.
    Pending(Option<W>),
    Done(Outcome),
}

struct Lane<W> {
    settled_below: u64,
    changes: BTreeMap<u64, Progress<W>>,
}

/// What to do with a change that has arrived.
#[derive(Debug, PartialEq, Eq)]
pub enum Admission<W> {
    CarryOut(W),
    Answer(W, Outcome),
    /// The request is a retry that waits for the original. [`Lanes::finish`] returns it.
    Joined,
}

/// The lanes of one attachment to one segment. `W` is a request that awaits its answer.
pub struct Lanes<W>(BTreeMap<u32, Lane<W>>);

impl<W> Default for Lanes<W> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<W> Lanes<W> {
    pub fn admit(&mut self, ticket: &Ticket, waiter: W) -> Admission<W> {
        if ticket.lane >= LANES_MAX || ticket.serial < ticket.settled_below {
            return Admission::Answer(waiter, Err(Code::Invalid));
        }
        let fresh = || Lane { settled_below: 0, changes: BTreeMap::new() };
        let lane = self.0.entry(ticket.lane).or_insert_with(fresh);
        lane.settled_below = lane.settled_below.max(ticket.settled_below);
        while let Some(oldest) = lane.changes.first_entry()
            && *oldest.key() < lane.settled_below
        {
            oldest.remove();
        }
        let refused = ticket.serial < lane.settled_below || lane.changes.len() >= UNSETTLED_MAX;
        match lane.changes.get_mut(&ticket.serial) {
            Some(Progress::Done(outcome)) => Admission::Answer(waiter, *outcome),
            Some(Progress::Pending(repeat)) => match repeat.replace(waiter) {
                Some(earlier) => Admission::Answer(earlier, Err(Code::Busy)),
                None => Admission::Joined,
            },
            None if refused => Admission::Answer(waiter, Err(Code::Busy)),
            None => {
                lane.changes.insert(ticket.serial, Progress::Pending(None));
                Admission::CarryOut(waiter)
            }
        }
    }

    /// Whether the client has moved on from this change, so that it must not take effect now.
    pub fn is_settled(&self, ticket: &Ticket) -> bool {
        self.0.get(&ticket.lane).is_some_and(|lane| ticket.serial < lane.settled_below)
    }

    /// Records a change's outcome, and returns the retry that waits for it.
    pub fn finish(&mut self, ticket: &Ticket, outcome: Outcome) -> Option<W> {
        let lane = self.0.get_mut(&ticket.lane);
        let progress = lane.and_then(|lane| lane.changes.get_mut(&ticket.serial));
        match progress.map(|progress| std::mem::replace(progress, Progress::Done(outcome))) {
            Some(Progress::Pending(repeat)) => repeat,
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Admission::*, *};

    fn ticket(lane: u32, serial: u64, settled_below: u64) -> Ticket {
        Ticket { lane, serial, settled_below, ..Ticket::default() }
    }

    #[test]
    fn a_change_is_carried_out_once() {
        let mut lanes = Lanes::default();
        let first = ticket(0, 5, 5);
        assert_eq!(lanes.admit(&first, "original"), CarryOut("original"));
        assert_eq!(lanes.admit(&first, "early retry"), Joined);
        assert_eq!(lanes.admit(&first, "retry"), Answer("early retry", Err(Code::Busy)));
        assert_eq!(lanes.admit(&ticket(1, 5, 5), "other lane"), CarryOut("other lane"));
        assert_eq!(lanes.finish(&first, Err(Code::NoSpace)), Some("retry"));
        assert_eq!(lanes.admit(&first, "again"), Answer("again", Err(Code::NoSpace)));
    }

    #[test]
    fn a_late_original_is_dropped() {
        let mut lanes = Lanes::default();
        assert_eq!(lanes.admit(&ticket(0, 8, 7), ()), CarryOut(()));
        assert!(lanes.is_settled(&ticket(0, 6, 6)));
        assert_eq!(lanes.admit(&ticket(0, 6, 6), ()), Answer((), Err(Code::Busy)));
        assert_eq!(lanes.admit(&ticket(0, 7, 6), ()), CarryOut(()));
        assert_eq!(lanes.admit(&ticket(LANES_MAX, 1, 1), ()), Answer((), Err(Code::Invalid)));
    }
}
