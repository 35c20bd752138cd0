//! What a gateway passes to the program that replaces it.
//!
//! Other releases read these messages, so a field keeps its tag and its meaning.

use std::os::fd::OwnedFd;

use cairn_client::{SavedVolume, Volume};
use cairn_protocol::pb::VolumeUser;
use cairn_security::SavedRecordLayer;

use super::request::ExportParams;

/// A gateway's saved state and sockets, which a reload passes to the next program.
#[derive(Default)]
pub struct SuspendedGateway {
    pub state: SavedGateway,
    /// One for each of the state's connections, in their order.
    pub sockets: Vec<OwnedFd>,
}

/// A gateway's volumes and connections. It holds the keys of TLS connections, and must reach
/// neither a file nor a log.
#[derive(prost::Message)]
pub struct SavedGateway {
    /// A volume that no connection uses is to be detached.
    #[prost(message, repeated, tag = "1")]
    pub(super) volumes: Vec<SavedVolume>,
    #[prost(message, repeated, tag = "2")]
    pub(super) connections: Vec<SavedConnection>,
    #[prost(message, repeated, tag = "3")]
    pub(super) timed_out: Vec<TimedOutClient>,
}

impl SavedGateway {
    /// Adds a volume, and the clients whose connections to it have timed out.
    pub(super) fn add_volume(&mut self, volume: &Volume, timed_out: &[VolumeUser]) {
        self.volumes.push(volume.save());
        let client = |user| TimedOutClient { volume: volume.id().0, user };
        self.timed_out.extend(timed_out.iter().cloned().map(client));
    }
}

/// A client whose connection timed out, and for which a volume stays attached.
#[derive(prost::Message)]
pub struct TimedOutClient {
    #[prost(uint64, tag = "1")]
    pub volume: u64,
    #[prost(message, required, tag = "2")]
    pub user: VolumeUser,
}

/// One connection, without its socket.
#[derive(prost::Message)]
pub struct SavedConnection {
    #[prost(message, required, tag = "1")]
    pub stream: SavedStream,
    #[prost(oneof = "Phase", tags = "2, 3")]
    pub phase: Option<Phase>,
}

/// The NBD phase that a connection is in, with that phase's state.
#[derive(prost::Oneof)]
pub enum Phase {
    #[prost(message, tag = "2")]
    Handshake(HandshakeState),
    #[prost(message, tag = "3")]
    Transmission(SavedTransmission),
}

/// A connection's buffered bytes and its TLS state.
#[derive(prost::Message)]
pub struct SavedStream {
    /// `unread` and `unsent` are in wire format.
    #[prost(bytes = "vec", tag = "1")]
    pub unread: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub unsent: Vec<u8>,
    #[prost(message, optional, tag = "3")]
    pub tls: Option<SavedRecordLayer>,
    /// Decrypted bytes, which come before `unread`.
    #[prost(bytes = "vec", tag = "4")]
    pub decrypted: Vec<u8>,
    /// Whether the client has closed TLS.
    #[prost(bool, tag = "5")]
    pub tls_ended: bool,
}

/// How far a handshake has come since the greeting.
#[derive(prost::Message)]
pub struct HandshakeState {
    #[prost(uint32, optional, tag = "1")]
    pub client_flags: Option<u32>,
    #[prost(bool, tag = "2")]
    pub structured: bool,
    /// The export for which `base:allocation` was selected.
    #[prost(bytes = "vec", optional, tag = "3")]
    pub allocation: Option<Vec<u8>>,
    /// The option that is being received or answered.
    #[prost(uint32, tag = "4")]
    pub option: u32,
    /// The length of its data, while that is still to be read.
    #[prost(uint32, optional, tag = "5")]
    pub option_bytes: Option<u32>,
}

/// The state of a connection that is past its handshake.
#[derive(prost::Message)]
pub struct SavedTransmission {
    /// An index into the gateway's volumes.
    #[prost(uint32, tag = "1")]
    pub volume: u32,
    #[prost(message, required, tag = "2")]
    pub params: ExportParams,
    #[prost(message, required, tag = "3")]
    pub backlog: SavedBacklog,
}

/// Requests that have been taken from the stream, and are still to be carried out.
#[derive(prost::Message)]
pub struct SavedBacklog {
    /// Whole requests, the oldest first.
    #[prost(message, repeated, tag = "1")]
    pub unanswered: Vec<SavedRequest>,
    /// The request that follows `unanswered`. Its payload is still in the stream.
    #[prost(message, optional, tag = "2")]
    pub receiving: Option<SavedRequest>,
    /// How much of that payload has been discarded, since the request is refused.
    #[prost(uint64, tag = "3")]
    pub skipped_bytes: u64,
}

/// A request that the next program must carry out.
#[derive(prost::Message)]
pub struct SavedRequest {
    /// As on the wire.
    #[prost(bytes = "vec", tag = "1")]
    pub header: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub payload: Vec<u8>,
}
