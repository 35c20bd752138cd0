//! Frames over a kernel TCP connection.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use cairn_reactor::{Task, net, spawn, timeout};
use cairn_security::{Guard, Principal, Role};
use futures_util::future::{Either, select};

use super::codec::{HEADER_BYTES, Header};
use super::protected::{self, AnnouncedFrame, Decoder, Encoder, Keys, Verifier};
use super::{ChannelError, count_sent};
use crate::Transport;
use crate::frame::Frame;
use crate::metrics::METRICS;

const ALT_ADDRESS_AFTER: Duration = Duration::from_millis(100);

/// The sending side of a connection whose handshake is over.
pub(crate) struct Stream {
    pub(crate) socket: net::Stream,
    /// The keys for the connection's other channels, if its frames are protected.
    pub(crate) keys: Option<Keys>,
    encoder: RefCell<Encoder>,
    pub(crate) peer_is_node: bool,
    /// Ends the connection if the peer's credential is revoked.
    _revocation_watch: Option<Task<()>>,
}

impl Stream {
    /// Sends and empties `batch`. Only one task may send at a time.
    pub(crate) async fn send(&self, batch: &mut Vec<Frame>) -> Result<(), ChannelError> {
        METRICS.copied.tcp.inc_by(count_sent(Transport::Tcp, batch));
        let bytes = self.encoder.borrow_mut().encode(batch);
        Ok(self.socket.send_all(bytes).await?)
    }
}

/// The receiving side of a connection whose handshake is over.
pub(crate) struct Reader {
    bytes: net::Reader,
    decoder: Decoder,
    pub(crate) stream: Rc<Stream>,
}

impl Reader {
    /// `peer` is `None` if this process does not authenticate its peers.
    pub(crate) fn new(
        mut bytes: net::Reader,
        guard: &Guard,
        peer: Option<&Principal>,
        keys: Option<Keys>,
    ) -> Self {
        bytes.stay_on_thread();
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
        let stream = Stream {
            socket: bytes.stream().clone(),
            encoder: RefCell::new(Encoder::new(keys.as_ref(), protected::TCP)),
            keys,
            peer_is_node: peer.is_none_or(|peer| peer.role == Role::Node),
            _revocation_watch: revocation_watch,
        };
        Self { bytes, decoder, stream: Rc::new(stream) }
    }

    pub(crate) async fn receive(&mut self) -> Result<Frame, ChannelError> {
        let Reader { bytes: reader, decoder, .. } = self;
        // A record is never shorter than a header, so this suits every format.
        match reader.peek(HEADER_BYTES).await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(ChannelError::Closed);
            }
            other => other?,
        };
        let AnnouncedFrame { mut frame, body_bytes, check } = match decoder {
            Decoder::Protected(verifier) => {
                let bytes =
                    protected::record_bytes(reader.buffered(), protected::RECORD_BYTES_MAX)?;
                let announced = decode_record(verifier, reader.peek(bytes).await?)?;
                reader.consume(bytes);
                announced
            }
            Decoder::Plain | Decoder::V1(_) => {
                let header = Header::parse(reader.buffered())?;
                let announced =
                    AnnouncedFrame::plain(header, reader.peek(header.prefix_bytes()).await?)?;
                reader.consume(header.prefix_bytes());
                announced
            }
        };
        if body_bytes > 0 {
            frame.body = reader.read_buf(body_bytes).await?.into();
            METRICS.copied.tcp.inc_by(body_bytes as u64);
        }
        decoder.finish(frame, check)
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

/// `record` is no longer than [`protected::RECORD_BYTES_MAX`].
pub(crate) fn decode_record(
    verifier: &mut Verifier,
    record: &[u8],
) -> Result<AnnouncedFrame, ChannelError> {
    let copy = &mut [0; protected::RECORD_BYTES_MAX][..record.len()];
    copy.copy_from_slice(record);
    Ok(AnnouncedFrame::parse(verifier.decrypt_record(copy)?)?.0)
}
