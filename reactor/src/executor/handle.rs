//! The handle by which other threads start work on a reactor.

use std::sync::Arc;
use std::sync::atomic::{Ordering::SeqCst, fence};

use super::inbox::{Inbox, Message};
use super::{Core, spawn};
use crate::remote::oneshot;

/// Starts work on one reactor thread, from any thread.
#[derive(Clone, derive_more::Debug)]
pub struct Handle {
    #[debug(skip)]
    inbox: Arc<Inbox>,
}

impl Handle {
    pub(crate) fn of(core: &Core) -> Self {
        Self { inbox: core.inbox.clone() }
    }

    /// The calling thread's reactor.
    pub fn current() -> Self {
        Self::of(&Core::current())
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
