//! A connection to another process: TCP, and optionally a fast path of RDMA or shared memory.
//!
//! Each direction moves to the fast path with a `Switch` over TCP. When the fast path fails, each
//! end says how many frames it took from it, and the other sends the rest again over TCP. So frames
//! arrive once and in order across any number of moves, and links and sessions need not resend any.

mod caller;
pub(crate) mod control;
pub(crate) mod lane;
mod means;
mod probe;
mod steward;
mod tour;
mod verdict;

use std::cell::RefCell;
use std::pin::pin;
use std::rc::Rc;

use cairn_reactor::sync::{Mutex, mpsc};
use cairn_reactor::{Task, spawn};
use control::Control;
use futures_util::future::{Either, select};
use lane::Lane;
pub(crate) use means::Means;
pub(crate) use probe::Vitals;
pub(crate) use steward::Side;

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
pub(crate) struct Twin {
    pub(crate) reader: Reader,
    pub(crate) side: Side,
    pub(crate) means: Rc<Means>,
    pub(crate) observer: Observer,
    pub(crate) vitals: Rc<Vitals>,
}

struct Shared {
    /// The holder of this lock may write to TCP, or queue frames on the fast path.
    outlet: Mutex<Outlet>,
    lane: RefCell<Option<Rc<Lane>>>,
}

/// Where frames are sent: the fast path once this end has switched, and otherwise TCP.
struct Outlet {
    stream: Stream,
    lane: Option<Rc<Lane>>,
}

impl Channel for Twin {
    fn split(self) -> (impl Transmit, impl Receive) {
        let stream = self.reader.stream().clone();
        let outlet = Mutex::new(Outlet { stream: stream.clone(), lane: None });
        let shared = Rc::new(Shared { outlet, lane: RefCell::default() });
        let (controls, inbox) = mpsc::channel(CONTROLS_MAX);
        let steward = steward::Steward {
            side: self.side,
            shared: shared.clone(),
            inbox,
            means: self.means,
            observer: self.observer,
            vitals: self.vitals,
            stream: stream.clone(),
        };
        let receiver = Receiver {
            shared: shared.clone(),
            source: Source::Tcp(self.reader),
            controls,
            _steward: spawn(steward.run()).abort_on_drop(),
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
        let outlet = self.shared.outlet.lock().await;
        let Some(lane) = outlet.lane.clone() else { return tcp::send(&outlet.stream, batch).await };
        drop(outlet);
        METRICS.traffic(lane.transport).count(batch);
        lane.send(batch).await;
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
    Lane(Option<Rc<Lane>>, Task<Result<Reader, ChannelError>>),
    /// The peer has abandoned a lossless fast path, which must be drained before TCP is read.
    Remains(Rc<Lane>, Reader),
    Ended,
}

struct Receiver {
    shared: Rc<Shared>,
    source: Source,
    controls: mpsc::Sender<Control>,
    _steward: Task<()>,
}

/// Passes a control message to the transport manager, and returns it.
fn pass_on(frame: Frame, to: &mpsc::Sender<Control>) -> Result<Option<Control>, ChannelError> {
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
        if let Some(Control::Abandon(_)) = pass_on(frame, &controls)? {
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
                    if let Some(Control::Switch(())) = pass_on(frame, &self.controls)?
                        && let Source::Tcp(reader) =
                            std::mem::replace(&mut self.source, Source::Ended)
                    {
                        let rest = spawn(await_abandon(reader, self.controls.clone()));
                        let lane = self.shared.lane.borrow().clone();
                        self.source = Source::Lane(lane, rest.abort_on_drop());
                    }
                }
                Source::Lane(lane, rest) => {
                    // TCP is polled first, so that a busy fast path cannot outlast a revocation.
                    let reader = match select(rest, pin!(lane::next_frame(lane.as_deref()))).await {
                        Either::Left((reader, _)) => reader,
                        Either::Right((frame, _)) => return Ok(frame),
                    };
                    let lossless = lane.take().filter(|lane| lane.is_lossless());
                    self.source = Source::Ended;
                    self.source = match lossless {
                        Some(lane) => Source::Remains(lane, reader?),
                        None => Source::Tcp(reader?),
                    };
                }
                Source::Remains(lane, _) => {
                    if let Some(frame) = lane.take_remaining()? {
                        return Ok(frame);
                    }
                    if let Source::Remains(_, reader) =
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
