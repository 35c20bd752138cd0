//! A connection to another process: TCP, and optionally a fast path of RDMA or shared memory.
//!
//! Each direction moves to the fast path with a `Switch` over TCP. When the fast path fails, each
//! end says how many frames it took from it, and the other sends the rest again over TCP. So frames
//! arrive once and in order across any number of moves, and links and sessions need not resend any.

mod call_stats;
mod callee;
mod caller;
mod context;
mod decisions;
mod manager;
mod probe;
mod session;

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;

use cairn_reactor::sync::{Mutex, mpsc};
use cairn_reactor::{Task, spawn};
pub(crate) use call_stats::CallStats;
pub(crate) use context::FastPathContext;
use futures_util::future::{Either, select};
pub(crate) use manager::Observer;
use manager::{SendSide, Shared, TransportManager, out_of_turn};

use crate::channel::control::Control;
use crate::channel::fast_path::{FastPath, next_frame};
use crate::channel::tcp::Reader;
use crate::channel::{ChannelError, Receive, Side, Transmit, count_sent};
use crate::frame::{Frame, Kind};

/// A peer that keeps to the protocol is never more than four messages ahead.
const CONTROLS_MAX: usize = 8;

/// Makes a TCP connection whose handshake is over into a channel that can move to a fast path and
/// back.
pub(crate) fn open(
    reader: Reader,
    side: Side,
    context: Rc<FastPathContext>,
    observer: Observer,
    stats: Rc<CallStats>,
) -> (impl Transmit, impl Receive) {
    let stream = reader.stream.clone();
    let output = Mutex::new(SendSide { stream: stream.clone(), fast_path: None });
    let shared = Rc::new(Shared { output, fast_path: RefCell::default(), stream });
    let (controls, inbox) = mpsc::channel(CONTROLS_MAX);
    let manager =
        TransportManager { side, shared: shared.clone(), inbox, context, observer, stats };
    let _manager = spawn(manage(manager)).abort_on_drop();
    let source = Source::Tcp(reader);
    (Sender(shared.clone()), Receiver { shared, source, draining: None, controls, _manager })
}

async fn manage(mut manager: TransportManager) {
    let outcome = match manager.side {
        Side::Caller => caller::Caller::new(&mut manager).make_offers().await,
        Side::Callee => callee::answer_offers(&mut manager).await,
    };
    if let Err(error) = outcome {
        manager.close(error).await;
    }
}

struct Sender(Rc<Shared>);

impl Transmit for Sender {
    async fn send(&mut self, batch: &mut Vec<Frame>) -> Result<(), ChannelError> {
        let output = self.0.output.lock().await;
        let Some(fast_path) = output.fast_path.clone() else {
            return output.stream.send(batch).await;
        };
        drop(output);
        count_sent(fast_path.transport, batch);
        fast_path.send(batch).await;
        Ok(())
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        // Operations that are still being cancelled would keep the connection open.
        self.0.stream.socket.shutdown();
    }
}

/// Where the next frame is received from.
enum Source {
    Tcp(Reader),
    /// A separate task reads TCP meanwhile, even while nobody takes frames. The task returns the
    /// reader when the peer abandons the fast path.
    Fast(Option<Rc<FastPath>>, Task<Result<Reader, ChannelError>>),
    Ended,
}

struct Receiver {
    shared: Rc<Shared>,
    source: Source,
    /// A lossless fast path that the peer has abandoned. It must be drained before TCP is read.
    draining: Option<Rc<FastPath>>,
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
        to.try_send(control.clone()).map_err(|_| out_of_turn())?;
    }
    Ok(control)
}

async fn await_abandon(
    mut reader: Reader,
    controls: mpsc::Sender<Control>,
) -> Result<Reader, ChannelError> {
    loop {
        let frame = reader.receive().await?;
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
            if let Some(fast_path) = &self.draining {
                match fast_path.take_remaining()? {
                    Some(frame) => return Ok(frame),
                    None => self.draining = None,
                }
            }
            match &mut self.source {
                Source::Tcp(reader) => {
                    let frame = reader.receive().await?;
                    if frame.kind != Kind::Control {
                        return Ok(frame);
                    }
                    if let Some(Control::Switch(())) = forward_control(frame, &self.controls)?
                        && let Source::Tcp(reader) = mem::replace(&mut self.source, Source::Ended)
                    {
                        let rest = spawn(await_abandon(reader, self.controls.clone()));
                        let fast_path = self.shared.fast_path.borrow().clone();
                        self.source = Source::Fast(fast_path, rest.abort_on_drop());
                    }
                }
                Source::Fast(fast_path, rest) => {
                    // TCP is polled first, so that a busy fast path cannot outlast a revocation.
                    let reader = match select(rest, next_frame(fast_path.as_deref())).await {
                        Either::Left((reader, _)) => reader,
                        Either::Right((frame, _)) => return Ok(frame),
                    };
                    let lossless = fast_path.take().filter(|fast_path| fast_path.is_lossless());
                    // After an error nothing more is received, from either channel.
                    self.source = Source::Ended;
                    self.source = Source::Tcp(reader?);
                    self.draining = lossless;
                }
                Source::Ended => return Err(ChannelError::Closed),
            }
        }
    }
}
