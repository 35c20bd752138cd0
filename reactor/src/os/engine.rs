//! What io_uring and the portable driver have in common.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};

use crate::StartError;
use crate::driver::{Descriptor, Outcome, Request, Token};

/// The most buffers in one vectored call.
pub(super) const IOV_MAX: usize = 1024;

pub(super) type Completions = Vec<(Token, io::Result<Outcome>)>;

/// Carries one reactor's requests to the kernel. The first six methods are those of
/// [`crate::driver::Driver`].
pub(super) trait Engine {
    /// After an error, the request has not reached the kernel and will have no completion.
    fn submit(&mut self, token: Token, request: Request) -> io::Result<()>;
    fn cancel(&mut self, token: Token);
    fn watch(&mut self, descriptor: OwnedFd, signalled: Rc<Cell<bool>>) -> usize;
    fn unwatch(&mut self, key: usize);
    fn register(&mut self, _descriptor: &Descriptor) {}
    fn unregister(&mut self, _descriptor: &Descriptor) {}
    /// Follows every shutdown of a socket.
    fn note_shutdown(&mut self, _socket: &Descriptor) {}
    /// Starts the new requests, and waits for one event for at most `max_wait`, or not at all if
    /// there are `completions` already.
    fn poll(&mut self, max_wait: Option<Duration>, completions: &mut Completions);
    /// Ends the socket requests, and waits until the kernel holds no buffer.
    fn drain(&mut self);
    /// From now on, makes `epoll` readable whenever [`Self::poll`] has an event to report, either
    /// directly or by signalling `eventfd`, which `epoll` watches.
    fn report_to(&self, epoll: &OwnedFd, eventfd: &OwnedFd) -> io::Result<()>;
}

/// An eventfd that wakes a reactor. It is watched edge-triggered, so it is never read.
#[derive(Clone)]
pub(super) struct Doorbell(Arc<OwnedFd>);

impl Doorbell {
    pub(super) fn new() -> Result<Self, StartError> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self(Arc::new(descriptor.map_err(|error| StartError::Resources(error.into()))?)))
    }

    pub(super) fn ring(&self) {
        rustix::io::write(self, &1u64.to_ne_bytes()).expect("an eventfd counts to 2^64");
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
