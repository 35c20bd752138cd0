//! Leading: runs one [`Leader`] for each continuous period with a quorum, and implements
//! [`Consensus`] for it on Raft.

use std::{
    convert::Infallible,
    io::ErrorKind,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use cairn_metadata::{Consensus, Leader, Member, NotLeader, Outcome, State};
use futures_util::{StreamExt, stream::FuturesUnordered};
use openraft::{
    ServerState,
    error::{CheckIsLeaderError, RaftError},
};
use tokio::sync::{mpsc, oneshot};

use crate::{
    Error,
    codec::{RaftMetrics, Vote},
    membership, metrics,
    node::{MasterNode, QueuedCall},
    proto::Batch,
    restored, status,
};

/// A leader that no quorum has answered for this long stops serving, and fails the calls it holds.
const QUORUM_TIMEOUT: Duration = Duration::from_millis(2500);
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// How long a restored master waits for the blank ones to join, before it goes on without them.
const ADD_PEERS_TIMEOUT: Duration = Duration::from_secs(20);
/// The most calls that are handled at once; as many again may queue. Large calls take turns, and
/// even one call for every segment of a large cluster must leave room for heartbeats.
const CALLS_MAX: usize = 8192;
/// A batch takes no further command once it is this large.
const BATCH_BYTES: usize = 256 << 10;

type Proposal = (Vec<u8>, oneshot::Sender<Outcome>);

/// Serves whenever Raft makes this master the leader. Returns only if Raft stops.
pub async fn lead_when_elected(node: &Arc<MasterNode>) -> Result<Infallible, Error> {
    let mut watch =
        LeadershipWatch { node, metrics: node.metrics.clone(), reported_at: Instant::now() };
    loop {
        let vote =
            watch.until(|leadership| leadership.is_some()).await?.expect("it was waited for");
        tokio::select! {
            biased;
            _ = watch.until(|leadership| leadership != Some(vote)) => {}
            () = serve(node, vote) => tokio::time::sleep(WATCH_INTERVAL).await,
        }
        if node.call_queue.lock().take().is_some() {
            tracing::warn!(
                "no longer serving: another master leads, the quorum is lost, or the state has been \
                 recovered"
            );
        }
    }
}

/// Follows Raft's metrics, to tell when this master leads with a quorum.
struct LeadershipWatch<'a> {
    node: &'a MasterNode,
    metrics: tokio::sync::watch::Receiver<RaftMetrics>,
    /// When Raft last reported. It reports nothing while it waits for the disk.
    reported_at: Instant,
}

impl LeadershipWatch<'_> {
    /// Waits until `wanted` accepts the leadership: this master's vote if it leads with a quorum,
    /// and otherwise `None`.
    async fn until(
        &mut self,
        wanted: impl Fn(Option<Vote>) -> bool,
    ) -> Result<Option<Vote>, Error> {
        loop {
            let leadership = {
                let raft = self.metrics.borrow_and_update();
                if raft.has_changed() {
                    self.reported_at = Instant::now();
                }
                if let Err(fatal) = &raft.running_state {
                    return Err(Error::Raft(fatal.to_string()));
                }
                metrics::observe(&raft, self.node.call_queue().is_some());
                let has_quorum = raft.millis_since_quorum_ack.is_some_and(|ms| {
                    Duration::from_millis(ms) + self.reported_at.elapsed() < QUORUM_TIMEOUT
                });
                // Raft keeps a leader that removed itself for a moment, to announce the change.
                let member = raft.membership_config.voter_ids().any(|id| id == raft.id);
                (raft.state == ServerState::Leader && has_quorum && member).then_some(raft.vote)
            };
            if wanted(leadership) {
                return Ok(leadership);
            }
            match tokio::time::timeout(2 * WATCH_INTERVAL, self.metrics.changed()).await {
                Ok(Ok(())) => self.reported_at = Instant::now(),
                Ok(Err(_)) => return Err(Error::Raft("Raft has stopped".to_owned())),
                Err(_) => {}
            }
        }
    }
}

/// Returns when Raft reports that this master no longer leads, or when metadata recovery needs a
/// new `Leader`.
async fn serve(node: &Arc<MasterNode>, vote: Vote) {
    // A new leader does not know which of its entries are committed. Once an entry of its own term
    // is applied, so is everything before that entry.
    let barrier = Batch { term: vote.leader_id.term, commands: Vec::new() };
    if node.raft.client_write(barrier).await.is_err() {
        return;
    }
    let (proposals, proposed) = mpsc::channel(CALLS_MAX);
    let (barriers, asked) = mpsc::channel(CALLS_MAX);
    let (call_queue, calls) = mpsc::channel(CALLS_MAX);
    let term = LeaderTerm { node: node.clone(), proposals, barriers, began: Instant::now() };
    *node.call_queue.lock() = Some(call_queue);
    tracing::info!(term = vote.leader_id.term, "leading");
    let (report, peers_added) = oneshot::channel();
    let add_peers = async {
        membership::finish_interrupted_change(node).await;
        restored::add_blank_peers(node).await;
        report.send(()).ok();
        std::future::pending().await
    };
    tokio::select! {
        () = node.state.run(move || lead(term, calls, peers_added)) => {}
        () = add_peers => {}
        () = commit_batches(node, vote, proposed) => {}
        () = confirm_barriers(node, vote, asked) => {}
    }
}

async fn lead(
    term: LeaderTerm,
    calls: mpsc::Receiver<QueuedCall>,
    peers_added: oneshot::Receiver<()>,
) {
    // A restored state that metadata recovery has yet to check may still lack the group's other
    // members.
    let awaits_group = term.read(State::is_restored);
    let settings = term.node.config.settings.clone();
    let leader = Leader::new(term, settings);
    let decide = async {
        if awaits_group {
            tokio::time::timeout(ADD_PEERS_TIMEOUT, peers_added).await.ok();
        }
        leader.run().await;
    };
    tokio::select! {
        () = decide => {}
        never = answer_calls(&leader, calls) => match never {},
    }
}

async fn answer_calls(
    leader: &Leader<LeaderTerm>,
    mut calls: mpsc::Receiver<QueuedCall>,
) -> Infallible {
    let mut running = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some((caller, request, mut reply)) = calls.recv(), if running.len() < CALLS_MAX => {
                running.push(async move {
                    tokio::select! {
                        biased;
                        () = reply.closed() => {}
                        answer = leader.handle(&caller, request) => drop(reply.send(answer)),
                    }
                });
            }
            Some(()) = running.next() => {}
            else => std::future::pending().await,
        }
    }
}

/// Group commit: whatever is proposed while one entry is being flushed shares the next.
async fn commit_batches(node: &MasterNode, vote: Vote, mut proposed: mpsc::Receiver<Proposal>) {
    while let Some(first) = proposed.recv().await {
        let mut bytes = first.0.len();
        let mut batch = vec![first];
        while bytes < BATCH_BYTES
            && let Ok(next) = proposed.try_recv()
        {
            bytes += next.0.len();
            batch.push(next);
        }
        let (commands, waiters): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let _exclusive = node.proposing.lock().await;
        let _timer = metrics::COMMIT_SECONDS.start_timer();
        let written = node.raft.client_write(Batch { term: vote.leader_id.term, commands }).await;
        let outcomes = written.map(|written| written.data.outcomes).unwrap_or_default();
        if outcomes.len() != waiters.len() {
            return;
        }
        metrics::COMMANDS.inc_by(outcomes.len() as u64);
        for (waiter, outcome) in waiters.into_iter().zip(outcomes) {
            waiter.send(outcome).ok();
        }
    }
}

/// One round of heartbeats serves every read barrier that was asked for before it began.
async fn confirm_barriers(
    node: &MasterNode,
    vote: Vote,
    mut asked: mpsc::Receiver<oneshot::Sender<()>>,
) {
    let mut waiters = Vec::new();
    while asked.recv_many(&mut waiters, CALLS_MAX).await > 0 {
        loop {
            match node.raft.ensure_linearizable().await {
                Ok(_) => break,
                Err(RaftError::APIError(CheckIsLeaderError::QuorumNotEnough(_))) => {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                Err(_) => return,
            }
        }
        if node.raft.with_raft_state(|state| *state.vote_ref()).await != Ok(vote) {
            return;
        }
        for waiter in waiters.drain(..) {
            waiter.send(()).ok();
        }
    }
}

/// The [`Consensus`] of one term, which passes proposals and read barriers to Raft's thread. The
/// `Leader` uses it on the state's thread.
struct LeaderTerm {
    node: Arc<MasterNode>,
    proposals: mpsc::Sender<Proposal>,
    barriers: mpsc::Sender<oneshot::Sender<()>>,
    began: Instant,
}

impl Consensus for LeaderTerm {
    fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.node.state.read())
    }

    async fn propose(&self, command: Vec<u8>) -> Result<Outcome, NotLeader> {
        let (waiter, outcome) = oneshot::channel();
        self.proposals.send((command, waiter)).await.map_err(|_| self.node.not_leader())?;
        outcome.await.map_err(|_| self.node.not_leader())
    }

    async fn confirm_leadership(&self) -> Result<(), NotLeader> {
        let (waiter, confirmed) = oneshot::channel();
        self.barriers.send(waiter).await.map_err(|_| self.node.not_leader())?;
        confirmed.await.map_err(|_| self.node.not_leader())
    }

    fn now(&self) -> Duration {
        self.began.elapsed()
    }

    fn unix_time(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    async fn sleep(&self, duration: Duration) {
        tokio::time::sleep(duration).await;
    }

    fn random(&self) -> u64 {
        fastrand::u64(..)
    }

    fn secret(&self) -> [u8; 32] {
        cairn_security::random_secret()
    }

    fn members(&self) -> Vec<Member> {
        status::voters(&self.node)
    }

    fn is_fresh(&self) -> bool {
        self.node.peers.freshness.is_fresh()
    }

    fn set_fresh(&self, is_latest: bool) {
        self.node.peers.freshness.set(is_latest);
    }

    async fn is_refused_at(&self, address: SocketAddr) -> bool {
        let connected = tokio::net::TcpStream::connect(address).await;
        connected.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    }

    async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        match tokio::task::spawn_blocking(work).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down.
            Err(_) => std::future::pending().await,
        }
    }
}
