//! `cairn export`: one volume as a VM's disk or as a block device, for as long as the process runs.

use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use cairn_client::{Client, ClientRuntime};
use cairn_config::kinds::{parse_address, parse_spin};
use cairn_frontends::{
    host::{self, Device, DeviceClaim},
    nbd::kernel,
    ublk,
    vhost::{self, Serial},
};
use cairn_masters_client::NodeLifecycle;
use cairn_ops_cli::volume_or_snapshot;
use cairn_process::{self as process, systemd};
use cairn_protocol::{control::Masters, crc32c};
use cairn_reactor::{Runtime, RuntimeConfig, Spin};
use cairn_sdk::Connection;
use tokio::{task::spawn_blocking, time::timeout};

use crate::{
    config::Config,
    node::http::{self, ProcessHealth},
    socket_access::SocketAccess,
};

/// How long a stop waits for the cluster, and for programs that have the device open.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    export: Export,
    /// Serve /metrics, /health and /ready at this address, such as 127.0.0.1:7710
    #[arg(long, global = true, value_name = "ADDR", value_parser = parse_address)]
    metrics: Option<SocketAddr>,
}

#[derive(clap::Subcommand)]
pub enum Export {
    /// Serve a volume to one VM, as a vhost-user-blk disk
    VhostUser {
        /// A volume, or NAME@SNAPSHOT for a read-only disk
        #[arg(value_parser = volume_or_snapshot)]
        name: String,
        /// The Unix socket to listen on
        #[arg(long, value_name = "PATH")]
        socket: PathBuf,
        #[command(flatten)]
        access: SocketAccess,
        /// The disk's serial number [default: the name]
        #[arg(long)]
        serial: Option<Serial>,
        #[command(flatten)]
        threads: Threads,
    },
    /// Make a volume a block device of this host, /dev/ublkbN
    Ublk {
        #[command(flatten)]
        device: HostDevice,
        #[command(flatten)]
        threads: Threads,
    },
    /// The same through the kernel's NBD client, as /dev/nbdN, where there is no ublk
    Nbd {
        #[command(flatten)]
        device: HostDevice,
    },
}

#[derive(clap::Args)]
pub struct HostDevice {
    /// A volume, or NAME@SNAPSHOT for a read-only disk
    #[arg(value_parser = volume_or_snapshot)]
    name: String,
    /// Remove the device that an earlier process left, and fail its waiting I/O
    #[arg(long)]
    remove: bool,
}

#[derive(clap::Args)]
pub struct Threads {
    /// How many threads share the queues
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=8))]
    threads: u8,
    /// How long a thread polls after its last work, such as 50us; auto polls while that pays
    #[arg(long, default_value = "auto", value_name = "TIME", value_parser = parse_spin)]
    spin: Spin,
}

/// The outcome of [`start`].
enum Started {
    Vm(vhost::Export, PathBuf),
    Host(Arc<dyn Device>),
    /// `--remove` has removed this device, and there is nothing to serve.
    Removed(PathBuf),
}

pub fn run(Options { export, metrics }: Options, config: Config, json: bool) -> Result<()> {
    process::log_to_stderr(&config.log, json || config.json_logs)?;
    process::queue_stderr()?;
    process::queue_stdout()?;
    process::raise_open_file_limit();
    if !matches!(export, Export::VhostUser { .. }) {
        // The kernel may write to this device to free memory, so the threads that serve it must not
        // wait for such writes when they allocate. They inherit this setting.
        rustix::process::configure_io_flusher_behavior(true).ok();
    }
    let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let Connection { masters, fabric } = Connection::open_on(&config.client, control.handle())?;
    fabric.guard.watch().context("cannot start a thread")?;
    let (lifecycle, masters) = NodeLifecycle::new(masters, None, false);
    let health = Arc::new(ProcessHealth::default());
    let result = control.block_on(async {
        if let Some(address) = metrics {
            let listener = http::listen(address).context("--metrics")?;
            tokio::spawn(http::serve(listener, &host_name(), &["export"], health.clone())?);
        }
        tokio::select! {
            result = serve(export, Connection { masters, fabric }, &health) => result,
            error = lifecycle.until_refused() => Err(error.into()),
            never = systemd::keep_feeding_watchdog(|| health.ping_threads()) => match never {},
        }
    });
    control.shutdown_background();
    result
}

async fn serve(export: Export, cluster: Connection, health: &ProcessHealth) -> Result<()> {
    let signal = process::stop_signal()?;
    let mut stop = std::pin::pin!(async {
        signal.await;
        health.set_phase(http::Phase::Stopping);
    });
    let started = tokio::select! {
        started = start(export, cluster, health) => started?,
        () = &mut stop => return Ok(()),
    };
    health.set_phase(http::Phase::Serving);
    systemd::notify_ready();
    match started {
        Started::Removed(path) => print_line(&format!("Removed {}.", path.display())),
        Started::Vm(export, socket) => {
            print_line(&format!("ready {}", socket.display()));
            stop.await;
            if spawn_blocking(|| export.stop()).await? {
                tracing::warn!("the guest's I/O waits until this command is run again");
            }
        }
        Started::Host(device) => {
            print_line(&format!("ready {}", device.path().display()));
            let watched = device.clone();
            tokio::select! {
                ended = spawn_blocking(move || watched.wait()) => return Ok(ended??),
                () = stop => {}
            }
            let path = device.path().to_owned();
            let removal = spawn_blocking(move || device.remove_if_unused());
            let too_late = "the device was not removed in time; close the programs that have it \
                            open, and check `cairn status`";
            if let Some(user) = timeout(STOP_TIMEOUT, removal).await.context(too_late)??? {
                tracing::warn!(
                    "{path:?} is in use by {user}, so it stays; its I/O waits until this command \
                     is run again"
                );
            }
        }
    }
    Ok(())
}

fn print_line(line: &str) {
    process::print_stdout(&(line.replace(char::is_control, "?") + "\n"));
}

/// Reports what this host lacks before it calls the masters.
async fn start(export: Export, cluster: Connection, health: &ProcessHealth) -> Result<Started> {
    let Connection { masters, fabric } = cluster;
    let start_runtime = |masters: Masters, Holder { name, job }, Threads { threads, spin }| {
        let place = cairn_frontends::claim_place(masters.cluster(), &name, &job)?;
        let config = RuntimeConfig { spin, ..RuntimeConfig::new(threads.into()) };
        // The reactors are never stopped: I/O in flight is for the next process to finish.
        let threads = Box::leak(Box::new(Runtime::start_with(&config)?)).handles();
        health.set_threads(threads);
        cairn_reactor::limit_pools(process::CLIENT_POOLS_BYTES / threads.len());
        let client = Client::new(cairn_client::Config::new(name), masters).at(place);
        anyhow::Ok(ClientRuntime::start(client, fabric, threads))
    };
    match export {
        Export::VhostUser { name, socket: path, access, serial, threads } => {
            let socket = vhost::Socket::bind(&path)?;
            access.apply(&path).context("--socket-owner")?;
            let holder = holder("vhost-user", &socket_identity(&path)?, &fs::canonicalize(&path)?);
            let runtime = start_runtime(masters.join().await?, holder, threads)?;
            let start = move || vhost::Export::start(&runtime, &name, serial, socket);
            Ok(Started::Vm(spawn_blocking(start).await??, path))
        }
        Export::Ublk { device: HostDevice { name, remove }, threads } => {
            let (driver, masters) = (ublk::Driver::open()?, masters.join().await?);
            let claim = DeviceClaim::new(masters.cluster(), &name)?;
            let runtime = start_runtime(masters, holder("ublk", &name, &name), threads)?;
            if remove {
                let path = spawn_blocking(move || driver.remove(&claim)).await??;
                spawn_blocking(move || host::release(&runtime, &name)).await??;
                return Ok(Started::Removed(path));
            }
            let device = spawn_blocking(move || driver.start(&runtime, claim)).await??;
            Ok(Started::Host(Arc::new(device)))
        }
        Export::Nbd { device: HostDevice { name, remove } } => {
            let (driver, masters) = (kernel::Driver::open()?, masters.join().await?);
            let claim = DeviceClaim::new(masters.cluster(), &name)?;
            let threads = Threads { threads: 1, spin: Spin::Adaptive };
            let runtime = start_runtime(masters, holder("nbd", &name, &name), threads)?;
            if remove {
                let path = driver.remove(&claim)?;
                spawn_blocking(move || host::release(&runtime, &name)).await??;
                return Ok(Started::Removed(path));
            }
            let device = spawn_blocking(move || driver.start(&runtime, claim)).await??;
            Ok(Started::Host(Arc::new(device)))
        }
    }
}

/// Identifies a socket, however its path is spelt.
fn socket_identity(socket: &Path) -> Result<String> {
    let socket = fs::canonicalize(socket)?;
    let directory = fs::metadata(socket.parent().unwrap_or(&socket))?;
    Ok(format!("{}:{}:{socket:?}", directory.dev(), directory.ino()))
}

/// How this process identifies itself as a volume's holder.
struct Holder {
    name: String,
    /// What the process serves. Unlike the name, this is the same after a reboot.
    job: String,
}

/// A restarted process gets its predecessor's name, and so preempts that attachment at once. The
/// name includes the boot ID, which differs even between cloned hosts.
fn holder(kind: &str, place: &str, job: &impl std::fmt::Debug) -> Holder {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let name =
        format!("{kind}-{}-{:08x}", host_name(), crc32c(format!("{boot}{place}").as_bytes()));
    Holder { name, job: format!("{kind} {job:?}") }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
