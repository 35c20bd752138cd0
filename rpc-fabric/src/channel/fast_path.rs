//! The fast path: an RDMA or shared-memory channel beside a TCP connection.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::error::Error;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use cairn_reactor::{Instant, now};

use super::{ChannelError, Side};
use crate::frame::Frame;
use crate::sync::{Signal, Wakeup};
use crate::{Probing, Transport};

/// Why a fast path was given up, in words for an operator.
pub(crate) type Fault = String;

/// Moves a fast path's frames over one transport. Once dropped, it delivers nothing more, and it
/// keeps any buffer that a NIC may still use.
pub(crate) trait Backend {
    /// Does what can be done without waiting. The [`Wakeup`] fires when there is more to do.
    fn advance(&mut self, queues: &mut FrameQueues) -> Result<(), Box<dyn Error>>;
}

/// What a fast path shares with its backend. Frames are numbered from 0 in each direction.
#[derive(Default)]
pub(crate) struct FrameQueues {
    /// The frames that may have to be sent again, beginning with frame number `released`.
    pub(crate) outgoing: VecDeque<Frame>,
    pub(crate) released: u64,
    /// How many of `outgoing` have been sent.
    pub(crate) sent: usize,
    incoming: VecDeque<Frame>,
    pub(crate) incoming_bytes: usize,
    /// How many frames the link or session has taken.
    pub(crate) taken: u64,
    /// The backend is woken once `taken` reaches this number.
    pub(crate) awaited: u64,
    /// The probes to send, and whether each is full-sized. They need no credit, and overtake frames.
    pub(crate) probes: VecDeque<bool>,
    probes_begun: u64,
    /// How many probes have come back, and when the last did.
    echoes: u64,
    echoed_at: Option<Instant>,
}

impl FrameQueues {
    pub(crate) fn deliver(&mut self, frame: Frame) {
        self.incoming_bytes += frame.cost_bytes();
        self.incoming.push_back(frame);
    }

    /// Drops the outgoing frames below this number, which the peer has taken.
    pub(crate) fn release(&mut self, taken: u64) {
        while self.released < taken {
            self.outgoing.pop_front();
            (self.released, self.sent) = (self.released + 1, self.sent - 1);
        }
    }

    /// The callee echoes each probe at its size.
    pub(crate) fn receive_probe(&mut self, side: Side, full_sized: bool) {
        match side {
            Side::Caller => (self.echoes, self.echoed_at) = (self.echoes + 1, Some(now())),
            Side::Callee if self.probes.len() > 2 * Probing::FAILURES_MAX as usize => {}
            Side::Callee => self.probes.push_back(full_sized),
        }
    }
}

/// A channel of RDMA or shared memory. It queues frames, and drives the backend that moves them.
pub(crate) struct FastPath {
    pub(crate) transport: Transport,
    /// An error once the backend has failed or been closed.
    backend: RefCell<Result<Box<dyn Backend>, Fault>>,
    queues: RefCell<FrameQueues>,
    wakeup: Rc<Wakeup>,
    has_frames: Signal,
    has_sent: Signal,
    has_echo: Signal,
    closed: Cell<bool>,
}

impl FastPath {
    pub(crate) fn new(
        transport: Transport,
        backend: Box<dyn Backend>,
        wakeup: Rc<Wakeup>,
    ) -> Rc<Self> {
        wakeup.wake();
        Rc::new(Self {
            transport,
            backend: RefCell::new(Ok(backend)),
            queues: RefCell::default(),
            wakeup,
            has_frames: Signal::default(),
            has_sent: Signal::default(),
            has_echo: Signal::default(),
            closed: Cell::new(false),
        })
    }

    fn advance(&self) -> Result<(), Fault> {
        let (mut slot, mut queues) = (self.backend.borrow_mut(), self.queues.borrow_mut());
        let backend = slot.as_mut().map_err(|fault| fault.clone())?;
        let echoes = queues.echoes;
        let advanced = backend.advance(&mut queues).map_err(|error| error.to_string());
        advanced.inspect_err(|fault| *slot = Err(fault.clone()))?;
        if queues.echoes != echoes {
            self.has_echo.wake();
        }
        if !queues.incoming.is_empty() {
            self.has_frames.wake();
        }
        if queues.sent == queues.outgoing.len() {
            self.has_sent.wake();
        }
        Ok(())
    }

    /// Drives the backend until it fails.
    pub(crate) async fn drive(self: Rc<Self>) -> Fault {
        loop {
            self.wakeup.wait().await;
            if let Err(fault) = self.advance() {
                return fault;
            }
        }
    }

    /// Sends a probe at once. The future yields the time at which it came back.
    pub(crate) fn probe(&self, full_sized: bool) -> impl Future<Output = Instant> {
        let mut queues = self.queues.borrow_mut();
        queues.probes.push_back(full_sized);
        queues.probes_begun += 1;
        self.wakeup.wake();
        let number = queues.probes_begun;
        async move {
            self.has_echo.until(|| self.queues.borrow().echoes >= number).await;
            self.queues.borrow().echoed_at.unwrap_or_else(now)
        }
    }

    /// Queues all of `batch` at once, and waits until it has been sent or the fast path is closed.
    pub(crate) async fn send(&self, batch: &mut Vec<Frame>) {
        self.queues.borrow_mut().outgoing.extend(batch.drain(..));
        if self.advance().is_err() {
            self.wakeup.wake();
        }
        let is_sent = || {
            let queues = self.queues.borrow();
            self.closed.get() || queues.sent == queues.outgoing.len()
        };
        self.has_sent.until(is_sent).await;
    }

    #[inline]
    fn take(&self) -> Option<Frame> {
        let mut queues = self.queues.borrow_mut();
        let frame = queues.incoming.pop_front()?;
        queues.incoming_bytes -= frame.cost_bytes();
        queues.taken += 1;
        if queues.taken >= queues.awaited {
            self.wakeup.wake();
        }
        Some(frame)
    }

    /// A lossless fast path keeps no copy of a sent frame, so it must be drained.
    pub(crate) fn is_lossless(&self) -> bool {
        self.transport == Transport::SharedMemory
    }

    /// Returns the frames that a lossless fast path has not sent completely.
    pub(crate) fn stop_sending(&self) -> Result<Vec<Frame>, ChannelError> {
        self.backend.borrow().as_ref().map_err(|_| ChannelError::Closed)?;
        self.closed.set(true);
        self.has_sent.wake();
        Ok(self.queues.borrow_mut().outgoing.drain(..).collect())
    }

    /// The next frame of a lossless fast path on which the peer has stopped sending.
    pub(crate) fn take_remaining(&self) -> Result<Option<Frame>, ChannelError> {
        self.advance().map_err(|_| ChannelError::Closed)?;
        Ok(self.take())
    }

    /// Ends the fast path. Frames that have arrived and were not taken are not delivered.
    pub(crate) fn close(&self) -> FrameQueues {
        drop(self.backend.replace(Err(Fault::new())));
        self.closed.set(true);
        self.has_sent.wake();
        self.queues.take()
    }
}

/// Waits for the next frame of `fast_path`, or for ever if there is none.
pub(crate) fn next_frame(fast_path: Option<&FastPath>) -> impl Future<Output = Frame> {
    poll_fn(move |cx| {
        let Some(fast_path) = fast_path else { return Poll::Pending };
        let frame = fast_path.take();
        if frame.is_none() {
            fast_path.has_frames.register(cx);
        }
        frame.map_or(Poll::Pending, Poll::Ready)
    })
}
