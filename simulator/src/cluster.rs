//! The nodes: their hosts and disks, and their processes, wired as the `cairn` binary wires them.

use std::{
    cell::{Cell, RefCell},
    net::SocketAddr,
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use cairn_blockserver::BlockServer;
use cairn_chunkserver::ChunkServer;
use cairn_client::{Client, Place};
use cairn_fabric::{Fabric, FabricNode, Rdma, RdmaConfig};
use cairn_masters_client::{NodeLifecycle, ServerRoles};
use cairn_protocol::control::{Code, Masters};
use cairn_reactor::{
    net::Listener,
    remote,
    sim::{DiskConfig, Host, Process, SimDisk},
    sleep, spawn,
};
use cairn_security::{Access, Guard, Principal, Role};
use cairn_ussfs::{MountError, MountFailure};
use fastrand::Rng;
use futures_util::future::{join_all, try_join_all};

use crate::{
    masters::MasterGroup,
    release::Target,
    stats::Activity,
    world::{Violation, World},
};

pub const PORT: u16 = 7000;
/// The path of each storage node's spare disk, which is not in its daemon's configuration.
pub const SPARE_DISK: &str = "/dev/shelf";

/// A simulated host with its disks, and the daemon that runs on it.
pub struct Node {
    pub index: usize,
    pub name: String,
    pub host: Host,
    pub paths: Vec<PathBuf>,
    /// A fault has damaged the node's disks, so they may fail to mount.
    pub is_damaged: Cell<bool>,
    masters: Masters,
    boots: Cell<usize>,
    process: RefCell<Option<Process>>,
    /// The fabric of the daemon's first thread, if `Plan::keeps_fabrics` is set.
    fabric: Rc<RefCell<Option<Fabric>>>,
    /// The ChunkServer of the latest daemon, once that daemon has started.
    chunkserver: RefCell<Option<ChunkServer>>,
    /// The lifecycle of a daemon that has started, until it is told to stop.
    lifecycle: RefCell<Option<Arc<NodeLifecycle>>>,
}

impl Node {
    /// The disks that are plugged in at its paths now.
    pub fn disks(&self) -> Vec<SimDisk> {
        self.paths.iter().map(|path| self.host.disk(path)).collect()
    }

    /// Gives its running daemon another list of disks, as a reload does.
    pub fn set_disks(&self, paths: Vec<PathBuf>) -> Option<()> {
        let (process, server) = (self.process()?, self.chunkserver.borrow().clone()?);
        process.spawn(async move { server.set_disks(&paths).await });
        Some(())
    }

    pub fn process(&self) -> Option<Process> {
        self.process.borrow().clone().filter(Process::is_alive)
    }

    /// Makes a running node open links to these peers.
    pub fn open_links(&self, peers: Vec<SocketAddr>) {
        let fabric = self.fabric.borrow().clone().expect("the node has started");
        self.process().expect("the node runs").spawn(async move {
            join_all(peers.iter().map(|&peer| fabric.list_links(peer, Duration::from_secs(1))))
                .await;
        });
    }

    pub fn kill(&self) {
        self.process().inspect(|process| process.kill());
    }
}

/// The masters, the nodes and the gateway hosts of one run.
pub struct Cluster {
    pub world: Rc<World>,
    pub masters: Rc<MasterGroup>,
    pub nodes: Vec<Node>,
    /// The hosts on which volumes are attached.
    pub gateways: [Host; 2],
}

/// The fabric's settings for a process that stores nothing.
pub fn client_fabric(principal: Principal) -> cairn_fabric::Config {
    cairn_fabric::Config::new(Guard::simulated(principal))
}

/// Stops a process as SIGTERM does. Returns whether it handed all its work over, or `None` if it
/// died first.
pub async fn terminate(
    process: &Process,
    lifecycle: Arc<NodeLifecycle>,
    roles: ServerRoles,
    limit: Duration,
) -> Option<bool> {
    let (report, outcome) = remote::oneshot();
    process.spawn(async move {
        report.send(lifecycle.hand_over(roles, async {}, sleep(limit)).await).ok();
    });
    let outcome = outcome.await.ok();
    process.kill();
    outcome
}

/// Retries until the masters answer, and returns a handle that has joined their cluster.
pub async fn join(masters: &Masters) -> Masters {
    loop {
        match masters.join().await {
            Ok(joined) => return joined,
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

impl Cluster {
    pub fn start(world: &Rc<World>) -> Rc<Self> {
        let masters = MasterGroup::start(world);
        let nodes = world.plan.nodes.iter().enumerate().map(|(index, plan)| {
            let name = format!("node{index}");
            let host = world.sim.host(&name);
            let paths: Vec<PathBuf> =
                (0..plan.disks.len()).map(|disk| format!("/dev/disk{disk}").into()).collect();
            let disks = paths.iter().map(PathBuf::as_path).zip(&plan.disks);
            for (path, config) in
                disks.chain(plan.disks.first().map(|like| (SPARE_DISK.as_ref(), like)))
            {
                let loose_discard = world.plan.chunkserver.sparse == Some(false);
                host.add_disk(path, DiskConfig { loose_discard, ..config.clone() });
            }
            Node {
                index,
                masters: masters.handle_for(&host, &Principal::new(Role::Node, &name)),
                name,
                paths,
                is_damaged: Cell::new(false),
                boots: Cell::new(0),
                process: RefCell::default(),
                fabric: Rc::default(),
                chunkserver: RefCell::default(),
                lifecycle: RefCell::default(),
                host,
            }
        });
        let cluster = Rc::new(Self {
            world: world.clone(),
            nodes: nodes.collect(),
            gateways: ["gateway0", "gateway1"].map(|name| world.sim.host(name)),
            masters,
        });
        cluster.boot_where(|node| !world.plan.nodes[node.index].joins_late);
        cluster
    }

    pub fn stores(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| !node.paths.is_empty())
    }

    pub fn random_store(&self, rng: &mut Rng) -> &Node {
        rng.choice(self.stores().collect::<Vec<_>>()).expect("there are stores")
    }

    pub fn blockservers(&self) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(|node| self.world.plan.nodes[node.index].blockserver)
    }

    /// Starts a node's daemon, unless it is running.
    pub fn boot(self: &Rc<Self>, node: &Node) {
        if node.process().is_some() {
            return;
        }
        let (plan, boots) = (&self.world.plan, node.boots.replace(node.boots.get() + 1));
        let extra = plan.extra_threads[(node.index + boots) % plan.extra_threads.len()];
        let threads = plan.nodes[node.index].threads + extra;
        let process = node.host.start(&node.name, threads.into());
        node.process.replace(Some(process.clone()));
        node.lifecycle.take();
        let (cluster, index) = (self.clone(), node.index);
        process.clone().spawn(async move {
            let node = &cluster.nodes[index];
            match cluster.start_roles(node, &process).await {
                Ok(()) => {}
                // Blank masters formatted this disk and were then lost too, so no metadata recovery
                // knows its cluster.
                Err(cairn_chunkserver::Error::Mount(MountError::Failed {
                    path,
                    failure: MountFailure::OtherCluster { found, .. },
                })) if cluster.masters.is_interim(found) => {
                    cluster.replace_disks(node, &[node.host.disk(path)]);
                }
                // The node had no archive to give the blank masters. Restart it, as systemd would.
                Err(cairn_chunkserver::Error::Mount(MountError::Failed {
                    failure: MountFailure::OtherCluster { .. },
                    ..
                })) if cluster.masters.is_blank() => {
                    sleep(Duration::from_millis(500)).await;
                    cluster.restart(node);
                }
                Err(error) if node.is_damaged.get() => {
                    tracing::info!(%error, "replacing the disks");
                    cluster.replace_disks(node, &node.disks());
                }
                Err(error) => {
                    let what = format!("{} does not start: {error}", node.name);
                    cluster.world.fail(Violation::Data(what));
                }
            }
        });
    }

    pub fn boot_where(self: &Rc<Self>, wanted: impl Fn(&Node) -> bool) {
        self.nodes.iter().filter(|node| wanted(node)).for_each(|node| self.boot(node));
    }

    pub fn cut_power(&self) {
        self.nodes.iter().for_each(|node| node.host.power_cut());
    }

    pub fn power_cycle(self: &Rc<Self>, node: &Node) {
        node.host.power_cut();
        self.boot(node);
    }

    pub fn restart(self: &Rc<Self>, node: &Node) {
        node.kill();
        self.boot(node);
    }

    /// Stops a node as [`terminate`] does. A daemon that is still starting exits at once, and so
    /// does one that is already stopping, as it would on SIGINT.
    pub async fn stop(&self, node: &Node, limit: Duration) -> Option<bool> {
        let (Some(process), Some(lifecycle)) = (node.process(), node.lifecycle.take()) else {
            node.kill();
            return None;
        };
        let blockserver = self.world.plan.nodes[node.index].blockserver;
        let roles = ServerRoles { blockserver, chunkserver: !node.paths.is_empty() };
        let is_done = terminate(&process, lifecycle, roles, limit).await?;
        self.world.count(if is_done {
            Activity::NodeHandedOver
        } else {
            Activity::NodeHandOverCut
        });
        Some(is_done)
    }

    /// Restarts a node with two of its disks' paths exchanged.
    pub fn swap_disks(self: &Rc<Self>, node: &Node, a: &Path, b: &Path) {
        node.kill();
        node.host.swap_disks(a, b);
        self.boot(node);
    }

    /// Restarts a node with blank disks in the place of `disks`.
    pub fn replace_disks(self: &Rc<Self>, node: &Node, disks: &[SimDisk]) {
        node.kill();
        for disk in disks {
            disk.heal();
            disk.wipe();
        }
        self.boot(node);
    }

    /// Starts a stopped node and kills it again. Returns the error if it failed to start.
    pub async fn start_error(self: &Rc<Self>, node: &Node) -> Option<String> {
        let process = node.host.start(&node.name, self.world.plan.nodes[node.index].threads.into());
        let (cluster, index, own) = (self.clone(), node.index, process.clone());
        let start = async move { cluster.start_roles(&cluster.nodes[index], &own).await };
        let result = process.spawn(start).await;
        process.kill();
        result.err().map(|error| error.to_string())
    }

    /// Makes `process` a client that may use one volume. The future must run in that process: it
    /// joins the cluster and starts the heartbeat.
    pub fn start_client(
        &self,
        process: &Process,
        holder: String,
        volume: &str,
        place: Place,
    ) -> (Arc<NodeLifecycle>, impl Future<Output = (Client, FabricNode)> + use<>) {
        let principal = Principal::new(Role::Client, &holder).with_volume(volume, Access::Write);
        let (World { installed, plan, .. }, process) = (&*self.world, process.clone());
        let masters = self.masters.handle_for(process.host(), &principal);
        let (lifecycle, masters) =
            NodeLifecycle::new(installed.masters(Target::Gateways, masters), None, false);
        let mut config = client_fabric(principal);
        config.levels = installed.release(Target::Gateways).levels();
        config.protection = plan.fabric.protection;
        let start = async move {
            let masters = join(&masters).await;
            config.cluster_level = masters.level().clone();
            let fabrics = FabricNode::new(masters.cluster(), process.handles(), config);
            let client = Client::new(cairn_client::Config::new(holder), masters).at(place);
            spawn(client.heartbeat());
            (client, fabrics)
        };
        (lifecycle, start)
    }

    async fn start_roles(
        self: &Rc<Self>,
        node: &Node,
        process: &Process,
    ) -> Result<(), cairn_chunkserver::Error> {
        node.chunkserver.take();
        let (plan, address) = (&self.world.plan, node.host.address(PORT));
        let (name, threads) = (&node.name, u16::try_from(process.handles().len()).expect("few"));
        let listener = Listener::bind_tcp(address).expect("a host runs one daemon");
        let (installed, target) = (&self.world.installed, Target::Node(node.index));
        let levels = installed.release(target).levels();
        let masters = installed.masters(target, node.masters.clone());
        let (lifecycle, masters) = NodeLifecycle::new(masters, None, false);
        let (cluster, index, watched) = (self.clone(), node.index, lifecycle.clone());
        spawn(async move {
            if watched.until_refused().await.code() == Some(Code::Superseded) {
                cluster.restart(&cluster.nodes[index]);
            }
        });
        let masters = join(&masters).await;
        let guard = Guard::simulated(Principal::new(Role::Node, name));
        cairn_fabric::learn_trust(&guard, &masters).await;
        spawn(cairn_fabric::follow_trust(guard.clone(), masters.clone()));
        let rdma = plan.rdma.clone().map_or_else(Rdma::default, |config| {
            Rdma::simulated(&RdmaConfig { address: address.ip(), ..config }, &self.world.roce)
        });
        let cluster_level = masters.level().clone();
        let config = cairn_fabric::Config {
            name: name.clone(),
            rdma,
            guard,
            levels,
            cluster_level,
            ..plan.fabric.clone()
        };
        let fabrics = FabricNode::new(masters.cluster(), process.handles(), config);
        process.spawn(fabrics.report_to(masters.clone()));
        let chunkserver = (!node.paths.is_empty()).then(|| {
            let config = cairn_chunkserver::Config {
                name: name.clone(),
                address,
                failure_domain: name.clone(),
                disks: node.paths.clone(),
                ..plan.chunkserver.clone()
            };
            ChunkServer::new(config, masters.clone(), threads)
        });
        let blockserver = plan.nodes[node.index].blockserver.then(|| {
            let config = cairn_blockserver::Config {
                name: name.clone(),
                address,
                failure_domain: name.clone(),
                ..plan.blockserver.clone()
            };
            BlockServer::new(config, masters.clone(), threads)
        });
        let starts = (0..threads).map(|thread| {
            let (fabrics, chunkserver, blockserver) =
                (fabrics.clone(), chunkserver.clone(), blockserver.clone());
            let first = (thread == 0 && plan.keeps_fabrics).then(|| node.fabric.clone());
            process.spawn_on(thread.into(), async move {
                let fabric = fabrics.fabric(thread);
                first.inspect(|first| drop(first.replace(Some(fabric.clone()))));
                let mut left_out = Vec::new();
                if let Some(server) = chunkserver {
                    left_out = server.start(fabric.clone()).await?;
                }
                blockserver.inspect(|server| server.start(fabric));
                Ok::<_, cairn_chunkserver::Error>(left_out)
            })
        });
        let mut left_out: Vec<_> = try_join_all(starts).await?.into_iter().flatten().collect();
        fabrics.listen(listener, address);
        node.chunkserver.replace(chunkserver);
        node.lifecycle.replace(Some(lifecycle));
        // A real daemon runs on without the disks that it cannot mount. Here the start fails if a
        // disk is misconfigured or none is left, so that the caller can act as an operator.
        if left_out.len() < node.paths.len() {
            left_out.retain(|error| !error.is_fault());
        }
        left_out.pop().map_or(Ok(()), Err)
    }
}
