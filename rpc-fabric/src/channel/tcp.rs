//! Frames over a kernel TCP connection.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use cairn_protocol::{Endpoint, Level};
use cairn_reactor::{Task, net, spawn, timeout};
use cairn_security::{Guard, Principal, Role};
use futures_util::future::{Either, select};

use super::ChannelError;
use super::codec::{self, HEADER_BYTES, Header};
use super::handshake::{Greeting, Introduction, Mismatch};
use super::parley::Parley;
use super::sealed::{self, Keys, Opener, Sealer};
use crate::frame::Frame;
use crate::metrics::METRICS;
use crate::{FabricNode, Transport};

const DETOUR_AFTER: Duration = Duration::from_millis(100);

/// The sending side of a connection whose handshake is over. Clones share it.
#[derive(Clone)]
pub(crate) struct Stream(Rc<Shared>);

struct Shared {
    socket: net::Stream,
    sealing: Option<(Keys, RefCell<Box<Sealer>>)>,
    peer_is_node: bool,
    /// Ends the connection if the peer's credential is revoked.
    _sentry: Option<Task<()>>,
}

impl Stream {
    pub(crate) fn shutdown(&self) {
        self.0.socket.shutdown();
    }

    pub(crate) fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.socket.peer_addr()
    }

    /// For the connection's other channels, if its frames are sealed.
    pub(crate) fn keys(&self) -> Option<Keys> {
        self.0.sealing.as_ref().map(|(keys, _)| keys.clone())
    }

    pub(crate) fn peer_is_node(&self) -> bool {
        self.0.peer_is_node
    }
}

/// The receiving side.
pub(crate) struct Reader {
    bytes: net::Reader,
    opener: Option<Box<Opener>>,
    stream: Stream,
}

impl Reader {
    /// `peer` is absent in a process that checks nobody.
    pub(crate) fn new(
        bytes: net::Reader,
        guard: &Guard,
        peer: Option<&Principal>,
        keys: Option<Keys>,
    ) -> Self {
        let sentry = peer.map(|peer| {
            let (guard, id, socket) = (guard.clone(), peer.id, bytes.stream().clone());
            let watch = async move {
                guard.until_revoked(id).await;
                tracing::warn!(%id, "closing a connection whose credential has been revoked");
                socket.shutdown();
            };
            spawn(watch).abort_on_drop()
        });
        let opener = keys.as_ref().map(|keys| keys.opener(sealed::TCP));
        let shared = Shared {
            socket: bytes.stream().clone(),
            sealing: keys.map(|keys| (keys.clone(), RefCell::new(keys.sealer(sealed::TCP)))),
            peer_is_node: peer.is_none_or(|peer| peer.role == Role::Node),
            _sentry: sentry,
        };
        Self { bytes, opener, stream: Stream(Rc::new(shared)) }
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }
}

/// Connects to the advertised address or, if that is not prompt, to the node's other port.
async fn dial(advertised: SocketAddr, detour: Option<SocketAddr>) -> io::Result<net::Stream> {
    let mut direct = pin!(net::Stream::connect_tcp(advertised));
    let Some(detour) = detour else { return direct.await };
    let around = pin!(net::Stream::connect_tcp(detour));
    match timeout(DETOUR_AFTER, &mut direct).await {
        Ok(Ok(stream)) => Ok(stream),
        Ok(Err(error)) => around.await.map_err(|_| error),
        Err(_) => match select(direct, around).await {
            Either::Left((Ok(stream), _)) | Either::Right((Ok(stream), _)) => Ok(stream),
            Either::Left((Err(error), around)) => around.await.map_err(|_| error),
            Either::Right((Err(_), direct)) => direct.await,
        },
    }
}

/// Connects, and shakes hands. Also returns the connection's version.
pub(crate) async fn connect(
    to: Endpoint,
    node: &FabricNode,
    introduction: &Introduction,
) -> Result<(Reader, Level), ChannelError> {
    let reader = net::Reader::new(&dial(to.address, node.detour_to(to.address)).await?);
    let config = node.config();
    let offer = Greeting::new(node.cluster(), to.thread, config.versions());
    let mut parley = Parley::open(reader, &config.guard, true).await?;
    offer.send(&mut parley, introduction.clone(), config).await?;
    let (answer, callee) = Greeting::receive(&mut parley).await?;
    let version = offer.check_answer(&answer)?;
    let peer = parley.peer(&config.guard, &callee)?;
    if let Some(Err(distrust)) = peer.as_ref().map(|peer| config.guard.check_server(peer)) {
        return Err(Mismatch::Tls(format!("the peer's credential {distrust}")).into());
    }
    node.learn_detour(to.address, callee.detour.parse().ok());
    let keys = parley.keys(config.protection, &callee);
    Ok((Reader::new(parley.reader, &config.guard, peer.as_ref(), keys), version))
}

/// Sends and empties `batch`. Only one task may send at a time.
pub(crate) async fn send(stream: &Stream, batch: &mut Vec<Frame>) -> Result<(), ChannelError> {
    METRICS.copied.tcp.inc_by(METRICS.traffic(Transport::Tcp).count(batch));
    batch.iter_mut().for_each(Frame::lay_out);
    if let Some((_, sealer)) = &stream.0.sealing {
        batch.iter_mut().for_each(|frame| *frame = sealer.borrow_mut().seal(frame));
    }
    Ok(stream.0.socket.send_all(codec::encode(batch)).await?)
}

pub(crate) async fn receive(reader: &mut Reader) -> Result<Frame, ChannelError> {
    let Reader { bytes: reader, opener, .. } = reader;
    let header = match reader.peek(HEADER_BYTES).await {
        Ok(bytes) => Header::parse(bytes)?,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            return Err(ChannelError::Closed);
        }
        Err(error) => return Err(error.into()),
    };
    let mut frame = header.open(reader.peek(header.prefix_bytes()).await?)?;
    reader.consume(header.prefix_bytes());
    if header.body_bytes() > 0 {
        let body = reader.read_buf(header.body_bytes()).await?;
        header.check_body(&body)?;
        METRICS.copied.tcp.inc_by(body.len() as u64);
        frame.body = body.into();
    }
    sealed::open(opener.as_deref_mut(), frame)
}
