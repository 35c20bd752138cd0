//! How other threads reach a reactor.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, mem};

use super::task::TaskId;
use super::{Core, Poller, spawn};
use crate::driver::Unpark;
use crate::remote::oneshot;

/// What another thread asks of a reactor: to wake a task, or to run a closure.
pub(super) enum Message {
    Wake(TaskId),
    Run(Box<dyn FnOnce() + Send>),
}

/// A reactor's queue of messages from other threads.
pub(crate) struct Inbox {
    /// `None` once the reactor has stopped.
    messages: Mutex<Option<Vec<Message>>>,
    // A sender sets `has_messages` and then reads `asleep`; the reactor does the reverse. So one of
    // them always sees the other.
    has_messages: AtomicBool,
    asleep: AtomicBool,
    unpark: Box<dyn Unpark>,
}

impl Inbox {
    pub(crate) fn new(unpark: impl Unpark + 'static) -> Arc<Self> {
        Arc::new(Self {
            messages: Mutex::new(Some(Vec::new())),
            has_messages: AtomicBool::new(false),
            asleep: AtomicBool::new(false),
            unpark: Box::new(unpark),
        })
    }

    fn lock(&self) -> MutexGuard<'_, Option<Vec<Message>>> {
        self.messages.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn post(&self, message: Message) {
        match &mut *self.lock() {
            Some(messages) => messages.push(message),
            None => return,
        }
        self.has_messages.store(true, SeqCst);
        self.wake_if_asleep();
    }

    fn wake_if_asleep(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            self.unpark.unpark();
        }
    }

    pub(super) fn close(&self) {
        // Dropping a message may post another, so the lock is released first.
        let unread = self.lock().take();
        drop(unread);
    }
}

/// Drains the inbox on the reactor's thread.
pub(super) struct InboxPoller {
    inbox: Arc<Inbox>,
    /// Swapped with the inbox's vector, so that neither is allocated again.
    spare: Cell<Vec<Message>>,
}

impl InboxPoller {
    pub(super) fn new(inbox: Arc<Inbox>) -> Self {
        Self { inbox, spare: Cell::default() }
    }
}

impl Poller for InboxPoller {
    fn poll(&self) {
        // A store on every turn would take the cache line from the threads that read it.
        if self.inbox.asleep.load(SeqCst) {
            self.inbox.asleep.store(false, SeqCst);
        }
        if !self.inbox.has_messages.load(SeqCst) {
            return;
        }
        self.inbox.has_messages.store(false, SeqCst);
        let mut batch = self.spare.take();
        if let Some(messages) = &mut *self.inbox.lock() {
            mem::swap(messages, &mut batch);
        }
        let core = Core::current();
        for message in batch.drain(..) {
            match message {
                Message::Wake(id) => core.ready.borrow_mut().push_back(id),
                Message::Run(work) => work(),
            }
        }
        self.spare.set(batch);
    }

    fn arm(&self) -> bool {
        self.inbox.asleep.store(true, SeqCst);
        !self.inbox.has_messages.load(SeqCst)
    }
}

/// Starts work on one reactor thread, from any thread.
#[derive(Clone)]
pub struct Handle {
    inbox: Arc<Inbox>,
}

impl Handle {
    pub(super) fn new(inbox: Arc<Inbox>) -> Self {
        Self { inbox }
    }

    /// The calling thread's reactor.
    pub fn current() -> Self {
        Core::current().handle()
    }

    /// Wakes the reactor if it sleeps, so that its pollers see what this thread has written. This
    /// takes no lock. A poller's `arm` must have a `SeqCst` fence before it checks for work.
    pub fn wake(&self) {
        fence(SeqCst);
        self.inbox.wake_if_asleep();
    }

    /// Calls `make` on the reactor's thread and runs its future there. Calls from one thread start
    /// in order. The result may be awaited, waited for or dropped; it is an error if the reactor
    /// stops first.
    pub fn spawn<F>(
        &self,
        make: impl FnOnce() -> F + Send + 'static,
    ) -> oneshot::Receiver<F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.inbox.post(Message::Run(Box::new(move || {
            spawn(async move { sender.send(make().await).is_ok() });
        })));
        receiver
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}
