//! Turns the file that `cairn-config` has read into the settings of each crate, and checks that its
//! keys fit together.

mod machine;
mod network;
mod roles;
#[cfg(test)]
mod tests;
mod threads;

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use cairn_config::{ClientConfig, File};
use cairn_fabric::RdmaConfig;
use cairn_reactor::{RuntimeConfig, Spin};
use cairn_topology::ThreadPlan;

pub use self::roles::GatewayRole;
use self::roles::MasterRole;

const METRICS_PORT: u16 = 7702;

/// A parsed configuration file.
#[derive(Debug)]
pub struct Config {
    pub client: ClientConfig,
    pub authority: Option<PathBuf>,
    pub log: String,
    pub json_logs: bool,
    /// Absent from a file that only tells commands where the cluster is.
    pub daemon: Option<Daemon>,
}

/// The settings of `cairn node`: those of the process, and those of each role that it has.
#[derive(Debug)]
pub struct Daemon {
    pub name: String,
    /// How long the daemon may spend on handing its work over after SIGTERM.
    pub hand_over_limit: Duration,
    pub metrics: SocketAddr,
    pub runtime: RuntimeConfig,
    pub thread_plan: ThreadPlan,
    pub fabric: cairn_fabric::Config,
    /// `port` and `rdma` are present if the node has a BlockServer or a ChunkServer.
    pub port: Option<FabricPort>,
    pub rdma: Option<RdmaConfig>,
    pub watchdog: Option<cairn_watchdog::Config>,
    pub master: Option<MasterRole>,
    pub blockserver: Option<cairn_blockserver::Config>,
    pub chunkserver: Option<cairn_chunkserver::Config>,
    pub spdk: crate::spdk::Settings,
    pub gateway: Option<GatewayRole>,
    /// The file's path, and all its settings except the disks and masters. A reload compares them.
    pub source: (PathBuf, BTreeMap<String, toml::Value>),
}

/// The address that the fabric listens on, and the one that peers are told.
#[derive(Clone, Copy, Debug)]
pub struct FabricPort {
    pub listen: SocketAddr,
    pub advertise: SocketAddr,
}

impl Daemon {
    pub fn roles(&self) -> Vec<&'static str> {
        let roles = [
            self.master.as_ref().map(|_| "master"),
            self.blockserver.as_ref().map(|_| "blockserver"),
            self.chunkserver.as_ref().map(|_| "chunkserver"),
            self.gateway.as_ref().map(|_| "gateway"),
        ];
        roles.into_iter().flatten().collect()
    }

    pub fn disks(&self) -> &[PathBuf] {
        self.chunkserver.as_ref().map_or(&[], |config| &config.disks)
    }

    /// The TCP addresses that it listens on, by their keys.
    pub fn listeners(&self) -> Vec<(&'static str, SocketAddr)> {
        let all = [
            ("listen", self.port.map(|port| port.listen)),
            ("master.listen", self.master.as_ref().map(|master| master.listen)),
            ("gateway.listen", self.gateway.as_ref().and_then(|gateway| gateway.listen)),
            ("metrics", Some(self.metrics)),
        ];
        all.into_iter().filter_map(|(key, address)| Some((key, address?))).collect()
    }

    fn check_ports(&self) -> Result<()> {
        let all = self.listeners();
        // On Linux, `[::]` takes the port for IPv4 too.
        let covers = |a: SocketAddr, b: SocketAddr| {
            a.ip() == b.ip() || a.ip().is_unspecified() && (a.is_ipv6() || b.is_ipv4())
        };
        for (nth, &(key, a)) in all.iter().enumerate() {
            for &(other, b) in &all[..nth] {
                ensure!(
                    a.port() == 0 || a.port() != b.port() || !(covers(a, b) || covers(b, a)),
                    "`{other}` ({b}) and `{key}` ({a}) need the same port; give one of them another"
                );
            }
        }
        Ok(())
    }

    pub fn has_data_role(&self) -> bool {
        self.port.is_some() || self.gateway.is_some()
    }
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        Self::from_file(path, &mut File::load(path)?)
    }

    /// Records in `file` the defaults of the numbers that it omits.
    pub fn from_file(path: &Path, file: &mut File) -> Result<Self> {
        let client = file.client()?;
        let mut daemon = daemon(file, &client).with_context(|| format!("in {path:?}"))?;
        if let Some(daemon) = &mut daemon {
            let mut settings = file.settings();
            // A running process learns the masters' addresses from the masters.
            settings.retain(|key, _| key != "chunkserver.disks" && key != "masters");
            // One more disk must not restart the roles by changing a default.
            settings.retain(|key, _| {
                !threads::SIZED_KEYS.contains(&key.as_str()) || file.source.has_value(key)
            });
            daemon.source = (path.into(), settings);
        }
        Ok(Self {
            client,
            authority: file.source.path_of(&file.keys.authority),
            log: file.keys.log.get().unwrap_or_else(|| "info".to_owned()),
            json_logs: file.keys.log_format.get().unwrap_or(false),
            daemon,
        })
    }

    pub fn for_credentials(self) -> cairn_security_cli::Config {
        cairn_security_cli::Config { client: self.client, authority: self.authority }
    }

    pub fn for_doctor(self) -> (ClientConfig, Option<cairn_doctor::Daemon>) {
        let daemon = self.daemon.map(|daemon| cairn_doctor::Daemon {
            disks: daemon.disks().to_vec(),
            thread_plan: daemon.has_data_role().then(|| daemon.thread_plan.to_string()),
            runtime: daemon.runtime,
            spdk_memory_bytes: daemon.spdk.memory_bytes,
            master_directory: daemon.master.map(|master| master.config.directory),
            rdma: daemon.rdma,
            watchdog: daemon.watchdog,
        });
        (self.client, daemon)
    }
}

/// `None` if the file has no role.
fn daemon(File { keys, source }: &mut File, client: &ClientConfig) -> Result<Option<Daemon>> {
    let mut runtime = RuntimeConfig::new(1);
    runtime.cpus = keys.cpus.get().unwrap_or_default();
    keys.io_driver.apply(&mut runtime.driver);
    // Each wake-up adds to a gateway client's latency, so a gateway polls. Other daemons do not,
    // since polling daemons on one machine only take cores from each other.
    runtime.spin = if keys.gateway.is_some() { Spin::Adaptive } else { Spin::NEVER };
    keys.spin.apply(&mut runtime.spin);
    let mut hand_over_limit = Duration::from_secs(20);
    keys.hand_over_limit.apply(&mut hand_over_limit);

    let serves = keys.blockserver.is_some() || keys.chunkserver.is_some();
    let unused = "is for a BlockServer or ChunkServer, and this node has neither; remove it";
    ensure!(serves || keys.rdma.is_none(), "[rdma] {unused}");
    ensure!(serves || keys.watchdog.is_none(), "[watchdog] {unused}");
    if !serves && keys.master.is_none() && keys.gateway.is_none() {
        return Ok(None);
    }
    let name = keys.name.get().context("`name` is missing; give each node a name of its own")?;
    let port = fabric_port(serves, keys.listen.get(), keys.advertise.get())?;
    let address = port.map_or((Ipv4Addr::UNSPECIFIED, 0).into(), |port| port.advertise);
    let domain = keys.failure_domain.get().unwrap_or_else(|| name.clone());

    let thread_plan = threads::plan(keys, source, port.map(|port| port.advertise.ip()))?;
    (runtime.threads, runtime.nodes) = (thread_plan.threads, thread_plan.nodes.clone());

    let mut rdma = RdmaConfig::new(address.ip(), runtime.threads);
    if let Some(keys) = &mut keys.rdma {
        network::rdma(keys, source, &mut rdma);
    }
    let other_port = rdma.other_port_address(address.ip());
    let mut fabric = cairn_fabric::Config {
        name: name.clone(),
        alt_address: other_port.map(|ip| SocketAddr::new(ip, address.port())),
        protection: client.protection,
        shared_memory: client.shared_memory,
        sharing: threads::sharing(runtime.threads),
        connections_max: thread_plan.connections_max,
        // The daemon puts its own guard in, once it has loaded the credential.
        ..cairn_fabric::Config::new(cairn_security::Guard::without_credential())
    };
    if let Some(keys) = &mut keys.fabric {
        network::fabric(keys, &mut fabric);
    }
    let watchdog = keys.watchdog.as_mut().map(|keys| network::watchdog(keys, source));
    let master =
        keys.master.as_mut().map(|keys| roles::master(keys, source, &name, &client.masters));
    let blockserver = keys.blockserver.as_mut().map(|keys| {
        let mut config = cairn_blockserver::Config::new(name.clone(), address, domain.clone());
        let memory_bytes = cairn_topology::Machine::current().memory_bytes();
        config.index_cache_bytes = threads::index_cache_bytes(memory_bytes, runtime.threads);
        roles::blockserver(keys, &mut config);
        config
    });
    let gateway = keys.gateway.as_mut().map(|keys| roles::gateway(keys, source));
    let chunkserver = keys.chunkserver.as_mut().map(|section| {
        let config = cairn_chunkserver::Config {
            default_domain: keys.failure_domain.get().is_none(),
            machine: machine::machine_id(),
            thread_nodes: runtime.nodes.iter().map(|node| node.id).collect(),
            node_of_disk: cairn_topology::node_of_disk,
            is_only_role: master.is_none() && blockserver.is_none() && gateway.is_none(),
            ..cairn_chunkserver::Config::new(name.clone(), address, domain)
        };
        roles::chunkserver(section, source, config)
    });
    let daemon = Daemon {
        name,
        hand_over_limit,
        metrics: keys.metrics.get().unwrap_or((Ipv4Addr::LOCALHOST, METRICS_PORT).into()),
        runtime,
        thread_plan,
        fabric,
        port,
        spdk: roles::spdk(keys.spdk.as_mut(), rdma.memory_bytes),
        rdma: serves.then_some(rdma),
        watchdog: watchdog.transpose()?,
        master: master.transpose()?,
        blockserver,
        chunkserver: chunkserver.transpose()?,
        gateway: gateway.transpose()?,
        source: Default::default(),
    };
    daemon.check_ports()?;
    Ok(Some(daemon))
}

fn fabric_port(
    serves: bool,
    listen: Option<SocketAddr>,
    advertise: Option<SocketAddr>,
) -> Result<Option<FabricPort>> {
    if !serves {
        ensure!(
            listen.or(advertise).is_none(),
            "`listen` and `advertise` at the top are for a BlockServer or ChunkServer, and this node \
             has neither; a master or gateway has `listen` in its own section"
        );
        return Ok(None);
    }
    let listen = listen.context(
        "`listen` is missing; a BlockServer or ChunkServer needs one, as in listen = \"10.0.0.1:7701\"",
    )?;
    let advertise = advertise.unwrap_or(listen);
    ensure!(
        !advertise.ip().is_unspecified(),
        "other nodes cannot connect to {advertise}; set `advertise` to this node's own address"
    );
    Ok(Some(FabricPort { listen, advertise }))
}
