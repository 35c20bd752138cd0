//! Accepts connections on a master's port: TLS, roles, and the limits on connections and calls.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant, SystemTime},
};

use cairn_masters_client::RAFT_SERVER_NAME;
use cairn_security::{
    CredentialId, CredentialQuota, Guard, Principal, QuotaPermit, Role, TlsService,
};
use futures_util::{StreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinHandle,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::{
    Status,
    body::Body,
    codegen::{BoxFuture, http},
    server::NamedService,
    transport::server::Connected,
};
use tower::ServiceExt;

use crate::{metrics, store::SharedState};

/// One more handshake aborts the oldest, so that silent peers cannot keep others out.
const HANDSHAKES_MAX: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Connection limits: for a node's credential, which many nodes may share; for any other
/// credential; for all client and read-only credentials together; and for a revoked credential,
/// which connects only to be told that it is revoked.
const NODE_CONNECTIONS_MAX: usize = 8192;
const CREDENTIAL_CONNECTIONS_MAX: usize = 1024;
const CLIENT_CONNECTIONS_MAX: usize = 16_384;
const REVOKED_CONNECTIONS_MAX: usize = 4;
/// Calls in progress, for a client's or read-only credential.
const CALLS_MAX: usize = 512;
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// The authenticated peer of a connection.
#[derive(Clone)]
pub struct Caller {
    pub principal: Arc<Principal>,
    pub address: SocketAddr,
    expires_at: SystemTime,
}

impl Caller {
    pub fn of(extensions: &http::Extensions) -> &Self {
        extensions.get().expect("every connection has one")
    }
}

/// A connection whose TLS handshake has succeeded. It counts against its quotas until it is
/// dropped.
pub struct Connection {
    stream: TlsStream<TcpStream>,
    caller: Caller,
    _permit: (QuotaPermit, Option<QuotaPermit>),
}

/// Runs the TLS handshakes, and enforces the connection limits.
struct Acceptor {
    guard: Guard,
    state: SharedState,
    for_raft: mpsc::UnboundedSender<Connection>,
    for_api: mpsc::UnboundedSender<Connection>,
    connections: CredentialQuota,
    clients: CredentialQuota,
    warned_at: Mutex<Option<Instant>>,
}

/// A stream that never ends.
pub type Connections = BoxStream<'static, Result<Connection, Infallible>>;

/// The connections whose handshake succeeds, first those from other masters and then all the rest,
/// and the future that accepts them.
pub fn connections(
    guard: Guard,
    state: SharedState,
    listener: TcpListener,
) -> (Connections, Connections, impl Future<Output = Infallible>) {
    let ((for_raft, masters), (for_api, rest)) = (connection_queue(), connection_queue());
    let (connections, clients, warned_at) = Default::default();
    let acceptor = Acceptor { guard, state, for_raft, for_api, connections, clients, warned_at };
    (masters, rest, Arc::new(acceptor).run(listener))
}

/// The limits on connections bound this queue.
fn connection_queue() -> (mpsc::UnboundedSender<Connection>, Connections) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let received = stream::poll_fn(move |cx| receiver.poll_recv(cx));
    (sender, received.map(Ok).chain(stream::pending()).boxed())
}

impl Acceptor {
    async fn run(self: Arc<Self>, listener: TcpListener) -> Infallible {
        let mut handshakes = VecDeque::<JoinHandle<()>>::new();
        loop {
            match listener.accept().await {
                Ok((stream, address)) => {
                    handshakes.retain(|task| !task.is_finished());
                    if handshakes.len() >= HANDSHAKES_MAX {
                        metrics::FAILED_HANDSHAKES.inc();
                        handshakes.pop_front().inspect(|oldest| oldest.abort());
                    }
                    handshakes.push_back(tokio::spawn(self.clone().accept(stream, address)));
                    // Raft shares this thread, and its messages must get their turn between handshakes.
                    tokio::task::yield_now().await;
                }
                Err(error) => {
                    tracing::warn!("the master cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
            }
        }
    }

    async fn accept(self: Arc<Self>, stream: TcpStream, address: SocketAddr) {
        let error = match timeout(HANDSHAKE_TIMEOUT, self.admit(stream, address)).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error,
            Err(_) => io::ErrorKind::TimedOut.into(),
        };
        metrics::FAILED_HANDSHAKES.inc();
        // Rate-limit the warning, so that unauthenticated peers cannot fill the log.
        let mut warned_at = self.warned_at.lock();
        if error.kind() == io::ErrorKind::InvalidData
            && warned_at.is_none_or(|at| at.elapsed() > WARNING_INTERVAL)
        {
            *warned_at = Some(Instant::now());
            let why = cairn_security::explain_tls_error(&error);
            tracing::warn!("refused a connection to the master from {address}: {why}");
        }
    }

    /// Authenticates a connection, and queues it if it is within the limits.
    async fn admit(&self, stream: TcpStream, address: SocketAddr) -> io::Result<()> {
        stream.set_nodelay(true)?;
        // Allocate no TLS buffers until the peer sends something.
        stream.peek(&mut [0]).await?;
        let config = self.guard.server_config(TlsService::Grpc).ok_or(io::ErrorKind::Other)?;
        let stream = TlsAcceptor::from(config).accept(stream).await?;
        let principal = Arc::new(Guard::peer_of(stream.get_ref().1));
        let limit = match principal.role {
            _ if self.state.is_revoked(principal.id) => REVOKED_CONNECTIONS_MAX,
            Role::Node => NODE_CONNECTIONS_MAX,
            _ => CREDENTIAL_CONNECTIONS_MAX,
        };
        let full = |whose: &dyn std::fmt::Display| {
            io::Error::new(io::ErrorKind::InvalidData, format!("{whose}: too many connections"))
        };
        let own =
            self.connections.try_acquire(principal.id, limit).ok_or_else(|| full(&principal))?;
        let acquire_shared = || {
            let permit = self.clients.try_acquire(CredentialId::default(), CLIENT_CONNECTIONS_MAX);
            permit.ok_or_else(|| full(&"all clients together"))
        };
        let is_client = !matches!(principal.role, Role::Node | Role::Admin);
        let client = is_client.then(acquire_shared).transpose()?;
        let tls = stream.get_ref().1;
        let is_master = principal.role == Role::Node && tls.server_name() == Some(RAFT_SERVER_NAME);
        let queue = if is_master { &self.for_raft } else { &self.for_api };
        let caller = Caller { principal, address, expires_at: Guard::expiry_of(tls) };
        queue.send(Connection { stream, caller, _permit: (own, client) }).ok();
        Ok(())
    }
}

/// Wraps a gRPC service, and checks the caller's credential and role before a request is read.
#[derive(Clone)]
pub struct RoleGate<S> {
    state: SharedState,
    /// The roles that `inner` serves.
    roles: &'static [Role],
    inner: S,
    /// The service for all other roles, if any, and the quota on their calls.
    clients: Option<(S, CredentialQuota)>,
}

impl<S: Clone> RoleGate<S> {
    pub fn new(state: &SharedState, roles: &'static [Role], inner: S) -> Self {
        Self { state: state.clone(), roles, inner, clients: None }
    }

    /// Passes the other roles' calls to `service`, instead of refusing them.
    pub fn with_clients(self, service: S) -> Self {
        Self { clients: Some((service, CredentialQuota::default())), ..self }
    }

    fn authorize(&self, caller: &Caller) -> Result<(S, Option<QuotaPermit>), Status> {
        let who = &caller.principal;
        // A node keeps its connections past expiry, so that a missed renewal does not cost the
        // quorum.
        if who.role != Role::Node && SystemTime::now() > caller.expires_at {
            metrics::DENIED.inc();
            return Err(Status::unauthenticated(format!("{who} has expired")));
        }
        if self.state.is_revoked(who.id) {
            metrics::DENIED.inc();
            return Err(Status::unauthenticated(format!("{who} has been revoked")));
        }
        if self.roles.contains(&who.role) {
            return Ok((self.inner.clone(), None));
        }
        let Some((service, calls)) = &self.clients else {
            metrics::DENIED.inc();
            return Err(Status::permission_denied(format!("{who} is not a node's")));
        };
        let busy = || Status::resource_exhausted(format!("{who} has {CALLS_MAX} calls already"));
        Ok((service.clone(), Some(calls.try_acquire(who.id, CALLS_MAX).ok_or_else(busy)?)))
    }
}

impl<S: NamedService> NamedService for RoleGate<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> tower::Service<http::Request<Body>> for RoleGate<S>
where
    S: tower::Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
    S: Clone + Send + 'static,
    S::Future: Send,
{
    type Response = S::Response;
    type Error = Infallible;
    type Future = BoxFuture<S::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let chosen = self.authorize(Caller::of(request.extensions()));
        Box::pin(async move {
            match chosen {
                Ok((service, _permit)) => service.oneshot(request).await,
                Err(refusal) => Ok(refusal.into_http()),
            }
        })
    }
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use cairn_masters_client::GrpcChannels;
    use cairn_security::{Authority, CredentialSpec};

    use super::*;
    use crate::{Config, Master, proto::raft_client::RaftClient};

    #[tokio::test]
    async fn only_a_master_may_call_raft() {
        let root = tempfile::tempdir().unwrap();
        let authority = Authority::create(&root.path().join("authority"), "test").unwrap();
        let holders = [(Role::Node, "own"), (Role::Node, "storage"), (Role::Admin, "own")];
        let [node, storage, admin] = holders.map(|(role, name)| {
            let path = root.path().join(role.name()).join(name);
            authority.issue(&CredentialSpec::new(Principal::new(role, name)), &path).unwrap();
            Guard::load(&path).unwrap()
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let config = Config::new("m".into(), root.path().join("m"), vec![address.clone()]);
        let vote = async |guard| {
            let mut client = RaftClient::new(GrpcChannels::new(guard).get(&address).unwrap());
            client.vote(crate::proto::VoteRequest::default()).await.unwrap_err().code()
        };
        let master = Master::open(config).unwrap();
        let codes = tokio::select! {
            error = master.run(listener, node.clone(), <_>::default()) => panic!("{error}"),
            codes = async { [vote(admin).await, vote(storage).await, vote(node.clone()).await] } => codes,
        };
        // The master's own credential passes, and the call fails only at the check of its target.
        let denied = tonic::Code::PermissionDenied;
        assert_eq!(codes, [denied, denied, tonic::Code::FailedPrecondition]);
    }
}
