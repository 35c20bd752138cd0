//! `cairn node`: one daemon, with any set of roles.
//!
//! The main thread runs tokio, for calls to the masters, metrics and signals. A master has a thread
//! of its own, and the other roles share the reactor threads. Either side goes on if the other
//! fails, and the process ends once both have.

mod check;
mod data;
pub mod http;
mod load;
mod master;
mod metrics;
mod overview;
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
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use cairn_masters::MasterControl;
use cairn_masters_client::{NodeLifecycle, ServerRoles};
use cairn_process::{self as process, systemd};
use cairn_protocol::control::{Code, Masters};
use cairn_reactor::{IoDriver, Runtime};
use futures_util::future::OptionFuture;
use rustix::process::Signal;
use tokio::{sync::Notify, time::sleep};

pub use self::{
    check::check,
    reload::{CHECK_RELOAD, check_reload},
};
use self::{
    http::{Phase, ProcessHealth, listen},
    load::load,
    master::MasterThread,
    overview::ClusterOverview,
    reload::NextProgram,
    repair::RepairCheck,
    signals::Signals,
    sockets::GatewaySockets,
};
use crate::{config::Daemon, spdk};

/// How long a stop waits for a disk that hangs. An abrupt exit loses no data.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

/// Why a daemon has stopped serving.
enum ExitReason {
    Stop,
    /// The masters were recovered, so the daemon's state is invalid and it starts afresh.
    Restart,
    Reload(NextProgram, Box<GatewaySockets>),
}

/// The threads on which the roles run.
struct Threads {
    reactors: Option<Runtime>,
    master: Option<MasterThread>,
}

impl Threads {
    /// Lets the disks finish their writes, and the master close its database. Returns false if
    /// either hangs, and so keeps its disk locked.
    fn stop(self) -> bool {
        let (done, finished) = mpsc::channel::<()>();
        let also_done = done.clone();
        thread::spawn(move || drop((self.master, done)));
        thread::spawn(move || drop((self.reactors, also_done)));
        finished.recv_timeout(STOP_TIMEOUT) != Err(RecvTimeoutError::Timeout)
    }
}

/// Runs the daemon until it is told to stop, or fails.
pub fn run(path: &Path) -> Result<()> {
    signals::block(signals::RELOAD);
    process::exit_with_supervisor()?;
    let control = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (config, mut daemon, masters) = load(path, control.handle())?;
    signals::block(signals::STOP);
    // This is how `cairn dev` tells that a daemon which someone restarted is still running.
    let _in_use =
        path.is_file().then(|| File::open(path).inspect(|file| drop(file.try_lock_shared())));
    process::log_to_stderr(&config.log, config.json_logs)?;
    process::queue_stderr()?;
    systemd::feed_watchdog();
    let mut inherited = reload::inherit()?;
    inherited.listeners.close_unconfigured(daemon.gateway.as_ref());
    if daemon.has_data_role() {
        daemon.runtime.driver = daemon.runtime.driver.resolve();
        tracing::info!("running {}", daemon.thread_plan);
    }
    process::raise_open_file_limit();
    if daemon.port.is_none() {
        cairn_reactor::limit_pools(process::CLIENT_POOLS_BYTES / daemon.runtime.threads);
    }

    spdk::start(daemon.spdk, daemon.runtime.threads, daemon.disks())?;
    daemon.fabric.guard.watch().context("cannot start a thread")?;
    let reactors =
        daemon.has_data_role().then(|| Runtime::start_with(&daemon.runtime)).transpose()?;
    let mut threads = Threads { reactors, master: None };
    let exit = control.block_on(serve(&daemon, masters, &mut threads, inherited));
    systemd::feed_watchdog();
    let has_stopped = threads.stop();
    if !has_stopped {
        tracing::warn!("leaving while I/O is still under way");
    }
    // Before another program starts, the runtime can only be waiting for a name lookup.
    let is_exiting = matches!(exit, Ok(ExitReason::Stop) | Err(_));
    control.shutdown_timeout(if is_exiting && has_stopped { STOP_TIMEOUT } else { Duration::ZERO });
    match exit? {
        ExitReason::Stop => Ok(()),
        ExitReason::Restart => Err(reload::restart(&daemon)),
        ExitReason::Reload(next_program, sockets) => Err(next_program.start(&daemon, *sockets)),
    }
}

async fn serve(
    daemon: &Daemon,
    masters: Masters,
    threads: &mut Threads,
    inherited: GatewaySockets,
) -> Result<ExitReason> {
    let (stops, reloads) = (Signals::new(signals::STOP)?, Signals::new(signals::RELOAD)?);
    let roles = daemon.roles();
    tracing::info!(node = daemon.name, ?roles, version = cairn_protocol::VERSION, "starting");

    // Every port is taken before anything is written, or waited for.
    let http = listen(daemon.metrics).context("`metrics`")?;
    let grpc = match &daemon.master {
        Some(master) => Some((listen(master.listen).context("`master.listen`")?, master)),
        None => None,
    };
    let reactors = threads.reactors.as_ref().map_or(&[][..], Runtime::handles).to_vec();
    let bound = daemon.has_data_role().then(|| data::bind(daemon, &reactors, inherited));
    let (data, reload_handle) = OptionFuture::from(bound).await.transpose()?.unzip();
    let metrics = http.local_addr()?;
    let (lifecycle, masters) =
        NodeLifecycle::new(masters, Some(metrics), daemon.runtime.driver == IoDriver::Portable);
    let control = grpc.as_ref().map(|_| MasterControl::default());
    let overview = control.clone().map(|control| ClusterOverview::new(control, masters.clone()));
    let repair =
        daemon.chunkserver.as_ref().map(|_| RepairCheck::new(&daemon.name, masters.clone()));
    let health = Arc::new(ProcessHealth::new(&reactors, overview, repair));
    let http = http::serve(http, &daemon.name, &roles, health.clone())?;
    if let Some(((listener, role), control)) = grpc.zip(control.clone()) {
        threads.master = Some(MasterThread::start(master::Setup {
            config: cairn_masters::Config { metrics: Some(metrics), ..role.config.clone() },
            listener: listener.into_std()?,
            guard: daemon.fabric.guard.clone(),
            control,
            health: health.clone(),
        })?);
    }

    let (has_data_roles, started) = (Cell::new(data.is_some()), Notify::new());
    let master = async {
        match &threads.master {
            Some(master) => master.until_fatal(|| !has_data_roles.get()).await,
            None => pending().await,
        }
    };
    let data = async {
        if let Some(data) = data
            && let Err(error) = data.start(masters).await
        {
            let (Some(control), Some(master)) = (&control, &threads.master) else {
                return Err(error);
            };
            if master.has_failed() {
                return Err(error);
            }
            // Stop all data roles: they share the reactors and the fabric, and may have started on
            // only some threads.
            let reactors = threads.reactors.take();
            let failed: Vec<_> = roles.iter().copied().filter(|&it| it != master::ROLE).collect();
            health.set_threads(&[]);
            thread::spawn(move || drop(reactors));
            has_data_roles.set(false);
            failed.iter().for_each(|role| health.set_failed(role, true));
            let failed = failed.join(" and ");
            tracing::error!("the {failed} cannot start, and the master goes on alone: {error:#}");
            control.report_problem(format!(
                "runs without its {failed}, which cannot start ({error:#}); correct that, and \
                 reload or restart the node"
            ));
        } else {
            tracing::info!("started");
        }
        health.set_phase(Phase::Serving);
        started.notify_one();
        pending().await
    };
    let exit = async {
        let next_program = async {
            // A SIGHUP stays pending until it can be acted on, if need be by the next program.
            started.notified().await;
            loop {
                reloads.next().await;
                if let Some(roles) = &reload_handle
                    && roles.disks.reload(daemon).await
                {
                    continue;
                }
                if let Some(next_program) = NextProgram::find(daemon).await {
                    return next_program;
                }
            }
        };
        let (next_program, hands_over) = tokio::select! {
            signal = stops.next() => (None, signal == Signal::TERM),
            next_program = next_program => (Some(next_program), true),
        };
        let next_program = Cell::new(next_program);
        if hands_over && health.phase() == Phase::Serving {
            health.set_phase(Phase::Stopping);
            // A second SIGTERM may be a duplicate sent to the process group, so only SIGINT ends
            // the hand-over. Either signal cancels a reload.
            let interrupted = async {
                loop {
                    let signal = stops.next().await;
                    next_program.set(None);
                    if signal == Signal::INT {
                        return;
                    }
                }
            };
            let roles = ServerRoles {
                blockserver: has_data_roles.get() && daemon.blockserver.is_some(),
                chunkserver: has_data_roles.get() && daemon.chunkserver.is_some(),
            };
            let resign = OptionFuture::from(control.as_ref().map(MasterControl::prepare_to_stop));
            tokio::select! {
                _ = lifecycle.hand_over(roles, resign, sleep(daemon.hand_over_limit)) => {}
                () = interrupted => {}
            }
        }
        if let Some(next_program) = next_program.into_inner() {
            tracing::info!("reloading");
            tokio::select! {
                sockets = OptionFuture::from(reload_handle.map(data::ReloadHandle::suspend)) => {
                    return ExitReason::Reload(next_program, sockets.unwrap_or_default().into());
                }
                _ = stops.next() => {}
            }
        }
        tracing::info!("stopping");
        ExitReason::Stop
    };
    tokio::select! {
        error = master => Err(error),
        result = data => result,
        never = http => match never {},
        never = systemd::keep_feeding_watchdog(|| health.ping_threads()) => match never {},
        error = lifecycle.until_refused() => match error.code() {
            Some(Code::Superseded) => {
                tracing::warn!("restarting: the masters have been recovered");
                Ok(ExitReason::Restart)
            }
            _ => Err(error.into()),
        },
        exit = exit => Ok(exit),
    }
}
