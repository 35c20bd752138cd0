//! Starts and stops masters. Each has threads of its own, and is reached through a proxy.

use std::{
    cell::RefCell,
    fs,
    net::TcpListener,
    path::PathBuf,
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use cairn_masters::{Config, Master};
use cairn_masters_client::GrpcTransport;
use cairn_protocol::{control::Masters, pb};
use cairn_security::{Authority, CredentialSpec, Guard, Principal, Role};
use fastrand::Rng;
use tempfile::TempDir;
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
    time::{sleep, timeout},
};

use crate::{
    CALL_TIMEOUT,
    disk::Disks,
    network::Network,
    syscalls::{self, Host},
};

pub fn runtime() -> Builder {
    let mut builder = Builder::new_current_thread();
    builder.enable_all();
    builder
}

/// A master runs until the sender is dropped.
type Running = (oneshot::Sender<()>, JoinHandle<()>);

pub struct Group {
    pub network: Arc<Network>,
    disks: Arc<Disks>,
    running: Vec<RefCell<Option<Running>>>,
    root: TempDir,
}

impl Group {
    pub fn start(size: usize) -> Self {
        let root = tempfile::tempdir().unwrap();
        let authority = Authority::create(&root.path().join("authority"), "test").unwrap();
        let hosts = (0..size).map(|index| (Role::Node, format!("host-{index}")));
        for (role, name) in hosts.chain([(Role::Admin, "admin".to_owned())]) {
            let spec = CredentialSpec::new(Principal::new(role, &name));
            authority.issue(&spec, &root.path().join(name)).unwrap();
        }
        let network = Network::start(size);
        let files = (0..size).map(|index| root.path().join(format!("m{index}/raft.redb")));
        let disks = Arc::new(Disks::new(files, network.clone()));
        let group =
            Self { network, disks, running: (0..size).map(|_| None.into()).collect(), root };
        group.start_stopped();
        group
    }

    pub fn size(&self) -> usize {
        self.running.len()
    }

    fn path(&self, name: String) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn start_stopped(&self) {
        for (index, running) in self.running.iter().enumerate() {
            running.borrow_mut().get_or_insert_with(|| self.start_master(index));
        }
    }

    fn start_master(&self, index: usize) -> Running {
        let name = format!("m{index}");
        let config = Config::new(name.clone(), self.path(name), self.network.addresses.clone());
        let config = Config { snapshot_after_entries: 8, ..config };
        let guard = Guard::load(&self.path(format!("host-{index}"))).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        self.network.plug_in(index, listener.local_addr().unwrap());
        let host = Host { index, disks: self.disks.clone() };
        let (stop, stopped) = oneshot::channel();
        let thread = std::thread::spawn(move || {
            syscalls::enter(host.clone());
            let runtime = runtime().on_thread_start(move || syscalls::enter(host.clone())).build();
            runtime.unwrap().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                let master = Master::open(config).unwrap().run(listener, guard, <_>::default());
                tokio::select! {
                    error = master => panic!("m{index}: {error}"),
                    _ = stopped => {}
                }
            });
        });
        (stop, thread)
    }

    /// Stops a master, which keeps all that it has written.
    pub fn crash(&self, index: usize) {
        self.network.unplug(index);
        if let Some((stop, thread)) = self.running[index].take() {
            drop(stop);
            thread.join().unwrap();
        }
    }

    /// Cuts the power of `victims` during one of their next flushes, or after a second without one.
    pub async fn cut_power(&self, victims: &[usize], rng: &mut Rng) {
        self.disks.schedule_power_cut(victims, rng.fork());
        let began = Instant::now();
        while self.disks.is_cut_scheduled() && began.elapsed() < Duration::from_secs(1) {
            sleep(Duration::from_millis(10)).await;
        }
        for (index, path, image) in self.disks.finish_power_cut() {
            self.crash(index);
            fs::write(path, image).unwrap();
            self.disks.power_on(index);
        }
    }

    /// A client that tries the masters in a random order.
    pub fn client(&self, rng: &mut Rng) -> Masters {
        let mut addresses = self.network.addresses.clone();
        rng.shuffle(&mut addresses);
        let guard = Guard::load(&self.path("admin".to_owned())).unwrap();
        Masters::new(GrpcTransport::new(addresses, guard, Handle::current()))
    }

    /// The leader, or any master while there is none.
    pub async fn leader(&self, rng: &mut Rng) -> usize {
        let (masters, any) = (self.client(rng), rng.usize(..self.size()));
        match timeout(CALL_TIMEOUT, masters.call(pb::GetStatus {})).await {
            Ok(Ok(status)) => status.master_leader[1..].parse().unwrap(),
            _ => any,
        }
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        for (stop, thread) in self.running.iter().filter_map(RefCell::take) {
            drop(stop);
            assert!(thread.join().is_ok() || std::thread::panicking(), "a master has failed");
        }
    }
}
