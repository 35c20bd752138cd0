//! `cairn node`: one daemon, with any set of roles.
//!
//! The main thread runs tokio, for the master, calls to the masters, metrics and signals. The other
//! roles share the reactor threads.

mod check;
mod data;
pub mod herald;
pub mod http;
mod metrics;
pub mod overview;
mod reload;
mod repair;
mod signals;
mod sockets;
mod watchdog;

use std::{
    cell::Cell,
    fs::File,
    future::pending,
    path::Path,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use cairn_masters::{Control, Master};
use cairn_protocol::control::{Code, Masters};
use cairn_reactor::{IoDriver, Runtime};
use cairn_security::{ALL_VOLUMES, Access, Role};
use futures_util::future::OptionFuture;
use rustix::process::Signal;
use tokio::{runtime::Handle, sync::Notify};

pub use self::{
    check::check,
    reload::{CHECK_RELOAD, check_reload},
};
use self::{
    herald::Herald,
    http::{Phase, Vitals, listen},
    overview::Overview,
    reload::Successor,
    repair::RepairCheck,
    signals::Signals,
    sockets::GatewaySockets,
};
use crate::{
    config::{Config, Daemon},
    process, spdk,
};

/// Nothing is lost by leaving abruptly, so a disk that hangs is not waited for.
const STOP_LIMIT: Duration = Duration::from_secs(3);

/// Why a daemon has stopped serving.
enum End {
    Stop,
    /// What it knows of the cluster is void, so it starts again and keeps nothing.
    Restart,
    Reload(Successor, Box<GatewaySockets>),
}

fn load(path: &Path, control: &Handle) -> Result<(Config, Daemon, Masters)> {
    let mut config = Config::load(path)?;
    let mut daemon = config.daemon.take().with_context(|| {
        format!(
            "{path:?} gives this node no role; add a [master], [blockserver], [chunkserver] or \
             [gateway] section"
        )
    })?;
    spdk::namespaces(daemon.disks()).with_context(|| format!("in {path:?}"))?;
    let (masters, fabric) = config.reach(control).with_context(|| format!("in {path:?}"))?;
    let own = fabric.guard.principal().context("there is no credential")?;
    let is_gateway = daemon.master.is_none() && daemon.port.is_none();
    ensure!(
        own.role == Role::Node || (is_gateway && own.role == Role::Client),
        "{path:?} names {own}, which is not for this daemon; use one from `cairn credential issue \
         {} {}`",
        daemon.name,
        if is_gateway { "--volume '*'" } else { "--role node" }
    );
    ensure!(
        own.role == Role::Node
            || own.name == daemon.name
            || own.access(ALL_VOLUMES) != Access::None,
        "{path:?} names {own}, whose heartbeats the masters would refuse; issue one that is called \
         {}, or one with --volume '*'",
        daemon.name
    );
    if let Some(gateway) = &mut daemon.gateway {
        gateway.config.guard = fabric.guard.clone();
    }
    daemon.fabric.guard = fabric.guard;
    Ok((config, daemon, masters))
}

/// Runs the daemon until it is told to stop, or fails.
pub fn run(path: &Path) -> Result<()> {
    signals::block(signals::RELOAD);
    process::follow_supervisor()?;
    let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (config, mut daemon, masters) = load(path, control.handle())?;
    signals::block(signals::STOP);
    // This is how `cairn dev` tells that a daemon which someone restarted is still running.
    let _in_use =
        path.is_file().then(|| File::open(path).inspect(|file| drop(file.try_lock_shared())));
    process::log_to_stderr(&config.log, config.json_logs)?;
    let mut inherited = reload::inherit()?;
    inherited.listeners.close_unnamed(daemon.gateway.as_ref());
    if daemon.has_data_role() {
        daemon.runtime.driver = daemon.runtime.driver.resolve();
    }
    process::raise_open_file_limit();
    if daemon.port.is_none() {
        cairn_reactor::limit_pools(process::CLIENT_POOLS_BYTES / daemon.runtime.threads);
    }

    spdk::start(daemon.spdk, daemon.runtime.threads, daemon.disks())?;
    daemon.fabric.guard.watch().context("cannot start a thread")?;
    let reactors =
        daemon.has_data_role().then(|| Runtime::start_with(&daemon.runtime)).transpose()?;
    let result = match control.block_on(serve(&daemon, masters, reactors.as_ref(), inherited)) {
        Ok(end @ (End::Reload(..) | End::Restart)) => {
            // The disks' last writes finish here. If one hangs, it keeps its disk locked.
            let (done, finished) = mpsc::channel::<()>();
            thread::spawn(move || drop((reactors, done)));
            finished.recv_timeout(STOP_LIMIT).ok();
            // A master closes its database. Other daemons could only be waiting for a name lookup.
            control.shutdown_timeout(daemon.master.as_ref().map_or(Duration::ZERO, |_| STOP_LIMIT));
            return Err(match end {
                End::Reload(successor, sockets) => successor.start(&daemon, *sockets),
                _ => reload::restart(&daemon),
            });
        }
        ended => ended.map(drop),
    };

    let code = i32::from(result.is_err());
    let last_words = result.as_ref().err().map(|error| format!(", after: {error:#}"));
    thread::spawn(move || {
        thread::sleep(STOP_LIMIT);
        tracing::warn!("leaving while I/O is still under way{}", last_words.unwrap_or_default());
        std::process::exit(code);
    });
    drop(reactors);
    control.shutdown_timeout(STOP_LIMIT);
    result
}

async fn serve(
    daemon: &Daemon,
    masters: Masters,
    reactors: Option<&Runtime>,
    inherited: GatewaySockets,
) -> Result<End> {
    let (stops, reloads) = (Signals::new(signals::STOP)?, Signals::new(signals::RELOAD)?);
    let roles = daemon.roles();
    tracing::info!(node = daemon.name, ?roles, version = cairn_protocol::VERSION, "starting");

    // Every port is taken before anything is written, or waited for.
    let http = listen(daemon.metrics).context("`metrics`")?;
    let grpc = match &daemon.master {
        Some(master) => Some((listen(master.listen).context("`master.listen`")?, master)),
        None => None,
    };
    let bound = reactors.map(move |reactors| data::bind(daemon, reactors.handles(), inherited));
    let (data, suspender) = OptionFuture::from(bound).await.transpose()?.unzip();
    let metrics = http.local_addr()?;
    let (herald, masters) =
        Herald::new(masters, Some(metrics), daemon.runtime.driver == IoDriver::Portable);
    let master = match grpc {
        Some((listener, role)) => {
            let config = cairn_masters::Config { metrics: Some(metrics), ..role.config.clone() };
            Some((Master::open(config)?, listener))
        }
        None => None,
    };
    let control = master.as_ref().map(|(master, _)| master.control());
    let overview = control.clone().map(|control| Overview::new(control, masters.clone()));
    let repair =
        daemon.chunkserver.as_ref().map(|_| RepairCheck::new(&daemon.name, masters.clone()));
    let vitals = Arc::new(Vitals::new(reactors.map_or(&[], Runtime::handles), overview, repair));
    let http = http::serve(http, &daemon.name, &roles, vitals.clone())?;

    let master = async {
        match master {
            Some((master, listener)) => master.run(listener, daemon.fabric.guard.clone()).await,
            None => pending().await,
        }
    };
    let started = Notify::new();
    let data = async {
        if let Some(data) = data {
            data.start(masters).await?;
        }
        vitals.enter(Phase::Serving);
        tracing::info!("started");
        started.notify_one();
        pending().await
    };
    let end = async {
        let successor = async {
            // A SIGHUP stays pending until it can be acted on, if need be by the next program.
            started.notified().await;
            loop {
                reloads.next().await;
                if let Some(successor) = Successor::find(daemon).await {
                    return successor;
                }
            }
        };
        let (successor, hands_over) = tokio::select! {
            signal = stops.next() => (None, signal == Signal::TERM),
            successor = successor => (Some(successor), true),
        };
        let successor = Cell::new(successor);
        if hands_over && vitals.phase() == Phase::Serving {
            vitals.enter(Phase::Stopping);
            // A second SIGTERM may be a mere echo, sent to the whole group.
            let interrupted = async {
                loop {
                    let signal = stops.next().await;
                    successor.set(None);
                    if signal == Signal::INT {
                        return;
                    }
                }
            };
            tokio::select! {
                () = hand_over(daemon, control, &herald) => {}
                () = interrupted => {}
            }
        }
        if let Some(successor) = successor.into_inner() {
            tracing::info!("reloading");
            tokio::select! {
                sockets = OptionFuture::from(suspender.map(data::Suspender::suspend)) => {
                    return End::Reload(successor, sockets.unwrap_or_default().into());
                }
                _ = stops.next() => {}
            }
        }
        tracing::info!("stopping");
        End::Stop
    };
    tokio::select! {
        error = master => match error {
            cairn_masters::Error::Restart => Ok(restart(error)),
            _ => Err(error.into()),
        },
        result = data => result,
        never = http => match never {},
        error = herald.until_disowned() => match error.code() {
            Some(Code::Superseded) => Ok(restart("the masters have been recovered")),
            _ => Err(error.into()),
        },
        end = end => Ok(end),
    }
}

fn restart(cause: impl std::fmt::Display) -> End {
    tracing::warn!("restarting: {cause}");
    End::Restart
}

/// The lead goes first, so that one leader sees the rest through.
async fn hand_over(daemon: &Daemon, master: Option<Control>, herald: &Herald) {
    tracing::info!("handing over before stopping; SIGINT cuts that short");
    let handed_over = async {
        if let Some(master) = master {
            master.retire().await;
        }
        herald.depart(daemon.blockserver.is_some(), daemon.chunkserver.is_some()).await
    };
    match tokio::time::timeout(daemon.hand_over_limit, handed_over).await {
        Ok(true) => tracing::info!("handed over what others could take"),
        Ok(false) => tracing::warn!("the masters do not answer; the rest fails over"),
        Err(_) => tracing::warn!("`hand_over_limit` has passed; the rest fails over"),
    }
}
