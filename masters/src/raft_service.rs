//! The Raft service: receives the other masters' messages, and checks each before Raft sees it.

use std::{sync::Arc, time::Instant};

use cairn_protocol::{Level, pb};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, VoteRequest,
};
use tonic::{Request, Response, Status};

use crate::{
    codec::{self, LogId, Malformed, StoreId, Vote},
    error::{GrpcResult, unavailable},
    metrics,
    node::MasterNode,
    proto::{self, AppendReply, AppendRequest, Ballot, ExpectedState, raft_server::Raft},
    raft_callers::RaftCallers,
    store::Reset,
};

/// Refuses the messages that Raft would wrongly accept after a directory was lost or reverted, and
/// passes the others on.
pub struct RaftService {
    pub node: Arc<MasterNode>,
    pub callers: RaftCallers,
}

impl RaftService {
    /// Refuses a leader's message if this master lacks what it has acknowledged to that leader.
    async fn check_acknowledged(
        &self,
        vote: Vote,
        expected: Option<ExpectedState>,
    ) -> Result<(), Status> {
        let Some(entry) = expected.and_then(|it| it.acknowledged).map(LogId::from) else {
            return Ok(());
        };
        let (own_vote, last_index) = {
            let raft = self.node.metrics.borrow();
            (raft.vote, raft.last_log_index)
        };
        // A later leader may have overwritten the entry. Raft's metrics may lag; the store does
        // not.
        if vote < own_vote
            || vote == own_vote && last_index >= Some(entry.index)
            || self.node.last_entry().map_err(unavailable)? >= Some(entry)
        {
            return Ok(());
        }
        if *self.node.lost_entry.lock() < Some(entry) {
            *self.node.lost_entry.lock() = Some(entry);
            tracing::warn!(
                "this master lacks entries that it has acknowledged, so its directory is an \
                 earlier copy; it waits until the leader has heard from enough other masters"
            );
        }
        if self.node.store.lost_entry().map_err(unavailable)? < Some(entry) {
            // The write completes even if the leader cancels its call.
            self.node.store.set_lost_entry(Some(entry)).await.map_err(unavailable)?;
        }
        let name = &self.node.config.name;
        Err(Status::data_loss(format!("the directory of {name} has been reverted")))
    }

    /// Sets the store aside if a leader of this master's own group asks for that.
    fn discard_if_requested(
        &self,
        vote: Option<Ballot>,
        expected: Option<ExpectedState>,
    ) -> Result<(), Status> {
        if expected.is_none_or(|it| it.discard != self.node.id) || self.node.resetting.initialized()
        {
            return Ok(());
        }
        let vote = codec::vote(vote)?;
        let is_former_member = {
            let raft = self.node.metrics.borrow();
            // A master that was restored from a backup has a group of its own, and keeps its store.
            vote >= raft.vote
                && raft.membership_config.nodes().any(|(&id, _)| id == vote.leader_id.node_id)
        };
        if is_former_member || self.node.lost_entry.lock().is_some() {
            tracing::warn!("this master's directory is an earlier copy, so it rejoins blank");
            self.node.restart_with(Reset::Blank).map_err(unavailable)?;
        }
        Ok(())
    }

    /// Restarts this master with an empty log if its history has diverged from the leader's.
    fn check_history(
        &self,
        vote: Vote,
        logged: impl Iterator<Item = LogId>,
        fresh_mark: Option<proto::AppliedMark>,
    ) -> Result<(), Status> {
        let is_current = vote >= self.node.metrics.borrow().vote;
        if is_current && self.node.peers.freshness.has_diverged(logged, fresh_mark) {
            tracing::warn!("the leader lacks entries that this master has applied");
            self.node.restart_with(Reset::EmptyLog).map_err(unavailable)?;
            return Err(unavailable("this master is emptying its log"));
        }
        Ok(())
    }

    /// Checks that a message is meant for this master's store, and records when a leader was heard.
    fn check_target(&self, target: StoreId, vote: Option<Ballot>) -> Result<Vote, Status> {
        if self.node.resetting.initialized() {
            return Err(unavailable("this master is setting its store aside"));
        }
        if target != self.node.id {
            *self.node.misaddressed_at.lock() = Some(Instant::now());
            let name = &self.node.config.name;
            let message = format!("the directory of {name} is not the one that joined the group");
            return Err(Status::failed_precondition(message));
        }
        let vote = codec::vote(vote)?;
        if vote.is_committed() && vote >= self.node.metrics.borrow().vote {
            *self.node.heard_leader_at.lock() = Instant::now();
        }
        Ok(vote)
    }
}

#[tonic::async_trait]
impl Raft for RaftService {
    async fn append(&self, request: Request<AppendRequest>) -> GrpcResult<AppendReply> {
        use proto::append_reply::{Partial, Result as Reply};
        let request = self.callers.admit(&self.node, request)?;
        self.discard_if_requested(request.vote, request.expected)?;
        let entries = request.entries.into_iter().map(TryInto::try_into);
        let rpc = AppendEntriesRequest::<codec::Types> {
            vote: self.check_target(request.target, request.vote)?,
            prev_log_id: request.previous.map(Into::into),
            entries: entries.collect::<Result<_, _>>()?,
            leader_commit: request.committed.map(Into::into),
        };
        self.check_acknowledged(rpc.vote, request.expected).await?;
        let logged = rpc.entries.iter().map(|entry| entry.log_id);
        let logged = logged.chain(rpc.prev_log_id).chain(rpc.leader_commit);
        self.check_history(rpc.vote, logged, request.fresh_mark)?;
        let last = rpc.entries.last().map(|entry| entry.log_id).or(rpc.prev_log_id);
        // A leader without a quorum goes on sending appends, but stops calling its state the latest.
        if request.fresh_mark.is_some() || self.node.store.level() == Level::FIRST {
            self.node.leader_contact.note();
        }
        let keeps_up = last >= rpc.leader_commit;
        let result = match self.node.raft.append_entries(rpc).await.map_err(unavailable)? {
            AppendEntriesResponse::Success => {
                if keeps_up {
                    self.node.peers.freshness.set(request.fresh_mark.is_some());
                }
                Reply::Success(proto::Blank {})
            }
            AppendEntriesResponse::PartialSuccess(matching) => {
                Reply::Partial(Partial { matching: matching.map(Into::into) })
            }
            AppendEntriesResponse::Conflict => Reply::Conflict(proto::Blank {}),
            AppendEntriesResponse::HigherVote(vote) => Reply::HigherVote(vote.into()),
        };
        let report = self.node.own_report();
        Ok(Response::new(AppendReply {
            result: Some(result),
            version: cairn_protocol::VERSION.to_owned(),
            metrics: report.metrics,
            release: Some(report.release),
            store_level: report.store_level.into(),
            health: Some(report.health),
        }))
    }

    async fn succeed(&self, request: Request<proto::SucceedRequest>) -> GrpcResult<proto::Blank> {
        let request = self.callers.admit(&self.node, request)?;
        let vote = self.check_target(request.target, request.vote)?;
        if !self.node.may_campaign()
            || self.node.space.is_full()
            || vote != self.node.metrics.borrow().vote
        {
            return Err(Status::failed_precondition("this master cannot become the leader"));
        }
        metrics::ELECTIONS.inc();
        self.node.raft.trigger().elect().await.map_err(unavailable)?;
        Ok(Response::new(proto::Blank {}))
    }

    async fn vote(&self, request: Request<proto::VoteRequest>) -> GrpcResult<proto::VoteReply> {
        let request = self.callers.admit(&self.node, request)?;
        let vote = self.check_target(request.target, request.vote)?;
        // The candidate would win with a log that it cannot apply, and then stop.
        let candidate = request.release.unwrap_or_else(pb::Release::first);
        let level = self.node.store.level();
        if candidate.levels().max < level {
            return Err(Status::failed_precondition(format!(
                "release {:?} does not support the cluster's level, {level}; upgrade this master",
                candidate.version
            )));
        }
        let rpc = VoteRequest::new(vote, request.last_log.map(Into::into));
        if rpc.last_log_id < *self.node.lost_entry.lock() {
            return Err(unavailable("the candidate lacks entries that this master once had"));
        }
        let reply = self.node.raft.vote(rpc).await.map_err(unavailable)?;
        if reply.vote_granted {
            // Give the candidate time to win before campaigning against it.
            *self.node.heard_leader_at.lock() = Instant::now();
        }
        Ok(Response::new(proto::VoteReply {
            vote: Some(reply.vote.into()),
            granted: reply.vote_granted,
            last_log: reply.last_log_id.map(Into::into),
        }))
    }

    async fn install(&self, request: Request<proto::InstallRequest>) -> GrpcResult<Ballot> {
        let request = self.callers.admit(&self.node, request)?;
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
        let reply = self.node.raft.install_snapshot(rpc).await.map_err(unavailable)?;
        Ok(Response::new(reply.vote.into()))
    }
}
