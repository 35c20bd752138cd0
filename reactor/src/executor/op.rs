//! Requests that a driver has yet to complete.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::{io, mem};

use super::Core;
use crate::driver::{Outcome, Request, Token};

/// The state of one request, kept by token.
pub(super) enum State {
    Pending(Option<Waker>),
    Complete(io::Result<Outcome>),
    /// Keeps the token from being reused while the driver still holds it.
    Abandoned,
}

/// A submitted request. Dropping it cancels a socket request; a disk request keeps running.
pub(crate) struct Op {
    core: Rc<Core>,
    token: Option<Token>,
    in_driver: bool,
}

impl Op {
    pub(crate) fn submit(request: Request) -> Self {
        let core = Core::current();
        let token = Token(core.ops.borrow_mut().insert(State::Pending(None)));
        core.driver.submit(token, request);
        Self { core, token: Some(token), in_driver: true }
    }

    /// A request that a back end other than the driver completes. It cannot be cancelled.
    pub(crate) fn submit_external(submit: impl FnOnce(Rc<Core>, Token)) -> Self {
        let core = Core::current();
        let token = Token(core.ops.borrow_mut().insert(State::Pending(None)));
        submit(core.clone(), token);
        Self { core, token: Some(token), in_driver: false }
    }

    pub(crate) fn ready(result: io::Result<Outcome>) -> Self {
        let core = Core::current();
        let token = Token(core.ops.borrow_mut().insert(State::Complete(result)));
        Self { core, token: Some(token), in_driver: false }
    }

    /// Asks the driver to end the request soon. Unlike dropping it, this keeps its outcome.
    pub(crate) fn cancel(&self) {
        let Some(token) = self.token.filter(|_| self.in_driver) else { return };
        if matches!(self.core.ops.borrow()[token.0], State::Pending(_)) {
            self.core.driver.cancel(token);
        }
    }
}

impl Future for Op {
    type Output = io::Result<Outcome>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = &mut *self;
        let token = this.token.expect("a request was polled after it completed");
        let mut ops = this.core.ops.borrow_mut();
        if let State::Pending(waker) = &mut ops[token.0] {
            crate::sync::store_waker(waker, cx);
            return Poll::Pending;
        }
        this.token = None;
        match ops.remove(token.0) {
            State::Complete(result) => Poll::Ready(result),
            _ => unreachable!("an abandoned request has no future"),
        }
    }
}

impl Drop for Op {
    fn drop(&mut self) {
        let Some(token) = self.token else { return };
        let mut ops = self.core.ops.borrow_mut();
        if matches!(ops[token.0], State::Pending(_)) {
            ops[token.0] = State::Abandoned;
            drop(ops);
            if self.in_driver {
                self.core.driver.cancel(token);
            }
        } else {
            ops.remove(token.0);
        }
    }
}

impl Core {
    pub(crate) fn complete(&self, token: Token, result: io::Result<Outcome>) {
        let previous = mem::replace(&mut self.ops.borrow_mut()[token.0], State::Complete(result));
        match previous {
            State::Pending(waker) => waker.into_iter().for_each(Waker::wake),
            State::Abandoned => drop(self.ops.borrow_mut().remove(token.0)),
            State::Complete(_) => panic!("the driver completed a request twice"),
        }
    }
}
