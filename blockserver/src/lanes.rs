//! Drops duplicate writes and trims by their write IDs, so that each takes effect once.

use std::collections::BTreeMap;

use cairn_protocol::wire::{Code, LANES_MAX, WriteId};

/// The most changes of a lane whose answers the client has not yet seen.
const INCOMPLETE_MAX: usize = 1 << 16;

/// The answer to a change.
pub type Outcome = Result<(), Code>;

enum ChangeState<W> {
    /// With the latest retry, which waits for the same answer. The client has given up on earlier
    /// retries, and keeping them would fill its connection.
    Pending(Option<W>),
    Done(Outcome),
}

struct Lane<W> {
    completed_below: u64,
    changes: BTreeMap<u64, ChangeState<W>>,
}

/// What to do with a change that has arrived.
#[derive(Debug, PartialEq, Eq)]
pub enum Admission<W> {
    Execute(W),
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
    pub fn admit(&mut self, write_id: &WriteId, waiter: W) -> Admission<W> {
        if write_id.lane >= LANES_MAX || write_id.serial < write_id.completed_below {
            return Admission::Answer(waiter, Err(Code::Invalid));
        }
        let fresh = || Lane { completed_below: 0, changes: BTreeMap::new() };
        let lane = self.0.entry(write_id.lane).or_insert_with(fresh);
        lane.completed_below = lane.completed_below.max(write_id.completed_below);
        while let Some(oldest) = lane.changes.first_entry()
            && *oldest.key() < lane.completed_below
        {
            oldest.remove();
        }
        let refused =
            write_id.serial < lane.completed_below || lane.changes.len() >= INCOMPLETE_MAX;
        match lane.changes.get_mut(&write_id.serial) {
            Some(ChangeState::Done(outcome)) => Admission::Answer(waiter, *outcome),
            Some(ChangeState::Pending(repeat)) => match repeat.replace(waiter) {
                Some(earlier) => Admission::Answer(earlier, Err(Code::Busy)),
                None => Admission::Joined,
            },
            None if refused => Admission::Answer(waiter, Err(Code::Busy)),
            None => {
                lane.changes.insert(write_id.serial, ChangeState::Pending(None));
                Admission::Execute(waiter)
            }
        }
    }

    /// Whether the client has moved on from this change, so that it must not take effect now.
    pub fn is_completed(&self, write_id: &WriteId) -> bool {
        self.0.get(&write_id.lane).is_some_and(|lane| write_id.serial < lane.completed_below)
    }

    /// Records a change's outcome, and returns the retry that waits for it.
    pub fn finish(&mut self, write_id: &WriteId, outcome: Outcome) -> Option<W> {
        let lane = self.0.get_mut(&write_id.lane);
        let state = lane.and_then(|lane| lane.changes.get_mut(&write_id.serial));
        match state.map(|state| std::mem::replace(state, ChangeState::Done(outcome))) {
            Some(ChangeState::Pending(repeat)) => repeat,
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Admission::*, *};

    fn write_id(lane: u32, serial: u64, completed_below: u64) -> WriteId {
        WriteId { lane, serial, completed_below, ..WriteId::default() }
    }

    #[test]
    fn a_change_is_executed_once() {
        let mut lanes = Lanes::default();
        let first = write_id(0, 5, 5);
        assert_eq!(lanes.admit(&first, "original"), Execute("original"));
        assert_eq!(lanes.admit(&first, "early retry"), Joined);
        assert_eq!(lanes.admit(&first, "retry"), Answer("early retry", Err(Code::Busy)));
        assert_eq!(lanes.admit(&write_id(1, 5, 5), "other lane"), Execute("other lane"));
        assert_eq!(lanes.finish(&first, Err(Code::NoSpace)), Some("retry"));
        assert_eq!(lanes.admit(&first, "again"), Answer("again", Err(Code::NoSpace)));
    }

    #[test]
    fn a_late_original_is_dropped() {
        let mut lanes = Lanes::default();
        assert_eq!(lanes.admit(&write_id(0, 8, 7), ()), Execute(()));
        assert!(lanes.is_completed(&write_id(0, 6, 6)));
        assert_eq!(lanes.admit(&write_id(0, 6, 6), ()), Answer((), Err(Code::Busy)));
        assert_eq!(lanes.admit(&write_id(0, 7, 6), ()), Execute(()));
        assert_eq!(lanes.admit(&write_id(LANES_MAX, 1, 1), ()), Answer((), Err(Code::Invalid)));
    }
}
