//! The configuration file of daemons and commands. `docs/reference/configuration.md` lists its keys.

mod fabric;
mod machine;
mod roles;
mod section;
#[cfg(test)]
mod tests;
mod text;
mod watchdog;

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use cairn_fabric::RdmaConfig;
use cairn_masters_client::{GrpcTransport, MASTERS_MAX, check_address};
use cairn_protocol::{control::Masters, names};
use cairn_reactor::{IoDriver, RuntimeConfig, Spin};
use cairn_security::{Guard, Protection};

use self::section::Section;
pub use self::{
    fabric::parse_ip,
    roles::{GatewayRole, MasterRole},
    section::{Setting, parse_address, show_size},
    text::read as read_table,
};

const METRICS_PORT: u16 = 7702;

/// A parsed configuration file.
#[derive(Debug)]
pub struct Config {
    pub masters: Vec<String>,
    pub credential: Option<PathBuf>,
    pub authority: Option<PathBuf>,
    pub log: String,
    pub json_logs: bool,
    protection: Protection,
    /// Used by exports and `cairn bench`. Other commands are too short to gain from it.
    pub shared_memory: bool,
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
    pub source: (PathBuf, Vec<Setting>),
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
        Self::load_with_settings(path).map(|(config, _)| config)
    }

    /// Also returns the settings in force: those in the file, and the defaults of omitted numbers.
    pub fn load_with_settings(path: &Path) -> Result<(Self, Vec<Setting>)> {
        let table =
            text::read(path).with_context(|| format!("cannot read the configuration {path:?}"))?;
        let absolute = std::path::absolute(path)?;
        let top = Section::top(table, absolute.parent().unwrap_or(&absolute));
        let effective = top.effective();
        let mut config = Self::read(top).with_context(|| format!("in {path:?}"))?;
        if let Some(daemon) = &mut config.daemon {
            let mut settings = effective.borrow().clone();
            // A running process learns the masters' addresses from the masters.
            settings.retain(|(key, ..)| key != "chunkserver.disks" && key != "masters");
            daemon.source = (path.into(), settings);
        }
        Ok((config, effective.take()))
    }

    /// Loads the credential, and returns a handle on the masters and a client's fabric settings.
    pub fn connect(
        &self,
        control: &tokio::runtime::Handle,
    ) -> Result<(Masters, cairn_fabric::Config)> {
        let path = self.credential.as_ref().context(
            "the configuration names no `credential`; make one with `cairn init` or `cairn \
             credential issue`, and add credential = \"DIRECTORY\" above the first section",
        )?;
        let guard = Guard::load(path).context("cannot use the credential")?;
        let transport = GrpcTransport::new(self.masters.clone(), guard.clone(), control.clone());
        let fabric = cairn_fabric::Config { guard, protection: self.protection, ..<_>::default() };
        Ok((Masters::new(transport), fabric))
    }

    fn read(mut top: Section) -> Result<Self> {
        let masters = top.list("masters", parse_master)?;
        let credential = top.value("credential", top.path())?;
        let authority = top.value("authority", top.path())?;
        let name = top.value("name", |text| parse_name("node", text))?;
        let domain = top.value("failure_domain", |text| parse_name("failure domain", text))?;
        let listen = top.value("listen", parse_fixed_address)?;
        let advertise = top.value("advertise", parse_fixed_address)?;
        let metrics = top.value("metrics", parse_address)?;
        let log = top.value("log", parse_level)?;
        let mut runtime = RuntimeConfig::new(1);
        runtime.cpus = top.list("cpus", parse_cpu)?.unwrap_or_default();
        runtime.threads = runtime.cpus.len().clamp(1, 256);
        top.count("threads", &mut runtime.threads, 1..=256)?;
        ensure!(
            [0, runtime.threads].contains(&runtime.cpus.len()),
            "`cpus` must name one CPU for each of the {} `threads`",
            runtime.threads
        );
        let spin = top.value("spin", parse_spin)?;
        top.set("io_driver", &mut runtime.driver, parse_driver)?;
        let json_logs = top.value("log_format", parse_log_format)?.unwrap_or(false);
        let mut hand_over_limit = Duration::from_secs(20);
        top.duration("hand_over_limit", &mut hand_over_limit, 0)?;
        let fabric = fabric::fabric(top.section("fabric")?)?;
        let rdma = top.section("rdma")?;
        let watchdog = top.section("watchdog")?.map(watchdog::watchdog).transpose()?;
        let master = top.section("master")?;
        let blockserver = top.section("blockserver")?;
        let chunkserver = top.section("chunkserver")?;
        let spdk = top.section("spdk")?;
        let gateway = top.section("gateway")?;
        top.finish()?;

        // Sections are parsed first, so that a top-level key that was put in one by mistake is
        // reported as unknown there, and not as missing here.
        let unspecified = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let (node, address) =
            (name.clone().unwrap_or_default(), advertise.or(listen).unwrap_or(unspecified));
        let default_domain = domain.is_none();
        let domain = domain.unwrap_or_else(|| node.clone());
        let has_rdma_keys = rdma.is_some();
        let defaults = RdmaConfig::new(address.ip(), runtime.threads);
        let rdma = rdma.map_or(Ok(defaults.clone()), |keys| fabric::rdma(keys, defaults))?;
        let detour =
            rdma.other_port_address(address.ip()).map(|ip| SocketAddr::new(ip, address.port()));
        let fabric = cairn_fabric::Config { name: node.clone(), alt_address: detour, ..fabric };
        let spdk = roles::spdk(spdk, rdma.memory_bytes)?;
        let listed = masters.as_deref().unwrap_or_default();
        let master = master.map(|keys| roles::master(keys, &node, listed)).transpose()?;
        let blockserver = blockserver
            .map(|keys| {
                roles::blockserver(
                    keys,
                    cairn_blockserver::Config::new(node.clone(), address, domain.clone()),
                )
            })
            .transpose()?;
        let chunkserver = chunkserver
            .map(|keys| {
                let mut config = cairn_chunkserver::Config::new(node, address, domain);
                (config.default_domain, config.machine) = (default_domain, machine::machine_id());
                config.is_only_role =
                    master.is_none() && blockserver.is_none() && gateway.is_none();
                roles::chunkserver(keys, config)
            })
            .transpose()?;
        let gateway = gateway.map(roles::gateway).transpose()?;

        let masters = masters
            .context("`masters` is missing; list them, as in masters = [\"10.0.0.1:7700\"]")?;
        ensure!(masters.len() <= MASTERS_MAX, "`masters` lists more than {MASTERS_MAX}");
        let serves = blockserver.is_some() || chunkserver.is_some();
        ensure!(
            serves || !has_rdma_keys,
            "[rdma] is for a BlockServer or ChunkServer, and this node has neither; remove it"
        );
        ensure!(
            serves || watchdog.is_none(),
            "[watchdog] is for a BlockServer or ChunkServer, and this node has neither; remove it"
        );
        let (protection, shared_memory) = (fabric.protection, fabric.shared_memory);
        let log = log.unwrap_or_else(|| "info".to_owned());
        let config = Self {
            masters,
            credential,
            authority,
            log,
            json_logs,
            protection,
            shared_memory,
            daemon: None,
        };
        if !serves && master.is_none() && gateway.is_none() {
            return Ok(config);
        }
        // Each wake-up adds to a gateway client's latency, so a gateway polls. Other daemons do
        // not, since polling daemons on one machine only take cores from each other.
        runtime.spin = spin.unwrap_or(if gateway.is_some() { Spin::Adaptive } else { Spin::NEVER });
        let daemon = Daemon {
            name: name.context("`name` is missing; give each node a name of its own")?,
            hand_over_limit,
            metrics: metrics.unwrap_or((Ipv4Addr::LOCALHOST, METRICS_PORT).into()),
            runtime,
            fabric,
            port: fabric_port(serves, listen, advertise)?,
            rdma: serves.then_some(rdma),
            watchdog,
            master,
            blockserver,
            chunkserver,
            spdk,
            gateway,
            source: Default::default(),
        };
        daemon.check_ports()?;
        Ok(Self { daemon: Some(daemon), ..config })
    }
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

pub fn parse_master(text: &str) -> Result<String> {
    check_address(text)?;
    Ok(text.to_lowercase())
}

pub fn parse_name(kind: &'static str, text: &str) -> Result<String> {
    names::check(kind, text)?;
    Ok(text.to_owned())
}

fn parse_fixed_address(text: &str) -> Result<SocketAddr> {
    let address = parse_address(text)?;
    ensure!(address.port() != 0, "others must know the port, so it cannot be 0");
    Ok(address)
}

fn parse_driver(text: &str) -> Result<IoDriver> {
    match text.to_lowercase().replace('-', "_").as_str() {
        "auto" => Ok(IoDriver::Automatic),
        "io_uring" => Ok(IoDriver::IoUring),
        "portable" => Ok(IoDriver::Portable),
        _ => anyhow::bail!("{text:?} is not one of auto, io_uring and portable"),
    }
}

fn parse_cpu(text: &str) -> Result<usize> {
    text.parse().ok().with_context(|| format!("{text:?} is no CPU's number; write it like [2, 3]"))
}

pub fn parse_spin(text: &str) -> Result<Spin> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(Spin::Adaptive);
    }
    let is_bare = text.trim().parse::<f64>().is_ok_and(|number| number != 0.0);
    match cairn_ops_cli::parse_duration(text) {
        Ok(time) if !is_bare && time <= Duration::from_secs(3600) => Ok(Spin::For(time)),
        _ => anyhow::bail!("{text:?} is neither auto nor a time of up to 1h; write it like 50us"),
    }
}

/// Returns whether the format is JSON.
pub fn parse_log_format(text: &str) -> Result<bool> {
    let format = text.trim().to_lowercase();
    ensure!(["text", "json"].contains(&format.as_str()), "{text:?} is neither text nor json");
    Ok(format == "json")
}

fn parse_level(text: &str) -> Result<String> {
    let level = text.to_lowercase().replace("warning", "warn");
    let levels = ["error", "warn", "info", "debug", "trace"];
    ensure!(levels.contains(&level.as_str()), "{text:?} is not one of {}", levels.join(", "));
    Ok(level)
}
