//! The other masters, and Raft's messages to them.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use cairn_masters_client::{GrpcChannels, cause, proto::ProbeReply};
use cairn_protocol::{Level, pb};
use openraft::{
    AnyError, RaftNetwork, RaftNetworkFactory,
    error::{Infallible, InstallSnapshotError, RPCError, RaftError, Unreachable},
    network::{Backoff, RPCOption},
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest,
        InstallSnapshotResponse, VoteRequest, VoteResponse,
    },
};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tonic::{Code, Status, transport::Channel};

use crate::{
    codec::{self, LogId, Malformed, Membership, Peer, StoreId, Types, Vote},
    freshness::Freshness,
    proto::{self, raft_client::RaftClient},
};

pub const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// A master counts as up for this long after it answers the leader.
const SILENCE_MAX: Duration = Duration::from_millis(1500);

/// What this master knows of the other masters, and its connections to them.
pub struct Peers {
    pub channels: GrpcChannels,
    pub freshness: Freshness,
    states: Mutex<BTreeMap<StoreId, PeerState>>,
    /// For each master that has moved: its address in the Raft log, and its current address.
    moved: Mutex<BTreeMap<StoreId, (String, String)>>,
}

/// What the leader tracks for one follower.
#[derive(Default)]
struct PeerState {
    answered_at: Option<Instant>,
    failing: bool,
    report: Option<MemberReport>,
    /// The vote under which this master last led the peer. The fields below hold only for that
    /// vote.
    vote: Option<Vote>,
    /// The last entry that the peer has acknowledged.
    acknowledged: Option<LogId>,
    /// The send time of the last append for which the peer accepted this master as leader.
    followed_at: Option<Instant>,
    /// Why the peer runs but does not replicate, and since when.
    fault: Option<(PeerFault, Instant)>,
    /// The store that the peer is told to set aside, or 0.
    discard: StoreId,
}

/// Why a master that answers does not replicate the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeerFault {
    /// The master's store is unusable, for this reason.
    StoreFailed(String),
    /// The master at the member's address has a different store.
    OtherStore,
    /// The master lacks entries that it acknowledged: its directory was reverted to an earlier
    /// copy.
    Reverted,
}

impl PeerFault {
    fn of(status: &Status) -> Option<Self> {
        match status.code() {
            Code::Aborted => Some(Self::StoreFailed(status.message().to_owned())),
            Code::FailedPrecondition => Some(Self::OtherStore),
            Code::DataLoss => Some(Self::Reverted),
            _ => None,
        }
    }
}

/// What a master reports about itself. A follower does so in its reply to an append.
#[derive(Clone)]
pub struct MemberReport {
    pub release: pb::Release,
    /// Where the master serves its metrics.
    pub metrics: String,
    pub store_level: Level,
    pub health: proto::MasterHealth,
}

impl Peers {
    pub fn new(channels: GrpcChannels, freshness: Freshness) -> Self {
        Self { channels, freshness, states: Mutex::default(), moved: Mutex::default() }
    }

    /// The current address of the member `id`.
    pub fn address(&self, id: StoreId, peer: &Peer) -> String {
        match self.moved.lock().get(&id) {
            Some((logged, found)) if *logged == peer.address => found.clone(),
            _ => peer.address.clone(),
        }
    }

    pub fn client(&self, id: StoreId, peer: &Peer) -> Result<RaftClient<Channel>, Status> {
        self.channels.get(&self.address(id, peer)).map(RaftClient::new)
    }

    pub async fn probe(&self, address: &str) -> Result<ProbeReply, String> {
        self.channels.probe(address, PROBE_TIMEOUT).await
    }

    /// Locks the states of all members, for a change to that of `id`.
    fn state(&self, id: StoreId) -> MappedMutexGuard<'_, PeerState> {
        MutexGuard::map(self.states.lock(), |states| states.entry(id).or_default())
    }

    /// Probes each listed address until it answers, and records the members that have moved. So all
    /// masters can change address at once, when no quorum is left at the old addresses to commit
    /// the change.
    pub async fn locate(&self, listed: &[String], group: &Membership) {
        let locate = async |address: &String| {
            let began = Instant::now();
            let id = loop {
                if let Ok(probed) = self.probe(address).await {
                    break probed.id;
                }
                let pause = began.elapsed() / 4;
                tokio::time::sleep(pause.clamp(RETRY_INTERVAL / 4, Duration::from_secs(3))).await;
            };
            if let Some(peer) = group.get_node(&id).filter(|peer| peer.address != *address) {
                tracing::info!("master {} has moved from {} to {address}", peer.name, peer.address);
                self.moved.lock().insert(id, (peer.address.clone(), address.clone()));
            }
        };
        futures_util::future::join_all(listed.iter().map(locate)).await;
    }

    /// A follower's latest report, if it has ever answered.
    pub fn report(&self, id: StoreId) -> Option<MemberReport> {
        self.states.lock().get(&id)?.report.clone()
    }

    /// The time since the member last answered, if it ever has.
    pub fn silence(&self, id: StoreId) -> Option<Duration> {
        self.states.lock().get(&id)?.answered_at.map(|when| when.elapsed())
    }

    pub fn is_up(&self, id: StoreId) -> bool {
        self.silence(id).is_some_and(|silence| silence < SILENCE_MAX)
    }

    pub fn fault(&self, id: StoreId) -> Option<(PeerFault, Instant)> {
        self.states.lock().get(&id)?.fault.clone()
    }

    /// Whether the member has accepted an append that was sent after `time`.
    pub fn has_followed_since(&self, id: StoreId, time: Instant) -> bool {
        self.states.lock().get(&id).is_some_and(|state| state.followed_at > Some(time))
    }

    /// Tells the master at the address of the member `id` to set `store` aside.
    pub fn request_discard(&self, id: StoreId, store: StoreId) {
        self.state(id).discard = store;
    }

    /// Forgets what a reverted member acknowledged, so that it accepts those entries again.
    pub fn forget_acknowledged(&self, id: StoreId) {
        let state = &mut *self.state(id);
        (state.acknowledged, state.fault, state.discard) = (None, None, 0);
    }

    /// The member's problems, each as text that follows the member's name.
    pub fn problems(&self, id: StoreId) -> Vec<String> {
        let lost = |what| {
            format!(
                "runs, but {what}; it rejoins by itself, or else empty its directory and run \
                 `cairn master add`"
            )
        };
        match self.fault(id) {
            Some((PeerFault::StoreFailed(reason), _)) => vec![format!("has stopped: {reason}")],
            Some((PeerFault::OtherStore, _)) => vec![lost("not with the directory that it had")],
            Some((PeerFault::Reverted, _)) => vec![lost("with an earlier copy of its directory")],
            None if self.is_up(id) => self.report(id).map_or(vec![], |it| it.health.problems),
            None => Vec::new(),
        }
    }
}

impl RaftNetworkFactory<Types> for Arc<Peers> {
    type Network = PeerClient;

    async fn new_client(&mut self, target: StoreId, peer: &Peer) -> PeerClient {
        PeerClient { peers: self.clone(), target, peer: peer.clone() }
    }
}

/// Sends Raft's messages to one other master.
pub struct PeerClient {
    peers: Arc<Peers>,
    target: StoreId,
    peer: Peer,
}

type RpcResult<T, E = Infallible> = Result<T, RPCError<StoreId, Peer, RaftError<StoreId, E>>>;

impl PeerClient {
    fn expected_state(&self, vote: Vote) -> Option<proto::ExpectedState> {
        let state = &mut *self.peers.state(self.target);
        if state.vote < Some(vote) {
            let PeerState { answered_at, failing, report, .. } = std::mem::take(state);
            *state = PeerState { answered_at, failing, report, vote: Some(vote), ..<_>::default() };
        }
        let (acknowledged, discard) = (state.acknowledged.map(Into::into), state.discard);
        (state.vote == Some(vote)).then_some(proto::ExpectedState { acknowledged, discard })
    }

    /// Records why the peer refused a leader's message, if it did.
    fn record_fault<T>(&self, vote: Vote, result: Result<T, Status>) -> Result<T, Status> {
        let fault = result.as_ref().err().and_then(PeerFault::of);
        let state = &mut *self.peers.state(self.target);
        if state.vote == Some(vote)
            && state.fault.as_ref().map(|(known, _)| known) != fault.as_ref()
        {
            // Log a new fault, and cancel a request to discard that was made for the old fault.
            state.failing &= fault.is_none();
            state.discard = 0;
            state.fault = fault.map(|fault| (fault, Instant::now()));
        }
        result
    }

    /// Records whether the peer answered, and logs when that changes.
    fn record_result<T>(&self, result: Result<T, Status>) -> Result<T, Unreachable> {
        let state = &mut *self.peers.state(self.target);
        let was_failing = std::mem::replace(&mut state.failing, result.is_err());
        let (name, address) = (&self.peer.name, self.peers.address(self.target, &self.peer));
        match &result {
            Ok(_) if was_failing => tracing::info!("master {name} at {address} answers again"),
            Err(status) if !was_failing => {
                tracing::warn!("cannot reach master {name} at {address}: {}", cause(status));
            }
            _ => {}
        }
        if result.is_ok() {
            state.answered_at = Some(Instant::now());
        }
        result.map_err(|status| Unreachable::new(&AnyError::error(cause(&status))))
    }
}

impl RaftNetwork<Types> for PeerClient {
    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<AppendEntriesResponse<StoreId>> {
        use proto::append_reply::Result as Reply;
        let last = rpc.entries.last().map(|entry| entry.log_id).or(rpc.prev_log_id);
        let (vote, sent) = (rpc.vote, Instant::now());
        let request = proto::AppendRequest {
            target: self.target,
            vote: Some(rpc.vote.into()),
            previous: rpc.prev_log_id.map(Into::into),
            entries: rpc.entries.into_iter().map(Into::into).collect(),
            committed: rpc.leader_commit.map(Into::into),
            fresh_mark: self.peers.freshness.fresh_mark(),
            expected: self.expected_state(vote),
        };
        let call = async {
            let mut client = self.peers.client(self.target, &self.peer)?;
            let reply = client.append(request).await?.into_inner();
            let state = &mut *self.peers.state(self.target);
            if state.vote == Some(vote) && !matches!(reply.result, Some(Reply::HigherVote(_))) {
                state.followed_at = state.followed_at.max(Some(sent));
            }
            if state.vote == Some(vote) && matches!(reply.result, Some(Reply::Success(_))) {
                state.acknowledged = state.acknowledged.max(last);
            }
            state.report = Some(MemberReport {
                release: reply.release.unwrap_or_else(pb::Release::first),
                metrics: reply.metrics,
                store_level: Level::from_field(reply.store_level),
                health: reply.health.unwrap_or_default(),
            });
            Ok(match reply.result.ok_or(Malformed("result"))? {
                Reply::Success(_) => AppendEntriesResponse::Success,
                Reply::Partial(partial) => {
                    AppendEntriesResponse::PartialSuccess(partial.matching.map(Into::into))
                }
                Reply::Conflict(_) => AppendEntriesResponse::Conflict,
                Reply::HigherVote(vote) => AppendEntriesResponse::HigherVote(vote.into()),
            })
        };
        Ok(self.record_result(self.record_fault(vote, call.await))?)
    }

    async fn install_snapshot(
        &mut self,
        rpc: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> RpcResult<InstallSnapshotResponse<StoreId>, InstallSnapshotError> {
        let request = proto::InstallRequest {
            target: self.target,
            vote: Some(rpc.vote.into()),
            meta: Some((&rpc.meta).into()),
            offset: rpc.offset,
            data: rpc.data,
            done: rpc.done,
            expected: self.expected_state(rpc.vote),
        };
        // After a few failures of one piece openraft starts again from the first piece. That also
        // handles a master that restarted during the transfer.
        let call = async {
            let reply = self.peers.client(self.target, &self.peer)?.install(request).await?;
            Ok(InstallSnapshotResponse { vote: reply.into_inner().into() })
        };
        Ok(self.record_result(self.record_fault(rpc.vote, call.await))?)
    }

    async fn vote(
        &mut self,
        rpc: VoteRequest<StoreId>,
        _: RPCOption,
    ) -> RpcResult<VoteResponse<StoreId>> {
        let request = proto::VoteRequest {
            target: self.target,
            vote: Some(rpc.vote.into()),
            last_log: rpc.last_log_id.map(Into::into),
            release: Some(pb::Release::current()),
        };
        let call = async {
            let mut client = self.peers.client(self.target, &self.peer)?;
            let reply = client.vote(request).await?.into_inner();
            Ok(VoteResponse {
                vote: codec::vote(reply.vote)?,
                vote_granted: reply.granted,
                last_log_id: reply.last_log.map(Into::into),
            })
        };
        Ok(self.record_result(call.await)?)
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(RETRY_INTERVAL))
    }
}
