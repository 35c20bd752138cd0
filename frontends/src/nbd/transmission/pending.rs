//! One request, from its admission to its reply.

use std::rc::Rc;

use cairn_client::{Change, Error, Extent};
use cairn_reactor::{Buf, Instant, defer, spawn};

use super::Connection;
use crate::nbd::{
    budget::MemoryGrant,
    metrics,
    replies::ReplyBody,
    request::{Action, ErrorReply, Request},
    wire::flag,
};

const EXTENTS_MAX: usize = 32_768;
/// How much a `REQ_ONE` query maps at first, so that walking a fragmented volume one extent at a
/// time does not map the rest of the volume each time.
const FIRST_QUERY_BYTES: u64 = 1 << 20;

/// A request that has been admitted and not yet answered.
pub struct PendingRequest {
    connection: Rc<Connection>,
    request: Request,
    began: Instant,
    grant: MemoryGrant,
    /// The request's key in the connection's `in_flight`.
    key: usize,
}

impl PendingRequest {
    /// Carries a request out, or refuses it. Only a write that is allowed has a `payload`.
    pub(super) fn start(
        connection: Rc<Connection>,
        request: Request,
        payload: Buf,
        decision: Result<Action, ErrorReply>,
        began: Instant,
        grant: MemoryGrant,
    ) {
        let key = connection.in_flight.borrow_mut().insert(request, payload.clone());
        let pending = Self { connection, request, began, grant, key };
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

    async fn read(self) {
        let Request { offset_bytes, length_bytes, .. } = self.request;
        let result = self.connection.queue.read(offset_bytes, length_bytes.into()).await;
        self.finish(result.map(ReplyBody::Data));
    }

    fn change(self, change: Change) {
        let queue = self.connection.queue.clone();
        queue.submit(self.request.offset_bytes, change, |result| {
            self.finish(result.map(|()| ReplyBody::Done));
        });
    }

    /// Every change that has been answered, on any connection, is durable already.
    fn flush(self) {
        let volume = self.connection.queue.volume();
        let usable =
            self.connection.params.read_only || volume.is_standing_by() || volume.is_attached();
        self.finish(if usable { Ok(ReplyBody::Done) } else { Err(Error::Detached) });
    }

    async fn status(self) {
        let result = self.extents().await;
        self.finish(result.map(ReplyBody::Extents));
    }

    async fn extents(&self) -> Result<Vec<Extent>, Error> {
        let (queue, offset_bytes) = (&self.connection.queue, self.request.offset_bytes);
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
            && !self.connection.has_logged_error.replace(true)
        {
            let export = self.connection.queue.volume().name();
            tracing::warn!(export, %error, "a request failed; later ones are only counted");
        }
        self.answer(result.map_err(ErrorReply::from));
    }

    fn answer(self, result: Result<ReplyBody, ErrorReply>) {
        let Self { connection, request, began, grant, key } = self;
        connection.in_flight.borrow_mut().remove(key);
        if connection.stop.is_raised() {
            connection.answered.notify_all();
        }
        metrics::record(&request, result.is_ok(), began.elapsed());
        let first = connection.replies.borrow().is_empty();
        connection.replies.borrow_mut().push(&request, connection.params.structured, result, grant);
        if first {
            // Deferred to the end of the reactor's turn, so that one send carries all its replies.
            defer(move || connection.ready.notify_one());
        }
    }
}
