//! A thread's request handlers, and the memory that their unanswered requests use.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use cairn_protocol::wire::{Code, Op, Service};

use super::incoming::Origin;
use super::relay::Relay;
use crate::frame::Frame;
use crate::metrics::METRICS;
use crate::{FabricNode, Incoming};

type Handler = Rc<dyn Fn(Incoming)>;

/// One service's handler, and the cost in bytes of its unanswered requests.
#[derive(Default)]
struct ServiceSlot {
    handler: RefCell<Option<Handler>>,
    held_bytes: Cell<usize>,
}

/// Dispatches a thread's requests to its BlockServer's and ChunkServer's handlers.
pub(crate) struct Services {
    pub(crate) thread: u16,
    pub(crate) node: FabricNode,
    pub(super) relay: Relay,
    chunk: ServiceSlot,
    block: ServiceSlot,
}

impl Services {
    pub(crate) fn new(thread: u16, node: FabricNode) -> Self {
        Self {
            thread,
            node,
            relay: Relay::default(),
            chunk: ServiceSlot::default(),
            block: ServiceSlot::default(),
        }
    }

    fn slot(&self, service: Service) -> &ServiceSlot {
        match service {
            Service::Chunk => &self.chunk,
            Service::Block => &self.block,
        }
    }

    pub(crate) fn set_handler(&self, service: Service, handler: Option<Handler>) {
        self.slot(service).handler.replace(handler);
    }

    /// Drops the handlers and relayed requests, which hold references back to the services.
    pub(crate) fn close(&self) {
        self.set_handler(Service::Chunk, None);
        self.set_handler(Service::Block, None);
        self.relay.close();
    }

    pub(super) fn held_bytes(&self, service: Service) -> &Cell<usize> {
        &self.slot(service).held_bytes
    }

    /// Gives a request to its handler, or refuses it.
    pub(super) fn dispatch(self: &Rc<Self>, request: Frame, origin: Origin, shedding: bool) {
        let op = Op::from_number(request.op).filter(|_| request.thread == self.thread);
        let handler = |op: Op| Some((op, self.slot(op.service()).handler.borrow().clone()?));
        let bytes_max = self.node.config().service_bytes_max;
        let code = match op.and_then(handler) {
            None => Code::Unsupported,
            Some((op, _)) if shedding || self.held_bytes(op.service()).get() >= bytes_max => {
                METRICS.requests_shed.inc();
                Code::Busy
            }
            Some((op, handler)) => return handler(Incoming::new(self, origin, op, request)),
        };
        origin.answer(request.refused(code.into()));
    }
}
