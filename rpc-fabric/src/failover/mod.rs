//! A connection to another process: TCP, and optionally a fast path of RDMA or shared memory.
//!
//! Each direction moves to the fast path with a `Switch` over TCP. When the fast path fails, each
//! end says how many frames it took from it, and the other sends the rest again over TCP. So frames
//! arrive once and in order across any number of moves, and links and sessions need not resend any.

mod caller;
mod context;
pub(crate) mod control;
mod decisions;
pub(crate) mod fast_path;
mod manager;
mod probe;
mod session;

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;

use cairn_reactor::sync::{Mutex, mpsc};
use cairn_reactor::{Task, spawn};
pub(crate) use context::FastPathContext;
use control::Control;
use fast_path::FastPath;
use futures_util::future::{Either, select};
pub(crate) use manager::Side;
pub(crate) use probe::CallStats;

use crate::Transport;
use crate::channel::tcp::{Reader, Stream};
use crate::channel::{Channel, ChannelError, Receive, Transmit, tcp};
use crate::frame::{Frame, Kind};
use crate::metrics::METRICS;

/// A peer that keeps to the protocol is never more than four messages ahead.
const CONTROLS_MAX: usize = 8;

/// Is told of each change of transport, with the reason for TCP or the addresses for RDMA.
pub(crate) type Observer = Box<dyn Fn(Transport, &str)>;

/// A TCP connection whose handshake is over, as a channel that can move to a fast path and back.
pub(crate) struct FailoverConnection {
    pub(crate) reader: Reader,
    pub(crate) side: Side,
    pub(crate) context: Rc<FastPathContext>,
    pub(crate) observer: Observer,
    pub(crate) stats: Rc<CallStats>,
}

struct Shared {
    /// The holder of this lock may write to TCP, or queue frames on the fast path.
    output: Mutex<SendSide>,
    fast_path: RefCell<Option<Rc<FastPath>>>,
}

/// Where frames are sent: the fast path once this end has switched, and otherwise TCP.
struct SendSide {
    stream: Stream,
    fast_path: Option<Rc<FastPath>>,
}

impl Channel for FailoverConnection {
    fn split(self) -> (impl Transmit, impl Receive) {
        let stream = self.reader.stream().clone();
        let output = Mutex::new(SendSide { stream: stream.clone(), fast_path: None });
        let shared = Rc::new(Shared { output, fast_path: RefCell::default() });
        let (controls, inbox) = mpsc::channel(CONTROLS_MAX);
        let manager = manager::TransportManager {
            side: self.side,
            shared: shared.clone(),
            inbox,
            context: self.context,
            observer: self.observer,
            stats: self.stats,
            stream: stream.clone(),
        };
        let receiver = Receiver {
            shared: shared.clone(),
            source: Source::Tcp(self.reader),
            controls,
            _manager: spawn(manager.run()).abort_on_drop(),
        };
        (Sender { shared, stream }, receiver)
    }
}

struct Sender {
    shared: Rc<Shared>,
    stream: Stream,
}

impl Transmit for Sender {
    async fn send(&mut self, batch: &mut Vec<Frame>) -> Result<(), ChannelError> {
        let output = self.shared.output.lock().await;
        let Some(fast_path) = output.fast_path.clone() else {
            return tcp::send(&output.stream, batch).await;
        };
        drop(output);
        METRICS.traffic(fast_path.transport).count(batch);
        fast_path.send(batch).await;
        Ok(())
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        // Operations that are still being cancelled would keep the connection open.
        self.stream.shutdown();
    }
}

/// Where the next frame is received from.
enum Source {
    Tcp(Reader),
    /// A separate task reads TCP meanwhile, even while nobody takes frames. The task returns the
    /// reader when the peer abandons the fast path.
    Fast(Option<Rc<FastPath>>, Task<Result<Reader, ChannelError>>),
    /// The peer has abandoned a lossless fast path, which must be drained before TCP is read.
    Draining(Rc<FastPath>, Reader),
    Ended,
}

struct Receiver {
    shared: Rc<Shared>,
    source: Source,
    controls: mpsc::Sender<Control>,
    _manager: Task<()>,
}

/// Passes a control message to the transport manager, and returns it.
fn forward_control(
    frame: Frame,
    to: &mpsc::Sender<Control>,
) -> Result<Option<Control>, ChannelError> {
    let control = Control::parse(frame)?;
    if let Some(control) = &control {
        to.try_send(control.clone()).map_err(|_| ChannelError::bad_frame("is out of turn"))?;
    }
    Ok(control)
}

async fn await_abandon(
    mut reader: Reader,
    controls: mpsc::Sender<Control>,
) -> Result<Reader, ChannelError> {
    loop {
        let frame = tcp::receive(&mut reader).await?;
        if frame.kind != Kind::Control {
            return Err(ChannelError::bad_frame("belongs on the other channel"));
        }
        if let Some(Control::Abandon(_)) = forward_control(frame, &controls)? {
            return Ok(reader);
        }
    }
}

impl Receive for Receiver {
    async fn receive(&mut self) -> Result<Frame, ChannelError> {
        loop {
            match &mut self.source {
                Source::Tcp(reader) => {
                    let frame = tcp::receive(reader).await?;
                    if frame.kind != Kind::Control {
                        return Ok(frame);
                    }
                    if let Some(Control::Switch(())) = forward_control(frame, &self.controls)?
                        && let Source::Tcp(reader) =
                            std::mem::replace(&mut self.source, Source::Ended)
                    {
                        let rest = spawn(await_abandon(reader, self.controls.clone()));
                        let fast_path = self.shared.fast_path.borrow().clone();
                        self.source = Source::Fast(fast_path, rest.abort_on_drop());
                    }
                }
                Source::Fast(fast_path, rest) => {
                    // TCP is polled first, so that a busy fast path cannot outlast a revocation.
                    let reader =
                        match select(rest, pin!(fast_path::next_frame(fast_path.as_deref()))).await
                        {
                            Either::Left((reader, _)) => reader,
                            Either::Right((frame, _)) => return Ok(frame),
                        };
                    let lossless = fast_path.take().filter(|fast_path| fast_path.is_lossless());
                    self.source = Source::Ended;
                    self.source = match lossless {
                        Some(fast_path) => Source::Draining(fast_path, reader?),
                        None => Source::Tcp(reader?),
                    };
                }
                Source::Draining(fast_path, _) => {
                    if let Some(frame) = fast_path.take_remaining()? {
                        return Ok(frame);
                    }
                    if let Source::Draining(_, reader) =
                        std::mem::replace(&mut self.source, Source::Ended)
                    {
                        self.source = Source::Tcp(reader);
                    }
                }
                Source::Ended => return Err(ChannelError::Closed),
            }
        }
    }
}
