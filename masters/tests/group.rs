//! Real masters, each on a thread and a port of its own, driven through the gRPC transport.

use std::{
    net::TcpListener,
    thread,
    time::{Duration, Instant},
};

use cairn_masters::{Config, Master};
use cairn_masters_client::GrpcTransport;
use cairn_protocol::{
    control::{Call, Code, MasterError, Masters},
    pb,
};
use cairn_security::{Authority, CredentialSpec, Guard, Principal, Role};
use tempfile::TempDir;
use tokio::{runtime::Handle, sync::mpsc};

/// Stops the master when dropped.
struct Running {
    /// Each message blocks the master's only thread until its sender is dropped.
    freezer: Option<mpsc::UnboundedSender<std::sync::mpsc::Receiver<()>>>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.freezer = None;
        self.thread.take().unwrap().join().unwrap();
    }
}

struct Group {
    running: Vec<Option<Running>>,
    addresses: Vec<String>,
    root: TempDir,
}

impl Group {
    /// Each test has a loopback address to itself, so nothing takes the port of a stopped master.
    fn new(test: u8, masters: usize, spares: usize) -> Self {
        let bind = |_| TcpListener::bind(format!("127.77.0.{test}:0")).unwrap();
        let listeners: Vec<_> = (0..masters + spares).map(bind).collect();
        let addresses = listeners.iter().map(|l| l.local_addr().unwrap().to_string()).collect();
        let running = listeners.into_iter().map(|_| None).collect();
        let mut group = Self { running, addresses, root: tempfile::tempdir().unwrap() };
        let authority = Authority::create(&group.root.path().join("authority"), "test").unwrap();
        // No credential has its master's name, so the masters must learn the names by probing.
        let hosts = (0..masters + spares).map(|index| (Role::Node, format!("host-{index}")));
        for (role, name) in hosts.chain([Role::Node, Role::Admin].map(|it| (it, it.name().into())))
        {
            let spec = CredentialSpec::new(Principal::new(role, &name));
            authority.issue(&spec, &group.root.path().join(name)).unwrap();
        }
        (0..masters).for_each(|index| group.start(index, masters));
        group
    }

    fn guard(&self, role: Role) -> Guard {
        Guard::load(&self.root.path().join(role.name())).unwrap()
    }

    /// Starts `m{index}` with the first `listed` addresses as its list.
    fn start(&mut self, index: usize, listed: usize) {
        let name = format!("m{index}");
        let (directory, list) = (self.root.path().join(&name), self.addresses[..listed].to_vec());
        let config = Config { snapshot_after_entries: 8, ..Config::new(name, directory, list) };
        // Bound here, so that the master can be called as soon as this returns.
        let listener = TcpListener::bind(&self.addresses[index]).unwrap();
        listener.set_nonblocking(true).unwrap();
        let guard = Guard::load(&self.root.path().join(format!("host-{index}"))).unwrap();
        let (freezer, mut freezes) = mpsc::unbounded_channel::<std::sync::mpsc::Receiver<()>>();
        let thread = thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                let freeze_on_request = async {
                    while let Some(unfreeze) = freezes.recv().await {
                        unfreeze.recv().ok();
                    }
                };
                tokio::select! {
                    error = Master::open(config).unwrap().run(listener, guard, <_>::default()) => panic!("{error}"),
                    () = freeze_on_request => {}
                }
            });
        });
        self.running[index] = Some(Running { freezer: Some(freezer), thread: Some(thread) });
    }

    fn stop(&mut self, index: usize) {
        self.running[index] = None;
    }

    fn wipe(&mut self, index: usize) {
        self.stop(index);
        std::fs::remove_dir_all(self.root.path().join(format!("m{index}"))).unwrap();
    }

    /// The master stays frozen until the result is dropped.
    fn freeze(&self, index: usize) -> std::sync::mpsc::Sender<()> {
        let (frozen, unfreeze) = std::sync::mpsc::channel();
        self.running[index].as_ref().unwrap().freezer.as_ref().unwrap().send(unfreeze).unwrap();
        frozen
    }

    fn client(&self, listed: usize) -> Masters {
        Masters::new(GrpcTransport::new(
            self.addresses[..listed].to_vec(),
            self.guard(Role::Admin),
            Handle::current(),
        ))
    }

    fn add(&self, index: usize) -> pb::AddMaster {
        pb::AddMaster { name: format!("m{index}"), address: self.addresses[index].clone() }
    }
}

/// Retries a call while its error is transient.
async fn call<C: Call + Clone>(masters: &Masters, call: C) -> Result<C::Reply, MasterError> {
    let began = Instant::now();
    loop {
        match masters.call(call.clone()).await {
            Err(error) if error.is_transient() => {
                assert!(began.elapsed().as_secs() < 60, "{error}")
            }
            result => return result,
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn create(masters: &Masters, number: u64) {
    let (name, token) = (format!("v{number}"), number + 1);
    let request = pb::CreateVolume { name, size_bytes: 1 << 30, token, ..Default::default() };
    call(masters, request).await.unwrap();
}

async fn volumes(masters: &Masters) -> usize {
    call(masters, pb::ListVolumes {}).await.unwrap().volumes.len()
}

async fn leader(masters: &Masters) -> usize {
    call(masters, pb::GetStatus {}).await.unwrap().master_leader[1..].parse().unwrap()
}

async fn members(masters: &Masters) -> Vec<String> {
    let status = call(masters, pb::GetStatus {}).await.unwrap();
    status.nodes.into_iter().map(|node| node.name).collect()
}

fn remove(index: usize) -> pb::RemoveMaster {
    pb::RemoveMaster { name: format!("m{index}") }
}

#[tokio::test]
async fn the_group_outlives_a_dead_leader_a_frozen_one_and_a_restart_of_all() {
    let mut group = Group::new(1, 3, 0);
    let masters = group.client(3);
    futures_util::future::join_all((0..50).map(|number| create(&masters, number))).await;
    let masters = masters.join().await.unwrap();

    let first = leader(&masters).await;
    group.stop(first);
    for number in 50..70 {
        create(&masters, number).await;
    }
    group.start(first, 3);

    // The quorum now needs the first leader, whose log ends before the others' begin.
    let frozen = group.freeze(leader(&masters).await);
    create(&masters, 70).await;
    drop(frozen);
    create(&masters, 71).await;

    (0..3).for_each(|index| group.stop(index));
    (0..3).for_each(|index| group.start(index, 3));
    assert_eq!(volumes(&masters).await, 72);
}

#[tokio::test]
async fn a_wiped_master_has_no_vote_until_it_is_added_again() {
    let mut group = Group::new(2, 3, 0);
    let masters = group.client(3);
    for number in 0..20 {
        create(&masters, number).await;
    }
    group.wipe(0);
    group.stop(1);
    group.start(0, 3);
    let error = masters.call(pb::ListVolumes {}).await.unwrap_err().to_string();
    assert!(error.contains("no leader") && error.contains("belongs to no group"), "{error}");

    group.start(1, 3);
    call(&masters, group.add(0)).await.unwrap();
    assert_eq!(members(&masters).await, ["m0", "m1", "m2"]);
    // With the others gone, m0 can answer only from the Raft snapshot that it was sent.
    for index in [1, 2] {
        while call(&masters, remove(index)).await.is_err_and(|e| e.code() == Some(Code::InUse)) {}
        group.stop(index);
    }
    assert_eq!((leader(&masters).await, volumes(&masters).await), (0, 20));
}

#[tokio::test]
async fn a_client_follows_the_group_to_an_address_that_it_was_never_given() {
    let mut group = Group::new(3, 1, 1);
    let masters = group.client(1);
    create(&masters, 0).await;
    let code = |result: Result<pb::Done, MasterError>| result.unwrap_err().code().unwrap();
    assert_eq!(code(call(&masters, group.add(1)).await), Code::NotFound);
    assert_eq!(code(call(&masters, remove(0)).await), Code::InUse);
    assert_eq!(code(call(&masters, remove(7)).await), Code::NotFound);

    group.start(1, 2);
    call(&masters, group.add(1)).await.unwrap();
    call(&masters, group.add(1)).await.unwrap();
    call(&masters, remove(0)).await.unwrap();
    while members(&masters).await != ["m1"] || leader(&masters).await != 1 {}
    group.stop(0);
    assert_eq!(volumes(&masters).await, 1);
}

#[tokio::test]
async fn a_leader_without_a_quorum_says_so_and_resumes_unaided() {
    let mut group = Group::new(4, 5, 0);
    let masters = group.client(5);
    let leading = leader(&masters).await;
    let stopped: Vec<_> = (0..5).filter(|&index| index != leading).take(3).collect();
    stopped.iter().for_each(|&index| group.stop(index));
    let error = masters.call(pb::ListVolumes {}).await.unwrap_err().to_string();
    assert!(error.contains("quorum") && error.contains(&group.addresses[leading]), "{error}");
    group.start(stopped[0], 5);
    create(&masters, 0).await;
}

#[tokio::test]
async fn masters_that_all_move_find_each_other_through_the_new_list() {
    let mut group = Group::new(6, 3, 3);
    create(&group.client(3), 0).await;
    (0..3).for_each(|index| group.stop(index));
    group.addresses.rotate_left(3);
    (0..3).for_each(|index| group.start(index, 3));
    assert_eq!(volumes(&group.client(3)).await, 1);
}

#[tokio::test]
async fn silence_is_reported_with_the_addresses_tried() {
    let group = Group::new(5, 0, 2);
    let error = group.client(2).join().await.err().unwrap().to_string();
    assert!(error.starts_with("no master answers") && error.contains("refused"), "{error}");
    assert!(group.addresses.iter().all(|address| error.contains(address)), "{error}");
}
