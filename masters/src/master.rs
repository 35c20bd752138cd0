//! One master: opening its directory, and starting its tasks.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use cairn_masters_client::GrpcChannels;
use cairn_protocol::pb;
use cairn_security::Guard;
use futures_util::future::LocalBoxFuture;
use openraft::SnapshotPolicy;
use parking_lot::Mutex;
use tokio::{net::TcpListener, runtime::Handle, sync::SetOnce, time::sleep};

use crate::{
    Config, Error, MasterControl, bootstrap,
    codec::Raft,
    election,
    freshness::Freshness,
    leaderless::{self, LeaderContact},
    leadership_transfer, metrics,
    node::MasterNode,
    peers::Peers,
    rejoin, restored, service,
    space::SpaceMonitor,
    store::{RaftLog, Reset, SharedState, SnapshotStore, StateMachine, Store},
    term,
    thread::SideThread,
};

const RESTART_DELAY: Duration = Duration::from_millis(50);

/// A master whose store is open.
pub struct Master {
    config: Config,
    store: Store,
    machine: StateMachine,
}

impl Master {
    /// Opens or creates the master's directory, and loads its snapshot.
    pub fn open(config: Config) -> Result<Self, Error> {
        let failed = |cause| Error::store(&config, cause);
        Reset::finish(&config.directory, &config.name).map_err(failed)?;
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
            let Err(error) = self.serve(listener, guard, control).await;
            metrics::SERVING.set(0);
            // Raft reduces the store's errors to text, so prefer the store's own error.
            store.failure().map_or(error, |cause| Error::Store { directory, cause })
        })
    }

    async fn serve(
        self,
        listener: TcpListener,
        guard: Guard,
        control: MasterControl,
    ) -> Result<Infallible, Error> {
        let Self { mut config, store, machine } = self;
        config.masters.sort();
        config.masters.dedup();
        let lost_entry = store.lost_entry().map_err(|cause| Error::store(&config, cause))?;
        let (state, snapshots) = (machine.state.clone(), machine.snapshots.clone());
        let channels = GrpcChannels::for_raft(guard.clone());
        let peers = Arc::new(Peers::new(channels, Freshness::new(state.clone())));
        let log = RaftLog { store: store.clone(), snapshots: snapshots.clone() };
        let raft = Raft::new(store.id(), raft_config(&config).into(), peers.clone(), log, machine);
        let raft = raft.await.map_err(|fatal| Error::Raft(fatal.to_string()))?;
        let node = Arc::new(MasterNode {
            id: store.id(),
            guard,
            leader_contact: LeaderContact::load(&config.directory),
            config,
            resetting: SetOnce::new(),
            metrics: raft.metrics(),
            raft,
            store,
            state,
            peers,
            heard_leader_at: Mutex::new(Instant::now()),
            misaddressed_at: Mutex::new(None),
            call_queue: Mutex::new(None),
            changing_members: tokio::sync::Mutex::new(()),
            stopping: AtomicBool::new(false),
            proposing: tokio::sync::Mutex::new(()),
            process_problem: control.problem.clone(),
            runtime: Handle::current(),
            connections: SideThread::default(),
            space: SpaceMonitor::default(),
            lost_entry: Mutex::new(lost_entry),
        });
        control.attach(&node);
        let group = node.raft.with_raft_state(|raft| raft.membership_state.effective().clone());
        if let Ok(group) = group.await {
            let (peers, listed) = (node.peers.clone(), node.config.masters.clone());
            tokio::spawn(async move { peers.locate(&listed, group.membership()).await });
        }
        let elections = async {
            bootstrap::bootstrap(&node).await;
            restored::await_blank_peers(&node).await;
            election::campaign_if_alone(&node).await;
            election::campaign_when_needed(&node).await
        };
        tokio::select! {
            error = service::serve(node.clone(), listener) => Err(error),
            stopped = term::lead_when_elected(&node) => stopped,
            () = node.resetting.wait() => {
                // Give the call that requested the restart time to send its reply.
                sleep(RESTART_DELAY).await;
                Err(Error::Restart)
            }
            never = elections => match never {},
            never = refresh_trust(&node.guard, &node.state) => match never {},
            never = take_snapshots(&node.raft, &snapshots) => match never {},
            never = record_leader_contact(&node) => match never {},
            never = leadership_transfer::watch_space(&node, &snapshots) => match never {},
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

/// Copies revocations from the state to the guard, so that this master calls no revoked master.
async fn refresh_trust(guard: &Guard, state: &SharedState) -> Infallible {
    loop {
        let request = pb::GetTrust { known_serial: guard.trust_serial() };
        guard.update_trust(&state.inspect(|state| state.trust(request)).await);
        sleep(Duration::from_secs(1)).await;
    }
}

async fn take_snapshots(raft: &Raft, snapshots: &SnapshotStore) -> Infallible {
    loop {
        snapshots.due.notified().await;
        // A failure of Raft itself is reported by the task that watches its metrics.
        raft.trigger().snapshot().await.ok();
    }
}

/// Counts this master's own serving as contact with a leader, and keeps the last contact on disk.
async fn record_leader_contact(node: &MasterNode) -> Infallible {
    loop {
        if node.call_queue().is_some() && node.peers.freshness.is_fresh() {
            node.leader_contact.note();
        }
        node.leader_contact.save().await;
        sleep(leaderless::SAVE_INTERVAL).await;
    }
}

#[cfg(test)]
mod tests {
    use cairn_masters_client::{GrpcTransport, proto::ProbeReply};
    use cairn_protocol::control::Masters;
    use cairn_security::{Authority, CredentialSpec, Principal, Role};
    use futures_util::future::{join_all, select_all};
    use tokio::sync::oneshot;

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
            states.push(master.machine.state.clone());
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
                    std::future::ready(shared.change(shared.summary().applied, |_| {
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
