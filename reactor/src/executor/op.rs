//! The future of one request.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use super::Core;
use crate::driver::{Outcome, Request, Token};

/// A submitted request. Dropping it cancels a socket request; a disk request keeps running.
pub(crate) struct Op {
    core: Rc<Core>,
    token: Option<Token>,
}

impl Op {
    pub(crate) fn submit(request: Request) -> Self {
        Self::start(|core, token| core.driver.submit(token, request))
    }

    /// `submit` passes the token to whatever will complete the request.
    pub(crate) fn start(submit: impl FnOnce(&Rc<Core>, Token)) -> Self {
        let core = Core::current();
        let token = core.ops.begin();
        submit(&core, token);
        Self { core, token: Some(token) }
    }

    pub(crate) fn ready(result: io::Result<Outcome>) -> Self {
        Self::start(|core, token| core.ops.complete(token, result))
    }

    /// Asks the driver to end the request soon. Unlike dropping it, this keeps its outcome.
    pub(crate) fn cancel(&self) {
        if let Some(token) = self.token.filter(|&it| self.core.ops.is_pending(it)) {
            self.core.driver.cancel(token);
        }
    }
}

impl Future for Op {
    type Output = io::Result<Outcome>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let token = self.token.expect("a request was polled after it completed");
        let result = ready!(self.core.ops.poll(token, cx));
        self.token = None;
        Poll::Ready(result)
    }
}

impl Drop for Op {
    fn drop(&mut self) {
        if let Some(token) = self.token {
            // A driver delivers completions only between turns, so `cancel` completes nothing.
            self.cancel();
            self.core.ops.abandon(token);
        }
    }
}
