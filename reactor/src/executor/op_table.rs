//! The table of a reactor's outstanding requests.

use std::cell::RefCell;
use std::task::{Context, Poll, Waker};
use std::{io, mem};

use slab::Slab;

use crate::driver::{Outcome, Token};
use crate::sync::channel::store_waker;

enum State {
    Pending(Option<Waker>),
    Complete(io::Result<Outcome>),
    /// Keeps the token from being reused while the driver still holds it.
    Abandoned,
}

/// The state of each request, by token, until both the driver and the caller are done with it.
#[derive(Default)]
pub(crate) struct OpTable(RefCell<Slab<State>>);

impl OpTable {
    pub(super) fn begin(&self) -> Token {
        Token(self.0.borrow_mut().insert(State::Pending(None)))
    }

    pub(super) fn is_pending(&self, token: Token) -> bool {
        matches!(self.0.borrow()[token.0], State::Pending(_))
    }

    pub(crate) fn complete(&self, token: Token, result: io::Result<Outcome>) {
        let previous = mem::replace(&mut self.0.borrow_mut()[token.0], State::Complete(result));
        match previous {
            State::Pending(waker) => waker.into_iter().for_each(Waker::wake),
            State::Abandoned => drop(self.0.borrow_mut().remove(token.0)),
            State::Complete(_) => panic!("the driver completed a request twice"),
        }
    }

    /// Frees the token once this is ready.
    pub(super) fn poll(&self, token: Token, cx: &Context<'_>) -> Poll<io::Result<Outcome>> {
        let mut ops = self.0.borrow_mut();
        if let State::Pending(waker) = &mut ops[token.0] {
            store_waker(waker, cx);
            return Poll::Pending;
        }
        match ops.remove(token.0) {
            State::Complete(result) => Poll::Ready(result),
            _ => unreachable!("an abandoned request has no future"),
        }
    }

    /// Drops the request's outcome, now or when it comes.
    pub(super) fn abandon(&self, token: Token) {
        match self.is_pending(token) {
            true => self.0.borrow_mut()[token.0] = State::Abandoned,
            false => drop(self.0.borrow_mut().remove(token.0)),
        }
    }
}
