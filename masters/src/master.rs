//! One master: its configuration, what its tasks share, and how they start.

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use cairn_masters_client::{GrpcChannels, proto::ProbeReply};
use cairn_metadata::{Member, NotLeader, Settings};
use cairn_protocol::pb;
use cairn_security::{Guard, Principal};
use futures_util::future::LocalBoxFuture;
use openraft::{RaftMetrics, ServerState, SnapshotPolicy};
use tokio::{
    net::TcpListener,
    runtime::Handle,
    sync::{Notify, mpsc, oneshot, watch},
};

use crate::{
    MasterControl,
    audit::AuditLog,
    backup::BackupCache,
    bootstrap,
    codec::{self, LogId, Peer, Raft, StoreId},
    election,
    freshness::Freshness,
    leaderless::{self, LeaderContact},
    metrics,
    peers::{Peers, lock},
    proto,
    raft_callers::RaftCallers,
    rejoin, restored, service,
    space::{self, SpaceMonitor},
    store::{Reset, SharedState, StateMachine, Store, StoreError},
    term,
    thread::SideThread,
};

/// How long a master reports `lost_store` after a leader addressed it under another identifier.
const LOST_STORE_EXPIRY: Duration = Duration::from_secs(10);
const RESTART_DELAY: Duration = Duration::from_millis(50);

/// What a master needs to start.
#[derive(Clone, Debug)]
pub struct Config {
    pub name: String,
    pub directory: PathBuf,
    /// Every master as HOST:PORT, this one included. The list bootstraps a new group; from then on
    /// the Raft log records the members.
    pub masters: Vec<String>,
    /// How many entries the Raft log gains before a Raft snapshot is taken. A large state waits
    /// longer.
    pub snapshot_after_entries: u64,
    pub settings: Settings,
    /// Where this process serves metrics. The other masters pass the address on to Prometheus.
    pub metrics: Option<SocketAddr>,
}

impl Config {
    pub fn new(name: String, directory: PathBuf, masters: Vec<String>) -> Self {
        Self {
            name,
            directory,
            masters,
            snapshot_after_entries: 4096,
            settings: <_>::default(),
            metrics: None,
        }
    }
}

/// Why a master stopped, or did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the master's directory {directory:?}: {cause}")]
    Store { directory: PathBuf, cause: StoreError },
    #[error("the master cannot go on: {0}")]
    Raft(String),
    #[error("the master's gRPC service failed: {0}")]
    Service(tonic::transport::Error),
    /// Not a failure: the caller must open the master again at once.
    #[error("the master sets its store aside, and starts again")]
    Restart,
}

impl Error {
    /// Whether freeing space on the file system cures the error.
    pub fn is_out_of_space(&self) -> bool {
        matches!(self, Self::Store { cause: StoreError::Full, .. })
    }

    /// Whether the configuration or the release does not match the directory.
    pub fn is_mismatch(&self) -> bool {
        use StoreError::{Foreign, InUse, Owner, Version};
        matches!(self, Self::Store { cause: Foreign | InUse | Owner(_) | Version(_), .. })
    }
}

/// A master whose store is open.
pub struct Master {
    config: Config,
    store: Store,
    machine: StateMachine,
}

impl Master {
    /// Opens or creates the master's directory, and loads its snapshot.
    pub fn open(config: Config) -> Result<Self, Error> {
        let failed = |cause| Error::Store { directory: config.directory.clone(), cause };
        // A group of one does not need its own address, and learns it when it adds the other
        // masters.
        let member = Peer { name: config.name.clone(), address: String::new() };
        Reset::finish(&config.directory, &member).map_err(failed)?;
        let store = Store::open(&config.directory, &config.name).map_err(failed)?;
        let mut machine = StateMachine::load(store.clone()).map_err(failed)?;
        machine.snapshot_after_entries = config.snapshot_after_entries;
        Ok(Self { config, store, machine })
    }

    /// Serves, with `guard`'s credential, until something fails. Whatever a master has acknowledged
    /// is on disk, so dropping its runtime stops it safely. Only that releases the lock on its
    /// directory.
    ///
    /// The future is boxed so that Raft and gRPC are compiled once, here, and not in each caller.
    pub fn run(
        self,
        listener: TcpListener,
        guard: Guard,
        control: MasterControl,
    ) -> LocalBoxFuture<'static, Error> {
        let (store, directory) = (self.store.clone(), self.config.directory.clone());
        Box::pin(async move {
            let error = self.serve(listener, guard, control).await;
            metrics::SERVING.set(0);
            // Raft reduces the store's errors to text, so prefer the store's own error.
            store.failure().map_or(error, |cause| Error::Store { directory, cause })
        })
    }

    async fn serve(self, listener: TcpListener, guard: Guard, control: MasterControl) -> Error {
        let Self { config, store, machine } = self;
        let lost_entry = match store.lost_entry() {
            Ok(lost_entry) => lost_entry,
            Err(cause) => return Error::Store { directory: config.directory, cause },
        };
        let (state, channels) = (machine.state(), GrpcChannels::for_raft(guard.clone()));
        let peers = Arc::new(Peers::new(channels, Freshness::new(state.clone())));
        let raft_config = Arc::new(raft_config(&config));
        let raft = Raft::new(store.id(), raft_config, peers.clone(), store.clone(), machine).await;
        let raft = match raft {
            Ok(raft) => raft,
            Err(fatal) => return Error::Raft(fatal.to_string()),
        };
        let mut listed = config.masters;
        listed.sort();
        listed.dedup();
        let node = Arc::new(MasterNode {
            id: store.id(),
            name: config.name,
            guard,
            audit: AuditLog::new(&config.directory),
            leader_contact: LeaderContact::load(&config.directory),
            directory: config.directory,
            restart: Notify::new(),
            listed,
            metrics: raft.metrics(),
            raft,
            store,
            state,
            peers,
            heard_leader_at: Mutex::new(Instant::now()),
            misaddressed_at: Mutex::new(None),
            raft_callers: RaftCallers::default(),
            call_queue: Mutex::new(None),
            changing_members: tokio::sync::Mutex::new(()),
            metrics_address: config.metrics.map(|at| at.to_string()).unwrap_or_default(),
            stopping: AtomicBool::new(false),
            proposing: tokio::sync::Mutex::new(()),
            backup_cache: BackupCache::default(),
            control: control.clone(),
            runtime: Handle::current(),
            connections: SideThread::default(),
            space: SpaceMonitor::default(),
            lost_entry: Mutex::new(lost_entry),
            is_resetting: AtomicBool::new(false),
        });
        control.attach(&node);
        let group = node.raft.with_raft_state(|raft| raft.membership_state.effective().clone());
        if let Ok(group) = group.await {
            let node = node.clone();
            tokio::spawn(async move { node.peers.locate(&node.listed, group.membership()).await });
        }
        let elections = async {
            bootstrap::bootstrap(&node).await;
            restored::await_blank_peers(&node).await;
            election::campaign_if_alone(&node).await;
            election::campaign_when_needed(&node).await
        };
        tokio::select! {
            error = service::serve(node.clone(), listener) => error,
            error = term::lead_when_elected(&node, &config.settings) => error,
            () = node.restart.notified() => {
                // Give the call that requested the restart time to send its reply.
                tokio::time::sleep(RESTART_DELAY).await;
                Error::Restart
            }
            never = elections => match never {},
            never = node.refresh_trust() => match never {},
            never = node.take_snapshots() => match never {},
            never = leaderless::record(&node) => match never {},
            never = space::watch(&node) => match never {},
            never = rejoin::rejoin_members(&node) => match never {},
        }
    }
}

fn raft_config(config: &Config) -> openraft::Config {
    let lease_ms = election::LEASE.as_millis().try_into().expect("a short time");
    openraft::Config {
        // openraft sends a heartbeat every 1.5 times this, and waits this long for an answer.
        heartbeat_interval: 200,
        // `election` decides when to campaign, so only the maximum matters: it is the lease.
        enable_elect: false,
        election_timeout_min: lease_ms - 1,
        election_timeout_max: lease_ms,
        install_snapshot_timeout: 30_000,
        snapshot_max_chunk_size: 1 << 20,
        // The state machine decides, since it knows the sizes of the log and of the state.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: config.snapshot_after_entries / 4,
        ..openraft::Config::default()
    }
}

/// A call that is queued for the `Leader` of the current term, with the channel for its reply.
pub(crate) type QueuedCall = (Arc<Principal>, pb::Request, oneshot::Sender<pb::Reply>);

/// The state that a running master's tasks share.
pub(crate) struct MasterNode {
    pub id: StoreId,
    pub name: String,
    pub guard: Guard,
    pub audit: AuditLog,
    pub directory: PathBuf,
    restart: Notify,
    /// The masters' addresses from the configuration, sorted.
    pub listed: Vec<String>,
    pub raft: Raft,
    pub metrics: watch::Receiver<RaftMetrics<StoreId, Peer>>,
    pub store: Store,
    pub state: SharedState,
    pub peers: Arc<Peers>,
    pub heard_leader_at: Mutex<Instant>,
    pub leader_contact: LeaderContact,
    /// When a leader last addressed this master under another store's identifier, which shows that
    /// its directory was lost.
    pub misaddressed_at: Mutex<Option<Instant>>,
    pub raft_callers: RaftCallers,
    /// The queue of calls for the `Leader`. `None` unless this master serves.
    pub call_queue: Mutex<Option<mpsc::Sender<QueuedCall>>>,
    pub changing_members: tokio::sync::Mutex<()>,
    pub metrics_address: String,
    /// The process is about to exit or restart the master, so the master does not campaign.
    pub stopping: AtomicBool,
    /// Held while a batch is committed. A leadership transfer takes it to stop the log from
    /// growing.
    pub proposing: tokio::sync::Mutex<()>,
    pub backup_cache: BackupCache,
    control: MasterControl,
    pub runtime: Handle,
    /// Serves all but the masters' own connections. Thousands of calls at once would otherwise keep
    /// Raft's heartbeats and probes waiting.
    pub connections: SideThread,
    pub space: SpaceMonitor,
    /// The last entry that this master acknowledged and then lost, because its directory was
    /// reverted. The store keeps a copy.
    pub lost_entry: Mutex<Option<LogId>>,
    /// The store is about to be set aside, so this master refuses further votes and appends.
    pub is_resetting: AtomicBool,
}

impl MasterNode {
    /// Copies revocations from the state to the guard, so that this master calls no revoked master.
    async fn refresh_trust(&self) -> std::convert::Infallible {
        loop {
            let known_serial = self.guard.trust_serial();
            self.guard.update_trust(
                &self.state.inspect(|it| it.trust(pb::GetTrust { known_serial })).await,
            );
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn take_snapshots(&self) -> std::convert::Infallible {
        loop {
            self.store.until_snapshot_is_due().await;
            // A failure of Raft itself is reported by the task that watches its metrics.
            self.raft.trigger().snapshot().await.ok();
        }
    }

    pub fn restart_with(&self, reset: Reset) -> Result<(), StoreError> {
        reset.request(&self.directory)?;
        self.stopping.store(true, Ordering::Relaxed);
        self.is_resetting.store(true, Ordering::Relaxed);
        self.restart.notify_one();
        Ok(())
    }

    /// The last entry in this master's Raft log or Raft snapshot.
    pub fn last_entry(&self) -> Result<Option<LogId>, StoreError> {
        Ok(self.store.log_state()?.last_log_id.max(self.state.applied().0))
    }

    pub fn may_campaign(&self) -> bool {
        let lost_entry = *lock(&self.lost_entry);
        !self.stopping.load(Ordering::Relaxed)
            && (lost_entry.is_none() || self.last_entry().is_ok_and(|last| last >= lost_entry))
    }

    pub fn health(&self) -> proto::MasterHealth {
        let mut health = self.space.health();
        health.problems.extend(self.control.problem());
        health.leaderless_ms = self.leader_contact.gap_ms();
        health
    }

    /// A member's known problems, other than being down.
    pub fn problems_of(&self, id: StoreId) -> Vec<String> {
        match id == self.id {
            true => self.health().problems,
            false => self.peers.problems(id),
        }
    }

    pub fn call_queue(&self) -> Option<mpsc::Sender<QueuedCall>> {
        lock(&self.call_queue).clone().filter(|call_queue| !call_queue.is_closed())
    }

    pub fn leader_silence(&self) -> Duration {
        lock(&self.heard_leader_at).elapsed()
    }

    pub fn probe_reply(&self) -> ProbeReply {
        // An unreadable store soon stops Raft, and until then must not look blank.
        let log = self.store.log_state().map(|log| log.last_log_id);
        let metrics = self.metrics.borrow();
        let members = metrics.membership_config.nodes();
        ProbeReply {
            id: self.id,
            name: self.name.clone(),
            cluster: self.state.cluster().0,
            blank: matches!(log, Ok(None)) && metrics.current_term == 0,
            listed: self.listed.clone(),
            serving: self.call_queue().is_some(),
            leads: metrics.state == ServerState::Leader,
            silence_ms: self.leader_silence().as_millis().try_into().unwrap_or(u64::MAX),
            last_log: log.ok().flatten().map(codec::log_id_for_probe),
            members: members.map(|(&id, peer)| self.peers.address(id, peer)).collect(),
            // This expires so that blank masters can bootstrap once the old leader is gone too.
            lost_store: lock(&self.misaddressed_at)
                .is_some_and(|at| self.listed.len() == 1 || at.elapsed() < LOST_STORE_EXPIRY)
                || self.listed.len() == 1 && self.store.is_for_rejoining(),
            release: Some(pb::Release::current()),
            has_had_volumes: self.state.has_had_volumes(),
        }
    }

    pub fn is_up(&self, id: StoreId) -> bool {
        id == self.id || self.peers.is_up(id)
    }

    pub fn voters(&self) -> Vec<Member> {
        let group = self.metrics.borrow().membership_config.clone();
        let mut members: Vec<_> = (group.nodes())
            .filter(|(id, _)| group.voter_ids().any(|voter| voter == **id))
            .map(|(&id, peer)| Member {
                name: peer.name.clone(),
                address: self.peers.address(id, peer),
                up: self.is_up(id),
                silence: self.peers.silence(id).filter(|_| id != self.id).unwrap_or_default(),
                leads: id == self.id,
                problems: self.problems_of(id),
                leaderless_ms: match id == self.id {
                    true => self.leader_contact.gap_ms(),
                    false => self.peers.report(id).map_or(0, |it| it.health.leaderless_ms),
                },
                release: match id == self.id {
                    true => Some(pb::Release::current()),
                    false => self.peers.report(id).map(|report| report.release),
                },
            })
            .collect();
        members.sort_by(|a, b| a.name.cmp(&b.name));
        members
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

#[cfg(test)]
mod tests {
    use cairn_masters_client::GrpcTransport;
    use cairn_protocol::control::Masters;
    use cairn_security::{Authority, CredentialSpec, Role};
    use futures_util::future::{join_all, select_all};
    use tokio::time::sleep;

    use super::*;

    /// A blocked command gives up after this long, so that a master that waits for it fails the
    /// test.
    const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);

    #[tokio::test]
    async fn heartbeats_go_on_however_long_a_command_takes() {
        let root = tempfile::tempdir().unwrap();
        let authority = Authority::create(&root.path().join("authority"), "test").unwrap();
        let path = root.path().join("node");
        authority.issue(&CredentialSpec::new(Principal::new(Role::Node, "node")), &path).unwrap();
        let guard = Guard::load(&path).unwrap();
        let ports = join_all([(); 3].map(|()| TcpListener::bind("127.0.0.1:0"))).await;
        let ports: Vec<_> = ports.into_iter().map(Result::unwrap).collect();
        let list: Vec<_> = ports.iter().map(|it| it.local_addr().unwrap().to_string()).collect();
        let (mut states, mut masters) = (Vec::new(), Vec::new());
        for (port, name) in ports.into_iter().zip(["a", "b", "c"]) {
            let config = Config::new(name.into(), root.path().join(name), list.clone());
            let master = Master::open(config).unwrap();
            states.push(master.machine.state());
            masters.push(master.run(port, guard.clone(), MasterControl::default()));
        }
        let client =
            Masters::new(GrpcTransport::new(list.clone(), guard.clone(), Handle::current()));
        let call = async || while client.call(pb::ListVolumes {}).await.is_err() {};
        let channels = GrpcChannels::new(guard);
        let is_led = async || {
            let probes = list.iter().map(|at| channels.probe(at, Duration::from_secs(1)));
            let all: Vec<_> = join_all(probes).await.into_iter().flatten().collect();
            let follows =
                |it: &&ProbeReply| u128::from(it.silence_ms) < election::LEASE.as_millis();
            all.iter().any(|it| it.leads)
                && all.iter().filter(|it| !it.leads).filter(follows).count() == 2
        };

        let scenario = async {
            call().await;
            let (mut ends, mut commands) = (Vec::new(), Vec::new());
            for state in states {
                let ((begin, begun), (end, ended)) =
                    (oneshot::channel(), std::sync::mpsc::channel());
                let shared = state.clone();
                let command = move || {
                    std::future::ready(shared.change(shared.applied().0, |_| {
                        begin.send(()).unwrap();
                        ended.recv_timeout(COMMAND_TIMEOUT)
                    }))
                };
                commands.push(tokio::spawn(async move { state.run(command).await }));
                begun.await.unwrap();
                ends.push(end);
            }
            let observe = async {
                sleep(3 * election::LEASE).await;
                while !is_led().await {
                    sleep(Duration::from_millis(50)).await;
                }
                ends.iter().for_each(|end| end.send(()).expect("the command still runs"));
            };
            tokio::join!(call(), observe);
            assert!(join_all(commands).await.into_iter().all(|it| it.unwrap().is_ok()));
        };
        tokio::select! {
            (error, ..) = select_all(masters) => panic!("{error}"),
            () = scenario => {}
        }
    }
}
