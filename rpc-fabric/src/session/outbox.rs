//! The requests that a session has yet to answer, and the answers that it has yet to send.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use crate::channel::{BATCH_BYTES, Ended, Transmit};
use crate::frame::Frame;
use crate::sync::Signal;

/// A connection's unanswered requests on one thread.
#[derive(Default)]
pub(super) struct Load {
    pub(super) requests: Cell<usize>,
    pub(super) bytes: Cell<usize>,
    pub(super) shedding: Cell<bool>,
}

/// Counts one channel's unanswered requests, and queues and sends their answers.
#[derive(Default)]
pub(super) struct Outbox {
    /// The thread that holds the channel.
    thread: u16,
    /// By thread, so that a stuck thread does not get a shared link's other requests refused.
    loads: Vec<Load>,
    /// `None` once the channel has ended.
    answers: RefCell<Option<VecDeque<Frame>>>,
    pub(super) unsent_bytes: Cell<usize>,
    has_replies: Signal,
    /// Fires when a load or `unsent_bytes` falls.
    pub(super) has_room: Signal,
}

impl Outbox {
    pub(super) fn new(thread: u16, threads: usize) -> Self {
        let loads = (0..threads).map(|_| Load::default()).collect();
        Self { thread, loads, answers: Some(VecDeque::new()).into(), ..Self::default() }
    }

    /// Handlers may still hold requests, whose answers are discarded.
    pub(super) fn close(&self) {
        self.answers.take();
    }

    /// A request for a thread that does not exist counts against this thread, which refuses it.
    pub(super) fn load(&self, thread: u16) -> &Load {
        self.loads.get(usize::from(thread)).unwrap_or(&self.loads[usize::from(self.thread)])
    }

    pub(super) fn hold(&self, thread: u16, cost_bytes: usize) {
        let load = self.load(thread);
        load.requests.update(|held| held + 1);
        load.bytes.update(|held| held + cost_bytes);
    }

    pub(super) fn release(&self, thread: u16, cost_bytes: usize) {
        let load = self.load(thread);
        load.requests.update(|held| held - 1);
        load.bytes.update(|held| held - cost_bytes);
        self.has_room.wake();
    }

    pub(super) fn queue(&self, answer: Frame) {
        if let Some(answers) = &mut *self.answers.borrow_mut() {
            self.unsent_bytes.update(|unsent| unsent + answer.cost_bytes());
            answers.push_back(answer);
            self.has_replies.wake_after_turn();
        }
    }

    pub(super) async fn send_all(self: Rc<Self>, mut channel: impl Transmit) -> Ended {
        let mut batch = Vec::new();
        loop {
            self.has_replies.until(|| self.unsent_bytes.get() > 0).await;
            let mut batch_bytes = 0;
            while batch_bytes < BATCH_BYTES
                && let Some(answer) =
                    self.answers.borrow_mut().as_mut().and_then(VecDeque::pop_front)
            {
                batch_bytes += answer.cost_bytes();
                batch.push(answer);
            }
            channel.send(&mut batch).await?;
            self.unsent_bytes.update(|unsent| unsent - batch_bytes);
            self.has_room.wake();
        }
    }
}
