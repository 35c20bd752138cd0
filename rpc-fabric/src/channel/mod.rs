//! The transports beneath links and sessions.
//!
//! A channel is a [`Transmit`] and a [`Receive`]. It carries frames both ways, intact and in order,
//! until it fails or either half is dropped.

pub(crate) mod codec;
pub(crate) mod control;
pub(crate) mod fast_path;
pub(crate) mod memory;
pub(crate) mod protected;
pub(crate) mod relay;
mod ring;
pub(crate) mod tcp;

use std::convert::Infallible;
use std::io;
use std::pin::pin;

use cairn_protocol::{ClusterId, Level, Levels};
use cairn_reactor::spawn;
use futures_util::future::select;

use crate::Transport;
use crate::frame::Frame;
use crate::metrics::METRICS;

/// A batch ends with the frame that takes it past this size. A call that is not yet in a batch can
/// still be cancelled.
pub(crate) const BATCH_BYTES: usize = 2 << 20;

/// Which end of a connection this is. The caller opened it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Caller,
    Callee,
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
    Handshake(#[from] HandshakeError),
}

impl ChannelError {
    pub(crate) fn bad_frame(fault: &'static str) -> Self {
        METRICS.bad_frames.inc();
        Self::BadFrame(fault)
    }

    pub(crate) fn cut_short() -> Self {
        Self::bad_frame("is cut short")
    }

    pub(crate) fn forged() -> Self {
        METRICS.forged_frames.inc();
        Self::bad_frame("was forged, changed or replayed on its way")
    }

    fn not_agreed() -> Self {
        Self::bad_frame("is protected in a way that was not agreed")
    }
}

/// Why a handshake failed, or a connection's version is no longer accepted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum HandshakeError {
    #[error("the peer does not speak Cairn's fabric protocol; check the address")]
    NotCairn,
    #[error("the peer accepts {theirs} and this process {ours}; upgrade the older one")]
    Version { ours: Levels, theirs: Levels },
    #[error("the peer supports no level above {0}, and the cluster has been upgraded; upgrade it")]
    Obsolete(Level),
    #[error("the peer belongs to cluster {theirs}, not to {ours}; check its list of masters")]
    Cluster { ours: ClusterId, theirs: ClusterId },
    #[error("the node called has no thread {0}")]
    Thread(u16),
    #[error("the node called has reached its limit of connections")]
    Full,
    #[error("the caller's credential has been revoked; issue a new one")]
    Revoked,
    #[error("{0}")]
    Tls(String),
    #[error("the peer refused the connection for a reason unknown to this release ({0})")]
    Unknown(u16),
}

/// Counts a batch that is about to be sent, and returns the total length of its bodies.
pub(crate) fn count_sent(transport: Transport, batch: &[Frame]) -> u64 {
    let traffic = METRICS.traffic(transport);
    let bytes = batch.iter().map(|frame| frame.body.len() as u64).sum();
    traffic.batches.inc();
    traffic.frames.inc_by(batch.len() as u64);
    traffic.body_bytes.inc_by(bytes);
    bytes
}

/// The result of a loop that runs until its channel fails.
pub(crate) type Ended = Result<Infallible, ChannelError>;

/// Runs both directions of a channel until one fails. Sending is a separate task, so that the tasks
/// which a received frame wakes can add to the batch before it is sent.
pub(crate) async fn duplex(
    receiving: impl Future<Output = Ended>,
    sending: impl Future<Output = Ended> + 'static,
) -> Ended {
    select(pin!(receiving), spawn(sending).abort_on_drop()).await.factor_first().0
}
