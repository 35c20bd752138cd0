//! The result of work on another thread, for callers that block and for callers that await.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use cairn_client::ClientRuntime;
use cairn_reactor::remote::oneshot;

use crate::{Error, reactors::Reactors};

/// A call that has been submitted. [`wait`](Self::wait) for its result, or await it on any
/// executor. Dropping it does not cancel the call.
#[must_use = "the call goes on, but its result is lost"]
pub struct Pending<T> {
    pub(crate) result: oneshot::Receiver<Result<T, Error>>,
    /// Keeps the threads running, though the caller may have dropped its other handles.
    pub(crate) _reactors: Option<Arc<Reactors>>,
}

impl<T> Pending<T> {
    /// Blocks the calling thread until the call has ended. It panics on one of the library's own
    /// reactors, which would wait for itself.
    pub fn wait(self) -> Result<T, Error> {
        assert!(!ClientRuntime::is_reactor_thread(), "await the call; wait would block a reactor");
        self.result.wait().unwrap_or(Err(Error::Stopped))
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(ready!(Pin::new(&mut self.result).poll(context)).unwrap_or(Err(Error::Stopped)))
    }
}
