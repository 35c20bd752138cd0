//! The transports beneath links and sessions.

pub(crate) mod codec;
pub(crate) mod handshake;
pub(crate) mod handshake_stream;
pub(crate) mod memory;
pub(crate) mod protected;
pub(crate) mod tcp;

use std::io;
use std::pin::pin;

use cairn_reactor::spawn;
use futures_util::future::select;

use crate::frame::Frame;

/// A batch ends with the frame that takes it past this size. A call that is not yet in a batch can
/// still be cancelled.
pub(crate) const BATCH_BYTES: usize = 2 << 20;

/// Carries frames both ways, intact and in order, until it fails or either half is dropped.
pub(crate) trait Channel: 'static {
    fn split(self) -> (impl Transmit, impl Receive);
}

/// The sending half of a channel.
pub(crate) trait Transmit: 'static {
    /// Sends and empties `batch`. It waits while the peer is behind.
    async fn send(&mut self, batch: &mut Vec<Frame>) -> Result<(), ChannelError>;
}

/// The receiving half of a channel.
pub(crate) trait Receive {
    async fn receive(&mut self) -> Result<Frame, ChannelError>;
}

/// Why a channel could not be opened, or ended.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ChannelError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("the peer closed the connection")]
    Closed,
    #[error("the peer does not answer")]
    Silent,
    #[error("the peer does not read its replies")]
    RepliesUnread,
    #[error("the peer sent a frame that {0}")]
    BadFrame(&'static str),
    #[error(transparent)]
    Handshake(#[from] handshake::HandshakeError),
}

impl ChannelError {
    pub(crate) fn bad_frame(fault: &'static str) -> Self {
        crate::metrics::METRICS.bad_frames.inc();
        Self::BadFrame(fault)
    }
}

/// Runs both directions of a channel until one fails. Sending is a separate task, so that the tasks
/// which a received frame wakes can add to the batch before it is sent.
pub(crate) async fn duplex(
    receiving: impl Future<Output = ChannelError>,
    sending: impl Future<Output = ChannelError> + 'static,
) -> ChannelError {
    select(pin!(receiving), spawn(sending).abort_on_drop()).await.factor_first().0
}
