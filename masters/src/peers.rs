//! The other masters, and Raft's messages to them.

use std::{
    collections::BTreeMap,
    net::{Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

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
use tonic::{Code, transport::Channel};

use crate::{
    channels::{Channels, cause},
    codec::{self, LogId, Malformed, Membership, Peer, StoreId, Types, Vote},
    proto::{self, raft_client::RaftClient},
    vouching::Vouching,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// A master that has answered the leader this lately is up.
const UP_WITHIN: Duration = Duration::from_millis(1500);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a master's address; write HOST:PORT, such as 10.0.0.1:7700 or [fd00::1]:7700"
)]
pub struct BadAddress(String);

/// Checks that `address` is a host name or IP address, and a port.
pub fn check_address(address: &str) -> Result<(), BadAddress> {
    let is_name = |host: &str| {
        (1..=253).contains(&host.len())
            && host.bytes().all(|c| c.is_ascii_alphanumeric() || b"-._".contains(&c))
    };
    let is_v6 = |host: &str| {
        let inner = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        inner.is_some_and(|inner| inner.parse::<Ipv6Addr>().is_ok())
    };
    let is_port = |port: &str| !port.starts_with('+') && port.parse::<u16>().is_ok_and(|p| p != 0);
    let anywhere = address.parse::<SocketAddr>().is_ok_and(|parsed| parsed.ip().is_unspecified());
    match address.rsplit_once(':') {
        Some((host, port)) if (is_name(host) || is_v6(host)) && is_port(port) && !anywhere => {
            Ok(())
        }
        _ => Err(BadAddress(address.to_owned())),
    }
}

/// No lock in this crate guards an invariant that a panic could break halfway.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The other masters, as one of them sees them.
pub struct Peers {
    pub channels: Channels,
    pub vouching: Vouching,
    contacts: Mutex<BTreeMap<StoreId, Contact>>,
    /// For a master found away from its address in the log: that address, and where it is now.
    moved: Mutex<BTreeMap<StoreId, (String, String)>>,
}

#[derive(Default)]
struct Contact {
    answered: Option<Instant>,
    failing: bool,
    report: Option<Report>,
    /// The vote under which this master last led it. The fields below hold only for that one.
    vote: Option<Vote>,
    /// The last entry that it has acknowledged.
    acknowledged: Option<LogId>,
    /// When the last append that it accepted this master's lead for was sent.
    followed: Option<Instant>,
    /// Why it runs but takes no part, and since when.
    absence: Option<(Absence, Instant)>,
    /// The store that it is told to set aside.
    discard: StoreId,
}

/// Why a master that answers takes no part in the group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Absence {
    /// Its store cannot be used, for this reason.
    Failed(String),
    /// The master at its address has another store.
    OtherStore,
    /// It lacks entries that it has acknowledged.
    SetBack,
}

impl Absence {
    fn of(status: &tonic::Status) -> Option<Self> {
        match status.code() {
            Code::Aborted => Some(Self::Failed(status.message().to_owned())),
            Code::FailedPrecondition => Some(Self::OtherStore),
            Code::DataLoss => Some(Self::SetBack),
            _ => None,
        }
    }
}

/// What a follower says of itself when it answers the leader.
#[derive(Clone)]
pub struct Report {
    pub release: pb::Release,
    /// Where it serves its metrics.
    pub metrics: String,
    pub store_level: Level,
    pub condition: proto::Condition,
}

impl Peers {
    pub fn new(channels: Channels, vouching: Vouching) -> Self {
        Self { channels, vouching, contacts: Mutex::default(), moved: Mutex::default() }
    }

    /// Where the member `id` is to be reached.
    pub fn address(&self, id: StoreId, peer: &Peer) -> String {
        match lock(&self.moved).get(&id) {
            Some((logged, found)) if *logged == peer.address => found.clone(),
            _ => peer.address.clone(),
        }
    }

    /// Asks who is at each listed address, until all have answered. This lets masters be given new
    /// addresses all at once, when no quorum could be had at the old ones to record the change.
    pub async fn locate(&self, listed: &[String], group: &Membership) {
        let locate = async |address: &String| {
            let began = Instant::now();
            let id = loop {
                if let Ok(standing) = self.channels.probe(address, Duration::from_secs(1)).await {
                    break standing.id;
                }
                let pause = began.elapsed() / 4;
                tokio::time::sleep(pause.clamp(RETRY_INTERVAL / 4, Duration::from_secs(3))).await;
            };
            if let Some(peer) = group.get_node(&id).filter(|peer| peer.address != *address) {
                tracing::info!("master {} has moved from {} to {address}", peer.name, peer.address);
                lock(&self.moved).insert(id, (peer.address.clone(), address.clone()));
            }
        };
        futures_util::future::join_all(listed.iter().map(locate)).await;
    }

    /// A follower's latest, if it has ever answered.
    pub fn report(&self, id: StoreId) -> Option<Report> {
        lock(&self.contacts).get(&id)?.report.clone()
    }

    /// The time since it last answered, if it ever has.
    pub fn silence(&self, id: StoreId) -> Option<Duration> {
        lock(&self.contacts).get(&id)?.answered.map(|when| when.elapsed())
    }

    pub fn is_up(&self, id: StoreId) -> bool {
        self.silence(id).is_some_and(|silence| silence < UP_WITHIN)
    }

    pub fn absence(&self, id: StoreId) -> Option<(Absence, Instant)> {
        lock(&self.contacts).get(&id)?.absence.clone()
    }

    /// Whether it has accepted an append that was sent after `time`.
    pub fn has_followed_since(&self, id: StoreId, time: Instant) -> bool {
        lock(&self.contacts).get(&id).is_some_and(|contact| contact.followed > Some(time))
    }

    /// Tells the master at the address of the member `id` to set `store` aside.
    pub fn order_discard(&self, id: StoreId, store: StoreId) {
        lock(&self.contacts).entry(id).or_default().discard = store;
    }

    /// Lets a member that was set back have its entries again.
    pub fn forget_acknowledged(&self, id: StoreId) {
        let mut contacts = lock(&self.contacts);
        let contact = contacts.entry(id).or_default();
        (contact.acknowledged, contact.absence, contact.discard) = (None, None, 0);
    }

    /// In words that follow its name.
    pub fn problems(&self, id: StoreId) -> Vec<String> {
        let lost = |what| {
            format!(
                "runs, but {what}; it rejoins by itself, or else empty its directory and run \
                 `cairn master add`"
            )
        };
        match self.absence(id) {
            Some((Absence::Failed(reason), _)) => vec![format!("has stopped: {reason}")],
            Some((Absence::OtherStore, _)) => vec![lost("not with the directory that it had")],
            Some((Absence::SetBack, _)) => vec![lost("with an earlier copy of its directory")],
            None if self.is_up(id) => self.report(id).map_or(vec![], |it| it.condition.problems),
            None => Vec::new(),
        }
    }
}

impl RaftNetworkFactory<Types> for Arc<Peers> {
    type Network = Link;

    async fn new_client(&mut self, target: StoreId, peer: &Peer) -> Link {
        Link { peers: self.clone(), target, peer: peer.clone() }
    }
}

/// Raft's way to one master.
pub struct Link {
    peers: Arc<Peers>,
    target: StoreId,
    peer: Peer,
}

type LinkResult<T, E = Infallible> = Result<T, RPCError<StoreId, Peer, RaftError<StoreId, E>>>;

impl Link {
    fn client(&self) -> Result<RaftClient<Channel>, tonic::Status> {
        self.peers.channels.get(&self.peers.address(self.target, &self.peer)).map(RaftClient::new)
    }

    fn expectation(&self, vote: Vote) -> Option<proto::Expectation> {
        let mut contacts = lock(&self.peers.contacts);
        let contact = contacts.entry(self.target).or_default();
        if contact.vote < Some(vote) {
            let Contact { answered, failing, report, .. } = std::mem::take(contact);
            *contact = Contact { answered, failing, report, vote: Some(vote), ..<_>::default() };
        }
        let (acknowledged, discard) = (contact.acknowledged.map(Into::into), contact.discard);
        (contact.vote == Some(vote)).then_some(proto::Expectation { acknowledged, discard })
    }

    /// Notes why the master refuses a leader's message, if it does.
    fn note_absence<T>(
        &self,
        vote: Vote,
        result: Result<T, tonic::Status>,
    ) -> Result<T, tonic::Status> {
        let absence = result.as_ref().err().and_then(Absence::of);
        let mut contacts = lock(&self.peers.contacts);
        let contact = contacts.entry(self.target).or_default();
        if contact.vote == Some(vote)
            && contact.absence.as_ref().map(|(known, _)| known) != absence.as_ref()
        {
            // A new reason is logged, and an order that was given for the old one lapses.
            contact.failing &= absence.is_none();
            contact.discard = 0;
            contact.absence = absence.map(|absence| (absence, Instant::now()));
        }
        result
    }

    /// Notes whether the master answered, and logs when that changes.
    fn settle<T>(&self, result: Result<T, tonic::Status>) -> Result<T, Unreachable> {
        let mut contacts = lock(&self.peers.contacts);
        let contact = contacts.entry(self.target).or_default();
        let was_failing = std::mem::replace(&mut contact.failing, result.is_err());
        let (name, address) = (&self.peer.name, self.peers.address(self.target, &self.peer));
        match &result {
            Ok(_) if was_failing => tracing::info!("master {name} at {address} answers again"),
            Err(status) if !was_failing => {
                tracing::warn!("cannot reach master {name} at {address}: {}", cause(status));
            }
            _ => {}
        }
        if result.is_ok() {
            contact.answered = Some(Instant::now());
        }
        result.map_err(|status| Unreachable::new(&AnyError::error(cause(&status))))
    }
}

impl RaftNetwork<Types> for Link {
    async fn append_entries(
        &mut self,
        rpc: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> LinkResult<AppendEntriesResponse<StoreId>> {
        use proto::append_reply::Result as Reply;
        let last = rpc.entries.last().map(|entry| entry.log_id).or(rpc.prev_log_id);
        let (vote, sent) = (rpc.vote, Instant::now());
        let request = proto::AppendRequest {
            target: self.target,
            vote: Some(rpc.vote.into()),
            previous: rpc.prev_log_id.map(Into::into),
            entries: rpc.entries.into_iter().map(Into::into).collect(),
            committed: rpc.leader_commit.map(Into::into),
            vouched: self.peers.vouching.applied(),
            expected: self.expectation(vote),
        };
        let call = async {
            let reply = self.client()?.append(request).await?.into_inner();
            let mut contacts = lock(&self.peers.contacts);
            let contact = contacts.entry(self.target).or_default();
            if contact.vote == Some(vote) && !matches!(reply.result, Some(Reply::HigherVote(_))) {
                contact.followed = contact.followed.max(Some(sent));
            }
            if contact.vote == Some(vote) && matches!(reply.result, Some(Reply::Success(_))) {
                contact.acknowledged = contact.acknowledged.max(last);
            }
            contact.report = Some(Report {
                release: reply.release.unwrap_or_else(pb::Release::first),
                metrics: reply.metrics,
                store_level: Level::from_field(reply.store_level),
                condition: reply.condition.unwrap_or_default(),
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
        Ok(self.settle(self.note_absence(vote, call.await))?)
    }

    async fn install_snapshot(
        &mut self,
        rpc: InstallSnapshotRequest<Types>,
        _: RPCOption,
    ) -> LinkResult<InstallSnapshotResponse<StoreId>, InstallSnapshotError> {
        let request = proto::InstallRequest {
            target: self.target,
            vote: Some(rpc.vote.into()),
            meta: Some((&rpc.meta).into()),
            offset: rpc.offset,
            data: rpc.data,
            done: rpc.done,
            expected: self.expectation(rpc.vote),
        };
        // After a few failures of one piece openraft starts again from the first, which also serves
        // a master that restarted in the middle.
        let call = async {
            let vote = self.client()?.install(request).await?.into_inner().into();
            Ok(InstallSnapshotResponse { vote })
        };
        Ok(self.settle(self.note_absence(rpc.vote, call.await))?)
    }

    async fn vote(
        &mut self,
        rpc: VoteRequest<StoreId>,
        _: RPCOption,
    ) -> LinkResult<VoteResponse<StoreId>> {
        let request = proto::VoteRequest {
            target: self.target,
            vote: Some(rpc.vote.into()),
            last_log: rpc.last_log_id.map(Into::into),
            release: Some(pb::Release::current()),
        };
        let call = async {
            let reply = self.client()?.vote(request).await?.into_inner();
            Ok(VoteResponse {
                vote: codec::vote(reply.vote)?,
                vote_granted: reply.granted,
                last_log_id: reply.last_log.map(Into::into),
            })
        };
        Ok(self.settle(call.await)?)
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(RETRY_INTERVAL))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_address_is_a_host_and_a_port() {
        for good in ["10.0.0.1:7700", "[::1]:1", "m-1.example.org:65535", "localhost:80"] {
            assert!(super::check_address(good).is_ok(), "{good}");
        }
        for bad in ["", "m", "m:", ":1", "m:0", "m:65536", "::1:7", "http://m:1", "0.0.0.0:7"] {
            assert!(super::check_address(bad).is_err(), "{bad}");
        }
    }
}
