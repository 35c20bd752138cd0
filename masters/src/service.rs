//! The gRPC services on a master's port.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use cairn_masters_client::{MESSAGE_MAX_BYTES, proto::ProbeReply, tunnel};
use cairn_metadata::{Permission, State};
use cairn_protocol::{Level, control::Code, pb};
use cairn_security::{CredentialQuota, Role};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, VoteRequest,
};
use tokio::{net::TcpListener, sync::oneshot};
use tonic::{Request, Response, Status, transport::Server};

use crate::{
    acceptor::{self, Caller, RoleGate},
    api::masters_server::{Masters, MastersServer},
    audit::AuditEntry,
    backup,
    codec::{self, LogId, Malformed, StoreId, Vote},
    master::{Error, MasterNode},
    membership, metrics,
    peers::lock,
    proto::{
        self,
        discovery_server::{Discovery, DiscoveryServer},
        raft_server::{Raft, RaftServer},
    },
    regroup, relay, space, status,
    store::Reset,
};

const CALLS_PER_CONNECTION: u32 = 1024;
/// The largest request of a client's or read-only credential, and the largest probe.
const CLIENT_MESSAGE_MAX_BYTES: usize = 128 << 10;
const PROBE_MAX_BYTES: usize = 1 << 10;
const RECORD_LEVEL_TIMEOUT: Duration = Duration::from_secs(5);

/// The service for nodes, operators and clients.
#[derive(Clone)]
struct Api(Arc<MasterNode>);

pub async fn serve(node: Arc<MasterNode>, listener: TcpListener) -> Error {
    let (connections, accepting) =
        acceptor::connections(node.guard.clone(), node.state.clone(), listener);
    let (masters, rest) = acceptor::split_raft(connections);
    let shared = node.clone();
    tokio::select! {
        error = serve_on(node.clone(), masters) => error,
        error = node.connections.run(move || serve_on(shared, rest)) => error,
        never = accepting => match never {},
    }
}

async fn serve_on(node: Arc<MasterNode>, connections: acceptor::Connections) -> Error {
    let api = |bytes| MastersServer::new(Api(node.clone())).max_decoding_message_size(bytes);
    let served = Server::builder()
        .max_concurrent_streams(CALLS_PER_CONNECTION)
        .http2_keepalive_interval(Some(Duration::from_secs(30)))
        .add_service(RoleGate {
            node: node.clone(),
            roles: &[Role::Node, Role::Admin],
            inner: api(MESSAGE_MAX_BYTES),
            clients: Some((api(CLIENT_MESSAGE_MAX_BYTES), CredentialQuota::default())),
        })
        .add_service(RoleGate {
            node: node.clone(),
            roles: &[Role::Node],
            // An append may hold a command as large as a request, after other entries.
            inner: RaftServer::from_arc(node.clone())
                .max_decoding_message_size(2 * MESSAGE_MAX_BYTES),
            clients: None,
        })
        .add_service(RoleGate {
            node: node.clone(),
            roles: &[Role::Node, Role::Admin, Role::ReadOnly, Role::Client],
            inner: DiscoveryServer::from_arc(node.clone())
                .max_decoding_message_size(PROBE_MAX_BYTES),
            clients: None,
        })
        .add_service(RoleGate {
            node: node.clone(),
            roles: &[Role::Node, Role::Admin, Role::ReadOnly, Role::Client],
            inner: relay::service(node.clone()),
            clients: None,
        })
        .serve_with_incoming(connections);
    Error::Service(served.await.expect_err("connections never run out"))
}

pub fn failure(code: Code, message: impl ToString) -> pb::Failure {
    pb::Failure { code: code.into(), message: message.to_string(), leader: String::new() }
}

pub fn redirection(node: &MasterNode) -> pb::Failure {
    let error = node.not_leader();
    pb::Failure { leader: error.leader.clone(), ..failure(Code::NotLeader, error) }
}

impl MasterNode {
    /// Authorizes a call, writes it to the audit log if it is administrative, and dispatches it.
    async fn handle_call(
        &self,
        caller: Caller,
        request: pb::Request,
    ) -> Result<pb::Reply, pb::Failure> {
        self.call_queue().ok_or_else(|| redirection(self))?;
        let Some(body) = &request.body else { return self.dispatch(&caller, request).await };
        let permitted =
            self.state.inspect(|state| state.check_permission(&caller.principal, body)).await;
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
            space::after_failed_write(self).await;
            self.call_queue().ok_or_else(|| redirection(self))?;
            let message = format!(
                "{} cannot write its audit log: {error}; make room in its directory, or repair that",
                self.name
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

    async fn dispatch(
        &self,
        caller: &Caller,
        mut request: pb::Request,
    ) -> Result<pb::Reply, pb::Failure> {
        use pb::request::Body;
        let call_queue = self.call_queue().ok_or_else(|| redirection(self))?;
        // A request from another cluster or an unsupported release goes to the `Leader`, which
        // refuses it with the reason.
        let is_ours = |state: &State| {
            let release = request.release.clone().unwrap_or_else(pb::Release::first);
            [0, state.cluster().0].contains(&request.cluster)
                && state.admit_release(&release).is_ok()
        };
        let ours = self.state.inspect(is_ours).await;
        let raises_level = matches!(request.body, Some(Body::FinishUpgrade(_)));
        match request.body {
            Some(Body::AddMaster(add)) if ours => membership::add(self, add).await?,
            Some(Body::RemoveMaster(remove)) if ours => membership::remove(self, remove).await?,
            Some(Body::GetBackup(get)) if ours => {
                let piece = backup::get_piece(self, get).await?;
                return Ok(pb::reply::Body::BackupPiece(piece).into());
            }
            _ => {
                status::resolve_metrics_address(&mut request, caller.address.ip());
                let (waiter, reply) = oneshot::channel();
                call_queue
                    .send((caller.principal.clone(), request, waiter))
                    .await
                    .map_err(|_| redirection(self))?;
                let mut reply = reply.await.map_err(|_| redirection(self))?;
                match &mut reply.body {
                    Some(pb::reply::Body::Status(status)) => status::describe_masters(self, status),
                    Some(pb::reply::Body::Upgrade(_)) if raises_level => {
                        self.await_store_levels().await
                    }
                    _ => {}
                }
                return Ok(reply);
            }
        }
        Ok(pb::reply::Body::Done(pb::Done {}).into())
    }

    /// Waits for the followers to record the cluster's level in their stores, so that an older
    /// release refuses to open them. On a store without the record, an older release stops at the
    /// command that raised the level.
    async fn await_store_levels(&self) {
        let (level, began) = (self.store.level(), Instant::now());
        let lags =
            |id| self.is_up(id) && self.peers.report(id).is_some_and(|it| it.store_level < level);
        let followers: Vec<_> = self.metrics.borrow().membership_config.voter_ids().collect();
        while began.elapsed() < RECORD_LEVEL_TIMEOUT
            && followers.iter().any(|&id| id != self.id && lags(id))
        {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Restarts this master with an empty log if its history has diverged from the leader's.
    fn check_history(
        &self,
        vote: Vote,
        logged: impl Iterator<Item = LogId>,
        fresh_mark: Option<proto::AppliedMark>,
    ) -> Result<(), Status> {
        let is_current = vote >= self.metrics.borrow().vote;
        if is_current && self.peers.freshness.has_diverged(logged, fresh_mark) {
            tracing::warn!("the leader lacks entries that this master has applied");
            self.restart_with(Reset::EmptyLog).map_err(unavailable)?;
            return Err(unavailable("this master is emptying its log"));
        }
        Ok(())
    }

    /// Checks that a message is meant for this master's store, and records when a leader was heard.
    fn check_target(&self, target: StoreId, vote: Option<proto::Ballot>) -> Result<Vote, Status> {
        if self.is_resetting.load(Ordering::Relaxed) {
            return Err(unavailable("this master is setting its store aside"));
        }
        if target != self.id {
            *lock(&self.misaddressed_at) = Some(Instant::now());
            return Err(Status::failed_precondition(format!(
                "the directory of {} is not the one that joined the group",
                self.name
            )));
        }
        let vote = codec::vote(vote)?;
        if vote.is_committed() && vote >= self.metrics.borrow().vote {
            *lock(&self.heard_leader_at) = Instant::now();
        }
        Ok(vote)
    }
}

pub fn unavailable(error: impl ToString) -> Status {
    Status::unavailable(error.to_string())
}

#[tonic::async_trait]
impl Masters for Api {
    async fn call(&self, request: Request<pb::Request>) -> Result<Response<pb::Reply>, Status> {
        let caller = request.extensions().get::<Caller>().expect("every connection has one");
        let (caller, is_relayed) =
            (caller.clone(), request.metadata().contains_key(tunnel::HEADER));
        let mut request = request.into_inner();
        if is_relayed {
            self.0.state.inspect(|state| status::keep_metrics_address(&mut request, state)).await;
        }
        let reply = self.0.handle_call(caller, request).await;
        let refuse = |failure| pb::reply::Body::Failure(failure).into();
        Ok(Response::new(reply.unwrap_or_else(refuse)))
    }
}

#[tonic::async_trait]
impl Discovery for MasterNode {
    async fn probe(&self, _: Request<proto::ProbeRequest>) -> Result<Response<ProbeReply>, Status> {
        Ok(Response::new(self.probe_reply()))
    }

    async fn regroup(
        &self,
        request: Request<proto::RegroupRequest>,
    ) -> Result<Response<proto::Blank>, Status> {
        let caller = request.extensions().get::<Caller>().expect("every connection has one");
        let body = pb::request::Body::Recover(pb::Recover::default());
        let permitted =
            self.state.inspect(|state| state.check_permission(&caller.principal, &body)).await;
        permitted.map_err(|refusal| Status::permission_denied(refusal.message))?;
        let entry = AuditEntry::new(caller, &body);
        self.audit.begin(&entry).await.map_err(unavailable)?;
        let result = regroup::handle_request(self, *request.get_ref()).await;
        self.audit.end(&entry, result.as_ref().err().map(String::as_str)).await;
        result.map(|()| Response::new(proto::Blank {})).map_err(Status::failed_precondition)
    }
}

#[tonic::async_trait]
impl Raft for MasterNode {
    async fn append(
        &self,
        request: Request<proto::AppendRequest>,
    ) -> Result<Response<proto::AppendReply>, Status> {
        use proto::append_reply::{Partial, Result as Reply};
        self.check_raft_caller(&request)?;
        let request = request.into_inner();
        self.discard_if_requested(request.vote, request.expected)?;
        let rpc = AppendEntriesRequest::<codec::Types> {
            vote: self.check_target(request.target, request.vote)?,
            prev_log_id: request.previous.map(Into::into),
            entries: request
                .entries
                .into_iter()
                .map(TryInto::try_into)
                .collect::<Result<_, _>>()?,
            leader_commit: request.committed.map(Into::into),
        };
        self.check_acknowledged(rpc.vote, request.expected).await?;
        let logged = rpc.entries.iter().map(|entry| entry.log_id);
        let logged = logged.chain(rpc.prev_log_id).chain(rpc.leader_commit);
        self.check_history(rpc.vote, logged, request.fresh_mark)?;
        let last = rpc.entries.last().map(|entry| entry.log_id).or(rpc.prev_log_id);
        // A leader without a quorum goes on sending appends, but stops calling its state the latest.
        if request.fresh_mark.is_some() || self.store.level() == Level::FIRST {
            self.leader_contact.note();
        }
        let keeps_up = last >= rpc.leader_commit;
        let result = match self.raft.append_entries(rpc).await.map_err(unavailable)? {
            AppendEntriesResponse::Success => {
                if keeps_up {
                    self.peers.freshness.set(request.fresh_mark.is_some());
                }
                Reply::Success(proto::Blank {})
            }
            AppendEntriesResponse::PartialSuccess(matching) => {
                Reply::Partial(Partial { matching: matching.map(Into::into) })
            }
            AppendEntriesResponse::Conflict => Reply::Conflict(proto::Blank {}),
            AppendEntriesResponse::HigherVote(vote) => Reply::HigherVote(vote.into()),
        };
        Ok(Response::new(proto::AppendReply {
            result: Some(result),
            version: cairn_protocol::VERSION.to_owned(),
            metrics: self.metrics_address.clone(),
            release: Some(pb::Release::current()),
            store_level: self.store.level().into(),
            health: Some(self.health()),
        }))
    }

    async fn succeed(
        &self,
        request: Request<proto::SucceedRequest>,
    ) -> Result<Response<proto::Blank>, Status> {
        self.check_raft_caller(&request)?;
        let request = request.into_inner();
        let vote = self.check_target(request.target, request.vote)?;
        if !self.may_campaign() || self.space.is_full() || vote != self.metrics.borrow().vote {
            return Err(Status::failed_precondition("this master cannot become the leader"));
        }
        metrics::ELECTIONS.inc();
        self.raft.trigger().elect().await.map_err(unavailable)?;
        Ok(Response::new(proto::Blank {}))
    }

    async fn vote(
        &self,
        request: Request<proto::VoteRequest>,
    ) -> Result<Response<proto::VoteReply>, Status> {
        self.check_raft_caller(&request)?;
        let request = request.into_inner();
        let vote = self.check_target(request.target, request.vote)?;
        // The candidate would win with a log that it cannot apply, and then stop.
        let candidate = request.release.unwrap_or_else(pb::Release::first);
        if candidate.levels().max < self.store.level() {
            return Err(Status::failed_precondition(format!(
                "release {:?} does not support the cluster's level, {}; upgrade this master",
                candidate.version,
                self.store.level()
            )));
        }
        let rpc = VoteRequest::new(vote, request.last_log.map(Into::into));
        if rpc.last_log_id < *lock(&self.lost_entry) {
            return Err(unavailable("the candidate lacks entries that this master once had"));
        }
        let reply = self.raft.vote(rpc).await.map_err(unavailable)?;
        if reply.vote_granted {
            // Give the candidate time to win before campaigning against it.
            *lock(&self.heard_leader_at) = Instant::now();
        }
        Ok(Response::new(proto::VoteReply {
            vote: Some(reply.vote.into()),
            granted: reply.vote_granted,
            last_log: reply.last_log_id.map(Into::into),
        }))
    }

    async fn install(
        &self,
        request: Request<proto::InstallRequest>,
    ) -> Result<Response<proto::Ballot>, Status> {
        self.check_raft_caller(&request)?;
        let request = request.into_inner();
        self.discard_if_requested(request.vote, request.expected)?;
        let rpc = InstallSnapshotRequest::<codec::Types> {
            vote: self.check_target(request.target, request.vote)?,
            meta: request.meta.ok_or(Malformed("snapshot's description"))?.try_into()?,
            offset: request.offset,
            data: request.data,
            done: request.done,
        };
        self.check_acknowledged(rpc.vote, request.expected).await?;
        self.check_history(rpc.vote, rpc.meta.last_log_id.into_iter(), None)?;
        let reply = self.raft.install_snapshot(rpc).await.map_err(unavailable)?;
        Ok(Response::new(reply.vote.into()))
    }
}
