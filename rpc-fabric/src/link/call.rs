//! The future that a caller holds for a call.

use std::marker::PhantomData;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use cairn_protocol::stats::Timing;
use cairn_protocol::wire::{BODY_MAX_BYTES, Code, Refusal, Request};
use cairn_reactor::{Buf, now};

use super::state::LinkState;
use super::table::{CallError, CallId};
use crate::frame::{BodyLayout, Frame};
use crate::metrics::METRICS;

/// A call in flight, which yields the reply and its body. Dropping it abandons the call, and a
/// request that is still queued is then not sent.
#[must_use = "a call that is dropped may never be sent"]
pub struct Call<R> {
    state: State,
    is_gathered: bool,
    _request: PhantomData<fn() -> R>,
}

enum State {
    Pending(Rc<LinkState>, CallId),
    Refused(Code),
    Finished(Timing),
}

impl<R> Call<R> {
    pub(crate) fn start(link: Rc<LinkState>, request: Frame, timeout: Duration) -> Self {
        let state = if request.body.len() > BODY_MAX_BYTES {
            State::Refused(Code::Invalid)
        } else {
            let id = link.submit(request, timeout);
            id.map_or(State::Refused(Code::Busy), |id| State::Pending(link, id))
        };
        Self { state, is_gathered: false, _request: PhantomData }
    }

    /// The time that the call spent in each stage, once it has yielded its result.
    pub fn timing(&self) -> Timing {
        if let State::Finished(timing) = self.state { timing } else { Timing::default() }
    }

    /// Whether the reply's units arrived as their blocks, back to back, and then their trailers.
    /// Only a reply from [`crate::Incoming::reply_units`] can arrive so.
    pub fn is_gathered(&self) -> bool {
        self.is_gathered
    }

    pub(crate) fn poll_reply(&mut self, cx: &Context<'_>) -> Poll<Result<Frame, CallError>> {
        let (outcome, timing) = match &self.state {
            State::Pending(link, id) => {
                let ended = ready!(link.calls.borrow_mut().poll(*id, cx.waker()));
                link.count(&ended);
                (ended.outcome.expect("the call has ended"), ended.timing)
            }
            State::Refused(code) => (Err(Refusal::from(*code).into()), Timing::default()),
            State::Finished(_) => panic!("a call was polled after it had finished"),
        };
        self.state = State::Finished(timing);
        let answer = outcome?;
        Poll::Ready(answer.refusal().map_or(Ok(answer), |refusal| Err(refusal.into())))
    }
}

impl<R: Request> Future for Call<R> {
    type Output = Result<(R::Reply, Buf), CallError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = ready!(self.poll_reply(cx))?;
        self.is_gathered = matches!(answer.layout, BodyLayout::Gathered);
        if answer.body.iter().len() > 1 {
            METRICS.copied.joining.inc_by(answer.body.len() as u64);
        }
        // A malformed reply leaves the outcome unknown, as a broken link does.
        let head = answer.head.parse().filter(|_| answer.op == R::OP as u16);
        Poll::Ready(Ok((head.ok_or(CallError::Unreachable)?, answer.body.into_contiguous())))
    }
}

impl<R> Drop for Call<R> {
    fn drop(&mut self) {
        if let State::Pending(link, id) = &self.state {
            let ended = link.calls.borrow_mut().remove(*id, now);
            link.count(&ended);
            if ended.outcome.is_none() {
                link.note_unanswered();
            }
        }
    }
}
