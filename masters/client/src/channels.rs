//! gRPC connections to masters, under mutual TLS.

use std::{collections::BTreeMap, error::Error, io, sync::Arc, time::Duration};

use cairn_security::{Guard, TlsService, TlsSession};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    runtime::Handle,
    time::timeout,
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tonic::{
    Status,
    transport::{Channel, Endpoint},
};

use crate::{
    MASTERS_MAX,
    proto::{ProbeReply, ProbeRequest, discovery_client::DiscoveryClient},
    tunnel,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A connection that is silent for twice this long is replaced. After a partition a new connection
/// works at once, whereas the old one would wait for TCP's backoff.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// Separates the leader's address from the relaying follower's, in a relayed address.
const VIA: &str = " via ";

/// The TLS server name (SNI) that marks a connection from one master to another.
pub const RAFT_SERVER_NAME: &str = "raft.cairn.invalid";

/// One end does not accept the other's credential.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct CredentialRejected(String);

fn innermost(status: &Status) -> Option<&(dyn Error + 'static)> {
    std::iter::successors(status.source(), |&error| error.source()).last()
}

/// The message of the innermost error, which is the one that an operator can act on.
pub fn cause(status: &Status) -> String {
    let message = || status.message().replace(char::is_control, "?");
    innermost(status).map_or_else(message, ToString::to_string)
}

/// Whether the call failed because of a credential, so that a retry will not help.
pub fn is_credential_error(status: &Status) -> bool {
    status.code() == tonic::Code::Unauthenticated
        || innermost(status).is_some_and(|error| error.is::<CredentialRejected>())
}

/// By address: the name of the credential that last answered there.
type ServerNames = Arc<Mutex<BTreeMap<String, String>>>;

/// The address that makes [`GrpcChannels`] reach `leader` through a tunnel at `follower`.
pub fn relayed(leader: &str, follower: &str) -> String {
    format!("{leader}{VIA}{follower}")
}

/// The leader's address and the follower's, if `address` is [`relayed`].
pub fn split_relayed(address: &str) -> Option<(&str, &str)> {
    address.split_once(VIA)
}

trait ByteStream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> ByteStream for T {}

fn timed_out(_: tokio::time::error::Elapsed) -> io::Error {
    io::ErrorKind::TimedOut.into()
}

/// Opens a TCP connection to a master.
pub async fn dial(address: &str) -> io::Result<TcpStream> {
    let stream =
        timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await.map_err(timed_out)??;
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn connect(
    guard: Guard,
    address: String,
    follower: Option<Channel>,
    servers: ServerNames,
    is_for_raft: bool,
) -> Result<TokioIo<TlsStream<Box<dyn ByteStream>>>, Box<dyn Error + Send + Sync>> {
    let mut config =
        guard.client_config(TlsService::Grpc).ok_or("this process has no credential")?;
    let mut name = TlsSession::any_server();
    if is_for_raft {
        Arc::make_mut(&mut config).enable_sni = true;
        name = RAFT_SERVER_NAME.try_into()?;
    }
    let stream: Box<dyn ByteStream> = match follower {
        Some(follower) => {
            let tunnel = tunnel::open(follower, address.clone());
            Box::new(timeout(2 * CONNECT_TIMEOUT, tunnel).await.map_err(timed_out)??)
        }
        None => Box::new(dial(&address).await?),
    };
    let handshake = async {
        let mut stream = TlsConnector::from(config).connect(name, stream).await?;
        // The client learns that the master accepted its certificate only from the master's first
        // bytes, the HTTP/2 settings.
        tokio::io::AsyncBufReadExt::fill_buf(&mut stream).await?;
        io::Result::Ok(stream)
    };
    let stream = match timeout(2 * KEEP_ALIVE, handshake).await.map_err(timed_out)? {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            return Err(CredentialRejected(cairn_security::explain_tls_error(&error)).into());
        }
        other => other?,
    };
    let server = Guard::peer_of(stream.get_ref().1);
    let result = guard.check_server(&server);
    result.map_err(|rejection| CredentialRejected(format!("the peer's credential {rejection}")))?;
    servers.lock().insert(address, server.name);
    Ok(TokioIo::new(stream))
}

/// A pool with one gRPC channel for each master's address, connected on demand.
pub struct GrpcChannels {
    guard: Guard,
    /// The guard's generation when the channels were created, and the channels by address.
    open: Mutex<(u64, BTreeMap<String, Channel>)>,
    servers: ServerNames,
    /// Raft's runtime, if these channels carry Raft's messages.
    raft: Option<Handle>,
}

impl GrpcChannels {
    pub fn new(guard: Guard) -> Self {
        Self { guard, open: Mutex::default(), servers: ServerNames::default(), raft: None }
    }

    /// The pool for a master's calls to the other masters. Both ends run these connections on
    /// Raft's thread, so call this from that thread.
    pub fn for_raft(guard: Guard) -> Self {
        Self { raft: Some(Handle::current()), ..Self::new(guard) }
    }

    /// Whether the credential of this name is the one that last answered at `address`.
    pub fn is_served_by(&self, address: &str, credential: &str) -> bool {
        self.servers.lock().get(address).is_some_and(|name| name == credential)
    }

    pub fn get(&self, address: &str) -> Result<Channel, Status> {
        let (to, follower) = match split_relayed(address) {
            Some((leader, follower)) => (leader.to_owned(), Some(self.get(follower)?)),
            None => (address.to_owned(), None),
        };
        let (generation, channels) = &mut *self.open.lock();
        // After a renewal or a revocation, both ends must authenticate again.
        let now = self.guard.generation();
        if std::mem::replace(generation, now) != now {
            channels.clear();
        }
        if let Some(channel) = channels.get(address) {
            return Ok(channel.clone());
        }
        let (guard, servers, uri) =
            (self.guard.clone(), self.servers.clone(), format!("http://{to}"));
        let (_entered, is_for_raft) = (self.raft.as_ref().map(Handle::enter), self.raft.is_some());
        let connector = tower::service_fn(move |_| {
            connect(guard.clone(), to.clone(), follower.clone(), servers.clone(), is_for_raft)
        });
        let channel = Endpoint::from_shared(uri)
            .map_err(|error| Status::from_error(error.into()))?
            .http2_keep_alive_interval(KEEP_ALIVE)
            .keep_alive_timeout(KEEP_ALIVE)
            .keep_alive_while_idle(true)
            .connect_with_connector_lazy(connector);
        if channels.len() >= 4 * MASTERS_MAX {
            channels.clear();
        }
        channels.insert(address.to_owned(), channel.clone());
        Ok(channel)
    }

    /// Asks a master for its state in the Raft group.
    pub async fn try_probe(&self, address: &str, max_wait: Duration) -> Result<ProbeReply, Status> {
        let ask = async { DiscoveryClient::new(self.get(address)?).probe(ProbeRequest {}).await };
        let reply = timeout(max_wait, ask).await.map_err(|_| Status::unavailable("no answer"))?;
        reply.map(tonic::Response::into_inner)
    }

    /// Like [`Self::try_probe`], with the error as text for an operator.
    pub async fn probe(&self, address: &str, max_wait: Duration) -> Result<ProbeReply, String> {
        self.try_probe(address, max_wait).await.map_err(|status| cause(&status))
    }
}
