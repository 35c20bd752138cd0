//! Tunnels to the leader through a follower, for a caller that is cut off only from the leader.

use std::io;

use futures_util::{Stream, StreamExt, stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream};
use tonic::{Streaming, transport::Channel};

use crate::proto::{TunnelPiece, relay_client::RelayClient};

/// Marks a call that comes through a tunnel.
pub const HEADER: &str = "cairn-relayed";
/// The most bytes in one message.
pub const PIECE_BYTES: usize = 16 << 10;

/// What `reader` yields, as messages.
pub fn pieces(reader: impl AsyncRead + Unpin) -> impl Stream<Item = TunnelPiece> {
    stream::unfold(reader, |mut reader| async move {
        let mut bytes = vec![0; PIECE_BYTES];
        let length = reader.read(&mut bytes).await.ok().filter(|&length| length > 0)?;
        bytes.truncate(length);
        Some((TunnelPiece { leader: String::new(), bytes }, reader))
    })
}

/// Writes the bytes of `pieces` until either side ends.
pub async fn write_out(mut pieces: Streaming<TunnelPiece>, mut writer: impl AsyncWrite + Unpin) {
    while let Ok(Some(piece)) = pieces.message().await {
        if writer.write_all(&piece.bytes).await.is_err() {
            break;
        }
    }
    writer.shutdown().await.ok();
}

/// Opens a tunnel to `leader` through the master that `follower` is connected to.
pub async fn open(follower: Channel, leader: String) -> io::Result<DuplexStream> {
    let (near, far) = tokio::io::duplex(PIECE_BYTES);
    let (reader, writer) = tokio::io::split(far);
    let sent = stream::iter([TunnelPiece { leader, bytes: Vec::new() }]).chain(pieces(reader));
    let received = RelayClient::new(follower).tunnel(sent).await.map_err(io::Error::other)?;
    tokio::spawn(write_out(received.into_inner(), writer));
    Ok(near)
}
