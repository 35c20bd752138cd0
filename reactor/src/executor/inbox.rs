//! How other threads reach a reactor.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;

/// Identifies a task. The serial number tells it from later users of its slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct TaskId {
    pub(super) key: usize,
    pub(super) serial: u64,
}

/// What another thread asks of a reactor: to wake a task, or to run a closure.
pub(super) enum Message {
    Wake(TaskId),
    Run(Box<dyn FnOnce() + Send>),
}

/// A reactor's queue of messages from other threads.
pub(super) struct Inbox {
    /// `None` once the reactor has stopped.
    messages: Mutex<Option<Vec<Message>>>,
    // A sender sets `has_messages` and then reads `asleep`; the reactor does the reverse. So one of
    // them always sees the other.
    has_messages: AtomicBool,
    asleep: AtomicBool,
    /// Wakes the sleeping driver.
    unpark: Box<dyn Fn() + Send + Sync>,
}

impl Inbox {
    pub(super) fn new(unpark: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            messages: Mutex::new(Some(Vec::new())),
            has_messages: AtomicBool::new(false),
            asleep: AtomicBool::new(false),
            unpark: Box::new(unpark),
        }
    }

    pub(super) fn post(&self, message: Message) {
        match &mut *self.messages.lock() {
            Some(messages) => messages.push(message),
            None => return,
        }
        self.has_messages.store(true, SeqCst);
        self.wake_if_asleep();
    }

    pub(super) fn wake_if_asleep(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            (self.unpark)();
        }
    }

    pub(super) fn close(&self) {
        // Dropping a message may post another, so the lock is released first.
        let unread = self.messages.lock().take();
        drop(unread);
    }

    /// Marks the reactor as awake, and swaps any messages into the empty `batch`, so that neither
    /// vector is allocated again.
    pub(super) fn receive(&self, batch: &mut Vec<Message>) {
        // A store on every turn would take the cache line from the threads that read it.
        if self.asleep.load(SeqCst) {
            self.asleep.store(false, SeqCst);
        }
        if self.has_messages.load(SeqCst) {
            self.has_messages.store(false, SeqCst);
            if let Some(messages) = &mut *self.messages.lock() {
                mem::swap(messages, batch);
            }
        }
    }

    /// Marks the reactor as asleep. False means that a message is waiting.
    pub(super) fn arm(&self) -> bool {
        self.asleep.store(true, SeqCst);
        !self.has_messages.load(SeqCst)
    }
}
