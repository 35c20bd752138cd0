//! Forwards callers' [tunnels](cairn_masters_client::tunnel) to the leader.

use std::sync::Arc;

use cairn_masters_client::{
    dial,
    proto::TunnelPiece,
    tunnel::{PIECE_BYTES, pieces, write_out},
};
use cairn_security::{CredentialId, CredentialQuota, Role};
use futures_util::{StreamExt, stream::BoxStream};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    acceptor::Caller,
    error::{GrpcResult, unavailable},
    node::MasterNode,
    proto::relay_server::{Relay, RelayServer},
};

/// Tunnel limits: for all nodes and admins together; for each client or read-only credential; and
/// for all of those together.
const TUNNELS_MAX: usize = 4096;
const TUNNELS_PER_CLIENT_MAX: usize = 64;
const CLIENT_TUNNELS_MAX: usize = 1024;

/// The follower's end of the tunnels, which forwards each to the leader.
pub struct RelayService {
    node: Arc<MasterNode>,
    trusted: CredentialQuota,
    clients: CredentialQuota,
}

pub fn service(node: Arc<MasterNode>) -> RelayServer<RelayService> {
    let (trusted, clients) = Default::default();
    let follower = RelayService { node, trusted, clients };
    RelayServer::new(follower).max_decoding_message_size(2 * PIECE_BYTES)
}

#[tonic::async_trait]
impl Relay for RelayService {
    type TunnelStream = BoxStream<'static, Result<TunnelPiece, Status>>;

    async fn tunnel(
        &self,
        request: Request<Streaming<TunnelPiece>>,
    ) -> GrpcResult<Self::TunnelStream> {
        let caller = Caller::of(request.extensions());
        let all = CredentialId::default();
        let permit = match caller.principal.role {
            Role::Node | Role::Admin => {
                self.trusted.try_acquire(all, TUNNELS_MAX).map(|it| (it, None))
            }
            _ => (self.clients.try_acquire(caller.principal.id, TUNNELS_PER_CLIENT_MAX))
                .zip(self.clients.try_acquire(all, CLIENT_TUNNELS_MAX).map(Some)),
        };
        let permit = permit.ok_or_else(|| Status::resource_exhausted("too many tunnels"))?;
        let mut received = request.into_inner();
        let asked = received.message().await?.unwrap_or_default().leader;
        // Connect only to the leader, so that a caller cannot reach the rest of the masters'
        // network.
        let leader = self.node.not_leader().leader;
        if leader.is_empty() || leader != asked {
            return Err(Status::failed_precondition(
                "this master follows no leader at that address",
            ));
        }
        let connection = dial(&leader).await.map_err(unavailable)?;
        let (reader, writer) = connection.into_split();
        tokio::spawn(async move {
            write_out(received, writer).await;
            drop(permit);
        });
        Ok(Response::new(pieces(reader).map(Ok).boxed()))
    }
}

#[cfg(test)]
mod tests {
    use cairn_masters_client::{GrpcChannels, tunnel::open};
    use cairn_security::{Authority, CredentialSpec, Guard, Principal};
    use futures_util::FutureExt;
    use tokio::net::TcpListener;

    use super::*;
    use crate::{Config, Master};

    #[tokio::test]
    async fn a_tunnel_goes_nowhere_but_to_the_leader() {
        let root = tempfile::tempdir().unwrap();
        let authority = Authority::create(&root.path().join("authority"), "test").unwrap();
        let path = root.path().join("credential");
        authority.issue(&CredentialSpec::new(Principal::new(Role::Node, "m")), &path).unwrap();
        let guard = Guard::load(&path).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let other = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let [address, elsewhere] =
            [&listener, &other].map(|it| it.local_addr().unwrap().to_string());
        let config = Config::new("m".into(), root.path().join("m"), vec![address.clone()]);
        let channel = GrpcChannels::new(guard.clone()).get(&address).unwrap();
        let refusal = tokio::select! {
            error = Master::open(config).unwrap().run(listener, guard, <_>::default()) => panic!("{error}"),
            opened = open(channel, elsewhere) => opened.unwrap_err(),
        };
        assert!(refusal.to_string().contains("follows no leader"), "{refusal}");
        assert!(other.accept().now_or_never().is_none());
    }
}
