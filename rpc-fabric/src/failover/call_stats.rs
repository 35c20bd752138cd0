//! The evidence from a link's calls on which its prober acts.

use std::cell::Cell;
use std::rc::Rc;

use super::decisions::LateCalls;
use crate::sync::Signal;

/// What a link tells its prober of its calls.
#[derive(Default)]
pub(crate) struct CallStats {
    /// The callee's address, or the caller's name.
    pub(super) peer: String,
    pub(super) used: Cell<bool>,
    pub(super) urgent: Cell<bool>,
    pub(super) was_late: Cell<bool>,
    pub(super) breached: Cell<bool>,
    pub(super) late_calls: Cell<LateCalls>,
    pub(super) signal: Signal,
}

impl CallStats {
    pub(crate) fn new(peer: String) -> Rc<Self> {
        Rc::new(Self { peer, ..Self::default() })
    }

    #[inline]
    pub(crate) fn note_call(&self) {
        if !self.used.replace(true) {
            self.signal.wake();
        }
    }

    /// Requests a probe at once, ahead of the link's turn.
    pub(crate) fn request_probe(&self) {
        self.used.set(true);
        self.urgent.set(true);
        self.signal.wake();
    }

    /// `is_late` says that the call spent too long in the network.
    pub(crate) fn note_answer(&self, is_late: bool) {
        let mut late_calls = self.late_calls.get();
        if late_calls.add(is_late) {
            self.breached.set(true);
            self.request_probe();
        }
        self.late_calls.set(late_calls);
        self.was_late.update(|was_late| was_late | is_late);
    }
}
