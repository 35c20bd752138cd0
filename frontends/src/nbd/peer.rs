//! Identifies a connection's client, and whether it may reconnect.
//!
//! NBD has no sessions: a client that reconnects sends the same handshake as a new one, and QEMU
//! checks only the read-only flag in the reply. So a client is identified by its process where the
//! kernel reports one, and otherwise by its host.

use std::net::TcpStream;

use cairn_protocol::{pb::VolumeUser, users::LOCAL_HOST_PREFIX};
use cairn_reactor::{net::DetachedStream, remote::oneshot};
use cairn_security::Principal;

use super::plaintext::socket_owner;
use crate::process;

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CloseReason {
    /// The client never learned that it had the export.
    Unused,
    /// With `NBD_CMD_DISC`.
    Disconnected,
    /// Without `NBD_CMD_DISC`: by the client, by the network, or after a protocol error.
    Closed,
    /// The gateway or its kernel gave up waiting for the client.
    TimedOut,
}

/// A connection's client.
#[derive(Clone)]
pub struct Peer {
    pub user: VolumeUser,
    pub stream: DetachedStream,
    /// Whether the client may reconnect by itself even after it has closed the connection.
    pub reconnects: bool,
}

/// The extensions that a client negotiated, which are the only hint at what program it is.
#[derive(Clone, Copy)]
pub struct Extensions {
    /// Linux's client is the one that lacks structured replies.
    pub structured: bool,
    /// QEMU always selects `base:allocation`.
    pub allocation: bool,
}

impl Peer {
    pub async fn identify(
        gateway: &str,
        stream: DetachedStream,
        client: Option<&Principal>,
        Extensions { structured, allocation }: Extensions,
    ) -> Self {
        let address = stream.clone().attach().peer_addr().map(|peer| peer.ip().to_canonical());
        let host = match (client, address) {
            (Some(client), _) => client.name.clone(),
            (None, Some(address)) if !address.is_loopback() => address.to_string(),
            (None, _) => format!("{LOCAL_HOST_PREFIX}{gateway}"),
        };
        let pid = match address {
            None => stream.clone().into_descriptor().ok().and_then(process::unix_peer),
            Some(_) => tcp_peer(stream.clone()).await,
        };
        let user = process::volume_user(host, pid);
        // The client of `cairn export nbd` is the kernel, which this process reconnects. A client
        // without a visible process may be a kernel that `nbd-client -persist` reconnects.
        let reconnects =
            allocation || pid == Some(std::process::id()) || (user.pid == 0 && !structured);
        Self { user, stream, reconnects }
    }
}

async fn tcp_peer(stream: DetachedStream) -> Option<u32> {
    let own = TcpStream::from(stream.into_descriptor().ok()?);
    let owner = socket_owner(own.peer_addr().ok()?, own.local_addr().ok()?).ok()??;
    let (found, pid) = oneshot::channel();
    let search = move || found.send(process::process_with_socket(owner.uid, owner.inode)).ok();
    std::thread::Builder::new().spawn(search).ok()?;
    pid.await.ok()?
}
