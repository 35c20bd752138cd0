//! What the tasks and services of a running master share, and what follows from that alone.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use cairn_masters_client::proto::ProbeReply;
use cairn_metadata::NotLeader;
use cairn_protocol::pb;
use cairn_security::{Guard, Principal};
use openraft::ServerState;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, mpsc, oneshot, watch};

use crate::{
    Config,
    codec::{self, LogId, Raft, RaftMetrics, StoreId, StoredMembership},
    leaderless::LeaderContact,
    peers::{MemberReport, Peers},
    space::SpaceMonitor,
    store::{Reset, SharedState, Store, StoreError},
    thread::SideThread,
};

/// How long a master reports `lost_store` after a leader addressed it under another identifier.
const LOST_STORE_EXPIRY: Duration = Duration::from_secs(10);

/// A call that is queued for the `Leader` of the current term, with the channel for its reply.
pub type QueuedCall = (Arc<Principal>, pb::Request, oneshot::Sender<pb::Reply>);

/// The state that a running master's tasks share.
pub struct MasterNode {
    pub id: StoreId,
    /// With `masters` sorted.
    pub config: Config,
    pub guard: Guard,
    /// Set once the master must restart to set its store aside. It then refuses votes and appends.
    pub resetting: SetOnce<()>,
    pub raft: Raft,
    pub metrics: watch::Receiver<RaftMetrics>,
    pub store: Store,
    pub state: SharedState,
    pub peers: Arc<Peers>,
    pub heard_leader_at: Mutex<Instant>,
    pub leader_contact: LeaderContact,
    /// When a leader last addressed this master under another store's identifier, which shows that
    /// its directory was lost.
    pub misaddressed_at: Mutex<Option<Instant>>,
    /// The queue of calls for the `Leader`. `None` unless this master serves.
    pub call_queue: Mutex<Option<mpsc::Sender<QueuedCall>>>,
    pub changing_members: tokio::sync::Mutex<()>,
    /// The process is about to exit or restart the master, so the master does not campaign.
    pub stopping: AtomicBool,
    /// Held while a batch is committed. A leadership transfer takes it to stop the log from
    /// growing.
    pub proposing: tokio::sync::Mutex<()>,
    /// A problem that the process has reported through `MasterControl`.
    pub process_problem: Arc<Mutex<Option<String>>>,
    pub runtime: tokio::runtime::Handle,
    /// Serves all but the masters' own connections. Thousands of calls at once would otherwise keep
    /// Raft's heartbeats and probes waiting.
    pub connections: SideThread,
    pub space: SpaceMonitor,
    /// The last entry that this master acknowledged and then lost, because its directory was
    /// reverted. The store keeps a copy.
    pub lost_entry: Mutex<Option<LogId>>,
}

impl MasterNode {
    /// The group's latest membership, which may not be committed yet.
    pub fn group(&self) -> Arc<StoredMembership> {
        self.metrics.borrow().membership_config.clone()
    }

    pub fn restart_with(&self, reset: Reset) -> Result<(), StoreError> {
        reset.request(&self.config.directory)?;
        self.stopping.store(true, Ordering::Relaxed);
        self.resetting.set(()).ok();
        Ok(())
    }

    /// The last entry in this master's Raft log or Raft snapshot.
    pub fn last_entry(&self) -> Result<Option<LogId>, StoreError> {
        Ok(self.store.log_state()?.last_log_id.max(self.state.summary().applied))
    }

    pub fn may_campaign(&self) -> bool {
        let lost_entry = *self.lost_entry.lock();
        !self.stopping.load(Ordering::Relaxed)
            && (lost_entry.is_none() || self.last_entry().is_ok_and(|last| last >= lost_entry))
    }

    pub fn own_report(&self) -> MemberReport {
        let mut health = self.space.health();
        health.problems.extend(self.process_problem.lock().clone());
        health.leaderless_ms = self.leader_contact.gap_ms();
        let metrics = self.config.metrics.map(|at| at.to_string()).unwrap_or_default();
        let (release, store_level) = (pb::Release::current(), self.store.level());
        MemberReport { release, metrics, store_level, health }
    }

    /// A member's latest report, unless it is a follower that has never answered.
    pub fn report(&self, id: StoreId) -> Option<MemberReport> {
        if id == self.id { Some(self.own_report()) } else { self.peers.report(id) }
    }

    /// A member's known problems, other than being down.
    pub fn problems_of(&self, id: StoreId) -> Vec<String> {
        if id == self.id { self.own_report().health.problems } else { self.peers.problems(id) }
    }

    pub fn call_queue(&self) -> Option<mpsc::Sender<QueuedCall>> {
        self.call_queue.lock().clone().filter(|call_queue| !call_queue.is_closed())
    }

    pub fn leader_silence(&self) -> Duration {
        self.heard_leader_at.lock().elapsed()
    }

    pub fn probe_reply(&self) -> ProbeReply {
        // An unreadable store soon stops Raft, and until then must not look blank.
        let log = self.store.log_state().map(|log| log.last_log_id);
        let (metrics, summary) = (self.metrics.borrow(), self.state.summary());
        let members = metrics.membership_config.nodes();
        let is_alone = self.config.masters.len() == 1;
        // This expires so that blank masters can bootstrap once the old leader is gone too.
        let is_valid = |at: Instant| is_alone || at.elapsed() < LOST_STORE_EXPIRY;
        let is_misaddressed = self.misaddressed_at.lock().is_some_and(is_valid);
        ProbeReply {
            id: self.id,
            name: self.config.name.clone(),
            cluster: summary.cluster.0,
            blank: matches!(log, Ok(None)) && metrics.current_term == 0,
            listed: self.config.masters.clone(),
            serving: self.call_queue().is_some(),
            leads: metrics.state == ServerState::Leader,
            silence_ms: self.leader_silence().as_millis().try_into().unwrap_or(u64::MAX),
            last_log: log.ok().flatten().map(codec::log_id_for_probe),
            members: members.map(|(&id, peer)| self.peers.address(id, peer)).collect(),
            lost_store: is_misaddressed || is_alone && self.store.is_for_rejoining(),
            release: Some(pb::Release::current()),
            has_had_volumes: summary.has_had_volumes,
        }
    }

    pub fn is_up(&self, id: StoreId) -> bool {
        id == self.id || self.peers.is_up(id)
    }

    /// The error that redirects a caller to the leader, if another master leads.
    pub fn not_leader(&self) -> NotLeader {
        let metrics = self.metrics.borrow();
        let leader = metrics.current_leader.filter(|&id| id != self.id);
        let group = metrics.membership_config.membership();
        let address = leader.and_then(|id| Some(self.peers.address(id, group.get_node(&id)?)));
        NotLeader { leader: address.unwrap_or_default() }
    }
}
