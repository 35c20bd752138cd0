//! A connection's requests, from their admission until their replies are ready.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use cairn_client::{Change, Error, Extent, Queue};
use cairn_reactor::{Buf, Instant, defer, net::Interrupt, spawn, sync::Notify};

use super::backlog::InFlightRequests;
use crate::nbd::{
    budget::MemoryGrant,
    metrics,
    replies::{ReplyBody, ReplyQueue},
    request::{Action, ErrorReply, ExportParams, Request},
    wire::flag,
};

const EXTENTS_MAX: usize = 32_768;
/// How much a `REQ_ONE` query maps at first, so that walking a fragmented volume one extent at a
/// time does not map the rest of the volume each time.
const FIRST_QUERY_BYTES: u64 = 1 << 20;

/// Carries out one connection's requests on its volume, and queues their replies.
pub struct Executor {
    pub queue: Queue,
    pub params: ExportParams,
    pub in_flight: RefCell<InFlightRequests>,
    pub replies: RefCell<ReplyQueue>,
    /// Notified when `replies` is no longer empty.
    pub ready: Notify,
    /// Raised when the connection is to be suspended.
    pub stop: Interrupt,
    /// Notified for each reply, but only once `stop` is raised.
    answered: Notify,
    has_logged_error: Cell<bool>,
}

impl Executor {
    pub fn new(queue: Queue, params: ExportParams) -> Rc<Self> {
        let (in_flight, replies, ready, stop, answered, has_logged_error) = Default::default();
        Rc::new(Self { queue, params, in_flight, replies, ready, stop, answered, has_logged_error })
    }

    /// Carries a request out, or refuses it. Only a write that is allowed has a `payload`.
    pub fn start(
        self: &Rc<Self>,
        request: Request,
        payload: Buf,
        decision: Result<Action, ErrorReply>,
        began: Instant,
        grant: MemoryGrant,
    ) {
        let key = self.in_flight.borrow_mut().insert(request, payload.clone());
        let pending = PendingRequest { executor: self.clone(), request, began, grant, key };
        let length_bytes = u64::from(request.length_bytes);
        match decision {
            Ok(Action::Read) => drop(spawn(pending.read())),
            Ok(Action::Status) => drop(spawn(pending.status())),
            Ok(Action::Write) => pending.change(Change::Write(payload)),
            Ok(Action::Trim) => pending.change(Change::Trim { length_bytes }),
            Ok(Action::Zero) => pending.change(Change::Zero { length_bytes }),
            Ok(Action::Flush) => pending.flush(),
            Err(failure) => pending.answer(Err(failure)),
        }
    }

    /// Waits until no request is in flight. `stop` must have been raised.
    pub async fn until_idle(&self) {
        while !self.in_flight.borrow().is_empty() {
            self.answered.notified().await;
        }
    }
}

/// A request that has been admitted and not yet answered.
struct PendingRequest {
    executor: Rc<Executor>,
    request: Request,
    began: Instant,
    grant: MemoryGrant,
    /// The request's key in the executor's `in_flight`.
    key: usize,
}

impl PendingRequest {
    async fn read(self) {
        let Request { offset_bytes, length_bytes, .. } = self.request;
        let result = self.executor.queue.read(offset_bytes, length_bytes.into()).await;
        self.finish(result.map(ReplyBody::Data));
    }

    fn change(self, change: Change) {
        let queue = self.executor.queue.clone();
        queue.submit(self.request.offset_bytes, change, |result| {
            self.finish(result.map(|()| ReplyBody::Done));
        });
    }

    /// Every change that has been answered, on any connection, is durable already.
    fn flush(self) {
        let volume = self.executor.queue.volume();
        let usable =
            self.executor.params.read_only || volume.is_standing_by() || volume.is_attached();
        self.finish(if usable { Ok(ReplyBody::Done) } else { Err(Error::Detached) });
    }

    async fn status(self) {
        let result = self.extents().await;
        self.finish(result.map(ReplyBody::Extents));
    }

    async fn extents(&self) -> Result<Vec<Extent>, Error> {
        let (queue, offset_bytes) = (&self.executor.queue, self.request.offset_bytes);
        let length_bytes = u64::from(self.request.length_bytes);
        let one = self.request.has(flag::REQ_ONE);
        if one && length_bytes > FIRST_QUERY_BYTES {
            let near = queue.extents(offset_bytes, FIRST_QUERY_BYTES).await?;
            if let [first, _, ..] = near[..] {
                return Ok(vec![first]);
            }
        }
        let mut extents = queue.extents(offset_bytes, length_bytes).await?;
        extents.truncate(if one { 1 } else { EXTENTS_MAX });
        Ok(extents)
    }

    fn finish(self, result: Result<ReplyBody, Error>) {
        if let Err(error) = &result
            && !self.executor.has_logged_error.replace(true)
        {
            let export = self.executor.queue.volume().name();
            tracing::warn!(export, %error, "a request failed; later ones are only counted");
        }
        self.answer(result.map_err(ErrorReply::from));
    }

    fn answer(self, result: Result<ReplyBody, ErrorReply>) {
        let Self { executor, request, began, grant, key } = self;
        executor.in_flight.borrow_mut().remove(key);
        if executor.stop.is_raised() {
            executor.answered.notify_all();
        }
        metrics::record(&request, result.is_ok(), began.elapsed());
        let first = executor.replies.borrow().is_empty();
        executor.replies.borrow_mut().push(&request, executor.params.structured, result, grant);
        if first {
            // Deferred to the end of the reactor's turn, so that one send carries all its replies.
            defer(move || executor.ready.notify_one());
        }
    }
}
