//! The gRPC server on a master's port, and its services for nodes, operators and clients.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use cairn_masters_client::{MESSAGE_MAX_BYTES, proto::ProbeReply, tunnel};
use cairn_metadata::{Permission, State};
use cairn_protocol::{control::Code, pb};
use cairn_security::Role;
use tokio::{net::TcpListener, sync::oneshot};
use tonic::{Request, Response, Status, transport::Server};

use crate::{
    acceptor::{self, Caller, Connections, RoleGate},
    audit::{AuditEntry, AuditLog},
    backup::BackupCache,
    error::{Error, GrpcResult, failure, unavailable},
    leadership_transfer, membership, metrics,
    node::MasterNode,
    proto::{
        self,
        discovery_server::{Discovery, DiscoveryServer},
        masters_server::{Masters, MastersServer},
        raft_server::RaftServer,
    },
    raft_service::RaftService,
    regroup, relay, status,
};

const CALLS_PER_CONNECTION: u32 = 1024;
/// The largest request of a client's or read-only credential, and the largest probe.
const CLIENT_MESSAGE_MAX_BYTES: usize = 128 << 10;
const PROBE_MAX_BYTES: usize = 1 << 10;
const RECORD_LEVEL_TIMEOUT: Duration = Duration::from_secs(5);
const ALL_ROLES: &[Role] = &[Role::Node, Role::Admin, Role::ReadOnly, Role::Client];

type CallResult = Result<pb::Reply, pb::Failure>;

/// The services for nodes, operators and clients: their calls, and their probes.
struct Api {
    node: Arc<MasterNode>,
    audit: AuditLog,
    backups: BackupCache,
}

pub async fn serve(node: Arc<MasterNode>, listener: TcpListener) -> Error {
    let (masters, rest, accepting) =
        acceptor::connections(node.guard.clone(), node.state.clone(), listener);
    let audit = AuditLog::new(&node.config.directory);
    let api = Arc::new(Api { node: node.clone(), audit, backups: BackupCache::default() });
    let raft = Arc::new(RaftService { node: node.clone(), callers: <_>::default() });
    tokio::select! {
        error = serve_on(api.clone(), raft.clone(), masters) => error,
        error = node.connections.run(move || serve_on(api, raft, rest)) => error,
        never = accepting => match never {},
    }
}

async fn serve_on(api: Arc<Api>, raft: Arc<RaftService>, connections: Connections) -> Error {
    let state = &api.node.state;
    let calls = |bytes| MastersServer::from_arc(api.clone()).max_decoding_message_size(bytes);
    let calls = RoleGate::new(state, &[Role::Node, Role::Admin], calls(MESSAGE_MAX_BYTES))
        .with_clients(calls(CLIENT_MESSAGE_MAX_BYTES));
    // An append may hold a command as large as a request, after other entries.
    let raft = RaftServer::from_arc(raft).max_decoding_message_size(2 * MESSAGE_MAX_BYTES);
    let probes = DiscoveryServer::from_arc(api.clone()).max_decoding_message_size(PROBE_MAX_BYTES);
    let served = Server::builder()
        .max_concurrent_streams(CALLS_PER_CONNECTION)
        .http2_keepalive_interval(Some(Duration::from_secs(30)))
        .add_service(calls)
        .add_service(RoleGate::new(state, &[Role::Node], raft))
        .add_service(RoleGate::new(state, ALL_ROLES, probes))
        .add_service(RoleGate::new(state, ALL_ROLES, relay::service(api.node.clone())))
        .serve_with_incoming(connections);
    Error::Service(served.await.expect_err("connections never run out"))
}

impl Api {
    /// Authorizes a call, writes it to the audit log if it is administrative, and dispatches it.
    async fn handle_call(&self, caller: Caller, request: pb::Request) -> CallResult {
        let node = &self.node;
        node.call_queue().ok_or_else(|| node.not_leader())?;
        let Some(body) = &request.body else { return self.dispatch(&caller, request).await };
        let permitted =
            node.state.inspect(|state| state.check_permission(&caller.principal, body)).await;
        if let Err(refusal) = permitted {
            metrics::DENIED.inc();
            self.audit.refused(&caller, body, &refusal.message).await;
            return Err(refusal);
        }
        // A hand-over is audited only when an admin requests it, not when the holder does.
        let is_hand_over = matches!(body, pb::request::Body::HandOver(_));
        if Permission::of(body) != Permission::Admin
            && !(is_hand_over && caller.principal.role == Role::Admin)
        {
            return self.dispatch(&caller, request).await;
        }
        let entry = AuditEntry::new(&caller, body);
        if let Err(error) = self.audit.begin(&entry).await {
            leadership_transfer::after_failed_write(node).await;
            node.call_queue().ok_or_else(|| node.not_leader())?;
            let message = format!(
                "{} cannot write its audit log: {error}; make room in its directory, or repair that",
                node.config.name
            );
            return Err(failure(Code::Unavailable, message));
        }
        let reply = self.dispatch(&caller, request).await;
        let failure = match &reply {
            Err(failure) | Ok(pb::Reply { body: Some(pb::reply::Body::Failure(failure)), .. }) => {
                Some(failure.message.as_str())
            }
            Ok(_) => None,
        };
        self.audit.end(&entry, failure).await;
        reply
    }

    async fn dispatch(&self, caller: &Caller, mut request: pb::Request) -> CallResult {
        use pb::request::Body;
        let node = &self.node;
        let call_queue = node.call_queue().ok_or_else(|| node.not_leader())?;
        // A request from another cluster or an unsupported release goes to the `Leader`, which
        // refuses it with the reason.
        let is_ours = |state: &State| {
            let release = request.release.clone().unwrap_or_else(pb::Release::first);
            [0, state.cluster().0].contains(&request.cluster)
                && state.admit_release(&release).is_ok()
        };
        let ours = node.state.inspect(is_ours).await;
        let raises_level = matches!(request.body, Some(Body::FinishUpgrade(_)));
        match request.body {
            Some(Body::AddMaster(add)) if ours => membership::add(node, add, None).await?,
            Some(Body::RemoveMaster(remove)) if ours => membership::remove(node, remove).await?,
            Some(Body::GetBackup(get)) if ours => {
                let piece = self.backups.get_piece(node, get).await?;
                return Ok(pb::reply::Body::BackupPiece(piece).into());
            }
            _ => {
                status::resolve_metrics_address(&mut request, caller.address.ip());
                let (waiter, reply) = oneshot::channel();
                let call = (caller.principal.clone(), request, waiter);
                call_queue.send(call).await.map_err(|_| node.not_leader())?;
                let mut reply = reply.await.map_err(|_| node.not_leader())?;
                match &mut reply.body {
                    Some(pb::reply::Body::Status(status)) => status::describe_masters(node, status),
                    Some(pb::reply::Body::Upgrade(_)) if raises_level => {
                        await_store_levels(node).await
                    }
                    _ => {}
                }
                return Ok(reply);
            }
        }
        Ok(pb::reply::Body::Done(pb::Done {}).into())
    }
}

/// Waits for the followers to record the cluster's level in their stores, so that an older release
/// refuses to open them. On a store without the record, an older release stops at the command that
/// raised the level.
async fn await_store_levels(node: &MasterNode) {
    let (level, group, began) = (node.store.level(), node.group(), Instant::now());
    let lags = |id| node.is_up(id) && node.report(id).is_some_and(|it| it.store_level < level);
    while began.elapsed() < RECORD_LEVEL_TIMEOUT && group.voter_ids().any(lags) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

#[tonic::async_trait]
impl Masters for Api {
    async fn call(&self, request: Request<pb::Request>) -> GrpcResult<pb::Reply> {
        let caller = Caller::of(request.extensions()).clone();
        let is_relayed = request.metadata().contains_key(tunnel::HEADER);
        let mut request = request.into_inner();
        if is_relayed {
            self.node.state.inspect(|it| status::keep_metrics_address(&mut request, it)).await;
        }
        let reply = self.handle_call(caller, request).await;
        let refuse = |failure| pb::reply::Body::Failure(failure).into();
        Ok(Response::new(reply.unwrap_or_else(refuse)))
    }
}

#[tonic::async_trait]
impl Discovery for Api {
    async fn probe(&self, _: Request<proto::ProbeRequest>) -> GrpcResult<ProbeReply> {
        Ok(Response::new(self.node.probe_reply()))
    }

    async fn regroup(&self, request: Request<proto::RegroupRequest>) -> GrpcResult<proto::Blank> {
        let caller = Caller::of(request.extensions());
        let body = pb::request::Body::Recover(pb::Recover::default());
        let permitted =
            self.node.state.inspect(|state| state.check_permission(&caller.principal, &body)).await;
        permitted.map_err(|refusal| Status::permission_denied(refusal.message))?;
        let entry = AuditEntry::new(caller, &body);
        self.audit.begin(&entry).await.map_err(unavailable)?;
        let result = regroup::handle_request(&self.node, *request.get_ref()).await;
        self.audit.end(&entry, result.as_ref().err().map(String::as_str)).await;
        result.map(|()| Response::new(proto::Blank {})).map_err(Status::failed_precondition)
    }
}
