//! What concerns a process as a whole: panics, logs, signals and limits.

use std::{
    env, fmt,
    io::{self, IsTerminal, Write},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{self as os, Resource, Rlimit, Signal};
use tokio::signal::unix::{self, SignalKind};
use tracing_subscriber::EnvFilter;

use crate::config::parse_log_format;

static LOGS_JSON: AtomicBool = AtomicBool::new(false);

/// Holds the pid of the `cairn dev` that started this daemon.
pub const SUPERVISOR_VARIABLE: &str = "CAIRN_DEV_PID";

/// The free buffers that a process keeps over all its threads, if it stores nothing itself.
pub const CLIENT_POOLS_BYTES: usize = 40 << 20;

/// A daemon that has lost a thread or a task would look alive and serve nothing.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// Prints a line on standard error, even if nobody reads it any more.
pub fn complain(line: fmt::Arguments) {
    writeln!(io::stderr(), "{line}").ok();
}

/// Starts logging at `level`, unless `CAIRN_LOG` holds a filter. `CAIRN_LOG_FORMAT` overrides `json`.
pub fn log_to_stderr(level: &str, json: bool) -> Result<()> {
    let format = env::var("CAIRN_LOG_FORMAT").ok().filter(|format| !format.trim().is_empty());
    let json = format.map_or(Ok(json), |it| parse_log_format(&it)).context("CAIRN_LOG_FORMAT")?;
    let wanted = env::var("CAIRN_LOG").ok().filter(|filter| !filter.trim().is_empty());
    // openraft logs every failed heartbeat as an error. The masters report what matters, once.
    let filter = format!("openraft=off,h2=off,{}", wanted.as_deref().unwrap_or(level));
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(filter).context("CAIRN_LOG is not a log filter")?)
        .with_writer(io::stderr)
        .with_ansi(!json && io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none())
        .log_internal_errors(false);
    if json {
        logs.json().flatten_event(true).init()
    } else {
        logs.init()
    }
    LOGS_JSON.store(json, Relaxed);
    Ok(())
}

/// Says why the process ends, in the form of its log.
pub fn report_failure(error: &anyhow::Error) {
    match LOGS_JSON.load(Relaxed) {
        true => tracing::error!("{error:#}"),
        false => complain(format_args!("error: {error:#}")),
    }
}

/// Tells systemd, if that started this process, that it serves.
pub fn notify_ready() {
    let Some(path) = env::var_os("NOTIFY_SOCKET") else { return };
    let address = match path.as_encoded_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&path),
    };
    if let Err(error) =
        address.and_then(|to| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &to))
    {
        tracing::warn!("cannot notify systemd: {error}");
    }
}

/// Takes over SIGINT and SIGTERM at once. The future ends when either arrives.
pub fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut interrupt = unix::signal(SignalKind::interrupt())?;
    let mut terminate = unix::signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Makes a daemon of `cairn dev` die with it, however it ends.
pub fn follow_supervisor() -> Result<()> {
    if let Ok(supervisor) = env::var(SUPERVISOR_VARIABLE) {
        os::set_parent_process_death_signal(Some(Signal::KILL))?;
        let parent = std::os::unix::process::parent_id();
        ensure!(parent.to_string() == supervisor, "the `cairn dev` that started this has ended");
    }
    Ok(())
}

/// Every thread of every peer takes a connection, and the usual soft limit is 1024.
pub fn raise_open_file_limit() {
    let maximum = os::getrlimit(Resource::Nofile).maximum;
    if let Err(error) = os::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
}
