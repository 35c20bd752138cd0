//! A thread's request handlers, and the memory that their unanswered requests use.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use cairn_protocol::wire::{Code, Op, Service};

use super::incoming::{Incoming, Origin};
use crate::frame::Frame;
use crate::metrics::METRICS;
use crate::node_state::NodeState;

type Handler = Rc<dyn Fn(Incoming)>;

/// One service's handler, and the cost in bytes of its unanswered requests.
#[derive(Default)]
struct ServiceSlot {
    handler: RefCell<Option<Handler>>,
    held_bytes: Rc<Cell<usize>>,
}

/// Dispatches a thread's requests to its BlockServer's and ChunkServer's handlers.
pub(crate) struct Services {
    pub(crate) thread: u16,
    pub(crate) node: Arc<NodeState>,
    chunk: ServiceSlot,
    block: ServiceSlot,
}

impl Services {
    pub(crate) fn new(thread: u16, node: Arc<NodeState>) -> Self {
        Self { thread, node, chunk: ServiceSlot::default(), block: ServiceSlot::default() }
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

    /// Drops the handlers, which hold references back to the services.
    pub(crate) fn close(&self) {
        self.set_handler(Service::Chunk, None);
        self.set_handler(Service::Block, None);
    }

    /// Gives a request to its handler, or refuses it.
    pub(super) fn dispatch(&self, request: Frame, origin: Origin, shedding: bool) {
        let op = Op::from_number(request.op).filter(|_| request.thread == self.thread);
        let handler = |op: Op| {
            let ServiceSlot { handler, held_bytes } = self.slot(op.service());
            Some((op, held_bytes, handler.borrow().clone()?))
        };
        let bytes_max = self.node.config.service_bytes_max;
        let code = match op.and_then(handler) {
            None => Code::Unsupported,
            Some((_, held, _)) if shedding || held.get() >= bytes_max => {
                METRICS.requests_shed.inc();
                Code::Busy
            }
            Some((op, held, handler)) => return handler(Incoming::new(held, origin, op, request)),
        };
        origin.answer(request.refused(code.into()));
    }
}
