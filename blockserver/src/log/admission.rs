//! Admits the changes of a volume's current attachment, each once (safety rules 5 and 8).

use std::cell::{Cell, RefCell};

use cairn_fabric::Incoming;
use cairn_protocol::{
    Epoch,
    wire::{Code, WriteId},
};
use cairn_reactor::{Safeguard, sabotaged};

use crate::{
    lanes::{Admission, Lanes, Outcome},
    requests::answer,
};

/// The newest attachment that a segment knows of, and its lanes.
#[derive(Default)]
pub struct WriteAdmission {
    attachment: Cell<Epoch>,
    lanes: RefCell<Lanes<Incoming>>,
}

impl WriteAdmission {
    pub fn attachment(&self) -> Epoch {
        self.attachment.get()
    }

    pub fn raise_attachment(&self, attachment: Epoch) {
        if attachment > self.attachment.get() {
            self.attachment.set(attachment);
            self.lanes.replace(Lanes::default());
        }
    }

    /// Calls `execute` if the change is new and allowed. Otherwise it is answered here.
    pub fn admit(&self, write_id: WriteId, mut request: Incoming, execute: impl FnOnce(Incoming)) {
        self.raise_attachment(write_id.attachment);
        if write_id.attachment != self.attachment.get() || write_id.attachment == Epoch::NONE {
            return answer(request, Err(Code::Detached));
        }
        if !sabotaged(Safeguard::DuplicateCheck) {
            let admission = self.lanes.borrow_mut().admit(&write_id, request);
            request = match admission {
                Admission::Execute(request) => request,
                Admission::Answer(request, outcome) => return answer(request, outcome),
                Admission::Joined => return,
            };
        }
        execute(request);
    }

    /// Whether a change that was admitted, and has waited since, may still take effect.
    pub fn check(&self, write_id: &WriteId) -> Outcome {
        if write_id.attachment != self.attachment.get() {
            return Err(Code::Detached);
        }
        if self.lanes.borrow().is_completed(write_id) { Err(Code::Busy) } else { Ok(()) }
    }

    /// Answers a change that was admitted, and the retry that waits for it.
    pub fn complete(&self, write_id: &WriteId, request: Incoming, outcome: Outcome) {
        answer(request, outcome);
        if write_id.attachment == self.attachment.get() {
            let repeat = self.lanes.borrow_mut().finish(write_id, outcome);
            repeat.into_iter().for_each(|repeat| answer(repeat, outcome));
        }
    }
}
