//! Reads one channel's requests, within the limits on memory, and dispatches them.

use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::Level;
use cairn_protocol::wire::{BODY_MAX_BYTES, Code, Op};
use cairn_reactor::{Buf, timeout};
use cairn_security::Authorizer;
use prost::Message;

use super::incoming::{self, Origin};
use super::outbox::Outbox;
use super::relay::Relay;
use super::{Services, access};
use crate::channel::{ChannelError, Ended, Receive, Transmit, duplex};
use crate::frame::{Frame, Kind, LIST_LINKS_OP};
use crate::metrics::METRICS;

/// How long reading pauses for the handlers to catch up. Their requests may be waiting for a later
/// request on the same connection, so after this long the excess is refused instead.
const PAUSE_MAX: Duration = Duration::from_millis(100);
/// A peer that leaves its replies unread for this long loses the connection.
const UNREAD_MAX: Duration = Duration::from_secs(30);

/// Dispatches one channel's requests, and sends their answers.
struct Session<'a> {
    relay: &'a Rc<Relay>,
    services: &'a Services,
    version: Level,
    /// Decides which requests the peer may make. `None` allows all.
    authorizer: Option<Authorizer>,
    outbox: Rc<Outbox>,
}

/// Serves the requests that come over a channel, until it ends.
pub(super) async fn run(
    relay: &Rc<Relay>,
    (transmit, receive): (impl Transmit, impl Receive),
    version: Level,
    authorizer: Option<Authorizer>,
) -> Ended {
    let services = &*relay.services;
    let outbox = Rc::new(Outbox::new(services.thread, services.node.threads()));
    let session = Session { relay, services, version, authorizer, outbox };
    duplex(session.receive_all(receive), session.outbox.clone().send_all(transmit)).await
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.outbox.close();
    }
}

impl Session<'_> {
    async fn receive_all(&self, mut channel: impl Receive) -> Ended {
        let (config, outbox) = (&self.services.node.config, &self.outbox);
        loop {
            let flowing = || outbox.unsent_bytes.get() <= config.unsent_bytes_max;
            if !flowing() && timeout(UNREAD_MAX, outbox.has_room.until(flowing)).await.is_err() {
                return Err(ChannelError::RepliesUnread);
            }
            let request = channel.receive().await?;
            if request.kind != Kind::Request {
                return Err(ChannelError::bad_frame("is not a request"));
            }
            self.services.node.check_version(self.version)?;
            if let Some(answer) = access::intercept(self.authorizer.as_ref(), &request) {
                outbox.queue(answer);
                continue;
            }
            let load = outbox.load(request.thread);
            let has_room = || {
                load.requests.get() < config.serving_requests_max
                    && load.bytes.get() < config.serving_bytes_max
            };
            let shedding = !has_room()
                && (load.shedding.get()
                    || timeout(PAUSE_MAX, outbox.has_room.until(has_room)).await.is_err());
            load.shedding.set(shedding);
            self.dispatch(request, shedding);
        }
    }

    fn dispatch(&self, request: Frame, shedding: bool) {
        let Self { services, relay, outbox, .. } = self;
        if request.op == LIST_LINKS_OP {
            let list = services.node.registry.list(BODY_MAX_BYTES).encode_to_vec();
            return outbox.queue(request.reply(&[], Buf::copy_from(&list).into()));
        }
        if request.thread != services.thread
            && let Some(op) = Op::from_number(request.op)
            && let Some(rings) = relay.rings_to(request.thread)
        {
            if shedding {
                METRICS.requests_shed.inc();
                return outbox.queue(request.refused(Code::Busy.into()));
            }
            let cost_bytes = incoming::cost_bytes(op, &request);
            outbox.hold(request.thread, cost_bytes);
            rings.send(relay.track(outbox.clone(), cost_bytes), request);
            return METRICS.requests_relayed.inc();
        }
        services.dispatch(request, Origin::Session(outbox.clone()), shedding);
    }
}
