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
use super::codec::{HEADER_BYTES, Header};
use super::handshake::{Greeting, GreetingExtension, HandshakeError};
use super::handshake_stream::HandshakeStream;
use super::protected::{self, AnnouncedFrame, BodyCheck, Decoder, Encoder, Keys, Verifier};
use crate::frame::Frame;
use crate::metrics::METRICS;
use crate::{FabricNode, Transport};

const ALT_ADDRESS_AFTER: Duration = Duration::from_millis(100);

/// The sending side of a connection whose handshake is over. Clones share it.
#[derive(Clone)]
pub(crate) struct Stream(Rc<Shared>);

struct Shared {
    socket: net::Stream,
    keys: Option<Keys>,
    encoder: RefCell<Encoder>,
    peer_is_node: bool,
    /// Ends the connection if the peer's credential is revoked.
    _revocation_watch: Option<Task<()>>,
}

impl Stream {
    pub(crate) fn shutdown(&self) {
        self.0.socket.shutdown();
    }

    pub(crate) fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.socket.peer_addr()
    }

    /// The keys for the connection's other channels, if its frames are protected.
    pub(crate) fn keys(&self) -> Option<&Keys> {
        self.0.keys.as_ref()
    }

    pub(crate) fn peer_is_node(&self) -> bool {
        self.0.peer_is_node
    }
}

/// The receiving side of a connection whose handshake is over.
pub(crate) struct Reader {
    bytes: net::Reader,
    decoder: Decoder,
    stream: Stream,
}

impl Reader {
    /// `peer` is `None` if this process does not authenticate its peers.
    pub(crate) fn new(
        bytes: net::Reader,
        guard: &Guard,
        peer: Option<&Principal>,
        keys: Option<Keys>,
    ) -> Self {
        let revocation_watch = peer.map(|peer| {
            let (guard, id, socket) = (guard.clone(), peer.id, bytes.stream().clone());
            let watch = async move {
                guard.until_revoked(id).await;
                tracing::warn!(%id, "closing a connection whose credential has been revoked");
                socket.shutdown();
            };
            spawn(watch).abort_on_drop()
        });
        let decoder = Decoder::new(keys.as_ref(), protected::TCP);
        let shared = Shared {
            socket: bytes.stream().clone(),
            encoder: RefCell::new(Encoder::new(keys.as_ref(), protected::TCP)),
            keys,
            peer_is_node: peer.is_none_or(|peer| peer.role == Role::Node),
            _revocation_watch: revocation_watch,
        };
        Self { bytes, decoder, stream: Stream(Rc::new(shared)) }
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }
}

/// Connects to `address`. If that fails or is slow, it also tries the node's other port.
pub(crate) async fn dial(
    address: SocketAddr,
    alt_address: Option<SocketAddr>,
) -> io::Result<net::Stream> {
    let mut direct = pin!(net::Stream::connect_tcp(address));
    let Some(alt_address) = alt_address else { return direct.await };
    let alternate = pin!(net::Stream::connect_tcp(alt_address));
    match timeout(ALT_ADDRESS_AFTER, &mut direct).await {
        Ok(Ok(stream)) => Ok(stream),
        Ok(Err(error)) => alternate.await.map_err(|_| error),
        Err(_) => match select(direct, alternate).await {
            Either::Left((Ok(stream), _)) | Either::Right((Ok(stream), _)) => Ok(stream),
            Either::Left((Err(error), alternate)) => alternate.await.map_err(|_| error),
            Either::Right((Err(_), direct)) => direct.await,
        },
    }
}

/// Runs the caller's handshake over a new connection. Also returns the connection's version.
pub(crate) async fn greet(
    stream: net::Stream,
    to: Endpoint,
    node: &FabricNode,
    extension: &GreetingExtension,
) -> Result<(Reader, Level), ChannelError> {
    let reader = net::Reader::new(&stream);
    let config = node.config();
    let offer = Greeting::new(node.cluster(), to.thread, config.versions());
    let mut handshake = HandshakeStream::open(reader, &config.guard, true).await?;
    offer.send(&mut handshake, extension.clone(), config).await?;
    let (answer, callee) = Greeting::receive(&mut handshake).await?;
    let version = offer.check_answer(&answer)?;
    let peer = handshake.peer(&config.guard, &callee)?;
    if let Some(Err(rejection)) = peer.as_ref().map(|peer| config.guard.check_server(peer)) {
        return Err(HandshakeError::Tls(format!("the peer's credential {rejection}")).into());
    }
    node.set_alt_address(to.address, callee.alt_address.parse().ok());
    let keys = handshake.keys(config, &callee, version);
    Ok((Reader::new(handshake.reader, &config.guard, peer.as_ref(), keys), version))
}

/// Sends and empties `batch`. Only one task may send at a time.
pub(crate) async fn send(stream: &Stream, batch: &mut Vec<Frame>) -> Result<(), ChannelError> {
    METRICS.copied.tcp.inc_by(METRICS.traffic(Transport::Tcp).count(batch));
    let bytes = stream.0.encoder.borrow_mut().encode(batch);
    Ok(stream.0.socket.send_all(bytes).await?)
}

pub(crate) async fn receive(reader: &mut Reader) -> Result<Frame, ChannelError> {
    let Reader { bytes: reader, decoder, .. } = reader;
    // A record is never shorter than a header, so this suits every format.
    match reader.peek(HEADER_BYTES).await {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            return Err(ChannelError::Closed);
        }
        other => other?,
    };
    let AnnouncedFrame { mut frame, body_bytes, check } = match decoder {
        Decoder::Protected(verifier) => {
            let bytes = protected::record_bytes(reader.buffered(), protected::RECORD_BYTES_MAX)?;
            let announced = decode_record(verifier, reader.peek(bytes).await?)?;
            reader.consume(bytes);
            announced
        }
        Decoder::Plain | Decoder::V1(_) => {
            let header = Header::parse(&reader.buffered()[..HEADER_BYTES])?;
            let frame = header.verify(reader.peek(header.prefix_bytes()).await?)?;
            reader.consume(header.prefix_bytes());
            AnnouncedFrame {
                frame,
                body_bytes: header.body_bytes(),
                check: BodyCheck::Checksum(header),
            }
        }
    };
    if body_bytes > 0 {
        frame.body = reader.read_buf(body_bytes).await?.into();
        METRICS.copied.tcp.inc_by(body_bytes as u64);
    }
    decoder.finish(frame, check)
}

/// `record` is no longer than [`protected::RECORD_BYTES_MAX`].
pub(crate) fn decode_record(
    verifier: &mut Verifier,
    record: &[u8],
) -> Result<AnnouncedFrame, ChannelError> {
    let copy = &mut [0; protected::RECORD_BYTES_MAX][..record.len()];
    copy.copy_from_slice(record);
    Ok(AnnouncedFrame::parse(verifier.decrypt_record(copy)?)?.0)
}
